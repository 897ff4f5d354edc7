"""Ground classification, noise, buildings, water and density, on made-up clouds."""

import json

import numpy as np
import pytest
import xarray as xr
from clouds import X0, Y0, cloud_of, flown, forest, mapped, moved, open_product, within, write_las, write_tiles

import mapper
from mapper.cells.cloud import Cloud
from mapper.engine import windows
from mapper.lidar import decoding
from mapper.lidar.archive import Archive, local_crs
from mapper.lidar.catalog import read_catalog
from mapper.lidar.delivery import Delivery
from mapper.lidar.points import THINNED
from mapper.lidar.reader import Seen, read_points
from mapper.lidar.sources import Named
from mapper.quality import Quality
from mapper.settings import Heights, Settings
from mapper.storage import Location


def erased(cloud):
    return moved(cloud, classification=1)


def scattered(seed, cloud, count, up_m):
    """Points at these heights over random ground points."""
    rng = np.random.default_rng(seed)
    points = moved(
        rng.choice(cloud[cloud["classification"] == 2], count), 0.011, 0.007, classification=1, return_number=1
    )
    points["z"] += (rng.uniform(*up_m, count) * 1000).astype(int)
    return points


def with_house(cloud, west, south, *, size=(8, 10), pitch=0.6, classification=1):
    """A gabled roof with 3 cm of noise, in place of the points under it."""
    under = within(cloud, west, south, west + size[0], south + size[1])
    roof = moved(cloud[under], return_number=1, number_of_returns=1, classification=classification)
    from_ridge_mm = np.abs(roof["x"] - (X0 + west + size[0] / 2) * 1000)
    noise_mm = np.random.default_rng(0).normal(0, 30, len(roof))
    roof["z"] = roof["z"].max() + 4000 + pitch * (size[0] * 500 - from_ridge_mm) + noise_mm
    return np.r_[cloud[~under], roof]


@pytest.fixture(scope="module")
def cloud():
    return forest(0, 240, 160, density=3, ground_share=0.2)


