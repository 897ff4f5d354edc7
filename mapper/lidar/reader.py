"""Decode a tile into batches of points on the map, without the withheld ones, noise and wires."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mapper import crs
from mapper.errors import InputError
from mapper.grid import FARTHEST_M, MM_PER_M, Box
from mapper.kernel import inlined, kernel
from mapper.lidar.dates import END_DAY, FIRST_DAY, day_of
from mapper.lidar.decoding import Raw, decode
from mapper.lidar.faults import damaged
from mapper.lidar.header import time_offset
from mapper.lidar.points import BUILDING, GROUND, POINT, SINGLE, WATER, Points, Records
from mapper.lidar.projection import box_in, reproject
from mapper.lidar.tiles import ALL_DAYS, LARGEST_TILE_KM2, LONGEST_TILE_KM, Tile, is_too_large
from mapper.settings import Heights, Settings
from mapper.storage import Location

# Ground of a normalised file lies at zero, give or take the terrain model's error.
_NORMALIZED_GROUND_MM = 2000
WORRYING_WITHHELD_SHARE = 0.05

# What a class makes of a point: the marks that it gets, or one of two reasons to drop it.
_NOISE, _WIRE = 254, 255
_ROLES = {
    "ground_classes": GROUND,
    "water_classes": GROUND | WATER,
    "building_classes": BUILDING,
    "noise_classes": _NOISE,
    "wire_classes": _WIRE,
}
_INT32_MAX = np.iinfo(np.int32).max
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
_log = logging.getLogger(__name__)


@dataclass
class Seen:
    """What decoding a tile has shown so far."""

    counts: Counter[str] = field(default_factory=Counter)
    """Of the points: decoded, withheld, noise, wire, ground and first returns."""
    box_mm: Box | None = None
    flown: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(END_DAY, np.bool_))

    @property
    def days(self) -> tuple[int, ...]:
        return tuple((np.flatnonzero(self.flown[FIRST_DAY:]) + FIRST_DAY).tolist())


def read_points(
    tile: Tile, settings: Settings, heights: Heights, seen: Seen, *, sample: bool = False, cores: int = 1
) -> Iterator[Points]:
    source, file = tile.source, tile.location
    roles = np.zeros(256, np.uint8)
    for code, name in settings.class_roles.items():
        roles[code] = 0 if name == "ground_classes" and source.named.delivery.ground == "classify" else _ROLES[name]
    ground = ground_off_zero = 0
    z_range_mm = [math.inf, -math.inf]
    for raw in decode(file, source.header.kind, tile.column, source.filters, sample=sample, cores=cores):
        if not len(records := np.empty(len(raw.records), POINT)):
            continue
        layout = _fields(raw), raw.point_format >= 6, raw.is_standard_time
        kept, counts, ranges = _unpack(*layout, roles, settings.keep_withheld, tile.window, seen.flown, records)
        seen.counts.update(dict(zip(("decoded", "withheld", "noise", "wire", "ground", "first"), counts, strict=True)))
        if kept:
            points, z0, z1 = _in_millimetres(records[:kept], ranges, raw, tile)
            seen.box_mm = Box.around([seen.box_mm or points.box_mm, points.box_mm])
            z_range_mm = [min(z_range_mm[0], z0), max(z_range_mm[1], z1)]
            if heights is Heights.NORMALIZED:
                z_mm = points.records["z"][points.records["marks"] & GROUND > 0]
                ground += len(z_mm)
                ground_off_zero += int(np.count_nonzero(np.abs(z_mm) > _NORMALIZED_GROUND_MM))
            yield points
    if not (sample or tile.column or source.filters) and tile.window == ALL_DAYS:
        _check_against_header(tile, seen, z_range_mm)
    if seen.box_mm and is_too_large(seen.box_mm):
        spread = f"{seen.box_mm.width / 1e6:,.0f} by {seen.box_mm.height / 1e6:,.0f} km"
        raise damaged(
            file, f"its points spread over {spread}; the limit is {LARGEST_TILE_KM2:,} km² and {LONGEST_TILE_KM} km"
        )
    if 2 * ground_off_zero > ground:
        raise not_normalized(file, "its ground points do not lie at zero")


def _check_against_header(tile: Tile, seen: Seen, z_range_mm: list[float]) -> None:
    """LAZ has no checksum, and damage often decodes to plausible points.

    A header may be wrong about its bounds or about its returns, but one that was kept up and is wrong about
    both is not of these points.
    """
    header, own = tile.source.header, tile.georeference
    if seen.box_mm and header.first_returns not in (None, seen.counts["first"]):
        claimed = header.bounds and box_in(header.bounds, own, tile.crs)
        low_mm, high_mm = (z * own.z_m * MM_PER_M for z in header.z_range)
        inside = claimed and seen.box_mm.clip(claimed.pad(MM_PER_M)) == seen.box_mm
        if not inside or max(low_mm - z_range_mm[0], z_range_mm[1] - high_mm) > MM_PER_M:
            raise damaged(tile.location, "its points match neither the bounds nor the counts of returns in its header")


def withheld_advice(share: float) -> str:
    """Some surveys set the flag on ordinary returns, such as those where flight lines overlap."""
    return (
        f"{share:.0%} of the points are flagged as withheld, and so are dropped. "
        "If they are sound, add --setting keep_withheld=true to `mapper fit` or `mapper metrics`."
    )


def warn_of_withheld(withheld: int, points: int) -> None:
    if withheld > WORRYING_WITHHELD_SHARE * points:
        _log.warning(withheld_advice(withheld / points))


def not_normalized(file: Location, evidence: str) -> InputError:
    return InputError(f"{file} holds elevations, not heights: {evidence}. Leave out --heights normalized.")


def nearest_mm(steps: float, scale_m: float, offset_m: float) -> int:
    """A stored coordinate in whole millimetres.

    Scales finer than a millimetre give exact halves. The nudge sends them all upward, whatever rounding
    error the file's offset brings, so that the same point reads the same from any file.
    """
    return math.floor((steps * scale_m + offset_m) * MM_PER_M + 0.5001)


_nearest_mm, _day_of = inlined(nearest_mm), inlined(day_of)


def _in_millimetres(
    records: Records, ranges: Sequence[tuple[int, int]], raw: Raw, tile: Tile
) -> tuple[Points, int, int]:
    """Also gives the lowest and highest z."""
    own = tile.georeference
    units_m = own.xy_m, own.xy_m, own.z_m
    scales, offsets = (
        [v * unit for v, unit in zip(values, units_m, strict=True)] for values in (raw.scales, raw.offsets)
    )
    if not crs.same(own.crs, tile.crs):
        if (corner_m := reproject(records, scales, offsets, own.crs, tile.crs)) is None:
            raise damaged(tile.location, f"some of its points lie outside the domain of {crs.label(tile.crs)}")
        scales[:2], offsets[:2] = [1 / MM_PER_M] * 2, map(float, corner_m)
        ranges = [*_xy_ranges(records), ranges[2]]
    (x0, x1), (y0, y1), (z0, z1) = (
        [nearest_mm(steps, scale, offset) for steps in ends]
        for ends, scale, offset in zip(ranges, scales, offsets, strict=True)
    )
    if max(x1 - x0, y1 - y0, -z0, z1) > LONGEST_TILE_KM * 1_000_000 or max(abs(x0), abs(y0)) > FARTHEST_M * MM_PER_M:
        raise damaged(tile.location, f"its points spread over more than {LONGEST_TILE_KM} km, or lie off the Earth")
    _rescale(records, tuple(scales), tuple(offsets), x0, y0)
    return Points(records, Box(x0, y0, x1 + 1, y1 + 1)), z0, z1


@inlined
def _hash(word: np.uint64) -> np.uint16:
    """Never 0, which stands for no hash yet."""
    word = (word ^ word >> np.uint64(29)) * _SCRAMBLE
    return max(np.uint16((word ^ word >> np.uint64(32)) * _SCRAMBLE >> np.uint64(48)), np.uint16(1))


@inlined
def _tells_pulses_apart(time_s: float) -> bool:
    """Not if it is missing, or was rounded to milliseconds or to single precision."""
    return abs(time_s * 1000 - np.rint(time_s * 1000)) > 2e-4 and time_s * 1024 != np.rint(time_s * 1024)


def _fields(raw: Raw) -> tuple[np.ndarray, ...]:
    """Views of x, y, z, the three bytes of returns, flags and class, and the GPS time (LAS 1.4, tables 7 and 15)."""

    def view(dtype: str, at: int) -> np.ndarray:
        return np.ndarray(len(raw.records), dtype, raw.records, at, raw.records.strides[0])

    extended, time_at = raw.point_format >= 6, time_offset(raw.point_format)
    time_s = view("<f8", time_at) if time_at else np.zeros((len(raw.records), 2))[:, 0]
    return (
        view("<i4", 0),
        view("<i4", 4),
        view("<i4", 8),
        view("u1", 14),
        view("u1", 15),
        view("u1", 15 + extended),
        time_s,
    )


@kernel
def _unpack(
    fields: tuple[np.ndarray, ...],
    extended: bool,
    is_standard_time: bool,
    roles: NDArray[np.uint8],
    keep_withheld: bool,
    window: tuple[int, int],
    flown: NDArray[np.bool_],
    records: Records,
) -> tuple[int, tuple[int, ...], tuple[tuple[int, int], ...]]:
    """Copy usable points, still in the file's steps. Gives their number, the counts of `Seen`, and their ranges."""
    xs, ys, zs, returns, flags, classes, times_s = fields
    bits, withheld_bit, class_bits = (4, 4, 255) if extended else (3, 128, 31)
    mask, withheld_bit = (1 << bits) - 1, withheld_bit * (not keep_withheld)
    kept = decoded = withheld = noise = wires = ground = firsts = 0
    x0 = y0 = z0 = _INT32_MAX
    x1 = y1 = z1 = -_INT32_MAX
    for signed in range(len(xs)):
        i = np.uint64(signed)  # an unsigned index spares numba's test for a negative one
        day = _day_of(times_s[i], is_standard_time)
        if not window[0] <= day < window[1]:
            continue
        number, role = returns[i] & mask, roles[np.uint8(classes[i] & class_bits)]
        decoded += 1
        firsts += number == 1
        if flags[i] & withheld_bit:
            withheld += 1
        elif role >= _NOISE:
            noise, wires = noise + (role == _NOISE), wires + (role == _WIRE)
        else:
            point = records[np.uint64(kept)]
            point.x, point.y, point.z = x, y, z = xs[i], ys[i], zs[i]
            x0, y0, z0, x1, y1, z1 = min(x0, x), min(y0, y), min(z0, z), max(x1, x), max(y1, y), max(z1, z)
            point.return_number, point.marks = number, role | SINGLE * (returns[i] >> bits & mask == 1)
            point.pulse = _hash(np.float64(times_s[i]).view(np.uint64)) * _tells_pulses_apart(times_s[i])
            flown[np.uint64(day)] = True
            ground += role == GROUND
            kept += 1
    return kept, (decoded, withheld, noise, wires, ground, firsts), ((x0, x1), (y0, y1), (z0, z1))


@kernel
def _xy_ranges(records: Records) -> tuple[tuple[int, int], tuple[int, int]]:
    x0 = x1 = records[0].x
    y0 = y1 = records[0].y
    for point in records:
        x0, y0, x1, y1 = min(x0, point.x), min(y0, point.y), max(x1, point.x), max(y1, point.y)
    return (x0, x1), (y0, y1)


@kernel
def _rescale(
    records: Records, scales_m: tuple[float, ...], offsets_m: tuple[float, ...], x0_mm: int, y0_mm: int
) -> None:
    """A point with no usable time is hashed by its position, which keeps a vertical pulse whole."""
    for point in records:
        x, y = _nearest_mm(point.x, scales_m[0], offsets_m[0]), _nearest_mm(point.y, scales_m[1], offsets_m[1])
        point.x, point.y, point.z = x - x0_mm, y - y0_mm, _nearest_mm(point.z, scales_m[2], offsets_m[2])
        if not point.pulse:
            point.pulse = _hash(np.uint64(x) * _SCRAMBLE + np.uint64(y))
