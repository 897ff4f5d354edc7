"""From cataloged sources to tiles in surveys, with the corrections that decoding brings.

Bounds, dates and the lack of a ground class are first taken from headers and samples. A task that finds
otherwise reports it and stores nothing, and the work is planned again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, cast

from mapper.errors import InputError, listing
from mapper.grid import Box
from mapper.lidar.catalog import Source
from mapper.lidar.dates import LONGEST_PAUSE_DAYS, campaigns
from mapper.lidar.faults import UnreadableError
from mapper.lidar.georeference import Georeference, rounded
from mapper.lidar.header import COPC, EPT, Bounds
from mapper.lidar.octree import COLUMN_POINTS, Column, read_tree, split
from mapper.lidar.projection import box_in, map_crs
from mapper.lidar.reader import Seen, not_normalized, read_points
from mapper.lidar.surveys import assign_surveys
from mapper.lidar.tiles import ALL_DAYS, Tile, is_too_large, spaced
from mapper.settings import Heights, Settings
from mapper.storage import digest

# Some return of a normalised file reaches the ground or the understorey.
_NORMALIZED_LOWEST_M = 30
_PROBED_TILES = 8
# A file with more campaigns than this holds no real times.
_MOST_CAMPAIGNS = 12

Wanted = Callable[[Box, str], bool]
"""Whether any point is needed from a box in the given CRS."""


@dataclass
class Findings:
    """Each is by the key of a tile."""

    boxes_mm: dict[str, Box] = field(default_factory=dict)
    days: dict[str, tuple[int, ...]] = field(default_factory=dict)
    grounded: dict[str, bool] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    node_faults: dict[str, dict[str, str]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def add(self, other: Findings) -> None:
        for name, found in vars(other).items():
            getattr(self, name).update(found)

    def as_json(self) -> dict[str, Any]:
        """Faults are not kept, since one may pass with no change to its file."""
        return {"boxes_mm": self.boxes_mm, "days": self.days, "grounded": self.grounded}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Findings:
        boxes_mm = {key: Box(*box) for key, box in stored["boxes_mm"].items()}
        return cls(boxes_mm, {key: tuple(days) for key, days in stored["days"].items()}, stored["grounded"])

    @classmethod
    def of_fault(cls, tile: Tile, error: UnreadableError) -> Findings:
        return cls(node_faults={tile.key: error.nodes}) if error.nodes else cls(faults={tile.key: str(error)})

    @classmethod
    def of(cls, tile: Tile, seen: Seen) -> Findings:
        """Whatever decoding showed that puts the tile in another survey, or makes its survey a classified one."""
        found = cls()
        if tile.survey.classifies and seen.counts["ground"]:
            found.grounded[tile.part_key] = True
        runs = campaigns(seen.days)
        if tile.window == ALL_DAYS and not tile.source.named.survey and 0 < len(runs) <= _MOST_CAMPAIGNS:
            first, last = runs[0][0] - LONGEST_PAUSE_DAYS, runs[0][1] + LONGEST_PAUSE_DAYS
            if tile.days != seen.days and (len(runs) > 1 or not (tile.days and first <= tile.days[0] <= last)):
                found.days[tile.key] = seen.days
        return found


_crs_digest = cache(digest)  # an archive has many files and few CRSs


def choose_crs(sources: Sequence[Source], wanted: str | None) -> str:
    placed = [(s.georeference, s.header.place, s.header.points) for s in sources if s.georeference]
    if not placed:
        faults = [source.header.fault for source in sources if source.header.fault]
        raise InputError(
            faults[0] if faults else f"There are no points in {listing(s.location for s in sources)}. Check the files."
        )
    return map_crs(placed, wanted)


def local_crs(source: Source) -> str:
    """The CRS that a map of this source alone would have."""
    return _local_crs(source.georeference, rounded(source.header.place))


@cache
def _local_crs(own: Georeference, place: tuple[float, float]) -> str:
    return map_crs([(own, place, 1)], None)


@dataclass
class Archive:
    sources: Sequence[Source]
    crs_of: Callable[[Source], str]
    settings: Settings
    heights: Heights
    wanted: Wanted | None = None
    findings: Findings = field(default_factory=Findings)

    def __post_init__(self) -> None:
        self.unplaced = {s.location: s.header.fault for s in self.sources if s.header.fault and not s.georeference}
        """The faults of files whose place is unknown."""
        self._probed: dict[str, bool] = {}

    def tiles(self) -> list[Tile]:
        tiles = assign_surveys([fixed for tile in self._claimed for fixed in self._corrected(tile)], self._classifies)
        boxes_mm = self.findings.boxes_mm
        return [replace(tile, box_mm=boxes_mm[tile.part_key]) if tile.part_key in boxes_mm else tile for tile in tiles]

    @cached_property
    def _claimed(self) -> list[Tile]:
        return [tile for source in self.sources if source.georeference for tile in self._tiles_of(source)]

    def _tiles_of(self, source: Source) -> Iterator[Tile]:
        header, own, target = source.header, source.georeference, self.crs_of(source)
        assert own
        lowest_m = header.z_range[0] * own.z_m
        if self.heights is Heights.NORMALIZED and not source.filters and lowest_m > _NORMALIZED_LOWEST_M:
            raise not_normalized(source.location, f"its lowest point is at {lowest_m:.0f} m")
        box_mm = header.bounds and box_in(header.bounds, own, target)
        key = f"{source.fingerprint} {_crs_digest(own.crs)} {own.xy_m} {own.z_m} {source.named.delivery.ground}"
        days = (header.day,) if header.day else ()
        whole = Tile(source, key, target, box_mm or Box(0, 0, 0, 0), header.points, None, days, header.fault)
        believable = box_mm is not None and not is_too_large(box_mm)
        needed = not self.wanted or not believable or self.wanted(whole.box_mm, target)
        # A COPC file that is wanted whole, and suits one task, is read in order like any other.
        in_part = needed and (self.wanted or header.points > COLUMN_POINTS or not believable)
        by_node = header.kind == EPT or (header.kind == COPC and in_part)
        try:
            if header.fault and not believable:
                raise UnreadableError(header.fault)
            if by_node and not (header.fault or source.filters):
                yield from self._columns(whole)
            else:
                yield whole if believable else self._with_true_box(whole)
        except UnreadableError as error:
            if believable:
                yield replace(whole, fault=str(error))
            else:
                self.unplaced[source.location] = str(error)

    def _with_true_box(self, tile: Tile) -> Tile:
        """A whole map finds it while decoding, but a part of one must know now whether it needs the file."""
        seen = Seen(box_mm=box_in(tile.source.header.place * 2, tile.georeference, tile.crs))
        if self.wanted or not seen.box_mm:
            for _ in read_points(tile, self.settings, self.heights, seen):
                pass
        return replace(tile, box_mm=seen.box_mm or Box(0, 0, 0, 0))

    def _columns(self, whole: Tile) -> list[Tile]:
        def box_of(bounds: Bounds) -> Box:
            claimed = whole.source.header.bounds or bounds
            inner = *map(max, bounds[:2], claimed[:2], strict=True), *map(min, bounds[2:], claimed[2:], strict=True)
            box_mm = box_in(cast(Bounds, inner), whole.georeference, whole.crs)
            return box_mm.pad(10) if box_mm and inner[0] <= inner[2] and inner[1] <= inner[3] else Box(0, 0, 0, 0)

        def is_wanted(bounds: Bounds) -> bool:
            return not self.wanted or self.wanted(box_of(bounds), whole.crs)

        tiles = []
        tree = read_tree(whole.location, whole.source.header, is_wanted)
        for column in split(tree, is_wanted, lambda bounds: is_too_large(box_of(bounds))):
            box_mm = box_of(bounds := column.top.bounds(column.cube))
            # Outside the claimed bounds, only a node of its own shows that a column has points.
            if not box_mm.area and max(column.nodes).depth >= column.top.depth:
                box_mm = box_in(bounds, whole.georeference, whole.crs) or box_mm
            if box_mm.area:
                tiles.append(_of_column(whole, column, box_mm))
        if tiles and not whole.days:
            seen = Seen()
            with suppress(UnreadableError):  # its task will say so
                next(read_points(tiles[0], self.settings, Heights.RAW, seen, sample=True), None)
            tiles = [replace(tile, days=seen.days[:1]) for tile in tiles]
        return tiles

    def _corrected(self, tile: Tile) -> Iterator[Tile]:
        found = self.findings
        if not found:
            yield tile
            return
        while tile.column and (faults := found.node_faults.get(tile.key)):
            column = tile.column
            for node in (node for node in column.nodes if node.name in faults):
                box_mm = box_in(node.bounds(column.cube), tile.georeference, tile.crs) or tile.box_mm
                lost = _of_column(tile, column._replace(nodes=(node,)), box_mm.clip(tile.box_mm))
                yield replace(lost, fault=faults[node.name])
            rest = column._replace(nodes=tuple(node for node in column.nodes if node.name not in faults))
            if not rest.nodes:
                return
            tile = _of_column(tile, rest, tile.box_mm)
        yield replace(
            tile,
            box_mm=found.boxes_mm.get(tile.key, tile.box_mm),
            days=found.days.get(tile.key, tile.days),
            fault=found.faults.get(tile.key, tile.fault),
        )

    def _classifies(self, tiles: Sequence[Tile]) -> bool:
        """Whether a survey has no ground class, as far as is known."""
        if self.heights is Heights.NORMALIZED or any(tile.part_key in self.findings.grounded for tile in tiles):
            return False
        if all(tile.fault for tile in tiles):
            return False
        sound = [tile for tile in tiles if not tile.fault and tile.source.named.delivery.ground == "auto"]
        # PDAL takes as long over a sample as over the file.
        most = 1 if sound and sound[0].source.filters else _PROBED_TILES
        return not any(map(self._shows_ground, spaced(sound, most)))

    def _shows_ground(self, tile: Tile) -> bool:
        if tile.part_key not in self._probed:
            seen = Seen()
            with suppress(UnreadableError):  # its task will say so
                any(seen.counts["ground"] for _ in read_points(tile, self.settings, Heights.RAW, seen, sample=True))
            self._probed[tile.part_key] = seen.counts["ground"] > 0
        return self._probed[tile.part_key]


def _of_column(tile: Tile, column: Column, box_mm: Box) -> Tile:
    key = digest(tile.key, column)
    return replace(tile, key=key, box_mm=box_mm, points=column.points, column=column)
