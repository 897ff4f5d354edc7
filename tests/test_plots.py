"""Plots cut from lidar."""

import csv
import math

import numpy as np
import pytest
from clouds import CRS, X0, Y0, forest, moved, open_product, write_las, write_tiles

import mapper
from mapper import InputError, crs
from mapper.engine import plots as engine_plots


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row))
        writer.writeheader()
        writer.writerows(rows)
    return path


def circle(plot_id, east, north, **more):
    return {"plot_id": plot_id, "x": X0 + east, "y": Y0 + north, "crs": CRS, "radius_m": 11.28} | more


def test_a_plot_is_predicted_exactly_like_the_cell_under_it(survey, model, product, tmp_path):
    x, y = 600_240, 5_400_240  # where four tiles meet
    square = f"POLYGON (({x} {y}, {x + 20} {y}, {x + 20} {y + 20}, {x} {y + 20}, {x} {y}))"
    table = write_rows(tmp_path / "plots.csv", [{"plot_id": "a", "wkt": square}])
    predicted = mapper.predict(table, model=model, lidar=survey / "tiles")
    cell = open_product(product).sel(x=x + 10, y=y + 10)
    for name in list(predicted)[1:]:
        assert predicted[name][0] == pytest.approx(float(cell[name]), rel=1e-5)


def test_plots_may_differ_in_crs_from_each_other_and_from_their_lidar(model, tmp_path):
    cloud = forest(0, density=8)
    write_las(tmp_path / "utm33.laz", cloud)
    write_las(tmp_path / "other/utm34.laz", cloud, crs="EPSG:32634")
    write_las(tmp_path / "bare.laz", cloud, crs=None)
    ((lon, lat),) = crs.transform((X0 + 60, Y0 + 50), CRS, "EPSG:4326")
    rows = [
        circle("plain", 60, 50, laz="utm33.laz"),
        circle("degrees", 0, 0, laz="utm33.laz") | {"x": lon, "y": lat, "crs": "EPSG:4326"},
        circle("cloud takes the plot's", 60, 50, laz="bare.laz", crs="EPSG:3006"),
        circle("plot takes the cloud's", 60, 50, laz="other\\utm34.laz", crs=""),
        circle("from an archive", 60, 50, crs="EPSG:32634"),
    ]
    table = write_rows(tmp_path / "plots.csv", [row | {"site": "site_1"} for row in rows])
    predicted = mapper.predict(table, model=model, lidar=[tmp_path / "utm33.laz", tmp_path / "other"])
    assert predicted["agb_mg_ha"][0] > 0
    np.testing.assert_allclose(predicted["agb_mg_ha"], predicted["agb_mg_ha"][0], rtol=1e-5)


