"""What a product says of itself in `run.json`: all that its readers need besides the rasters. It is public."""

import math
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from mapper import crs
from mapper.lidar.tiles import Survey
from mapper.models.correlation import ASSUMED, Correlation
from mapper.models.model import Model
from mapper.products.carbon import AGB, Carbon, Conversion
from mapper.products.raster import Raster
from mapper.settings import Heights, Settings

CHANGE = "_change"
# Other species and wood can look alike to lidar, so distance is a doubt of its own.
_REMOTE_KM = 500


class Facts(BaseModel):
    model_config = ConfigDict(frozen=True)


class TargetFacts(Facts):
    plots: int | None = None
    validation: dict[str, Any] | None = None
    correlation: Correlation = ASSUMED
    has_uncertainty: bool = True


class ModelFacts(Facts):
    """Nothing of any single plot."""

    kind: str
    fingerprint: str
    sites: int
    knows_season: bool
    remote_km: int | None
    """If the map is far from every plot: how far at least, to one digit."""

    @classmethod
    def of(cls, model: Model, raster: Raster | None) -> ModelFacts:
        card, remote_km = model.card, None
        if raster and card.seen_lonlat:
            lonlat = np.array(card.seen_lonlat)
            nearest_m = crs.distances_m(
                lonlat, np.tile(raster.lonlat(raster.stored(raster.cells)), (len(lonlat), 1))
            ).min()
            km = int(nearest_m - math.hypot(*raster.shape) * raster.geotransform[1] / 2) // 1000
            remote_km = km - km % 10 ** (len(str(km)) - 1) if km >= _REMOTE_KM else None
        return cls(
            kind=card.kind,
            fingerprint=model.fingerprint,
            sites=len(card.sites.names),
            knows_season=bool(card.flight_months),
            remote_km=remote_km,
        )


class SurveyFacts(Facts):
    name: str
    year: float | None
    months: tuple[int, ...]
    classified: bool
    """Whether mapper found its ground."""

    @classmethod
    def of(cls, survey: Survey) -> SurveyFacts:
        year = None if math.isnan(survey.year) else round(survey.year, 3)
        return cls(name=survey.name, year=year, months=survey.months, classified=survey.classifies)


class Offset(Facts):
    """The later survey's values over the earlier's, where nothing changed."""

    ratio: float
    ratio_sd: float
    area_ha: float


class ChangeFacts(Facts):
    earlier_model: ModelFacts
    earlier_surveys: tuple[SurveyFacts, ...]
    is_paired: bool
    residual_correlation: float
    offsets: dict[str, Offset]
    """By target; empty without stable areas."""


class Description(Facts):
    settings: Settings
    heights: Heights
    footprint_mm: int
    """The side of the square that the model was made for, or else of a cell."""
    targets: dict[str, TargetFacts] = {}
    model: ModelFacts | None = None
    carbon: Carbon | None = None
    has_mask: bool = False
    site_names: tuple[str, ...] = ()
    surveys: tuple[SurveyFacts, ...] = ()
    """Newest first."""
    change: ChangeFacts | None = None

    @property
    def strata(self) -> list[str]:
        return list(self.carbon.strata) if self.carbon else []

    @property
    def land(self) -> str:
        return "inside the mask" if self.has_mask else "all land"

    @property
    def title(self) -> str:
        names = ", ".join("Biomass and carbon" if target == AGB else target for target in self.targets)
        return f"{names}{': change between surveys' * bool(self.change)}" if names else "Lidar variables"

    def layer(self, quantity: str) -> str:
        """The name of the layer of a target, or of a pool of carbon."""
        return quantity + CHANGE * bool(self.change)

    def carbon_of(self, target: str) -> list[Conversion]:
        return self.carbon.conversions if self.carbon and target == AGB else []


def target_facts(model: Model) -> dict[str, TargetFacts]:
    return {
        target: TargetFacts.model_validate(
            model.card.fit.get(target, {}) | {"has_uncertainty": target not in model.uncalibrated}
        )
        for target in model.targets
    }
