import numpy as np
import pytest
import reference
import shapely
from clouds import X0, Y0, as_points, cloud_of, forest, open_product, write_las

import mapper
from mapper.cells.cloud import Cloud
from mapper.cells.footprints import Circle, Layout, Polygon
from mapper.cells.variables import NAMES, REGULAR, TEXTURES
from mapper.grid import Box, Grid
from mapper.quality import Quality
from mapper.settings import Heights, Settings

AREA = Box(X0 * 1000, Y0 * 1000, X0 * 1000 + 100_000, Y0 * 1000 + 100_000)


def normalized(seed, step_mm=1, **options):
    """Heights that are often equal if the step is coarse, with no duplicate point."""
    cloud = forest(seed, step_mm=step_mm, **options)
    cloud["return_number"][::7] = 0
    cloud["z"] -= (300_000 + (cloud["x"] - AREA.x0) // 5) // step_mm * step_mm
    return cloud[np.sort(np.unique(cloud[["x", "y", "z", "return_number"]], return_index=True)[1])]


def prepare(cloud, settings=None):
    return Cloud.prepare([as_points(cloud)], AREA, settings or Settings(), Heights.NORMALIZED)


def assert_matches_reference(found, points, **options):
    expected = reference.variables(points["x"], points["y"], points["z"], points["return_number"], **options)
    assert set(expected) <= set(NAMES)
    np.testing.assert_allclose(found, [expected.get(name, np.nan) for name in NAMES], rtol=2e-6, atol=1e-6)


def inside(cloud, box):
    return cloud[(cloud["x"] >= box[0]) & (cloud["x"] < box[2]) & (cloud["y"] >= box[1]) & (cloud["y"] < box[3])]


def measure_outline(cloud, outline):
    return cloud.measure_outline(outline)[0]


def test_there_are_26_regular_variables_and_90_textures():
    assert (len(REGULAR), len(TEXTURES), len(set(NAMES))) == (26, 90, len(NAMES))


@pytest.mark.parametrize(
    ("density", "step_mm", "cell_mm"),
    [(20, 1, 20_000), (20, 250, 20_000), (1, 10, 20_000), (0.01, 1, 20_000), (9, 10, 12_345)],
)
def test_cells_equal_the_reference(density, step_mm, cell_mm):
    cloud = normalized(0, density=density, step_mm=step_mm)
    boxes = Layout(Grid(cell_mm, AREA.x0, AREA.y0), cell_mm).cell_boxes_mm(np.indices((4, 3)).reshape(2, -1).T)
    for box, found in zip(boxes, prepare(cloud).measure_boxes(boxes).variables, strict=True):
        assert_matches_reference(found, inside(cloud, box))


def test_settings_change_the_variables_as_in_the_reference():
    cloud, box = normalized(1, density=15), AREA.pad(-35_500)
    settings = Settings(canopy_height_m=5, pixel_m=0.5, grey_step_m=1)
    found = prepare(cloud, settings).measure_boxes(np.array([box])).variables[0]
    assert_matches_reference(found, inside(cloud, box), canopy_mm=5000, pixel_mm=500, grey_mm=1000)


@pytest.mark.parametrize("heights_mm", [[2000], [2000, 2000, 2000], [1999, 0, -700], [2000, 900_000], [7000] * 40])
def test_odd_cells_equal_the_reference(heights_mm):
    steps = np.arange(len(heights_mm)) * 450
    cloud = cloud_of(AREA.x0 + steps, AREA.y0 + steps, heights_mm)
    box = Box(AREA.x0, AREA.y0, AREA.x0 + 20_000, AREA.y0 + 20_000)
    found = prepare(cloud, Settings(grey_step_m=2, remove_isolated=False)).measure_boxes(np.array([box])).variables[0]
    assert_matches_reference(found, cloud, grey_mm=2000)


def test_circles_and_polygons_equal_the_reference():
    cloud = normalized(2, density=12)
    prepared = prepare(cloud)
    circle = Circle(AREA.x0 + 60_300, AREA.y0 + 41_700, 15_000)
    in_circle = np.hypot(cloud["x"] - circle.x_mm, cloud["y"] - circle.y_mm) <= 15_000
    assert_matches_reference(measure_outline(prepared, circle).variables[0], cloud[in_circle])
    diamond = shapely.Point(X0 + 55.0004, Y0 + 50).buffer(22, quad_segs=1)
    in_diamond = np.abs(cloud["x"] - AREA.x0 - 55_000.4) + np.abs(cloud["y"] - AREA.y0 - 50_000) < 22_000
    measured = measure_outline(prepared, Polygon(diamond))
    assert_matches_reference(measured.variables[0], cloud[in_diamond])
    assert measured.density_per_m2[0] == pytest.approx(in_diamond.sum() / diamond.area)


def test_a_square_plot_equals_the_cell_under_it():
    prepared = Cloud.prepare([as_points(forest(3, density=10, step_mm=500))], AREA, Settings(), Heights.RAW)
    plot = measure_outline(prepared, Polygon(shapely.box(X0 + 40, Y0 + 20, X0 + 60, Y0 + 40)))
    cell = prepared.measure_boxes(np.array([Box(40_000, 20_000, 60_000, 40_000).shift(AREA.x0, AREA.y0)]))
    np.testing.assert_equal(vars(plot), vars(cell))


def test_a_partial_cell_has_its_coverage_and_a_flag(tmp_path):
    x, y = np.indices((50, 40)).reshape(2, -1) * 500 + 250
    write_las(tmp_path / "a.las", cloud_of(AREA.x0 + x, AREA.y0 + y, 0 * x, classification=2))
    mapper.metrics(tmp_path / "a.las", output=tmp_path / "out")
    product = open_product(tmp_path / "out")
    # 5 m of points in the second cell, and 2 m more within the radius.
    np.testing.assert_allclose(product.coverage, [[1, 0.35]])
    np.testing.assert_array_equal(product.quality, [[0, Quality.PARTIAL_COVERAGE]])
    assert product.point_density[0, 0] == 4


def test_withheld_noise_and_duplicate_points_are_counted_and_change_nothing(tmp_path):
    clean = forest(4)
    junk = clean[:600].copy()
    junk["z"][:300] += 80_000
    junk["classification"][100:200], junk["classification"][200:300] = 7, 18
    junk["classification"][300:] = 1  # where the first copy is ground, ground must win
    write_las(tmp_path / "clean.laz", clean)
    write_las(tmp_path / "dirty.laz", np.concatenate([junk, clean]), withheld=np.arange(600 + len(clean)) < 100)
    mapper.metrics(tmp_path / "clean.laz", output=tmp_path / "clean")
    totals = mapper.metrics(tmp_path / "dirty.laz", output=tmp_path / "dirty").totals
    assert {kind: n for kind, n in totals.dropped_points.items() if n} == {
        "withheld": 100,
        "noise": 200,
        "duplicate": 300,
    }
    assert open_product(tmp_path / "dirty").identical(open_product(tmp_path / "clean"))
    kept = mapper.metrics(tmp_path / "dirty.laz", output=tmp_path / "kept", settings={"keep_withheld": True})
    assert kept.totals.dropped_points["withheld"] == 0


def test_cells_without_ground_or_with_birds_left_in_are_flagged(tmp_path):
    cloud = forest(5, 200, 20)
    cloud["classification"][cloud["x"] > AREA.x0 + 110_000] = 1
    cloud = np.concatenate([cloud, cloud_of([AREA.x0 + 30_000], [AREA.y0 + 5000], [500_000])])
    mapper.metrics(write_las(tmp_path / "a.laz", cloud), output=tmp_path / "out", settings={"remove_isolated": False})
    product = open_product(tmp_path / "out")
    bird, some, none = Quality.IMPLAUSIBLE_HEIGHT, Quality.NO_GROUND, Quality.NO_GROUND | Quality.NO_DATA
    np.testing.assert_array_equal(product.quality[0], [0, bird, 0, 0, 0, 0, 0, some, none, none])
    assert product.metrics[:, 0, 8:].isnull().all()


@pytest.mark.parametrize(
    ("cell_m", "sides_m"),
    [(20, [20]), (26, [26]), (14, [14]), (13, [20]), (5, [20]), (27, [13.5] * 4), (100, [25] * 16)],
)
def test_footprints_stay_near_the_plots_size(cell_m, sides_m):
    layout = Layout(Grid(cell_m * 1000), 20_000)
    boxes = layout.footprint_boxes_mm(np.array([[3, -2]]))
    np.testing.assert_array_equal(boxes[:, 2:] - boxes[:, :2], np.c_[sides_m, sides_m] * 1000)
    np.testing.assert_array_equal((boxes[:, 2:] + boxes[:, :2]).mean(axis=0) / 2000, [3.5 * cell_m, -1.5 * cell_m])
