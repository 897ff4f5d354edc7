"""Find roofs that a survey has not classified: planes that stop every pulse at its first return."""

import numpy as np
from numpy.typing import NDArray

from mapper.cells.pixels import run_of
from mapper.cells.planes import NO_SUMS, add_point, fit_plane
from mapper.kernel import kernel
from mapper.lidar.points import BUILDING, SQUARE_MM, Records

# What a square holds: single returns well above the ground, and any other return.
SOLID, OPEN = 1, 2
# Three by three squares seed a roof if they are solid and their points lie on a plane. The fewer the points,
# the closer they must lie, since a few can be planar by chance.
_FEWEST_POINTS, _ROUGHEST_MM, _STEEPEST = 8, 80, 1.8
# A seed's plane takes the points around it that are no higher than this over it: eaves, walls and chimneys too.
_SPREAD_MM, _OVER_PLANE_MM = 4000, 1200
# No tree or roof begins this high.
ALOFT_MM = 98_304


@kernel
def mark_roofs(
    records: Records,
    heights_mm: NDArray[np.int32],
    pixels: tuple[NDArray[np.uint32], int, int],
    offset_mm: tuple[int, int],
    squares: NDArray[np.uint8],
) -> int:
    """Returns the number of seeds. `offset_mm` is the position of the points' corner among the squares."""
    seeds = 0
    for row in range(1, squares.shape[0] - 1):
        for column in range(1, squares.shape[1] - 1):
            if squares[row, column] == SOLID:
                held = 0
                for north in range(row - 1, row + 2):
                    held |= squares[north, column - 1] | squares[north, column] | squares[north, column + 1]
                if held == SOLID:
                    x, y = (
                        (2 * column + 1) * SQUARE_MM // 2 - offset_mm[0],
                        (2 * row + 1) * SQUARE_MM // 2 - offset_mm[1],
                    )
                    seeds += _try_seed(records, heights_mm, pixels, x, y)
    return seeds


@kernel
def _try_seed(
    records: Records, heights_mm: NDArray[np.int32], pixels: tuple[NDArray[np.uint32], int, int], x: int, y: int
) -> bool:
    half_mm, pixel_mm = 3 * SQUARE_MM // 2, pixels[2]
    base_mm, sums = np.iinfo(np.int32).max, NO_SUMS
    for summing in (False, True):  # z counts from the lowest point, which keeps the sums exact
        for row in range((y - half_mm) // pixel_mm, (y + half_mm - 1) // pixel_mm + 1):
            for i in range(*run_of(*pixels, row, x - half_mm, x + half_mm)):
                dx, dy = records[i].x - x, records[i].y - y
                if -half_mm <= dx < half_mm and -half_mm <= dy < half_mm and 0 < heights_mm[i] < ALOFT_MM:
                    if summing:
                        sums = add_point(sums, float(dx), float(dy), float(records[i].z - base_mm), 1.0)
                    else:
                        base_mm = min(base_mm, records[i].z)
    if sums[0] < _FEWEST_POINTS:
        return False
    centre_mm, east, north, rough_mm = fit_plane(sums, 1.0)
    if rough_mm > _ROUGHEST_MM * (1 - 4 / sums[0]) or east * east + north * north > _STEEPEST**2:
        return False
    for row in range((y - _SPREAD_MM) // pixel_mm, (y + _SPREAD_MM) // pixel_mm + 1):
        for i in range(*run_of(*pixels, row, x - _SPREAD_MM, x + _SPREAD_MM + 1)):
            dx, dy = records[i].x - x, records[i].y - y
            under = records[i].z - base_mm <= centre_mm + east * dx + north * dy + _OVER_PLANE_MM
            if under and dx * dx + dy * dy <= _SPREAD_MM**2 and heights_mm[i] > _OVER_PLANE_MM:
                records[i].marks |= BUILDING
    return True
