"""Seeded trials, each of one fault at a random moment of a run on a real cluster."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from clouds import forest, write_tiles
from clusters import kill, processes
from distributed import Client
from servers import failing_proxy, object_store

import mapper
from mapper.engine.backlog import MOST_FILES, MOST_SEAMS
from mapper.storage import Location

ON_S3 = ("S3 drops out", "S3 answers 503", "S3 stays away", "client killed on S3")
LOCAL = ("Ctrl-C", "local run killed")
FAULTS = ("worker killed", "scheduler killed", "client killed", "task run twice", "disk full", *LOCAL, *ON_S3)
STOP_S = 10


def obstacle(fault):
    if fault in ON_S3 and not shutil.which("weed"):
        return "SeaweedFS, the program weed, is not on the PATH"
    return "only root can mount a small disk" if fault == "disk full" and os.geteuid() else None


def rasters(folder):
    """Every file of the rasters, which are the same to the byte in any run."""
    return {name: (folder / name).read_bytes() for name in folder.files() if name.startswith(("cog/", "map.zarr/"))}


class Trials:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        cloud = forest(0, 1800, 1200, density=0.25)
        self.lidar = write_tiles(folder / "tiles", cloud, range(300, 1800, 300), range(300, 1200, 300))[0].parent
        mapper.metrics(self.lidar, output=folder / "whole", workers=1)
        self.whole = rasters(Location.of(folder / "whole"))
        self.tasks = json.loads((folder / "whole/run.json").read_text())["last_run"]["tasks"]
        if shutil.which("weed"):
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            s3 = stack.enter_context(object_store(folder / "store", patch))
            s3.put(f"{self.lidar}/", "lidar/tiles/", recursive=True)
            self.s3, self.proxy = s3, stack.enter_context(failing_proxy(s3.port, patch))
        self.group = stack.enter_context(processes(folder / "logs"))
        self.scheduler, self.workers, self.lasts_s = None, [], {}

    def _mend_cluster(self):
        if not self.scheduler or self.scheduler.poll() is not None:
            for worker in self.workers:
                kill(worker)
            self.scheduler = self.group.scheduler()
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        self.workers += [self.group.worker("--no-nanny") for _ in range(2 - len(self.workers))]
        with Client(self.group.address, set_as_default=False, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)

    def _start(self, fault, output):
        """Returns once the run has claimed its output."""
        # Only workers that the command starts inherit this.
        impatient = {"MAPPER_RETRIES": "0", "MAPPER_TIMEOUT_S": "5"} if fault == "S3 stays away" else {}
        where = ["--workers", 2, "--wait", 20] if fault in LOCAL or impatient else ["--scheduler", self.group.address]
        client = self.group.mapper("metrics", self._lidar(fault), "-o", output, *where, environment=impatient)
        while client.poll() is None and not (output / ".mapper/pending.json").exists():
            time.sleep(0.02)
        return client

    def _lidar(self, fault):
        return "s3://lidar/tiles" if fault in ON_S3 else self.lidar

    def _lasts_s(self, fault):
        """Of an undisturbed run of this kind, on warm workers."""
        kind = "client killed on S3" if fault in ON_S3 else "Ctrl-C" if fault in LOCAL else "client killed"
        for _ in range(2 * (kind not in self.lasts_s)):
            with self._output(kind, "timing") as output:
                client, started = self._start(kind, output), time.monotonic()
                assert client.wait(300) == 0, client.log.read_text()
                self.lasts_s[kind] = time.monotonic() - started
        return self.lasts_s[kind]

    @contextmanager
    def _output(self, fault, name):
        """This process reaches S3 directly, so that it can watch while the proxy fails."""
        output = Location(self.s3, f"lidar/{name}") if fault in ON_S3 else Location.of(self.folder / str(name))
        output.make_folder()
        if fault == "disk full":
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", output.path], check=True)
        try:
            yield output
        finally:
            if fault == "disk full":
                subprocess.run(["umount", "--lazy", output.path], check=True)
            with suppress(OSError):  # a late task may still write there
                output.remove()

    def run(self, fault, seed, latest=1.0):
        """The fault comes within this share of a run. Gives the run's exit status, and the tasks done twice."""
        rng = random.Random(seed)
        self._mend_cluster()
        moment_s = rng.uniform(0, latest) * self._lasts_s(fault)
        with self._output(fault, f"{seed}-{FAULTS.index(fault)}") as output, ExitStack() as afterwards:
            client = self._start(fault, output)
            time.sleep(moment_s)
            before = _stamps(output)
            self._disturb(fault, client, output, rng, afterwards)
            status, said = client.wait(120), client.log.read_text()
            assert "Traceback" not in said, said
            assert status == 0 or fault not in ("worker killed", "S3 drops out", "S3 answers 503"), said
            if fault == "Ctrl-C" and len(before) < self.tasks / 2:
                assert status == 128 + signal.SIGINT, said
            self._check_honest(output, status)
            if fault == "disk full":
                (output / "ballast").unlink()
            elif fault in ON_S3:
                self.proxy.fault = None
            elif fault != "task run twice":
                self._mend_cluster()

            stored = len(_stamps(output))
            options = {"workers": 1} if fault == "task run twice" else {"scheduler": self.group.address}
            summary = mapper.metrics(self._lidar(fault), output=output.url, **options)
            if summary.points_decoded:
                assert (output / "run.json").read_json()["last_run"]["tasks"] <= self.tasks - stored
            afterwards.close()
            assert rasters(output) == self.whole
            assert mapper.status(output.url)["state"] == "finished"
            after = _stamps(output)
            twice = sum(after[name] != stamp for name, stamp in before.items())
            assert twice <= MOST_FILES + MOST_SEAMS
        return status, twice

    def _disturb(self, fault, client, output, rng, afterwards):
        if fault == "worker killed":
            kill(rng.choice(self.workers))
        elif fault == "scheduler killed":
            kill(self.scheduler)
        elif fault == "task run twice":
            # The worker sleeps in the middle of a task, and ends it after another run has finished the product.
            kill(sleeper := rng.choice(self.workers), signal.SIGSTOP)
            afterwards.callback(time.sleep, 1)
            afterwards.callback(kill, sleeper, signal.SIGCONT)
            client.kill()
        elif fault == "disk full":
            with suppress(OSError), open((output / "ballast").path, "wb", buffering=0) as ballast:
                while client.poll() is None:
                    with suppress(OSError):
                        ballast.write(bytes(1 << 20))
                        continue
                    time.sleep(0.01)
        elif fault.startswith("S3"):
            self.proxy.fault = 503 if "503" in fault else "drop"
            if fault != "S3 stays away":
                time.sleep(rng.uniform(0.5, 5))
                self.proxy.fault = None
        else:
            family = []
            with suppress(psutil.Error):
                family = psutil.Process(client.pid).children(recursive=True)
            kill(client, signal.SIGINT) if fault == "Ctrl-C" else client.kill()
            client.wait(STOP_S)
            _require_ended(family)

    def _check_honest(self, output, status):
        """Whatever a user could open is right."""
        found = rasters(output)
        if status == 0 or (output / "run.json").exists():
            assert found == self.whole
            assert (output / "run.json").exists()
        assert all(self.whole[name] == data for name, data in found.items())
        if "map.zarr/zarr.json" in found:
            assert all(name in found for name in self.whole if name.startswith("map.zarr/"))


def _stamps(output):
    """By the name of each part, when it was written."""
    stamps = {}
    for work in (output / ".mapper").names():
        with suppress(OSError):
            for part in output.fs.ls((output / ".mapper" / work / "parts").path, detail=True):
                if "/." not in part["name"].rpartition("parts")[2]:
                    stamps[part["name"]] = part.get("mtime") or part["LastModified"]
    return stamps


def _require_ended(family):
    def is_alive(process):
        with suppress(psutil.Error):
            return process.status() != psutil.STATUS_ZOMBIE

    ends = time.monotonic() + STOP_S
    while alive := list(filter(is_alive, family)):
        assert time.monotonic() < ends, alive
        time.sleep(0.05)


@contextmanager
def trials(folder):
    with ExitStack() as stack:
        yield Trials(folder, stack)
