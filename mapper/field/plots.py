"""Field plots: where they lie, when they were measured, and what was found."""

import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import pyproj
import shapely
from numpy.typing import NDArray

from mapper import crs
from mapper.cells.footprints import Circle, Outline, Polygon
from mapper.errors import InputError
from mapper.field.dates import DAYS_PER_YEAR, read_years
from mapper.field.table import LONGITUDES, Table, key
from mapper.field.units import LARGEST_TARGET, read_quantity
from mapper.grid import FARTHEST_M, MM_PER_M, to_mm
from mapper.storage import Location

SIZES = ("radius_m", "side_m", "area_m2")
COLUMNS = ("plot_id", "site", "x", "y", "crs", "wkt", *SIZES, "laz", "field_year", "lidar_year", "gap_days")
SMALLEST_PLOT_M2 = 4
WIDEST_PLOT_M = 1000
MOST_PREDICTORS = 500
_SUMMARIES = ("total", "totals", "grand_total", "sum", "mean", "average")


@dataclass(frozen=True)
class Plot:
    """Numbers that the table does not give are NaN."""

    id: str
    site: str
    """Blank if the table names none."""
    shape: shapely.Geometry | None
    """A polygon, or the centre of a circle or of a square with its sides along the lidar's grid."""
    radius_m: float
    side_m: float
    area_m2: float
    """Over which its trees were counted."""
    crs: str | None
    cloud: Location | None
    census_year: float
    flight_year: float
    gap_years: float
    """Between the census and the flight, where the table gives that directly."""
    where: str
    """The file, line and id, for messages."""

    def outline(self, in_crs: str) -> Outline | None:
        """The plot in a metric CRS, or None if it lies outside that CRS's domain."""
        shape = shapely.transform(self.shape, lambda xy: crs.transform(xy, self.crs or in_crs, in_crs))
        if not (np.abs(shapely.get_coordinates(shape)) < FARTHEST_M).all():
            return None
        if not isinstance(shape, shapely.Point):
            outline: Outline = Polygon(shape)
        elif math.isnan(self.side_m):
            outline = Circle(to_mm(shape.x), to_mm(shape.y), to_mm(self.radius_m))
        else:
            outline = Polygon(shape.buffer(self.side_m / 2, cap_style="square"))
        width_m = max(outline.box_mm.width, outline.box_mm.height) / MM_PER_M
        if outline.area_m2 < SMALLEST_PLOT_M2 or width_m > WIDEST_PLOT_M:
            raise InputError(
                f"{self.where} covers {outline.area_m2:.3g} m² and is {width_m:.0f} m wide; a plot must cover "
                f"{SMALLEST_PLOT_M2} m² and be at most {WIDEST_PLOT_M} m wide. Check its size, units and crs."
            )
        return outline


def read_plots(table: Table, *, outlines: bool) -> list[Plot]:
    """With `outlines`, as for cutting them from lidar, each must have an id, a place and a size."""
    if outlines:
        table.require("plot_id", "Name another with --column plot_id=NAME.")
        if not table.has("wkt"):
            for name in ("x", "y"):
                table.require(name, f"Name another with --column {name}=NAME.")
            if not any(map(table.has, SIZES)):
                table.require("radius_m", "If all the plots have one size, give it as in --fill radius_m=15.")
    ids, sites, xs, ys = plot_ids(table), _sites(table), table.numbers("x"), table.numbers("y")
    radii, sides, areas = sizes = [read_quantity(table, name) for name in SIZES]
    for name, size in zip(SIZES, sizes, strict=True):
        table.refuse(name, size, (size == 0) | (size > FARTHEST_M), "which no plot has. Correct it.")
    sides = np.where(np.isnan(radii), sides, np.nan)
    radii = np.where(np.isnan(radii), np.sqrt(areas / math.pi), radii)
    dates = read_years(table, "field_year"), read_years(table, "lidar_year")
    gaps = table.numbers("gap_days") / DAYS_PER_YEAR
    systems, wkts, clouds = _systems(table), table.values("wkt"), table.values("laz")
    plots = []
    for row, plot_id in enumerate(ids):
        where = f"{table.where(row)} (plot {plot_id})"
        shape = _shape(wkts[row], xs[row], ys[row], where)
        size_m2 = _area_m2(shape, systems[row], radii[row], sides[row])
        if outlines and (shape is None or math.isnan(size_m2)):
            raise InputError(f"{where} needs x, y and a radius_m or side_m, or an outline in wkt. Fill them in.")
        area_m2 = size_m2 if math.isnan(areas[row]) else areas[row]
        place = shape, radii[row], sides[row], area_m2, systems[row], _cloud(table.file, clouds[row])
        plots.append(Plot(plot_id, sites[row], *place, dates[0][row], dates[1][row], gaps[row], where))
    return plots


def read_target(table: Table, name: str, plots: Sequence[Plot]) -> NDArray[np.float64]:
    """NaN for blanks."""
    table.require(name)
    return read_quantity(table, name, area_m2=np.array([plot.area_m2 for plot in plots]), highest=LARGEST_TARGET)


