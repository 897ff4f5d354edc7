"""Find where field plots lie in the lidar, and which files of which surveys they need."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import shapely
from numpy.typing import NDArray

from mapper import crs
from mapper.cells.footprints import Circle, Outline, halo
from mapper.errors import InputError
from mapper.field.plots import Plot
from mapper.grid import MM_PER_M, Box, to_mm
from mapper.lidar.archive import Archive, Findings, local_crs
from mapper.lidar.catalog import Source, read_catalog, require_georeference, with_crs
from mapper.lidar.delivery import Delivery
from mapper.lidar.sources import Named
from mapper.lidar.surveys import tile_years
from mapper.lidar.tiles import Tile
from mapper.progress import Listener
from mapper.settings import Heights, Settings
from mapper.storage import Location

_SCATTERED_FILES = 40
_WIDEST_CIRCLE_MM = 60_000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placed:
    """A plot in one survey, in the CRS of that."""

    outline: Outline
    crs: str
    files: tuple[Tile, ...]
    year: float = math.nan
    """Of the flight, where its GPS times tell."""
    radius_mm: int = 0
    """Of the circle that a network centres on the plot."""

    @property
    def classifies(self) -> bool:
        return self.files[0].survey.classifies

    @property
    def circle(self) -> Circle:
        box = self.outline.box_mm
        return Circle((box.x0 + box.x1) // 2, (box.y0 + box.y1) // 2, self.radius_mm)

    @property
    def box_mm(self) -> Box:
        return Box.around([self.outline.box_mm, self.circle.box_mm])

    @property
    def centre_m(self) -> NDArray[np.float64]:
        return np.array([[self.circle.x_mm, self.circle.y_mm]]) / MM_PER_M

    @property
    def lonlat(self) -> NDArray[np.float64]:
        return crs.transform(self.centre_m, self.crs, crs.LONGITUDE_LATITUDE)[0]


class _Index:
    """An archive's tiles, each in a CRS that is true to scale where it lies."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.refresh()
        if archive.unplaced:
            raise InputError(next(iter(archive.unplaced.values())))

    def refresh(self) -> None:
        self.groups: defaultdict[str, list[Tile]] = defaultdict(list)
        for tile in self.archive.tiles():
            self.groups[next((known for known in self.groups if crs.same(known, tile.crs)), tile.crs)].append(tile)
        self._trees = {key: _tree([tile.box_mm for tile in group]) for key, group in self.groups.items()}

    def near(self, system: str, box_mm: Box) -> list[Tile]:
        return [self.groups[system][i] for i in sorted(self._trees[system].query(shapely.box(*box_mm)))]


def _tree(boxes_mm: Sequence[Box]) -> shapely.STRtree:
    return shapely.STRtree(shapely.box(*np.array(boxes_mm, np.float64).reshape(-1, 4).T))


