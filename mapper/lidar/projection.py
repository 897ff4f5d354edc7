"""Move points and boxes from a file's own coordinates to the metres of a map."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mapper import crs
from mapper.errors import InputError
from mapper.grid import FARTHEST_M, MM_PER_M, Box
from mapper.kernel import kernel
from mapper.lidar.crs_records import from_text
from mapper.lidar.georeference import Georeference
from mapper.lidar.header import Bounds
from mapper.lidar.points import Records

# PROJ costs more a point than decoding. Interpolating on a fixed lattice this fine is within 0.3 mm of it.
_STEP_M, _STEP_DEGREES = 64.0, 2.0**-11
_MOST_PLACES = 2000
_RIM = np.array([(x, y) for x in np.linspace(0, 1, 5) for y in np.linspace(0, 1, 5) if {x, y} & {0, 1}])


def map_crs(placed: Sequence[tuple[Georeference, tuple[float, float], int]], wanted: str | None) -> str:
    """A CRS that is true to scale at files given by their georeference, a point of each, and their size.

    By default it is the CRS with the most points, or else the UTM zone of their middle.
    """
    points: Counter[str] = Counter()
    places: dict[str, list[tuple[float, float]]] = {}
    for (own, xy_m, *_), (x, y), count in placed:
        points[own] += count
        places.setdefault(own, []).append((x * xy_m, y * xy_m))
    spread = {own: _spread(np.array(xy)) for own, xy in places.items()}

    def is_true(target: str) -> bool:
        return all(crs.is_true_scale(target, crs.transform(xy, own, target)) for own, xy in spread.items())

    if wanted is not None:
        whole = crs.require(wanted, "--crs")
        if fault := crs.not_metric(crs.horizontal(whole)):
            raise InputError(f"--crs cannot be {wanted}: {fault}. Give a projection in metres, such as a UTM zone.")
        if not is_true(target := from_text(wanted).crs or ""):
            raise InputError(f"--crs {wanted} distorts lengths or areas by over 2% at this lidar. Give a local CRS.")
        return next((own for own in points if crs.same(own, target)), target)
    for own in sorted(points, key=lambda own: (-points[own], own)):
        if not crs.not_metric(crs.require(own, "")) and is_true(own):
            return own
    lonlat = np.vstack([crs.transform(xy, own, crs.LONGITUDE_LATITUDE) for own, xy in spread.items()])
    longitude, latitude = np.quantile(lonlat, 0.5, axis=0, method="lower")
    if not is_true(zone := f"EPSG:{(32601 if latitude >= 0 else 32701) + int((longitude + 180) % 360 // 6)}"):
        raise InputError(
            "The lidar spreads too far for its own CRS or one UTM zone to be true to scale. "
            "Give an equal-area --crs, or map distant areas apart."
        )
    return zone


def _spread(xy: NDArray[np.float64]) -> NDArray[np.float64]:
    """The outermost places and a sample of the rest."""
    return np.vstack([xy[:: -(-len(xy) // _MOST_PLACES)], xy[xy.argmin(axis=0)], xy[xy.argmax(axis=0)]])


def box_in(bounds: Bounds, own: Georeference, target: str) -> Box | None:
    """A box around the bounds in millimetres of the target, or None if they lie outside its domain."""
    corners = [value * own.xy_m for value in bounds]
    if not crs.same(own.crs, target):
        rim = crs.transform(corners[:2] + _RIM * np.subtract(corners[2:], corners[:2]), own.crs, target)
        if not np.isfinite(rim).all():
            return None
        bulge_m = 0.001 * np.ptp(rim, axis=0).max()
        corners = [*(rim.min(axis=0) - bulge_m), *(rim.max(axis=0) + bulge_m)]
    if not all(abs(value) < FARTHEST_M for value in corners):
        return None
    return Box(*(math.floor(value * MM_PER_M) for value in corners)).pad(2)


def reproject(
    records: Records, scales: Sequence[float], offsets: Sequence[float], source: str, target: str
) -> tuple[int, int] | None:
    """Replace x and y by millimetres from the returned corner, in metres of the target. None if they cannot be."""
    step = _STEP_DEGREES if crs.is_geographic(source) else _STEP_M
    to_lattice = (scales[0] / step, scales[1] / step), (offsets[0] / step, offsets[1] / step)
    runs = np.empty(len(records), np.complex128)  # sorts by column, then row
    squares, run_squares = np.unique(runs[: _find_runs(records, *to_lattice, runs)], return_inverse=True)
    nodes, square_nodes = np.unique(squares[:, None] + np.array([0, 1, 1j, 1 + 1j]), return_inverse=True)
    nodes_m = crs.transform(np.column_stack([nodes.real, nodes.imag]) * step, source, target)
    if not (np.isfinite(nodes_m).all() and np.ptp(nodes_m, axis=0).max() * MM_PER_M < 2**31 - MM_PER_M):
        return None
    corner_m = np.floor(nodes_m.min(axis=0))
    corners_mm = ((nodes_m - corner_m) * MM_PER_M)[square_nodes.reshape(-1, 4)]
    _interpolate(records, *to_lattice, run_squares, corners_mm)
    return int(corner_m[0]), int(corner_m[1])


@kernel
def _find_runs(
    records: Records, scales: tuple[float, float], offsets: tuple[float, float], runs: NDArray[np.complex128]
) -> int:
    """The lattice square of each run of points that share one."""
    count, last = 0, complex(np.nan, np.nan)
    for point in records:
        square = complex(np.floor(point.x * scales[0] + offsets[0]), np.floor(point.y * scales[1] + offsets[1]))
        runs[count] = square
        count += square != last
        last = square
    return count


@kernel
def _interpolate(
    records: Records,
    scales: tuple[float, float],
    offsets: tuple[float, float],
    run_squares: NDArray[np.int64],
    corners_mm: NDArray[np.float64],
) -> None:
    run, last = -1, complex(np.nan, np.nan)
    for point in records:
        x, y = point.x * scales[0] + offsets[0], point.y * scales[1] + offsets[1]
        square = complex(np.floor(x), np.floor(y))
        run += square != last
        last, at = square, np.uint64(run_squares[np.uint64(run)])
        east, north = x - square.real, y - square.imag
        sw, se, nw, ne = (1 - east) * (1 - north), east * (1 - north), (1 - east) * north, east * north
        c = corners_mm
        point.x = np.rint(sw * c[at, 0, 0] + se * c[at, 1, 0] + nw * c[at, 2, 0] + ne * c[at, 3, 0])
        point.y = np.rint(sw * c[at, 0, 1] + se * c[at, 1, 1] + nw * c[at, 2, 1] + ne * c[at, 3, 1])
