"""From the points around a footprint's centre to the sample that a network is given."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mapper.grid import MM_PER_M
from mapper.kernel import kernel
from mapper.models.network.clearance import clearance_m

# Coverage below this scales a footprint's sums no further.
LEAST_COVERAGE = 0.05

# DBSCAN's radius and least number of points, as in Oehmcke et al. (2024).
_CLUSTER_MM, _CLUSTER_POINTS = 1500, 10
# A footprint is still bare with this share of its points in the canopy: a wire, or a stray return.
_BARE_SHARE = 0.001
# Keeps several times what a network takes, so that augmentation has points to choose from.
_MOST_POINTS = 40_000


@dataclass(frozen=True)
class Footprint:
    """The space that a network looks at. The defaults are those of Oehmcke et al. (2024)."""

    radius_m: float = 15.0
    hexagon: bool = True
    """Whether the circle is cropped to the hexagon with two corners on the x axis."""
    ceiling_m: float = 50.0
    """Points this far above the lowest one are dropped."""
    fewest_points: int = 100
    reads_heights: bool = False
    """Whether z is the height above ground. If not, it is the elevation."""
    canopy_height_m: float = 2.0


@dataclass(frozen=True)
class Sample:
    points: NDArray[np.float32]
    """(n, 4) in metres: x and y from the centre, z from the lowest point, and clearance. Any prefix is a fair draw."""
    coverage: float
    is_bare: bool
    is_cut: bool
    """Whether points reached the ceiling."""

    @property
    def top_m(self) -> float:
        return float(self.points[:, 2].max())

    @property
    def canopy_m(self) -> float:
        """The points' mean clearance."""
        return float(self.points[:, 3].mean())

    @property
    def points_if_whole(self) -> float:
        """How many it would have if all of its footprint had been scanned."""
        return len(self.points) / max(self.coverage, LEAST_COVERAGE)

    def cleared(self) -> "Sample":
        """The same ground with no trees: every point drops by its clearance."""
        points = self.points.copy()
        floor_m = points[:, 2] - points[:, 3]
        points[:, 2], points[:, 3] = floor_m - floor_m.min(), 0
        return replace(self, points=points, is_bare=True)


def take_sample(xyz_mm: NDArray[np.int32], coverage: float, footprint: Footprint) -> Sample | None:
    """`xyz_mm` is (n, 3), with x and y from the centre, in any order. None if there are too few points."""
    if len(xyz_mm) < footprint.fewest_points:
        return None
    lowest_mm, highest_mm = _clustered_range(np.sort(xyz_mm[:, 2]))
    if lowest_mm > highest_mm:
        return None
    base_mm = 0 if footprint.reads_heights else lowest_mm
    top_mm = base_mm + round(footprint.ceiling_m * MM_PER_M) - 1
    hashes = _hashes(xyz_mm, lowest_mm, min(highest_mm, top_mm), base_mm)
    if not len(hashes):
        return None
    hashes.sort()
    xyz_m = _points_of(hashes[:_MOST_POINTS])
    above_m = xyz_m[:, 2] if footprint.reads_heights else clearance_m(xyz_m, footprint.radius_m)
    is_bare = np.count_nonzero(above_m > footprint.canopy_height_m) <= _BARE_SHARE * len(above_m)
    return Sample(np.column_stack([xyz_m, above_m]), coverage, bool(is_bare), highest_mm > top_mm)


@kernel
def _clustered_range(sorted_mm: NDArray[np.int32]) -> tuple[int, int]:
    """The lowest and highest z in any cluster of one-dimensional DBSCAN; (1, 0) if there is none."""
    lowest, highest = 1, 0
    for upward in (True, False):
        for z in sorted_mm[:: 1 if upward else -1]:
            first = np.searchsorted(sorted_mm, z - _CLUSTER_MM)
            end = np.searchsorted(sorted_mm, z + _CLUSTER_MM, side="right")
            if end - first >= _CLUSTER_POINTS:
                lowest, highest = (sorted_mm[first], highest) if upward else (lowest, sorted_mm[end - 1])
                break
    return lowest, highest


# A point's three coordinates fill one word, which is then scrambled by steps that can be undone. Sorting the
# words shuffles the points, in an order that depends on nothing but their coordinates.
_BITS = np.uint64(21)
_FIELD, _MIDDLE_MM = np.uint64((1 << 21) - 1), 1 << 20
_HALF_WORD = np.uint64(32)
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
_UNSCRAMBLE = np.uint64(pow(int(_SCRAMBLE), -1, 1 << 64))


@kernel
def _hashes(xyz_mm: NDArray[np.int32], lowest_mm: int, highest_mm: int, base_mm: int) -> NDArray[np.uint64]:
    hashes = np.empty(len(xyz_mm), np.uint64)
    count = 0
    for i in range(len(xyz_mm)):
        x, y, z = xyz_mm[i, 0], xyz_mm[i, 1], xyz_mm[i, 2]
        word = (np.uint64(max(z - base_mm, 0)) << _BITS | np.uint64(y + _MIDDLE_MM)) << _BITS
        word = (word | np.uint64(x + _MIDDLE_MM)) * _SCRAMBLE
        hashes[count] = (word ^ word >> _HALF_WORD) * _SCRAMBLE
        count += lowest_mm <= z <= highest_mm
    return hashes[:count]


@kernel
def _points_of(hashes: NDArray[np.uint64]) -> NDArray[np.float32]:
    xyz_m = np.empty((len(hashes), 3), np.float32)
    for i in range(len(hashes)):
        word = hashes[i] * _UNSCRAMBLE
        word = (word ^ word >> _HALF_WORD) * _UNSCRAMBLE
        xyz_m[i, 0] = (np.int64(word & _FIELD) - _MIDDLE_MM) / MM_PER_M
        xyz_m[i, 1] = (np.int64(word >> _BITS & _FIELD) - _MIDDLE_MM) / MM_PER_M
        xyz_m[i, 2] = np.int64(word >> _BITS >> _BITS) / MM_PER_M
    return xyz_m
