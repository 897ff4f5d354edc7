"""Small made-up point clouds, in whole millimetres, and ways to store and map them."""

from pathlib import Path

import laspy
import numpy as np
import pyproj
import xarray as xr

from mapper.grid import Box
from mapper.lidar.points import POINT, Points

CRS = "EPSG:32633"
X0, Y0 = 400_000, 6_000_000
CLOUD = np.dtype([("x", "i8"), ("y", "i8"), ("z", "i8"), ("return_number", "u1"), ("classification", "u1")])


def cloud_of(x, y, z, return_number=1, classification=1):
    cloud = np.zeros(len(x), CLOUD)
    cloud["x"], cloud["y"], cloud["z"] = x, y, z
    cloud["return_number"], cloud["classification"] = return_number, classification
    return cloud


def forest(seed, width_m=100, height_m=100, density=4, ground_share=0.15, step_mm=1):
    """Bumpy crowns over hills, with a treeless strip along the west edge."""
    rng = np.random.default_rng(seed)
    count = round(width_m * height_m * density)
    x, y = (rng.integers(0, side * 1000 // step_mm, count) * step_mm for side in (width_m, height_m))
    ground = 300_000 + 6000 * np.sin(x / 23_000) * np.cos(y / 31_000) + 0.2 * x
    is_ground = rng.random(count) < ground_share
    crown = (16_000 + 9000 * np.sin(x / 3100) * np.sin(y / 4300)) * rng.random(count) ** 0.3
    above = np.where(x < 21_000, rng.integers(0, 500, count), crown) * ~is_ground
    z = (ground + above) // step_mm * step_mm
    return cloud_of(x + X0 * 1000, y + Y0 * 1000, z, rng.integers(1, 4, count), np.where(is_ground, 2, 1))


def as_points(cloud):
    box = Box(*(int(v) for v in (cloud["x"].min(), cloud["y"].min(), cloud["x"].max() + 1, cloud["y"].max() + 1)))
    records = np.zeros(len(cloud), POINT)
    records["x"], records["y"], records["z"] = cloud["x"] - box.x0, cloud["y"] - box.y0, cloud["z"]
    records["return_number"], records["ground"] = cloud["return_number"], cloud["classification"] == 2
    return Points(records, box)


def write_las(path, cloud, *, crs=CRS, point_format=1, version="1.2", offsets=(X0, Y0, 0), withheld=None, vlrs=()):
    header = laspy.LasHeader(point_format=point_format, version=version)
    header.scales, header.offsets = np.full(3, 0.001), np.array(offsets, float)
    if crs:
        header.add_crs(pyproj.CRS(crs))
    header.vlrs.extend(vlrs)
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header))
    las.X, las.Y, las.Z = (cloud[axis] - round(offset * 1000) for axis, offset in zip("xyz", offsets, strict=True))
    las.return_number, las.classification = cloud["return_number"], cloud["classification"]
    if withheld is not None:
        las.withheld = withheld
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    return path


def write_tiles(folder, cloud, x_cuts_m, y_cuts_m, *, buffer_m=0):
    """Cut at metres from the corner. With a buffer, neighbours hold the same points twice."""
    x_edges, y_edges = ([-1e6, *cuts, 1e6] for cuts in (x_cuts_m, y_cuts_m))
    x, y = cloud["x"] / 1000 - X0, cloud["y"] / 1000 - Y0
    paths = []
    for i, j in np.ndindex(len(x_edges) - 1, len(y_edges) - 1):
        inside = (x >= x_edges[i] - buffer_m) & (x < x_edges[i + 1] + buffer_m)
        inside &= (y >= y_edges[j] - buffer_m) & (y < y_edges[j + 1] + buffer_m)
        paths.append(write_las(Path(folder) / f"tile_{i}_{j}.laz", cloud[inside], offsets=(X0 + 7 * i, Y0 - j, i)))
    return paths


def open_product(folder):
    return xr.open_zarr(Path(folder) / "map.zarr", chunks=None).load()
