"""Cut field plots out of lidar and measure them, reading each file that they touch once."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from mapper import crs
from mapper.cells.cloud import Cloud
from mapper.cells.footprints import Outline, halo
from mapper.cells.measurements import Measurements
from mapper.engine.cluster import start_workers, worker_count
from mapper.errors import InputError, listing
from mapper.field.plots import Plot
from mapper.grid import MM_PER_M
from mapper.lidar.catalog import LidarFile, describe, group_by_crs, metric_crs, read_catalog
from mapper.lidar.points import Points, Region
from mapper.lidar.reader import read_points, warn_of_withheld
from mapper.progress import Listener, Stage
from mapper.quality import FULL_COVERAGE, HEIGHT_ADVICE, TALLEST_CANOPY_M, Quality
from mapper.settings import Heights, Settings
from mapper.storage import PathLike

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placed:
    """A plot in the CRS of its lidar."""

    outline: Outline
    crs: str
    files: tuple[LidarFile, ...]

    @property
    def centre_m(self) -> NDArray[np.float64]:
        box = self.outline.box_mm
        return np.array([[box.x0 + box.x1, box.y0 + box.y1]]) / (2 * MM_PER_M)


def place_plots(
    plots: Sequence[Plot], lidar: Sequence[PathLike], source_crs: str | None, settings: Settings, heights: Heights
) -> list[Placed]:
    """Find each plot's files: the one that its row names, or those of `lidar` near it."""
    assumed = metric_crs(source_crs, "--source-crs") if source_crs else None
    uncut = [plot for plot in plots if not plot.cloud]
    if uncut and not lidar:
        raise InputError(f"{uncut[0].where} has no lidar. Give --lidar, or a path in the column laz.")
    if lidar and len(uncut) < len(plots):
        _log.warning(
            f"{len(plots) - len(uncut)} plots use the files in their column laz, not --lidar. "
            "To ignore that column, add --column laz=."
        )
    archive = _Archive(uncut, lidar, assumed, settings, heights) if uncut else None
    clouds: dict[str, LidarFile] = {}
    placed = []
    for plot in plots:
        if plot.cloud:
            if str(plot.cloud) not in clouds:
                if not plot.cloud.exists():
                    raise InputError(f"{plot.where}: {plot.cloud} does not exist. Paths start at the table's folder.")
                clouds[str(plot.cloud)] = describe(plot.cloud, settings, heights)
            placed.append(_in_own_cloud(plot, clouds[str(plot.cloud)], assumed))
        elif archive:
            placed.append(archive.place(plot))
    return placed


def _in_own_cloud(plot: Plot, file: LidarFile, assumed: str | None) -> Placed:
    cloud_crs = file.crs or assumed or (plot.crs and metric_crs(plot.crs, f"{plot.where}: its crs"))
    if not cloud_crs:
        raise InputError(f"{plot.where}: neither it nor {file.location} has a CRS. Add a column crs, or --source-crs.")
    if (outline := plot.outline(cloud_crs)) is None:
        raise _no_points(plot)
    return Placed(outline, cloud_crs, (file,))


class _Archive:
    def __init__(
        self,
        plots: Sequence[Plot],
        lidar: Sequence[PathLike],
        assumed: str | None,
        settings: Settings,
        heights: Heights,
    ) -> None:
        files = read_catalog(lidar, settings, heights)
        plot_systems = {plot.crs for plot in plots}
        if (
            not assumed
            and len(plot_systems) == 1
            and plots[0].crs
            and not crs.not_metric(crs.require(plots[0].crs, ""))
        ):
            assumed = plots[0].crs
        self._groups = group_by_crs(files, assumed)
        self._trees = {
            key: shapely.STRtree([shapely.box(*f.box_mm) for f in group]) for key, group in self._groups.items()
        }
        self._reach_mm = halo(settings, heights).widest_mm

    def place(self, plot: Plot) -> Placed:
        found = []
        for files_crs, tree in self._trees.items():
            outline = plot.outline(files_crs)
            if outline and len(tree.query(shapely.box(*outline.box_mm))):
                near = sorted(tree.query(shapely.box(*outline.box_mm.pad(self._reach_mm))))
                found.append(Placed(outline, files_crs, tuple(self._groups[files_crs][i] for i in near)))
        if len(found) > 1:
            names = listing(placed.files[0].location for placed in found)
            raise InputError(f"{plot.where} lies in files with different CRSs: {names}. Give only one survey for it.")
        if not found:
            raise _no_points(plot)
        return found[0]


def _no_points(plot: Plot) -> InputError:
    return InputError(
        f"{plot.where} holds no lidar points. Check its x, y and crs, which may be swapped or wrong, or remove the row."
    )


def measure_plots(
    plots: Sequence[Plot],
    placed: Sequence[Placed],
    settings: Settings,
    heights: Heights,
    *,
    workers: int | None,
    listener: Listener | None,
) -> Measurements:
    groups = _groups_sharing_files(placed)
    points = sum({file.fingerprint: file.points for plot in placed for file in plot.files}.values())
    stage = Stage(listener, "Measuring plots", points, "points")
    measured: dict[int, Measurements] = {}
    counts: Counter[str] = Counter()
    with start_workers(worker_count(workers, points, len(groups)), (settings, heights)) as pool:
        for some, some_counts in pool.map(_measure_group, ({i: placed[i] for i in group} for group in groups)):
            measured |= some
            counts += some_counts
            stage.advance(some_counts["decoded"])
    result = Measurements.join([measured[i] for i in range(len(plots))])
    _check(plots, result, settings)
    warn_of_withheld(counts["withheld"], counts["decoded"])
    return result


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


def _measure_group(
    shared: tuple[Settings, Heights], group: dict[int, Placed]
) -> tuple[dict[int, Measurements], Counter[str]]:
    settings, heights = shared
    users = defaultdict(list)
    for i, plot in group.items():
        for file in plot.files:
            users[file].append(i)
    regions = {i: Region(plot.outline.box_mm, halo(settings, heights)) for i, plot in group.items()}
    files_left = {i: len(plot.files) for i, plot in group.items()}
    held: defaultdict[int, list[Points]] = defaultdict(list)
    measured = {}
    counts: Counter[str] = Counter()
    for file, near in users.items():
        for points in read_points(file.location, settings, heights, counts):
            for i in near:
                if cut := regions[i].select(points):
                    held[i].append(cut)
        for i in near:
            files_left[i] -= 1
            if not files_left[i]:
                outline = group[i].outline
                measured[i] = Cloud.prepare(held.pop(i, []), outline.box_mm, settings, heights).measure_outline(outline)
    return measured, counts


def _check(plots: Sequence[Plot], measured: Measurements, settings: Settings) -> None:
    for i in np.flatnonzero(measured.flagged(Quality.NO_DATA))[:1]:
        if not measured.density_per_m2[i]:
            raise _no_points(plots[i])
        if measured.flagged(Quality.IMPLAUSIBLE_HEIGHT)[i]:
            raise InputError(f"{plots[i].where} has a canopy over {TALLEST_CANOPY_M:g} m high. {HEIGHT_ADVICE}")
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
