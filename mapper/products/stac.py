"""A product's STAC 1.1 item. It names no path outside the product."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import pyproj

from mapper import crs
from mapper.grid import MM_PER_M
from mapper.products import zarr_store
from mapper.products.layers import Layer
from mapper.products.stored import ZARR_NAME, Product, cog_name
from mapper.products.writer import REPORT_NAME, STAC_NAME, style_name
from mapper.quality import Quality
from mapper.storage import Location, digest

_EXTENSIONS = {"projection": "v2.0.0", "file": "v2.1.0", "processing": "v1.2.0", "classification": "v2.0.0"}
_COG = "image/tiff; application=geotiff; profile=cloud-optimized"
# A multihash starts with the code of SHA-256 and its length.
_SHA256 = "1220"


class Checksum(NamedTuple):
    sha256: str
    size: int


def checksum(file: Location) -> Checksum:
    return Checksum(file.sha256(), file.ask(file.fs.info)["size"])


def write_stac(product: Product, record: Mapping[str, Any], checksums: Mapping[str, Checksum]) -> None:
    """`record` is that of the run."""
    root = f"{ZARR_NAME}/{zarr_store.ROOT}"
    checksums = {**checksums, root: checksum(product.folder / root)}

    def asset(name: str, media_type: str, role: str, title: str) -> dict[str, Any]:
        sums = (
            {"file:checksum": _SHA256 + found.sha256, "file:size": found.size} if (found := checksums.get(name)) else {}
        )
        return {"href": f"./{name}", "type": media_type, "title": title, "roles": [role], **sums}

    assets = {
        ZARR_NAME: asset(ZARR_NAME, "application/vnd.zarr; version=3", "data", "all layers, with their draws"),
        zarr_store.ROOT: asset(root, "application/json", "metadata", "metadata of the Zarr store"),
        REPORT_NAME: asset(REPORT_NAME, "text/html", "overview", "map, totals, validation and method"),
    }
    for name, layer in product.layers.items():
        if layer.has_cog:
            assets[name] = asset(cog_name(name), _COG, "data", layer.long_name) | _values(layer)
            assets[f"{name}.qml"] = asset(style_name(name), "application/xml", "style", f"QGIS style of {name}")
    raster = product.raster
    bounds_m = [edge / MM_PER_M for edge in raster.grid.box_mm(raster.cells)]
    to_degrees = pyproj.Transformer.from_crs(raster.crs, crs.LONGITUDE_LATITUDE, always_xy=True)
    bbox = list(to_degrees.transform_bounds(*bounds_m))  # type: ignore[arg-type]
    west, cell_m, _, north, _, _ = raster.geotransform
    has_code = raster.crs.startswith("EPSG:")
    item = {
        "type": "Feature",
        "stac_version": "1.1.0",
        "stac_extensions": [
            f"https://stac-extensions.github.io/{name}/{v}/schema.json" for name, v in _EXTENSIONS.items()
        ],
        "id": f"mapper-{digest(record['recipe'], record['inputs'])[:16]}",
        "bbox": bbox,
        "geometry": _outline(*bbox),
        "properties": {
            "title": product.description.title,
            "created": record["finished"],
            "gsd": cell_m,
            **_dates(product, record["finished"]),
            **({"proj:code": raster.crs} if has_code else {"proj:code": None, "proj:wkt2": raster.crs}),
            "proj:bbox": bounds_m,
            "proj:shape": raster.shape,
            "proj:transform": [cell_m, 0, west, 0, -cell_m, north],
            "processing:software": record["versions"],
            "processing:datetime": record["finished"],
            "processing:lineage": _lineage(product, record),
        },
        "links": [],
        "assets": assets,
    }
    (product.folder / STAC_NAME).write_json(item)


def _values(layer: Layer) -> dict[str, Any]:
    told: dict[str, Any] = {"data_type": layer.dtype}
    told |= {"nodata": "nan" if layer.fill != layer.fill else layer.fill} if layer.fill else {}
    told |= {"unit": layer.units} if layer.units else {}
    if "factors" in layer.attributes:
        told["description"] = f"Pool: {layer.attributes['pool']}. Factors: {layer.attributes['factors']}."
    if layer.bands:
        told["bands"] = [{"name": str(name)} for name in layer.bands[1]]
    if layer.name == "quality":
        states = [{"value": 0, "name": "clear"}, {"value": 1, "name": "set"}]
        told["classification:bitfields"] = [
            {"name": flag.label, "offset": flag.bit_length() - 1, "length": 1, "classes": states} for flag in Quality
        ]
    return told


def _outline(west: float, south: float, east: float, north: float) -> dict[str, Any]:
    spans = [(west, east)] if west <= east else [(west, 180), (-180, east)]
    boxes = [[[[a, south], [b, south], [b, north], [a, north], [a, south]]] for a, b in spans]
    return {"type": "MultiPolygon", "coordinates": boxes} if boxes[1:] else {"type": "Polygon", "coordinates": boxes[0]}


def _dates(product: Product, finished: str) -> dict[str, Any]:
    description = product.description
    surveys = description.surveys + (description.change.earlier_surveys if description.change else ())
    if not (years := sorted(survey.year for survey in surveys if survey.year)):
        return {"datetime": finished, "description": "The lidar is undated, so the date is that of processing."}
    first, last = (
        (datetime(int(year), 1, 1, tzinfo=UTC) + timedelta(int(year % 1 * 365))).isoformat()
        for year in (years[0], years[-1])
    )
    return {"datetime": last} | ({"start_datetime": first, "end_datetime": last} if first != last else {})


def _lineage(product: Product, record: Mapping[str, Any]) -> str:
    model, inputs = product.description.model, record["inputs"]
    kind = "lidar files" if "points" in inputs[0] else "products of mapper"
    text = f"Made from {len(inputs):,} {kind}, with the digest {digest([file['fingerprint'] for file in inputs])}."
    if model:
        text += f" The model is of the kind {model.kind}, with the digest {model.fingerprint}."
    return f"{text} It covers {product.description.land}. run.json lists the inputs and settings."
