"""The few operations that the networks are written in. Each back end supplies them and nothing else."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from mapper.models.network.batch import Level, Neighbours

# A convolution with no more inputs than this gets a kernel of its own.
MOST_STEM_INPUTS = 8


@dataclass(frozen=True)
class Filter:
    """A convolution's weights, in the layout of the back end that packed them."""

    weight: Tensor
    bias: Tensor
    outputs: int


@dataclass(frozen=True)
class Gated:
    """Ends a block: `gate[owners] * branch + shortcut`."""

    gate: Tensor
    owners: Tensor
    shortcut: Tensor

    def apply(self, branch: Tensor) -> Tensor:
        return self.shortcut.addcmul(branch, self.gate.to(branch.dtype).index_select(0, self.owners))


@dataclass(frozen=True)
class ScanInputs:
    """Mamba's selective scan (Gu and Dao 2023), for each footprint and channel:

    step = softplus(delta)    h ← exp(step · a) h + step · u · b    y = (h · c + skip · u) · silu(z)
    """

    u: Tensor
    delta: Tensor
    z: Tensor
    """These three are (rows, channels)."""
    b: Tensor
    c: Tensor
    """These two are (rows, states)."""
    a: Tensor
    """(states, channels)"""
    skip: Tensor


class Kernels(Protocol):
    """Activations are (rows, channels), with a row for each voxel. Results for whole footprints are float32."""

    batch_voxels: int
    early_voxels: int | None
    """If set, the fine stages run on this many voxels at a time, so that their activations stay in cache."""

    def pack(self, weight: Tensor, bias: Tensor) -> Filter:
        """`weight` is (offsets, inputs, outputs)."""

    def convolve(
        self, x: Tensor, filter: Filter, window: Neighbours | None, *, gelu: bool = False, gated: Gated | None = None
    ) -> Tensor:
        """With no window, each row is its own only neighbour. GELU comes last."""

    def max_pool(self, x: Tensor, window: Neighbours) -> Tensor: ...

    def sum_pool(self, x: Tensor, level: Level) -> Tensor:
        """(footprints, channels)"""

    def causal_convolve(self, x: Tensor, weight: Tensor, bias: Tensor, level: Level) -> Tensor:
        """Convolve each channel along a footprint's rows with `weight`, (taps, channels), and apply SiLU."""

    def scan(self, inputs: ScanInputs, level: Level) -> Tensor:
        """The sum of y over each footprint, (footprints, channels)."""
