"""Field plots: where they lie, and what was measured on them."""

import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from mapper import crs
from mapper.cells.footprints import Circle, Outline, Polygon
from mapper.errors import InputError, choices
from mapper.field.table import Table, read_table
from mapper.grid import FARTHEST_M, MM_PER_M, to_mm
from mapper.storage import Location

COLUMNS = ("plot_id", "site", "x", "y", "crs", "radius_m", "wkt", "laz")
SMALLEST_PLOT_M2 = 4
WIDEST_PLOT_M = 1000
# Products store draws as float16, whose largest value is 65,504.
LARGEST_TARGET = 30_000


@dataclass(frozen=True)
class Plot:
    id: str
    site: str
    """Blank if the table names none."""
    shape: shapely.Geometry
    """A polygon, or the centre of a circle."""
    radius_m: float
    crs: str | None
    cloud: Location | None
    where: str
    """The file, line and id, for messages."""

    def outline(self, in_crs: str) -> Outline | None:
        """The plot in a metric CRS, or None if it lies outside that CRS's domain."""
        shape = shapely.transform(self.shape, lambda xy: crs.transform(xy, self.crs or in_crs, in_crs))
        if not (np.abs(shapely.get_coordinates(shape)) < FARTHEST_M).all():
            return None
        is_circle = isinstance(shape, shapely.Point)
        outline = Circle(to_mm(shape.x), to_mm(shape.y), to_mm(self.radius_m)) if is_circle else Polygon(shape)
        width_m = max(outline.box_mm.width, outline.box_mm.height) / MM_PER_M
        if outline.area_m2 < SMALLEST_PLOT_M2 or width_m > WIDEST_PLOT_M:
            raise InputError(
                f"{self.where} covers {outline.area_m2:.3g} m² and is {width_m:.0f} m wide; a plot must cover "
                f"{SMALLEST_PLOT_M2} m² and be at most {WIDEST_PLOT_M} m wide. Check its size, units and crs."
            )
        return outline


def read_plots(
    file: Location, targets: Mapping[str, str], renamed: Mapping[str, str]
) -> tuple[list[Plot], dict[str, NDArray[np.float64]]]:
    """The plots, and each target's values with NaN for blanks.

    `targets` and `renamed` map our names to the table's. Renaming a column to nothing ignores it.
    """
    for name in renamed:
        if name not in COLUMNS:
            raise InputError(f"--column cannot set {name!r}. {choices(name, COLUMNS)}")
    names = {name: name for name in COLUMNS} | dict(renamed)
    table = read_table(file, names["plot_id"])
    required = [*filter(None, renamed.values()), *targets.values()]
    if not table.has(names["wkt"]):
        required += [names["x"], names["y"], names["radius_m"]]
    for column in required:
        table.texts(column)

    ids, sites = _ids(table, names["plot_id"]), _sites(table, names["site"])
    xs, ys, radii = (table.numbers(names[name]) for name in ("x", "y", "radius_m"))
    systems, outlines, clouds = (table.optional_texts(names[name]) for name in ("crs", "wkt", "laz"))
    plots = []
    for row, plot_id in enumerate(ids):
        where = f"{table.where(row)} (plot {plot_id})"
        shape = _polygon(outlines[row], where) if outlines[row] else _centre(xs[row], ys[row], radii[row], where)
        if systems[row]:
            crs.require(systems[row], where)
        plot_crs = crs.canonical(systems[row]) if systems[row] else None
        plots.append(Plot(plot_id, sites[row], shape, radii[row], plot_crs, _cloud(file, clouds[row]), where))
    return plots, {name: _target_values(table, column) for name, column in targets.items()}


def _ids(table: Table, column: str) -> list[str]:
    first_row: dict[str, int] = {}
    for row, plot_id in enumerate(table.texts(column)):
        if not plot_id:
            raise InputError(f"{table.where(row)} has no {column}. Give it one, or delete the row.")
        if first_row.setdefault(plot_id, row) != row:
            earlier = table.lines[first_row[plot_id]]
            raise InputError(f"{table.where(row)} repeats the plot {plot_id!r} of line {earlier}. Make ids unique.")
    return list(first_row)


def _sites(table: Table, column: str) -> list[str]:
    sites = table.texts(column) if table.has(column) else [""] * len(table.rows)
    spellings: dict[str, str] = {}
    for row, site in enumerate(sites):
        if not site and any(sites):
            raise InputError(f"{table.where(row)} has no {column}, though other plots do. Fill it in.")
        if (first := spellings.setdefault(site.casefold(), site)) != site:
            raise InputError(f"{table.where(row)}: the site {site!r} is also written {first!r}. Use one spelling.")
    return sites


def _centre(x: float, y: float, radius_m: float, where: str) -> shapely.Point:
    if math.isnan(x + y) or not 0 < radius_m < FARTHEST_M:
        raise InputError(f"{where} needs x, y and a radius_m above 0, or an outline in wkt. Fill them in.")
    return shapely.Point(x, y)


def _polygon(wkt: str, where: str) -> shapely.Geometry:
    shape = shapely.from_wkt(wkt, on_invalid="ignore")
    if not isinstance(shape, shapely.Polygon | shapely.MultiPolygon) or shape.is_empty:
        raise InputError(f"{where}: wkt {wkt[:40]!r} is not a closed polygon. Write it as POLYGON ((x y, ...)).")
    if not shape.is_valid:
        raise InputError(f"{where}: its outline is not valid ({shapely.is_valid_reason(shape)}). Order its corners.")
    return shapely.force_2d(shape)


def _cloud(table: Location, path: str) -> Location | None:
    if not path:
        return None
    if "://" in path:
        return Location.of(path)
    return Location(table.fs, posixpath.normpath((table.parent / path.replace("\\", "/")).path)).resolve()


def _target_values(table: Table, column: str) -> NDArray[np.float64]:
    values = np.array(table.numbers(column))
    for row in np.flatnonzero((values < 0) | (values > LARGEST_TARGET))[:1]:
        raise InputError(
            f"{table.where(row)}: {column} is {values[row]:g}, outside 0 to {LARGEST_TARGET:,}. "
            "Leave a missing value blank, and give large quantities in larger units, such as Mg/ha."
        )
    return values
