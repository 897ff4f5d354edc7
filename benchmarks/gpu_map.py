"""The whole of `mapper map` with the full network on a GPU, fed by one core and by all. Several need dask-cuda."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import rasterio
import tiles
import torch
from networks import foreign_state
from process import measure

import mapper

SIDE = 2
COMPARED_M = 135


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for tiles and outputs")
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="the real data")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, len(os.sched_getaffinity(0)) - 1])
    parser.add_argument("--km2", type=int, default=4, help="for each worker")
    options = parser.parse_args()
    work = options.work
    mosaic = tiles.write_mosaic(work / "tiles", tiles.load_patch(*tiles.patch_sources(work, options.data)), SIDE)
    torch.save(foreign_state("mamba"), work / "weights.pt")
    mapper.import_checkpoint(work / "weights.pt", output=work / "model", overwrite=True)

    def run(*arguments: object) -> tuple[float, float, np.ndarray]:
        command = [sys.executable, "-m", "mapper", "map", "--model", work / "model", "-o", work / "map", "--overwrite"]
        cost = measure([*command, *map(str, arguments)])
        with rasterio.open(work / "map/cog/agb_mg_ha.tif") as raster:
            return cost.wall_s, cost.peak_mb, raster.read(1)

    # These also fill the caches of numba and Triton.
    corner = mosaic[0], "--bounds", *tiles.ORIGIN_M, *np.add(tiles.ORIGIN_M, COMPARED_M)
    on_cpu, on_gpu = (run(*corner, "--device", device)[2] for device in ("cpu", "cuda"))
    shift = np.nanmax(np.abs(on_gpu - on_cpu)) / np.nanmax(on_cpu)
    print(f"{torch.cuda.get_device_name()}: at most {shift:.2%} of the largest value from the map of the CPU")
    print("\n| CPU workers | km² | Cells | Wall s | Cells/s | Peak MB |\n|" + "---|" * 6)
    for workers in options.workers:
        km2 = options.km2 * workers
        wall_s, peak_mb, agb = run(
            *tiles.repeat_eastward(work / "row", mosaic, SIDE, km2), "--device", "cuda", "--workers", workers
        )
        cells = np.isfinite(agb).sum()
        print(f"| {workers} | {km2} | {cells:,} | {wall_s:.1f} | {cells / wall_s:,.0f} | {peak_mb:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
