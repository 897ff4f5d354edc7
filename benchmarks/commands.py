"""Every command, typed and from Python, on a simulated survey and on one ten times as large."""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
import torch
from networks import foreign_state
from process import MAPPER, measure
from results import record

import mapper

SIZES = {"small": ((600, 400), 100), "large": ((2000, 1200), 1000)}
TARGET = "agb_mg_ha"


def jobs(work: Path, size: tuple[int, int], plots: int) -> dict[str, tuple[str, list, dict]]:
    """By name: the command, its arguments, and its options. Each needs only those before it."""
    forest, model, product = work / "forest", work / "model", work / "map"
    tiles, table, checkpoint = forest / "tiles", forest / "plots.csv", work / "weights.pt"
    rng, trees = np.random.default_rng(0), work / "trees.csv"
    rows = np.column_stack([rng.integers(plots * 10, size=plots * 300), rng.uniform(10, 60, plots * 300)])
    np.savetxt(trees, rows, "%d,%.1f,20", header="plot_id,dbh_cm,height_m", comments="")
    torch.save(foreign_state("msenet14" if plots < 1000 else "mamba"), checkpoint)
    mapper.simulate(work / "other", size=size, plots=plots, density=4, seed=7, overwrite=True)
    other = {"model": model, "lidar": work / "other/tiles"}
    return {
        "simulate": ("simulate", [forest], {"size": size, "plots": plots, "density": 4, "seed": 6}),
        "inspect": ("inspect", [tiles], {}),
        "plots": (
            "plots",
            [trees],
            {"equation": "0.05*dbh_cm**2*height_m", "fill": {"radius_m": 15}, "output": work / "p.csv"},
        ),
        "fit": ("fit", [table], {"target": TARGET, "lidar": tiles, "output": model}),
        "compare": ("compare", [table], {"target": TARGET, "lidar": tiles, "output": work / "comparison"}),
        "predict": ("predict", [work / "other/plots.csv"], other | {"output": work / "predicted.csv"}),
        "validate": ("validate", [work / "other/plots.csv"], other | {"output": work / "validation"}),
        "import-checkpoint": ("import-checkpoint", [checkpoint], {"output": work / "imported"}),
        "metrics": ("metrics", [tiles], {"model": model, "output": work / "variables"}),
        "map": ("map", [tiles], {"model": model, "output": product}),
        "map, from variables": ("map", [work / "variables"], {"model": model, "seed": 1, "output": work / "again"}),
        "status": ("status", [product], {}),
        "totals": ("totals", [product], {"zones": forest / "sites.geojson", "output": work / "totals.csv"}),
        "change": ("change", [product, work / "again"], {"output": work / "change"}),
    }


def typed(value: object) -> list[str]:
    if isinstance(value, dict):
        return [f"{name}={entry}" for name, entry in value.items()]
    return [*map(str, value if isinstance(value, tuple) else [value])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for inputs and outputs")
    work, cells = parser.parse_args().work / "commands", {}
    for size, (extent_m, plots) in SIZES.items():
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(parents=True)
        for name, (command, arguments, options) in jobs(work, extent_m, plots).items():
            words = [word for key, value in options.items() for word in (f"--{key}", *typed(value))]
            cost = measure([MAPPER, command, *arguments, *words])
            function, started = getattr(mapper, command.replace("-", "_")), time.perf_counter()
            function(*arguments, **options, overwrite=True)
            python_s = time.perf_counter() - started
            record(f"`{name}`, {size}", cost.wall_s, "s", {"from Python": python_s})
            cells.setdefault(name, []).append(f"{cost.wall_s:.1f} | {python_s:.1f} | {cost.peak_mb:.0f}")
    print("| Command | Small: typed, s | Python, s | MB | Large: typed, s | Python, s | MB |\n" + "|---" * 7 + "|")
    for name, own in cells.items():
        print(f"| `{name}` | {' | '.join(own)} |")


if __name__ == "__main__":
    main()
