"""Decode a LAS or LAZ file into batches of points, dropping the withheld ones and noise."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import laspy
import numpy as np
from numpy.typing import NDArray

from mapper.errors import InputError
from mapper.grid import MM_PER_M, Box
from mapper.kernel import inlined, kernel
from mapper.lidar.points import POINT, Points, Records
from mapper.settings import Heights, Settings
from mapper.storage import Location

# Small enough to stay in the CPU's cache from the decoder to the strips.
BATCH_POINTS = 200_000
LONGEST_FILE_KM = 500
# Ground of a normalised file lies at zero, give or take the terrain model's error.
_NORMALIZED_GROUND_MM = 2000

_OTHER, _GROUND, _NOISE = 0, 1, 2
_Layer = laspy.DecompressionSelection
_NEEDED_LAYERS = _Layer.XY_RETURNS_CHANNEL | _Layer.Z | _Layer.CLASSIFICATION | _Layer.FLAGS
_log = logging.getLogger(__name__)
_MEND = "Download or export it again, or leave it out."


def damaged(file: Location, fault: str) -> InputError:
    return InputError(f"{file} is damaged or is not a LAS or LAZ file: {fault}. {_MEND}")


@contextmanager
def naming_faults(file: Location) -> Iterator[None]:
    """Turn whatever laspy and lazrs raise on a bad file into a message that names it."""
    try:
        yield
    except (InputError, KeyboardInterrupt, SystemExit):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot open {file}: {error.strerror}. Check its path and permissions.") from error
    except BaseException as error:  # a panic in lazrs is not an Exception
        raise damaged(file, str(error) or type(error).__name__) from error


def read_points(file: Location, settings: Settings, heights: Heights, counts: Counter[str]) -> Iterator[Points]:
    """Yield the file's usable points, and add to `counts` how many of each kind it holds."""
    roles = np.full(256, _OTHER, np.uint8)
    roles[list(settings.ground_classes)] = _GROUND
    roles[list(settings.noise_classes)] = _NOISE
    ground = ground_off_zero = first_returns = 0
    strays = False
    with naming_faults(file):
        reader = laspy.LasReader(
            file.open(), laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False, decompression_selection=_NEEDED_LAYERS
        )
    with reader:
        header = reader.header
        for raw in _decode(reader, file):
            records = np.empty(len(raw), POINT)
            extended = header.point_format.id >= 6
            kept, withheld, firsts = _unpack(raw, extended, roles, settings.keep_withheld, records)
            first_returns += firsts
            counts.update(decoded=len(raw), withheld=withheld, noise=len(raw) - kept - withheld)
            if kept:
                points, beyond_header = _in_millimetres(records[:kept], header, file)
                strays |= beyond_header
                if heights is Heights.NORMALIZED:
                    z_mm = points.records["z"][points.records["ground"] > 0]
                    ground += len(z_mm)
                    ground_off_zero += int(np.count_nonzero(np.abs(z_mm) > _NORMALIZED_GROUND_MM))
                yield points
    # LAZ has no checksum, and damage often decodes to plausible points. A header may be wrong about its
    # bounds or about its returns, but one that was kept up and is wrong about both is not of these points.
    by_return = header.number_of_points_by_return
    if strays and by_return.sum() == header.point_count and by_return[0] != first_returns:
        raise damaged(file, "its points match neither the bounds nor the counts of returns in its header")
    if 2 * ground_off_zero > ground:
        raise not_normalized(file, "its ground points do not lie at zero")


def warn_of_withheld(withheld: int, points: int) -> None:
    """Some surveys set the flag on ordinary returns, such as those where flight lines overlap."""
    if withheld > points / 20:
        _log.warning(
            f"{withheld / points:.0%} of the points are flagged as withheld, and were dropped. "
            "If they are sound, add --setting keep_withheld=true to `mapper fit` or `mapper metrics`."
        )


def not_normalized(file: Location, evidence: str) -> InputError:
    return InputError(f"{file} holds elevations, not heights: {evidence}. Leave out --heights normalized.")


