"""Plots, their values and their held-out predictions, as the commands that take a plot table share them."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.engine.placing import Placed, median_area_m2
from mapper.errors import InputError, listing
from mapper.field.plots import Plot
from mapper.field.table import write_table
from mapper.lidar.catalog import LidarFile
from mapper.models.model import PLACE_DECIMALS, TARGET_NAME, Card
from mapper.models.sites import Sites
from mapper.models.validation import Folds
from mapper.products.layers import clashing_names
from mapper.settings import Settings
from mapper.storage import Location

HELD_OUT = "held_out.csv"
UNNAMED_SITE = "all"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FieldData:
    plots: Sequence[Plot]
    placed: Sequence[Placed]
    values: Mapping[str, NDArray[np.float64]]
    """By target, with NaN for blanks."""

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "FieldData":
        rows = np.flatnonzero(chosen).tolist()
        values = {target: column[chosen] for target, column in self.values.items()}
        return FieldData([self.plots[i] for i in rows], [self.placed[i] for i in rows], values)

    @cached_property
    def lonlat(self) -> NDArray[np.float64]:
        return np.array([plot.lonlat for plot in self.placed])

    @cached_property
    def sites(self) -> Sites:
        return Sites.of([plot.site or UNNAMED_SITE for plot in self.plots], self.lonlat)

    @property
    def site_numbers(self) -> NDArray[np.int64]:
        return np.array(self.sites.plot_sites)

    @property
    def places(self) -> NDArray[np.int64]:
        """A number that plots at one location share."""
        return np.unique(self.lonlat.round(PLACE_DECIMALS), axis=0, return_inverse=True)[1].ravel()

    @property
    def files(self) -> list[LidarFile]:
        return list(dict.fromkeys(file for plot in self.placed for file in plot.files))

    def card(self, kind: str, settings: Settings, measured: Measurements, fit: dict[str, dict[str, Any]]) -> Card:
        """That of a model fitted on these plots."""
        return Card(
            kind=kind,
            targets=tuple(self.values),
            settings=settings,
            footprint_m=round(math.sqrt(median_area_m2(self.placed))),
            density_per_m2=round(float(np.median(measured.density_per_m2)), 2),
            fit=fit,
            sites=self.sites,
        )

    def warn(self, rows: NDArray[np.bool_], what: str) -> None:
        if ids := [self.plots[i].id for i in np.flatnonzero(rows).tolist()]:
            _log.warning(f"{len(ids)} plots {what}: {listing(ids, most=10)}.")

    def warn_of_unused(self, canopy: NDArray[np.bool_]) -> None:
        for target, column in self.values.items():
            self.warn(np.isnan(column), f"have no value, so {target} is fitted without them")
            self.warn(~canopy & (column > 0), f"have no tree in the lidar, so {target} is fitted without them")

    def write_held_out(
        self, folder: Location, held_out: Mapping[str, NDArray[np.float64]], folds: Folds | None
    ) -> None:
        """`held_out` holds for each target the mean, q05 and q95 of each plot, (3, n)."""
        (folder / HELD_OUT).remove()
        if folds:
            rows = (
                [
                    plot.id,
                    plot.site,
                    target,
                    folds.of_plot[i] + 1,
                    self.values[target][i],
                    *found[:, i].astype(np.float32),
                ]
                for target, found in held_out.items()
                for i, plot in enumerate(self.plots)
                if not np.isnan(found[0, i] + self.values[target][i])
            )
            header = ["plot_id", "site", "target", "fold", "observed", "predicted", "q05", "q95"]
            write_table(folder / HELD_OUT, header, rows)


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
