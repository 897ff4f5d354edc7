"""The charts of the reports. Each is an image in a data URL, so that no user's text in it can become markup."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

_GREEN, _RED = "#2e6b3f", "#c0392b"
_MOST_SITES, _MOST_VARIABLES, _LONGEST_LABEL = 30, 15, 32
# Beyond this, marks are stored as pixels, which keeps the page small.
_MOST_DRAWN_PLOTS = 500


def validation(observed: NDArray[np.float64], held_out: NDArray[np.float64], sites: NDArray[np.str_], unit: str) -> str:
    """Observed against predicted by site, the residuals, and each plot's interval."""
    predicted, q05, q95 = held_out
    figure = Figure(figsize=(12, 4.9), layout="constrained")
    scatter, residuals, intervals = figure.subplots(1, 3)
    size, unit = np.clip(4000 / len(observed), 3, 24), unit and f", {unit}"
    names, counts = np.unique(sites, return_counts=True)
    named = np.sort(names[np.argsort(-counts, kind="stable")[:_MOST_SITES]])
    series = [(sites == name, _label(name), colormaps["tab10"](i % 10), "o^s"[i // 10]) for i, name in enumerate(named)]
    if len(names) > len(named):
        series.insert(0, (~np.isin(sites, named), "other sites", (0.7, 0.7, 0.7, 1), "."))
    marks = []
    for rows, _, colour, marker in series:
        style: dict[str, Any] = {"s": size, "color": colour, "marker": marker, "linewidths": 0, "alpha": 0.8}
        marks.append(scatter.scatter(predicted[rows], observed[rows], **style))
        residuals.scatter(predicted[rows], (observed - predicted)[rows], **style)
    if len(names) > 1:
        labels = [label for _, label, _, _ in series]
        figure.legend(marks, labels, loc="outside lower center", ncols=10, frameon=False, fontsize=8)
    scatter.axline((0, 0), slope=1, color="black", linewidth=0.8)
    scatter.set(title="Observed against predicted", xlabel=f"Predicted{unit}", ylabel=f"Observed{unit}")
    residuals.axhline(0, color="black", linewidth=0.8)
    residuals.set(title="Residuals", xlabel=f"Predicted{unit}", ylabel=f"Observed − predicted{unit}")

    rank, outside = predicted.argsort().argsort(), (observed < q05) | (observed > q95)
    intervals.vlines(rank, q05, q95, color="#c9dccd", linewidth=np.clip(200 / len(rank), 0.3, 4))
    intervals.scatter(rank, observed, s=size / 2, c=np.where(outside, _RED, _GREEN), linewidths=0, zorder=3)
    for axes in figure.axes:
        for collection in axes.collections:
            collection.set_rasterized(len(observed) > _MOST_DRAWN_PLOTS)
    intervals.set(title="90% intervals; red is outside", xlabel="Plots, by prediction", ylabel=f"Observed{unit}")
    return _data_url(figure)


def effects(found: Mapping[str, Sequence[float]]) -> str:
    """`found` holds each predictor's mean, q05 and q95."""
    names = sorted(found, key=lambda name: -abs(found[name][0]))[:_MOST_VARIABLES]
    return _ranges(names, np.array([found[name] for name in names]), "Effect of one standard deviation")


def importance(shares: Mapping[str, float]) -> str:
    names = sorted(shares, key=lambda name: -shares[name])[:_MOST_VARIABLES]
    figure, axes = _rows(names, "Share of the fall in squared error")
    axes.barh(range(len(names)), [shares[name] for name in names], color=_GREEN)
    return _data_url(figure)


def differences(rows: Sequence[Mapping[str, Any]], unit: str) -> str:
    names = [f"{row['model']}, {row['variables']}" for row in rows]
    values = np.array([[row[f"rmse_difference{end}"] for end in ("", "_q05", "_q95")] for row in rows])
    return _ranges(names, values, f"RMSE minus that of the first{unit and f', {unit}'}")


def _ranges(names: Sequence[str], values: NDArray[np.float64], title: str) -> str:
    figure, axes = _rows(names, f"{title}, with its 90% interval")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.hlines(range(len(names)), values[:, 1], values[:, 2], color=_GREEN)
    axes.scatter(values[:, 0], range(len(names)), color=_GREEN)
    return _data_url(figure)


def _rows(names: Sequence[str], title: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7.5, 0.9 + 0.25 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.set_yticks(range(len(names)), [_label(name) for name in names])
    axes.set(xlabel=title, ylim=(len(names) - 0.5, -0.5))
    return figure, axes


def _label(text: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula."""
    text = "".join(filter(str.isprintable, text))
    return (text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…").replace("$", r"\$")


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    with warnings.catch_warnings():
        # As SVG text, a script that Matplotlib's font lacks is drawn by the browser.
        warnings.filterwarnings("ignore", "Glyph")
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mapper"}):
            figure.savefig(image, format="svg", dpi=150, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
