"""Coordinate reference systems, compared by meaning and checked for true metres."""

import json
from functools import cache

import numpy as np
import pyproj
from numpy.typing import ArrayLike, NDArray

from mapper.errors import InputError

LONGITUDE_LATITUDE = "EPSG:4326"
# Their metres are true only along one parallel; Web Mercator doubles lengths at 60 degrees.
_STRETCHED_PROJECTIONS = ("Popular Visualisation", "Mercator", "Equidistant Cylindrical")
# Wide enough for one projection over a large country, such as Albers over the United States.
_LENGTH_ERROR, _AREA_ERROR = 0.03, 0.02
_ELLIPSOID = pyproj.Geod(ellps="WGS84")


@cache
def parse(text: str) -> pyproj.CRS | None:
    """Read an EPSG code, WKT or anything else that PROJ knows. None if it names no CRS."""
    try:
        return pyproj.CRS.from_user_input(text.strip())
    except pyproj.exceptions.CRSError:
        return None


def require(text: str, where: str) -> pyproj.CRS:
    if (crs := parse(text)) is None:
        raise InputError(f"{where}: {text!r} is not a CRS. Give one such as EPSG:2154.")
    return crs


def horizontal(crs: pyproj.CRS) -> pyproj.CRS:
    if crs.is_bound and crs.source_crs:
        return horizontal(crs.source_crs)
    if crs.is_compound:
        return horizontal(crs.sub_crs_list[0])
    return crs.to_2d() if len(crs.axis_info) > 2 else crs


@cache
def canonical(text: str) -> str:
    """The horizontal part of a valid CRS, as its EPSG code if it has one and else as WKT."""
    crs = horizontal(pyproj.CRS(text))
    code = crs.to_epsg()
    return f"EPSG:{code}" if code else crs.to_wkt()


def in_metres(projected: pyproj.CRS) -> str:
    """The canonical form of the same projection with metres on its axes."""
    described = projected.to_json_dict()
    if projected.axis_info[0].unit_conversion_factor != 1:
        described.pop("id", None)
        described["name"] += ", in metres"
        for axis in described["coordinate_system"]["axis"]:
            axis["unit"] = "metre"
    return canonical(json.dumps(described))


@cache
def is_geographic(crs: str) -> bool:
    return pyproj.CRS(crs).is_geographic


@cache
def same(a: str, b: str) -> bool:
    """Whether two canonical CRSs mean the same, with x always east."""
    return a == b or pyproj.CRS(a).equals(b, ignore_axis_order=True)


@cache
def label(crs: str) -> str:
    name = pyproj.CRS(crs).name
    return f"{name} ({crs})" if crs.startswith("EPSG:") else name


def not_metric(crs: pyproj.CRS) -> str | None:
    """Why coordinates in this CRS cannot be taken as metres on the ground, or None if they can."""
    flat = horizontal(crs)
    if not flat.is_projected:
        return f"{flat.name} is not a projected CRS"
    for axis in crs.axis_info:
        if axis.unit_conversion_factor != 1:
            return f"the unit of its {'z' if axis.direction == 'up' else 'x and y'} is the {axis.unit_name}"
    if flat.coordinate_operation and flat.coordinate_operation.method_name.startswith(_STRETCHED_PROJECTIONS):
        return f"{flat.name} stretches lengths away from the equator"
    return None


@cache
def _transformer(source: str, target: str) -> pyproj.Transformer:
    try:
        return pyproj.Transformer.from_crs(source, target, always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise InputError(
            f"PROJ cannot move coordinates from {label(source)} to {label(target)}. Convert the data to another CRS."
        ) from error


def transform(xy: ArrayLike, source: str, target: str) -> NDArray[np.float64]:
    """Move (n, 2) coordinates between canonical CRSs. Those outside the target's domain become infinite."""
    points = np.asarray(xy, np.float64).reshape(-1, 2)
    if same(source, target):
        return points
    x, y = points.T.tolist()
    return np.column_stack(_transformer(source, target).transform(x, y))


def distances_m(lonlat: NDArray[np.float64], other: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.array(_ELLIPSOID.inv(*lonlat.T.tolist(), *other.T.tolist())[2])


def is_true_scale(crs: str, xy_m: NDArray[np.float64]) -> bool:
    """Whether, at all of (n, 2) places, a metre and a square metre on the map are about that on the ground."""
    here, east, north = (transform(xy_m + step, crs, LONGITUDE_LATITUDE) for step in ((0, 0), (1, 0), (0, 1)))
    a, b, c = distances_m(here, east), distances_m(here, north), distances_m(east, north)
    area = np.sqrt(np.abs(4 * a**2 * b**2 - (a**2 + b**2 - c**2) ** 2)) / 2
    return bool((np.abs(np.r_[a, b] - 1) <= _LENGTH_ERROR).all() and (np.abs(area - 1) <= _AREA_ERROR).all())


def covers(crs: str, xy_m: NDArray[np.float64], slack_degrees: tuple[float, float]) -> bool:
    """Whether a place lies in the area that the CRS is meant for. True if that is not known."""
    if (area := require(crs, "").area_of_use) is None:
        return True
    longitude, latitude = transform(xy_m, crs, LONGITUDE_LATITUDE)[0].tolist()
    if not area.south - slack_degrees[1] <= latitude <= area.north + slack_degrees[1]:
        return False
    width = (area.east - area.west) % 360 or 360
    return (longitude - area.west + slack_degrees[0]) % 360 <= width + 2 * slack_degrees[0]
