"""Describe each source once, from its header alone, and settle where on Earth it lies."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from mapper import crs
from mapper.errors import InputError, listing
from mapper.lidar.crs_records import from_text
from mapper.lidar.faults import UnreadableError, naming_faults
from mapper.lidar.georeference import NO_CRS, Doubt, Georeference, resolve
from mapper.lidar.header import PDAL, Header, describe_las, opened
from mapper.lidar.header_cache import HeaderCache
from mapper.lidar.octree import describe_ept
from mapper.lidar.pdal import as_las, read_filters
from mapper.lidar.sources import EPT_NAME, PDAL_SUFFIXES, Found, Named, find
from mapper.progress import Listener, Stage
from mapper.storage import Location, digest

MOST_FILES = 2_000_000
# Fewer local files are read faster than a cache.
_CACHED_FILES = 200
_WAITING_THREADS, _FILES_A_TASK = 16, 200
# Each file system has its own word for when the content last changed.
_CHANGE_KEYS = ("mtime", "ETag", "Last-Modified", "LastModified", "created")
_log = logging.getLogger(__name__)

_Described = tuple[str, str, Header]
"""A file's stamp in the cache, its fingerprint, and its header."""
_Group = dict[int, tuple[Found, str]]
Spread = Callable[
    [Callable[[_Group], dict[int, _Described]], Sequence[_Group], Location], Iterable[dict[int, _Described]]
]
"""Has other machines, which must find the given file, call a function on each group. Results come in any order."""


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    location: Location
    fingerprint: str
    """Changes when the file does."""
    header: Header
    named: Named
    filters: str
    """Those of the user's PDAL pipeline, as JSON."""
    georeference: Georeference | None = None
    """None if it has no points, no readable header, or a doubt."""
    doubt: Doubt | None = None

    @property
    def lacks_crs(self) -> bool:
        return self.doubt == NO_CRS


def read_catalog(
    names: Iterable[Named], source_crs: str | None, listener: Listener | None = None, spread: Spread | None = None
) -> list[Source]:
    """Each file once, however many of the names lead to it. Faults and doubts are recorded, and not raised."""
    if source_crs is not None:
        crs.require(source_crs, "--source-crs")
    found: dict[str, Found] = {}
    for file in (file for named in names for file in find(named)):
        earlier = found.get(file.location.path)
        if earlier and earlier.named.survey and file.named.survey not in ("", earlier.named.survey):
            surveys = f"{earlier.named.survey!r} and {file.named.survey!r}"
            raise InputError(f"{file.location} is listed in two surveys, {surveys}. Keep one.")
        found[file.location.path] = earlier if earlier and not file.named.listed else file
    if not found:
        raise InputError("No lidar was given. Name LAS or LAZ files, or folders that hold them.")
    if len(found) > MOST_FILES:
        raise InputError(f"{len(found):,} files were given; the limit is {MOST_FILES:,}. Map the area in parts.")
    files = [found[path] for path in sorted(found)]
    filters_of = cache(lambda pipeline: read_filters(Location.of(pipeline)) if pipeline else "")
    filters = [filters_of(file.named.delivery.pipeline) for file in files]
    described = _describe_all(files, filters, listener, spread)
    return [
        with_crs(Source(file.location, fingerprint, header, file.named, own), source_crs)
        for file, own, (fingerprint, header) in zip(files, filters, described, strict=True)
    ]


def with_crs(source: Source, source_crs: str | None) -> Source:
    """Settle the source's georeference, with this CRS in case its own is missing or doubtful."""
    header = source.header
    if not header.points or (header.fault and not header.bounds):
        return source
    settled = resolve(header, source.named.delivery, source_crs)
    if isinstance(settled, Georeference):
        return replace(source, georeference=settled, doubt=None)
    # The records of a damaged file may be what is damaged.
    return source if header.fault else replace(source, doubt=settled)


