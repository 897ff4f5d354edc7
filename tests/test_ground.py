from itertools import combinations

import numpy as np
import pytest
from clouds import as_points, cloud_of, forest
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import Delaunay, KDTree

from mapper.cells.delaunay import triangulate
from mapper.cells.ground import NO_HEIGHT, heights_above_ground
from mapper.cells.pixels import index_points
from mapper.grid import Box

REACH_MM = 40_000


def heights(cloud, box=None, reach_mm=REACH_MM):
    """Sorted rows of x, y, z and height."""
    points = as_points(cloud)
    index = index_points([points], box or points.box_mm, 1000)
    records, frame = index.points.records, index.points.box_mm
    x, y = records["x"] + np.int64(frame.x0), records["y"] + np.int64(frame.y0)
    return np.unique(np.column_stack([x, y, records["z"], heights_above_ground(index, [points], reach_mm)]), axis=0)


def with_probes(ground, x, y, z=50_000):
    return np.concatenate([ground, cloud_of(x, y, np.full(len(x), z))])


def lattice(step_mm, count):
    return np.indices((count, count)).reshape(2, -1) * step_mm


@pytest.mark.parametrize("seed", range(4))
def test_heights_equal_scipy_inside_small_triangles_and_nearest_ground_elsewhere(seed):
    cloud = forest(seed, 160, 120, density=2, ground_share=0.05)
    cloud["x"] -= cloud["x"].min()
    cloud["y"] -= cloud["y"].min()
    hole = np.hypot(cloud["x"] - 100_000, cloud["y"] - 60_000) < 46_000
    cloud["classification"][hole] = 1
    ground = cloud[cloud["classification"] == 2]
    ground_xy = np.column_stack([ground["x"], ground["y"]]).astype(float)
    x, y, z, found = heights(cloud).T
    xy = np.column_stack([x, y]).astype(float)

    mesh = Delaunay(ground_xy)
    triangle = mesh.find_simplex(xy)
    a, b, c = ground_xy[mesh.simplices[triangle]].transpose(1, 0, 2)
    area2 = np.abs((b - a)[:, 0] * (c - a)[:, 1] - (b - a)[:, 1] * (c - a)[:, 0])
    diameter = np.prod([np.linalg.norm(side, axis=1) for side in (a - b, b - c, c - a)], axis=0) / area2
    small = (triangle >= 0) & (diameter <= REACH_MM)
    distance, nearest = KDTree(ground_xy).query(xy)
    near, far = ~small & (distance <= REACH_MM), ~small & (distance > REACH_MM)

    assert min(small.sum(), near.sum(), far.sum()) > 100
    expected = z - LinearNDInterpolator(mesh, ground["z"])(xy)
    assert np.abs(found - expected)[small].max() <= 0.501
    np.testing.assert_array_equal(found[near], (z - ground["z"][nearest])[near])
    assert (found[far] == NO_HEIGHT).all()


