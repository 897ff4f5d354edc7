"""Sparse convolution in Triton: float16 operands, summed in float32.

A program owns a block of outputs and gathers its inputs, so nothing is scattered and results are repeatable.
"""

import math

import numpy as np
import triton
import triton.language as tl


def _fit_log2_tail(end: float, degree: int) -> tuple[float, ...]:
    """A polynomial for log₂ Φ(−x) from 0 to `end`, from its highest power down."""
    x = np.linspace(0, end, 601)
    tail = np.array([math.erfc(at / math.sqrt(2)) / 2 for at in x])
    return tuple(np.polyfit(x, np.log2(tail), degree, w=tail).tolist())


_TAIL_END, _TAIL_DEGREE = tl.constexpr(6.0), tl.constexpr(4)
_LOG2_TAIL = tl.constexpr(_fit_log2_tail(_TAIL_END.value, _TAIL_DEGREE.value))


@triton.jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    index: tl.tensor,
    centres: tl.tensor,
    offsets: tl.tensor,
    gate: tl.tensor,
    owners: tl.tensor,
    shortcut: tl.tensor,
    y: tl.tensor,
    rows: int,
    OFFSETS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WINDOWED: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """`weight` is (offsets × inputs, outputs), with inputs and outputs padded to whole blocks."""
    SLICES: tl.constexpr = (INPUTS + BLOCK_INPUTS - 1) // BLOCK_INPUTS
    PANELS: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    # Programs that gather the same rows run together, and find them in the cache.
    row = tl.program_id(0) // PANELS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    output = tl.program_id(0) % PANELS * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    # Rows past the end repeat the last one, and are not stored.
    source = tl.minimum(row, rows - 1)
    if WINDOWED:
        centre = tl.load(centres + source)
    within = tl.arange(0, BLOCK_INPUTS)
    total = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
    for step in range(OFFSETS * SLICES):
        neighbour = tl.load(index + centre + tl.load(offsets + step // SLICES)) if WINDOWED else source
        channel = step % SLICES * BLOCK_INPUTS + within
        present = neighbour[:, None] >= 0
        if INPUTS % BLOCK_INPUTS:
            present = present & (channel[None, :] < INPUTS)
        inputs = tl.load(x + neighbour[:, None].to(tl.int64) * INPUTS + channel[None, :], present, 0.0)
        weights = tl.load(weight + (step * BLOCK_INPUTS + within[:, None]) * (PANELS * BLOCK_OUTPUTS) + output[None, :])
        total = tl.dot(inputs, weights, total)
    _finish(total, bias, gate, owners, shortcut, y, row, output, rows, OUTPUTS, GATED, GELU)


@triton.jit
def convolve_stem(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    index: tl.tensor,
    centres: tl.tensor,
    offsets: tl.tensor,
    gate: tl.tensor,
    owners: tl.tensor,
    shortcut: tl.tensor,
    y: tl.tensor,
    rows: int,
    OFFSETS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """For too few inputs to fill a tensor core: each product takes several offsets. `INPUTS` is a power of two."""
    TOGETHER: tl.constexpr = BLOCK_INPUTS // INPUTS
    PANELS: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    row = tl.program_id(0) // PANELS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    output = tl.program_id(0) % PANELS * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    centre = tl.load(centres + tl.minimum(row, rows - 1))
    within = tl.arange(0, BLOCK_INPUTS)
    total = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
    for step in range((OFFSETS + TOGETHER - 1) // TOGETHER):
        # Offsets past the end repeat the last one, and their weights are zero.
        offset = tl.load(offsets + tl.minimum(step * TOGETHER + tl.arange(0, TOGETHER), OFFSETS - 1))
        neighbour = tl.load(index + centre[:, None] + offset[None, :])[:, :, None]
        inputs = tl.load(x + neighbour * INPUTS + tl.arange(0, INPUTS)[None, None, :], neighbour >= 0, 0.0)
        weights = tl.load(weight + (step * BLOCK_INPUTS + within[:, None]) * (PANELS * BLOCK_OUTPUTS) + output[None, :])
        total = tl.dot(tl.reshape(inputs, (BLOCK_ROWS, BLOCK_INPUTS)), weights, total)
    _finish(total, bias, gate, owners, shortcut, y, row, output, rows, OUTPUTS, GATED, GELU)


@triton.jit
def _finish(
    total: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    owners: tl.tensor,
    shortcut: tl.tensor,
    y: tl.tensor,
    row: tl.tensor,
    output: tl.tensor,
    rows: int,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    inside = (row[:, None] < rows) & (output[None, :] < OUTPUTS)
    at = row[:, None].to(tl.int64) * OUTPUTS + output[None, :]
    total += tl.load(bias + output)[None, :]
    if GATED:
        owner = tl.load(owners + row, row < rows, 0)
        total *= tl.load(gate + owner[:, None] * OUTPUTS + output[None, :], inside, 0.0)
        total += tl.load(shortcut + at, inside, 0.0).to(tl.float32)
    if GELU:
        total = _gelu(total)
    tl.store(y + at, total.to(tl.float16), inside)


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """x Φ(x) to within 2e-5, in a third of the instructions that `tl.erf` takes."""
    distance = tl.minimum(tl.abs(x), _TAIL_END)
    exponent = distance * _LOG2_TAIL[0] + _LOG2_TAIL[1]
    for k in tl.static_range(2, _TAIL_DEGREE + 1):
        exponent = exponent * distance + _LOG2_TAIL[k]
    return tl.where(x < 0, 0.0, x) - distance * tl.exp2(exponent)
