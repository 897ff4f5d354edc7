import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr
from clouds import CRS, X0, Y0, cloud_of, forest, open_product, write_las
from rasterio.enums import Resampling
from rio_cogeo.cogeo import cog_validate

import mapper
from mapper.cells.variables import NAMES
from mapper.grid import Box, Grid
from mapper.products import tiff_levels
from mapper.products.cog import write_cog
from mapper.products.layers import Layer
from mapper.products.raster import Raster
from mapper.quality import Quality
from mapper.storage import Location


@pytest.fixture(scope="module")
def wide(model, tmp_path_factory):
    """Several chunks of cells, most of them empty, and large enough to need overviews."""
    folder = tmp_path_factory.mktemp("wide")
    for i, (east_m, north_m) in enumerate([(0, 0), (5070, 1000), (11_000, 5900)]):
        cloud = forest(i, density=12)
        cloud["x"] += east_m * 1000
        cloud["y"] += north_m * 1000
        write_las(folder / "in" / f"{i}.laz", cloud)
    mapper.map(folder / "in", model=model, output=folder, site="site_2")
    return folder


@pytest.fixture(params=["product", "wide"])
def folder(request):
    return request.getfixturevalue(request.param)


def test_cogs_are_valid_and_agree_with_the_zarr(folder):
    store = open_product(folder)
    names = [name for name in store.data_vars if not name.endswith(("_draws", "_residual_sd", "dry_share"))]
    assert sorted(path.stem for path in folder.glob("cog/*.tif")) == sorted(names)
    for name in names:
        path = folder / "cog" / f"{name}.tif"
        assert cog_validate(path, strict=True) == (True, [], [])
        with rioxarray.open_rasterio(path) as cog:
            np.testing.assert_array_equal(cog.squeeze(), store[name])
            np.testing.assert_array_equal(cog.x, store.x)
            np.testing.assert_array_equal(cog.y, store.y)
            assert cog.rio.crs == store[name].rio.crs
            assert cog.rio.crs.to_epsg() in (32632, 32633)
            assert cog.rio.transform() == store[name].rio.transform()
            assert cog.rio.transform().e == -20


