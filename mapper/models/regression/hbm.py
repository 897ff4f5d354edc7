"""The priors of the hierarchical Bayesian models, and sampling under them. docs/model.md gives both in full."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import erf, ndtr, ndtri

from mapper.models.draws import Draws
from mapper.models.prediction import KEPT_DRAWS
from mapper.models.regression.likelihood import Scales
from mapper.models.regression.mixed import Reml
from mapper.models.regression.options import Schedule
from mapper.models.regression.posterior import Terms
from mapper.models.regression.sampler import Convergence, sample

# All on the scale of the standardised response.
_INTERCEPT_SD, _SITE_SD_SCALE, _SIGMA_SCALE = 2.0, 0.5, 1.0
# Keeps the covariance invertible on plots that a model fits exactly.
_LEAST_SIGMA = 1e-3
# Priors from the MEM come from the same plots. At twice its errors, they count those 1.25 times and not twice.
_WIDENING = 2.0
# A normal's tails beyond this cannot be told from 0 and 1.
_LARGEST_NORMAL = 7.0


@dataclass(frozen=True)
class Prior:
    """Normal coefficients, half-normal scales, and a uniform (LKJ 1) matrix of correlations between site effects.

    A point of the sampler holds the families' τ, the site deviations, σ and the partial correlations. Each is
    mapped from a standard normal, on which scale the posterior too is nearly normal.
    """

    mean: NDArray[np.float64]
    sd: NDArray[np.float64]
    """Of each coefficient, before it is multiplied by its family's τ ~ half-normal(1)."""
    family: NDArray[np.int64]
    """From 1; 0 has no τ."""
    site_sd_scale: NDArray[np.float64]
    sigma_scale: float

    @classmethod
    def shrinking(cls, families: list[tuple[int, float]], site_columns: int) -> Prior:
        """Each family, given as its size and the scale of its τ, shares a total deviation τ equally."""
        sizes, tau_scales = zip(*families, strict=True)
        sd = np.r_[_INTERCEPT_SD, np.repeat(tau_scales / np.sqrt(sizes), sizes)]
        family = np.repeat(np.arange(len(sizes) + 1), [1, *sizes])
        return cls(np.zeros(len(sd)), sd, family, np.full(site_columns, _SITE_SD_SCALE), _SIGMA_SCALE)

    @classmethod
    def around(cls, mem: Reml) -> Prior:
        """With few sites the MEM often finds a deviation of 0, which is no evidence that there is none."""
        estimates, errors = mem.coefficients
        site_sd = np.maximum(mem.site_sd, mem.sigma / 4)
        no_family = np.zeros(len(errors), np.int64)
        return cls(estimates, _WIDENING * errors, no_family, _WIDENING * site_sd, _WIDENING * mem.sigma)

    @property
    def parameters(self) -> int:
        q = len(self.site_sd_scale)
        return int(self.family.max()) + 1 + q * (q + 1) // 2

    def unpack(self, points: NDArray[np.float64]) -> tuple[Scales, NDArray[np.float64]]:
        """The scales at (n, parameters) points, and the log density of the prior there."""
        families, q, count = self.family.max(), len(self.site_sd_scale), len(points)
        normal, tilts = np.split(points.clip(-_LARGEST_NORMAL, _LARGEST_NORMAL), [families + q + 1], axis=1)
        tau, site_sd, sigma = np.split(-ndtri(ndtr(-normal) / 2), [families, -1], axis=1)
        # Lewandowski, Kurowicka and Joe (2009), Journal of Multivariate Analysis 100(9): the C-vine.
        rows, columns = np.tril_indices(q, -1)
        partial = erf(tilts / np.sqrt(2))
        root = np.tile(np.eye(q), (count, 1, 1))
        root[:, rows, columns] = partial
        root[:, :, 1:] *= np.sqrt(1 - root[:, :, :-1] ** 2).cumprod(axis=2)
        log_prior = np.log1p(-(partial**2)) @ (q - 2 - columns) / 2 - (points**2).sum(axis=1) / 2
        prior_sd = np.insert(tau, 0, 1, axis=1)[:, self.family] * self.sd
        site_root = (site_sd * self.site_sd_scale)[:, :, None] * root
        return Scales(prior_sd, site_root, sigma[:, 0] * self.sigma_scale + _LEAST_SIGMA), log_prior


def fit_hbm(terms: Terms, prior: Prior, schedule: Schedule, rng: np.random.Generator) -> tuple[Draws, Convergence]:
    model = terms.model(prior.mean)

    def log_density(points: NDArray[np.float64]) -> NDArray[np.float64]:
        scales, log_prior = prior.unpack(points)
        return log_prior + model.log_likelihood(scales)

    chains, convergence = sample(log_density, prior.parameters, schedule, rng)
    points = chains.reshape(-1, prior.parameters)
    kept = rng.choice(points, KEPT_DRAWS, replace=len(points) < KEPT_DRAWS)
    return terms.draws(prior.unpack(kept)[0], rng, prior.mean), convergence
