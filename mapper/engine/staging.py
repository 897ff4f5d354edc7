"""Write a product in a staging folder. Workers do the reading and writing, and what is staged already is kept."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mapper.engine.estimator import Estimator
from mapper.engine.workers import Workers, core_count
from mapper.errors import IncompleteError
from mapper.grid import Box
from mapper.products.layers import Layer, Values
from mapper.products.presentation import present
from mapper.products.stac import Checksum, checksum
from mapper.products.stored import cog_name
from mapper.products.totals.rows import Row
from mapper.products.writer import Staging, output_names
from mapper.progress import Listener, Stage
from mapper.quality import Quality
from mapper.storage import Location

_COG_THREADS = 8
# For `worker_count`: writing a chunk takes as long as mapping so many points.
_CHUNK_POINTS = 1_000_000

Enlist = Callable[[int, int], Workers]
"""The workers for the work of so many points, in so many tasks."""


@dataclass(frozen=True)
class Draft:
    """A product, and how to make each of its chunks. Each worker receives it once."""

    staging: Staging
    blocks: Callable[[Staging, Box, Any], Values]
    estimator: Estimator | None = None
    whole: bool = True
    metrics_from: Location | None = None
    """A product whose largest layer need only be copied."""


@dataclass
class Staged:
    """What the staged rasters hold."""

    estimates: list[Row] = field(default_factory=list)
    """The totals of the whole map."""
    flagged_cells: Counter[str] = field(default_factory=Counter)
    site_cells: Counter[str] = field(default_factory=Counter)
    cells: int = 0
    """Those that hold points."""
    scanned_cells: float = 0
    checksums: dict[str, Checksum] = field(default_factory=dict)


def stage(draft: Draft, contents: Mapping[Box, object], enlist: Enlist, listener: Listener | None) -> Staged:
    """`contents` holds the last argument of `draft.blocks` for each chunk.

    The folder is named for its contents, so a late task of another run cannot put anything else there.
    """
    staging = draft.staging
    for name in staging.folder.parent.names() - {staging.folder.name}:
        (staging.folder.parent / name).remove()
    stored, chunks = staging.folder.files(), sorted(contents)
    unwritten = [(chunk, contents[chunk]) for chunk in chunks if not staging.files_of(chunk) <= stored]
    workers = enlist(len(staging.chunks) * _CHUNK_POINTS, len(chunks))
    shared = workers.share(draft)
    progress = Stage(listener, "Writing Zarr", len(unwritten), "chunks")
    for _ in workers.map(_write_chunk, shared, unwritten):
        progress.advance()
    wanted = set().union(*map(staging.files_of, chunks))
    if not wanted <= staging.folder.files():
        raise work_lost(staging.folder.parent)

    # The layer with bands takes longest, and then the report, so they start first.
    layers = [layer for layer in staging.layers.values() if layer.has_cog]
    tasks = [(layer, cog_name(layer.name) in stored) for layer in sorted(layers, key=lambda layer: not layer.bands)]
    progress, staged = Stage(listener, "Writing COGs", len(tasks) + 1, "files"), Staged()
    checksums: dict[str, Checksum] = {}
    write = partial(_write_file, threads=min(workers.count, _COG_THREADS))
    for result in progress.counting(workers.map(write, shared, [tasks[0], None, *tasks[1:]])):
        if isinstance(result, Staged):
            staged = result
        else:
            checksums |= result
    staged.checksums |= checksums

    stored = staging.folder.files()
    wanted |= staged.checksums.keys()
    if not wanted <= stored:
        raise work_lost(staging.folder.parent)
    for name in stored - wanted:  # half-written by a worker that was killed
        (staging.folder / name).unlink()
    staging.write_metadata()
    return staged


def work_lost(folder: Location) -> IncompleteError:
    return IncompleteError(f"Work stored in {folder} goes missing. Check the disk; the same command resumes.")


def _write_chunk(draft: Draft, task: tuple[Box, object]) -> None:
    chunk, contents = task
    blocks = draft.blocks(draft.staging, chunk, contents)
    if draft.estimator:
        draft.estimator.finish(blocks, chunk, draft.staging)
    if draft.metrics_from and blocks.pop("metrics", None) is not None:
        name = draft.staging.file_of("metrics", chunk)
        (draft.staging.folder / name).copy_from(draft.metrics_from / name)
    draft.staging.write_chunk(chunk, blocks)


def _write_file(draft: Draft, task: tuple[Layer, bool] | None, threads: int) -> Staged | dict[str, Checksum]:
    if task is None:
        return _review(draft)
    layer, is_staged = task
    file = draft.staging.folder / cog_name(layer.name)
    if not is_staged and layer.name == "metrics" and draft.metrics_from:
        file.copy_from(draft.metrics_from / cog_name(layer.name))
    elif not is_staged:
        # The layer with bands outlasts all others, so it takes the cores that they leave idle.
        draft.staging.write_cog(layer, min(threads, core_count(None)) if layer.bands and threads > 1 else 1)
    return {cog_name(layer.name): checksum(file)}


def _review(draft: Draft) -> Staged:
    staging, found = draft.staging, Staged()
    for chunk in sorted(staging.chunks_of("quality")):
        quality, coverage = staging.read("quality", chunk), staging.read("coverage", chunk)
        scanned = coverage > 0
        for flags, count in zip(*np.unique(quality[scanned], return_counts=True), strict=True):
            found.flagged_cells.update({flag.label: int(count) for flag in Quality(int(flags))})
        for flag in (Quality.MASKED, Quality.UNREAD):
            found.flagged_cells[flag.label] += int(np.count_nonzero(quality & flag.value))
        found.cells += int(scanned.sum())
        found.scanned_cells += float(coverage.sum(dtype=np.float64))
        if draft.estimator and scanned.any():
            found.site_cells.update(
                draft.estimator.count_sites(staging.raster.indices(chunk, scanned), staging.raster.grid)
            )
    found.estimates = present(staging, found.flagged_cells, found.cells, with_report=draft.whole)
    names = (name for name in output_names(staging.description, whole=draft.whole) if name.endswith((".qml", ".html")))
    found.checksums = {name: checksum(staging.folder / name) for name in names}
    return found