def _decode(reader: laspy.LasReader, file: Location) -> Iterator[NDArray[np.uint8]]:
    """Yield batches of raw records, as (points, bytes)."""
    total = reader.header.point_count
    for done in range(0, total, BATCH_POINTS):
        wanted = min(BATCH_POINTS, total - done)
        with naming_faults(file):
            raw = reader.read_points(wanted).array
        if len(raw) < wanted:
            raise damaged(file, f"it ends after {done + len(raw):,} of its {total:,} points")
        yield raw.view(np.uint8).reshape(wanted, -1)


def nearest_mm(steps: float, scale_m: float, offset_m: float) -> int:
    """A stored coordinate in whole millimetres.

    Scales finer than a millimetre give exact halves. The nudge sends them all upward, whatever rounding
    error the file's offset brings, so that the same point reads the same from any file.
    """
    return math.floor((steps * scale_m + offset_m) * MM_PER_M + 0.5001)


_nearest_mm = inlined(nearest_mm)


def _in_millimetres(records: Records, header: laspy.LasHeader, file: Location) -> tuple[Points, bool]:
    """Also tells whether any point lies over a metre outside the header's bounds."""
    scales, offsets = tuple(header.scales.tolist()), tuple(header.offsets.tolist())
    (x0, x1), (y0, y1), (z0, z1) = (
        [nearest_mm(steps, scale, offset) for steps in ends]
        for ends, scale, offset in zip(_ranges(records), scales, offsets, strict=True)
    )
    if max(x1 - x0, y1 - y0, -z0, z1) > LONGEST_FILE_KM * 1_000_000:
        raise damaged(file, f"its points spread over more than {LONGEST_FILE_KM} km")
    _rescale(records, scales, offsets, x0, y0)
    beyond_m = np.r_[header.mins - np.divide((x0, y0, z0), MM_PER_M), np.divide((x1, y1, z1), MM_PER_M) - header.maxs]
    return Points(records, Box(x0, y0, x1 + 1, y1 + 1)), bool((beyond_m > 1).any())


@inlined
def _int32_at(raw: NDArray[np.uint8], i: int, at: int) -> np.int32:
    return np.int32(raw[i, at] | raw[i, at + 1] << 8 | raw[i, at + 2] << 16 | raw[i, at + 3] << 24)


@kernel
def _unpack(
    raw: NDArray[np.uint8], extended: bool, roles: NDArray[np.uint8], keep_withheld: bool, records: Records
) -> tuple[int, int, int]:
    """Copy usable points, still in the file's steps. Counts those kept, those withheld, and first returns.

    Byte offsets are those of the LAS 1.4 specification; `extended` means point format 6 or above.
    """
    kept = withheld = firsts = 0
    for i in range(len(raw)):
        if extended:
            return_number, is_withheld, role = raw[i, 14] & 15, raw[i, 15] & 4, roles[raw[i, 16]]
        else:
            return_number, is_withheld, role = raw[i, 14] & 7, raw[i, 15] & 128, roles[raw[i, 15] & 31]
        firsts += return_number == 1
        if is_withheld and not keep_withheld:
            withheld += 1
        elif role != _NOISE:
            point = records[kept]
            point.x, point.y, point.z = _int32_at(raw, i, 0), _int32_at(raw, i, 4), _int32_at(raw, i, 8)
            point.return_number, point.ground = return_number, role
            kept += 1
    return kept, withheld, firsts


@kernel
def _ranges(records: Records) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int]]:
    x0 = x1 = records[0].x
    y0 = y1 = records[0].y
    z0 = z1 = records[0].z
    for point in records:
        x0, y0, z0 = min(x0, point.x), min(y0, point.y), min(z0, point.z)
        x1, y1, z1 = max(x1, point.x), max(y1, point.y), max(z1, point.z)
    return (x0, x1), (y0, y1), (z0, z1)


@kernel
def _rescale(
    records: Records, scales_m: tuple[float, ...], offsets_m: tuple[float, ...], x0_mm: int, y0_mm: int
) -> None:
    for point in records:
        point.x = _nearest_mm(point.x, scales_m[0], offsets_m[0]) - x0_mm
        point.y = _nearest_mm(point.y, scales_m[1], offsets_m[1]) - y0_mm
        point.z = _nearest_mm(point.z, scales_m[2], offsets_m[2])
