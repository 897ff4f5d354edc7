"""Where a product lies. Stored rows run from north to south, unlike the rows of a grid."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper import crs
from mapper.grid import MM_PER_M, Box, Grid

CHUNK_CELLS = 256


@dataclass(frozen=True)
class Raster:
    grid: Grid
    cells: Box
    crs: str

    @property
    def shape(self) -> tuple[int, int]:
        return self.cells.height, self.cells.width

    @property
    def geotransform(self) -> tuple[float, ...]:
        """In GDAL's order."""
        box_mm, cell_m = self.grid.box_mm(self.cells), self.grid.cell_mm / MM_PER_M
        return box_mm.x0 / MM_PER_M, cell_m, 0.0, box_mm.y1 / MM_PER_M, 0.0, -cell_m

    def lines_up_with(self, other: Raster) -> bool:
        """Whether they share their cells. A country's datum and its continent's may differ in name alone."""
        corners_m = np.reshape(self.grid.box_mm(self.cells), (2, 2)) / MM_PER_M
        shifts_m = crs.transform(corners_m, self.crs, other.crs) - corners_m
        return self.grid == other.grid and bool((abs(shifts_m) < 1 / MM_PER_M).all())

    def centres_m(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """y of each row and x of each column."""
        west, cell_m, _, north, _, _ = self.geotransform
        rows, columns = self.shape
        return north - (np.arange(rows) + 0.5) * cell_m, west + (np.arange(columns) + 0.5) * cell_m

    def pixels(self, cells: NDArray[np.int64]) -> NDArray[np.int64]:
        """Stored columns and rows, (n, 2), of the grid's cells."""
        return (cells - (self.cells.x0, self.cells.y1 - 1)) * (1, -1)

    def stored(self, cells: Box) -> Box:
        """The stored columns and rows of the grid's cells."""
        west, north = self.cells.x0, self.cells.y1
        return Box(cells.x0 - west, north - cells.y1, cells.x1 - west, north - cells.y0)

    def cells_of(self, stored: Box) -> Box:
        west, north = self.cells.x0, self.cells.y1
        return Box(west + stored.x0, north - stored.y1, west + stored.x1, north - stored.y0)

    def indices(self, chunk: Box, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The grid's columns and rows, (n, 2), of some cells of a chunk."""
        cells = self.cells_of(chunk)
        return np.argwhere(chosen)[:, ::-1] * (1, -1) + (cells.x0, cells.y1 - 1)

    def lonlat(self, chunk: Box) -> list[float]:
        """Of its middle."""
        cells = self.cells_of(chunk)
        middle_m = self.grid.centres_m(np.array([cells[:2], cells[2:]])).mean(axis=0)
        return crs.transform(middle_m, self.crs, crs.LONGITUDE_LATITUDE)[0].tolist()

    def chunk(self, column: int, row: int) -> Box:
        return Box(column, row, column + 1, row + 1).scale(CHUNK_CELLS).clip(self.stored(self.cells))

    def chunks_touching(self, cells: Box) -> Iterator[Box]:
        """Chunks, in stored columns and rows."""
        whole, stored = self.stored(self.cells), self.stored(cells.clip(self.cells))
        return (chunk.clip(whole) for chunk in stored.blocks(CHUNK_CELLS) if stored.area)
