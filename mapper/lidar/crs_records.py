"""The CRS and units that a header's records declare.

laspy's own `parse_crs` ignores the unit and vertical GeoTIFF keys, and answers a user-defined projection
with its geographic base, so the records are read here.
"""

import struct
from functools import cache
from typing import NamedTuple

import numpy as np
import pyproj

from mapper import crs
from mapper.lidar.delivery import FOOT, METRE, US_FOOT

# Key numbers and values of the GeoTIFF 1.1 standard.
_MODEL_TYPE, _GEOGRAPHIC, _PROJECTED, _METHOD, _XY_UNIT, _VERTICAL, _Z_UNIT = 1024, 2048, 3072, 3075, 3076, 4096, 4099
_PROJECTION, _PROJECTED_MODEL = 3074, 1
_ORIGIN_IN_UNITS, _FALSE_ORIGIN = 3059, (3082, 3083, 3086, 3087, 3090, 3091)
_EPSG_CODES = range(1024, 32767)
_COMMON_UNITS = {9001: METRE, 9002: FOOT, 9003: US_FOOT}
# The LAS records and the TIFF tags have the same numbers. With each: its TIFF type and that type's size.
KEY_RECORDS = {34735: (3, 2), 34736: (12, 8), 34737: (2, 1)}
WKT_RECORD = 2112


class CrsRecords(NamedTuple):
    """The last three are the GeoTIFF records, in hexadecimal."""

    wkt: str = ""
    keys: str = ""
    doubles: str = ""
    texts: str = ""


class Declared(NamedTuple):
    """What one record says. Each part may be missing."""

    crs: str | None = None
    """Canonical and horizontal; a projection is restated in metres."""
    xy_m: float | None = None
    """Metres in a unit of x and y; 1 for degrees."""
    z_m: float | None = None
    z_conflict: str = ""
    xy_conflict: str = ""
    """How its units contradict each other."""
    unclear_origin: bool = False
    """Whether it has a CRS, which cannot be used since its false origin may be in feet or in metres."""


@cache
def from_text(text: str) -> Declared:
    """Read WKT, an EPSG code or anything else that PROJ knows."""
    if (whole := crs.parse(text.strip("\0 \n"))) is None:
        return Declared()
    z_m = next((_known(axis.unit_conversion_factor) for axis in whole.axis_info if axis.direction == "up"), None)
    flat = crs.horizontal(whole)
    if flat.is_projected:
        return Declared(crs.in_metres(flat), _known(flat.axis_info[0].unit_conversion_factor), z_m)
    return Declared(crs.canonical(flat.to_wkt()), METRE, z_m) if flat.is_geographic else Declared(z_m=z_m)


def _known(metres: float) -> float:
    """Records give the US survey foot to various numbers of digits."""
    return next((unit for unit in _COMMON_UNITS.values() if abs(metres / unit - 1) < 5e-7), metres)


@cache
def from_keys(records: CrsRecords) -> Declared:
    directory = bytes.fromhex(records.keys)
    entries = np.frombuffer(directory[: len(directory) // 8 * 8], "<u2").reshape(-1, 4)[1:]
    keys = {key: value for key, location, _, value in entries.tolist() if location == 0}
    projected = keys.get(_PROJECTED) or keys.get(_MODEL_TYPE) == _PROJECTED_MODEL
    code = keys.get(_PROJECTED if projected else _GEOGRAPHIC, 0)
    if code in _EPSG_CODES:
        flat = from_text(f"EPSG:{code}")
    else:
        flat = from_text(_user_defined(records, entries)) if {_METHOD, _PROJECTION} & keys.keys() else Declared()
    xy_m = None if flat.crs and crs.is_geographic(flat.crs) else _unit(keys.get(_XY_UNIT))
    z_m, vertical_m = _unit(keys.get(_Z_UNIT)), from_text(f"EPSG:{keys.get(_VERTICAL, 0)}").z_m
    xy_conflict, z_conflict = _conflict("x and y", xy_m, flat.xy_m), _conflict("z", z_m, vertical_m)
    xy_m = xy_m or flat.xy_m
    if vertical_m == METRE and xy_m not in (None, METRE):
        vertical_m = None  # in a survey in feet, a metric code names the datum only
    # Older writers gave a false origin in metres, whatever the unit. Newer ones say that they do not.
    if flat.crs and code not in _EPSG_CODES and xy_m not in (None, METRE) and keys.get(_ORIGIN_IN_UNITS) != 1:
        doubles = np.frombuffer(bytes.fromhex(records.doubles[: len(records.doubles) // 16 * 16]), "<f8")
        if any(doubles[at : at + 1].any() for key, _, _, at in entries.tolist() if key in _FALSE_ORIGIN):
            return Declared(None, xy_m, z_m or vertical_m, z_conflict, xy_conflict, unclear_origin=True)
    return Declared(flat.crs, xy_m, z_m or vertical_m, z_conflict, xy_conflict)


def _conflict(axes: str, of_key: float | None, of_code: float | None) -> str:
    """Surveys in feet often pair a metric code with a key for the foot. The reverse is a writer's default."""
    contradicts = of_key == METRE and of_code not in (None, METRE)
    return f"its EPSG code has {axes} in feet, but its unit key says metres" if contradicts else ""


def _unit(code: int | None) -> float | None:
    if code is None or code in _COMMON_UNITS:
        return code and _COMMON_UNITS[code]
    units = pyproj.database.get_units_map("EPSG", "linear").values()
    return next((unit.conv_factor for unit in units if unit.code == str(code)), None)


def _user_defined(records: CrsRecords, entries: np.ndarray) -> str:
    """Have GDAL interpret the keys, by wrapping them in a TIFF of one pixel."""
    import rasterio

    used = entries[entries[:, 0] > 0]  # writers pad the directory with empty keys
    directory = np.vstack([(1, 1, 0, len(used)), used]).astype("<u2").tobytes()
    contents = (
        directory,
        bytes.fromhex(records.doubles),
        bytes.fromhex(records.texts).replace(b"\0", b"|").ljust(4) + b"\0",
    )
    # Width, height, bits, the strip's offset and size, and a scale so that GDAL takes it as georeferenced.
    tags = [(256, 3, 1, 1), (257, 3, 1, 1), (258, 3, 1, 8), (262, 3, 1, 1), (273, 4, 1, 8), (279, 4, 1, 1)]
    body = struct.pack("<3d6d", 2, 2, 0, 0, 0, 0, 0, 0, 0)
    tags += [(33550, 12, 3, 8), (33922, 12, 6, 32)]
    for (tag, (kind, size)), data in zip(KEY_RECORDS.items(), contents, strict=True):
        if len(data) >= size:
            tags.append((tag, kind, len(data) // size, 8 + len(body)))
            body += data + bytes(len(data) % 2)
    table = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4)
    try:
        with (
            rasterio.MemoryFile(struct.pack("<2sHI", b"II", 42, 8 + len(body)) + body + table) as file,
            file.open() as tiff,
        ):
            return tiff.crs.to_wkt() if tiff.crs else ""
    except rasterio.RasterioIOError, ValueError:
        return ""
