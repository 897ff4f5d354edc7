"""Settle a file's CRS and units from its header, its coordinates and what the user says. Nothing is guessed."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mapper import crs
from mapper.lidar.crs_records import CrsRecords, Declared, from_keys, from_text
from mapper.lidar.delivery import FOOT, METRE, UNIT_NAMES, Delivery
from mapper.lidar.header import Header

# Realisations of one datum differ by up to this much, and headers mix them freely.
_SAME_PLACE_M = 3.0
# Countries stretch one UTM zone far to the east and west, but hardly a CRS to the north or south.
_SLACK_DEGREES = 20, 2
_WIDEST_IN_DEGREES = 2
_GIVE_CRS = "Give the CRS with --source-crs, such as EPSG:2154"
_GIVE_UNIT = f"{_GIVE_CRS}, or the unit with --delivery xy_unit=ft, us-ft or m"


class Georeference(NamedTuple):
    crs: str
    """Canonical and horizontal, in metres or degrees."""
    xy_m: float
    """What to multiply x and y by to have them in that."""
    z_m: float
    z_assumed: bool = False

    def __str__(self) -> str:
        across = "degrees" if crs.is_geographic(self.crs) else _unit_name(self.xy_m)
        return f"{crs.label(self.crs)}, {across} across, {_unit_name(self.z_m)} up{' (assumed)' * self.z_assumed}"


class Doubt(NamedTuple):
    """Why a file cannot be placed, as words that follow its name, and the remedy."""

    reason: str
    remedy: str


NO_CRS = Doubt("has no readable CRS", _GIVE_CRS)


def _unit_name(metres: float | None) -> str:
    return UNIT_NAMES.get(metres or METRE, f"units of {metres} m")


def resolve(header: Header, delivery: Delivery, source_crs: str | None) -> Georeference | Doubt:
    settled = _resolve(header.records, rounded(header.place), delivery, source_crs)
    if isinstance(settled, Doubt) or delivery.crs or not header.bounds:
        return settled
    west, south, east, north = header.bounds
    in_range = max(-west, east) <= 360 and max(-south, north) <= 90
    if crs.is_geographic(settled.crs):
        # Local coordinates can start within the range of degrees, and end beyond it.
        return settled if in_range else _not_degrees(settled.crs)
    if in_range and header.points > 1 and max(east - west, north - south) < _WIDEST_IN_DEGREES:
        return Doubt(f"is said to be in {crs.label(settled.crs)}, but its coordinates look like degrees", _GIVE_CRS)
    return settled


def _not_degrees(system: str) -> Doubt:
    return Doubt(f"is said to be in {crs.label(system)}, but its coordinates are not degrees", _GIVE_CRS)


def rounded(place: tuple[float, float]) -> tuple[float, float]:
    """Near enough to judge a CRS by, and such that the files of an archive share a few answers."""
    return float(f"{place[0]:.3g}"), float(f"{place[1]:.3g}")


@lru_cache(1 << 16)
def _resolve(
    records: CrsRecords, place: tuple[float, float], delivery: Delivery, source_crs: str | None
) -> Georeference | Doubt:
    wkt, keys = from_text(records.wkt), from_keys(records)
    declared, doubt = _merge(wkt, keys, place, delivery)
    if given := delivery.crs or (source_crs if doubt else None):
        own = from_text(given)
        # A key for the foot still holds where the header only lacks a CRS.
        xy_m = keys.xy_m if not (delivery.crs or wkt.crs or keys.crs) and own.xy_m == METRE else None
        declared = declared._replace(crs=own.crs, xy_m=delivery.xy_unit or xy_m or own.xy_m)
        if own.z_m:
            declared = declared._replace(z_m=own.z_m, z_conflict="")
        if not own.crs:
            return Doubt(f"cannot be in {given}, which is no horizontal CRS", _GIVE_CRS)
        doubt = _misfit(declared, place, strict=not delivery.crs)
    if doubt:
        return doubt
    assert declared.crs
    z_m = delivery.z_unit or declared.z_m
    give_z = "Give it with --delivery z_unit=ft, us-ft or m"
    if declared.z_conflict and not delivery.z_unit:
        return Doubt(f"is unclear about the unit of z: {declared.z_conflict}", give_z)
    xy_m = METRE if crs.is_geographic(declared.crs) else declared.xy_m or METRE
    if not z_m and xy_m != METRE:
        return Doubt(f"has x and y in feet ({_unit_name(xy_m)}), and no unit for z", give_z)
    return Georeference(declared.crs, xy_m, z_m or METRE, not z_m)


def _merge(
    wkt: Declared, keys: Declared, place: tuple[float, float], delivery: Delivery
) -> tuple[Declared, Doubt | None]:
    """The header's view, and any doubt about x and y."""
    about_z = keys.z_conflict
    if wkt.z_m and keys.z_m and not math.isclose(wkt.z_m, keys.z_m, rel_tol=1e-4):
        about_z = f"its WKT says {_unit_name(wkt.z_m)}, and its GeoTIFF keys say {_unit_name(keys.z_m)}"
    declared = Declared(wkt.crs or keys.crs, delivery.xy_unit or wkt.xy_m or keys.xy_m, wkt.z_m or keys.z_m, about_z)
    if not declared.crs:
        unclear = Doubt("has a user-defined CRS whose false origin may be in feet or in metres", _GIVE_CRS)
        return declared, unclear if keys.unclear_origin else NO_CRS
    if not delivery.xy_unit:
        if keys.xy_conflict:
            return declared, Doubt(f"is unclear about its units: {keys.xy_conflict}", _GIVE_UNIT)
        if wkt.xy_m and keys.xy_m and not math.isclose(wkt.xy_m, keys.xy_m, rel_tol=1e-4):
            units = f"{_unit_name(wkt.xy_m)} as WKT and {_unit_name(keys.xy_m)} as GeoTIFF keys"
            if not crs.is_geographic(declared.crs):
                return declared, Doubt(f"declares two units for x and y: {units}", _GIVE_UNIT)
    if wkt.crs and keys.crs and not crs.same(wkt.crs, keys.crs):
        xy = np.multiply(place, declared.xy_m or METRE)
        apart_m = crs.distances_m(*(crs.transform(xy, own, crs.LONGITUDE_LATITUDE) for own in (wkt.crs, keys.crs)))
        if not apart_m[0] <= _SAME_PLACE_M:
            both = f"{crs.label(wkt.crs)} as WKT and {crs.label(keys.crs)} as GeoTIFF keys"
            return declared, Doubt(f"declares two CRSs: {both}", _GIVE_CRS)
    return declared, _misfit(declared, place, strict=True)


def _misfit(declared: Declared, place: tuple[float, float], *, strict: bool) -> Doubt | None:
    """Check the coordinates against the CRS."""
    assert declared.crs
    name = crs.label(declared.crs)
    if crs.is_geographic(declared.crs):
        return None if abs(place[0]) <= 360 and abs(place[1]) <= 90 else _not_degrees(declared.crs)
    xy_m = np.multiply(place, declared.xy_m or METRE)
    outside = Doubt(f"is said to be in {name}, but its coordinates lie far outside that CRS's area", _GIVE_CRS)
    if not np.isfinite(crs.transform(xy_m, declared.crs, crs.LONGITUDE_LATITUDE)).all():
        return outside
    if not strict or crs.covers(declared.crs, xy_m, _SLACK_DEGREES):
        return None
    unit, other_m = ("feet", FOOT) if (declared.xy_m or METRE) == METRE else ("metres", METRE)
    if crs.covers(declared.crs, np.multiply(place, other_m), (0, 0)):
        return Doubt(f"is said to be in {name}, but lies in that CRS's area only if its x and y are {unit}", _GIVE_UNIT)
    return None if crs.is_true_scale(declared.crs, xy_m) else outside
