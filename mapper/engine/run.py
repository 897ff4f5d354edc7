"""One run of `mapper map` or `mapper metrics`: plan, compute what is missing, assemble, publish."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime

import laspy
import numba
import numpy as np

import mapper
from mapper import crs
from mapper.engine.assembly import Assembly, Stock, take_stock, work_lost
from mapper.engine.cluster import Cluster
from mapper.engine.job import Job
from mapper.engine.lease import Lease
from mapper.engine.output import Output
from mapper.engine.plan import Plan, make_plan
from mapper.engine.schedule import Effort, Round
from mapper.engine.summary import RunSummary, Totals
from mapper.engine.tracker import Tracker
from mapper.engine.workers import START_POINTS, Needs, Workers, worker_count
from mapper.errors import IncompleteError, InputError, listing
from mapper.grid import Box
from mapper.lidar.archive import Archive, Findings
from mapper.lidar.surveys import surveys_of
from mapper.lidar.tiles import ROUNDING_MM, Tile
from mapper.products.layers import Layer, product_layers
from mapper.products.raster import Raster
from mapper.products.writer import raster_names
from mapper.progress import Listener
from mapper.quality import HEIGHT_ADVICE, TALLEST_CANOPY_M

# Damaged parts and damaged strips need a further round each.
_ROUNDS = 4
# A raster that is both huge and all but empty is most likely a mistake, and a COG's index grows with it.
_FREE_CELLS, _EMPTY_PER_MAPPED_CELL = 5 * 10**9, 1000
_FAULTS_SHOWN = 10


def run(job: Job, archive: Archive, cluster: Cluster, *, overwrite: bool, listener: Listener | None) -> RunSummary:
    """Raises `IncompleteError`, after writing all other cells, if some file cannot be read."""
    for folder in filter(None, [job.output, job.scratch_root]):
        folder.require_writable()
    tracker = Tracker(listener)
    with Lease(job.output, tracker.status) as lease:
        tracker.check = lease.check
        try:
            with cluster:
                return _Run(job, archive, cluster, lease, tracker, overwrite=overwrite).finish()
        except BaseException as error:
            tracker.error = str(error) or type(error).__name__
            raise


class _Run:
    def __init__(
        self, job: Job, archive: Archive, cluster: Cluster, lease: Lease, tracker: Tracker, *, overwrite: bool
    ) -> None:
        self._started = time.perf_counter()
        self._job, self._archive, self._cluster, self._lease, self._tracker = job, archive, cluster, lease, tracker
        self._output = Output(job, archive.sources, raster_names(_layers(job, ())), overwrite=overwrite)
        self._effort = Effort()

    def finish(self) -> RunSummary:
        job, archive, output, effort = self._job, self._archive, self._output, self._effort
        if output.finished and output.is_current():
            return self._summary(Totals(**output.finished["totals"]))
        self._tracker.begin()
        output.begin()
        archive.findings.add(output.earlier_findings())
        tiles, plan, stock = self._compute()
        computed = time.perf_counter()

        surveys = surveys_of(tiles)
        faults = list(dict.fromkeys([*archive.unplaced.values(), *(task.file.fault for task in plan.unread)]))
        totals = Totals.of(stock.counts, job, len(archive.sources), surveys)
        if totals.cells == totals.flagged_cells["no_data"] and not (faults and plan.files):
            output.abandon()
            raise InputError("\n".join(faults[:_FAULTS_SHOWN])) if faults else _nothing_to_map(job, archive, totals)
        # Claims are padded for rounding, which must not add a row of cells.
        unread = (job.grid.cells_touching(t.file.box_mm.pad(-ROUNDING_MM)).clip(t.claim.cells) for t in plan.unread)
        spans = [*filter(None, stock.cells.values()), *(cells for cells in unread if cells.area)]
        if not spans:
            raise InputError("\n".join(faults[:_FAULTS_SHOWN]))
        raster = Raster(job.grid, Box.around(spans), job.crs)
        if raster.cells.area > max(_FREE_CELLS, _EMPTY_PER_MAPPED_CELL * totals.cells):
            raise _too_scattered(tiles, raster)
        assembly = Assembly(raster, stock, plan.surveys, [task.claim.cells for task in plan.unread])
        totals.flagged_cells["unread"] = assembly.unread_cells
        staging = assembly.stage(job, _layers(job, [survey.name for survey in surveys]), self._enlist, self._tracker)
        timings = {"compute_s": computed - self._started, "write_s": time.perf_counter() - computed}
        results = {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {module.__name__: module.__version__ for module in (mapper, np, numba, laspy)},
            "totals": asdict(totals),
            "faults": faults,
            "last_run": asdict(effort) | {name: round(seconds, 3) for name, seconds in timings.items()},
        }
        output.publish(staging, results, list(stock.cells), self._lease.check, whole=not faults)
        if faults:
            raise _incomplete(job, faults, totals, unplaced=bool(archive.unplaced))
        return self._summary(totals)

    def _summary(self, totals: Totals) -> RunSummary:
        seconds = time.perf_counter() - self._started
        return RunSummary(str(self._job.output), totals, self._effort.points_decoded, self._effort.workers, seconds)

    def _compute(self) -> tuple[list[Tile], Plan, Stock]:
        """Plan and run until decoding has nothing to correct, and every part of the plan is stored and sound."""
        job, archive = self._job, self._archive

        def keep(found: Findings) -> None:
            archive.findings.add(found)
            self._output.keep(archive.findings)

        rounds = 0
        while rounds < _ROUNDS:
            tiles = archive.tiles()
            plan = make_plan(tiles, job)
            for fault in archive.unplaced.values():
                self._tracker.fail(None, fault)
            if not Round(plan, job, self._tracker, self._effort).run(self._cluster, self._needs(plan), keep):
                keys = list(plan.surveys)
                stock = take_stock(job, keys, self._enlist, self._tracker)
                if len(stock.cells) == len(keys):
                    return tiles, plan, stock
                rounds += 1
            del tiles, plan  # before the next are made
        raise work_lost(job.work)

    def _needs(self, plan: Plan) -> Needs:
        job, files = self._job, [self._lease.claim]
        if self._cluster.is_given:
            files += [task.file.location for task in plan.files[:1]]
            if job.scratch_root:
                files.append(job.scratch / self._lease.claim.name)
                files[-1].write_bytes(b"")
        return Needs(tuple(files), job.estimator.device if job.estimator and job.estimator.model.card.network else "")

    def _enlist(self, points: int, tasks: int) -> Workers:
        """For the rasters. Small ones are written here, where the libraries are loaded once."""
        count = worker_count(self._cluster.requested_workers, points, tasks) if points > START_POINTS else 1
        return self._cluster.enlist(count, Needs((self._lease.claim,)))


def _layers(job: Job, survey_names: Sequence[str]) -> list[Layer]:
    if job.estimator is None:
        return product_layers((), (), survey_names)
    return product_layers(job.estimator.model.targets, job.estimator.sites.given_names, survey_names)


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
