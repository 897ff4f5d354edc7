"""What a model records of its network, and how that network's outputs become estimates and flags."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from mapper.cells.cutouts import Cutout
from mapper.cells.measurements import Measurements
from mapper.models.calibration import LEAST_ESTIMATE
from mapper.models.network.designs import Design
from mapper.models.network.samples import Footprint, Sample, take_sample
from mapper.models.network.voxels import Run, Voxels, voxelise
from mapper.quality import FULL_COVERAGE, Quality

# A footprint is flagged beyond these shares of the tallest plot, the lowest canopy and the fewest points.
_TALLER, _LOWER, _SPARSER = 1.2, 0.8, 0.5


class Domain(BaseModel):
    """The range of a network's plots, with a margin. Footprints outside it are flagged."""

    model_config = ConfigDict(frozen=True)

    tallest_m: float
    lowest_canopy_m: float
    fewest_points: int
    lowest: tuple[float, ...]
    highest: tuple[float, ...]

    @classmethod
    def of(cls, samples: Sequence[Sample], values: NDArray[np.float64]) -> "Domain":
        deviations, wooded = np.nanstd(values, axis=0), [sample for sample in samples if not sample.is_bare]
        return cls(
            tallest_m=round(_TALLER * max(sample.top_m for sample in samples), 1),
            lowest_canopy_m=round(_LOWER * min(sample.canopy_m for sample in wooded), 2),
            fewest_points=int(_SPARSER * min(sample.points_if_whole for sample in wooded)),
            lowest=(np.nanmin(values, axis=0) - deviations).tolist(),
            highest=(np.nanmax(values, axis=0) + deviations).tolist(),
        )

    def holds(self, sample: Sample) -> bool:
        fits_heights = sample.top_m <= self.tallest_m and sample.canopy_m >= self.lowest_canopy_m
        return fits_heights and sample.points_if_whole >= self.fewest_points


class NetworkCard(BaseModel):
    model_config = ConfigDict(frozen=True)

    design: Design
    footprint: Footprint
    domain: Domain | None
    """None for imported weights, whose plots are unknown."""
    weights_sha256: str = ""

    def estimate(self, cutouts: Iterable[Cutout], run: Run) -> Measurements:
        """Footprints with `estimates` and no variables. Bare and empty ones skip the network."""
        rows: list[tuple[float, float, int, bool]] = []

        def wooded() -> Iterator[Voxels]:
            for cutout in cutouts:
                sample = take_sample(cutout.xyz_mm, cutout.coverage, self.footprint)
                voxels = None
                if sample and not sample.is_bare:
                    voxels = voxelise(sample.points, sample.coverage, self.footprint, self.design)
                    yield from filter(None, [voxels])
                density = len(cutout.xyz_mm) / (math.pi * self.footprint.radius_m**2 * (cutout.coverage or 1))
                rows.append((cutout.coverage, density, self._flags(cutout, sample, voxels), voxels is not None))

        outputs = run(wooded())
        coverage, density, quality, ran = np.array(rows).reshape(-1, 4).T
        quality, ran = quality.astype(np.uint16), ran.astype(np.bool_)
        estimates = np.zeros((len(rows), outputs.shape[1]), np.float32)
        estimates[quality & Quality.NO_DATA.value > 0] = np.nan
        estimates[ran] = np.maximum(outputs, LEAST_ESTIMATE)
        if self.domain:
            beyond = ((estimates < self.domain.lowest) | (estimates > self.domain.highest)).any(axis=1)
            quality[ran & beyond] |= Quality.EXTRAPOLATED.value
        return replace(
            Measurements.given(np.empty((len(rows), 0), np.float32)),
            coverage=coverage.astype(np.float32),
            density_per_m2=density.astype(np.float32),
            quality=quality,
            estimates=estimates,
        )

    def _flags(self, cutout: Cutout, sample: Sample | None, voxels: Voxels | None) -> int:
        flags = cutout.lacks_heights * Quality.NO_GROUND
        if sample is None or not (sample.is_bare or voxels):
            return flags | Quality.NO_DATA
        unlike = sample.is_cut or bool(self.domain and voxels and not self.domain.holds(sample))
        return flags | (cutout.coverage < FULL_COVERAGE) * Quality.PARTIAL_COVERAGE | unlike * Quality.EXTRAPOLATED
