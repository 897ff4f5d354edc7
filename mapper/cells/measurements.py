"""What is known about measured footprints, and how far to trust it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from mapper.cells.variables import COLUMN
from mapper.quality import FULL_COVERAGE, TALLEST_CANOPY_M, Quality


@dataclass(frozen=True)
class Measurements:
    """One row for each footprint."""

    variables: NDArray[np.float32]
    """(n, len(NAMES))"""
    coverage: NDArray[np.float32]
    density_per_m2: NDArray[np.float32]
    """Points over the scanned part of the area."""
    quality: NDArray[np.uint16]
    estimates: NDArray[np.float32]
    """(n, targets) from a network, before calibration. Without a network it has no columns."""

    @classmethod
    def of(
        cls,
        variables: NDArray[np.float32],
        counts: NDArray[np.int64],
        *,
        coverage: NDArray[np.float64],
        area_m2: NDArray[np.float64],
    ) -> "Measurements":
        """`counts` holds the numbers of points with and without a height, (n, 2)."""
        points = counts.sum(axis=1)
        coverage = np.where(points > 0, coverage, 0)
        # One stray return leaves a doubtful value. A whole canopy that high leaves none.
        impossible = variables[:, COLUMN["TCHmean"]] > TALLEST_CANOPY_M
        quality = (
            ((counts[:, 0] == 0) | impossible) * Quality.NO_DATA
            | ((points > 0) & (coverage < FULL_COVERAGE)) * Quality.PARTIAL_COVERAGE
            | (counts[:, 1] > 0) * Quality.NO_GROUND
            | (variables[:, COLUMN["Hmax"]] > TALLEST_CANOPY_M) * Quality.IMPLAUSIBLE_HEIGHT
        )
        density = points / (area_m2 * np.where(coverage > 0, coverage, 1))
        columns = coverage.astype(np.float32), density.astype(np.float32), quality.astype(np.uint16)
        return cls(variables, *columns, np.empty((len(variables), 0), np.float32))

    @classmethod
    def given(cls, variables: NDArray[np.float32]) -> "Measurements":
        """Of plots whose variables come from a table."""
        count = len(variables)
        unknown, clean = np.full(count, np.nan, np.float32), np.zeros(count, np.uint16)
        return cls(variables, np.ones(count, np.float32), unknown, clean, np.empty((count, 0), np.float32))

    @classmethod
    def join(cls, parts: Sequence["Measurements"]) -> "Measurements":
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls)))

    def __getitem__(self, rows: NDArray[np.bool_]) -> "Measurements":
        return Measurements(*(getattr(self, f.name)[rows] for f in fields(self)))

    def weights(self, cells: int) -> NDArray[np.float32]:
        """(cells, footprints of a cell). A cell's value is that of its scanned part; with none, its weights are NaN."""
        weights = np.maximum(self.coverage, 1e-6) * ~self.flagged(Quality.NO_DATA)
        weights = weights.reshape(cells, len(weights) // max(cells, 1))
        total = weights.sum(axis=1, keepdims=True)
        return weights / np.where(total > 0, total, np.nan)

    def flagged(self, flag: Quality) -> NDArray[np.bool_]:
        return self.quality & flag.value > 0
