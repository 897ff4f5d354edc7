"""Write a product's Zarr store and COGs in a staging folder, in pieces that any worker can do, and do twice."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from mapper.grid import Box
from mapper.products import zarr_store
from mapper.products.description import Description
from mapper.products.layers import CELLS, Layer, Values, product_layers
from mapper.products.stored import ZARR_NAME, Product, cog_name
from mapper.storage import BULK_REQUESTS, Location

REPORT_NAME, STAC_NAME = "report.html", "stac.json"
_COPYING_THREADS = 16


def style_name(layer: str) -> str:
    """QGIS loads it with the COG."""
    return f"cog/{layer}.qml"


def output_names(description: Description, *, whole: bool = True) -> list[str]:
    """In the order of publication. A product that lacks cells gets nothing that would present it as finished."""
    cogs = [layer.name for layer in product_layers(description) if layer.has_cog]
    return [ZARR_NAME, *map(cog_name, cogs), *map(style_name, cogs), *[REPORT_NAME, STAC_NAME] * whole]


def remove_output(place: Location) -> None:
    """A store that is half removed must not open."""
    if place.name == ZARR_NAME:
        (place / zarr_store.ROOT).unlink()
    place.remove()


class Staging(Product):
    def _stored_layers(self, chunk: Box) -> list[Layer]:
        return list(self.layers.values()) if chunk in self.chunks else [self.layers["quality"]]

    def file_of(self, layer: str, chunk: Box) -> str:
        return f"{ZARR_NAME}/{zarr_store.chunk_key(self.layers[layer], chunk)}"

    def files_of(self, chunk: Box) -> set[str]:
        return {self.file_of(layer.name, chunk) for layer in self._stored_layers(chunk)}

    def blocks_of(self, chunk: Box, pieces: Iterable[Values]) -> Values:
        """The pieces include all the cells of the chunk."""
        blocks = {layer.name: self.empty(layer.name, chunk) for layer in self._stored_layers(chunk)}
        for piece in pieces:
            columns, rows = (self.raster.pixels(piece[CELLS]) - (chunk.x0, chunk.y0)).T
            inside = (columns >= 0) & (columns < chunk.width) & (rows >= 0) & (rows < chunk.height)
            columns, rows = columns[inside], rows[inside]
            for name in blocks.keys() & piece.keys():
                blocks[name][..., rows, columns] = piece[name][inside].T
        return blocks

    def write_chunk(self, chunk: Box, blocks: Values) -> None:
        for layer in (layer for layer in self._stored_layers(chunk) if layer.name in blocks):
            zarr_store.write_chunk(self.folder / ZARR_NAME, layer, chunk, self.raster, blocks[layer.name])

    def write_cog(self, layer: Layer, threads: int) -> None:
        """From the layer's chunks."""
        from mapper.products.cog import write_cog  # loads GDAL, which most workers never need

        chunks = sorted(self.chunks_of(layer.name))
        blocks = ((chunk, self.read(layer.name, chunk)) for chunk in chunks)
        write_cog(self.folder / cog_name(layer.name), self.raster, layer, blocks, sum(c.area for c in chunks), threads)

    def write_metadata(self) -> None:
        for key, data in zarr_store.metadata(self.raster, list(self.layers.values()), self.description.title).items():
            (self.folder / ZARR_NAME / key).write_bytes(data)

    def publish(self, names: Sequence[str], target: Location, check: Callable[[], None]) -> None:
        """Each output appears whole or not at all. `check` is called before every change."""
        if target.is_local:
            for name in names:
                check()
                (target / name).parent.make_folder()
                os.replace((self.folder / name).path, (target / name).path)
            return

        def copy(name: str) -> None:
            check()
            (self.folder / name).ask(target.fs.cp_file, (target / name).path, requests=BULK_REQUESTS)

        last = [f"{ZARR_NAME}/{zarr_store.ROOT}", *(name for name in names if name in (REPORT_NAME, STAC_NAME))]
        with ThreadPoolExecutor(_COPYING_THREADS) as pool:
            list(pool.map(copy, self.folder.files().difference(last)))
        for name in last:
            copy(name)
