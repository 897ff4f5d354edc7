"""The layers of the networks. Each trains as it is, and folds into fewer, fused operations for inference."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from mapper.models.network.batch import Level, Neighbours
from mapper.models.network.designs import Design
from mapper.models.network.kernels import Filter, Gated, Kernels, ScanInputs

_WEIGHT_SD = 0.02
_MAMBA_TAPS, _MAMBA_CHANNELS_PER_RANK = 4, 16
_MAMBA_STEPS = (1e-3, 1e-1)

Affine = tuple[Tensor, Tensor]
"""A matrix, (inputs, outputs), and a bias."""


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=_WEIGHT_SD)
    nn.init.zeros_(layer.bias)
    return layer


class Unit(nn.Module):
    """A sparse convolution over cubes of `size` voxels, and its batch norm."""

    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.kernel = nn.Parameter(nn.init.normal_(torch.empty(size**3, inputs, outputs), std=_WEIGHT_SD))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.norm = nn.BatchNorm1d(outputs)
        self._folded: Filter | None = None
        self.affine: Affine | None = None
        """Once folded, what a unit of size 1 does to a row. It commutes with the mean over a footprint."""

    def fold(self, kernels: Kernels) -> None:
        norm = self.norm
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        kernel, bias = self.kernel * scale, (self.bias - norm.running_mean) * scale + norm.bias
        self._folded = kernels.pack(kernel, bias)
        self.affine = (kernel[0], bias) if self.size == 1 else None
        del self.kernel

    def forward(
        self, kernels: Kernels, x: Tensor, window: Neighbours | None, *, gelu: bool = False, gated: Gated | None = None
    ) -> Tensor:
        if self._folded:
            return kernels.convolve(x, self._folded, window, gelu=gelu, gated=gated)
        y = kernels.convolve(x, kernels.pack(self.kernel, self.bias), window)
        # One row has no variance, so it is normalised by the running statistics.
        y = self.norm.train(self.training and len(y) > 1)(y)
        y = gated.apply(y) if gated else y
        return functional.gelu(y) if gelu else y


def mean_pool(kernels: Kernels, x: Tensor, level: Level, affine: Affine | None) -> Tensor:
    """The mean over each footprint of x, or of its image under `affine`."""
    mean = kernels.sum_pool(x, level) / level.sizes
    return torch.addmm(affine[1], mean, affine[0]) if affine else mean


class Mamba(nn.Module):
    """A Mamba-1 layer with the parameters of mamba-ssm's. It reads each footprint from the ground up."""

    def __init__(self, channels: int, states: int, expansion: int) -> None:
        super().__init__()
        inner, rank = channels * expansion, -(-channels // _MAMBA_CHANNELS_PER_RANK)
        self._split = [rank, states, states]
        self.in_proj = nn.Linear(channels, 2 * inner, bias=False)
        self.conv1d = nn.Conv1d(inner, inner, _MAMBA_TAPS, groups=inner)
        self.x_proj = nn.Linear(inner, sum(self._split), bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.out_proj = nn.Linear(inner, channels, bias=False)
        self.A_log = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        steps = torch.empty(inner).uniform_(*map(math.log, _MAMBA_STEPS)).exp()
        self.dt_proj.bias = nn.Parameter(steps.expm1().log())
        self._folded: list[Filter] | None = None

    def _filters(self, kernels: Kernels, before: Affine | None) -> list[Filter]:
        assert self.dt_proj.bias is not None
        halves, to_states = self.in_proj.weight.T.chunk(2, dim=1), self.x_proj.weight.T
        maps = [(before[0] @ w, before[1] @ w) if before else (w, w.new_zeros(w.shape[1])) for w in halves]
        maps += [(to_states, to_states.new_zeros(to_states.shape[1])), (self.dt_proj.weight.T, self.dt_proj.bias)]
        return [kernels.pack(weight[None], bias) for weight, bias in maps]

    def fold(self, kernels: Kernels, before: Affine | None) -> None:
        """Take the input of `before` from now on. Behind a bottleneck, that saves 3/4 of the input projection."""
        self._folded = self._filters(kernels, before)
        del self.in_proj

    def forward(self, kernels: Kernels, x: Tensor, level: Level) -> Tensor:
        """The mean of the layer's output over each footprint."""
        assert self.conv1d.bias is not None
        to_u, to_z, to_states, to_delta = self._folded or self._filters(kernels, None)
        taps = self.conv1d.weight[:, 0].T.contiguous()
        u = kernels.causal_convolve(kernels.convolve(x, to_u, None), taps, self.conv1d.bias, level)
        low_rank, b, c = (part.contiguous() for part in kernels.convolve(u, to_states, None).split(self._split, dim=1))
        delta, z = kernels.convolve(low_rank, to_delta, None), kernels.convolve(x, to_z, None)
        a = -self.A_log.T.contiguous().exp()
        return self.out_proj(kernels.scan(ScanInputs(u, delta, z, b, c, a, self.D), level) / level.sizes)


class Gate(nn.Module):
    """Squeeze and excitation. With a Mamba layer, it squeezes that layer's output."""

    def __init__(self, channels: int, design: Design, *, mamba: bool) -> None:
        super().__init__()
        self.mamba = Mamba(channels, design.mamba_states, design.mamba_expansion) if mamba else None
        self.squeeze = linear(channels, channels // design.gate_reduction)
        self.excite = linear(channels // design.gate_reduction, channels)

    def forward(self, kernels: Kernels, x: Tensor, level: Level, before: Affine | None) -> Tensor:
        """(footprints, channels), for the branch that `before` makes of x."""
        mean = self.mamba(kernels, x, level) if self.mamba else mean_pool(kernels, x, level, before)
        return self.excite(functional.gelu(self.squeeze(mean))).sigmoid()
