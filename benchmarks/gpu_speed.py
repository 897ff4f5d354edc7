"""The Triton kernels beside plain torch on one GPU. Needs only torch, Triton, NumPy, numba and safetensors."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import triton
from inference import load_plots, ours, rate

from mapper.simulation.forest import grow_forest
from mapper.simulation.scan import scan_tile

SIDE_M, RADIUS_M, PULSES_M2 = 150, 15, 10
PLOTS = 64
# The plain path gets the best of these batch sizes.
PLAIN_BATCH_VOXELS = (120_000, 500_000)


def save_simulated_plots(file: Path) -> Path:
    rng = np.random.default_rng(0)
    xyz_m = scan_tile(grow_forest((SIDE_M, SIDE_M), rng), np.zeros(2), np.full(2, SIDE_M), PULSES_M2, rng).xyz_m
    centred_m = (xyz_m - (*centre, 0) for centre in rng.uniform(RADIUS_M, SIDE_M - RADIUS_M, (PLOTS, 2)))
    np.savez(file, *((1000 * m[np.hypot(m[:, 0], m[:, 1]) <= RADIUS_M]).astype(np.int32) for m in centred_m))
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plots", type=Path, help="the plots.npz of network_speed.py, else simulated")
    parser.add_argument("--cells", type=int, default=8192, help="the plots are repeated up to this many")
    parser.add_argument("--device", default="cuda", help="cpu only tries this script")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU.")
    name = torch.cuda.get_device_name() if options.device == "cuda" else "No GPU"
    print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}; {options.plots or 'simulated plots'}")
    print("\n| Network | Voxels a cell | Cells/s | Plain torch, cells/s | Ratio |\n|" + "---|" * 5)
    with tempfile.TemporaryDirectory() as folder:
        file = options.plots or save_simulated_plots(Path(folder) / "plots.npz")
        for kind in ("mamba", "msenet50", "msenet14"):
            plots = load_plots(file, kind)
            cells = [plots[i % len(plots)] for i in range(options.cells)]
            fast = rate(ours(kind, options.device, plain=False), cells, len(cells) // 8, time.perf_counter)
            plain = max(
                rate(engine, cells[: len(cells) // 16], len(cells) // 64, time.perf_counter)
                for engine in (ours(kind, options.device, plain=True, batch_voxels=most) for most in PLAIN_BATCH_VOXELS)
            )
            voxels = np.mean([len(plot.features) for plot in plots])
            print(f"| `{kind}` | {voxels:,.0f} | {fast:,.0f} | {plain:,.0f} | {fast / plain:.1f} |", flush=True)


if __name__ == "__main__":
    main()
