"""The tasks of a plan whose parts are missing, in an order that keeps scratch small."""

from collections import Counter, defaultdict, deque
from collections.abc import Set

from mapper.engine.plan import Plan, SeamTask
from mapper.engine.tasks import Decoding, Step

MOST_FILES, MOST_SEAMS = 4, 16
_MOST_POINTS = 64_000_000
# Batches shrink until each worker has this many ahead of it, which bounds scratch and evens out the finish.
_FILE_BATCHES, _SEAM_BATCHES = 64, 4


def files_in_batch(files_left: int, workers: int) -> int:
    return min(max(files_left // (_FILE_BATCHES * workers), 1), MOST_FILES)


class Backlog:
    def __init__(self, plan: Plan, parts: Set[str], strips: Set[str]) -> None:
        """`parts` and `strips` name those that are stored."""
        seams = [task for task in plan.seams if task.key not in parts]
        self._readers = Counter(key for task in seams for key in task.strips)
        unwritten = self._readers.keys() - strips
        wanted = (Decoding(task, task.strips_key in unwritten, task.key not in parts) for task in plan.files)
        self.files = deque(step for step in wanted if step.wants_strips or step.wants_part)
        self.seams_left = len(seams)
        self.again: deque[Step] = deque()
        """To be done alone."""
        # Those around a file that cannot be read are kept for when it is mended.
        kept = {key for task in plan.seams if task.unread for key in task.strips}
        self._readers.update(kept)
        self._used = list(strips - self._readers.keys())
        self._ready: deque[SeamTask] = deque()
        self._waiting: defaultdict[str, list[SeamTask]] = defaultdict(list)
        self._lacking: Counter[str] = Counter()
        for task in seams:
            for key in unwritten.intersection(task.strips):
                self._waiting[key].append(task)
                self._lacking[task.key] += 1
            if not self._lacking[task.key]:
                self._ready.append(task)

    def __bool__(self) -> bool:
        return bool(self.again or self._ready or self.files)

    def take(self, workers: int) -> tuple[list[Step], list[str]]:
        """A batch of tasks, and the strips that no task needs any more."""
        used, self._used = self._used, []
        if self.again:
            return [self.again.popleft()], used
        steps: list[Step] = []
        # The last files go before the seams, whose shorter tasks then even out the finish.
        if not 0 < len(self.files) <= 2 * workers:
            most = MOST_SEAMS if self.files else min(self.seams_left // (_SEAM_BATCHES * workers) + 1, MOST_SEAMS)
            steps += (self._ready.popleft() for _ in range(min(most, len(self._ready))))
        if len(steps) < MOST_SEAMS or not self._ready:
            points = 0
            for _ in range(files_in_batch(len(self.files), workers)):
                if self.files and points < _MOST_POINTS:
                    steps.append(step := self.files.popleft())
                    points += step.task.file.points
        return steps, used

    def strips_written(self, key: str) -> None:
        for task in self._waiting.pop(key, ()):
            self._lacking[task.key] -= 1
            if not self._lacking[task.key]:
                del self._lacking[task.key]
                self._ready.append(task)

    def seams_done(self, task: SeamTask) -> None:
        self.seams_left -= 1
        self._readers.subtract(task.strips.keys())
        self._used += (key for key in task.strips if not self._readers[key])
