"""Resume, update and overwrite."""

import json
import os
import signal
import subprocess
import sys

import pytest
import xarray as xr
from clouds import forest, open_product, write_las, write_tiles

import mapper
from mapper import InputError
from mapper.engine import tasks
from mapper.products.writer import Staging


@pytest.fixture(scope="module")
def cloud():
    return forest(0, 1400, 120, density=0.5)


@pytest.fixture
def tiles(cloud, tmp_path):
    return write_tiles(tmp_path / "tiles", cloud, range(200, 1400, 200), [])


@pytest.fixture(scope="module")
def whole(cloud, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    mapper.metrics(write_las(folder / "one.laz", cloud), output=folder)
    return open_product(folder)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are decoded, in order."""
    names, decode_file = [], tasks.decode_file

    def recording(job, task, *wants):
        names.append(task.file.location.name)
        return decode_file(job, task, *wants)

    monkeypatch.setattr(tasks, "decode_file", recording)
    return names


def interrupt_after(files):
    seen = []

    def listener(event):
        seen.append(event.stage)
        if seen.count("Mapping") > files:
            raise KeyboardInterrupt

    return listener


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".mapper" not in path.parts}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("files", [1, 4, 7])
def test_an_interrupted_run_resumes_without_decoding_a_file_twice(tiles, whole, decoded, files, overwrite, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        mapper.metrics(tiles, output=tmp_path / "out", overwrite=overwrite, progress=interrupt_after(files))
    assert len(decoded) == files
    assert not snapshot(tmp_path / "out")
    mapper.metrics(tiles, output=tmp_path / "out", overwrite=overwrite)
    assert sorted(decoded) == [tile.name for tile in tiles]
    xr.testing.assert_identical(open_product(tmp_path / "out"), whole)


def test_a_killed_process_resumes(tiles, whole, tmp_path):
    script = (
        "import mapper, os, sys\n"
        "def die(event):\n"
        "    if event.stage == 'Writing COGs' and event.done: os.kill(os.getpid(), 9)\n"
        "mapper.metrics(sys.argv[1], output=sys.argv[2], progress=die)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, tiles[0].parent, tmp_path / "out"]).returncode == -signal.SIGKILL
    )
    assert not snapshot(tmp_path / "out")
    assert mapper.metrics(tiles, output=tmp_path / "out").points_decoded == 0
    xr.testing.assert_identical(open_product(tmp_path / "out"), whole)


def test_a_finished_run_is_left_alone_and_a_lost_raster_is_rewritten(tiles, decoded, tmp_path):
    out = tmp_path / "out"
    first = mapper.metrics(tiles, output=out)
    before = snapshot(out)
    assert mapper.metrics(tiles, output=out).totals == first.totals
    assert snapshot(out) == before
    (out / "cog/coverage.tif").unlink()
    mapper.metrics(tiles, output=out)
    assert (out / "cog/coverage.tif").read_bytes() == before[out / "cog/coverage.tif"]
    assert len(decoded) == len(tiles)


@pytest.mark.parametrize("kind", ["parts", "scratch/strips"])
@pytest.mark.parametrize("damage", ["deleted", "emptied", "zeroed"])
def test_damaged_work_is_done_again(tiles, whole, kind, damage, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        mapper.metrics(tiles, output=tmp_path / "out", progress=interrupt_after(3))
    victims = list(tmp_path.glob(f"out/.mapper/*/{kind}/*"))
    assert victims
    for path in victims:
        data = path.read_bytes()
        path.unlink()
        if damage != "deleted":
            path.write_bytes(b"" if damage == "emptied" else data[:1000] + bytes(2000) + data[3000:])
    mapper.metrics(tiles, output=tmp_path / "out")
    xr.testing.assert_identical(open_product(tmp_path / "out"), whole)


def test_an_added_file_updates_the_product_and_spares_distant_files(tiles, whole, decoded, tmp_path):
    mapper.metrics(tiles[:-1], output=tmp_path / "out")
    decoded.clear()
    mapper.metrics(tiles, output=tmp_path / "out")
    assert tiles[-1].name in decoded
    assert tiles[0].name not in decoded
    xr.testing.assert_identical(open_product(tmp_path / "out"), whole)


def test_a_changed_file_updates_the_product(cloud, tiles, whole, decoded, tmp_path):
    right = tiles[0].read_bytes()
    write_tiles(tmp_path / "other", cloud[::2], [200], [])[0].replace(tiles[0])
    mapper.metrics(tiles, output=tmp_path / "out")
    parts = len(list(tmp_path.glob("out/.mapper/*/parts/*")))
    assert not open_product(tmp_path / "out").identical(whole)
    tiles[0].write_bytes(right)
    decoded.clear()
    mapper.metrics(tiles, output=tmp_path / "out")
    assert tiles[-1].name not in decoded
    assert len(list(tmp_path.glob("out/.mapper/*/parts/*"))) == parts
    xr.testing.assert_identical(open_product(tmp_path / "out"), whole)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"cell": 10}, "grid"), ({"settings": {"canopy_height_m": 3}}, "settings"), ({"lidar": None}, "tile_6_0.laz")],
)
def test_other_settings_or_removed_files_need_overwrite(tiles, change, named, tmp_path):
    out = tmp_path / "out"
    mapper.metrics(tiles, output=out)
    before = snapshot(out)
    options = change | {"lidar": tiles[:-1] if "lidar" in change else tiles}
    with pytest.raises(InputError, match=rf"{named}.*--overwrite"):
        mapper.metrics(**options, output=out)
    assert snapshot(out) == before
    mapper.metrics(**options, output=out, overwrite=True)
    mapper.metrics(**options, output=tmp_path / "fresh")
    xr.testing.assert_identical(open_product(out), open_product(tmp_path / "fresh"))


def test_overwrite_removes_only_what_mapper_wrote(tiles, model, tmp_path):
    out = tmp_path / "out"
    mapper.map(tiles, model=model, output=out)
    mine = [out / "notes.txt", out / "cog/mine.tif", tmp_path / "outside.txt"]
    for path in mine:
        path.write_text("mine")
    record = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(record | {"outputs": [*record["outputs"], "../outside.txt", "notes.txt"]}))
    with pytest.raises(InputError, match=r"differs in: model.*--overwrite"):
        mapper.metrics(tiles, output=out)
    mapper.metrics(tiles, output=out, overwrite=True)
    assert all(path.read_text() == "mine" for path in mine)
    assert sorted(name for name in os.listdir(out / "cog") if not name.endswith(".qml")) == [
        "coverage.tif",
        "metrics.tif",
        "mine.tif",
        "point_density.tif",
        "pulse_density.tif",
        "quality.tif",
        "survey.tif",
        "survey_year.tif",
    ]
    assert len([path for path in (out / ".mapper").iterdir() if path.name != "status.json"]) == 1


@pytest.mark.parametrize("name", ["run.json", "cog/quality.tif", "map.zarr/zarr.json"])
def test_other_peoples_files_are_never_replaced(tiles, name, tmp_path):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(InputError, match="not written by mapper"):
        mapper.metrics(tiles, output=tmp_path / "out", overwrite=True)
    assert path.read_text() == "{}"


def test_a_failed_overwrite_leaves_the_earlier_product(tiles, tmp_path, monkeypatch):
    mapper.metrics(tiles, output=tmp_path / "out")
    before = snapshot(tmp_path / "out")

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Staging, "write_cog", full_disk)
    with pytest.raises(OSError, match="No space"):
        mapper.metrics(tiles, output=tmp_path / "out", cell=10, overwrite=True)
    assert snapshot(tmp_path / "out") == before
