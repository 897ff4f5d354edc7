"""What planning needs to know of a source, and how to learn it from a LAS header without trusting that."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import laspy

from mapper.lidar.crs_records import KEY_RECORDS, WKT_RECORD, CrsRecords
from mapper.lidar.dates import UNDATED, day_of
from mapper.lidar.faults import UnreadableError, damaged, naming_faults
from mapper.storage import Location

LAS, COPC, EPT, PDAL = "las", "copc", "ept", "pdal"
# Real surveys take over a byte a point, and a perfect lattice a fiftieth of one.
MOST_POINTS_A_BYTE = 200
# An empty LAZ file still holds the pointer to its chunk table, and the table's head.
_EMPTY_LAZ_BYTES = 64
_PADDING_BYTES = 4096
# The header's size, the offset to the points and the number of variable-length records.
_HEAD = struct.Struct("<94xHII")
_VLR, _EVLR = struct.Struct("<2x16sHH32x"), struct.Struct("<2x16sHQ32x")
_LARGEST_RECORD_BYTES, _MOST_RECORDS = 1 << 20, 100_000
_VARIABLE_CHUNKS = (0, 0xFFFFFFFF)


Bounds = tuple[float, float, float, float]
"""West, south, east and north in a file's own units."""


class Header(NamedTuple):
    kind: str = LAS
    format: str = ""
    """In words."""
    points: int = 0
    bounds: Bounds | None = None
    """A claim, which decoding may prove too small. None if it is plainly false."""
    z_range: tuple[float, float] = (0.0, 0.0)
    place: tuple[float, float] = (0.0, 0.0)
    """Of one of its points."""
    day: int = UNDATED
    """Of its first point."""
    first_returns: int | None = None
    """If the counts of returns add up."""
    records: CrsRecords = CrsRecords()
    fault: str = ""
    """Why it cannot be read. Its bounds may still be known."""


def time_offset(point_format: int) -> int:
    """Of the GPS time in a point record, or 0 if it has none (LAS 1.4, tables 7 to 21)."""
    return 22 if point_format >= 6 else 0 if point_format in (0, 2) else 20


@contextmanager
def opened(file: Location) -> Iterator[BinaryIO]:
    """Open a file, and name it in whatever goes wrong in the block."""
    with naming_faults(file), file.open() as stream:
        try:
            yield stream
        except Exception as error:
            raise getattr(getattr(stream, "raw", None), "failure", None) or error from None


def read_las_header(file: Location, stream: BinaryIO) -> laspy.LasHeader:
    """laspy believes these numbers, and would try for hours to read billions of records."""
    head, size = stream.read(_HEAD.size), stream.seek(0, io.SEEK_END)
    if len(head) < _HEAD.size or not head.startswith(b"LASF"):
        raise damaged(file, "it does not begin with a LAS header")
    _, start, records = _HEAD.unpack(head)
    if not (records * _VLR.size <= start <= size and records <= _MOST_RECORDS):
        raise damaged(file, f"its header claims {records:,} records in {start:,} bytes, and the file has {size:,}")
    stream.seek(0)
    return laspy.LasHeader.read_from(stream)


def describe_las(file: Location, stream: BinaryIO) -> Header:
    las, size = read_las_header(file, stream), stream.seek(0, io.SEEK_END)
    kind = COPC if las.vlrs and las.vlrs[0].user_id == "copc" and las.are_points_compressed else LAS
    name = "COPC" if kind == COPC else "LAZ" if las.are_points_compressed else "LAS"
    scales, offsets, mins, maxs = las.scales.tolist(), las.offsets.tolist(), las.mins.tolist(), las.maxs.tolist()
    header = Header(kind, f"{name} {las.version}, point format {las.point_format.id}", int(las.point_count))
    if las.point_count and not (all(map(math.isfinite, scales + offsets)) and min(scales) > 0):
        raise damaged(file, f"its header gives the scales {scales} and offsets {offsets}")
    try:
        _check_size(file, las, stream, size)
    except UnreadableError as error:
        header = header._replace(fault=str(error))
    if not las.point_count:
        return header

    # Even in LAZ, the first point is stored as it is.
    stream.seek(las.offset_to_point_data + 8 * las.are_points_compressed)
    first, place = stream.read(las.point_format.size), ((mins[0] + maxs[0]) / 2, (mins[1] + maxs[1]) / 2)
    if len(first) == las.point_format.size:
        x, y = struct.unpack_from("<2i", first)
        place = place if header.fault else (x * scales[0] + offsets[0], y * scales[1] + offsets[1])
        if at := time_offset(las.point_format.id):
            header = header._replace(day=day_of(struct.unpack_from("<d", first, at)[0], is_standard_time(las)))
    bounds = mins[0] - scales[0], mins[1] - scales[1], maxs[0] + scales[0], maxs[1] + scales[1]
    slack = 0.01 * (bounds[2] - bounds[0] + bounds[3] - bounds[1])
    holds_place = math.isfinite(slack) and all(bounds[k] - slack <= place[k] <= bounds[k + 2] + slack for k in (0, 1))
    by_return = las.number_of_points_by_return.tolist()
    return header._replace(
        bounds=bounds if holds_place and mins[0] <= maxs[0] and mins[1] <= maxs[1] else None,
        z_range=(mins[2], maxs[2]) if math.isfinite(mins[2] + maxs[2]) else (0.0, 0.0),
        place=place,
        first_returns=by_return[0] if sum(by_return) == las.point_count else None,
        records=_crs_records(las, stream, size),
    )


