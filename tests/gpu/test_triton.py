"""The Triton kernels against the reference: on a GPU if there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import ODD, Compared, footprints, reference, seeded_network

from mapper.errors import IncompleteError
from mapper.models.network.designs import DESIGNS
from mapper.models.network.runner import Runner

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
FLOAT16 = 0.003
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
gpu = pytest.importorskip("mapper.models.network.kernels.gpu")


def on_triton(design, kernels=None):
    return Runner(seeded_network(design), DEVICE, kernels or gpu.GpuKernels(), checked=True)


def assert_close_in_float16(found, expected):
    np.testing.assert_allclose(found, expected, atol=FLOAT16 * np.abs(expected).max())


@pytest.mark.parametrize("design", [ODD, DESIGNS["mamba-small"]], ids=["odd", "mamba-small"])
def test_narrow_networks_match_the_reference(design):
    voxels = footprints(design, (150, 40, 60), reach_m=1.5 if design is ODD else 4)
    kernels = Compared(gpu.GpuKernels(), FLOAT16)
    assert_close_in_float16(on_triton(design, kernels).run(voxels), reference(seeded_network(design), voxels))
    assert kernels.used >= {"convolve", "sum_pool", "causal_convolve", "scan"}


@pytest.mark.parametrize("kind", ["msenet14", "pointnet"])
def test_wide_networks_match_the_reference(kind):
    voxels = footprints(DESIGNS[kind], (100, 30), reach_m=1.5)
    found = on_triton(DESIGNS[kind], Compared(gpu.GpuKernels(), FLOAT16)).run(voxels)
    assert_close_in_float16(found, reference(seeded_network(DESIGNS[kind]), voxels))


@needs_gpu
@pytest.mark.parametrize("kind", DESIGNS)
def test_full_footprints_match_in_any_batch(kind):
    voxels = footprints(DESIGNS[kind], [12_000, 3000, 500, 16_000] * 3, reach_m=15)
    runner, small = on_triton(DESIGNS[kind]), gpu.GpuKernels()
    found = runner.run(voxels)
    assert_close_in_float16(found, reference(seeded_network(DESIGNS[kind]).to(DEVICE), voxels, DEVICE))
    assert np.array_equal(found, runner.run(voxels))
    assert np.array_equal(found, on_triton(DESIGNS[kind], Compared(small, FLOAT16)).run(voxels))
    small.batch_voxels = 10_000
    assert_close_in_float16(on_triton(DESIGNS[kind], small).run(voxels), found)


def test_a_faulty_kernel_stops_the_first_batch():
    class Faulty(gpu.GpuKernels):
        def sum_pool(self, x, level):
            return 2 * super().sum_pool(x, level)

    with pytest.raises(IncompleteError, match="differ from the reference"):
        on_triton(ODD, Faulty()).run(footprints(ODD, (20,), reach_m=1))


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile for the GPU that is here")
@pytest.mark.slow
def test_the_kernels_compile_for_ampere_and_hopper():
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = [line.split() for line in done.stdout.splitlines()]
    names = {"convolve", "convolve_stem", "max_pool", "sum_pool", "causal_convolve", "scan"}
    assert {(name, target) for name, target, *_ in built} == {(n, t) for n in names for t in ("sm_80", "sm_90")}
    for name, target, shared_bytes, products in built:
        # The least shared memory of any supported GPU is that of compute capability 8.6 and 8.9.
        assert int(shared_bytes) <= (99 if target == "sm_80" else 227) * 1024
        assert not name.startswith("convolve") or products == {"sm_80": "mma", "sm_90": "wgmma"}[target]
