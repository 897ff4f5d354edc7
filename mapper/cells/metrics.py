"""The variables of rectangular footprints, from indexed points and their heights.

Sums run over integers or in sorted order, so the order of the points cannot change a single bit.
"""

import math

import numpy as np
from numpy.typing import NDArray

from mapper.cells.ground import NO_HEIGHT
from mapper.cells.measurements import Tally
from mapper.cells.pixels import PixelIndex, pixel_of
from mapper.cells.textures import Workspace, layered_textures, workspace
from mapper.cells.variables import COLUMN, NAMES, PERCENTILES, SLICES
from mapper.grid import MM_PER_M, to_mm
from mapper.kernel import inlined, kernel, widen
from mapper.lidar.points import BUILDING, ISOLATED, OVER_JUMP, THINNED, WATER, Records
from mapper.settings import Settings

_GF, _CC, _H1, _D0, _CON0 = (COLUMN[name] for name in ("GF", "CC", "H1", "D0", "Con0"))
_H99, _HMAX, _HMEAN, _HSD, _HCV = (COLUMN[name] for name in ("H99", "Hmax", "Hmean", "Hsd", "Hcv"))
_TCH_MEAN, _TCH_SQ, _TCH_SD = (COLUMN[name] for name in ("TCHmean", "TCHsq", "TCHsd"))
_RADIX_BITS = 8
_RARE = WATER | BUILDING | OVER_JUMP | ISOLATED


