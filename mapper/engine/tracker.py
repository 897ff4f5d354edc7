"""What a run tells `mapper status`: its stage, its failures, and a coarse map of its files."""

import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import Any

import numpy as np

from mapper.engine.plan import FileTask, Plan
from mapper.grid import MM_PER_M, Box
from mapper.progress import MARKS, Listener, Progress

STATUS_VERSION = 1
_MOST_SQUARES, _MOST_FAILURES = 72, 1000
_FILES, _DONE, _FAILED = range(3)


class Tracker:
    """It is also the run's listener, and passes events on to the user's."""

    def __init__(self, listener: Listener | None) -> None:
        self.check: Callable[[], None] = lambda: None
        """Called at every event."""
        self.workers = 0
        self.error = ""
        self._listener, self._started = listener, time.time()
        self._has_begun = False
        self._stage: dict[str, Any] = {}
        self._failures: dict[str, None] = {}
        self._map = Box(0, 0, 0, 0), 1, np.zeros((3, 0, 0), np.int32)

    def __call__(self, event: Progress) -> None:
        self.check()
        started = self._stage["started"] if event.done else time.time()
        self._stage = asdict(event) | {"started": started}
        if self._listener:
            self._listener(event)

    def begin(self) -> None:
        """A run that is refused, or has nothing to do, leaves the status of the one before."""
        self._has_begun = True

    def plan(self, plan: Plan, finished: Collection[str]) -> None:
        if not (tasks := plan.files + plan.unread):
            return
        extent_mm = Box.around(task.file.box_mm for task in tasks)
        side_mm = -(-max(extent_mm.width, extent_mm.height) // _MOST_SQUARES)
        squares = extent_mm.shift(-extent_mm.x0, -extent_mm.y0).coarsen(side_mm)
        self._map = extent_mm, side_mm, np.zeros((3, squares.height, squares.width), np.int32)
        for task in tasks:
            self._count(_FILES, task.file.box_mm)
            if task.file.fault:
                self.fail(task.file.box_mm, task.file.fault)
            elif task.key in finished:
                self.finish(task)

    def finish(self, task: FileTask) -> None:
        self._count(_DONE, task.file.box_mm)

    def fail(self, box_mm: Box | None, message: str) -> None:
        if box_mm:
            self._count(_FAILED, box_mm)
        self._failures[message] = None

    def _count(self, kind: int, box_mm: Box) -> None:
        extent_mm, side_mm, counts = self._map
        x0, y0, x1, y1 = box_mm.clip(extent_mm).shift(-extent_mm.x0, -extent_mm.y0).coarsen(side_mm)
        counts[kind, y0:y1, x0:x1] += 1

    def status(self) -> dict[str, Any]:
        if not self._has_begun:
            return {}
        extent_mm, side_mm, (files, done, failed) = self._map
        outside, waiting, begun, whole, failure = MARKS
        marks = np.select([failed > 0, files == 0, done >= files, done > 0], [failure, outside, whole, begun], waiting)
        failures = list(self._failures)
        return {
            "format_version": STATUS_VERSION,
            "started": self._started,
            "stage": self._stage or None,
            "workers": self.workers,
            "error": self.error or None,
            "failure_count": len(failures),
            "failures": failures[:_MOST_FAILURES],
            "map": {
                "west": extent_mm.x0 / MM_PER_M,
                "south": extent_mm.y0 / MM_PER_M,
                "square_m": side_mm / MM_PER_M,
                "rows": ["".join(row) for row in marks[::-1]],
            },
        }
