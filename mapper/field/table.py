"""A user's table, whatever file it came from, and CSV that spreadsheets can safely open."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mapper.errors import InputError, choices
from mapper.storage import Location

LONGITUDES = ("longitude", "lon", "long", "lng")
# Headings that are taken for one of our names where the table has none by that name.
_ALIASES = {
    "plot_id": ("plotid", "plot"),
    "x": ("easting", "x_m", *LONGITUDES),
    "y": ("northing", "y_m", "latitude", "lat"),
    "crs": ("epsg",),
    "radius_m": ("radius_ft", "radius"),
    "area_m2": ("area_ha",),
    "field_year": ("field_date", "census_year", "census_date"),
    "lidar_year": ("lidar_date", "flight_year", "flight_date"),
    "dbh_cm": ("dbh_mm", "dbh_in", "dbh_m", "dbh", "girth_cm", "girth_mm"),
    "height_m": ("height_dm", "height_cm", "height_ft", "height"),
    "fraction": ("carbon_fraction",),
    "fraction_sd": ("carbon_fraction_sd",),
    "root_shoot": ("root_to_shoot", "root_shoot_ratio", "root_to_shoot_ratio"),
    "wood_density": ("wood_density_g_cm3", "wood_density_kg_m3"),
}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = {
    ".": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([,'’\s]\d{3})+|(?=\.\d))(\.\d*)?(e[+-]?\d+)?", re.IGNORECASE),  # noqa: RUF001
    ",": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([.'’\s]\d{3})+|(?=,\d))(,\d*)?(e[+-]?\d+)?", re.IGNORECASE),  # noqa: RUF001
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Typed(str):
    """The text of a value that is known to be a number, written as Python would."""


def key(name: str) -> str:
    """What is left of a heading without its case and punctuation.

    >>> key(" Volume (m³/ha)")
    'volume_m3_ha'
    """
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


@dataclass(frozen=True)
class Reading:
    """What the user says about a table. Each is by our name for a column."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """The table's own heading. An empty one hides the column."""
    fill: Mapping[str, object] = field(default_factory=dict)
    """The value of blank cells, and of all if there is no such column."""
    units: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for option, given in list(vars(self).items()):
            object.__setattr__(self, option, {key(name): value for name, value in given.items()})

    def headings(self, name: str) -> list[str]:
        """Those that may stand for our name, best first."""
        if key(name) in self.columns:
            return list(filter(None, [self.columns[key(name)]]))
        return [name, *_ALIASES.get(name, ())]

    def check(self, quantities: Sequence[str], others: Sequence[str]) -> None:
        """Refuse names that would go unheeded."""
        every = [*quantities, *others]
        options = ("--column", self.columns, every), ("--fill", self.fill, every), ("--unit", self.units, quantities)
        for option, given, known in options:
            for name in sorted(given.keys() - map(key, known)):
                raise InputError(f"{option} cannot set {name!r}. {choices(name, dict.fromkeys(known))}")


def _decimal_marks(texts: Iterable[str]) -> set[str]:
    """The marks that some text needs in order to be a number. "1,234" fits both, and so needs neither."""
    written = {text for text in texts if not isinstance(text, Typed)}
    fits = ([mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)] for text in written)
    return {marks[0] for marks in fits if len(marks) == 1}


