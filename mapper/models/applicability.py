"""The area of applicability: Meyer and Pebesma (2021), Methods in Ecology and Evolution 12(9):1620.

A stand is outside it if it lies further from the nearest plot, in standardised variables, than the plots do from
those of other sites. The variables are those of structure, unweighted, so that one test serves every model and target.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mapper.cells.variables import COLUMN, MOMENTS, REGULAR
from mapper.models.regression.predictors import has_canopy

_COLUMNS = [COLUMN[name] for name in REGULAR + MOMENTS]
# Bounds the cost of a cell. The limit is found with the same plots, so it widens to match.
_MOST_PLOTS = 512
_ROWS_AT_ONCE = 256
# Where every plot is a closed stand, a slightly open one is not many deviations away.
_LEAST_DEVIATION = 0.02


@dataclass(frozen=True)
class Applicability:
    centre: NDArray[np.float32]
    deviation: NDArray[np.float32]
    plots: NDArray[np.float32]
    """Standardised, (plots, variables)."""
    limit: float

    @classmethod
    def learn(cls, variables: NDArray[np.float32], units: NDArray[np.int64]) -> Applicability | None:
        """`units` are the groups of plots that validation holds out together. None if too few have heights."""
        wooded = has_canopy(variables)
        if len(np.unique(groups := units[wooded])) < 2:
            return None
        raw = np.nan_to_num(variables[wooded][:, _COLUMNS])
        found = cls(raw.mean(axis=0), np.maximum(raw.std(axis=0), np.float32(_LEAST_DEVIATION)), raw[:0], 0)
        standard = found._standardise(variables[wooded])
        kept = _spread_out(standard)
        distances = np.array(
            [
                np.linalg.norm(standard[kept[groups[kept] != group]] - plot, axis=1).min(initial=np.inf)
                for plot, group in zip(standard, groups, strict=True)
            ]
        )
        distances = distances[np.isfinite(distances)]
        lower, upper = np.quantile(distances, (0.25, 0.75))
        return replace(found, plots=standard[kept], limit=float(min(upper + 1.5 * (upper - lower), distances.max())))

    def with_plots(self, variables: NDArray[np.float32]) -> Applicability:
        plots = np.vstack([self.plots, self._standardise(variables[has_canopy(variables)])])
        return replace(self, plots=plots[_spread_out(plots)])

    def excludes(self, variables: NDArray[np.float32]) -> NDArray[np.bool_]:
        """A footprint with no canopy is predicted as 0, and so is never outside."""
        standard, nearest = self._standardise(variables), np.empty(len(variables), np.float32)
        # |x − p|² = |x|² + (|p|² − 2 x·p), of which one matrix product gives the second term.
        terms = np.vstack([-2 * self.plots.T, np.square(self.plots).sum(axis=1)])
        for first in range(0, len(standard), _ROWS_AT_ONCE):
            rows = np.insert(standard[first : first + _ROWS_AT_ONCE], len(_COLUMNS), 1, axis=1)
            nearest[first : first + len(rows)] = (rows @ terms).min(axis=1)
        return has_canopy(variables) & (nearest + np.einsum("ij,ij->i", standard, standard) > self.limit**2)

    def _standardise(self, variables: NDArray[np.float32]) -> NDArray[np.float32]:
        return (np.nan_to_num(variables[:, _COLUMNS], copy=False) - self.centre) / self.deviation


def _spread_out(plots: NDArray[np.float32]) -> NDArray[np.int64]:
    """All the rows, or the most that are allowed, each the furthest from those before it."""
    if len(plots) <= _MOST_PLOTS:
        return np.arange(len(plots))
    kept, distances = [0], np.full(len(plots), np.inf)
    while len(kept) < _MOST_PLOTS:
        distances = np.minimum(distances, np.linalg.norm(plots - plots[kept[-1]], axis=1))
        kept.append(int(distances.argmax()))
    return np.array(kept)