def test_gridded_ground_recovers_a_plane():
    x, y = lattice(2000, 40)
    px, py = np.random.default_rng(0).integers(0, 780, (2, 5000)) * 100
    x, y, z, found = heights(with_probes(cloud_of(x, y, 3 * x // 10 - y // 20, classification=2), px, py)).T
    np.testing.assert_array_equal(found, z - (3 * x // 10 - y // 20))


GROUNDS = {
    "grid": lattice(3000, 50),
    "coarse grid with holes": lattice(10_000, 16)[:, np.random.default_rng(0).random(256) < 0.45],
    "line": np.array([np.arange(150) * 1000, np.arange(150) * 1000]),
    "scan lines": lattice(1000, 150)[:, lattice(1000, 150)[1] % 25_000 == 0],
    "one point": np.array([[70_000], [70_000]]),
}


@pytest.mark.parametrize("name", GROUNDS)
def test_degenerate_ground_gives_the_same_heights_in_any_order_and_window(name):
    rng = np.random.default_rng(1)
    x, y = GROUNDS[name]
    ground = cloud_of(x, y, rng.integers(0, 9000, len(x)), classification=2)
    # Probes on a finer lattice fall on edges, on vertices, and at equal distances from several.
    cloud = with_probes(ground, *lattice(500, 300)[:, rng.random(90_000) < 0.3])
    whole = heights(cloud)
    assert (whole[:, 3] != NO_HEIGHT).sum() > 1000
    for _ in range(4):
        np.testing.assert_array_equal(heights(rng.permutation(cloud)), whole)
        x0, y0 = rng.integers(0, 110, 2) * 1000
        window = Box(int(x0), int(y0), int(x0) + 40_000, int(y0) + 40_000)
        inside = ((whole[:, :2] >= window[:2]) & (whole[:, :2] < window[2:])).all(axis=1)
        np.testing.assert_array_equal(heights(rng.permutation(cloud), window), whole[inside])


@pytest.mark.parametrize("gap_m", [0, 5, 7, 15])
def test_a_plot_has_the_heights_of_the_whole_survey_whatever_the_gap_at_its_edge(gap_m):
    cloud = forest(gap_m, 130, 130, density=2, ground_share=0.3)
    x0, y0 = ((cloud[axis].min() // 1000 + 50) * 1000 for axis in "xy")
    cloud["classification"][np.hypot(cloud["x"] - x0 + 900 * gap_m, cloud["y"] - y0 - 9000) < 1000 * gap_m] = 1
    window, whole = Box(int(x0), int(y0), int(x0) + 30_000, int(y0) + 30_000), heights(cloud)
    inside = ((whole[:, :2] >= window[:2]) & (whole[:, :2] < window[2:])).all(axis=1)
    np.testing.assert_array_equal(heights(cloud, window), whole[inside])


def test_heights_in_crowded_pixels_equal_scipy():
    x, y, z, found = heights(cloud := forest(0, 12, 12, density=400, ground_share=0.1)).T
    ground = cloud[cloud["classification"] == 2]
    ground = ground[np.lexsort((ground["z"], ground["y"], ground["x"]))]
    xy, firsts = np.unique(np.column_stack([ground["x"] - x.min(), ground["y"] - y.min()]), axis=0, return_index=True)
    expected = z - LinearNDInterpolator(xy, ground["z"][firsts])(x - x.min(), y - y.min())
    inner = (np.abs(x - x.mean()) < 5000) & (np.abs(y - y.mean()) < 5000)
    assert np.abs(found - expected)[inner].max() <= 0.501


def test_the_lowest_of_coincident_ground_points_counts():
    ground = cloud_of(
        [0, 9000, 0, 0, 9000, 0], [0, 0, 9000, 0, 0, 9000], [500, 100, 300, 100, 900, 100], classification=2
    )
    rows = heights(with_probes(ground, [2000], [2000]))
    np.testing.assert_array_equal(rows[:, 3], rows[:, 2] - 100)


def test_a_circumcircle_of_exactly_the_reach_counts():
    cloud = with_probes(cloud_of([0, 24_000, 0], [0, 0, 32_000], [0, 2400, 0], classification=2), [6000], [1000])
    assert heights(cloud)[2, 3] == 50_000 - 600
    assert heights(cloud, reach_mm=REACH_MM - 1)[2, 3] == 50_000


def test_triangles_have_empty_circles_in_exact_arithmetic_on_wide_near_ties():
    rng = np.random.default_rng(2)
    angles = rng.uniform(0, 2 * np.pi, 60)
    points = np.rint(np.column_stack([2e6 * np.cos(angles), 2e6 * np.sin(angles), angles])).astype(np.int32)
    mesh = triangulate(points)
    vertices = [tuple(row) for row in mesh.vertices[:, :2].tolist()]
    assert len(mesh.corners) - 1 == 2 * len(vertices) - 6
    for corners in mesh.corners[1:].tolist():
        for x, y in vertices:
            a, b, c = ((vertices[k][0] - x, vertices[k][1] - y) for k in corners)
            ab, ac, bc = (p[0] * q[1] - p[1] * q[0] for p, q in combinations((a, b, c), 2))
            assert sum((p[0] ** 2 + p[1] ** 2) * minor for p, minor in ((a, bc), (b, -ac), (c, ab))) <= 0
