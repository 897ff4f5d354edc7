import csv
import json
import shutil
from collections import defaultdict

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import xarray as xr
from clouds import CRS, X0, Y0, forest, open_product, write_las
from exactextract import exact_extract
from exactextract.feature import JSONFeatureSource
from landscapes import TRUE_CORRELATION, Landscape, field, write_polygons

import mapper
from mapper import InputError
from mapper.cells.footprints import Layout
from mapper.grid import Box, Grid
from mapper.models.correlation import ASSUMED, Correlation, design_effects, fit_correlation
from mapper.models.folds import Grouping
from mapper.products.raster import Raster
from mapper.products.totals.correlated import CorrelatedSum
from mapper.products.totals.zones import Zone

STAND = shapely.Point(5100, 300).buffer(330).difference(shapely.box(5000, 200, 5070, 290))


def totals(product, tmp_path, shapes, layer="agb_mg_ha", system=CRS, **options):
    zones = write_polygons(tmp_path / "zones.geojson", shapes, system=system)
    return {row["zone"]: row for row in mapper.totals(product, zones=zones, **options) if row["layer"] == layer}


def voronoi(count, width_m, height_m):
    points = shapely.multipoints(np.random.default_rng(count).random((count, 2)) * (width_m, height_m))
    cells = shapely.voronoi_polygons(points, extend_to=shapely.box(-500, -500, width_m + 500, height_m + 500))
    return {f"district {number}": cell for number, cell in enumerate(cells.geoms)}


@pytest.mark.parametrize("seed", range(5))
def test_shares_of_cells_are_those_of_shapelys_intersections(seed):
    rng, raster = np.random.default_rng(seed), Raster(Grid(10_000), Box(0, 0, 12, 9), CRS)
    corners = rng.uniform(-30, 150, (14, 2)).round(-(seed % 2) or 6)
    shape = shapely.make_valid(shapely.Polygon(corners), method="structure", keep_collapsed=False)
    zone, window = Zone.of("", shape := shape.difference(shapely.Point(50, 50).buffer(12)), raster), Box(2, 1, 11, 8)
    rows, columns = np.mgrid[1:8, 2:11]
    cells = shapely.box(columns * 10, 80 - rows * 10, columns * 10 + 10, 90 - rows * 10)
    np.testing.assert_allclose(zone.shares(window), shapely.area(shapely.intersection(cells, shape)) / 100, atol=1e-6)


@pytest.mark.parametrize(("range_m", "tolerance"), [(30, 0.01), (400, 0.01), (3000, 0.02), (100_000, 0.01)])
def test_the_correlated_variance_is_the_sum_over_all_pairs(range_m, tolerance):
    rng, zone = np.random.default_rng(0), Box(200, 230, 560, 530)
    correlation, deviations = Correlation(range_m=range_m, share=1, source=""), np.zeros((1, 600, 600))
    # Patches that straddle the chunks' edges, and one far from them.
    for x, y in ((240, 240), (495, 250), (250, 495), (400, 330)):
        deviations[0, y : y + 30, x : x + 30] = rng.random((30, 30))
    pairs = CorrelatedSum(zone, Layout(Grid(20_000), 20_000), correlation, 1)
    for chunk in zone.blocks(256):
        pairs.add(window := chunk.clip(zone), deviations[:, window.y0 : window.y1, window.x0 : window.x1])
    cells, values = np.argwhere(deviations[0]) * 20.0, deviations[deviations > 0]
    expected = values @ np.exp(-3 * np.linalg.norm(cells[:, None] - cells, axis=2) / range_m) @ values
    assert pairs.finish()[0] == pytest.approx(expected, rel=tolerance)


