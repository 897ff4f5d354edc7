"""Where tasks run: in this process, or on a local Dask cluster when the job repays starting one."""

import logging
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from mapper.errors import IncompleteError

# Starting and stopping workers takes about as long as mapping this many points.
START_POINTS = 8_000_000
WORKER_BYTES = 1 << 30

_LOOPBACK = "127.0.0.1"
_RESTART_S = 30
# Ctrl-C reaches the whole process group. The client then stops the workers, and they print no traceback.
_IGNORE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
_DASK_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    # Keeps glibc's default: Dask's own trims the heap so eagerly that every batch faults its pages in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


@dataclass(frozen=True)
class Workers:
    """`submit(function, *args)` runs `function(shared, *args)`, where `shared` reaches each worker once."""

    count: int
    submit: Callable[..., Future[Any]]

    def map(self, function: Callable[..., Any], arguments: Iterable[object]) -> Iterator[Any]:
        """Results in the order in which they finish, with a bounded number of tasks in flight."""
        running: set[Future[Any]] = set()
        for argument in arguments:
            running.add(self.submit(function, argument))
            finished, running = wait(running, None if len(running) > 2 * self.count else 0, FIRST_COMPLETED)
            yield from (future.result() for future in finished)
        yield from (future.result() for future in as_completed(running))


def core_count(requested_workers: int | None) -> int:
    """The cores that a command may use."""
    if requested_workers is not None:
        return requested_workers
    from dask.system import CPU_COUNT  # respects the limits of a container or a batch system

    return CPU_COUNT


def worker_count(requested: int | None, points: int, tasks: int, worker_bytes: int = WORKER_BYTES) -> int:
    if requested is not None:
        return max(min(requested, tasks), 1)
    if points < START_POINTS or tasks == 1:
        return 1
    from distributed.system import MEMORY_LIMIT  # respects the limits of a container or a batch system

    count = max(min(core_count(None), MEMORY_LIMIT // worker_bytes - 1, tasks), 1)
    return count if points - points / count > START_POINTS else 1


@contextmanager
def start_workers(count: int, shared: object) -> Iterator[Workers]:
    if count > 1:
        with _local_cluster(count, shared) as workers:
            yield workers
        return

    def run_now(function: Callable[..., object], *args: object) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(shared, *args))
        return future

    # BLAS threads would spin between the small products of the posterior.
    with threadpool_limits(1):
        yield Workers(1, run_now)


@contextmanager
def _local_cluster(count: int, shared: object) -> Iterator[Workers]:
    import dask.config
    from distributed import Client, KilledWorker, LocalCluster

    with (
        dask.config.set(_DASK_CONFIG),
        _hidden_main_module(),
        LocalCluster(
            n_workers=count,
            threads_per_worker=1,  # the LAZ decoder holds the GIL
            memory_limit=0,  # tasks bound their own memory, and leave Dask nothing to spill
            host=_LOOPBACK,
            dashboard_address=f"{_LOOPBACK}:0",  # the default listens on every interface
            scheduler_kwargs={"dashboard": False},
            preload=[_IGNORE_CTRL_C],
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        # A task and not scattered data, so that it survives the death of the workers that hold it.
        remote = client.submit(_identity, shared, pure=False)
        executor = client.get_executor(pure=False)
        try:
            yield Workers(count, lambda function, *args: executor.submit(function, remote, *args))
        except KilledWorker as error:
            with suppress(TimeoutError):  # Dask fails to close a worker that it is restarting
                client.wait_for_workers(count, timeout=_RESTART_S)
            raise IncompleteError(
                "Workers died several times on one task, most likely for lack of memory. "
                "Run the same command with fewer --workers to resume."
            ) from error


def _identity(value: object) -> object:
    return value


@contextmanager
def _hidden_main_module() -> Iterator[None]:
    """Spawned workers import the caller's script, and so would run it again unless it guards against that."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
