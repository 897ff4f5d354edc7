"""A Zarr 3 store that xarray, rioxarray and GDAL all read: unsharded, zstd, with the CRS in each one's way."""

import base64
import math
import struct
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyproj
import zarr
from zarr.codecs import ZstdCodec

from mapper.products.layers import Layer
from mapper.products.raster import CHUNK_CELLS, Raster
from mapper.storage import Location

_GRID_MAPPING = "spatial_ref"
# xarray's spelling of a float fill value in Zarr 3.
_NAN = base64.b64encode(struct.pack("<d", math.nan)).decode()


def create_store(location: Location, raster: Raster, layers: Sequence[Layer]) -> dict[str, "zarr.Array[Any]"]:
    """Write the metadata and coordinates, and return each layer's empty array."""
    group = zarr.create_group(str(location), zarr_format=3, attributes={"Conventions": "CF-1.10"})
    crs = pyproj.CRS(raster.crs)
    for axis, centres in zip("yx", raster.centres_m(), strict=True):
        attributes: dict[str, Any] = {
            "axis": axis.upper(),
            "standard_name": f"projection_{axis}_coordinate",
            "units": "m",
        }
        group.create_array(axis, data=centres, dimension_names=[axis], attributes=attributes, fill_value=math.nan)
    mapping = crs.to_cf() | {"GeoTransform": " ".join(map(repr, raster.geotransform))}
    group.create_array(_GRID_MAPPING, shape=(), dtype="int32", attributes=mapping)
    for name, labels in dict(layer.bands for layer in layers if layer.bands).items():
        dtype = str if isinstance(labels[0], str) else np.int32
        group.create_array(name, shape=len(labels), dtype=dtype, dimension_names=[name])[:] = np.array(labels)
    arrays = {layer.name: _create_layer(group, layer, raster, crs.to_wkt()) for layer in layers}
    with warnings.catch_warnings():
        # xarray warns when this is missing, and zarr when it is there.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(group.store)
    return arrays


def _create_layer(group: zarr.Group, layer: Layer, raster: Raster, wkt: str) -> "zarr.Array[Any]":
    attributes: dict[str, Any] = layer.attributes | {
        "long_name": layer.long_name,
        "grid_mapping": _GRID_MAPPING,
        "coordinates": _GRID_MAPPING,
        "_CRS": {"wkt": wkt},
    }
    if layer.units:
        attributes["units"] = layer.units
    if math.isnan(layer.fill):
        attributes["_FillValue"] = _NAN
    return group.create_array(
        layer.name,
        shape=(*layer.band_shape, *raster.shape),
        chunks=(*layer.band_shape, *(min(side, CHUNK_CELLS) for side in raster.shape)),
        dtype=layer.dtype,
        fill_value=layer.fill,
        compressors=ZstdCodec(level=1),
        dimension_names=[*(layer.bands[:1] if layer.bands else ()), "y", "x"],
        attributes=attributes,
    )
