"""Held-out predictions beside what was observed: their scores, and the files that tell them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.api.field_data import FieldData, LeftOut
from mapper.errors import InputError
from mapper.field.table import write_table
from mapper.models.correlation import ASSUMED, fit_correlation
from mapper.models.folds import Folds
from mapper.models.scores import Groups, Scores, by_class, by_label, score
from mapper.storage import Location

HELD_OUT, SCORES, LEFT_OUT, REPORT = FILES = ("held_out.csv", "scores.csv", "left_out.csv", "report.html")
SCORE_NAMES = [field.name for field in fields(Scores)]


def clear_results(folder: Location) -> None:
    """So that an interrupted run leaves no earlier model's results beside a new one."""
    for name in FILES:
        (folder / name).remove()


def check_by(data: FieldData, by: Sequence[str]) -> None:
    for column in by:
        data.table.require(column)


@dataclass(frozen=True)
class Evaluation:
    data: FieldData
    folds: Folds
    held_out: Mapping[str, NDArray[np.float64]]
    """For each target, the mean, q05 and q95 of each plot, (3, n); NaN for a plot that is not scored."""
    by: Sequence[str] = ()
    """Further columns to break the scores down by."""

    def overall(self, target: str) -> dict[str, Any] | None:
        scores = score(self.data.values[target], self.held_out[target])
        return {"design": self.folds.design} | asdict(scores) if scores else None

    def facts(self, target: str) -> dict[str, Any]:
        """What a model's card keeps of its held-out predictions."""
        data, held_out = self.data, self.held_out[target]
        correlation = fit_correlation(data.values[target], held_out, data.grouping) if data.placed else ASSUMED
        return {"validation": self.overall(target), "correlation": correlation.model_dump()}

    def breakdown(self, target: str) -> dict[str, dict[str, Scores]]:
        """Scores by what the plots are grouped by, and then by group."""
        observed, held_out = self.data.values[target], self.held_out[target]
        groupings = {"all": {"all": np.ones(len(observed), np.bool_)}}
        if len(self.data.sites.names) > 1:
            groupings["site"] = by_label(self.data.site_names)
        groupings[f"observed {target}"] = by_class(observed)
        for column in self.by:
            groupings.setdefault(self.data.table.heading(column), self._groups(column))
        return {
            by: {name: found for name, rows in groups.items() if (found := score(observed[rows], held_out[:, rows]))}
            for by, groups in groupings.items()
        }

    def _groups(self, column: str) -> Groups:
        """Whole numbers are codes if there are few of them."""
        with suppress(InputError):
            numbers = self.data.table.numbers(column)[self.data.rows]
            if (numbers % 1 > 0).any() or len(np.unique(numbers)) > 12:
                return by_class(numbers)
        return by_label(self.data.labels(column))

    def write(self, folder: Location, title: str, facts: Mapping[str, Mapping[str, Any]]) -> None:
        """`facts` are the model's, by target."""
        from mapper.products.report import TargetReport, write_report  # Matplotlib is slow to load

        data, breakdowns = self.data, {target: self.breakdown(target) for target in self.held_out}
        held_out = [
            [plot.id, plot.site, t, self.folds.of_plot[i] + 1, data.values[t][i], *found[:, i].astype(np.float32)]
            for t, found in self.held_out.items()
            for i, plot in enumerate(data.plots)
            if not np.isnan(found[0, i] + data.values[t][i])
        ]
        scores = [
            [target, by, group, *asdict(found).values()]
            for target, breakdown in breakdowns.items()
            for by, groups in breakdown.items()
            for group, found in groups.items()
        ]
        tables: dict[str, tuple[Sequence[str], Sequence[Sequence[Any]]]] = {
            HELD_OUT: (["plot_id", "site", "target", "fold", "observed", "predicted", "q05", "q95"], held_out),
            SCORES: (["target", "by", "group", *SCORE_NAMES], scores),
            LEFT_OUT: (LeftOut._fields, data.left_out),
        }
        for name, (header, rows) in tables.items():
            if rows:
                write_table(folder / name, header, rows)
        targets = [
            TargetReport(t, data.values[t], found, data.site_names, breakdowns[t], facts.get(t, {}))
            for t, found in self.held_out.items()
        ]
        write_report(folder / REPORT, title, self.folds.design, targets, data.left_out)
