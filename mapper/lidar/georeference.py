"""The CRS and units that a LAS header declares.

laspy's own `parse_crs` ignores the unit and vertical GeoTIFF keys, and answers a user-defined projection
with its geographic base, so the records are read here.
"""

from functools import cache

import laspy

from mapper import crs
from mapper.errors import InputError

# Key numbers and values of the GeoTIFF 1.1 standard.
_MODEL_TYPE, _GEOGRAPHIC, _PROJECTED, _XY_UNIT, _VERTICAL, _Z_UNIT = 1024, 2048, 3072, 3076, 4096, 4099
_PROJECTED_MODEL = 1
_OTHER_UNITS = {9002: "foot", 9003: "US survey foot"} | dict.fromkeys(range(9004, 9100), "non-metric unit")
_EPSG_CODES = range(1024, 32767)


def declared_crs(header: laspy.LasHeader, name: str) -> str | None:
    """The file's canonical horizontal CRS, or None if it names none that can be read.

    Raises `InputError` if anything in the header says that x, y or z is not in metres.
    """
    wkt, keys = "", {}
    for record in (*header.vlrs, *(header.evlrs or ())):
        if isinstance(record, laspy.vlrs.known.WktCoordinateSystemVlr):
            wkt = record.string
        elif isinstance(record, laspy.vlrs.known.GeoKeyDirectoryVlr):
            keys = {key.id: key.value_offset for key in record.geo_keys if key.tiff_tag_location == 0}
    found, fault = _interpret(wkt, tuple(keys.items()))
    if fault:
        raise InputError(
            f"{name} is not in metres on a true-scale projection: {fault}. "
            "Reproject it, for example with `pdal translate` or `las2las`."
        )
    if len(found) == 2 and not crs.same(*found):
        raise InputError(
            f"{name} declares two CRSs: {crs.label(found[0])} as WKT and {crs.label(found[1])} as GeoTIFF keys. "
            "Write the right one into its header, for example with `las2las -epsg CODE`."
        )
    return found[0] if found else None


@cache
def _interpret(wkt: str, key_values: tuple[tuple[int, int], ...]) -> tuple[tuple[str, ...], str | None]:
    """The CRSs that the records name, and the first reason why coordinates are not metres."""
    keys = dict(key_values)
    for key, axes in ((_XY_UNIT, "x and y"), (_Z_UNIT, "z")):
        if unit := _OTHER_UNITS.get(keys.get(key, 0)):
            return (), f"the unit of its {axes} is the {unit}"
    vertical = crs.parse(f"EPSG:{keys[_VERTICAL]}") if _VERTICAL in keys and _Z_UNIT not in keys else None
    if vertical and vertical.is_vertical and vertical.axis_info[0].unit_conversion_factor != 1:
        return (), f"the unit of its z is the {vertical.axis_info[0].unit_name}"
    projected = _PROJECTED in keys or keys.get(_MODEL_TYPE) == _PROJECTED_MODEL
    code = keys.get(_PROJECTED if projected else _GEOGRAPHIC, 0)
    found = []
    for text in (wkt.strip("\0 \n"), f"EPSG:{code}" if code in _EPSG_CODES else ""):
        if parsed := crs.parse(text):
            if fault := crs.not_metric(parsed):
                return (), fault
            found.append(crs.canonical(text))
    return tuple(found), None
