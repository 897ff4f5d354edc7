"""Find the ground in an unclassified cloud, among the lowest points of the squares of a fixed lattice.

Openings of growing size remove what stands out, as in the simple morphological filter (Pingel, Clarke and
McBride 2013). Local planes then drop low shrubs and win back the ridges that openings cut. Each step
looks a fixed number of squares away, so the result does not depend on tiling.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mapper.cells.planes import NO_SUMS, add_point, fit_plane
from mapper.grid import Box
from mapper.kernel import kernel, widen
from mapper.lidar.points import GROUND, NO_POINT, POINT, SQUARE_MM, SQUARE_SHIFT, Points, Records

# A lowest point is noise unless this many others within these squares are about level with it.
_SUPPORTERS, _SUPPORT_SQUARES, _LEVEL_MM = 3, 6, 1000
# By radius in squares, how far ground may sink from one opening to the next.
_SINKING_MM = {1: 150, 2: 300, 4: 600, 8: 1200, 12: 1800}
_PLANE_SQUARES, _REGROWTHS = 3, 4
# How far above the plane of its neighbours ground stays, and is won back. Slope and distance add to both.
_STAYS_MM, _REGROWS_MM, _PER_SLOPE_MM, _PER_DISTANCE = 300, 150, 100, 0.05
_PIT_MM, _SPIKE_MM = 1500, 1000
_STIFFNESS_MM2 = 50_000.0
FILTER_REACH_MM = (1 + _SUPPORT_SQUARES + 2 * max(_SINKING_MM) + (1 + _REGROWTHS) * _PLANE_SQUARES) * SQUARE_MM


def find_ground(batches: Sequence[Points], box_mm: Box) -> Points:
    """The ground in `box_mm`, which is final where `batches` hold the lowest points within `FILTER_REACH_MM`."""
    squares = box_mm.pad(FILTER_REACH_MM).coarsen(SQUARE_MM)
    frame = squares.scale(SQUARE_MM)
    # z, then the position in the square, so that ties do not depend on order.
    keys = np.full((squares.height, squares.width), NO_POINT << 32, np.int64)
    for batch in batches:
        if batch.box_mm.meets(frame):
            _keep_lowest(batch.records, batch.offset_in(frame), keys)
    z_mm = _supported((keys >> 32).astype(np.int32))
    ground, smooth = _open_progressively(z_mm)
    ground &= _near_plane(keys, ground, ground, _STAYS_MM, True)
    won = ground
    for _ in range(_REGROWTHS):
        asked = smooth & ~ground & _extreme(np.maximum, won, _PLANE_SQUARES)
        won = _near_plane(keys, ground, asked, _REGROWS_MM, False)
        ground = ground | won
    rows, columns = np.nonzero(ground)
    found, records = keys[ground], np.zeros(len(rows), POINT)
    records["x"], records["y"] = columns * SQUARE_MM + (found >> 16 & 0xFFFF), rows * SQUARE_MM + (found & 0xFFFF)
    records["z"], records["marks"] = found >> 32, GROUND
    return Points(records, frame)


@kernel
def _keep_lowest(records: Records, offset_mm: tuple[int, int], keys: NDArray[np.int64]) -> None:
    rows, columns = keys.shape
    for point in records:
        x, y = point.x + offset_mm[0], point.y + offset_mm[1]
        if 0 <= x < columns * SQUARE_MM and 0 <= y < rows * SQUARE_MM:
            square = np.uint32(y >> SQUARE_SHIFT), np.uint32(x >> SQUARE_SHIFT)
            keys[square] = min(keys[square], widen(point.z) << 32 | (x & SQUARE_MM - 1) << 16 | y & SQUARE_MM - 1)


@kernel
def _supported(z_mm: NDArray[np.int32]) -> NDArray[np.int32]:
    """Without the points that stand alone. A few below the ground would drag every opening down with them."""
    kept, reach = np.full_like(z_mm, NO_POINT), _SUPPORT_SQUARES
    for row in range(reach, z_mm.shape[0] - reach):
        for column in range(reach, z_mm.shape[1] - reach):
            z, level = widen(z_mm[row, column]), 0
            if z == NO_POINT:
                continue
            for step in range(2 * reach + 1):  # the nearest rows first
                for other in z_mm[row + (step + 1) // 2 * (1 - 2 * (step & 1)), column - reach : column + reach + 1]:
                    level += abs(other - z) <= _LEVEL_MM
                if level > _SUPPORTERS:
                    kept[row, column] = z
                    break
    return kept


def _open_progressively(z_mm: NDArray[np.int32]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The squares that no opening lowers much, and those that the smallest does not."""
    occupied = z_mm != NO_POINT
    ground, smooth, before = occupied.copy(), occupied, z_mm
    for radius, most_mm in _SINKING_MM.items():
        # A window centred far off the survey would hold a few points of its rim, and keep them even in a crown.
        centred = _extreme(np.maximum, occupied, min(max(2, radius // 2), radius))
        opened = _extreme(np.maximum, np.where(centred, _extreme(np.minimum, z_mm, radius), -NO_POINT), radius)
        sunk_mm = before - opened
        ground &= sunk_mm <= most_mm
        if before is z_mm:
            smooth = occupied & (sunk_mm <= _SPIKE_MM)
        before = opened
    return ground, smooth


def _extreme(choose: np.ufunc, values: np.ndarray, radius: int) -> np.ndarray:
    """The least or greatest value within `radius` squares along both axes, in steps that double."""
    for _ in range(2):
        reached = 0
        while reached < radius:
            step = min(reached + 1, radius - reached)
            wider = values.copy(order="K")
            choose(wider[step:], values[:-step], out=wider[step:])
            choose(wider[:-step], values[step:], out=wider[:-step])
            values, reached = wider, reached + step
        values = values.T
    return values


@kernel
def _near_plane(
    keys: NDArray[np.int64], ground: NDArray[np.bool_], asked: NDArray[np.bool_], above_mm: int, if_alone: bool
) -> NDArray[np.bool_]:
    """Whether each asked square's point lies on the plane of the ground around it."""
    near, reach = np.zeros_like(ground), _PLANE_SQUARES
    for row in range(reach, keys.shape[0] - reach):
        for column in range(reach, keys.shape[1] - reach):
            if not asked[row, column]:
                continue
            own, sums, nearest2 = keys[row, column], NO_SUMS, math.inf
            # The nearest ring is enough where most of it is ground.
            ring = 1 if ground[row - 1 : row + 2, column - 1 : column + 2].sum() > 6 else reach
            for north in range(-ring, ring + 1):
                for east in range(-ring, ring + 1):
                    square = np.uint32(row + north), np.uint32(column + east)
                    if ground[square] and (north or east):
                        key = keys[square]
                        x = float(east * SQUARE_MM + (key >> 16 & 0xFFFF) - (own >> 16 & 0xFFFF))
                        y = float(north * SQUARE_MM + (key & 0xFFFF) - (own & 0xFFFF))
                        nearest2 = min(nearest2, x * x + y * y)
                        sums = add_point(sums, x, y, float((key >> 32) - (own >> 32)), 1 / (x * x + y * y + 1e6))
            if sums[0]:
                plane_mm, east_slope, north_slope, _ = fit_plane(sums, _STIFFNESS_MM2)
                slack_mm = _PER_SLOPE_MM * math.sqrt(east_slope**2 + north_slope**2) + _PER_DISTANCE * math.sqrt(
                    nearest2
                )
                near[row, column] = -_PIT_MM - slack_mm < -plane_mm < above_mm + slack_mm
            else:
                near[row, column] = if_alone
    return near
