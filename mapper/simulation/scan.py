"""Vertical laser pulses through the crowns of a simulated forest, with occlusion and multiple returns."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.kernel import kernel
from mapper.simulation.forest import Forest

MOST_RETURNS = 4
_MOST_HITS = 16
_FREE_PATH_M = 1.6
# A scanner cannot tell apart echoes closer than this, nor detect a pulse weaker than this share.
_DEAD_ZONE_M, _WEAKEST = 1.5, 0.25
_RANGE_ERROR_M = 0.03


@dataclass(frozen=True)
class Scan:
    """One row for each return, pulse after pulse along the scan lines."""

    xyz_m: NDArray[np.float64]
    pulse: NDArray[np.int64]
    return_number: NDArray[np.uint8]
    returns: NDArray[np.uint8]
    is_ground: NDArray[np.bool_]


def scan_tile(
    forest: Forest,
    corner_m: NDArray[np.float64],
    size_m: NDArray[np.float64],
    pulses_m2: float,
    rng: np.random.Generator,
) -> Scan:
    columns, rows = np.maximum(np.rint(size_m * math.sqrt(pulses_m2)), 1).astype(int)
    step_m = size_m / (columns, rows)
    lattice = np.indices((rows, columns))[::-1].transpose(1, 2, 0)
    xy_m = corner_m + (lattice + rng.random(lattice.shape)) * step_m
    ground_m = forest.terrain.elevation_m(xy_m.reshape(-1, 2))

    reach_m = forest.crown_radius_m[:, None]
    near = ((forest.xy_m + reach_m > corner_m) & (forest.xy_m - reach_m < corner_m + size_m)).all(axis=1)
    top_m = forest.terrain.elevation_m(forest.xy_m[near]) + forest.height_m[near]
    crowns = np.column_stack(
        [forest.xy_m[near], top_m, forest.crown_radius_m[near], forest.crown_length_m[near], forest.is_conifer[near]]
    )
    hits_m = np.full((rows * columns, _MOST_HITS), -np.inf, np.float32)
    _hit_crowns(xy_m, corner_m, step_m, crowns, hits_m, rng)
    hits_m.sort(axis=1)
    echoes_m = np.full((rows * columns, MOST_RETURNS), np.nan)
    _echo(hits_m, ground_m, echoes_m, rng)

    pulse, order = np.nonzero(~np.isnan(echoes_m))
    z_m = echoes_m[pulse, order]
    xyz_m = np.column_stack([xy_m.reshape(-1, 2)[pulse], z_m + rng.normal(0, _RANGE_ERROR_M, len(z_m))])
    returns = np.bincount(pulse)[pulse].astype(np.uint8)
    return Scan(xyz_m, pulse, (order + 1).astype(np.uint8), returns, z_m == ground_m[pulse])


@kernel
def _hit_crowns(
    xy_m: NDArray[np.float64],
    corner_m: NDArray[np.float64],
    step_m: NDArray[np.float64],
    crowns: NDArray[np.float64],
    hits_m: NDArray[np.float32],
    rng: np.random.Generator,
) -> None:
    """Record the elevations at which each pulse would meet foliage, in cones and ellipsoids."""
    rows, columns, _ = xy_m.shape
    counts = np.zeros(len(hits_m), np.int64)
    for x, y, top, radius, length, is_conifer in crowns:
        west, east = (x - radius - corner_m[0]) / step_m[0], (x + radius - corner_m[0]) / step_m[0]
        south, north = (y - radius - corner_m[1]) / step_m[1], (y + radius - corner_m[1]) / step_m[1]
        for row in range(max(int(south), 0), min(int(north) + 1, rows)):
            for column in range(max(int(west), 0), min(int(east) + 1, columns)):
                off_axis = math.hypot(xy_m[row, column, 0] - x, xy_m[row, column, 1] - y) / radius
                if off_axis >= 1:
                    continue
                if is_conifer:
                    z, bottom = top - length * off_axis, top - length
                else:
                    half = length / 2 * math.sqrt(1 - off_axis**2)
                    z, bottom = top - length / 2 + half, top - length / 2 - half
                pulse = row * columns + column
                for _ in range(MOST_RETURNS):
                    z -= rng.exponential(_FREE_PATH_M)
                    if z > bottom and counts[pulse] < _MOST_HITS:
                        hits_m[pulse, counts[pulse]] = z
                        counts[pulse] += 1


@kernel
def _echo(
    hits_m: NDArray[np.float32], ground_m: NDArray[np.float64], echoes_m: NDArray[np.float64], rng: np.random.Generator
) -> None:
    """Follow each pulse down its hits, which are in ascending order. Each takes a share of its energy."""
    for pulse in range(len(hits_m)):
        energy, count, previous = 1.0, 0, math.inf
        for k in range(_MOST_HITS - 1, -1, -1):
            z = hits_m[pulse, k]
            if z <= ground_m[pulse] or energy < _WEAKEST or count == MOST_RETURNS:
                break
            energy *= rng.random()
            if previous - z >= _DEAD_ZONE_M:
                echoes_m[pulse, count] = previous = z
                count += 1
        if energy >= _WEAKEST and count < MOST_RETURNS:
            echoes_m[pulse, count] = ground_m[pulse]
