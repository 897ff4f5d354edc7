"""Small made-up point clouds, in whole millimetres, and ways to store and map them."""

from datetime import date
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
import xarray as xr

import mapper
from mapper.grid import Box
from mapper.lidar.points import POINT, Points

CRS = "EPSG:32633"
X0, Y0 = 400_000, 6_000_000
ATTRIBUTES = {"return_number": "u1", "number_of_returns": "u1", "classification": "u1", "gps_time": "f8"}
CLOUD = np.dtype([("x", "i8"), ("y", "i8"), ("z", "i8"), *ATTRIBUTES.items()])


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


def moved(cloud, east_m=0, north_m=0, up_m=0, **attributes):
    cloud = cloud.copy()
    for axis, metres in zip("xyz", (east_m, north_m, up_m), strict=True):
        cloud[axis] += round(metres * 1000)
    for name, values in attributes.items():
        cloud[name] = values
    return cloud


def flown(cloud, day):
    """With adjusted standard GPS times from this ISO date, each point a pulse."""
    start_s = (date.fromisoformat(day) - date(1980, 1, 6)).days * 86_400 - 1e9 + 36_000
    return moved(cloud, gps_time=start_s + np.arange(len(cloud)) * 7.3e-6)


def within(cloud, west=-np.inf, south=-np.inf, east=np.inf, north=np.inf):
    """A mask, in metres from the corner."""
    x, y = cloud["x"] / 1000 - X0, cloud["y"] / 1000 - Y0
    return (west <= x) & (x < east) & (south <= y) & (y < north)


def as_points(cloud):
    box = Box(*(int(v) for v in (cloud["x"].min(), cloud["y"].min(), cloud["x"].max() + 1, cloud["y"].max() + 1)))
    records = np.zeros(len(cloud), POINT)
    records["x"], records["y"], records["z"] = cloud["x"] - box.x0, cloud["y"] - box.y0, cloud["z"]
    records["return_number"], records["marks"] = cloud["return_number"], cloud["classification"] == 2
    return Points(records, box)


def write_las(path, cloud, *, crs=CRS, point_format=1, version="1.2", offsets=(X0, Y0, 0), withheld=None, vlrs=()):
    header = laspy.LasHeader(point_format=point_format, version=version)
    header.scales, header.offsets = np.full(3, 0.001), np.array(offsets, float)
    if crs:
        header.add_crs(pyproj.CRS(crs))
    header.vlrs.extend(vlrs)
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header))
    las.X, las.Y, las.Z = (cloud[axis] - round(offset * 1000) for axis, offset in zip("xyz", offsets, strict=True))
    for name in ATTRIBUTES.keys() & set(las.point_format.dimension_names):
        las[name] = cloud[name]
    if withheld is not None:
        las.withheld = withheld
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    return path


def write_tiles(folder, cloud, x_cuts_m, y_cuts_m, *, buffer_m=0):
    """Cut at metres from the corner. With a buffer, neighbours hold the same points twice."""
    x_edges, y_edges = ([-1e6, *cuts, 1e6] for cuts in (x_cuts_m, y_cuts_m))
    paths = []
    for i, j in np.ndindex(len(x_edges) - 1, len(y_edges) - 1):
        west, south, east, north = x_edges[i], y_edges[j], x_edges[i + 1], y_edges[j + 1]
        inside = within(cloud, west - buffer_m, south - buffer_m, east + buffer_m, north + buffer_m)
        paths.append(write_las(Path(folder) / f"tile_{i}_{j}.laz", cloud[inside], offsets=(X0 + 7 * i, Y0 - j, i)))
    return paths


def open_product(folder):
    return xr.open_zarr(Path(folder) / "map.zarr", chunks=None).load()


def mapped(lidar, folder, **options):
    mapper.metrics(lidar, output=folder, **options)
    return open_product(folder)


def refused(lidar, tmp_path, message, **options):
    with pytest.raises(mapper.InputError, match=message):
        mapper.metrics(lidar, output=tmp_path / "out", **options)
    assert not (tmp_path / "out/run.json").exists()
