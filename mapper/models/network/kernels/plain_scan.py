"""The differentiable selective scan: mamba-ssm's fused one on CUDA where it is installed, and else plain torch."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from mapper.models.network.kernels import ScanInputs

# States of more values than this are computed again for the gradient, and not kept.
_KEPT_STATES = 1 << 22
_STATES_AT_ONCE = 1 << 25
_BLOCK_ROWS = 8


def selective_scan(inputs: ScanInputs, counts: list[int]) -> Tensor:
    """y, (rows, channels), for footprints of `counts` rows each."""
    if inputs.u.is_cuda and inputs.u.requires_grad and find_spec("selective_scan_cuda"):
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

        return padded_scan(selective_scan_fn, inputs, counts)
    groups = list(_groups(counts, _STATES_AT_ONCE // inputs.a.numel()))
    sizes = [sum(group) for group in groups]
    pieces = zip(*(rows.split(sizes) for rows in (inputs.u, inputs.delta, inputs.b, inputs.c)), groups, strict=True)
    if len(inputs.u) * inputs.a.numel() > _KEPT_STATES and torch.is_grad_enabled():
        read = [checkpoint(_read_out, inputs.a, *piece, use_reentrant=False) for piece in pieces]
    else:
        read = [_read_out(inputs.a, *piece) for piece in pieces]
    return torch.cat(read).addcmul(inputs.u, inputs.skip) * functional.silu(inputs.z)


def padded_scan(scan: Callable[..., Tensor], inputs: ScanInputs, counts: list[int]) -> Tensor:
    """Call a function with the signature of mamba-ssm's, which takes (footprints, channels, rows)."""
    u, delta, b, c, z = (
        pad_sequence(list(rows.split(counts)), batch_first=True).mT.contiguous()
        for rows in (inputs.u, inputs.delta, inputs.b, inputs.c, inputs.z)
    )
    y = scan(u, delta, inputs.a.T.contiguous(), b, c, inputs.skip, z=z, delta_softplus=True)
    return torch.cat([footprint.T[:count] for footprint, count in zip(y, counts, strict=True)])


def _groups(counts: list[int], most_rows: int) -> Iterator[list[int]]:
    group: list[int] = []
    for count in counts:
        if group and sum(group) + count > most_rows:
            yield group
            group = []
        group.append(count)
    yield group


def _read_out(a: Tensor, u: Tensor, delta: Tensor, b: Tensor, c: Tensor, counts: list[int]) -> Tensor:
    firsts = [0, *accumulate(counts[:-1])]
    return _ReadOut.apply(a, functional.softplus(delta), u, b, c, firsts)


class _ReadOut(torch.autograd.Function):
    """h · c. The footprints form one sequence, whose decay is zero at the first row of each.

    States are (states, rows, channels): torch broadcasts slowly over a short middle axis.
    """

    @staticmethod
    def forward(context: Any, a: Tensor, step: Tensor, u: Tensor, b: Tensor, c: Tensor, firsts: list[int]) -> Tensor:
        a, b, c = a[:, None], b.T.contiguous()[:, :, None], c.T.contiguous()[:, :, None]
        decay = (a * step).exp_()
        decay[:, firsts] = 0
        states = b * (step * u)
        _recur(states.transpose(0, 1), decay.transpose(0, 1)[1:], backward=False)
        context.save_for_backward(a, step, u, b, c, decay, states)
        return (states * c).sum(0)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, step, u, b, c, decay, states = context.saved_tensors
        dstates = c * dy
        _recur(dstates.transpose(0, 1), decay.transpose(0, 1)[1:], backward=True)
        dinput = (dstates * b).sum(0)
        db, dc = (dstates * (step * u)).sum(2).T, (states * dy).sum(2).T
        dexponent = dstates.mul_(decay)
        dexponent[:, 1:] *= states[:, :-1]
        dstep = (dexponent * a).sum(0).addcmul_(dinput, u)
        return dexponent.mul_(step).sum(1), dstep, dinput * step, db, dc, None


def _recur(values: Tensor, links: Tensor, *, backward: bool) -> None:
    """In place, `values[t + 1] += links[t] * values[t]` for each t in turn, or the same from the end.

    Blocks of rows advance together, so that the loops are far shorter than the sequence.
    """
    count = len(links)
    earlier, later = (values[1:], values[:-1]) if backward else (values[:-1], values[1:])
    order = -1 if backward else 1
    rest = range(count)[::order]
    if count > _BLOCK_ROWS:
        whole = count - count % _BLOCK_ROWS
        blocked, rest = slice(count - whole, None) if backward else slice(whole), rest[whole:]
        after, factors = (rows[blocked].unflatten(0, (-1, _BLOCK_ROWS)).unbind(1)[::order] for rows in (later, links))
        # What each block adds to its last row, and the share of the row before it that reaches there.
        added, kept = after[0], factors[0]
        for row, factor in zip(after[1:], factors[1:], strict=True):
            added, kept = row.addcmul(added, factor), kept * factor
        entering = torch.cat([added, values[-1:]] if backward else [values[:1], added])
        _recur(entering, kept, backward=backward)
        carried = entering[1:] if backward else entering[:-1]
        for row, factor in zip(after, factors, strict=True):
            carried = row.addcmul_(carried, factor)
    for t in rest:
        later[t].addcmul_(earlier[t], links[t])
