"""What each command prints when it has finished."""

from collections.abc import Mapping, Sized
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from mapper.cli.estimates import describe_counts, show_estimates
from mapper.errors import listing

if TYPE_CHECKING:
    from mapper.api.comparing import Comparison
    from mapper.api.fitting import FitSummary
    from mapper.api.importing import ImportSummary
    from mapper.api.predicting import ValidationSummary
    from mapper.api.simulating import DemoSummary, Simulation
    from mapper.api.tree_lists import PlotValues
    from mapper.engine.summary import RunSummary

_SITE_SOURCES = {"given": "as given", "near_plots": "of the plots' own site", "population": "as for a new site"}
_MOST_GROUPS = 15
_STYLES = {
    ("r2", ".3f"): "R²",
    ("rmse", ",.1f"): "RMSE",
    ("relative_rmse", ".1%"): "rRMSE",
    ("mape", ".1%"): "MAPE",
    ("bias", "+,.1f"): "bias",
    ("coverage", ".0%"): "inside",
}


def describe_survey(survey: Mapping[str, Any]) -> str:
    return survey["name"] + " (ground found by mapper)" * survey["classified"]


def show_run(summary: RunSummary) -> None:
    from mapper.crs import label

    totals = summary.totals
    print(f"Mapped {totals.scanned_ha:,.1f} ha in {totals.cells:,} cells of {totals.cell_m:g} m: {summary.output}")
    if summary.points_decoded:
        print(f"  Decoded {summary.points_decoded:,} points in {summary.seconds:.1f} s, workers: {summary.workers}")
    else:
        print("  No file needed decoding again")
    print(f"  CRS: {label(totals.crs)}; surveys: {listing(map(describe_survey, totals.surveys))}")
    buildings = f"; {totals.building_points:,} on buildings count as open ground" if totals.building_points else ""
    print(f"  Points dropped, of {totals.points:,}: {describe_counts(totals.dropped_points)}{buildings}")
    print(f"  Cells flagged: {describe_counts(totals.flagged_cells)}")
    if totals.site_cells:
        print(f"  Site effects: {describe_counts({_SITE_SOURCES[kind]: n for kind, n in totals.site_cells.items()})}")
    show_estimates(summary.estimates)


def show_fit(summary: FitSummary) -> None:
    scope = f"cells of {summary.cell_m} m" if summary.cell_m else "tables with these predictors"
    print(f"Fitted a model for {scope}: {summary.output}")
    if summary.sites == 1:
        print("  The plots are at one site, so the intervals leave out how other sites differ")
    for target, fitted in summary.targets.items():
        details = [f"{fitted['plots']:,} plots, sites: {summary.sites}"]
        details += [f"{role}: {listing(fitted[role], 8)}" for role in ("fixed", "varying") if fitted.get(role)]
        if converged := fitted.get("convergence"):
            details.append(f"R-hat {converged['rhat']:.3f}, effective sample size {converged['ess']:,.0f}")
        if "epoch" in fitted:
            details.append(f"best epoch {fitted['epoch']}")
        print(f"  {target}: {'; '.join(details)}")
        _show_scores(fitted["validation"])
    left_out = "; left_out.csv says which plots were left out, and why" if summary.left_out else ""
    print(f"  See report.html there{left_out}")


def _show_scores(scores: Mapping[str, Any] | None) -> None:
    if scores:
        r2 = "" if scores["r2"] is None else f"R² {scores['r2']:.3f}, "
        intervals = "no intervals" if scores["coverage"] is None else f"90% intervals hold {scores['coverage']:.0%}"
        print(f"    {scores['design']}: {r2}RMSE {scores['rmse']:,.1f}, bias {scores['bias']:+,.1f}; {intervals}")


def show_validation(summary: ValidationSummary) -> None:
    for target, result in summary.targets.items():
        print(f"{target}: {result['plots']} plots")
        _show_scores(result["validation"])
        _show_scores(result["calibration"])
        for by, groups in list(result["by"].items())[1:]:
            for group, scores in groups.items() if len(groups) <= _MOST_GROUPS else ():
                _show_scores(scores | {"design": f"  {by}, {group} ({scores['plots']} plots)"})
    if summary.output:
        print(f"The report, and any calibrated model: {summary.output}")


def show_comparison(summary: Comparison) -> None:
    print(f"Compared on {summary.design}: {summary.output}")
    for target, found in groupby(summary.rows, itemgetter("target")):
        lines = [[target, "variables", *_STYLES.values(), "RMSE minus the first (90% interval)"]]
        for number, row in enumerate(found):
            scores = ["" if row[name] is None else format(row[name], style) for name, style in _STYLES]
            difference = "{rmse_difference:+.1f} ({rmse_difference_q05:+.1f} to {rmse_difference_q95:+.1f})"
            lines.append([row["model"], row["variables"], *scores, difference.format_map(row) if number else ""])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            cells = (f"{text:{'<' if i < 2 else '>'}{widths[i]}}" for i, text in enumerate(line))
            print(" ", "  ".join(cells).rstrip())


def show_plots(summary: PlotValues, output: str) -> None:
    print(f"Summed {summary.trees:,} trees to {len(summary.columns['plot_id']):,} plots: {output}")
    print(f"  Rows left out: {describe_counts(summary.left_out)}")
    for name, values in list(summary.columns.items())[1:]:
        print(f"  {name}: mean {values.mean():,.1f}, from {values.min():,.1f} to {values.max():,.1f}")


def show_import(summary: ImportSummary) -> None:
    entry = f" from the entry {summary.entry}" if summary.entry else ""
    print(f"Imported {summary.kind}{entry}, {summary.parameters:,} parameters: {summary.output}")
    print(f"  It gives {', '.join(summary.targets)}, with no uncertainty until `mapper validate --calibrate`")


def show_predictions(columns: Mapping[str, Sized], output: str) -> None:
    print(f"Predicted at {len(columns['plot_id']):,} plots: {output}")


def show_simulation(simulation: Simulation) -> None:
    print(
        f"Simulated {simulation.trees:,} trees, {simulation.points:,} points and {simulation.plots:,} plots: "
        f"{simulation.output}"
    )


def show_demo(summary: DemoSummary) -> None:
    show_fit(summary.fit)
    show_run(summary.run)
    print(
        f"The simulated forest holds {summary.true_mean:.1f} Mg/ha and the map says {summary.mapped_mean:.1f} "
        f"({summary.mapped_mean / summary.true_mean - 1:+.1%}). "
        f"The 90% intervals hold the truth in {summary.coverage:.0%} of the wooded cells."
    )
    print(f"The map beside the truth: {summary.picture}")
