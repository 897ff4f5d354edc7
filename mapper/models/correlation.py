"""How far the residuals of neighbouring places go together, which decides the error of a stand's total.

A `share` of the residual variance has the correlation exp(−3 distance / range). The rest is independent.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from mapper.models.folds import Grouping

# The prior: even over these. Errors that reach further are those of a site.
_RANGES_M, _SHARES = np.geomspace(30, 1000, 16), np.linspace(0, 0.975, 40)
_NEAR_M, _FEWEST_PAIRS = 250, 100
_MOST_IN_A_GROUP = 128
_OUTLIER_DEVIATIONS = 3


class Correlation(BaseModel):
    model_config = ConfigDict(frozen=True)

    range_m: float
    share: float
    source: str

    def at(self, distances_m: NDArray[np.float64]) -> NDArray[np.float64]:
        """Of the correlated part."""
        return np.exp(-3 * distances_m / self.range_m)


ASSUMED = Correlation(range_m=400, share=0.5, source="assumed, since too few held-out plots lie near each other")
"""On the cautious side of the prior."""


def fit_correlation(observed: NDArray[np.float64], held_out: NDArray[np.float64], plots: Grouping) -> Correlation:
    """From each plot's held-out mean, q05 and q95, (3, n), by restricted likelihood on a grid.

    A large area's error follows √share × range, so the result has the posterior mean of that, and of the share.
    """
    (mean, q05, q95), sites, positions_m = held_out, plots.sites, plots.positions
    usable = np.flatnonzero((q95 > q05) & ~np.isnan(observed))
    # A plot that was measured twice is no pair of neighbours.
    usable = usable[np.unique(plots.places[usable], return_index=True)[1]]
    groups = [g for site in np.unique(sites[usable]) for g in _groups(usable[sites[usable] == site], positions_m)]
    distances = [_distances_m(positions_m[group]) for group in groups]
    pairs = sum(int((between < _NEAR_M).sum() - len(between)) // 2 for between in distances)
    if pairs < _FEWEST_PAIRS:
        return ASSUMED
    residuals = (observed - mean) / np.where(q95 > q05, q95 - q05, np.nan)
    centred = [residuals[group] - residuals[group].mean() for group in groups]
    if not (limit := _OUTLIER_DEVIATIONS * np.concatenate(centred).std()):
        return ASSUMED

    misfit, volume = np.zeros((2, len(_RANGES_M), len(_SHARES)))
    for values, between in zip(centred, distances, strict=True):
        strengths, axes = np.linalg.eigh(np.exp(-3 * between / _RANGES_M[:, None, None]))
        variances = 1 + _SHARES[:, None] * (strengths[:, None] - 1)
        z, ones = (values.clip(-limit, limit) @ axes)[:, None], axes.sum(axis=1)[:, None]
        zz, z1, oo = ((a * b / variances).sum(axis=2) for a, b in ((z, z), (z, ones), (ones, ones)))
        misfit += zz - z1**2 / oo
        volume += np.log(variances).sum(axis=2) + np.log(oo)
    log_posterior = -(sum(len(group) - 1 for group in groups) * np.log(misfit) + volume) / 2
    weights = np.exp(log_posterior - log_posterior.max())
    weights /= weights.sum()
    share = (weights @ _SHARES).sum()
    return Correlation(
        range_m=round(_RANGES_M @ weights @ np.sqrt(_SHARES / share), -1),
        share=round(share, 2),
        source=f"fitted to {pairs:,} pairs of held-out plots within {_NEAR_M} m",
    )


def design_effects(
    correlation: Correlation, positions_m: NDArray[np.float64], sites: NDArray[np.int64]
) -> dict[int, float]:
    """By site: the variance of its plots' mean residual, over that of plots spread evenly across the same ground."""
    effects = {}
    for site in np.unique(sites).tolist():
        plots = np.flatnonzero(sites == site)
        if groups := list(_groups(plots, positions_m)):
            paired = sum(correlation.at(_distances_m(positions_m[group])).sum() - len(group) for group in groups)
            # A rectangle with the plots' spread, and the area over which the correlation counts in full.
            area_m2 = 12 * np.sqrt(np.linalg.eigvalsh(np.cov(positions_m[plots].T))[1:].clip(0).prod())
            evenly = (len(plots) - 1) / (1 + area_m2 / (2 * np.pi * (correlation.range_m / 3) ** 2))
            effects[site] = 1 + correlation.share * max(float(paired / len(plots) - evenly), 0)
    return effects


def _distances_m(positions_m: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.linalg.norm(positions_m[:, None] - positions_m, axis=2)


def _groups(plots: NDArray[np.int64], positions_m: NDArray[np.float64]) -> Iterator[NDArray[np.int64]]:
    """Neighbourhoods that each have a mean of their own, small enough for a dense matrix."""
    if len(plots) > _MOST_IN_A_GROUP:
        along = positions_m[plots, np.ptp(positions_m[plots], axis=0).argmax()]
        for half in np.array_split(plots[along.argsort(kind="stable")], 2):
            yield from _groups(half, positions_m)
    elif len(plots) > 1:
        yield plots
