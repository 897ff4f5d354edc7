"""The scales on which a model's errors are normal, and the way back from each."""

from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

# Far above any target, and still safe to square in float32.
_LARGEST_EXPONENT = 20


class Link(StrEnum):
    ROOT = "root"
    LOG = "log"
    IDENTITY = "identity"

    def back(self, eta: NDArray[np.floating]) -> NDArray[np.floating]:
        if self is Link.ROOT:
            # Not the square of a negative η, so that an interval can hold a plot with nothing on it.
            return np.square(np.maximum(eta, 0))
        return np.exp(np.minimum(eta, _LARGEST_EXPONENT)) if self is Link.LOG else eta

    def moments(
        self, mu: NDArray[np.floating], variance: NDArray[np.floating]
    ) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        """For η ~ N(μ, σ²), with draws on the last axis: the target's mean, and its variance over all draws.

        It may overwrite `mu`.
        """
        count = len(variance)
        if self is Link.ROOT:
            means = np.square(mu, out=mu)
            spread = (4 * (means.reshape(-1, count) @ variance) + 2 * (variance @ variance)) / count
            means += variance
            return means, spread.reshape(mu.shape[:-1])
        if self is Link.LOG:
            mean = self.back(mu + variance / 2)
            return mean, np.square(mean) @ (self.back(variance) - 1) / count
        return mu, np.full(mu.shape[:-1], variance.mean())