def _describe_all(
    files: Sequence[Found], filters: Sequence[str], listener: Listener | None, spread: Spread | None
) -> list[tuple[str, Header]]:
    known = HeaderCache([file.location for file in files]) if _waits(files) or len(files) >= _CACHED_FILES else None
    stage = Stage(listener if known else None, "Reading headers", len(files), "files")
    described: dict[int, _Described] = {}
    unknown = []
    for number, (file, own) in enumerate(zip(files, filters, strict=True)):
        if file.info and known and known.get(_identify(file.location, file.info, own)[0]):
            described[number] = _describe(file, own, known)
        else:
            unknown.append((number, (file, own)))
    if described:
        stage.advance(len(described))
    groups = [dict(unknown[first : first + _FILES_A_TASK]) for first in range(0, len(unknown), _FILES_A_TASK)]
    # A request to a server costs milliseconds of CPU, which for a country is many minutes in one process.
    if spread and len(groups) > 1 and (sample := next((f.location for f in files if f.location.exists()), None)):
        results = spread(_describe_group, groups, sample)
    else:
        results = (_describe_group(group, known) for group in groups)
    for some in results:
        described |= some
        stage.advance(len(some))
    if known:
        known.keep({stamp: header for stamp, _, header in described.values()})
    return [described[number][1:] for number in range(len(files))]


def _waits(files: Iterable[Found]) -> bool:
    return any(not file.location.is_local or file.location.suffix in PDAL_SUFFIXES for file in files)


def _describe_group(group: _Group, known: HeaderCache | None = None) -> dict[int, _Described]:
    files, filters = zip(*group.values(), strict=True)
    with ThreadPoolExecutor(_WAITING_THREADS) as pool:
        described = (pool.map if _waits(files) else map)(partial(_describe, known=known), files, filters)
        return dict(zip(group, described, strict=True))


def _identify(place: Location, info: dict[str, Any], filters: str) -> tuple[str, str]:
    """The stamp, which is empty if a change would not show, and the start of the fingerprint."""
    changes = [info[key] for key in _CHANGE_KEYS if info.get(key)]
    identity = f"{place if changes else place.path} {info['size']} {filters}"
    # The time of the last change to the file's inode also shows a repair that kept its date.
    return digest(f"{place.path} {identity} {changes}") if changes else "", f"{identity} {changes[:1]}"


def _describe(file: Found, filters: str, known: HeaderCache | None) -> _Described:
    place = file.location
    try:
        with naming_faults(place):
            stamp, identity = _identify(place, file.info or place.ask(place.fs.info), filters)
        header = (known and stamp and known.get(stamp)) or _read_header(place, filters)
    except UnreadableError as error:
        return "", digest(place.path), Header(fault=str(error))
    return stamp, digest(f"{identity} {header[2:7]}"), header


def _read_header(file: Location, filters: str) -> Header:
    if file.name == EPT_NAME:
        if filters:
            raise InputError(f"A pipeline runs on one file at a time, and {file} is a whole EPT. Leave it out.")
        return describe_ept(file)
    if file.suffix in PDAL_SUFFIXES:
        with as_las(file, "", is_las=False) as made, opened(made) as stream:
            return describe_las(file, stream)._replace(kind=PDAL, format=f"{file.suffix[1:].upper()}, through PDAL")
    with opened(file) as stream:
        return describe_las(file, stream)


def doubt_messages(sources: Iterable[Source]) -> list[str]:
    doubted = defaultdict(list)
    for source in sources:
        if source.doubt:
            doubted[source.doubt].append(source.location)
    return [
        f"{files[0] if len(files) == 1 else f'Each of {listing(files)}'} {doubt.reason}. {doubt.remedy}."
        for doubt, files in doubted.items()
    ]


def require_georeference(sources: Sequence[Source], source_crs: str | None) -> None:
    """Stop before any work if a file's place or units are in doubt."""
    if messages := doubt_messages(sources):
        raise InputError("\n".join(messages[:5]))
    placed = {source.georeference: source for source in sources if source.georeference}
    given = source_crs and from_text(source_crs).crs
    if source_crs and placed and not any(given and crs.same(own.crs, given) for own in placed):
        own, source = next(iter(placed.items()))
        raise InputError(
            f"{source.location} declares {crs.label(own.crs)}, but --source-crs says {source_crs}. That option is for "
            f"files that lack a CRS: leave it out, or overrule the headers with --delivery crs={source_crs}."
        )
    for warning in unit_warnings(sources):
        _log.warning(warning)


def unit_warnings(sources: Iterable[Source]) -> list[str]:
    """Files in degrees or Web Mercator were mostly reprojected, which leaves z in whatever unit it had."""
    unsure = cache(lambda own: own and own.z_assumed and crs.not_metric(crs.require(own.crs, "")))
    files = [source.location for source in sources if unsure(source.georeference)]
    advice = "so it is taken as metres. If it is feet, add --delivery z_unit=ft."
    return [f"No unit of z is declared in {listing(files, 3)}, {advice}"] if files else []
