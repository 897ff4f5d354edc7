"""Fit and cross-validate one target on measured plots."""

import logging
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.errors import InputError
from mapper.models.regression.hbm import FEWEST_PLOTS, Convergence, fit_hbm
from mapper.models.regression.posterior import Posterior
from mapper.models.regression.predictors import has_canopy
from mapper.models.validation import Folds, Scores, score
from mapper.progress import Stage

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TargetFit:
    posterior: Posterior
    plots: int
    convergence: Convergence
    scores: Scores | None
    held_out: NDArray[np.float64]
    """Predicted mean, q05 and q95 of each plot, (3, n); NaN for a plot that was not validated."""


def fit_target(
    target: str,
    values: NDArray[np.float64],
    measured: Measurements,
    sites: NDArray[np.int64],
    folds: Folds | None,
    *,
    seed: int,
    stage: Stage,
) -> TargetFit:
    """Plots whose value is NaN are left out. Treeless plots are predicted as 0: they score, but do not fit."""
    known = ~np.isnan(values)
    usable = known & has_canopy(measured.variables)
    if usable.sum() < FEWEST_PLOTS:
        raise InputError(
            f"Only {usable.sum()} plots have both trees in the lidar and a value of {target}; "
            f"the model needs at least {FEWEST_PLOTS}. Add plots."
        )

    def fit(rows: NDArray[np.bool_]) -> tuple[Posterior, Convergence]:
        count = int(sites.max()) + 1
        fitted = fit_hbm(target, measured.variables[rows], values[rows], sites[rows], site_count=count, seed=seed)
        stage.advance()
        return fitted

    posterior, convergence = fit(usable)
    held_out, scores = np.full((3, len(values)), np.nan), None
    if folds:
        tests = [known & (folds.of_plot == fold) for fold in np.unique(folds.of_plot[known])]
        if min((usable & ~test).sum() for test in tests) < FEWEST_PLOTS:
            _log.warning(f"{target} is not validated: a fold would leave under {FEWEST_PLOTS} plots to fit on.")
        else:
            for test in tests:
                # A site with no plot in the fit has its effect drawn from the population.
                prediction = fit(usable & ~test)[0].predict(measured[test], sites[test], (seed,))
                held_out[:, test] = prediction.mean, prediction.q05, prediction.q95
            scores = score(folds.design, values[known], held_out[:, known])
    return TargetFit(posterior, int(usable.sum()), convergence, scores, held_out)
