"""From points to measured footprints: the one path that map cells and field plots share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mapper.cells.cleaning import clean
from mapper.cells.cutouts import Cutout, cut_circle
from mapper.cells.footprints import Outline, halo
from mapper.cells.ground import NO_HEIGHT, heights_above_ground
from mapper.cells.ground_filter import find_ground
from mapper.cells.measurements import Measurements, Tally
from mapper.cells.metrics import footprint_variables
from mapper.cells.pixels import PixelIndex, index_points
from mapper.grid import MM_PER_M, Box, to_mm
from mapper.kernel import kernel
from mapper.lidar.points import DROPPED, ISOLATED, WATER, Points, Records
from mapper.settings import Heights, Settings
from mapper.summed_area import summed_area


@dataclass(frozen=True)
class Cloud:
    """Indexed and cleaned points, with their heights."""

    index: PixelIndex
    heights_mm: NDArray[np.int32]
    settings: Settings
    densest_per_m2: float
    """The highest local density of pulses, before thinning."""

    @classmethod
    def prepare(
        cls, batches: Sequence[Points], box_mm: Box, settings: Settings, heights: Heights, *, classifies: bool = False
    ) -> Cloud:
        """Get ready to measure footprints inside `box_mm`.

        A footprint's values are final if `batches` hold every point within its halo. Other points, and
        the order of the points, make no difference.
        """
        index = index_points(batches, box_mm.pad(halo(settings, heights).any_mm), to_mm(settings.pixel_m))
        if heights is Heights.NORMALIZED:
            heights_mm = index.points.records["z"].copy()
        else:
            reach_mm = to_mm(settings.ground_reach_m)
            if classifies:
                batches = [*batches, find_ground(batches, index.points.box_mm.pad(reach_mm))]
            heights_mm = heights_above_ground(index, batches, reach_mm)
        return cls(index, heights_mm, settings, clean(index, heights_mm, settings))

    def measure_boxes(self, boxes_mm: NDArray[np.int64]) -> Measurements:
        """Measure rectangles, given as (n, 4) of x0, y0, x1 and y1."""
        boxes_mm = self._local(boxes_mm)
        pixel_mm = self.index.pixel_mm
        # A pixel belongs to the footprint that holds its centre.
        west, south, east, north = (-((pixel_mm // 2 - boxes_mm) // pixel_mm)).T

        def count(pixels: NDArray[np.bool_]) -> NDArray[np.int32]:
            summed = summed_area(pixels)
            return summed[north, east] + summed[south, west] - summed[north, west] - summed[south, east]

        area_m2 = (boxes_mm[:, 2:] - boxes_mm[:, :2]).prod(axis=1) / MM_PER_M**2
        return self._measure(self, boxes_mm, count, (east - west) * (north - south), area_m2)

    def measure_outline(self, outline: Outline) -> tuple[Measurements, float]:
        """Measure a circle or a polygon. Also gives the height of its highest point, or NaN if none has one."""
        index, frame = self.index, self.index.points.box_mm
        records = index.points.records
        inside = outline.holds(records["x"] + np.int64(frame.x0), records["y"] + np.int64(frame.y0))
        starts = np.r_[0, inside.cumsum()].astype(np.uint32)[index.starts]
        cut = replace(index, points=Points(records[inside], frame), starts=starts)
        own = replace(self, index=cut, heights_mm=self.heights_mm[inside])
        y_mm, x_mm = np.indices(index.shape) * index.pixel_mm + index.pixel_mm // 2
        held = outline.holds(x_mm + frame.x0, y_mm + frame.y0)

        def count(pixels: NDArray[np.bool_]) -> NDArray[np.int32]:
            return np.array([np.count_nonzero(pixels & held)], np.int32)

        box_mm = self._local(np.array([outline.box_mm]))
        return self._measure(own, box_mm, count, count(held), np.array([outline.area_m2])), own.top_m

    def _measure(
        self,
        within: Cloud,
        boxes_mm: NDArray[np.int64],
        count: Callable[[NDArray[np.bool_]], NDArray[np.int32]],
        pixels: NDArray[np.integer],
        area_m2: NDArray[np.float64],
    ) -> Measurements:
        """`count` sums a raster over each footprint, and `within` holds no point outside them."""
        variables, counts = footprint_variables(within.index, within.heights_mm, boxes_mm, self.settings)
        scanned, dry_share = count(self._scan), np.ones(len(boxes_mm))
        if (wet := counts[:, Tally.WATER] > 0).any():
            # The variables see water only in the pixels where it gave a return.
            water = self._pixels_with(self.index.points.records["marks"] & WATER > 0)
            by_area = 1 - count(water | self._spread(water) & ~self._occupied) / scanned.clip(1)
            by_returns = 1 - count(water) / count(self._occupied).clip(1)
            np.divide(by_area, by_returns, out=dry_share, where=wet & (by_area < by_returns))
        return Measurements.of(
            variables,
            counts,
            coverage=scanned / pixels.clip(1),
            area_m2=area_m2,
            dry_share=dry_share,
            least_pulses_per_m2=self.settings.least_pulses_per_m2 or 0,
        )

    @property
    def top_m(self) -> float:
        """The height of the highest point, or NaN if none has a height."""
        known = self.heights_mm[(self.heights_mm != NO_HEIGHT) & (self.index.points.records["marks"] & DROPPED == 0)]
        return float(known.max()) / MM_PER_M if len(known) else np.nan

    def cut_circles(self, centres_mm: NDArray[np.int64], radius_mm: int, *, heights: bool) -> Iterator[Cutout]:
        """The points around each of (n, 2) centres, with their heights or else their z as it is."""
        z_mm = self.heights_mm if heights else self.index.points.records["z"].copy()
        for x_mm, y_mm, _, _ in self._local(np.tile(centres_mm, 2)).tolist():
            yield cut_circle(self.index, z_mm, self._scan, x_mm, y_mm, radius_mm)

    def _local(self, boxes_mm: NDArray[np.int64]) -> NDArray[np.int64]:
        frame = self.index.points.box_mm
        return np.ascontiguousarray(boxes_mm - (frame.x0, frame.y0, frame.x0, frame.y0))

    def _pixels_with(self, points: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.diff(np.r_[0, points.cumsum()][self.index.starts]).reshape(self.index.shape) > 0

    @cached_property
    def _occupied(self) -> NDArray[np.bool_]:
        return _hold_returns(self.index.points.records, self.index.starts).reshape(self.index.shape)

    @cached_property
    def _scan(self) -> NDArray[np.bool_]:
        return self._spread(self._occupied)

    def _spread(self, pixels: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The pixels within the coverage radius of these, centre to centre."""
        rows, columns = self.index.shape
        radius_mm, pixel_mm = to_mm(self.settings.coverage_radius_m), self.index.pixel_mm
        reach = radius_mm // pixel_mm
        padded, near = np.pad(pixels, reach), np.zeros((rows, columns), np.bool_)
        for dy, dx in np.ndindex(2 * reach + 1, 2 * reach + 1):
            if ((dx - reach) ** 2 + (dy - reach) ** 2) * pixel_mm**2 <= radius_mm**2:
                near |= padded[dy : dy + rows, dx : dx + columns]
        return near


@kernel
def _hold_returns(records: Records, starts: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """Whether each pixel holds a return that is not noise."""
    occupied = np.zeros(len(starts) - 1, np.bool_)
    for pixel in range(len(occupied)):
        for i in range(starts[pixel], starts[pixel + 1]):
            if not records[i].marks & ISOLATED:
                occupied[pixel] = True
                break
    return occupied
