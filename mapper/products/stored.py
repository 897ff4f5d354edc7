"""A product's rasters, read chunk by chunk."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.cells.footprints import Layout
from mapper.errors import InputError
from mapper.grid import Box, Grid
from mapper.products import zarr_store
from mapper.products.description import Description
from mapper.products.layers import Layer, Values, product_layers
from mapper.products.raster import Raster
from mapper.storage import Location

ZARR_NAME = "map.zarr"


def cog_name(layer: str) -> str:
    return f"cog/{layer}.tif"


@dataclass(frozen=True)
class Product:
    folder: Location
    raster: Raster
    description: Description
    chunks: frozenset[Box]
    """Those that hold cells with points."""
    bare_chunks: frozenset[Box]
    """Others, of which only the flags are stored, since they say why there is no value."""

    @classmethod
    def open(cls, folder: Location, record: dict[str, Any]) -> Product:
        """A chunk that is missing would read as land with no lidar, so they are counted."""
        stored = record["raster"]
        raster = Raster(Grid(**stored["grid"]), Box(*stored["cells"]), stored["crs"])

        def found(layer: str) -> frozenset[Box]:
            keys = (key.split("/") for key in (folder / ZARR_NAME / layer / "c").files())
            return frozenset(raster.chunk(*map(int, key[::-1])) for key in keys if all(map(str.isdigit, key)))

        chunks, flagged = found("coverage"), found("quality")
        if [len(chunks), len(flagged - chunks)] != stored["chunks"]:
            raise _damaged(folder)
        return cls(folder, raster, Description.model_validate(record["description"]), chunks, flagged - chunks)

    def record(self) -> dict[str, Any]:
        """What `open` reads."""
        return {
            "raster": asdict(self.raster) | {"chunks": [len(self.chunks), len(self.bare_chunks)]},
            "description": self.description.model_dump(mode="json"),
        }

    @cached_property
    def layers(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in product_layers(self.description)}

    @property
    def layout(self) -> Layout:
        return Layout(self.raster.grid, self.description.footprint_mm)

    def chunks_of(self, layer: str) -> frozenset[Box]:
        return self.chunks | self.bare_chunks if layer == "quality" else self.chunks

    def empty(self, name: str, box: Box) -> NDArray[Any]:
        layer = self.layers[name]
        return np.full((*layer.band_shape, box.height, box.width), layer.fill, layer.dtype)

    def read(self, name: str, chunk: Box) -> NDArray[Any]:
        if chunk not in self.chunks and not (name == "quality" and chunk in self.bare_chunks):
            return self.empty(name, chunk)
        try:
            return zarr_store.read_chunk(self.folder / ZARR_NAME, self.layers[name], chunk, self.raster)
        except (FileNotFoundError, RuntimeError, ValueError) as error:
            raise _damaged(self.folder) from error

    def read_cells(self, name: str, cells: Box) -> NDArray[Any]:
        """Any box of the grid, north up."""
        stored, chunks = self.raster.stored(cells), list(self.raster.chunks_touching(cells))
        if chunks == [stored]:
            return self.read(name, stored)
        values = self.empty(name, cells)
        for chunk in chunks:
            values[..., *chunk.index_in(stored)] = self.read(name, chunk)[..., *stored.index_in(chunk)]
        return values

    def read_all(self, names: Sequence[str], chunk: Box) -> Values:
        return {name: self.read(name, chunk) for name in names}


@dataclass(frozen=True)
class Reframed(Product):
    """A product on other cells of its grid."""

    source: Product

    @classmethod
    def of(cls, source: Product, cells: Box) -> Reframed:
        raster = replace(source.raster, cells=cells)
        chunks, bare = (
            frozenset(new for chunk in own for new in raster.chunks_touching(source.raster.cells_of(chunk)))
            for own in (source.chunks, source.bare_chunks)
        )
        return cls(source.folder, raster, source.description, chunks, bare - chunks, source)

    def read(self, name: str, chunk: Box) -> NDArray[Any]:
        return self.source.read_cells(name, self.raster.cells_of(chunk))


def _damaged(folder: Location) -> InputError:
    return InputError(
        f"Chunks of {folder / ZARR_NAME} are missing or damaged. Copy it again, or delete it and repeat its command."
    )
