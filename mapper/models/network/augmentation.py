"""Random changes to a training sample, in the order and at the rates of Oehmcke et al. (2024)."""

import math
from typing import cast

import numpy as np
from numpy.typing import NDArray

from mapper.kernel import kernel
from mapper.models.network.designs import Design
from mapper.models.network.samples import Footprint, Sample
from mapper.models.network.voxels import Z_UNIT_M, Voxels, voxelise

# In units of the footprint's diameter along x and y, and of Z_UNIT_M along z.
_JITTER, _SHIFT, _COPY_JITTER, _COPY_LIMIT = 0.0025, 0.01, 0.005, 0.015
_ADDED_SHARE = (0.01, 0.2)
# Fresh normal numbers for every point would take longer than voxelising, so jitter is a random run of these.
_NOISE = np.random.default_rng(0).standard_normal((1 << 17, 3), np.float32)


def augmented(sample: Sample, footprint: Footprint, design: Design, rng: np.random.Generator) -> Voxels:
    """The sample has a point inside its footprint."""
    unit_m = np.array([2 * footprint.radius_m, 2 * footprint.radius_m, Z_UNIT_M], np.float32)
    # Rows are in random order already, so a run from a random row is a random draw.
    points = np.roll(sample.points, rng.integers(len(sample.points)), axis=0)
    if rng.random() < 0.1:
        cut_m = rng.uniform(0.05, 0.5)
        points = points[points[:, 2] >= cut_m] - np.array([0, 0, cut_m, 0], np.float32)
    if rng.random() < 0.5:
        points = points[: math.ceil(0.8 * len(points))]
    # A free turn before the crop also stands for turning the hexagon, and one mirror for the two.
    angle, mirror = rng.uniform(0, 2 * math.pi), float(rng.choice([-1.0, 1.0]))
    shift_m = unit_m * rng.uniform(-_SHIFT, _SHIFT, 3) * (rng.random() < 0.5)
    _move(points, _noise(len(points), rng) * (_JITTER * unit_m), angle, mirror, shift_m)
    # The published code also adds random points, but all in a corner that its crop removes, so none are added here.
    if rng.random() < 0.25:
        copies = points[: round(len(points) * rng.uniform(*_ADDED_SHARE))].copy()
        offsets_m = (_noise(len(copies), rng) * _COPY_JITTER).clip(-_COPY_LIMIT, _COPY_LIMIT) * unit_m
        _move(copies, offsets_m, 0.0, 1.0, np.zeros(3))
        points = np.concatenate([copies, points])
    # Only a shift's remainder in voxels of the coarsest level changes anything.
    x, y, z = rng.integers(1 << design.levels - 1, size=3).tolist()
    changed = voxelise(points, sample.coverage, footprint, design, (x, y, z))
    return changed or cast(Voxels, voxelise(sample.points, sample.coverage, footprint, design))


def _noise(count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    first = rng.integers(len(_NOISE) - count)
    return _NOISE[first : first + count]


@kernel
def _move(
    points: NDArray[np.float32],
    jitter_m: NDArray[np.float32],
    angle: float,
    mirror: float,
    shift_m: NDArray[np.float64],
) -> None:
    cos, sin = math.cos(angle), math.sin(angle)
    for i in range(len(points)):
        x, y = (points[i, 0] + jitter_m[i, 0]) * mirror, points[i, 1] + jitter_m[i, 1]
        points[i, 0], points[i, 1] = cos * x - sin * y + shift_m[0], sin * x + cos * y + shift_m[1]
        points[i, 2] += jitter_m[i, 2] + shift_m[2]
        points[i, 3] += jitter_m[i, 2]
