"""From a list of trees to the values of their plots."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mapper.errors import InputError, choices, listing
from mapper.field.equations import Equation
from mapper.field.plots import COLUMNS, SIZES, Plot
from mapper.field.table import Table, key
from mapper.field.units import quantity_of, read_quantity
from mapper.grid import M2_PER_HA

MEASURES = ("dbh_cm", "height_m", "wood_density", "agb_kg", "volume_m3", "stems_ha", "count", "distance_m")
# Where one of these tells trees apart, some of them are usually dead.
_STATUS_COLUMNS = ("status", "tree_status", "statuscd", "state", "dead", "alive", "live")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Protocol:
    """Which trees count, on what area, and with which equations."""

    min_dbh_cm: float
    subplots: Mapping[float, float]
    """Trees under each diameter in cm were counted only within that radius in metres."""
    only: Mapping[str, Sequence[str]]
    """The values that a tree must have in these columns. `*` is any."""
    equations: Mapping[str, Equation]
    """For agb_kg and volume_m3, in place of those columns."""


@dataclass(frozen=True)
class Tally:
    values: dict[str, NDArray[np.float64]]
    """For each plot, by column."""
    counted: int
    left_out: dict[str, int]
    """Rows of the list, by reason."""


def plots_of_trees(trees: Table) -> Table:
    """A plot table from the columns that describe a plot and are the same for all its trees."""
    ids = trees.texts("plot_id")
    rows = {plot_id: [""] * len(trees.header) for plot_id in ids}
    header = [""] * len(trees.header)
    for name in COLUMNS:
        if (position := trees.position(name)) is None:
            continue
        header[position] = trees.header[position]
        for row, (plot_id, cells) in enumerate(zip(ids, trees.rows, strict=True)):
            # A plot's details are often typed on one of its rows alone.
            rows[plot_id][position] = known = rows[plot_id][position] or cells[position]
            if cells[position] not in ("", known):
                header[position] = ""
                if name in (*SIZES, "site"):
                    raise InputError(
                        f"{trees.where(row)}: {trees.heading(name)} is {cells[position]!r}, but {known!r} earlier in "
                        f"plot {plot_id}. Correct it, or give nested subplots with --subplot or a column stems_ha."
                    )
    first_lines = dict(zip(reversed(ids), reversed(trees.lines), strict=True))
    return replace(trees, header=header, rows=list(rows.values()), lines=[first_lines[plot_id] for plot_id in rows])


def tally(trees: Table, plots: Sequence[Plot], protocol: Protocol) -> Tally:
    """Sum the trees into their plots. A plot with none gets zeros."""
    plot_of_tree, dbh_cm = _plot_numbers(trees, plots), read_quantity(trees, "dbh_cm")
    radius_m = np.full(len(dbh_cm), np.inf)
    for below_cm in sorted(protocol.subplots, reverse=True):
        radius_m[dbh_cm < below_cm] = protocol.subplots[below_cm]
    described = np.any([np.nan_to_num(trees.numbers(name)) > 0 for name in ("height_m", "agb_kg", "volume_m3")], axis=0)
    # A row with no measurement stands for a plot with no trees, and so is its plot's only row.
    is_tree = (dbh_cm > 0) | described | (np.isnan(dbh_cm) & (np.bincount(plot_of_tree)[plot_of_tree] > 1))
    reasons = {
        "with no diameter above 0": ~is_tree,
        "by --only": ~_chosen(trees, protocol.only, is_tree),
        f"under {protocol.min_dbh_cm:g} cm": dbh_cm < protocol.min_dbh_cm,
        "beyond their subplot": read_quantity(trees, "distance_m") > radius_m,
    }
    counted, left_out = np.ones(len(dbh_cm), np.bool_), {}
    for reason, rows in reasons.items():
        left_out[reason] = int(np.count_nonzero(counted & rows))
        counted &= ~rows
    trees.refuse("dbh_cm", dbh_cm, counted & np.isnan(dbh_cm), "but every tree needs one. Fill it in, or use --only.")
    per_ha = _expansion(trees, [plots[i] for i in plot_of_tree.tolist()], radius_m, counted)

    per_tree = {}
    for total, name, factor in (("agb_mg_ha", "agb_kg", 1e-3), ("volume_m3_ha", "volume_m3", 1)):
        if name in protocol.equations or trees.has(name):
            per_tree[total] = factor * _tree_values(trees, name, protocol.equations.get(name), counted)
    per_tree |= {"basal_area_m2_ha": math.pi * (dbh_cm / 200) ** 2, "stems_ha": np.ones(len(dbh_cm))}
    values = {
        name: np.bincount(plot_of_tree[counted], (per_ha * each)[counted], len(plots)).astype(np.float64)
        for name, each in per_tree.items()
    }
    for name, column in values.items():
        if column.max() > (highest := quantity_of(name).highest):
            where = plots[int(column.argmax())].where
            raise InputError(
                f"{where} would have {name} {column.max():,.0f}, over the limit of {highest:,}. "
                "Check the units of its trees and its size, and that the equations give kg and m³."
            )
    return Tally(values, int(counted.sum()), {reason: count for reason, count in left_out.items() if count})


def _plot_numbers(trees: Table, plots: Sequence[Plot]) -> NDArray[np.int64]:
    numbers, ids = {plot.id: number for number, plot in enumerate(plots)}, trees.texts("plot_id")
    for row, plot_id in enumerate(ids):
        if plot_id not in numbers:
            raise InputError(f"{trees.where(row)}: the plot table has no plot {plot_id!r}. {choices(plot_id, numbers)}")
    return np.array([numbers[plot_id] for plot_id in ids])


def _chosen(trees: Table, only: Mapping[str, Sequence[str]], is_tree: NDArray[np.bool_]) -> NDArray[np.bool_]:
    for name in set(_STATUS_COLUMNS).difference(map(key, only)):
        if len(found := sorted(set(np.array(trees.texts(name))[is_tree].tolist()))) > 1:
            raise InputError(
                f"{trees.file} tells trees apart by {trees.heading(name)}: {listing(map(repr, found), 10)}. Say which "
                f"count, as in --only {name}={found[-1]}, or count them all with --only '{name}=*'."
            )
    chosen = np.ones(len(is_tree), np.bool_)
    for name, wanted in only.items():
        trees.require(name)
        labels = np.array([text.casefold() for text in trees.texts(name)])
        absent = [value for value in wanted if value != "*" and value.casefold() not in labels]
        for value in absent:
            message = f"--only: no tree has {name} {value!r}. {choices(value, np.unique(labels).tolist())}"
            if len(absent) == len(wanted):
                raise InputError(message)
            _log.warning(message)
        if "*" not in wanted:
            chosen &= np.isin(labels, [value.casefold() for value in wanted])
    return chosen


def _expansion(
    trees: Table, plots: Sequence[Plot], radius_m: NDArray[np.float64], counted: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """The stems per hectare that each row stands for. `plots` holds each row's plot."""
    if trees.has("stems_ha"):
        if np.isfinite(radius_m).any():
            raise InputError(f"{trees.file} has a column stems_ha. Leave out --subplot, or add --column stems_ha=.")
        _log.info(f"Each tree stands for the stems per hectare in its column {trees.heading('stems_ha')}.")
        per_ha = _needed(trees, "stems_ha", counted)
    else:
        plot_m2, subplot_m2 = np.array([plot.area_m2 for plot in plots]), math.pi * radius_m**2
        for row in np.flatnonzero(counted & np.isnan(plot_m2))[:1]:
            raise InputError(
                f"{plots[row].where} has no size. Give its radius_m, side_m or area_m2, in a table named by --plots "
                "or as in --fill radius_m=15."
            )
        # A radius is often rounded, as 11.3 m is for 400 m².
        for row in np.flatnonzero(np.isfinite(radius_m) & (subplot_m2 > 1.02 * plot_m2))[:1]:
            raise InputError(f"{plots[row].where} is smaller than a subplot of {radius_m[row]:g} m. Check --subplot.")
        per_ha = M2_PER_HA / np.minimum(plot_m2, subplot_m2)
    return per_ha * np.nan_to_num(read_quantity(trees, "count"), nan=1)


