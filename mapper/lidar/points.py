"""Batches of points, and the cut of a batch to what some footprints need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mapper.grid import Box
from mapper.kernel import inlined, kernel
from mapper.summed_area import summed_area

# `pulse` is a hash that the returns of one pulse share.
POINT = np.dtype([("x", "i4"), ("y", "i4"), ("z", "i4"), ("return_number", "u1"), ("marks", "u1"), ("pulse", "u2")])
Records = NDArray[np.void]
# Marks from the file. Water is also ground, and a single return is its pulse's only one.
GROUND, WATER, BUILDING, SINGLE = 1, 2, 4, 8
# Marks from cleaning. The last two drop the point.
OVER_JUMP, ISOLATED, THINNED = 16, 32, 64
DROPPED = ISOLATED | THINNED

# Cleaning works in squares of 1,024 mm that count from the origin of the map's CRS, whatever the files and cells.
SQUARE_SHIFT = 10
SQUARE_MM = 1 << SQUARE_SHIFT
NO_POINT = np.iinfo(np.int32).max

# A region is looked up in squares of 2 m or more, and of at most this many to a side.
_FINEST_SHIFT, _MOST_SQUARES = 11, 400
# Larger regions are of sparse surveys or large cells, whose halo is a small part of them.
_MOST_TRACKED = 1 << 20


@dataclass(frozen=True)
class Points:
    """`POINT` records in millimetres, all inside `box_mm`. x and y count from its south-west corner."""

    records: Records
    box_mm: Box
    survey: int = 0
    """Its place among the surveys of a task."""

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
    classifies: bool = False
    """Whether the ground is yet to be found, so that the lowest point of any square may be ground."""

    @property
    def widest_mm(self) -> int:
        return max(self.any_mm, self.ground_mm)

    def widen(self, by_mm: int) -> Halo:
        return Halo(self.any_mm + by_mm, self.ground_mm + by_mm, self.classifies)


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
            # Both ends only grow, so their sum tells apart the few different rows.
            _, first, rows = np.unique(south + north, return_index=True, return_inverse=True)
            bands = summed[north[first]] - summed[south[first]]
            near.append((bands.take(east, axis=1) > bands.take(west, axis=1))[rows])
        return np.array(near), shift

    @cached_property
    def _lowest_mm(self) -> NDArray[np.int32]:
        """The lowest z selected so far in each square, which spares an unclassified halo most of its points."""
        squares = self.box_mm.coarsen(SQUARE_MM)
        tracked = self.halo.classifies and squares.area <= _MOST_TRACKED
        return np.full((squares.height, squares.width) if tracked else (0, 0), NO_POINT, np.int32)

    def select(self, points: Points) -> Points:
        """The points within the halo that can matter, and a few that cannot."""
        box = self.box_mm
        kept = np.empty(len(points) if points.box_mm.meets(box) else 0, POINT)
        if len(kept):
            near, shift = self._lookup
            lowest = self.halo.classifies, self._lowest_mm, (box.x0 % SQUARE_MM, box.y0 % SQUARE_MM)
            size_mm = box.width, box.height
            count = _copy_near(points.records, points.offset_in(box), size_mm, near, shift, *lowest, kept)
            kept.resize(count, refcheck=False)
        return Points(kept, box, points.survey)


@inlined
def copy_point(source: np.record, target: np.record, x: int, y: int) -> None:
    target.x, target.y, target.z = x, y, source.z
    target.return_number, target.marks, target.pulse = source.return_number, source.marks, source.pulse


@kernel
def _copy_near(
    records: Records,
    offset_mm: tuple[int, int],
    size_mm: tuple[int, int],
    near: NDArray[np.bool_],
    shift: int,
    classifies: bool,
    lowest_mm: NDArray[np.int32],
    phase_mm: tuple[int, int],
    kept: Records,
) -> int:
    count = 0
    for point in records:
        x, y = point.x + offset_mm[0], point.y + offset_mm[1]
        if not (0 <= x < size_mm[0] and 0 <= y < size_mm[1]):
            continue
        row, column = np.uint32(y >> shift), np.uint32(x >> shift)
        wanted = near[np.uint8(point.marks & GROUND), row, column]
        if classifies and not wanted and near[1, row, column]:
            wanted = True
            if lowest_mm.size:
                square = (y + phase_mm[1]) >> SQUARE_SHIFT, (x + phase_mm[0]) >> SQUARE_SHIFT
                wanted = point.z <= lowest_mm[square]
                lowest_mm[square] = min(lowest_mm[square], point.z)
        if wanted:
            copy_point(point, kept[count], x, y)
            count += 1
    return count
