"""Real `dask scheduler` and `dask worker` processes, on loopback or in network namespaces of their own."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from servers import LOOPBACK, free_ports

BIN = Path(sys.executable).parent
DEPLOY = Path(__file__).parents[1] / "deploy"
# Even with no dashboard, each process has an HTTP server.
_NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]


class Processes:
    """Each leads a process group, and logs to a file in `folder`."""

    def __init__(self, folder):
        self.folder, self.started = Path(folder), []
        self.address = f"tcp://{LOOPBACK}:{free_ports(1)[0]}"
        self.folder.mkdir(parents=True, exist_ok=True)

    def start(self, *command, environment=()):
        log = self.folder / f"{len(self.started)}.log"
        own = {"DASK_CONFIG": str(DEPLOY / "dask.yaml"), "DASK_TEMPORARY_DIRECTORY": str(self.folder)}
        with log.open("w") as stream:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=stream,
                stderr=stream,
                env=os.environ | own | dict(environment),
                start_new_session=True,
                # A shell's background job ignores Ctrl-C, and would pass that on.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        process.log = log
        self.started.append(process)
        return process

    def scheduler(self, *options, prefix=()):
        return self.start(*prefix, BIN / "dask", "scheduler", "--host", self.address, *_NO_DASHBOARD, *options)

    def worker(self, *options, host=LOOPBACK, prefix=(), environment=()):
        fixed = ["--host", host, "--nthreads", 1, "--memory-limit", 0, *_NO_DASHBOARD]
        return self.start(*prefix, BIN / "dask", "worker", self.address, *fixed, *options, environment=environment)

    def mapper(self, *arguments, prefix=(), environment=()):
        return self.start(*prefix, BIN / "mapper", *arguments, environment=environment)


def kill(process, how=signal.SIGKILL):
    """With all that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, how)
    if how == signal.SIGKILL:
        process.wait()


@contextmanager
def processes(folder):
    group = Processes(folder)
    try:
        yield group
    finally:
        for process in group.started:
            kill(process)
