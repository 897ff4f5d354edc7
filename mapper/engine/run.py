"""One run of `mapper map` or `mapper metrics`: plan, compute what is missing, assemble, publish."""

from collections.abc import Sequence
from dataclasses import asdict

from mapper import crs
from mapper.engine.assembly import Assembly, Stock, take_stock
from mapper.engine.cluster import Cluster
from mapper.engine.job import Job
from mapper.engine.lease import Record
from mapper.engine.plan import Plan, make_plan
from mapper.engine.production import Production, producing
from mapper.engine.schedule import Effort, Round
from mapper.engine.staging import Staged, work_lost
from mapper.engine.summary import RunSummary, Totals
from mapper.engine.workers import Needs
from mapper.errors import IncompleteError, InputError, listing
from mapper.grid import Box
from mapper.lidar.archive import Archive, Findings
from mapper.lidar.catalog import Source
from mapper.lidar.surveys import surveys_of
from mapper.lidar.tiles import ROUNDING_MM, Tile
from mapper.products.description import SurveyFacts
from mapper.products.raster import Raster
from mapper.products.writer import output_names
from mapper.progress import Listener
from mapper.quality import HEIGHT_ADVICE, TALLEST_CANOPY_M
from mapper.storage import digest

# Damaged parts and damaged strips need a further round each.
_ROUNDS = 4
# A raster that is both huge and all but empty is most likely a mistake, and a COG's index grows with it.
_FREE_CELLS, _EMPTY_PER_MAPPED_CELL = 5 * 10**9, 1000
_FAULTS_SHOWN = 10


def run(job: Job, archive: Archive, cluster: Cluster, *, overwrite: bool, listener: Listener | None) -> RunSummary:
    """Raises `IncompleteError`, after writing all other cells, if some file cannot be read."""
    inputs, names = [_describe(source) for source in archive.sources], output_names(job.description)
    with producing(job.space, inputs, names, cluster, overwrite=overwrite, listener=listener) as production:
        effort = Effort()
        record = production.begin() or _Run(job, archive, production, effort).finish()
        return RunSummary.of(job.output, record, effort.points_decoded, effort.workers, production.seconds)


def _describe(source: Source) -> Record:
    """All that decides what a file adds to a map."""
    named = source.named
    told = {"survey": named.survey, "year": str(named.year), "order": named.survey and named.order}
    return {
        "path": str(source.location),
        "fingerprint": source.fingerprint,
        "points": source.header.points,
        "read_as": source.georeference and str(source.georeference),
        "delivery": digest(source.georeference, named.delivery.ground, told),
    }


class _Run:
    def __init__(self, job: Job, archive: Archive, production: Production, effort: Effort) -> None:
        self._job, self._archive, self._production, self._effort = job, archive, production, effort
        self._findings_file = job.space.work / "findings.json"

    def finish(self) -> Record:
        job, archive, production = self._job, self._archive, self._production
        if self._findings_file.exists():
            archive.findings.add(Findings.from_json(self._findings_file.read_json()))
        tiles, plan, stock = self._compute()
        compute_s = production.seconds

        description = job.description.model_copy(update={"surveys": tuple(map(SurveyFacts.of, surveys_of(tiles)))})
        faults = list(dict.fromkeys([*archive.unplaced.values(), *(task.file.fault for task in plan.unread)]))
        totals = Totals.of_parts(stock.counts, job, len(archive.sources), description)
        if totals.cells == totals.flagged_cells["no_data"] and not (faults and plan.files):
            production.output.abandon()
            raise InputError("\n".join(faults[:_FAULTS_SHOWN])) if faults else _nothing_to_map(job, archive, totals)
        flown = self._cells_of(tiles if job.mask else [task.file for task in plan.unread])
        if not (spans := [*filter(None, stock.cells.values()), *flown]):
            raise InputError("\n".join(faults[:_FAULTS_SHOWN]))
        raster = Raster(job.grid, Box.around(spans), job.crs)
        if raster.cells.area > max(_FREE_CELLS, _EMPTY_PER_MAPPED_CELL * totals.cells):
            raise _too_scattered(tiles, raster)
        description = job.estimator.describe(description, raster) if job.estimator else description

        def results(staged: Staged) -> Record:
            timings = {"compute_s": round(compute_s, 3), "write_s": round(production.seconds - compute_s, 3)}
            counts = asdict(totals.with_rasters(staged, description))
            return {"totals": counts, "faults": faults, "last_run": asdict(self._effort) | timings}

        assembly = Assembly(raster, stock, plan.surveys, [task.claim.cells for task in plan.unread], flown)
        draft = assembly.draft(job, description, whole=not faults)
        record = production.publish(draft, assembly.contents, results, list(stock.cells))
        if faults:
            raise _incomplete(job, faults, Totals(**record["totals"]), unplaced=bool(archive.unplaced))
        return record

    def _cells_of(self, tiles: Sequence[Tile]) -> list[Box]:
        """Claims are padded for rounding, which must not add a row of cells."""
        job, boxes_mm = self._job, (tile.box_mm.pad(-ROUNDING_MM) for tile in tiles)
        boxes = (job.grid.cells_touching(box_mm) for box_mm in boxes_mm if box_mm.area)
        return [own for cells in boxes if (own := cells.clip(job.bounds or cells)).area]

    def _compute(self) -> tuple[list[Tile], Plan, Stock]:
        """Plan and run until decoding has nothing to correct, and every part of the plan is stored and sound."""
        job, archive, production = self._job, self._archive, self._production

        def keep(found: Findings) -> None:
            archive.findings.add(found)
            if archive.findings:
                self._findings_file.write_json(archive.findings.as_json())

        rounds = 0
        while rounds < _ROUNDS:
            tiles = archive.tiles()
            if job.estimator:
                job.estimator.cover([job.cells_reached(t.box_mm, t.survey.classifies) for t in tiles if t.box_mm.area])
            plan = make_plan(tiles, job)
            for fault in archive.unplaced.values():
                production.tracker.fail(None, fault)
            if not Round(plan, job, production.tracker, self._effort).run(production.cluster, self._needs(plan), keep):
                keys = list(plan.surveys)
                stock = take_stock(job, keys, production.enlist, production.tracker)
                if len(stock.cells) == len(keys):
                    return tiles, plan, stock
                rounds += 1
            del tiles, plan  # before the next are made
        raise work_lost(job.space.work)

    def _needs(self, plan: Plan) -> Needs:
        job, claim = self._job, self._production.lease.claim
        files = [claim]
        if self._production.cluster.is_given:
            files += [task.file.location for task in plan.files[:1]]
            if job.scratch_root:
                files.append(job.space.scratch / claim.name)
                files[-1].write_bytes(b"")
        return Needs(tuple(files), job.estimator.device if job.estimator and job.estimator.model.card.network else "")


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
    if job.mask:
        return InputError(f"No point of {names} lies inside --mask{' and --bounds' * bool(job.bounds)}. Check its CRS.")
    if job.bounds:
        return InputError(f"No point of {names} lies within --bounds. Give them in {crs.label(job.crs)}.")
    return InputError(f"Every point of {names} is withheld or noise. See the settings keep_withheld and noise_classes.")
