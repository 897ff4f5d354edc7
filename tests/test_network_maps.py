import csv
import json
import shutil

import numpy as np
import pytest
import rasterio
import shapely
import torch
from clouds import CRS, X0, Y0, cloud_of, forest, open_product, write_las, write_tiles

import mapper
from mapper import InputError
from mapper.models.applicability import Applicability
from mapper.models.network.runner import Runner
from mapper.quality import Quality


def mapped(lidar, model, output, **options):
    mapper.map(lidar, model=model, output=output, **options)
    return open_product(output)


def flagged(product, flag):
    return (product.quality & flag.value > 0).to_numpy()


def stand(height_m, slope=0.0, density=6):
    """A closed canopy over a plane, with no ground class."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 100_000, (2, density * 10_000))
    above = height_m * 1000 * rng.random(len(x)) ** 0.3 * (rng.random(len(x)) > 0.2) + rng.integers(0, 200, len(x))
    return cloud_of(x + X0 * 1000, y + Y0 * 1000, 200_000 + slope * x + above)


def test_a_map_is_near_the_truth_and_has_the_layers_of_the_hbm(network, survey, product, tmp_path):
    ours = mapped(survey / "tiles", network, tmp_path, cell=20)
    with rasterio.open(survey / "truth/agb_mg_ha.tif") as raster:
        truth = raster.read(1)
    assert {name for name in open_product(product) if "stems" not in name} <= set(ours)
    assert float(ours.agb_mg_ha.mean()) == pytest.approx(truth.mean(), rel=0.1)
    assert np.corrcoef(ours.agb_mg_ha.values.ravel(), truth.ravel())[0, 1] > 0.8
    assert ours.agb_mg_ha_q05.min() >= 0
    # Shared draws leave the mean of the map an error that its hundreds of cells do not average out.
    draws = ours.agb_mg_ha_draws.astype("float32").mean(["y", "x"])
    assert float(draws.mean()) == pytest.approx(float(ours.agb_mg_ha.mean()), rel=1e-3)
    assert 0.01 < draws.std() / draws.mean() < 0.1


@pytest.mark.parametrize("cell", [None, 7, 50])
def test_tiling_and_workers_do_not_change_a_map(network, cell, tmp_path):
    cloud = forest(0, 120, 100)
    whole = mapped(write_las(tmp_path / "one.laz", cloud), network, tmp_path / "a", cell=cell)
    tiles = write_tiles(tmp_path / "tiles", cloud[::-1], [33, 41, 80], [55], buffer_m=3)
    tiled = mapped(tiles, network, tmp_path / "b", cell=cell, workers=2 if cell is None else 1)
    assert (whole.agb_mg_ha > 0).mean() > 0.6
    assert whole.quality.equals(tiled.quality)
    for layer in ("agb_mg_ha", "agb_mg_ha_sd", "volume_m3_ha_q95"):
        np.testing.assert_allclose(tiled[layer], whole[layer], rtol=1e-4, atol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_moves_no_cell_by_a_hundredth_of_the_models_error(network, survey, tmp_path):
    rmse = json.loads((network / "model.json").read_text())["fit"]["agb_mg_ha"]["validation"]["rmse"]
    on_cpu, on_gpu = (mapped(survey / "tiles", network, tmp_path / name, device=name) for name in ("cpu", "cuda"))
    assert 0 < abs(on_gpu.agb_mg_ha - on_cpu.agb_mg_ha).max() < 0.01 * rmse


def test_a_plot_at_the_centre_of_a_cell_gets_its_value(network, tmp_path):
    lidar = write_las(tmp_path / "one.laz", forest(0))
    cell = mapped(lidar, network, tmp_path / "map").sel(x=X0 + 50, y=Y0 + 50, method="nearest")
    (tmp_path / "plot.csv").write_text(f"plot_id,x,y,radius_m\na,{float(cell.x)},{float(cell.y)},9")
    predicted = mapper.predict(tmp_path / "plot.csv", model=network, lidar=lidar)
    assert predicted["agb_mg_ha"][0] == pytest.approx(float(cell.agb_mg_ha), rel=5e-3)


@pytest.mark.parametrize("slope", [0, 0.5, 1.2])
def test_bare_slopes_are_zero_and_forest_needs_no_ground_class(network, slope, tmp_path):
    bare, wooded = (
        mapped(write_las(tmp_path / f"{height}.laz", stand(height, slope)), network, tmp_path / str(height))
        for height in (0, 20)
    )
    assert not bare.agb_mg_ha.any()
    assert not bare.agb_mg_ha_q95.any()
    assert (wooded.agb_mg_ha.where(wooded.coverage > 0.9).min()) > 50
    assert not flagged(wooded, Quality.NO_GROUND).any()


def test_forest_taller_than_the_plots_is_kept_whole_and_flagged(network, tmp_path, monkeypatch):
    # These made-up stands have a structure of their own, which must not be what flags them here.
    monkeypatch.setattr(Applicability, "excludes", lambda _, variables: np.zeros(len(variables), bool))
    low, high = (
        mapped(write_las(tmp_path / f"{height}.laz", stand(height)), network, tmp_path / str(height))
        for height in (20, 90)
    )
    whole = (low.coverage > 0.9).to_numpy()
    assert not flagged(low, Quality.EXTRAPOLATED)[whole].any()
    assert flagged(high, Quality.EXTRAPOLATED)[whole].all()


def test_plots_of_old_forest_alone_leave_young_stands_low_and_flagged(network, survey, tmp_path):
    """The value is mostly a constant, so that nothing in the plots leads to 0."""
    with (survey / "plots.csv").open(encoding="utf-8-sig") as file:
        old = [row for row in csv.DictReader(file) if float(row["agb_mg_ha"]) > 120]
    rows = [f"{r['plot_id']},{r['x']},{r['y']},{r['radius_m']},{200 + float(r['agb_mg_ha']) / 5}" for r in old]
    (tmp_path / "old.csv").write_text("\n".join(["plot_id,x,y,radius_m,agb_mg_ha", *rows]))
    options = {"model": "mamba-small", "init": network, "cv": "none", "training": {"epochs": 1}}
    mapper.fit(tmp_path / "old.csv", target="agb_mg_ha", lidar=survey / "tiles", output=tmp_path / "model", **options)
    young = mapped(write_las(tmp_path / "young.laz", stand(3, 0.3)), tmp_path / "model", tmp_path / "map")
    whole = (young.coverage > 0.9).to_numpy()
    assert 0 < young.agb_mg_ha.to_numpy()[whole].mean() < 80
    assert flagged(young, Quality.EXTRAPOLATED)[whole].all()


def test_a_networks_map_has_totals_and_can_take_a_regression(network, model, survey, product, tmp_path):
    mapper.map(
        survey / "tiles", model=network, output=tmp_path / "map", bounds=(600_000, 5_400_000, 600_200, 5_400_200)
    )
    rows = {row["layer"]: row for row in mapper.totals(tmp_path / "map")}
    assert [row["total_unit"] for row in rows.values()] == ["Mg", "Mg", "Mg", "m3"]
    assert all(
        row["model_error_share"] > 0 and row["total_q05"] < row["total"] < row["total_q95"] for row in rows.values()
    )
    mapper.map(tmp_path / "map", model=model, output=tmp_path / "again")
    again = open_product(tmp_path / "again").agb_mg_ha
    np.testing.assert_allclose(again, open_product(product).agb_mg_ha.sel(x=again.x, y=again.y), rtol=1e-4)


def test_masked_cells_skip_the_network_and_the_rest_are_unchanged(network, tmp_path, monkeypatch):
    lidar, counts, run = write_las(tmp_path / "one.laz", stand(20)), [], Runner.run
    whole = mapped(lidar, network, tmp_path / "whole")
    area = json.loads(shapely.to_geojson(shapely.box(X0 + 15, Y0 + 15, X0 + 65, Y0 + 85)))
    (tmp_path / "mask.geojson").write_text(json.dumps(area | {"crs": {"type": "name", "properties": {"name": CRS}}}))
    monkeypatch.setattr(Runner, "run", lambda self, voxels: (counts.append(len(v := [*voxels])), run(self, v))[1])
    masked = mapped(lidar, network, tmp_path / "masked", mask=tmp_path / "mask.geojson")
    inside = ((abs(whole.y - Y0 - 50) < 35) & (abs(whole.x - X0 - 40) < 25)).to_numpy()
    assert 0 < sum(counts) == inside.sum()
    assert np.array_equal(flagged(masked, Quality.MASKED), ~inside)
    np.testing.assert_allclose(masked.agb_mg_ha, whole.agb_mg_ha.where(inside), rtol=1e-4)


@pytest.mark.parametrize("heights", ["raw", "normalized"])
def test_an_elevation_model_refuses_heights_whether_or_not_they_are_declared(network, heights, tmp_path):
    cloud = stand(20)
    cloud["z"] -= 200_000
    with pytest.raises(InputError, match="learnt raw elevations"):
        mapped(write_las(tmp_path / "one.laz", cloud), network, tmp_path / "map", heights=heights)


def test_a_height_model_normalises_raw_lidar(tmp_path):
    raw = forest(0, 150, 100)
    x, y = raw["x"] - X0 * 1000, raw["y"] - Y0 * 1000
    flat = raw.copy()
    flat["z"] = np.rint(raw["z"] - (300_000 + 6000 * np.sin(x / 23_000) * np.cos(y / 31_000) + 0.2 * x)).clip(0)
    raw, flat = write_las(tmp_path / "raw.laz", raw), write_las(tmp_path / "flat.laz", flat)
    rows = [f"{i},{X0 + 35 + 5 * i},{Y0 + 20 + 3 * i},10,{100 + 7 * i}" for i in range(20)]
    (tmp_path / "plots.csv").write_text("\n".join(["plot_id,x,y,radius_m,agb", *rows]))
    options = {"model": "mamba-small", "cv": "none", "training": {"epochs": 1, "pretrain_samples": 300}}
    mapper.fit(tmp_path / "plots.csv", target="agb", lidar=flat, output=tmp_path / "model", **options)
    assert json.loads((tmp_path / "model/model.json").read_text())["network"]["footprint"]["reads_heights"]
    from_raw = mapped(raw, tmp_path / "model", tmp_path / "a")
    from_flat = mapped(flat, tmp_path / "model", tmp_path / "b", heights="normalized")
    assert from_flat.agb.std() > 10
    assert np.abs(from_raw.agb - from_flat.agb).median() < 0.03 * from_flat.agb.mean()


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes(range(9))])
def test_damaged_weights_are_refused(network, survey, damage, tmp_path):
    weights = shutil.copytree(network, tmp_path / "model") / "weights.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(InputError, match="damaged or incomplete"):
        mapped(survey / "tiles", tmp_path / "model", tmp_path / "map")
