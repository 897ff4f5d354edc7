"""Restricted maximum likelihood for the mixed model. With no site effects, this is least squares."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from mapper.models.prediction import KEPT_DRAWS
from mapper.models.regression.likelihood import MixedModel, Scales

# In units of σ. On standardised predictors this is flat to six digits.
_FLAT_SD = 1e3
_STEP = 1e-5
_LEAST_MISFIT = 1e-6


@dataclass(frozen=True)
class Reml:
    model: MixedModel
    relative_root: NDArray[np.float64]
    """Λ / σ"""
    misfit: float
    """The penalised sum of squared residuals."""

    @classmethod
    def fit(cls, model: MixedModel) -> Reml:
        """Minimise the profiled criterion of Bates et al. (2015), Journal of Statistical Software 67(1)."""
        q = len(model.site_grams)
        lower, freedom = np.tril_indices(q), _freedom(model)

        def criterion(entries: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            """Its gradient is by central differences, in one batch."""
            steps = _STEP * np.eye(len(entries))
            roots = np.zeros((1 + 2 * len(entries), q, q))
            roots[:, *lower] = np.vstack([entries, entries + steps, entries - steps])
            factors = model.factor(_scales(model, roots, np.ones(len(roots))))
            values = factors.log_determinant + freedom * np.log(factors.misfit.clip(_LEAST_MISFIT))
            return values[0], np.subtract(*np.split(values[1:], 2)) / (2 * _STEP)

        root = np.eye(q)
        if q:
            limits = [(-_FLAT_SD, _FLAT_SD)] * len(lower[0])
            options = {"ftol": 1e-12}
            root[lower] = minimize(
                criterion, root[lower], method="L-BFGS-B", jac=True, bounds=limits, options=options
            ).x
        misfit = model.factor(_scales(model, root[None], np.ones(1))).misfit[0]
        return cls(model, root, max(float(misfit), _LEAST_MISFIT))

    @property
    def sigma(self) -> float:
        return float(np.sqrt(self.misfit / _freedom(self.model)))

    @property
    def site_sd(self) -> NDArray[np.float64]:
        return self.sigma * np.linalg.norm(self.relative_root, axis=1)

    @property
    def coefficients(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The estimates and their standard errors."""
        return self.model.estimate(_scales(self.model, self.relative_root[None], np.array([self.sigma])))

    def draw_scales(self, rng: np.random.Generator) -> Scales:
        """σ from its χ² distribution, which makes intervals those of Student's t. Λ / σ is taken as known."""
        sigma = np.sqrt(self.misfit / rng.chisquare(_freedom(self.model), KEPT_DRAWS))
        return _scales(self.model, self.relative_root[None], sigma)


def _freedom(model: MixedModel) -> int:
    return model.plots - (len(model.gram) - 1)


def _scales(model: MixedModel, relative_roots: NDArray[np.float64], sigma: NDArray[np.float64]) -> Scales:
    return Scales(np.outer(sigma, np.full(len(model.gram) - 1, _FLAT_SD)), relative_roots * sigma[:, None, None], sigma)
