"""Whether a survey's z is already the height above ground, judged from a few of its files."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mapper.lidar.faults import UnreadableError
from mapper.lidar.reader import Seen, read_points
from mapper.lidar.tiles import Tile, spaced
from mapper.settings import Heights, Settings

_FILES_LOOKED_AT = 5
# Squares of 8 m, most of which hold a return from the ground.
_SQUARE_SHIFT = 13
_AT_ZERO_MM = 300


def holds_heights(files: Sequence[Tile], settings: Settings) -> bool:
    """True if, in each file looked at, the lowest return of most squares lies at zero."""
    files = [file for file in files if not file.fault]
    looked_at = spaced(files, _FILES_LOOKED_AT)
    return bool(files) and all(_lies_at_zero(file, settings) for file in looked_at)


def _lies_at_zero(file: Tile, settings: Settings) -> bool:
    with suppress(UnreadableError):  # its task will say so
        for points in read_points(file, settings, Heights.RAW, Seen()):
            records = points.records
            squares = (records["x"].astype(np.int64) >> _SQUARE_SHIFT) << 32 | records["y"] >> _SQUARE_SHIFT
            found, square = np.unique(squares, return_inverse=True)
            lowest_mm = np.full(len(found), np.iinfo(np.int32).max, np.int32)
            np.minimum.at(lowest_mm, square, records["z"])
            # By points, so that the squares at the ragged edge of the batch hardly count.
            return bool(np.mean(np.abs(lowest_mm)[square] <= _AT_ZERO_MM) > 0.5)
    return False