def predictor_headings(table: Table, patterns: Sequence[str], reserved: Sequence[str]) -> list[str]:
    """The columns that the patterns name. A * or ? never takes in a `reserved` one, such as a target."""
    taken = {table.heading(name) for name in reserved}
    free = [heading for heading in table.header if heading and heading not in taken | set(map(table.heading, COLUMNS))]
    headings = []
    for pattern in patterns:
        if table.has(pattern) or not (found := [h for h in free if fnmatchcase(h.casefold(), pattern.casefold())]):
            table.require(pattern)
            found = [table.heading(pattern)]
        headings += found
    if both := taken.intersection(headings):
        raise InputError(f"--predictors cannot include {both.pop()!r}, which is a target or the split. Leave it out.")
    if len(headings := list(dict.fromkeys(headings))) > MOST_PREDICTORS:
        raise InputError(f"--predictors names {len(headings):,} columns; the limit is {MOST_PREDICTORS}. Name fewer.")
    return headings


def plot_ids(table: Table) -> list[str]:
    """In a table with none, each row's number."""
    if not table.has("plot_id"):
        return [line.rpartition(" ")[2] for line in table.lines]
    first_row: dict[str, int] = {}
    for row, plot_id in enumerate(table.texts("plot_id")):
        if not plot_id:
            raise InputError(f"{table.where(row)} has no {table.heading('plot_id')}. Give it one, or delete the row.")
        if key(plot_id) in _SUMMARIES:
            raise InputError(f"{table.where(row)}: {plot_id!r} looks like a summary and not a plot. Delete the row.")
        if first_row.setdefault(str(plot_id), row) != row:
            raise InputError(
                f"{table.where(row)} repeats the plot {plot_id!r} of {table.lines[first_row[plot_id]]}. "
                f"Make each {table.heading('plot_id')} unique."
            )
    return list(first_row)


def _sites(table: Table) -> list[str]:
    sites = [str(site) for site in table.texts("site")]
    spellings: dict[str, str] = {}
    for row, site in enumerate(sites):
        if not site and any(sites):
            raise InputError(f"{table.where(row)} has no {table.heading('site')}, though other plots do. Fill it in.")
        if (first := spellings.setdefault(site.casefold(), site)) != site:
            raise InputError(f"{table.where(row)}: the site {site!r} is also written {first!r}. Use one spelling.")
    return sites


def _systems(table: Table) -> list[str | None]:
    # Projected coordinates are often headed longitude and latitude too.
    in_degrees = key(table.heading("x")) in LONGITUDES and not (np.abs(table.numbers("x")) > 360).any()
    systems: list[str | None] = []
    for row, (text, wkt) in enumerate(zip(table.values("crs"), table.values("wkt"), strict=True)):
        is_geographic = text and crs.require(text, table.where(row)).is_geographic
        # Beside a longitude and latitude, a projected CRS is that of something else.
        if in_degrees and not (wkt or is_geographic):
            systems.append(crs.LONGITUDE_LATITUDE)
        else:
            systems.append(crs.canonical(text) if text else None)
    return systems


def _shape(wkt: str, x: float, y: float, where: str) -> shapely.Geometry | None:
    if not wkt:
        return None if math.isnan(x + y) else shapely.Point(x, y)
    shape = shapely.from_wkt(wkt, on_invalid="ignore")
    if isinstance(shape, shapely.MultiPoint) and len(shape.geoms) == 1:
        shape = shape.geoms[0]
    if not isinstance(shape, shapely.Point | shapely.Polygon | shapely.MultiPolygon) or shape.is_empty:
        raise InputError(f"{where}: {wkt[:40]!r} is not a point or a closed polygon. Write it as POLYGON ((x y, ...)).")
    if not shape.is_valid:
        raise InputError(f"{where}: its outline is not valid ({shapely.is_valid_reason(shape)}). Order its corners.")
    return shapely.force_2d(shape)


def _area_m2(shape: shapely.Geometry | None, shape_crs: str | None, radius_m: float, side_m: float) -> float:
    if shape is None or isinstance(shape, shapely.Point):
        return math.pi * radius_m**2 if math.isnan(side_m) else side_m**2
    if shape_crs is None or not crs.not_metric(crs.require(shape_crs, "")):
        return shape.area
    degrees = shapely.transform(shape.normalize(), lambda xy: crs.transform(xy, shape_crs, crs.LONGITUDE_LATITUDE))
    area_m2 = abs(pyproj.Geod(ellps="WGS84").geometry_area_perimeter(degrees)[0])
    return area_m2 if math.isfinite(area_m2) else shape.area


def _cloud(table: Location, path: str) -> Location | None:
    if not path:
        return None
    if "://" in path:
        return Location.of(path)
    return Location(table.fs, posixpath.normpath((table.parent / path.replace("\\", "/")).path)).resolve()
