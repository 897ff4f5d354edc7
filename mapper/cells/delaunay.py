"""Delaunay triangulation of integer points, with exact predicates.

Ties break by coordinates alone, so the triangles do not depend on the order of the points. SciPy's
triangulation has neither property and is several times slower.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mapper.kernel import inlined, kernel, widen

# Products below are exact in 64 bits, or decided safely in floats, for coordinates up to here.
LARGEST_COORDINATE_MM = 1 << 24
FIRST_TRIANGLE = 1


class Mesh(NamedTuple):
    """Anticlockwise triangles. Edge k of triangle t lies opposite corner k and has the number 4t + k.

    Vertices 0 to 3 are the corners of an enclosing square. Triangle 0 stands for everything outside it.
    """

    vertices: NDArray[np.int32]
    """x, y and z in millimetres, (n, 3)."""
    corners: NDArray[np.uint32]
    """Vertex numbers, (triangles, 3)."""
    twins: NDArray[np.uint32]
    """For each edge, its number in the triangle on its other side, (triangles, 3)."""


def triangulate(points_mm: NDArray[np.int32]) -> Mesh:
    """Triangulate (n, 3) points whose x and y are within a quarter of `LARGEST_COORDINATE_MM` of zero.

    Of points that share x and y, the lowest counts.
    """
    keys = np.empty(len(points_mm), np.int64)
    _insertion_keys(points_mm, keys)
    keys.sort()
    vertices = np.empty((len(points_mm) + 4, 3), np.int32)
    vertices[:4] = LARGEST_COORDINATE_MM * np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)])
    points_mm.take(keys & 0xFFFFFFFF, axis=0, out=vertices[4:], mode="clip")
    corners, twins = np.empty((2, 2 * len(points_mm) + 3, 3), np.uint32)
    corners[:3] = (0, 0, 0), (0, 1, 2), (0, 2, 3)
    twins[:3] = (0, 0, 0), (0, 4 * 2 + 2, 0), (0, 0, 4 * 1 + 1)
    count = _insert_all(vertices, corners, twins, np.empty(len(vertices), np.uint32))
    return Mesh(vertices, corners[:count], twins[:count])


@kernel
def _insertion_keys(points_mm: NDArray[np.int32], keys: NDArray[np.int64]) -> None:
    """Order in rounds that grow eightfold, each along a Z curve (Amenta, Choi and Rote 2003).

    The curve keeps walks short, and the rounds keep the number of flips linear on gridded ground.
    """
    for i in range(len(points_mm)):
        x = (points_mm[i, 0] + LARGEST_COORDINATE_MM // 4) >> 9
        y = (points_mm[i, 1] + LARGEST_COORDINATE_MM // 4) >> 9
        lot = (i * 0x9E3779B1) >> 8 & 0xFFFFFF
        turn = (lot >= 1 << 12) + (lot >= 1 << 15) + (lot >= 1 << 18) + (lot >= 1 << 21)
        keys[i] = turn << 60 | (_spread_bits(x) | _spread_bits(y) << 1) << 32 | i


@inlined
def _spread_bits(value: int) -> int:
    value = (value | value << 8) & 0x00FF00FF
    value = (value | value << 4) & 0x0F0F0F0F
    value = (value | value << 2) & 0x33333333
    return (value | value << 1) & 0x55555555


@inlined
def corners_of(corners: NDArray[np.uint32], triangle: int) -> tuple[int, int, int]:
    row = np.uint32(triangle)  # an unsigned index spares numba's test for a negative one
    return corners[row, 0], corners[row, 1], corners[row, 2]


@inlined
def weights(
    vertices: NDArray[np.int32], corners: NDArray[np.uint32], triangle: int, x: int, y: int
) -> tuple[int, int, int]:
    """Barycentric weights of (x, y), times twice the area. Weight k is negative beyond edge k."""
    a, b, c = corners_of(corners, triangle)
    ax, ay = vertices[a, 0] - x, vertices[a, 1] - y
    bx, by = vertices[b, 0] - x, vertices[b, 1] - y
    cx, cy = vertices[c, 0] - x, vertices[c, 1] - y
    return bx * cy - by * cx, cx * ay - cy * ax, ax * by - ay * bx


@inlined
def step_toward(
    vertices: NDArray[np.int32], corners: NDArray[np.uint32], twins: NDArray[np.uint32], triangle: int, x: int, y: int
) -> tuple[int, bool]:
    """A neighbour on the way to (x, y), and whether the triangle already holds it. Has no branch."""
    wa, wb, wc = weights(vertices, corners, triangle, x, y)
    edge = np.uint32((wa >= 0) * (1 + (wb >= 0)))
    return triangle_of(twins[np.uint32(triangle), edge]), (wa | wb | wc) >= 0


@inlined
def locate(
    vertices: NDArray[np.int32], corners: NDArray[np.uint32], twins: NDArray[np.uint32], triangle: int, x: int, y: int
) -> int:
    """Walk to a triangle that holds (x, y)."""
    while True:
        neighbour, arrived = step_toward(vertices, corners, twins, triangle, x, y)
        if arrived:
            return triangle
        triangle = neighbour


@inlined
def exact_sign(approximate: float, wrapped: np.uint64) -> int:
    """A number with the sign of an integer too wide for 64 bits, given as a float and modulo 2**64.

    The float is off by far less than 2**60. So it either shows the sign, or shows that the value fits.
    """
    if abs(approximate) > 2.0**61:
        return 1 if approximate > 0 else -1
    return widen(wrapped)


@inlined
def _must_flip(vertices: NDArray[np.int32], a: int, b: int, c: int, d: int) -> bool:
    """Whether the edge bc, between the triangles abc and dcb, must give way to ad."""
    x, y = widen(vertices[a, 0]), widen(vertices[a, 1])
    bx, by = vertices[b, 0] - x, vertices[b, 1] - y
    cx, cy = vertices[c, 0] - x, vertices[c, 1] - y
    dx, dy = vertices[d, 0] - x, vertices[d, 1] - y
    lift_b, lift_c, lift_d = bx * bx + by * by, cx * cx + cy * cy, dx * dx + dy * dy
    cd, db, bc = cx * dy - cy * dx, dx * by - dy * bx, bx * cy - by * cx
    u = np.uint64
    outside = exact_sign(
        float(lift_b) * cd + float(lift_c) * db + float(lift_d) * bc,
        u(lift_b) * u(cd) + u(lift_c) * u(db) + u(lift_d) * u(bc),
    )
    if outside != 0:
        return outside < 0
    # All four lie on one circle: treat the last in (x, y) order as just outside it.
    span = 8 * LARGEST_COORDINATE_MM
    return max(bx * span + by, cx * span + cy) > max(0, dx * span + dy)


@inlined
def _set_triangle(
    corners: NDArray[np.uint32], twins: NDArray[np.uint32], t: int, a: int, b: int, c: int, beyond: int
) -> None:
    """Make triangle t of a, b and c, and join its edge 0 to the edge `beyond`."""
    corners[t, 0], corners[t, 1], corners[t, 2] = a, b, c
    twins[t, 0] = beyond
    twins[triangle_of(beyond), beyond & 3] = 4 * t


@inlined
def _join(twins: NDArray[np.uint32], t: int, following: int) -> None:
    """Join two triangles that follow each other anticlockwise around their corner 0."""
    twins[t, 1], twins[following, 2] = 4 * following + 2, 4 * t + 1


@kernel
def _insert_all(
    vertices: NDArray[np.int32], corners: NDArray[np.uint32], twins: NDArray[np.uint32], stack: NDArray[np.uint32]
) -> int:
    """Lawson's algorithm: split the triangle under each point, then flip. Returns the triangle count.

    The new point is corner 0 of every triangle around it, so edge 0 is always the one to check. A point
    on an edge makes a flat triangle, which the first flip removes.
    """
    count, t = 3, FIRST_TRIANGLE
    for p in range(4, len(vertices)):
        x, y = widen(vertices[p, 0]), widen(vertices[p, 1])
        t = locate(vertices, corners, twins, t, x, y)
        a, b, c = corners_of(corners, t)
        wa, wb, wc = weights(vertices, corners, t, x, y)
        if (wa == 0) + (wb == 0) + (wc == 0) == 2:
            same = a if wa else b if wb else c
            vertices[same, 2] = min(vertices[same, 2], vertices[p, 2])
            continue
        second, third = count, count + 1
        count += 2
        _set_triangle(corners, twins, second, p, c, a, twins[t, 1])
        _set_triangle(corners, twins, third, p, a, b, twins[t, 2])
        _set_triangle(corners, twins, t, p, b, c, twins[t, 0])
        _join(twins, t, second)
        _join(twins, second, third)
        _join(twins, third, t)
        stack[0], stack[1], stack[2], top = t, second, third, 3
        while top:
            top -= 1
            near = stack[top]
            far, k = triangle_of(twins[near, 0]), twins[near, 0] & 3
            b, c, d = corners[near, 1], corners[near, 2], corners[far, k]
            if far >= FIRST_TRIANGLE and _must_flip(vertices, p, b, c, d):
                following = triangle_of(twins[near, 1])
                beyond_bd, beyond_dc = twins[far, next_corner(k)], twins[far, next_corner(next_corner(k))]
                _set_triangle(corners, twins, near, p, b, d, beyond_bd)
                _set_triangle(corners, twins, far, p, d, c, beyond_dc)
                _join(twins, near, far)
                _join(twins, far, following)
                stack[top + 1] = far
                top += 2
    return count


@inlined
def triangle_of(edge: int) -> int:
    return widen(edge >> 2)


@inlined
def next_corner(k: int) -> int:
    """(k + 1) % 3, read from a table of two-bit entries."""
    return 0b001001 >> 2 * widen(k) & 3
