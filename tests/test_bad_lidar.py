import struct

import laspy
import pytest
from clouds import CRS, X0, Y0, forest, open_product, write_las, write_tiles

import mapper
from mapper import InputError


def geo_keys(**values):
    keys = [struct.pack("<4H", int(name[1:]), 0, 1, value) for name, value in values.items()]
    return laspy.VLR("LASF_Projection", 34735, record_data=struct.pack("<4H", 1, 1, 0, len(keys)) + b"".join(keys))


def refused(lidar, tmp_path, message, **options):
    with pytest.raises(InputError, match=message):
        mapper.metrics(lidar, output=tmp_path / "out", **options)
    assert not (tmp_path / "out/run.json").exists()


@pytest.fixture(scope="module")
def cloud():
    return forest(0, density=7)


def test_missing_input_is_named(tmp_path):
    refused(tmp_path / "gone.laz", tmp_path, r"gone\.laz does not exist")
    refused(tmp_path / "*.laz", tmp_path, r"\*\.laz holds no \.las or \.laz file")
    refused(tmp_path, tmp_path, r"holds no \.las or \.laz file")


@pytest.mark.parametrize("suffix", ["las", "laz"])
@pytest.mark.parametrize("kept", [0, 3, 100, 300, 0.5, 0.999])
def test_a_truncated_file_is_named(cloud, suffix, kept, tmp_path):
    path = write_las(tmp_path / f"cut.{suffix}", cloud)
    data = path.read_bytes()
    path.write_bytes(data[: kept if isinstance(kept, int) else int(kept * len(data))])
    refused(path, tmp_path, rf"cut\.{suffix} is damaged.*Download")


@pytest.mark.parametrize(
    ("at", "data"),
    [
        (0, b"<html>"),
        (107, struct.pack("<I", 0)),
        (107, struct.pack("<I", 4_000_000_000)),
        (131, bytes(8)),
        (100, b"\xff" * 4),
    ],
)
@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_a_false_header_is_named(cloud, at, data, suffix, tmp_path):
    with write_las(tmp_path / f"odd.{suffix}", cloud).open("r+b") as file:
        file.seek(at)
        file.write(data)
    refused(tmp_path / f"odd.{suffix}", tmp_path, rf"odd\.{suffix} is damaged")


@pytest.mark.parametrize("workers", [1, 2])
def test_damage_found_while_decoding_is_named_and_the_run_resumes_once_mended(cloud, workers, tmp_path):
    tiles = write_tiles(tmp_path / "tiles", cloud, [30, 60], [])
    good = tiles[-1].read_bytes()
    tiles[-1].write_bytes(good[:5000] + bytes(len(good) - 5100) + good[-100:])
    refused(tiles, tmp_path, r"tile_2_0\.laz", workers=workers)
    tiles[-1].write_bytes(good)
    assert mapper.metrics(tiles, output=tmp_path / "out").totals.points == len(cloud)


def test_a_missing_crs_is_named_and_can_be_given(cloud, tmp_path):
    path = write_las(tmp_path / "bare.laz", cloud, crs=None)
    refused(path, tmp_path, r"No readable CRS in .*bare\.laz.*--source-crs")
    refused(path, tmp_path, "'UTM' is not a CRS", source_crs="UTM")
    refused(path, tmp_path, "not a projected CRS", source_crs="EPSG:4326")
    refused(write_las(tmp_path / "a.laz", cloud), tmp_path, "but --source-crs says", source_crs="EPSG:2154")
    mapper.metrics(path, output=tmp_path / "out", source_crs=CRS)
    assert "UTM zone 33N" in open_product(tmp_path / "out").spatial_ref.crs_wkt


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crs": "EPSG:2992"}, "x and y is the foot"),
        ({"crs": "EPSG:4326"}, "not a projected CRS"),
        ({"crs": "EPSG:3857"}, "stretches lengths"),
        ({"crs": "EPSG:26910+6360", "version": "1.4", "point_format": 6}, "z is the US survey foot"),
        ({"crs": None, "vlrs": [geo_keys(k3072=26910, k3076=9003)]}, "x and y is the US survey foot"),
        ({"crs": None, "vlrs": [geo_keys(k3072=26910, k4099=9002)]}, "z is the foot"),
        ({"crs": None, "vlrs": [geo_keys(k3072=26910, k4096=6360)]}, "z is the US survey foot"),
        ({"crs": None, "vlrs": [geo_keys(k2048=4269, k3072=32767)]}, "--source-crs"),
        ({"version": "1.4", "point_format": 6, "vlrs": [geo_keys(k3072=26910)]}, "declares two CRSs"),
    ],
)
def test_other_units_and_doubtful_crss_are_refused(cloud, options, message, tmp_path):
    refused(write_las(tmp_path / "odd.las", cloud, **options), tmp_path, rf"odd\.las.*{message}")


