"""Predictions from stored draws, with NumPy alone. Every kind of model gets its uncertainty here.

A footprint's target is T η², where η is normal with deviation σ about
μ = intercept + predictors · coefficients + site effect. The model supplies T and the predictors.
"""

from dataclasses import dataclass, fields
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.models.prediction import STORED_DRAWS, Prediction

# Keeps the (footprints, draws) arrays in the CPU's cache.
_FOOTPRINTS_AT_ONCE = 64


@dataclass(frozen=True)
class Draws:
    """Draws for one target. Draw k is one set of parameters, and is the same in every cell."""

    intercept: NDArray[np.float32]
    coefficients: NDArray[np.float32]
    """(predictors, draws)"""
    site_effects: NDArray[np.float32]
    """(sites, draws). A site with no row has its effect drawn from the population."""
    site_sd: NDArray[np.float32]
    sigma: NDArray[np.float32]

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[Any]]) -> "Draws":
        return cls(*(arrays[field.name] for field in fields(cls)))

    def predict(
        self,
        footprints: Measurements,
        predictors: NDArray[np.floating],
        scale: NDArray[np.float32],
        far: NDArray[np.bool_],
        sites: NDArray[np.int64],
        seed: tuple[int, ...],
    ) -> Prediction:
        """Predict for cells that each have an equal number of consecutive footprints.

        `predictors`, `scale` (T) and `far` (whether it is extrapolated) have a row for each footprint.
        `sites` holds for each cell a site's number, or a negative number that names a group of cells
        whose shared effect is drawn from the population of sites.
        """
        cells = len(sites)
        weights = footprints.weights(cells)
        shape = weights.shape
        predictors = predictors.astype(np.float32).reshape(*shape, len(self.coefficients))
        factors = scale.reshape(shape) * weights

        summaries = np.empty((5, cells), np.float32)
        draws = np.empty((cells, STORED_DRAWS), np.float32)
        step = max(_FOOTPRINTS_AT_ONCE // max(shape[1], 1), 1)
        for site in np.unique(sites).tolist():
            offset = self.intercept + self._site_effect(site, seed)
            members = np.flatnonzero(sites == site)
            for first in range(0, len(members), step):
                rows = members[first : first + step]
                summaries[:, rows], draws[rows] = self._summarise(predictors[rows], factors[rows], offset)
        mean, sd, q05, q95, residual_sd = summaries
        largest = np.finfo(np.float16).max
        extrapolated = np.hstack([(far & (scale > 0)).reshape(shape), draws > largest]).sum(axis=1) > 0
        return Prediction(mean, sd, q05, q95, draws.clip(max=largest).astype(np.float16), residual_sd, extrapolated)

    def _site_effect(self, site: int, seed: tuple[int, ...]) -> NDArray[np.float32]:
        if 0 <= site < len(self.site_effects):
            return self.site_effects[site]
        rng = np.random.default_rng([*seed, -site] if site < 0 else [*seed, 0, site])
        effect = self.site_sd * rng.permutation(_normal_quantiles(len(self.sigma)))
        # Chance must neither print the groups' outlines on the mean, nor narrow or widen the stored draws.
        spread = effect.std()
        for part in (effect[:STORED_DRAWS], effect[STORED_DRAWS:]):
            part -= part.mean()
            part *= spread / (part.std() or 1)
        return effect

    def _summarise(
        self, predictors: NDArray[np.float32], factors: NDArray[np.float32], offset: NDArray[np.float32]
    ) -> tuple[tuple[NDArray[np.float32], ...], NDArray[np.float32]]:
        """Summaries and stored draws from (cells, footprints, predictors) and each footprint's weighted T."""
        cells, footprints, _ = predictors.shape
        count, variance = len(self.sigma), self.sigma**2
        mu = (predictors.reshape(cells * footprints, -1) @ self.coefficients).reshape(cells, footprints, count)
        mu += offset
        np.maximum(mu, 0, out=mu)
        outcomes = _combine(factors, np.square(mu + self.sigma * _residuals(footprints, count)))
        outcomes.sort(axis=1)
        # The mean of η² is μ² + σ², and its variance 4μ²σ² + 2σ⁴.
        squares = np.square(mu, out=mu)
        residual_variance = (factors**2 * (4 * (squares @ variance) + 2 * (variance @ variance)) / count).sum(axis=1)
        squares += variance
        expected = _combine(factors, squares)
        mean = expected.mean(axis=1)
        stored = expected[:, :STORED_DRAWS]
        stored = stored * (mean / np.where(mean > 0, stored.mean(axis=1), 1))[:, None]
        sd = np.sqrt(expected.var(axis=1) + residual_variance)
        q05, q95 = (outcomes[:, rank - 1 : rank + 1].mean(axis=1) for rank in (count // 20, count - count // 20))
        return (mean, sd, q05, q95, np.sqrt(residual_variance)), stored


def _combine(factors: NDArray[np.float32], values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Sum a cell's footprints within each draw."""
    return np.einsum("cf,cfd->cd", factors, values)


@cache
def _normal_quantiles(count: int) -> NDArray[np.float32]:
    """Evenly spaced in probability. Shuffled, they stand in for normal draws with far less noise."""
    return np.array([NormalDist().inv_cdf((k + 0.5) / count) for k in range(count)], np.float32)


@cache
def _residuals(footprints: int, count: int) -> NDArray[np.float32]:
    """Standard residuals (footprints, draws), independent between the footprints of a cell."""
    return np.random.default_rng(0).permuted(np.tile(_normal_quantiles(count), (footprints, 1)), axis=1)
