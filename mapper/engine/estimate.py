"""What a plan will cost, roughly. docs/benchmarks.md compares these estimates with real runs."""

import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from mapper.cells.variables import NAMES
from mapper.engine.job import Job
from mapper.engine.plan import BLOCK_POINTS, Plan
from mapper.engine.scratch import peak_bytes, seam_share
from mapper.engine.windows import WINDOW_POINTS
from mapper.engine.workers import worker_count
from mapper.lidar.decoding import decode
from mapper.lidar.faults import UnreadableError
from mapper.lidar.points import POINT
from mapper.lidar.tiles import ROUNDING_MM, Tile

# CPU time, apart from decoding, on the machine of the benchmarks.
_START_S, _TASK_S, _CELL_S = 1.5, 0.006, 40e-6
_POINT_S, _STRIP_POINT_S, _CLASSIFIED_POINT_S, _USUAL_DECODING_S = 65e-9, 25e-9, 50e-9, 250e-9
_PROCESS_MB, _WORKING_BYTES_A_POINT = 260, 30
_TIMED_BATCHES = 2


@dataclass(frozen=True)
class Estimate:
    """For the variables or a regression. A network takes far longer."""

    tasks: int
    cells: int
    decodes_per_point: float
    workers: int
    cpu_s: float
    wall_s: float
    worker_memory_mb: int
    scratch_mb: int
    """At its peak."""
    output_mb: int
    """Of the variables alone, at most."""


def estimate(plan: Plan, job: Job, requested_workers: int | None) -> Estimate:
    tiles = [task.file for task in plan.files]
    points = np.array([tile.points for tile in tiles], np.float64)
    in_strips = points * [seam_share(task, job) for task in plan.files]
    classified = sum(tile.points for tile in tiles if tile.survey.classifies)
    cells = int(
        np.minimum(
            [
                task.claim.cells.clip(job.grid.cells_touching(task.file.box_mm.pad(-ROUNDING_MM))).area
                for task in plan.files
            ],
            points,
        ).sum()
    )
    tasks = len(plan.files) + len(plan.seams)
    largest = max(tiles, key=lambda tile: tile.points)
    cpu_s = points.sum() * (_decoding_s(largest) + _POINT_S) + in_strips.sum() * _STRIP_POINT_S
    cpu_s += classified * _CLASSIFIED_POINT_S + tasks * _TASK_S + cells * _CELL_S
    workers = worker_count(requested_workers, int(points.sum()), tasks)
    held = max(0 if task.claim.spills else task.file.points for task in plan.files)
    working = min(max(held, min(in_strips.sum(), BLOCK_POINTS)), WINDOW_POINTS)
    distinct = sum({tile.key: tile.points for tile in tiles}.values())
    return Estimate(
        tasks=tasks,
        cells=cells,
        decodes_per_point=round(float(points.sum()) / distinct, 2),
        workers=workers,
        cpu_s=round(float(cpu_s + _START_S * workers), 1),
        wall_s=round(float(cpu_s / workers + _START_S * min(workers, 2)), 1),
        worker_memory_mb=round(
            _PROCESS_MB + (max(held, working) * POINT.itemsize + working * _WORKING_BYTES_A_POINT) / 1e6
        ),
        scratch_mb=round(peak_bytes(plan, job, plan.files, workers) / 1e6),
        # As parts, in Zarr and in a COG.
        output_mb=round(3 * cells * len(NAMES) * 4 / 1e6),
    )


def _decoding_s(tile: Tile) -> float:
    """For a point, measured here."""
    with suppress(UnreadableError):
        started, source = time.perf_counter(), tile.source
        batches = decode(tile.location, source.header.kind, tile.column, "", sample=False)
        if (count := sum(len(raw.records) for raw in islice(batches, _TIMED_BATCHES))) > 20_000:
            return (time.perf_counter() - started) / count
    return _USUAL_DECODING_S