@dataclass(frozen=True)
class Table:
    """Columns are asked for by our names, or by their headings."""

    file: Location
    header: list[str]
    rows: list[list[str]]
    lines: list[str]
    """What a message calls each row, such as "line 2"."""
    reading: Reading
    commas_separate: bool = False
    _parsed: dict[str, NDArray[np.float64]] = field(default_factory=dict, init=False, compare=False)

    def position(self, name: str) -> int | None:
        for heading in self.reading.headings(name):
            found = [i for i, own in enumerate(self.header) if own.casefold() == heading.strip().casefold()]
            found = found or [i for i, own in enumerate(self.header) if key(own) == key(heading) != ""]
            if len(found) > 1:
                raise InputError(f"{self.file} has {len(found)} columns named {heading!r}. Rename all but one.")
            if found:
                return found[0]
        return None

    def heading(self, name: str) -> str:
        position = self.position(name)
        return self.reading.columns.get(key(name)) or name if position is None else self.header[position]

    def has(self, name: str) -> bool:
        return self.position(name) is not None or self._filler(name) != ""

    def require(self, name: str, advice: str = "") -> None:
        if not self.has(name):
            heading = self.heading(name)
            raise InputError(
                f"{self.file} has no column {heading!r}. {choices(heading, filter(None, self.header))} {advice}".strip()
            )

    def unused(self, names: Iterable[str]) -> list[str]:
        """The headings of all other columns."""
        used = set(map(self.position, names))
        return [heading for position, heading in enumerate(self.header) if heading and position not in used]

    def where(self, row: int) -> str:
        return f"{self.file}, {self.lines[row]}"

    def texts(self, name: str) -> list[str]:
        """As written, for names and labels, of which "NA" may be one. Blank if there is no such column."""
        position, filler = self.position(name), self._filler(name)
        return [filler if position is None else row[position] or filler for row in self.rows]

    def values(self, name: str) -> list[str]:
        """Blank where the value, or the whole column, is missing."""
        filler = self._filler(name)
        return [filler if text.casefold() in _MISSING else text for text in self.texts(name)]

    def numbers(self, name: str) -> NDArray[np.float64]:
        """NaN where the value, or the whole column, is missing."""
        if not self.has(name):
            return np.full(len(self.rows), np.nan)
        if name not in self._parsed:
            self._parsed[name] = self._parse(name)
        return self._parsed[name].copy()

    def _parse(self, name: str) -> NDArray[np.float64]:
        texts = [text.replace("−", "-") if "−" in text else text for text in self.values(name)]
        # A long list repeats few values, so each is read once, at its first row.
        first_rows = {text: row for row, text in reversed(list(enumerate(texts))) if not isinstance(text, Typed)}
        marks = _decimal_marks(first_rows)
        if not marks and any("." in text or "," in text for text in first_rows):
            marks = self._usual_marks
        ordered = sorted(first_rows.items(), key=lambda item: item[1])
        read = {text: self._number(text, marks or {"."}, row, name) for text, row in ordered}
        numbers = np.array([float(text) if isinstance(text, Typed) else read[text] for text in texts])
        self.refuse(name, numbers, np.isinf(numbers), "which is no measurement. Correct it, or leave it blank.")
        return numbers

    def refuse(self, name: str, values: NDArray[np.float64], wrong: NDArray[np.bool_], rule: str) -> None:
        for row in np.flatnonzero(wrong)[:1]:
            value = "blank" if math.isnan(values[row]) else f"{values[row]:g}"
            raise InputError(f"{self.where(row)}: {self.heading(name)} is {value}, {rule}")

    def _filler(self, name: str) -> str:
        text = str(self.reading.fill.get(key(name), "")).strip()
        return Typed(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else text

    @cached_property
    def _usual_marks(self) -> set[str]:
        """For a column that does not show its own decimal mark: those of the other columns."""
        marks = _decimal_marks(text for row in self.rows for text in row)
        return marks or ({"."} if self.commas_separate else set(_NUMBER))

    def _number(self, text: str, marks: set[str], row: int, name: str) -> float:
        if not text:
            return math.nan
        readings = _readings(text, marks)
        if len(readings) > 1:
            raise InputError(
                f"{self.where(row)}: {self.heading(name)} {text!r} could be {min(readings):g} or {max(readings):g}. "
                "Save the table with decimal points and no thousands separators."
            )
        if not readings or not math.isfinite(value := readings.pop()):
            raise InputError(
                f"{self.where(row)}: {self.heading(name)} {text!r} is not a number. Correct it, or leave it blank."
            )
        return value


def _readings(text: str, marks: set[str]) -> set[float]:
    fitting = (mark for mark in marks if _NUMBER[mark].fullmatch(text))
    return {float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", ".")) for mark in fitting}


def unescaped(text: str) -> str:
    """Undo what `write_table` does to text."""
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_STARTS) else text


def write_table(file: Location, header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. NaN and None are left blank."""

    def cell(value: str | float | None) -> str:
        if isinstance(value, str):
            return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
        return "" if value is None or math.isnan(value) else str(value)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([cell(value) for value in row] for row in (header, *rows))
    file.write_bytes(text.getvalue().encode())
