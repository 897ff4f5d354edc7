"""Pictures: a map beside the simulated truth, an archive, and the progress of a run."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from mapper.grid import MM_PER_M
from mapper.lidar.overview import Overview
from mapper.storage import Location


def draw_comparison(
    file: Location, truth: NDArray[np.float32], mapped: NDArray[np.float32], sd: NDArray[np.float32], cell_m: float
) -> None:
    """All three are biomass in Mg/ha, (row, column) with north up."""
    figure = Figure(figsize=(11, 7.4), layout="constrained")
    figure.suptitle("Above-ground biomass of a simulated forest")
    (left, right), (spread, scatter) = figure.subplots(2, 2)
    extent = (0, truth.shape[1] * cell_m, 0, truth.shape[0] * cell_m)
    top = float(np.nanpercentile(truth, 99.5))
    panels = (
        (left, "Truth", truth, "YlGn", top),
        (right, "Map", mapped, "YlGn", top),
        (spread, "Standard deviation of the map", sd, "Purples", None),
    )
    for axes, title, values, colours, highest in panels:
        image = axes.imshow(values, cmap=colours, vmin=0, vmax=highest, extent=extent, interpolation="nearest")
        axes.set(title=title, xlabel="m east", ylabel="m north")
        figure.colorbar(image, label="Mg/ha", shrink=0.8)
    scatter.scatter(mapped, truth, s=5, alpha=0.4, color="darkgreen", linewidths=0)
    scatter.axline((0, 0), slope=1, color="black", linewidth=0.8)
    scatter.set(title=f"Cells of {cell_m:g} m", xlabel="Map, Mg/ha", ylabel="Truth, Mg/ha")
    with file.create() as stream:
        figure.savefig(stream, format="png", dpi=100)


def draw_overview(file: Location, overview: Overview, survey_names: Sequence[str], crs_name: str) -> None:
    figure = Figure(figsize=(14, 5.2), layout="constrained")
    figure.suptitle(f"By the bounds in the headers, in km of {crs_name}", parse_math=False)
    west, south, east, north = (edge / MM_PER_M / 1000 for edge in overview.box_mm)
    surveys, most = len(survey_names), max(int(overview.tiles.max()), 2)
    panels = (
        (
            "Coverage, by the newest survey",
            overview.survey,
            colormaps["cividis"].resampled(surveys),
            -0.5,
            surveys - 0.5,
        ),
        ("Points/m²", overview.density_per_m2, colormaps["viridis"], 0, np.nanmax(overview.density_per_m2)),
        ("Files that overlap", overview.tiles, colormaps["plasma"].resampled(most), 0.5, most + 0.5),
    )
    for axes, (title, values, colours, lowest, highest) in zip(figure.subplots(1, 3), panels, strict=True):
        shown = np.where(overview.survey < 0, np.nan, np.asarray(values))
        limits = west, east, south, north
        image = axes.imshow(
            shown, colours, vmin=lowest, vmax=highest, extent=limits, origin="lower", interpolation="none"
        )
        axes.set(title=title)
        axes.ticklabel_format(useOffset=False)
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=1))
        bar = figure.colorbar(image, shrink=0.7, ticks=MaxNLocator(integer=values is overview.tiles))
        if values is overview.survey:
            bar.set_ticks(
                range(surveys)[:: -(-surveys // 12)], labels=survey_names[:: -(-surveys // 12)], parse_math=False
            )
    with file.create() as stream:
        figure.savefig(stream, format="png", dpi=100)


def draw_progress(file: Location, marks: NDArray[np.int64], limits_m: Sequence[float], names: Sequence[str]) -> None:
    """`marks` is (row, column) with north up, and indexes `names`. The limits are west, east, south and north."""
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    axes = figure.subplots()
    colours = ListedColormap(["white", "lightgrey", "gold", "seagreen", "crimson"])
    west, east, south, north = (edge / 1000 for edge in limits_m)
    limits = west, east, south, north
    image = axes.imshow(marks, colours, vmin=-0.5, vmax=len(names) - 0.5, extent=limits, interpolation="none")
    axes.set(title="Progress of the files", xlabel="km east", ylabel="km north")
    axes.ticklabel_format(useOffset=False)
    figure.colorbar(image, shrink=0.5).set_ticks(range(len(names)), labels=names)
    with file.create() as stream:
        figure.savefig(stream, format="png", dpi=100)
