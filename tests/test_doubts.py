"""A model that is used where it should not be."""

import re

import numpy as np
import pytest
from clouds import X0, Y0, flown, forest, open_product, write_las

import mapper
from mapper import crs
from mapper.models.sites import SiteMap, Sites
from mapper.quality import Quality

UNLIKE = "of the mapped area is unlike the model's plots"


@pytest.fixture(scope="module")
def summer(survey, tmp_path_factory):
    """A model of plots that were flown in July, which does not thin."""
    folder = tmp_path_factory.mktemp("summer")
    header, *rows = (survey / "plots.csv").read_text().splitlines()
    (folder / "plots.csv").write_text("\n".join([f"{header},lidar_date", *(f"{row},2019-07-20" for row in rows)]))
    options = {"target": "agb_mg_ha", "lidar": survey / "tiles", "cv": "none", "settings": {"thin": False}}
    mapper.fit(folder / "plots.csv", output=folder / "model", **options)
    return folder / "model"


def flagged(cloud, model, tmp_path, flag):
    totals = mapper.map(write_las(tmp_path / "a.laz", cloud), model=model, output=tmp_path / "out").totals
    assert totals.flagged_cells[flag.label] == (open_product(tmp_path / "out").quality & flag.value > 0).sum()
    return totals.flagged_cells[flag.label] / totals.cells


@pytest.mark.parametrize(("day", "expected"), [("2021-03-10", 1), ("2021-09-20", 0), (None, 0)])
def test_leaf_off_flights_are_flagged_for_leaf_on_plots(day, expected, summer, tmp_path):
    assert flagged(flown(forest(0), day) if day else forest(0), summer, tmp_path, Quality.OTHER_SEASON) == expected
    assert ("another season" in mapper.totals(tmp_path / "out")[0]["warning"]) == expected
    assert ("was not compared" in (tmp_path / "out/report.html").read_text()) == (day is None)


def test_far_denser_lidar_is_flagged_unless_it_is_thinned(summer, model, tmp_path):
    cloud = flown(forest(0, 60, 60, density=60), "2021-07-01")
    assert flagged(cloud, summer, tmp_path / "a", Quality.DENSE) == 1
    assert flagged(cloud, model, tmp_path / "b", Quality.DENSE) == 0


def test_the_models_own_forest_is_seldom_flagged(product):
    row = mapper.totals(product)[0]
    assert (row["warning"], row["new_site_share"]) == ("", 0)
    assert row["extrapolated_share"] < 0.12


def test_a_forest_of_another_structure_is_obvious_though_its_height_is_usual(model, cli, tmp_path):
    cloud = forest(0)
    # A dense, even plantation that lets no pulse into its understorey.
    cloud["z"] = np.where(cloud["classification"] == 2, 0, np.random.default_rng(0).normal(22_000, 300, len(cloud)))
    status, out, err = cli("map", write_las(tmp_path / "a.laz", cloud), "--model", model, "-o", "out")
    assert status == 0
    assert "flagged extrapolated" in err
    for text in (out, cli("totals", "out")[1], (tmp_path / "out/report.html").read_text().replace("&#39;", "'")):
        assert f"100% {UNLIKE}" in text


def test_a_model_from_far_away_is_obvious_however_like_the_forest_looks(model, cli, tmp_path):
    status, out, _ = cli(
        "map", write_las(tmp_path / "a.laz", forest(0), crs="EPSG:32610"), "--model", model, "-o", "out"
    )
    assert status == 0
    for text in (out, cli("totals", "out")[1], (tmp_path / "out/report.html").read_text()):
        assert re.search(r"plots are over \d,000 km away", text)


def test_no_cell_is_far_above_the_largest_plot(survey, model, tmp_path):
    largest = np.genfromtxt(survey / "plots.csv", delimiter=",", names=True)["agb_mg_ha"].max()
    cloud = forest(0)
    cloud["z"] = np.where(
        cloud["classification"] == 2, 0, np.random.default_rng(0).uniform(95_000, 125_000, len(cloud))
    )
    for cell in (20, 100):
        mapper.map(write_las(tmp_path / "a.laz", cloud), model=model, cell=cell, output=tmp_path / str(cell))
        store, row = open_product(tmp_path / str(cell)), mapper.totals(tmp_path / str(cell))[0]
        assert 1.5 * largest <= float(store.agb_mg_ha.max()) < 1.65 * largest
        np.testing.assert_allclose(store.agb_mg_ha_draws.astype("f8").mean("draw"), store.agb_mg_ha, rtol=1e-3)
        assert row["mean"] < 1.65 * largest
        assert row["extrapolated_share"] == 1


def test_the_flag_for_a_new_site_places_no_plot_within_kilometres():
    def lacking(nudge_m):
        lonlat = crs.transform(
            np.add([(2000, 3000), (2500 + nudge_m, 6000)], (X0, Y0)), "EPSG:32633", crs.LONGITUDE_LATITUDE
        )
        places = np.mgrid[-20_000:30_000:250, -20_000:30_000:250].reshape(2, -1).T + np.array([X0, Y0], float)
        sites = SiteMap.of(Sites.of(["a", "b"], lonlat), "EPSG:32633")
        assert (sites.assign(places)[sites.lacks_plots(places)] < 0).all()
        return sites.lacks_plots(places)

    assert (~lacking(0)).sum() == 40 * 40
    np.testing.assert_array_equal(lacking(0), lacking(1000))


@pytest.mark.slow
def test_real_models_tell_their_own_forest_from_others(data, tmp_path):
    shares = {}
    for name in ("vercors", "amazon"):
        mapper.fit(data / "plots" / name / "plots.csv", target="agb_mg_ha", cv="none", output=tmp_path / name)
    for name, other in (("vercors", "vercors"), ("vercors", "amazon"), ("amazon", "eucalyptus")):
        quality = mapper.predict(data / "plots" / other / "plots.csv", model=tmp_path / name)["quality"]
        shares[name, other] = np.mean(quality & Quality.EXTRAPOLATED.value > 0)
    assert shares.pop(("vercors", "vercors")) == 0
    assert min(shares.values()) > 0.5
