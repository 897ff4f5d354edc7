"""The networks and their CPU kernels against recorded references, each other and numerical gradients."""

import io
import math
import os
import platform
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from networks import (
    CPU,
    MAMBA_LAYER,
    ODD,
    RECORD,
    RECORDED_FOOTPRINTS,
    Compared,
    footprints,
    foreign_state,
    mamba_layer_input,
    reference,
    scan_inputs,
    seeded_network,
    seeded_state,
)

from mapper.errors import IncompleteError
from mapper.kernel import kernel
from mapper.models.network import foreign
from mapper.models.network.batch import Batch, Level
from mapper.models.network.designs import DESIGNS
from mapper.models.network.kernels import lanes, plain, plain_scan
from mapper.models.network.kernels.cpu import CpuKernels
from mapper.models.network.kernels.plain import PlainKernels
from mapper.models.network.layers import Mamba
from mapper.models.network.runner import Runner
from mapper.models.network.weights import empty_network

RECORDED = np.load(RECORD)


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def parameters(design):
    return sum(parameter.numel() for parameter in empty_network(design, 2).parameters())


def test_parameter_counts_are_the_published_ones():
    assert parameters(DESIGNS["msenet14"]) == 14_447_870
    assert parameters(DESIGNS["msenet50"]) == 48_760_626
    assert parameters(replace(DESIGNS["mamba"], fusion=False)) == 48_760_626 + 35_238_400
    assert parameters(replace(DESIGNS["mamba"], mamba_gates=False)) == 48_760_626 + 1024 * 2048 + 3 * 2048


