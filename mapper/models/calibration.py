"""Turn any model's estimates into predictions with uncertainty, from its errors on plots that it has not seen.

For an estimate m at site j, with T = (m + offset)^power:

    √target = α + β √m + √T (u[j] + ε)        u[j] ~ N(0, σ_site²)        ε ~ N(0, σ²)

Given σ and σ_site the rest is Gaussian, so the posterior is computed on a grid and needs no sampler.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.models.draws import Draws
from mapper.models.prediction import KEPT_DRAWS, Prediction

FEWEST_PLOTS = 8
# An estimate of exactly 0 is kept for bare footprints, which have no uncertainty either.
LEAST_ESTIMATE = 1e-6

# Errors whose deviation grows as the square root of the estimate, in proportion to it, or in between.
_POWERS = (0.0, 0.5, 1.0)
_OFFSET_SHARE = 0.1
# The prior is centred on leaving the estimates as they are. α is in units of the root of the mean target.
_ALPHA_SD, _BETA_SD = 0.25, 0.25
# σ_site / σ has a half-normal(1) prior, and σ one that is flat on a log scale.
_SITE_RATIOS = np.linspace(0, 4, 41)
_SIGMA_FACTORS = np.geomspace(0.15, 4, 160)


@dataclass(frozen=True)
class Calibration:
    draws: Draws
    offset: float
    power: float

    def predict(
        self,
        footprints: Measurements,
        estimates: NDArray[np.float32],
        far: NDArray[np.bool_],
        sites: NDArray[np.int64],
        seed: tuple[int, ...],
    ) -> Prediction:
        """A bare footprint, whose estimate is exactly 0, stays 0. See `Draws.predict` for the rest."""
        estimates = np.nan_to_num(estimates)
        predictors, scale = _terms(estimates, self.offset, self.power)
        return self.draws.predict(footprints, predictors, scale * (estimates > 0), far, sites, seed)


def can_calibrate(estimates: NDArray[np.float32], observed: NDArray[np.float64]) -> bool:
    usable = _usable(estimates, observed)
    return bool(usable.sum() >= FEWEST_PLOTS and observed[usable].any())


def calibrate(
    estimates: NDArray[np.float32], observed: NDArray[np.float64], sites: NDArray[np.int64], rng: np.random.Generator
) -> Calibration:
    """Plots that are bare or have no value are left out."""
    usable = _usable(estimates, observed)
    estimates, observed, sites = estimates[usable], observed[usable], np.unique(sites[usable], return_inverse=True)[1]
    offset = _OFFSET_SHARE * float(observed.mean())
    grids = {power: _Grid.of(estimates, observed, sites, offset, power) for power in _POWERS}
    power = max(grids, key=lambda power: np.logaddexp.reduce(grids[power].log_posterior))
    return Calibration(grids[power].draw(rng).held_to(observed), offset, power)


def cross_calibrated(
    footprints: Measurements,
    estimates: NDArray[np.float32],
    observed: NDArray[np.float64],
    sites: NDArray[np.int64],
    folds: NDArray[np.int64],
    seed: int,
) -> NDArray[np.float64]:
    """The mean, q05 and q95 of each plot, (3, n), calibrated on the other folds alone.

    Where those hold too few plots, the mean is the estimate and the interval is NaN. A negative fold only calibrates.
    """
    held_out = np.full((3, len(observed)), np.nan)
    held_out[0] = np.where(folds >= 0, estimates, np.nan)
    for fold in np.unique(folds[folds >= 0]).tolist():
        test = (folds == fold) & ~np.isnan(estimates)
        if test.any() and can_calibrate(estimates[~test], observed[~test]):
            rng, far = np.random.default_rng([seed, fold]), np.zeros(test.sum(), np.bool_)
            calibration = calibrate(estimates[~test], observed[~test], sites[~test], rng)
            held_out[:, test] = calibration.predict(
                footprints[test], estimates[test], far, sites[test], (seed,)
            ).interval
    return held_out


def _usable(estimates: NDArray[np.float32], observed: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (estimates > 0) & ~np.isnan(observed)


def _terms(
    estimates: NDArray[np.float32], offset: float, power: float
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The predictors of √(target / T), and T."""
    scale = (estimates + offset) ** power
    return np.sqrt(np.column_stack([1 / scale, estimates / scale])), scale


@dataclass(frozen=True)
class _Grid:
    """A row for each pair of σ and σ_site, with the conditional posterior of α and β − 1."""

    sigma: NDArray[np.float64]
    site_sd: NDArray[np.float64]
    log_posterior: NDArray[np.float64]
    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]

    @classmethod
    def of(
        cls,
        estimates: NDArray[np.float32],
        observed: NDArray[np.float64],
        sites: NDArray[np.int64],
        offset: float,
        power: float,
    ) -> _Grid:
        predictors, scale = _terms(estimates, offset, power)
        errors = np.sqrt(observed / scale) - predictors[:, 1]
        columns = np.column_stack([predictors, errors])
        sizes = np.bincount(sites)
        site_sums = np.column_stack([np.bincount(sites, column) for column in columns.T])
        ratios = _SITE_RATIOS if len(sizes) > 1 else np.zeros(1)
        # Woodbury's identity integrates out the site effects, one site at a time.
        inflation = 1 + np.outer(ratios**2, sizes)
        shared = np.einsum("rs,si,sj->rij", ratios[:, None] ** 2 / inflation, site_sums, site_sums)
        residuals = errors - predictors @ np.linalg.lstsq(predictors, errors)[0]
        sigmas = np.maximum(residuals.std(), 1e-3 * predictors[:, 1].mean()) * _SIGMA_FACTORS
        products = ((columns.T @ columns - shared) / sigmas[:, None, None, None] ** 2).reshape(-1, 3, 3)

        covariance = np.linalg.inv(products[:, :2, :2] + np.diag([_ALPHA_SD**-2 / observed.mean(), _BETA_SD**-2]))
        mean = np.einsum("gij,gj->gi", covariance, products[:, :2, 2])
        misfit = products[:, 2, 2] - (mean * products[:, :2, 2]).sum(axis=1) - np.log(np.linalg.det(covariance))
        volume = 2 * len(errors) * np.log(sigmas)[:, None] + np.log(inflation).sum(axis=1) + np.log(scale).sum()
        log_posterior = -0.5 * (misfit + (volume + ratios**2).ravel())
        return cls(sigmas.repeat(len(ratios)), np.outer(sigmas, ratios).ravel(), log_posterior, mean, covariance)

    def draw(self, rng: np.random.Generator) -> Draws:
        """Site effects are not kept: a model that was then trained on a site has absorbed part of its effect."""
        weights = np.exp(self.log_posterior - self.log_posterior.max())
        at = rng.choice(len(weights), KEPT_DRAWS, p=weights / weights.sum())
        noise = np.einsum("dij,dj->di", np.linalg.cholesky(self.covariance[at]), rng.standard_normal((KEPT_DRAWS, 2)))
        coefficients = (self.mean[at] + noise + (0, 1)).T
        return Draws(
            intercept=np.zeros(KEPT_DRAWS, np.float32),
            coefficients=np.ascontiguousarray(coefficients, np.float32),
            varying=np.zeros(0, np.int64),
            site_effects=np.zeros((0, 1, KEPT_DRAWS), np.float32),
            site_root=self.site_sd[None, None, at].astype(np.float32),
            sigma=self.sigma[at].astype(np.float32),
        )
