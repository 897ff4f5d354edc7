"""Real plots and tiles, where the collection is at hand."""

import csv

import numpy as np
import pyproj
import pytest
from cleaning_scores import GROUND_TILES, ground_differences, measured_plots, roof_share
from clouds import mapped, open_product, refused
from stands import CLEARED_SHARES, cleared_stands, young_stands

import mapper
from mapper.api.lidar_options import LidarOptions
from mapper.api.plot_source import PlotSource
from mapper.cells.variables import COLUMN
from mapper.field.table import Reading
from mapper.settings import Settings


@pytest.fixture(scope="module")
def vercors(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vercors")
    return mapper.fit(data / "plots/vercors/plots.csv", target=["agb_mg_ha", "stems_ha"], cv="site", output=folder)


def assert_accurate(scores, highest_rmse):
    assert scores["rmse"] <= highest_rmse
    assert abs(scores["relative_bias"]) < 0.03
    assert 0.85 <= scores["coverage"] <= 0.95


def test_vercors_is_accurate_at_new_sites_and_maps_two_forests(vercors, data, tmp_path):
    assert vercors.cell_m == 27
    assert_accurate(vercors.targets["agb_mg_ha"]["validation"], 39.5)
    assert_accurate(vercors.targets["stems_ha"]["validation"], 190)
    for name in ("chablais", "bc_strip"):
        totals = mapper.map(data / "tiles" / name, model=vercors.output, output=tmp_path / name).totals
        product = open_product(tmp_path / name)
        assert 50 < totals.means["agb_mg_ha"] < 400
        assert ((product.agb_mg_ha >= 0) == (product.coverage > 0)).all()


def test_cleared_and_young_stands_get_their_share_of_biomass(vercors, data, tmp_path):
    whole, changed = cleared_stands(data / "plots/vercors", vercors.output, tmp_path, every=3)
    for share in CLEARED_SHARES:
        np.testing.assert_allclose(changed[share] / whole, 1 - share, atol=0.1)
    closed, sparse = young_stands(vercors.output, tmp_path)
    assert 10 < closed < 35
    assert 0 < sparse < 5


def test_the_vercors_trees_give_back_its_plots(data):
    folder = data / "plots/vercors"
    found = mapper.plots(folder / "trees.csv", plots=folder / "plots.csv", min_dbh=7.5).columns
    published = np.genfromtxt(folder / "plots.csv", delimiter=",", names=True)
    for name in ("agb_mg_ha", "volume_m3_ha"):
        np.testing.assert_allclose(found[name], published[name], rtol=1e-3)
    # The source's own lists and totals disagree on four plots.
    for name in ("basal_area_m2_ha", "stems_ha"):
        assert np.isclose(found[name], published[name], rtol=1e-3).sum() >= 92


def test_the_amazon_trees_give_back_its_plots_and_chave_its_trees(data):
    folder = data / "plots/amazon"
    found = mapper.plots(folder / "trees.csv", plots=folder / "plots.csv").columns
    with (folder / "plots.csv").open() as file:
        np.testing.assert_allclose(found["agb_mg_ha"], [float(r["agb_mg_ha"]) for r in csv.DictReader(file)], rtol=2e-3)
    listed, chave = (
        mapper.plots(folder / "trees.csv", only={"form": "tree"}, equation=name).columns for name in (None, "chave2014")
    )
    np.testing.assert_allclose(chave["agb_mg_ha"], listed["agb_mg_ha"], rtol=2e-3)


def test_on_the_danish_test_plots_the_hbm_beats_least_squares(data, tmp_path):
    options = {"predictors": ["h_*", "IR_", "temp_diff_days"], "split": "split", "model": ["linear", "hbm"]}
    linear, hbm = mapper.compare(
        data / "tables/denmark_nfi.csv", target="agb_mg_ha=BMag_ha", output=tmp_path, **options
    ).rows
    assert (linear["plots"], round(linear["r2"], 3)) == (914, 0.742)
    assert hbm["rmse_difference_q95"] < 0
    assert 0.85 <= hbm["coverage"] <= 0.95


@pytest.mark.slow
def test_a_network_on_vercors_beats_the_random_forest_and_maps(data, tmp_path):
    table, model = data / "plots/vercors/plots.csv", tmp_path / "model"
    scores = mapper.fit(table, target="agb_mg_ha", model="mamba-small", output=model).targets["agb_mg_ha"]["validation"]
    assert scores["design"] == "4 folds of whole sites"
    assert scores["r2"] > 0.757
    assert 0.85 <= scores["coverage"] <= 0.97
    assert (
        50 < mapper.map(data / "tiles/chablais", model=model, output=tmp_path / "map").totals.means["agb_mg_ha"] < 400
    )


@pytest.mark.slow
def test_amazon_plots_in_four_crss_agree_with_the_published_table_and_fit(data, tmp_path):
    table = data / "plots/amazon/plots.csv"
    source = PlotSource(table, Reading(), None, LidarOptions.of(None, "raw", None), 1, None)
    found, _ = source.scan(source.read({}), Settings(), variables=True)
    plots, placed, measured = found.plots, found.placed, found.measured
    with (data / "tables/amazon_metrics.csv").open() as file:
        published = {row["plot_id"]: float(row["h_p95"]) for row in csv.DictReader(file)}
    assert len({plot.crs for plot in placed}) == 4
    errors = measured.variables[:, COLUMN["H95"]] - [published[plot.id] for plot in plots]
    assert np.median(np.abs(errors)) < 0.05
    scores = mapper.fit(table, target="agb_mg_ha", output=tmp_path).targets["agb_mg_ha"]["validation"]
    assert (scores["plots"], scores["design"]) == (143, "10 folds of whole sites")
    assert_accurate(scores, 70.5)


def test_one_site_of_eucalyptus_maps_its_farm(data, tmp_path, caplog):
    mapper.fit(data / "plots/eucalyptus/plots.csv", target="volume_m3_ha", cv="none", output=tmp_path / "model")
    totals = mapper.map(data / "tiles/eucalyptus_farm", model=tmp_path / "model", output=tmp_path / "map").totals
    assert totals.scanned_ha == pytest.approx(11.76, rel=0.01)
    assert 100 < totals.means["volume_m3_ha"] < 500
    assert "flagged as withheld" in caplog.text


def test_laz_and_its_copc_copy_give_identical_variables(data, tmp_path):
    for name in ("Nsb_Verdal.laz", "Nsb_Verdal.copc.laz"):
        mapper.metrics(data / "tiles/norway" / name, output=tmp_path / name)
    assert open_product(tmp_path / "Nsb_Verdal.laz").identical(open_product(tmp_path / "Nsb_Verdal.copc.laz"))


REFUSALS = {
    "in feet .* no unit for z": "ept_pdal 1_4_w_evlr.laz autzen_trim.laz autzen-thin-srs.las",
    "false origin may be in feet or in metres": "lots_of_vlr.las",
    "only if its x and y are feet": "simple.copc.laz simple_with_page.copc.laz",
    "coordinates are not degrees": "simple1_4.las",
    "cut short": "1.2-no-points.las",
    "no points in": "no-points.las",
    "LASzip 1": "simple-laszip-compressor-version-1.2r0.laz",
}


def test_every_format_sample_is_mapped_or_refused_for_its_true_cause(data, tmp_path):
    causes = {name: cause for cause, names in REFUSALS.items() for name in names.split()}
    with (data / "formats/index.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if not row["file"].startswith("ept")]
    rows += [{"file": "ept_lasr", "header_count": 73_403, "crs_kind": "projected"}, {"file": "ept_pdal"}]
    for path, row in ((data / "formats" / row["file"], row) for row in rows):
        if path.name in causes or not row["crs_kind"]:
            refused(path, tmp_path, rf"(?=.*{path.name}).*{causes.get(path.name, 'has no readable CRS')}")
        else:
            assert mapper.metrics(path, output=tmp_path / path.name).totals.points == int(row["header_count"])


@pytest.mark.parametrize(
    ("name", "delivery", "longitude", "latitude"),
    [
        ("pdal/mvk-thin.las", {}, -91.15, 32.99),
        ("pdal/autzen-thin-srs.las", {"z_unit": "ft"}, -123.07, 44.06),
        ("laspy/autzen_trim.laz", {"z_unit": "ft"}, -123.07, 44.05),
        ("laspy/simple.copc.laz", {"xy_unit": "ft"}, -123.07, 44.06),
        ("ept_pdal", {"z_unit": "ft"}, -123.07, 44.06),
    ],
)
def test_samples_in_feet_land_where_they_were_flown(data, name, delivery, longitude, latitude, tmp_path):
    product = mapped(data / "formats" / name, tmp_path, delivery=delivery)
    to_degrees = pyproj.Transformer.from_crs(product.spatial_ref.crs_wkt, "EPSG:4326", always_xy=True)
    found = to_degrees.transform(float(product.x.mean()), float(product.y.mean()))
    np.testing.assert_allclose(found, (longitude, latitude), atol=0.01)
    assert 15 < product.metrics.sel(metric="Hmax").max() < 60


@pytest.mark.slow
def test_ground_found_in_real_tiles_gives_the_heights_of_their_own_classes(data, tmp_path):
    differences = [ground_differences(data / "tiles" / name, tmp_path / name) for name in GROUND_TILES]
    assert np.mean(np.concatenate(differences) <= 0.5) >= 0.99
    assert min(np.mean(own <= 0.3) for own in differences) >= 0.95


@pytest.mark.slow
def test_ground_found_in_the_amazon_plots_gives_their_heights_and_no_plot_has_roofs(data):
    for name in ("amazon", "vercors", "eucalyptus", "montmorency"):
        own = measured_plots(data / "plots" / name)
        assert roof_share(own) < 0.005
        if name == "amazon":
            found = measured_plots(data / "plots" / name, ground="classify")
            assert np.mean(np.abs(found.variables - own.variables)[:, COLUMN["H95"]] <= 0.5) >= 0.9
