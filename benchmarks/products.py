"""The speed of remapping, totals and change on large simulated maps. docs/benchmarks.md gives the method."""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
import shapely
from landscapes import Stands, write_polygons
from process import MAPPER, measure
from results import record
from throughput import prepare

import mapper


def districts(count: int, side_m: float) -> dict[str, shapely.Geometry]:
    """They tile the map, with a vertex every 20 m."""
    points = shapely.multipoints(np.random.default_rng(0).random((count, 2)) * side_m)
    cells = shapely.intersection(shapely.get_parts(shapely.voronoi_polygons(points)), shapely.box(0, 0, side_m, side_m))
    return {str(number): cell for number, cell in enumerate(shapely.segmentize(cells, 20))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for outputs, of up to 25 GB")
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="else simulated")
    parser.add_argument("--cells", type=float, nargs="+", default=[1e6, 1e7])
    options = parser.parse_args()
    tiles, model = prepare(options.work, options.data)
    mapper.metrics(tiles[:2], model=model, cell=20, output=options.work / "stands", overwrite=True)
    stands = Stands.of(options.work / "stands")
    print("| Job | Million cells | Wall s | CPU s | Cells a CPU second | Peak MB |\n|---|---|---|---|---|---|")
    for cells in options.cells:
        side, folder = round(cells**0.5), options.work / "products"
        shutil.rmtree(folder, ignore_errors=True)
        numbers = np.random.default_rng(0).integers(len(stands.variables), size=(side, side))
        stands.write(folder / "variables", numbers, noise=0.01, workers=None)
        zones = write_polygons(folder / "zones.geojson", districts(1000, side * 20))
        commands = {
            "Remap, 1 worker": ["map", folder / "variables", "--model", model, "-o", folder / "a", "--workers=1"],
            "Remap": ["map", folder / "variables", "--model", model, "-o", folder / "b", "--seed=1"],
            "Totals of 1,000 zones": ["totals", folder / "a", "--zones", zones, "-o", folder / "totals.csv"],
            "Change": ["change", folder / "a", folder / "b", "-o", folder / "change"],
        }
        for name, command in commands.items():
            cost = measure([MAPPER, *command])
            record(f"{name}, {side**2 / 1e6:.0f} million cells", cost.cpu_s, "CPU s", {})
            figures = f"{cost.wall_s:.1f} | {cost.cpu_s:.1f} | {side**2 / cost.cpu_s:,.0f} | {cost.peak_mb:.0f}"
            print(f"| {name} | {side**2 / 1e6:.0f} | {figures} |", flush=True)
        print(f"| Report, in MB | {side**2 / 1e6:.0f} | {(folder / 'a/report.html').stat().st_size / 1e6:.1f} | | | |")
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