def _needed(trees: Table, name: str, counted: NDArray[np.bool_]) -> NDArray[np.float64]:
    trees.require(name, f"Name another with --column {name}=NAME, or give one value with --fill {name}=VALUE.")
    values = read_quantity(trees, name) if name in MEASURES else trees.numbers(name)
    trees.refuse(
        name, values, counted & np.isnan(values), f"but this tree needs one. Fill it in, or use --fill {name}=."
    )
    return values


def _tree_values(trees: Table, name: str, equation: Equation | None, counted: NDArray[np.bool_]) -> NDArray[np.float64]:
    if equation is None:
        return _needed(trees, name, counted)
    inputs = {column: _needed(trees, column, counted) for column in equation.names}
    for column in inputs.keys() & {"height_m", "wood_density"}:
        trees.refuse(column, inputs[column], counted & (inputs[column] == 0), "which no tree has. Fill it in.")
    values = np.broadcast_to(equation(inputs), len(counted))
    for row in np.flatnonzero(counted & ~(np.isfinite(values) & (values >= 0)))[:1]:
        given = ", ".join(f"{column} {found[row]:g}" for column, found in inputs.items())
        raise InputError(
            f"{trees.where(row)}: the equation for {name} gives {values[row]:g} from {given}. "
            "Correct the tree or the equation, or bound it as in max(0, ...)."
        )
    return np.where(counted, values, 0)
