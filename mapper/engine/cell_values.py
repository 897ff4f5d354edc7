"""The pure function behind every task: from cells and the points in their halo to layer values."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mapper.cells.cloud import Cloud
from mapper.cells.measurements import Measurements
from mapper.engine.job import Estimator, Job
from mapper.engine.summary import FIXED_POINT
from mapper.grid import CellSet
from mapper.lidar.points import Points
from mapper.products.layers import CELLS, Values
from mapper.quality import Quality

_DOUBTS = (Quality.NO_GROUND | Quality.IMPLAUSIBLE_HEIGHT).value
_NO_DATA = Quality.NO_DATA.value


def map_cells(cells: CellSet, batches: Sequence[Points], job: Job, counts: Counter[str]) -> Values:
    """The layers of those cells that hold points. Adds what it finds to `counts`."""
    layout = job.layout
    box_mm = job.grid.box_mm(cells.box).pad(layout.margin_mm)
    cloud = Cloud.prepare(batches, box_mm, job.settings, job.heights)
    counts["duplicate"] += cells.count_inside(cloud.index.duplicates_mm, job.grid)

    indices = cells.indices()
    whole = cloud.measure_boxes(layout.cell_boxes_mm(indices))
    occupied = whole.density_per_m2 > 0
    indices, whole = indices[occupied], whole[occupied]
    own_footprint = layout.divisions == 1 and not layout.margin_mm
    footprints = whole if own_footprint else cloud.measure_boxes(layout.footprint_boxes_mm(indices))

    flags = footprints.quality.reshape(len(indices), layout.divisions**2)
    # A cell shares every doubt about its footprints' points, and has data if any footprint does.
    quality = np.bitwise_or.reduce(flags, axis=1) & _DOUBTS | np.bitwise_and.reduce(flags, axis=1) & _NO_DATA
    described = footprints if layout.margin_mm else whole
    values: Values = {
        CELLS: indices,
        "metrics": described.variables,
        "coverage": whole.coverage,
        "point_density": whole.density_per_m2,
        "quality": quality | described.quality & Quality.PARTIAL_COVERAGE.value,
    }
    if job.estimator:
        _estimate(job.estimator, job.grid.centres_m(indices), footprints, values, counts)
    counts["cells"] += len(indices)
    counts["scanned_cells"] += _fixed_sum(whole.coverage)
    for flag in Quality:
        counts[f"flag:{flag.label}"] += int(np.count_nonzero(values["quality"] & flag.value))
    return values


def _estimate(
    estimator: Estimator, centres_m: NDArray[np.float64], footprints: Measurements, values: Values, counts: Counter[str]
) -> None:
    sites, given = estimator.sites.assign(centres_m)
    if estimator.sites.given_names:
        values["site"] = given
    counts["site:given"] += int(np.count_nonzero(given))
    counts["site:near_plots"] += int(np.count_nonzero((given == 0) & (sites >= 0)))
    counts["site:population"] += int(np.count_nonzero(sites < 0))
    for target, prediction in estimator.model.predict(footprints, sites, estimator.seed).items():
        values.update(prediction.layers(target))
        values["quality"] = values["quality"] | prediction.extrapolated * np.uint16(Quality.EXTRAPOLATED)
        weights = values["coverage"] * ~np.isnan(prediction.mean)
        counts[f"sum:{target}"] += _fixed_sum(np.nan_to_num(prediction.mean) * weights)
        counts[f"weight:{target}"] += _fixed_sum(weights)


def _fixed_sum(values: NDArray[np.float32]) -> int:
    """In integers, so that a total does not depend on how cells were shared between tasks."""
    return int(np.rint(values.astype(np.float64) * FIXED_POINT).astype(np.int64).sum())