def test_each_touched_file_is_read_once_and_workers_change_nothing(model, tmp_path, monkeypatch):
    tiles = write_tiles(tmp_path / "tiles", forest(1, 900, 100, density=2), [150, 300, 450, 600, 750], [])
    table = write_rows(tmp_path / "plots.csv", [circle(f"p{east}", east, 50) for east in (60, 830, 150, 220)])
    on_cluster = mapper.predict(table, model=model, lidar=tiles, workers=2)
    names, read_points = [], engine_plots.read_points
    monkeypatch.setattr(
        engine_plots, "read_points", lambda file, *rest: names.append(file.location.name) or read_points(file, *rest)
    )
    np.testing.assert_equal(mapper.predict(table, model=model, lidar=tiles), on_cluster)
    assert sorted(names) == [tiles[i].name for i in (0, 1, 5)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (circle("b", 5000, 50), "misses the lidar, so its x, y or crs may be swapped or wrong"),
        (circle("b", 5000, 50, laz="a.laz"), "misses the lidar"),
        (circle("b", 50, 50) | {"x": Y0 + 50, "y": X0 + 50}, "would not if its x and y were swapped"),
        (circle("b", 0, 0) | {"x": 13.4, "y": 54.1, "crs": ""}, "--fill crs=EPSG:4326"),
        (circle("b", 50, 50, crs="EPSG:4326"), "misses the lidar"),
        (circle("b", 50, 50, laz="gone.laz"), "gone.laz does not exist"),
        (circle("b", 250, 50, laz="groundless.laz"), "no ground point"),
        (circle("b", 50, 50, radius_m=1128), "at most 1000 m wide"),
    ],
)
def test_a_plot_that_cannot_be_measured_is_named(model, row, message, tmp_path):
    write_las(tmp_path / "a.laz", forest(0))
    write_las(tmp_path / "groundless.laz", np.r_[forest(0), moved(forest(0, ground_share=0), 200)])
    table = write_rows(tmp_path / "plots.csv", [row])
    with pytest.raises(InputError, match=rf"line 2 \(plot b\).*{message}"):
        mapper.predict(table, model=model, lidar=tmp_path / "a.laz", output=tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_predictions_are_written_as_text_and_never_over_the_plots(model, tmp_path, caplog):
    lidar = write_las(tmp_path / "a.laz", forest(0))
    rows = [circle("=1+1", 50, 50), circle("007", 9, 50), circle("edge", 100, 50), circle("lost", 900, 50)]
    table = write_rows(tmp_path / "plots.csv", rows)
    mapper.predict(table, model=model, lidar=lidar, output=tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["plot_id"] for row in rows] == ["'=1+1", "007", "edge", "lost"]
    assert list(rows[0])[:5] == ["plot_id", "agb_mg_ha", "agb_mg_ha_sd", "agb_mg_ha_q05", "agb_mg_ha_q95"]
    assert float(rows[1]["agb_mg_ha"]) == 0
    assert math.isclose(float(rows[2]["coverage"]), 0.6, abs_tol=0.05)
    assert (rows[3]["agb_mg_ha"], rows[3]["quality"]) == ("", "1")
    assert "flagged partial_coverage: edge" in caplog.text
    assert "Plot lost is left out: it misses the lidar" in caplog.text
    for output, overwrite in ((tmp_path / "out.csv", False), (table, True)):
        with pytest.raises(InputError, match=output.name):
            mapper.predict(table, model=model, lidar=lidar, output=output, overwrite=overwrite)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "AGB (t/ha)"}, "cannot name a layer"),
        ({"target": ["a=agb_mg_ha", "a_sd=stems_ha"]}, "Two layers would be called 'a_sd'"),
        ({"target": "quality=agb_mg_ha"}, "Two layers would be called 'quality'"),
        ({"target": "size=radius_m"}, "does not vary"),
        ({"model": "forest"}, "no kind of model 'forest'"),
        ({"cv": "1"}, "--cv must be"),
        ({"variables": "H95,Height"}, "no variable 'Height'"),
        ({"fixed": {"agb_mg_ha": "H95"}}, "--fixed is for the models mlr"),
        ({"model": "mlr", "fixed": {"agb": "H95"}}, "--fixed names no target"),
        ({"model": "linear", "variables": "all"}, "too few to fit agb_mg_ha"),
        ({"model": "mamba-small", "variables": "regular"}, "reads points"),
        ({"sampler": {"iterations": 100}}, "iterations must leave"),
        ({"screening": {"years": 1}}, "no screening limit 'years'"),
        ({"split": "site", "cv": 3}, "not both"),
        ({"by": "owner"}, "no column 'owner'"),
        ({"predictors": "stems_ha"}, "Leave out --lidar"),
        ({"units": {"x": "ft"}}, "--unit cannot set 'x'"),
        ({"units": {"agb": "kg/ha"}}, "--unit cannot set 'agb'"),
        ({"target": "agb_mg_ha=radius_m"}, "not plausible under a canopy of"),
        ({"lidar": None}, "has no lidar"),
        ({"settings": {"reach": 3}}, "no setting 'reach'"),
        ({"settings": {"pixel_m": 0}}, "setting pixel_m = 0"),
    ],
)
def test_bad_options_of_fit_are_refused(survey, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        mapper.fit(
            survey / "plots.csv", **{"target": "agb_mg_ha", "lidar": survey / "tiles"} | options, output=tmp_path
        )


def test_blank_values_are_listed_and_too_few_plots_refused(survey, tmp_path, caplog):
    rows = list(csv.DictReader((survey / "plots.csv").read_text().splitlines()))[:30]
    rows[3]["agb_mg_ha"] = ""
    options = {"target": "agb_mg_ha", "lidar": survey / "tiles", "columns": {"site": ""}, "cv": "none"}
    summary = mapper.fit(write_rows(tmp_path / "plots.csv", rows), **options, output=tmp_path / "a")
    assert summary.sites == 1
    assert "Plot sim_0004 is left out: it has no value of any target" in caplog.text
    with pytest.raises(InputError, match="needs at least 8"):
        mapper.fit(write_rows(tmp_path / "plots.csv", rows[:8]), **options, output=tmp_path / "b")
