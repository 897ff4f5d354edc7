"""Write a product's Zarr store and COGs, one chunk of cells at a time."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mapper.grid import Box
from mapper.products.cog import write_cog
from mapper.products.layers import CELLS, Layer, Values
from mapper.products.raster import Raster
from mapper.products.zarr_store import create_store
from mapper.progress import Listener, Stage
from mapper.storage import Location

ZARR_NAME = "map.zarr"


def cog_name(layer: str) -> str:
    return f"cog/{layer}.tif"


def raster_names(layers: Sequence[Layer]) -> list[str]:
    return [ZARR_NAME, *(cog_name(layer.name) for layer in layers if layer.has_cog)]


def write_rasters(
    folder: Location,
    raster: Raster,
    layers: Sequence[Layer],
    chunks: Mapping[Box, Iterable[Values]],
    listener: Listener | None,
) -> None:
    """`chunks` gives, for each chunk that holds cells, values that include all of those cells."""
    folder.remove()
    with_cog = [layer for layer in layers if layer.has_cog]
    stage = Stage(listener, "Writing", len(chunks) * (1 + len(with_cog)), "chunks")
    arrays = create_store(folder / ZARR_NAME, raster, layers)
    for chunk, pieces in chunks.items():
        for name, block in _fill_chunk(chunk, raster, layers, pieces).items():
            arrays[name][..., chunk.y0 : chunk.y1, chunk.x0 : chunk.x1] = block
        stage.advance()
    for layer in with_cog:
        array = arrays[layer.name]
        blocks = ((c, np.asarray(array[..., c.y0 : c.y1, c.x0 : c.x1])) for c in chunks)
        write_cog(folder / cog_name(layer.name), raster, layer, blocks, sum(chunk.area for chunk in chunks))
        stage.advance(len(chunks))


def _fill_chunk(chunk: Box, raster: Raster, layers: Sequence[Layer], pieces: Iterable[Values]) -> Values:
    blocks = {
        layer.name: np.full((*layer.band_shape, chunk.height, chunk.width), layer.fill, layer.dtype) for layer in layers
    }
    for piece in pieces:
        columns, rows = (raster.pixels(piece[CELLS]) - (chunk.x0, chunk.y0)).T
        inside = (columns >= 0) & (columns < chunk.width) & (rows >= 0) & (rows < chunk.height)
        for name in blocks.keys() & piece.keys():
            blocks[name][..., rows[inside], columns[inside]] = piece[name][inside].T
    return blocks
