"""Which plots are left out, and which survey a plot takes."""

import csv

import laspy
import numpy as np
import pytest
from clouds import X0, forest, write_las
from test_plots import circle, write_rows

import mapper


def flown(path, cloud, year, adjusted=True):
    las = laspy.read(write_las(path, cloud))
    las.gps_time = np.full(len(cloud), (year - 1980.014) * 31_557_600 - 1e9 * adjusted)
    las.write(path)


def test_every_plot_left_out_is_listed_with_its_reason(tmp_path, caplog):
    flown(tmp_path / "a.laz", forest(0, 300, 100), 2020.5)
    rows = [circle(f"p{i}", 40 + 20 * i, 50, agb=100 + i, stems=900, field_year=2020) for i in range(12)]
    odd = {
        "decade": circle("", 40, 20, field_year=2010),
        "told": circle("", 60, 20, field_year=2020, lidar_year=2005),
        "stale": circle("", 80, 20, field_year=2017),
        "edge": circle("", 100, 99),
        "felled": circle("", 8, 30, radius_m=7),
        "empty": circle("", 8, 70, radius_m=7, agb=0, stems=0),
        "lost": circle("", 5000, 20),
        "blank": circle("", 120, 20, stems=""),
    }
    rows += [{"agb": 90, "stems": 800} | row | {"plot_id": name} for name, row in odd.items()]
    options = {"target": ["agb", "stems"], "screening": {"validation_years": 1}, "output": tmp_path / "model"}
    with caplog.at_level("INFO", "mapper"):
        summary = mapper.fit(write_rows(tmp_path / "plots.csv", rows), lidar=tmp_path / "a.laz", **options)
    listed = list(csv.reader((tmp_path / "model/left_out.csv").read_text().splitlines()))[1:]
    assert {plot_id: (scope, reason) for plot_id, _, scope, reason in listed} == {
        "lost": ("everything", "misses the lidar, so its x, y or crs may be swapped or wrong"),
        "decade": ("everything", "has over 9 years between its flight and its census"),
        "told": ("everything", "has over 9 years between its flight and its census"),
        "edge": ("everything", "is under 90% scanned"),
        "felled": ("everything", "has trees in the field, but no return above 1.3 m"),
        "blank": ("stems", "has no value"),
        "stale": ("validation", "has over 1 year between its flight and its census"),
    }
    assert all(entry.plot_id in caplog.text and entry.reason in caplog.text for entry in summary.left_out)
    assert "no carbon layer will result" in caplog.text
    held_out = list(csv.DictReader((tmp_path / "model/held_out.csv").read_text().splitlines()))
    assert {row["plot_id"] for row in held_out} & set(odd) == {"empty", "blank"}
    assert summary.targets["agb"]["plots"] == 14


def test_a_plot_takes_the_covering_survey_nearest_its_census_and_never_a_mixture(model, tmp_path):
    old, new = forest(0, 200, 100), forest(1, 200, 100, ground_share=0.6)
    # The new survey's bounds span the old one's, but it has a gap.
    new = new[np.abs(new["x"] / 1000 - X0 - 150) > 15]
    flown(tmp_path / "lidar/old.laz", old, 2012.5, adjusted=False)
    for name, half, year in (("south", 0, 2021.3), ("north", 1, 2021.5)):
        flown(tmp_path / f"lidar/{name}.laz", new[new["y"] // 50_000 % 2 == half], year)
    years = {"early": 2014, "late": 2019, "undated": "", "gap": 2021}
    rows = [circle(name, 150 if name == "gap" else 60, 50, field_year=year) for name, year in years.items()]
    table = write_rows(tmp_path / "plots.csv", rows)
    both, old, new = (
        mapper.predict(table, model=model, lidar=[tmp_path / "lidar" / name for name in names])["agb_mg_ha"]
        for names in ([""], ["old.laz"], ["north.laz", "south.laz"])
    )
    assert abs(old[0] - new[0]) > 1
    assert both == pytest.approx([old[0], new[1], new[2], old[3]], rel=1e-5)
