"""How tasks are handed out, and how many processes a job repays."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mapper.errors import IncompleteError
from mapper.storage import Location

type Shared[T] = Callable[[], T]
"""Gives a value in any worker, which fetches it once."""

# Starting and stopping workers takes about as long as mapping this many points.
START_POINTS = 8_000_000
WORKER_BYTES = 1 << 30
DEATH_ADVICE = "most likely for lack of memory. Give each more, or use fewer --workers."


@dataclass(frozen=True)
class Needs:
    """What a worker must have before it is given tasks."""

    files: tuple[Location, ...] = ()
    device: str = ""
    """Of the network, if there is one. With `cuda`, and with `auto` if there are any, GPU workers run it."""


class WorkersDiedError(IncompleteError):
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        super().__init__(f"Workers died several times on one task, {DEATH_ADVICE} The same command resumes.")
        self.arguments = arguments


class Workers:
    """One worker, which is this process. `DaskWorkers` are the other kind."""

    def __init__(self) -> None:
        self.running = 0
        self._results: deque[tuple[tuple[Any, ...], Any]] = deque()

    @property
    def count(self) -> int:
        """Of those that take tasks now."""
        return 1

    @property
    def has_room(self) -> bool:
        return self.running < self.count

    @property
    def gpu_list(self) -> str | None:
        """The name under which the scheduler lists GPU workers, if they run the network."""
        return None

    def share[T](self, value: T) -> Shared[T]:
        return lambda: value

    def submit(self, function: Callable[..., object], shared: Shared[Any], *arguments: object) -> None:
        """Have some worker call `function(shared(), *arguments)`."""
        self._results.append((arguments, function(shared(), *arguments)))
        self.running += 1

    def collect(self) -> tuple[tuple[Any, ...], Any]:
        """Wait for any task, and give its arguments and its result."""
        self.running -= 1
        return self._results.popleft()

    def map[T](
        self, function: Callable[[Any, Any], T], shared: Shared[Any], arguments: Iterable[object]
    ) -> Iterator[T]:
        """Results in the order in which they finish."""
        for argument in arguments:
            self.submit(function, shared, argument)
            while not self.has_room:
                yield self.collect()[1]
        while self.running:
            yield self.collect()[1]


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
