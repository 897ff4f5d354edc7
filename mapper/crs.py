"""Coordinate reference systems, compared by meaning and checked for true metres."""

from functools import cache

import numpy as np
import pyproj
from numpy.typing import ArrayLike, NDArray

from mapper.errors import InputError

LONGITUDE_LATITUDE = "EPSG:4326"
# Their metres are true only along one parallel; Web Mercator doubles lengths at 60 degrees.
_STRETCHED_PROJECTIONS = ("Popular Visualisation", "Mercator", "Equidistant Cylindrical")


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


@cache
def same(a: str, b: str) -> bool:
    """Whether two canonical CRSs mean the same, with x always east."""
    return a == b or pyproj.CRS(a).equals(b, ignore_axis_order=True)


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
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def transform(xy: ArrayLike, source: str, target: str) -> NDArray[np.float64]:
    """Move (n, 2) coordinates between canonical CRSs. Those outside the target's domain become infinite."""
    points = np.asarray(xy, np.float64).reshape(-1, 2)
    if same(source, target):
        return points
    x, y = points.T.tolist()
    return np.column_stack(_transformer(source, target).transform(x, y))
