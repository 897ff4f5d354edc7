"""Least-squares planes through a few points, for kernels."""

import math

from mapper.kernel import inlined

Sums = tuple[float, float, float, float, float, float, float, float, float, float]
"""Weighted sums of 1, x, y, z, xx, xy, yy, xz, yz and zz. Those of small integers are exact in any order."""
NO_SUMS: Sums = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@inlined
def add_point(s: Sums, x: float, y: float, z: float, weight: float) -> Sums:
    wx, wy, wz = weight * x, weight * y, weight * z
    return (
        *(s[0] + weight, s[1] + wx, s[2] + wy, s[3] + wz),
        *(s[4] + wx * x, s[5] + wx * y, s[6] + wy * y, s[7] + wx * z, s[8] + wy * z, s[9] + wz * z),
    )


@inlined
def fit_plane(s: Sums, stiffness: float) -> tuple[float, float, float, float]:
    """z at the origin, the slopes along x and y, and the root mean square residual.

    `stiffness` is added to the variances of x and y, so that points in a line give a level plane across it.
    """
    x, y, z = s[1] / s[0], s[2] / s[0], s[3] / s[0]
    xx, xy, yy = s[4] / s[0] - x * x + stiffness, s[5] / s[0] - x * y, s[6] / s[0] - y * y + stiffness
    xz, yz, zz = s[7] / s[0] - x * z, s[8] / s[0] - y * z, s[9] / s[0] - z * z
    determinant = xx * yy - xy * xy
    east, north = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
    return z - east * x - north * y, east, north, math.sqrt(max(zz - east * xz - north * yz, 0.0))
