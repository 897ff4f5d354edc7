"""What each command prints when it has finished."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mapper.api.fitting import FitSummary
    from mapper.api.importing import ImportSummary
    from mapper.api.predicting import ValidationSummary
    from mapper.api.simulating import DemoSummary, Simulation
    from mapper.engine.summary import RunSummary

_SITE_SOURCES = {"given": "as given", "near_plots": "of the plots' own site", "population": "as for a new site"}


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"


def show_run(summary: RunSummary) -> None:
    totals = summary.totals
    print(f"Mapped {totals.scanned_ha:,.1f} ha in {totals.cells:,} cells of {totals.cell_m:g} m: {summary.output}")
    if summary.points_decoded:
        print(f"  Decoded {summary.points_decoded:,} points in {summary.seconds:.1f} s, workers: {summary.workers}")
    else:
        print("  No file needed decoding again")
    print(f"  Points dropped, of {totals.points:,}: {_counts(totals.dropped_points)}")
    print(f"  Cells flagged: {_counts(totals.flagged_cells)}")
    if totals.site_cells:
        print(f"  Site effects: {_counts({_SITE_SOURCES[kind]: n for kind, n in totals.site_cells.items()})}")
    for target, mean in totals.means.items():
        print(f"  Mean {target} over all scanned land: {mean:,.1f}")


def show_fit(summary: FitSummary) -> None:
    print(f"Fitted a model for cells of {summary.cell_m} m: {summary.output}")
    if summary.sites == 1:
        print("  The plots are at one site, so the intervals leave out how other sites differ")
    for target, fitted in summary.targets.items():
        if converged := fitted.get("convergence"):
            detail = (
                f"R-hat {converged['rhat']:.3f}, effective sample size {converged['ess']:,.0f}, "
                f"{converged['divergences']} divergences"
            )
        else:
            detail = f"best epoch {fitted['epoch']}"
        print(f"  {target}: {fitted['plots']} plots, sites: {summary.sites}; {detail}")
        _show_scores(fitted["validation"])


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
    if summary.output:
        print(f"The calibrated model: {summary.output}")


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
