"""Grey-level co-occurrence statistics of the ten height layers of a canopy."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mapper.cells.variables import LAYERS
from mapper.kernel import inlined, kernel, widen

_EMPTY = -1


class Workspace(NamedTuple):
    """Buffers that every layer reuses and leaves as it found them."""

    greys: NDArray[np.int32]
    """The layer's raster, flat, with a border of empty pixels."""
    filled: NDArray[np.uint32]
    pairs: NDArray[np.int64]
    """Touching pixels, as the lower grey level << 32 | the difference."""
    slot_pairs: NDArray[np.int64]
    """The co-occurrence matrix as a hash table, since heights, and so its size, have no bound."""
    slot_counts: NDArray[np.uint32]
    used_slots: NDArray[np.uint32]
    logs: NDArray[np.float64]


def workspace(pixels: int) -> Workspace:
    """Buffers for rasters of up to `pixels`, border included."""
    pairs = 4 * pixels
    slots = 1 << pairs.bit_length()
    return Workspace(
        np.full(pixels, _EMPTY, np.int32),
        np.empty(pixels, np.uint32),
        np.empty(pairs, np.int64),
        np.empty(slots, np.int64),
        np.zeros(slots, np.uint32),
        np.empty(pairs, np.uint32),
        np.log(np.arange(2 * pairs).clip(1)),
    )


@kernel
def layered_textures(
    canopy: NDArray[np.int64], stride: int, grey_step_mm: int, work: Workspace, out: NDArray[np.float32]
) -> None:
    """Fill `out`, by statistic and then layer, from sorted keys of height << 32 | pixel.

    `stride` is the width of the bordered raster. A layer with no touching pixels is left as it is.
    """
    count, begin = len(canopy), 0
    for layer in range(LAYERS):
        last = (count - 1) * (layer + 1) // LAYERS
        end = max(begin, last + 1)
        while end < count and canopy[end] >> 32 == canopy[last] >> 32:
            end += 1
        pairs = _touching_pairs(canopy[begin:end], stride, grey_step_mm, work.greys, work.filled, work.pairs)
        if pairs:
            used = _tally(work.pairs[:pairs], work.slot_pairs, work.slot_counts, work.used_slots)
            for i, value in enumerate(_statistics(work, used, pairs)):
                out[i * LAYERS + layer] = value
        begin = end


@inlined
def _touching_pairs(
    layer: NDArray[np.int64],
    stride: int,
    grey_step_mm: int,
    greys: NDArray[np.int32],
    filled: NDArray[np.uint32],
    pairs: NDArray[np.int64],
) -> int:
    greys_per_mm = 1 / grey_step_mm
    pixels = count = 0
    for key in layer:  # heights ascend, so the highest point is written last
        pixel = np.uint32(key)
        filled[pixels] = pixel
        pixels += greys[pixel] == _EMPTY
        greys[pixel] = int(((key >> 32) + 0.5) * greys_per_mm)
    for pixel in filled[:pixels]:
        here = widen(greys[pixel])
        for step in (1, stride - 1, stride, stride + 1):
            there = widen(greys[np.uint32(pixel + step)])
            pairs[count] = min(here, there) << 32 | abs(here - there)
            count += there != _EMPTY
    for pixel in filled[:pixels]:
        greys[pixel] = _EMPTY
    return count


@inlined
def _tally(
    pairs: NDArray[np.int64],
    slot_pairs: NDArray[np.int64],
    slot_counts: NDArray[np.uint32],
    used_slots: NDArray[np.uint32],
) -> int:
    mask, used = len(slot_counts) - 1, 0
    for pair in pairs:
        slot = ((pair >> 32) + (pair & 0xFFFFFFFF) * 613) & mask
        while (slot_counts[slot] != 0) & (slot_pairs[slot] != pair):
            slot = (slot + 1) & mask
        used_slots[used] = slot
        used += slot_counts[slot] == 0
        slot_pairs[slot] = pair
        slot_counts[slot] += 1
    return used


@inlined
def _statistics(work: Workspace, used: int, pairs: int) -> tuple[float, ...]:
    """The statistics in the order of `TEXTURE_STATISTICS`. Clears the tally."""
    base = work.slot_pairs[work.used_slots[0]] >> 32  # moments about a level in the layer lose no digits
    contrast = dissimilarity = homogeneity = energy = entropy = total = squares = 0.0
    for slot in work.used_slots[:used]:
        n, work.slot_counts[slot] = widen(work.slot_counts[slot]), 0
        low, gap = float((work.slot_pairs[slot] >> 32) - base), float(work.slot_pairs[slot] & 0xFFFFFFFF)
        contrast += n * gap * gap
        dissimilarity += n * gap
        homogeneity += n / (1 + gap * gap)
        total += n * (2 * low + gap)
        squares += n * (low * low + (low + gap) * (low + gap))
        # Counted both ways round, a pair adds 1 to two entries, or 2 to one on the diagonal.
        entry = n * (1 + (gap == 0))
        energy += 2 * n * entry
        entropy += n * (work.logs[2 * pairs] - work.logs[entry])
    entries = 2 * pairs
    variance = (entries * squares - total * total) / entries**2
    return (
        contrast / pairs,
        dissimilarity / pairs,
        homogeneity / pairs,
        math.sqrt(energy) / entries,
        entropy / pairs,
        base + total / entries,
        variance,
        math.sqrt(variance),
        1 - contrast / pairs / (2 * variance) if variance else 1.0,
    )
