"""Folds for cross-validation, and the scores of held-out predictions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.errors import InputError

MOST_FOLDS = 10
NETWORK_FOLDS = 4
# With fewer, a fold would be fitted on one site and could not know that sites differ.
_FEWEST_SITES_TO_HOLD_OUT = 3


@dataclass(frozen=True)
class Folds:
    design: str
    of_plot: NDArray[np.int64]


@dataclass(frozen=True)
class Scores:
    design: str
    r2: float | None
    """None if the observed values are all equal."""
    rmse: float
    bias: float
    """Mean of predicted minus observed."""
    coverage: float | None
    """Share of the observed values inside their 90% intervals; None without intervals."""


def make_folds(cv: str | int, sites: NDArray[np.int64], places: NDArray[np.int64], seed: int) -> Folds | None:
    """`sites` and `places` number each plot's site and location from 0. Plots at one place stay together."""
    cv, site_count = str(cv).lower(), int(sites.max()) + 1
    if cv == "none":
        return None
    if cv == "loo":
        return Folds("one plot left out at a time", places)
    if cv == "site":
        if site_count == 1:
            raise InputError("--cv site needs plots at two or more sites. Use --cv loo, or a number of folds.")
        return Folds("one site left out at a time", sites)
    if cv == "auto" and site_count >= _FEWEST_SITES_TO_HOLD_OUT:
        return _deal(sites, MOST_FOLDS, "whole sites", seed)
    if cv == "auto" or (cv.isdecimal() and int(cv) >= 2):
        return _deal(places, MOST_FOLDS if cv == "auto" else int(cv), "random plots", seed)
    raise InputError(f"--cv must be auto, site, loo, none or a number of folds from 2, not {cv!r}.")


def network_folds(
    cv: str | int, sites: NDArray[np.int64], places: NDArray[np.int64], seed: int
) -> tuple[Folds | None, NDArray[np.int64]]:
    """Fewer folds, of whole sites wherever there are enough, and the groups that choosing an epoch keeps whole."""
    cv, site_count = str(cv).lower(), int(sites.max()) + 1
    if cv == "auto":
        cv = str(NETWORK_FOLDS if site_count < _FEWEST_SITES_TO_HOLD_OUT else min(NETWORK_FOLDS, site_count))
    folds = make_folds(cv, sites, places, seed)
    if site_count < _FEWEST_SITES_TO_HOLD_OUT:
        return folds, places
    if cv == "loo" or (cv.isdecimal() and int(cv) > site_count):
        raise InputError(
            f"A network's folds keep sites whole, and these plots have {site_count} sites. "
            f"Use --cv site, or at most {site_count} folds."
        )
    return _deal(sites, int(cv), "whole sites", seed) if cv.isdecimal() else folds, sites


def _deal(groups: NDArray[np.int64], most: int, what: str, seed: int) -> Folds:
    """Give the groups, largest first, each to the fold with the fewest plots."""
    sizes = np.bincount(groups)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    load, fold_of_group = np.zeros(min(most, len(sizes))), np.zeros(len(sizes), np.int64)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold_of_group[group] = load.argmin()
        load[fold_of_group[group]] += sizes[group]
    return Folds(f"{len(load)} folds of {what}", fold_of_group[groups])


def score(design: str, observed: NDArray[np.float64], held_out: NDArray[np.float64]) -> Scores:
    """`held_out` holds the predicted mean, q05 and q95 of each plot, (3, n).

    Plots that lack a value or a prediction are left out.
    """
    known = ~np.isnan(observed + held_out[0])
    observed, (predicted, q05, q95) = observed[known], held_out[:, known]
    errors = predicted - observed
    return Scores(
        design,
        r2=float(1 - np.mean(errors**2) / observed.var()) if np.ptp(observed) else None,
        rmse=float(np.sqrt(np.mean(errors**2))),
        bias=float(errors.mean()),
        coverage=None if np.isnan(q05).any() else float(np.mean((q05 <= observed) & (observed <= q95))),
    )
