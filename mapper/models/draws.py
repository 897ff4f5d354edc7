"""Predictions from stored draws, with NumPy alone. Every kind of model gets its uncertainty here.

A footprint's target is T (g(η) − shift), where g is the way back from the link's scale and η is normal with
deviation σ about μ = w (intercept + predictors · coefficients + site effects). The model supplies T, the predictors
and w, which is 1 unless it says otherwise.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.models.links import Link
from mapper.models.prediction import STORED_DRAWS, Prediction

# A product with this is a mean, and several times as quick.
_EVENLY = np.full(STORED_DRAWS, 1 / STORED_DRAWS, np.float32)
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

    def held_to(self, observed: NDArray[np.float64]) -> Draws:
        """The ceiling is rounded up to two digits, so that no map shows a plot's value."""
        highest = max(_HEADROOM * float(observed.max()), 1e-6)
        step = 10.0 ** math.floor(math.log10(highest) - 1)
        return replace(self, ceiling=math.ceil(highest / step) * step)

    def widened(self, design_effects: Mapping[int, float], rng: np.random.Generator) -> Draws:
        """The fit takes plots as independent, and so knows a site's level too well if they come in clusters.

        With no site effects, the one design effect is that of all the plots.
        """
        intercept, effects = self.intercept.copy(), self.site_effects.copy()
        for site, factor in design_effects.items():
            own = effects[site, 0] if len(effects) else intercept
            variance = np.var(self.intercept + own if len(effects) else own)
            own += np.sqrt((factor - 1) * variance) * rng.permutation(normal_quantiles(len(own)))
        return replace(self, intercept=intercept, site_effects=effects)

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

        mu = np.empty((*shape, STORED_DRAWS), np.float32)
        order = np.argsort(sites, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(sites[order])) + 1) if cells else ():
            coefficients = self._coefficients(int(sites[rows[0]]), seed)
            mu[rows] = (predictors[rows].reshape(-1, len(coefficients)) @ coefficients).reshape(-1, *mu.shape[1:])

        variance = self.sigma[:STORED_DRAWS] ** 2
        means, variances = self.link.moments(mu, variance * (np.mean(self.sigma**2) / (variance.mean() or 1)))
        if self.link is not Link.ROOT:
            means = np.maximum(means - np.float32(self.shift), 0)
        excess = np.maximum(scale * (means @ _EVENLY) / np.float32(self.ceiling), 1)
        factors = scale * weights / excess
        draws = np.einsum("cf,cfd->cd", factors, means)
        mean, residual_variance = draws @ _EVENLY, np.vecdot(factors**2, variances)
        deviations = draws - mean[:, None]
        variance = np.vecdot(deviations, deviations) / STORED_DRAWS + residual_variance
        shift = factors.sum(axis=1) * np.float32(self.shift)
        q05, q95 = (np.maximum(end - shift, 0) for end in self.link.interval(mean + shift, variance))
        extrapolated = ((far.reshape(shape) & (scale > 0)) | (excess > 1)).any(axis=1)
        stored = np.minimum(draws, np.finfo(np.float16).max, out=draws).astype(np.float16)
        return Prediction(mean, np.sqrt(variance), q05, q95, stored, np.sqrt(residual_variance), extrapolated)

    def _coefficients(self, site: int, seed: tuple[int, ...]) -> NDArray[np.float32]:
        """The intercept's and the predictors', (1 + predictors, STORED_DRAWS)."""
        known = site if 0 <= site < len(self.site_effects) else None
        if known not in self._thinned:
            effects = np.zeros_like(self.site_root[0]) if known is None else self.site_effects[known]
            self._thinned[known] = _thinned(np.vstack([self.intercept, self.coefficients, effects]))
        coefficients, effects = np.split(self._thinned[known].copy(), [1 + len(self.coefficients)])
        coefficients[np.r_[0, 1 + self.varying]] += self._new_effects(site, seed) if known is None else effects
        return coefficients

    @cached_property
    def _thinned(self) -> dict[int | None, NDArray[np.float32]]:
        return {}

    def _new_effects(self, site: int, seed: tuple[int, ...]) -> NDArray[np.float32]:
        rng = np.random.default_rng([*seed, -site] if site < 0 else [*seed, 0, site])
        unit = rng.permuted(np.tile(normal_quantiles(STORED_DRAWS), (len(self.site_root), 1)), axis=1)
        effects = np.einsum("ijd,jd->id", self.site_root[..., :STORED_DRAWS], unit)
        # Chance must neither print the groups' outlines on the mean, nor narrow or widen the draws.
        effects -= (effects @ _EVENLY)[:, None]
        wanted = np.square(self.site_root).mean(axis=2).sum(axis=1)
        return effects * np.sqrt(wanted / (np.square(effects) @ _EVENLY).clip(1e-30))[:, None]


def _thinned(draws: NDArray[np.float32]) -> NDArray[np.float32]:
    """The first of each row, moved so that they have the means of all and, if the rows are few enough, the covariance.

    A row depends only on those above it, so the coefficients come out the same beside any site's effects.
    """
    if len(draws) >= STORED_DRAWS:
        return draws[:, :STORED_DRAWS] + (draws.mean(axis=1) - draws[:, :STORED_DRAWS].mean(axis=1))[:, None]
    columns = np.insert(draws.T.astype(np.float64), 0, 1, axis=1)
    (axes, own), wanted = np.linalg.qr(columns[:STORED_DRAWS]), np.linalg.qr(columns).R
    signs = np.where(own.diagonal() * wanted.diagonal() < 0, -1, 1)
    return ((axes * signs) @ wanted[:, 1:] * math.sqrt(STORED_DRAWS / len(columns))).T.astype(np.float32, order="C")


@cache
def normal_quantiles(count: int) -> NDArray[np.float32]:
    """Evenly spaced in probability. Shuffled, they stand in for normal draws with far less noise."""
    return np.array([NormalDist().inv_cdf((k + 0.5) / count) for k in range(count)], np.float32)
