"""Stands of trees on hilly ground. Every constant is invented, within the range of temperate forests."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SITE_COLUMNS, SITE_ROWS = 3, 2
SITES = SITE_COLUMNS * SITE_ROWS
TARGETS = ("agb_mg_ha", "volume_m3_ha", "stems_ha")
SMALLEST_DBH_CM = 5.0

_STAND_M = 90.0
_CLEARED_SHARE = 0.1
_PATCH_M = 10.0
# Stem volume over that of a cylinder, and above-ground over stem biomass.
_FORM_FACTOR, _EXPANSION = 0.47, 1.25


@dataclass(frozen=True)
class Terrain:
    """A sum of waves, with slopes of up to about 35 degrees."""

    wave_numbers: NDArray[np.float64]
    amplitudes_m: NDArray[np.float64]
    phases: NDArray[np.float64]

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Terrain":
        lengths_m, slopes = np.array([1100, 520, 230, 70]), np.array([0.28, 0.22, 0.13, 0.06])
        angles, phases = rng.uniform(0, 2 * np.pi, (2, len(lengths_m)))
        numbers = 2 * np.pi / lengths_m
        return cls(numbers * np.array([np.cos(angles), np.sin(angles)]), slopes / numbers, phases)

    def elevation_m(self, xy_m: NDArray[np.float64]) -> NDArray[np.float64]:
        return 600 + np.sin(xy_m @ self.wave_numbers + self.phases) @ self.amplitudes_m


@dataclass(frozen=True)
class Forest:
    """Arrays with a row for each tree. Positions are metres from the south-west corner."""

    size_m: tuple[float, float]
    terrain: Terrain
    xy_m: NDArray[np.float64]
    height_m: NDArray[np.float64]
    crown_radius_m: NDArray[np.float64]
    crown_length_m: NDArray[np.float64]
    is_conifer: NDArray[np.bool_]
    amounts: dict[str, NDArray[np.float64]]
    """What each tree adds to each of `TARGETS`: Mg, m³ and 1."""


def site_of(xy_m: NDArray[np.float64], size_m: tuple[float, float]) -> NDArray[np.int64]:
    """The sites are equal rectangles."""
    column, row = (xy_m / size_m * (SITE_COLUMNS, SITE_ROWS)).astype(np.int64).T
    return row * SITE_COLUMNS + column


def grow_forest(size_m: tuple[float, float], rng: np.random.Generator) -> Forest:
    terrain = Terrain.draw(rng)
    # Sites differ in ways that lidar sees (shape, species) and in one that it cannot (wood density).
    tallest_m = rng.uniform(32, 44, SITES)
    conifer_share = rng.uniform(0.2, 0.8, SITES)
    wood_mg_m3 = 0.48 * rng.lognormal(0, 0.08, SITES)

    xy_m, stand_dbh_cm = _place_stems(size_m, rng)
    site, count = site_of(xy_m, size_m), len(xy_m)
    dbh_cm = SMALLEST_DBH_CM + (stand_dbh_cm - SMALLEST_DBH_CM) * rng.weibull(3.0, count) / 0.893
    height_m = 1.3 + tallest_m[site] * (1 - np.exp(-0.036 * dbh_cm)) ** 1.1 * rng.lognormal(0, 0.07, count)
    is_conifer = rng.random(count) < conifer_share[site]
    crown_radius_m = np.where(is_conifer, 0.7 + 0.065 * dbh_cm, 0.9 + 0.085 * dbh_cm) * rng.lognormal(0, 0.12, count)
    crown_length_m = height_m * np.where(is_conifer, 0.55, 0.42) * rng.uniform(0.85, 1.15, count)
    volume_m3 = _FORM_FACTOR * np.pi * (dbh_cm / 200) ** 2 * height_m
    agb_mg = _EXPANSION * volume_m3 * wood_mg_m3[site] * rng.lognormal(0, 0.1, count)
    amounts = dict(zip(TARGETS, (agb_mg, volume_m3, np.ones(count)), strict=True))
    return Forest(size_m, terrain, xy_m, height_m, crown_radius_m, crown_length_m, is_conifer, amounts)


def _place_stems(
    size_m: tuple[float, float], rng: np.random.Generator
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Stem positions, and the mean diameter of each one's stand. Stands are Voronoi cells of a jittered lattice."""
    shape = tuple(int(side // _STAND_M) + 3 for side in size_m)
    centres_m = (np.indices(shape).transpose(1, 2, 0) - 1 + rng.random((*shape, 2))) * _STAND_M
    dbh_cm = rng.uniform(9, 42, shape)
    # Reineke's self-thinning line, at a stocking that differs between stands.
    stems_ha = 900 * (dbh_cm / 25) ** -1.605 * rng.uniform(0.45, 0.95, shape) * (rng.random(shape) > _CLEARED_SHARE)
    stems_ha = stems_ha.clip(max=2500)

    patches = np.indices([int(np.ceil(side / _PATCH_M)) for side in size_m]).reshape(2, -1).T
    middles_m = (patches + 0.5) * _PATCH_M
    candidates = (middles_m // _STAND_M).astype(np.int64)[:, None] + np.indices((3, 3)).reshape(2, -1).T
    distances = np.linalg.norm(centres_m[candidates[..., 0], candidates[..., 1]] - middles_m[:, None], axis=2)
    stand = tuple(candidates[np.arange(len(patches)), distances.argmin(axis=1)].T)
    # Competition spaces trees more evenly than chance would.
    stems = stems_ha[stand] * _PATCH_M**2 / 10_000 * rng.uniform(0.6, 1.4, len(patches)) + rng.random(len(patches))
    patch = np.repeat(np.arange(len(patches)), stems.astype(np.int64))
    xy_m = (patches[patch] + rng.random((len(patch), 2))) * _PATCH_M
    inside = (xy_m < size_m).all(axis=1)
    return xy_m[inside], dbh_cm[stand][patch][inside]
