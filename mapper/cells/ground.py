"""Heights above the triangulated ground.

Only ground within the reach of a point can change its height, whichever other points are present. That
is what makes a map independent of how its survey was tiled.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mapper.cells.delaunay import (
    FIRST_TRIANGLE,
    Mesh,
    corners_of,
    exact_sign,
    locate,
    next_corner,
    step_toward,
    triangle_of,
    triangulate,
    weights,
)
from mapper.cells.pixels import PixelIndex, pixel_of
from mapper.grid import Box
from mapper.kernel import inlined, kernel, widen
from mapper.lidar.points import GROUND, OVER_JUMP, POINT, Points, Records

NO_HEIGHT = np.iinfo(np.int32).min
# Points walked together: enough to keep the CPU's pipeline full, few enough to stay in its first cache.
_WALKERS = 1024
_STALE_PIXELS = 16
# A pixel with more points than this spans many triangles, so walks start from this many squares along its side.
_CROWDED, _SEEDS = 128, 4
# Kinds of triangle. One is a jump if an edge rises this far, and this many times its length on the map.
_LOOSE, _COMPACT, _JUMP = 0, 1, 2
_JUMP_MM, _JUMP_SLOPE = 8000, 3


def heights_above_ground(index: PixelIndex, batches: Sequence[Points], reach_mm: int) -> NDArray[np.int32]:
    """Height in millimetres of each indexed point over the ground in `batches`, or `NO_HEIGHT`.

    Marks the points over a jump in the ground.
    """
    frame = index.points.box_mm
    ground_mm = _ground_near(batches, frame, reach_mm)
    located = None
    # Most of the ground around a plot is halo. Triangles that are compact by a shorter reach are final without it.
    if 2 * frame.pad(short_mm := reach_mm // 3).area < frame.pad(reach_mm).area:
        near_mm = _ground_near(batches, frame, short_mm)
        located = _locate_points(index, near_mm, short_mm) if 2 * len(near_mm) < len(ground_mm) else None
    if not (located and located.compact[located.triangles].all()):
        located = _locate_points(index, ground_mm, reach_mm)
    mesh, compact, triangles = located
    heights_mm = triangles.view(np.int32)
    _subtract_ground(*mesh, compact, reach_mm, index.points.records, triangles, heights_mm)
    return heights_mm


class _Located(NamedTuple):
    mesh: Mesh
    compact: NDArray[np.uint8]
    """The kind of each triangle."""
    triangles: NDArray[np.uint32]
    """The one under each point."""


def _locate_points(index: PixelIndex, ground_mm: NDArray[np.int32], reach_mm: int) -> _Located:
    mesh, records = triangulate(ground_mm), index.points.records
    compact, triangles = np.full(len(mesh.corners), _LOOSE, np.uint8), np.empty(len(records), np.uint32)
    _mark_compact(mesh.vertices, mesh.corners, reach_mm, compact)
    _seed_walks(*mesh, index.starts, index.shape, index.pixel_mm, triangles)
    if len(crowded := np.flatnonzero(np.diff(index.starts) > _CROWDED)):
        _refine_seeds(*mesh, records, index.starts, crowded, index.shape[1], index.pixel_mm, triangles)
    _finish_walks(*mesh, records, triangles, np.empty(_WALKERS, np.uint32))
    return _Located(mesh, compact, triangles)


def _ground_near(batches: Sequence[Points], frame: Box, reach_mm: int) -> NDArray[np.int32]:
    window = frame.pad(reach_mm).shift(-frame.x0, -frame.y0)
    ground_mm, count = np.empty((sum(map(len, batches)), 3), np.int32), 0
    for batch in batches:
        count += _copy_ground(batch.records, batch.offset_in(frame), tuple(window), ground_mm[count:])
    return ground_mm[:count]


@kernel
def _copy_ground(
    records: Records, offset_mm: tuple[int, int], window_mm: tuple[int, ...], ground_mm: NDArray[np.int32]
) -> int:
    x0, y0, x1, y1 = window_mm
    count = 0
    for point in records:
        x, y = point.x + offset_mm[0], point.y + offset_mm[1]
        if point.marks & GROUND and x0 <= x < x1 and y0 <= y < y1:
            ground_mm[count, 0], ground_mm[count, 1], ground_mm[count, 2] = x, y, point.z
            count += 1
    return count


@inlined
def _distance2(vertices: NDArray[np.int32], vertex: int, x: int, y: int) -> int:
    dx, dy = vertices[vertex, 0] - x, vertices[vertex, 1] - y
    return dx * dx + dy * dy


@kernel
def _mark_compact(
    vertices: NDArray[np.int32], corners: NDArray[np.uint32], reach_mm: int, compact: NDArray[np.uint8]
) -> None:
    """Mark the triangles whose circumcircle's diameter, abc / (2 area), is at most the reach."""
    limit, u = reach_mm * reach_mm, np.uint64
    for t in range(FIRST_TRIANGLE, len(corners)):
        a, b, c = corners_of(corners, t)
        x, y = widen(vertices[a, 0]), widen(vertices[a, 1])
        ab, ac = _distance2(vertices, b, x, y), _distance2(vertices, c, x, y)
        bc = _distance2(vertices, c, widen(vertices[b, 0]), widen(vertices[b, 1]))
        if max(ab, ac, bc) <= limit:
            area2 = weights(vertices, corners, t, x, y)[0]
            excess = exact_sign(
                float(ab) * ac * bc - float(limit) * area2 * area2,
                u(ab) * u(ac) * u(bc) - u(limit) * u(area2) * u(area2),
            )
            if excess <= 0:
                za, zb, zc = widen(vertices[a, 2]), widen(vertices[b, 2]), widen(vertices[c, 2])
                jumps = _is_jump(za - zb, ab) | _is_jump(za - zc, ac) | _is_jump(zb - zc, bc)
                compact[t] = _JUMP if jumps else _COMPACT


