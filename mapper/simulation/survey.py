"""A simulated survey as its users would get it: LAZ tiles, field plots and site outlines, plus the truth."""

import io
import math
from dataclasses import dataclass

import laspy
import numpy as np
import pyproj
from numpy.typing import NDArray

from mapper.field.table import write_table
from mapper.grid import Box, Grid, to_mm
from mapper.progress import Listener, Stage
from mapper.simulation.forest import SITE_COLUMNS, SITE_ROWS, SITES, TARGETS, Forest
from mapper.simulation.scan import Scan, scan_tile
from mapper.storage import Location

CRS = "EPSG:32632"
ORIGIN_M = np.array([600_000.0, 5_400_000.0])
PLOT_RADIUS_M = 11.28  # 400 m²
TILE_M = 250
_GROUND, _VEGETATION = 2, 5
_PULSES_PER_S = 200_000


@dataclass(frozen=True)
class Truth:
    """Each target per hectare, by the cell that holds each stem."""

    grid: Grid
    cells: Box
    values: dict[str, NDArray[np.float32]]
    """(row, column), with north up."""


def site_name(site: int) -> str:
    return f"site_{site + 1}"


def write_tiles(folder: Location, forest: Forest, pulses_m2: float, seed: int, listener: Listener | None) -> int:
    """Returns the number of points."""
    corners = [(x, y) for y in range(0, int(forest.size_m[1]), TILE_M) for x in range(0, int(forest.size_m[0]), TILE_M)]
    stage = Stage(listener, "Scanning", len(corners), "tiles")
    points = 0
    for x, y in corners:
        corner_m = np.array([x, y], np.float64)
        size_m = np.minimum(TILE_M, forest.size_m - corner_m)
        scan = scan_tile(forest, corner_m, size_m, pulses_m2, np.random.default_rng([seed, x, y]))
        east, north = (ORIGIN_M + corner_m).astype(int)
        (folder / f"simulated_{east}_{north}.laz").write_bytes(_as_laz(scan))
        points += len(scan.pulse)
        stage.advance()
    return points


def _as_laz(scan: Scan) -> bytes:
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.scales, header.offsets = np.full(3, 0.01), np.r_[ORIGIN_M, 0]
    header.system_identifier, header.generating_software = "SIMULATED", "mapper simulate"
    header.add_crs(pyproj.CRS(CRS))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(scan.pulse), header=header))
    # Rounding down keeps every point inside its tile.
    las.X, las.Y, las.Z = np.floor(scan.xyz_m.T * 100).astype(np.int32)
    las.return_number, las.number_of_returns = scan.return_number, scan.returns
    las.classification = np.where(scan.is_ground, _GROUND, _VEGETATION).astype(np.uint8)
    las.gps_time = scan.pulse / _PULSES_PER_S
    stream = io.BytesIO()
    las.write(stream, do_compress=True)
    return stream.getvalue()


def _site_corners_m(forest: Forest) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The south-west corner of each site, and the size of them all."""
    size_m = np.divide(forest.size_m, (SITE_COLUMNS, SITE_ROWS))
    rows, columns = np.divmod(np.arange(SITES), SITE_COLUMNS)
    return np.column_stack([columns, rows]) * size_m, size_m


def write_plots(file: Location, forest: Forest, count: int, rng: np.random.Generator) -> None:
    """Circular plots at random, equally many in each site, with their true values."""
    corners_m, size_m = _site_corners_m(forest)
    by_x = np.argsort(forest.xy_m[:, 0])
    sorted_x_m = forest.xy_m[by_x, 0]
    rows = []
    for number in range(count):
        site = number % SITES
        centre_m = (corners_m[site] + rng.uniform(PLOT_RADIUS_M, size_m - PLOT_RADIUS_M)).round(2)
        near = by_x[slice(*sorted_x_m.searchsorted([centre_m[0] - PLOT_RADIUS_M, centre_m[0] + PLOT_RADIUS_M]))]
        trees = near[np.linalg.norm(forest.xy_m[near] - centre_m, axis=1) <= PLOT_RADIUS_M]
        values = [round(forest.amounts[t][trees].sum() * 10_000 / (math.pi * PLOT_RADIUS_M**2), 2) for t in TARGETS]
        position = (ORIGIN_M + centre_m).round(2)
        rows.append([f"sim_{number + 1:04}", site_name(site), *position, CRS, PLOT_RADIUS_M, *values])
    write_table(file, ["plot_id", "site", "x", "y", "crs", "radius_m", *TARGETS], rows)


def write_sites(file: Location, forest: Forest) -> None:
    corners_m, size_m = _site_corners_m(forest)
    ring = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]) * size_m + ORIGIN_M
    features = [
        {
            "type": "Feature",
            "properties": {"site": site_name(site)},
            "geometry": {"type": "Polygon", "coordinates": [(ring + corner_m).tolist()]},
        }
        for site, corner_m in enumerate(corners_m)
    ]
    file.write_json(
        {"type": "FeatureCollection", "crs": {"type": "name", "properties": {"name": CRS}}, "features": features}
    )


def true_values(forest: Forest, cell_m: float) -> Truth:
    """A cell on the forest's edge is per hectare of its part inside the forest."""
    grid = Grid(to_mm(cell_m))
    cells = grid.cells_touching(Box(*map(to_mm, (*ORIGIN_M, *(ORIGIN_M + forest.size_m)))))
    x_edges = (np.arange(cells.x0, cells.x1 + 1) * cell_m - ORIGIN_M[0]).clip(0, forest.size_m[0])
    y_edges = (np.arange(cells.y0, cells.y1 + 1) * cell_m - ORIGIN_M[1]).clip(0, forest.size_m[1])
    area_ha = np.outer(np.diff(y_edges), np.diff(x_edges)) / 10_000
    values = {}
    for target, amounts in forest.amounts.items():
        totals = np.histogram2d(forest.xy_m[:, 1], forest.xy_m[:, 0], (y_edges, x_edges), weights=amounts)[0]
        values[target] = (totals / area_ha)[::-1].astype(np.float32)
    return Truth(grid, cells, values)
