"""Time one engine on one network, from voxels to outputs. Needs only torch, NumPy, numba and safetensors.

Run as a script, it prints plots per CPU second on one thread. It needs `tests` on its path.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from networks import seeded_network, seeded_state

from mapper.models.network.designs import DESIGNS
from mapper.models.network.kernels.plain import PlainKernels
from mapper.models.network.runner import Runner
from mapper.models.network.samples import Footprint, take_sample
from mapper.models.network.voxels import Voxels, voxelise

Engine = Callable[[Sequence[Voxels]], object]


def load_plots(file: Path, kind: str) -> list[Voxels]:
    """The file holds each plot's points, in millimetres from its centre."""
    with np.load(file) as plots:
        samples = [take_sample(xyz_mm, 1.0, Footprint()) for xyz_mm in plots.values()]
    return [voxelise(s.points, 1.0, Footprint(), DESIGNS[kind]) for s in samples if s and not s.is_bare]


def ours(kind: str, device: str, *, plain: bool, batch_voxels: int | None = None) -> Engine:
    """Plain torch gets folded norms too, so that only the kernels differ."""
    kernels = PlainKernels() if plain else None
    if kernels and batch_voxels:
        kernels.batch_voxels = batch_voxels
    return Runner(seeded_network(DESIGNS[kind]), torch.device(device), kernels).run


def minkowski_engine(kind: str, batch: int) -> Engine:
    from peers import minkowski

    network = minkowski.Network(kind).eval().requires_grad_(False)
    network.load_state_dict(seeded_state(network))
    return lambda plots: [network.head(network.embed(plots[i : i + batch])) for i in range(0, len(plots), batch)]


def rate(engine: Engine, plots: Sequence[Voxels], warm_up: int, clock: Callable[[], float]) -> float:
    engine(plots[:warm_up])
    started = clock()
    engine(plots)
    return len(plots) / (clock() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plots", type=Path)
    parser.add_argument("kind", choices=DESIGNS)
    parser.add_argument("engine", choices=["mapper", "torch", "minkowski"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.engine == "minkowski":
        engines = [minkowski_engine(options.kind, batch) for batch in (1, 8)]
    else:
        engines = [ours(options.kind, "cpu", plain=options.engine == "torch")]
    plots = load_plots(options.plots, options.kind)
    print(max(rate(engine, plots, 2, time.process_time) for engine in engines))


if __name__ == "__main__":
    main()
