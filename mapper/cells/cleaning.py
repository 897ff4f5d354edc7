"""Mark noise and surplus pulses, and bring buildings down to the ground.

Each step reads the points as they came, so their reaches do not add up. They work in patches of two by two
squares of the fixed lattice, and judge a patch by the five by five around it.
"""

import numpy as np
from numpy.typing import NDArray

from mapper.cells.ground import NO_HEIGHT
from mapper.cells.pixels import PixelIndex, run_of
from mapper.cells.roofs import ALOFT_MM, OPEN, SOLID, mark_roofs
from mapper.grid import MM_PER_M, to_mm
from mapper.kernel import inlined, kernel, widen
from mapper.lidar.points import BUILDING, GROUND, ISOLATED, SINGLE, SQUARE_SHIFT, THINNED, Records
from mapper.settings import Settings
from mapper.summed_area import summed_area

_PATCH_SHIFT, _AROUND = SQUARE_SHIFT + 1, 2
_PATCH_MM = 1 << _PATCH_SHIFT
CLEANING_REACH_MM = (_AROUND + 1) * _PATCH_MM

# Heights are sorted into 32 slabs of 4.1 m. Returns over five empty ones are noise if they are few, or begin
# at about 100 m.
_SLAB_SHIFT, _TOP_SLAB, _GAP_SLABS = 12, 31, 5
_ALOFT_SLAB = ALOFT_MM >> _SLAB_SHIFT
# Few is this share of the returns beneath, or for one or two points a larger share.
_FEW_SHARE, _FEW_POINTS, _LONE_SHARE = 0.02, 2, 0.1
_BURIED_MM = -5000
# Flight lines that overlap double the density, and this is well clear of chance in 100 m².
MUCH_DENSER = 1.5
_HASHES = 1 << 16


def clean(index: PixelIndex, heights_mm: NDArray[np.int32], settings: Settings) -> float:
    """Change the points and their heights in place. Returns the highest local density of pulses."""
    records, frame = index.points.records, index.points.box_mm
    # A margin of empty patches spares the kernels any test for the edge.
    patches = frame.coarsen(_PATCH_MM).pad(_AROUND)
    offset_mm = index.points.offset_in(patches.scale(_PATCH_MM))
    slabs, pulses = np.zeros((2, patches.height, patches.width), np.uint32)
    squares = np.zeros((2 * patches.height, 2 * patches.width), np.uint8)
    pixels = index.starts, index.shape[1], index.pixel_mm
    buried_mm = _BURIED_MM if settings.remove_isolated else NO_HEIGHT
    buildings = _survey(
        records, heights_mm, offset_mm, to_mm(settings.canopy_height_m), buried_mm, slabs, pulses, squares
    )
    if settings.remove_isolated:
        _mark_aloft(records, heights_mm, pixels, offset_mm, slabs)
    if settings.detect_roofs:
        buildings += mark_roofs(records, heights_mm, pixels, offset_mm, squares)
    if buildings:
        _flatten(records, heights_mm)
    density = _local_density(pulses)
    densest = float(density.max())
    if settings.thin and (wanted := settings.pulses_per_m2) and densest > MUCH_DENSER * wanted:
        kept = _HASHES * wanted / np.where(density > MUCH_DENSER * wanted, density, wanted)
        _thin(records, offset_mm, np.rint(kept).astype(np.int32))
    return densest


@inlined
def _slab(height_mm: int) -> int:
    return min(max(height_mm, 0) >> _SLAB_SHIFT, _TOP_SLAB)


@kernel
def _survey(
    records: Records,
    heights_mm: NDArray[np.int32],
    offset_mm: tuple[int, int],
    canopy_mm: int,
    buried_mm: int,
    slabs: NDArray[np.uint32],
    pulses: NDArray[np.uint32],
    squares: NDArray[np.uint8],
) -> int:
    """One pass for all that the steps need. Marks points far below the ground, and counts those of buildings."""
    buildings = 0
    for i in range(len(records)):
        point, height = records[i], widen(heights_mm[i])
        if height < buried_mm and height != NO_HEIGHT and not point.marks & GROUND:
            point.marks |= ISOLATED
            continue
        row, column = (
            np.uint32((point.y + offset_mm[1]) >> SQUARE_SHIFT),
            np.uint32((point.x + offset_mm[0]) >> SQUARE_SHIFT),
        )
        patch, slab = (np.uint32(row >> 1), np.uint32(column >> 1)), _slab(height)
        slabs[patch] |= 1 << slab
        if slab < _ALOFT_SLAB:  # so that birds change nothing
            pulses[patch] += point.return_number <= 1
            squares[row, column] |= SOLID if (point.marks & SINGLE > 0) & (height >= canopy_mm) else OPEN
        buildings += point.marks & BUILDING > 0
    return buildings


