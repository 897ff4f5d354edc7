"""The fitted hierarchical model of one target. Its T is a footprint's mean top-of-canopy height."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.models.draws import Draws
from mapper.models.prediction import Prediction
from mapper.models.regression.predictors import Scaling, canopy_height_m, raw_predictors


@dataclass(frozen=True)
class Posterior:
    scaling: Scaling
    draws: Draws

    def arrays(self) -> dict[str, NDArray[Any]]:
        return vars(self.draws) | vars(self.scaling)

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[Any]]) -> "Posterior":
        return cls(Scaling(*(arrays[field.name] for field in fields(Scaling))), Draws.from_arrays(arrays))

    def predict(self, footprints: Measurements, sites: NDArray[np.int64], seed: tuple[int, ...]) -> Prediction:
        """See `Draws.predict`."""
        predictors, far = self.scaling.apply(raw_predictors(footprints.variables))
        return self.draws.predict(footprints, predictors, canopy_height_m(footprints.variables), far, sites, seed)
