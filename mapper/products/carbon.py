"""From above-ground biomass to stocks of carbon: IPCC 2006 Guidelines, volume 4, chapter 4."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from mapper.models.prediction import Z_90

AGB = "agb_mg_ha"
CO2_PER_CARBON = 44 / 12
# Table 4.3's default, with its range of 0.44 to 0.49 taken as a 95% interval.
_FRACTION, _FRACTION_SD = 0.47, 0.013
# About that of the ranges in table 4.4.
_ROOT_SHOOT_RELATIVE_SD = 0.25
ABOVE, BELOW, BOTH = "above-ground living trees", "roots of living trees", "living trees, above and below ground"
# By layer: its pool, and whether it is CO2.
POOLS = {
    "carbon_mg_ha": (ABOVE, False),
    "co2e_mg_ha": (ABOVE, True),
    "carbon_below_mg_ha": (BELOW, False),
    "carbon_total_mg_ha": (BOTH, False),
    "co2e_total_mg_ha": (BOTH, True),
}


class Factors(BaseModel):
    """docs/totals.md explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    fraction: float = Field(default=_FRACTION, ge=0.2, le=0.7)
    fraction_sd: float = Field(default=_FRACTION_SD, ge=0, le=0.2)
    root_shoot: float | None = Field(default=None, gt=0, le=5)
    root_shoot_sd: float | None = Field(default=None, ge=0, le=5)
    source: str = ""

    @property
    def ratio_sd(self) -> float:
        return _ROOT_SHOOT_RELATIVE_SD * (self.root_shoot or 0) if self.root_shoot_sd is None else self.root_shoot_sd

    def describe(self, pool: str) -> str:
        told = f", from {self.source or 'the user'}"
        text = f"carbon fraction {self.fraction:g} (sd {self.fraction_sd:g})"
        text += ", from the IPCC 2006 Guidelines" if self.fraction == _FRACTION else told
        if pool != ABOVE:
            assumed = ", assumed" * (self.root_shoot_sd is None)
            text += f", and root-to-shoot ratio {self.root_shoot:g} (sd {self.ratio_sd:.3g}{assumed}){told}"
        return text


@dataclass(frozen=True)
class Conversion:
    """From a target to a layer. The arrays have an entry for each stratum, after one for the land in none."""

    name: str
    factors: NDArray[np.float64]
    errors: NDArray[np.float64]
    """(kinds, strata): the change in the factor for one deviation of each independent error, which all cells share."""

    @classmethod
    def none(cls, target: str, strata: int) -> Conversion:
        return cls(target, np.ones(strata + 1), np.zeros((0, strata + 1)))

    def apply(self, values: list[NDArray[np.float32]], strata: NDArray[Any] | int) -> list[NDArray[np.float32]]:
        """Takes and gives the mean, sd, q05 and q95. Each side of the interval widens by the factors' error."""
        mean, sd, q05, q95 = values
        factor = self.factors.astype(np.float32)[strata]
        relative = (np.square(self.errors).sum(axis=0) / self.factors**2).astype(np.float32)[strata]
        added = relative * (mean**2 + sd**2)
        low, high = (np.sqrt(np.square(end - mean) + np.float32(Z_90**2) * relative * mean**2) for end in (q05, q95))
        low = np.where(q05 >= 0, np.minimum(low, mean), low)
        return [factor * layer for layer in (mean, np.sqrt(sd**2 + added), mean - low, mean + high)]


class Carbon(BaseModel):
    model_config = ConfigDict(frozen=True)

    default: Factors = Factors()
    strata: dict[str, Factors] = {}

    def describe(self, pool: str) -> str:
        if not self.strata:
            return self.default.describe(pool)
        own = (f"{name}: {factors.describe(pool)}" for name, factors in self.strata.items())
        return "; ".join([*own, f"elsewhere: {self.default.describe(pool)}"])

    @property
    def conversions(self) -> list[Conversion]:
        rows = [
            (f.fraction, f.fraction_sd, f.root_shoot or 0, f.ratio_sd) for f in (self.default, *self.strata.values())
        ]
        fraction, fraction_sd, ratio, ratio_sd = np.array(rows).T
        found = []
        for name, (pool, is_co2) in POOLS.items():
            if pool == ABOVE or self.default.root_shoot:
                unit, has_roots = CO2_PER_CARBON if is_co2 else 1, pool != ABOVE
                biomass = unit * ((pool != BELOW) + has_roots * ratio)
                errors = np.array([biomass * fraction_sd, unit * has_roots * fraction * ratio_sd])
                found.append(Conversion(name, biomass * fraction, errors))
        return found