def test_crss_are_compared_by_meaning(cloud, tmp_path):
    keys = write_las(tmp_path / "keys.laz", cloud[::2], crs="EPSG:25832")
    compound = write_las(tmp_path / "wkt.laz", cloud[1::2], crs="EPSG:5972", version="1.4", point_format=6)
    other = write_las(tmp_path / "other.laz", cloud, crs="EPSG:25833")
    refused([keys, other], tmp_path, r"different CRSs.*keys\.laz.*other\.laz")
    assert mapper.metrics([keys, compound], output=tmp_path / "out").totals.points == len(cloud)


def test_unclassified_points_are_refused_unless_they_are_heights(tmp_path):
    cloud = forest(0, ground_share=0)
    path = write_las(tmp_path / "a.laz", cloud)
    refused(path, tmp_path, r"No ground points .*a\.laz.*--heights normalized")
    refused(path, tmp_path, r"a\.laz holds elevations, not heights", heights="normalized")
    cloud["z"] -= cloud["z"].min()
    assert mapper.metrics(write_las(path, cloud), output=tmp_path / "out", heights="normalized").totals.cells == 25


def test_low_elevations_do_not_pass_as_heights(cloud, tmp_path):
    coastal = cloud.copy()
    coastal["z"] -= coastal["z"].min()
    refused(write_las(tmp_path / "a.laz", coastal), tmp_path, "ground points do not lie at zero", heights="normalized")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell": 0}, "--cell must be"),
        ({"cell": float("nan")}, "--cell must be"),
        ({"workers": 0}, "--workers must be"),
        ({"heights": "dtm"}, "--heights cannot be"),
        ({"bounds": (X0 + 50, Y0, X0, Y0 + 50)}, "encloses nothing"),
        ({"bounds": (0, 0, 50, 50)}, "within --bounds"),
        ({"settings": {"noise_classes": "1,2", "ground_classes": 9}}, "withheld or noise"),
    ],
)
def test_bad_options_are_refused(cloud, options, message, tmp_path):
    refused(write_las(tmp_path / "a.laz", cloud), tmp_path, message, **options)


def test_an_unwritable_folder_is_named(cloud, tmp_path):
    (tmp_path / "out").write_text("a file, so that even root cannot write in it")
    refused(write_las(tmp_path / "a.laz", cloud), tmp_path, r"Cannot write in the folder .*out")


def test_a_file_far_from_the_rest_is_named(cloud, tmp_path):
    local = cloud.copy()
    local["x"] -= X0 * 1000
    local["y"] -= Y0 * 1000
    files = [write_las(tmp_path / "a.laz", cloud), write_las(tmp_path / "local.laz", local, offsets=(0, 0, 0))]
    refused(files, tmp_path, r"local\.laz and .*a\.laz lie so far apart")


@pytest.mark.parametrize("cell", [10, 20, 40])
def test_heights_mixed_with_elevations_give_no_biomass(model, cell, tmp_path):
    raw = forest(0, 200, 40)
    flat = raw[raw["classification"] == 2]
    flat["z"] = 0
    elevations = write_las(tmp_path / "raw.laz", raw)
    with pytest.raises(InputError, match=r"flat\.laz.* over 130 m above the ground"):
        mapper.map([elevations, write_las(tmp_path / "flat.laz", flat)], model=model, output=tmp_path, cell=cell)
    western = write_las(tmp_path / "flat.laz", flat[flat["x"] < (X0 + 80) * 1000])
    mapper.map([elevations, western], model=model, output=tmp_path, cell=cell)
    product = open_product(tmp_path)
    assert (product.agb_mg_ha.isnull() == (product.quality & 1 > 0)).all()
    assert product.agb_mg_ha.sel(x=slice(X0, X0 + 60)).isnull().all()
    assert (product.agb_mg_ha.sel(x=slice(X0 + 100, None)) > 0).all()
