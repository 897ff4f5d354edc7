"""Cloud-optimised GeoTIFFs, in bounded memory and in time that follows the cells that hold values.

GDAL writes and averages each level. Its own COG driver would then visit every empty tile, which takes
hours for sites that lie far apart, so `tiff_levels` joins the levels.
"""

import io
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rasterio
from numpy.typing import NDArray
from rasterio.enums import Resampling
from rasterio.windows import Window

from mapper.grid import Box
from mapper.products.layers import Layer
from mapper.products.raster import Raster
from mapper.products.tiff_levels import join_levels
from mapper.storage import Location

_CACHE_BYTES = 128 << 20
# Some readers reject files that leave out empty tiles, so only mostly empty maps do.
_SPARSE_BELOW = 0.1

Blocks = Iterable[tuple[Box, NDArray[Any]]]


def write_cog(location: Location, raster: Raster, layer: Layer, blocks: Blocks, cells: int, threads: int = 1) -> None:
    """`blocks` holds boxes of stored columns and rows, `cells` in all, with their values. Others get the fill value."""
    # A tile holds every band, so tiles of many bands are smaller.
    tile = 128 if layer.bands else 256
    location.parent.make_folder()
    scratch = location.parent.path if location.is_local else None
    gdal = rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_NUM_THREADS=threads)
    with gdal, tempfile.TemporaryDirectory(dir=scratch) as folder:
        levels: list[Path] = []
        size = Box(0, 0, raster.cells.width, raster.cells.height)
        while True:
            levels.append(Path(folder, f"{len(levels)}.tif"))
            sparse = cells < _SPARSE_BELOW * raster.cells.area
            filled = _write_level(levels[-1], raster, size, layer, blocks, tile, sparse=sparse)
            if max(size) <= tile:
                break
            size = size.coarsen(2)
            blocks = _halved(levels[-1], filled, size, layer, tile)
        with location.create() as target:
            join_levels(levels, target)


@contextmanager
def _watched_files() -> Iterator[Callable[..., io.FileIO]]:
    """rasterio raises nothing if a write fails as it closes a file, as on a full disk. These files tell."""
    faults: list[OSError] = []

    class Watched(io.FileIO):
        def write(self, data: Any) -> int:
            left = memoryview(data)
            try:
                while left:
                    left = left[super().write(left) :]
            except OSError as error:
                error.filename = self.name
                faults.append(error)
            return len(data)

    try:
        yield lambda path, mode="r": Watched(path, mode)
    finally:
        if faults:
            raise faults[0]


def _write_level(
    path: Path, raster: Raster, size: Box, layer: Layer, blocks: Blocks, tile: int, *, sparse: bool
) -> list[Box]:
    """Returns the boxes that were written."""
    count, filled = math.prod(layer.band_shape), []
    with (
        _watched_files() as opener,
        rasterio.open(
            path,
            "w",
            opener=opener,
            driver="GTiff",
            height=size.height,
            width=size.width,
            count=count,
            dtype=layer.dtype,
            crs=raster.crs,
            transform=rasterio.Affine.from_gdal(*raster.geotransform),
            nodata=layer.fill or None,
            tiled=True,
            blockxsize=tile,
            blockysize=tile,
            compress="DEFLATE",
            zlevel=1,
            # The variables repeat values more than they follow their neighbours, so differences only cost time.
            predictor=1 if layer.bands else 3 if layer.dtype.startswith("float") else 2,
            sparse_ok=sparse,
            bigtiff="YES",
            endianness="LITTLE",
        ) as file,
    ):
        file.descriptions = tuple(map(str, layer.bands[1])) if layer.bands else (layer.name,)
        file.units = (layer.units,) * count
        attributes = {key: v if isinstance(v, str) else json.dumps(v) for key, v in layer.attributes.items()}
        file.update_tags(long_name=layer.long_name, **attributes)
        for box, values in blocks:
            file.write(values.reshape(count, box.height, box.width), window=((box.y0, box.y1), (box.x0, box.x1)))
            filled.append(box)
    return filled


def _halved(
    finer: Path, filled: Iterable[Box], size: Box, layer: Layer, tile: int
) -> Iterator[tuple[Box, NDArray[Any]]]:
    # The default, cubic, overshoots below zero and invents flags.
    resampling = Resampling.average if layer.dtype.startswith("float") else Resampling.nearest
    # A level of odd size is not quite twice the next, so a box can reach one pixel further east or south.
    reached = (box._replace(x1=box.x1 + 1, y1=box.y1 + 1).coarsen(2).clip(size) for box in filled)
    with rasterio.open(finer) as file:
        across, down = file.width / size.width, file.height / size.height
        for box in sorted({block.clip(size) for part in reached for block in part.blocks(tile)}):
            window = Window(box.x0 * across, box.y0 * down, box.width * across, box.height * down)
            yield box, file.read(window=window, out_shape=(file.count, box.height, box.width), resampling=resampling)
