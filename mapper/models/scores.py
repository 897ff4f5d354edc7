"""The scores of held-out predictions: overall, by group, and of one model against another."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Groups = dict[str, NDArray[np.bool_]]
"""The plots of each named group."""

RESAMPLES = 2000
_CLASSES = 5
_ROUND_STEPS = (1, 2, 2.5, 5, 10)


@dataclass(frozen=True)
class Scores:
    plots: int
    r2: float | None
    """None if the observed values are all equal."""
    rmse: float
    relative_rmse: float | None
    """As a share of the mean observed value, if that is not 0."""
    mape: float | None
    """The mean absolute error as a share of each observed value, over those that are not 0."""
    bias: float
    """Mean of predicted minus observed."""
    relative_bias: float | None
    coverage: float | None
    """Share of the observed values inside their 90% intervals; None without intervals."""


def score(observed: NDArray[np.float64], held_out: NDArray[np.float64]) -> Scores | None:
    """`held_out` holds the predicted mean, q05 and q95 of each plot, (3, n).

    Plots that lack a value or a prediction are left out. None if all do.
    """
    known = ~np.isnan(observed + held_out[0])
    if not known.any():
        return None
    observed, (predicted, q05, q95) = observed[known], held_out[:, known]
    errors, mean, stocked = predicted - observed, float(observed.mean()), observed > 0
    rmse, bias = float(np.sqrt(np.mean(errors**2))), float(errors.mean())
    return Scores(
        plots=len(observed),
        r2=float(1 - rmse**2 / observed.var()) if np.ptp(observed) else None,
        rmse=rmse,
        relative_rmse=rmse / mean if mean else None,
        mape=float(np.mean(np.abs(errors[stocked]) / observed[stocked])) if mean else None,
        bias=bias,
        relative_bias=bias / mean if mean else None,
        coverage=None if np.isnan(q05).any() else float(np.mean((q05 <= observed) & (observed <= q95))),
    )


def by_label(labels: Sequence[str]) -> Groups:
    names, numbers = np.unique(labels, return_inverse=True)
    return {name or "blank": numbers == number for number, name in enumerate(names.tolist())}


def by_class(values: NDArray[np.float64]) -> Groups:
    """About five classes with round edges. A few extreme values join the end classes.

    >>> list(by_class(np.arange(450.0)))
    ['under 100', '100 to 200', '200 to 300', '300 to 400', '400 and over']
    """
    known = values[~np.isnan(values)]
    if len(np.unique(known)) <= _CLASSES:
        groups = {f"{value:g}": values == value for value in np.unique(known)}
    else:
        low, high = np.quantile(known, (0.02, 0.98))
        width = (high - low or np.ptp(known)) / (_CLASSES + 1)
        power = 10 ** np.floor(np.log10(width))
        step = power * next(step for step in _ROUND_STEPS if step * power >= width * (1 - 1e-9))
        first = np.floor(low / step) + 1
        edges = (step * np.arange(first, max(np.ceil(high / step), first + 1))).round(12)
        names = [f"under {edges[0]:g}", *(f"{a:g} to {b:g}" for a, b in pairwise(edges)), f"{edges[-1]:g} and over"]
        groups = {name: (np.digitize(values, edges) == i) & ~np.isnan(values) for i, name in enumerate(names)}
    return groups | {"blank": np.isnan(values)} if len(known) < len(values) else groups


def resampled_rmse(errors: NDArray[np.float64], units: NDArray[np.int64], seed: int) -> NDArray[np.float64]:
    """The RMSE of each of (runs, plots) errors, over `RESAMPLES` bootstrap samples of whole units.

    The same units and seed give the same samples, so that differences between models are paired.
    """
    units = np.unique(units, return_inverse=True)[1]
    sums = np.array([np.bincount(units, weights) for weights in (np.ones(len(units)), *errors**2)])
    rng, count = np.random.default_rng(seed), sums.shape[1]
    totals = np.array([sums @ np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(RESAMPLES)])
    return np.sqrt(totals[:, 1:] / totals[:, :1]).T
