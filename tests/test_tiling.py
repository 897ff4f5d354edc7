"""The map depends on the points and the settings, and not on how they are stored or scheduled."""

import struct

import fsspec
import laspy
import numpy as np
import pytest
import xarray as xr
from clouds import X0, Y0, forest, open_product, write_las, write_tiles

import mapper
from mapper.engine import plan, windows
from mapper.lidar import decoding


def patchy_forest(seed):
    """Sparse ground with gaps, so that heights depend on points far beyond a seam."""
    rng = np.random.default_rng(seed)
    cloud = forest(seed, 420, 330, density=0.8, ground_share=0.02, step_mm=int(rng.choice([1, 10, 500])))
    for x, y, radius in rng.uniform((0, 0, 15), (420, 330, 55), (8, 3)):
        hole = np.hypot(cloud["x"] / 1000 - X0 - x, cloud["y"] / 1000 - Y0 - y) < radius
        cloud["classification"][hole] = 1
    return cloud


def mapped(lidar, folder, **options):
    summary = mapper.metrics(lidar, output=folder, **options)
    assert summary.points_decoded == summary.totals.points
    return open_product(folder)


@pytest.fixture(scope="module")
def cloud():
    return patchy_forest(100)


@pytest.fixture(scope="module")
def whole(cloud, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return mapped(write_las(folder / "one.laz", cloud), folder / "out")


@pytest.mark.parametrize("seed", range(12))
def test_any_tiling_order_and_worker_count_give_identical_layers(seed, tmp_path):
    rng = np.random.default_rng(seed)
    cloud = patchy_forest(seed)
    options = {"cell": float(rng.choice([7, 12.5, 20, 27, 100])), "origin": rng.uniform(0, 9, 2).round(2) * (seed % 2)}
    options["settings"] = {"ground_reach_m": 2 if seed == 5 else 40}
    one = mapped(write_las(tmp_path / "one.las", cloud), tmp_path / "one", **options)
    cuts = [np.sort(rng.uniform(0, side, rng.integers(1, 4))) for side in (420, 330)]
    tiles = write_tiles(tmp_path / "tiles", rng.permutation(cloud), *cuts, buffer_m=15 * (seed % 3 == 0))
    many = mapped(rng.permutation(tiles), tmp_path / "many", workers=2 if seed < 3 else 1, **options)
    assert one.metrics.sel(metric="H95").notnull().mean() > 0.2
    xr.testing.assert_identical(many, one)


def test_overlapping_flight_lines_equal_one_file(cloud, whole, tmp_path):
    line = (cloud["x"] + cloud["y"] + np.random.default_rng(0).integers(0, 60_000, len(cloud))) // 150_000
    for number in np.unique(line):
        write_las(tmp_path / "lines" / f"{number}.laz", cloud[line == number])
    xr.testing.assert_identical(mapped(tmp_path / "lines", tmp_path / "out"), whole)


def test_a_long_corridor_equals_its_tiles(tmp_path):
    cloud = forest(0, 40_000, 20, density=0.1)
    one = mapped(write_las(tmp_path / "one.laz", cloud), tmp_path / "one [1]")
    many = mapped(write_tiles(tmp_path / "tiles", cloud, range(1990, 40_000, 1990), []), tmp_path / "many")
    xr.testing.assert_identical(many, one)


@pytest.mark.parametrize("spills", [False, True])
def test_files_too_large_for_memory_equal_one_that_fits(cloud, whole, spills, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BATCH_POINTS", 7000)
    monkeypatch.setattr(windows, "WINDOW_POINTS", 4000)
    if spills:
        monkeypatch.setattr(plan, "HELD_POINTS", 20_000)
        monkeypatch.setattr(plan, "BLOCK_POINTS", 9000)
    xr.testing.assert_identical(mapped(write_tiles(tmp_path, cloud, [301], []), tmp_path / "out"), whole)
    assert not list((tmp_path / "out").rglob("strips"))


@pytest.mark.parametrize(
    ("version", "point_format", "suffix"),
    [
        ("1.1", 0, "las"),
        ("1.1", 1, "laz"),
        ("1.2", 3, "LAZ"),
        ("1.3", 5, "las"),
        ("1.4", 6, "laz"),
        ("1.4", 8, "las"),
        ("1.4", 10, "laz"),
    ],
)
def test_every_version_and_format_reads_alike(cloud, whole, version, point_format, suffix, tmp_path):
    junk = cloud[:50].copy()
    junk["z"] += 9000
    path = tmp_path / "in" / f"a.{suffix}"
    withheld = np.arange(50 + len(cloud)) < 50
    write_las(path, np.concatenate([junk, cloud]), version=version, point_format=point_format, withheld=withheld)
    if point_format == 0:
        with path.open("r+b") as file:  # laspy does not write LAS 1.0, whose layout is the same
            file.seek(25)
            file.write(b"\0")
    xr.testing.assert_identical(mapped(path.parent, tmp_path / "out"), whole)


def test_half_millimetres_round_alike_under_any_offset(tmp_path):
    cloud = forest(0, 40, 40)
    for name, offset in (("a", 0), ("b", 123.4565)):
        las = laspy.read(write_las(tmp_path / "in.las", cloud))
        las.change_scaling(scales=[0.0005] * 3, offsets=[X0 - offset, Y0 - offset, offset])
        las.X, las.Y, las.Z = las.X + 1, las.Y + 1, las.Z + 1
        las.write(tmp_path / f"{name}.las")
    xr.testing.assert_identical(*(mapped(tmp_path / f"{name}.las", tmp_path / name) for name in "ab"))


@pytest.mark.parametrize(
    "bounds",
    [(X0 + 150, X0 + 100, Y0 + 90, Y0 + 50), (0, 0, 0, 0), (1e9, -1e9, 1e9, -1e9), (np.nan,) * 4, (9, 1, 9, 1)],
)
def test_false_header_bounds_are_corrected(cloud, whole, bounds, tmp_path):
    tiles = write_tiles(tmp_path / "tiles", cloud, [205], [160])
    with tiles[0].open("r+b") as file:
        file.seek(179)
        file.write(struct.pack("<4d", *bounds))
    mapper.metrics(tiles, output=tmp_path / "out")
    xr.testing.assert_identical(open_product(tmp_path / "out"), whole)


def test_repeated_empty_and_hidden_files_change_nothing(cloud, whole, tmp_path):
    tiles = write_tiles(tmp_path / "in [1]" / "deep", cloud, [205], [])
    write_las(tmp_path / "in [1]" / "empty.laz", cloud[:0], crs=None)
    (tmp_path / "in [1]" / "._tile_0_0.laz").write_text("macOS metadata")
    (tmp_path / "link.laz").symlink_to(tiles[0])
    found = mapped([tmp_path / "in [1]", tiles[1], tmp_path / "*.laz"], tmp_path / "out")
    xr.testing.assert_identical(found, whole)


def test_bounds_give_that_window_of_the_full_map(cloud, whole, tmp_path):
    tiles = write_tiles(tmp_path, cloud, [130, 300], [100])
    summary = mapper.metrics(tiles, output=tmp_path / "out", bounds=(X0 + 100, Y0 + 65, X0 + 200, Y0 + 140))
    window = open_product(tmp_path / "out")
    assert window.quality.shape == (4, 5)
    assert summary.points_decoded < len(cloud)
    xr.testing.assert_equal(window, whole.sel(x=window.x, y=window.y))


def test_input_and_output_can_be_on_another_file_system(cloud, whole, tmp_path):
    memory = fsspec.filesystem("memory")
    for tile in write_tiles(tmp_path / "tiles", cloud, [205], []):
        memory.pipe(f"/survey/{tile.name}", tile.read_bytes())
    mapper.metrics("memory://survey", output="memory://product")
    memory.get("/product", str(tmp_path / "copy"), recursive=True)
    xr.testing.assert_identical(open_product(tmp_path / "copy"), whole)
    assert (tmp_path / "copy/cog/metrics.tif").exists()


@pytest.mark.parametrize("cell", [5, 20, 70])
def test_model_outputs_agree_across_tilings(cloud, model, cell, tmp_path):
    mapper.map(write_las(tmp_path / "one.laz", cloud), model=model, output=tmp_path / "one", cell=cell)
    tiles = write_tiles(tmp_path / "tiles", cloud[::-1], [133, 291], [171])
    mapper.map(tiles, model=model, output=tmp_path / "many", cell=cell, workers=2 if cell == 20 else 1)
    one, many = open_product(tmp_path / "one"), open_product(tmp_path / "many")
    exact, halves = ["metrics", "quality", "coverage"], ["agb_mg_ha_draws", "stems_ha_draws"]
    xr.testing.assert_identical(one[exact], many[exact])
    # An interval's end near 0 is a difference of larger numbers, and keeps their rounding error.
    xr.testing.assert_allclose(one.drop_vars(halves), many.drop_vars(halves), rtol=1e-5, atol=1e-6)
    xr.testing.assert_allclose(one[halves].astype("f4"), many[halves].astype("f4"), rtol=1e-3)
