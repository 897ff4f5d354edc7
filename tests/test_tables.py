"""Plot tables as people keep them."""

import datetime
import math

import numpy as np
import openpyxl
import pyogrio
import pytest
import shapely
from clouds import CRS

from mapper import InputError, crs
from mapper.api.lidar_options import LidarOptions
from mapper.api.plot_source import PlotSource
from mapper.field.table import Reading

HEADER = "plot_id,site,x,y,crs,radius_m,agb"
CLEAN = f"{HEADER}\n007,a,400050.5,6000050,{CRS},11.28,1234.5\n008,b,400060,6000040,{CRS},10,7\n"
EXPECTED = [
    ("007", "a", "POINT (400050.5 6000050)", CRS, 11.28, 1234.5),
    ("008", "b", "POINT (400060 6000040)", CRS, 10, 7),
]


def load(file, targets=None, columns=None, fill=None, units=None):
    reading = Reading(columns or {}, fill or {}, units or {})
    return PlotSource(file, reading, None, LidarOptions.of(None, "raw", None), 1, None).read(targets or {"agb": "agb"})


def described(data):
    return [
        (p.id, p.site, p.shape.wkt, p.crs, p.radius_m, v) for p, v in zip(data.plots, data.values["agb"], strict=True)
    ]


def saved(tmp_path, text):
    (tmp_path / "plots.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / "plots.csv"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234,5", "1.234,5"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "Inventory 2026,,\nplot,agb\n\n" + CLEAN.replace("\n", "\n,,,\n"),
        CLEAN.replace(HEADER, "Plot ID,SITE,X,Y,CRS,Radius (m),AGB").replace("EPSG", "epsg"),
        CLEAN.replace(HEADER, "Plot,Site,Easting,Northing,EPSG,Radius,AGB").replace("EPSG:", ""),
        CLEAN.replace("x,y", "Longitude,Latitude"),
        CLEAN + f"009,b,400060,6000040,{CRS},10,NA\n",
    ],
)
def test_tables_as_people_save_them_read_like_a_clean_one(text, tmp_path):
    assert described(load(saved(tmp_path, text))) == EXPECTED


def test_columns_can_have_other_names_or_one_value(tmp_path):
    text = CLEAN.replace("plot_id,site", "ID,Ort").replace(",crs", "").replace(f",{CRS}", "").replace("11.28", "")
    file = saved(tmp_path, text.replace(",", ";").replace(".", ","))
    assert described(load(file, None, {"plot_id": "ID", "site": "Ort"}, {"crs": CRS, "radius_m": 11.28})) == EXPECTED


def test_longitude_and_latitude_need_no_crs(tmp_path):
    (plot,) = load(saved(tmp_path, "plot_id,lat,lon,side_m,agb\na,54.1,13.4,20,1")).plots
    outline, (centre,) = plot.outline(CRS), crs.transform((13.4, 54.1), "EPSG:4326", CRS)
    assert outline.shape_m.bounds == pytest.approx([*(centre - 10), *(centre + 10)])


def test_a_workbook_reads_like_its_csv(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "on the plots"])
    sheet = book.create_sheet("Plots")
    for row in (["Inventory"], [], [*HEADER.split(","), "field_date"]):
        sheet.append(row)
    sheet.append([7, "a", 400050.5, 6000050, CRS, 11.28, 1234.5, datetime.datetime(2020, 7, 2)])
    sheet.append(["008", "b", 400060, "6000040", 32633, "10,0", 7])
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "plots.XLSX")
    data = load(tmp_path / "plots.XLSX")
    assert described(data) == EXPECTED
    assert data.plots[0].census_year == pytest.approx(2020.5, abs=0.01)

    book.copy_worksheet(sheet)["G5"] = "#DIV/0!"
    book.save(tmp_path / "two.xlsx")
    assert described(load(f"{tmp_path}/two.xlsx#plots")) == EXPECTED
    for ending, message in (("", "several such tables"), ("#Plots Copy", "row 5: agb '#DIV/0!'"), ("#x", "has no 'x'")):
        with pytest.raises(InputError, match=message):
            load(f"{tmp_path}/two.xlsx{ending}")


def write_features(file, shapes, shapes_crs, **fields):
    columns = [np.array(column, object if isinstance(column[0], str) else None) for column in fields.values()]
    kind = shapes[0].geom_type
    pyogrio.raw.write(str(file), shapely.to_wkb(shapes), columns, list(fields), geometry_type=kind, crs=shapes_crs)
    return file


@pytest.mark.parametrize("suffix", ["gpkg", "shp", "geojson"])
def test_vector_files_read_like_their_csv(suffix, tmp_path):
    points = shapely.points([(400050.5, 6000050), (400060, 6000040)])
    fields = {"PLOT_ID": ["007", "008"], "site": ["a", "b"], "radius_m": [11.28, 10], "agb": [1234.5, 7]}
    stale = {"x": [1, 2], "y": [3, 4], "crs": ["EPSG:2154"] * 2}
    assert described(load(write_features(tmp_path / f"points.{suffix}", points, CRS, **fields, **stale))) == EXPECTED

    square = shapely.transform(
        shapely.box(400000, 6e6, 400020, 6e6 + 20), lambda xy: crs.transform(xy, CRS, "EPSG:4326")
    )
    file = write_features(tmp_path / f"squares.{suffix}", [square], "EPSG:4326", plot_id=[1], agb=[4000.0])
    data = load(file, {"agb_mg_ha": "agb"}, units={"agb_mg_ha": "kg/plot"})
    assert (data.plots[0].id, data.values["agb_mg_ha"][0]) == ("1", pytest.approx(100, rel=2e-3))


