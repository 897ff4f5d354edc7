"""The unit of decoding: a file, or a column of an octree, placed on a map and in a survey."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mapper.grid import MM_PER_M, Box
from mapper.lidar.catalog import Source
from mapper.lidar.dates import END_DAY
from mapper.lidar.georeference import Georeference
from mapper.lidar.octree import Column
from mapper.storage import Location

LARGEST_TILE_KM2, LONGEST_TILE_KM = 20_000, 500
# Bounds that overlap by less than this do so by rounding.
ROUNDING_MM = 500
ALL_DAYS = (0, END_DAY)


@dataclass(frozen=True)
class Survey:
    name: str = "undated"
    year: float = math.nan
    """With its fraction, at the middle of the flights."""
    rank: int = 0
    """The newest is 0."""
    classifies: bool = False
    """Whether mapper must find its ground."""
    months: tuple[int, ...] = ()
    """In which it is known to have been flown, from 1."""


@dataclass(frozen=True, eq=False, slots=True)
class Tile:
    source: Source
    key: str
    """Names its points, and changes when they do."""
    crs: str
    box_mm: Box
    """A claim, which decoding may prove too small."""
    points: int
    column: Column | None = None
    days: tuple[int, ...] = ()
    """Those on which it is known to have been flown."""
    fault: str = ""
    survey: Survey = Survey()
    window: tuple[int, int] = ALL_DAYS
    """A file that holds several surveys is a tile in each, with the points of this range of days."""

    @property
    def location(self) -> Location:
        return self.source.location

    @property
    def georeference(self) -> Georeference:
        assert self.source.georeference
        return self.source.georeference

    @property
    def part_key(self) -> str:
        """Names its points within its survey."""
        return self.key if self.window == ALL_DAYS else f"{self.key} {self.window}"

    @property
    def fingerprint(self) -> str:
        """Changes with anything about the tile that can change a cell."""
        return f"{self.part_key} {self.survey.classifies} {bool(self.fault)}"


def spaced(tiles: Sequence[Tile], most: int) -> Sequence[Tile]:
    """A sample at even steps."""
    return tiles[:: -(-len(tiles) // most) or 1]


def is_too_large(box_mm: Box) -> bool:
    km = 1000 * MM_PER_M
    return box_mm.area > LARGEST_TILE_KM2 * km**2 or max(box_mm.width, box_mm.height) > LONGEST_TILE_KM * km
