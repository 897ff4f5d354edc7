"""The networks, written once over `Kernels`. docs/networks.md describes them."""

from abc import ABC, abstractmethod
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from mapper.models.network.batch import Batch, Level
from mapper.models.network.designs import Design
from mapper.models.network.kernels import Gated, Kernels
from mapper.models.network.layers import Gate, Unit, linear, mean_pool

_DROP_PATH = 0.01
_EARLY_STAGES = 2
_POINTNET_HEAD = (512, 256)


class Block(nn.Module):
    """GELU(gate × branch + shortcut). With a stride, it also moves to the next level."""

    def __init__(self, inputs: int, width: int, design: Design, *, stride: bool, mamba: bool) -> None:
        super().__init__()
        outputs = width * design.expansion
        if design.expansion == 1:
            self.units = nn.ModuleList([Unit(inputs, width, 3), Unit(width, width, 3)])
        else:
            self.units = nn.ModuleList([Unit(inputs, width, 1), Unit(width, width, 3), Unit(width, outputs, 1)])
        self.shortcut = Unit(inputs, outputs, 1) if stride or inputs != outputs else None
        self.gate = Gate(outputs, design, mamba=mamba)

    def forward(self, kernels: Kernels, x: Tensor, source: Level, level: Level) -> Tensor:
        stride = None if source is level else level
        shortcut = self.shortcut(kernels, x, stride and source.window(1, stride)) if self.shortcut else x
        *inner, last = self.units
        for unit in inner:
            x = unit(kernels, x, source.window(3, stride) if unit.size == 3 else None, gelu=True)
        if last.affine:
            # The gate is known before the branch, so one pass can finish the block.
            gate = self.gate(kernels, x, level, last.affine)
            return last(kernels, x, None, gelu=True, gated=Gated(gate, level.owners, shortcut))
        branch = last(kernels, x, level.window(3) if last.size == 3 else None)
        gate = self.gate(kernels, branch, level, None)
        gate = gate * functional.dropout(torch.ones_like(gate[:, :1]), _DROP_PATH, self.training)
        return functional.gelu(Gated(gate, level.owners, shortcut).apply(branch))


class Network(nn.Module, ABC):
    """Maps a batch to standardised targets: `head(embed(batch))`."""

    target_centre: Tensor
    target_scale: Tensor

    def __init__(self, design: Design, embedding: int, targets: int) -> None:
        super().__init__()
        self.design = design
        self.head = linear(embedding, targets)
        self.register_buffer("target_centre", torch.zeros(targets))
        self.register_buffer("target_scale", torch.ones(targets))

    @abstractmethod
    def embed(self, kernels: Kernels, batch: Batch) -> Tensor:
        """What the head reads, (footprints, channels)."""

    def forward(self, kernels: Kernels, batch: Batch) -> Tensor:
        return self.head(self.embed(kernels, batch))

    @torch.no_grad()
    def fold(self, kernels: Kernels) -> "Network":
        """Prepare for inference on these kernels. This cannot be undone."""
        for unit in [module for module in self.modules() if isinstance(module, Unit)]:
            unit.fold(kernels)
        for block in [module for module in self.modules() if isinstance(module, Block)]:
            if block.gate.mamba and isinstance(last := block.units[-1], Unit):
                block.gate.mamba.fold(kernels, last.affine)
        return self.eval().requires_grad_(False)


class SparseResNet(Network):
    """MSENet14, MSENet50 and, with Mamba gates and the fusion layer, Minkowski-MambaNet."""

    def __init__(self, design: Design, targets: int) -> None:
        outputs = [width * design.expansion for width in design.widths]
        super().__init__(design, outputs[-1], targets)
        self.stem = Unit(len(design.features), design.stem_width, design.stem_window)
        inputs = [design.stem_width, *outputs]
        self.stages = nn.ModuleList(
            nn.ModuleList(
                Block(
                    outputs[stage] if number else inputs[stage],
                    width,
                    design,
                    stride=stage > 0 and number == 0,
                    mamba=design.mamba_gates and number == depth - 1,
                )
                for number in range(depth)
            )
            for stage, (width, depth) in enumerate(zip(design.widths, design.depths, strict=True))
        )
        self.fusion = Unit(outputs[-2], outputs[-1], 1) if design.fusion else None

    def embed(self, kernels: Kernels, batch: Batch) -> Tensor:
        early = [self._early(kernels, part) for part in batch.parts(kernels.early_voxels)]
        x = skipped = torch.cat(early) if len(early) > 1 else early[0]
        for stage in range(_EARLY_STAGES, len(self.stages)):
            skipped, x = x, self._stage(kernels, x, batch, stage)
        total = kernels.sum_pool(x, batch.levels[-1])
        if self.fusion:
            # Summing over the union of two levels' voxels is summing each level apart.
            level, affine = batch.levels[-2], self.fusion.affine
            skipped = skipped if affine else self.fusion(kernels, skipped, None)
            total = total + mean_pool(kernels, skipped, level, affine) * level.sizes
        return total * batch.gains * self.design.sum_scale

    def _early(self, kernels: Kernels, batch: Batch) -> Tensor:
        fine, coarse = batch.levels[:2]
        if self.design.stem_pools:
            x = self.stem(kernels, batch.features, fine.window(self.stem.size), gelu=True)
            x = kernels.max_pool(x, fine.window(3, coarse))
        else:
            x = self.stem(kernels, batch.features, fine.window(self.stem.size, coarse), gelu=True)
        for stage in range(_EARLY_STAGES):
            x = self._stage(kernels, x, batch, stage)
        return x

    def _stage(self, kernels: Kernels, x: Tensor, batch: Batch, stage: int) -> Tensor:
        source, level = batch.levels[max(stage, 1)], batch.levels[stage + 1]
        for block in self.stages[stage].children():
            x, source = block(kernels, x, source, level), level
        return x


class PointNet(Network):
    """Qi et al. (2017) without the learnt transforms, on one point from each voxel."""

    def __init__(self, design: Design, targets: int) -> None:
        super().__init__(design, _POINTNET_HEAD[-1], targets)
        self.units = nn.ModuleList(Unit(*sizes, 1) for sizes in pairwise((len(design.features), *design.widths)))
        self.hidden = nn.ModuleList(linear(*sizes) for sizes in pairwise((design.widths[-1], *_POINTNET_HEAD)))

    def embed(self, kernels: Kernels, batch: Batch) -> Tensor:
        maxima = []
        for part in batch.parts(kernels.early_voxels):
            x = part.features
            for unit in self.units:
                x = unit(kernels, x, None, gelu=True)
            maxima += [rows.amax(0) for rows in x.split(part.levels[0].counts)]
        x = torch.stack(maxima).to(self.head.weight.dtype)
        for layer in self.hidden:
            x = functional.gelu(layer(x))
        return x


def build(design: Design, targets: int) -> Network:
    return SparseResNet(design, targets) if design.depths else PointNet(design, targets)
