import shlex

import numpy as np
import pytest
import shapely
import xarray as xr
from clouds import X0, Y0, forest, moved, open_product, within, write_las
from landscapes import write_polygons
from servers import object_store

import mapper
from mapper import InputError


@pytest.fixture(scope="module")
def lidar(tmp_path_factory):
    """With a ragged edge, a sparse strip, and a pond that returns little."""
    cloud = forest(0, 150, 110)
    pond, rng = within(cloud, 50, 0, 90, 30), np.random.default_rng(0)
    cloud[pond] = moved(cloud[pond], classification=9, z=305_000, return_number=1)
    lost = (pond | within(cloud, south=80)) & (rng.random(len(cloud)) < 0.9)
    return write_las(tmp_path_factory.mktemp("lidar") / "a.laz", cloud[~lost])


@pytest.fixture(scope="module")
def forest_model(survey, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rf")
    mapper.fit(survey / "plots.csv", target="agb_mg_ha", lidar=survey / "tiles", model="rf", cv="none", output=folder)
    return folder


def assert_same(folder, expected):
    found, expected = open_product(folder), open_product(expected)
    assert list(found.data_vars) == list(expected.data_vars)
    for name in found.data_vars:
        xr.testing.assert_allclose(found[name], expected[name], rtol=2e-3 if name.endswith("_draws") else 1e-4)


@pytest.mark.parametrize("cell", [None, 8, 25])
def test_stored_variables_give_the_map_that_the_points_do(cell, lidar, model, tmp_path):
    direct = mapper.map(lidar, model=model, cell=cell, output=tmp_path / "direct")
    mapper.metrics(lidar, model=model, cell=cell, output=tmp_path / "variables")
    again = mapper.map(tmp_path / "variables", model=model, output=tmp_path / "again")
    assert_same(tmp_path / "again", tmp_path / "direct")
    assert (again.points_decoded, again.totals.flagged_cells) == (0, direct.totals.flagged_cells)
    assert direct.totals.flagged_cells["sparse"]
    assert float(open_product(tmp_path / "direct").dry_share.min()) < 1
    assert (tmp_path / "again/cog/metrics.tif").read_bytes() == (tmp_path / "direct/cog/metrics.tif").read_bytes()


@pytest.mark.slow
def test_remapping_change_and_totals_work_on_s3_alone(lidar, model, tmp_path, monkeypatch):
    def totals(root):
        mapper.map(lidar, model=model, output=f"{root}/first")
        mapper.map(f"{root}/first", model=model, site="site_1", output=f"{root}/second")
        mapper.change(f"{root}/first", f"{root}/second", output=f"{root}/change")
        return [mapper.totals(f"{root}/{name}", output=f"{root}/{name}.csv") for name in ("second", "change")]

    with object_store(tmp_path / "server", monkeypatch) as s3:
        assert totals("s3://lidar/a") == totals(tmp_path / "a")
        assert s3.cat("lidar/a/change.csv") == (tmp_path / "a/change.csv").read_bytes()


def test_an_earlier_map_takes_a_new_model_with_a_mask_and_bounds(lidar, model, forest_model, tmp_path):
    mapper.map(lidar, model=model, output=tmp_path / "first", site="site_1")
    mask = write_polygons(tmp_path / "m.geojson", {"": shapely.Point(80, 50).buffer(45)})
    options = {"model": forest_model, "mask": mask, "bounds": (X0 + 40, Y0, X0 + 120, Y0 + 80)}
    mapper.map(lidar, output=tmp_path / "direct", **options)
    mapper.map(tmp_path / "first/map.zarr", output=tmp_path / "again", **options)
    assert_same(tmp_path / "again", tmp_path / "direct")
    written = (tmp_path / "again/run.json").stat().st_mtime_ns
    mapper.map(tmp_path / "first", output=tmp_path / "again", **options)
    assert (tmp_path / "again/run.json").stat().st_mtime_ns == written


def test_workers_remap_as_one_process_does(county, model, tmp_path, monkeypatch):
    monkeypatch.setattr("mapper.engine.production.START_POINTS", 0)
    assert mapper.map(county.with_name("variables"), model=model, output=tmp_path, workers=2).workers == 2
    assert (tmp_path / "cog/agb_mg_ha_q95.tif").read_bytes() == (county / "cog/agb_mg_ha_q95.tif").read_bytes()
    assert mapper.status(tmp_path)["state"] == "finished"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pulses_per_m2 is unlimited, and the model's [\\d.]+\\. .*\n.*\nOr fit .* --setting thin=false$"),
        ({"model": True, "cell": 60}, "footprint is 60 m, and the model's 20 m"),
        ({"cell": 10, "settings": {"canopy_height_m": 3}}, "canopy_height_m is 3.0, and .* footprint is 10 m"),
    ],
)
def test_unlike_variables_are_refused_with_a_command_that_makes_matching_ones(options, message, lidar, model, cli):
    mapper.metrics(lidar, output="variables", **options | {"model": options.get("model") and model})
    with pytest.raises(InputError, match=message) as caught:
        mapper.map("variables", model=model, output="map")
    assert cli(*shlex.split(str(caught.value).splitlines()[1])[1:])[0] == 0
    assert cli("map", "variables-new", "--model", model, "-o", "map")[0] == 0


def test_what_needs_the_points_is_refused(product, model, network, tmp_path):
    faults = {
        "reads points": {"model": network},
        "--cell cannot change": {"cell": 25},
        "--crs cannot change": {"crs": "EPSG:25832"},
        "both the input and the output": {"output": product},
        "No mapped cell": {"bounds": (0, 0, 100, 100)},
    }
    for message, options in faults.items():
        with pytest.raises(InputError, match=message):
            mapper.map(product, **{"model": model, "output": tmp_path} | options)
