"""The commands and their options. Each option is a keyword of the Python function of the same name."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import mapper
from mapper.cli import results
from mapper.cli.arguments import api_options, load_config

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Lidar = Annotated[list[str], Argument(metavar="LIDAR", help="LAS or LAZ files, folders, globs or URLs.")]
PlotTable = Annotated[str, Argument(metavar="PLOTS", help="CSV table of field plots.")]
PlotLidar = Annotated[
    list[str] | None,
    Option("--lidar", metavar="LIDAR...", help="Lidar to cut the plots from, if the table has no laz."),
]
ModelFolder = Annotated[str, Option(metavar="MODEL", help="Folder written by `mapper fit`.")]
Kind = Annotated[
    str, Option(metavar="KIND", help="hbm, or a network: mamba-small, mamba, msenet50, msenet14 or pointnet.")
]
Output = Annotated[str, Option("--output", "-o", metavar="PATH", help="Where to write.")]
Cell = Annotated[float | None, Option(metavar="METRES", help="Cell size.  [default: the model's plot size, else 20]")]
Origin = Annotated[tuple[float, float] | None, Option(metavar="X Y", help="A corner of any cell.  [default: 0 0]")]
Bounds = Annotated[
    tuple[float, float, float, float] | None, Option(metavar="W S E N", help="Map only the cells that touch this box.")
]
SourceCrs = Annotated[str | None, Option(metavar="CRS", help="CRS of files that lack one, such as EPSG:2154.")]
Heights = Annotated[
    str, Option(metavar="raw|normalized", help="Whether to subtract the ground, or take z as the height already.")
]
Settings = Annotated[
    list[str] | None, Option("--setting", metavar="NAME=VALUE", help="Change how variables are computed. Repeatable.")
]
Columns = Annotated[
    list[str] | None, Option("--column", metavar="NAME=COLUMN", help="The table's name for a column. Repeatable.")
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where a network runs.")]
Seed = Annotated[int, Option(metavar="N", help="Seed of the random draws.")]
Workers = Annotated[int | None, Option(metavar="N", help="Worker processes.  [default: by the job and the machine]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what mapper wrote there before.")]
Config = Annotated[
    Path | None, Option(metavar="FILE.toml", is_eager=True, callback=load_config, help="Read options from a file.")
]


def _call(context: typer.Context) -> Any:
    from mapper.cli.display import showing_progress

    with showing_progress() as listener:
        return getattr(mapper, str(context.info_name).replace("-", "_"))(**api_options(context), progress=listener)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"mapper {mapper.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, Option("--version", is_eager=True, callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Map forest biomass, with honest uncertainty, from airborne and drone lidar."""


@app.command()
def demo(
    context: typer.Context,
    output: Annotated[str, Argument(metavar="DIR", help="Where to write.")] = "demo",
    model: Kind = "hbm",
    device: Device = "auto",
    seed: Seed = 0,
    workers: Workers = None,
    config: Config = None,
) -> None:
    """Simulate a forest, fit, map, and compare the map with the truth."""
    print("This forest, its scan and its plots are simulated.", flush=True)
    results.show_demo(_call(context))


@app.command()
def simulate(
    context: typer.Context,
    output: Annotated[str, Argument(metavar="DIR", help="Where to write.")],
    size: Annotated[tuple[int, int], Option(metavar="EAST NORTH", help="Extent in metres.")] = (900, 600),
    density: Annotated[float, Option(metavar="N", help="Pulses per square metre.")] = 8.0,
    plots: Annotated[int, Option(metavar="N", help="Number of field plots.")] = 240,
    cell: Annotated[float, Option(metavar="METRES", help="Cell size of the truth rasters.")] = 20.0,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    config: Config = None,
) -> None:
    """Write simulated tiles, plots and truth rasters."""
    results.show_simulation(_call(context))


@app.command()
def metrics(
    context: typer.Context,
    lidar: Lidar,
    output: Output,
    cell: Cell = None,
    model: Annotated[str | None, Option(metavar="MODEL", help="Use this model's settings and cell size.")] = None,
    settings: Settings = None,
    origin: Origin = None,
    bounds: Bounds = None,
    source_crs: SourceCrs = None,
    heights: Heights = "raw",
    workers: Workers = None,
    overwrite: Overwrite = False,
    config: Config = None,
) -> None:
    """Map the lidar variables."""
    results.show_run(_call(context))