@pytest.mark.parametrize("kind", ["msenet14", "msenet50", "mamba"])
@torch.no_grad()
def test_imported_weights_give_what_minkowski_engine_gives(kind):
    stream = io.BytesIO()
    torch.save({"models": {"latest": foreign_state(kind)}}, stream)
    found, network = foreign.convert(foreign.read_state(stream.getvalue(), "file", None)[0], {}, "file")
    assert (found, network.design) == (kind, DESIGNS[kind])

    voxels = footprints(network.design, **RECORDED_FOOTPRINTS)
    embeddings = network.eval().embed(PlainKernels(), Batch(voxels, CPU))
    for ours, theirs in zip(embeddings[:, ::16], RECORDED[f"{kind}.embeddings"], strict=True):
        assert_close(ours, theirs)
    assert_close(network.head(embeddings), RECORDED[f"{kind}.outputs"])
    assert_close(Runner(network, CPU).run(voxels), RECORDED[f"{kind}.outputs"])
    folded = network.embed(CpuKernels(), Batch(voxels, CPU))
    for ours, theirs in zip(folded[:, ::16], RECORDED[f"{kind}.embeddings"], strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("kernels", [PlainKernels(), CpuKernels()], ids=["torch", "numba"])
@torch.no_grad()
def test_the_mamba_layer_gives_what_mamba_ssm_gives(kernels):
    layer = Mamba(MAMBA_LAYER["channels"], states=16, expansion=2).requires_grad_(False)
    layer.load_state_dict(seeded_state(layer))
    layer.fold(kernels, None)
    level = Level([np.arange(count, dtype=np.int32) for count in MAMBA_LAYER["counts"]], 255, CPU)
    for ours, theirs in zip(layer(kernels, mamba_layer_input(), level), RECORDED["layer.means"], strict=True):
        assert_close(ours, theirs)


def test_the_scan_gives_each_row_that_mamba_ssm_gives_through_the_fused_path():
    assert_close(plain_scan.selective_scan(scan_inputs(), MAMBA_LAYER["counts"]), RECORDED["scan.rows"], 1e-5)


@pytest.mark.parametrize(
    "design", [ODD, *map(DESIGNS.get, ("mamba-small", "pointnet"))], ids=["odd", "small", "pointnet"]
)
def test_folded_networks_match_the_reference_in_any_batch(design):
    voxels = footprints(design, (3000, 60, 900, 3000, 200), reach_m=8)
    expected = reference(seeded_network(design), voxels)
    assert np.ptp(expected, axis=0).min() > 100 * 1e-5 * np.abs(expected).max()
    for kernels in (CpuKernels(), Compared(CpuKernels(), 1e-5), PlainKernels()):
        runner = Runner(seeded_network(design), CPU, kernels, checked=True)
        assert_close(runner.run(voxels), expected, 1e-5)
        assert_close(runner.run(voxels[::-2]), expected[::-2], 1e-5)
    assert runner.run([]).shape == (0, 2)


@pytest.mark.skipif(platform.machine() != "x86_64" or lanes.LANES == 16, reason="the other tests run without AVX-512")
@pytest.mark.slow
def test_the_kernels_are_right_without_avx512():
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    script = (
        "from test_network_parity import *; "
        "test_folded_networks_match_the_reference_in_any_batch(ODD); print(lanes.LANES)"
    )
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stdout == b"16\n", done.stderr.decode()


@kernel
def activations(x, y):
    for at in range(0, len(x), lanes.LANES):
        lanes.store(y[0], at, lanes.gelu(lanes.load(x, at)))
        lanes.store(y[1], at, lanes.silu(lanes.load(x, at)))
        lanes.store(y[2], at, lanes.softplus(lanes.load(x, at)))


def test_the_fitted_activations_are_as_exact_as_float32():
    x = torch.cat([torch.linspace(-12, 12, 6400 - 5), torch.tensor([-1e30, -200, 200, 1e30, math.nan])])
    found = np.empty((3, len(x)), np.float32)
    activations(x.numpy(), found)
    exact = [
        f(x.double()).numpy()
        for f in (torch.nn.functional.gelu, torch.nn.functional.silu, torch.nn.functional.softplus)
    ]
    np.testing.assert_allclose(found, exact, rtol=1e-6, atol=1e-6)


def test_threads_give_the_values_of_one_core_in_order():
    voxels, kernels = footprints(ODD, range(100, 700, 30)), CpuKernels()
    kernels.batch_voxels = 700
    runner, threads = Runner(seeded_network(ODD), CPU, kernels), torch.get_num_threads()
    assert np.array_equal(runner.run_on_cores(iter(voxels), 3), runner.run(voxels))
    assert runner.run_on_cores([], 3).shape == (0, 2)
    assert torch.get_num_threads() == threads


def test_running_out_of_memory_halves_the_batch():
    class Cramped(PlainKernels):
        most = 2

        def max_pool(self, x, window):
            if len(x) > self.most * len(voxels[0].features):
                raise torch.OutOfMemoryError
            return super().max_pool(x, window)

    voxels = footprints(ODD, (300, 200, 100, 250, 150, 280, 120))
    kernels = Cramped()
    runner = Runner(seeded_network(ODD), CPU, kernels)
    assert_close(runner.run(voxels), reference(seeded_network(ODD), voxels), 1e-5)
    kernels.most = 0
    with pytest.raises(IncompleteError, match="out of memory on a single footprint"):
        runner.run(voxels)


@pytest.mark.parametrize("design", [ODD, DESIGNS["mamba-small"], DESIGNS["pointnet"]], ids=["odd", "small", "pointnet"])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_gradients_match_finite_differences(design, in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(plain_scan, "_KEPT_STATES", 1)
        monkeypatch.setattr(plain_scan, "_STATES_AT_ONCE", 1)
        monkeypatch.setitem(plain._GATHERED, "cpu", 1)
    network = seeded_network(design).double().train()
    batch = Batch(footprints(design, (900, 60, 300), reach_m=5), CPU)
    batch.features = batch.features.double()

    def loss():
        torch.manual_seed(0)
        return network(PlainKernels(), batch).square().sum()

    generator = torch.Generator().manual_seed(0)
    gradients = torch.autograd.grad(loss(), list(network.parameters()))
    # One tensor in three is enough the second time, since the kernels are what differs.
    for (name, parameter), gradient in [*zip(network.named_parameters(), gradients, strict=True)][:: 1 + 2 * in_pieces]:
        step = 1e-7 * torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
        with torch.no_grad():
            ends = [(parameter.add_(times * step), loss())[1] for times in (1, -2)]
            parameter.add_(step)
        assert float(ends[0] - ends[1]) / 2 == pytest.approx(float((gradient * step).sum()), rel=1e-4, abs=1e-13), name
