"""How much room strips take at their peak, and whether the disk has it."""

import os
import shutil
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mapper.engine.backlog import Backlog, files_in_batch
from mapper.engine.job import Job
from mapper.engine.plan import FileTask, Plan
from mapper.errors import InputError
from mapper.lidar.points import POINT

# Strips outlast their last neighbour's batch by the one that reads them, and are removed by the next.
_BATCHES_BEHIND = 2


def seam_share(task: FileTask, job: Job) -> float:
    """Of a file's points, those in its strips. The ground of the outer halo is left out."""
    box_mm = task.file.box_mm
    near, reach_mm = [task.claim.cells] if task.claim.spills else task.neighbours, job.halo(False).any_mm
    return min(sum(job.grid.box_mm(cells).pad(reach_mm).clip(box_mm).area for cells in near) / box_mm.area, 1.0)


def peak_bytes(plan: Plan, job: Job, files: Sequence[FileTask], workers: int) -> int:
    """Of the strips of these files, which last until every file that shares a block with theirs is done."""
    turns = {task.strips_key: turn for turn, task in enumerate(files)}
    ends: defaultdict[int, int] = defaultdict(int)
    for seam in plan.seams:
        near = [turns[key] for key in seam.strips if key in turns]
        last = max(near, default=0)
        for turn in near:
            ends[turn] = max(ends[turn], last)
    sizes = np.array([task.file.points * seam_share(task, job) * POINT.itemsize for task in files])
    lag = (1 + _BATCHES_BEHIND * (workers - 1)) * files_in_batch(len(files), workers)
    freed = np.bincount([max(ends[turn], turn) + lag for turn in range(len(files))], sizes, len(files))
    return int((sizes - freed[: len(files)]).cumsum().max(initial=0))


def require_scratch(plan: Plan, job: Job, backlog: Backlog, workers: int) -> None:
    files = [step.task for step in backlog.files if step.wants_strips]
    if not (files and job.space.scratch.is_local):
        return
    job.space.scratch.make_folder()
    free = shutil.disk_usage(job.space.scratch.path).free
    if free > sum(task.file.points for task in files) * POINT.itemsize:
        return
    # Those from an earlier run go as the new ones come.
    free += sum(os.path.getsize((job.space.strips / name).path) for name in job.space.strips.names())
    if (needed := peak_bytes(plan, job, files, workers)) > free:
        raise InputError(
            f"This job needs about {needed / 1e6:,.0f} MB of scratch space, and the disk of "
            f"{job.scratch_root or job.output} has {free / 1e6:,.0f} MB free. Make room, or add --scratch FOLDER."
        )
