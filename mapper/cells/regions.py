"""A mask, sites or strata, as a label for each cell of a grid.

The client paints the blocks that a job needs, so workers need neither the user's file nor GDAL.
"""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.grid import Box, box_of

_BLOCK_CELLS = 256

Painter = Callable[[Box], NDArray[np.uint16]]
"""The labels at the centres of these cells, with rows from south to north."""


@dataclass(frozen=True)
class Regions:
    names: tuple[str, ...]
    """Label n is the nth of these, and 0 is none."""
    fingerprint: str
    paint: Painter
    _blocks: dict[Box, bytes] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"paint": None}

    @classmethod
    def everywhere(cls, name: str) -> Regions:
        return cls((name,), name, lambda cells: np.ones((cells.height, cells.width), np.uint16))

    def cover(self, boxes: Iterable[Box]) -> None:
        """Other cells have no label."""
        for block in sorted({block for box in boxes for block in box.blocks(_BLOCK_CELLS)} - self._blocks.keys()):
            labels = self.paint(block)
            self._blocks[block] = zlib.compress(labels.tobytes(), 1) if labels.any() else b""

    def within(self, cells: Box) -> NDArray[np.uint16]:
        """With rows from south to north."""
        labels = np.zeros((cells.height, cells.width), np.uint16)
        for block in filter(self._blocks.get, cells.blocks(_BLOCK_CELLS)):
            stored = np.frombuffer(zlib.decompress(self._blocks[block]), np.uint16).reshape(_BLOCK_CELLS, -1)
            labels[block.index_in(cells)] = stored[cells.index_in(block)]
        return labels

    def at(self, cells: NDArray[np.int64]) -> NDArray[np.uint16]:
        """Of (n, 2) columns and rows, which lie near each other."""
        box = box_of(cells)
        return self.within(box)[cells[:, 1] - box.y0, cells[:, 0] - box.x0]
