"""Fit one target, in the way of each kind of regression. All that is learnt is learnt here, from the plots given."""

from dataclasses import asdict, dataclass
from itertools import combinations_with_replacement, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import qr

from mapper.cells.variables import TEXTURES
from mapper.errors import InputError
from mapper.models import calibration
from mapper.models.draws import Draws
from mapper.models.folds import Grouping
from mapper.models.links import Link
from mapper.models.regression import stepwise
from mapper.models.regression.forest import grow_forest
from mapper.models.regression.hbm import Prior, fit_hbm
from mapper.models.regression.mixed import Reml
from mapper.models.regression.options import Recipe
from mapper.models.regression.posterior import Posterior, Response, Terms
from mapper.models.regression.predictors import Basis, Predictors, Sources, log_shift
from mapper.models.target import TargetModel

_SKEWED_TEXTURES, _TEXTURE_SHIFT = ("Con", "Var", "Std", "Diss", "Ene"), 0.01
_AXES = 5
# For the variables of structure, the textures, and the products of axes.
_TAU_SCALES = (1.0, 1.0, 0.25)
_SPARE_PLOTS = 4
# A predictor that differs from a mix of the others by less than this share of its deviation is left out.
_ALIASED = 1e-3


@dataclass(frozen=True)
class Fit:
    model: TargetModel
    facts: dict[str, Any]
    """Those of docs/outputs.md that apply to its kind."""


def fit_regression(
    recipe: Recipe,
    target: str,
    variables: NDArray[np.float32],
    values: NDArray[np.float64],
    grouping: Grouping,
    rng: np.random.Generator,
) -> Fit:
    """The plots all have a value, and trees in the lidar."""
    if recipe.kind == "hbm":
        return _shrinkage(recipe, variables, values, grouping.sites, rng)
    if recipe.kind == "rf":
        return _forest(recipe, variables, values, grouping, rng)
    return _classical(recipe, target, variables, values, grouping.sites, rng)


def _shrinkage(
    recipe: Recipe,
    variables: NDArray[np.float32],
    values: NDArray[np.float64],
    sites: NDArray[np.int64],
    rng: np.random.Generator,
) -> Fit:
    sources, names, structure = _families(recipe)
    basis = Basis.learn(variables, values) if recipe.from_lidar else Basis(from_lidar=False)
    predictors = Predictors.learn(variables, basis, sources).curved(variables, structure, _AXES)
    x = predictors.apply(variables)[0]
    scale, damping = basis.terms(variables)
    response = Response.of(values / scale, Link.ROOT, damping)
    terms = Terms(x, response, sites, range(x.shape[1]), ())
    sizes = structure, len(names) - structure, x.shape[1] - len(names)
    families = [(size, scale) for size, scale in zip(sizes, _TAU_SCALES, strict=True) if size]
    draws, convergence = fit_hbm(terms, Prior.shrinking(families, terms.site_columns), recipe.schedule, rng)
    pairs = combinations_with_replacement(range(1, predictors.axes.shape[1] + 1), 2)
    effects = _effects(draws, dict(enumerate([*names, *(f"axis {a} × axis {b}" for a, b in pairs)])))
    facts: dict[str, Any] = {"height_power": round(basis.height_power, 2)} if recipe.from_lidar else {}
    return Fit(
        TargetModel(Posterior(predictors, draws.held_to(values))),
        facts | {"convergence": asdict(convergence), "effects": effects},
    )


def _families(recipe: Recipe) -> tuple[Sources, list[str], int]:
    """The predictors, their names, and how many come before the textures, which are averaged over their layers."""
    textures = sorted(c for c in recipe.variables if recipe.from_lidar and recipe.names[c] in TEXTURES)
    groups = [(recipe.names[c], [c], np.nan) for c in recipe.variables if c not in textures]
    structure = len(groups)
    for statistic, layers in groupby(textures, lambda c: recipe.names[c][:-1]):
        groups.append((statistic, list(layers), _TEXTURE_SHIFT if statistic in _SKEWED_TEXTURES else np.nan))
    names, columns, shifts = zip(*groups, strict=True)
    sizes = [len(group) for group in columns]
    return Sources(np.concatenate(columns), np.repeat(shifts, sizes), np.cumsum([0, *sizes[:-1]])), [*names], structure