@pytest.fixture(scope="module")
def whole(cloud, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return mapped(write_las(folder / "a.laz", cloud), folder)


@pytest.mark.parametrize("slope", [0, 0.5])
def test_found_ground_gives_the_true_heights_despite_noise_above_and_below(cloud, whole, slope, tmp_path):
    noisy = np.r_[cloud, scattered(0, cloud, 40, (-40, -8)), scattered(1, cloud, 40, (140, 400))]
    noisy["z"] += (slope * np.abs(noisy["y"] - (Y0 + 70) * 1000)).astype(int) * -1  # a ridge
    summary = mapper.metrics(write_las(tmp_path / "a.laz", erased(noisy)), output=tmp_path)
    assert (summary.totals.surveys[0]["classified"], summary.totals.dropped_points["isolated"]) == (True, 80)
    np.testing.assert_allclose(
        open_product(tmp_path).metrics.sel(metric="H95"), whole.metrics.sel(metric="H95"), atol=0.3
    )


@pytest.mark.parametrize("seed", range(4))
def test_cleaning_leaves_no_seams(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    cloud = forest(seed, 520, 260, density=1.5, ground_share=[0.3, 0.03][seed % 2], step_mm=[1, 10, 250, 1][seed])
    for west, south in rng.uniform(0, (500, 240), (25, 2)):
        cloud = with_house(cloud, west, south, size=(12, 12))
    cloud = np.r_[cloud, scattered(0, cloud, 300, (-30, 200)), forest(9, 170, 260, density=2)]
    cloud = flown(erased(cloud) if seed < 3 else cloud, "2020-01-01")
    options = {"cell": [20, 7, 13, 10][seed], "settings": {"pulses_per_m2": 0.5, "pixel_m": [1, 0.7, 2, 1][seed]}}
    totals = mapper.metrics(write_las(tmp_path / "one.laz", cloud), output=tmp_path / "one", **options).totals
    assert min(totals.building_points, totals.dropped_points["thinned"], totals.dropped_points["isolated"]) > 50
    monkeypatch.setattr(decoding, "BATCH_POINTS", 20_000)
    monkeypatch.setattr(windows, "WINDOW_POINTS", 40_000)
    tiles = write_tiles(
        tmp_path / "tiles", rng.permutation(cloud), rng.uniform((150, 300), (200, 350)), [rng.uniform(0, 260)]
    )
    one = open_product(tmp_path / "one")
    xr.testing.assert_identical(mapped(tiles, tmp_path / "many", **options), one)
    window = mapped(tiles, tmp_path / "window", bounds=(X0 + 200, Y0 + 50, X0 + 260, Y0 + 120), **options)
    xr.testing.assert_equal(window, one.sel(x=window.x, y=window.y))


def test_a_ground_class_that_the_sample_misses_is_still_used(cloud, whole, tmp_path):
    ground_last = cloud[np.argsort(cloud["classification"], kind="stable")]
    ground_last = np.r_[ground_last[:2000], ground_last[:1].repeat(100_000 - 2000), ground_last[:30_000]]
    late = np.r_[ground_last, cloud[cloud["classification"] == 2][:15_000]]
    path = write_las(tmp_path / "a.laz", late)
    assert mapper.inspect(path)["surveys"][0]["classified"]
    assert not mapper.metrics(path, output=tmp_path).totals.surveys[0]["classified"]


def test_a_poor_ground_class_can_be_set_aside(cloud, whole, tmp_path):
    poor = moved(cloud, classification=1 + (np.arange(len(cloud)) % 9 == 0))
    product = mapped(write_las(tmp_path / "a.laz", poor), tmp_path, delivery={"ground": "classify"})
    np.testing.assert_allclose(product.metrics.sel(metric="H95"), whole.metrics.sel(metric="H95"), atol=0.3)


@pytest.mark.parametrize("classes", [moved, erased])
def test_birds_change_nothing(cloud, classes, tmp_path):
    flock = scattered(1, cloud[within(cloud, 50, 50, 56, 56)], 200, (149, 152))
    birds = np.r_[scattered(0, cloud, 300, (150, 150)), flock, scattered(2, cloud, 10, (55, 60))]
    options = {"settings": {"pulses_per_m2": 0.5}}
    plain = mapped(write_las(tmp_path / "a.laz", classes(cloud)), tmp_path / "a", **options)
    found = mapped(write_las(tmp_path / "b.laz", classes(np.r_[cloud, birds[:-10]])), tmp_path / "b", **options)
    xr.testing.assert_identical(found, plain)
    lower = mapper.metrics(write_las(tmp_path / "c.laz", classes(np.r_[cloud, birds[-10:]])), output=tmp_path / "c")
    assert lower.totals.dropped_points["isolated"] == 10


def test_an_emergent_crown_over_a_long_bare_trunk_stays(tmp_path):
    cloud = forest(0, 40, 40, density=6, ground_share=1)
    crown = scattered(0, cloud[within(cloud, 28, 8, 32, 12)], 60, (55, 65))
    product = mapped(write_las(tmp_path / "a.laz", np.r_[cloud, crown]), tmp_path)
    assert product.metrics.sel(metric="Hmax", x=X0 + 30, y=Y0 + 10) == pytest.approx(65, abs=0.5)


@pytest.mark.parametrize("density", [2, 10, 60])
@pytest.mark.parametrize(("classes", "pitch"), [(moved, 0), (moved, 0.7), (erased, 0.4)])
def test_unclassified_houses_hold_no_biomass(model, density, classes, pitch, tmp_path):
    village = forest(0, 100, 60, density=density, ground_share=1)
    for west, south in np.ndindex(5, 3):
        village = with_house(village, 20 * west + 3.3 * south + 2, 20 * south + 1.7 * west + 1, pitch=pitch)
    path = write_las(tmp_path / "a.laz", classes(village))
    assert (mapped(path, tmp_path / "kept", settings={"detect_roofs": False}).metrics.sel(metric="CC") > 0.1).all()
    mapper.map(path, model=model, output=tmp_path / "map")
    product = open_product(tmp_path / "map")
    assert product.agb_mg_ha.max() < 1
    assert (product.coverage == 1).all()


def test_classified_buildings_bridges_and_wires_are_no_trees_for_any_model(model, network, tmp_path):
    bare = forest(0, 100, 40, density=6, ground_share=1)
    built = with_house(with_house(bare, 25, 5, classification=6), 38, 18, size=(45, 24), pitch=0, classification=17)
    built["number_of_returns"] = 2  # so that only the classes tell
    wires = moved(scattered(0, bare[within(bare, south=9, north=11)], 300, (12, 13)), classification=14)
    path = write_las(tmp_path / "a.laz", np.r_[built, wires])
    for name, fitted in (("hbm", model), ("network", network)):
        totals = mapper.map(path, model=fitted, output=tmp_path / name).totals
        assert (open_product(tmp_path / name).agb_mg_ha == 0).all()
        assert (totals.dropped_points["wire"], totals.scanned_ha) == (300, pytest.approx(0.4))


def test_water_void_and_open_land_differ(model, network, tmp_path):
    land = forest(0, 60, 40, density=6)
    x, y = np.random.default_rng(0).integers(0, 40_000, (2, 60))
    lake = cloud_of(x + (X0 + 200) * 1000, y + Y0 * 1000, np.full(60, 295_000), classification=9)
    files = [write_las(tmp_path / "land.laz", land), write_las(tmp_path / "lake.laz", lake)]
    for name, fitted in (("hbm", model), ("network", network)):
        mapper.map(files, model=fitted, output=tmp_path / name)
        product = open_product(tmp_path / name).sel(x=[X0 + 210, X0 + 130, X0 + 10], y=Y0 + 10)
        np.testing.assert_array_equal(product.agb_mg_ha, [0, np.nan, 0])
        flags = product.quality.values & ~np.uint16(Quality.NEW_SITE)
        assert (flags & ~np.uint16(Quality.SPARSE | Quality.PARTIAL_COVERAGE)).tolist() == [64, 1, 0]
        assert flags[0] == Quality.WATER


def test_thinning_keeps_whole_pulses_even_slanted_ones(tmp_path):
    firsts = flown(moved(forest(0, 60, 60, density=20), return_number=1), "2020-05-05")
    pulses = np.r_[firsts, moved(firsts, 0.3, up_m=-1, return_number=2)]
    settings = Settings(pulses_per_m2=4)
    sources = read_catalog([Named(Location.of(write_las(tmp_path / "a.laz", pulses)), Delivery())], None)
    (tile,) = Archive(sources, local_crs, settings, Heights.RAW).tiles()
    batches = list(read_points(tile, settings, Heights.RAW, Seen()))
    records = Cloud.prepare(batches, tile.box_mm, settings, Heights.RAW).index.points.records
    kept = records[records["marks"] & THINNED == 0]
    first, second = ({(p["x"] - 300 * n, p["y"]) for p in kept[kept["return_number"] == 1 + n]} for n in (0, 1))
    assert len(first) == pytest.approx(4 * 3600, rel=0.05)
    assert len(first & second) > 0.97 * len(first)


def test_an_overlap_is_thinned_to_the_model_and_sparse_cells_are_flagged(model, tmp_path):
    stored = json.loads((model / "model.json").read_text())["settings"]
    assert (stored["pulses_per_m2"], stored["least_pulses_per_m2"]) == pytest.approx((4, 2), rel=0.06)
    line = moved(forest(0, 300, 100, density=12), return_number=1)
    share = np.select([within(line, east=100), within(line, east=200)], [1 / 3, 1], 1 / 12)
    path = write_las(tmp_path / "a.laz", flown(line[np.random.default_rng(0).random(len(line)) < share], "2020-05-05"))
    mapper.map(path, model=model, output=tmp_path)
    product = open_product(tmp_path).sel(x=[X0 + 50, X0 + 150, X0 + 250])
    np.testing.assert_allclose(product.pulse_density.mean("y"), [4, 12, 1], rtol=0.06)
    np.testing.assert_allclose(product.point_density.mean("y"), [4, 4, 1], rtol=0.06)
    assert (product.quality & Quality.SPARSE > 0).mean("y").values.tolist() == [0, 0, 1]

    (tmp_path / "plots.csv").write_text(f"plot_id,x,y,side_m\na,{X0 + 150},{Y0 + 50},20")
    plot = mapper.predict(tmp_path / "plots.csv", model=model, lidar=path)
    assert plot["point_density"][0] == product.point_density.sel(y=Y0 + 50)[1]


def test_a_shore_has_the_biomass_of_its_land_though_the_water_returns_little(model, tmp_path):
    land, lake = forest(0, 200, 100, density=12), forest(1, 200, 100, density=0.2, ground_share=1)
    land, lake = (cloud[cloud["x"] > (X0 + 40) * 1000] for cloud in (land, moved(lake, classification=9)))
    land_half, lake_half = (cloud[cloud["y"] // 10_000 % 2 == half] for half, cloud in enumerate((land, lake)))
    means = [
        mapper.map(write_las(tmp_path / f"{i}.laz", cloud), model=model, output=tmp_path / str(i)).totals
        for i, cloud in enumerate((land, np.r_[land_half, lake_half]))
    ]
    whole, shore = (totals.means["agb_mg_ha"] * totals.scanned_ha for totals in means)
    assert shore / whole == pytest.approx(0.5, abs=0.1)
