"""From points to voxels, against the published steps written out in NumPy."""

import tracemalloc

import numpy as np
import pytest
import shapely
from networks import CPU, crowns_mm, seeded_network

from mapper.cells.cutouts import Cutout
from mapper.models.network.card import NetworkCard
from mapper.models.network.designs import DESIGNS
from mapper.models.network.runner import Runner
from mapper.models.network.samples import Footprint, take_sample
from mapper.models.network.voxels import voxelise
from mapper.quality import Quality

PUBLISHED, MSENET = Footprint(), DESIGNS["msenet14"]


def published_points(xyz_mm):
    """Normalised, after DBSCAN on z, the ceiling and the hexagon."""
    near = np.abs(xyz_mm[:, 2, None] - xyz_mm[:, 2]) <= 1500
    clustered = xyz_mm[near[near.sum(axis=1) >= 10].any(axis=0), 2]
    kept = xyz_mm[(clustered.min() <= xyz_mm[:, 2]) & (xyz_mm[:, 2] <= clustered.max())]
    xyz_m = (kept - (0, 0, clustered.min())) / 1000
    corners = np.arange(6) * np.pi / 3
    hexagon = shapely.Polygon(15 * np.column_stack([np.cos(corners), np.sin(corners)]))
    return xyz_m[(xyz_m[:, 2] < 50) & shapely.contains_xy(hexagon, xyz_m[:, :2])] / (30, 30, 40) + (0.5, 0.5, 0)


@pytest.mark.parametrize("seed", range(3))
def test_voxels_follow_the_published_steps(seed):
    xyz_mm = crowns_mm(seed, 3000)
    xyz_mm[:, 2] += (xyz_mm[:, 2] - 500_000) * seed  # taller than the ceiling
    xyz_mm[:3, 2] = 470_000, 471_000, 700_000  # noise below and above
    xyz_mm = xyz_mm // 2 * 2 + (0, 0, 1) * (xyz_mm // 2 % 125 == 0)
    sample = take_sample(xyz_mm.astype(np.int32), 1.0, PUBLISHED)
    voxels, points = voxelise(sample.points, 1.0, PUBLISHED, MSENET), published_points(xyz_mm)

    x, y, z = np.rint((points / 0.0125).round(6)).astype(int).T
    keys = z << 16 | y << 8 | x
    assert np.array_equal(voxels.keys[0], np.unique(keys))
    for level in range(1, 5):
        assert np.array_equal(voxels.keys[level], np.unique(z >> level << 16 | y >> level << 8 | x >> level))
    features = np.column_stack([np.ones(len(x)), points[:, 2], np.hypot(*(points[:, :2] - 0.5).T)])
    for key, found in zip(voxels.keys[0], voxels.features, strict=True):
        assert np.abs(features[keys == key] - found).max(axis=1).min() < 1e-6
    assert sample.is_cut == (np.ptp(np.sort(xyz_mm[3:, 2])[:-10]) > 50_000)


def test_the_points_that_are_picked_depend_on_their_coordinates_alone():
    xyz_mm = crowns_mm(0, 60_000)
    moved = np.random.default_rng(0).permutation(xyz_mm) + np.int32([0, 0, 123_456])
    one, other = (take_sample(points, 1.0, PUBLISHED) for points in (xyz_mm, moved))
    assert np.array_equal(one.points, other.points)
    # The first few are a fair draw.
    expected = (xyz_mm - (0, 0, xyz_mm[:, 2].min())) / 1000
    np.testing.assert_allclose(one.points[:4000, :3].mean(axis=0), expected.mean(axis=0), atol=0.4)


@pytest.mark.parametrize("kind", ["mamba-small", "msenet14", "pointnet"])
def test_footprints_of_any_number_of_points_give_a_value_or_a_flag(kind):
    card = NetworkCard(design=DESIGNS[kind], footprint=PUBLISHED, domain=None)
    run = Runner(seeded_network(card.design), CPU).run
    cutouts = [Cutout(crowns_mm(0, count), 1.0, False) for count in (0, 1, 200, 1_000_000)]
    cutouts.append(Cutout(np.zeros((500, 3), np.int32), 1.0, False))
    card.estimate(cutouts[2:3], run)
    tracemalloc.start()
    measured = card.estimate(cutouts, run)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert measured.flagged(Quality.NO_DATA).tolist() == [True, True, False, False, False]
    assert np.isnan(measured.estimates[:2]).all()
    assert (measured.estimates[2:4] > 0).all()
    assert not measured.estimates[4].any()
    assert peak_bytes < 50e6


@pytest.mark.parametrize("slope", [0, 0.3, 1, 2])
def test_a_slope_is_bare_until_it_has_one_small_tree(slope):
    rng = np.random.default_rng(0)
    x, y, _ = crowns_mm(0, 5000).T / 1000
    ground = slope * (0.6 * x - 0.8 * y) + 0.5 * np.sin(x / 4) + rng.uniform(0, 0.3, len(x))
    tree = (4 - 1.5 * np.hypot(x - 5, y)).clip(0)
    for z, is_bare in ((ground, True), (ground + tree, False)):
        xyz_mm = (1000 * np.column_stack([x, y, 300 + z])).astype(np.int32)
        assert take_sample(xyz_mm, 1.0, Footprint(ceiling_m=400)).is_bare == is_bare
