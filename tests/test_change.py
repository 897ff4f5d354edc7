import numpy as np
import pytest
import shapely
import xarray as xr
from clouds import CRS, flown, forest, moved, open_product, within, write_las
from landscapes import write_polygons

import mapper
from mapper import InputError
from mapper.quality import Quality

STABLE = {n: shapely.box(220, 40 * n, 400, 40 * n + 40) for n in range(4)}


def survey_of(seed, day, scale=1.0, felled=False, density=4, width_m=400):
    """A scan of one forest on flat ground. `scale` stretches its heights, as leaves or another sensor might."""
    cloud, rng = forest(seed, width_m, 160, density), np.random.default_rng(seed)
    x, y, is_tree = cloud["x"], cloud["y"], cloud["classification"] != 2
    crowns = (17_000 + 7000 * np.sin(x / 3100) * np.sin(y / 4300)) * rng.random(len(cloud)) ** 0.3
    cloud["z"] = 300_000 + crowns * scale * is_tree * ~(within(cloud, 40, 40, 120, 120) & felled)
    return flown(cloud, day)


@pytest.fixture(scope="module")
def mapped(model, tmp_path_factory):
    def make(cloud, declared=CRS, **options):
        folder = tmp_path_factory.mktemp("survey")
        lidar = write_las(folder / "a.laz", cloud, crs=declared)
        mapper.map(lidar, **{"model": model, "output": folder / "map"} | options)
        return folder / "map"

    return make


@pytest.fixture(scope="module")
def before(mapped):
    return mapped(survey_of(0, "2015-07-01"))


@pytest.fixture(scope="module")
def after(mapped):
    return mapped(moved(survey_of(1, "2020-08-01", felled=True, width_m=440)))


def share(folder, flag):
    return float((open_product(folder).quality & flag.value > 0).mean())


def test_a_felling_is_found_and_paired_draws_cancel_elsewhere(before, after, tmp_path):
    summary = mapper.change(before, after, output=tmp_path / "out")
    change, early = open_product(tmp_path / "out"), open_product(before)
    late = open_product(after).sel(x=early.x)
    xr.testing.assert_allclose(change.agb_mg_ha_change, late.agb_mg_ha - early.agb_mg_ha)
    xr.testing.assert_allclose(change.carbon_mg_ha_change, 0.47 * change.agb_mg_ha_change)
    xr.testing.assert_allclose(
        change.agb_mg_ha_change_residual_sd, np.hypot(late.agb_mg_ha_residual_sd, early.agb_mg_ha_residual_sd)
    )
    assert summary.is_paired
    assert not any(summary.flagged_cells.get(flag.label) for flag in Quality(0xE000))
    zones = write_polygons(
        tmp_path / "z.geojson", {"felled": shapely.box(40, 40, 120, 120), "rest": shapely.box(200, 0, 400, 160)}
    )
    felled, rest = (r for r in mapper.totals(tmp_path / "out", zones=zones) if r["layer"] == "agb_mg_ha_change")
    stocks = [r for r in mapper.totals(before, zones=zones) if r["layer"] == "agb_mg_ha"]
    assert felled["total_q05"] < felled["total"] == pytest.approx(-stocks[0]["total"])
    assert felled["total_sd"] == pytest.approx(stocks[0]["total_sd"], rel=0.01)
    assert rest["total_q05"] < 0 < rest["total_q95"]
    assert (
        rest["model_error_share"] * rest["total_sd"] ** 2
        < 0.02 * stocks[1]["model_error_share"] * stocks[1]["total_sd"] ** 2
    )


def test_the_errors_of_different_models_do_not_cancel(survey, before, mapped, tmp_path, caplog):
    mapper.fit(
        survey / "plots.csv", target="agb_mg_ha", lidar=survey / "tiles", cv="none", seed=1, output=tmp_path / "m"
    )
    other = mapped(survey_of(1, "2020-07-01"), model=tmp_path / "m")
    summary = mapper.change(before, other, output=tmp_path / "out")
    row, early, late = summary.estimates[0], mapper.totals(before)[0], mapper.totals(other)[0]
    own, *apart = (r["model_error_share"] * r["total_sd"] ** 2 for r in (row, early, late))
    assert own == pytest.approx(sum(apart), rel=0.3)
    assert not summary.is_paired
    assert "different models" in caplog.text