@pytest.mark.parametrize("classic_bytes", [0, 10**9])
def test_overviews_of_odd_size_equal_gdals_in_classic_and_big_tiffs(classic_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(tiff_levels, "_CLASSIC_BYTES", classic_bytes)
    raster, path = Raster(Grid(20_000), Box(0, 0, 1301, 777), CRS), tmp_path / "own.tif"
    boxes = [Box(256, 256, 512, 512), Box(1280, 768, 1301, 777)]
    blocks = [(box, np.random.default_rng(0).random((box.height, box.width), "f4")) for box in boxes]
    write_cog(Location.of(path), raster, Layer("a", "a"), blocks, sum(box.area for box in boxes))
    assert cog_validate(path, strict=True) == (True, [], [])
    assert path.read_bytes()[2] == (42 if classic_bytes else 43)
    with rasterio.open(path) as cog, rasterio.open(path, overview_level="NONE") as full:
        assert cog.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        expected = full.read(1, out_shape=(389, 651), resampling=Resampling.average)
    with rasterio.open(path, overview_level=0) as overview:
        np.testing.assert_allclose(overview.read(1), expected, atol=1e-5)


def test_a_lone_tree_appears_where_it_stands(tmp_path):
    cloud = forest(0, 100, 60, ground_share=1)
    tree = cloud_of([(X0 + 80) * 1000], [(Y0 + 40) * 1000], [cloud["z"].max() + 5000])
    mapper.metrics(write_las(tmp_path / "a.laz", np.concatenate([cloud, tree])), output=tmp_path)
    with rasterio.open(tmp_path / "cog/metrics.tif") as cog:
        assert cog.descriptions == NAMES
        assert cog.crs == CRS
        assert cog.bounds == (X0, Y0, X0 + 100, Y0 + 60)
        # A cell includes its west and south edges.
        assert np.argwhere(cog.read(NAMES.index("Hmax") + 1) > 0).tolist() == [[0, 4]]


def test_empty_treeless_and_wooded_cells_differ(wide):
    store = open_product(wide)
    layers = ["agb_mg_ha", "agb_mg_ha_sd", "agb_mg_ha_q05", "agb_mg_ha_q95", "agb_mg_ha_residual_sd", "agb_mg_ha_draws"]
    treeless, wooded, empty = (store.sel(x=X0 + east, y=Y0 + 50) for east in (10, 50, 510))
    for name in layers:
        assert (treeless[name] == 0).all()
        assert (wooded[name] > 0).all()
        assert empty[name].isnull().all()
    assert (treeless.quality, treeless.coverage, treeless.site) == (0, 1, 1)
    assert (empty.quality, empty.coverage, empty.site) == (Quality.NO_DATA, 0, 0)
    assert store.site.site_names == ["site_2"]


def test_overviews_average_only_mapped_cells(wide):
    full = open_product(wide).agb_mg_ha
    with rasterio.open(wide / "cog/agb_mg_ha.tif", overview_level=0) as overview:
        values = overview.read(1)
    assert np.nanmin(values) >= 0
    assert np.nanmean(values) == pytest.approx(float(full.mean()), rel=0.2)


def test_draws_and_residuals_make_up_the_deviation(product):
    store = open_product(product)
    draws = store.agb_mg_ha_draws
    assert (draws.dims, draws.dtype, draws.sizes["draw"]) == (("draw", "y", "x"), np.float16, 100)
    draws = draws.astype("f8")
    xr.testing.assert_allclose(draws.mean("draw"), store.agb_mg_ha, rtol=1e-3)
    ratio = (np.hypot(draws.std("draw"), store.agb_mg_ha_residual_sd) / store.agb_mg_ha_sd).where(store.agb_mg_ha > 0)
    # The deviation of 100 draws has a standard error of 7%, so the worst of 450 cells may be three times that.
    assert float(abs(ratio - 1).max()) < 0.21
    assert float(abs(ratio - 1).median()) < 0.02
    assert ((store.agb_mg_ha_q05 <= store.agb_mg_ha) & (store.agb_mg_ha <= store.agb_mg_ha_q95)).all()
    assert store.agb_mg_ha.units == "Mg ha-1"


def test_a_large_cell_is_the_mean_of_its_subcells_within_each_draw(survey, model, tmp_path):
    for cell in (20, 60):
        mapper.map(survey / "tiles", model=model, output=tmp_path / str(cell), cell=cell, site="site_1")
    fine, coarse = open_product(tmp_path / "20"), open_product(tmp_path / "60")
    np.testing.assert_allclose(coarse.agb_mg_ha, fine.agb_mg_ha.coarsen(x=3, y=3).mean(), rtol=1e-4)
    draws = fine.agb_mg_ha_draws.astype("f4").coarsen(x=3, y=3).mean()
    np.testing.assert_allclose(coarse.agb_mg_ha_draws.astype("f4"), draws, rtol=0.01)
    residual = np.sqrt((fine.agb_mg_ha_residual_sd**2).coarsen(x=3, y=3).sum()) / 9
    np.testing.assert_allclose(coarse.agb_mg_ha_residual_sd, residual, rtol=1e-4)
    width = (coarse.agb_mg_ha_q95 - coarse.agb_mg_ha_q05) / coarse.agb_mg_ha_sd
    assert float(width.median()) == pytest.approx(3.29, rel=0.05)


def test_a_small_cell_takes_the_footprint_centred_on_it(survey, model, tmp_path):
    for cell in (4, 20):
        mapper.map(survey / "tiles", model=model, output=tmp_path / str(cell), cell=cell, site="site_1")
    coarse = open_product(tmp_path / "20")
    fine = open_product(tmp_path / "4").sel(x=coarse.x, y=coarse.y)
    np.testing.assert_array_equal(fine.metrics, coarse.metrics)
    np.testing.assert_allclose(fine.agb_mg_ha, coarse.agb_mg_ha, rtol=1e-5)
