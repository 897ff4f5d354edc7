"""The commands and their options. Each option is a keyword of the Python function of the same name."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

import mapper
from mapper.cli import inspection, options, results
from mapper.cli.arguments import api_options

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
    model: options.Kind = "hbm",
    device: options.Device = "auto",
    seed: options.Seed = 0,
    workers: options.Workers = None,
    config: options.Config = None,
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
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Write simulated tiles, plots and truth rasters."""
    results.show_simulation(_call(context))


@app.command()
def inspect(
    context: typer.Context,
    lidar: options.Lidar,
    json: Annotated[bool, Option("--json", help="Print every file's facts as JSON.")] = False,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE.png", help="Draw coverage, density and overlaps.")
    ] = None,
    cell: options.Cell = None,
    settings: options.Settings = None,
    bounds: options.Bounds = None,
    crs: options.Crs = None,
    source_crs: options.SourceCrs = None,
    heights: options.Heights = "raw",
    delivery: options.Delivery = None,
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Report an archive's files, faults and surveys, and the work of mapping it."""
    del context.params["json"]
    inspection.show(_call(context), as_json=json)


@app.command()
def metrics(
    context: typer.Context,
    lidar: options.Lidar,
    output: options.Output,
    cell: options.Cell = None,
    model: Annotated[str | None, Option(metavar="MODEL", help="Use this model's settings and cell size.")] = None,
    settings: options.Settings = None,
    origin: options.Origin = None,
    bounds: options.Bounds = None,
    crs: options.Crs = None,
    source_crs: options.SourceCrs = None,
    heights: options.Heights = "raw",
    delivery: options.Delivery = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    tls_ca_file: options.TlsCaFile = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    wait: options.Wait = None,
    scratch: options.Scratch = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Map the lidar variables."""
    results.show_run(_call(context))


@app.command()
def fit(
    context: typer.Context,
    plots: options.PlotTable,
    target: options.Targets,
    output: options.Output,
    lidar: options.PlotLidar = None,
    predictors: options.Predictors = None,
    model: options.Kind = "hbm",
    variables: Annotated[
        str | None, Option(metavar="regular|hybrid|all|A,B", help="What a regression may use.")
    ] = None,
    fixed: options.Fixed = None,
    varying: options.Varying = None,
    sampler: options.Sampler = None,
    cv: options.Cv = "auto",
    split: options.Split = None,
    by: options.By = None,
    columns: options.Columns = None,
    fill: options.Fill = None,
    units: options.Units = None,
    screening: options.Screening = None,
    settings: options.Settings = None,
    training: options.Training = None,
    pretrain: options.Pretrain = None,
    init: Annotated[str | None, Option(metavar="MODEL", help="A network to fine-tune.")] = None,
    source_crs: options.SourceCrs = None,
    heights: options.Heights = "raw",
    delivery: options.Delivery = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Fit a model on field plots, and validate it."""
    results.show_fit(_call(context))


@app.command()
def compare(
    context: typer.Context,
    plots: options.PlotTable,
    target: options.Targets,
    output: options.Output,
    lidar: options.PlotLidar = None,
    predictors: options.Predictors = None,
    model: Annotated[
        list[str] | None, Option(metavar="KIND...", help=f"{options.KINDS}  [default: hbm mlr mem hbm-stepwise rf]")
    ] = None,
    variables: Annotated[
        list[str] | None, Option(metavar="SET...", help="Each is regular, hybrid, all, or names as in H95,CC.")
    ] = None,
    repeats: Annotated[int, Option(metavar="N", help="Seeds to train each network with.")] = 1,
    fixed: options.Fixed = None,
    varying: options.Varying = None,
    sampler: options.Sampler = None,
    cv: options.Cv = "auto",
    split: options.Split = None,
    by: options.By = None,
    columns: options.Columns = None,
    fill: options.Fill = None,
    units: options.Units = None,
    screening: options.Screening = None,
    settings: options.Settings = None,
    training: options.Training = None,
    pretrain: options.Pretrain = None,
    source_crs: options.SourceCrs = None,
    heights: options.Heights = "raw",
    delivery: options.Delivery = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Score several models and sets of variables on the same folds."""
    results.show_comparison(_call(context))


@app.command()
def plots(
    context: typer.Context,
    trees: Annotated[str, Argument(metavar="TREES", help="A table with a row for each tree.")],
    output: options.Output,
    plots: Annotated[
        str | None, Option(metavar="PLOTS", help="The plots' places and sizes, treeless ones too.")
    ] = None,
    equation: Annotated[
        str | None, Option(metavar="moso|chave2014|FORMULA", help="A tree's biomass in kg.  [default: column agb_kg]")
    ] = None,
    volume_equation: Annotated[
        str | None, Option(metavar="FORMULA", help="A tree's volume in m3.  [default: column volume_m3]")
    ] = None,
    min_dbh: Annotated[float | None, Option(metavar="CM", help="The thinnest tree that counts.")] = None,
    subplots: Annotated[
        list[str] | None,
        Option("--subplot", metavar="DBH=RADIUS", help="Trees under DBH cm were counted within RADIUS m. Repeatable."),
    ] = None,
    only: Annotated[list[str] | None, Option(metavar="COLUMN=A,B", help="Count only these trees. Repeatable.")] = None,
    columns: options.Columns = None,
    fill: options.Fill = None,
    units: options.Units = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Sum a tree list to biomass, volume, basal area and stems per hectare."""
    results.show_plots(_call(context), output)


@app.command()
def predict(
    context: typer.Context,
    plots: options.PlotTable,
    model: options.ModelFolder,
    output: options.Output,
    lidar: options.PlotLidar = None,
    columns: options.Columns = None,
    fill: options.Fill = None,
    units: options.Units = None,
    source_crs: options.SourceCrs = None,
    heights: options.Heights = "raw",
    delivery: options.Delivery = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Predict at plots, into a CSV table."""
    results.show_predictions(_call(context), output)


@app.command()
def validate(
    context: typer.Context,
    plots: options.PlotTable,
    model: options.ModelFolder,
    target: Annotated[
        list[str] | None, Option(metavar="COLUMN...", help="Each as COLUMN or NAME=COLUMN.  [default: the model's]")
    ] = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Save a copy that is calibrated on these plots.")] = False,
    output: Annotated[str | None, Option("--output", "-o", metavar="DIR", help="For the report and that copy.")] = None,
    by: options.By = None,
    screening: options.Screening = None,
    lidar: options.PlotLidar = None,
    columns: options.Columns = None,
    fill: options.Fill = None,
    units: options.Units = None,
    source_crs: options.SourceCrs = None,
    heights: options.Heights = "raw",
    delivery: options.Delivery = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Score a model on independent plots, and calibrate it."""
    results.show_validation(_call(context))


@app.command()
def import_checkpoint(
    context: typer.Context,
    checkpoint: Annotated[str, Argument(metavar="FILE", help="A torch or safetensors file.")],
    output: options.Output,
    target: Annotated[
        list[str] | None, Option(metavar="NAME...", help="The outputs, in order.  [default: agb_mg_ha volume_m3_ha]")
    ] = None,
    entry: Annotated[str | None, Option(metavar="NAME", help="Which of the file's sets of weights to take.")] = None,
    key_map: Annotated[str | None, Option(metavar="FILE.toml", help="Renames the starts of keys.")] = None,
    heights: Annotated[str, Option(metavar="raw|normalized", help="What the network was trained on.")] = "raw",
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Make a model of network weights that were trained elsewhere."""
    results.show_import(_call(context))


@app.command("map")
def map_survey(
    context: typer.Context,
    lidar: options.Lidar,
    model: options.ModelFolder,
    output: options.Output,
    cell: options.Cell = None,
    origin: options.Origin = None,
    bounds: options.Bounds = None,
    sites: Annotated[str | None, Option(metavar="FILE", help="Polygons with a field `site`.")] = None,
    site: Annotated[str | None, Option(metavar="NAME", help="The model's site that the whole map lies in.")] = None,
    mask: Annotated[str | None, Option(metavar="FILE", help="Polygons outside which the model is not run.")] = None,
    crs: options.Crs = None,
    source_crs: options.SourceCrs = None,
    heights: options.Heights = "raw",
    delivery: options.Delivery = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    tls_ca_file: options.TlsCaFile = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    wait: options.Wait = None,
    scratch: options.Scratch = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Map a model's targets over a survey. Run it again to resume or update."""
    results.show_run(_call(context))


@app.command()
def status(
    context: typer.Context,
    folder: Annotated[str, Argument(metavar="OUT", help="The output of `mapper map` or `mapper metrics`.")],
    json: Annotated[bool, Option("--json", help="Print all as JSON.")] = False,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE.png", help="Draw the map.")] = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Show how far a run is and what has failed, also while it runs."""
    from mapper.cli.status import show

    del context.params["json"]
    show(mapper.status(**api_options(context)), as_json=json)
