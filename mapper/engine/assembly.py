"""From parts to the chunks of a product."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mapper.engine.parts import PartSummary, read_part
from mapper.grid import Box, CellSet
from mapper.lidar.tiles import Survey
from mapper.products.layers import CELLS, Values
from mapper.products.raster import Raster
from mapper.quality import Quality


class Assembly:
    def __init__(
        self,
        raster: Raster,
        parts: Sequence[PartSummary],
        surveys: Mapping[str, Sequence[Survey]],
        unread: Sequence[Box],
    ) -> None:
        """`surveys` gives those that each part numbers, and `unread` the cells that need an unreadable file."""
        self._raster, self._surveys = raster, surveys
        self._parts: defaultdict[Box, list[PartSummary]] = defaultdict(list)
        self._unread: defaultdict[Box, list[Box]] = defaultdict(list)
        for part in parts:
            for chunk in raster.chunks_touching(part.cells) if part.cells else ():
                self._parts[chunk].append(part)
        for cells in (cells.clip(raster.cells) for cells in unread):
            for chunk in raster.chunks_touching(cells) if cells.area else ():
                self._unread[chunk].append(cells)

    @property
    def unread_cells(self) -> int:
        return sum(int(self._unread_in(chunk).mask.sum()) for chunk in self._unread)

    def chunks(self) -> dict[Box, Iterator[Values]]:
        """For each chunk that holds cells, the values that touch it, read only when they are asked for."""
        return {chunk: self._values(chunk) for chunk in (*self._parts, *self._unread)}

    def _values(self, chunk: Box) -> Iterator[Values]:
        for part in self._parts.get(chunk, ()):
            values, surveys = read_part(part.location), self._surveys[part.location.name]
            values["survey_year"] = np.array([survey.year for survey in surveys])[values["survey"]]
            values["survey"] = np.array([survey.rank + 1 for survey in surveys])[values["survey"]]
            yield values
        if chunk in self._unread:
            indices = self._unread_in(chunk).indices()
            yield {CELLS: indices, "quality": np.full(len(indices), (Quality.NO_DATA | Quality.UNREAD).value)}

    def _unread_in(self, chunk: Box) -> CellSet:
        west, north = self._raster.cells.x0, self._raster.cells.y1
        box = Box(west + chunk.x0, north - chunk.y1, west + chunk.x1, north - chunk.y0)
        mask = np.zeros((box.height, box.width), np.bool_)
        for cells in self._unread[chunk]:
            mask[cells.index_in(box)] = True
        return CellSet(box, mask)
