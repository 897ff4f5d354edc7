"""Fit the hierarchical Bayesian model with PyMC and nutpie. docs/model.md gives it in full.

Given the four scale parameters the model is linear and Gaussian, so the coefficients and site effects are
integrated out of the likelihood and then drawn from their exact conditionals. The sampler meets no funnel
and no collinearity, its cost does not grow with the plots, and one compiled model serves any table.
"""

import logging
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from mapper.errors import ConvergenceError, InputError
from mapper.models.draws import Draws
from mapper.models.regression.posterior import Posterior
from mapper.models.regression.predictors import FAMILY, Scaling, canopy_height_m, raw_predictors

logging.getLogger("pytensor.configdefaults").setLevel(logging.ERROR)  # asks for a C compiler, which is not used
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # notices of upcoming releases
    import arviz
    import nutpie
    import pymc
    import pytensor
    import pytensor.tensor as pt

FEWEST_PLOTS = 8
KEPT_DRAWS = 1000
CHAINS = 4
# Vehtari et al. (2021), Bayesian Analysis 16(2).
HIGHEST_RHAT = 1.01
LOWEST_ESS = 400
# On the scale of the standardised response.
_INTERCEPT_SD, _SITE_SD_SCALE, _SIGMA_SCALE, _TAU_SCALE = 2.0, 0.5, 1.0, 1.0
_COEFFICIENTS = 1 + len(FAMILY)


@dataclass(frozen=True)
class Attempt:
    tune: int
    draws: int
    target_accept: float


ATTEMPTS = (Attempt(400, 1000, 0.9), Attempt(1000, 2500, 0.97), Attempt(3000, 10_000, 0.995))


@dataclass(frozen=True)
class Convergence:
    """The worst values over all sampled parameters."""

    rhat: float
    ess: float
    """The lower of the bulk and tail effective sample sizes."""
    divergences: int
    attempts: int

    @property
    def passed(self) -> bool:
        return self.rhat <= HIGHEST_RHAT and self.ess >= LOWEST_ESS and self.divergences == 0


def fit_hbm(
    target: str,
    variables: NDArray[np.float32],
    values: NDArray[np.float64],
    sites: NDArray[np.int64],
    *,
    site_count: int,
    seed: int,
) -> tuple[Posterior, Convergence]:
    """Fit on plots that all have canopy and a value. `sites` numbers them from 0 to `site_count` - 1."""
    response = np.sqrt(values / canopy_height_m(variables))
    centre, scale = response.mean(), response.std()
    if values.min() == values.max() or scale == 0:
        raise InputError(f"{target} does not vary between the plots, so there is nothing to fit. Check its column.")
    raw = raw_predictors(variables)
    scaling = Scaling.learn(raw)
    table = np.column_stack([np.ones(len(raw)), scaling.apply(raw)[0], (response - centre) / scale])
    plots = np.bincount(sites, minlength=site_count).astype(np.float64)
    means = np.zeros((site_count, table.shape[1]))
    np.add.at(means, sites, table / plots[sites, None])
    within = table - means[sites]
    data = {
        "scatter": within.T @ within,
        "site_means": means,
        "site_plots": plots,
        # One site cannot be told from the intercept.
        "has_sites": np.array([float(np.count_nonzero(plots) > 1)]),
    }
    draws, convergence = _sample(target, data, seed)

    rng = np.random.default_rng(seed)
    kept = rng.choice(len(draws["sigma"]), KEPT_DRAWS, replace=False)
    beta, sigma = draws["beta"][kept].T, draws["sigma"][kept]
    site_sd = draws["site_sd"][kept] * data["has_sites"]
    # A site's effect is its mean residual, shrunk by the share of that mean's variance which sites explain.
    between = plots[:, None] * site_sd**2
    shrinkage = between / (between + sigma**2)
    effects = shrinkage * (means[:, -1:] - means[:, :-1] @ beta)
    effects += site_sd * np.sqrt(1 - shrinkage) * rng.standard_normal(effects.shape)
    arrays = (centre + scale * beta[0], scale * beta[1:], scale * effects, scale * site_sd, scale * sigma)
    return Posterior(scaling, Draws(*(np.ascontiguousarray(array, np.float32) for array in arrays))), convergence


