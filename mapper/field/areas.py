"""Polygons from a vector file: zones, sites, strata or a mask."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyogrio
import shapely
from numpy.typing import NDArray

from mapper import crs
from mapper.errors import InputError, choices, listing
from mapper.field.formats import table_location
from mapper.field.table import key
from mapper.storage import Location, PathLike

# Neighbours that were drawn by hand overlap in slivers.
_SLIVER_SHARE = 0.01
# A straight edge bends in another CRS, by millimetres over this length.
_LONGEST_EDGE_M, _LONGEST_EDGE_DEGREES = 500, 0.005
_MOST_ADDED_VERTICES = 10**7
_log = logging.getLogger(__name__)

Areas = dict[str, shapely.Geometry]


@dataclass(frozen=True)
class Polygons:
    file: Location
    shapes: NDArray[np.object_]
    """Valid, and in the map's CRS."""
    fields: dict[str, list[str]]

    def field(self, name: str) -> str | None:
        return next((own for own in self.fields if key(own) == key(name)), None)

    def names(self, field: str) -> list[str]:
        if (own := self.field(field)) is None:
            raise InputError(f"{self.file} needs a field named {field!r}. {choices(field, self.fields)}")
        if "" in (names := self.fields[own]):
            raise InputError(f"Feature {names.index('') + 1} of {self.file} has no {own}. Fill it in.")
        return names

    def joined(self, names: Sequence[str]) -> Areas:
        """Features with one name are one area."""
        pieces = defaultdict(list)
        for name, shape in zip(names, self.shapes, strict=True):
            pieces[name].append(shape)
        return {name: own[0] if len(own) == 1 else shapely.union_all(own) for name, own in pieces.items()}


def read_polygons(source: PathLike, map_crs: str) -> Polygons:
    """A layer may follow a #."""
    file, layer = table_location(source)
    try:
        layers = [name for name, kind in pyogrio.list_layers(str(file)) if kind]
        if not layer and len(layers) > 1:
            raise InputError(f"{file} holds the layers {listing(layers)}. Name one, as in '{file.name}#{layers[0]}'.")
        meta, _, geometries, fields = pyogrio.raw.read(
            str(file), layer=layer or next(iter(layers), None), force_2d=True, datetime_as_string=True
        )
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise InputError(f"Cannot read {file} as polygons. Give a GeoPackage, shapefile or GeoJSON file.") from error
    if geometries is None or not len(geometries):
        raise InputError(f"{file} holds no polygons. Give a GeoPackage, shapefile or GeoJSON file that does.")
    if not meta["crs"] or not (crs.is_geographic(meta["crs"]) or crs.require(meta["crs"], str(file)).is_projected):
        raise InputError(f"{file} has no CRS. Assign one, for example with `ogr2ogr -a_srs`.")
    shapes = shapely.from_wkb(geometries, on_invalid="fix")
    for row in np.flatnonzero(shapely.get_dimensions(shapes) < 2)[:1]:
        raise InputError(f"Feature {row + 1} of {file} is not a polygon. Remove it.")
    shapes = _moved(_mended(shapes, file), crs.canonical(meta["crs"]), map_crs, file)
    return Polygons(
        file, shapes, {name: [*map(_text, v.tolist())] for name, v in zip(meta["fields"], fields, strict=True)}
    )


def _text(value: object) -> str:
    """Whole numbers come back from some formats as floats."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _mended(shapes: NDArray[np.object_], file: Location | None) -> NDArray[np.object_]:
    """Parts that overlap are joined, where the default method would cut their overlap out."""
    invalid = np.flatnonzero(~shapely.is_valid(shapes))
    shapes[invalid] = shapely.make_valid(shapes[invalid], method="structure", keep_collapsed=False)
    if file and len(invalid):
        _log.warning(f"{file}: the outlines of features {listing(invalid + 1)} were not valid, and were mended.")
    return shapes


def _moved(shapes: NDArray[np.object_], source_crs: str, map_crs: str, file: Location) -> NDArray[np.object_]:
    if crs.same(source_crs, map_crs):
        return shapes

    def move(some: NDArray[np.object_]) -> NDArray[np.object_]:
        moved = shapely.transform(some, lambda xy: crs.transform(xy, source_crs, map_crs))
        for row in np.flatnonzero(~np.isfinite(shapely.bounds(moved)).all(axis=1) & ~shapely.is_empty(moved))[:1]:
            raise InputError(
                f"Feature {row + 1} of {file} does not fit its CRS, {crs.label(source_crs)}. Correct the CRS."
            )
        return moved

    step = _LONGEST_EDGE_DEGREES if crs.is_geographic(source_crs) else _LONGEST_EDGE_M
    return _mended(
        move(shapely.segmentize(shapes, max(step, shapely.length(shapes).sum() / _MOST_ADDED_VERTICES))), None
    )


def overlap(areas: Areas) -> tuple[str, str] | None:
    """The first two that share more than a sliver."""
    names, shapes = list(areas), np.array(list(areas.values()))
    for a, b in shapely.STRtree(shapes).query(shapes).T:
        if a < b:
            least = _SLIVER_SHARE * min(shapes[a].area, shapes[b].area)
            boxes = shapes[a].envelope.intersection(shapes[b].envelope)
            if boxes.area > least and shapes[a].intersection(shapes[b]).area > least:
                return names[a], names[b]
    return None
