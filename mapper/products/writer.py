"""Write a product's Zarr store and COGs in a staging folder, in pieces that any worker can do, and do twice."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from mapper.grid import Box
from mapper.products import zarr_store
from mapper.products.layers import CELLS, Layer, Values
from mapper.products.raster import Raster
from mapper.storage import BULK_REQUESTS, Location

ZARR_NAME = "map.zarr"
_COPYING_THREADS = 16


def cog_name(layer: str) -> str:
    return f"cog/{layer}.tif"


def raster_names(layers: Sequence[Layer]) -> list[str]:
    return [ZARR_NAME, *(cog_name(layer.name) for layer in layers if layer.has_cog)]


def remove_raster(place: Location) -> None:
    """A store that is half removed must not open."""
    if place.name == ZARR_NAME:
        (place / zarr_store.ROOT).unlink()
    place.remove()


@dataclass(frozen=True)
class Staging:
    folder: Location
    raster: Raster
    layers: Sequence[Layer]
    chunks: Sequence[Box]
    """Those that hold cells."""

    def files_of(self, chunk: Box) -> set[str]:
        return {f"{ZARR_NAME}/{zarr_store.chunk_key(layer, chunk)}" for layer in self.layers}

    @property
    def files(self) -> set[str]:
        """All that workers write."""
        return set(raster_names(self.layers)[1:]).union(*map(self.files_of, self.chunks))

    def write_chunk(self, chunk: Box, pieces: Iterable[Values]) -> None:
        """The pieces include all the cells of the chunk."""
        blocks = {
            layer.name: np.full(zarr_store.chunk_shape(layer, self.raster), layer.fill, layer.dtype)
            for layer in self.layers
        }
        for piece in pieces:
            columns, rows = (self.raster.pixels(piece[CELLS]) - (chunk.x0, chunk.y0)).T
            inside = (columns >= 0) & (columns < chunk.width) & (rows >= 0) & (rows < chunk.height)
            columns, rows = columns[inside], rows[inside]
            for name in blocks.keys() & piece.keys():
                blocks[name][..., rows, columns] = piece[name][inside].T
        for layer in self.layers:
            zarr_store.write_chunk(self.folder / ZARR_NAME, layer, chunk, blocks[layer.name])

    def write_cog(self, layer: Layer, threads: int) -> None:
        """From the layer's chunks."""
        from mapper.products.cog import write_cog  # loads GDAL, which most workers never need

        store, cells = self.folder / ZARR_NAME, sum(chunk.area for chunk in self.chunks)
        blocks = ((chunk, zarr_store.read_chunk(store, layer, chunk, self.raster)) for chunk in self.chunks)
        write_cog(self.folder / cog_name(layer.name), self.raster, layer, blocks, cells, threads)

    def write_metadata(self) -> None:
        for key, data in zarr_store.metadata(self.raster, self.layers).items():
            (self.folder / ZARR_NAME / key).write_bytes(data)

    def publish(self, target: Location, check: Callable[[], None]) -> None:
        """Each raster appears whole or not at all. `check` is called before every change."""
        if target.is_local:
            for name in raster_names(self.layers):
                check()
                (target / name).parent.make_folder()
                os.replace((self.folder / name).path, (target / name).path)
            return

        def copy(name: str) -> None:
            check()
            (self.folder / name).ask(target.fs.cp_file, (target / name).path, requests=BULK_REQUESTS)

        root = f"{ZARR_NAME}/{zarr_store.ROOT}"
        with ThreadPoolExecutor(_COPYING_THREADS) as pool:
            list(pool.map(copy, self.folder.files() - {root}))
        copy(root)