def is_standard_time(las: laspy.LasHeader) -> bool:
    return bool(las.global_encoding.value & 1)


def _crs_records(las: laspy.LasHeader, stream: BinaryIO, size: int) -> CrsRecords:
    """Read as they are stored. laspy would also load every extended record, and waveforms take gigabytes."""
    stream.seek(0)
    start, _, count = _HEAD.unpack(stream.read(_HEAD.size))
    found: dict[int, bytes] = {}
    for layout, at, records in ((_VLR, start, count), (_EVLR, las.start_of_first_evlr, las.number_of_evlrs)):
        for _ in range(min(records, _MOST_RECORDS)):
            if at + layout.size > size:
                break
            stream.seek(at)
            user, number, length = layout.unpack(stream.read(layout.size))
            # Before LAS had a record for WKT, libLAS wrote its own.
            wanted = user.startswith(b"LASF_Projection") or (user.startswith(b"liblas") and number not in found)
            if wanted and length <= _LARGEST_RECORD_BYTES:
                found[number] = stream.read(length)
            at += layout.size + length
    wkt = found.get(WKT_RECORD, b"").decode(errors="replace")
    return CrsRecords(wkt, *(found.get(number, b"").hex() for number in KEY_RECORDS))


def _check_size(file: Location, las: laspy.LasHeader, stream: BinaryIO, size: int) -> None:
    start, count = las.offset_to_point_data, las.point_count
    if las.number_of_evlrs and las.start_of_first_evlr + las.number_of_evlrs * _EVLR.size > size:
        raise damaged(file, f"it is cut short at {size:,} bytes, before the records that follow its points")
    ends = las.start_of_first_evlr * bool(las.number_of_evlrs), las.start_of_waveform_data_packet_record
    stored = min(end for end in (*ends, size) if end >= start) - start
    if count == 0:
        if stored > _EMPTY_LAZ_BYTES:
            raise damaged(file, f"its header counts no points, yet {stored:,} bytes of them follow")
    elif las.are_points_compressed:
        _check_chunks(file, las, stream, size)
    elif (needed := count * las.point_format.size) > size - start:
        raise damaged(file, f"it is cut short at {size:,} bytes, where its header needs at least {start + needed:,}")
    elif stored - needed > _PADDING_BYTES:
        raise damaged(file, f"its header counts {count:,} points, yet {stored - needed:,} more bytes follow them")


def _check_chunks(file: Location, las: laspy.LasHeader, stream: BinaryIO, size: int) -> None:
    """The decoder allocates whatever the chunk table claims."""
    start, count = las.offset_to_point_data, las.point_count
    compressor, chunk_points = struct.unpack_from("<H10xI", las.vlrs.get("LasZipVlr")[0].record_data)
    if compressor == 1:
        raise UnreadableError(f"{file} uses the compression of LASzip 1. Compress it again with a current `laszip`.")
    stream.seek(start)
    if (table := int.from_bytes(stream.read(8), "little", signed=True)) == -1:  # written to a pipe
        stream.seek(size - 8)
        table = int.from_bytes(stream.read(8), "little", signed=True)
    if (needed := max(table, start) + 8) > size:
        raise damaged(file, f"it is cut short at {size:,} bytes, where its header needs at least {needed:,}")
    if count > MOST_POINTS_A_BYTE * size:
        raise damaged(file, f"its header claims {count:,} points in {size:,} bytes")
    if table > start:
        stream.seek(table + 4)
        chunks = int.from_bytes(stream.read(4), "little")
        # Some writers end with an empty chunk.
        fits = chunk_points in _VARIABLE_CHUNKS or (chunks - 1) * chunk_points <= count <= chunks * chunk_points
        if not fits or chunks > (table - start) // 4:
            raise damaged(file, f"its header claims {count:,} points, which its {chunks:,} chunks cannot hold")
