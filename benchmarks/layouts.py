"""The benchmark tiles, delivered in other ways. Each function keeps what is already in its folder."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import laspy
import numpy as np
from tiles import TILE_M, moved_copy

_LINE_SPACING_M = 250
_DENSE_SHRINK = 8
# The centres and half-axes of Jutland, Funen, Zealand, Lolland and Bornholm, as ellipses.
_LANDS_KM = ((72, 185, 65, 160), (155, 80, 32, 34), (240, 105, 48, 62), (220, 22, 40, 16), (440, 62, 13, 16))


def made(folder: Path, make: Callable[[Path], object]) -> Path:
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(folder)
    return folder


def unclassified(folder: Path, tiles: Sequence[Path]) -> Path:
    def make(into: Path) -> None:
        for tile in tiles:
            las = laspy.read(tile)
            las.classification = np.ones(len(las), np.uint8)
            las.write(into / tile.name)

    return made(folder, make)


def copc(folder: Path, tiles: Sequence[Path]) -> Path:
    def make(into: Path) -> None:
        for tile in tiles:
            target = into / f"{tile.stem}.copc.laz"
            subprocess.run(["pdal", "translate", tile, target, "--writers.copc.forward=all"], check=True)

    return made(folder, make)


def flight_lines(folder: Path, tiles: Sequence[Path]) -> Path:
    """Diagonal swaths that overlap by half. Each second of flying goes to one of the two over its points."""

    def make(into: Path) -> None:
        writers = {}
        for tile in tiles:
            las = laspy.read(tile)
            lines = ((las.X + las.Y) / 100 / np.sqrt(2) // _LINE_SPACING_M + las.gps_time // 1 % 2).astype(int)
            for line in np.unique(lines).tolist():
                if line not in writers:
                    writers[line] = laspy.open(into / f"line_{line}.laz", "w", header=las.header)
                writers[line].write_points(las.points[lines == line])
        for writer in writers.values():
            writer.close()

    return made(folder, make)


def dense(folder: Path, tiles: Sequence[Path]) -> Path:
    """The tiles shrunk along x and y to about 1,000 points/m², in one file."""

    def make(into: Path) -> None:
        with laspy.open(into / "dense.laz", "w", header=laspy.read(tiles[0]).header) as writer:
            for tile in tiles:
                las = laspy.read(tile)
                las.X, las.Y, las.Z = (values // _DENSE_SHRINK for values in (las.X, las.Y, las.Z))
                writer.write_points(las.points)

    return made(folder, make)


def one_file(folder: Path, tiles: Sequence[Path], side: int, points: int) -> Path:
    """Copies of the mosaic, three in a row, until there are this many points."""

    def make(into: Path) -> None:
        with laspy.open(into / "huge.laz", "w", header=laspy.read(tiles[0]).header) as writer:
            number = 0
            while writer.header.point_count < points:
                copy, tile = divmod(number, len(tiles))
                las = laspy.read(tiles[tile])
                las.X, las.Y = las.X + copy % 3 * side * TILE_M * 100, las.Y + copy // 3 * side * TILE_M * 100
                writer.write_points(las.points)
                number += 1

    return made(folder, make)


def small_files(folder: Path, tile: Path, count: int) -> Path:
    """Tiles of 500 points side by side, a thousand to a folder."""

    def make(into: Path) -> None:
        las = laspy.read(tile)
        las.points = las.points[np.arange(0, len(las), len(las) // 500)]
        las.write(into / "sample.laz")
        data, side = (into / "sample.laz").read_bytes(), round(count**0.5)
        (into / "sample.laz").unlink()
        for number in range(count):
            (into / str(number // 1000)).mkdir(exist_ok=True)
            row, column = divmod(number, side)
            (into / f"{number // 1000}/{number}.laz").write_bytes(moved_copy(data, column * TILE_M, row * TILE_M))

    return made(folder, make)


def country(folder: Path, tile: Path, count: int) -> Path:
    """Files of 1 km in a rough outline of Denmark. Each holds 500 points, in 25 clumps that reach its corners."""

    def make(into: Path) -> None:
        las = laspy.read(tile)
        clump = np.flatnonzero((las.X - las.X.min() < 800) & (las.Y - las.Y.min() < 800))
        clump = clump[np.argsort(las.classification[clump] != 2, kind="stable")]
        las.points = las.points[np.tile(np.r_[clump[:5], clump[5 :: (len(clump) - 5) // 15][:15]], 25)]
        east, north = np.divmod(np.arange(25).repeat(20), 5)
        las.X, las.Y = las.X - las.X.min() + east * 24_790, las.Y - las.Y.min() + north * 24_790
        las.write(into / "sample.laz")
        data = (into / "sample.laz").read_bytes()
        (into / "sample.laz").unlink()
        y_km, x_km = np.indices((360, 460))
        remoteness = np.min([np.hypot((x_km - x) / wide, (y_km - y) / tall) for x, y, wide, tall in _LANDS_KM], axis=0)
        for number in remoteness.ravel().argsort(kind="stable")[:count].tolist():
            row, column = divmod(number, 460)
            (into / str(row)).mkdir(exist_ok=True)
            (into / f"{row}/{row}_{column}.laz").write_bytes(moved_copy(data, column * 1000, row * 1000))

    return made(folder, make)
