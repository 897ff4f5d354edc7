"""Integer geometry. x and columns grow eastward, y and rows northward; upper edges are open."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MM_PER_M, M2_PER_HA = 1000, 10_000
# A coordinate beyond this is a mistake.
FARTHEST_M = 10**8


def to_mm(metres: float) -> int:
    return round(metres * MM_PER_M)


class Box(NamedTuple):
    """The rectangle x0 <= x < x1, y0 <= y < y1, in millimetres, pixels or cells."""

    x0: int
    y0: int
    x1: int
    y1: int

    @classmethod
    def around(cls, boxes: Iterable["Box"]) -> "Box":
        x0, y0, x1, y1 = zip(*boxes, strict=True)
        return cls(min(x0), min(y0), max(x1), max(y1))

    @property
    def width(self) -> int:
        return max(self.x1 - self.x0, 0)

    @property
    def height(self) -> int:
        return max(self.y1 - self.y0, 0)

    @property
    def area(self) -> int:
        x0, y0, x1, y1 = self
        return (x1 - x0) * (y1 - y0) if x0 < x1 and y0 < y1 else 0

    def pad(self, by: int) -> "Box":
        return Box(self.x0 - by, self.y0 - by, self.x1 + by, self.y1 + by)

    def clip(self, to: "Box") -> "Box":
        # Planning a country calls this millions of times, and `max` and the constructor would treble its cost.
        (a, b, c, d), (e, f, g, h) = self, to
        return tuple.__new__(Box, (a if a > e else e, b if b > f else f, c if c < g else g, d if d < h else h))

    def meets(self, other: "Box") -> bool:
        return self.clip(other).area > 0

    def coarsen(self, step: int) -> "Box":
        """The squares of side `step` that this box touches.

        >>> Box(-1, 0, 10, 11).coarsen(10)
        Box(x0=-1, y0=0, x1=1, y1=2)
        """
        return Box(self.x0 // step, self.y0 // step, -(-self.x1 // step), -(-self.y1 // step))

    def scale(self, step: int) -> "Box":
        return Box(self.x0 * step, self.y0 * step, self.x1 * step, self.y1 * step)

    def shift(self, dx: int, dy: int) -> "Box":
        return Box(self.x0 + dx, self.y0 + dy, self.x1 + dx, self.y1 + dy)

    def blocks(self, side: int) -> Iterator["Box"]:
        """The whole squares of the lattice of spacing `side` that this box touches."""
        span = self.coarsen(side)
        for y in range(span.y0, span.y1):
            for x in range(span.x0, span.x1):
                yield Box(x, y, x + 1, y + 1).scale(side)

    def halves(self) -> tuple["Box", "Box"]:
        """Cut across the longer side."""
        if self.width >= self.height:
            x = self.x0 + self.width // 2
            return self._replace(x1=x), self._replace(x0=x)
        y = self.y0 + self.height // 2
        return self._replace(y1=y), self._replace(y0=y)

    def index_in(self, outer: "Box") -> tuple[slice, slice]:
        """The index of this box's part of a (row, column) array that covers `outer`."""
        part = self.clip(outer).shift(-outer.x0, -outer.y0)
        return slice(part.y0, part.y0 + part.height), slice(part.x0, part.x0 + part.width)


@dataclass(frozen=True)
class Grid:
    """An endless lattice of square cells. Cell (0, 0) has its south-west corner at the origin."""

    cell_mm: int
    origin_x_mm: int = 0
    origin_y_mm: int = 0

    def cells_touching(self, box_mm: Box) -> Box:
        return box_mm.shift(-self.origin_x_mm, -self.origin_y_mm).coarsen(self.cell_mm)

    def box_mm(self, cells: Box) -> Box:
        return cells.scale(self.cell_mm).shift(self.origin_x_mm, self.origin_y_mm)

    def corners_mm(self, cells: NDArray[np.int64]) -> NDArray[np.int64]:
        """South-west corners (n, 2) of cells given as (n, 2) columns and rows."""
        return cells * self.cell_mm + (self.origin_x_mm, self.origin_y_mm)

    def centres_m(self, cells: NDArray[np.int64]) -> NDArray[np.float64]:
        return (self.corners_mm(cells) + self.cell_mm / 2) / MM_PER_M


@dataclass(frozen=True)
class CellSet:
    """Some of the cells of a rectangle. `mask` is indexed (row, column) from its south-west corner."""

    box: Box
    mask: NDArray[np.bool_]

    def clip(self, to: Box) -> "CellSet":
        return CellSet(self.box.clip(to), self.mask[to.index_in(self.box)])

    def indices(self) -> NDArray[np.int64]:
        """Columns and rows, (n, 2)."""
        return np.argwhere(self.mask)[:, ::-1] + (self.box.x0, self.box.y0)

    def count_inside(self, points_mm: NDArray[np.int64], grid: Grid) -> int:
        """How many of the (n, 2) points lie in these cells."""
        box_mm = grid.box_mm(self.box)
        at = (points_mm - (box_mm.x0, box_mm.y0)) // grid.cell_mm
        columns, rows = at[((at >= 0) & (at < (self.box.width, self.box.height))).all(axis=1)].T
        return int(self.mask[rows, columns].sum())

    def trim(self) -> "CellSet":
        """The same cells in the smallest rectangle. There must be at least one."""
        return self.clip(box_of(self.indices()))


def box_of(indices: NDArray[np.int64]) -> Box:
    """The smallest box that holds every (x, y) row of a non-empty array."""
    return Box(*indices.min(axis=0).tolist(), *(indices.max(axis=0) + 1).tolist())


def block_sums(values: NDArray[Any], box: Box, step: int) -> NDArray[Any]:
    """Sum an array whose last axes are the rows and columns of `box` to those of `box.coarsen(step)`.

    >>> block_sums(np.ones((1, 4), int), Box(1, 0, 5, 1), 2).tolist()
    [[1, 2, 1]]
    """
    for axis, first, end in ((-2, box.y0, box.y1), (-1, box.x0, box.x1)) if step > 1 else ():
        values = np.add.reduceat(values, np.arange(first // step * step, end, step).clip(first) - first, axis)
    return values
