"""Plots and all that is known of them, as the commands that take a plot table share it."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from mapper import crs
from mapper.cells.measurements import Measurements
from mapper.engine.placing import Placed, median_area_m2
from mapper.engine.plots import Scan
from mapper.errors import InputError, listing
from mapper.field.plots import Plot
from mapper.field.table import Table
from mapper.lidar.dates import month_of
from mapper.lidar.surveys import tile_months
from mapper.lidar.tiles import Tile
from mapper.models.applicability import Applicability
from mapper.models.folds import Grouping
from mapper.models.model import TARGET_NAME
from mapper.models.sites import Sites, geocentric_m, same_place_m
from mapper.products.layers import clashing_names
from mapper.seasons import northern_months
from mapper.settings import Settings
from mapper.storage import digest

UNNAMED_SITE = "all"
EVERYTHING = "everything"
# Where a table gives coordinates and no plot size.
_USUAL_SIDE_M = 20
_log = logging.getLogger(__name__)


class LeftOut(NamedTuple):
    plot_id: str
    site: str
    left_out_of: str
    reason: str


@dataclass(frozen=True)
class FieldData:
    """The plots that are still in use. `placed` and `scans` are empty until the lidar has been read."""

    table: Table
    rows: NDArray[np.int64]
    """Each plot's in the table."""
    plots: Sequence[Plot]
    values: Mapping[str, NDArray[np.float64]]
    """By target, with NaN for blanks."""
    predictors: tuple[str, ...] = ()
    """The columns that stand in for lidar."""
    placed: Sequence[Placed] = ()
    scans: Sequence[Scan] = ()
    left_out: tuple[LeftOut, ...] = ()
    settings: Settings | None = None
    """Under which the lidar was measured."""

    def __getitem__(self, chosen: NDArray[np.bool_]) -> FieldData:
        kept = np.flatnonzero(chosen).tolist()
        return replace(
            self,
            rows=self.rows[chosen],
            plots=[self.plots[i] for i in kept],
            values={target: column[chosen] for target, column in self.values.items()},
            placed=self.placed and [self.placed[i] for i in kept],
            scans=self.scans and [self.scans[i] for i in kept],
        )

    def noting(self, reasons: Iterable[str], left_out_of: str) -> FieldData:
        """Record and say why plots are left out. A reason reads on from "the plot", and is blank for the others."""
        pairs = zip(self.plots, map(str, reasons), strict=True)
        new = tuple(LeftOut(plot.id, plot.site, left_out_of, reason) for plot, reason in pairs if reason)
        ids = defaultdict(list)
        for entry in new:
            ids[entry.reason].append(entry.plot_id)
        scope = "" if left_out_of == EVERYTHING else f" of {left_out_of}"
        for reason, some in ids.items():
            who = f"Plot {some[0]} is" if len(some) == 1 else f"{len(some):,} plots ({listing(some, most=10)}) are"
            _log.warning(f"{who} left out{scope}: {'it' if len(some) == 1 else 'each'} {reason}.")
        return replace(self, left_out=self.left_out + new)

    def without(self, reasons: Iterable[str]) -> FieldData:
        """Leave out of everything the plots that have a reason."""
        reasons = list(reasons)
        if all(reasons):
            others = " No other plot is left." if len(self.table.rows) > 1 else ""
            raise InputError(f"{self.plots[0].where} {reasons[0]}.{others}")
        return self.noting(reasons, EVERYTHING)[np.array([not reason for reason in reasons])]

    def warn(self, rows: NDArray[np.bool_], what: str) -> None:
        if ids := [self.plots[i].id for i in np.flatnonzero(rows).tolist()]:
            _log.warning(f"{len(ids)} plots {what}: {listing(ids, most=10)}.")

    def labels(self, column: str) -> list[str]:
        return np.array(self.table.texts(column))[self.rows].tolist()

    @property
    def stocked(self) -> NDArray[np.bool_]:
        """Whether the field crew found anything on each plot."""
        return np.logical_or.reduce([column > 0 for column in self.values.values()])

    @cached_property
    def measured(self) -> Measurements:
        return Measurements.join([scan.measured for scan in self.scans])

    @cached_property
    def lonlat(self) -> NDArray[np.float64]:
        return np.array([plot.lonlat for plot in self.placed]).reshape(-1, 2)

    @property
    def site_names(self) -> list[str]:
        return [plot.site or UNNAMED_SITE for plot in self.plots]

    @cached_property
    def sites(self) -> Sites:
        return Sites.of(self.site_names, self.lonlat)

    @property
    def footprint_m(self) -> int | None:
        return round(math.sqrt(median_area_m2(self.placed))) if self.placed else None

    @property
    def row_digests(self) -> tuple[str, ...]:
        """They tell a model of a table which plots it has seen."""
        return tuple(digest(row)[:12] for row in self.measured.variables.tolist()) if self.predictors else ()

    @property
    def flight_months(self) -> tuple[int, ...]:
        """The northern month of the flight over each plot that has a season."""
        found = []
        for plot, placed, (_, latitude) in zip(self.plots, self.placed, self.lonlat.tolist(), strict=False):
            own = [month for tile in placed.files if tile.box_mm.meets(placed.box_mm) for month in tile_months(tile)]
            found += northern_months(own[len(own) // 2 :][:1] or month_of(plot.flight_year), latitude)
        return tuple(found)

    def learn_applicability(self) -> Applicability | None:
        return Applicability.learn(self.measured.variables, self.grouping.units) if self.placed else None

    @property
    def files(self) -> list[Tile]:
        return list({file.part_key: file for plot in self.placed for file in plot.files}.values())

    @cached_property
    def grouping(self) -> Grouping:
        sites, reach_m = np.array(self.sites.plot_sites), same_place_m(self.footprint_m or _USUAL_SIDE_M)
        if self.placed:
            return Grouping.located(sites, geocentric_m(self.lonlat), reach_m)
        if any(plot.shape is None for plot in self.plots):
            # Plots with the very same predictors are most likely one plot, measured twice.
            return Grouping(sites, np.unique(self.row_digests, return_inverse=True)[1], np.empty((len(sites), 0)))
        xy = shapely.get_coordinates(shapely.centroid([plot.shape for plot in self.plots]))
        systems = [plot.crs for plot in self.plots if plot.crs]
        if len(systems) == len(xy):
            lonlat = np.vstack([crs.transform(*pair, crs.LONGITUDE_LATITUDE) for pair in zip(xy, systems, strict=True)])
            if np.isfinite(lonlat).all():
                return Grouping.located(sites, geocentric_m(lonlat), reach_m)
        # With no CRS, the unit of the coordinates is unknown.
        return Grouping.located(sites, np.pad(xy, ((0, 0), (0, 1))), 0)


def target_columns(targets: Sequence[str]) -> dict[str, str]:
    pairs = [
        (name.strip().lower(), column if equals else name)
        for name, equals, column in (t.partition("=") for t in targets)
    ]
    if not pairs:
        raise InputError("Name the column to model with --target, such as --target agb_mg_ha.")
    for name, column in pairs:
        if not TARGET_NAME.fullmatch(name):
            raise InputError(
                f"{name!r} cannot name a layer: use letters, digits and underscores. "
                f"Give a name and the column apart, as in --target 'agb_mg_ha={column}'."
            )
    if clashes := clashing_names([name for name, _ in pairs]):
        raise InputError(f"Two layers would be called {clashes[0]!r}. Rename a target with --target NAME=COLUMN.")
    return dict(pairs)
