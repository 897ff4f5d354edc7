"""The cost of other layouts, of unclassified clouds and of large archives. docs/benchmarks.md gives the method."""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import layouts
import numpy as np
from cleaning_scores import GROUND_TILES, ground_differences, measured_plots, roof_share
from process import MAPPER, Cost, measure, median
from results import record
from throughput import PEERS, SIDE, prepare

import mapper
from mapper.cells.variables import COLUMN

_CATALOG = """
import sys
from mapper.api.lidar_options import LidarOptions
LidarOptions.of(None, "raw", None).catalog(sys.argv[1:], None)
"""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for tiles and outputs")
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="real data, else simulated")
    parser.add_argument("--rscript", help="command of an R that has lidR and terra")
    parser.add_argument("--repeats", type=int, default=3)
    sections = ["layouts", "peers", "memory", "catalog", "ground"]
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    return parser.parse_args()


def run_mapper(work: Path, lidar: list[Path], *options: str) -> Cost:
    shutil.rmtree(work / "map", ignore_errors=True)
    return measure([MAPPER, "map", *lidar, "--model", work / "model", "--cell", "20", "-o", work / "map", *options])


def compare_layouts(work: Path, tiles: list[Path], repeats: int) -> None:
    inputs = {
        "Plain tiles": (tiles, {}),
        "Flight lines": ([layouts.flight_lines(work / "lines", tiles)], {}),
        "Reprojected": (tiles, {"crs": "EPSG:32611"}),
        "Unclassified": ([layouts.unclassified(work / "unclassified", tiles)], {}),
    }
    if shutil.which("pdal"):
        inputs["COPC"] = [layouts.copc(work / "copc", tiles)], {}
    runs = defaultdict(list)
    for _ in range(1 + repeats):  # the first fills numba's cache
        for name, (lidar, options) in inputs.items():
            runs[name].append(run_mapper(work, lidar, "--workers=1", *(f"--{k}={v}" for k, v in options.items())))
    costs = {name: median(run[1:]) for name, run in runs.items()}
    print("\n| Input | CPU s | Over plain tiles | Peak MB | `inspect`'s CPU s | `inspect`'s MB |\n|" + "---|" * 6)
    for name, (lidar, options) in inputs.items():
        cost, plan = costs[name], mapper.inspect(lidar, workers=1, **options)["plan"]
        record(f"Map: {name}", cost.cpu_s, "CPU s", {"plain tiles": costs["Plain tiles"].cpu_s})
        print(
            f"| {name} | {cost.cpu_s:.1f} | {cost.cpu_s / costs['Plain tiles'].cpu_s:.2f} | {cost.peak_mb:.0f} "
            f"| {plan['cpu_s']} | {plan['worker_memory_mb']} |"
        )


def compare_peers(work: Path, tiles: list[Path], rscript: str | None) -> None:
    folder = layouts.unclassified(work / "unclassified", tiles)
    four = [folder / tiles[i].name for i in (0, 1, SIDE, SIDE + 1)]
    peers = {
        "PDAL": shutil.which("pdal") and [sys.executable, PEERS / "pdal_smrf.py", work / "peer"],
        "lidR": rscript and [*shlex.split(rscript), PEERS / "lidr.R", "--classify", work / "peer.tif"],
    }
    run_mapper(work, four)
    own = run_mapper(work, four, "--workers=1")
    print(f"\nFour unclassified tiles: mapper {own.cpu_s:.1f} CPU s")
    costs = {name: measure([*command, *four]) if command else None for name, command in peers.items()}
    record("Map, finding the ground", own.cpu_s, "CPU s", {name: cost and cost.cpu_s for name, cost in costs.items()})
    for name, cost in costs.items():
        print(f"{name}: {f'{cost.cpu_s:.1f} CPU s, {cost.cpu_s / own.cpu_s:.1f} times as long' if cost else 'missing'}")


def measure_memory(work: Path, tiles: list[Path]) -> None:
    dense = layouts.dense(work / "dense", tiles)
    inputs = {
        "1,000 points/m²": ([dense], []),
        "The same, finding the ground": ([dense], ["--delivery", "ground=classify"]),
        "One file of 500 million points": ([layouts.one_file(work / "huge", tiles, SIDE, 500_000_000)], []),
    }
    print("\n| Input, 2 workers | Wall s | CPU s | Peak MB |\n|" + "---|" * 4)
    for name, (lidar, options) in inputs.items():
        cost = run_mapper(work, lidar, "--workers=2", *options)
        print(f"| {name} | {cost.wall_s:.0f} | {cost.cpu_s:.0f} | {cost.peak_mb:.0f} |", flush=True)


def time_catalog(work: Path, tiles: list[Path]) -> None:
    folder = layouts.small_files(work / "small", tiles[0], 100_000)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MAPPER_CACHE"] = cache
        first, second = (measure([sys.executable, "-c", _CATALOG, folder]) for _ in range(2))
        whole = measure([MAPPER, "inspect", folder])
    print(f"\n100,000 headers: {first.wall_s:.1f} s, and {second.wall_s:.1f} s the second time")
    print(f"mapper inspect after that, with its plan: {whole.wall_s:.1f} s in {whole.peak_mb:.0f} MB")


def score_ground(work: Path, data: Path) -> None:
    differences = {name: ground_differences(data / "tiles" / name, work / name) for name in GROUND_TILES}
    differences["All four"] = np.concatenate(list(differences.values()))
    shares = {}
    for name in ("amazon", "vercors", "eucalyptus", "montmorency"):
        own, found = (measured_plots(data / "plots" / name, ground=ground) for ground in ("auto", "classify"))
        differences[f"{name} plots"] = np.abs(found.variables - own.variables)[:, COLUMN["H95"]]
        shares[name] = f"{roof_share(own):.3%}"
    print("\n| Data | Cells or plots | `H95` within 0.3 m | Within 0.5 m |\n|" + "---|" * 4)
    for name, own in differences.items():
        print(f"| {name} | {len(own):,} | {np.mean(own <= 0.3):.1%} | {np.mean(own <= 0.5):.1%} |")
    print(f"Canopy points taken for roofs: {shares}")


def main() -> None:
    options = parse_options()
    tiles, _ = prepare(options.work, options.data)
    sections = {
        "layouts": lambda: compare_layouts(options.work, tiles, options.repeats),
        "peers": lambda: compare_peers(options.work, tiles, options.rscript),
        "memory": lambda: measure_memory(options.work, tiles),
        "catalog": lambda: time_catalog(options.work, tiles),
        "ground": lambda: (
            score_ground(options.work, options.data) if options.data else print("Ground needs real data.")
        ),
    }
    for name in options.only:
        sections[name]()


if __name__ == "__main__":
    main()
