"""`mapper plots`."""

import logging
import math
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.api.options import check_range, claim_table
from mapper.errors import InputError, listing
from mapper.field.equations import MOSO_MIN_DBH_CM, NAMED, Equation
from mapper.field.formats import read_table, table_location
from mapper.field.plots import COLUMNS, SIZES, Plot, read_plots
from mapper.field.table import Reading, Table, key, write_table
from mapper.field.trees import MEASURES, Protocol, plots_of_trees, tally
from mapper.field.units import read_quantity
from mapper.progress import Listener
from mapper.storage import Location, PathLike

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlotValues:
    columns: dict[str, NDArray[Any]]
    """`plot_id`, and the values that were computed."""
    trees: int
    """The rows that were counted."""
    left_out: dict[str, int]
    """The other rows, by reason."""


def plots(
    trees: PathLike,
    *,
    output: PathLike | None = None,
    plots: PathLike | None = None,
    equation: str | None = None,
    volume_equation: str | None = None,
    min_dbh: float | None = None,
    subplots: Mapping[float, float] | Mapping[str, str] | None = None,
    only: Mapping[str, str | Iterable[str]] | None = None,
    columns: Mapping[str, str] | None = None,
    fill: Mapping[str, object] | None = None,
    units: Mapping[str, str] | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> PlotValues:
    """Sum a tree list to biomass, volume, basal area and stems per hectare, and write a plot table to `output`.

    docs/trees.md describes the options.
    """
    protocol = _protocol(equation, volume_equation, min_dbh, subplots or {}, only or {})
    reading = Reading(columns or {}, fill or {}, units or {})
    named = [name for parsed in protocol.equations.values() for name in parsed.names]
    reading.check([*MEASURES, *SIZES], [*COLUMNS, *named, *protocol.only])
    sources = [table_location(source)[0] for source in (trees, plots) if source is not None]
    file = None if output is None else claim_table(Location.of(output), sources, overwrite=overwrite)
    tree_table = read_table(trees, ["plot_id", "dbh_cm"], reading)
    plot_table = None if plots is None else read_table(plots, ["plot_id", "wkt", "site", "crs", *SIZES], reading)
    for name in filter(reading.columns.get, reading.columns):
        if not (plot_table and plot_table.has(name)):
            tree_table.require(name)
    tree_table = _identified(tree_table)
    tree_table.require("dbh_cm", "Name another with --column dbh_cm=NAME.")
    if plot_table is None:
        _log.info("With no --plots, a plot that has no trees is known only if the list has a row for it.")
    plot_table = _identified(plot_table) if plot_table else plots_of_trees(tree_table)
    found = read_plots(plot_table, outlines=False)
    result = tally(tree_table, found, protocol)
    if "agb_mg_ha" not in result.values:
        _log.warning("There is no biomass: the list has no column agb_kg, and no --equation was given.")
    if empty := [plot.id for plot, stems in zip(found, result.values["stems_ha"], strict=True) if not stems]:
        _log.warning(f"{len(empty)} plots have no tree that counts, and get zeros: {listing(empty, most=10)}.")
    values = {name: column.round(4) for name, column in result.values.items()}
    if file:
        table = _carried_columns(plot_table, found, file, list(values)) | values
        write_table(file, list(table), zip(*table.values(), strict=True))
    return PlotValues({"plot_id": np.array([plot.id for plot in found])} | values, result.counted, result.left_out)


def _protocol(
    equation: str | None,
    volume_equation: str | None,
    min_dbh_cm: float | None,
    subplots: Mapping[Any, Any],
    only: Mapping[str, str | Iterable[str]],
) -> Protocol:
    check_range("--min-dbh", min_dbh_cm, 0, 200)
    equations, name = {}, (equation or "").strip().lower()
    if equation:
        equations["agb_kg"] = Equation.parse(NAMED.get(name, equation), "--equation")
        if name.isidentifier() and name not in NAMED:
            raise InputError(f"There is no equation {equation!r}. Choose from {listing(NAMED)}, or write your own.")
    if volume_equation:
        equations["volume_m3"] = Equation.parse(volume_equation, "--volume-equation")
    try:
        radii_m = {float(below_cm): float(radius_m) for below_cm, radius_m in subplots.items()}
    except ValueError:
        radii_m = {math.nan: math.nan}
    ordered = [0, *(radii_m[below_cm] for below_cm in sorted(radii_m)), math.inf]
    if not (all(below_cm > 0 for below_cm in radii_m) and (np.diff(ordered) > 0).all()):
        raise InputError(
            "--subplot takes DBH=RADIUS, with wider circles for thicker trees: "
            "--subplot 10=3.5 counts trees under 10 cm within 3.5 m."
        )
    wanted = {c: re.split(r"\s*,\s*", v.strip()) if isinstance(v, str) else list(map(str, v)) for c, v in only.items()}
    usual_cm = MOSO_MIN_DBH_CM if name == "moso" else 0
    return Protocol(usual_cm if min_dbh_cm is None else min_dbh_cm, radii_m, wanted, equations)


def _identified(table: Table) -> Table:
    """Only one of the two tables may need the other name for its ids."""
    if not table.has("plot_id"):
        others = {name: heading for name, heading in table.reading.columns.items() if name != "plot_id"}
        if (plain := replace(table, reading=replace(table.reading, columns=others))).has("plot_id"):
            return plain
    table.require("plot_id", "Name another with --column plot_id=NAME.")
    return table


def _carried_columns(
    table: Table, found: Sequence[Plot], output: Location, computed: Sequence[str]
) -> dict[str, Sequence[Any]]:
    """The plot table's columns, under our names and in our units, so that `fit` reads them with no options."""
    carried: dict[str, Any] = {name: table.texts(name) for name in COLUMNS if table.has(name)}
    carried |= {name: table.numbers(name) for name in carried.keys() & {"x", "y", "gap_days"}}
    carried |= {name: read_quantity(table, name) for name in carried.keys() & set(SIZES)}
    if any(plot.crs for plot in found):
        carried["crs"] = [plot.crs or "" for plot in found]
    if "laz" in carried:
        carried["laz"] = [_path_from(output, plot.cloud) for plot in found]
    used = {table.position(name) for name in COLUMNS}
    for position, heading in enumerate(table.header):
        if key(heading) in computed:
            _log.warning(f"The column {heading} of {table.file} is replaced by the value from the trees.")
        elif heading and position not in used and key(heading) not in COLUMNS:
            carried[heading] = _plain_column(table, heading)
    return carried


def _plain_column(table: Table, heading: str) -> Sequence[Any]:
    """Codes such as 007 stay as they are. Numbers with a decimal comma or a minus sign are rewritten."""
    texts = table.texts(heading)
    if any("," in text or text.startswith(("-", "−")) for text in texts):
        with suppress(InputError):
            return table.numbers(heading).tolist()
    return texts


def _path_from(table: Location, cloud: Location | None) -> str:
    if cloud and cloud.is_local and table.is_local:
        return posixpath.relpath(cloud.path, table.parent.resolve().path)
    return str(cloud or "")
