"""A Zarr 3 store that xarray, rioxarray and GDAL all read: unsharded, zstd, with the CRS in each one's way.

zarr writes the metadata. Chunks go through `Location`, for its retries, and are stored even if they hold only the
fill value, so that a missing one is noticed.
"""

import base64
import math
import struct
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyproj
from numcodecs import Zstd
from numpy.typing import NDArray

from mapper import __version__
from mapper.grid import Box
from mapper.products.layers import Layer
from mapper.products.raster import CHUNK_CELLS, Raster
from mapper.storage import Location

if TYPE_CHECKING:
    import zarr

ROOT = "zarr.json"
"""Without this file, a store does not open."""
_CODEC: dict[str, Any] = {"level": 1, "checksum": True}
_GRID_MAPPING = "spatial_ref"
# xarray's spelling of a float fill value in Zarr 3.
_NAN = base64.b64encode(struct.pack("<d", math.nan)).decode()


def chunk_key(layer: Layer, chunk: Box) -> str:
    return f"{layer.name}/c/{'0/' * len(layer.band_shape)}{chunk.y0 // CHUNK_CELLS}/{chunk.x0 // CHUNK_CELLS}"


def chunk_shape(layer: Layer, raster: Raster) -> tuple[int, ...]:
    """Those at the east and south edges are as large as the others."""
    return *layer.band_shape, *(min(side, CHUNK_CELLS) for side in raster.shape)


def write_chunk(store: Location, layer: Layer, chunk: Box, raster: Raster, values: NDArray[Any]) -> None:
    block = np.ascontiguousarray(values, layer.dtype)
    if block.shape != (shape := chunk_shape(layer, raster)):
        block = np.full(shape, layer.fill, layer.dtype)
        block[..., : chunk.height, : chunk.width] = values
    (store / chunk_key(layer, chunk)).write_bytes(Zstd(**_CODEC).encode(block))


def read_chunk(store: Location, layer: Layer, chunk: Box, raster: Raster) -> NDArray[Any]:
    block = np.frombuffer(Zstd().decode((store / chunk_key(layer, chunk)).read_bytes()), layer.dtype)
    return block.reshape(chunk_shape(layer, raster))[..., : chunk.height, : chunk.width]


def metadata(raster: Raster, layers: Sequence[Layer], title: str) -> dict[str, bytes]:
    """All the files of a store but the chunks of its layers."""
    import zarr  # slow to load, and workers do without

    files: dict[str, Any] = {}
    group = zarr.create_group(
        files, zarr_format=3, attributes={"Conventions": "CF-1.10", "title": title, "source": f"mapper {__version__}"}
    )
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
    for layer in layers:
        _create_layer(group, layer, raster, crs.to_wkt())
    with warnings.catch_warnings():
        # xarray warns when this is missing, and zarr when it is there.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(group.store)
    return {key: data.to_bytes() for key, data in files.items()}


def _create_layer(group: zarr.Group, layer: Layer, raster: Raster, wkt: str) -> None:
    from zarr.codecs import ZstdCodec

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
    group.create_array(
        layer.name,
        shape=(*layer.band_shape, *raster.shape),
        chunks=chunk_shape(layer, raster),
        dtype=layer.dtype,
        fill_value=layer.fill,
        compressors=ZstdCodec(**_CODEC),
        dimension_names=[*(layer.bands[:1] if layer.bands else ()), "y", "x"],
        attributes=attributes,
    )
