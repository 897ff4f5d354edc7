"""GPS times as whole days from the GPS epoch, 6 January 1980."""

from collections.abc import Iterable
from datetime import date, timedelta

# Flights further apart than this are different surveys.
LONGEST_PAUSE_DAYS = 120
UNDATED = 0
FIRST_DAY, END_DAY = 5474, 43825  # 1995 and 2100
_DAY_S, _WEEK_S = 86_400, 604_800
# LAS subtracts this from standard GPS time. Some writers do not, which would put a flight of 2002 or later past 2033.
_ADJUSTMENT_S, _LATEST_ADJUSTED_S = 1e9, 7e8


def day_of(time_s: float, is_standard: bool) -> int:
    """`UNDATED` for the seconds of a week, which may run on past its end.

    The header's flag for standard time is often wrong, so it decides only where the value could be either.
    """
    day = (time_s + _ADJUSTMENT_S * (time_s < _LATEST_ADJUSTED_S)) * (1 / _DAY_S)
    dated = abs(time_s) > (2 if is_standard else 8) * _WEEK_S and FIRST_DAY <= day < END_DAY
    return int(day) if dated else UNDATED


def date_of(day: float) -> date:
    """
    >>> date_of(day_of(3e8, True))
    datetime.date(2021, 3, 17)
    """
    return date(1980, 1, 6) + timedelta(day)


def year_of(day: float) -> float:
    return 1980 + (day + 5.5) / 365.25


def month_of(year: float) -> list[int]:
    """Nothing for NaN, or for a whole year or a span of years, which are given as their middle.

    >>> month_of(2019.2), month_of(2019.5)
    ([3], [])
    """
    return [int(year % 1 * 12) + 1] if year % 0.5 > 0 else []


def campaigns(days: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last day of each run that has no long pause.

    >>> campaigns([300, 1, 121])
    [(1, 121), (300, 300)]
    """
    runs: list[tuple[int, int]] = []
    for day in sorted(set(days)):
        runs.append((runs.pop()[0] if runs and day - runs[-1][1] <= LONGEST_PAUSE_DAYS else day, day))
    return runs
