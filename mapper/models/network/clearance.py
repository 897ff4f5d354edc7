"""How far each point lies above the lowest returns around it, from one footprint's x, y and z alone.

It tells bare slopes from forest without a ground class, and is too rough to serve as a terrain model.
"""

import numpy as np
from numpy.typing import NDArray

from mapper.cells.planes import NO_SUMS, add_point, fit_plane
from mapper.kernel import inlined, kernel

_COLUMN_M = 3.0
_PLANE_ROUNDS, _STIFFNESS_M2 = 12, 0.01
# A lowest return this far above the plane has half the weight of one on it.
_HALF_WEIGHT_M = 0.5
# Lowest returns that stay higher than this above the plane are taken for crowns that hide the ground.
_HIGHEST_FLOOR_M = 3.0


@kernel
def clearance_m(xyz_m: NDArray[np.float32], radius_m: float) -> NDArray[np.float32]:
    """`xyz_m` is (n, 3), with x and y from the footprint's centre."""
    side = int(2 * radius_m / _COLUMN_M) + 1
    lowest = np.full((side * side, 3), np.inf)
    columns = np.empty(len(xyz_m), np.uint32)
    for i in range(len(xyz_m)):
        column = columns[i] = _column(xyz_m[i, 1], radius_m, side) * side + _column(xyz_m[i, 0], radius_m, side)
        if xyz_m[i, 2] < lowest[column, 2]:
            lowest[column, 0], lowest[column, 1], lowest[column, 2] = xyz_m[i, 0], xyz_m[i, 1], xyz_m[i, 2]
    level, east, north = _plane_under(lowest[lowest[:, 2] < np.inf])

    above = np.empty(len(xyz_m), np.float32)
    floor = np.full(side * side, np.inf)
    for i in range(len(xyz_m)):
        above[i] = xyz_m[i, 2] - level - east * xyz_m[i, 0] - north * xyz_m[i, 1]
        floor[columns[i]] = min(floor[columns[i]], above[i])
    # A morphological opening keeps the terrain's bends and removes single columns with no ground return.
    floor = -_lowest_around(-_lowest_around(floor, side), side)
    for i in range(len(xyz_m)):
        above[i] -= min(floor[columns[i]], _HIGHEST_FLOOR_M)
    return above


@inlined
def _column(at_m: float, radius_m: float, side: int) -> int:
    return min(max(int((at_m + radius_m) * (1 / _COLUMN_M)), 0), side - 1)


@kernel
def _plane_under(xyz_m: NDArray[np.float64]) -> tuple[float, float, float]:
    """Level and slopes, by least squares that gives ever less weight to the points above the plane."""
    level = east = north = 0.0
    for done in range(_PLANE_ROUNDS):
        sums = NO_SUMS
        for x, y, z in xyz_m:
            above = max(z - level - east * x - north * y, 0.0) if done else 0.0
            sums = add_point(sums, x, y, z, 1 / (1 + (above / _HALF_WEIGHT_M) ** 2))
        level, east, north, _ = fit_plane(sums, _STIFFNESS_M2)
    return level, east, north


@kernel
def _lowest_around(values: NDArray[np.float64], side: int) -> NDArray[np.float64]:
    """The least finite value of each finite column's 3 × 3 neighbourhood."""
    lowest = values.copy()
    for at in np.flatnonzero(np.isfinite(values)):
        row, column = divmod(int(at), side)
        for y in range(max(row - 1, 0), min(row + 2, side)):
            for x in range(max(column - 1, 0), min(column + 2, side)):
                if np.isfinite(values[y * side + x]):
                    lowest[at] = min(lowest[at], values[y * side + x])
    return lowest
