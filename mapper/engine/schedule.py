"""Run the tasks of a plan whose parts are missing. Resume, repair and update are all this one step."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

from mapper.engine.backlog import Backlog
from mapper.engine.cluster import Cluster
from mapper.engine.inference import with_network
from mapper.engine.job import Job
from mapper.engine.plan import Plan
from mapper.engine.scratch import require_scratch
from mapper.engine.tasks import Decoding, Receipt, Step, run_steps
from mapper.engine.tracker import Tracker
from mapper.engine.workers import (
    DEATH_ADVICE,
    WORKER_BYTES,
    Needs,
    Workers,
    WorkersDiedError,
    core_count,
    worker_count,
)
from mapper.errors import IncompleteError
from mapper.grid import MM_PER_M
from mapper.lidar.archive import Findings
from mapper.progress import Stage

# A full-size network makes a point cost some tens of times what decoding does, and a worker hold its weights.
_NETWORK_COST, _NETWORK_WORKER_BYTES = 20, 2 << 30
# So many failures in a row are not the fault of single files.
_MOST_IN_A_ROW = 10
_KEEP_EVERY_S = 10
_log = logging.getLogger(__name__)


@dataclass
class Effort:
    """What one call of a command did, as opposed to what its product holds."""

    workers: int = 0
    device: str = "cpu"
    tasks: int = 0
    batches: int = 0
    points_decoded: int = 0


class Round:
    """One plan, carried out as far as it holds."""

    def __init__(self, plan: Plan, job: Job, tracker: Tracker, effort: Effort) -> None:
        self._found = Findings()
        self._plan, self._job, self._tracker, self._effort = plan, job, tracker, effort
        parts = job.space.parts.names()
        self._backlog = Backlog(plan, parts, job.space.strips.names())
        self._files_left = len(self._backlog.files)
        self._deaths: list[str] = []
        self._in_a_row = 0
        self._seams: Stage | None = None
        tracker.plan(plan, parts)

    def run(self, cluster: Cluster, needs: Needs, keep: Callable[[Findings], None]) -> Findings:
        """`keep` is also given the findings, at times and at any end."""
        backlog, effort = self._backlog, self._effort
        if not backlog:
            return self._found
        points = sum(step.task.file.points for step in backlog.files)
        workers, job = self._enlist(cluster, needs, points)
        require_scratch(self._plan, job, backlog, workers.count)
        shared, kept_at = workers.share(job), time.monotonic()
        self._mapping = Stage(self._tracker, "Mapping", points, "points")
        try:
            while backlog or workers.running:
                while backlog and workers.has_room:
                    workers.submit(run_steps, shared, *backlog.take(workers.count))
                    effort.batches += 1
                self._tracker.workers = workers.count
                effort.workers = max(effort.workers, workers.count)
                self._collect(workers)
                if self._found and time.monotonic() - kept_at > _KEEP_EVERY_S:
                    keep(self._found)
                    kept_at = time.monotonic()
        finally:
            keep(self._found)
        if self._deaths:
            raise IncompleteError("\n".join([*self._deaths[:_MOST_IN_A_ROW], "The same command resumes."]))
        return self._found

    def _enlist(self, cluster: Cluster, needs: Needs, points: int) -> tuple[Workers, Job]:
        backlog, job = self._backlog, self._job
        tasks = len(backlog.files) + backlog.seams_left
        # One file that is held in memory is one long task, whatever small ones follow it.
        parallel = tasks if any(step.task.claim.spills for step in backlog.files) else len(backlog.files) or tasks
        network = job.estimator and job.estimator.model.card.network
        is_heavy = bool(network and network.design.is_full_size)
        cost, worker_bytes = (_NETWORK_COST, _NETWORK_WORKER_BYTES) if is_heavy else (1, WORKER_BYTES)
        count = worker_count(cluster.requested_workers, points * cost, parallel, worker_bytes)
        if needs.device == "cuda" and count > 1 and not cluster.is_given and not find_spec("dask_cuda"):
            _log.warning("One core feeds one GPU. For more, run: pip install 'biomass-mapper[cuda13]', or [cuda12].")
            count = 1
        workers = cluster.enlist(count, needs)
        # With fewer files than cores, the network takes those that are left over.
        cores = max(core_count(cluster.requested_workers) // count, 1) if is_heavy and not cluster.is_given else 1
        if not cluster.is_given:
            job = replace(
                job, decoding_cores=core_count(cluster.requested_workers) // min(count, len(backlog.files) or 1)
            )
        device = "cpu" if cluster.is_given and not workers.gpu_list else needs.device or "cpu"
        self._effort.device = "GPU workers" if workers.gpu_list else device
        if network and cluster.is_given:
            _log.info(f"The network runs on the cluster's {'GPU' if workers.gpu_list else 'CPU'} workers.")
        return workers, with_network(job, workers, device, cores)

    def _collect(self, workers: Workers) -> None:
        if not (self._files_left or self._seams):
            self._seams = Stage(self._tracker, "Seams", self._backlog.seams_left, "blocks")
        try:
            (steps, _), receipts = workers.collect()
        except WorkersDiedError as error:
            self._after_deaths(error.arguments[0])
            return
        for step, receipt in zip(steps, receipts, strict=True):
            self._effort.tasks += 1
            if isinstance(step, Decoding):
                self._after_decoding(step, receipt)
            elif receipt.lost_strips:
                (self._job.space.strips / receipt.lost_strips).unlink()
            else:
                self._backlog.seams_done(step)
                if self._seams:
                    self._seams.advance()

    def _after_decoding(self, step: Decoding, receipt: Receipt) -> None:
        task, findings = step.task, receipt.findings
        self._files_left -= 1
        self._effort.points_decoded += task.file.points
        self._found.add(findings)
        if findings.grounded:  # which changes every task of that survey
            self._backlog.files.clear()
        elif not findings:
            self._backlog.strips_written(task.strips_key)
            if step.wants_part:
                self._tracker.finish(task)
        for fault in (*findings.faults.values(), *findings.node_faults.get(task.file.key, {}).values()):
            self._tracker.fail(task.file.box_mm, fault)
            _log.warning(fault)
            if receipt.unreachable:
                self._failed_again(fault)
        self._in_a_row *= receipt.unreachable
        self._mapping.advance(task.file.points)

    def _after_deaths(self, steps: Sequence[Step]) -> None:
        """The rest of the work goes on."""
        if len(steps) > 1:
            self._backlog.again.extend(steps)
            return
        if isinstance(step := steps[0], Decoding):
            box_mm, what = step.task.file.box_mm, str(step.task.file.location)
        else:
            box_mm = self._job.grid.box_mm(step.block)
            what = f"the cells at {box_mm.x0 // MM_PER_M} {box_mm.y0 // MM_PER_M}"
        self._deaths.append(f"Workers died several times on {what}, {DEATH_ADVICE}")
        self._tracker.fail(box_mm, self._deaths[-1])
        _log.warning(self._deaths[-1])
        self._failed_again(self._deaths[-1])

    def _failed_again(self, message: str) -> None:
        self._in_a_row += 1
        if self._in_a_row == _MOST_IN_A_ROW:
            raise IncompleteError(f"{_MOST_IN_A_ROW} tasks in a row failed. {message} The same command resumes.")
