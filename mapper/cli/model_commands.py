"""The commands that work on plots and models. Each option is a keyword of the Python function of the same name."""

from typing import Annotated

import typer
from typer import Argument, Option

from mapper.cli import options, results
from mapper.cli.arguments import call

app = typer.Typer()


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
    results.show_plots(call(context), output)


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
    results.show_fit(call(context))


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
    results.show_comparison(call(context))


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
    results.show_predictions(call(context), output)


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
    results.show_validation(call(context))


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
    results.show_import(call(context))
