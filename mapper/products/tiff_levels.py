"""Join tiled TIFFs of falling size into one file, in the order that makes it cloud-optimised.

The layout is that of GDAL's COG driver: all directories, then the tiles from the smallest level up.
"""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

_SUBFILE_TYPE, _OFFSETS, _SIZES, _NODATA = 254, 324, 325, 42113
_FIRST_PRIVATE_TAG = 32768
_LONG, _LONG8 = 4, 16
# By TIFF type, the bytes of one value.
_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 12: 8, 16: 8}
_CLASSIC_BYTES = 4_000_000_000
_LAYOUT = (
    b"LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
    b"BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
)
_FRAME_BYTES = 4

Tags = dict[int, tuple[int, bytes]]
"""The type and the value of each."""


def join_levels(paths: Sequence[Path], target: BinaryIO) -> None:
    """The files are little-endian BigTIFFs. The first has the full size, and gives the georeferencing."""
    levels = [_read_tags(path) for path in paths]
    stored = [(_numbers(*tags[_OFFSETS]), _numbers(*tags[_SIZES])) for tags in levels]
    for number, tags in enumerate(levels[1:], 1):
        levels[number] = {tag: value for tag, value in tags.items() if tag < _FIRST_PRIVATE_TAG or tag == _NODATA}
        levels[number][_SUBFILE_TYPE] = _LONG, struct.pack("<I", 1)
    big = sum(path.stat().st_size for path in paths) > _CLASSIC_BYTES

    def place_tiles(at: int) -> bytes:
        for tags, (_, sizes) in zip(levels[::-1], stored[::-1], strict=True):
            framed = (sizes + 2 * _FRAME_BYTES) * (sizes > 0)
            offsets = (at + framed.cumsum() - framed + _FRAME_BYTES) * (sizes > 0)
            tags[_OFFSETS] = (
                (_LONG8, offsets.astype("<u8").tobytes()) if big else (_LONG, offsets.astype("<u4").tobytes())
            )
            tags[_SIZES] = _LONG, sizes.astype("<u4").tobytes()
            at += int(framed.sum())
        return _head(levels, big=big)

    # The head's length does not depend on the offsets in it.
    target.write(place_tiles(len(place_tiles(0))))
    for path, (offsets, sizes) in zip(paths[::-1], stored[::-1], strict=True):
        with path.open("rb") as source:
            for offset, size in zip(offsets[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True):
                source.seek(offset)
                data = source.read(size)
                target.write(struct.pack("<I", size) + data + data[-_FRAME_BYTES:])


def _numbers(kind: int, value: bytes) -> np.ndarray:
    return np.frombuffer(value, f"<u{_TYPE_BYTES[kind]}").astype(np.int64)


def _read_tags(path: Path) -> Tags:
    tags = {}
    with path.open("rb") as file:
        file.seek(struct.unpack("<8xQ", file.read(16))[0])
        entries = file.read(20 * int.from_bytes(file.read(8), "little"))
        for tag, kind, count, value in struct.iter_unpack("<HHQ8s", entries):
            if (size := count * _TYPE_BYTES[kind]) > len(value):
                file.seek(int.from_bytes(value, "little"))
                value = file.read(size)
            tags[tag] = kind, value[:size]
    return tags


def _head(levels: Sequence[Tags], *, big: bool) -> bytes:
    """The header, GDAL's note of the layout, and each directory followed by its longer values."""
    word, counter = (8, 8) if big else (4, 2)

    def number(value: int, size: int = word) -> bytes:
        return value.to_bytes(size, "little")

    magic = b"II+\0\x08\0\0\0" if big else b"II*\0"
    note = _even(b"GDAL_STRUCTURAL_METADATA_SIZE=%06d bytes\n" % len(_LAYOUT) + _LAYOUT)
    head = magic + number(len(magic) + word + len(note)) + note
    for level, tags in enumerate(levels, 1):
        entries, values = number(len(tags), counter), b""
        start = len(head) + counter + len(tags) * (4 + 2 * word) + word
        for tag, (kind, value) in sorted(tags.items()):
            entries += number(tag, 2) + number(kind, 2) + number(len(value) // _TYPE_BYTES[kind])
            entries += value.ljust(word, b"\0") if len(value) <= word else number(start + len(values))
            values += _even(value) * (len(value) > word)
        head += entries + number((start + len(values)) * (level < len(levels))) + values
    return head


def _even(data: bytes) -> bytes:
    return data + bytes(len(data) % 2)