@app.command()
def fit(
    context: typer.Context,
    plots: PlotTable,
    target: Annotated[list[str], Option(metavar="COLUMN...", help="Columns to model, each as COLUMN or NAME=COLUMN.")],
    output: Output,
    lidar: PlotLidar = None,
    model: Kind = "hbm",
    cv: Annotated[str, Option(metavar="auto|site|loo|K|none", help="How to cross-validate.")] = "auto",
    columns: Columns = None,
    settings: Settings = None,
    training: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Change how a network is trained. Repeatable.")
    ] = None,
    init: Annotated[str | None, Option(metavar="MODEL", help="A network to fine-tune.")] = None,
    pretrain: Annotated[
        list[str] | None,
        Option(metavar="simulated|none|LIDAR...", help="What a network learns from before the plots."),
    ] = None,
    source_crs: SourceCrs = None,
    heights: Heights = "raw",
    device: Device = "auto",
    seed: Seed = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
    config: Config = None,
) -> None:
    """Fit a model on field plots, and validate it."""
    results.show_fit(_call(context))


@app.command()
def predict(
    context: typer.Context,
    plots: PlotTable,
    model: ModelFolder,
    output: Output,
    lidar: PlotLidar = None,
    columns: Columns = None,
    source_crs: SourceCrs = None,
    heights: Heights = "raw",
    device: Device = "auto",
    seed: Seed = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
    config: Config = None,
) -> None:
    """Predict at plots, into a CSV table."""
    results.show_predictions(_call(context), output)


@app.command()
def validate(
    context: typer.Context,
    plots: PlotTable,
    model: ModelFolder,
    target: Annotated[
        list[str] | None, Option(metavar="COLUMN...", help="Each as COLUMN or NAME=COLUMN.  [default: the model's]")
    ] = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Save a copy that is calibrated on these plots.")] = False,
    output: Annotated[str | None, Option("--output", "-o", metavar="MODEL", help="Where to save it.")] = None,
    lidar: PlotLidar = None,
    columns: Columns = None,
    source_crs: SourceCrs = None,
    heights: Heights = "raw",
    device: Device = "auto",
    seed: Seed = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
    config: Config = None,
) -> None:
    """Score a model on independent plots, and calibrate it."""
    results.show_validation(_call(context))


@app.command()
def import_checkpoint(
    context: typer.Context,
    checkpoint: Annotated[str, Argument(metavar="FILE", help="A torch or safetensors file.")],
    output: Output,
    target: Annotated[
        list[str] | None, Option(metavar="NAME...", help="The outputs, in order.  [default: agb_mg_ha volume_m3_ha]")
    ] = None,
    entry: Annotated[str | None, Option(metavar="NAME", help="Which of the file's sets of weights to take.")] = None,
    key_map: Annotated[str | None, Option(metavar="FILE.toml", help="Renames the starts of keys.")] = None,
    heights: Annotated[str, Option(metavar="raw|normalized", help="What the network was trained on.")] = "raw",
    overwrite: Overwrite = False,
    config: Config = None,
) -> None:
    """Make a model of network weights that were trained elsewhere."""
    results.show_import(_call(context))


@app.command("map")
def map_survey(
    context: typer.Context,
    lidar: Lidar,
    model: ModelFolder,
    output: Output,
    cell: Cell = None,
    origin: Origin = None,
    bounds: Bounds = None,
    sites: Annotated[str | None, Option(metavar="FILE", help="Polygons with a field `site`.")] = None,
    site: Annotated[str | None, Option(metavar="NAME", help="The model's site that the whole map lies in.")] = None,
    mask: Annotated[str | None, Option(metavar="FILE", help="Polygons outside which the model is not run.")] = None,
    source_crs: SourceCrs = None,
    heights: Heights = "raw",
    device: Device = "auto",
    seed: Seed = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
    config: Config = None,
) -> None:
    """Map a model's targets over a survey. Run it again to resume or update."""
    results.show_run(_call(context))
