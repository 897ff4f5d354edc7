"""What every kind of model gives for a target."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# In a model, and in a product.
KEPT_DRAWS, STORED_DRAWS = 1000, 100
# The upper end of a standard normal's 90% interval.
Z_90 = 1.6448536269514722


@dataclass(frozen=True)
class Prediction:
    """One row for each cell or plot; NaN where it has no data."""

    mean: NDArray[np.float32]
    sd: NDArray[np.float32]
    q05: NDArray[np.float32]
    q95: NDArray[np.float32]
    draws: NDArray[np.float16]
    """(n, STORED_DRAWS) draws of the expected value, which average to `mean`."""
    residual_sd: NDArray[np.float32]
    extrapolated: NDArray[np.bool_]

    @classmethod
    def without_uncertainty(cls, mean: NDArray[np.float32]) -> Prediction:
        unknown, draws = np.full_like(mean, np.nan), np.full((len(mean), STORED_DRAWS), np.nan, np.float16)
        return cls(mean, unknown, unknown, unknown, draws, unknown, np.zeros(len(mean), np.bool_))

    @property
    def interval(self) -> NDArray[np.float64]:
        """The mean, q05 and q95, (3, n)."""
        return np.array([self.mean, self.q05, self.q95], np.float64)

    def columns(self, target: str) -> dict[str, NDArray[Any]]:
        return {target: self.mean, f"{target}_sd": self.sd, f"{target}_q05": self.q05, f"{target}_q95": self.q95}

    def layers(self, target: str) -> dict[str, NDArray[Any]]:
        return self.columns(target) | {f"{target}_draws": self.draws, f"{target}_residual_sd": self.residual_sd}
