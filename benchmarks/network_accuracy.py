"""mamba-small on real plots, and on simulated ones beside a linear model and its own ablations."""

import argparse
import os
from pathlib import Path

import numpy as np

import mapper
from mapper.cells.variables import MOMENTS, REGULAR
from mapper.simulation.forest import SITES

TARGETS = ["agb_mg_ha", "volume_m3_ha"]
REAL = {"vercors": TARGETS, "amazon": TARGETS[:1]}
SIMULATED_PLOTS, SIMULATED_M = 3000, (2400, 1500)
# Two periods of the cosine schedule.
SCHEDULE = {"epochs": 12, "first_period": 4}
VARIANTS = {
    "mamba-small": {},
    "without the Mamba gates": {"mamba_gates": False},
    "without the fusion layer": {"fusion": False},
    "without both": {"mamba_gates": False, "fusion": False},
}


def real_plots(work: Path, data: Path, seeds: range) -> None:
    print("| Plots | Target | Seed | R² | RMSE | Bias | Inside 90% interval |\n|" + "---|" * 7)
    for name, targets in REAL.items():
        table = data / "plots" / name / "plots.csv"
        for seed in seeds:
            summary = mapper.fit(
                table, target=targets, model="mamba-small", seed=seed, output=work / name, overwrite=True
            )
            for target, fitted in summary.targets.items():
                row = "{r2:.3f} | {rmse:.1f} | {bias:+.1f} | {coverage:.0%}".format(**fitted["validation"])
                print(f"| {name}, {fitted['plots']} | `{target}` | {seed} | {row} |", flush=True)


def linear_rmse(fitting: Path, test: Path, lidar: Path, names: tuple[str, ...]) -> list[float]:
    model = fitting.with_name("linear")
    options = {"model": "linear", "variables": names, "cv": "none", "overwrite": True}
    mapper.fit(fitting, target=TARGETS, lidar=lidar, output=model, **options)
    return [scored["validation"]["rmse"] for scored in mapper.validate(test, model=model, lidar=lidar).targets.values()]


def simulated_plots(work: Path, seeds: range) -> None:
    """The networks start from random weights, since pre-training would give them more plots of the same simulator."""
    mapper.simulate(work, size=SIMULATED_M, plots=SIMULATED_PLOTS, seed=100, overwrite=True)
    header, *rows = (work / "plots.csv").read_text().splitlines()
    fitting, test, lidar, model = (work / name for name in ("fit.csv", "test.csv", "tiles", "model"))
    for table, is_test in ((fitting, False), (test, True)):
        chosen = [row for number, row in enumerate(rows) if (number % SITES % 4 == 1) == is_test]
        table.write_text("\n".join([header, *chosen]))
        print(f"{table.name}: {len(chosen)} simulated plots")

    print(f"\n| RMSE for each seed | {' | '.join(TARGETS)} |\n|---|---|---|")
    for names in (REGULAR, REGULAR + MOMENTS):
        errors = linear_rmse(fitting, test, lidar, names)
        print(f"| Linear, {len(names)} variables | {' | '.join(f'{rmse:.1f}' for rmse in errors)} |", flush=True)
    for name, changes in VARIANTS.items():
        errors = []
        for seed in seeds:
            options = {"model": "mamba-small", "pretrain": "none", "training": SCHEDULE | changes, "seed": seed}
            mapper.fit(fitting, target=TARGETS, lidar=lidar, cv="none", output=model, overwrite=True, **options)
            scored = mapper.validate(test, model=model, lidar=lidar).targets
            errors.append([scored[target]["validation"]["rmse"] for target in TARGETS])
        columns = (f"{column.mean():.1f} {column.round(1)}" for column in np.transpose(errors))
        print(f"| {name} | {' | '.join(columns)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for outputs")
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="the real data")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=["real", "simulated"])
    options = parser.parse_args()
    if not options.data:
        print("No real data was given, so only simulated plots are scored.")
    elif options.only != "simulated":
        real_plots(options.work, options.data, range(options.seeds))
    if options.only != "real":
        simulated_plots(options.work / "forest", range(options.seeds))


if __name__ == "__main__":
    main()
