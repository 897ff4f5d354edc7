"""`mapper map` beside its peers and the decoder, on inputs of other kinds. docs/benchmarks.md gives the method."""

import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import laspy
import layouts
import numpy as np
from process import MAPPER, Cost, measure
from results import FLOOR, record
from scipy.spatial import KDTree
from throughput import SIDE, count_points, decode, installed_peers, measure_peer, parse_options, prepare

# A model measures a footprint of its plots' size around each small cell, which the peers do not.
VARIABLES_ALONE = "Cells of 5 m, with no model"


def scaled(las: laspy.LasData, factor: float) -> laspy.LasData:
    las.X, las.Y = (np.rint(values * factor) for values in (las.X, las.Y))
    las.Z = np.rint(las.Z * min(factor, 1))
    return las


def ground_under(las: laspy.LasData) -> np.ndarray:
    """The z of the nearest ground point."""
    xy, is_ground = np.column_stack([las.X, las.Y]), np.array(las.classification) == 2
    return las.Z[is_ground][KDTree(xy[is_ground]).query(xy, workers=-1)[1]]


def normalized(las: laspy.LasData) -> laspy.LasData:
    las.Z = las.Z - ground_under(las)
    return las


def half_ground(las: laspy.LasData) -> laspy.LasData:
    lowered = np.random.default_rng(0).random(len(las)) < 0.48
    las.Z, las.classification = np.where(lowered, ground_under(las), las.Z), np.where(lowered, 2, las.classification)
    return las


def rewritten(folder: Path, tiles: list[Path], change: Callable, suffix: str = ".laz") -> list[Path]:
    def make(into: Path) -> None:
        for tile in tiles:
            change(laspy.read(tile)).write(into / (tile.stem + suffix))

    return sorted(layouts.made(folder, make).glob(f"*{suffix}"))


def recut(folder: Path, tiles: list[Path], side_m: int) -> list[Path]:
    def make(into: Path) -> None:
        clouds = [laspy.read(tile) for tile in tiles]
        records = np.concatenate([cloud.points.array for cloud in clouds])
        squares = records["X"] // (100 * side_m) * 1000 + records["Y"] // (100 * side_m)
        for square in np.unique(squares):
            clouds[0].points = laspy.PackedPointRecord(records[squares == square], clouds[0].point_format)
            clouds[0].write(into / f"{square}.laz")

    return sorted(layouts.made(folder, make).glob("*.laz"))


def peer_cpu_s(command: list[str] | None, arguments: list) -> float | None:
    cost = measure_peer([*command, *arguments]) if command else None
    return cost and cost.cpu_s


def evict(files: list[Path]) -> None:
    """From the page cache."""
    for file in files:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    options = parse_options()
    tiles, model = prepare(options.work, options.data)
    four, work, peers = [tiles[i] for i in (0, 1, SIDE, SIDE + 1)], options.work / "inputs", installed_peers(options)
    format_6 = partial(laspy.convert, point_format_id=6, file_version="1.4")
    inputs = {
        "As above": (four, []),
        "Already normalised": (rewritten(work / "normalized", four, normalized), ["--heights=normalized"]),
        "0.5 points/m²": (rewritten(work / "sparse", four, partial(scaled, factor=5.52)), []),
        "1,000 points/m²": (rewritten(work / "dense", four, partial(scaled, factor=0.12)), []),
        "Half ground": (rewritten(work / "ground", four[:1], half_ground), []),
        "Uncompressed LAS": (rewritten(work / "las", four, lambda las: las, ".las"), []),
        "Point format 6": (rewritten(work / "format6", four, format_6), []),
        "100 files of 50 m": (recut(work / "tiny", four[:1], 50), []),
        "One file": (recut(work / "one", four, 1000), []),
        "Cells of 5 m": (four, ["--cell=5"]),
        VARIABLES_ALONE: (four, ["--cell=5"]),
        "Cells of 100 m": (four, ["--cell=100"]),
    }

    def run_mapper(files: list[Path], *more: str, name: str = "") -> Cost:
        shutil.rmtree(work / "map", ignore_errors=True)
        command = ["metrics"] if name == VARIABLES_ALONE else ["map", "--model", model]
        return measure([MAPPER, *command, *files, "--cell=20", "-o", work / "map", *more])

    run_mapper(inputs["1,000 points/m²"][0][:2])  # fills numba's cache
    print(
        "| Input | Million points | CPU s | Peak MB | Wall s, all cores | Over the decoder | lidR over mapper | lasR |"
    )
    print("|---" * 8 + "|")
    for name, (files, more) in inputs.items():
        if not any(word in name for word in options.only):
            continue
        if "lasR" in peers and not files[-1].with_suffix(".lax").exists():
            measure([*peers["lasR"], *files, "--index"])
        usual, own = (run_mapper(files, *more, *workers, name=name) for workers in ([], ["--workers=1"]))
        floor = decode(files)
        if name != VARIABLES_ALONE:  # the peers' job is that of the row before
            beside = {peer: peer_cpu_s(peers.get(peer), [*files, *more]) for peer in ("lidR", "lasR")}
        record(f"Map: {name.replace('As above', '4 tiles')}", own.cpu_s, "CPU s", beside | {FLOOR: floor.cpu_s})
        figures = [count_points(files) / 1e6, own.cpu_s, own.peak_mb, usual.wall_s, own.cpu_s / floor.cpu_s]
        figures += [cpu_s and cpu_s / own.cpu_s for cpu_s in beside.values()]
        print(
            f"| {name} |", " | ".join(f"{figure:.3g}" if figure else "missing" for figure in figures), "|", flush=True
        )

    warm = run_mapper(four, "--workers=1")
    evict(four)
    colds = {"files not in the page cache": run_mapper(four, "--workers=1")}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        colds["the first run after installing"] = run_mapper(four, "--workers=1")
    for name, cost in colds.items():
        record(f"Map: {name}", cost.wall_s, "s", {"warm": warm.wall_s})
        print(f"\nWith {name}: {cost.wall_s:.1f} s, against {warm.wall_s:.1f}")


if __name__ == "__main__":
    main()
