"""One run of `mapper map` or `mapper metrics`: plan, compute what is missing, assemble, publish."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime

import laspy
import numba
import numpy as np

import mapper
from mapper import crs
from mapper.engine.assembly import Assembly
from mapper.engine.job import Job
from mapper.engine.output import Output
from mapper.engine.parts import PartSummary, check_part
from mapper.engine.plan import Plan, make_plan
from mapper.engine.schedule import Effort, run_missing
from mapper.engine.summary import RunSummary, Totals
from mapper.errors import IncompleteError, InputError, listing
from mapper.grid import Box
from mapper.lidar.archive import Archive, Findings
from mapper.lidar.surveys import surveys_of
from mapper.lidar.tiles import ROUNDING_MM, Tile
from mapper.products.layers import Layer, product_layers
from mapper.products.raster import Raster
from mapper.products.writer import raster_names, write_rasters
from mapper.progress import Listener
from mapper.quality import HEIGHT_ADVICE, TALLEST_CANOPY_M

# Damaged parts and damaged strips need a further round each.
_ROUNDS = 4
# A raster that is both huge and all but empty is most likely a mistake, and a COG's index grows with it.
_FREE_CELLS, _EMPTY_PER_MAPPED_CELL = 5 * 10**9, 1000
_FAULTS_SHOWN = 10


def run(job: Job, archive: Archive, *, workers: int | None, overwrite: bool, listener: Listener | None) -> RunSummary:
    """Raises `IncompleteError`, after writing all other cells, if some file cannot be read."""
    started = time.perf_counter()
    output = Output(job, archive.sources, raster_names(_layers(job, ())), overwrite=overwrite)
    if output.finished and output.is_current():
        return RunSummary(str(job.output), Totals(**output.finished["totals"]), 0, 0, time.perf_counter() - started)
    output.begin()
    archive.findings.add(output.earlier_findings())
    effort = Effort()
    tiles, plan, parts = _compute(job, archive, output, effort, workers, listener)
    computed = time.perf_counter()

    counts: Counter[str] = Counter()
    for part in parts:
        counts.update(part.counts)
    surveys = surveys_of(tiles)
    faults = list(dict.fromkeys([*archive.unplaced.values(), *(task.file.fault for task in plan.unread)]))
    totals = Totals.of(counts, job, len(archive.sources), surveys)
    if totals.cells == totals.flagged_cells["no_data"] and not (faults and plan.files):
        output.abandon()
        raise InputError("\n".join(faults[:_FAULTS_SHOWN])) if faults else _nothing_to_map(job, archive, totals)
    # Claims are padded for rounding, which must not add a row of cells.
    under_unread = (job.grid.cells_touching(t.file.box_mm.pad(-ROUNDING_MM)).clip(t.claim.cells) for t in plan.unread)
    spans = [*(part.cells for part in parts if part.cells), *(cells for cells in under_unread if cells.area)]
    if not spans:
        raise InputError("\n".join(faults[:_FAULTS_SHOWN]))
    raster = Raster(job.grid, Box.around(spans), job.crs)
    if raster.cells.area > max(_FREE_CELLS, _EMPTY_PER_MAPPED_CELL * totals.cells):
        raise _too_scattered(tiles, raster)
    assembly = Assembly(raster, parts, plan.surveys, [task.claim.cells for task in plan.unread])
    totals.flagged_cells["unread"] = assembly.unread_cells
    layers = _layers(job, [survey.name for survey in surveys])
    write_rasters(output.staging, raster, layers, assembly.chunks(), listener)
    results = {
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {module.__name__: module.__version__ for module in (mapper, np, numba, laspy)},
        "totals": asdict(totals),
        "faults": faults,
        "last_run": {
            "workers": effort.workers,
            "device": job.estimator.device if job.estimator else "cpu",
            "tasks": effort.tasks,
            "points_decoded": effort.points_decoded,
            "compute_s": round(computed - started, 3),
            "write_s": round(time.perf_counter() - computed, 3),
        },
    }
    output.publish(results, [part.location.name for part in parts], whole=not faults)
    if faults:
        raise _incomplete(job, faults, totals, unplaced=bool(archive.unplaced))
    return RunSummary(str(job.output), totals, effort.points_decoded, effort.workers, time.perf_counter() - started)


def _layers(job: Job, survey_names: Sequence[str]) -> list[Layer]:
    if job.estimator is None:
        return product_layers((), (), survey_names)
    return product_layers(job.estimator.model.targets, job.estimator.sites.given_names, survey_names)


def _compute(
    job: Job, archive: Archive, output: Output, effort: Effort, workers: int | None, listener: Listener | None
) -> tuple[list[Tile], Plan, list[PartSummary]]:
    """Plan and run until decoding has nothing to correct, and every part of the plan is stored and sound."""
    rounds = 0
    while rounds < _ROUNDS:
        tiles, found = archive.tiles(), Findings()
        plan = make_plan(tiles, job)
        try:
            run_missing(plan, job, workers, listener, effort, found)
        finally:
            archive.findings.add(found)
            output.keep(archive.findings)
        if not found:
            parts = {key: check_part(job.parts / key) for key in plan.surveys}
            if all(parts.values()):
                return tiles, plan, [part for part in parts.values() if part]
            for key in (key for key, part in parts.items() if not part):
                (job.parts / key).remove()
            rounds += 1
    raise IncompleteError(
        f"Work stored in {job.work} keeps going missing. Check the disk and that no other run uses this "
        "output, then run the same command to resume."
    )


def _incomplete(job: Job, faults: Sequence[str], totals: Totals, *, unplaced: bool) -> IncompleteError:
    more = [f"incomplete.json lists {len(faults) - _FAULTS_SHOWN:,} more."] * (len(faults) > _FAULTS_SHOWN)
    unknown = " A file with no readable header has no known place, so its cells are not flagged." * unplaced
    counts = f"{totals.cells:,} cells are mapped, and {totals.flagged_cells['unread']:,} are flagged unread"
    head = f"{job.output} is incomplete: {counts}.{unknown}"
    tail = "Once that is mended, the same command does only what is missing. --delivery exclude=NAME leaves a file out."
    return IncompleteError("\n".join([head, *faults[:_FAULTS_SHOWN], *more, tail]))


def _too_scattered(tiles: Sequence[Tile], raster: Raster) -> InputError:
    by_position = sorted((tile for tile in tiles if tile.box_mm.area), key=lambda tile: tile.box_mm.x0 + tile.box_mm.y0)
    return InputError(
        f"{by_position[0].location} and {by_position[-1].location} lie so far apart that the map would be "
        f"{raster.cells.width:,} by {raster.cells.height:,} cells, nearly all empty. "
        "Check their coordinates, or map distant areas separately."
    )


def _nothing_to_map(job: Job, archive: Archive, totals: Totals) -> InputError:
    names = listing(source.location for source in archive.sources)
    network = job.estimator and job.estimator.model.card.network
    if network and totals.cells and not totals.flagged_cells["no_ground"]:
        return InputError(
            f"No footprint in {names} has the {network.footprint.fewest_points} points that the network needs."
        )
    if totals.flagged_cells["implausible_height"]:
        return InputError(f"The canopy in {names} is over {TALLEST_CANOPY_M:g} m above the ground. {HEIGHT_ADVICE}")
    if totals.cells and any(survey["classified"] for survey in totals.surveys):
        return InputError(
            f"{names} has no ground points (class {listing(job.settings.ground_classes)}), and its points are too "
            "few or too scattered to find the ground in. If z already holds heights, add --heights normalized."
        )
    if totals.cells:
        return InputError(f"No point of {names} lies near a ground point. Add --delivery ground=classify.")
    if job.bounds:
        return InputError(f"No point of {names} lies within --bounds. Give them in {crs.label(job.crs)}.")
    return InputError(f"Every point of {names} is withheld or noise. See the settings keep_withheld and noise_classes.")
