"""Octrees, catalogs, lists, servers and PDAL give the map of the plain file."""

import json
import os
import shutil
import subprocess

import laspy
import numpy as np
import octrees
import pytest
import xarray as xr
from clouds import CRS, X0, Y0, flown, forest, mapped, moved, open_product, refused, write_las, write_tiles
from octrees import write_copc, write_ept
from servers import object_store, web_server

import mapper
from mapper import IncompleteError
from mapper.lidar import archive, catalog, octree
from mapper.quality import Quality

needs_pdal = pytest.mark.skipif(not shutil.which("pdal"), reason="the program pdal is not on the PATH")
WRITERS = {
    "copc": lambda folder, cloud: write_copc(folder / "a.copc.laz", cloud),
    "laszip": lambda folder, cloud: write_ept(folder / "tree", cloud),
    "binary": lambda folder, cloud: write_ept(folder / "tree", cloud, "binary") / "ept.json",
    "zstandard": lambda folder, cloud: write_ept(folder / "tree", cloud, "zstandard").parent,
}
CORNER = {"bounds": (X0, Y0, X0 + 40, Y0 + 60)}


@pytest.fixture(scope="module")
def cloud():
    return flown(forest(0, 500, 300, density=0.8), "2021-06-01")


@pytest.fixture(scope="module")
def whole(cloud, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return mapped(write_las(folder / "one.las", cloud), folder)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("MAPPER_TIMEOUT_S", "1")
    monkeypatch.setenv("MAPPER_RETRIES", "1")


@pytest.mark.parametrize("kind", WRITERS)
def test_an_octree_equals_the_file_whole_in_columns_and_in_a_window(cloud, whole, kind, tmp_path, monkeypatch):
    source = WRITERS[kind](tmp_path, cloud)
    xr.testing.assert_identical(mapped(source, tmp_path / "whole"), whole)
    assert mapper.metrics(source, output=tmp_path / "window", **CORNER).points_decoded < len(cloud) / 2
    window = open_product(tmp_path / "window")
    xr.testing.assert_identical(window, whole.sel(x=window.x, y=window.y).assign_coords(spatial_ref=window.spatial_ref))
    for module in (octree, archive):
        monkeypatch.setattr(module, "COLUMN_POINTS", 15_000)
    assert mapper.metrics(source, output=tmp_path / "columns").totals.points == len(cloud)
    xr.testing.assert_identical(open_product(tmp_path / "columns"), whole)


def test_laspy_reads_the_copc_that_these_tests_write(cloud, tmp_path):
    with laspy.CopcReader.open(write_copc(tmp_path / "a.copc.laz", cloud)) as reader:
        assert sorted(reader.query().Z) == sorted(cloud["z"])


@pytest.mark.parametrize("fault", ["missing", "short"])
def test_a_bad_ept_node_fails_its_own_cells_and_never_thins_them(cloud, whole, fault, tmp_path):
    node = next((write_ept(tmp_path / "tree", cloud) / "ept-data").glob("3-0-0-*"))
    good = node.read_bytes()
    node.unlink() if fault == "missing" else write_las(node, cloud[:10])
    with pytest.raises(IncompleteError, match=node.name):
        mapper.metrics(tmp_path / "tree", output=tmp_path / "out")
    product = open_product(tmp_path / "out")
    unread = product.quality & Quality.UNREAD > 0
    assert (int(unread.sum()), bool(unread[-1, 0])) == (36, True)
    xr.testing.assert_equal(product.metrics, whole.metrics.where(~unread))
    node.write_bytes(good)
    xr.testing.assert_identical(mapped(tmp_path / "tree", tmp_path / "out"), whole)


def test_an_ept_whose_hierarchy_is_wrong_is_refused(cloud, tmp_path):
    page = next((write_ept(tmp_path / "tree", cloud) / "ept-hierarchy").glob("2-*"))
    page.write_text("{}")
    refused(tmp_path / "tree", tmp_path, r"ept\.json is damaged.*nodes hold")
    page.write_text(json.dumps({page.stem: -1}))
    refused(tmp_path / "tree", tmp_path, "repeated")
    page.write_text(json.dumps({page.stem: 10**12}))
    refused(tmp_path / "tree", tmp_path, "claims 1,000,000,000,000 points")
    page.unlink()
    refused(tmp_path / "tree", tmp_path, f"Cannot read .*{page.name}")


def virtual_cloud(path, names):
    path.write_text(json.dumps({"features": [{"assets": {"data": {"href": name}}} for name in names]}))
    return path


def test_lists_and_virtual_clouds_name_files_from_their_own_folder(cloud, whole, tmp_path):
    first, second = write_tiles(tmp_path / "my tiles", cloud, [205], [])
    second = second.rename(second.with_suffix(".LAZ"))
    names = [f"my tiles/{first.name}", str(second)]
    (tmp_path / "a.txt").write_text(f'\ufeff# tiles\r\n"my tiles\\{first.name}"\r\n\r\n{second} \r\n', "utf-8")
    (tmp_path / "a.csv").write_text("Path;Z unit\nmy tiles/*.laz;m\nmy tiles;")
    for listing in (tmp_path / "a.txt", tmp_path / "a.csv", virtual_cloud(tmp_path / "a.vpc", names)):
        xr.testing.assert_identical(mapped(listing, tmp_path / listing.suffix[1:]), whole)
    with pytest.raises(IncompleteError, match=r"Cannot read .*gone\.laz"):
        mapper.metrics(virtual_cloud(tmp_path / "b.vpc", [*names, "gone.laz"]), output=tmp_path / "holed")
    (tmp_path / "points.txt").write_text("1 2 3\n4 5 6")
    refused(tmp_path / "points.txt", tmp_path, r"rename it to \.xyz")
    refused(shutil.copy(tmp_path / "points.txt", tmp_path / "c.vpc"), tmp_path, "not a Virtual Point Cloud")


def test_headers_are_read_again_only_for_changed_files(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_CACHED_FILES", 2)
    tiles = write_tiles(tmp_path, forest(0), [30, 60], [])
    first, read, describe = mapper.inspect(tmp_path)["files"], [], catalog.describe_las
    monkeypatch.setattr(catalog, "describe_las", lambda file, stream: read.append(file.name) or describe(file, stream))
    assert (mapper.inspect(tmp_path)["files"], read) == (first, [])
    before = tiles[1].stat()
    tiles[1].write_bytes(b"x" * before.st_size)
    os.utime(tiles[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (mapper.inspect(tmp_path)["ready"], read) == (False, [tiles[1].name])


@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_server_gives_the_same_map_through_passing_faults(cloud, whole, ranges, tmp_path):
    write_tiles(tmp_path / "tiles", cloud, [205], [])
    virtual_cloud(tmp_path / "tiles/all.vpc", ["./tile_0_0.laz", "tile_1_0.laz"])
    write_ept(tmp_path / "tree", cloud)
    with web_server(tmp_path, ranges=ranges) as server:
        for number, name in enumerate(("tiles/", "tiles/all.vpc?key=SECRET", "tree/ept.json")):
            server.script = {"tile_1_0.laz": [None, None, 503, "drop"], "0-0-0-0.laz": [500]}
            xr.testing.assert_identical(mapped(f"{server.url}/{name}", tmp_path / str(number)), whole)
    assert "SECRET" not in (tmp_path / "1/run.json").read_text()


def test_a_window_of_a_remote_copc_fetches_only_its_nodes(tmp_path):
    path = write_copc(tmp_path / "a.copc.laz", forest(0, 500, 500, density=2))
    size, whole = path.stat().st_size, mapped(path, tmp_path / "whole")
    with web_server(tmp_path) as server:
        window = mapped(f"{server.url}/a.copc.laz", tmp_path / "out", **CORNER)
    assert server.sent < 0.5 * size
    np.testing.assert_array_equal(window.metrics, whole.metrics.sel(x=window.x, y=window.y))


@pytest.mark.parametrize(
    ("fault", "said"), [("hang", "no answer in 1 s"), (503, "status 503"), (403, "refuses access")]
)
def test_a_server_that_keeps_failing_fails_that_file(cloud, whole, fault, said, impatient, tmp_path):
    write_tiles(tmp_path, cloud, [205], [])
    with web_server(tmp_path) as server:
        urls = [f"{server.url}/tile_{i}_0.laz?key=SECRET" for i in (0, 1)]
        server.script = {"tile_1_0.laz": [fault] * 100}
        with pytest.raises(IncompleteError, match=rf"tile_1_0\.laz: .*{said}") as caught:
            mapper.metrics(urls, output=tmp_path / "out")
        assert "SECRET" not in str(caught.value)
        server.script = {}
        xr.testing.assert_identical(mapped(urls, tmp_path / "out"), whole)


@pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS, the program weed, is not on the PATH")
def test_an_s3_server_gives_the_same_map(cloud, whole, tmp_path, monkeypatch):
    write_tiles(tmp_path / "in/tiles", cloud, [205], [])
    write_ept(tmp_path / "in/tree", cloud)
    write_copc(tmp_path / "in/a.copc.laz", cloud)
    with object_store(tmp_path / "store", monkeypatch) as s3:
        s3.put(f"{tmp_path}/in/", "lidar/", recursive=True)
        for number, name in enumerate(("tiles", "tiles/*.laz", "tree", "a.copc.laz")):
            found = mapped(f"s3://lidar/{name}", tmp_path / str(number), workers=1 + (number == 0))
            xr.testing.assert_identical(found, whole)
        refused("s3://lidar/gone.laz", tmp_path, "does not exist")


@needs_pdal
@pytest.mark.parametrize("name", ["a.copc.laz", "a.bpf", "a.ply", "a.xyz"])
def test_what_pdal_writes_gives_the_same_heights(cloud, whole, name, tmp_path):
    options = {
        "a.ply": ["--writers.ply.storage_mode=little endian"],
        "a.xyz": ["-w", "writers.text"],
        "a.copc.laz": ["--writers.copc.forward=all"],
    }
    subprocess.run(
        ["pdal", "translate", write_las(tmp_path / "a.las", cloud), tmp_path / name, *options.get(name, [])], check=True
    )
    product = mapped(tmp_path / name, tmp_path / "out", source_crs=CRS)
    # BPF stores single precision.
    np.testing.assert_allclose(
        product.metrics.sel(metric="H95"), whole.metrics.sel(metric="H95"), atol=0.01 * (name == "a.bpf")
    )


@needs_pdal
def test_a_pipeline_filters_each_file(cloud, whole, tmp_path):
    odd = moved(cloud, classification=cloud["classification"] * 3 + 2)  # ground is 8
    tiles = write_tiles(tmp_path / "tiles", odd, [205], [])
    stages = ["in.las", {"type": "filters.assign", "value": "Classification = 2 WHERE Classification == 8"}, "out.las"]
    (pipeline := tmp_path / "pipeline.json").write_text(json.dumps({"pipeline": stages}))
    xr.testing.assert_identical(mapped(tiles, tmp_path / "map", delivery={"pipeline": pipeline}), whole)
    for stage, message in (
        ("filters.none", "PDAL cannot read or filter .*tile"),
        ("filters.reprojection", "give --crs"),
    ):
        pipeline.write_text(json.dumps([{"type": stage}]))
        refused(tiles, tmp_path, message, delivery={"pipeline": pipeline})


def test_without_pdal_the_message_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    (tmp_path / "a.ply").write_text("ply")
    refused(tmp_path / "a.ply", tmp_path, r"a\.ply.* needs PDAL.*conda-forge python-pdal")


@pytest.mark.slow
def test_an_octree_may_be_wider_than_any_file(tmp_path, monkeypatch):
    monkeypatch.setattr(octrees, "SIDE_M", 262_144)
    near = forest(0, 60, 60)
    write_ept(tmp_path / "tree", np.r_[near, moved(near, 200_000, 150_000)])
    assert mapper.metrics(tmp_path / "tree", output=tmp_path / "all").totals.cells == 18
    window = mapped(tmp_path / "tree", tmp_path / "window", bounds=(X0, Y0, X0 + 60, Y0 + 60))
    xr.testing.assert_identical(window, mapped(write_las(tmp_path / "near.laz", near), tmp_path / "near"))


def test_plots_are_cut_from_octrees(cloud, model, tmp_path):
    (table := tmp_path / "plots.csv").write_text(f"plot_id,x,y,radius_m\na,{X0 + 64},{Y0 + 128},11.28")
    plain = mapper.predict(table, model=model, lidar=write_las(tmp_path / "a.las", cloud))
    for kind in ("copc", "laszip"):
        np.testing.assert_equal(mapper.predict(table, model=model, lidar=WRITERS[kind](tmp_path, cloud)), plain)
