"""The networks on a CPU beside MinkowskiEngine and plain torch, in one run. docs/benchmarks.md gives the method."""

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import laspy
import numpy as np
import tiles
import torch
from networks import foreign_state
from process import MAPPER, measure
from results import record
from scipy.spatial import KDTree

import mapper

HERE = Path(__file__).parent
KINDS = ("msenet14", "msenet50", "mamba")
RADIUS_M, CELL_M = 15, 27
PLOTS = 32
# Every library that picks its own instructions is held to AVX2.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for tiles and outputs")
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="the real data")
    parser.add_argument("--minkowski-python", help="command of a Python that has MinkowskiEngine and mamba-ssm")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--only", choices=["plots", "map"])
    return parser.parse_args()


def save_plots(file: Path, xyz_m: np.ndarray, centres_m: np.ndarray) -> Path:
    near = KDTree(xyz_m[:, :2], balanced_tree=False).query_ball_point(centres_m, RADIUS_M)
    cut_m = (xyz_m[rows] - (*centre, 0) for rows, centre in zip(near, centres_m, strict=True))
    np.savez(file, *(np.rint(points * 1000).astype(np.int32) for points in cut_m))
    return file


def plots_per_cpu_s(python: list[str], plots: Path, kind: str, engine: str, changes: dict[str, str]) -> float:
    paths = os.pathsep.join(str(folder) for folder in (HERE.parent, HERE.parent / "tests"))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | changes
    command = [*python, "-W", "ignore", HERE / "inference.py", plots, kind, engine]
    return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def compare_engines(options: argparse.Namespace, patch: laspy.LasData) -> None:
    low, high = patch.xyz[:, :2].min(axis=0) + RADIUS_M, patch.xyz[:, :2].max(axis=0) - RADIUS_M
    plots = save_plots(options.work / "plots.npz", patch.xyz, np.random.default_rng(0).uniform(low, high, (PLOTS, 2)))
    engines = {
        "mapper": ([sys.executable], "mapper", {}),
        "plain torch": ([sys.executable], "torch", {}),
        "mapper, AVX2": ([sys.executable], "mapper", AVX2),
        "plain torch, AVX2": ([sys.executable], "torch", AVX2),
    }
    if options.minkowski_python:
        # An OpenBLAS that is older than the CPU would not use AVX-512 by itself.
        best = {"OPENBLAS_CORETYPE": "SKYLAKEX"} if torch.backends.cpu.get_cpu_capability() == "AVX512" else {}
        engines["MinkowskiEngine"] = (shlex.split(options.minkowski_python), "minkowski", best)
    else:
        print("No --minkowski-python was given, so MinkowskiEngine is missing from the results.")
    print(f"\n| Plots per CPU second | {' | '.join(engines)} | mapper over the last |\n|" + "---|" * (len(engines) + 2))
    for kind in options.kinds:
        runs = defaultdict(list)
        for _ in range(options.repeats):  # in turns, so that a change in the machine's speed meets every engine
            for name, (python, engine, changes) in engines.items():
                runs[name].append(plots_per_cpu_s(python, plots, kind, engine, changes))
        rates = [statistics.median(run) for run in runs.values()]
        costs_ms = {"MinkowskiEngine": None} | {name: 1000 / rate for name, rate in zip(runs, rates, strict=True)}
        record(
            f"Run {kind}",
            costs_ms["mapper"],
            "CPU ms a plot",
            {n: costs_ms[n] for n in ("MinkowskiEngine", "plain torch")},
        )
        print(f"| `{kind}` | {' | '.join(f'{rate:.3g}' for rate in rates)} | {rates[0] / rates[-1]:.2f} |", flush=True)


def compare_maps(work: Path, patch: laspy.LasData, kinds: list[str]) -> None:
    """The network alone runs on every footprint of the map."""
    files = tiles.write_mosaic(work / "tiles", patch, 2)
    xyz_m = np.concatenate([laspy.read(file).xyz for file in files])
    cells = np.unique(np.floor(xyz_m[::50, :2] / CELL_M), axis=0)
    plots = save_plots(work / "cells.npz", xyz_m, (cells + 0.5) * CELL_M)
    print(f"\n| {len(cells)} cells per CPU second | Network alone | `mapper map` | Share | Peak MB |\n|" + "---|" * 5)
    for kind in kinds:
        torch.save(foreign_state(kind), work / "weights.pt")
        mapper.import_checkpoint(work / "weights.pt", output=work / "model", overwrite=True)
        command = [MAPPER, "map", "--model", work / "model", "--device", "cpu", "--workers", "1", "-o", work / "map"]
        for chosen in ([files[0], "--bounds", *map(str, [*tiles.ORIGIN_M, *np.add(tiles.ORIGIN_M, 60)])], files):
            shutil.rmtree(work / "map", ignore_errors=True)
            cost = measure([*command, *chosen])  # the first fills numba's cache
        alone, mapped = plots_per_cpu_s([sys.executable], plots, kind, "mapper", {}), len(cells) / cost.cpu_s
        print(f"| `{kind}` | {alone:.3g} | {mapped:.3g} | {mapped / alone:.0%} | {cost.peak_mb:.0f} |", flush=True)


def main() -> None:
    options = parse_options()
    patch = tiles.load_patch(*tiles.patch_sources(options.work, options.data))
    options.work.mkdir(parents=True, exist_ok=True)
    if options.only != "map":
        compare_engines(options, patch)
    if options.only != "plots":
        compare_maps(options.work, patch, options.kinds)


if __name__ == "__main__":
    main()
