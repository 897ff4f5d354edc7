"""The kernels for inference on a CPU, in numba."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mapper.kernel import kernel
from mapper.models.network.batch import Level, Neighbours
from mapper.models.network.kernels import MOST_STEM_INPUTS, Filter, Gated, ScanInputs, cpu_convolution
from mapper.models.network.kernels.cpu_convolution import Floats, Rows, Window
from mapper.models.network.kernels.lanes import LANES, LOG2_E, exp2, larger, load, load_one, silu, softplus, store

_UNGATED = (np.empty((0, 0), np.float32), np.empty(0, np.int32), np.empty((0, 0), np.float32))
# Rows scanned for one panel of channels before the next, so that each line of memory is fetched once.
_SCAN_ROWS = 32


class CpuKernels:
    batch_voxels = 64_000
    early_voxels: int | None = 8_000

    def pack(self, weight: Tensor, bias: Tensor) -> Filter:
        panels = _padded(weight).unflatten(2, (-1, LANES)).transpose(1, 2)
        return Filter(panels.contiguous(), _padded(bias), len(bias))

    def convolve(
        self, x: Tensor, filter: Filter, window: Neighbours | None, *, gelu: bool = False, gated: Gated | None = None
    ) -> Tensor:
        y = torch.empty(len(x if window is None else window.centres), len(filter.bias))
        arrays = x.contiguous().numpy(), filter.weight.numpy(), filter.bias.numpy()
        gate, owners, rest = (_panels(gated.gate), gated.owners.numpy(), _panels(gated.shortcut)) if gated else _UNGATED
        ending = gate, owners, rest, gelu
        if window is None:
            cpu_convolution.multiply(*arrays, ending, y.numpy())
        elif x.shape[1] <= MOST_STEM_INPUTS:
            occupied = np.packbits(window.index.numpy() >= 0, bitorder="little")
            cpu_convolution.convolve_stem(*arrays, _window(window), occupied, ending, y.numpy())
        else:
            cpu_convolution.convolve(*arrays, _window(window), ending, y.numpy())
        return y[:, : filter.outputs]

    def max_pool(self, x: Tensor, window: Neighbours) -> Tensor:
        y = _empty(len(window.centres), x)
        _max_pool(_panels(x), _window(window), y.numpy())
        return y[:, : x.shape[1]]

    def sum_pool(self, x: Tensor, level: Level) -> Tensor:
        sums = _empty(len(level.counts), x).zero_()
        _sum_pool(_panels(x), level.starts.numpy(), sums.numpy())
        return sums[:, : x.shape[1]]

    def causal_convolve(self, x: Tensor, weight: Tensor, bias: Tensor, level: Level) -> Tensor:
        y = _empty(len(x), x)
        _causal_convolve(_panels(x), _panels(weight), _panels(bias), level.starts.numpy(), y.numpy())
        return y[:, : x.shape[1]]

    def scan(self, inputs: ScanInputs, level: Level) -> Tensor:
        sums = _empty(len(level.counts), inputs.u).zero_()
        u, delta, z, a, skip = map(_panels, (inputs.u, inputs.delta, inputs.z, inputs.a * LOG2_E, inputs.skip))
        _scan(u, delta, z, inputs.b.numpy(), inputs.c.numpy(), a, skip, level.starts.numpy(), sums.numpy())
        return sums[:, : inputs.u.shape[1]]


def _padded(x: Tensor) -> Tensor:
    """With zeros up to whole panels. Only narrow networks pay for a copy."""
    return functional.pad(x, (0, -x.shape[-1] % LANES)) if x.shape[-1] % LANES else x


def _panels(x: Tensor) -> NDArray[np.float32]:
    return _padded(x).contiguous().numpy()


def _empty(rows: int, like: Tensor) -> Tensor:
    return torch.empty(rows, like.shape[1] + -like.shape[1] % LANES)


def _window(window: Neighbours) -> Window:
    return window.index.numpy(), window.centres.numpy(), window.offsets.numpy()


@kernel
def _max_pool(x: Floats, window: Window, y: Floats) -> None:
    index, centres, offsets = window
    width = x.shape[1]
    sources = np.empty(len(offsets) + 1, np.int64)
    for row in range(len(y)):
        count = 0
        for offset in offsets:
            sources[count] = index[np.uint32(centres[row] + offset)]
            count += sources[count] >= 0
        for channel in range(0, width, LANES):
            largest = load(x, sources[0] * width + channel)
            for n in range(1, count):
                largest = larger(largest, load(x, sources[n] * width + channel))
            store(y, row * width + channel, largest)


@kernel
def _sum_pool(x: Floats, starts: Rows, sums: Floats) -> None:
    width = x.shape[1]
    for owner in range(len(sums)):
        for row in range(starts[owner], starts[owner + 1]):
            for channel in range(0, width, LANES):
                at = owner * width + channel
                store(sums, at, load(sums, at) + load(x, row * width + channel))


@kernel
def _causal_convolve(x: Floats, weight: Floats, bias: Floats, starts: Rows, y: Floats) -> None:
    taps, width = weight.shape
    for owner in range(len(starts) - 1):
        for row in range(starts[owner], starts[owner + 1]):
            for channel in range(0, width, LANES):
                total = load(bias, channel)
                for back in range(min(taps, row - starts[owner] + 1)):
                    total += load(weight, (taps - 1 - back) * width + channel) * load(x, (row - back) * width + channel)
                store(y, row * width + channel, silu(total))


@kernel
def _scan(
    u: Floats, delta: Floats, z: Floats, b: Floats, c: Floats, log2_a: Floats, skip: Floats, starts: Rows, sums: Floats
) -> None:
    states, width = log2_a.shape
    for owner in range(len(sums)):
        hidden = np.zeros((states, width), np.float32)
        for first in range(starts[owner], starts[owner + 1], _SCAN_ROWS):
            for channel in range(0, width, LANES):
                total = load(sums, owner * width + channel)
                for row in range(first, min(first + _SCAN_ROWS, starts[owner + 1])):
                    at = row * width + channel
                    step = softplus(load(delta, at))
                    drive, y = step * load(u, at), load(skip, channel) * load(u, at)
                    for state in range(states):
                        cell = state * width + channel
                        h = exp2(step * load(log2_a, cell)) * load(hidden, cell)
                        h += drive * load_one(b, row * states + state)
                        store(hidden, cell, h)
                        y += h * load_one(c, row * states + state)
                    total += y * silu(load(z, at))
                store(sums, owner * width + channel, total)
