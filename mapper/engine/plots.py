"""Cut placed plots out of lidar, reading each file that they touch once."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from mapper.cells.cloud import Cloud
from mapper.cells.cutouts import Cutout
from mapper.cells.footprints import halo
from mapper.cells.measurements import Measurements
from mapper.engine.cluster import core_count, start_workers, worker_count
from mapper.engine.placing import Placed
from mapper.lidar.points import Points, Region
from mapper.lidar.reader import read_points, warn_of_withheld
from mapper.progress import Listener, Stage
from mapper.settings import Heights, Settings

_WAITING_PLOTS = 64


@dataclass(frozen=True)
class Scan:
    """What one survey shows of a plot."""

    coverage: float
    """Of its outline; 0 if that holds no point."""
    top_m: float
    """The height of its highest return; NaN if unknown."""
    measured: Measurements | None
    cutout: Cutout | None
    """For a plot that was placed with a radius."""


@dataclass(frozen=True)
class Scanner:
    settings: Settings
    heights: Heights
    variables: bool
    """Whether to measure them."""
    cut_heights: bool = False
    """Whether cutouts hold heights above the ground, or z as it is."""

    def scan(
        self, placed: Sequence[Placed], workers: int | None, listener: Listener | None, title: str = "Measuring plots"
    ) -> list[Scan]:
        groups = _groups_sharing_files(placed)
        points = sum({file.fingerprint: file.points for plot in placed for file in plot.files}.values())
        stage = Stage(listener, title, points, "points")
        results: dict[int, Scan] = {}
        counts: Counter[str] = Counter()
        count = worker_count(workers, points, len(groups))
        with start_workers(count, (self, max(core_count(workers) // count, 1))) as pool:
            for some, some_counts in pool.map(_read_group, ({i: placed[i] for i in group} for group in groups)):
                results |= some
                counts += some_counts
                stage.advance(some_counts["decoded"])
        warn_of_withheld(counts["withheld"], counts["decoded"])
        return [results[i] for i in range(len(placed))]

    def extract(self, batches: Sequence[Points], placed: Placed) -> Scan:
        needs_heights = self.variables or self.cut_heights
        cloud = Cloud.prepare(
            batches, placed.box_mm, self.settings, self.heights if needs_heights else Heights.NORMALIZED
        )
        plot = cloud.inside(placed.outline)
        coverage = cloud.coverage(placed.outline) if len(plot.heights_mm) else 0.0
        measured = plot.measure_whole(placed.outline, coverage) if self.variables else None
        cutout = None
        if placed.radius_mm:
            centre_mm = np.array([[placed.circle.x_mm, placed.circle.y_mm]])
            cutout = next(cloud.cut_circles(centre_mm, placed.radius_mm, heights=self.cut_heights))
        return Scan(coverage, plot.top_m if needs_heights else math.nan, measured, cutout)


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


def _read_group(shared: tuple[Scanner, int], group: dict[int, Placed]) -> tuple[dict[int, Scan], Counter[str]]:
    """Plots that lie close chain a whole survey into one group, so cores that have no worker measure in threads."""
    scanner, threads = shared
    counts: Counter[str] = Counter()
    scans: dict[int, Future[Scan]] = {}
    running: deque[Future[Scan]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for i, batches in _points_of_plots(group, scanner.settings, scanner.heights, counts):
            scans[i] = pool.submit(scanner.extract, batches, group[i])
            running.append(scans[i])
            if len(running) > _WAITING_PLOTS:
                running.popleft().result()
    return {i: scan.result() for i, scan in scans.items()}, counts


def _points_of_plots(
    group: dict[int, Placed], settings: Settings, heights: Heights, counts: Counter[str]
) -> Iterator[tuple[int, list[Points]]]:
    """Each plot's number and the points in its halo, as soon as its last file is read."""
    users = defaultdict(list)
    for i, plot in group.items():
        for file in plot.files:
            users[file].append(i)
    regions = {i: Region(plot.box_mm, halo(settings, heights)) for i, plot in group.items()}
    files_left = {i: len(plot.files) for i, plot in group.items()}
    held: defaultdict[int, list[Points]] = defaultdict(list)
    # Along the survey, so that few plots wait for a file that is far down the list.
    for file, near in sorted(users.items(), key=lambda item: item[0].box_mm):
        for points in read_points(file.location, settings, heights, counts):
            for i in near:
                if cut := regions[i].select(points):
                    # A copy, since the cut would pin the place of a whole batch in the heap.
                    held[i].append(Points(cut.records.copy(), cut.box_mm))
        for i in near:
            files_left[i] -= 1
            if not files_left[i]:
                del regions[i]
                yield i, held.pop(i, [])
