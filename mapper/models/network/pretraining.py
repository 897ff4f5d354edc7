"""Examples that need no field work: simulated plots, and labels that a sample's own points give."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mapper.grid import MM_PER_M
from mapper.models.network.samples import Footprint, Sample, take_sample
from mapper.models.network.trainer import Examples
from mapper.simulation.forest import TARGETS, grow_forest
from mapper.simulation.scan import scan_tile

PRETRAINED_TARGETS = (*TARGETS, *(f"structure {number}" for number in range(13)))

# Each simulated plot is seen about this often, up to what memory holds with ease.
_VIEWS_PER_PLOT, _MOST_PLOTS = 5, 5000
_PLOTS_PER_FOREST = 50
_FOREST_DIAMETERS = 5
_RETURNS_PER_PULSE = 1.6
_PIXELS_ACROSS = 20
_PERCENTILES = (25, 50, 75, 95)
_LAYERS_M = (2, 10, 20, 30)


def pretraining_examples(
    plots: Examples, unlabelled: Sequence[Sample], simulated_views: int, rng: np.random.Generator
) -> Examples:
    """The unlabelled samples, and simulated plots of the size and density of `plots`, with `PRETRAINED_TARGETS`."""
    fewest, most = np.percentile([sample.points_if_whole for sample in plots.samples], [5, 95])
    count = min(-(-simulated_views // _VIEWS_PER_PLOT), _MOST_PLOTS)
    simulated, truth = simulated_plots(count, plots.footprint, (max(fewest / 2, 200), max(most, 400)), rng)
    samples = [*simulated, *unlabelled]
    truth = np.vstack([truth, np.full((len(unlabelled), len(TARGETS)), np.nan)])
    structure = [structure_labels(sample, plots.footprint) for sample in samples]
    return Examples(samples, np.hstack([truth, structure]), plots.footprint)


def structure_labels(sample: Sample, footprint: Footprint) -> NDArray[np.float64]:
    """Moments of the canopy's top, percentiles of clearance, and the shares of points above some heights."""
    x, y = ((sample.points[:, :2].T / footprint.radius_m + 1) * (_PIXELS_ACROSS / 2)).astype(np.int64)
    above_m = sample.points[:, 3]
    top_m = np.full((_PIXELS_ACROSS + 1) ** 2, -np.inf, np.float32)
    np.maximum.at(top_m, y * (_PIXELS_ACROSS + 1) + x, above_m)
    top_m = top_m[np.isfinite(top_m)]
    ranked_m = np.sort(above_m)
    percentiles_m = ranked_m[np.array(_PERCENTILES) * len(ranked_m) // 100]
    shares = 1 - ranked_m.searchsorted(np.array(_LAYERS_M, np.float32)) / len(ranked_m)
    moments = [top_m.mean(), np.square(top_m).mean(), top_m.std(), above_m.mean(), np.square(above_m).mean()]
    return np.r_[moments, percentiles_m, shares]


def simulated_plots(
    count: int, footprint: Footprint, points: tuple[float, float], rng: np.random.Generator
) -> tuple[list[Sample], NDArray[np.float64]]:
    """Samples with a number of points in the given range, and the true value of each simulated target."""
    radius_m, side_m = footprint.radius_m, _FOREST_DIAMETERS * 2 * footprint.radius_m
    area_m2 = math.pi * radius_m**2
    samples, values = [], []
    for _ in range(-(-count // _PLOTS_PER_FOREST)):
        forest = grow_forest((side_m, side_m), rng)
        pulses_m2 = math.exp(rng.uniform(*np.log(points))) / area_m2 / _RETURNS_PER_PULSE
        xyz_m = scan_tile(forest, np.zeros(2), np.full(2, side_m), pulses_m2, rng).xyz_m
        if footprint.reads_heights:
            xyz_m[:, 2] -= forest.terrain.elevation_m(xyz_m[:, :2])
        x_mm, y_mm, z_mm = (xyz_m.T * MM_PER_M).astype(np.int32, order="C")
        for centre_m in rng.uniform(radius_m, side_m - radius_m, (_PLOTS_PER_FOREST, 2)):
            east, north = (centre_m * MM_PER_M).astype(np.int32)
            near = np.flatnonzero(
                (abs(x_mm - east) <= radius_m * MM_PER_M) & (abs(y_mm - north) <= radius_m * MM_PER_M)
            )
            cut_mm = np.column_stack([x_mm[near] - east, y_mm[near] - north, z_mm[near]])
            cut_mm = cut_mm[np.hypot(cut_mm[:, 0], cut_mm[:, 1]) <= radius_m * MM_PER_M]
            if sample := take_sample(cut_mm, 1.0, footprint):
                trees = np.linalg.norm(forest.xy_m - centre_m, axis=1) <= radius_m
                samples.append(sample)
                values.append([forest.amounts[target][trees].sum() * 10_000 / area_m2 for target in TARGETS])
    return samples, np.reshape(values, (-1, len(TARGETS)))