@inlined
def _is_jump(rise_mm: int, length2: int) -> bool:
    return rise_mm * rise_mm > max(_JUMP_MM**2, _JUMP_SLOPE**2 * length2)


@kernel
def _seed_walks(
    vertices: NDArray[np.int32],
    corners: NDArray[np.uint32],
    twins: NDArray[np.uint32],
    starts: NDArray[np.uint32],
    shape: tuple[int, int],
    pixel_mm: int,
    triangles: NDArray[np.uint32],
) -> None:
    """Start each point in the triangle under its pixel's centre. The centres walk there from the row before."""
    rows, columns = shape
    centres, walkers = np.zeros(columns, POINT), np.empty(columns, np.uint32)
    under = np.full(columns, FIRST_TRIANGLE, np.uint32)
    t = FIRST_TRIANGLE
    for row in range(rows):
        own, walking = starts[row * columns : (row + 1) * columns + 1], 0
        for column in range(columns):
            if own[column] < own[column + 1]:
                centre = centres[column]
                x, y = column * pixel_mm + pixel_mm // 2, row * pixel_mm + pixel_mm // 2
                if not centre.y or y - centre.y > _STALE_PIXELS * pixel_mm:  # then its neighbour is nearer
                    under[column] = t = locate(vertices, corners, twins, t, x, y)
                centre.x, centre.y, walkers[walking] = x, y, column
                walking += 1
        _walk(vertices, corners, twins, centres, under, walkers, walking)
        for column in range(columns):
            for point in range(own[column], own[column + 1]):
                triangles[point] = under[column]


