"""Hand tasks to a Dask cluster, whose workers may join and leave."""

import asyncio
import hashlib
import pickle
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client, KilledWorker, Worker, get_worker
from distributed import Future as DaskFuture
from distributed.utils import sync

from mapper.engine.dask.roster import Roster
from mapper.engine.workers import Needs, Shared, Workers, WorkersDiedError
from mapper.errors import IncompleteError

_KEPT_VALUES = 4
_CHECK_EVERY_S = 1
# More than the deaths after which Dask gives up on a task.
_MOST_TURNOVERS = 6
_thread = threading.local()


class DaskWorkers(Workers):
    def __init__(self, client: Client, needs: Needs, wait_s: float) -> None:
        super().__init__()
        self._client, self._roster = client, Roster(client, needs, wait_s)
        self._unfinished: set[DaskFuture[bytes]] = set()
        self._finished: SimpleQueue[tuple[tuple[Any, ...], Future[bytes]]] = SimpleQueue()
        self._shared = {self._roster.label}

    def start(self) -> None:
        self._roster.start()

    def close(self) -> None:
        self._roster.stop()
        if self._client.status == "running":
            with suppress(OSError):
                self._client.cancel(list(self._unfinished))
                for name in self._shared:
                    self._client.set_metadata(name, None)

    @property
    def count(self) -> int:
        return max(len(self._roster.cpus), 1)

    @property
    def has_room(self) -> bool:
        # A few tasks wait, which hides the scheduler's delay and tells an adaptive cluster to grow.
        return self.running <= self.count + self.count // 8

    @property
    def gpu_list(self) -> str | None:
        return self._roster.label if self._roster.routes else None

    def share[T](self, value: T) -> Shared[T]:
        """The scheduler keeps it by its hash. As the result of a task, it would be dropped and sent again."""
        data = pickle.dumps(value)
        name = f"mapper-{hashlib.sha256(data).hexdigest()}"
        if name not in self._shared:
            self._shared.add(name)
            self._client.set_metadata(name, data)
        return partial(_fetch, name)

    def submit(self, function: Callable[..., object], shared: Shared[Any], *arguments: object) -> None:
        self._roster.check()
        # As bytes, so that the scheduler neither searches a task for dependencies nor loads what it imports.
        task = pickle.dumps((function, shared, arguments))
        future = self._client.submit(_mapper_task, task, pure=False, resources={self._roster.label: 1})
        self._unfinished.add(future)
        loop: Any = self._client.loop
        fetched = asyncio.run_coroutine_threadsafe(self._outcome(future), loop.asyncio_loop)
        fetched.add_done_callback(lambda done: self._finished.put((arguments, done)))
        self.running += 1

    async def _outcome(self, future: DaskFuture[bytes]) -> bytes:
        """Fetched side by side, since a busy worker is slow to answer. Dask's executor loses errors of the fetch."""
        try:
            return await self._client.gather(future, asynchronous=True)
        finally:
            self._unfinished.discard(future)

    def collect(self) -> tuple[tuple[Any, ...], Any]:
        arguments, future = self._next_finished()
        self.running -= 1
        # A task's own errors are in its result, so these are the cluster's.
        if isinstance(error := future.cancelled() or future.exception(), KilledWorker):
            raise WorkersDiedError(arguments)
        if error:
            raise IncompleteError("The scheduler was lost, or cancelled the work. The same command resumes.")
        return arguments, unpack(future.result())

    def _next_finished(self) -> tuple[tuple[Any, ...], Future[bytes]]:
        """Dask would go on for ever restarting a task on workers that leave, in good order, before it ends."""
        generation, turnovers = self._roster.cpus, 0
        while turnovers < _MOST_TURNOVERS:
            with suppress(Empty):
                return self._finished.get(timeout=_CHECK_EVERY_S)
            self._roster.check()
            if (present := self._roster.cpus) and present.isdisjoint(generation):
                generation, turnovers = present, turnovers + 1
        raise IncompleteError(
            f"All workers were replaced {turnovers} times while no task ended. "
            "Give them a longer wall time; the same command resumes."
        )


def _mapper_task(task: bytes) -> bytes:
    def call() -> object:
        function, shared, arguments = pickle.loads(task)
        return function(shared(), *arguments)

    return packed_outcome(call)


def packed_outcome(call: Callable[[], object]) -> bytes:
    """Its result or its error. Dask would lose an error whose traceback is too deep to pickle."""
    try:
        return pickle.dumps(call())
    except Exception as error:
        error.add_note("On a worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
        return pickle.dumps(error.with_traceback(None))


def unpack(outcome: bytes) -> Any:
    if isinstance(value := pickle.loads(outcome), Exception):
        raise value
    return value


def own_worker() -> Worker:
    return getattr(_thread, "worker", None) or get_worker()


def threads_of(worker: Worker, count: int) -> ThreadPoolExecutor:
    """In which `own_worker` works, as it does in a task."""
    return ThreadPoolExecutor(count, initializer=setattr, initargs=(_thread, "worker", worker))


def ask_scheduler(name: str) -> Any:
    """From a task: what its client has left under this name."""
    worker = own_worker()
    if (value := sync(worker.loop, worker.scheduler.get_metadata, keys=[name], default=None)) is None:
        raise IncompleteError("The run has ended.")
    return value


@lru_cache(_KEPT_VALUES)
def _fetch(name: str) -> Any:
    return pickle.loads(ask_scheduler(name))
