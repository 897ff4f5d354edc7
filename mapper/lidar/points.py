"""Batches of points, and the cut of a batch to what some footprints need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mapper.grid import Box, summed_area
from mapper.kernel import inlined, kernel

POINT = np.dtype([("x", "i4"), ("y", "i4"), ("z", "i4"), ("return_number", "u1"), ("ground", "u1")])
Records = NDArray[np.void]


@dataclass(frozen=True)
class Points:
    """`POINT` records in millimetres, all inside `box_mm`. x and y count from its south-west corner."""

    records: Records
    box_mm: Box

    def __len__(self) -> int:
        return len(self.records)

    def offset_in(self, frame_mm: Box) -> tuple[int, int]:
        """What to add to x and y to count them from the corner of another box."""
        return self.box_mm.x0 - frame_mm.x0, self.box_mm.y0 - frame_mm.y0


@dataclass(frozen=True)
class Halo:
    """How far from a footprint a point can change its variables, along x or y."""

    any_mm: int
    ground_mm: int

    @property
    def widest_mm(self) -> int:
        return max(self.any_mm, self.ground_mm)

    def widen(self, by_mm: int) -> "Halo":
        return Halo(self.any_mm + by_mm, self.ground_mm + by_mm)


@dataclass(frozen=True)
class Region:
    """A box, or the equal parts of it that are set in a (row, column) mask, with a halo."""

    core_mm: Box
    halo: Halo
    mask: NDArray[np.bool_] | None = None

    @cached_property
    def box_mm(self) -> Box:
        return self.core_mm.pad(self.halo.widest_mm)

    @cached_property
    def _summed_mask(self) -> NDArray[np.int32]:
        return summed_area(np.ones((1, 1), bool) if self.mask is None else self.mask)

    def select(self, points: Points) -> Points:
        """The points within the halo."""
        if not points.box_mm.meets(self.box_mm):
            return Points(np.empty(0, POINT), self.box_mm)
        core, halo = self.core_mm, self.halo
        wanted = np.empty(len(points), np.bool_)
        reach_mm = (halo.any_mm, halo.widest_mm)
        size_mm = (core.width, core.height)
        _mark_near(points.records, points.offset_in(core), size_mm, self._summed_mask, reach_mm, wanted)
        # The kernel writes one record past the last that it keeps.
        kept = np.empty(np.count_nonzero(wanted) + 1, POINT)
        _copy_marked(points.records, wanted, points.offset_in(self.box_mm), kept)
        return Points(kept[:-1], self.box_mm)


@inlined
def copy_point(source: np.record, target: np.record, x: int, y: int) -> None:
    target.x, target.y, target.z = x, y, source.z
    target.return_number, target.ground = source.return_number, source.ground


@inlined
def _parts_touched(at_mm: int, reach_mm: int, parts_per_mm: float, parts: int) -> tuple[np.uint32, np.uint32]:
    # Half a millimetre keeps the product clear of whole numbers, so rounding cannot cross an edge.
    first = (at_mm - reach_mm + 0.5) * parts_per_mm
    after = (at_mm + reach_mm + 0.5) * parts_per_mm + 1
    return np.uint32(min(max(first, 0.0), parts)), np.uint32(min(max(after, 0.0), parts))


@kernel
def _mark_near(
    records: Records,
    offset_mm: tuple[int, int],
    size_mm: tuple[int, int],
    summed: NDArray[np.int32],
    reach_mm: tuple[int, int],
    wanted: NDArray[np.bool_],
) -> None:
    rows, columns = summed.shape[0] - 1, summed.shape[1] - 1
    columns_per_mm, rows_per_mm = columns / size_mm[0], rows / size_mm[1]
    for i in range(len(records)):
        point = records[i]
        reach = reach_mm[0] + point.ground * (reach_mm[1] - reach_mm[0])
        west, east = _parts_touched(point.x + offset_mm[0], reach, columns_per_mm, columns)
        south, north = _parts_touched(point.y + offset_mm[1], reach, rows_per_mm, rows)
        wanted[i] = summed[north, east] + summed[south, west] > summed[north, west] + summed[south, east]


@kernel
def _copy_marked(records: Records, wanted: NDArray[np.bool_], offset_mm: tuple[int, int], kept: Records) -> None:
    count = 0
    for i in range(len(records)):
        point = records[i]
        copy_point(point, kept[count], point.x + offset_mm[0], point.y + offset_mm[1])
        count += wanted[i]
