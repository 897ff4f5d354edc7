"""A column's values in the unit that its name gives, and the values that no forest has."""

import logging
import math
import re
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mapper.errors import InputError, listing
from mapper.field.table import Table, key
from mapper.grid import M2_PER_HA
from mapper.quality import TALLEST_CANOPY_M

# Products store draws as float16, whose largest value is 65,504.
LARGEST_TARGET = 30_000
_ACRE_HA, _FOOT_M, _POUND_MG = 0.40468564224, 0.3048, 0.45359237e-3
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantity:
    factors: dict[str, float] = field(default_factory=dict)
    """From each unit to the first. One that ends in /plot is then divided by the plot's hectares."""
    highest: float = math.inf
    usual_median: tuple[float, float] = (0, math.inf)
    """Outside this, the unit is more likely wrong than the forest unusual. Stating the unit lifts the check."""


def _per_area(amounts: dict[str, float]) -> dict[str, float]:
    areas = {"ha": 1, "m2": M2_PER_HA, "acre": 1 / _ACRE_HA, "ac": 1 / _ACRE_HA, "plot": 1}
    return {f"{unit}/{area}": factor * share for area, share in areas.items() for unit, factor in amounts.items()}


_MASS = {"Mg": 1, "t": 1, "tonnes": 1, "kg": 1e-3, "g": 1e-6, "lb": _POUND_MG, "short tons": 2000 * _POUND_MG}
_LENGTH_M = {"m": 1, "dm": 0.1, "cm": 0.01, "mm": 0.001, "ft": _FOOT_M}
_DIAMETER_CM = {"cm": 1, "mm": 0.1, "m": 100, "in": 2.54}
# By the ending of a name. The limits lie above old coast redwood, the heaviest forest known.
_QUANTITIES = {
    "_mg_ha": Quantity(_per_area(_MASS), 6000, (0, 1500)),
    "_m3_ha": Quantity(_per_area({"m3": 1, "dm3": 1e-3, "ft3": _FOOT_M**3}), 15_000, (0, 3000)),
    "_m2_ha": Quantity(_per_area({"m2": 1, "cm2": 1e-4, "ft2": _FOOT_M**2}), 500, (0, 120)),
    "stems_ha": Quantity(_per_area({"stems": 1, "trees": 1, "n": 1})),
    "dbh_cm": Quantity(_DIAMETER_CM | {f"girth {u}": f / math.pi for u, f in _DIAMETER_CM.items()}, 1500, (1, 100)),
    "height_m": Quantity(_LENGTH_M, TALLEST_CANOPY_M),
    "wood_density": Quantity({"g/cm3": 1, "kg/m3": 1e-3}, 1.5),
    "area_m2": Quantity({"m2": 1, "ha": M2_PER_HA, "acre": _ACRE_HA * M2_PER_HA, "ft2": _FOOT_M**2}),
    "_kg": Quantity({"kg": 1} | {unit: 1000 * factor for unit, factor in _MASS.items()}, 2e6),
    "_m3": Quantity({"m3": 1, "dm3": 1e-3, "ft3": _FOOT_M**3}, 2000),
    "_cm": Quantity(_DIAMETER_CM),
    "_m": Quantity(_LENGTH_M),
}


def quantity_of(name: str) -> Quantity:
    return next((quantity for ending, quantity in _QUANTITIES.items() if name.endswith(ending)), Quantity())


def read_quantity(
    table: Table, name: str, *, area_m2: NDArray[np.float64] | None = None, highest: float = math.inf
) -> NDArray[np.float64]:
    """Values of 0 or more, and NaN for blanks. `area_m2` is that of each row's plot."""
    quantity, values = quantity_of(name), table.numbers(name)
    table.refuse(name, values, values < 0, "but cannot be negative. Leave a missing value blank.")
    own, unit = next(iter(quantity.factors), ""), _stated_unit(table, name, quantity)
    converted = values * quantity.factors.get(unit, 1)
    if unit.endswith("/plot"):
        area_m2 = np.full(len(values), np.nan) if area_m2 is None else area_m2
        table.refuse(name, values, np.isnan(area_m2) & ~np.isnan(values), "for a plot of unknown size. Add area_m2.")
        converted *= M2_PER_HA / area_m2
    if quantity.factors.get(unit, 1) != 1 or unit.endswith("/plot"):
        _log.info(f"{table.heading(name)} is converted from {unit} to {own}.")
    advice = f"Correct it, or give its unit with --unit {name}=UNIT." if own else "Give it in larger units."
    highest = min(highest, quantity.highest)
    limit = f"{highest:,g} {own}".strip()
    table.refuse(name, values, converted > highest, f"which is over the limit of {limit}. {advice}")
    low, high = quantity.usual_median
    median = np.median(converted[converted > 0]) if (converted > 0).any() else low
    if key(name) not in table.reading.units and not low <= median <= high:
        raise InputError(
            f"{table.file}: the median of {table.heading(name)} would be {median:,g} {own}, which is not "
            f"plausible. Give its unit with --unit {name}=UNIT, even if that is {own}."
        )
    return converted


def _stated_unit(table: Table, name: str, quantity: Quantity) -> str:
    """By the user, or else by the end of the heading. Blank if by neither."""
    units = {_spelling(unit): unit for unit in quantity.factors}
    known = f"Choose from: {listing(units.values(), 40)}." if units else "Its name does not end in a unit."
    if key(name) in table.reading.units:
        if (unit := units.get(_spelling(given := table.reading.units[key(name)]))) is None:
            raise InputError(f"--unit cannot convert {name} from {given!r}. {known}")
        return unit
    heading = f"_{_spelling(table.heading(name))}"
    if endings := [ending for ending in units if heading.endswith(f"_{ending}")]:
        unit = units[max(endings, key=len)]
        is_girth = re.search("_(girth|circumference|gbh|cbh)_", heading)
        return f"girth {unit}" if is_girth and f"girth {unit}" in quantity.factors else unit
    if name.endswith("_ha") and units and re.search("_(kg|t|mg|m3|m2|acre|ac|plot)$", heading):
        raise InputError(
            f"{table.file}: the heading {table.heading(name)!r} does not say what amount on what area it holds. "
            f"Give its unit with --unit {name}=UNIT. {known}"
        )
    return ""


def _spelling(unit: str) -> str:
    """So that kg m⁻², KG/M2 and kg per m² are one."""
    return key(unit).removesuffix("_1").replace("_m_2", "_m2").replace("_per_", "_")
