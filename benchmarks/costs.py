"""The cost of object storage, peak scratch, and a projection for Denmark. docs/benchmarks.md gives the method."""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import layouts
import numpy as np
import psutil
import pytest
import tiles
from process import MAPPER, Cost, measure, median
from results import record
from servers import object_store
from throughput import LARGE_REPEATS, SIDE, count_points, prepare

import mapper
from mapper.api.lidar_options import LidarOptions
from mapper.api.mapping import choose_layout, plan_job
from mapper.engine.plan import make_plan
from mapper.engine.scratch import peak_bytes
from mapper.lidar.catalog import read_catalog
from mapper.settings import Settings

DENMARK_FILES, DENMARK_POINTS, DENMARK_CELLS = 50_000, 700e9, 107e6


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for tiles and outputs")
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="else simulated")
    parser.add_argument("--repeats", type=int, default=3)
    return parser.parse_args()


def run(lidar: list[Path] | list[str], model: Path, output: Path | str, workers: int, cell_m: int = 20) -> Cost:
    shutil.rmtree(output, ignore_errors=True)
    return measure(
        [MAPPER, "map", *lidar, "--model", model, "--cell", str(cell_m), "-o", output, f"--workers={workers}"]
    )


def storage(paths: list[Path], model: Path, work: Path, repeats: int) -> None:
    runs, server_s = defaultdict(list), []
    with (
        tempfile.TemporaryDirectory(dir=work) as folder,
        pytest.MonkeyPatch.context() as patch,
        object_store(Path(folder, "store"), patch) as s3,
    ):
        s3.put(list(map(str, paths)), "lidar/tiles/")
        server = psutil.Process(s3.pid)
        for turn in range(repeats):
            runs["Local files"].append(run(paths, model, work / "map", 1))
            before_s = sum(server.cpu_times()[:2])
            runs["S3"].append(run(["s3://lidar/tiles"], model, f"s3://lidar/map{turn}", 1))
            server_s.append(sum(server.cpu_times()[:2]) - before_s)
    local, remote = median(runs["Local files"]), median(runs["S3"])
    record("Map on S3", remote.cpu_s, "CPU s", {"local files": local.cpu_s})
    print(f"Local files: {local}\nS3: {remote}, and {statistics.median(server_s):.1f} CPU s in the server")
    print(f"S3 over local files: {remote.cpu_s / local.cpu_s:.2f} in CPU, {remote.wall_s / local.wall_s:.2f} in time")


def with_peak_scratch(lidar: list[Path], model: Path, output: Path) -> tuple[Cost, float]:
    sizes, ended = [0], threading.Event()

    def weigh() -> None:
        while not ended.wait(0.25):
            with suppress(FileNotFoundError):
                sizes.append(sum(file.stat().st_size for file in output.glob(".mapper/*/scratch/strips/*")))

    threading.Thread(target=weigh, daemon=True).start()
    cost = run(lidar, model, output, 2)
    ended.set()
    return cost, max(sizes) / 1e6


def projection(paths: list[Path], model: Path, work: Path) -> None:
    """CPU time is taken to be a start, a cost for each point and a cost for each cell."""
    output, rows, costs_s = work / "map", [], []

    def amounts() -> list[float]:
        totals = json.loads((output / "run.json").read_text())["totals"]
        return [1, totals["points"], totals["cells"]]

    quarter = [paths[i] for i in (0, 1, SIDE, SIDE + 1)]
    for lidar, cell_m in ((quarter, 20), (paths, 20), (paths, 5), (quarter, 20), (paths, 20)):
        costs_s.append(run(lidar, model, output, 2, cell_m).cpu_s)
        rows.append(amounts())
    start_s, point_s, cell_s = fitted = np.linalg.lstsq(np.array(rows), costs_s)[0]
    print(f"Fitted: {start_s:.1f} s to start, {point_s * 1e9:.0f} ns a point, {cell_s * 1e6:.0f} µs a cell")

    large = tiles.repeat_eastward(work / "large", paths, SIDE, LARGE_REPEATS)
    cost, scratch_mb = with_peak_scratch(large, model, output)
    print(f"{count_points(large) / 1e6:.0f} million points: predicted {fitted @ amounts():.0f} CPU s; {cost}")
    archive_mb, estimate = sum(path.stat().st_size for path in large) / 1e6, mapper.inspect(large, workers=2)["plan"]
    print(f"Peak scratch {scratch_mb:.0f} MB, estimated {estimate['scratch_mb']}, of an archive of {archive_mb:.0f}")
    print(f"Projected for Denmark: {fitted @ [1, DENMARK_POINTS, DENMARK_CELLS] / 3600:.0f} core-hours")


def country_scratch(paths: list[Path], work: Path) -> None:
    """The plan of the rehearsal's files, as if their points were spread evenly and compressed as these tiles are."""
    settings, delivered = Settings.parse(None), LidarOptions.of(None, "raw", None)
    lidar = layouts.country(work / f"country_{DENMARK_FILES}", paths[0], DENMARK_FILES)
    sources = read_catalog(delivered.names([lidar]), None, None)
    job, archive = plan_job(sources, "", None, choose_layout(20, (0, 0), None, settings), None, settings, "raw")
    plan, point_bytes = make_plan(archive.tiles(), job), sum(p.stat().st_size for p in paths) / count_points(paths)
    archive_bytes = point_bytes * sum(source.header.points for source in sources)
    for workers in (100, 1000):
        share = peak_bytes(plan, job, plan.files, workers) / archive_bytes
        print(f"Projected scratch on {workers} workers: {share:.1%} of an archive of {point_bytes:.1f} bytes a point")


def main() -> None:
    options = parse_options()
    paths, model = prepare(options.work, options.data)
    run(paths[:2], model, options.work / "map", 1)  # fills numba's cache
    storage(paths, model, options.work, options.repeats)
    projection(paths, model, options.work)
    country_scratch(paths, options.work)


if __name__ == "__main__":
    main()
