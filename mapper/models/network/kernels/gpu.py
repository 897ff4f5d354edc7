"""The kernels for inference on a GPU: packing and launching those written in Triton."""

import torch
import triton
from torch import Tensor
from torch.nn import functional

from mapper.models.network.batch import Level, Neighbours
from mapper.models.network.kernels import MOST_STEM_INPUTS, Filter, Gated, ScanInputs, gpu_convolution, gpu_sequences

# Three stages of these blocks fit the shared memory of every GPU from compute capability 8.0.
_BLOCK_ROWS, _MOST_BLOCK_INPUTS, _MOST_BLOCK_OUTPUTS = 128, 64, 128
_SMALLEST_PRODUCT = 16
_ELEMENTWISE = {"BLOCK_ROWS": 64, "BLOCK_WIDTH": 64}
# One warp for each footprint and run of channels, since the scan is sequential and needs many programs.
_SCAN_WIDTH, _SCAN_ROWS = 32, 4


class GpuKernels:
    batch_voxels = 1 << 21
    early_voxels: int | None = None

    def pack(self, weight: Tensor, bias: Tensor) -> Filter:
        offsets, inputs, outputs = weight.shape
        spare = -outputs % _block(outputs, _MOST_BLOCK_OUTPUTS)
        is_stem = offsets > 1 and inputs <= MOST_STEM_INPUTS
        unit = triton.next_power_of_2(inputs) if is_stem else _block(inputs, _MOST_BLOCK_INPUTS)
        matrix = functional.pad(weight, (0, spare, 0, -inputs % unit)).flatten(0, 1)
        matrix = functional.pad(matrix, (0, 0, 0, -len(matrix) % _MOST_BLOCK_INPUTS))
        return Filter(_half(matrix), functional.pad(bias, (0, spare)).contiguous(), outputs)

    def convolve(
        self, x: Tensor, filter: Filter, window: Neighbours | None, *, gelu: bool = False, gated: Gated | None = None
    ) -> Tensor:
        rows, inputs, outputs = len(window.centres if window else x), x.shape[1], filter.outputs
        offsets, block_outputs = len(window.offsets) if window else 1, _block(outputs, _MOST_BLOCK_OUTPUTS)
        if offsets > 1 and inputs <= MOST_STEM_INPUTS:
            x = functional.pad(x, (0, triton.next_power_of_2(inputs) - inputs))
            kernel, options = gpu_convolution.convolve_stem, {"BLOCK_INPUTS": _MOST_BLOCK_INPUTS}
        else:
            options = {"BLOCK_INPUTS": _block(inputs, _MOST_BLOCK_INPUTS), "WINDOWED": window is not None}
            kernel = gpu_convolution.convolve
        y = x.new_empty(rows, outputs, dtype=torch.float16)
        kernel[triton.cdiv(rows, _BLOCK_ROWS) * triton.cdiv(outputs, block_outputs),](
            _half(x),
            filter.weight,
            filter.bias,
            *((window.index, window.centres, window.offsets) if window else (None,) * 3),
            *((gated.gate.contiguous(), gated.owners, _half(gated.shortcut)) if gated else (None,) * 3),
            y,
            rows,
            OFFSETS=offsets,
            INPUTS=x.shape[1],
            OUTPUTS=outputs,
            GATED=gated is not None,
            GELU=gelu,
            BLOCK_ROWS=_BLOCK_ROWS,
            BLOCK_OUTPUTS=block_outputs,
            **options,
            num_warps=8 if block_outputs == _MOST_BLOCK_OUTPUTS else 4,
            num_stages=3,
        )
        return y

    def max_pool(self, x: Tensor, window: Neighbours) -> Tensor:
        y = x.new_empty(len(window.centres), x.shape[1])
        arguments = x, window.index, window.centres, window.offsets, y, len(y), len(window.offsets), x.shape[1]
        gpu_sequences.max_pool[_blocks(y)](*arguments, **_ELEMENTWISE)
        return y

    def sum_pool(self, x: Tensor, level: Level) -> Tensor:
        sums = x.new_empty(len(level.counts), x.shape[1], dtype=torch.float32)
        gpu_sequences.sum_pool[len(sums), _blocks(x)[1]](_half(x), level.starts, sums, x.shape[1], **_ELEMENTWISE)
        return sums

    def causal_convolve(self, x: Tensor, weight: Tensor, bias: Tensor, level: Level) -> Tensor:
        y = torch.empty_like(x)
        arguments = x, weight, bias, level.starts, level.owners, y, len(y), *weight.shape
        gpu_sequences.causal_convolve[_blocks(y)](*arguments, **_ELEMENTWISE)
        return y

    def scan(self, inputs: ScanInputs, level: Level) -> Tensor:
        states, width = inputs.a.shape
        sums = inputs.a.new_empty(len(level.counts), width)
        gpu_sequences.scan[len(sums), triton.cdiv(width, _SCAN_WIDTH)](
            *(
                inputs.u,
                inputs.delta,
                inputs.z,
                inputs.b.float(),
                inputs.c.float(),
                inputs.a,
                inputs.skip,
                level.starts,
                sums,
            ),
            WIDTH=width,
            STATES=states,
            BLOCK_STATES=triton.next_power_of_2(states),
            BLOCK_WIDTH=_SCAN_WIDTH,
            BLOCK_ROWS=_SCAN_ROWS,
            num_warps=1,
        )
        return sums


def _block(channels: int, most: int) -> int:
    return min(max(triton.next_power_of_2(channels), _SMALLEST_PRODUCT), most)


def _blocks(x: Tensor) -> tuple[int, int]:
    return triton.cdiv(len(x), _ELEMENTWISE["BLOCK_ROWS"]), triton.cdiv(x.shape[1], _ELEMENTWISE["BLOCK_WIDTH"])


def _half(x: Tensor) -> Tensor:
    return x.half().contiguous()
