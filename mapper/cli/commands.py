"""The `mapper` command, and its simulations."""

from typing import Annotated

import typer
from typer import Argument, Option

import mapper
from mapper.cli import map_commands, model_commands, options, results
from mapper.cli.arguments import call

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
    results.show_demo(call(context))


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
    results.show_simulation(call(context))


app.add_typer(model_commands.app)
app.add_typer(map_commands.app)
