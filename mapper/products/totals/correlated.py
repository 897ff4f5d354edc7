"""The variance that correlated residuals give a zone's total: Σᵢ Σⱼ sᵢ sⱼ ρ(distance), for deviations s.

It is a convolution, done in tiles as the map is swept from north to south. Where the range spans many cells, they
are first summed in blocks, so neither time nor memory grows with the range.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from mapper.cells.footprints import Layout
from mapper.grid import MM_PER_M, Box, block_sums
from mapper.models.correlation import Correlation
from mapper.products.raster import CHUNK_CELLS

# Under 1% of the variance lies beyond this many ranges.
_REACH_RANGES = 2.5
_MOST_REACH_BLOCKS = 64
_NEAR = 2


class CorrelatedSum:
    def __init__(self, zone: Box, layout: Layout, correlation: Correlation, count: int) -> None:
        """For `count` fields at once, in a zone with this box of stored cells."""
        cell_m = layout.grid.cell_mm / MM_PER_M
        reach = min(math.ceil(_REACH_RANGES * correlation.range_m / cell_m), max(zone.width, zone.height))
        self._step = -(-reach // _MOST_REACH_BLOCKS)
        self._reach, self._zone = -(-reach // self._step), zone.coarsen(self._step)
        self._kernel = _kernel(correlation, cell_m * self._step, layout.divisions * self._step)
        self._tiles: dict[Box, NDArray[np.float64]] = {}
        self._finished: dict[Box, NDArray[np.float64]] = {}
        self._variance = np.zeros(count)

    def add(self, window: Box, deviations: NDArray[np.float64]) -> None:
        """A window lies in one chunk, and chunks come row by row. `deviations` is (count, rows, columns)."""
        blocks = window.coarsen(self._step)
        tile = next(blocks.blocks(CHUNK_CELLS)).clip(self._zone)
        if tile not in self._tiles:
            if any(other.y0 < tile.y0 for other in self._tiles):
                self.finish()
            self._tiles[tile] = np.zeros((len(deviations), tile.height, tile.width))
        self._tiles[tile][:, *blocks.index_in(tile)] += block_sums(deviations, window, self._step)

    def finish(self) -> NDArray[np.float64]:
        """Each tile is paired with itself, and twice with its neighbours that came before it."""
        earlier, self._finished, self._tiles = self._finished, self._tiles, {}
        for tile, values in self._finished.items():
            around = tile.pad(self._reach).clip(self._zone)
            partners = np.zeros((len(values), around.height, around.width))
            earlier[tile] = values
            for other in filter(earlier.__contains__, (box.clip(self._zone) for box in around.blocks(CHUNK_CELLS))):
                partners[:, *other.index_in(around)] = (2 - (other == tile)) * earlier[other][
                    :, *around.index_in(other)
                ]
            self._variance += (self._convolved(partners)[:, *tile.index_in(around)] * values).sum(axis=(1, 2))
        return np.maximum(self._variance, 0)

    def _convolved(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        # With this much padding, no lag within the reach wraps round.
        reaches = [min(self._reach, side - 1) for side in values.shape[1:]]
        shape = [-(-(side + reach) // 16) * 16 for side, reach in zip(values.shape[1:], reaches, strict=True)]
        lags = [np.minimum(np.minimum(np.arange(n), n - np.arange(n)), _MOST_REACH_BLOCKS + 1) for n in shape]
        spectrum = np.fft.rfft2(self._kernel[np.ix_(*lags)] * np.outer(*(lag <= self._reach for lag in lags)))
        return np.fft.irfft2(np.fft.rfft2(values, shape) * spectrum, shape)


@lru_cache(256)
def _kernel(correlation: Correlation, block_m: float, footprints: int) -> NDArray[np.float64]:
    """The correlation by the lags north and east. Near ones are averaged over the footprints along a block's side."""
    lags = np.arange(_MOST_REACH_BLOCKS + 2.0)
    kernel = correlation.at(block_m * np.hypot(lags[:, None], lags))
    count = min(footprints, 32)
    offsets = np.arange(1 - count, count) / count
    near, weights = lags[: _NEAR + 1, None] + offsets, (1 - np.abs(offsets)) / count
    between = correlation.at(block_m * np.hypot(near[:, :, None, None], near))
    kernel[: _NEAR + 1, : _NEAR + 1] = np.einsum("aibj,i,j->ab", between, weights, weights)
    return kernel