@pytest.mark.parametrize(
    ("later", "flag"),
    [
        ({"day": "2020-03-01"}, Quality.UNLIKE_SEASON),
        ({"day": "2020-07-01", "density": 1}, Quality.UNLIKE_DENSITY),
        ({"day": "2015-07-01"}, Quality.NOT_LATER),
    ],
)
def test_unlike_surveys_are_flagged_in_the_layer_the_summary_the_totals_and_the_report(
    later, flag, before, mapped, cli
):
    status, out, _ = cli("change", before, mapped(survey_of(1, **later)), "-o", "out")
    assert (status, share("out", flag)) == (0, 1)
    with open("out/report.html", encoding="utf-8") as report:
        for text in (out, report.read(), mapper.totals("out")[0]["warning"]):
            assert "100% of the mapped area compares surveys of unlike density, season or order" in text


def test_stable_areas_take_out_an_offset_and_add_its_error(before, mapped, tmp_path):
    taller = mapped(survey_of(1, "2020-03-01", scale=1.15, felled=True))
    zones = write_polygons(
        tmp_path / "z.geojson", {"untouched": shapely.box(140, 0, 220, 160), "felled": shapely.box(40, 40, 120, 120)}
    )
    mapper.change(before, taller, output=tmp_path / "raw")
    summary = mapper.change(
        before, taller, output=tmp_path / "level", stable=write_polygons(tmp_path / "s.geojson", STABLE)
    )
    raw, level = (
        [r for r in mapper.totals(tmp_path / n, zones=zones) if r["layer"] == "agb_mg_ha_change"]
        for n in ("raw", "level")
    )
    offset = summary.offsets["agb_mg_ha"]
    assert offset.ratio > 1.1
    assert offset.area_ha == pytest.approx(2.88)
    assert abs(level[0]["mean"]) < 0.1 * raw[0]["mean"]
    assert level[0]["offset_error_share"] > 0.2
    assert level[1]["total"] == pytest.approx(raw[1]["total"])


def test_maps_whose_datums_differ_in_name_alone_are_compared(mapped, tmp_path):
    cloud = survey_of(1, "2020-07-01", width_m=100)
    europe, norway, next_zone = (mapped(cloud, f"EPSG:{code}") for code in (25832, 11022, 25833))
    assert mapper.change(europe, norway, output=tmp_path / "out").estimates[0]["total"] == 0
    with pytest.raises(InputError, match="different grids"):
        mapper.change(europe, next_zone, output=tmp_path / "other")


def test_maps_that_cannot_be_compared_are_refused(before, after, mapped, tmp_path):
    cloud = survey_of(1, "2020-07-01", width_m=100)
    faults = {
        "different grids: .* --align": (before, mapped(cloud, origin=(5, 0))),
        "Name the earlier map first": (after, before),
        "no mapped cell in common": (before, mapped(moved(cloud, east_m=1000))),
        "three different folders": (before, before),
    }
    for message, maps in faults.items():
        with pytest.raises(InputError, match=message):
            mapper.change(*maps, output=tmp_path / "out")
    bare = write_polygons(tmp_path / "s.geojson", {"": shapely.box(40, 40, 120, 120)})
    with pytest.raises(InputError, match="too little agb_mg_ha"):
        mapper.change(before, after, output=tmp_path / "out", stable=bare)
    aligned = mapped(cloud, align=before / "cog/quality.tif")
    assert mapper.change(before, aligned, output=tmp_path / "out").estimates[0]["area_ha"] == pytest.approx(1.6)
    with pytest.raises(InputError, match="not a map of stocks"):
        mapper.change(before, tmp_path / "out", output=tmp_path / "again")
