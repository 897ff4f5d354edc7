"""What bfloat16 and int8 would do to a network, and how near float32 is to its limit. See docs/benchmarks.md."""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path

import inference
import network_speed
import numpy as np
import pytest
import tiles
import torch
from networks import seeded_network
from results import record
from threadpoolctl import threadpool_limits

import mapper
from mapper.kernel import kernel
from mapper.models.network import runner
from mapper.models.network.designs import DESIGNS
from mapper.models.network.kernels.cpu import CpuKernels
from mapper.models.network.kernels.lanes import LANES, load, store

ROUNDINGS = {
    "float32": lambda x, dimensions: x,
    "bfloat16": lambda x, dimensions: x.bfloat16().float(),
    # The kindest scales: one for each voxel's inputs, and one for each output's weights.
    "int8": lambda x, dimensions: (x / (step := x.abs().amax(dimensions, keepdim=True) / 127 + 1e-30)).round() * step,
}


class Rounded(CpuKernels):
    """Rounds the inputs and weights of every convolution but the first, and counts their operations."""

    def __init__(self, rounding: Callable) -> None:
        self.rounding, self.flop = rounding, 0

    def pack(self, weight, bias):
        return super().pack(self.rounding(weight, (0, 1)) if weight.shape[1] > 4 else weight, bias)

    def convolve(self, x, filter, window, **options):
        self.flop += 2 * x.shape[1] * filter.outputs * (len(x) if window is None else int((window.table >= 0).sum()))
        return super().convolve(self.rounding(x, (1,)) if x.shape[1] > 4 else x, filter, window, **options)


def shifts(work: Path, plots: Path, lidar: Path | None) -> None:
    options = {"lidar": lidar, "target": "agb_mg_ha", "model": "mamba-small", "cv": 3, "overwrite": True}
    rmse = mapper.fit(plots, output=work / "network", **options).targets["agb_mg_ha"]["validation"]["rmse"]
    found = {}
    for name, rounding in ROUNDINGS.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner, "fastest_kernels", lambda _, rounding=rounding: Rounded(rounding))
            found[name] = mapper.predict(plots, model=work / "network", lidar=lidar)["agb_mg_ha"]
        moved = np.abs(found[name] - found["float32"]) / rmse
        print(
            f"{name}: predictions move by {np.sqrt(np.mean(moved**2)):.2%} of the RMSE, and at most {moved.max():.2%}"
        )


def best_gflop_s(multiply: Callable, dtype: torch.dtype) -> float:
    a, times_s = torch.ones(1536, 1536, dtype=dtype), []
    for _ in range(8):
        started = time.process_time()
        multiply(a, a)
        times_s.append(time.process_time() - started)
    return 2 * len(a) ** 3 / min(times_s) / 1e9


@kernel
def multiply_and_add(values: np.ndarray, steps: int) -> None:
    """In registers alone."""
    a, b, c = load(values, 0), load(values, LANES), load(values, 2 * LANES)
    d, e, f, w = load(values, 3 * LANES), load(values, 4 * LANES), load(values, 5 * LANES), load(values, 6 * LANES)
    for _ in range(steps):
        a, b, c, d, e, f = a + a * w, b + b * w, c + c * w, d + d * w, e + e * w, f + f * w
    store(values, 0, a + b + c + d + e + f)


def peak_gflop_s(steps: int = 10**8) -> float:
    values, times_s = np.zeros(7 * LANES, np.float32), []
    for _ in range(4):
        started = time.process_time()
        multiply_and_add(values, steps)
        times_s.append(time.process_time() - started)
    return 2 * 6 * LANES * steps / min(times_s) / 1e9


def limits(work: Path, patch_m: np.ndarray) -> None:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        dense = max(best_gflop_s(m, torch.float32) for m in (torch.mm, lambda a, b: a.numpy() @ b.numpy()))
    print(f"The float32 limit: {(limit := peak_gflop_s()):.0f} GFLOP/s")
    others = best_gflop_s(torch.mm, torch.bfloat16), best_gflop_s(torch._int_mm, torch.int8)
    print(f"Dense products, G operations/s: float32 {dense:.0f}, bfloat16 {others[0]:.0f}, int8 {others[1]:.0f}")
    centres_m = np.random.default_rng(0).uniform(
        patch_m[:, :2].min(axis=0) + 15, patch_m[:, :2].max(axis=0) - 15, (32, 2)
    )
    file = network_speed.save_plots(work / "plots.npz", patch_m, centres_m)
    for kind in network_speed.KINDS:
        plots, counted = inference.load_plots(file, kind), Rounded(ROUNDINGS["float32"])
        runner.Runner(seeded_network(DESIGNS[kind]), torch.device("cpu"), counted).run(plots)
        gflop, rate = (
            counted.flop / len(plots) / 1e9,
            inference.rate(inference.ours(kind, "cpu", plain=False), plots, 2, time.process_time),
        )
        record(f"Run {kind}", 1000 / rate, "CPU ms a plot", {"float32 limit": 1000 * gflop / limit})
        print(f"{kind}: {gflop:.1f} GFLOP a plot, {rate:.1f} plots/s, {gflop * rate / limit:.0%} of the float32 limit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for outputs")
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="else simulated")
    parser.add_argument("--only", choices=["shifts", "limits"])
    options = parser.parse_args()
    work, data = options.work, options.data
    sources, corner_m = tiles.patch_sources(work, data)
    if options.only != "limits":
        shifts(work, *((data / "plots/vercors/plots.csv", None) if data else (work / "forest/plots.csv", sources)))
    if options.only != "shifts":
        limits(work, tiles.load_patch(sources, corner_m).xyz)


if __name__ == "__main__":
    main()
