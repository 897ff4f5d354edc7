import json
import struct

import numpy as np
import pytest
import xarray as xr
from clouds import X0, Y0, flown, forest, mapped, open_product, refused, within, write_las, write_tiles

import mapper
from mapper import IncompleteError, InputError
from mapper.quality import Quality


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


def test_cores_that_share_a_file_read_it_as_one_does_even_with_a_damaged_table(tmp_path):
    file = write_las(tmp_path / "a.laz", forest(0, 300, 250, density=7))
    expected, data = mapped(file, tmp_path / "one", workers=1), bytearray(file.read_bytes())
    xr.testing.assert_identical(mapped(file, tmp_path / "two", workers=2), expected)
    data[-3] ^= 0x55
    file.write_bytes(data)
    xr.testing.assert_identical(mapped(file, tmp_path / "damaged", workers=2), expected)


def test_damage_within_one_chunk_of_a_large_file_is_found(tmp_path):
    file = write_las(tmp_path / "a.laz", forest(0, 300, 250, density=7))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    refused(file, tmp_path, r"a\.laz is damaged")


def test_elevations_do_not_pass_as_heights(tmp_path):
    cloud = forest(0, ground_share=0)
    path = write_las(tmp_path / "a.laz", cloud)
    refused(path, tmp_path, r"a\.laz holds elevations, not heights", heights="normalized")
    cloud["z"] -= cloud["z"].min()
    assert mapper.metrics(write_las(path, cloud), output=tmp_path / "out", heights="normalized").totals.cells == 25


@pytest.fixture(scope="module")
def strip():
    return flown(forest(0, 1400, 100, density=1), "2019-05-01")


def damage(path, how):
    good = path.read_bytes()
    bad = {"cut": good[: len(good) // 2], "zeroed": good[:5000] + bytes(len(good) - 5100) + good[-100:], "html": b"<p>"}
    path.write_bytes(bad[how])
    return good


@pytest.mark.parametrize(("how", "workers"), [("cut", 1), ("zeroed", 1), ("zeroed", 2)])
def test_a_damaged_file_fails_only_its_cells_and_once_mended_is_all_that_is_read(strip, how, workers, cli, tmp_path):
    tiles, out = write_tiles(tmp_path / "tiles", strip, range(200, 1400, 200), []), tmp_path / "out"
    whole, good = mapped(tiles, tmp_path / "whole"), damage(tiles[3], how)
    for _ in range(2):
        status, _, err = cli("metrics", tmp_path / "tiles", "-o", out, "--workers", workers)
        assert (status, "tile_3_0.laz is damaged" in err) == (1, True)
    assert not (out / "run.json").exists()
    assert "tile_3_0.laz" in json.loads((out / "incomplete.json").read_text())["faults"][0]
    product = open_product(out)
    unread = (product.quality & Quality.UNREAD > 0).all("y")
    assert (product.x[unread][[0, -1]] - X0).values.tolist() == [550, 850]
    assert product.metrics.sel(x=unread).isnull().all()
    xr.testing.assert_identical(product.sel(x=~unread), whole.sel(x=~unread))

    tiles[3].write_bytes(good)
    assert mapper.metrics(tiles, output=out).points_decoded == within(strip, 600, east=800).sum()
    xr.testing.assert_identical(open_product(out), whole)
    assert not (out / "incomplete.json").exists()


def test_a_file_with_no_header_is_named_and_can_be_left_out(strip, tmp_path):
    tiles = write_tiles(tmp_path / "tiles", strip, [700], [])
    damage(tiles[1], "html")
    with pytest.raises(IncompleteError, match=r"(?s)no known place.*tile_1_0\.laz is damaged"):
        mapper.metrics(tmp_path / "tiles", output=tmp_path / "out")
    assert open_product(tmp_path / "out").x.size == 35
    assert (
        mapper.metrics(tmp_path / "tiles", output=tmp_path / "out", delivery={"exclude": "*_1_0.laz"}).totals.files == 1
    )


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_a_header_that_counts_too_few_points_is_named(cloud, suffix, tmp_path):
    with write_las(tmp_path / f"odd.{suffix}", cloud).open("r+b") as file:
        file.seek(107)
        file.write(struct.pack("<I", 1000))
    refused(tmp_path / f"odd.{suffix}", tmp_path, rf"odd\.{suffix} is damaged.*1,000 points")


def test_random_damage_never_gives_another_kind_of_error(tmp_path):
    rng, cloud = np.random.default_rng(0), forest(0, 30, 30)
    for trial in range(60):
        path = write_las(
            tmp_path / f"{trial}.laz", cloud, **({"version": "1.4", "point_format": 6} if trial % 2 else {})
        )
        data = np.fromfile(path, np.uint8)
        data[rng.integers(0, 420, 3) if trial % 3 else rng.integers(-30, 0, 3)] = rng.integers(0, 256, 3)
        data.tofile(path)
        try:
            assert mapper.inspect(path)["files"][0]["path"] == str(path)
            mapper.metrics(path, output=tmp_path / str(trial))
        except InputError as error:
            assert path.name in str(error)  # noqa: PT017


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
        ({"delivery": {"z_unit": "yards"}}, "must be m, ft or us-ft"),
        ({"delivery": {"zunit": "ft"}}, "Did you mean 'z_unit'"),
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
