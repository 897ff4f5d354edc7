"""Which measured plots a model may learn from, and be scored on. The rules follow Oehmcke et al. (2024)."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from mapper.api.field_data import FieldData
from mapper.cells.measurements import Measurements
from mapper.cells.variables import COLUMN
from mapper.errors import InputError
from mapper.products.carbon import AGB
from mapper.quality import FULL_COVERAGE, TALLEST_CANOPY_M, Quality
from mapper.settings import parse_options

# Mg/ha of biomass for each metre of mean canopy height. Forests lie near 10, and bamboo near 4.
_PLAUSIBLE_AGB_PER_M = 1.5, 60


class Screening(BaseModel):
    """docs/validation.md explains each limit."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    training_years: float = Field(default=9, ge=0)
    validation_years: float = Field(default=9, ge=0)
    least_coverage: float = Field(default=FULL_COVERAGE, ge=0, le=1)
    tree_height_m: float = Field(default=1.3, ge=0, le=50)

    @classmethod
    def parse(cls, values: Mapping[str, object] | None) -> Screening:
        return parse_options(cls, "screening limit", values or {})

    def screen(self, data: FieldData, measured: Measurements, most_years: float) -> FieldData:
        """`measured` holds the variables or, for a network, estimates that are 0 on bare ground."""
        top_m = np.array([scan.top_m for scan in data.scans])
        treeless = top_m <= self.tree_height_m
        if measured.estimates.size:
            treeless = np.where(np.isnan(top_m), measured.estimates[:, 0] == 0, treeless)
        reasons = {
            _too_far_apart(most_years): _gaps(data) > most_years,
            f"is under {self.least_coverage:.0%} scanned": [s.coverage < self.least_coverage for s in data.scans],
            "holds too few lidar points for the network": measured.flagged(Quality.NO_DATA),
            f"has trees in the field, but no return above {self.tree_height_m:g} m": treeless & data.stocked,
        }
        found = np.select([np.array(rows) for rows in reasons.values()], list(reasons), "")
        doubts = {
            Quality.NO_GROUND: "have points too far from any ground point to get a height",
            Quality.IMPLAUSIBLE_HEIGHT: f"have points over {TALLEST_CANOPY_M:g} m high",
            Quality.TERRAIN_JUMP: "lie over a jump in the ground",
        }
        for flag, doubt in doubts.items():
            data.warn(measured.flagged(flag) & (found == ""), f"{doubt}, and are used as they are")
        data = data.without(found)
        for target, column in data.values.items():
            data = data.noting(np.where(np.isnan(column), "has no value", ""), target)
        return data

    def scorable(self, data: FieldData) -> tuple[FieldData, NDArray[np.bool_]]:
        """The plots whose census is near enough to their flight to judge a model by."""
        stale = _gaps(data) > self.validation_years
        return data.noting(np.where(stale, _too_far_apart(self.validation_years), ""), "validation"), ~stale


def _gaps(data: FieldData) -> NDArray[np.float64]:
    """To the day, so that 366 days are a year."""
    return np.abs([plot.gap_years for plot in data.plots]) - 1 / 365


def _too_far_apart(years: float) -> str:
    return f"has over {years:g} year{'' if years == 1 else 's'} between its flight and its census"


def check_biomass_unit(data: FieldData) -> None:
    """Values that are too small by a factor of ten or more pass every limit, but not a look at the canopy."""
    if AGB not in data.values or AGB in data.table.reading.units or not (data.placed and data.scans[0].measured):
        return
    agb, height_m = data.values[AGB], data.measured.variables[:, COLUMN["TCHmean"]]
    if (wooded := (agb > 0) & (height_m > 2)).any():
        ratio = np.median(agb[wooded] / height_m[wooded])
        if not _PLAUSIBLE_AGB_PER_M[0] <= ratio <= _PLAUSIBLE_AGB_PER_M[1]:
            raise InputError(
                f"{data.table.file}: a median {data.table.heading(AGB)} of {np.median(agb[wooded]):.3g} Mg/ha is not "
                f"plausible under a canopy of {np.median(height_m[wooded]):.0f} m. "
                f"Give its unit with --unit {AGB}=UNIT, such as kg/m2 or t/plot, even if that is Mg/ha."
            )
