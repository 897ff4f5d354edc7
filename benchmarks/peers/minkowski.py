"""The networks on MinkowskiEngine and mamba-ssm's reference layer, with the keys of docs/checkpoints.md.

They are the oracle of the tests and the baseline of the benchmarks. docs/benchmarks.md says how to install them.
"""

import collections
import collections.abc
import importlib.util
import sys
import types

import numpy as np
import torch
from torch import nn

collections.Sequence = collections.abc.Sequence  # MinkowskiEngine 0.5.4 predates Python 3.10
import MinkowskiEngine as ME  # noqa: E402


def reference_mamba():
    """mamba-ssm's layer class and its reference scan, without the package's own imports, which need CUDA."""
    if "mamba_ssm" not in sys.modules:
        package = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
        sys.modules.update(mamba_ssm=package, selective_scan_cuda=types.ModuleType("selective_scan_cuda"))
    from mamba_ssm.modules import mamba_simple
    from mamba_ssm.ops.selective_scan_interface import selective_scan_ref

    mamba_simple.selective_scan_fn = selective_scan_ref
    return mamba_simple.Mamba, selective_scan_ref


def convolution(inputs, outputs, size, stride=1):
    return ME.MinkowskiConvolution(inputs, outputs, kernel_size=size, stride=stride, bias=True, dimension=3)


def projection(inputs, outputs, stride=1):
    return nn.Sequential(convolution(inputs, outputs, 1, stride), ME.MinkowskiBatchNorm(outputs))


class Excitation(nn.Module):
    def __init__(self, channels, mamba):
        super().__init__()
        self.mamba = reference_mamba()[0](channels, use_fast_path=False) if mamba else None
        squeeze, excite = ME.MinkowskiLinear(channels, channels // 16), ME.MinkowskiLinear(channels // 16, channels)
        self.fc = nn.Sequential(squeeze, ME.MinkowskiGELU(), excite, ME.MinkowskiSigmoid())
        # On a CPU, the default mode of pooling gives results to the wrong plots of a large batch.
        self.mean = ME.MinkowskiGlobalPooling(ME.PoolingMode.GLOBAL_AVG_POOLING_KERNEL)
        self.scale = ME.MinkowskiBroadcastMultiplication()

    def forward(self, x):
        return self.scale(x, self.fc(self.mean(self.scanned(x) if self.mamba else x)))

    def scanned(self, x):
        plot, *xyz = x.C.numpy().T
        features = torch.empty_like(x.F)
        for rows in torch.from_numpy(np.lexsort([*xyz, plot])).split(np.bincount(plot).tolist()):
            features[rows] = self.mamba(x.F[rows][None])[0]
        return ME.SparseTensor(
            features, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager
        )


class Block(nn.Module):
    def __init__(self, inputs, width, stride, *, bottleneck, mamba):
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
        else:
            layers = [(inputs, width, 3, stride), (width, width, 3)]
        self.steps = []
        for number, layer in enumerate(layers, 1):
            self.add_module(f"conv{number}", convolution(*layer))
            self.add_module(f"norm{number}", ME.MinkowskiBatchNorm(layer[1]))
            self.steps += [f"conv{number}", f"norm{number}", "gelu"]
        self.gelu, self.se = ME.MinkowskiGELU(), Excitation(self.outputs, mamba)
        changes = stride > 1 or inputs != self.outputs
        self.downsample = projection(inputs, self.outputs, stride) if changes else nn.Identity()

    def forward(self, x):
        branch = x
        for step in self.steps[:-1]:
            branch = getattr(self, step)(branch)
        return self.gelu(self.se(branch) + self.downsample(x))


class Network(nn.Module):
    def __init__(self, kind):
        super().__init__()
        stem = nn.Sequential(
            collections.OrderedDict(conv=convolution(3, 64, 7), norm=ME.MinkowskiBatchNorm(64), gelu=ME.MinkowskiGELU())
        )
        self.blocks = nn.ModuleList([nn.Sequential(stem, ME.MinkowskiMaxPooling(kernel_size=3, stride=2, dimension=3))])
        channels, deep = 64, kind != "msenet14"
        for width, depth in zip((64, 128, 256, 512), (3, 4, 6, 3) if deep else (1, 1, 1, 1), strict=True):
            self.blocks.append(nn.Sequential())
            for number in range(depth):
                stride, mamba = 2 if width > 64 and not number else 1, kind == "mamba" and number == depth - 1
                self.blocks[-1].append(Block(channels, width, stride, bottleneck=deep, mamba=mamba))
                channels = self.blocks[-1][-1].outputs
        self.fusion = projection(channels // 2, channels) if kind == "mamba" else None
        self.sum = ME.MinkowskiGlobalSumPooling(ME.PoolingMode.GLOBAL_SUM_POOLING_KERNEL)
        self.final = nn.ModuleDict({"linears": nn.ModuleList(nn.Linear(channels, 1) for _ in range(2))})

    def embed(self, footprints):
        """For mapper's `Voxels`."""
        coordinates = [np.column_stack([v.keys[0] & 255, v.keys[0] >> 8 & 255, v.keys[0] >> 16]) for v in footprints]
        x = ME.SparseTensor(*ME.utils.sparse_collate(coordinates, [v.features for v in footprints])[::-1])
        for stage in self.blocks:
            before, x = x, stage(x)
        pooled = self.sum(self.fusion(before) + x if self.fusion else x)
        return pooled.F[pooled.C[:, 0].argsort()]

    def head(self, embeddings):
        return torch.cat([linear(embeddings) for linear in self.final["linears"]], dim=1)
