"""Decode a tile into batches of points on the map, without the withheld ones, noise and wires."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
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
    tile: Tile, settings: Settings, heights: Heights, seen: Seen, *, sample: bool = False
) -> Iterator[Points]:
    source, file = tile.source, tile.location
    roles = np.zeros(256, np.uint8)
    for code, name in settings.class_roles.items():
        roles[code] = 0 if name == "ground_classes" and source.named.delivery.ground == "classify" else _ROLES[name]
    ground = ground_off_zero = 0
    z_range_mm = [math.inf, -math.inf]
    for raw in decode(file, source.header.kind, tile.column, source.filters, sample=sample):
        records = np.empty(len(raw.records), POINT)
        layout = raw.point_format >= 6, time_offset(raw.point_format), raw.is_standard_time
        kept, *counts = _unpack(raw.records, layout, roles, settings.keep_withheld, tile.window, seen.flown, records)
        seen.counts.update(dict(zip(("decoded", "withheld", "noise", "wire", "ground", "first"), counts, strict=True)))
        if kept:
            points, z0, z1 = _in_millimetres(records[:kept], raw, tile)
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


def _in_millimetres(records: Records, raw: Raw, tile: Tile) -> tuple[Points, int, int]:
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
    (x0, x1), (y0, y1), (z0, z1) = (
        [nearest_mm(steps, scale, offset) for steps in ends]
        for ends, scale, offset in zip(_ranges(records), scales, offsets, strict=True)
    )
    if max(x1 - x0, y1 - y0, -z0, z1) > LONGEST_TILE_KM * 1_000_000 or max(abs(x0), abs(y0)) > FARTHEST_M * MM_PER_M:
        raise damaged(tile.location, f"its points spread over more than {LONGEST_TILE_KM} km, or lie off the Earth")
    _rescale(records, tuple(scales), tuple(offsets), x0, y0)
    return Points(records, Box(x0, y0, x1 + 1, y1 + 1)), z0, z1


@inlined
def _uint32_at(raw: NDArray[np.uint8], i: int, at: int) -> np.uint32:
    u = np.uint64  # an unsigned index spares numba's test for a negative one, so the four loads merge
    low, high = raw[u(i), u(at)] | raw[u(i), u(at + 1)] << 8, raw[u(i), u(at + 2)] | raw[u(i), u(at + 3)] << 8
    return np.uint32(low | high << 16)


@inlined
def _hash(word: np.uint64) -> np.uint16:
    """Never 0, which stands for no hash yet."""
    word = (word ^ word >> np.uint64(29)) * _SCRAMBLE
    return max(np.uint16((word ^ word >> np.uint64(32)) * _SCRAMBLE >> np.uint64(48)), np.uint16(1))


@inlined
def _tells_pulses_apart(time_s: float) -> bool:
    """Not if it is missing, or was rounded to milliseconds or to single precision."""
    return abs(time_s * 1000 - np.rint(time_s * 1000)) > 2e-4 and time_s * 1024 != np.rint(time_s * 1024)


@kernel
def _unpack(
    raw: NDArray[np.uint8],
    layout: tuple[bool, int, bool],
    roles: NDArray[np.uint8],
    keep_withheld: bool,
    window: tuple[int, int],
    flown: NDArray[np.bool_],
    records: Records,
) -> tuple[int, int, int, int, int, int, int]:
    """Copy usable points, still in the file's steps, and count them and the kinds in `Seen`.

    Byte offsets are those of the LAS 1.4 specification; `extended` means point format 6 or above.
    """
    extended, time_at, is_standard = layout
    kept = decoded = withheld = noise = wires = ground = firsts = 0
    for i in range(len(raw)):
        pulse, day = np.uint16(0), 0
        if time_at:
            bits = np.uint64(_uint32_at(raw, i, time_at)) | np.uint64(_uint32_at(raw, i, time_at + 4)) << np.uint64(32)
            time_s = np.uint64(bits).view(np.float64)
            pulse, day = np.uint16(_hash(bits) * _tells_pulses_apart(time_s)), _day_of(time_s, is_standard)
        if not window[0] <= day < window[1]:
            continue
        if extended:
            number, returns, is_withheld, role = raw[i, 14] & 15, raw[i, 14] >> 4, raw[i, 15] & 4, roles[raw[i, 16]]
        else:
            number, returns, is_withheld = raw[i, 14] & 7, raw[i, 14] >> 3 & 7, raw[i, 15] & 128
            role = roles[raw[i, 15] & 31]
        decoded += 1
        firsts += number == 1
        if is_withheld and not keep_withheld:
            withheld += 1
        elif role >= _NOISE:
            noise, wires = noise + (role == _NOISE), wires + (role == _WIRE)
        else:
            point = records[np.uint64(kept)]
            point.x, point.y, point.z = _uint32_at(raw, i, 0), _uint32_at(raw, i, 4), _uint32_at(raw, i, 8)
            point.return_number, point.marks, point.pulse = number, role | SINGLE * (returns == 1), pulse
            flown[np.uint64(day)] = True
            ground += role == GROUND
            kept += 1
    return kept, decoded, withheld, noise, wires, ground, firsts


@kernel
def _ranges(records: Records) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int]]:
    x0 = x1 = records[0].x
    y0 = y1 = records[0].y
    z0 = z1 = records[0].z
    for point in records:
        x0, y0, z0 = min(x0, point.x), min(y0, point.y), min(z0, point.z)
        x1, y1, z1 = max(x1, point.x), max(y1, point.y), max(z1, point.z)
    return (x0, x1), (y0, y1), (z0, z1)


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
