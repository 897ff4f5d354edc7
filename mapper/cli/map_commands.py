"""The commands that make and read maps. Each option is a keyword of the Python function of the same name."""

from typing import Annotated

import typer
from typer import Argument, Option

import mapper
from mapper.cli import estimates, inspection, options, results
from mapper.cli.arguments import api_options, call

app = typer.Typer()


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
    inspection.show(call(context), as_json=json)


@app.command()
def metrics(
    context: typer.Context,
    lidar: options.Lidar,
    output: options.Output,
    cell: options.Cell = None,
    model: Annotated[str | None, Option(metavar="MODEL", help="Use this model's settings and cell size.")] = None,
    settings: options.Settings = None,
    origin: options.Origin = None,
    align: options.Align = None,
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
    results.show_run(call(context))


@app.command("map")
def map_survey(
    context: typer.Context,
    lidar: options.Lidar,
    model: options.ModelFolder,
    output: options.Output,
    cell: options.Cell = None,
    origin: options.Origin = None,
    align: options.Align = None,
    bounds: options.Bounds = None,
    sites: Annotated[str | None, Option(metavar="FILE", help="Polygons with a field `site`, or a raster.")] = None,
    site: Annotated[str | None, Option(metavar="NAME", help="The model's site that the whole map lies in.")] = None,
    site_codes: Annotated[
        list[str] | None, Option("--site-code", metavar="VALUE=NAME", help="A site in that raster. Repeatable.")
    ] = None,
    mask: Annotated[str | None, Option(metavar="FILE", help="Map only inside these polygons, or this raster.")] = None,
    mask_values: Annotated[
        list[str] | None, Option(metavar="A,B", help="That raster's values that are inside.")
    ] = None,
    carbon: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Set fraction, root_shoot, either's _sd, or source. Repeatable."),
    ] = None,
    strata: Annotated[str | None, Option(metavar="FILE", help="Polygons with a field `stratum`, or a raster.")] = None,
    factors: Annotated[str | None, Option(metavar="TABLE", help="The factors of carbon of each stratum.")] = None,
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
    """Map a model's targets from lidar, or from stored variables. Run it again to resume or update."""
    results.show_run(call(context))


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


@app.command()
def totals(
    context: typer.Context,
    folder: Annotated[str, Argument(metavar="OUT", help="The output of `mapper map` or `mapper change`.")],
    output: Annotated[str | None, Option("--output", "-o", metavar="TABLE.csv", help="Where to write.")] = None,
    zones: Annotated[str | None, Option(metavar="FILE", help="Polygons.  [default: the whole map]")] = None,
    zone_field: Annotated[str | None, Option(metavar="FIELD", help="Names the zones.  [default: zone or name]")] = None,
    correlation_range: Annotated[
        float | None, Option(metavar="METRES", help="How far residuals correlate.  [default: the model's]")
    ] = None,
    correlated_fraction: Annotated[
        float | None, Option(metavar="0..1", help="How much of their variance does.  [default: the model's]")
    ] = None,
    plots: Annotated[
        str | None, Option(metavar="PLOTS", help="A probability sample, for the model-assisted estimate.")
    ] = None,
    columns: options.Columns = None,
    fill: options.Fill = None,
    units: options.Units = None,
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Give means and totals with intervals, for the whole map or for zones."""
    estimates.show_totals(call(context), output)


@app.command()
def change(
    context: typer.Context,
    before: Annotated[str, Argument(metavar="BEFORE", help="The output of `mapper map` for the earlier survey.")],
    after: Annotated[str, Argument(metavar="AFTER", help="That for the later one, on the same grid.")],
    output: options.Output,
    stable: Annotated[str | None, Option(metavar="FILE", help="Polygons of forest that has not changed.")] = None,
    residual_correlation: Annotated[
        float, Option(metavar="0..1", help="Between a cell's residuals at the two dates.")
    ] = 0.0,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    tls_ca_file: options.TlsCaFile = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    wait: options.Wait = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Map the change in stocks between two surveys."""
    estimates.show_change(call(context))
