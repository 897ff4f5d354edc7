"""CSV tables as spreadsheets save them, and as spreadsheets can safely open them."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from mapper.errors import InputError, choices
from mapper.storage import Location

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 30
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = {
    ".": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([,'\s]\d{3})+|(?=\.\d))(\.\d*)?(e[+-]?\d+)?", re.IGNORECASE),
    ",": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([.'\s]\d{3})+|(?=,\d))(,\d*)?(e[+-]?\d+)?", re.IGNORECASE),
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _decimal_marks(texts: Iterable[str]) -> set[str]:
    """The marks that some text needs in order to be a number. "1,234" fits both, and so needs neither."""
    fits = ([mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)] for text in texts)
    return {marks[0] for marks in fits if len(marks) == 1}


@dataclass(frozen=True)
class Table:
    """Column names match whatever their case, spaces and hyphens."""

    file: Location
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    delimiter: str

    def has(self, column: str) -> bool:
        return bool(column) and _key(column) in map(_key, self.header)

    def where(self, row: int) -> str:
        return f"{self.file}, line {self.lines[row]}"

    def texts(self, column: str) -> list[str]:
        found = [i for i, name in enumerate(self.header) if _key(name) == _key(column)]
        if not found:
            raise _no_column(self.file, column, self.header)
        if len(found) > 1:
            raise InputError(f"{self.file} has {len(found)} columns named {column!r}. Rename all but one.")
        return [row[found[0]] for row in self.rows]

    def optional_texts(self, column: str) -> list[str]:
        """Blank where the value, or the whole column, is missing."""
        texts = self.texts(column) if self.has(column) else [""] * len(self.rows)
        return ["" if text.casefold() in _MISSING else text for text in texts]

    def numbers(self, column: str) -> list[float]:
        """NaN where the value, or the whole column, is missing."""
        texts = [text.replace("−", "-") for text in self.optional_texts(column)]
        marks = _decimal_marks(texts) or self._usual_marks
        return [self._number(text, marks, row, column) if text else math.nan for row, text in enumerate(texts)]

    @cached_property
    def _usual_marks(self) -> set[str]:
        """For a column that does not show its own decimal mark: those of the other columns."""
        marks = _decimal_marks(text for row in self.rows for text in row)
        return marks or ({"."} if self.delimiter == "," else set(_NUMBER))

    def _number(self, text: str, marks: set[str], row: int, column: str) -> float:
        readings = {
            float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", "."))
            for mark in marks
            if _NUMBER[mark].fullmatch(text)
        }
        if len(readings) > 1:
            raise InputError(
                f"{self.where(row)}: {column} {text!r} could be {min(readings):g} or {max(readings):g}. "
                "Save the table with decimal points and no thousands separators."
            )
        if not readings or not math.isfinite(value := readings.pop()):
            raise InputError(f"{self.where(row)}: {column} {text!r} is not a number. Correct it, or leave it blank.")
        return value


def _no_column(file: Location, column: str, header: Sequence[str]) -> InputError:
    return InputError(f"{file} has no column {column!r}. {choices(column, filter(None, header))}")


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def read_table(file: Location, id_column: str) -> Table:
    """The header is the first row that names `id_column`, so titles above it are passed over."""
    try:
        text = file.read_bytes().decode("utf-8-sig")
        # An outline in WKT can be longer than the default limit.
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        widest: list[str] = []
        for delimiter in _DELIMITERS:
            records = _records(text, delimiter)
            for _, (_, cells) in zip(range(_TITLE_ROWS), records, strict=False):
                if len(cells) > 1 and _key(id_column) in map(_key, cells):
                    return _table(file, cells, list(records), delimiter)
                widest = max(widest, cells, key=lambda row: sum(map(bool, row)))
    except OSError as error:
        raise InputError(f"Cannot open {file}: {error.strerror or error}. Check the path.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{file} is not CSV text in UTF-8. Save it as 'CSV UTF-8'.") from error
    if not widest:
        raise InputError(f"{file} is empty. Check the path.")
    raise InputError(f"{_no_column(file, id_column, widest)} Name another with --column plot_id=NAME.")


def _table(file: Location, header: list[str], records: list[tuple[int, list[str]]], delimiter: str) -> Table:
    if not records:
        raise InputError(f"{file} has a header but no rows. Check the file.")
    for line, cells in records:
        if any(cells[len(header) :]):
            raise InputError(
                f"{file}, line {line} has {len(cells)} values but the header has {len(header)} names. "
                f"Put quotes around values that hold {delimiter!r}."
            )
    rows = [cells + [""] * (len(header) - len(cells)) for _, cells in records]
    return Table(file, header, rows, [line for line, _ in records], delimiter)


def write_table(file: Location, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. NaN is left blank."""

    def cell(value: str | float) -> str:
        if isinstance(value, str):
            return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
        return "" if math.isnan(value) else str(value)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *([cell(value) for value in row] for row in rows)])
    file.write_bytes(text.getvalue().encode())
