"""From parts to the chunks of a product."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mapper.engine.job import Job
from mapper.engine.parts import read_part
from mapper.engine.staging import Draft, Enlist, work_lost
from mapper.grid import Box, box_of
from mapper.lidar.tiles import Survey
from mapper.products.description import Description
from mapper.products.layers import CELLS, Values
from mapper.products.raster import Raster
from mapper.products.writer import Staging
from mapper.progress import Listener, Stage
from mapper.quality import Quality
from mapper.storage import Location, digest

_PARTS_A_TASK = 256
# For `worker_count`: checking a part takes as long as mapping so many points.
_PART_POINTS = 2_000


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
    for found in workers.map(_check_parts, workers.share(job.space.parts), groups):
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
        self,
        raster: Raster,
        stock: Stock,
        surveys: Mapping[str, Sequence[Survey]],
        unread: Sequence[Box],
        flown: Sequence[Box],
    ) -> None:
        """`surveys` gives those that each part numbers, and `unread` the cells that need an unreadable file.

        The chunks of `flown` are stored even with no part, to tell what is masked from what is not mapped.
        """
        self._raster = raster
        self.contents = defaultdict(
            _Contents, {c: _Contents() for cells in flown for c in raster.chunks_touching(cells)}
        )
        for key, own in surveys.items():
            for chunk in raster.chunks_touching(cells) if (cells := stock.cells[key]) else ():
                self.contents[chunk].parts[key] = own
        for cells in unread:
            for chunk in raster.chunks_touching(cells):
                self.contents[chunk].unread.append(raster.stored(cells))

    def draft(self, job: Job, description: Description, *, whole: bool) -> Draft:
        raster, space = self._raster, job.space
        if job.mask:
            job.mask.cover(map(raster.cells_of, self.contents))
        contents = [digest(chunk, repr(self.contents[chunk])) for chunk in sorted(self.contents)]
        folder = space.staging / digest(raster.cells, space.recipe, description.model_dump_json(), contents, whole)
        chunks = frozenset(chunk for chunk, own in self.contents.items() if own.parts)
        staging = Staging(folder, raster, description, chunks, frozenset(self.contents) - chunks)
        return Draft(staging, partial(_blocks, space.parts), job.estimator, whole)


def _blocks(parts: Location, staging: Staging, chunk: Box, contents: _Contents) -> Values:
    def pieces() -> Iterator[Values]:
        for key, surveys in contents.parts.items():
            if not (part := read_part(parts / key)):
                raise work_lost(parts)
            places = part.values["survey"]
            years, numbers = np.array([s.year for s in surveys]), np.array([s.rank + 1 for s in surveys])
            yield part.values | {"survey_year": years[places], "survey": numbers[places]}

    blocks = staging.blocks_of(chunk, pieces())
    for stored in contents.unread:
        blocks["quality"][stored.index_in(chunk)] = (Quality.NO_DATA | Quality.UNREAD).value
    return blocks
