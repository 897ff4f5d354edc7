"""Pooling and Mamba's operations in Triton. Activations are float16, and states and sums float32.

Loops with bounds that are only known at run time use `while`, since Triton's interpreter fails on such a `for`.
"""

import math

import triton
import triton.language as tl

# A power of two is one instruction, and `tl.exp` five.
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def max_pool(
    x: tl.tensor,
    index: tl.tensor,
    centres: tl.tensor,
    offsets: tl.tensor,
    y: tl.tensor,
    rows: int,
    OFFSETS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channel = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    centre = tl.load(centres + tl.minimum(row, rows - 1))
    largest = tl.full((BLOCK_ROWS, BLOCK_WIDTH), -float("inf"), tl.float32)
    for k in range(OFFSETS):
        neighbour = tl.load(index + centre + tl.load(offsets + k))[:, None].to(tl.int64)
        values = tl.load(x + neighbour * WIDTH + channel, (neighbour >= 0) & (channel < WIDTH), -float("inf"))
        largest = tl.maximum(largest, values.to(tl.float32))
    inside = (row[:, None] < rows) & (channel < WIDTH)
    tl.store(y + row[:, None].to(tl.int64) * WIDTH + channel, largest.to(tl.float16), inside)


@triton.jit
def sum_pool(
    x: tl.tensor,
    starts: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    owner, channel = tl.program_id(0), tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    first, end = tl.load(starts + owner).to(tl.int64), tl.load(starts + owner + 1)
    total = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    while first < end:
        row = first + tl.arange(0, BLOCK_ROWS)[:, None]
        total += tl.load(x + row * WIDTH + channel[None, :], (row < end) & (channel[None, :] < WIDTH), 0.0)
        first += BLOCK_ROWS
    tl.store(sums + owner * WIDTH + channel, tl.sum(total, 0), channel < WIDTH)


@triton.jit
def causal_convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    owners: tl.tensor,
    y: tl.tensor,
    rows: int,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
    channel = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    inside = (row < rows) & (channel < WIDTH)
    first = tl.load(starts + tl.load(owners + row, row < rows, 0))
    total = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32) + tl.load(bias + channel, channel < WIDTH, 0.0)
    for back in tl.static_range(TAPS):
        tap = tl.load(weight + (TAPS - 1 - back) * WIDTH + channel, channel < WIDTH, 0.0)
        total += tap * tl.load(x + (row - back) * WIDTH + channel, inside & (row - back >= first), 0.0)
    tl.store(y + row * WIDTH + channel, _silu(total).to(tl.float16), inside)


# Told that `a` is aligned, Triton would spread a channel's states over threads, which then all repeat its activations.
@triton.jit(do_not_specialize_on_alignment=["a"])
def scan(
    u: tl.tensor,
    delta: tl.tensor,
    z: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    a: tl.tensor,
    skip: tl.tensor,
    starts: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    STATES: tl.constexpr,
    BLOCK_STATES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """See `ScanInputs`. A thread keeps the states of one channel, and loads `BLOCK_ROWS` rows ahead."""
    owner, channel = tl.program_id(0), tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    state = tl.arange(0, BLOCK_STATES)[:, None]
    is_channel, is_state = channel < WIDTH, state < STATES
    rate = tl.load(a + state * WIDTH + channel, is_state & is_channel, 0.0) * _LOG2_E
    direct = tl.load(skip + channel, is_channel, 0.0)
    hidden = tl.zeros((BLOCK_STATES, BLOCK_WIDTH), tl.float32)
    total = tl.zeros((1, BLOCK_WIDTH), tl.float32)
    first, end = tl.load(starts + owner), tl.load(starts + owner + 1)
    while first < end:
        for ahead in tl.static_range(BLOCK_ROWS):
            # Rows past the end repeat the last one, with a gate of zero.
            row = tl.minimum(first + ahead, end - 1).to(tl.int64)
            at = row * WIDTH + channel
            gate = tl.where(first + ahead < end, _silu(tl.load(z + at, is_channel, 0.0).to(tl.float32)), 0.0)
            value = tl.load(u + at, is_channel, 0.0).to(tl.float32)
            step = _softplus(tl.load(delta + at, is_channel, 0.0).to(tl.float32))
            into = tl.load(b + row * STATES + state, is_state, 0.0)
            out_of = tl.load(c + row * STATES + state, is_state, 0.0)
            hidden = tl.exp2(step * rate) * hidden + step * value * into
            total += (tl.sum(hidden * out_of, 0, keep_dims=True) + direct * value) * gate
        first += BLOCK_ROWS
    tl.store(sums + owner * WIDTH + channel, total, is_channel)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp2(tl.minimum(x * -_LOG2_E, 100.0)))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp2(tl.abs(x) * -_LOG2_E))
