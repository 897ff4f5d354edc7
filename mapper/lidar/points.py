"""Batches of points, and the cut of a batch to what some footprints need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mapper.grid import Box, summed_area
from mapper.kernel import inlined, kernel

POINT = np.dtype([("x", "i4"), ("y", "i4"), ("z", "i4"), ("return_number", "u1"), ("ground", "u1")])
Records = NDArray[np.void]

# A region is looked up in squares of 2 m or more, and of at most this many to a side.
_FINEST_SHIFT, _MOST_SQUARES = 11, 400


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
    def _lookup(self) -> tuple[NDArray[np.bool_], int]:
        """Whether to keep the other (0) and the ground (1) points of each small square, and log2 of its side."""
        box, core = self.box_mm, self.core_mm
        shift = max(_FINEST_SHIFT, (max(box.width, box.height) // _MOST_SQUARES).bit_length())
        summed = summed_area(np.ones((1, 1), bool) if self.mask is None else self.mask)

        def parts_near(length_mm: int, parts: int, reach_mm: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
            edges_mm = np.arange(-self.halo.widest_mm, length_mm + self.halo.widest_mm, 1 << shift)
            first, last = (edges_mm - reach_mm), (edges_mm + (1 << shift) - 1 + reach_mm)
            return (first * parts // length_mm).clip(0, parts), (last * parts // length_mm + 1).clip(0, parts)

        near = []
        for reach_mm in (self.halo.any_mm, self.halo.widest_mm):
            west, east = parts_near(core.width, summed.shape[1] - 1, reach_mm)
            south, north = parts_near(core.height, summed.shape[0] - 1, reach_mm)
            bands = summed[north] - summed[south]
            near.append(bands.take(east, axis=1) > bands.take(west, axis=1))
        return np.array(near), shift

    def select(self, points: Points) -> Points:
        """The points within the halo, and a few just beyond it."""
        box = self.box_mm
        kept = np.empty(len(points) if points.box_mm.meets(box) else 0, POINT)
        if len(kept):
            count = _copy_near(points.records, points.offset_in(box), (box.width, box.height), *self._lookup, kept)
            kept.resize(count, refcheck=False)
        return Points(kept, box)


@inlined
def copy_point(source: np.record, target: np.record, x: int, y: int) -> None:
    target.x, target.y, target.z = x, y, source.z
    target.return_number, target.ground = source.return_number, source.ground


@kernel
def _copy_near(
    records: Records,
    offset_mm: tuple[int, int],
    size_mm: tuple[int, int],
    near: NDArray[np.bool_],
    shift: int,
    kept: Records,
) -> int:
    count = 0
    for point in records:
        x, y = point.x + offset_mm[0], point.y + offset_mm[1]
        if 0 <= x < size_mm[0] and 0 <= y < size_mm[1] and near[point.ground, y >> shift, x >> shift]:
            copy_point(point, kept[count], x, y)
            count += 1
    return count