@kernel
def _refine_seeds(
    vertices: NDArray[np.int32],
    corners: NDArray[np.uint32],
    twins: NDArray[np.uint32],
    records: Records,
    starts: NDArray[np.uint32],
    pixels: NDArray[np.int64],
    columns: int,
    pixel_mm: int,
    triangles: NDArray[np.uint32],
) -> None:
    under, step_mm = np.empty((_SEEDS, _SEEDS), np.uint32), -(-pixel_mm // _SEEDS)
    per_mm = 1 / step_mm
    for pixel in pixels:
        x0, y0, t = pixel % columns * pixel_mm, pixel // columns * pixel_mm, widen(triangles[starts[pixel]])
        for row, column in np.ndindex(_SEEDS, _SEEDS):
            x, y = x0 + column * step_mm + step_mm // 2, y0 + row * step_mm + step_mm // 2
            under[row, column] = t = locate(vertices, corners, twins, t, x, y)
        for i in range(starts[pixel], starts[pixel + 1]):
            triangles[i] = under[pixel_of(records[i].y - y0, per_mm), pixel_of(records[i].x - x0, per_mm)]


@kernel
def _finish_walks(
    vertices: NDArray[np.int32],
    corners: NDArray[np.uint32],
    twins: NDArray[np.uint32],
    records: Records,
    triangles: NDArray[np.uint32],
    walkers: NDArray[np.uint32],
) -> None:
    for first in range(0, len(records), len(walkers)):
        walking = min(len(walkers), len(records) - first)
        for i in range(walking):
            walkers[i] = first + i
        _walk(vertices, corners, twins, records, triangles, walkers, walking)


@inlined
def _walk(
    vertices: NDArray[np.int32],
    corners: NDArray[np.uint32],
    twins: NDArray[np.uint32],
    records: Records,
    triangles: NDArray[np.uint32],
    walkers: NDArray[np.uint32],
    walking: int,
) -> None:
    """Move the points that the first `walking` walkers name to their triangles.

    They take one step each in turn. Walking one point at a time would mispredict where it stops.
    """
    while walking:
        still = 0
        for i in range(walking):
            point = walkers[np.uint32(i)]
            t = widen(triangles[point])
            x, y = widen(records[point].x), widen(records[point].y)
            neighbour, arrived = step_toward(vertices, corners, twins, t, x, y)
            triangles[point] = neighbour + arrived * (t - neighbour)
            walkers[np.uint32(still)] = point
            still += 1 - arrived
        walking = still


@kernel
def _subtract_ground(
    vertices: NDArray[np.int32],
    corners: NDArray[np.uint32],
    twins: NDArray[np.uint32],
    compact: NDArray[np.uint8],
    reach_mm: int,
    records: Records,
    triangles: NDArray[np.uint32],
    heights_mm: NDArray[np.int32],
) -> None:
    for signed in range(len(records)):
        i = np.uint32(signed)
        x, y, z = widen(records[i].x), widen(records[i].y), records[i].z
        t = triangles[i]
        if not compact[t]:
            # A point on an edge belongs to both triangles, so it must not matter which the walk reached.
            for k, weight in enumerate(weights(vertices, corners, t, x, y)):
                if weight == 0 and compact[triangle_of(twins[triangles[i], k])]:
                    t = np.uint32(triangle_of(twins[triangles[i], k]))
        if compact[t]:
            heights_mm[i] = z - _interpolate(vertices, corners, t, x, y)
            if compact[t] == _JUMP and min(weights(vertices, corners, t, x, y)) > 0:
                records[i].marks |= OVER_JUMP
        else:
            nearest = _nearest_vertex(vertices, corners, twins, t, x, y)
            in_reach = _distance2(vertices, nearest, x, y) <= reach_mm * reach_mm
            heights_mm[i] = z - vertices[nearest, 2] if in_reach else NO_HEIGHT


@inlined
def _interpolate(vertices: NDArray[np.int32], corners: NDArray[np.uint32], t: int, x: int, y: int) -> int:
    """The triangle's elevation at (x, y), to the nearest millimetre.

    Dividing floats is quicker, and still exact while a triangle rises less than some hundreds of metres.
    """
    wa, wb, wc = weights(vertices, corners, t, x, y)
    a, b, c = corners_of(corners, t)
    za, zb, zc = vertices[a, 2], vertices[b, 2], vertices[c, 2]
    lowest, area2 = widen(min(za, zb, zc)), wa + wb + wc
    rise = wa * (za - lowest) + wb * (zb - lowest) + wc * (zc - lowest)
    return lowest + int((rise + (area2 >> 1)) / area2)


@kernel
def _nearest_vertex(
    vertices: NDArray[np.int32], corners: NDArray[np.uint32], twins: NDArray[np.uint32], t: int, x: int, y: int
) -> int:
    """The vertex nearest (x, y); of equals, the first in (x, y) order.

    In a Delaunay mesh any other vertex has a neighbour that ranks better, so a greedy walk finds it.
    """
    k = 0
    for other in (1, 2):
        if _rank(vertices, corners[t, other], x, y) < _rank(vertices, corners[t, k], x, y):
            k = other
    best, first = _rank(vertices, corners[t, k], x, y), t
    # The corners of the enclosing square are far beyond any reach, and have no full ring of triangles.
    while corners[t, k] >= 4:
        rank = _rank(vertices, corners[t, next_corner(k)], x, y)
        if rank < best:
            best, first, k = rank, t, next_corner(k)
        else:
            edge = twins[t, next_corner(k)]
            t, k = triangle_of(edge), next_corner(edge & 3)
            if t == first:
                break
    return corners[t, k]


@inlined
def _rank(vertices: NDArray[np.int32], vertex: int, x: int, y: int) -> tuple[int, int, int]:
    return _distance2(vertices, vertex, x, y), vertices[vertex, 0], vertices[vertex, 1]
