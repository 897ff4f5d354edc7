"""Where a product lies. Stored rows run from north to south, unlike the rows of a grid."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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

    def centres_m(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """y of each row and x of each column."""
        west, cell_m, _, north, _, _ = self.geotransform
        rows, columns = self.shape
        return north - (np.arange(rows) + 0.5) * cell_m, west + (np.arange(columns) + 0.5) * cell_m

    def pixels(self, cells: NDArray[np.int64]) -> NDArray[np.int64]:
        """Stored columns and rows, (n, 2), of the grid's cells."""
        return (cells - (self.cells.x0, self.cells.y1 - 1)) * (1, -1)

    def chunks_touching(self, cells: Box) -> Iterator[Box]:
        """Chunks, in stored columns and rows."""
        west, north = self.cells.x0, self.cells.y1
        stored = Box(cells.x0 - west, north - cells.y1, cells.x1 - west, north - cells.y0)
        return (chunk.clip(Box(0, 0, self.cells.width, self.cells.height)) for chunk in stored.blocks(CHUNK_CELLS))
