"""Voxelise a sample, at every resolution that a network uses."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from mapper.kernel import kernel
from mapper.models.network.designs import Design, Feature
from mapper.models.network.samples import LEAST_COVERAGE, Footprint

# A voxel's key is z << 16 | y << 8 | x, so that sorted keys run from the ground up.
KEY_BITS = 8
Z_UNIT_M = 40.0
# Empty voxels around each footprint in an index grid: the reach of the widest window.
PAD = 3

_HALVED_KEY = 0x3FFF7F7F
_FEATURES = get_args(Feature)
_ROW_BITS = 24
# A layer of the index grid counts as this many voxels, which bounds the memory of tall, sparse footprints.
_LAYER_VOXELS = 16


@dataclass(frozen=True)
class Voxels:
    keys: tuple[NDArray[np.int32], ...]
    """Sorted keys at each level, from the finest."""
    features: NDArray[np.float32]
    """(voxels of level 0, features)"""
    gain: float
    """What turns a sum over the scanned part of the footprint into one over all of it."""


Run = Callable[[Iterable[Voxels]], NDArray[np.float32]]
"""A network, from footprints to (footprints, targets)."""


def grouped(footprints: Iterable[Voxels], most_voxels: int) -> Iterator[list[Voxels]]:
    """Consecutive footprints, as many as stay within the limit and at least one."""
    group: list[Voxels] = []
    total = 0
    for voxels in footprints:
        size = max(len(voxels.features), _LAYER_VOXELS * (int(voxels.keys[0][-1] >> 2 * KEY_BITS) + 2 * PAD))
        if group and total + size > most_voxels:
            yield group
            group, total = [], 0
        group.append(voxels)
        total += size
    if group:
        yield group


def voxelise(
    points: NDArray[np.float32],
    coverage: float,
    footprint: Footprint,
    design: Design,
    shift: tuple[int, int, int] = (0, 0, 0),
) -> Voxels | None:
    """`points` are those of a `Sample`; the first in each voxel gives its features. None if no point is inside.

    `shift` moves the result by whole voxels along x, y and z.
    """
    sizes = (footprint.radius_m, design.voxels_across, design.voxel_height_m)
    coverage = max(coverage, LEAST_COVERAGE)
    entries = _entries(points, *sizes, footprint.hexagon, math.ceil(design.most_points * coverage))
    if not len(entries):
        return None
    entries.sort()
    keys, features = _first_in_voxels(entries, points, footprint.radius_m, design.voxels_across, coverage)
    levels = [keys + np.int32((shift[2] << KEY_BITS | shift[1]) << KEY_BITS | shift[0])]
    while len(levels) < design.levels:
        parents = np.sort(levels[-1] >> 1 & _HALVED_KEY)
        levels.append(parents[np.concatenate([[True], parents[1:] != parents[:-1]])])
    wanted = [_FEATURES.index(name) for name in design.features]
    return Voxels(tuple(levels), features.take(wanted, axis=1), 1 / coverage)


@kernel
def _entries(
    points: NDArray[np.float32], radius_m: float, across: int, height_m: float, hexagon: bool, most: int
) -> NDArray[np.int64]:
    """For the first `most` points inside the footprint: the voxel's key, followed by the point's row."""
    entries = np.empty(min(len(points), most), np.int64)
    count = 0
    for row in range(len(points)):
        if count == most:
            break
        x, y, z = points[row, 0] / (2 * radius_m), points[row, 1] / (2 * radius_m), max(points[row, 2], 0)
        if hexagon:
            inside = (abs(y) < math.sqrt(3) / 4) & (abs(y) < math.sqrt(3) * (0.5 - abs(x)))
        else:
            inside = x * x + y * y <= 0.25
        key = int(np.rint(z / height_m)) << KEY_BITS | int(np.rint((y + 0.5) * across))
        entries[count] = (key << KEY_BITS | int(np.rint((x + 0.5) * across))) << _ROW_BITS | row
        count += inside
    return entries[:count]


@kernel
def _first_in_voxels(
    entries: NDArray[np.int64], points: NDArray[np.float32], radius_m: float, across: int, coverage: float
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Keys, and every `Feature` in its order."""
    keys = np.empty(len(entries), np.int32)
    features = np.empty((len(entries), len(_FEATURES)), np.float32)
    # In units of the points in an average column of voxels, so that it does not change with the density.
    share = across**2 * math.pi / 4 * coverage / len(entries)
    at = -1
    for entry in entries:
        if at < 0 or entry >> _ROW_BITS != keys[at]:
            at += 1
            keys[at] = entry >> _ROW_BITS
            point, voxel = points[entry & (1 << _ROW_BITS) - 1], features[at]
            x, y = point[0] / (2 * radius_m), point[1] / (2 * radius_m)
            voxel[0], voxel[1], voxel[2] = 1, point[2] / Z_UNIT_M, math.sqrt(x * x + y * y)
            voxel[3], voxel[4], voxel[5], voxel[6] = x, y, point[3] / Z_UNIT_M, 0
        features[at, 6] += share
    return keys[: at + 1], features[: at + 1]
