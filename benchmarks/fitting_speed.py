"""The time that `mapper fit` takes: beside brms on the published hierarchical model, and from LAZ to report."""

import argparse
import csv
import json
import os
from pathlib import Path

import numpy as np
from process import MAPPER, measure
from results import record

import mapper
from mapper.api.lidar_options import LidarOptions
from mapper.api.plot_source import PlotSource
from mapper.cells.variables import COLUMN
from mapper.field.table import Reading
from mapper.settings import Settings

# The plots at each site, and the variables for biomass, of Liu, Li, Li and Lu (2026).
SITE_SIZES = (13, 12, 12, 7, 6)
FIXED, VARYING = ["Diss5", "Std0"], ["CC", "Mean6", "Hom0"]
SAMPLER = ["chains=4", "iterations=10000", "warmup=1000", "thin=4"]
MANY_PLOTS = 6000


def write_fifty_plots(plots: Path, table: Path) -> None:
    source = PlotSource(plots, Reading(), None, LidarOptions.of(None, "raw", None), None, None)
    data, _ = source.scan(source.read({"agb": "agb_mg_ha"}), Settings(), variables=True)
    sites = data.grouping.sites
    largest = np.argsort(-np.bincount(sites), kind="stable")
    rows = np.concatenate([np.flatnonzero(sites == largest[i])[:size] for i, size in enumerate(SITE_SIZES)])
    variables = data.measured.variables[:, [COLUMN[name] for name in FIXED + VARYING]]
    values = np.column_stack([sites, data.values["agb"], variables])[rows]
    np.savetxt(table, values, "%.7g", ",", header=",".join(["site", "y", *FIXED, *VARYING]), comments="")


def beside_brms(work: Path, plots: Path, rscript: str | None) -> None:
    table, fixed, varying = work / "fifty.csv", ",".join(FIXED), ",".join(VARYING)
    write_fifty_plots(plots, table)
    command = [MAPPER, "fit", table, "--target", "agb=y", "--predictors", *FIXED, *VARYING, "--model", "hbm-stepwise"]
    command += ["--fixed", f"agb={fixed}", "--varying", f"agb={varying}", "--cv", "loo", "-o", work / "fifty"]
    ours = measure([*command, *(f"--sampler={setting}" for setting in SAMPLER), "--overwrite"])
    ess = json.loads((work / "fifty/model.json").read_text())["fit"]["agb"]["convergence"]["ess"]
    print(f"mapper: {ours.wall_s:.1f} s, {ours.cpu_s:.1f} CPU s, effective sample size {ess:.0f}", flush=True)
    theirs = None
    if rscript:
        script, count = Path(__file__).with_name("peers") / "brms.R", str(sum(SITE_SIZES))
        theirs = measure([rscript, script, table, fixed, varying, count, str(os.cpu_count()), work / "brms.json"])
        brms = json.loads((work / "brms.json").read_text())
        print(f"brms: {theirs.wall_s:.1f} s, {theirs.cpu_s:.1f} CPU s, effective sample size {brms['ess']:.0f}")
        print(f"At equal effective sample size, {theirs.wall_s / ours.wall_s * ess / brms['ess']:.1f} times as fast")
        with (work / "fifty/held_out.csv").open() as file:
            predicted = np.array([float(row["predicted"]) for row in csv.DictReader(file)])
        gaps = np.abs(predicted / [fold["predicted"] for fold in brms["folds"]] - 1)
        print(f"Held-out predictions differ by a median {np.median(gaps):.1%}, and at most {gaps.max():.1%}")
    record("Fit the published HBM", ours.wall_s, "s", {"brms": theirs and theirs.wall_s})


def default_fit(title: str, table: Path, output: Path, *options: str | Path) -> None:
    cost = measure([MAPPER, "fit", table, "--target", "agb_mg_ha", *options, "-o", output, "--overwrite"])
    print(f"{title}: {cost.wall_s:.1f} s, {cost.cpu_s:.1f} CPU s, peak {cost.peak_mb:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for outputs")
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="the real data")
    parser.add_argument("--rscript", help="Rscript of an environment with lme4, brms and jsonlite")
    options = parser.parse_args()
    forest = options.work / "forest"
    if not (forest / "truth").exists():
        mapper.simulate(forest, size=(3000, 2000), plots=MANY_PLOTS, overwrite=True)
    default_fit(
        f"{MANY_PLOTS} simulated plots", forest / "plots.csv", options.work / "many", "--lidar", forest / "tiles"
    )
    if options.data:
        plots = options.data / "plots/amazon/plots.csv"
        default_fit("Amazon", plots, options.work / "amazon")
        beside_brms(options.work, plots, options.rscript)


if __name__ == "__main__":
    main()
