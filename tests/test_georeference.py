"""Units and CRSs: any declaration of one cloud gives one map, and a doubtful one gives none."""

import struct

import laspy
import numpy as np
import pyproj
import pytest
import xarray as xr
from clouds import CRS, X0, Y0, forest, mapped, moved, refused, within, write_las

import mapper
from mapper.lidar.points import POINT
from mapper.lidar.projection import reproject

FOOT, US_FOOT = 0.3048, 1200 / 3937
# The made-up clouds, read as this zone, lie in Oregon.
ZONE, SOUTH_M = "EPSG:26910", -1_150_000


def geo_keys(**values):
    """A float is stored among the doubles."""
    doubles = [value for value in values.values() if isinstance(value, float)]
    keys = b"".join(
        struct.pack("<4H", int(name[1:]), *((34736, 1, doubles.index(v)) if isinstance(v, float) else (0, 1, v)))
        for name, v in sorted(values.items())
    )
    records = {34735: struct.pack("<4H", 1, 1, 0, len(values)) + keys, 34736: np.array(doubles).tobytes()}
    return [laspy.VLR("LASF_Projection", number, record_data=data) for number, data in records.items() if data]


def wkt(text):
    return [laspy.vlrs.known.WktCoordinateSystemVlr(text if text[0] == "?" else pyproj.CRS(text).to_wkt("WKT1_GDAL"))]


def save(path, cloud, system, z_m, vlrs, source=ZONE):
    x, y = pyproj.Transformer.from_crs(source, system, always_xy=True).transform(cloud["x"] / 1000, cloud["y"] / 1000)
    header = laspy.LasHeader(point_format=1, version="1.4")
    step = 1e-8 if pyproj.CRS(system).is_geographic else 0.001
    header.scales, header.offsets = np.array([step, step, 0.001]), np.floor([x.min(), y.min(), 0])
    header.vlrs.extend(vlrs)
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header))
    las.x, las.y, las.z = x, y, cloud["z"] / 1000 / z_m
    las.return_number, las.classification = cloud["return_number"], cloud["classification"]
    las.write(path)
    return path


@pytest.fixture(scope="module")
def cloud():
    return moved(forest(0, 200, 160), 100_000, SOUTH_M)


@pytest.fixture(scope="module")
def in_metres(cloud, tmp_path_factory):
    folder = tmp_path_factory.mktemp("metres")
    return mapped(write_las(folder / "a.laz", cloud, crs=ZONE), folder)


def assert_same_heights(product, expected):
    found, wanted = (p.metrics.sel(metric="H95", x=expected.x, y=expected.y) for p in (product, expected))
    assert float((abs(found - wanted) <= 0.05).sum() / wanted.notnull().sum()) >= 0.98


LAMBERT = {"k1024": 1, "k2048": 4269, "k3072": 32767, "k3074": 32767, "k3075": 8, "k3078": 43.0, "k3079": 45.5}
LAMBERT |= {"k3084": -120.5, "k3085": 41.75, "k3086": 400_000 / FOOT, "k3087": 0.0}


@pytest.mark.parametrize(
    ("system", "z_m", "vlrs", "options"),
    [
        ("EPSG:2992", FOOT, wkt("EPSG:2992+8228"), {}),
        ("EPSG:2286", US_FOOT, geo_keys(k3072=2286, k4099=9003), {}),
        # Two parts in a million of this zone's northing are 10 m.
        ("+proj=utm +zone=10 +datum=NAD83 +units=us-ft", US_FOOT, geo_keys(k3072=26910, k3076=9003, k4099=9003), {}),
        ("+proj=utm +zone=10 +datum=NAD83 +units=ft", FOOT, geo_keys(k3072=26910, k3076=9002, k4099=9002), {}),
        ("EPSG:2992", FOOT, geo_keys(**LAMBERT, k3059=1, k3076=9002, k4099=9002), {}),
        ("EPSG:2992", 1, wkt("EPSG:2992+5703"), {}),
        (ZONE, US_FOOT, wkt("EPSG:26910+6360"), {}),
        (ZONE, US_FOOT, geo_keys(k3072=26910, k4096=6360), {}),
        (ZONE, US_FOOT, geo_keys(k3072=26910, k4096=5703, k4099=9003), {}),
        ("EPSG:26911", 1, geo_keys(k3072=26911), {}),
        ("EPSG:4269", 1, geo_keys(k2048=4269), {}),
        ("EPSG:3857", 1, wkt("EPSG:3857"), {}),
        ("EPSG:2992", FOOT, wkt("EPSG:2992"), {"delivery": {"z_unit": "Feet"}}),
        ("EPSG:2992", FOOT, wkt("?not WKT"), {"source_crs": "EPSG:2992+8228"}),
        ("EPSG:4269", 1, [], {"source_crs": "EPSG:4269"}),
        (ZONE, 1, wkt("EPSG:26911") + geo_keys(k3072=26910), {"source_crs": ZONE}),
        (ZONE, FOOT, wkt("EPSG:26911+5703"), {"delivery": {"crs": ZONE, "z_unit": "ft"}}),
    ],
)
def test_one_cloud_gives_the_same_heights_however_it_is_saved(cloud, in_metres, system, z_m, vlrs, options, tmp_path):
    path = save(tmp_path / "a.las", cloud, system, z_m, vlrs)
    assert_same_heights(mapped(path, tmp_path, crs=ZONE, **options), in_metres)


