"""Lay a user's polygons or raster over a map's grid. A cell takes what lies at its centre."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import rasterio
import rasterio.features
import rasterio.warp
import shapely
from numpy.typing import NDArray

from mapper import crs
from mapper.cells.regions import Regions
from mapper.errors import InputError, listing
from mapper.field.areas import overlap, read_polygons
from mapper.grid import MM_PER_M, Box, Grid, to_mm
from mapper.storage import Location, PathLike, digest

_RASTERS = (".tif", ".tiff", ".vrt", ".img", ".asc", ".jp2")
MOST_LABELS = 60_000


@dataclass(frozen=True)
class Overlay:
    grid: Grid
    crs: str

    @staticmethod
    def is_raster(source: PathLike) -> bool:
        return Location.of(source).suffix in _RASTERS

    def mask(self, source: PathLike, values: Sequence[float]) -> Regions:
        """`values` are those of a raster that count as inside."""
        if not self.is_raster(source):
            if values:
                raise InputError("--mask-values is for a raster. Leave it out, or give --mask a GeoTIFF file.")
            shapes = read_polygons(source, self.crs).shapes
            return self._of_polygons(("mask",), shapes, np.ones(len(shapes), np.int64))
        seen: set[float] = set()

        def label(value: float) -> int:
            if value and not values:
                seen.add(value)
            if len(seen) > 1:
                raise InputError(
                    f"{Location.of(source)} holds several classes, such as {listing(f'{v:g}' for v in sorted(seen))}. "
                    f"Say which are inside the mask, as in --mask-values {max(seen):g}."
                )
            return value in values if values else value != 0

        return self._of_raster(source, ("mask",), label, sorted(values))

    def polygon_classes(self, source: PathLike, field: str) -> Regions:
        polygons = read_polygons(source, self.crs)
        areas = dict(sorted(polygons.joined(polygons.names(field)).items()))
        if len(areas) > MOST_LABELS:
            raise InputError(f"{polygons.file} has {len(areas):,} values of {field}; the limit is {MOST_LABELS:,}.")
        if pair := overlap(areas):
            raise InputError(f"{pair[0]!r} and {pair[1]!r} overlap in {polygons.file}. Trim one of them.")
        return self._of_polygons(tuple(areas), np.array(list(areas.values())), np.arange(len(areas)) + 1)

    def raster_classes(
        self, source: PathLike, names: Sequence[str], legend: Mapping[str, str], unknown: Callable[[str], int]
    ) -> Regions:
        """A value's name is in the `legend`, or else is its digits. `unknown` labels other names than these."""
        labels = {name: position for position, name in enumerate(names, 1)}

        def label(value: float) -> int:
            name = legend.get(f"{value:.15g}", f"{value:.15g}")
            return labels.get(name) or (unknown(name) if name != "0" else 0)

        return self._of_raster(source, tuple(names), label, dict(legend))

    def _transform(self, cells: Box) -> rasterio.Affine:
        box_mm, cell_m = self.grid.box_mm(cells), self.grid.cell_mm / MM_PER_M
        return rasterio.Affine(cell_m, 0, box_mm.x0 / MM_PER_M, 0, -cell_m, box_mm.y1 / MM_PER_M)

    def _of_polygons(self, names: tuple[str, ...], shapes: NDArray[np.object_], labels: NDArray[np.int64]) -> Regions:
        parts, owners = shapely.get_parts(shapes, return_index=True)
        tree = shapely.STRtree(parts)

        def paint(cells: Box) -> NDArray[np.uint16]:
            box_m = np.divide(self.grid.box_mm(cells.pad(1)), MM_PER_M)
            near = np.sort(tree.query(shapely.box(*box_m)))
            cut = zip(shapely.clip_by_rect(parts[near], *box_m), labels[owners[near]].tolist(), strict=True)
            painted = np.zeros((cells.height, cells.width), np.uint16)
            if found := [(shape, label) for shape, label in cut if shape.area]:
                rasterio.features.rasterize(found, out=painted, transform=self._transform(cells))
            return painted[::-1]

        outlines = hashlib.sha256(b"".join(shapely.to_wkb(shapes))).hexdigest()
        return Regions(names, digest(names, outlines), paint)

    def _of_raster(
        self, source: PathLike, names: tuple[str, ...], label: Callable[[float], int], options: object
    ) -> Regions:
        file = Location.of(source)
        with open_raster(file) as raster:
            if raster.count > 1:
                raise InputError(f"{file} has {raster.count} bands. Keep one, as with `gdal_translate -b 1`.")
            place = raster.crs.to_wkt(), raster.transform.to_gdal(), raster.nodata

        def paint(cells: Box) -> NDArray[np.uint16]:
            values = np.full((cells.height, cells.width), np.nan)
            with open_raster(file) as raster:
                target = {"dst_transform": self._transform(cells), "dst_crs": self.crs, "dst_nodata": np.nan}
                rasterio.warp.reproject(rasterio.band(raster, 1), values, **target)
            distinct, inverse = np.unique(values[::-1], return_inverse=True)
            return np.array([value == value and label(value) for value in distinct.tolist()], np.uint16)[inverse]

        return Regions(names, digest(names, file.sha256(), place, options), paint)


@contextmanager
def open_raster(file: Location) -> Iterator[rasterio.DatasetReader]:
    try:
        with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
            raster = rasterio.open(file.path, opener=None if file.is_local else file.fs)
        with raster:
            if not raster.crs or raster.transform.is_identity:
                raise InputError(f"{file} has no CRS or no position. Assign them, for example with `gdal_edit`.")
            yield raster
    except rasterio.errors.RasterioError as error:
        raise InputError(f"Cannot read {file} as a raster. Check the path, or save it as GeoTIFF.") from error


def reference_grid(source: PathLike) -> tuple[str, float, tuple[float, float]]:
    """A raster's CRS, cell size and north-west corner."""
    with open_raster(file := Location.of(source)) as raster:
        system, (width, shear, west, tilt, height, north) = raster.crs.to_wkt(), raster.transform[:6]
    if reason := crs.not_metric(crs.require(crs.canonical(system), str(file))):
        raise InputError(f"A map cannot be aligned to {file}: {reason}. Warp it to a CRS in metres first.")
    if shear or tilt or not np.allclose([width, abs(height)], to_mm(width) / MM_PER_M, rtol=1e-7, atol=0):
        raise InputError(
            f"{file} needs square, upright cells of whole millimetres, not {width:g} by {abs(height):g} m."
        )
    return crs.canonical(system), to_mm(width) / MM_PER_M, (west, north)
