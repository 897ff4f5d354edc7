"""The pure function behind every task: from cells and the points in their halo to layer values."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mapper.cells.cloud import Cloud
from mapper.cells.footprints import Layout
from mapper.cells.measurements import Measurements
from mapper.engine.job import Estimator, Job
from mapper.engine.summary import FIXED_POINT
from mapper.grid import CellSet
from mapper.lidar.points import Points
from mapper.products.layers import CELLS, Values
from mapper.quality import Quality

_DOUBTS = (Quality.NO_GROUND | Quality.IMPLAUSIBLE_HEIGHT).value
_NO_DATA, _NO_GROUND, _PARTIAL = Quality.NO_DATA.value, Quality.NO_GROUND.value, Quality.PARTIAL_COVERAGE.value


def map_cells(cells: CellSet, batches: Sequence[Points], job: Job, counts: Counter[str]) -> Values:
    """The layers of those cells that hold points. Adds what it finds to `counts`."""
    layout, estimator = job.layout, job.estimator
    box_mm = job.grid.box_mm(cells.box).pad(layout.reach_mm)
    cloud = Cloud.prepare(batches, box_mm, job.settings, job.heights)
    counts["duplicate"] += cells.count_inside(cloud.index.duplicates_mm, job.grid)

    indices = cells.indices()
    whole = cloud.measure_boxes(layout.cell_boxes_mm(indices))
    occupied = whole.density_per_m2 > 0
    indices, whole = indices[occupied], whole[occupied]
    network = estimator.model.card.network if estimator else None
    own_footprint = not layout.margin_mm and (layout.divisions == 1 or network)
    squares = whole if own_footprint else cloud.measure_boxes(layout.footprint_boxes_mm(indices))
    described = squares if layout.margin_mm else whole
    values: Values = {
        CELLS: indices,
        "metrics": described.variables,
        "coverage": whole.coverage,
        "point_density": whole.density_per_m2,
        "quality": _shared_flags(squares, len(indices), _DOUBTS) | described.quality & _PARTIAL,
    }
    if estimator:
        centres_m = job.grid.centres_m(indices)
        wanted = estimator.mask.holds(centres_m) if estimator.mask else np.ones(len(indices), np.bool_)
        if network:
            footprints = _run_network(estimator, network.footprint.reads_heights, cloud, layout, wanted, values)
        else:
            footprints = squares[wanted.repeat(layout.divisions**2)]
        _estimate(estimator, centres_m, wanted, footprints, values, counts)
    counts["cells"] += len(indices)
    counts["scanned_cells"] += _fixed_sum(whole.coverage)
    for flag in Quality:
        counts[f"flag:{flag.label}"] += int(np.count_nonzero(values["quality"] & flag.value))
    return values


def _shared_flags(footprints: Measurements, cells: int, doubts: int) -> NDArray[np.uint16]:
    """A cell shares these doubts about any of its footprints, and has data if any footprint does."""
    flags = footprints.quality.reshape(cells, len(footprints.quality) // max(cells, 1))
    return np.bitwise_or.reduce(flags, axis=1) & doubts | np.bitwise_and.reduce(flags, axis=1) & _NO_DATA


def _run_network(
    estimator: Estimator, reads_heights: bool, cloud: Cloud, layout: Layout, wanted: NDArray[np.bool_], values: Values
) -> Measurements:
    """The footprints of the wanted cells, whose flags it makes those of the network."""
    centres_mm = layout.footprint_centres_mm(values[CELLS][wanted])
    footprints = estimator.network(cloud.cut_circles(centres_mm, layout.radius_mm, heights=reads_heights))
    quality = values["quality"]
    if not reads_heights:
        # The network needs no ground, so the lack of it must not mark its values. Variables that lack it are dropped.
        values["metrics"][quality & _NO_GROUND > 0] = np.nan
        quality = quality & ~np.uint16(_NO_GROUND | _NO_DATA)
    doubts = _DOUBTS | _PARTIAL | Quality.EXTRAPOLATED.value
    quality[wanted] = quality[wanted] & doubts | _shared_flags(footprints, int(wanted.sum()), doubts)
    values["quality"] = quality
    return footprints


def _estimate(
    estimator: Estimator,
    centres_m: NDArray[np.float64],
    wanted: NDArray[np.bool_],
    footprints: Measurements,
    values: Values,
    counts: Counter[str],
) -> None:
    sites, given = estimator.sites.assign(centres_m)
    if estimator.sites.given_names:
        values["site"] = given
    sites, given = sites[wanted], given[wanted]
    own = (given == 0) & (sites >= 0) & estimator.model.has_site_effects
    counts["site:given"] += int(np.count_nonzero(given))
    counts["site:near_plots"] += int(np.count_nonzero(own))
    counts["site:population"] += int(np.count_nonzero((given == 0) & ~own))
    values["quality"][~wanted] |= Quality.MASKED.value
    for target, prediction in estimator.model.predict(footprints, sites, estimator.seed).items():
        for name, layer in prediction.layers(target).items():
            values[name] = np.full((len(wanted), *layer.shape[1:]), np.nan, layer.dtype)
            values[name][wanted] = layer
        values["quality"][wanted] |= prediction.extrapolated * np.uint16(Quality.EXTRAPOLATED)
        weights = values["coverage"][wanted] * ~np.isnan(prediction.mean)
        counts[f"sum:{target}"] += _fixed_sum(np.nan_to_num(prediction.mean) * weights)
        counts[f"weight:{target}"] += _fixed_sum(weights)


def _fixed_sum(values: NDArray[np.float32]) -> int:
    """In integers, so that a total does not depend on how cells were shared between tasks."""
    return int(np.rint(values.astype(np.float64) * FIXED_POINT).astype(np.int64).sum())
