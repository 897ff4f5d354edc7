"""Cut a task's cells into windows whose points fit a worker's memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mapper.cells.delaunay import LARGEST_COORDINATE_MM
from mapper.engine.job import Job
from mapper.grid import MM_PER_M, Box, CellSet
from mapper.kernel import kernel
from mapper.lidar.points import GROUND, Points, Records
from mapper.lidar.tiles import Survey

WINDOW_POINTS = 5_000_000
WINDOW_PIXELS = 1 << 21
WINDOW_CELLS = 1 << 15
# With the widest halo around it, a window stays within the range that the triangulation can take.
_WIDEST_MM = LARGEST_COORDINATE_MM // 8
# The triangulation makes a ground point take this many times the memory of another.
_GROUND_WEIGHT = 3
# Sizes are estimated from one point in this many; a prime, to miss any rhythm in the returns.
_SAMPLING = 31

Source = Callable[[], Iterable[Points]]


def windows(
    cells: CellSet, source: Source, surveys: Sequence[Survey], job: Job
) -> Iterator[tuple[CellSet, list[Points]]]:
    """Yield groups of the cells, each with at least the points in its halo.

    `source` is read once if all fit. If not, it is read again for each window and never held whole.
    """
    if not cells.mask.any():
        return
    cells = cells.trim()
    box_mm = job.grid.box_mm(cells.box)
    load = np.zeros(cells.mask.shape, np.int64)
    held: list[Points] | None = []
    count = 0
    for points in source():
        _add_load(points.records, points.offset_in(box_mm), job.grid.cell_mm, load)
        count += len(points)
        if held is None or count > WINDOW_POINTS:
            held = None
        else:
            held.append(points)
    for window in _split(cells.box, cells, load, job):
        part = cells.clip(window).trim()
        regions = [job.region(part, survey.classifies) for survey in surveys]
        near = (p for p in (source() if held is None else held) if p.box_mm.meets(regions[p.survey].box_mm))
        if batches := [regions[p.survey].select(p) if held is None else p for p in near]:
            yield part, batches
        del batches  # before the next window is read


def _split(window: Box, cells: CellSet, load: NDArray[np.int64], job: Job) -> Iterator[Box]:
    index = window.index_in(cells.box)
    if not cells.mask[index].any():
        return
    pixels = window.area * (job.grid.cell_mm / MM_PER_M / job.settings.pixel_m) ** 2
    fits = load[index].sum() <= WINDOW_POINTS and pixels <= WINDOW_PIXELS and window.area <= WINDOW_CELLS
    narrow = max(window.width, window.height) * job.grid.cell_mm <= _WIDEST_MM
    if (fits and narrow) or window.area == 1:
        yield window
    else:
        for half in window.halves():
            yield from _split(half, cells, load, job)


@kernel
def _add_load(records: Records, offset_mm: tuple[int, int], cell_mm: int, load: NDArray[np.int64]) -> None:
    rows, columns = load.shape
    per_mm = 1 / cell_mm
    for point in records[::_SAMPLING]:
        column, row = (point.x + offset_mm[0] + 0.5) * per_mm, (point.y + offset_mm[1] + 0.5) * per_mm
        if 0 <= column < columns and 0 <= row < rows:
            load[int(row), int(column)] += _SAMPLING * (_GROUND_WEIGHT if point.marks & GROUND else 1)
