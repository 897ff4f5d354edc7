"""The areas over which variables are measured: cells, their subcells, and field plots."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mapper.cells.cleaning import CLEANING_REACH_MM
from mapper.cells.ground_filter import FILTER_REACH_MM
from mapper.grid import MM_PER_M, Box, Grid, to_mm
from mapper.lidar.points import Halo
from mapper.settings import Heights, Settings

if TYPE_CHECKING:
    import shapely


def halo(settings: Settings, heights: Heights, *, classifies: bool = False) -> Halo:
    """The summed reach of the steps that look beyond a footprint."""
    # Coverage looks at whole pixels, and a footprint's edge may cut through one.
    any_mm = to_mm(settings.coverage_radius_m) + to_mm(settings.pixel_m) + CLEANING_REACH_MM
    if heights is Heights.NORMALIZED:
        return Halo(any_mm, 0)
    return Halo(any_mm, any_mm + to_mm(settings.ground_reach_m) + classifies * FILTER_REACH_MM, classifies)


@dataclass(frozen=True)
class Layout:
    """The footprints of a grid's cells, for a model whose plots had the area of a square of `side_mm`.

    A model holds only on footprints near that size. A much larger cell is divided into subcells, and a
    much smaller one is given a square of that side around its centre.
    """

    grid: Grid
    side_mm: int
    radius_mm: int = 0
    """Of the circle that a network centres on each subcell."""

    @property
    def divisions(self) -> int:
        """Subcells along a side: ceil(0.75 × cell / side)."""
        return -(-3 * self.grid.cell_mm // (4 * self.side_mm))

    @property
    def margin_mm(self) -> int:
        """How far footprints extend beyond their cell. Subcells of a divided cell are never too small."""
        cell_mm = self.grid.cell_mm
        return (self.side_mm - cell_mm + 1) // 2 if 3 * cell_mm < 2 * self.side_mm else 0

    @property
    def reach_mm(self) -> int:
        """How far footprints, or a network's circles, extend beyond their cell."""
        return max(self.margin_mm, self.radius_mm and self.radius_mm + 2 - self.grid.cell_mm // self.divisions // 2)

    def cell_boxes_mm(self, cells: NDArray[np.int64]) -> NDArray[np.int64]:
        corners = self.grid.corners_mm(cells)
        return np.hstack([corners, corners + self.grid.cell_mm])

    def footprint_centres_mm(self, cells: NDArray[np.int64]) -> NDArray[np.int64]:
        boxes_mm = self.footprint_boxes_mm(cells)
        return (boxes_mm[:, :2] + boxes_mm[:, 2:]) // 2

    def footprint_boxes_mm(self, cells: NDArray[np.int64]) -> NDArray[np.int64]:
        """(cells × divisions², 4), with the footprints of a cell together."""
        n = self.divisions
        side_mm = self.side_mm if self.margin_mm else self.grid.cell_mm
        edges = np.arange(n + 1) * side_mm // n - self.margin_mm
        rows, columns = np.indices((n, n)).reshape(2, -1)
        offsets = np.stack([edges[columns], edges[rows], edges[columns + 1], edges[rows + 1]], axis=1)
        return (np.tile(self.grid.corners_mm(cells), 2)[:, None] + offsets).reshape(-1, 4)


@dataclass(frozen=True)
class Circle:
    x_mm: int
    y_mm: int
    radius_mm: int

    @property
    def box_mm(self) -> Box:
        return Box(self.x_mm, self.y_mm, self.x_mm + 1, self.y_mm + 1).pad(self.radius_mm)

    @property
    def area_m2(self) -> float:
        return math.pi * (self.radius_mm / MM_PER_M) ** 2

    def holds(self, x_mm: NDArray[np.int64], y_mm: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (x_mm - self.x_mm) ** 2 + (y_mm - self.y_mm) ** 2 <= self.radius_mm**2


@dataclass(frozen=True)
class Polygon:
    """Like a cell, a polygon includes its west and south edges."""

    shape_m: shapely.Geometry

    @property
    def box_mm(self) -> Box:
        return Box(*map(to_mm, self.shape_m.bounds)).pad(1)

    @property
    def area_m2(self) -> float:
        return self.shape_m.area

    def holds(self, x_mm: NDArray[np.int64], y_mm: NDArray[np.int64]) -> NDArray[np.bool_]:
        import shapely

        shapely.prepare(self.shape_m)
        # The nudge to the north-east settles points on an edge.
        return shapely.contains_xy(self.shape_m, (x_mm + 0.02) / MM_PER_M, (y_mm + 0.01) / MM_PER_M)


Outline = Circle | Polygon