@pytest.mark.parametrize(
    ("system", "vlrs", "message"),
    [
        (ZONE, [], "has no readable CRS.*--source-crs"),
        (ZONE, wkt("?") + geo_keys(k2048=4269, k3072=32767), "has no readable CRS"),
        ("EPSG:2992", wkt("EPSG:2992"), "no unit for z.*z_unit"),
        ("EPSG:2992", geo_keys(k3072=2992, k4096=5703), "no unit for z"),
        (ZONE, wkt("EPSG:26911") + geo_keys(k3072=26910), "declares two CRSs"),
        (ZONE, wkt("EPSG:26910+5703") + geo_keys(k3072=26910, k4099=9002), "WKT says m, and its GeoTIFF keys say ft"),
        (ZONE, geo_keys(k3072=26910, k4096=6360, k4099=9001), "z in feet, but its unit key says metres"),
        ("EPSG:2992", geo_keys(k3072=2992, k3076=9001), "x and y in feet, but its unit key says metres"),
        ("EPSG:2992", geo_keys(**LAMBERT, k3076=9002, k4099=9002), "false origin may be in feet or in metres"),
        ("EPSG:2992", wkt("EPSG:2991"), "only if its x and y are feet"),
        (ZONE, wkt("EPSG:4326"), "coordinates are not degrees"),
        ("EPSG:4269", wkt("EPSG:32610"), "coordinates look like degrees"),
    ],
)
def test_a_missing_or_contradictory_crs_stops_the_job_before_any_work(cloud, system, vlrs, message, tmp_path):
    files = [write_las(tmp_path / "a.laz", cloud, crs=ZONE), save(tmp_path / "odd.las", cloud, system, 1, vlrs)]
    refused(files, tmp_path, rf"odd\.las.*{message}")
    assert not (tmp_path / "out").exists()


def test_files_in_several_crss_make_one_map(cloud, in_metres, tmp_path):
    west, east = within(cloud, east=100_130), within(cloud, 100_170)
    write_las(tmp_path / "west.laz", cloud[west], crs=ZONE)
    save(tmp_path / "middle.laz", cloud[~west & ~east], "EPSG:2992", FOOT, wkt("EPSG:2992+8228"))
    save(tmp_path / "east.laz", cloud[east], "EPSG:4269", 1, wkt("EPSG:4269"))
    product = mapped(tmp_path, tmp_path / "out")
    assert "UTM zone 10N" in product.spatial_ref.crs_wkt
    assert_same_heights(product, in_metres)


