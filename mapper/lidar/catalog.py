"""Find lidar files, and learn what planning needs from their headers alone."""

import glob
import io
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import laspy
import numpy as np

from mapper import crs
from mapper.errors import InputError, listing
from mapper.grid import MM_PER_M, Box
from mapper.lidar.georeference import declared_crs
from mapper.lidar.reader import LONGEST_FILE_KM, damaged, naming_faults, nearest_mm, not_normalized, read_points
from mapper.settings import Heights, Settings
from mapper.storage import Location, PathLike, digest

LARGEST_FILE_KM2 = 20_000
_SUFFIXES = (".las", ".laz")
# Some return of a normalised file reaches the ground or the understorey.
_NORMALIZED_LOWEST_M = 30
# An empty LAZ file still holds the pointer to its chunk table, and the table's head.
_EMPTY_LAZ_BYTES = 64
# The offset to the points and the number of variable-length records, and the least sizes of such records.
_HEAD = struct.Struct("<96xII")
_VLR_BYTES, _EVLR_BYTES = 54, 60


@dataclass(frozen=True)
class LidarFile:
    location: Location
    fingerprint: str
    """Changes when the file does."""
    points: int
    box_mm: Box
    """What the header claims. Decoding may prove it too small."""
    crs: str | None


def read_catalog(sources: Iterable[PathLike], settings: Settings, heights: Heights) -> list[LidarFile]:
    """Describe each file once, however many of the files, folders, globs and URLs name it."""
    found = {str(file): file for source in sources for file in _expand(source)}
    if not found:
        raise InputError("No lidar was given. Name LAS or LAZ files, or folders that hold them.")
    return [describe(found[name], settings, heights) for name in sorted(found)]


def _expand(source: PathLike) -> list[Location]:
    place = Location.of(source)
    if place.is_folder():
        files = list(_walk([place], set()))
    elif place.exists():
        files = [place.resolve()]
    elif glob.has_magic(place.path):
        files = list(_walk([Location(place.fs, path) for path in place.fs.glob(place.path)], set()))
    else:
        raise InputError(f"{source} does not exist. Check the path.")
    if not files:
        raise InputError(f"{source} holds no .las or .laz file. Check the path.")
    return files


def _walk(places: Iterable[Location], seen: set[str]) -> Iterator[Location]:
    for place in places:
        real = place.resolve()
        if not real.is_folder():
            if place.name.lower().endswith(_SUFFIXES):
                yield real
        elif real.path not in seen:
            seen.add(real.path)
            # Hidden files include the "._name.laz" companions that macOS leaves on other disks.
            yield from _walk((child for child in real.children() if not child.name.startswith(".")), seen)


def describe(file: Location, settings: Settings, heights: Heights) -> LidarFile:
    with naming_faults(file), file.open() as stream:
        head = stream.read(_HEAD.size)
        size = stream.seek(0, io.SEEK_END)
        _check_head(file, head, size)
        stream.seek(0)
        header = laspy.LasHeader.read_from(stream)
        _check_size(file, header, stream, size)
        header.read_evlrs(stream)
        info = file.fs.info(file.path)
    # Each file system has its own word for when the content last changed.
    changed = str(info.get("mtime") or info.get("ETag") or info.get("created"))
    numbers = np.r_[header.scales, header.offsets, header.mins, header.maxs]
    fingerprint = digest(str(file), size, changed, header.point_count, numbers.tobytes().hex())
    if header.point_count == 0:
        return LidarFile(file, fingerprint, 0, Box(0, 0, 0, 0), None)
    if not (np.isfinite(numbers[:6]).all() and (header.scales > 0).all()):
        raise damaged(file, f"its header gives the scales {header.scales} and offsets {header.offsets}")
    if heights is Heights.NORMALIZED and header.mins[2] > _NORMALIZED_LOWEST_M:
        raise not_normalized(file, f"its lowest point is at {header.mins[2]:.0f} m")
    declared = declared_crs(header, str(file))
    box_mm = _claimed_box(header) or _scanned_box(file, settings, heights)
    return LidarFile(file, fingerprint, header.point_count, box_mm, declared)


def _check_head(file: Location, head: bytes, size: int) -> None:
    """laspy believes these numbers, and would try for hours to read billions of records."""
    if len(head) < _HEAD.size or not head.startswith(b"LASF"):
        raise damaged(file, "it does not begin with a LAS header")
    start, records = _HEAD.unpack(head)
    if not records * _VLR_BYTES <= start <= size:
        raise damaged(file, f"its header claims {records:,} records in {start:,} bytes, and the file has {size:,}")


