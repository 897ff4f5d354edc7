"""A rehearsal of Denmark: real files with few points, through a real scheduler. docs/benchmarks.md gives the method."""

import argparse
import json
import os
import shutil
import time
from collections import defaultdict
from pathlib import Path

import layouts
import numpy as np
import psutil
import rasterio
import xarray as xr
from clusters import processes
from process import MAPPER, measure
from rio_cogeo import cog_validate
from throughput import prepare

from mapper.engine.lease import read_status
from mapper.storage import Location

POLL_S = 1


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="folder for files and outputs")
    parser.add_argument("--data", type=Path, default=os.environ.get("MAPPER_DATA"), help="else simulated")
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    return parser.parse_args()


def watch(client: psutil.Process, others: dict[str, list[psutil.Process]], output: Path) -> None:
    """Prints, by stage, the time and each kind of process's CPU and memory."""
    started, first_s = time.monotonic(), None
    wall_s, cpu_s, memory_mb = defaultdict(float), defaultdict(float), defaultdict(list)
    kinds, used_s, before = {"client": [client], **others}, defaultdict(float), started
    while client.status() != psutil.STATUS_ZOMBIE:
        time.sleep(POLL_S)
        stage = (read_status(Location.of(output)).get("stage") or {"stage": "Planning"})["stage"]
        stage = "Mapping" if stage == "Seams" else stage
        if first_s is None and any(output.glob(".mapper/*/parts/[!.]*")):
            first_s = time.monotonic() - started
        wall_s[stage] += time.monotonic() - before
        before = time.monotonic()
        for kind, members in kinds.items():
            total_s = sum(sum(process.cpu_times()[:2]) for process in members)
            cpu_s[stage, kind] += total_s - used_s[kind]
            used_s[kind] = total_s
            memory_mb[stage, kind].append(max(process.memory_info().rss for process in members) / 1e6)
    print(f"First part stored after {first_s:.0f} s\n")
    print("| Stage | Wall s |", " | ".join(f"{kind}: CPU s | MB" for kind in kinds), "|\n|" + "---|" * 8)
    for stage, seconds in wall_s.items():
        cells = (f"{cpu_s[stage, kind]:.0f} | {max(memory_mb[stage, kind]):.0f}" for kind in kinds)
        print(f"| {stage} | {seconds:.0f} |", " | ".join(cells), "|")
    files = json.loads((output / "run.json").read_text())["totals"]["files"]
    for kind in ("client", "scheduler"):
        fifths = [round(max(some)) for some in np.array_split(memory_mb["Mapping", kind], 5)]
        print(f"{kind}: {used_s[kind] / files * 1000:.2f} ms of CPU a file; MB in each fifth of mapping: {fifths}")


def check(output: Path) -> None:
    """Every file holds the same points, so every mapped cell must be found in both formats."""
    record, store = json.loads((output / "run.json").read_text()), xr.open_zarr(output / "map.zarr", chunks=None)
    print(f"{dict(store.sizes)}; {record['totals']['cells']:,} cells hold points; {record['last_run']}")
    cells = 0
    with rasterio.open(output / "cog/agb_mg_ha.tif") as cog:
        for row in range(0, cog.height, 1024):
            rows = cog.read(1, window=((row, min(row + 1024, cog.height)), (0, cog.width)))
            np.testing.assert_array_equal(rows, store.agb_mg_ha[row : row + 1024])
            cells += int(np.isfinite(rows).sum())
    assert cells == record["totals"]["cells"] - record["totals"]["flagged_cells"]["no_data"]
    for cog in output.glob("cog/*.tif"):
        assert cog_validate(cog, strict=True)[0], cog


def main() -> None:
    options = parse_options()
    tiles, model = prepare(options.work, options.data)
    lidar = layouts.country(options.work / f"country_{options.files}", tiles[0], options.files)
    output = options.work / "country"
    for folder in (output, options.work / "cache"):
        shutil.rmtree(folder, ignore_errors=True)
    os.environ["MAPPER_CACHE"] = str(options.work / "cache")
    with processes(options.work / "logs") as group:
        scheduler = group.scheduler()
        workers = [group.worker("--no-nanny", environment={"OMP_NUM_THREADS": "1"}) for _ in range(options.workers)]
        arguments = ["map", lidar, "--model", model, "--cell", "20", "-o", output, "--scheduler", group.address]
        client = group.mapper(*arguments)
        others = {"scheduler": [psutil.Process(scheduler.pid)], "workers": [psutil.Process(w.pid) for w in workers]}
        watch(psutil.Process(client.pid), others, output)
        assert client.wait() == 0, client.log.read_text()
        print(f"The same command again: {measure([MAPPER, *arguments]).wall_s:.0f} s")
    check(output)


if __name__ == "__main__":
    main()
