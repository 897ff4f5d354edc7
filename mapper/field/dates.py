"""When a plot was measured or flown, as a year with its fraction."""

import math
import re
from datetime import date

import numpy as np
from numpy.typing import NDArray

from mapper.errors import InputError
from mapper.field.table import Table

DAYS_PER_YEAR = 365.25
_YEAR = r"((?:19|20)\d\d)"
_YEARS = re.compile(rf"{_YEAR}(?:[.,]0+|\s*[-/–]\s*{_YEAR})?")  # noqa: RUF001
_FRACTION = re.compile(rf"{_YEAR}[.,]\d+")
_TIME = r"(?:[T ]\d.*)?"
_YEAR_FIRST = re.compile(rf"{_YEAR}[-/.]?(\d\d?)[-/.]?(\d\d?){_TIME}")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2{_YEAR}{_TIME}")


def read_years(table: Table, name: str, *, can_ignore: bool = True) -> NDArray[np.float64]:
    """NaN for blanks. A whole year, or a span of years, counts as its middle."""
    texts = table.values(name)
    year_last = [match for text in texts if (match := _YEAR_LAST.fullmatch(text))]
    day_first = any(int(match[1]) > 12 or match[2] == "." for match in year_last)
    month_first = any(int(match[3]) > 12 for match in year_last)
    years = []
    for row, text in enumerate(texts):
        try:
            years.append(parse_year(text, None if day_first == month_first else day_first))
        except ValueError as error:
            raise InputError(
                f"{table.where(row)}: {table.heading(name)} {text!r} is not a year or a clear date. "
                f"Write it as 2019 or 2019-06-30{f', or ignore the column with --column {name}=' * can_ignore}."
            ) from error
    return np.array(years)


def parse_year(text: str, day_first: bool | None) -> float:
    if not text:
        return math.nan
    if match := _YEARS.fullmatch(text):
        return (int(match[1]) + int(match[2] or match[1]) + 1) / 2
    if _FRACTION.fullmatch(text):
        return float(text.replace(",", "."))
    if (match := _YEAR_FIRST.fullmatch(text)) and len(text) >= 8:
        day = date(*map(int, match.groups()))
    elif (match := _YEAR_LAST.fullmatch(text)) and day_first is not None:
        day = date(*(int(match[i]) for i in ((4, 3, 1) if day_first else (4, 1, 3))))
    else:
        raise ValueError(text)
    return day.year + (day.timetuple().tm_yday - 0.5) / DAYS_PER_YEAR