def _check_size(file: Location, header: laspy.LasHeader, stream: BinaryIO, size: int) -> None:
    start = header.offset_to_point_data
    if header.number_of_evlrs and header.start_of_first_evlr + header.number_of_evlrs * _EVLR_BYTES > size:
        raise damaged(file, f"it is cut short at {size:,} bytes, before the records that follow its points")
    if header.point_count == 0:
        end = header.start_of_first_evlr if header.number_of_evlrs else size
        if end - start > _EMPTY_LAZ_BYTES:
            raise damaged(file, f"its header counts no points, yet {end - start:,} bytes of them follow")
        return
    if header.are_points_compressed:
        stream.seek(start)
        needed = max(int.from_bytes(stream.read(8), "little", signed=True), start + 8)  # the chunk table
        pointwise = header.vlrs.get("LasZipVlr")[0].record_data[:2] == b"\1\0"
        if pointwise:
            raise InputError(f"{file} uses the compression of LASzip 1. Compress it again with a current `laszip`.")
    else:
        needed = start + header.point_count * header.point_format.size
    if needed > size:
        raise damaged(file, f"it is cut short at {size:,} bytes, where its header needs at least {needed:,}")


def _claimed_box(header: laspy.LasHeader) -> Box | None:
    """The header's bounds on the file's own lattice, or None if they were plainly never filled in."""
    bounds = np.array([header.mins[:2], header.maxs[:2]])
    if not np.isfinite(bounds).all() or not bounds.any():
        return None
    scales, offsets = header.scales[:2], header.offsets[:2]
    steps = np.rint((bounds - offsets) / scales)
    x0, y0, x1, y1 = (nearest_mm(end[k], scales[k], offsets[k]) for end in steps for k in (0, 1))
    box_mm = Box(x0, y0, x1 + 1, y1 + 1)
    return box_mm if box_mm.area and not _too_large(box_mm) else None


def _scanned_box(file: Location, settings: Settings, heights: Heights) -> Box:
    boxes = [points.box_mm for points in read_points(file, settings, heights, Counter())]
    return checked_extent(file, Box.around(boxes or [Box(0, 0, 0, 0)]))


def _too_large(box_mm: Box) -> bool:
    km = 1000 * MM_PER_M
    return box_mm.area > LARGEST_FILE_KM2 * km**2 or max(box_mm.width, box_mm.height) > LONGEST_FILE_KM * km


def checked_extent(file: Location, box_mm: Box) -> Box:
    if _too_large(box_mm):
        raise InputError(
            f"The points of {file} spread over {box_mm.width / 1e6:,.0f} by {box_mm.height / 1e6:,.0f} km; the limit "
            f"for one file is {LARGEST_FILE_KM2:,} km² and {LONGEST_FILE_KM} km. Remove stray points, or tile it."
        )
    return box_mm


def metric_crs(text: str, where: str) -> str:
    """Check a CRS that the user gave for lidar files, and return its canonical form."""
    if fault := crs.not_metric(crs.require(text, where)):
        raise InputError(f"{where} cannot be the CRS of lidar: {fault}. Reproject the files to metres first.")
    return crs.canonical(text.strip())


def group_by_crs(files: Sequence[LidarFile], assumed: str | None) -> dict[str, list[LidarFile]]:
    """The files that hold points, by CRS. Those that declare none take the canonical CRS `assumed`."""
    groups: dict[str, list[LidarFile]] = {}
    lacking = []
    for file in files:
        if file.box_mm.area:
            if own := file.crs or assumed:
                groups.setdefault(next((known for known in groups if crs.same(known, own)), own), []).append(file)
            else:
                lacking.append(file.location)
    if lacking:
        raise InputError(f"No readable CRS in {listing(lacking)}. Give it with --source-crs, such as EPSG:2154.")
    return groups


def common_crs(files: Sequence[LidarFile], source_crs: str | None) -> str:
    """The one CRS of a survey."""
    assumed = metric_crs(source_crs, "--source-crs") if source_crs else None
    groups = group_by_crs(files, assumed)
    if not groups:
        raise InputError(f"There are no points in {listing(file.location for file in files)}. Check the files.")
    if len(groups) > 1:
        examples = "; ".join(f"{crs.label(key)} in {group[0].location}" for key, group in groups.items())
        raise InputError(f"The files are in different CRSs: {examples}. Map each CRS apart, or reproject them.")
    ((found, group),) = groups.items()
    if assumed and not crs.same(found, assumed):
        raise InputError(
            f"{group[0].location} declares {crs.label(found)}, but --source-crs says {crs.label(assumed)}. "
            "The option is only for files that lack a CRS: leave it out, or correct the header."
        )
    return found
