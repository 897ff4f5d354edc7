"""Build benchmark tiles of 500 m, by mirroring one patch of forest over a synthetic terrain.

Mirroring keeps the ground continuous, and the points keep their order and attributes, so the tiles
compress and decode like a real survey.
"""

import struct
from pathlib import Path

import laspy
import numpy as np
import pyproj

import mapper

TILE_M = 500
ORIGIN_M = (500_000, 5_400_000)
EPSG = 32610
# West and south edges, and width, of the fully scanned part of lasR's sample tiles bcts_2 and bcts_3.
PATCH_CORNER_M, PATCH_WIDTH_M = (885_038, 629_450), 170
# Where a LAS header keeps the offset and the largest and smallest value, of x and of y.
_X_FIELDS, _Y_FIELDS = (155, 179, 187), (163, 195, 203)


def patch_sources(work: Path, data: Path | None) -> tuple[list[Path], tuple[float, float]]:
    """The files that hold the patch, and its corner."""
    if data:
        return [data / f"tiles/bc_strip/bcts_{n}.laz" for n in (2, 3)], PATCH_CORNER_M
    print("No real data was given: the tiles and plots are simulated.")
    mapper.simulate(work / "forest", size=(250, 500), density=11, overwrite=True)
    return sorted((work / "forest/tiles").iterdir()), (600_000, 5_400_000)


def load_patch(sources: list[Path], corner_m: tuple[float, float]) -> laspy.LasData:
    """The patch in scan order, as point format 1, with x and y counted from its corner."""
    clouds = [laspy.convert(laspy.read(source), point_format_id=1, file_version="1.2") for source in sources]
    x, y, z = np.concatenate([cloud.xyz for cloud in clouds]).T - np.c_[[*corner_m, 0]]
    records = np.concatenate([cloud.points.array for cloud in clouds])
    records["X"], records["Y"], records["Z"] = np.rint(np.array([x, y, z]) * 100)
    inside = (
        (records["X"] > 0) & (records["X"] < PATCH_WIDTH_M * 100) & (records["Y"] > 0) & (records["Y"] < TILE_M * 100)
    )
    return _cloud(np.sort(records[inside], order="gps_time", kind="stable"))


def _cloud(records: np.ndarray) -> laspy.LasData:
    header = laspy.LasHeader(point_format=1, version="1.2")
    header.scales, header.offsets = np.full(3, 0.01), np.array([*ORIGIN_M, 0.0])
    header.add_crs(pyproj.CRS.from_epsg(EPSG))
    return laspy.LasData(header, laspy.PackedPointRecord(records, header.point_format))


def write_mosaic(folder: Path, patch: laspy.LasData, side: int) -> list[Path]:
    """`side` by `side` tiles. Those already there are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for row, column in np.ndindex(side, side):
        paths.append(folder / f"tile_{row}_{column}.laz")
        if not paths[-1].exists():
            _cloud(_tile(patch.points.array, row, column)).write(paths[-1])
    return paths


def _tile(patch: np.ndarray, row: int, column: int) -> np.ndarray:
    width, side = PATCH_WIDTH_M * 100, TILE_M * 100
    copies = []
    for copy in range(column * side // width, (column + 1) * side // width + 1):
        records = patch.copy()
        records["X"] = copy * width + (width - patch["X"] if copy % 2 else patch["X"])
        records["Y"] = row * side + (side - patch["Y"] if row % 2 else patch["Y"])
        records["gps_time"] += 1000 * (copy + 100 * row)
        copies.append(records[records["X"] // side == column])
    records = np.concatenate(copies)
    x_m, y_m = records["X"] / 100, records["Y"] / 100
    hills_m = 25 * np.sin(x_m / 170) * np.cos(y_m / 230) + 4 * np.sin((x_m + y_m) / 45) + 0.03 * x_m
    records["Z"] += np.rint(hills_m * 100).astype(np.int32)
    return records


def moved_copy(file: bytes, east_m: float, north_m: float) -> bytearray:
    """Only the header changes, so this takes no compressing."""
    data = bytearray(file)
    for fields, metres in ((_X_FIELDS, east_m), (_Y_FIELDS, north_m)):
        for at in fields:
            struct.pack_into("<d", data, at, struct.unpack_from("<d", data, at)[0] + metres)
    return data


def repeat_eastward(folder: Path, tiles: list[Path], side: int, times: int) -> list[Path]:
    """Copies of a mosaic in a row."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for repeat in range(times):
        for tile in tiles:
            paths.append(folder / f"{repeat}_{tile.name}")
            paths[-1].write_bytes(moved_copy(tile.read_bytes(), repeat * side * TILE_M, 0))
    return paths
