"""How often the 90% intervals of totals hold a simulated truth. docs/benchmarks.md gives the method."""

import argparse
import os
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from landscapes import ZONES, Landscape, Stands
from threadpoolctl import threadpool_limits

import mapper

METHODS = {"fitted": "Correlation fitted", "given": "True correlation given", "added": "Cells' variances added"}


def trials(stands: Stands, kind: str, seed: int) -> list:
    with threadpool_limits(1):
        return list(Landscape(stands, seed, kind).trials())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--landscapes", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--model", default="hbm")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options, held = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        mapper.simulate(folder, density=4)
        mapper.metrics(Path(folder, "tiles"), output=Path(folder, "variables"), settings={"pulses_per_m2": 4})
        stands = Stands.of(Path(folder, "variables"))
    with ProcessPoolExecutor(options.workers) as pool:
        seeds = range(options.first_seed, options.first_seed + options.landscapes)
        for found in pool.map(partial(trials, stands, options.model), seeds):
            for quantity, sites, hectares, holds in found:
                held[quantity, sites, hectares].append([holds[method] for method in METHODS])
    print(f"{options.landscapes} simulated landscapes; zones of {', '.join(f'{ha:,}' for ha in ZONES)} ha\n")
    print("| Quantity | Sites |", " | ".join(METHODS.values()), "|\n|---|---|---|---|---|")
    for quantity, sites in sorted({key[:2] for key in held}, key=lambda key: (key[0] != "stock", key)):
        shares = np.array([np.mean(held[quantity, sites, hectares], axis=0) for hectares in ZONES]).T
        print(f"| {quantity} | {sites} |", " | ".join(", ".join(f"{s:.1%}" for s in own) for own in shares), "|")


if __name__ == "__main__":
    main()
