"""Progress is a stream of events; a bar or a log is one listener."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

# Of the squares in a map of progress.
MARKS = {" ": "no lidar", ".": "waiting", "+": "begun", "#": "done", "X": "failed"}


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of a stage are finished. The first event of a stage has `done` 0."""

    stage: str
    done: int
    total: int
    unit: str


Listener = Callable[[Progress], None]


class Stage:
    """Counts the work of one stage and tells the listener, if there is one."""

    def __init__(self, listener: Listener | None, name: str, total: int, unit: str) -> None:
        self._listener, self._name, self._total, self._unit = listener, name, total, unit
        self._done = 0
        self.advance(0)

    def counting[T](self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()

    def advance(self, by: int = 1) -> None:
        self._done += by
        if self._listener and self._total:
            self._listener(Progress(self._name, self._done, self._total, self._unit))