@pytest.mark.parametrize(
    ("system", "declared", "expected"),
    [
        ("EPSG:2992", "EPSG:2992+5703", "EPSG:2991"),
        ("EPSG:4326", "EPSG:4326", "EPSG:32610"),
        ("EPSG:3857",) * 2 + ("EPSG:32610",),
    ],
)
def test_the_default_grid_is_in_true_metres(cloud, system, declared, expected, tmp_path):
    totals = mapper.metrics(save(tmp_path / "a.las", cloud, system, 1, wkt(declared)), output=tmp_path).totals
    assert totals.crs == expected
    assert totals.scanned_ha == pytest.approx(3.2, rel=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crs": "EPSG:3857"}, "stretches lengths"),
        ({"crs": "EPSG:4326"}, "not a projected CRS"),
        ({"crs": "EPSG:2992"}, "is the foot"),
        ({"crs": "EPSG:32640"}, "distorts lengths"),
        ({"source_crs": "UTM"}, "'UTM' is not a CRS"),
        ({"source_crs": "EPSG:2154"}, "but --source-crs says"),
    ],
)
def test_a_crs_option_that_cannot_be_right_is_refused(options, message, tmp_path):
    refused(write_las(tmp_path / "a.laz", forest(0, 20, 20)), tmp_path, message, **options)


def test_a_crs_that_proj_cannot_place_is_refused(tmp_path):
    refused(write_las(tmp_path / "a.laz", forest(0, 20, 20), crs="EPSG:2218"), tmp_path, "PROJ cannot move")


def test_a_national_realisation_of_etrs89_moves_no_point(tmp_path):
    cloud = forest(0)
    write_las(tmp_path / "in/europe.laz", cloud[::2], crs="EPSG:25832")
    write_las(tmp_path / "in/norway.laz", cloud[1::2], crs="EPSG:5972", version="1.4", point_format=6)
    one = mapped(write_las(tmp_path / "one.laz", cloud, crs="EPSG:25832"), tmp_path / "one")
    xr.testing.assert_equal(mapped(tmp_path / "in", tmp_path / "two"), one)


def test_one_crs_spelled_two_ways_moves_no_point(tmp_path):
    cloud = forest(0)
    write_las(tmp_path / "in/keys.laz", cloud[::2], crs="EPSG:25832")
    write_las(tmp_path / "in/wkt.laz", cloud[1::2], crs="EPSG:7416", version="1.4", point_format=6)
    one = mapped(write_las(tmp_path / "one.laz", cloud, crs="EPSG:25832"), tmp_path / "one")
    xr.testing.assert_identical(mapped(tmp_path / "in", tmp_path / "two"), one)


@pytest.mark.parametrize(
    ("source", "scale", "offsets"), [("EPSG:32634", 0.001, (2e5, 7.7e6)), ("EPSG:4326", 1e-8, (14, 69))]
)
def test_reprojected_points_are_within_a_millimetre_of_proj(source, scale, offsets):
    records = np.zeros(5000, POINT)
    records["x"], records["y"] = steps = np.random.default_rng(0).integers(-3e6, 3e6, (2, 5000))
    expected = pyproj.Transformer.from_crs(source, CRS, always_xy=True).transform(*(steps.T * scale + offsets).T)
    corner_m = reproject(records, (scale, scale), offsets, source, CRS)
    for axis, corner, wanted in zip("xy", corner_m, expected, strict=True):
        np.testing.assert_allclose(records[axis] / 1000 + corner, wanted, atol=0.0009, rtol=0)


def test_a_plot_across_files_in_feet_and_degrees_equals_the_same_in_metres(cloud, model, tmp_path):
    (tmp_path / "plots.csv").write_text(f"plot_id,x,y,crs,radius_m\na,{X0 + 100_100},{Y0 + SOUTH_M + 80},{ZONE},11.28")
    west = within(cloud, east=100_100)
    odd = [
        save(tmp_path / "feet.laz", cloud[west], "EPSG:2992", FOOT, wkt("EPSG:2992+8228")),
        save(tmp_path / "degrees.laz", cloud[~west], "EPSG:4269", 1, wkt("EPSG:4269")),
    ]
    plain, found = (
        mapper.predict(tmp_path / "plots.csv", model=model, lidar=lidar)
        for lidar in (write_las(tmp_path / "a.laz", cloud, crs=ZONE), odd)
    )
    assert found["coverage"][0] == 1
    assert found["agb_mg_ha"][0] == pytest.approx(plain["agb_mg_ha"][0], rel=0.05)


def test_heights_in_feet_that_no_record_declares_get_a_warning(cloud, caplog, tmp_path):
    mapper.metrics(save(tmp_path / "a.las", cloud, ZONE, FOOT, wkt(ZONE)), output=tmp_path)
    assert "If the heights are feet" in caplog.text
