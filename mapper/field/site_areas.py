"""Polygons that say which site each part of a map belongs to."""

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
    try:
        meta, _, geometries, fields = pyogrio.raw.read(str(file), force_2d=True)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise InputError(f"Cannot read {file} as polygons. Give a GeoPackage, shapefile or GeoJSON file.") from error
    field_names = [name.casefold() for name in meta["fields"]]
    if _NAME_FIELD not in field_names:
        raise InputError(f"{file} needs a field named {_NAME_FIELD!r}. {choices(_NAME_FIELD, meta['fields'])}")
    if not meta["crs"]:
        raise InputError(f"{file} has no CRS. Assign one, for example with `ogr2ogr -a_srs`.")
    source_crs = crs.canonical(meta["crs"])
    pieces = defaultdict(list)
    names = fields[field_names.index(_NAME_FIELD)].tolist()
    for number, (name, shape) in enumerate(zip(names, shapely.from_wkb(geometries), strict=True), 1):
        if not isinstance(shape, shapely.Polygon | shapely.MultiPolygon):
            raise InputError(f"Feature {number} of {file} is not a polygon. Remove it.")
        moved = shapely.transform(shape, lambda xy: crs.transform(xy, source_crs, map_crs))
        if not moved.length < float("inf"):
            raise InputError(
                f"Feature {number} of {file} does not fit its CRS, {crs.label(source_crs)}. Correct the CRS."
            )
        # Numbered sites come back from some formats as floats.
        text = str(int(name)) if isinstance(name, float) and name.is_integer() else str(name).strip()
        pieces[text].append(shapely.make_valid(moved))
    areas = {name: shapely.union_all(pieces[name]) for name in sorted(pieces)}
    _refuse_overlaps(file, areas)
    return areas


def _refuse_overlaps(file: Location, areas: dict[str, shapely.Geometry]) -> None:
    names, shapes = list(areas), list(areas.values())
    for a, b in shapely.STRtree(shapes).query(shapes, predicate="intersects").T:
        if a < b and shapes[a].intersection(shapes[b]).area > _SLIVER_SHARE * min(shapes[a].area, shapes[b].area):
            raise InputError(f"The sites {names[a]!r} and {names[b]!r} overlap in {file}. Trim one of them.")
