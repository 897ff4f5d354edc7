"""A picture of a map beside the simulated truth."""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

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
