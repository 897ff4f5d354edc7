"""Independence Metropolis-Hastings (Tierney 1994), for the few scale parameters of a mixed model.

Proposals do not depend on the chain's state, so their densities are computed in batches, and need no gradient.
They have heavier tails than the priors, which bounds the weights and so keeps a chain from sticking.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from arviz_stats.base.array import array_stats
from numpy.typing import NDArray

from mapper.errors import ConvergenceError
from mapper.models.regression.options import Schedule

LogDensity = Callable[[NDArray[np.float64]], NDArray[np.float64]]
"""Of a batch of points, (n, parameters). The prior must be about as wide as a standard normal."""

# Vehtari et al. (2021), Bayesian Analysis 16(2).
HIGHEST_RHAT = 1.01
LOWEST_ESS = 400
ATTEMPTS = 4
_FREEDOM = 7
_WARMUP_ROUNDS, _MOST_ROUNDS, _POINTS_PER_PARAMETER = 4, 30, 150
# Weights are flattened until they are worth this share of their number, so that a proposal never collapses.
_USEFUL_SHARE = 0.15


@dataclass(frozen=True)
class Convergence:
    """The worst values over all sampled parameters."""

    rhat: float
    ess: float
    """The lower of the bulk and tail effective sample sizes."""
    attempts: int

    @classmethod
    def of(cls, chains: NDArray[np.float64], attempts: int) -> Convergence:
        series = np.moveaxis(chains, 2, 0)
        with np.errstate(all="ignore"):  # a stuck chain has no variance
            ess = array_stats.ess(series), array_stats.ess(series, method="tail", prob=(0.05, 0.95))
            return cls(float(np.max(array_stats.rhat(series))), float(np.min(ess)), attempts)

    @property
    def passed(self) -> bool:
        return self.rhat <= HIGHEST_RHAT and self.ess >= LOWEST_ESS


@dataclass(frozen=True)
class _Proposal:
    """A multivariate Student's t."""

    centre: NDArray[np.float64]
    root: NDArray[np.floating]

    def draw(
        self, log_density: LogDensity, count: int, rng: np.random.Generator
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Points and their log weights."""
        size = len(self.centre)
        unit = rng.standard_normal((count, size)) / np.sqrt(rng.chisquare(_FREEDOM, (count, 1)) / _FREEDOM)
        points = self.centre + unit @ self.root.T
        return points, log_density(points) + (_FREEDOM + size) / 2 * np.log1p((unit**2).sum(axis=1) / _FREEDOM)

    @classmethod
    def matching(cls, points: NDArray[np.float64], log_weights: NDArray[np.float64]) -> tuple[_Proposal, bool]:
        """Also tells whether the weights could be used as they are."""
        for power in 0.8 ** np.arange(100):
            weights = np.exp(power * (log_weights - log_weights.max()))
            if weights.sum() ** 2 >= _USEFUL_SHARE * len(weights) * (weights @ weights):
                break
        covariance = np.atleast_2d(np.cov(points.T, aweights=weights))
        return cls(np.average(points, axis=0, weights=weights), np.linalg.cholesky(covariance)), power == 1


def sample(
    log_density: LogDensity, parameters: int, schedule: Schedule, rng: np.random.Generator
) -> tuple[NDArray[np.float64], Convergence]:
    """(chains, draws, parameters), from the first attempt that converges. Each retry is three times as long."""
    proposal = _Proposal(np.zeros(parameters), np.eye(parameters))
    for attempt in range(1, ATTEMPTS + 1):
        warmup, length = 3 ** (attempt - 1) * np.array([schedule.warmup, schedule.iterations - schedule.warmup])
        proposal = _warm_up(log_density, proposal, schedule.chains * warmup // _WARMUP_ROUNDS, rng)
        chains = np.array([_chain(*proposal.draw(log_density, length, rng), rng) for _ in range(schedule.chains)])
        chains = chains[:, :: schedule.thin]
        convergence = Convergence.of(chains, attempt)
        if convergence.passed:
            return chains, convergence
    raise ConvergenceError(
        f"the sampler did not converge in {ATTEMPTS} attempts: R-hat {convergence.rhat:.3f} (at most "
        f"{HIGHEST_RHAT}), effective sample size {convergence.ess:.0f} (at least {LOWEST_ESS}). "
        "Check the plots for wrong values, add more, or let fewer slopes vary."
    )


def _warm_up(log_density: LogDensity, proposal: _Proposal, count: int, rng: np.random.Generator) -> _Proposal:
    """Starting from the prior, move the proposal by tempered steps until it has the posterior's moments."""
    settled, count = 0, max(count, _POINTS_PER_PARAMETER * len(proposal.centre))
    for number in range(1, _MOST_ROUNDS + 1):
        proposal, whole = _Proposal.matching(*proposal.draw(log_density, count, rng))
        settled += whole
        if number >= _WARMUP_ROUNDS and settled >= 2:
            break
    return proposal


def _chain(
    points: NDArray[np.float64], log_weights: NDArray[np.float64], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Accept or refuse each point in turn."""
    weights, lucky = log_weights.tolist(), (log_weights + rng.exponential(size=len(points))).tolist()
    states, state = [], 0
    for offer, weight in enumerate(lucky):
        if weight > weights[state]:
            state = offer
        states.append(state)
    return points[states]
