"""What is known about measured footprints, and how far to trust it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from mapper.cells.variables import COLUMN
from mapper.quality import FULL_COVERAGE, TALLEST_CANOPY_M, Quality

# More isolated points than this for each other one are a cloud, or crowns whose heights are in feet.
_MOST_ISOLATED = 0.25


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
    dry_share: NDArray[np.float32]
    """Of the area that the variables stand for: below 1 where water lies between its sparse returns."""

    @classmethod
    def of(
        cls,
        variables: NDArray[np.float32],
        counts: NDArray[np.int64],
        *,
        coverage: NDArray[np.float64],
        area_m2: NDArray[np.float64],
        dry_share: NDArray[np.float64],
        least_pulses_per_m2: float,
    ) -> Measurements:
        used, heightless = counts[:, Tally.USED], counts[:, Tally.HEIGHTLESS]
        points = used + heightless
        coverage = np.where(points > 0, coverage, 0)
        scanned_m2 = area_m2 * np.where(coverage > 0, coverage, 1)
        pulses_per_m2 = counts[:, Tally.PULSES] / scanned_m2
        # One stray return leaves a doubtful value. A whole canopy that high leaves none.
        impossible = variables[:, COLUMN["TCHmean"]] > TALLEST_CANOPY_M
        noisy = counts[:, Tally.ISOLATED] > _MOST_ISOLATED * (points + counts[:, Tally.THINNED])
        water = 2 * counts[:, Tally.WATER] > used
        # Water returns few pulses, which is no lack of data.
        land = (points > 0) & ~water
        quality = (
            ((used == 0) | impossible) * Quality.NO_DATA
            | (land & (coverage < FULL_COVERAGE)) * Quality.PARTIAL_COVERAGE
            | (heightless > 0) * Quality.NO_GROUND
            | ((variables[:, COLUMN["Hmax"]] > TALLEST_CANOPY_M) | noisy) * Quality.IMPLAUSIBLE_HEIGHT
            | water * Quality.WATER
            | (land & (pulses_per_m2 < least_pulses_per_m2)) * Quality.SPARSE
            | (counts[:, Tally.OVER_JUMP] > 0) * Quality.TERRAIN_JUMP
        )
        return cls(
            variables=variables,
            coverage=coverage.astype(np.float32),
            density_per_m2=(points / scanned_m2).astype(np.float32),
            quality=quality.astype(np.uint16),
            estimates=np.empty((len(variables), 0), np.float32),
            pulses_per_m2=pulses_per_m2.astype(np.float32),
            counts=counts,
            dry_share=dry_share.astype(np.float32),
        )

    @classmethod
    def given(cls, variables: NDArray[np.float32]) -> Measurements:
        """Of footprints whose points were not counted, such as plots whose variables come from a table."""
        count = len(variables)
        unknown, clean = np.full(count, np.nan, np.float32), np.zeros(count, np.uint16)
        estimates, counts = np.empty((count, 0), np.float32), np.zeros((count, len(Tally)), np.int64)
        whole = np.ones(count, np.float32)
        return cls(variables, whole, unknown, clean, estimates, unknown, counts, whole)

    @classmethod
    def join(cls, parts: Sequence[Measurements]) -> Measurements:
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls)))

    def __getitem__(self, rows: NDArray[np.bool_]) -> Measurements:
        return Measurements(*(getattr(self, f.name)[rows] for f in fields(self)))

    def weights(self, cells: int) -> NDArray[np.float32]:
        """(cells, footprints of a cell). A cell's value is that of its scanned part; with none, its weights are NaN."""
        weights = np.maximum(self.coverage, 1e-6) * ~self.flagged(Quality.NO_DATA)
        weights = weights.reshape(cells, len(weights) // max(cells, 1))
        total = weights.sum(axis=1, keepdims=True)
        return weights * self.dry_share.reshape(weights.shape) / np.where(total > 0, total, np.nan)

    def flagged(self, flag: Quality) -> NDArray[np.bool_]:
        return self.quality & flag.value > 0
