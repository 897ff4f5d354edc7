"""Sparse convolution in numba. Outputs come in panels of `LANES` channels.

Each output is summed in a fixed order, so it does not depend on the other rows of its batch.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from mapper.kernel import inlined, kernel, widen
from mapper.models.network.kernels.lanes import LANES, gelu, load, load_one, store

Floats = NDArray[np.float32]
Rows = NDArray[np.int32]
Window = tuple[Rows, Rows, Rows]
"""The index, centres and offsets of `Neighbours`."""
Ending = tuple[Floats, Rows, Floats, bool]
"""Gate, owners and shortcut, which may be empty, and whether to apply GELU."""

_GROUP = 6
# The inputs and outputs of a tile of rows stay in the second-level cache.
_TILE_VALUES = 1 << 17
_LEAST_TILE_ROWS = 384
_DENSE_TILE_ROWS = 96


@kernel
def convolve(x: Floats, weight: Floats, bias: Floats, window: Window, ending: Ending, y: Floats) -> None:
    """`weight` is (offsets, panels, inputs, LANES). An offset's weights meet only rows with that neighbour."""
    index, centres, offsets = window
    _, panels, inputs, _ = weight.shape
    tile = _tile_rows(len(y), max(_TILE_VALUES // (inputs + panels * LANES), _LEAST_TILE_ROWS))
    sources, targets = np.empty(tile + _GROUP, np.int64), np.empty(tile + _GROUP, np.int64)
    # A spare row takes the products that fill up the last group.
    sums = _aligned(panels * (tile + 1) * LANES).reshape(panels, -1)
    for first in range(0, len(y), tile):
        rows = min(tile, len(y) - first)
        for panel in range(panels):
            for row in range(rows):
                store(sums, panel * sums.shape[1] + row * LANES, load(bias, panel * LANES))
        for k in range(len(offsets)):
            pairs = 0
            for row in range(rows):
                source = index[np.uint32(centres[np.uint32(first + row)] + offsets[k])]
                sources[np.uint32(pairs)], targets[np.uint32(pairs)] = source * x.shape[1], row * LANES
                pairs += source >= 0
            sources[pairs : pairs + _GROUP], targets[pairs : pairs + _GROUP] = 0, tile * LANES
            for panel in range(panels):
                _add_products(x, sources, weight[k, panel], sums[panel], targets, pairs)
        for panel in range(panels):
            _finish(sums[panel], ending, y, first, rows, panel * LANES)


@kernel
def multiply(x: Floats, weight: Floats, bias: Floats, ending: Ending, y: Floats) -> None:
    """The convolution of each row with itself alone."""
    panels = weight.shape[1]
    tile = _tile_rows(len(y), _DENSE_TILE_ROWS)
    sources = np.minimum(np.arange(len(y) + _GROUP), len(y) - 1) * x.shape[1]
    targets = np.arange(tile + _GROUP) * LANES
    sums = _aligned((tile + _GROUP) * LANES)
    for first in range(0, len(y), tile):
        rows = min(tile, len(y) - first)
        for panel in range(panels):
            for row in range(rows):
                store(sums, row * LANES, load(bias, panel * LANES))
            _add_products(x, sources[first:], weight[0, panel], sums, targets, rows)
            _finish(sums, ending, y, first, rows, panel * LANES)


@kernel
def convolve_stem(
    x: Floats, weight: Floats, bias: Floats, window: Window, occupied: NDArray[np.uint8], ending: Ending, y: Floats
) -> None:
    """For few inputs and a mostly empty window, up to 7 wide: one output row at a time, summed in registers.

    `occupied` has a bit for each entry of the index, so that a line of the window is searched at once.
    """
    index, centres, offsets = window
    _, panels, inputs, _ = weight.shape
    side = round(len(offsets) ** (1 / 3))
    sources, found = np.empty(len(offsets), np.int64), np.empty(len(offsets), np.int64)
    sums = _aligned(panels * _DENSE_TILE_ROWS * LANES).reshape(panels, -1)
    for first in range(0, len(y), _DENSE_TILE_ROWS):
        rows = min(_DENSE_TILE_ROWS, len(y) - first)
        for row in range(rows):
            centre, count = centres[np.uint32(first + row)], 0
            for plane in range(0, len(offsets), side * side):
                bits = 0
                for line in range(0, side * side, side):
                    at = centre + offsets[np.uint32(plane + line)]
                    pair = widen(occupied[np.uint32(at >> 3)]) | widen(occupied[np.uint32((at >> 3) + 1)]) << 8
                    bits |= (pair >> (at & 7) & (1 << side) - 1) << line
                while bits:
                    k = np.uint32(plane + trailing_zeros(bits))
                    sources[np.uint32(count)], found[np.uint32(count)] = index[np.uint32(centre + offsets[k])], k
                    count, bits = count + 1, bits & bits - 1
            for panel in range(panels):
                total = load(bias, panel * LANES)
                for n in range(count):
                    source, at = sources[n] * inputs, (found[n] * panels + panel) * inputs * LANES
                    # Summed apart, so that one neighbour does not wait for the last.
                    part = load_one(x, source) * load(weight, at)
                    for channel in range(1, inputs):
                        part += load_one(x, source + channel) * load(weight, at + channel * LANES)
                    total += part
                store(sums, panel * sums.shape[1] + row * LANES, total)
        for panel in range(panels):
            _finish(sums[panel], ending, y, first, rows, panel * LANES)


@kernel
def _add_products(
    x: Floats, sources: NDArray[np.int64], weight: Floats, sums: Floats, targets: NDArray[np.int64], pairs: int
) -> None:
    """`sums[targets[i]] += x[sources[i]] @ weight`, for positions in flat arrays, with six rows in registers."""
    for i in range(0, pairs, _GROUP):
        s0, s1, s2, s3, s4, s5 = _six(sources, i)
        t0, t1, t2, t3, t4, t5 = _six(targets, i)
        a0, a1, a2 = load(sums, t0), load(sums, t1), load(sums, t2)
        a3, a4, a5 = load(sums, t3), load(sums, t4), load(sums, t5)
        for channel in range(len(weight)):
            w = load(weight, channel * LANES)
            a0 += load_one(x, s0 + channel) * w
            a1 += load_one(x, s1 + channel) * w
            a2 += load_one(x, s2 + channel) * w
            a3 += load_one(x, s3 + channel) * w
            a4 += load_one(x, s4 + channel) * w
            a5 += load_one(x, s5 + channel) * w
        store(sums, t0, a0)
        store(sums, t1, a1)
        store(sums, t2, a2)
        store(sums, t3, a3)
        store(sums, t4, a4)
        store(sums, t5, a5)


@inlined
def _six(values: NDArray[np.int64], i: int) -> tuple[int, ...]:
    return values[i], values[i + 1], values[i + 2], values[i + 3], values[i + 4], values[i + 5]


@kernel
def _finish(sums: Floats, ending: Ending, y: Floats, first: int, rows: int, channel: int) -> None:
    """For a tile's rows at once, since numba counts references to the arrays at every call."""
    gate, owners, shortcut, activate = ending
    for row in range(rows):
        total, at = load(sums, row * LANES), (first + row) * y.shape[1] + channel
        if len(owners):
            total = total * load(gate, owners[np.uint32(first + row)] * y.shape[1] + channel) + load(shortcut, at)
        store(y, at, gelu(total) if activate else total)


@inlined
def _tile_rows(rows: int, most: int) -> int:
    """Tiles of equal size, so that the last is not left with too few rows to repay loading the weights."""
    tiles = -(-rows // most)
    return -(-rows // (tiles * _GROUP)) * _GROUP


@inlined
def _aligned(count: int) -> Floats:
    """Zeros that start on a cache line."""
    spare = np.zeros(count + 16, np.float32)
    skip = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[skip : skip + count]
