import json

import numpy as np
import pytest
from clouds import X0, Y0, flown, forest, write_las, write_tiles
from matplotlib.image import imread

import mapper


@pytest.fixture
def archive(tmp_path):
    cloud = flown(forest(0, 200, 100), "2020-05-05")
    write_tiles(tmp_path / "in", cloud, [100], [])
    write_las(tmp_path / "in/old.laz", flown(cloud[::2], "2012-07-01"), withheld=np.arange(len(cloud) // 2) % 4 > 0)
    return tmp_path / "in"


def test_it_reports_files_surveys_and_work_as_json_and_draws_them(archive, cli, tmp_path):
    status, out, _ = cli("inspect", archive, "--json", "-o", "archive.png")
    report = json.loads(out)
    assert (status, report["ready"], report["points"], report["crs"]) == (0, True, 120_000, "EPSG:32633")
    assert [(s["name"], s["tiles"]) for s in report["surveys"]] == [("2020-05-05", 2), ("2012-07-01", 1)]
    old, west, _ = report["files"]
    assert (old["format"], old["date"], old["z_unit"]) == ("LAZ 1.2, point format 1", "2012-07-01", "m")
    assert (old["sampled"]["withheld"], west["density_per_m2"]) == pytest.approx((0.75, 4), rel=0.02)
    assert west["bounds"] == pytest.approx([X0, Y0, X0 + 100, Y0 + 100], abs=0.1)
    assert report["overlap_share"] > 0.9
    assert "25% of the points are flagged as withheld" in report["notes"][0]
    mapper.metrics(archive, output=tmp_path / "out")
    assert report["plan"]["tasks"] == json.loads((tmp_path / "out/run.json").read_text())["last_run"]["tasks"]
    assert imread(tmp_path / "archive.png").std() > 0.1
    assert cli("inspect", archive, "-o", "archive.png")[0] == 2


def test_faults_are_listed_and_not_raised(archive, cli):
    write_las(archive / "bare.laz", forest(0, 20, 20), crs=None)
    write_las(archive / "empty.laz", forest(0)[:0])
    (archive / "page.laz").write_text("<html>")
    status, out, _ = cli("inspect", archive)
    assert status == 0
    for text in ("bare.laz has no readable CRS", "page.laz is damaged", "empty.laz: 0 points, no points", "Estimate"):
        assert text in out
    report = mapper.inspect([archive / "bare.laz", archive / "page.laz"])
    assert (report["ready"], report["plan"], len(report["faults"])) == (False, None, 2)


def test_tiles_that_overlap_by_rounding_do_not_count_as_overlapping(tmp_path):
    report = mapper.inspect(write_tiles(tmp_path, forest(0), [50], [50], buffer_m=0.01))
    assert (report["overlap_share"], report["notes"]) == (0, [])
