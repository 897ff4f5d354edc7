"""Two runs on one output, `mapper status`, scratch, and staged rasters."""

import json
import re
import shutil
import threading
import time
from collections import Counter

import pytest
import xarray as xr
from clouds import forest, mapped, moved, open_product, write_las, write_tiles
from servers import object_store, web_server

import mapper
from mapper import IncompleteError, InputError
from mapper.engine import lease, scratch
from mapper.products.writer import Staging
from mapper.storage import Location


@pytest.fixture(scope="module")
def cloud():
    return forest(0, 1400, 120, density=0.5)


@pytest.fixture
def tiles(cloud, tmp_path):
    return write_tiles(tmp_path / "tiles", cloud, range(200, 1400, 200), [])


@pytest.fixture(scope="module")
def whole(cloud, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return mapped(write_las(folder / "one.laz", cloud), folder)


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_S", 0.05)


def after(count, action, stage="Mapping"):
    """A listener that acts once so many tasks of a stage are done."""
    seen = Counter()

    def listener(event):
        seen[event.stage] += 1
        if event.stage == stage and seen[stage] == count + 1:
            action()

    return listener


def stop():
    raise KeyboardInterrupt


@pytest.mark.parametrize("options", [{}, {"cell": 10, "overwrite": True}])
def test_a_second_run_is_refused_and_harms_nothing(tiles, whole, options, quick_lease, tmp_path):
    def second():
        with pytest.raises(InputError, match="Another run is writing"):
            mapper.metrics(tiles, output=tmp_path / "out", **options)

    xr.testing.assert_identical(mapped(tiles, tmp_path / "out", progress=after(3, second)), whole)


@pytest.mark.parametrize("on_s3", [False, True])
@pytest.mark.slow
def test_of_claims_made_at_once_only_one_holds(on_s3, quick_lease, tmp_path, monkeypatch):
    if on_s3 and not shutil.which("weed"):
        pytest.skip("SeaweedFS, the program weed, is not on the PATH")
    start, refused, holders = threading.Barrier(6), threading.Semaphore(0), []

    def contend(output):
        start.wait()
        try:
            with lease.Lease(output, dict):
                holders.append(all(refused.acquire(timeout=60) for _ in range(5)))
        except InputError:
            refused.release()

    def race(output):
        threads = [threading.Thread(target=contend, args=[Location.of(output)]) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    if on_s3:
        with object_store(tmp_path / "store", monkeypatch):
            race("s3://lidar/out")
    else:
        race(tmp_path / "out")
    assert holders == [True]


def test_a_silent_run_is_taken_over_and_stops_when_it_wakes(tiles, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", 0.2)
    monkeypatch.setattr(lease.Lease, "_beat", lambda own: (own._released.wait(), own.claim.unlink()))
    out = tmp_path / "out"
    with pytest.raises(IncompleteError, match="took over"):
        mapper.metrics(tiles, output=out, cell=10, progress=after(3, lambda: mapped(tiles, out, overwrite=True)))
    xr.testing.assert_identical(open_product(out), whole)
    assert mapper.metrics(tiles, output=out).points_decoded == 0


def test_status_follows_a_run_through_a_failure_to_its_end(tiles, cli, quick_lease, tmp_path):
    out, good = tmp_path / "out", tiles[1].read_bytes()
    assert cli("status", out)[0] == 2
    tiles[1].write_bytes(good[:2000] + bytes(2000) + good[4000:])
    seen = []

    def look():
        asked = time.time()
        while not seen or (seen[-1]["updated"] or 0) < asked:
            seen.append(mapper.status(out))
        stop()

    with pytest.raises(KeyboardInterrupt):
        mapper.metrics(tiles, output=out, progress=after(4, look))
    assert (seen[-1]["state"], seen[-1]["stage"]["stage"], seen[-1]["workers"]) == ("running", "Mapping", 1)
    status, said, _ = cli("status", out, "-o", "progress.png")
    assert (status, "is unfinished" in said, f"{tiles[1]} is damaged" in said) == (0, True, True)
    assert re.search(r"^  #+X+#+\+*\.+$", said, re.MULTILINE)
    assert (tmp_path / "progress.png").read_bytes().startswith(b"\x89PNG")

    assert cli("metrics", *tiles, "-o", out)[0] == 1
    report = json.loads(cli("status", out, "--json")[1])
    assert (report["state"], report["failure_count"], report["has_whole_product"]) == ("incomplete", 1, False)
    tiles[1].write_bytes(good)
    _, _, log = cli("metrics", *tiles, "-o", out)
    assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[+-]\d{4} \w", log)
    assert "\x1b" not in log
    assert mapper.status(out)["state"] == "finished"
    assert set("".join(mapper.status(out)["map"]["rows"])) == {"#"}


def test_scratch_stays_near_its_estimate_and_is_removed(tmp_path):
    tiles = write_tiles(tmp_path / "tiles", forest(0, 1000, 12_000, density=0.05), [500], range(500, 12_000, 500))
    folder, sizes = tmp_path / "scratch", []
    (folder / "mine").mkdir(parents=True)

    def weigh(_):
        sizes.append(sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()))

    summary = mapper.metrics(tiles, output=tmp_path / "out", scratch=folder, workers=1, progress=weigh)
    assert 0 < max(sizes) < 0.1 * summary.totals.points * 16
    assert [path.name for path in folder.iterdir()] == ["mine"]
    assert abs(mapper.inspect(tiles, workers=1)["plan"]["scratch_mb"] - max(sizes) / 1e6) < 1


def test_a_disk_too_small_for_flight_lines_is_refused_before_any_work(cloud, tmp_path, monkeypatch):
    lines = [write_las(tmp_path / f"{n}.laz", cloud[n::3]) for n in range(3)]
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(scratch.shutil, "disk_usage", lambda _: usage._replace(free=len(cloud) * 15))
    with pytest.raises(InputError, match=r"needs about 1 MB of scratch .* --scratch"):
        mapper.metrics(lines, output=tmp_path / "out")
    assert not list(tmp_path.glob("out/.mapper/*/parts/*"))
    monkeypatch.setattr(scratch.shutil, "disk_usage", lambda _: usage._replace(free=len(cloud) * 17))
    assert mapper.metrics(lines, output=tmp_path / "out").totals.points == len(cloud)


def test_staged_rasters_are_not_written_again_and_empty_areas_not_at_all(tmp_path, monkeypatch):
    near = forest(0, 60, 60)
    lidar = [write_las(tmp_path / f"{n}.laz", moved(near, 12_000 * n, 6000 * n)) for n in range(3)]
    expected, written = mapped(lidar, tmp_path / "whole"), []
    for name in ("write_chunk", "write_cog"):
        own = getattr(Staging, name)
        monkeypatch.setattr(Staging, name, lambda *a, own=own: (written.append(str(a[1])), own(*a)))
    for stage in ("Writing Zarr", "Writing COGs"):
        with pytest.raises(KeyboardInterrupt):
            mapper.metrics(lidar, output=tmp_path / "out", progress=after(2, stop, stage))
        assert not (tmp_path / "out/map.zarr").exists()
    xr.testing.assert_identical(mapped(lidar, tmp_path / "out"), expected)
    assert len(written) == len(set(written)) == 3 + 7
    assert len(list(tmp_path.glob("out/map.zarr/quality/c/*/*"))) == 3


def test_a_server_that_has_gone_stops_the_run_and_no_signature_is_stored(cloud, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MAPPER_RETRIES", "0")
    tiles = write_tiles(tmp_path / "tiles", cloud, range(100, 1400, 100), [])
    with web_server(tmp_path / "tiles") as server:
        urls = [f"{server.url}/{tile.name}?signature=SECRET" for tile in tiles]

        def fail():
            server.script = {tile.name: [503] * 9 for tile in tiles}

        with pytest.raises(IncompleteError, match=r"10 tasks in a row failed.*status 503") as caught:
            mapper.metrics(urls, output=tmp_path / "out", progress=after(1, fail))
    stored = b"".join(file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
    assert "SECRET" not in f"{caught.value} {stored} {Location.of(urls[0])!r} {cli('status', 'out')}"
    assert not (tmp_path / "out/incomplete.json").exists()
