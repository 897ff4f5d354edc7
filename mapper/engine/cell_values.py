"""The pure function behind every task: from cells and the points in their halo to layer values."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mapper.cells.cloud import Cloud
from mapper.cells.footprints import Layout
from mapper.cells.measurements import Measurements, Tally
from mapper.cells.variables import COLUMN
from mapper.engine.estimator import Estimator
from mapper.engine.job import Job
from mapper.grid import CellSet, box_of
from mapper.lidar.points import Points
from mapper.lidar.tiles import Survey
from mapper.products.layers import CELLS, Values
from mapper.quality import UNUSUAL_CANOPY_M, Quality

_DOUBTS = (Quality.NO_GROUND | Quality.IMPLAUSIBLE_HEIGHT | Quality.TERRAIN_JUMP).value
_OF_THE_WHOLE = (Quality.PARTIAL_COVERAGE | Quality.SPARSE).value
_NO_DATA, _NO_GROUND, _PARTIAL = Quality.NO_DATA.value, Quality.NO_GROUND.value, Quality.PARTIAL_COVERAGE.value
# Where no survey covers a cell, an older one must have scanned this much more of it.
_CLEARLY_MORE = 0.1
_COVERS = 2.0


class _View(NamedTuple):
    """What one survey shows of some cells."""

    cloud: Cloud
    cells: NDArray[np.int64]
    """Their places among the cells of the window."""
    whole: Measurements
    squares: Measurements
    """Of their footprints."""
    described: Measurements
    """Whichever of those two gives a cell its variables."""


def map_cells(
    cells: CellSet, batches: Sequence[Points], surveys: Sequence[Survey], job: Job, counts: Counter[str]
) -> list[Values]:
    """The layers of those cells that hold points, each from the newest survey that covers it. Adds to `counts`."""
    indices = cells.indices()
    merits, choices = np.full(len(indices), -1.0), np.full(len(indices), -1)
    views = {}
    for number in sorted({points.survey for points in batches}):
        if len(left := np.flatnonzero(merits < _COVERS)):
            own = [points for points in batches if points.survey == number]
            view = views[number] = _view(indices, left, own, surveys[number], job)
            has_data, covers = ~view.described.flagged(Quality.NO_DATA), view.described.quality & _PARTIAL == 0
            merit = has_data * np.where(covers, _COVERS, 2 * _CLEARLY_MORE + view.described.coverage)
            better = merit > merits[view.cells] + _CLEARLY_MORE
            merits[view.cells[better]], choices[view.cells[better]] = merit[better], number
    pieces = []
    for number, view in views.items():
        if (chosen := choices[view.cells] == number).any():
            pieces.append(_layers(view, chosen, indices[view.cells[chosen]], job, counts))
            pieces[-1]["survey"] = np.full(chosen.sum(), number, np.uint16)
            taken = CellSet(cells.box, cells.mask.copy())
            taken.mask[cells.mask] = choices == number
            counts["duplicate"] += taken.count_inside(view.cloud.index.duplicates_mm, job.grid)
    return pieces


def _view(
    indices: NDArray[np.int64], cells: NDArray[np.int64], batches: Sequence[Points], survey: Survey, job: Job
) -> _View:
    layout = job.layout
    box_mm = job.grid.box_mm(box_of(indices[cells])).pad(layout.reach_mm)
    cloud = Cloud.prepare(batches, box_mm, job.settings, job.heights, classifies=survey.classifies)
    whole = cloud.measure_boxes(layout.cell_boxes_mm(indices[cells]))
    occupied = whole.density_per_m2 > 0
    cells, whole = cells[occupied], whole[occupied]
    own_footprint = not layout.margin_mm and (
        layout.divisions == 1 or (job.estimator and job.estimator.model.card.network)
    )
    squares = whole if own_footprint else cloud.measure_boxes(layout.footprint_boxes_mm(indices[cells]))
    return _View(cloud, cells, whole, squares, squares if layout.margin_mm else whole)


def _layers(
    view: _View, chosen: NDArray[np.bool_], indices: NDArray[np.int64], job: Job, counts: Counter[str]
) -> Values:
    layout, estimator = job.layout, job.estimator
    whole, described = view.whole[chosen], view.described[chosen]
    squares = view.squares[chosen.repeat(len(view.squares.quality) // len(chosen))]
    own_flags = described.quality & _OF_THE_WHOLE | whole.quality & Quality.WATER.value
    values: Values = {
        CELLS: indices,
        "metrics": described.variables,
        "dry_share": described.dry_share,
        "coverage": whole.coverage,
        "point_density": whole.density_per_m2,
        "pulse_density": whole.pulses_per_m2,
        "quality": _shared_flags(squares, len(indices), _DOUBTS) | own_flags,
    }
    if estimator:
        footprints = (
            _run_network(estimator, view.cloud, whole, layout, values) if estimator.model.card.network else squares
        )
        estimator.estimate(values, footprints, squares, job.grid)
    counts["cells"] += len(indices)
    counts["wooded"] += int(np.count_nonzero(whole.variables[:, COLUMN["H95"]] > 0))
    counts["tall"] += int(np.count_nonzero(whole.variables[:, COLUMN["H95"]] > UNUSUAL_CANOPY_M))
    for kind in (Tally.ISOLATED, Tally.THINNED, Tally.BUILDING):
        counts[kind.name.lower()] += int(whole.counts[:, kind].sum())
    for flag in (Quality.NO_DATA, Quality.NO_GROUND, Quality.IMPLAUSIBLE_HEIGHT):  # they say why a map is empty
        counts[f"flag:{flag.label}"] += int(np.count_nonzero(values["quality"] & flag.value))
    return values


def _shared_flags(footprints: Measurements, cells: int, doubts: int) -> NDArray[np.uint16]:
    """A cell shares these doubts about any of its footprints, and has data if any footprint does."""
    flags = footprints.quality.reshape(cells, len(footprints.quality) // max(cells, 1))
    return np.bitwise_or.reduce(flags, axis=1) & doubts | np.bitwise_and.reduce(flags, axis=1) & _NO_DATA


def _run_network(
    estimator: Estimator, cloud: Cloud, whole: Measurements, layout: Layout, values: Values
) -> Measurements:
    """The footprints of the cells, whose flags it makes those of the network."""
    card, run = estimator.model.card.network, estimator.network
    assert card
    assert run
    reads_heights = card.footprint.reads_heights
    centres_mm = layout.footprint_centres_mm(values[CELLS])
    quality = values["quality"]
    cutouts = cloud.cut_circles(centres_mm, layout.radius_mm, heights=reads_heights)
    footprints = card.estimate(cutouts, run)
    # Open water returns too few points for a network, and the ground under a large building is a guess.
    is_built_or_wet = whole.flagged(Quality.WATER) | (whole.counts[:, Tally.BUILDING] > 0)
    treeless = (is_built_or_wet & (values["metrics"][:, COLUMN["GF"]] == 1)).repeat(layout.divisions**2)
    footprints.estimates[treeless] = footprints.quality[treeless] = 0
    if not reads_heights:
        # The network needs no ground, so the lack of it must not mark its values. Variables that lack it are dropped.
        values["metrics"][quality & _NO_GROUND > 0] = np.nan
        quality = quality & ~np.uint16(_NO_GROUND | _NO_DATA)
    doubts = _DOUBTS | _OF_THE_WHOLE | (Quality.EXTRAPOLATED | Quality.WATER).value
    values["quality"] = quality & doubts | _shared_flags(footprints, len(quality), doubts)
    return footprints
