"""The kinds of network, as plain numbers. Reading them loads no torch."""

from dataclasses import dataclass, replace
from typing import Literal

Feature = Literal["one", "z", "radius", "x", "y", "clearance", "share"]


@dataclass(frozen=True)
class Design:
    """The defaults are those of MSENet50 (Oehmcke et al. 2024)."""

    features: tuple[Feature, ...] = ("one", "z", "radius")
    voxels_across: int = 80
    voxel_height_m: float = 0.5
    most_points: int = 16_000
    stem_width: int = 64
    stem_window: int = 7
    stem_pools: bool = True
    """Whether max pooling halves the stem's resolution, or its own stride does."""
    widths: tuple[int, ...] = (64, 128, 256, 512)
    depths: tuple[int, ...] = (3, 4, 6, 3)
    """Blocks in each stage. With none, the network is a PointNet of these widths."""
    expansion: int = 4
    """Of a bottleneck block's output. 1 gives basic blocks."""
    gate_reduction: int = 16
    mamba_gates: bool = False
    mamba_states: int = 16
    mamba_expansion: int = 2
    fusion: bool = False
    sum_scale: float = 1.0
    """Applied to the sums over a footprint's voxels that the head reads."""

    @property
    def is_full_size(self) -> bool:
        return self.stem_pools

    @property
    def levels(self) -> int:
        """The number of resolutions, each half as fine as the one before."""
        return len(self.depths) + 1


_MSENET50 = Design()
DESIGNS = {
    "mamba": replace(_MSENET50, mamba_gates=True, fusion=True),
    "mamba-small": Design(
        features=("one", "z", "radius", "clearance", "share"),
        voxels_across=24,
        voxel_height_m=1.5,
        most_points=8000,
        stem_width=32,
        stem_window=3,
        stem_pools=False,
        widths=(16, 32, 48),
        depths=(1, 1, 1),
        expansion=2,
        gate_reduction=4,
        mamba_gates=True,
        mamba_states=4,
        mamba_expansion=1,
        fusion=True,
        sum_scale=0.005,
    ),
    "msenet50": _MSENET50,
    "msenet14": replace(_MSENET50, depths=(1, 1, 1, 1), expansion=1),
    "pointnet": Design(features=("x", "y", "z"), widths=(64, 64, 64, 128, 1024), depths=()),
}