def _classical(
    recipe: Recipe,
    target: str,
    variables: NDArray[np.float32],
    values: NDArray[np.float64],
    sites: NDArray[np.int64],
    rng: np.random.Generator,
) -> Fit:
    on_logs = recipe.kind != "linear"

    def standardised(columns: list[int]) -> tuple[Predictors, NDArray[np.float64]]:
        sources = Sources.each(np.array(columns, np.int64), log_shift(variables[:, columns]) if on_logs else None)
        predictors = Predictors.learn(variables, Basis(recipe.from_lidar), sources)
        return predictors, predictors.apply(variables)[0]

    response, candidates = Response.of(values, Link.LOG if on_logs else Link.IDENTITY), list(recipe.variables)
    pool = standardised(candidates)[1]
    fixed = recipe.fixed.get(target)
    if fixed is None:
        fixed = [candidates[i] for i in stepwise.select(pool, response.values)] if on_logs else candidates
    has_sites = recipe.kind in ("mem", "hbm-stepwise") and np.ptp(sites) > 0
    varying = recipe.varying.get(target) if has_sites else ()
    if varying is None:
        varying = [candidates[i] for i in stepwise.select_varying(pool, response.values, sites)]
    fixed, varying = ([c[i] for i in _independent(standardised(list(c))[1])] for c in (fixed, varying))
    if len(values) < len(fixed) + 1 + _SPARE_PLOTS:
        raise InputError(
            f"{len(values)} plots are too few to fit {target} on {len(fixed)} or more variables by least squares. "
            "Name fewer with --variables or --fixed, or use --model hbm."
        )

    columns = list(dict.fromkeys([*fixed, *varying]))
    predictors, x = standardised(columns)
    terms = Terms(x, response, sites, range(len(fixed)), [*map(columns.index, varying)] if has_sites else None)
    reml = Reml.fit(terms.model())
    facts: dict[str, Any] = {"fixed": [recipe.names[c] for c in fixed], "varying": [recipe.names[c] for c in varying]}
    if recipe.kind == "hbm-stepwise":
        draws, convergence = fit_hbm(terms, Prior.around(reml), recipe.schedule, rng)
        facts["convergence"] = asdict(convergence)
    else:
        draws = terms.draws(reml.draw_scales(rng), rng)
    facts["effects"] = _effects(draws, dict(enumerate(facts["fixed"])))
    return Fit(TargetModel(Posterior(predictors, draws.held_to(values))), facts)


def _independent(x: NDArray[np.float64]) -> list[int]:
    """The standardised columns, less those that are constant or that the others determine."""
    triangle, order = qr(x, mode="r", pivoting=True)
    return sorted(order[: np.count_nonzero(np.abs(triangle.diagonal()) > _ALIASED * np.sqrt(len(x)))].tolist())


def _forest(
    recipe: Recipe,
    variables: NDArray[np.float32],
    values: NDArray[np.float64],
    grouping: Grouping,
    rng: np.random.Generator,
) -> Fit:
    predictors = Predictors.learn(variables, Basis(recipe.from_lidar), Sources.each(np.array(recipe.variables)))
    forest, held_out, importance = grow_forest(predictors, variables, values, grouping.inner_folds(rng), rng)
    calibrated = calibration.calibrate(held_out, values, grouping.sites, rng) if values.any() else None
    shares = {recipe.names[c]: round(float(share), 4) for c, share in zip(recipe.variables, importance, strict=True)}
    return Fit(TargetModel(forest=forest, calibration=calibrated), {"importance": shares})


def _effects(draws: Draws, names: dict[int, str]) -> dict[str, list[float]]:
    """The mean and 90% interval of the change, on the link's scale, for one deviation of each predictor."""
    coefficients = draws.coefficients.astype(np.float64)
    return {
        name: np.r_[coefficients[i].mean(), np.quantile(coefficients[i], (0.05, 0.95))].round(5).tolist()
        for i, name in names.items()
    }