def _sample(target: str, data: dict[str, NDArray[np.float64]], seed: int) -> tuple[dict[str, Any], Convergence]:
    """Draws by parameter, with the chains joined, from the first attempt that converges."""
    model = compiled_model().with_data(**data)
    for number, attempt in enumerate(ATTEMPTS, 1):
        with threadpool_limits(1):  # on matrices this small, BLAS threads only fight the chains
            trace = nutpie.sample(
                model,
                chains=CHAINS,
                tune=attempt.tune,
                draws=attempt.draws,
                target_accept=attempt.target_accept,
                seed=seed * len(ATTEMPTS) + number,
                save_warmup=False,
                progress_bar=False,
            )
        chains = {name: trace.posterior[name].to_numpy() for name in ("tau", "site_sd", "sigma", "beta")}
        convergence = _diagnose(chains, int(trace.sample_stats["diverging"].sum()), number)
        if convergence.passed:
            return {name: draws.reshape(-1, *draws.shape[2:]) for name, draws in chains.items()}, convergence
    raise ConvergenceError(
        f"The model for {target} did not converge in {len(ATTEMPTS)} attempts: R-hat {convergence.rhat:.3f} "
        f"(at most {HIGHEST_RHAT}), effective sample size {convergence.ess:.0f} (at least {LOWEST_ESS}), "
        f"{convergence.divergences} divergences (none allowed). Check the plots for wrong values, or add more."
    )


def _diagnose(chains: dict[str, NDArray[np.float64]], divergences: int, attempts: int) -> Convergence:
    series = np.concatenate([np.atleast_3d(draws) for draws in chains.values()], axis=2).transpose(2, 0, 1)
    rhat = np.max([arviz.rhat(draws) for draws in series])
    bulk = [arviz.ess(draws, method="bulk") for draws in series]
    tail = [arviz.ess(draws, method="tail", prob=(0.05, 0.95)) for draws in series]
    return Convergence(float(rhat), float(np.min([bulk, tail])), divergences, attempts)


@cache
def compiled_model() -> Any:
    size = _COEFFICIENTS + 1
    # Without this, PyTensor would also build C code that is never sampled from.
    with pytensor.config.change_flags(cxx=""), pymc.Model() as model:
        # Sufficient statistics of the table [1, predictors, response].
        scatter = pymc.Data("scatter", np.eye(size))
        site_means = pymc.Data("site_means", np.zeros((2, size)))
        site_plots = pymc.Data("site_plots", np.ones(2))
        has_sites = pymc.Data("has_sites", np.ones(1))

        tau = pymc.HalfNormal("tau", _TAU_SCALE, shape=2)
        site_sd = pymc.HalfNormal("site_sd", _SITE_SD_SCALE)
        sigma = pymc.HalfNormal("sigma", _SIGMA_SCALE)
        prior_sd = pt.concatenate([[_INTERCEPT_SD], (tau / np.sqrt(np.bincount(FAMILY)))[FAMILY], [1.0]])

        # tableᵀ V⁻¹ table, for the covariance V of site effects and residuals.
        inflation = 1 + site_plots * has_sites[0] * (site_sd / sigma) ** 2
        gram = (scatter + (site_means.T * (site_plots / inflation)) @ site_means) / sigma**2
        # One factor gives the determinant, the quadratic form (its last entry), and the conditional mean.
        root = pt.linalg.cholesky(np.eye(size) + gram * prior_sd[:, None] * prior_sd)
        diagonal = pt.diagonal(root)
        log_det = pt.log(diagonal[:-1]).sum() + site_plots.sum() * pt.log(sigma) + pt.log(inflation).sum() / 2
        pymc.Potential("likelihood", -log_det - diagonal[-1] ** 2 / 2)

        noise = pymc.Normal("noise", shape=_COEFFICIENTS)
        unit_beta = pt.linalg.solve_triangular(root[:-1, :-1].T, root[-1, :-1] + noise, lower=False)
        pymc.Deterministic("beta", prior_sd[:-1] * unit_beta)
        return nutpie.compile_pymc_model(model, freeze_model=False)
