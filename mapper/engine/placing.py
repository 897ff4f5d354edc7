"""Find where field plots lie in the lidar, and which files they need."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from numpy.typing import NDArray

from mapper import crs
from mapper.cells.footprints import Circle, Outline, halo
from mapper.errors import InputError, listing
from mapper.field.plots import Plot
from mapper.grid import MM_PER_M, to_mm
from mapper.lidar.catalog import LidarFile, describe, group_by_crs, metric_crs, read_catalog
from mapper.settings import Heights, Settings
from mapper.storage import PathLike

_SCATTERED_FILES = 40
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

    @property
    def lonlat(self) -> NDArray[np.float64]:
        return crs.transform(self.centre_m, self.crs, crs.LONGITUDE_LATITUDE)[0]


def place_plots(
    plots: Sequence[Plot],
    lidar: Sequence[PathLike],
    source_crs: str | None,
    settings: Settings,
    heights: Heights,
    *,
    circles: bool = False,
    radius_m: float | None = None,
) -> list[Placed]:
    """Find each plot's files: the one that its row names, or those of `lidar` near it.

    With `circles`, as for a network, each plot becomes one around its centre, by default of the median area.
    """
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
    if circles:
        radius_mm = to_mm(radius_m or round(math.sqrt(median_area_m2(placed) / math.pi), 2))
        for i, (plot, before) in enumerate(zip(plots, placed, strict=True)):
            x_mm, y_mm = map(to_mm, before.centre_m[0])
            circle = Circle(x_mm, y_mm, radius_mm)
            placed[i] = (
                archive.around(circle, before.crs) if archive and not plot.cloud else replace(before, outline=circle)
            )
    return placed


def scatter_circles(files: Sequence[LidarFile], radius_m: float, count: int, rng: np.random.Generator) -> list[Placed]:
    """Circles at random inside the bounds of a few random files, since each file must be decoded whole."""
    radius_mm = to_mm(radius_m)
    placed: list[Placed] = []
    for number in rng.permutation(len(files)).tolist():
        box = files[number].box_mm
        # No more than would fit side by side four times over, and from some tens of files if there are that many.
        share = min(-(-box.area // radius_mm**2), -(-count // min(len(files), _SCATTERED_FILES)), count - len(placed))
        inset = np.minimum(radius_mm, np.array([box.width, box.height]) // 2)
        low, high = np.add(box[:2], inset), np.subtract(box[2:], inset)
        centres = rng.integers(low, high, (share, 2), endpoint=True).tolist()
        placed += [Placed(Circle(x, y, radius_mm), "", (files[number],)) for x, y in centres]
    return placed


def median_area_m2(placed: Sequence[Placed]) -> float:
    return float(np.median([plot.outline.area_m2 for plot in placed]))


def _in_own_cloud(plot: Plot, file: LidarFile, assumed: str | None) -> Placed:
    cloud_crs = file.crs or assumed or (plot.crs and metric_crs(plot.crs, f"{plot.where}: its crs"))
    if not cloud_crs:
        raise InputError(f"{plot.where}: neither it nor {file.location} has a CRS. Add a column crs, or --source-crs.")
    if (outline := plot.outline(cloud_crs)) is None:
        raise no_points(plot)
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

    def around(self, outline: Outline, files_crs: str) -> Placed:
        near = sorted(self._trees[files_crs].query(shapely.box(*outline.box_mm.pad(self._reach_mm))))
        return Placed(outline, files_crs, tuple(self._groups[files_crs][i] for i in near))

    def place(self, plot: Plot) -> Placed:
        found = []
        for files_crs, tree in self._trees.items():
            outline = plot.outline(files_crs)
            if outline and len(tree.query(shapely.box(*outline.box_mm))):
                found.append(self.around(outline, files_crs))
        if len(found) > 1:
            names = listing(placed.files[0].location for placed in found)
            raise InputError(f"{plot.where} lies in files with different CRSs: {names}. Give only one survey for it.")
        if not found:
            raise no_points(plot)
        return found[0]


def no_points(plot: Plot) -> InputError:
    return InputError(
        f"{plot.where} holds no lidar points. Check its x, y and crs, which may be swapped or wrong, or remove the row."
    )
