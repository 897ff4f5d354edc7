"""The points inside a circle, for models that read points and not variables."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.cells.ground import NO_HEIGHT
from mapper.cells.pixels import PixelIndex
from mapper.kernel import kernel
from mapper.lidar.points import DROPPED, Records


@dataclass(frozen=True)
class Cutout:
    xyz_mm: NDArray[np.int32]
    """(n, 3), with x and y from the centre."""
    coverage: float
    lacks_heights: bool
    """Whether points were left out because they have no height."""


def cut_circle(
    index: PixelIndex, z_mm: NDArray[np.int32], scan: NDArray[np.bool_], x_mm: int, y_mm: int, radius_mm: int
) -> Cutout:
    """The centre counts from the index's corner, and the circle lies inside the index."""
    return Cutout(*_cut(index.points.records, z_mm, index.starts, scan, index.pixel_mm, (x_mm, y_mm), radius_mm))


@kernel
def _cut(
    records: Records,
    z_mm: NDArray[np.int32],
    starts: NDArray[np.uint32],
    scan: NDArray[np.bool_],
    pixel_mm: int,
    centre_mm: tuple[int, int],
    radius_mm: int,
) -> tuple[NDArray[np.int32], float, bool]:
    x_mm, y_mm = centre_mm
    west, east = (x_mm - radius_mm) // pixel_mm, (x_mm + radius_mm) // pixel_mm + 1
    rows = np.arange((y_mm - radius_mm) // pixel_mm, (y_mm + radius_mm) // pixel_mm + 1)
    firsts, ends = starts[rows * scan.shape[1] + west], starts[rows * scan.shape[1] + east]
    xyz_mm = np.empty((np.int64((ends - firsts).sum()), 3), np.int32)
    count = pixels = scanned = 0
    lacks_heights = False
    for row, first, end in zip(rows, firsts, ends):  # noqa: B905 (numba's zip has no `strict`)
        for i in range(first, end):
            dx, dy = records[i].x - x_mm, records[i].y - y_mm
            inside = (dx * dx + dy * dy <= radius_mm**2) & (records[i].marks & DROPPED == 0)
            known = z_mm[i] != NO_HEIGHT
            xyz_mm[count, 0], xyz_mm[count, 1], xyz_mm[count, 2] = dx, dy, z_mm[i]
            count += inside & known
            lacks_heights |= inside & (not known)
        for column in range(west, east):
            dx, dy = column * pixel_mm + pixel_mm // 2 - x_mm, row * pixel_mm + pixel_mm // 2 - y_mm
            if dx * dx + dy * dy <= radius_mm**2:
                pixels += 1
                scanned += scan[row, column]
    return xyz_mm[:count].copy(), scanned / pixels if pixels else 1.0, lacks_heights