@pytest.mark.parametrize(
    ("name", "heading", "unit", "value", "expected"),
    [
        ("agb_mg_ha", "AGB (t/ha)", None, 200, 200),
        ("agb_mg_ha", "AGB (Mg ha⁻¹)", None, 200, 200),
        ("agb_mg_ha", "AGB [kg/m²]", None, 20, 200),
        ("agb_mg_ha", "agb_kg_per_ha", None, 200_000, 200),
        ("agb_mg_ha", "AGB (kg)", "KG/plot", 2000 * math.pi, 200),
        ("agb_mg_ha", "redwood", "Mg/ha", 4000, 4000),
        ("volume_m3_ha", "V", "ft3/acre", 1000, 69.97),
        ("stems_ha", "Trees per plot", None, 10 * math.pi, 1000),
        ("mean_dbh_cm", "Girth (mm)", None, 300 * math.pi, 30),
    ],
)
def test_units_are_converted(name, heading, unit, value, expected, tmp_path):
    file = saved(tmp_path, f"plot_id,x,y,radius_m,{heading}\na,1,2,10,{value}")
    assert load(file, {name: heading}, units=unit and {name.upper(): unit}).values[name][0] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize(
    ("heading", "unit", "value", "message"),
    [
        ("AGB", None, 200_000, "line 2: AGB is 200000, which is over the limit of 6,000 Mg/ha.*--unit"),
        ("AGB", None, 2500, "median of AGB would be 2,500 Mg/ha"),
        ("AGB (t)", None, 8, "does not say what amount on what area"),
        ("AGB", "stones", 8, "cannot convert agb_mg_ha from 'stones'"),
    ],
)
def test_implausible_values_and_unclear_units_are_refused(heading, unit, value, message, tmp_path):
    file = saved(tmp_path, f"plot_id,x,y,radius_m,{heading}\na,1,2,10,{value}")
    with pytest.raises(InputError, match=message):
        load(file, {"agb_mg_ha": heading}, units=unit and {"agb_mg_ha": unit})


@pytest.mark.parametrize(
    ("texts", "years"),
    [
        (["2019", "2015-2016", "2019.25"], [2019.5, 2016, 2019.25]),
        (["2019-04-02", "2019-04-02T10:00:00", "20190402"], [2019.25] * 3),
        (["02.04.2019", "2.4.2019 10:00"], [2019.25] * 2),
        (["02/04/2019", "31/12/2019"], [2019.25, 2020]),
        (["04/02/2019", "12/31/2019"], [2019.25, 2020]),
    ],
)
def test_dates(texts, years, tmp_path):
    rows = [f"{number},1,2,10,1,{text}" for number, text in enumerate(texts)]
    data = load(saved(tmp_path, "\n".join(["plot_id,x,y,radius_m,agb,field_year", *rows])))
    assert [plot.census_year for plot in data.plots] == pytest.approx(years, abs=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("agb", "agb_t"), "no column 'agb'. Did you mean 'agb_t'"),
        (CLEAN.replace("plot_id", "id"), "no column 'plot_id'.*--column"),
        (CLEAN.replace("radius_m", "r"), "no column 'radius_m'.*--fill"),
        (CLEAN.replace("site", "agb"), "2 columns named 'agb'"),
        (CLEAN.replace("008", "007"), "line 3 repeats the plot '007' of line 2. Make each plot_id unique"),
        (CLEAN.replace("008,b", "008,"), "line 3 has no site"),
        (CLEAN.replace("008,b", "008,A"), "'A' is also written 'a'"),
        (CLEAN.replace("1234.5", "lots"), "line 2: agb 'lots' is not a number"),
        (CLEAN.replace("1234.5", "-9999"), "line 2: agb is -9999"),
        (CLEAN.replace("1234.5", "1234,5"), "line 2 has 8 values"),
        (CLEAN.replace(",10,", ",0,"), "line 3: radius_m is 0"),
        (CLEAN.replace(",10,", ",,"), r"line 3 \(plot 008\) needs x, y and a radius_m"),
        (CLEAN.replace(CRS, "Lambert"), "line 2.*'Lambert' is not a CRS"),
        ("plot_id;x;y;radius_m;agb\na;1;2;3;1.234", "line 2: agb '1.234' could be 1.234 or 1234"),
        (
            "plot_id,x,y,radius_m,agb,field_date\na,1,2,3,4,01/02/2019",
            "field_date '01/02/2019' is not a year or a clear",
        ),
        ('plot_id,wkt,agb\na,"POLYGON ((0 0, 9 9, 9 0, 0 9, 0 0))",1', "outline is not valid"),
        ('plot_id,wkt,agb\na,"LINESTRING (1 2, 3 4)",1', "not a point or a closed polygon"),
        (CLEAN.replace("007", "é").encode("cp1252"), "not CSV text in UTF-8"),
        (HEADER, "no rows"),
        ("", "is empty"),
    ],
)
def test_a_bad_table_names_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=rf"plots\.csv.*{message}"):
        load(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "damaged"), ("a.xls", "Save it as"), ("a.gpkg", "Cannot read")]
)
def test_a_file_that_is_not_what_its_name_says_is_refused(name, message, tmp_path):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)
