"""The two families of predictors that the default model makes from the variables."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.cells.variables import COLUMN, LAYERS, MOMENTS, REGULAR, TEXTURE_STATISTICS, TEXTURES

STRUCTURE = REGULAR + MOMENTS
PREDICTORS = STRUCTURE + TEXTURE_STATISTICS
FAMILY = np.repeat([0, 1], [len(STRUCTURE), len(TEXTURE_STATISTICS)])

_SKEWED = np.isin(TEXTURE_STATISTICS, ("Con", "Var", "Std", "Diss", "Ene"))
_LOG_OFFSET = 0.01
# A predictor this many deviations beyond every plot marks a footprint as extrapolated.
_FAR_DEVIATIONS = 1.0


def has_canopy(variables: NDArray[np.float32]) -> NDArray[np.bool_]:
    return ~np.isnan(variables[:, COLUMN["Hmean"]])


def canopy_height_m(variables: NDArray[np.float32]) -> NDArray[np.float32]:
    """The mean top-of-canopy height, to which a target is proportional; 0 where there is no tree."""
    return np.where(has_canopy(variables), variables[:, COLUMN["TCHmean"]], np.float32(0))


def raw_predictors(variables: NDArray[np.float32]) -> NDArray[np.float64]:
    """(n, len(PREDICTORS)). Each texture statistic is averaged over the layers that have it."""
    textures = variables[:, [COLUMN[name] for name in TEXTURES]].astype(np.float64)
    textures = textures.reshape(len(variables), len(TEXTURE_STATISTICS), LAYERS)
    textures[:, _SKEWED] = np.log(textures[:, _SKEWED] + _LOG_OFFSET)
    layers = np.count_nonzero(~np.isnan(textures), axis=2)
    means = np.nansum(textures, axis=2) / np.where(layers > 0, layers, np.nan)
    return np.hstack([variables[:, [COLUMN[name] for name in STRUCTURE]], means])


@dataclass(frozen=True)
class Scaling:
    """Standardises predictors by the plots' means and deviations, and holds them to the plots' range."""

    centre: NDArray[np.float64]
    deviation: NDArray[np.float64]
    lowest: NDArray[np.float64]
    highest: NDArray[np.float64]

    @classmethod
    def learn(cls, raw: NDArray[np.float64]) -> "Scaling":
        known = np.ma.masked_invalid(raw)
        lowest, highest = known.min(axis=0).filled(0), known.max(axis=0).filled(0)
        # A predictor that is constant or always missing becomes 0, and so has no effect.
        deviation = np.where(highest > lowest, known.std(axis=0).filled(1), 1)
        return cls(known.mean(axis=0).filled(0), deviation, lowest, highest)

    def apply(self, raw: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Standardised predictors, with 0 for missing ones, and whether each row lay far out of range."""
        held = raw.clip(self.lowest, self.highest)
        far = (np.abs(raw - held) > _FAR_DEVIATIONS * self.deviation).any(axis=1)
        return np.nan_to_num((held - self.centre) / self.deviation), far
