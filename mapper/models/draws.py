"""Predictions from stored draws, with NumPy alone. Every kind of model gets its uncertainty here.

A footprint's target is T (g(η) − shift), where g is the way back from the link's scale and η is normal with
deviation σ about μ = w (intercept + predictors · coefficients + site effects). The model supplies T, the predictors
and w, which is 1 unless it says otherwise.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.models.links import Link
from mapper.models.prediction import STORED_DRAWS, Prediction

# Keeps the (footprints, draws) arrays in the CPU's cache.
_FOOTPRINTS_AT_ONCE = 64
# Over the largest plot.
_HEADROOM = 1.5


@dataclass(frozen=True)
class Draws:
    """Draws for one target. Draw k is one set of parameters, and is the same in every cell."""

    intercept: NDArray[np.float32]
    coefficients: NDArray[np.float32]
    """(predictors, draws)"""
    varying: NDArray[np.int64]
    """The predictors whose slopes vary by site. With the intercept, a site has q effects."""
    site_effects: NDArray[np.float32]
    """(sites, q, draws). A site with no row has its effects drawn from the population."""
    site_root: NDArray[np.float32]
    """(q, q, draws), a square root of the covariance of that population."""
    sigma: NDArray[np.float32]
    link: Link = Link.ROOT
    shift: float = 0.0
    ceiling: float = math.inf
    """A footprint whose mean would be higher is scaled down to this, and counts as extrapolated."""

    def held_to(self, observed: NDArray[np.float64]) -> "Draws":
        """The ceiling is rounded up to two digits, so that no map shows a plot's value."""
        highest = max(_HEADROOM * float(observed.max()), 1e-6)
        step = 10.0 ** math.floor(math.log10(highest) - 1)
        return replace(self, ceiling=math.ceil(highest / step) * step)

    def predict(
        self,
        footprints: Measurements,
        predictors: NDArray[np.floating],
        scale: NDArray[np.float32],
        far: NDArray[np.bool_],
        sites: NDArray[np.int64],
        seed: tuple[int, ...],
        damping: NDArray[np.float32] | None = None,
    ) -> Prediction:
        """Predict for cells that each have an equal number of consecutive footprints.

        `predictors`, `scale` (T), `damping` (w) and `far` (whether it is extrapolated) have a row for each footprint.
        `sites` holds for each cell a site's number, or a negative number that names a group of cells
        whose shared effect is drawn from the population of sites.
        """
        cells = len(sites)
        weights = footprints.weights(cells)
        shape = weights.shape
        predictors = np.insert(predictors.astype(np.float32), 0, 1, axis=1)
        predictors *= 1 if damping is None else damping[:, None]
        predictors = predictors.reshape(*shape, 1 + len(self.coefficients))
        scale = scale.reshape(shape)

        summaries = np.empty((6, cells), np.float32)
        draws = np.empty((cells, STORED_DRAWS), np.float32)
        step = max(_FOOTPRINTS_AT_ONCE // max(shape[1], 1), 1)
        for site in np.unique(sites).tolist():
            coefficients = np.vstack([self.intercept, self.coefficients])
            coefficients[np.r_[0, 1 + self.varying]] += self._site_effects(site, seed)
            members = np.flatnonzero(sites == site)
            for first in range(0, len(members), step):
                rows = members[first : first + step]
                summaries[:, rows], draws[rows] = self._summarise(
                    predictors[rows], scale[rows], weights[rows], coefficients
                )
        mean, sd, q05, q95, residual_sd, excess = summaries
        # Where nearly every draw is held at 0, all the stored ones may be.
        draws[draws.sum(axis=1) == 0] = 1
        draws *= (mean / draws.mean(axis=1))[:, None]
        largest = np.finfo(np.float16).max
        extrapolated = (far.reshape(shape) & (scale > 0)).any(axis=1) | (excess > 1)
        return Prediction(
            mean, sd, q05, q95, np.minimum(draws, largest, out=draws).astype(np.float16), residual_sd, extrapolated
        )

    def _site_effects(self, site: int, seed: tuple[int, ...]) -> NDArray[np.float32]:
        if 0 <= site < len(self.site_effects):
            return self.site_effects[site]
        rng = np.random.default_rng([*seed, -site] if site < 0 else [*seed, 0, site])
        unit = rng.permuted(np.tile(normal_quantiles(len(self.sigma)), (len(self.site_root), 1)), axis=1)
        effects = np.einsum("ijd,jd->id", self.site_root, unit)
        # Chance must neither print the groups' outlines on the mean, nor narrow or widen the stored draws.
        for effect in effects:
            spread = effect.std()
            for part in (effect[:STORED_DRAWS], effect[STORED_DRAWS:]):
                part -= part.mean()
                part *= spread / (part.std() or 1)
        return effects

    def _summarise(
        self,
        predictors: NDArray[np.float32],
        scale: NDArray[np.float32],
        weights: NDArray[np.float32],
        coefficients: NDArray[np.float32],
    ) -> tuple[tuple[NDArray[np.float32], ...], NDArray[np.float32]]:
        """Summaries and stored draws from (cells, footprints, predictors) and each footprint's T and weight."""
        cells, footprints, width = predictors.shape
        count = len(self.sigma)
        mu = (predictors.reshape(cells * footprints, width) @ coefficients).reshape(cells, footprints, count)
        if self.link is Link.ROOT:
            np.maximum(mu, 0, out=mu)
        outcomes, evenly = mu + self.sigma * _residuals(footprints, count), np.full(count, 1 / count, np.float32)
        means, variances = self.link.moments(mu, self.sigma**2)
        means = self._unshifted(means)
        levels = means @ evenly
        excess = np.maximum(scale * levels / np.float32(self.ceiling), 1)
        factors, ranks = scale * weights / excess, count // 20 * np.array([[1], [19]]) + (-1, 0)
        if footprints == 1:  # the way back keeps the order, so only the ends of the interval need take it
            outcomes.sort()
            ends = factors[..., None] * self._unshifted(self.link.back(outcomes[:, 0, ranks]))
            expected = np.multiply(means[:, 0], factors, out=means[:, 0])
        else:
            ends = np.sort(_combine(factors, self._unshifted(self.link.back(outcomes))))[:, ranks]
            expected = _combine(factors, means)
        mean, residual_variance = np.vecdot(factors, levels), np.vecdot(factors**2, variances)
        stored = expected[:, :STORED_DRAWS].copy()
        expected -= mean[:, None]
        sd = np.sqrt(np.vecdot(expected, expected) / count + residual_variance)
        return (mean, sd, *ends.sum(axis=2).T / 2, np.sqrt(residual_variance), excess.max(axis=1)), stored

    def _unshifted(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        return values if self.link is Link.ROOT else np.maximum(values - np.float32(self.shift), 0)


def _combine(factors: NDArray[np.float32], values: NDArray[np.floating]) -> NDArray[np.float32]:
    """Sum a cell's footprints within each draw."""
    return np.einsum("cf,cfd->cd", factors, values)


@cache
def normal_quantiles(count: int) -> NDArray[np.float32]:
    """Evenly spaced in probability. Shuffled, they stand in for normal draws with far less noise."""
    return np.array([NormalDist().inv_cdf((k + 0.5) / count) for k in range(count)], np.float32)


@cache
def _residuals(footprints: int, count: int) -> NDArray[np.float32]:
    """Standard residuals (footprints, draws), independent between the footprints of a cell."""
    return np.random.default_rng(0).permuted(np.tile(normal_quantiles(count), (footprints, 1)), axis=1)
