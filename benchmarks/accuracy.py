"""Held-out accuracy on real plots, and calibration against the truth of simulated forests."""

import argparse
import csv
import os
from pathlib import Path

import numpy as np
import rasterio

import mapper

REAL = {
    "vercors": ["agb_mg_ha", "volume_m3_ha", "stems_ha"],
    "amazon": ["agb_mg_ha"],
    "eucalyptus": ["volume_m3_ha"],
    "montmorency": ["volume_m3_ha"],
}
FITTED_PLOTS, TEST_PLOTS = 240, 600


def real_plots(work: Path, data: Path) -> None:
    print("| Plots | Target | Folds | R² | RMSE | Bias | Inside 90% interval |\n|" + "---|" * 7)
    for name, targets in REAL.items():
        summary = mapper.fit(data / "plots" / name / "plots.csv", target=targets, output=work / name, overwrite=True)
        for target, fitted in summary.targets.items():
            row = "{design} | {r2:.3f} | {rmse:.1f} | {bias:+.1f} | {coverage:.0%}".format(**fitted["validation"])
            print(f"| {name}, {fitted['plots']} | `{target}` | {row} |", flush=True)


def simulated_forest(work: Path, seed: int) -> tuple[float, float]:
    """For biomass: the share of unseen plots inside their intervals, and the relative error of the map's mean."""
    mapper.simulate(work, plots=FITTED_PLOTS + TEST_PLOTS, seed=seed, overwrite=True)
    header, *rows = (work / "plots.csv").read_text().splitlines()
    (work / "fit.csv").write_text("\n".join([header, *rows[:FITTED_PLOTS]]))
    (work / "test.csv").write_text("\n".join([header, *rows[FITTED_PLOTS:]]))
    tiles, model = work / "tiles", work / "model"
    mapper.fit(work / "fit.csv", target="agb_mg_ha", lidar=tiles, cv="none", output=model, overwrite=True)
    predicted = mapper.predict(work / "test.csv", model=model, lidar=tiles)
    truth = np.array([float(row["agb_mg_ha"]) for row in csv.DictReader([header, *rows[FITTED_PLOTS:]])])
    inside = (predicted["agb_mg_ha_q05"] <= truth) & (truth <= predicted["agb_mg_ha_q95"])
    mapped = mapper.map(tiles, model=model, output=work / "map", overwrite=True).totals.means["agb_mg_ha"]
    with rasterio.open(work / "truth/agb_mg_ha.tif") as raster:
        return inside.mean(), mapped / raster.read(1).mean() - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for outputs")
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="the real data")
    parser.add_argument("--forests", type=int, default=10)
    options = parser.parse_args()
    if options.data:
        real_plots(options.work, options.data)
    else:
        print("No real data was given, so only simulated forests are scored.")
    coverage, error = np.array([simulated_forest(options.work / "forest", seed) for seed in range(options.forests)]).T
    print(f"\nSimulated, inside the 90% interval: mean {coverage.mean():.1%}, each {np.round(100 * coverage, 1)}")
    print(f"Simulated, error of the map's mean: mean {error.mean():+.1%}, each {np.round(100 * error, 1)}")


if __name__ == "__main__":
    main()
