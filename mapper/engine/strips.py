"""Scratch files that carry the points near a file's seams to the blocks that need them.

A file leaves one uncompressed zip archive, for its index and checksums. Each member holds raw point
records for one block, counted from the corner of that block's region.
"""

import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np

from mapper.engine.job import Job
from mapper.engine.plan import FileTask, SeamTask
from mapper.grid import Box
from mapper.lidar.points import POINT, Points, Records

# With more blocks than this in reach, halving a batch is cheaper than filtering it for each.
_FEW_BLOCKS = 4
_KEPT_REGIONS = 128
# Reading a member from an object store takes a request, so points are gathered first.
_GATHERED_POINTS = 1_500_000


class LostStripsError(Exception):
    """The strips named by the first argument are missing or damaged, and must be decoded again."""


def _prefix(block: Box) -> str:
    return "{}_{}_{}_{}/".format(*block)


class StripWriter:
    def __init__(self, archive: zipfile.ZipFile, job: Job, task: FileTask) -> None:
        self._archive, self._blocks = archive, task.blocks
        region = partial(job.region, classifies=task.file.survey.classifies)
        self._reach_mm = {block: region(block).box_mm for block in task.blocks}
        # Consecutive batches mostly meet the same blocks.
        self._around = lru_cache(_KEPT_REGIONS)(region)
        self._seams = lru_cache(_KEPT_REGIONS)(lambda block: region(task.seams_in(block)))
        self._gathered: defaultdict[Box, list[Records]] = defaultdict(list)
        self._count = 0

    def add(self, points: Points) -> None:
        self._route(points, self._blocks)
        if self._count > _GATHERED_POINTS:
            self.flush()

    def flush(self) -> None:
        for block, pieces in self._gathered.items():
            with self._archive.open(f"{_prefix(block)}{len(self._archive.filelist)}", "w") as member:
                for records in pieces:
                    member.write(records.view(np.uint8).data)
        self._gathered.clear()
        self._count = 0

    def _route(self, points: Points, blocks: Sequence[Box]) -> None:
        blocks = [block for block in blocks if len(points) and self._reach_mm[block].meets(points.box_mm)]
        if len(blocks) > _FEW_BLOCKS:
            extent = Box.around(blocks)
            blocks.sort(key=lambda block: block.x0 if extent.width >= extent.height else block.y0)
            for half in (blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]):
                self._route(self._around(Box.around(half)).select(points), half)
            return
        for block in blocks:
            if strip := self._seams(block).select(points):
                self._gathered[block].append(strip.records)
                self._count += len(strip)


@contextmanager
def write_strips(job: Job, task: FileTask) -> Iterator[StripWriter]:
    with (job.space.strips / task.strips_key).create(durable=False) as stream, zipfile.ZipFile(stream, "w") as archive:
        yield (writer := StripWriter(archive, job, task))
        writer.flush()


def read_strips(job: Job, task: SeamTask) -> Iterator[Points]:
    prefix = _prefix(task.block)
    for key, survey in task.strips.items():
        box_mm = job.region(task.block, task.surveys[survey].classifies).box_mm
        try:
            with (job.space.strips / key).open() as stream, zipfile.ZipFile(stream) as archive:
                for name in archive.namelist():
                    if name.startswith(prefix):
                        # Kernels are compiled for writable arrays; a read-only one would compile them again.
                        yield Points(np.frombuffer(bytearray(archive.read(name)), POINT), box_mm, survey)
        except (FileNotFoundError, zipfile.BadZipFile) as error:
            raise LostStripsError(key) from error
