"""Seeded weights and simulated footprints. They need only torch, NumPy and numba, as `make gpu-check` does."""

import json
import math
import zlib
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch

from mapper.models.network.batch import Batch
from mapper.models.network.designs import DESIGNS
from mapper.models.network.kernels import Gated, ScanInputs
from mapper.models.network.kernels.plain import PlainKernels
from mapper.models.network.samples import Footprint, take_sample
from mapper.models.network.voxels import voxelise
from mapper.models.network.weights import empty_network

CPU = torch.device("cpu")
FOOTPRINT = Footprint(fewest_points=1)
# Every kind of layer of the full network, with widths that fit no block of any kernel.
ODD = replace(
    DESIGNS["mamba"],
    stem_width=24,
    widths=(10, 18, 34),
    depths=(2, 1, 1),
    gate_reduction=4,
    mamba_states=6,
    mamba_expansion=1,
)
RECORD = Path(__file__).parent / "recorded" / "references.npz"
RECORDED_FOOTPRINTS = {"points": (4000, 700, 100), "reach_m": 9.0}
MAMBA_LAYER = {"channels": 48, "counts": [1, 150, 2, 71]}


def seeded(name, shape):
    """Values that keep activations near 1. They come from NumPy's frozen generator, so records of them last."""
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    uniform = torch.from_numpy(np.frombuffer(rng.bytes(2 * math.prod(shape)), "<i2") / np.float32(2**15)).view(shape)
    if name.endswith(("running_var", "norm.weight", "bn.weight", ".D", "target_scale", "scale_targets")):
        return 1 + 0.4 * uniform
    if name.endswith("A_log"):
        return 1.4 + 1.4 * uniform
    if name.endswith("dt_proj.bias"):
        return 2 * uniform - 3
    if name.endswith("kernel"):
        # About a third of a window's voxels are occupied, and a tenth of the stem's.
        return uniform * math.sqrt({27: 10, 343: 30}.get(shape[0] if len(shape) == 3 else 1, 4) / math.prod(shape[:-1]))
    if name.endswith("weight"):
        return uniform * math.sqrt(3 / math.prod(shape[1:])) / (10 if name.startswith(("head", "final")) else 1)
    return 0.2 * uniform


def seeded_state(module):
    return {
        name: seeded(name, tuple(tensor.shape)) if tensor.is_floating_point() else torch.zeros((), dtype=tensor.dtype)
        for name, tensor in module.state_dict().items()
    }


def seeded_network(design):
    network = empty_network(design, 2)
    network.load_state_dict(seeded_state(network), assign=True)
    return network.eval()


def foreign_state(kind):
    """With the keys and shapes that MinkowskiEngine gave."""
    layout = json.loads(str(np.load(RECORD)[f"{kind}.layout"]))
    buffers = {
        "reg_scale_targets": torch.ones(1, 2),
        "reg_center_targets": torch.zeros(1, 2),
        "reg_weights": torch.ones(2),
    }
    return {f"model.{key}": seeded(key, tuple(shape)) for key, shape in layout.items()} | buffers


def crowns_mm(seed, points, reach_m=15.0):
    """Conical crowns over a slope, within a distance of the centre."""
    rng = np.random.RandomState(seed)
    distance, angle = reach_m * np.sqrt(rng.rand(points)), 2 * np.pi * rng.rand(points)
    x, y = distance * np.cos(angle), distance * np.sin(angle)
    stems, heights = rng.uniform(-reach_m, reach_m, (2, 25, 1)), reach_m * rng.uniform(0.8, 1.7, (25, 1))
    top = (heights - 3 * np.hypot(x - stems[0], y - stems[1])).max(axis=0).clip(0)
    above = np.where(rng.rand(points) < 0.15, 0, (top - rng.exponential(reach_m / 10, points)).clip(0))
    return np.rint(1000 * np.column_stack([x, y, 500 + 0.2 * x + above])).astype(np.int32)


def footprints(design, points=(300, 40, 170), reach_m=2.5):
    """Small and dense by default, so that voxels have many neighbours and tests stay quick."""
    samples = [take_sample(crowns_mm(seed, count, reach_m), 1.0, FOOTPRINT) for seed, count in enumerate(points)]
    return [voxelise(sample.points, 1.0, FOOTPRINT, design) for sample in samples]


def mamba_layer_input():
    return 10 * seeded("input", (sum(MAMBA_LAYER["counts"]), MAMBA_LAYER["channels"]))


def scan_inputs(rows=224, channels=6, states=3):
    u, delta, z = (10 * seeded(name, (rows, channels)) for name in ("u", "delta", "z"))
    b, c = (5 * seeded(name, (rows, states)) for name in "bc")
    return ScanInputs(u, delta - 2, z, b, c, -seeded("A_log", (states, channels)), seeded(".D", (channels,)))


@torch.no_grad()
def reference(network, voxels, device=CPU):
    """Unfolded, in plain torch, one footprint at a time, in the targets' units."""
    outputs = torch.cat([network(PlainKernels(), Batch([one], device)) for one in voxels])
    return (outputs * network.target_scale + network.target_centre).cpu().numpy()


class Compared:
    """Kernels that check every result against plain torch. A network's outputs would hide a few wrong rows."""

    early_voxels = None

    def __init__(self, kernels, tolerance):
        self.kernels, self.tolerance, self.batch_voxels, self.used = kernels, tolerance, kernels.batch_voxels, set()

    def pack(self, weight, bias):
        return self.kernels.pack(weight, bias), PlainKernels().pack(weight, bias)

    def __getattr__(self, name):
        def run(*arguments, **options):
            found = getattr(self.kernels, name)(*(a[0] if isinstance(a, tuple) else a for a in arguments), **options)
            widened = {key: _for_plain(value) for key, value in options.items()}
            expected = getattr(PlainKernels(), name)(*map(_for_plain, arguments), **widened)
            torch.testing.assert_close(found.float(), expected, rtol=0, atol=self.tolerance * expected.abs().max())
            self.used.add(name)
            return found

        return run


def _for_plain(value):
    if isinstance(value, Gated | ScanInputs):
        return type(value)(*(_for_plain(getattr(value, field.name)) for field in fields(value)))
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.float()
    return value[1] if isinstance(value, tuple) else value
