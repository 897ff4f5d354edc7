"""The options that say how to read lidar, and lists of files that say it for each."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from mapper.errors import InputError, cannot_read, listing
from mapper.field.dates import parse_year, read_years
from mapper.field.formats import read_table
from mapper.field.table import Reading
from mapper.lidar.catalog import MOST_FILES, Source, Spread, read_catalog, require_georeference
from mapper.lidar.delivery import Delivery
from mapper.lidar.sources import Named
from mapper.progress import Listener
from mapper.settings import Heights
from mapper.storage import Location

_LISTS, _TABLES = (".txt", ".lst", ".list"), (".csv", ".tsv", ".xlsx")
_OVERRIDES = ("crs", "xy_unit", "z_unit", "ground")
_COLUMNS = ("path", "survey", "date", *_OVERRIDES)
_LONGEST_PATH = 500
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LidarOptions:
    source_crs: str | None
    heights: Heights
    delivery: Delivery

    @classmethod
    def of(cls, source_crs: str | None, heights: str, delivery: Mapping[str, object] | None) -> LidarOptions:
        return cls(source_crs, Heights.parse(heights), Delivery.parse(delivery))

    def catalog(self, lidar: Sequence[str], listener: Listener | None, spread: Spread | None = None) -> list[Source]:
        """Stops if any file's place or units are in doubt."""
        sources = read_catalog(self.names(lidar), self.source_crs, listener, spread)
        require_georeference(sources, self.source_crs)
        return sources

    def names(self, lidar: Sequence[str]) -> list[Named]:
        """With each list replaced by its entries."""
        names: list[Named] = []
        for place in map(Location.of, lidar):
            if place.suffix in _LISTS + _TABLES:
                names += (self._lines if place.suffix in _LISTS else self._rows)(place, len(names) + 1)
            else:
                names.append(Named(place, self.delivery))
        return names

    def _lines(self, file: Location, first: int) -> Iterator[Named]:
        try:
            if (file.ask(file.fs.info)["size"] or 0) > MOST_FILES * _LONGEST_PATH:
                raise InputError(f"{file} is too large for a list of at most {MOST_FILES:,} paths.")
            lines = [line.strip().strip("\"'") for line in file.read_bytes().decode("utf-8-sig").splitlines()]
        except OSError as error:
            raise InputError(cannot_read(file, error)) from error
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not text in UTF-8. Save it as that.") from error
        paths = [line for line in lines if line and not line.startswith("#")]
        if not paths or not any(map(str.isalpha, paths[-1])):
            raise InputError(f"{file} does not list one path on each line. If it holds points, rename it to .xyz.")
        return (Named(_beside(file, path), self.delivery, order=first + i) for i, path in enumerate(paths))

    def _rows(self, file: Location, first: int) -> Iterator[Named]:
        table = read_table(file.url, _COLUMNS, Reading())
        table.require("path")
        if others := table.unused(_COLUMNS):
            _log.warning(f"{file}: mapper reads the columns {listing(_COLUMNS, 9)}, and not {listing(others)}.")
        overrides = zip(*map(table.values, _OVERRIDES), strict=True)
        columns = (
            table.texts("path"),
            table.values("survey"),
            table.values("date"),
            read_years(table, "date", can_ignore=False),
            overrides,
        )
        for row, (path, survey, date, year, own) in enumerate(zip(*columns, strict=True)):
            if not path:
                raise InputError(f"{table.where(row)} has no path. Fill it in, or remove the row.")
            try:
                told = Delivery.parse(
                    {name: text for name, text in zip(_OVERRIDES, own, strict=True) if text}, "its crs"
                )
            except InputError as error:
                raise InputError(f"{table.where(row)}: {error}") from error
            if math.isnan(year):
                with suppress(ValueError):  # a label such as 2019 is also a date
                    year = parse_year(survey, None)
            delivery = self.delivery.model_copy(update={name: getattr(told, name) for name in told.model_fields_set})
            yield Named(_beside(file, path), delivery, survey or date, float(year), first + row)


def _beside(file: Location, path: str) -> Location:
    """Lists that were made on Windows have backslashes."""
    return file.beside(path.replace("\\", "/"))
