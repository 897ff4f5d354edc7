"""Masks, sites, strata and reference rasters."""

import numpy as np
import pytest
import rasterio
import rasterio.warp
import shapely
import xarray as xr
from clouds import CRS, X0, Y0, forest, open_product, write_las, write_tiles
from landscapes import write_polygons

import mapper
from mapper import InputError
from mapper.quality import Quality

WOOD = shapely.box(40, 20, 120, 80)


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("tiles"), forest(0, 600, 100, density=2), [200, 400], [])


@pytest.fixture(scope="module")
def plain(tiles, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    mapper.map(tiles, model=model, output=folder)
    return folder


def write_raster(path, paint, system=CRS, nodata=None):
    """`paint` gives the values at x and y in metres from the corner."""
    bounds = rasterio.warp.transform_bounds(CRS, system, X0 - 50, Y0 - 50, X0 + 650, Y0 + 150)
    transform = rasterio.transform.from_bounds(*bounds, 280, 80)
    xy = rasterio.warp.transform(system, CRS, *rasterio.transform.xy(transform, *np.indices((80, 280)).reshape(2, -1)))
    profile = {"width": 280, "height": 80, "count": 1, "dtype": "uint8", "nodata": nodata}
    with rasterio.open(path, "w", crs=system, transform=transform, **profile) as raster:
        raster.write(paint(np.array(xy[0]) - X0, np.array(xy[1]) - Y0).reshape(80, 280).astype("u1"), 1)
    return path


def in_wood(x, y):
    return shapely.contains_xy(WOOD, x, y)


@pytest.mark.parametrize(
    "options",
    [
        lambda path: {"mask": write_polygons(path / "m.geojson", {"": WOOD}, system="EPSG:4326")},
        lambda path: {"mask": write_raster(path / "m.tif", in_wood, "EPSG:4326")},
        lambda path: {"mask": write_raster(path / "m.tif", lambda x, y: 255 - 254 * in_wood(x, y), nodata=255)},
        lambda path: {
            "mask": write_raster(path / "m.tif", lambda x, y: 1 + in_wood(x, y) * (1 + (x > 80))),
            "mask_values": "2,3",
        },
    ],
)
def test_a_mask_keeps_its_cells_and_spares_the_files_outside_it(options, tiles, plain, model, tmp_path):
    summary = mapper.map(tiles, model=model, output=tmp_path / "out", **options(tmp_path))
    masked, whole = open_product(tmp_path / "out"), open_product(plain)
    inside = (abs(whole.y - Y0 - 50) < 30) & (abs(whole.x - X0 - 80) < 40)
    xr.testing.assert_equal(masked.quality, whole.quality.where(inside, Quality.MASKED))
    xr.testing.assert_equal(masked.metrics, whole.metrics.where(inside))
    xr.testing.assert_allclose(masked.carbon_mg_ha, whole.carbon_mg_ha.where(inside))
    assert summary.points_decoded < 0.35 * 120_000
    assert summary.totals.flagged_cells["masked"] == 150 - 12
    (row, *_) = mapper.totals(tmp_path / "out")
    assert (row["land"], row["masked_share"], row["unmapped_share"]) == ("inside the mask", 0.92, 0)


def test_masked_land_is_told_from_forest_with_no_lidar_in_chunks_with_no_values(model, tmp_path):
    far = forest(0, 100, 100, density=2)
    far["x"] += 11_000_000
    lidar = [write_las(tmp_path / "a.laz", forest(0, 200, 100, density=2)), write_las(tmp_path / "b.laz", far)]
    mask = write_polygons(tmp_path / "m.geojson", {"a": WOOD, "b": shapely.box(10_400, 0, 10_600, 100)})
    mapper.map(lidar, model=model, mask=mask, output=tmp_path / "out")
    assert [path.name for path in (tmp_path / "out/map.zarr/agb_mg_ha/c/0").iterdir()] == ["0"]
    zones = write_polygons(tmp_path / "z.geojson", {"west": WOOD, "east": shapely.box(10_300, 0, 11_100, 100)})
    east = mapper.totals(tmp_path / "out", zones=zones)[-1]
    assert (east["area_ha"], east["unmapped_share"], east["masked_share"]) == (0, 0.25, 0.75)


def test_bad_masks_are_refused(tiles, model, tmp_path):
    faults = {
        "holds several classes, such as 1, 2": write_raster(tmp_path / "a.tif", lambda x, y: 1 + in_wood(x, y)),
        "No point of .* lies inside --mask": write_polygons(tmp_path / "b.geojson", {"": shapely.box(900, 0, 990, 90)}),
        "Cannot read .* as a raster": tmp_path / "missing.tif",
    }
    for message, mask in faults.items():
        with pytest.raises(InputError, match=message):
            mapper.map(tiles, model=model, mask=mask, output=tmp_path / "out")


def test_sites_come_from_a_raster_as_from_polygons(tiles, model, tmp_path):
    raster = write_raster(tmp_path / "s.tif", lambda x, y: in_wood(x, y) * 7, "EPSG:3035")
    with pytest.raises(InputError, match=r"--site-code .* no site '7'"):
        mapper.map(tiles, model=model, sites=raster, output=tmp_path / "a")
    mapper.map(tiles, model=model, sites=raster, site_codes={7: "site_3"}, output=tmp_path / "a")
    polygons = write_polygons(tmp_path / "s.geojson", {"site_3": WOOD}, field="site")
    mapper.map(tiles, model=model, sites=polygons, output=tmp_path / "b")
    a, b = open_product(tmp_path / "a"), open_product(tmp_path / "b")
    xr.testing.assert_equal(a.drop_vars("site"), b.drop_vars("site"))
    assert {a.site.site_names[number - 1] for number in np.unique(a.site)[1:]} == {"site_3"}
    xr.testing.assert_equal(a.quality & Quality.NEW_SITE.value == 0, a.site > 0)


def test_a_map_takes_the_grid_of_a_reference_raster(tiles, tmp_path):
    profile = {"width": 3, "height": 3, "count": 1, "dtype": "uint8"}
    for name, system, height in (("a", "EPSG:25832", -25), ("b", "EPSG:25832", -30), ("c", "EPSG:4326", -25)):
        with rasterio.open(
            tmp_path / f"{name}.tif", "w", crs=system, transform=rasterio.Affine(25, 0, 7, 0, height, 61.5), **profile
        ):
            pass
    mapper.metrics(tiles[0], align=tmp_path / "a.tif", output=tmp_path / "out")
    with rasterio.open(tmp_path / "out/cog/coverage.tif") as cog:
        assert (cog.crs, cog.res, cog.bounds.left % 25, cog.bounds.top % 25) == ("EPSG:25832", (25, 25), 7, 11.5)
    for name, message in (("b", "square"), ("c", "not a projected CRS")):
        with pytest.raises(InputError, match=message):
            mapper.metrics(tiles[0], align=tmp_path / f"{name}.tif", output=tmp_path / "other")


def test_carbon_is_a_share_of_the_biomass_with_the_factors_error_added(plain):
    store = open_product(plain)
    xr.testing.assert_allclose(store.carbon_mg_ha, 0.47 * store.agb_mg_ha)
    variance = 0.47**2 * store.agb_mg_ha_sd**2 + 0.013**2 * (store.agb_mg_ha**2 + store.agb_mg_ha_sd**2)
    xr.testing.assert_allclose(store.carbon_mg_ha_sd, np.sqrt(variance))
    for end in ("", "_sd", "_q05", "_q95"):
        xr.testing.assert_allclose(store[f"co2e_mg_ha{end}"], store[f"carbon_mg_ha{end}"] * 44 / 12)
    assert (store.carbon_mg_ha_q95 >= 0.47 * store.agb_mg_ha_q95 - 1e-4).all()
    assert (store.carbon_mg_ha_q05 >= 0).all()
    assert (store.carbon_mg_ha.pool, store.carbon_mg_ha.units) == ("above-ground living trees", "Mg ha-1")
    assert store.co2e_mg_ha.factors.startswith("carbon fraction 0.47 (sd 0.013), from the IPCC")
    assert not [name for name in store.data_vars if "below" in name or "total" in name]


@pytest.mark.parametrize("kind", ["polygons", "raster"])
def test_strata_have_factors_of_their_own_in_layers_and_totals(kind, tiles, model, tmp_path):
    strata, name = write_raster(tmp_path / "s.tif", lambda x, y: 1 + in_wood(x, y)), "2"
    if kind == "polygons":
        strata = write_polygons(tmp_path / "s.geojson", {(name := "<conifer>"): WOOD}, field="Stratum")
    (tmp_path / "f.csv").write_text(f"Stratum;Carbon fraction;root_shoot;source\n{name};0,51;0,4;table 4.4\n")
    options = {"strata": strata, "factors": tmp_path / "f.csv", "carbon": {"root_shoot": 0.2, "root_shoot_sd": 0.03}}
    mapper.map(tiles, model=model, output=tmp_path / "out", **options)
    store = open_product(tmp_path / "out")
    assert (int(store.stratum.sum()), store.stratum.stratum_names) == (12, [name])
    fraction, ratio = xr.where(store.stratum, 0.51, 0.47), xr.where(store.stratum, 0.4, 0.2)
    xr.testing.assert_allclose(store.carbon_below_mg_ha, store.agb_mg_ha * fraction * ratio)
    xr.testing.assert_allclose(store.co2e_total_mg_ha, store.agb_mg_ha * fraction * (1 + ratio) * 44 / 12)
    assert "ratio 0.4 (sd 0.1, assumed), from table 4.4" in store.carbon_total_mg_ha.factors
    assert "&lt;conifer&gt;" in (tmp_path / "out/report.html").read_text() or kind == "raster"
    rows = {row["layer"]: row for row in mapper.totals(tmp_path / "out")}
    for layer, row in rows.items():
        assert row["total"] == pytest.approx(float(store[layer].sum()) * 0.04, rel=1e-5)
    roots = float((store.agb_mg_ha * fraction * xr.where(store.stratum, 0.1, 0.03)).sum()) * 0.04
    carbon = float((store.agb_mg_ha * ratio).sum()) * 0.04 * 0.013
    below = rows["carbon_below_mg_ha"]
    assert below["factor_error_share"] * below["total_sd"] ** 2 == pytest.approx(roots**2 + carbon**2, rel=1e-3)


def test_other_factors_need_overwrite_but_no_decoding(tiles, model, tmp_path):
    mapper.map(tiles[0], model=model, output=tmp_path, carbon={"root_shoot": 0.3})
    with pytest.raises(InputError, match="differs in: carbon"):
        mapper.map(tiles[0], model=model, output=tmp_path, carbon={"fraction": 0.5})
    assert (
        mapper.map(tiles[0], model=model, output=tmp_path, carbon={"fraction": 0.5}, overwrite=True).points_decoded == 0
    )
    store = open_product(tmp_path)
    xr.testing.assert_allclose(store.carbon_mg_ha, 0.5 * store.agb_mg_ha)
    assert not list(tmp_path.glob("cog/*below*"))


@pytest.mark.parametrize(
    ("carbon", "table", "message"),
    [
        ({"fraction": 47}, None, "fraction = 47"),
        ({"root_shot": 0.2}, None, "Did you mean 'root_shoot'"),
        ({}, "stratum,fraction\nconifers,0.5", "no stratum 'conifers'. Did you mean 'conifer'"),
        ({}, "stratum,fraction\nconifer,51", "line 2: .* fraction = 51"),
        ({}, "stratum,fraction\nconifer,0.5\nconifer,0.4", "line 3 needs a stratum of its own"),
        ({}, "stratum,root_shoot\nconifer,0.3", "Add --carbon root_shoot"),
        ({}, "stratum,cf\nconifer,0.3", "no column 'fraction'"),
    ],
)
def test_bad_factors_are_refused(carbon, table, message, tiles, model, tmp_path):
    options = {"carbon": carbon}
    if table:
        (tmp_path / "f.csv").write_text(table)
        strata = write_polygons(tmp_path / "s.geojson", {"conifer": WOOD}, field="stratum")
        options |= {"strata": strata, "factors": tmp_path / "f.csv"}
    with pytest.raises(InputError, match=message):
        mapper.map(tiles, model=model, output=tmp_path / "out", **options)