def test_each_part_of_the_error_is_what_its_definition_gives(county, tmp_path):
    given = {"correlation_range": 250, "correlated_fraction": 0.4}
    row = totals(county, tmp_path, {"a": shapely.box(4800, 0, 5500, 600)}, "carbon_mg_ha", **given)["a"]
    cells = xr.open_zarr(county / "map.zarr").sel(x=slice(X0 + 4800, X0 + 5500), y=slice(Y0 + 600, Y0))
    draws = cells.agb_mg_ha_draws.to_numpy().astype("f8").sum(axis=(1, 2)) * 0.04
    biomass, own = float(cells.agb_mg_ha.sum()) * 0.04, cells.agb_mg_ha_residual_sd.to_numpy().ravel() * 0.04
    xy = np.dstack(np.meshgrid(cells.x, cells.y)).reshape(-1, 2)
    between = np.exp(-3 * np.linalg.norm(xy[:, None] - xy, axis=2) / 250)
    parts = {"model": draws.var(), "residual": 0.6 * own @ own, "correlated": 0.4 * own @ between @ own}
    parts = {name: 0.47**2 * variance for name, variance in parts.items()} | {"factor": (0.013 * biomass) ** 2}
    assert (row["area_ha"], row["total"]) == pytest.approx((42, 0.47 * biomass), rel=1e-5)
    for name, variance in parts.items():
        assert row[f"{name}_error_share"] * row["total_sd"] ** 2 == pytest.approx(variance, rel=0.01)
    assert (row["total_q95"] - row["total_q05"]) / row["total_sd"] == pytest.approx(3.29, rel=0.04)
    assert (row["correlation_range_m"], row["correlation_source"]) == (250, "given by the user")


@pytest.mark.parametrize("system", [CRS, "EPSG:4326"])
def test_zones_that_partition_the_map_add_up_to_it(county, system, tmp_path):
    rows = totals(county, tmp_path, voronoi(40, 5800, 5400), system=system).values()
    whole = mapper.totals(county)[0]
    assert whole["area_ha"] == pytest.approx((270 * 290 - 1500) * 0.04)
    assert whole["land"] == "all land"
    for column in ("area_ha", "total"):
        assert sum(row[column] or 0 for row in rows) == pytest.approx(whole[column], rel=1e-6)
    assert whole["total"] == json.loads((county / "run.json").read_text())["estimates"][0]["total"]


def test_means_agree_with_exactextract(county, tmp_path):
    rows = totals(county, tmp_path, voronoi(12, 5800, 5400) | {"stand": STAND}, "co2e_mg_ha")
    zones = JSONFeatureSource(json.loads((tmp_path / "zones.geojson").read_text())["features"])
    with rasterio.open(county / "cog/co2e_mg_ha.tif") as cog:
        found = [feature["properties"] for feature in exact_extract(cog, zones, ["mean", "count"])]
    for row, expected in zip(rows.values(), found, strict=True):
        assert (row["mean"], row["area_ha"]) == pytest.approx((expected["mean"], expected["count"] * 0.04), rel=1e-5)


def test_unmapped_land_is_reported_and_not_counted_as_zero(county, tmp_path, caplog):
    lake, shore = shapely.box(4800, 2400, 5400, 3400), shapely.box(4200, 2400, 4800, 3400)
    shapes = {"both": lake | shore, "shore": shore, "lake": lake, "abroad": shapely.box(-9000, 0, -8000, 10)}
    rows = totals(county, tmp_path, shapes)
    assert (rows["both"]["unmapped_share"], rows["both"]["zone_area_ha"]) == pytest.approx((0.5, 120))
    assert rows["both"]["mean"] == pytest.approx(rows["shore"]["mean"])
    for name in ("lake", "abroad"):
        assert [rows[name][column] for column in ("area_ha", "total", "mean", "unmapped_share")] == [0, None, None, 1]
    assert "2 zones hold no mapped cell" in caplog.text
    assert "Zones overlap" in caplog.text


def test_a_partly_scanned_cell_counts_by_its_coverage(model, tmp_path):
    mapper.map(write_las(tmp_path / "a.laz", forest(0, 70, 40)), model=model, output=tmp_path / "map")
    store, row = open_product(tmp_path / "map"), mapper.totals(tmp_path / "map")[0]
    assert 0.28 <= row["area_ha"] < 0.29
    assert row["total"] == pytest.approx(float((store.agb_mg_ha * store.coverage).sum()) * 0.04, rel=1e-6)
    assert row["unmapped_share"] == pytest.approx(1 - row["area_ha"] / 0.32, abs=1e-5)


