"""Share the cells of a survey between tasks, from headers alone.

A cell that only one file can affect is that file's own. The others are seam cells: they are grouped in
blocks, and finished from the strips that the files leave behind.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from mapper.engine.job import Job
from mapper.grid import Box, CellSet
from mapper.lidar.surveys import surveys_of
from mapper.lidar.tiles import Survey, Tile
from mapper.storage import digest

# A file beyond either limit is not held in memory: all its cells are seam cells.
HELD_POINTS = 20_000_000
HELD_CELLS = 1 << 17
BLOCK_POINTS = 16_000_000
# Blocks are a power of two cells wide and at least this, so they seldom split the seams of round tiles.
BLOCK_MM = 512_000
BLOCK_CELLS = 256


class Claim(NamedTuple):
    """The cells that a file can affect."""

    cells: Box
    spills: bool
    """Whether all of them are seam cells, even with no other file near."""


def seam_cells(box: Box, claims: Iterable[Claim]) -> CellSet:
    count = np.zeros((box.height, box.width), np.int32)
    for cells, spills in claims:
        count[cells.index_in(box)] += 1 + spills
    return CellSet(box, count > 1)


@dataclass(frozen=True)
class FileTask:
    """Decode a file, write its strips, and finish its own cells."""

    file: Tile
    claim: Claim
    neighbours: tuple[Box, ...]
    """The cells that it shares with each other file."""
    blocks: tuple[Box, ...]
    """The seam blocks that need its points."""
    key: str
    strips_key: str

    def seams_in(self, box: Box) -> CellSet:
        return seam_cells(box, [self.claim, *(Claim(cells, False) for cells in self.neighbours)])


@dataclass(frozen=True)
class SeamTask:
    """Finish the seam cells of one block."""

    block: Box
    claims: tuple[Claim, ...]
    strips: dict[str, int]
    """The key of each file's, and the place of its survey in `surveys`."""
    surveys: tuple[Survey, ...]
    """Newest first."""
    unread: tuple[Box, ...]
    """The cells that need a file which cannot be read."""
    key: str

    def cells(self) -> CellSet:
        cells = seam_cells(self.block, self.claims)
        for box in self.unread:
            cells.mask[box.index_in(self.block)] = False
        return cells


@dataclass(frozen=True)
class Plan:
    """A task's key names its part, and changes with its cells or with any file that can affect them."""

    files: list[FileTask]
    seams: list[SeamTask]
    unread: list[FileTask]
    """Those of files that cannot be read. They keep their claims, so that mending one changes no other task."""

    @property
    def surveys(self) -> dict[str, tuple[Survey, ...]]:
        """By the key of each part, the surveys that it numbers."""
        return {task.key: (task.file.survey,) for task in self.files} | {task.key: task.surveys for task in self.seams}


def make_plan(catalog: Sequence[Tile], job: Job) -> Plan:
    side = min(1 << ((BLOCK_MM - 1) // job.grid.cell_mm).bit_length(), BLOCK_CELLS)
    reached = [(job.cells_reached(file.box_mm, file.survey.classifies), file) for file in catalog if file.box_mm.area]
    reached = [(cells, file) for cells, file in reached if job.wants(cells)]
    # Files are taken along the survey's longer side, so only the strips of a short front wait for a neighbour.
    columns, rows = (len({cells[axis] // side for cells, _ in reached}) for axis in (0, 1))
    along = int(rows > columns)
    reached.sort(key=lambda pair: (pair[0][along] // side, pair[0][1 - along], pair[0][along]))
    files = [file for _, file in reached]
    claims = [Claim(cells, file.points > HELD_POINTS or cells.area > HELD_CELLS) for cells, file in reached]
    members = defaultdict(list)
    for i, claim in enumerate(claims):
        for block in claim.cells.blocks(side):
            members[block].append(i)

    neighbours: list[set[Box]] = [set() for _ in files]
    blocks: list[list[Box]] = [[] for _ in files]
    shared_blocks = []
    for whole, near in members.items():
        for block, sharing in _divide(whole, near, files, claims):
            shared_blocks.append((block, list(sharing)))
            for i, others in sharing.items():
                blocks[i].append(block)
                if not claims[i].spills:
                    neighbours[i].update(claims[j].cells.clip(claims[i].cells) for j in others)

    file_tasks = []
    for file, claim, around, needed_by in zip(files, claims, neighbours, blocks, strict=True):
        shared, wanted = tuple(sorted(around)), tuple(sorted(needed_by))
        key = digest(file.fingerprint, claim, shared)
        file_tasks.append(FileTask(file, claim, shared, wanted, key, digest(key, wanted)))
    seam_tasks = [_seam_task(block, [file_tasks[i] for i in near]) for block, near in shared_blocks]
    sound, unread = ([task for task in file_tasks if bool(task.file.fault) is faulty] for faulty in (False, True))
    return Plan(sound, seam_tasks, unread)


def _seam_task(block: Box, near: Sequence[FileTask]) -> SeamTask:
    claims = tuple(Claim(task.claim.cells.clip(block), task.claim.spills) for task in near)
    surveys = tuple(surveys_of([task.file for task in near]))
    # Only their order counts, so that a survey added elsewhere changes no key here.
    places = {survey.rank: place for place, survey in enumerate(surveys)}
    named = [(task.file.fingerprint, places[task.file.survey.rank]) for task in near]
    strips = {task.strips_key: places[task.file.survey.rank] for task in near if not task.file.fault}
    unread = tuple(task.claim.cells for task in near if task.file.fault)
    return SeamTask(block, claims, strips, surveys, unread, digest(block, sorted(zip(named, claims, strict=True))))


def _divide(
    block: Box, near: list[int], files: Sequence[Tile], claims: Sequence[Claim]
) -> Iterator[tuple[Box, dict[int, list[int]]]]:
    """Halve a block until its points suit one task.

    Yields each piece that has seam cells, with the files that affect them and the files that each meets.
    """
    boxes = {i: box for i in near if (box := claims[i].cells.clip(block)).area}
    sharing: dict[int, list[int]] = {i: [] for i in boxes}
    # From west to east, so that each box is compared only with those that begin before it ends.
    ordered = sorted(boxes.items(), key=lambda item: item[1])
    for place, (i, box) in enumerate(ordered, 1):
        for j, other in islice(ordered, place, None):
            if other.x0 >= box.x1:
                break
            if other.y0 < box.y1 and box.y0 < other.y1:
                sharing[i].append(j)
                sharing[j].append(i)
    sharing = {i: others for i, others in sharing.items() if others or claims[i].spills}
    points = sum(files[i].points * boxes[i].area / claims[i].cells.area for i in sharing)
    if points > BLOCK_POINTS and block.area > 1:
        for half in block.halves():
            yield from _divide(half, list(sharing), files, claims)
    elif sharing:
        yield block, sharing
