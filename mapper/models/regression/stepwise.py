"""Choose variables as Liu, Li, Li and Lu (2026) do: a screen by correlation, then stepwise regression."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

ENTER_P, REMOVE_P = 0.05, 0.10
VARYING = 3
# Sites often choose near twins, such as H90 and H95, whose slopes no data could tell apart.
_ALIKE = 0.9
# With a few plots and a hundred candidates some model always fits exactly. A search stops well short of that.
_PLOTS_PER_VARIABLE, _FEWEST_PLOTS = 4, 5
# A variable that the chosen ones explain to within this share of its variance adds nothing.
_TOLERANCE = 1e-4


def select(x: NDArray[np.float64], y: NDArray[np.float64]) -> list[int]:
    """The columns of x in the step with the highest adjusted R², in their order of entry. It may be none."""
    count = len(y)
    if count < _FEWEST_PLOTS or not np.ptp(y):
        return []
    varying = np.flatnonzero(np.ptp(x, axis=0) > 0)
    correlation = np.atleast_2d(np.corrcoef(np.column_stack([x[:, varying], y]).T))
    screened = np.flatnonzero(_p_values(correlation[-1, :-1] ** 2, count - 2) < ENTER_P)
    kept = np.r_[screened, -1]
    return varying[screened[_search(correlation[np.ix_(kept, kept)], count)]].tolist()


def select_varying(x: NDArray[np.float64], y: NDArray[np.float64], sites: NDArray[np.int64]) -> list[int]:
    """Search inside each site, and keep the columns that most sites chose: of equals, the earliest in large sites."""
    votes: Counter[int] = Counter()
    merits = np.zeros(x.shape[1])
    for site in np.unique(sites):
        rows = sites == site
        for rank, column in enumerate(select(x[rows], y[rows]), 1):
            votes[column] += 1
            merits[column] += rows.sum() / rank
    kept: list[int] = []
    for column in sorted(votes, key=lambda column: (-votes[column], -merits[column], column)):
        if len(kept) < VARYING and all(abs(np.corrcoef(x[:, column], x[:, other])[0, 1]) < _ALIKE for other in kept):
            kept.append(column)
    return kept


def _search(correlation: NDArray[np.float64], count: int) -> list[int]:
    """The response is the last row and column."""
    chosen: list[int] = []
    steps: dict[frozenset[int], tuple[float, list[int]]] = {}
    while frozenset(chosen) not in steps:
        inverse = np.linalg.inv(correlation[np.ix_(chosen, chosen)])
        slopes = inverse @ correlation[chosen]
        partial = correlation - correlation[:, chosen] @ slopes
        unexplained, freedom = max(partial[-1, -1], 1e-12), count - len(chosen) - 1
        steps[frozenset(chosen)] = unexplained / freedom, list(chosen)
        losses = slopes[:, -1] ** 2 / inverse.diagonal()
        leaving = _p_values(losses / (losses + unexplained), freedom)
        spare = partial.diagonal()[:-1]
        gains = np.where(spare > _TOLERANCE, partial[-1, :-1] ** 2 / spare.clip(_TOLERANCE), 0) / unexplained
        has_room = len(chosen) < max(count // _PLOTS_PER_VARIABLE, 1)
        if chosen and leaving.max() > REMOVE_P:
            chosen.pop(leaving.argmax())
        elif has_room and _p_values(gains.max(initial=0), freedom - 1) < ENTER_P:
            chosen.append(int(gains.argmax()))
    return min(steps.values())[1]


def _p_values(share: NDArray[np.float64] | float, freedom: int) -> NDArray[np.float64]:
    """Of the t test for a variable that explains this share of the variance that the others leave."""
    return 2 * stdtr(freedom, -np.sqrt(freedom * share / np.maximum(1 - share, 1e-15)))
