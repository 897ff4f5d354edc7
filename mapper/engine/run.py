"""One run of `mapper map` or `mapper metrics`: plan, compute what is missing, assemble, publish."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime

import laspy
import numba
import numpy as np

import mapper
from mapper.engine.job import Job
from mapper.engine.output import Output
from mapper.engine.parts import PartSummary, check_part, read_part
from mapper.engine.plan import make_plan
from mapper.engine.schedule import Effort, run_missing
from mapper.engine.summary import RunSummary, Totals
from mapper.errors import IncompleteError, InputError, listing
from mapper.grid import Box
from mapper.lidar.catalog import LidarFile
from mapper.products.layers import Layer, Values, product_layers
from mapper.products.raster import Raster
from mapper.products.writer import raster_names, write_rasters
from mapper.progress import Listener
from mapper.quality import HEIGHT_ADVICE, TALLEST_CANOPY_M

# False header bounds need a second round, and damaged parts or strips one more each.
_ROUNDS = 5
# Empty cells cost time in a COG, so a raster that is both huge and all but empty is refused.
_FREE_CELLS, _EMPTY_PER_MAPPED_CELL = 10**9, 1000


def run(
    job: Job, files: Sequence[LidarFile], *, workers: int | None, overwrite: bool, listener: Listener | None
) -> RunSummary:
    started = time.perf_counter()
    layers = _layers(job)
    output = Output(job, files, raster_names(layers), overwrite=overwrite)
    if output.finished and output.is_current():
        return RunSummary(str(job.output), Totals(**output.finished["totals"]), 0, 0, time.perf_counter() - started)
    output.begin()
    effort = Effort(true_boxes_mm=output.true_boxes_mm())
    parts = _compute(job, files, output, effort, workers, listener)
    computed = time.perf_counter()

    counts: Counter[str] = Counter()
    for part in parts:
        counts.update(part.counts)
    totals = Totals.of(counts, job, len(files))
    if totals.cells == totals.flagged_cells["no_data"]:
        output.abandon()
        raise _nothing_to_map(job, files, totals)
    raster = Raster(job.grid, Box.around(part.cells for part in parts if part.cells), job.crs)
    if raster.cells.area > max(_FREE_CELLS, _EMPTY_PER_MAPPED_CELL * totals.cells):
        raise _too_scattered(files, raster)
    write_rasters(output.staging, raster, layers, _chunks(raster, parts), listener)
    output.publish(
        {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {module.__name__: module.__version__ for module in (mapper, np, numba, laspy)},
            "totals": asdict(totals),
            "last_run": {
                "workers": effort.workers,
                "device": job.estimator.device if job.estimator else "cpu",
                "tasks": effort.tasks,
                "points_decoded": effort.points_decoded,
                "compute_s": round(computed - started, 3),
                "write_s": round(time.perf_counter() - computed, 3),
            },
        },
        [part.location.name for part in parts],
    )
    return RunSummary(str(job.output), totals, effort.points_decoded, effort.workers, time.perf_counter() - started)


def _layers(job: Job) -> list[Layer]:
    if job.estimator is None:
        return product_layers((), ())
    return product_layers(job.estimator.model.targets, job.estimator.sites.given_names)


def _compute(
    job: Job, files: Sequence[LidarFile], output: Output, effort: Effort, workers: int | None, listener: Listener | None
) -> list[PartSummary]:
    """Plan and run until every part of a plan is stored and sound."""
    for _ in range(_ROUNDS):
        known = dict(effort.true_boxes_mm)
        plan = make_plan([replace(file, box_mm=known.get(file.fingerprint, file.box_mm)) for file in files], job)
        try:
            run_missing(plan, job, workers, listener, effort)
        finally:
            output.keep_true_boxes(effort.true_boxes_mm)
        if effort.true_boxes_mm == known:
            parts = {key: check_part(job.parts / key) for key in plan.keys}
            if all(parts.values()):
                return [part for part in parts.values() if part]
            for key in (key for key, part in parts.items() if not part):
                (job.parts / key).remove()
    raise IncompleteError(
        f"Work stored in {job.work} keeps going missing. Check the disk and that no other run uses this "
        "output, then run the same command to resume."
    )


def _chunks(raster: Raster, parts: Sequence[PartSummary]) -> dict[Box, Iterator[Values]]:
    """For each chunk that holds cells, the parts that touch it, read only when they are asked for."""
    touching = defaultdict(list)
    for part in parts:
        for chunk in raster.chunks_touching(part.cells) if part.cells else ():
            touching[chunk].append(part.location)
    return {chunk: map(read_part, locations) for chunk, locations in touching.items()}


def _too_scattered(files: Sequence[LidarFile], raster: Raster) -> InputError:
    by_position = sorted((file for file in files if file.box_mm.area), key=lambda file: file.box_mm.x0 + file.box_mm.y0)
    return InputError(
        f"{by_position[0].location} and {by_position[-1].location} lie so far apart that the map would be "
        f"{raster.cells.width:,} by {raster.cells.height:,} cells, nearly all empty. "
        "Check their coordinates, or map distant areas separately."
    )


def _nothing_to_map(job: Job, files: Sequence[LidarFile], totals: Totals) -> InputError:
    names = listing(file.location for file in files)
    network = job.estimator and job.estimator.model.card.network
    if network and totals.cells and not totals.flagged_cells["no_ground"]:
        return InputError(
            f"No footprint in {names} has the {network.footprint.fewest_points} points that the network needs."
        )
    if totals.flagged_cells["implausible_height"]:
        return InputError(f"The canopy in {names} is over {TALLEST_CANOPY_M:g} m above the ground. {HEIGHT_ADVICE}")
    if totals.cells:
        return InputError(
            f"No ground points (class {listing(job.settings.ground_classes)}) were found in {names}. "
            "Classify the ground first or, if z already holds heights, add --heights normalized."
        )
    if job.bounds:
        return InputError(f"No point of {names} lies within --bounds. Give them in the CRS of the lidar.")
    return InputError(f"Every point of {names} is withheld or noise. See the settings keep_withheld and noise_classes.")