def footprint_variables(
    index: PixelIndex, heights_mm: NDArray[np.int32], boxes_mm: NDArray[np.int64], settings: Settings
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Variables (n, len(NAMES)) and the counts of each `Tally` (n, len(Tally)).

    `boxes_mm` holds x0, y0, x1 and y1 of each footprint, counted from the index's corner.
    """
    variables = np.full((len(boxes_mm), len(NAMES)), np.nan, np.float32)
    counts = np.zeros((len(boxes_mm), len(Tally)), np.int64)
    # Two more pixels for the parts cut by the edges, and two for the empty border.
    pixels = int(((boxes_mm[:, 2:] - boxes_mm[:, :2]) // index.pixel_mm + 4).prod(axis=1).max(initial=1))
    fullest = _most_points(index.starts, index.shape[1], index.pixel_mm, boxes_mm)
    _measure_all(
        index.points.records,
        heights_mm,
        index.starts,
        index.shape[1],
        boxes_mm,
        (index.pixel_mm, to_mm(settings.canopy_height_m), to_mm(settings.grey_step_m)),
        np.empty((2, fullest + 1), np.int64),
        np.empty((1 << _RADIX_BITS) + 1, np.uint32),
        np.empty(pixels, np.int32),
        workspace(pixels),
        variables,
        counts,
    )
    return variables, counts


@inlined
def _pixel_span(box_mm: NDArray[np.int64], pixel_mm: int) -> tuple[int, int, int, int]:
    x0, y0, x1, y1 = box_mm[0], box_mm[1], box_mm[2], box_mm[3]
    return x0 // pixel_mm, y0 // pixel_mm, (x1 - 1) // pixel_mm + 1, (y1 - 1) // pixel_mm + 1


@kernel
def _most_points(starts: NDArray[np.uint32], columns: int, pixel_mm: int, boxes_mm: NDArray[np.int64]) -> int:
    most = 0
    for box_mm in boxes_mm:
        west, south, east, north = _pixel_span(box_mm, pixel_mm)
        count = 0
        for row in range(south, north):
            count += widen(starts[row * columns + east]) - starts[row * columns + west]
        most = max(most, count)
    return most


@kernel
def _measure_all(
    records: Records,
    heights_mm: NDArray[np.int32],
    starts: NDArray[np.uint32],
    columns: int,
    boxes_mm: NDArray[np.int64],
    lengths_mm: tuple[int, int, int],
    keys: NDArray[np.int64],
    buckets: NDArray[np.uint32],
    tops_mm: NDArray[np.int32],
    work: Workspace,
    variables: NDArray[np.float32],
    counts: NDArray[np.int64],
) -> None:
    pixel_mm, canopy_mm, grey_step_mm = lengths_mm
    per_mm = 1 / pixel_mm
    for footprint in range(len(boxes_mm)):
        x0, y0, x1, y1 = boxes_mm[footprint]
        west, south, east, north = _pixel_span(boxes_mm[footprint], pixel_mm)
        stride = east - west + 2
        tops = tops_mm[: stride * (north - south + 1)]
        tops[:] = -1
        found = keys[0]
        seen = pulses = points = canopy = firsts = canopy_firsts = 0
        for row in range(south, north):
            row_start = (row - south) * stride + 1 - west
            for i in range(starts[row * columns + west], starts[row * columns + east]):
                point, height = records[np.uint32(i)], widen(heights_mm[np.uint32(i)])
                if not ((x0 <= point.x) & (point.x < x1) & (y0 <= point.y) & (point.y < y1)):
                    continue
                is_first = point.return_number <= 1
                if (point.marks & _RARE > 0) | (height == NO_HEIGHT):
                    _tally(point.marks, height, is_first, counts[footprint])
                    if point.marks & ISOLATED or height == NO_HEIGHT:
                        continue
                # Thinning is as good as random, so a branch on it would mispredict.
                used = point.marks & THINNED == 0
                pixel = np.uint32(row_start + pixel_of(point.x, per_mm))
                tops[pixel] = max(tops[pixel], (max(height, 0) + 1) * used - 1)
                is_canopy = used & (height >= canopy_mm)
                found[np.uint64(canopy)] = height << 32 | pixel
                seen, pulses = seen + 1, pulses + is_first
                points += used
                canopy += is_canopy
                firsts += is_first & used
                canopy_firsts += is_first & is_canopy
        counts[footprint, Tally.USED.value], counts[footprint, Tally.THINNED.value] = points, seen - points
        counts[footprint, Tally.PULSES.value] += pulses
        if points == 0:
            continue
        out = variables[footprint]
        out[_GF] = (points - canopy) / points
        out[_CC] = canopy_firsts / firsts if canopy else 0.0
        _top_of_canopy(tops, out)
        if canopy:
            ordered = _sort_by_height(found[:canopy], keys[1, :canopy], buckets)
            _height_distribution(ordered, canopy_mm, out)
            layered_textures(ordered, stride, grey_step_mm, work, out[_CON0:])


@inlined
def _tally(marks: int, height_mm: int, is_first: bool, counts: NDArray[np.int64]) -> None:
    if marks & ISOLATED:
        counts[Tally.ISOLATED.value] += 1
    elif height_mm == NO_HEIGHT:
        counts[Tally.HEIGHTLESS.value] += not marks & THINNED
        counts[Tally.PULSES.value] += is_first
    elif not marks & THINNED:
        counts[Tally.WATER.value] += marks & WATER > 0
        counts[Tally.BUILDING.value] += marks & BUILDING > 0
        counts[Tally.OVER_JUMP.value] += marks & OVER_JUMP > 0


@kernel
def _top_of_canopy(tops_mm: NDArray[np.int32], out: NDArray[np.float32]) -> None:
    pixels, total, squares = 0, 0, 0.0
    for top in tops_mm:
        pixels += top >= 0
        total += max(top, 0)
        squares += float(max(top, 0)) ** 2
    mean = total / pixels
    out[_TCH_MEAN] = mean / MM_PER_M
    out[_TCH_SQ] = squares / pixels / MM_PER_M**2
    out[_TCH_SD] = math.sqrt(max(squares / pixels - mean * mean, 0.0)) / MM_PER_M


@kernel
def _sort_by_height(
    keys: NDArray[np.int64], spare: NDArray[np.int64], buckets: NDArray[np.uint32]
) -> NDArray[np.int64]:
    """A stable radix sort, so that equal heights stay in pixel order. Returns one of the two buffers."""
    bits, shift, mask = 0, 32, (1 << _RADIX_BITS) - 1
    for key in keys:
        bits |= key
    while shift < 64 and bits >> shift:
        buckets[:] = 0
        for key in keys:
            buckets[(key >> shift & mask) + 1] += 1
        for digit in range(mask):
            buckets[digit + 1] += buckets[digit]
        for key in keys:
            digit = key >> shift & mask
            spare[buckets[digit]] = key
            buckets[digit] += 1
        keys, spare, shift = spare, keys, shift + _RADIX_BITS
    return keys


@inlined
def _percentile_m(canopy: NDArray[np.int64], percent: int) -> float:
    rank, rest = divmod((len(canopy) - 1) * percent, 100)
    below, above = canopy[rank] >> 32, canopy[rank + (rest > 0)] >> 32
    return (100 * below + rest * (above - below)) / (100 * MM_PER_M)


@inlined
def _count_below(canopy: NDArray[np.int64], height_mm: int) -> int:
    low, high = 0, len(canopy)
    while low < high:
        middle = (low + high) // 2
        if canopy[middle] >> 32 < height_mm:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _height_distribution(canopy: NDArray[np.int64], canopy_mm: int, out: NDArray[np.float32]) -> None:
    count, highest = len(canopy), canopy[-1] >> 32
    for i, percent in enumerate(PERCENTILES):
        out[_H1 + i] = _percentile_m(canopy, percent)
    out[_H99], out[_HMAX] = _percentile_m(canopy, 99), highest / MM_PER_M
    below = 0
    for i in range(1, SLICES + 1):
        upper_edge = canopy_mm + ((highest - canopy_mm) * i + SLICES - 1) // SLICES
        through = _count_below(canopy, upper_edge) if i < SLICES else count
        out[_D0 + i - 1], below = (through - below) / count, through
    total, squares = 0, 0.0
    for key in canopy:
        total += key >> 32
    mean = total / count
    for key in canopy:
        squares += ((key >> 32) - mean) ** 2
    deviation = math.sqrt(squares / count)
    out[_HMEAN], out[_HSD], out[_HCV] = mean / MM_PER_M, deviation / MM_PER_M, deviation / mean
