"""The exact share of each cell that a zone covers."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mapper.grid import Box
from mapper.kernel import kernel
from mapper.products.raster import Raster

if TYPE_CHECKING:
    import shapely

WHOLE_MAP = "whole map"
# In cells. Less than this is rounding, and must not make a zone touch a cell.
_TINY = 1e-7


@dataclass(frozen=True)
class Zone:
    name: str
    box: Box
    """Around its part of the raster, in stored columns and rows."""
    edges: NDArray[np.float64] | None = None
    """(n, 4) of x0, y0, x1 and y1 in those units. None is every cell that the survey reached."""
    cells: float | None = None
    """Its area, on the raster or off it."""

    @classmethod
    def whole_map(cls, raster: Raster) -> Zone:
        return cls(WHOLE_MAP, raster.stored(raster.cells))

    @classmethod
    def of(cls, name: str, shape: shapely.Geometry, raster: Raster) -> Zone:
        import shapely

        west, cell_m, _, north, _, _ = raster.geotransform
        # Normalised, holes run against their shells.
        rings = shapely.get_rings(shapely.get_parts(shapely.get_parts(shapely.normalize(shape))))
        xy_m, ring = shapely.get_coordinates(rings, return_index=True)
        xy = (xy_m - (west, north)) / (cell_m, -cell_m)
        edges = np.hstack([xy[:-1], xy[1:]])[ring[:-1] == ring[1:]]
        return cls(name, _around(edges).clip(raster.stored(raster.cells)), edges, shape.area / cell_m**2)

    def between(self, rows: Box) -> Zone:
        """Its part in these rows, so that a long outline is not walked again for each chunk."""
        if self.edges is None or self.box.clip(rows) == self.box:
            return self
        ys = self.edges[:, 1::2]
        edges = self.edges[(ys.max(axis=1) > rows.y0) & (ys.min(axis=1) < rows.y1)]
        return Zone(self.name, _around(edges).clip(self.box).clip(rows), edges)

    def shares(self, window: Box) -> NDArray[np.float64]:
        steps = np.zeros((window.height, window.width))
        if self.edges is None:
            return steps + 1
        _add_edges(self.edges, window.x0, window.y0, steps)
        shares = np.abs(steps.cumsum(axis=1))
        return np.where(shares > _TINY, np.minimum(shares, 1), 0)


def _around(edges: NDArray[np.float64]) -> Box:
    xy = edges.reshape(-1, 2) if len(edges) else np.zeros((1, 2))
    return Box(*map(math.floor, xy.min(axis=0)), *map(math.ceil, xy.max(axis=0)))


@kernel
def _add_edges(edges: NDArray[np.float64], west: int, north: int, steps: NDArray[np.float64]) -> None:
    """Each edge adds the area to its east, signed by its direction, as steps from one cell of a row to the next."""
    rows, columns = steps.shape
    for edge in edges:
        x0, y0, x1, y1 = edge[0] - west, edge[1] - north, edge[2] - west, edge[3] - north
        top, bottom = max(min(y0, y1), 0.0), min(max(y0, y1), rows)
        if top >= bottom or min(x0, x1) >= columns:
            continue
        slope, sign = (x1 - x0) / (y1 - y0), 1.0 if y1 > y0 else -1.0
        for row in range(int(top), math.ceil(bottom)):
            upper, lower = max(top, row), min(bottom, row + 1)
            a, b = x0 + (upper - y0) * slope, x0 + (lower - y0) * slope
            left, right, before = min(a, b), max(a, b), 0.0
            for column in range(max(math.floor(left), 0), min(max(math.ceil(right), 0) + 1, columns)):
                share = _share_east(left - column, right - column)
                steps[row, column] += sign * (lower - upper) * (share - before)
                before = share


@kernel
def _share_east(left: float, right: float) -> float:
    """Of the cell from 0 to 1, east of a line that runs evenly from `left` to `right`."""
    a, b = min(max(left, 0.0), 1.0), min(max(right, 0.0), 1.0)
    if right - left < _TINY:
        return 1 - a
    return (min(right, 0.0) - min(left, 0.0) + (b - a) * (1 - (a + b) / 2)) / (right - left)