@kernel
def _mark_aloft(
    records: Records,
    heights_mm: NDArray[np.int32],
    pixels: tuple[NDArray[np.uint32], int, int],
    offset_mm: tuple[int, int],
    slabs: NDArray[np.uint32],
) -> None:
    for row in range(_AROUND, slabs.shape[0] - _AROUND):
        for column in range(_AROUND, slabs.shape[1] - _AROUND):
            own = widen(slabs[row, column])
            if own >> _GAP_SLABS + 1 and own & _over_gap(own):
                around = 0
                for north in range(row - _AROUND, row + _AROUND + 1):
                    for east in range(column - _AROUND, column + _AROUND + 1):
                        around |= slabs[north, east]
                if own & _over_gap(around):
                    corner_mm = column * _PATCH_MM - offset_mm[0], row * _PATCH_MM - offset_mm[1]
                    _judge_patch(records, heights_mm, pixels, corner_mm)


@inlined
def _over_gap(slabs: int) -> int:
    """The bits from the first that lies over a gap. The ground counts as occupied."""
    starts = slabs & ~1
    for depth in range(1, _GAP_SLABS + 1):
        starts &= ~((slabs | 1) << depth)
    return -(starts & -starts)


@kernel
def _judge_patch(
    records: Records,
    heights_mm: NDArray[np.int32],
    pixels: tuple[NDArray[np.uint32], int, int],
    corner_mm: tuple[int, int],
) -> None:
    x0, y0 = corner_mm[0] - _AROUND * _PATCH_MM, corner_mm[1] - _AROUND * _PATCH_MM
    side_mm, pixel_mm = (2 * _AROUND + 1) * _PATCH_MM, pixels[2]
    counts, grounded = np.zeros(_TOP_SLAB + 1, np.int64), 1
    rows = range(y0 // pixel_mm, (y0 + side_mm - 1) // pixel_mm + 1)
    for row in rows:
        for i in range(*run_of(*pixels, row, x0, x0 + side_mm)):
            if 0 <= records[i].x - x0 < side_mm and 0 <= records[i].y - y0 < side_mm:
                counts[_slab(heights_mm[i])] += 1
                grounded |= (records[i].marks & GROUND) << _slab(heights_mm[i])
    noise = _noise_slabs(counts, grounded)
    for row in rows:
        for i in range(*run_of(*pixels, row, corner_mm[0], corner_mm[0] + _PATCH_MM)):
            inside = 0 <= records[i].x - corner_mm[0] < _PATCH_MM and 0 <= records[i].y - corner_mm[1] < _PATCH_MM
            if inside and noise >> _slab(heights_mm[i]) & 1:
                records[i].marks |= ISOLATED


@kernel
def _noise_slabs(counts: NDArray[np.int64], grounded: int) -> int:
    """Judge each run of slabs between gaps. One with ground points is a fault of datum, and stays to be flagged."""
    noise, first, below = 0, 0, 0
    while first < len(counts):
        last = first
        while counts[last + 1 : last + 1 + _GAP_SLABS].any():
            last += 1
        run, count = (2 << last) - (1 << first), widen(counts[first : last + 1].sum())
        few = count <= (_FEW_SHARE if count > _FEW_POINTS else _LONE_SHARE) * below
        if not run & grounded and (few or first >= _ALOFT_SLAB):
            noise |= run
        else:
            below += count
        first = last + 1
        while first < len(counts) and not counts[first]:
            first += 1
    return noise


@kernel
def _flatten(records: Records, heights_mm: NDArray[np.int32]) -> None:
    """A building counts as open ground. Dropping its points would give its area the biomass of the rest."""
    for i in range(len(records)):
        if records[i].marks & BUILDING and heights_mm[i] != NO_HEIGHT:
            records[i].z -= heights_mm[i]
            heights_mm[i] = 0


def _local_density(pulses: NDArray[np.uint32]) -> NDArray[np.float64]:
    """Pulses per m² of the patches around each that hold any, so that it does not fall at a survey's edge."""

    def around(values: NDArray[np.bool_ | np.uint32]) -> NDArray[np.int32]:
        summed, side = summed_area(np.pad(values, _AROUND)), 2 * _AROUND + 1
        bands = summed[side:] - summed[:-side]
        return bands[:, side:] - bands[:, :-side]

    return around(pulses) / (around(pulses > 0).clip(1) * (_PATCH_MM / MM_PER_M) ** 2)


@kernel
def _thin(records: Records, offset_mm: tuple[int, int], kept_hashes: NDArray[np.int32]) -> None:
    for point in records:
        patch = np.uint32((point.y + offset_mm[1]) >> _PATCH_SHIFT), np.uint32((point.x + offset_mm[0]) >> _PATCH_SHIFT)
        point.marks |= THINNED * (point.pulse >= kept_hashes[patch])
