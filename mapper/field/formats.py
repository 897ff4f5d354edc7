"""Tables from CSV, Excel and vector files, as people really save them."""

import csv
import datetime
import io
import posixpath
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import shapely

from mapper.errors import InputError, cannot_read, choices, listing
from mapper.field.table import Reading, Table, Typed, key, unescaped
from mapper.storage import Location, PathLike

LARGEST_TABLE_MB = 1000
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 30
_WORKBOOKS, _OTHER_WORKBOOKS = (".xlsx", ".xlsm"), (".xls", ".xlsb", ".ods", ".numbers")
_VECTORS = (".gpkg", ".shp", ".geojson", ".json", ".fgb")

Records = Iterable[tuple[int, list[str]]]


@dataclass(frozen=True)
class _Sheet:
    """One way to find a table in a file: a worksheet, a layer, or a delimiter."""

    name: str
    records: Callable[[], Records]
    """Rows with their numbers."""
    row_word: str


def table_location(source: PathLike) -> tuple[Location, str]:
    """The file, and the worksheet or layer that follows a #."""
    file = Location.of(source)
    if "#" in file.name and not file.exists():
        name, _, sheet = file.name.partition("#")
        return file.parent / name, sheet
    return file, ""


def read_table(source: PathLike, wanted: Sequence[str], reading: Reading) -> Table:
    """The header is the first row with the most of the `wanted` columns, so titles and other sheets are passed over."""
    file, sheet_name = table_location(source)
    suffix = posixpath.splitext(file.name)[1].lower()
    if suffix in _OTHER_WORKBOOKS:
        raise InputError(f"{file} is a kind of workbook that mapper cannot read. Save it as .xlsx or 'CSV UTF-8'.")
    try:
        _check_size(file, file.fs.size(file.path))
        if suffix in _WORKBOOKS + _VECTORS:
            sheets = _worksheets(file) if suffix in _WORKBOOKS else _layers(file)
            named = [sheet for sheet in sheets if sheet_name.casefold() in ("", sheet.name.casefold())]
            if sheets and not named:
                raise InputError(f"{file} has no {sheet_name!r}. {choices(sheet_name, (s.name for s in sheets))}")
            return _best_table(file, named, wanted, reading, is_text=False)
        return _best_table(file, _delimited(file), wanted, reading, is_text=True)
    except OSError as error:
        raise InputError(cannot_read(file, error)) from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{file} is not CSV text in UTF-8. Save it as 'CSV UTF-8'.") from error


def _check_size(file: Location, size: int) -> None:
    if size > LARGEST_TABLE_MB * 10**6:
        raise InputError(f"{file} holds over {LARGEST_TABLE_MB:,} MB, too much for a table. Check the path.")


def _best_table(
    file: Location, sheets: Sequence[_Sheet], wanted: Sequence[str], reading: Reading, *, is_text: bool
) -> Table:
    keys = [{key(heading) for heading in reading.headings(name)} for name in wanted]

    def merit(cells: list[str]) -> tuple[int, int]:
        """With none of the columns, the widest row serves for the message that lists what there is."""
        own = set(map(key, cells))
        found = sum(not own.isdisjoint(names) for names in keys)
        return found, min(len(own - {""}), 2 if found else len(own))

    heads = [(merit(cells), s, at) for s in sheets for at, (_, cells) in enumerate(islice(_filled(s), _TITLE_ROWS))]
    if not heads:
        raise InputError(f"{file} is empty. Check the path.")
    best, sheet, at = max(heads, key=lambda head: head[0])
    rivals = list(dict.fromkeys(s.name for score, s, _ in heads if score == best))
    if best[0] and len(rivals) > 1 and not is_text:
        raise InputError(
            f"{file} holds several such tables: {listing(rivals)}. Name one, as in '{file.name}#{rivals[0]}'."
        )
    (_, header), *records = islice(_filled(sheet), at, None)
    if not records:
        raise InputError(f"{file} has a header but no rows. Check the file.")
    for number, cells in records:
        if is_text and any(cells[len(header) :]):
            raise InputError(
                f"{file}, line {number} has {len(cells)} values but the header has {len(header)} names. "
                f"Put quotes around values that hold {sheet.name!r}."
            )
    rows = [cells[: len(header)] + [""] * (len(header) - len(cells)) for _, cells in records]
    lines = [f"{sheet.row_word} {number}" for number, _ in records]
    table = Table(file, header, rows, lines, reading, commas_separate=sheet.name == ",")
    return _with_geometry(table) if sheet.row_word == "feature" else table


