"""Surveys never mix, and any layout of files works."""

import numpy as np
import pytest
import xarray as xr
from clouds import X0, Y0, flown, forest, mapped, moved, open_product, refused, within, write_las, write_tiles

import mapper
from mapper.quality import Quality


@pytest.fixture(scope="module")
def old():
    return flown(forest(0, 400, 100), "2015-06-01")


@pytest.fixture(scope="module")
def new():
    """On another vertical datum, and ending in the middle of a cell."""
    return flown(moved(forest(1, 210, 100), up_m=30), "2022-08-15")


@pytest.fixture(scope="module")
def expected(old, new, tmp_path_factory):
    folder = tmp_path_factory.mktemp("apart")
    alone = [
        mapped(write_las(folder / f"{i}.laz", cloud), folder / str(i)).metrics for i, cloud in enumerate((new, old))
    ]
    return xr.concat(
        [alone[0].sel(x=slice(X0 + 200)), alone[1].sel(x=slice(X0 + 200, None))],
        "x",
        coords="minimal",
        compat="override",
    )


def assert_newest_wins(product, expected, names):
    np.testing.assert_array_equal(product.metrics, expected)
    assert (product.survey == 1 + (product.x > X0 + 200)).all()
    assert product.survey.survey_names == names
    assert not product.quality.any()


def test_the_newest_survey_that_covers_a_cell_wins(old, new, expected, tmp_path):
    write_tiles(tmp_path / "in/z", old, [130, 290], [])
    write_tiles(tmp_path / "in/a", new, [70], [40])
    product = mapped(tmp_path / "in", tmp_path / "out")
    assert_newest_wins(product, expected, ["2022-08-15", "2015-06-01"])
    np.testing.assert_allclose(product.survey_year[0, [0, -1]], [2022.62, 2015.41], atol=0.01)


def test_a_file_that_holds_two_surveys_is_split(old, new, expected, tmp_path):
    both = np.random.default_rng(0).permutation(np.r_[old, new])
    tiles = write_tiles(tmp_path, both, [150, 300], [])
    assert_newest_wins(mapped(tiles, tmp_path / "out"), expected, ["2022-08-15", "2015-06-01"])
    assert mapper.metrics(tiles, output=tmp_path / "out").totals.points == len(both)


@pytest.mark.parametrize(
    ("table", "names"),
    [
        ("path,survey\nnew.laz,2022\nold.laz,2015", ["2022", "2015"]),
        ("path,survey,date\nnew.laz,drone,15.08.2022\nold.laz,plane,2015", ["drone", "plane"]),
        ("path,survey\nold.laz,plane\nnew.laz,drone", ["drone", "plane"]),
        ("path,date\nnew.laz,2022-08-15\nold.laz,", ["2022-08-15", "undated"]),
    ],
)
def test_labels_part_undated_files(old, new, expected, table, names, tmp_path):
    write_las(tmp_path / "old.laz", moved(old, gps_time=0))
    write_las(tmp_path / "new.laz", moved(new, gps_time=300_000))
    (tmp_path / "files.csv").write_text(table)
    assert_newest_wins(mapped(tmp_path / "files.csv", tmp_path / "out"), expected, names)


def test_a_list_that_contradicts_itself_is_refused(old, tmp_path):
    write_las(tmp_path / "a.laz", old[:100])
    for table, message in {
        "path,survey\na.laz,x\na.laz,y": "listed in two surveys",
        "path,date\na.laz,June": "line 2.*not a year",
        "path,z_unit\na.laz,cubits": "line 2.*m, ft or us-ft",
        "name\na.laz": "no column 'path'",
    }.items():
        (tmp_path / "files.csv").write_text(table)
        refused(tmp_path / "files.csv", tmp_path, message)


def test_flights_within_120_days_are_one_survey(old, tmp_path):
    for number, day in enumerate(["2015-06-01", "2015-09-20", "2016-01-10"]):
        write_las(tmp_path / f"in/{number}.laz", flown(old[number::3], day))
    product = mapped(tmp_path / "in", tmp_path / "out")
    assert product.survey.survey_names == ["2015-06-01 to 2016-01-10"]
    np.testing.assert_array_equal(product.metrics, mapped(write_las(tmp_path / "a.laz", old), tmp_path / "one").metrics)


def test_an_added_survey_replaces_its_part_and_spares_the_rest(old, new, expected, tmp_path):
    tiles = write_tiles(tmp_path, old, [340], []) + write_tiles(tmp_path / "far", moved(old, 2000), [], [])
    mapper.metrics(tiles, output=tmp_path / "out")
    summary = mapper.metrics([*tiles, write_las(tmp_path / "new.laz", new)], output=tmp_path / "out")
    assert summary.points_decoded <= len(old) + len(new)
    product = open_product(tmp_path / "out")
    assert_newest_wins(product.sel(x=slice(X0 + 400)), expected, ["2022-08-15", "2015-06-01"])
    assert (product.survey.sel(x=slice(X0 + 2000, None)) == 2).all()


def test_a_vertical_step_within_one_survey_is_flagged(tmp_path):
    cloud = forest(0, 200, 60)
    cloud["z"][within(cloud, 110)] += 30_000
    jumps = mapped(write_las(tmp_path / "a.laz", cloud), tmp_path).quality & Quality.TERRAIN_JUMP > 0
    assert (jumps == (jumps.x == X0 + 110)).all()


def test_a_plot_in_a_file_of_two_surveys_takes_one(old, new, model, tmp_path):
    (tmp_path / "plots.csv").write_text(f"plot_id,x,y,radius_m,field_year\na,{X0 + 90},{Y0 + 50},11.28,2016")
    found, alone = (
        mapper.predict(tmp_path / "plots.csv", model=model, lidar=write_las(tmp_path / "a.laz", cloud))
        for cloud in (np.r_[new, old], old)
    )
    np.testing.assert_equal(found, alone)


def test_sites_hundreds_of_kilometres_apart_take_no_space_between_them(tmp_path):
    cloud = forest(0, 40, 40)
    write_las(tmp_path / "in/a.laz", cloud)
    write_las(tmp_path / "in/b.laz", moved(cloud, 300_000, 200_000))
    assert mapper.metrics(tmp_path / "in", output=tmp_path / "out").totals.cells == 8
    heights = xr.open_zarr(tmp_path / "out/map.zarr", chunks=None).metrics.sel(metric="H95")
    assert heights.shape == (10_002, 15_002)
    np.testing.assert_array_equal(heights[:2, -2:], heights[-2:, :2])
    assert sum(path.stat().st_size for path in (tmp_path / "out").rglob("*")) < 10**7
