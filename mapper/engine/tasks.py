"""What a worker does with a task. A task that runs twice writes the same part twice."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from mapper.engine.cell_values import map_cells
from mapper.engine.job import Job
from mapper.engine.parts import write_part
from mapper.engine.plan import FileTask, SeamTask
from mapper.engine.strips import LostStripsError, read_strips, write_strips
from mapper.engine.windows import Source, windows
from mapper.grid import CellSet
from mapper.lidar.archive import Findings
from mapper.lidar.faults import UnreadableError
from mapper.lidar.points import Points
from mapper.lidar.reader import Seen, read_points
from mapper.lidar.tiles import Survey


@dataclass(frozen=True)
class Receipt:
    """A task that has findings, or lost its strips, wrote nothing. The next plan makes up for it."""

    findings: Findings = field(default_factory=Findings)
    lost_strips: str | None = None
    unreachable: bool = False
    """Whether its file's server gave no answer."""


class Decoding(NamedTuple):
    task: FileTask
    wants_strips: bool
    wants_part: bool


Step = Decoding | SeamTask


def run_steps(job: Job, steps: Sequence[Step], used_strips: Sequence[str]) -> list[Receipt]:
    """Several tasks that cost the scheduler one. Each stores its own part, so a fault loses only the one under way."""
    for key in used_strips:
        (job.space.strips / key).unlink()
    return [decode_file(job, *step) if isinstance(step, Decoding) else finish_seams(job, step) for step in steps]


class _FalsePlanError(Exception):
    """Unwinds the strips of a file that is not as it was planned. Its argument is the findings."""


def decode_file(job: Job, task: FileTask, wants_strips: bool, wants_part: bool) -> Receipt:
    tile, seen = task.file, Seen()
    held: list[Points] = []
    holds = wants_part and not task.claim.spills
    try:
        with ExitStack() as stack:
            strips = stack.enter_context(write_strips(job, task)) if wants_strips else None
            for points in read_points(tile, job.settings, job.heights, seen, cores=job.decoding_cores):
                if tile.survey.classifies and seen.counts["ground"]:
                    raise _FalsePlanError(Findings(grounded={tile.part_key: True}))
                if strips:
                    strips.add(points)
                if holds:
                    held.append(points)
            findings = Findings.of(tile, seen)
            if seen.box_mm:
                reached = job.cells_reached(seen.box_mm, tile.survey.classifies)
                if reached.clip(task.claim.cells).area < reached.area:
                    findings.boxes_mm[tile.part_key] = seen.box_mm
            if findings:
                raise _FalsePlanError(findings)
    except _FalsePlanError as error:
        return Receipt(error.args[0])
    except UnreadableError as error:
        return Receipt(Findings.of_fault(tile, error), unreachable=isinstance(error.__cause__, ConnectionError))
    if holds:
        own = CellSet(task.claim.cells, ~task.seams_in(task.claim.cells).mask)
        _finish(job, task.key, own, lambda: held, [tile.survey], seen.counts)
    elif wants_part:
        write_part(job.space.parts / task.key, [], seen.counts)
    return Receipt()


def finish_seams(job: Job, task: SeamTask) -> Receipt:
    try:
        _finish(job, task.key, task.cells(), lambda: read_strips(job, task), task.surveys, Counter())
    except LostStripsError as error:
        return Receipt(lost_strips=error.args[0])
    return Receipt()


def _finish(
    job: Job, key: str, cells: CellSet, source: Source, surveys: Sequence[Survey], counts: Counter[str]
) -> None:
    pieces = []
    if job.mask:
        cells = CellSet(cells.box, cells.mask & (job.mask.within(cells.box) > 0))
    for window, batches in windows(cells, source, surveys, job):
        pieces += map_cells(window, batches, surveys, job, counts)
        del batches  # before the next window is read
    write_part(job.space.parts / key, pieces, counts)
