"""Plot tables, and plots cut from lidar."""

import csv
import math

import numpy as np
import pytest
from clouds import CRS, X0, Y0, forest, open_product, write_las, write_tiles

import mapper
from mapper import InputError, crs
from mapper.engine import plots as engine_plots
from mapper.field.plots import read_plots
from mapper.storage import Location

HEADER = "plot_id,site,x,y,crs,radius_m,agb"
CLEAN = f"{HEADER}\n007,a,400050.5,6000050,{CRS},11.28,1234.5\n008,b,400060,6000040,{CRS},10,\n"


def read(tmp_path, text, **renamed):
    (tmp_path / "plots.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    plots, values = read_plots(Location.of(tmp_path / "plots.csv"), {"agb": "agb"}, renamed)
    return [(p.id, p.site, p.shape.wkt, p.crs, p.radius_m, str(v)) for p, v in zip(plots, values["agb"], strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234,5", "1.234,5"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "Inventory 2026,,\n\n" + CLEAN.replace("\n", "\n,,,\n"),
        CLEAN.replace(HEADER, "Plot ID,SITE,X,Y,CRS,Radius-M,AGB").replace("EPSG", "epsg"),
        CLEAN.replace(",10,", ",10,NA").replace("EPSG:", ""),
    ],
)
def test_tables_as_people_save_them_read_like_a_clean_one(text, tmp_path):
    assert read(tmp_path, text) == [
        ("007", "a", "POINT (400050.5 6000050)", CRS, 11.28, "1234.5"),
        ("008", "b", "POINT (400060 6000040)", CRS, 10, "nan"),
    ]


def test_columns_can_have_other_names(tmp_path):
    assert read(tmp_path, CLEAN.replace("plot_id,site", "ID,Ort"), plot_id="ID", site="Ort") == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("agb", "agb_t"), "no column 'agb'. Did you mean 'agb_t'"),
        (CLEAN.replace("plot_id", "id"), "no column 'plot_id'.*--column"),
        (CLEAN.replace("radius_m", "r"), "no column 'radius_m'"),
        (CLEAN.replace("site", "agb"), "2 columns named 'agb'"),
        (CLEAN.replace("008", "007"), "line 3 repeats the plot '007' of line 2"),
        (CLEAN.replace("008,b", "008,"), "line 3 has no site"),
        (CLEAN.replace("008,b", "008,A"), "'A' is also written 'a'"),
        (CLEAN.replace("1234.5", "lots"), "line 2: agb 'lots' is not a number"),
        (CLEAN.replace("1234.5", "-9999"), "line 2: agb is -9999"),
        (CLEAN.replace("1234.5", "1234,5"), "line 2 has 8 values"),
        (CLEAN.replace(",10,", ",0,"), r"line 3 \(plot 008\) needs x, y and a radius_m"),
        (CLEAN.replace(CRS, "Lambert"), "line 2 .*'Lambert' is not a CRS"),
        ("plot_id;x;y;radius_m;agb\na;1;2;3;1.234", "'1.234' could be 1.234 or 1234"),
        ('plot_id,wkt,agb\na,"POLYGON ((0 0, 9 9, 9 0, 0 9, 0 0))",1', "outline is not valid"),
        ("plot_id,wkt,agb\na,POINT (1 2),1", "not a closed polygon"),
        (CLEAN.replace("007", "é").encode("cp1252"), "not CSV text in UTF-8"),
        (HEADER, "no rows"),
        ("", "is empty"),
    ],
)
def test_a_bad_table_names_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=rf"plots\.csv.*{message}"):
        read(tmp_path, text)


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
        engine_plots, "read_points", lambda file, *rest: names.append(file.name) or read_points(file, *rest)
    )
    np.testing.assert_equal(mapper.predict(table, model=model, lidar=tiles), on_cluster)
    assert sorted(names) == [tiles[i].name for i in (0, 1, 5)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (circle("b", 5000, 50), "holds no lidar points"),
        (circle("b", 5000, 50, laz="a.laz"), "holds no lidar points"),
        (circle("b", 50, 50) | {"x": Y0 + 50, "y": X0 + 50}, "swapped"),
        (circle("b", 50, 50, crs="EPSG:4326"), "holds no lidar points"),
        (circle("b", 50, 50, laz="gone.laz"), "gone.laz does not exist"),
        (circle("b", 50, 50, laz="groundless.laz"), "no ground point"),
        (circle("b", 50, 50, radius_m=1128), "at most 1000 m wide"),
    ],
)
def test_a_plot_that_cannot_be_measured_is_named(model, row, message, tmp_path):
    write_las(tmp_path / "a.laz", forest(0))
    write_las(tmp_path / "groundless.laz", forest(0, ground_share=0))
    table = write_rows(tmp_path / "plots.csv", [circle("a", 50, 50), row])
    with pytest.raises(InputError, match=rf"line 3 \(plot b\).*{message}"):
        mapper.predict(table, model=model, lidar=tmp_path / "a.laz", output=tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_predictions_are_written_as_text_and_never_over_the_plots(model, tmp_path, caplog):
    lidar = write_las(tmp_path / "a.laz", forest(0))
    table = write_rows(tmp_path / "plots.csv", [circle("=1+1", 50, 50), circle("007", 9, 50), circle("edge", 100, 50)])
    mapper.predict(table, model=model, lidar=lidar, output=tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["plot_id"] for row in rows] == ["'=1+1", "007", "edge"]
    assert list(rows[0])[:5] == ["plot_id", "agb_mg_ha", "agb_mg_ha_sd", "agb_mg_ha_q05", "agb_mg_ha_q95"]
    assert float(rows[1]["agb_mg_ha"]) == 0
    assert math.isclose(float(rows[2]["coverage"]), 0.6, abs_tol=0.05)
    assert "under 90% scanned, and are used as they are: edge" in caplog.text
    for output, overwrite in ((tmp_path / "out.csv", False), (table, True)):
        with pytest.raises(InputError, match=output.name):
            mapper.predict(table, model=model, lidar=lidar, output=output, overwrite=overwrite)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "AGB (t/ha)"}, "cannot name a layer"),
        ({"target": ["a=agb_mg_ha", "a_sd=stems_ha"]}, "Two layers would be called 'a_sd'"),
        ({"target": "quality=agb_mg_ha"}, "Two layers would be called 'quality'"),
        ({"target": "radius_m"}, "does not vary"),
        ({"model": "forest"}, "no kind of model 'forest'"),
        ({"cv": "1"}, "--cv must be"),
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
    assert "have no value, so agb_mg_ha is fitted without them: sim_0004" in caplog.text
    with pytest.raises(InputError, match="needs at least 8"):
        mapper.fit(write_rows(tmp_path / "plots.csv", rows[:8]), **options, output=tmp_path / "b")
