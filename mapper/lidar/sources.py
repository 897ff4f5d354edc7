"""Find the sources that files, folders, globs, URLs and Virtual Point Clouds name."""

import glob
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any, NamedTuple

from mapper.errors import InputError, cannot_read
from mapper.lidar.delivery import Delivery
from mapper.storage import BULK_REQUESTS, Location

LAS_SUFFIXES = (".las", ".laz")
EPT_NAME = "ept.json"
# The point clouds that are read through PDAL.
PDAL_SUFFIXES = (".bpf", ".e57", ".fbi", ".pcd", ".ply", ".pts", ".ptx", ".qi", ".bin", ".xyz")
_FILE_SUFFIXES = (*LAS_SUFFIXES, *PDAL_SUFFIXES, ".json", ".vpc")


@dataclass(frozen=True)
class Named:
    """A file, folder or glob, with what the user says of it."""

    location: Location
    delivery: Delivery
    survey: str = ""
    year: float = math.nan
    order: int = 0
    """Its row in a list, from 1."""

    @property
    def listed(self) -> bool:
        """In a list, one missing file must not stop the others."""
        return self.order > 0


class Found(NamedTuple):
    location: Location
    named: Named
    info: dict[str, Any] | None
    """From the listing of its folder."""


def find(named: Named) -> list[Found]:
    place, info = named.location, None
    try:
        # Asking a web server whether an address is a folder downloads it.
        if not (place.suffix in _FILE_SUFFIXES and (place.is_web or named.listed)):
            info = place.ask(place.fs.info)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(cannot_read(place, error)) from error
    if info and (info["type"] == "directory" or (place.is_web and info.get("mimetype") == "text/html")):
        files = list(_walk(place.resolve(), set()))
    elif not info and glob.has_magic(str(place)) and not (place.is_local and place.exists()):
        matches = place.ask(place.fs.glob, detail=True, requests=BULK_REQUESTS).values()
        files = [file for match in matches for file in _visit(place, match, set(), LAS_SUFFIXES + PDAL_SUFFIXES)]
    elif not (info or place.is_web or named.listed):
        raise InputError(f"{place} does not exist. Check the path.")
    elif place.suffix == ".vpc":
        files = [(file.resolve(), None) for file in _virtual_cloud(place)]
    else:
        files = [(place.resolve(), None if info and info.get("islink") else info)]
    if not files:
        raise InputError(f"{place} holds no .las or .laz file. Check the path.")
    return [Found(file, named, info) for file, info in files if not _excluded(file, named.delivery)]


def _excluded(file: Location, delivery: Delivery) -> bool:
    return any(fnmatch(str(file), pattern) or fnmatch(str(file), f"*/{pattern}") for pattern in delivery.exclude)


def _walk(folder: Location, seen: set[str]) -> Iterator[tuple[Location, dict[str, Any] | None]]:
    if folder.path in seen:
        return
    seen.add(folder.path)
    entries = folder.ask(folder.fs.ls, detail=True, requests=BULK_REQUESTS)
    if trees := [entry for entry in entries if entry["name"].endswith(f"/{EPT_NAME}")]:
        yield Location(folder.fs, trees[0]["name"]).resolve(), None
        return
    for entry in entries:
        # Hidden files include the "._name.laz" companions that macOS leaves on other disks.
        if not entry["name"].rstrip("/").rpartition("/")[2].startswith("."):
            yield from _visit(folder, entry, seen, LAS_SUFFIXES)


def _visit(
    origin: Location, entry: dict[str, Any], seen: set[str], suffixes: tuple[str, ...]
) -> Iterator[tuple[Location, dict[str, Any] | None]]:
    place = Location(origin.fs, entry["name"])
    wanted = place.suffix in suffixes or place.name == EPT_NAME
    # A glob may pass through a linked folder.
    if linked := entry.get("islink") or (place.is_local and glob.has_magic(origin.path)):
        place = place.resolve()
    if place.is_folder() if linked else entry["type"] == "directory":
        yield from _walk(place, seen)
    elif wanted:
        yield place, None if linked or place.is_web else entry


def _virtual_cloud(file: Location) -> list[Location]:
    """A STAC collection of items. Only their addresses are taken, since the files' own headers know better."""
    try:
        assets = [item["assets"] for item in file.read_json()["features"]]
        return [file.beside((asset.get("data") or next(iter(asset.values())))["href"]) for asset in assets]
    except OSError as error:
        raise InputError(cannot_read(file, error)) from error
    except (ValueError, KeyError, TypeError, AttributeError, StopIteration) as error:
        raise InputError(f"{file} is not a Virtual Point Cloud: it must list features that have assets.") from error
