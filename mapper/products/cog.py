"""Cloud-optimised GeoTIFFs, in bounded memory.

GDAL's COG driver only copies a finished source, so blocks go into a plain tiled file first.
"""

import json
import math
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import rasterio
import rasterio.shutil
from numpy.typing import NDArray

from mapper.grid import Box
from mapper.products.layers import Layer
from mapper.products.raster import Raster
from mapper.storage import Location

_CACHE_BYTES = 128 << 20
# Some readers reject files that leave out empty tiles, so only mostly empty maps do.
_SPARSE_BELOW = 0.1


def write_cog(location: Location, raster: Raster, layer: Layer, blocks: Iterable[tuple[Box, NDArray[Any]]]) -> None:
    """`blocks` holds boxes of stored columns and rows with their values. Other cells get the fill value."""
    is_float = layer.dtype.startswith("float")
    # A tile holds every band, so tiles of many bands are smaller.
    tile = 128 if layer.bands else 256
    location.fs.makedirs(location.parent.path, exist_ok=True)
    scratch = location.parent.path if location.is_local else None
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES), tempfile.TemporaryDirectory(dir=scratch) as folder:
        plain, cog = Path(folder, "plain.tif"), Path(folder, "cog.tif")
        filled = _write_plain(plain, raster, layer, blocks, tile)
        rasterio.shutil.copy(
            plain,
            cog,
            driver="COG",
            blocksize=tile,
            compress="DEFLATE",
            level=1,
            predictor="YES",
            bigtiff="IF_SAFER",
            sparse_ok=filled < _SPARSE_BELOW * raster.cells.area,
            # The default, cubic, overshoots below zero and invents flags.
            overview_resampling="AVERAGE" if is_float else "NEAREST",
        )
        with cog.open("rb") as source, location.create() as target:
            shutil.copyfileobj(source, target)


def _write_plain(
    path: Path, raster: Raster, layer: Layer, blocks: Iterable[tuple[Box, NDArray[Any]]], tile: int
) -> int:
    """Returns the number of cells written."""
    count = math.prod(layer.band_shape)
    filled = 0
    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        height=raster.cells.height,
        width=raster.cells.width,
        count=count,
        dtype=layer.dtype,
        crs=raster.crs,
        transform=rasterio.Affine.from_gdal(*raster.geotransform),
        nodata=layer.fill or None,
        tiled=True,
        blockxsize=tile,
        blockysize=tile,
        sparse_ok=True,
        bigtiff="YES",
    ) as file:
        file.descriptions = tuple(map(str, layer.bands[1])) if layer.bands else (layer.name,)
        file.units = (layer.units,) * count
        attributes = {key: v if isinstance(v, str) else json.dumps(v) for key, v in layer.attributes.items()}
        file.update_tags(long_name=layer.long_name, **attributes)
        for box, values in blocks:
            file.write(values.reshape(count, box.height, box.width), window=((box.y0, box.y1), (box.x0, box.x1)))
            filled += box.area
    return filled
