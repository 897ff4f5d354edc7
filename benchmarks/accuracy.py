"""Held-out accuracy on real plots, and calibration against the truth of simulated forests."""

import argparse
import csv
import os
import subprocess
from itertools import groupby
from pathlib import Path

import numpy as np
import rasterio
from process import MAPPER
from stands import cleared_stands, young_stands

import mapper
from mapper.models.kinds import REGRESSIONS

STANDS = ["agb_mg_ha", "basal_area_m2_ha", "stems_ha"]
HEIGHTS = ["h_*", "cover_*", "top_height_1m"]
# By table, the options of `mapper compare`.
REAL = {
    "plots/vercors/plots": {"target": [*STANDS, "volume_m3_ha"], "cv": "site"},
    "plots/amazon/plots": {"target": STANDS, "cv": "site"},
    "plots/eucalyptus/plots": {"target": ["volume_m3_ha", "basal_area_m2_ha"], "cv": "loo"},
    "plots/montmorency/plots": {"target": ["volume_m3_ha", *STANDS[1:]], "cv": "loo"},
    "tables/vercors_metrics": {"target": STANDS, "predictors": HEIGHTS},
    "tables/amazon_metrics": {"target": STANDS, "predictors": HEIGHTS},
    "tables/norway_nfi": {
        "target": "agb_mg_ha=biomass.ha",
        "predictors": "mean.canopy.ht",
        "columns": {"site": "domain.ID"},
    },
    "tables/grisons": {
        "target": "volume_m3_ha=tvol",
        "predictors": ["mean", "stddev", "max", "q75"],
        "columns": {"site": "smallarea"},
    },
    "tables/idaho": {"target": ["basal_area_m2_ha=Total_BA", "stems_ha=Total_TD"], "predictors": ["HT*", "CC*"]},
    "tables/montmorency": {
        "target": ["volume_m3_ha=merch_vol_ha", "basal_area_m2_ha=ba_ha", "stems_ha=sph_ha"],
        "predictors": "*z*",
    },
    "tables/denmark_nfi": {
        "target": ["agb_mg_ha=BMag_ha", "volume_m3_ha=V_ha"],
        "predictors": ["h_*", "IR_", "temp_diff_days"],
        "split": "split",
        "model": ["hbm", "mlr", "rf", "linear"],
    },
}
FITTED_PLOTS, TEST_PLOTS = 240, 600


def real_plots(work: Path, data: Path) -> None:
    """A row for each target: the default model, and then the others' R², RMSE and difference from it."""
    for name, options in REAL.items():
        options = {"model": ["hbm", "mlr", "rf"]} | options
        found = mapper.compare(data / f"{name}.csv", output=work / name, overwrite=True, **options)
        for target, (first, *others) in groupby(found.rows, lambda row: row["target"]):
            own = "{plots} | {r2:.3f} | {rmse:.1f} | {relative_bias:+.1%} | {coverage:.0%}".format(**first)
            other = "{model} {r2:.3f}, {rmse:.1f} ({rmse_difference_q05:+.1f} to {rmse_difference_q95:+.1f})"
            print(name, target, found.design, own, *(other.format(**row) for row in others), sep=" | ", flush=True)


def published_method(work: Path, data: Path) -> None:
    config = Path(__file__).parents[1] / "configs/bamboo-method.toml"
    options = ["--config", config, "-o", work / "published", "--overwrite"]
    subprocess.run([MAPPER, "compare", data / "plots/vercors/plots.csv", *options], check=True)


def shuffled_targets(work: Path, data: Path, kinds: list[str]) -> None:
    with (data / "plots/vercors/plots.csv").open() as file:
        rows = list(csv.DictReader(file))
    for seed in range(3):
        values = np.random.default_rng(seed).permutation([row["agb_mg_ha"] for row in rows])
        with (work / "shuffled.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            for row, value in zip(rows, values, strict=True):
                writer.writerow(row | {"agb_mg_ha": value, "laz": (data / "plots/vercors" / row["laz"]).resolve()})
        options = {"target": "agb_mg_ha", "model": kinds, "output": work / "shuffled", "overwrite": True}
        found = mapper.compare(work / "shuffled.csv", **options).rows
        print("R² on shuffled Vercors:", *(f"{row['model']} {row['r2']:.3f}" for row in found), flush=True)


def unlike_stands(work: Path, data: Path) -> None:
    model = work / "plots/vercors/plots/hbm"
    (work / "stands").mkdir(exist_ok=True)
    whole, changed = cleared_stands(data / "plots/vercors", model, work / "stands")
    for share, values in changed.items():
        left = values / whole
        print(f"{share:.0%} cleared leaves {left.mean():.1%} of the biomass, from {left.min():.1%} to {left.max():.1%}")
    print("Stands of 3 m, closed and with 10% cover, in Mg/ha:", young_stands(model, work / "stands"), flush=True)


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
    parser.add_argument("--shuffled", nargs="+", default=REGRESSIONS, help="kinds to fit on shuffled targets")
    options = parser.parse_args()
    if options.data:
        real_plots(options.work, options.data)
        unlike_stands(options.work, options.data)
        published_method(options.work, options.data)
        shuffled_targets(options.work, options.data, options.shuffled)
    else:
        print("No real data was given, so only simulated forests are scored.")
    coverage, error = np.array([simulated_forest(options.work / "forest", seed) for seed in range(options.forests)]).T
    print(f"\nSimulated, inside the 90% interval: mean {coverage.mean():.1%}, each {np.round(100 * coverage, 1)}")
    print(f"Simulated, error of the map's mean: mean {error.mean():+.1%}, each {np.round(100 * error, 1)}")


if __name__ == "__main__":
    main()
