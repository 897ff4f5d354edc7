"""Cut placed plots out of lidar, reading each file that they touch once."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from mapper.cells.cloud import Cloud
from mapper.cells.cutouts import Cutout
from mapper.cells.footprints import Circle, Outline, halo
from mapper.cells.measurements import Measurements
from mapper.engine.cluster import start_workers, worker_count
from mapper.engine.placing import Placed, no_points
from mapper.errors import InputError, listing
from mapper.field.plots import Plot
from mapper.lidar.points import Points, Region
from mapper.lidar.reader import read_points, warn_of_withheld
from mapper.progress import Listener, Stage
from mapper.quality import FULL_COVERAGE, HEIGHT_ADVICE, TALLEST_CANOPY_M, Quality
from mapper.settings import Heights, Settings

T = TypeVar("T")
Extract = Callable[[Sequence[Points], Outline, Settings, Heights], T]
_log = logging.getLogger(__name__)


def measure_plots(
    plots: Sequence[Plot],
    placed: Sequence[Placed],
    settings: Settings,
    heights: Heights,
    *,
    workers: int | None,
    listener: Listener | None,
) -> Measurements:
    measured = Measurements.join(_each_plot(_measure, placed, settings, heights, workers, listener, "Measuring plots"))
    check_plots(plots, measured, settings)
    return measured


def cut_plots(
    placed: Sequence[Placed],
    settings: Settings,
    heights: Heights,
    *,
    as_heights: bool,
    workers: int | None,
    listener: Listener | None,
    title: str = "Cutting plots",
) -> list[Cutout]:
    """The points of plots that were placed as circles, with their heights or with z as it is."""
    return _each_plot(partial(_cut, as_heights=as_heights), placed, settings, heights, workers, listener, title)


def _measure(batches: Sequence[Points], outline: Outline, settings: Settings, heights: Heights) -> Measurements:
    return Cloud.prepare(batches, outline.box_mm, settings, heights).measure_outline(outline)


def _cut(
    batches: Sequence[Points], circle: Outline, settings: Settings, heights: Heights, *, as_heights: bool
) -> Cutout:
    assert isinstance(circle, Circle)
    cloud = Cloud.prepare(batches, circle.box_mm, settings, heights if as_heights else Heights.NORMALIZED)
    return next(cloud.cut_circles(np.array([[circle.x_mm, circle.y_mm]]), circle.radius_mm, heights=True))


def _each_plot(
    extract: Extract[T],
    placed: Sequence[Placed],
    settings: Settings,
    heights: Heights,
    workers: int | None,
    listener: Listener | None,
    title: str,
) -> list[T]:
    groups = _groups_sharing_files(placed)
    points = sum({file.fingerprint: file.points for plot in placed for file in plot.files}.values())
    stage = Stage(listener, title, points, "points")
    results: dict[int, T] = {}
    counts: Counter[str] = Counter()
    with start_workers(worker_count(workers, points, len(groups)), (extract, settings, heights)) as pool:
        for some, some_counts in pool.map(_read_group, ({i: placed[i] for i in group} for group in groups)):
            results |= some
            counts += some_counts
            stage.advance(some_counts["decoded"])
    warn_of_withheld(counts["withheld"], counts["decoded"])
    return [results[i] for i in range(len(placed))]


def _groups_sharing_files(placed: Sequence[Placed]) -> list[list[int]]:
    """Connected groups of plots, such that no file is needed by two groups."""
    users = defaultdict(list)
    for i, plot in enumerate(placed):
        for file in plot.files:
            users[file.fingerprint].append(i)
    groups, seen = [], set()
    for first in range(len(placed)):
        if first not in seen:
            group = [first]
            seen.add(first)
            for member in group:
                for file in placed[member].files:
                    others = [i for i in users.pop(file.fingerprint, ()) if i not in seen]
                    seen.update(others)
                    group += others
            groups.append(group)
    return groups


def _read_group(
    shared: tuple[Extract[T], Settings, Heights], group: dict[int, Placed]
) -> tuple[dict[int, T], Counter[str]]:
    extract, settings, heights = shared
    users = defaultdict(list)
    for i, plot in group.items():
        for file in plot.files:
            users[file].append(i)
    regions = {i: Region(plot.outline.box_mm, halo(settings, heights)) for i, plot in group.items()}
    files_left = {i: len(plot.files) for i, plot in group.items()}
    held: defaultdict[int, list[Points]] = defaultdict(list)
    results = {}
    counts: Counter[str] = Counter()
    for file, near in users.items():
        for points in read_points(file.location, settings, heights, counts):
            for i in near:
                if cut := regions[i].select(points):
                    held[i].append(cut)
        for i in near:
            files_left[i] -= 1
            if not files_left[i]:
                results[i] = extract(held.pop(i, []), group[i].outline, settings, heights)
    return results, counts


def check_plots(plots: Sequence[Plot], measured: Measurements, settings: Settings) -> None:
    """Refuse a plot with no data, and warn of doubtful ones."""
    for i in np.flatnonzero(measured.flagged(Quality.NO_DATA))[:1]:
        if not (measured.density_per_m2[i] or measured.flagged(Quality.NO_GROUND)[i]):
            raise no_points(plots[i])
        if measured.flagged(Quality.IMPLAUSIBLE_HEIGHT)[i]:
            raise InputError(f"{plots[i].where} has a canopy over {TALLEST_CANOPY_M:g} m high. {HEIGHT_ADVICE}")
        if not measured.flagged(Quality.NO_GROUND)[i]:
            raise InputError(f"{plots[i].where} holds too few lidar points for the network. Remove the row.")
        raise InputError(
            f"{plots[i].where} has no ground point (class {listing(settings.ground_classes)}) within "
            f"{settings.ground_reach_m:g} m. Classify the ground or, if z holds heights, add --heights normalized."
        )
    doubts = {
        Quality.PARTIAL_COVERAGE: f"are under {FULL_COVERAGE:.0%} scanned",
        Quality.NO_GROUND: "have points too far from any ground point to get a height",
        Quality.IMPLAUSIBLE_HEIGHT: f"have points over {TALLEST_CANOPY_M:g} m high",
    }
    for flag, doubt in doubts.items():
        if ids := [plots[i].id for i in np.flatnonzero(measured.flagged(flag)).tolist()]:
            _log.warning(f"{len(ids)} plots {doubt}, and are used as they are: {listing(ids, most=10)}.")
