"""What is known about measured footprints, and how far to trust it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from mapper.cells.variables import COLUMN
from mapper.quality import FULL_COVERAGE, TALLEST_CANOPY_M, Quality


class Tally(IntEnum):
    """What is counted in a footprint: pulses before thinning, and else points."""

    USED = 0
    HEIGHTLESS = 1
    PULSES = 2
    WATER = 3
    BUILDING = 4
    OVER_JUMP = 5
    ISOLATED = 6
    THINNED = 7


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
    pulses_per_m2: NDArray[np.float32]
    """Before thinning."""
    counts: NDArray[np.int64]
    """(n, len(Tally))"""

    @classmethod
    def of(
        cls,
        variables: NDArray[np.float32],
        counts: NDArray[np.int64],
        *,
        coverage: NDArray[np.float64],
        area_m2: NDArray[np.float64],
        least_pulses_per_m2: float,
    ) -> "Measurements":
        used, heightless = counts[:, Tally.USED], counts[:, Tally.HEIGHTLESS]
        points = used + heightless
        coverage = np.where(points > 0, coverage, 0)
        scanned_m2 = area_m2 * np.where(coverage > 0, coverage, 1)
        pulses_per_m2 = counts[:, Tally.PULSES] / scanned_m2
        # One stray return leaves a doubtful value. A whole canopy that high leaves none.
        impossible = variables[:, COLUMN["TCHmean"]] > TALLEST_CANOPY_M
        water = 2 * counts[:, Tally.WATER] > used
        # Water returns few pulses, which is no lack of data.
        land = (points > 0) & ~water
        quality = (
            ((used == 0) | impossible) * Quality.NO_DATA
            | (land & (coverage < FULL_COVERAGE)) * Quality.PARTIAL_COVERAGE
            | (heightless > 0) * Quality.NO_GROUND
            | (variables[:, COLUMN["Hmax"]] > TALLEST_CANOPY_M) * Quality.IMPLAUSIBLE_HEIGHT
            | water * Quality.WATER
            | (land & (pulses_per_m2 < least_pulses_per_m2)) * Quality.SPARSE
            | (counts[:, Tally.OVER_JUMP] > 0) * Quality.TERRAIN_JUMP
        )
        columns = coverage.astype(np.float32), (points / scanned_m2).astype(np.float32), quality.astype(np.uint16)
        return cls(variables, *columns, np.empty((len(variables), 0), np.float32), pulses_per_m2.astype("f4"), counts)

    @classmethod
    def given(cls, variables: NDArray[np.float32]) -> "Measurements":
        """Of footprints whose points were not counted, such as plots whose variables come from a table."""
        count = len(variables)
        unknown, clean = np.full(count, np.nan, np.float32), np.zeros(count, np.uint16)
        estimates, counts = np.empty((count, 0), np.float32), np.zeros((count, len(Tally)), np.int64)
        return cls(variables, np.ones(count, np.float32), unknown, clean, estimates, unknown, counts)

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
