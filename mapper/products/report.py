"""Self-contained HTML pages about a model, and about a comparison of models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.models.scores import Scores
from mapper.products import charts
from mapper.products.layers import target_layer
from mapper.products.pages import render
from mapper.storage import Location


@dataclass(frozen=True)
class TargetReport:
    name: str
    observed: NDArray[np.float64]
    held_out: NDArray[np.float64]
    """The mean, q05 and q95 of each plot, (3, n); NaN for a plot that is not scored."""
    sites: Sequence[str]
    scores: Mapping[str, Mapping[str, Scores]]
    """By what the plots are grouped by, and then by group."""
    facts: Mapping[str, Any]

    @property
    def validation_chart(self) -> str:
        known = ~np.isnan(self.observed + self.held_out[0])
        sites = np.array(self.sites)[known]
        return charts.validation(self.observed[known], self.held_out[:, known], sites, _unit(self.name))

    @property
    def variables_chart(self) -> str | None:
        if effects := self.facts.get("effects"):
            return charts.effects(effects)
        return charts.importance(self.facts["importance"]) if self.facts.get("importance") else None


def write_report(
    file: Location, title: str, design: str, targets: Sequence[TargetReport], left_out: Sequence[Sequence[str]]
) -> None:
    render(file, "model.html", {"title": title, "design": design, "targets": targets, "left_out": left_out})


def write_comparison(
    file: Location,
    design: str,
    rows: Sequence[Mapping[str, Any]],
    group_rows: Sequence[Mapping[str, Any]],
    left_out: Sequence[Sequence[str]],
) -> None:
    """The rows are those of comparison.csv and scores.csv."""
    targets = []
    for name in dict.fromkeys(row["target"] for row in rows):
        groups: dict[str, dict[str, dict[tuple[str, str], Mapping[str, Any]]]] = {}
        for row in group_rows:
            if row["target"] == name and row["by"] != "all":
                groups.setdefault(row["by"], {}).setdefault(row["group"], {})[row["model"], row["variables"]] = row
        own = [row for row in rows if row["target"] == name]
        targets.append({"name": name, "rows": own, "groups": groups, "chart": charts.differences(own, _unit(name))})
    values = {"title": "Comparison of models", "design": design, "targets": targets, "left_out": left_out}
    render(file, "comparison.html", values)


def _unit(target: str) -> str:
    return target_layer(target).units
