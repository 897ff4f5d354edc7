"""What a worker does with a task. A task that runs twice writes the same part twice."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from mapper.engine.cell_values import map_cells
from mapper.engine.job import Job
from mapper.engine.parts import write_part
from mapper.engine.plan import FileTask, SeamTask
from mapper.engine.strips import LostStripsError, read_strips, write_strips
from mapper.engine.windows import Source, windows
from mapper.grid import Box, CellSet
from mapper.lidar.catalog import checked_extent
from mapper.lidar.points import Points
from mapper.lidar.reader import read_points


@dataclass(frozen=True)
class Receipt:
    """A task that reports a fault wrote nothing. The next plan makes up for it."""

    true_box_mm: Box | None = None
    """Set if the file's points reach cells that its header did not claim."""
    lost_strips: str | None = None


class _FalseBoundsError(Exception):
    """Unwinds the strips of a file whose header claimed too little."""


def decode_file(job: Job, task: FileTask, wants_strips: bool, wants_part: bool) -> Receipt:
    counts: Counter[str] = Counter()
    held: list[Points] = []
    boxes_mm = []
    holds = wants_part and not task.claim.spills
    try:
        with ExitStack() as stack:
            strips = stack.enter_context(write_strips(job, task)) if wants_strips else None
            for points in read_points(task.file.location, job.settings, job.heights, counts):
                boxes_mm.append(points.box_mm)
                if strips:
                    strips.add(points)
                if holds:
                    held.append(points)
            reached = [job.cells_reached(box_mm) for box_mm in boxes_mm]
            if any(cells.clip(task.claim.cells).area < cells.area for cells in reached):
                raise _FalseBoundsError
    except _FalseBoundsError:
        return Receipt(true_box_mm=checked_extent(task.file.location, Box.around(boxes_mm)))
    if holds:
        own = CellSet(task.claim.cells, ~task.seams_in(task.claim.cells).mask)
        _finish(job, task.key, own, lambda: held, counts)
    elif wants_part:
        write_part(job.parts / task.key, [], counts)
    return Receipt()


def finish_seams(job: Job, task: SeamTask) -> Receipt:
    try:
        _finish(job, task.key, task.cells(), lambda: read_strips(job, task), Counter())
    except LostStripsError as error:
        return Receipt(lost_strips=error.args[0])
    return Receipt()


def _finish(job: Job, key: str, cells: CellSet, source: Source, counts: Counter[str]) -> None:
    pieces = []
    for window, batches in windows(cells, source, job):
        pieces.append(map_cells(window, batches, job, counts))
        del batches  # before the next window is read
    write_part(job.parts / key, pieces, counts)
