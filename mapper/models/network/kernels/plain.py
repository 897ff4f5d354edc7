"""The kernels in plain torch: differentiable, and the reference on any device."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mapper.models.network.batch import Level, Neighbours
from mapper.models.network.kernels import Filter, Gated, ScanInputs
from mapper.models.network.kernels.plain_scan import selective_scan

# Values gathered at a time: what stays in a CPU's cache, and what keeps a GPU busy.
_GATHERED = {"cpu": 1 << 20, "cuda": 1 << 28}


class PlainKernels:
    batch_voxels = 40_000
    early_voxels: int | None = None

    def pack(self, weight: Tensor, bias: Tensor) -> Filter:
        return Filter(weight, bias, len(bias))

    def convolve(
        self, x: Tensor, filter: Filter, window: Neighbours | None, *, gelu: bool = False, gated: Gated | None = None
    ) -> Tensor:
        if window is None:
            y = torch.addmm(filter.bias, x, filter.weight[0])
        else:
            y = _Convolution.apply(x, filter.weight, window) + filter.bias
        y = gated.apply(y) if gated else y
        return functional.gelu(y) if gelu else y

    def max_pool(self, x: Tensor, window: Neighbours) -> Tensor:
        with torch.no_grad():
            padded = functional.pad(x, (0, 0, 1, 0), value=-torch.inf)
            sources = [rows.gather(1, _gather(padded, rows).argmax(1)) for rows in _pieces(window.table, x)]
        return x.gather(0, torch.cat(sources).long())

    def sum_pool(self, x: Tensor, level: Level) -> Tensor:
        return x.new_zeros(len(level.counts), x.shape[1]).index_add(0, level.owners.long(), x)

    def causal_convolve(self, x: Tensor, weight: Tensor, bias: Tensor, level: Level) -> Tensor:
        taps = len(weight)
        rows = torch.arange(len(x), device=x.device)
        # Zero rows between the footprints keep one from seeing the end of another.
        spread = rows + level.owners * (taps - 1)
        length = len(x) + (len(level.counts) - 1) * (taps - 1)
        padded = x.new_zeros(length + taps - 1, x.shape[1]).index_copy(0, spread + taps - 1, x)
        y = bias
        for tap in range(taps):
            y = y.addcmul(padded[tap : tap + length], weight[tap])
        return functional.silu(y.index_select(0, spread))

    def scan(self, inputs: ScanInputs, level: Level) -> Tensor:
        return self.sum_pool(selective_scan(inputs, level.counts), level)


def _pieces(table: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    return table.split(max(_GATHERED[x.device.type] // (table.shape[1] * x.shape[1]), 256))


def _gather(padded: Tensor, table: Tensor) -> Tensor:
    """(outputs, offsets, channels). The first row of `padded` stands for an empty voxel."""
    return padded.index_select(0, table.ravel() + 1).view(*table.shape, -1)


def _windows(x: Tensor, table: Tensor, beside: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """In pieces: the rows of the table, their windows of x, and the same rows of `beside`."""
    padded, pieces = functional.pad(x, (0, 0, 1, 0)), _pieces(table, x)
    for rows, others in zip(pieces, beside.split(len(pieces[0])), strict=True):
        yield rows, _gather(padded, rows).flatten(1), others


class _Convolution(torch.autograd.Function):
    """Autograd would keep every gathered window. This keeps only x, and gathers again for the gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, window: Neighbours) -> Tensor:
        context.save_for_backward(x, weight)
        context.window = window
        y = x.new_empty(len(window.table), weight.shape[2])
        for _, windows, outputs in _windows(x, window.table, y):
            torch.mm(windows, weight.flatten(0, 1), out=outputs)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (x, weight), window, wants_dx = context.saved_tensors, context.window, context.needs_input_grad[0]
        if wants_dx and not window.is_strided:
            # Being neighbours is mutual, so one gather of dy gives both gradients and nothing is scattered.
            mirrored = weight.flip(0).mT.contiguous()
            dmirrored, pieces = torch.zeros_like(mirrored), []
            for _, windows, inputs in _windows(dy, window.table, x):
                dmirrored.flatten(0, 1).addmm_(windows.T, inputs)
                pieces.append(windows @ mirrored.flatten(0, 1))
            return torch.cat(pieces), dmirrored.mT.flip(0), None
        dx, dweight = x.new_zeros(len(x) + 1, x.shape[1]), weight.new_zeros(weight.shape)
        for rows, windows, doutputs in _windows(x, window.table, dy):
            dweight.flatten(0, 1).addmm_(windows.T, doutputs)
            if wants_dx:
                dx.index_add_(0, rows.ravel().long() + 1, (doutputs @ weight.flatten(0, 1).T).view(-1, x.shape[1]))
        return dx[1:] if wants_dx else None, dweight, None