def _filled(sheet: _Sheet) -> Iterator[tuple[int, list[str]]]:
    return (record for record in sheet.records() if any(record[1]))


def _delimited(file: Location) -> list[_Sheet]:
    text = file.read_bytes().decode("utf-8-sig")
    # An outline in WKT can be longer than the default limit.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))

    def records(delimiter: str) -> Records:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        return ((reader.line_num, [unescaped(cell.strip()) for cell in row]) for row in reader)

    return [_Sheet(delimiter, partial(records, delimiter), "line") for delimiter in _DELIMITERS]


def _text(value: object) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, datetime.datetime):
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Typed(repr(value).removesuffix(".0"))
    return str(value).strip()


def _worksheets(file: Location) -> list[_Sheet]:
    import openpyxl

    def cell_text(cell: Any) -> str:
        # A spreadsheet shows the number 7 in the format 000 as the id 007.
        padded = isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format or "")
        return Typed(str(cell.value).zfill(len(cell.number_format))) if padded else _text(cell.value)

    def records(sheet: Any) -> Records:
        sheet.reset_dimensions()  # some writers declare too few rows
        return list(enumerate(([cell_text(cell) for cell in row] for row in sheet.iter_rows()), 1))

    data = io.BytesIO(file.read_bytes())
    try:
        _check_size(file, sum(member.file_size for member in zipfile.ZipFile(data).infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            book = openpyxl.load_workbook(data, read_only=True, data_only=True)
            return [_Sheet(s.title, partial(iter, records(s)), f"sheet {s.title!r}, row") for s in book.worksheets]
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise
        raise InputError(f"{file} is damaged, has a password, or is not an Excel workbook. Save it again.") from error


def _layers(file: Location) -> list[_Sheet]:
    import pyogrio  # loads a second copy of GDAL

    def records(layer: str) -> Records:
        meta, _, geometries, fields = pyogrio.raw.read(str(file), layer=layer, force_2d=True, datetime_as_string=True)
        header, columns = list(meta["fields"]), [[_text(value) for value in field.tolist()] for field in fields]
        if geometries is not None:
            header += ["feature_geometry", "feature_crs"]
            outlines = shapely.to_wkt(shapely.from_wkb(geometries), rounding_precision=-1).tolist()
            columns += [[outline or "" for outline in outlines], [meta["crs"] or ""] * len(outlines)]
        return enumerate([header, *map(list, zip(*columns, strict=True))])

    try:
        names = [name for name, _ in pyogrio.list_layers(str(file))]
        return [_Sheet(name, partial(iter, list(records(name))), "feature") for name in names]
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, shapely.errors.GEOSException) as error:
        raise InputError(f"Cannot read {file} as a GeoPackage, shapefile or GeoJSON file: {error}") from error


def _with_geometry(table: Table) -> Table:
    """A feature's own geometry and CRS outrank the attributes that may once have described them."""
    if not any(table.texts("feature_geometry")) or table.reading.columns.keys() & {"x", "y", "wkt"}:
        return table
    own = {"wkt": "feature_geometry"} | ({"crs": "feature_crs"} if any(table.texts("feature_crs")) else {})
    hidden = {"x": "", "y": ""}
    return replace(table, reading=replace(table.reading, columns=own | hidden | dict(table.reading.columns)))