def test_the_size_of_the_cells_changes_neither_a_total_nor_its_error(survey, model, product, tmp_path):
    usual = mapper.totals(product, correlation_range=150)[0]
    for cell in (10, 100):
        mapper.map(survey / "tiles", model=model, cell=cell, output=tmp_path / str(cell))
        row = mapper.totals(tmp_path / str(cell), correlation_range=150)[0]
        assert row["total"] == pytest.approx(usual["total"], rel=0.02)
        for part in ("residual", "correlated"):
            own, expected = (r["total_sd"] * r[f"{part}_error_share"] ** 0.5 for r in (row, usual))
            assert own == pytest.approx(expected, rel=0.12)


def test_intervals_hold_a_simulated_truth_where_added_variances_do_not(stands):
    held = defaultdict(list)
    for seed in range(4):
        for quantity, _, hectares, holds in Landscape(stands, seed).trials(window_cells=100):
            held[quantity == "stock", hectares].append([holds["fitted"], holds["added"]])
    for (_, hectares), found in held.items():
        fitted, added = np.mean(found, axis=0)
        # The zones of a landscape share its errors, so these few trials are worth about 30.
        assert 0.78 < fitted < 0.99
        assert added < (0.5 if hectares == 100 else fitted)


@pytest.mark.parametrize("true", [TRUE_CORRELATION, Correlation(range_m=100, share=0.02, source="")])
def test_the_correlation_is_recovered_from_near_plots_and_assumed_for_far_ones(true):
    rng = np.random.default_rng(0)
    rows, columns = np.divmod(rng.choice(150 * 150, 2000, replace=False), 150)
    sites, positions_m = columns // 50, np.column_stack([rows, columns, 0 * rows]) * 25.0
    observed = 100 + 10 * field((150, 150), true, 25, rng)[rows, columns] + 8 * sites
    held_out = np.repeat([[100.0], [80], [120]], 2000, axis=1)
    found = fit_correlation(observed, held_out, Grouping.located(sites, positions_m, 8))
    # A short range and a small share cannot be told apart, so they are judged by the error that they give 100 ha.
    lags_m = 25 * np.hypot(*np.mgrid[-40:41, -40:41])
    own, expected, assumed = (np.sqrt(1 - c.share + c.share * c.at(lags_m).sum()) for c in (found, true, ASSUMED))
    # Plots cannot rule out a faint correlation of long range, so without any the fit errs wide.
    assert 0.75 * expected < own < max(1.25 * expected, assumed / 4)
    assert fit_correlation(observed, held_out, Grouping.located(sites, positions_m * 40, 8)) == ASSUMED


def test_clustered_plots_count_for_less_and_scattered_ones_in_full():
    rng, sites = np.random.default_rng(0), np.zeros(80, int)
    scattered = np.pad(rng.uniform(0, 20_000, (80, 2)), ((0, 0), (0, 1)))
    # Four plots on one spot share 0.6 of their variance, which makes that of their mean 1 + 3 × 0.6 times as large.
    for positions_m, expected in ((scattered, 1), (scattered / 100, 1), (scattered[:20].repeat(4, axis=0), 2.8)):
        assert design_effects(TRUE_CORRELATION, positions_m, sites)[0] == pytest.approx(expected, rel=0.03)


def write_sample(path, county, rng, count, bias=1.0, cluster_size=1):
    store = xr.open_zarr(county / "map.zarr").agb_mg_ha.load()
    x, y = rng.uniform(0, 4000, (2, count)).repeat(cluster_size, axis=1) + np.array([[X0], [Y0]])
    mapped = store.sel(x=xr.DataArray(x), y=xr.DataArray(y), method="nearest").to_numpy()
    values = mapped * bias * rng.uniform(0.7, 1.3, count).repeat(cluster_size)
    lines = [f"{n},{n // cluster_size},{x[n]},{y[n]},{CRS},{values[n]}" for n in range(len(x))]
    path.write_text("\n".join(["plot_id,cluster,x,y,crs,agb_mg_ha", *lines]))
    return path, values - mapped


def test_a_probability_sample_corrects_a_biased_map(county, tmp_path):
    sample, residuals = write_sample(tmp_path / "plots.csv", county, np.random.default_rng(0), 300, bias=1.2)
    shapes = {"sampled": shapely.box(0, 0, 4000, 4000), "small": shapely.box(0, 0, 150, 150)}
    rows = totals(county, tmp_path, shapes, plots=sample)
    row = rows["sampled"]
    assert row["plots"] == 300
    assert row["assisted_mean"] == pytest.approx(row["mean"] + residuals.mean())
    assert row["assisted_mean_sd"] == pytest.approx(residuals.std(ddof=1) / 300**0.5)
    assert row["total_q95"] < row["assisted_total_q05"] < 1.2 * row["total"] < row["assisted_total_q95"]
    assert rows["small"]["assisted_total"] is None


