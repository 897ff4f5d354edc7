"""From parts to staged rasters. Workers do the reading and writing, and what is staged already is kept."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mapper.engine.job import Job
from mapper.engine.parts import read_part
from mapper.engine.workers import Workers, core_count
from mapper.errors import IncompleteError
from mapper.grid import Box, CellSet, box_of
from mapper.lidar.tiles import Survey
from mapper.products.layers import CELLS, Layer, Values
from mapper.products.raster import Raster
from mapper.products.writer import Staging, cog_name
from mapper.progress import Listener, Stage
from mapper.quality import Quality
from mapper.storage import Location, digest

_PARTS_A_TASK, _COG_THREADS = 256, 8
# For `worker_count`: checking a part, and writing a chunk, take as long as mapping so many points.
_PART_POINTS, _CHUNK_POINTS = 2_000, 1_000_000

Enlist = Callable[[int, int], Workers]
"""The workers for the work of so many points, in so many tasks."""


@dataclass
class Stock:
    """What the stored parts hold."""

    cells: dict[str, Box | None] = field(default_factory=dict)
    """By the key of each sound part: around its cells that hold points, if any do."""
    counts: Counter[str] = field(default_factory=Counter)


def take_stock(job: Job, keys: Sequence[str], enlist: Enlist, listener: Listener | None) -> Stock:
    """Damaged parts are removed."""
    groups = [keys[first : first + _PARTS_A_TASK] for first in range(0, len(keys), _PARTS_A_TASK)]
    workers, stock = enlist(len(keys) * _PART_POINTS, len(groups)), Stock()
    stage = Stage(listener if len(groups) > 1 else None, "Checking", len(keys), "parts")
    for found in workers.map(_check_parts, workers.share(job.parts), groups):
        stock.cells |= found.cells
        stock.counts.update(found.counts)
        stage.advance(len(found.cells))
    return stock


def _check_parts(folder: Location, keys: Sequence[str]) -> Stock:
    stock = Stock()
    for key in keys:
        if part := read_part(folder / key):
            stock.cells[key] = box_of(part.values[CELLS]) if part.values else None
            stock.counts.update(part.counts)
        else:
            (folder / key).unlink()
    return stock


@dataclass
class _Contents:
    """Of a chunk."""

    parts: dict[str, Sequence[Survey]] = field(default_factory=dict)
    unread: list[Box] = field(default_factory=list)


class Assembly:
    def __init__(
        self, raster: Raster, stock: Stock, surveys: Mapping[str, Sequence[Survey]], unread: Sequence[Box]
    ) -> None:
        """`surveys` gives those that each part numbers, and `unread` the cells that need an unreadable file."""
        self._raster = raster
        self._chunks: defaultdict[Box, _Contents] = defaultdict(_Contents)
        for key, own in surveys.items():
            for chunk in raster.chunks_touching(cells) if (cells := stock.cells[key]) else ():
                self._chunks[chunk].parts[key] = own
        for cells in (cells.clip(raster.cells) for cells in unread):
            for chunk in raster.chunks_touching(cells) if cells.area else ():
                self._chunks[chunk].unread.append(cells)

    @property
    def unread_cells(self) -> int:
        unread = ((chunk, contents.unread) for chunk, contents in self._chunks.items() if contents.unread)
        return sum(int(_cells_in(chunk, boxes, self._raster).mask.sum()) for chunk, boxes in unread)

    def stage(self, job: Job, layers: Sequence[Layer], enlist: Enlist, listener: Listener | None) -> Staging:
        """The folder is named for its contents, so a late task of another run cannot put anything else there."""
        chunks, raster = sorted(self._chunks), self._raster
        contents = [digest(chunk, repr(self._chunks[chunk])) for chunk in chunks]
        staging = Staging(job.staging / digest(raster.cells, repr(layers), contents), raster, layers, chunks)
        for name in job.staging.names() - {staging.folder.name}:
            (job.staging / name).remove()
        stored = staging.folder.files()
        unwritten = [(chunk, self._chunks[chunk]) for chunk in chunks if not staging.files_of(chunk) <= stored]
        # The layer with bands takes longest, so it starts first.
        cogs = [layer for layer in layers if layer.has_cog and cog_name(layer.name) not in stored]
        cogs.sort(key=lambda layer: not layer.bands)

        workers = enlist(len(chunks) * _CHUNK_POINTS, len(chunks))
        shared = workers.share((staging, job.parts))
        stage = Stage(listener, "Writing Zarr", len(unwritten), "chunks")
        for _ in workers.map(_write_chunk, shared, unwritten):
            stage.advance()
        stage = Stage(listener, "Writing COGs", len(cogs), "layers")
        for _ in workers.map(partial(_write_cog, threads=min(workers.count, _COG_THREADS)), shared, cogs):
            stage.advance()

        stored, wanted = staging.folder.files(), staging.files
        if not wanted <= stored:
            raise work_lost(job.staging)
        for name in stored - wanted:  # half-written by a worker that was killed
            (staging.folder / name).unlink()
        staging.write_metadata()
        return staging


def work_lost(folder: Location) -> IncompleteError:
    return IncompleteError(f"Work stored in {folder} goes missing. Check the disk; the same command resumes.")


def _write_chunk(shared: tuple[Staging, Location], task: tuple[Box, _Contents]) -> None:
    (staging, parts), (chunk, contents) = shared, task

    def pieces() -> Iterator[Values]:
        for key, surveys in contents.parts.items():
            if not (part := read_part(parts / key)):
                raise work_lost(parts)
            places = part.values["survey"]
            years, numbers = np.array([s.year for s in surveys]), np.array([s.rank + 1 for s in surveys])
            yield part.values | {"survey_year": years[places], "survey": numbers[places]}
        if contents.unread:
            indices = _cells_in(chunk, contents.unread, staging.raster).indices()
            yield {CELLS: indices, "quality": np.full(len(indices), (Quality.NO_DATA | Quality.UNREAD).value)}

    staging.write_chunk(chunk, pieces())


def _write_cog(shared: tuple[Staging, Location], layer: Layer, threads: int) -> None:
    """The layer with bands outlasts all others, so it takes the cores that they leave idle."""
    shared[0].write_cog(layer, min(threads, core_count(None)) if layer.bands and threads > 1 else 1)


def _cells_in(chunk: Box, boxes: Sequence[Box], raster: Raster) -> CellSet:
    west, north = raster.cells.x0, raster.cells.y1
    box = Box(west + chunk.x0, north - chunk.y1, west + chunk.x1, north - chunk.y0)
    mask = np.zeros((box.height, box.width), np.bool_)
    for cells in boxes:
        mask[cells.index_in(box)] = True
    return CellSet(box, mask)
