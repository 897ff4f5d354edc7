"""Run the tasks of a plan whose parts are missing. Resume, repair and update are all this one step."""

from collections import Counter, defaultdict, deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace

from mapper.engine.cluster import core_count, start_workers, worker_count
from mapper.engine.job import Job
from mapper.engine.plan import FileTask, Plan, SeamTask
from mapper.engine.tasks import Receipt, decode_file, finish_seams
from mapper.lidar.archive import Findings
from mapper.progress import Listener, Stage

# A full-size network makes a point cost some tens of times what decoding does, and a worker hold its weights.
_NETWORK_COST, _NETWORK_WORKER_BYTES = 20, 2 << 30


@dataclass
class Effort:
    """What one call of a command did, as opposed to what its product holds."""

    workers: int = 0
    tasks: int = 0
    points_decoded: int = 0


class _Queue:
    """The missing tasks. A seam task goes first once its strips exist, so that scratch stays small."""

    def __init__(self, plan: Plan, job: Job) -> None:
        self.finished = {part.name for part in job.parts.children()}
        seams = [task for task in plan.seams if task.key not in self.finished]
        self.readers = Counter(key for task in seams for key in task.strips)
        self.unwritten = set(self.readers) - {strips.name for strips in job.strips.children()}
        self.files = deque(t for t in plan.files if t.key not in self.finished or t.strips_key in self.unwritten)
        self.seams_left = len(seams)
        self.ready: deque[SeamTask] = deque()
        self._waiting: defaultdict[str, list[SeamTask]] = defaultdict(list)
        self._lacking: Counter[str] = Counter()
        for task in seams:
            for key in self.unwritten.intersection(task.strips):
                self._waiting[key].append(task)
                self._lacking[task.key] += 1
            if not self._lacking[task.key]:
                self.ready.append(task)

    def strips_written(self, key: str) -> None:
        for task in self._waiting.pop(key, ()):
            self._lacking[task.key] -= 1
            if not self._lacking[task.key]:
                self.ready.append(task)

    def strips_used(self, task: SeamTask) -> list[str]:
        """The strips that no task needs any more. Those around an unread file stay for when it is mended."""
        if not task.unread:
            self.readers.subtract(task.strips.keys())
        return [key for key in task.strips if not self.readers[key]]


def run_missing(
    plan: Plan, job: Job, requested_workers: int | None, listener: Listener | None, effort: Effort, found: Findings
) -> None:
    """Adds to `effort` and `found` as it goes, so that an interruption loses neither."""
    queue = _Queue(plan, job)
    tasks = len(queue.files) + queue.seams_left
    if not tasks:
        return
    points = sum(task.file.points for task in queue.files)
    # One file that is held in memory is one long task, whatever small ones follow it.
    parallel = tasks if any(task.claim.spills for task in queue.files) else len(queue.files) or tasks
    if job.estimator and (network := job.estimator.model.card.network) and network.design.is_full_size:
        count = worker_count(requested_workers, points * _NETWORK_COST, parallel, _NETWORK_WORKER_BYTES)
        # With fewer files than cores, the network takes those that are left over.
        job = replace(job, estimator=replace(job.estimator, cores=max(core_count(requested_workers) // count, 1)))
    else:
        count = worker_count(requested_workers, points, parallel)
    effort.workers = max(effort.workers, count)
    running: dict[Future[Receipt], FileTask | SeamTask] = {}
    files_left = len(queue.files)
    seams_stage = None
    with start_workers(count, job) as workers:
        files_stage = Stage(listener, "Mapping", points, "points")
        while running or queue.ready or queue.files:
            while len(running) < workers.count and (queue.ready or queue.files):
                # The last files go before the seams, whose shorter tasks then even out the finish.
                if queue.ready and not 0 < len(queue.files) <= 2 * workers.count:
                    seam = queue.ready.popleft()
                    running[workers.submit(finish_seams, seam)] = seam
                else:
                    file = queue.files.popleft()
                    wants = file.strips_key in queue.unwritten, file.key not in queue.finished
                    running[workers.submit(decode_file, file, *wants)] = file
            if not files_left and not seams_stage:
                seams_stage = Stage(listener, "Seams", queue.seams_left, "blocks")
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task, receipt = running.pop(future), future.result()
                effort.tasks += 1
                if isinstance(task, FileTask):
                    files_left -= 1
                    effort.points_decoded += task.file.points
                    files_stage.advance(task.file.points)
                    found.add(receipt.findings)
                    if receipt.findings.grounded:  # which changes every task of that survey
                        queue.files.clear()
                    elif not receipt.findings:
                        queue.strips_written(task.strips_key)
                else:
                    queue.seams_left -= 1
                    if seams_stage:
                        seams_stage.advance()
                    for key in [receipt.lost_strips] if receipt.lost_strips else queue.strips_used(task):
                        (job.strips / key).remove()
