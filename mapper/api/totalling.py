"""`mapper totals`."""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mapper import crs
from mapper.api.options import check_range, check_run, claim_table
from mapper.engine.output import Finished
from mapper.engine.workers import core_count
from mapper.errors import InputError, listing
from mapper.field.formats import read_table, table_location
from mapper.field.plots import COLUMNS, SIZES, read_plots, read_target
from mapper.field.table import Reading, write_table
from mapper.models.correlation import Correlation
from mapper.products.stored import Product
from mapper.products.totals.rows import Row
from mapper.products.totals.table import own_correlations, totals_table
from mapper.products.totals.zones import Zone
from mapper.progress import Listener
from mapper.storage import Location, PathLike

if TYPE_CHECKING:
    from mapper.field.areas import Areas
    from mapper.products.totals.assisted import Sample

_NAME_FIELDS = ("zone", "name")
_LONGEST_RANGE_M = 1_000_000
_log = logging.getLogger(__name__)


def totals(
    folder: PathLike,
    *,
    output: PathLike | None = None,
    zones: PathLike | None = None,
    zone_field: str | None = None,
    correlation_range: float | None = None,
    correlated_fraction: float | None = None,
    plots: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    fill: Mapping[str, object] | None = None,
    units: Mapping[str, str] | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> list[Row]:
    """Means and totals with their intervals, for the whole of the product in `folder` or for `zones`.

    Returns a dict for each zone and layer, and writes them as CSV to `output`. docs/totals.md explains the columns.
    """
    check_run(workers)
    check_range("--correlation-range", correlation_range, 1, _LONGEST_RANGE_M)
    check_range("--correlated-fraction", correlated_fraction, 0, 1)
    if zone_field and zones is None:
        raise InputError("--zone-field needs --zones, the polygons.")
    if (columns or fill or units) and plots is None:
        raise InputError("--column, --fill and --unit are for --plots. To name zones, use --zone-field.")
    product = Finished.open(Location.of(folder)).product
    if not product.description.targets:
        raise InputError(f"{product.folder} holds only lidar variables. Give it to `mapper map` with a model first.")
    sources = [table_location(source)[0] for source in (zones, plots) if source is not None]
    file = None if output is None else claim_table(Location.of(output), sources, overwrite=overwrite)
    areas = {} if zones is None else _read_zones(zones, zone_field, product)
    found = [Zone.of(name, shape, product.raster) for name, shape in areas.items()] or [Zone.whole_map(product.raster)]
    sample = None if plots is None else _read_sample(plots, Reading(columns or {}, fill or {}, units or {}), product)
    correlations = {
        t: _given(own, correlation_range, correlated_fraction) for t, own in own_correlations(product).items()
    }
    assisted = partial(sample.columns, areas) if sample else None
    rows = totals_table(
        product, found, correlations, more_columns=assisted, threads=core_count(workers), listener=progress
    )
    empty = list(dict.fromkeys(row["zone"] for row in rows if not row["area_ha"]))
    if zones is not None and len(empty) == len(found):
        raise InputError(f"No zone of {Location.of(zones)} lies on mapped cells of {product.folder}. Check its CRS.")
    if empty:
        _log.warning(f"{len(empty):,} zones hold no mapped cell, and their totals are blank: {listing(empty)}.")
    if file:
        write_table(file, list(rows[0]), (list(row.values()) for row in rows))
    return rows


def _given(own: Correlation, range_m: float | None, share: float | None) -> Correlation:
    if range_m is None and share is None:
        return own
    source = "given by the user"
    if range_m is None or share is None:
        told, other = ("fraction", "range") if range_m is None else ("range", "fraction")
        source = f"{told} {source}; {other} {own.source}"
    return Correlation(range_m=range_m or own.range_m, share=own.share if share is None else share, source=source)


def _read_zones(source: PathLike, field: str | None, product: Product) -> Areas:
    from mapper.field.areas import overlap, read_polygons  # loads a second copy of GDAL

    polygons = read_polygons(source, product.raster.crs)
    count = len(polygons.shapes)
    if not (field := field or next(filter(None, map(polygons.field, _NAME_FIELDS)), None)):
        distinct = [name for name, values in polygons.fields.items() if len(set(values) - {""}) == count]
        field = min(distinct, key=lambda name: polygons.fields[name][0][0].isdigit(), default=None)
        _log.info(
            f"Zones are named by {f'the field {field}' if field else 'their order'}. --zone-field chooses another."
        )
    names = polygons.names(field) if field else [str(number + 1) for number in range(count)]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        _log.warning(f"Features that share a name are one zone: {listing(repeated)}.")
    areas = polygons.joined(names)
    if pair := overlap(areas):
        _log.warning(
            f"Zones overlap, such as {pair[0]!r} and {pair[1]!r}. Each has its whole total, so do not add them."
        )
    return areas


def _read_sample(source: PathLike, reading: Reading, product: Product) -> Sample:
    from mapper.products.totals.assisted import Sample  # SciPy is slow to load

    description = product.description
    layers = {description.layer(target): target for target in description.targets}
    table = read_table(source, ["plot_id", "x", "y", "wkt", *layers], reading)
    reading.check([*layers, *SIZES], [*COLUMNS, "weight", "cluster"])
    for name in filter(reading.columns.get, reading.columns):
        table.require(name)
    if not any(map(table.has, layers)):
        table.require(name := next(iter(layers)), f"Name another with --column {name}=NAME.")
    plots, xy_m = read_plots(table, outlines=False), []
    for plot in plots:
        if plot.shape is None:
            raise InputError(f"{plot.where} needs x and y, or an outline in wkt. Fill them in.")
        xy_m.append(crs.transform(plot.shape.centroid.coords, plot.crs or product.raster.crs, product.raster.crs))
    # A change may be negative, which no stock is.
    observed = {
        target: table.numbers(layer) if description.change else read_target(table, layer, plots)
        for layer, target in layers.items()
        if table.has(layer)
    }
    weights = table.numbers("weight") if table.has("weight") else np.ones(len(plots))
    table.refuse("weight", weights, ~(weights > 0), "but must be the area that the plot stands for. Correct it.")
    labels = [label or f"\n{row}" for row, label in enumerate(table.texts("cluster"))]
    if table.has("site") and not table.has("cluster") and "cluster" not in reading.columns:
        raise InputError(
            f"{table.file} has sites, which may or may not be the clusters that were sampled. "
            "Add --column cluster=site if they are, and --column cluster= if each plot was sampled on its own."
        )
    sample = Sample.on(product, np.vstack(xy_m), observed, weights, np.unique(labels, return_inverse=True)[1])
    if not len(sample.weights):
        raise InputError(f"No plot of {table.file} lies on a mapped cell. Check its x, y and crs.")
    if missed := len(plots) - len(sample.weights):
        _log.warning(f"{missed:,} of {len(plots):,} plots lie on no mapped cell, and are left out.")
    return sample
