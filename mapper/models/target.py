"""What predicts one target: a posterior, a forest or a network, and perhaps a calibration of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.models.arrays import from_arrays, to_arrays
from mapper.models.calibration import Calibration
from mapper.models.correlation import Correlation, design_effects
from mapper.models.folds import Grouping
from mapper.models.prediction import Prediction
from mapper.models.regression.forest import Forest
from mapper.models.regression.posterior import Posterior
from mapper.quality import Quality

_PARTS: dict[str, Any] = {"posterior": Posterior, "forest": Forest, "calibration": Calibration}


@dataclass(frozen=True)
class TargetModel:
    """With neither a posterior nor a forest, the estimates are a network's, and come with the footprints."""

    posterior: Posterior | None = None
    forest: Forest | None = None
    calibration: Calibration | None = None

    def arrays(self, target: str) -> dict[str, NDArray[Any]]:
        parts = (to_arrays(part, f"{target}.{name}") for name, part in vars(self).items() if part)
        return {key: array for part in parts for key, array in part.items()}

    @classmethod
    def load(cls, arrays: Mapping[str, NDArray[Any]], target: str) -> TargetModel:
        stored = [name for name in _PARTS if any(key.startswith(f"{target}.{name}.") for key in arrays)]
        return cls(**{name: from_arrays(_PARTS[name], arrays, f"{target}.{name}") for name in stored})

    def predict(self, footprints: Measurements, number: int, sites: NDArray[np.int64], seed: int) -> Prediction:
        """`number` is the target's position in its model. See `Draws.predict` for the rest."""
        if self.posterior and not self.calibration:
            return self.posterior.predict(footprints, sites, (seed, number))
        estimates, far = self.estimates(footprints, number)
        if self.calibration:
            return self.calibration.predict(footprints, estimates, far, sites, (seed, number))
        weights = footprints.weights(len(sites))
        return Prediction.without_uncertainty((weights * np.nan_to_num(estimates).reshape(weights.shape)).sum(axis=1))

    def allowing_for(self, correlation: Correlation, plots: Grouping, seed: int) -> TargetModel:
        """Of a regression on these plots. A calibration keeps no site's level, and learns its errors between sites."""
        if not self.posterior:
            return self
        draws = self.posterior.draws
        effects = design_effects(correlation, plots.positions, plots.sites * (len(draws.site_effects) > 0))
        return replace(
            self, posterior=replace(self.posterior, draws=draws.widened(effects, np.random.default_rng(seed)))
        )

    def estimates(self, footprints: Measurements, number: int) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """What a calibration corrects: each footprint's value at no particular site, and whether it is extrapolated."""
        if self.posterior:
            # The calibrated prediction allows for water, and must not do so twice.
            dry = replace(footprints, dry_share=np.ones_like(footprints.dry_share))
            prediction = self.posterior.predict(dry, np.full(len(footprints.quality), -1), (0,))
            return prediction.mean, prediction.extrapolated
        if self.forest:
            return self.forest.estimates(footprints.variables)
        return footprints.estimates[:, number], footprints.flagged(Quality.EXTRAPOLATED)


@dataclass(frozen=True)
class TargetFit:
    model: TargetModel
    facts: dict[str, Any]
    """For the model's card: the number of `plots`, and what its kind has to tell."""
    held_out: NDArray[np.float64]
    """The mean, q05 and q95 of each plot from a fit without it, (3, n); NaN where there is none."""