def test_the_plots_of_a_cluster_are_one_observation(county, tmp_path):
    found = []
    for size in (1, 4):
        sample, _ = write_sample(tmp_path / "plots.csv", county, np.random.default_rng(0), 50, cluster_size=size)
        found.append(mapper.totals(county, plots=sample)[0]["assisted_total_sd"])
    assert found[0] == pytest.approx(found[1])
    sample.write_text(sample.read_text().replace("cluster", "site"))
    with pytest.raises(InputError, match="--column cluster=site"):
        mapper.totals(county, plots=sample)


def test_zone_names_stay_text_in_a_spreadsheet(county, cli, tmp_path):
    names = ["=1+1", 'Öster, "västra"', "@SUM(A1)", "007"]
    write_polygons(tmp_path / "z.geojson", dict.fromkeys(names, STAND), field="NAME")
    status, out, _ = cli("totals", county, "--zones", "z.geojson", "-o", "t.csv")
    assert status == 0
    assert "all land" in out
    with open(tmp_path / "t.csv", encoding="utf-8") as file:
        assert list(dict.fromkeys(row["zone"] for row in csv.DictReader(file))) == [
            "'=1+1",
            names[1],
            "'@SUM(A1)",
            "007",
        ]
    assert "exists" in cli("totals", county, "-o", "t.csv")[2]


def test_invalid_polygons_are_mended_and_features_of_one_name_joined(county, tmp_path, caplog):
    bow = shapely.Polygon([(0, 0), (200, 200), (200, 0), (0, 200)])
    doubled = shapely.MultiPolygon([shapely.box(1000, 0, 1200, 100), shapely.box(1100, 0, 1300, 100)])
    parts = [("two", shapely.box(2000, 0, 2200, 100)), ("two", shapely.box(2100, 0, 2400, 100))]
    rows = totals(county, tmp_path, [("bow", bow), ("doubled", doubled), *parts])
    assert [row["area_ha"] for row in rows.values()] == pytest.approx([2, 3, 4])
    assert "features 1, 2 were not valid" in caplog.text
    assert "share a name are one zone: two" in caplog.text


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_bad_zones_are_refused(county, tmp_path):
    def written(name, shape, **options):
        pyogrio.raw.write(tmp_path / name, shapely.to_wkb([shape]), [], [], geometry_type=shape.geom_type, **options)
        return tmp_path / name

    inside = shapely.box(X0, Y0, X0 + 100, Y0 + 100)
    written("two.gpkg", inside, crs=CRS, layer="a")
    faults = {
        "has no CRS": written("none.shp", inside),
        "has no CRS.": written("none.gpkg", inside),
        "not a polygon": written("line.gpkg", inside.boundary, crs=CRS),
        "No zone of .* lies on mapped cells": written("far.gpkg", inside, crs="EPSG:32632"),
        "holds the layers a, b": written("two.gpkg", inside, crs=CRS, layer="b"),
        "Cannot read": tmp_path / "missing.gpkg",
    }
    for message, zones in faults.items():
        with pytest.raises(InputError, match=message):
            mapper.totals(county, zones=zones)
    assert mapper.totals(county, zones=f"{tmp_path}/two.gpkg#b")[0]["area_ha"] == pytest.approx(1)


def test_only_a_whole_map_of_stocks_has_totals(product, county, tmp_path):
    with pytest.raises(InputError, match="holds only lidar variables"):
        mapper.totals(county.with_name("variables"))
    copy = shutil.copytree(product, tmp_path / "copy")
    for chunk in ("agb_mg_ha_draws/c/0/0/0", "coverage/c/0/0"):
        (copy / "map.zarr" / chunk).unlink()
        with pytest.raises(InputError, match="missing or damaged"):
            mapper.totals(copy)
    (copy / "run.json").rename(copy / "incomplete.json")
    with pytest.raises(InputError, match="is an unfinished product"):
        mapper.totals(copy)
    with pytest.raises(InputError, match="is not a product"):
        mapper.totals(tmp_path)
