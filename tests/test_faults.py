"""One trial of each fault. benchmarks/soak.py runs a hundred."""

import errno
import subprocess

import numpy as np
import pytest
import rasterio
from clouds import CRS
from faults import FAULTS, obstacle, trials

from mapper.grid import Box, Grid
from mapper.products.cog import write_cog
from mapper.products.layers import Layer
from mapper.products.raster import Raster
from mapper.storage import Location

QUICK = ("client killed", "task run twice", "disk full", "client killed on S3")


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with trials(tmp_path_factory.mktemp("faults")) as own:
        yield own


@pytest.mark.parametrize("fault", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAULTS])
def test_after_a_fault_the_same_command_gives_the_undisturbed_product(bench, fault):
    if reason := obstacle(fault):
        pytest.skip(reason)
    bench.run(fault, seed=FAULTS.index(fault), latest=0.6)


@pytest.mark.skipif(bool(obstacle("disk full")), reason="needs to mount a small disk")
def test_a_cog_is_whole_or_an_error_however_little_room_is_left(tmp_path):
    values = np.random.default_rng(0).random((300, 300), "f4")
    raster, whole, written = Raster(Grid(20_000), Box(0, 0, 300, 300), CRS), Box(0, 0, 300, 300), []
    for room_kb in range(4, 1000, 40):
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={room_kb}k", "tmpfs", tmp_path], check=True)
        try:
            write_cog(Location.of(tmp_path / "a.tif"), raster, Layer("a", "a"), [(whole, values)], whole.area)
            with rasterio.open(tmp_path / "a.tif") as cog:
                written.append(np.array_equal(cog.read(1), values))
        except OSError as error:
            written.append(errno.errorcode.get(error.errno))
        finally:
            subprocess.run(["umount", "--lazy", tmp_path], check=True)
    assert set(written) == {True, "ENOSPC"}
