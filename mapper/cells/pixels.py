"""Sort points by pixel and drop duplicates. Every later step finds its points through this index."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.grid import Box
from mapper.kernel import inlined, kernel, widen
from mapper.lidar.points import POINT, Points, Records, copy_point


@dataclass(frozen=True)
class PixelIndex:
    """Points in row-major pixel order: those of pixel p are `records[starts[p]:starts[p + 1]]`."""

    points: Points
    starts: NDArray[np.uint32]
    pixel_mm: int
    duplicates_mm: NDArray[np.int64]
    """x and y, (n, 2), of each point that was dropped as a duplicate."""

    @property
    def shape(self) -> tuple[int, int]:
        box = self.points.box_mm
        return box.height // self.pixel_mm, box.width // self.pixel_mm


def index_points(batches: Sequence[Points], box_mm: Box, pixel_mm: int) -> PixelIndex:
    """Index the points of the pixels that `box_mm` touches."""
    pixels = box_mm.coarsen(pixel_mm)
    frame = pixels.scale(pixel_mm)
    batches = [batch for batch in batches if batch.box_mm.meets(frame)]
    shape = (pixels.height, pixels.width)
    # A counting sort. Counts sit two places up, so that the cursors of the second pass end as the starts.
    starts = np.zeros(pixels.area + 2, np.uint32)
    for batch in batches:
        _count(batch.records, batch.offset_in(frame), shape, pixel_mm, starts[2:])
    fullest = int(starts.max())
    np.cumsum(starts, out=starts)
    records = np.empty(starts[-1], POINT)
    for batch in batches:
        _scatter(batch.records, batch.offset_in(frame), shape, pixel_mm, starts[1:], records)
    starts = starts[:-1]
    # A table this empty almost never needs a second probe, and so a mispredicted branch.
    slots = np.zeros(1 << max(12, (8 * fullest).bit_length()), np.uint32)
    duplicates = np.empty((len(records), 2), np.int32)
    kept = _drop_duplicates(records, starts, slots, duplicates)
    duplicates_mm = duplicates[: len(records) - kept] + np.array([frame.x0, frame.y0])
    return PixelIndex(Points(records[:kept], frame), starts, pixel_mm, duplicates_mm)


@inlined
def pixel_of(at_mm: int, pixels_per_mm: float) -> int:
    """`at_mm // pixel_mm` for `at_mm >= 0`, without the slow division."""
    return int((at_mm + 0.5) * pixels_per_mm)


@inlined
def run_of(starts: NDArray[np.uint32], columns: int, pixel_mm: int, row: int, x0: int, x1: int) -> tuple[int, int]:
    """The first and the end of the points in those pixels of a row that touch x0 <= x < x1."""
    west, east = max(x0 // pixel_mm, 0), min((x1 - 1) // pixel_mm + 1, columns)
    if west >= east or not 0 <= row * columns < len(starts) - 1:
        return 0, 0
    return widen(starts[row * columns + west]), widen(starts[row * columns + east])


@kernel
def _count(
    records: Records, offset_mm: tuple[int, int], shape: tuple[int, int], pixel_mm: int, counts: NDArray[np.uint32]
) -> None:
    rows, columns = shape
    per_mm = 1 / pixel_mm
    for point in records:
        x, y = point.x + offset_mm[0], point.y + offset_mm[1]
        if 0 <= x < columns * pixel_mm and 0 <= y < rows * pixel_mm:
            counts[np.uint32(pixel_of(y, per_mm) * columns + pixel_of(x, per_mm))] += 1


@kernel
def _scatter(
    records: Records,
    offset_mm: tuple[int, int],
    shape: tuple[int, int],
    pixel_mm: int,
    cursors: NDArray[np.uint32],
    ordered: Records,
) -> None:
    rows, columns = shape
    per_mm = 1 / pixel_mm
    for point in records:
        x, y = point.x + offset_mm[0], point.y + offset_mm[1]
        if 0 <= x < columns * pixel_mm and 0 <= y < rows * pixel_mm:
            pixel = np.uint32(pixel_of(y, per_mm) * columns + pixel_of(x, per_mm))
            at = cursors[pixel]
            cursors[pixel] = at + 1
            copy_point(point, ordered[at], x, y)


@kernel
def _drop_duplicates(
    records: Records, starts: NDArray[np.uint32], slots: NDArray[np.uint32], duplicates: NDArray[np.int32]
) -> int:
    """Compact `records` and `starts` in place, and return how many points are left.

    `slots` is a hash table of kept positions plus one. It is never cleared: an entry from before the
    current pixel counts as empty.
    """
    kept = begin = 0
    mask = len(slots) - 1
    for pixel in range(len(starts) - 1):
        first, end = kept, widen(starts[pixel + 1])
        for i in range(begin, end):
            point = records[i]
            slot = (point.x * 0x4F1BBCDD + point.y * 0x2545F491 + point.z * 0x3C6EF35F) >> 12 & mask
            while slots[slot] > first and not _same_return(records[slots[slot] - 1], point):
                slot = (slot + 1) & mask
            if slots[slot] > first:
                twin = records[slots[slot] - 1]
                twin.marks, twin.pulse = twin.marks | point.marks, min(twin.pulse, point.pulse)
                duplicates[i - kept, 0], duplicates[i - kept, 1] = point.x, point.y
            else:
                copy_point(point, records[kept], point.x, point.y)
                kept += 1
                slots[slot] = kept
        begin, starts[pixel + 1] = end, kept
    return kept


@inlined
def _same_return(a: np.record, b: np.record) -> bool:
    return (a.x == b.x) & (a.y == b.y) & (a.z == b.z) & (a.return_number == b.return_number)
