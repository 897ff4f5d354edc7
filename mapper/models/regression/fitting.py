"""Fit and cross-validate targets on measured plots."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.errors import InputError
from mapper.models.regression.hbm import FEWEST_PLOTS, Convergence, compiled_model, fit_hbm
from mapper.models.regression.posterior import Posterior
from mapper.models.regression.predictors import has_canopy
from mapper.models.validation import Folds, Scores, score
from mapper.progress import Listener, Stage

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TargetFit:
    posterior: Posterior
    plots: int
    convergence: Convergence
    scores: Scores | None
    held_out: NDArray[np.float64]
    """Predicted mean, q05 and q95 of each plot, (3, n); NaN for a plot that was not validated."""


def fit_targets(
    values: Mapping[str, NDArray[np.float64]],
    measured: Measurements,
    sites: NDArray[np.int64],
    folds: Folds | None,
    *,
    seed: int,
    listener: Listener | None,
) -> dict[str, TargetFit]:
    """Plots whose value is NaN are left out. Treeless plots are predicted as 0: they score, but do not fit."""
    usable = {target: ~np.isnan(column) & has_canopy(measured.variables) for target, column in values.items()}
    for target, rows in usable.items():
        if rows.sum() < FEWEST_PLOTS:
            raise InputError(
                f"Only {rows.sum()} plots have both trees in the lidar and a value of {target}; "
                f"the model needs at least {FEWEST_PLOTS}. Add plots."
            )
    tests = {target: _test_sets(target, values[target], rows, folds) for target, rows in usable.items()}
    compiling = Stage(listener, "Compiling", 1, "samplers")
    compiled_model()
    compiling.advance()
    stage = Stage(listener, "Sampling", sum(1 + len(sets) for sets in tests.values()), "fits")
    design = folds.design if folds else ""
    return {t: _fit_target(t, values[t], measured, sites, usable[t], tests[t], design, seed, stage) for t in values}


def _test_sets(
    target: str, values: NDArray[np.float64], usable: NDArray[np.bool_], folds: Folds | None
) -> list[NDArray[np.bool_]]:
    if folds is None:
        return []
    known = ~np.isnan(values)
    tests = [known & (folds.of_plot == fold) for fold in np.unique(folds.of_plot[known])]
    if min((usable & ~test).sum() for test in tests) < FEWEST_PLOTS:
        _log.warning(f"{target} is not validated: a fold would leave under {FEWEST_PLOTS} plots to fit on.")
        return []
    return tests


def _fit_target(
    target: str,
    values: NDArray[np.float64],
    measured: Measurements,
    sites: NDArray[np.int64],
    usable: NDArray[np.bool_],
    tests: list[NDArray[np.bool_]],
    design: str,
    seed: int,
    stage: Stage,
) -> TargetFit:
    def fit(rows: NDArray[np.bool_]) -> tuple[Posterior, Convergence]:
        count = int(sites.max()) + 1
        fitted = fit_hbm(target, measured.variables[rows], values[rows], sites[rows], site_count=count, seed=seed)
        stage.advance()
        return fitted

    posterior, convergence = fit(usable)
    held_out = np.full((3, len(values)), np.nan)
    for test in tests:
        # A site with no plot in the fit has its effect drawn from the population.
        prediction = fit(usable & ~test)[0].predict(measured[test], sites[test], (seed,))
        held_out[:, test] = prediction.mean, prediction.q05, prediction.q95
    scores = score(design, values, held_out) if tests else None
    return TargetFit(posterior, int(usable.sum()), convergence, scores, held_out)
