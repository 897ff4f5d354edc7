"""`mapper plots`, against sums worked by hand."""

import csv
import math

import pytest

import mapper
from mapper import InputError

TREES = "plot_id,dbh_cm,height_m,wood_density\n007,40,30,0.6\n007,8,9,0.5\n008,4,5,0.5\n"
PLOTS = "plot_id,site,x,y,side_m,laz,note\n007,a,-1.5,2,20,laz/7.laz,=1+1\n008,a,3,4,20,,01\n009,b,5,6,20,,\n"


@pytest.fixture
def run(tmp_path):
    def plots(trees=TREES, table=PLOTS, **options):
        (tmp_path / "trees.csv").write_text(trees)
        if table:
            (tmp_path / "plots.csv").write_text(table)
        return mapper.plots(tmp_path / "trees.csv", plots=table and tmp_path / "plots.csv", **options)

    return plots


def test_named_equations_and_plots_with_no_trees(run):
    chave, moso = run(equation="Chave2014").columns, run(equation="moso")
    assert chave["agb_mg_ha"][0] == pytest.approx(25 * 0.0673 * (28_800**0.976 + 288**0.976) / 1000, rel=1e-5)
    assert chave["basal_area_m2_ha"][0] == pytest.approx(25 * math.pi * (0.2**2 + 0.04**2), rel=1e-4)
    assert chave["stems_ha"].tolist() == [50, 25, 0]
    assert moso.columns["agb_mg_ha"] == pytest.approx([25 * 0.386 * (40**1.658 + 8**1.658) / 1000, 0, 0], rel=1e-4)
    assert (moso.trees, moso.left_out) == (2, {"under 5 cm": 1})


def test_nested_subplots_expansion_factors_and_tallies(run):
    nested = run(subplots={10: 5, 5: 2}).columns["stems_ha"]
    assert nested == pytest.approx([25 + 10_000 / (25 * math.pi), 10_000 / (4 * math.pi), 0])
    outside = run("plot_id,dbh,distance_m\n007,8,6\n007,40,6", subplots={10: 5})
    assert (outside.columns["stems_ha"][0], outside.left_out) == (25, {"beyond their subplot": 1})
    assert run("plot_id,dbh,stems_ha,count\n007,8,100,3\n007,40,4,", None).columns["stems_ha"][0] == 304


def test_own_equations_read_any_column(run):
    found = run(
        "plot_id,DBH (cm),A\n007,10,2\n007,20,3", equation="-dbh_cm^2 * -a + exp(ln(1))", volume_equation="pi / 2^2^0"
    ).columns
    assert (found["agb_mg_ha"][0], found["volume_m3_ha"][0]) == pytest.approx((1402 / 40, 25 * math.pi), rel=1e-5)


@pytest.mark.parametrize(
    ("trees", "options"),
    [
        ("Plot;DBH (mm)\n007;400\n007;80,0", {}),
        (f"plot_id,girth_cm\n007,{40 * math.pi}\n007,{8 * math.pi}", {}),
        (
            f"ID,C\n007,{400 * math.pi}\n007,{80 * math.pi}",
            {"columns": {"plot_id": "ID", "dbh_cm": "C"}, "units": {"dbh_cm": "girth mm"}},
        ),
        ("plot_id,dbh,Status\n007,40,Live\n007,8,live \n007,,dead\n009,,", {"only": {"status": "live"}}),
    ],
)
def test_other_names_and_units_give_the_same_plot(run, trees, options):
    assert run(trees, **options).columns["basal_area_m2_ha"][0] == run().columns["basal_area_m2_ha"][0]


def test_a_list_alone_carries_its_plots(run, tmp_path):
    trees = "plot_id,site,x,radius_m,dbh_cm\n007,a,1,10,40\n007,,2,,8\n009,b,3,10,\n"
    run(trees, None, output=tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(r["plot_id"], r["site"], float(r["stems_ha"])) for r in rows] == [("007", "a", 63.662), ("009", "b", 0)]
    assert "x" not in rows[0]


def test_the_output_keeps_the_plot_table_and_its_paths(run, tmp_path):
    run(table=PLOTS.replace(",", ";").replace("-1.5", "-1,5"), output=tmp_path / "new/out.csv")
    first, second, _ = csv.DictReader((tmp_path / "new/out.csv").read_text().splitlines())
    assert (first["x"], first["laz"], first["note"], second["note"]) == ("-1.5", "../laz/7.laz", "'=1+1", "01")
    with pytest.raises(InputError, match="an input table"):
        run(output=tmp_path / "plots.csv", overwrite=True)


@pytest.mark.parametrize(
    "equation",
    [
        "__import__('os').system('touch owned')",
        "dbh_cm.real",
        "[1][0]",
        "log(dbh_cm)",
        "0,386 * dbh_cm",
        "2 dbh_cm",
        "(" * 300,
    ],
)
def test_an_equation_is_only_arithmetic(run, equation):
    with pytest.raises(InputError, match="--equation cannot read"):
        run(equation=equation)


@pytest.mark.parametrize(
    ("trees", "options", "message"),
    [
        (TREES.replace("008", "8"), {}, "line 4: the plot table has no plot '8'"),
        (TREES.replace(",8,", ",,"), {}, "line 3: dbh_cm is blank"),
        (TREES.replace(",8,", ",-8,"), {}, "line 3: dbh_cm is -8"),
        (TREES.replace(",9,", ",,"), {"equation": "chave2014"}, "line 3: height_m is blank"),
        (TREES.replace("0.6", "600"), {"equation": "chave2014"}, "line 2: wood_density is 600"),
        ("plot_id,dbh\n007,250\n007,310", {}, "median of dbh would be 280 cm"),
        ("plot_id,dbh\n007,0.25\n007,0.31", {}, "median of dbh would be 0.28 cm"),
        ("plot_id,dbh,status\n007,25,live\n007,31,dead", {}, "--only status=live"),
        (TREES, {"equation": "dbh_cm - 10"}, "line 3: the equation for agb_kg gives -2 from dbh_cm 8"),
        (TREES, {"equation": "9^9^9^9"}, "gives inf"),
        (TREES, {"equation": "1000 * dbh_cm^2"}, "over the limit of 6,000"),
        (TREES, {"equation": "2 * girth"}, "no column 'girth'"),
        (TREES, {"equation": "chave"}, "no equation 'chave'"),
        (TREES, {"subplots": {10: 50}}, "smaller than a subplot"),
        (TREES, {"subplots": {10: 5, 20: 3}}, "wider circles for thicker trees"),
        (TREES + "Total,52,,", {"table": None}, "line 5: 'Total' looks like a summary"),
        (TREES, {"table": None}, "has no size"),
    ],
)
def test_a_bad_list_names_the_cause(run, trees, options, message):
    with pytest.raises(InputError, match=message):
        run(trees, **options)
