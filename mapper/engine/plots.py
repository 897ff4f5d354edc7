"""Cut placed plots out of lidar, reading each file that they touch once, and measure them.

The cuts wait in a temporary folder, since how far to thin a plot depends on all the others.
"""

import tempfile
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mapper.cells.cloud import Cloud
from mapper.cells.cutouts import Cutout
from mapper.cells.footprints import halo
from mapper.cells.measurements import Measurements
from mapper.engine.cluster import Cluster
from mapper.engine.placing import Placed
from mapper.engine.workers import Needs, Workers, core_count, worker_count
from mapper.lidar.archive import Findings
from mapper.lidar.points import POINT, Points, Region
from mapper.lidar.reader import Seen, read_points, warn_of_withheld
from mapper.lidar.tiles import Tile
from mapper.progress import Listener, Stage
from mapper.settings import Heights, Settings

_PLOTS_A_TASK = 64


@dataclass(frozen=True)
class Scan:
    """What one survey shows of a plot."""

    top_m: float
    """The height of its highest return; NaN if unknown."""
    measured: Measurements
    cutout: Cutout | None = None
    """For a plot that was placed with a radius."""
    densest_per_m2: float = 0
    """The highest local density of pulses in and around it."""

    @property
    def coverage(self) -> float:
        """Of its outline; 0 if that holds no point."""
        return round(float(self.measured.coverage[0]), 6)  # so that a share of exactly 0.9 is not below that


@dataclass(frozen=True)
class Scanner:
    settings: Settings
    heights: Heights
    cut_heights: bool = False
    """Whether cutouts hold heights above the ground, or z as it is."""

    def region(self, placed: Placed) -> Region:
        return Region(placed.box_mm, halo(self.settings, self.heights, classifies=placed.classifies))

    @contextmanager
    def cut(self, placed: Sequence[Placed], workers: int | None, listener: Listener | None) -> Iterator[Cuts]:
        tiles = {(tile.part_key, tile.crs): tile for plot in placed for tile in plot.files}
        users: defaultdict[tuple[str, str], dict[int, Region]] = defaultdict(dict)
        for i, plot in enumerate(placed):
            for tile in plot.files:
                users[tile.part_key, tile.crs][i] = self.region(plot)
        points = sum(tile.points for tile in tiles.values())
        stage = Stage(listener, "Cutting plots", points, "points")
        count = worker_count(workers, points, len(tiles))
        counts: Counter[str] = Counter()
        with tempfile.TemporaryDirectory(prefix="mapper-") as folder, Cluster() as cluster:
            pool = cluster.enlist(count, Needs())
            cuts = Cuts(placed, pool, max(core_count(workers) // count, 1), listener)
            tasks = ((tiles[key], users.pop(key), Path(folder)) for key in list(users))
            for tile_points, files, own_counts, findings in pool.map(_cut_tile, pool.share(self), tasks):
                for i, file in files.items():
                    cuts.files[i].append(file)
                counts += own_counts
                cuts.findings.add(findings)
                stage.advance(tile_points)
            if not cuts.findings:
                warn_of_withheld(counts["withheld"], counts["decoded"])
            yield cuts

    def extract(self, placed: Placed, files: Sequence[Path]) -> Scan:
        batches = [Points(np.fromfile(file, POINT), self.region(placed).box_mm) for file in files]
        cloud = Cloud.prepare(batches, placed.box_mm, self.settings, self.heights, classifies=placed.classifies)
        measured, top_m = cloud.measure_outline(placed.outline)
        cutout = None
        if placed.radius_mm:
            centre_mm = np.array([[placed.circle.x_mm, placed.circle.y_mm]])
            cutout = next(cloud.cut_circles(centre_mm, placed.radius_mm, heights=self.cut_heights))
        return Scan(top_m, measured, cutout, cloud.densest_per_m2)


@dataclass(frozen=True)
class Cuts:
    """The points of plots. If there are findings, the plots were placed in the wrong surveys."""

    placed: Sequence[Placed]
    pool: Workers
    threads: int
    """Cores that have no worker measure in threads."""
    listener: Listener | None
    files: defaultdict[int, list[Path]] = field(default_factory=lambda: defaultdict(list))
    findings: Findings = field(default_factory=Findings)

    def measure(self, scanner: Scanner, numbers: Sequence[int]) -> dict[int, Scan]:
        stage = Stage(self.listener, "Measuring plots", len(numbers), "plots")
        groups = (numbers[first : first + _PLOTS_A_TASK] for first in range(0, len(numbers), _PLOTS_A_TASK))
        tasks = (({i: (self.placed[i], self.files[i]) for i in group}, self.threads) for group in groups)
        scans: dict[int, Scan] = {}
        for some in self.pool.map(_measure_plots, self.pool.share(scanner), tasks):
            scans |= some
            stage.advance(len(some))
        return scans


def _cut_tile(
    scanner: Scanner, task: tuple[Tile, dict[int, Region], Path]
) -> tuple[int, dict[int, Path], Counter[str], Findings]:
    tile, regions, folder = task
    seen = Seen()
    files: dict[int, Path] = {}
    for points in read_points(tile, scanner.settings, scanner.heights, seen):
        for i, region in regions.items():
            if points.box_mm.meets(region.box_mm) and (cut := region.select(points)):
                with files.setdefault(i, folder / uuid.uuid4().hex).open("ab") as stream:
                    stream.write(cut.records.view(np.uint8).data)
    return tile.points, files, seen.counts, Findings.of(tile, seen)


def _measure_plots(scanner: Scanner, task: tuple[dict[int, tuple[Placed, list[Path]]], int]) -> dict[int, Scan]:
    plots, threads = task
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(plots, pool.map(lambda plot: scanner.extract(*plot), plots.values()), strict=True))
