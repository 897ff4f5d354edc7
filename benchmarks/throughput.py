"""`mapper map` beside lidR, lasR and the LAZ decoder, in one run. docs/benchmarks.md gives the method."""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import laspy
import tiles
from process import MAPPER, Cost, measure, median
from results import FLOOR, record

import mapper

PEERS = Path(__file__).parent / "peers"
SIDE = 4
LARGE_REPEATS = 10
PEER_TRIES = 3


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for tiles and outputs")
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="the real data, else simulated"
    )
    parser.add_argument("--rscript", default="Rscript", help="command of an R that has lidR and terra")
    parser.add_argument("--lasr-python", default=sys.executable, help="command of a Python that has pylasr")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--large", action="store_true", help="also map 600 million points (3 GB of tiles)")
    parser.add_argument("--only", nargs="+", default=[""], help="for inputs.py: words in the names of its inputs")
    return parser.parse_args()


def prepare(work: Path, data: Path | None) -> tuple[list[Path], Path]:
    """The tiles and a model."""
    sources, corner_m = tiles.patch_sources(work, data)
    plots, lidar = (data / "plots/vercors/plots.csv", None) if data else (work / "forest/plots.csv", sources)
    mapper.fit(plots, target="agb_mg_ha", lidar=lidar, cv="none", output=work / "model", overwrite=True)
    return tiles.write_mosaic(work / "tiles", tiles.load_patch(sources, corner_m), SIDE), work / "model"


def installed_peers(options: argparse.Namespace) -> dict[str, list[str]]:
    candidates = {
        "lidR": (shlex.split(options.rscript), ["-e", "library(lidR)"], "lidr.R"),
        "lasR": (shlex.split(options.lasr_python), ["-c", "import pylasr"], "lasr.py"),
    }
    peers = {}
    for name, (program, probe, script) in candidates.items():
        if shutil.which(program[0]) and not subprocess.run(program + probe, capture_output=True).returncode:
            peers[name] = [*program, str(PEERS / script), str(options.work / "peer.tif")]
        else:
            print(f"{name} is not installed, and is missing from the results.")
    return peers


def measure_peer(command: list) -> Cost | None:
    """lasR crashes now and then, and on some inputs always."""
    for _ in range(PEER_TRIES):
        try:
            return measure(command)
        except RuntimeError as error:
            print(f"A peer failed: {error}", file=sys.stderr)
    return None


def count_points(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with laspy.open(path) as reader:
            total += reader.header.point_count
    return total


def decode(paths: list[Path]) -> Cost:
    """One chunk at a time, which is the cheapest way on one core."""
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    for path in paths:
        with laspy.open(path, laz_backend=laspy.LazBackend.LazrsParallel) as reader:
            for _ in reader.chunk_iterator(50_000):
                pass
    return Cost(time.perf_counter() - wall_s, time.process_time() - cpu_s, float("nan"))


def main() -> None:
    options = parse_options()
    everything, model = prepare(options.work, options.data)
    inputs = {
        "1 tile": everything[:1],
        "4 tiles": [everything[i] for i in (0, 1, SIDE, SIDE + 1)],
        "16 tiles": everything,
    }
    peers, output = installed_peers(options), options.work / "map"
    decoded = {}

    def run_mapper(size: str, workers: int) -> Cost:
        shutil.rmtree(output, ignore_errors=True)
        cost = measure(
            [MAPPER, "map", *inputs[size], "--model", model, "--cell", "20", "-o", output, "--workers", str(workers)]
        )
        decoded[size] = json.loads((output / "run.json").read_text())["last_run"]["points_decoded"]
        return cost

    run_mapper("4 tiles", 1)  # fills numba's cache
    if "lasR" in peers and not everything[-1].with_suffix(".lax").exists():
        measure([*peers["lasR"], *everything, "--index"])

    runs = defaultdict(list)
    for _ in range(options.repeats):  # in turns, so that a change in the machine's speed meets every tool
        runs["lazrs alone", "16 tiles"].append(decode(everything))
        for size in inputs:
            runs["mapper", size].append(run_mapper(size, 1))
            if size != "1 tile":
                runs["mapper, 2 workers", size].append(run_mapper(size, 2))
            if size != "4 tiles":
                for name, command in peers.items():
                    if cost := measure_peer([*command, *inputs[size]]):
                        runs[name, size].append(cost)
    if options.large:
        inputs["160 tiles"] = tiles.repeat_eastward(options.work / "large", everything, SIDE, LARGE_REPEATS)
        runs["mapper, 2 workers", "160 tiles"].append(run_mapper("160 tiles", 2))
    costs = {key: median(run) for key, run in runs.items()}
    finished = [name for name in peers if {(name, "1 tile"), (name, "16 tiles")} <= costs.keys()]
    report(costs, {size: count_points(paths) for size, paths in inputs.items()}, decoded, finished)


def report(
    costs: dict[tuple[str, str], Cost], points: dict[str, int], decoded: dict[str, int], peers: list[str]
) -> None:
    print("\n| Tool | Input | Million points | Wall s | CPU s | Million points per CPU s | Peak MB |\n|" + "---|" * 7)
    for (tool, size), cost in sorted(costs.items(), key=lambda item: (points[item[0][1]], item[0][0])):
        millions = points[size] / 1e6
        cells = (
            f"{millions:.1f}",
            f"{cost.wall_s:.1f}",
            f"{cost.cpu_s:.1f}",
            f"{millions / cost.cpu_s:.2f}",
            f"{cost.peak_mb:.0f}",
        )
        print(f"| {tool} | {size} | {' | '.join(cells)} |")

    def added(tool: str, measure_name: str) -> float:
        """Seconds for each further point, which leaves start-up out."""
        large, small = (getattr(costs[tool, size], measure_name) for size in ("16 tiles", "4 tiles"))
        return (large - small) / (points["16 tiles"] - points["4 tiles"])

    for size in ("1 tile", "16 tiles"):
        beside = {name: costs[name, size].cpu_s if (name, size) in costs else None for name in ("lidR", "lasR")}
        floor = {FLOOR: costs["lazrs alone", size].cpu_s} if size == "16 tiles" else {}
        record(f"Map {size}", costs["mapper", size].cpu_s, "CPU s", beside | floor)
    decode_s = costs["lazrs alone", "16 tiles"].cpu_s / points["16 tiles"]
    print()
    for peer in peers:
        one, two = (costs[peer, "16 tiles"].cpu_s / costs[t, "16 tiles"].cpu_s for t in ("mapper", "mapper, 2 workers"))
        single = costs[peer, "1 tile"].wall_s / costs["mapper", "1 tile"].wall_s
        print(
            f"Times {peer}: {one:.2f} per CPU second, {two:.2f} with 2 workers; {single:.2f} on one tile, by the clock"
        )
    for tool in ("mapper", "mapper, 2 workers"):
        cost_s = added(tool, "cpu_s")
        print(f"Added point, {tool}: {cost_s * 1e9:.0f} ns, {cost_s / decode_s:.2f} times lazrs's {decode_s * 1e9:.0f}")
    print(f"2 workers over 1, after start-up: {added('mapper', 'wall_s') / added('mapper, 2 workers', 'wall_s'):.2f}")
    print(f"Points decoded per point stored: {max(decoded[size] / points[size] for size in decoded):.2f}")
    print(f"mapper --help: {statistics.median(measure([MAPPER, '--help']).wall_s for _ in range(9)):.2f} s")


if __name__ == "__main__":
    main()
