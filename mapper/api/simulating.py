"""`mapper simulate` and `mapper demo`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import rasterio
from numpy.typing import NDArray

from mapper.api.fitting import FitSummary, fit
from mapper.api.mapping import map as map_survey
from mapper.api.options import check_cell, check_range, check_run
from mapper.engine.summary import RunSummary
from mapper.errors import InputError
from mapper.grid import Box
from mapper.models.kinds import NETWORKS, check_kind
from mapper.models.network.devices import choose_device
from mapper.products.cog import write_cog
from mapper.products.layers import target_layer
from mapper.products.raster import Raster
from mapper.products.stored import cog_name
from mapper.progress import Listener
from mapper.simulation import survey
from mapper.simulation.forest import SITES, grow_forest
from mapper.storage import Location, PathLike

_RECORD = "simulation.json"
_FORMAT = "mapper-simulation"
_DEMO_TARGET = "agb_mg_ha"


@dataclass(frozen=True)
class Simulation:
    output: str
    trees: int
    points: int
    plots: int


@dataclass(frozen=True)
class DemoSummary:
    """Means are of above-ground biomass in Mg/ha, over a simulated forest."""

    fit: FitSummary
    run: RunSummary
    true_mean: float
    mapped_mean: float
    coverage: float
    """Share of the wooded cells whose true value lies inside their 90% interval."""
    picture: str


def simulate(
    output: PathLike,
    *,
    size: Sequence[int] = (900, 600),
    density: float = 8.0,
    plots: int = 240,
    cell: float = 20.0,
    seed: int = 0,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> Simulation:
    """Write a simulated survey: `tiles/`, `plots.csv`, `sites.geojson`, and rasters of the `truth/`.

    `size` is metres east and north, and `density` is pulses/m².
    """
    check_run(None, seed)
    check_cell(cell)
    for side in size:
        check_range("--size", side, 100, 10_000)
    check_range("--density", density, 0.1, 100)
    check_range("--plots", plots, SITES, 100_000)
    folder = Location.of(output)
    _claim(folder, overwrite=overwrite)
    options = {"size": list(size), "density": density, "plots": plots, "cell": cell, "seed": seed}
    (folder / _RECORD).write_json({"format": _FORMAT, "format_version": 1, "simulated": True} | options)

    forest_rng, plot_rng = np.random.default_rng(seed).spawn(2)
    forest = grow_forest((int(size[0]), int(size[1])), forest_rng)
    points = survey.write_tiles(folder / "tiles", forest, density, seed, progress)
    survey.write_plots(folder / "plots.csv", forest, plots, plot_rng)
    survey.write_sites(folder / "sites.geojson", forest)
    truth = survey.true_values(forest, cell)
    raster, whole = Raster(truth.grid, truth.cells, survey.CRS), Box(0, 0, truth.cells.width, truth.cells.height)
    for target, values in truth.values.items():
        write_cog(folder / f"truth/{target}.tif", raster, target_layer(target), [(whole, values)], whole.area)
    return Simulation(str(folder), len(forest.xy_m), points, plots)


def _is_simulation(folder: Location) -> bool:
    return (folder / _RECORD).exists() and _FORMAT.encode() in (folder / _RECORD).read_bytes()


def _claim(folder: Location, *, overwrite: bool) -> None:
    folder.require_writable()
    if not _is_simulation(folder):
        for name in (_RECORD, "tiles", "plots.csv", "sites.geojson", "truth"):
            if (folder / name).exists():
                raise InputError(f"{folder / name} is not from a simulation, so it stays. Choose another folder.")
    elif not overwrite:
        raise InputError(f"{folder} already holds a simulation. Add --overwrite, or choose another folder.")
    for tile in (folder / "tiles" / name for name in (folder / "tiles").names()):
        if tile.name.startswith("simulated_"):
            tile.remove()


def demo(
    output: PathLike = "demo",
    *,
    model: str = "hbm",
    device: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    progress: Listener | None = None,
) -> DemoSummary:
    """Simulate a forest, fit on its plots, map it, and draw the map beside the truth.

    An earlier demo in the same folder is replaced.
    """
    choose_device(device, for_network=check_kind(model) in NETWORKS)
    check_run(workers, seed)
    folder = Location.of(output)
    forest, fitted, product, picture = (folder / name for name in ("forest", "model", "map", "comparison.png"))
    mark = folder / ".mapper-demo"
    folder.require_writable()
    if not mark.exists() and (taken := [place for place in (forest, fitted, product, picture) if place.exists()]):
        raise InputError(f"{taken[0]} is not from a demo, so it stays. Choose another folder.")
    mark.write_bytes(b"")

    simulate(str(forest), seed=seed, overwrite=True, progress=progress)
    tiles, table, sites = (str(forest / name) for name in ("tiles", "plots.csv", "sites.geojson"))
    fit_summary = fit(
        table,
        target=_DEMO_TARGET,
        lidar=tiles,
        model=model,
        device=device,
        output=str(fitted),
        seed=seed,
        workers=workers,
        overwrite=True,
        progress=progress,
    )
    run_summary = map_survey(
        tiles,
        model=str(fitted),
        output=str(product),
        sites=sites,
        device=device,
        workers=workers,
        overwrite=True,
        progress=progress,
    )

    truth = _read(forest / f"truth/{_DEMO_TARGET}.tif")
    mean, sd, q05, q95 = (_read(product / cog_name(_DEMO_TARGET + end)) for end in ("", "_sd", "_q05", "_q95"))
    from mapper.products.figures import draw_comparison  # Matplotlib is slow to load

    draw_comparison(picture, truth, mean, sd, run_summary.totals.cell_m)
    coverage = np.mean(((q05 <= truth) & (truth <= q95))[mean > 0])
    return DemoSummary(fit_summary, run_summary, float(truth.mean()), float(mean.mean()), float(coverage), str(picture))


def _read(file: Location) -> NDArray[np.float32]:
    with rasterio.MemoryFile(file.read_bytes()) as memory, memory.open() as raster:
        return raster.read(1)
