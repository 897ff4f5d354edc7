"""Find where field plots lie in the lidar, and which files of which surveys they need."""

import logging
import math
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
from mapper.lidar.catalog import LidarFile, describe, group_by_crs, metric_crs, read_catalog
from mapper.lidar.surveys import flight_year, split_surveys
from mapper.settings import Heights, Settings
from mapper.storage import PathLike

_SCATTERED_FILES = 40
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placed:
    """A plot in one survey, in the CRS of that."""

    outline: Outline
    crs: str
    files: tuple[LidarFile, ...]
    year: float = math.nan
    """Of the flight, where its GPS times tell."""
    radius_mm: int = 0
    """Of the circle that a network centres on the plot."""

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


class Archive:
    """The lidar of some plots: the files that their rows name, and a catalog for the others."""

    def __init__(
        self,
        plots: Sequence[Plot],
        lidar: Sequence[PathLike],
        source_crs: str | None,
        settings: Settings,
        heights: Heights,
    ) -> None:
        self._assumed = metric_crs(source_crs, "--source-crs") if source_crs else None
        self._reach_mm = halo(settings, heights).widest_mm
        self._describe = cache(lambda file: describe(file, settings, heights))
        self._year = cache(flight_year)
        uncut = [plot for plot in plots if not plot.cloud]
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
        shared = uncut[0].crs if len({plot.crs for plot in uncut}) == 1 else None
        assumed = self._assumed or (shared if shared and not crs.not_metric(crs.require(shared, "")) else None)
        self._groups = group_by_crs(read_catalog(lidar, settings, heights), assumed) if uncut else {}
        self._trees = {
            key: shapely.STRtree([shapely.box(*f.box_mm) for f in group]) for key, group in self._groups.items()
        }

    def place(self, plot: Plot, radius_m: float = 0) -> list[Placed]:
        """The plot in each survey whose bounds it touches: nearest its census first, or else the newest."""
        found = []
        for files_crs, outline in self._outlines(plot).items():
            whole = Placed(outline, files_crs, (), radius_mm=to_mm(radius_m))
            years = {file: self._year(file) for file in self._near(plot, whole)}
            for survey in split_surveys(years):
                if touching := [years[file] for file in survey if file.box_mm.meets(outline.box_mm)]:
                    found.append(replace(whole, files=tuple(survey), year=float(np.mean(touching))))
        if len({placed.crs for placed in found if math.isnan(placed.year)}) > 1:
            names = " and ".join(str(placed.files[0].location) for placed in found)
            raise InputError(f"{plot.where} lies in undated files with different CRSs: {names}. Give only one survey.")

        def remoteness(placed: Placed) -> float:
            years = -placed.year if math.isnan(plot.census_year) else abs(placed.year - plot.census_year)
            return math.inf if math.isnan(years) else years

        return sorted(found, key=remoteness)

    def why_missed(self, plot: Plot) -> str:
        """For a plot that has no place in any survey."""
        if self.place(replace(plot, shape=shapely.transform(plot.shape, lambda xy: xy[:, ::-1]))):
            return "misses the lidar, but would not if its x and y were swapped"
        if not plot.crs and (np.abs(shapely.get_coordinates(plot.shape)) <= 180).all():
            return "misses the lidar; if its coordinates are degrees, add --fill crs=EPSG:4326"
        return "misses the lidar, so its x, y or crs may be swapped or wrong"

    def _outlines(self, plot: Plot) -> dict[str, Outline]:
        systems = list(self._groups)
        if plot.cloud:
            if not plot.cloud.exists():
                raise InputError(f"{plot.where}: {plot.cloud} does not exist. Paths start at the table's folder.")
            own = self._describe(plot.cloud).crs or self._assumed
            if not (own := own or (plot.crs and metric_crs(plot.crs, f"{plot.where}: its crs"))):
                raise InputError(
                    f"{plot.where}: neither it nor {plot.cloud} has a CRS. Add a column crs, or --source-crs."
                )
            systems = [own]
        return {system: outline for system in systems if (outline := plot.outline(system))}

    def _near(self, plot: Plot, placed: Placed) -> list[LidarFile]:
        if plot.cloud:
            return [self._describe(plot.cloud)]
        near = self._trees[placed.crs].query(shapely.box(*placed.box_mm.pad(self._reach_mm)))
        return [self._groups[placed.crs][i] for i in sorted(near)]


def scatter_circles(files: Sequence[LidarFile], radius_m: float, count: int, rng: np.random.Generator) -> list[Placed]:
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
