"""Polygons from a vector file: the sites of a map, or its mask."""

from collections import defaultdict

import pyogrio
import shapely

from mapper import crs
from mapper.errors import InputError, choices
from mapper.storage import Location

_NAME_FIELD = "site"
# Neighbours that were drawn by hand overlap in slivers.
_SLIVER_SHARE = 0.01


def read_site_areas(file: Location, map_crs: str) -> dict[str, shapely.Geometry]:
    """Each site's area in the map's CRS, from any vector file with a `site` field."""
    shapes, fields = _read_polygons(file, map_crs)
    names = next((values for field, values in fields.items() if field.casefold() == _NAME_FIELD), None)
    if names is None:
        raise InputError(f"{file} needs a field named {_NAME_FIELD!r}. {choices(_NAME_FIELD, fields)}")
    pieces = defaultdict(list)
    for name, shape in zip(names, shapes, strict=True):
        # Numbered sites come back from some formats as floats.
        text = str(int(name)) if isinstance(name, float) and name.is_integer() else str(name).strip()
        pieces[text].append(shape)
    areas = {name: shapely.union_all(pieces[name]) for name in sorted(pieces)}
    _refuse_overlaps(file, areas)
    return areas


def read_area(file: Location, map_crs: str) -> shapely.Geometry:
    """All the polygons of a vector file together, in the map's CRS."""
    return shapely.union_all(_read_polygons(file, map_crs)[0])


def _read_polygons(file: Location, map_crs: str) -> tuple[list[shapely.Geometry], dict[str, list[object]]]:
    try:
        meta, _, geometries, fields = pyogrio.raw.read(str(file), force_2d=True)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise InputError(f"Cannot read {file} as polygons. Give a GeoPackage, shapefile or GeoJSON file.") from error
    if not meta["crs"]:
        raise InputError(f"{file} has no CRS. Assign one, for example with `ogr2ogr -a_srs`.")
    source_crs = crs.canonical(meta["crs"])
    shapes = []
    for number, shape in enumerate(shapely.from_wkb(geometries), 1):
        if not isinstance(shape, shapely.Polygon | shapely.MultiPolygon):
            raise InputError(f"Feature {number} of {file} is not a polygon. Remove it.")
        moved = shapely.transform(shape, lambda xy: crs.transform(xy, source_crs, map_crs))
        if not moved.length < float("inf"):
            raise InputError(
                f"Feature {number} of {file} does not fit its CRS, {crs.label(source_crs)}. Correct the CRS."
            )
        shapes.append(shapely.make_valid(moved))
    return shapes, {name: values.tolist() for name, values in zip(meta["fields"], fields, strict=True)}


def _refuse_overlaps(file: Location, areas: dict[str, shapely.Geometry]) -> None:
    names, shapes = list(areas), list(areas.values())
    for a, b in shapely.STRtree(shapes).query(shapes, predicate="intersects").T:
        if a < b and shapes[a].intersection(shapes[b]).area > _SLIVER_SHARE * min(shapes[a].area, shapes[b].area):
            raise InputError(f"The sites {names[a]!r} and {names[b]!r} overlap in {file}. Trim one of them.")
