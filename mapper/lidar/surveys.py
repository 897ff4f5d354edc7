"""Group tiles into surveys: by the user's labels, or else by when they were flown."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from mapper.errors import InputError
from mapper.lidar.dates import END_DAY, campaigns, date_of, month_of, year_of
from mapper.lidar.tiles import Survey, Tile

MOST_SURVEYS = 60_000  # a map stores their numbers in 16 bits
_UNDATED_NAME = Survey().name


def assign_surveys(tiles: Sequence[Tile], classifies: Callable[[Sequence[Tile]], bool]) -> list[Tile]:
    """A tile that was flown in several surveys becomes one in each. Undated tiles form one, which is the oldest."""
    runs = campaigns(day for tile in tiles if not tile.source.named.survey for day in tile.days)
    firsts = [first for first, _ in runs]
    members: defaultdict[str | int, list[Tile]] = defaultdict(list)
    for tile in tiles:
        numbers = sorted({bisect_right(firsts, day) - 1 for day in tile.days})
        if tile.source.named.survey or len(numbers) < 2:
            members[tile.source.named.survey or (numbers[0] if numbers else _UNDATED_NAME)].append(tile)
            continue
        own = [tuple(day for day in tile.days if runs[number][0] <= day <= runs[number][1]) for number in numbers]
        edges = [0, *((before[-1] + after[0]) // 2 for before, after in pairwise(own)), END_DAY]
        for number, days, window in zip(numbers, own, pairwise(edges), strict=True):
            members[number].append(replace(tile, days=days, window=window))
    if len(members) > MOST_SURVEYS:
        raise InputError(f"{len(members):,} surveys are labelled; the limit is {MOST_SURVEYS:,}. Use fewer labels.")
    years = {key: _year(group) for key, group in members.items()}

    def age(key: str | int) -> tuple[float, bool, int, str]:
        # Of labelled surveys with no date, the one listed last counts as the newest.
        order = max(tile.source.named.order for tile in members[key])
        return math.inf if math.isnan(years[key]) else -years[key], key == _UNDATED_NAME, -order, str(key)

    assigned = []
    for rank, key in enumerate(sorted(members, key=age)):
        name = key if isinstance(key, str) else " to ".join(dict.fromkeys(str(date_of(day)) for day in runs[key]))
        months = tuple(sorted({month for tile in members[key] for month in tile_months(tile)}))
        survey = Survey(name, years[key], rank, classifies(members[key]), months)
        assigned += [replace(tile, survey=survey) for tile in members[key]]
    return assigned


def _year(tiles: Sequence[Tile]) -> float:
    years = [year for tile in tiles for year in tile_years(tile)]
    return (min(years) + max(years)) / 2 if years else math.nan


def tile_years(tile: Tile) -> list[float]:
    """The date that the user gave, or else those of its GPS times."""
    given = tile.source.named.year
    return [year_of(day) for day in tile.days] if math.isnan(given) else [given]


def tile_months(tile: Tile) -> list[int]:
    """As `tile_years`, but a year alone tells no month."""
    return month_of(tile.source.named.year) or [date_of(day).month for day in tile.days]


def surveys_of(tiles: Sequence[Tile]) -> list[Survey]:
    """Newest first."""
    return [survey for _, survey in sorted({tile.survey.rank: tile.survey for tile in tiles}.items())]