class Placer:
    """The lidar of some plots: the files that their rows name, and one archive for the others."""

    def __init__(
        self,
        plots: Sequence[Plot],
        lidar: Sequence[Named],
        source_crs: str | None,
        delivery: Delivery,
        settings: Settings,
        heights: Heights,
        listener: Listener | None,
    ) -> None:
        self._source_crs, self._delivery, self._settings, self._heights = source_crs, delivery, settings, heights
        self._reach_mm = {c: halo(settings, heights, classifies=c).widest_mm for c in (False, True)}
        self._own: dict[tuple[Location, str | None], _Index] = {}
        self._sharing = defaultdict(list)
        for plot in plots:
            self._sharing[plot.cloud].append(plot)
        uncut = self._sharing[None]
        if uncut and not lidar:
            raise InputError(
                f"{uncut[0].where} has no lidar. Give --lidar, or a path in the column laz. "
                "If the table holds its own lidar variables, name them with --predictors."
            )
        if lidar and len(uncut) < len(plots):
            _log.warning(
                f"{len(plots) - len(uncut)} plots use the files in their column laz, not --lidar. "
                "To ignore that column, add --column laz=."
            )
        shared_crs = uncut[0].crs if len({plot.crs for plot in uncut}) == 1 else None
        self._shared = self._index(read_catalog(lidar, source_crs, listener), shared_crs, uncut) if uncut else None

    def _index(self, sources: Sequence[Source], plots_crs: str | None, plots: Sequence[Plot]) -> _Index:
        """Lidar with no CRS takes that of its plots, unless they are in degrees, as a GPS gives them."""
        if plots_crs and not crs.is_geographic(plots_crs):
            sources = [with_crs(source, plots_crs) if source.lacks_crs else source for source in sources]
        require_georeference(sources, None)

        @cache
        def surroundings(system: str) -> shapely.STRtree:
            # A network's circle has about the area of its own plots, which may be larger than these.
            boxes = [outline.box_mm for plot in plots if (outline := plot.outline(system))]
            radius_mm = max([_WIDEST_CIRCLE_MM, *(max(box.width, box.height) for box in boxes)])
            return _tree([box.pad(radius_mm + self._reach_mm[True]) for box in boxes])

        def wanted(box_mm: Box, system: str) -> bool:
            return len(surroundings(system).query(shapely.box(*box_mm))) > 0

        return _Index(Archive(sources, local_crs, self._settings, self._heights, wanted))

    def _index_of(self, plot: Plot) -> _Index:
        if not plot.cloud:
            assert self._shared
            return self._shared
        if (key := (plot.cloud, plot.crs)) not in self._own:
            if not (plot.cloud.is_web or plot.cloud.exists()):
                raise InputError(f"{plot.where}: {plot.cloud} does not exist. Paths start at the table's folder.")
            sources = read_catalog([Named(plot.cloud, self._delivery)], self._source_crs)
            if not plot.crs and any(source.lacks_crs for source in sources):
                raise InputError(
                    f"{plot.where}: neither it nor {plot.cloud} has a CRS. Add a column crs, or --source-crs."
                )
            self._own[key] = self._index(sources, plot.crs, self._sharing[plot.cloud])
        return self._own[key]

    def learn(self, findings: Findings) -> None:
        keys = findings.days.keys() | findings.grounded.keys()
        for index in filter(None, [self._shared, *self._own.values()]):
            if any(tile.part_key in keys for group in index.groups.values() for tile in group):
                index.archive.findings.add(findings)
                index.refresh()

    def place(self, plot: Plot, radius_m: float = 0) -> list[Placed]:
        """The plot in each survey whose bounds it touches: nearest its census first, or else the newest."""
        index = self._index_of(plot)
        near: defaultdict[int, list[Tile]] = defaultdict(list)
        found: dict[int, Placed] = {}
        for system in index.groups:
            if outline := plot.outline(system):
                whole = Placed(outline, system, (), radius_mm=to_mm(radius_m))
                for tile in index.near(system, whole.box_mm.pad(self._reach_mm[True])):
                    if tile.box_mm.meets(whole.box_mm.pad(self._reach_mm[tile.survey.classifies])):
                        near[tile.survey.rank].append(tile)
                    if tile.box_mm.meets(outline.box_mm) and tile.survey.rank not in found:
                        years = tile_years(tile)
                        found[tile.survey.rank] = replace(whole, year=float(np.mean(years)) if years else math.nan)
        for tile in (tile for rank in found for tile in near[rank] if tile.fault):
            raise InputError(tile.fault)

        def remoteness(rank: int) -> tuple[float, int]:
            years = abs(found[rank].year - plot.census_year)
            return math.inf if math.isnan(years) else years, rank

        return [
            replace(found[rank], files=tuple(replace(tile, crs=found[rank].crs) for tile in near[rank]))
            for rank in sorted(found, key=remoteness)
        ]

    def why_missed(self, plot: Plot) -> str:
        """For a plot that has no place in any survey."""
        if self.place(replace(plot, shape=shapely.transform(plot.shape, lambda xy: xy[:, ::-1]))):
            return "misses the lidar, but would not if its x and y were swapped"
        if not plot.crs and (np.abs(shapely.get_coordinates(plot.shape)) <= 180).all():
            return "misses the lidar; if its coordinates are degrees, add --fill crs=EPSG:4326"
        return "misses the lidar, so its x, y or crs may be swapped or wrong"


def scatter_circles(files: Sequence[Tile], radius_m: float, count: int, rng: np.random.Generator) -> list[Placed]:
    """Circles at random inside the bounds of a few random files, since each file must be decoded whole."""
    radius_mm = to_mm(radius_m)
    placed: list[Placed] = []
    for number in rng.permutation(len(files)).tolist():
        box = files[number].box_mm
        # No more than would fit side by side four times over, and from some tens of files if there are that many.
        share = min(-(-box.area // radius_mm**2), -(-count // min(len(files), _SCATTERED_FILES)), count - len(placed))
        inset = np.minimum(radius_mm, np.array([box.width, box.height]) // 2)
        low, high = np.add(box[:2], inset), np.subtract(box[2:], inset)
        centres = rng.integers(low, high, (share, 2), endpoint=True).tolist()
        placed += [Placed(Circle(x, y, radius_mm), "", (files[number],), radius_mm=radius_mm) for x, y in centres]
    return placed


def median_area_m2(placed: Sequence[Placed]) -> float:
    return float(np.median([plot.outline.area_m2 for plot in placed]))
