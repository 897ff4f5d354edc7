"""Seeded faults at random moments of real runs. A trial that gives a wrong product stops the script."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from faults import FAULTS, obstacle, trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=100)
    options = parser.parse_args()
    for fault in filter(obstacle, FAULTS):
        print(f"Not tried: {fault}, since {obstacle(fault)}.")
    faults, results = [fault for fault in FAULTS if not obstacle(fault)], defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, trials(Path(folder)) as bench:
        for seed in range(options.first_seed, options.first_seed + options.trials):
            fault = faults[seed % len(faults)]
            results[fault].append(bench.run(fault, seed))
            print(f"Seed {seed}, {fault}: exit status and parts stored twice {results[fault][-1]}", flush=True)
    print("\n| Fault | Trials | Runs that it stopped | Most parts stored twice |\n|---|---|---|---|")
    for fault in faults:
        statuses, twice = zip(*results[fault], strict=True) if results[fault] else ((), [0])
        print(f"| {fault} | {len(statuses)} | {sum(map(bool, statuses))} | {max(twice)} |")


if __name__ == "__main__":
    main()
