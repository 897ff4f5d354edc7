"""Fit and cross-validate a regression on measured plots, with its folds side by side."""

import logging
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from mapper.cells.measurements import Measurements
from mapper.errors import ConvergenceError, InputError
from mapper.models.calibration import FEWEST_PLOTS
from mapper.models.folds import Folds, Grouping
from mapper.models.regression.methods import Fit, fit_regression
from mapper.models.regression.options import Recipe
from mapper.models.regression.predictors import has_canopy
from mapper.models.target import TargetFit
from mapper.progress import Listener, Stage

_WHOLE = -2
_log = logging.getLogger(__name__)


def fit_targets(
    recipe: Recipe,
    values: Mapping[str, NDArray[np.float64]],
    measured: Measurements,
    grouping: Grouping,
    folds: Folds,
    *,
    seed: int,
    cores: int,
    listener: Listener | None,
) -> dict[str, TargetFit]:
    """Plots whose value is NaN are left out. Treeless plots are predicted as 0: they score, but do not fit."""
    targets = [_Target(recipe, name, column, measured, grouping, folds, seed) for name, column in values.items()]
    tasks = [(target, fold) for target in targets for fold in target.planned_fits()]
    stage = Stage(listener, f"Fitting {recipe.kind}", len(tasks), "fits")
    held_out = {name: np.full((3, len(column)), np.nan) for name, column in values.items()}
    chosen: dict[str, Counter[str]] = {name: Counter() for name in values}
    whole = {}
    # The work is in LAPACK and scikit-learn's trees, which release the GIL. BLAS threads would only fight these.
    with threadpool_limits(1), ThreadPoolExecutor(cores) as pool:
        results = pool.map(_Target.run, *zip(*tasks, strict=True))
        for (target, fold), (fit, found) in zip(tasks, stage.counting(results), strict=True):
            held_out[target.name][:, target.test_plots(fold)] = found
            if fold == _WHOLE:
                whole[target.name] = fit
            else:
                chosen[target.name].update({*fit.facts.get("fixed", ()), *fit.facts.get("varying", ())})

    def facts(target: _Target) -> dict[str, Any]:
        counts = {"folds_choosing": dict(sorted(chosen[target.name].items()))} if chosen[target.name] else {}
        return {"plots": int(target.training_plots(_WHOLE).sum())} | whole[target.name].facts | counts

    return {t.name: TargetFit(whole[t.name].model, facts(t), held_out[t.name]) for t in targets}


@dataclass(frozen=True)
class _Target:
    recipe: Recipe
    name: str
    values: NDArray[np.float64]
    measured: Measurements
    grouping: Grouping
    folds: Folds
    seed: int

    def test_plots(self, fold: int) -> NDArray[np.bool_]:
        """The saved model has none, unless the user has set plots aside."""
        held = self.folds.set_aside if fold == _WHOLE else self.folds.of_plot == fold
        return held & ~np.isnan(self.values)

    def training_plots(self, fold: int) -> NDArray[np.bool_]:
        wooded = has_canopy(self.measured.variables) if self.recipe.from_lidar else True
        return ~np.isnan(self.values) & wooded & ~self.test_plots(fold)

    def planned_fits(self) -> list[int]:
        rows = self.training_plots(_WHOLE)
        if rows.sum() < FEWEST_PLOTS:
            trees = "both trees in the lidar and " if self.recipe.from_lidar else ""
            raise InputError(
                f"Only {rows.sum()} plots to fit on have {trees}a value of {self.name}; "
                f"the model needs at least {FEWEST_PLOTS}. Add plots."
            )
        if not np.ptp(self.values[rows]):
            raise InputError(
                f"{self.name} does not vary between the plots, so there is nothing to fit. Check its column."
            )
        numbers = [fold for fold in self.folds.rotated if self.test_plots(fold).any()]
        if any((rows & (self.folds.of_plot != fold)).sum() < FEWEST_PLOTS for fold in numbers):
            _log.warning(f"{self.name} is not validated: a fold would leave under {FEWEST_PLOTS} plots to fit on.")
            numbers = []
        return [_WHOLE, *numbers]

    def run(self, fold: int) -> tuple[Fit, NDArray[np.float64]]:
        """A fit, and its predictions for the plots that it left out."""
        rows, test = self.training_plots(fold), self.test_plots(fold)
        plots = self.measured.variables[rows], self.values[rows], self.grouping[rows]
        try:
            fit = fit_regression(self.recipe, self.name, *plots, np.random.default_rng([self.seed, fold - _WHOLE]))
        except ConvergenceError as error:
            where = "" if fold == _WHOLE else f" without fold {fold + 1}"
            raise ConvergenceError(f"For {self.name}{where}, {error}") from error
        # A site with no plot in the fit has its effects drawn from the population.
        return fit, fit.model.predict(self.measured[test], 0, self.grouping.sites[test], self.seed).interval
