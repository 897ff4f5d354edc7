"""The scales on which a model's errors are normal, and the way back from each."""

from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from mapper.models.prediction import Z_90

# Far above any target, and still safe to square in float32.
_LARGEST_EXPONENT = 20


class Link(StrEnum):
    ROOT = "root"
    LOG = "log"
    IDENTITY = "identity"

    def moments(
        self, mu: NDArray[np.floating], variance: NDArray[np.floating]
    ) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        """For η ~ N(μ, σ²), with draws on the last axis: the target's mean, and its variance over all draws.

        It may overwrite `mu`.
        """
        count = len(variance)
        if self is Link.ROOT:
            means = np.square(np.maximum(mu, 0, out=mu), out=mu)
            spread = (4 * (means.reshape(-1, count) @ variance) + 2 * (variance @ variance)) / count
            means += variance
            return means, spread.reshape(mu.shape[:-1])
        if self is Link.LOG:
            mean, growth = (np.exp(np.minimum(eta, _LARGEST_EXPONENT)) for eta in (mu + variance / 2, variance))
            return mean, np.square(mean) @ (growth - 1) / count
        return mu, np.full(mu.shape[:-1], variance.mean())

    def interval(self, mean: NDArray[np.float32], variance: NDArray[np.float32]) -> NDArray[np.float32]:
        """The 5% and 95% quantiles, (2, n), of a target with these moments that is normal on this scale."""
        ends = np.array([[-Z_90], [Z_90]])
        if self is Link.IDENTITY:
            return (mean + ends * np.sqrt(variance)).astype(np.float32)
        relative = variance / np.square(mean, dtype=np.float64).clip(1e-60)
        if self is Link.LOG:
            spread = np.log1p(relative)
            return (mean * np.exp(ends * np.sqrt(spread) - spread / 2)).astype(np.float32)
        # The mean is μ² + σ², of which this share is μ². A negative η is 0, so that an interval can hold a bare plot.
        share = np.sqrt(np.maximum(1 - relative / 2, 0))
        return (mean * np.maximum(np.sqrt(share) + ends * np.sqrt(1 - share), 0) ** 2).astype(np.float32)
