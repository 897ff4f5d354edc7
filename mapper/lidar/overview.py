"""An archive seen from afar: where its tiles claim to lie, how densely, and how they overlap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.grid import MM_PER_M, Box
from mapper.lidar.tiles import ROUNDING_MM, Tile

_MOST_PIXELS = 600


@dataclass(frozen=True)
class Overview:
    """Rasters are (row, column) from the south-west corner."""

    box_mm: Box
    tiles: NDArray[np.int32]
    """How many hold each pixel's centre."""
    density_per_m2: NDArray[np.float64]
    survey: NDArray[np.int32]
    """The rank of the newest, or -1."""

    @classmethod
    def of(cls, tiles: Sequence[Tile]) -> Overview:
        whole = Box.around(tile.box_mm for tile in tiles)
        pixel_mm = -(-max(whole.width, whole.height) // _MOST_PIXELS)
        frame = whole.coarsen(pixel_mm)
        count, survey = (
            np.zeros((frame.height, frame.width), np.int32),
            np.full((frame.height, frame.width), -1, np.int32),
        )
        points, area_m2 = np.zeros((2, frame.height, frame.width))
        for tile in sorted(tiles, key=lambda tile: -tile.survey.rank):
            centres = Box(*((edge + pixel_mm // 2) // pixel_mm for edge in tile.box_mm.pad(-ROUNDING_MM)))
            count[centres.index_in(frame)] += 1
            # A tile too small to hold a centre still shows.
            index = (centres if centres.area else tile.box_mm.coarsen(pixel_mm)).index_in(frame)
            own_m2 = max(tile.box_mm.area / MM_PER_M**2, 1)
            survey[index] = tile.survey.rank
            if centres.area:
                points[index] += tile.points / own_m2
            else:
                points[index], area_m2[index] = points[index] + tile.points, area_m2[index] + own_m2
        density = np.where(survey < 0, np.nan, points / area_m2.clip(1))
        return cls(frame.scale(pixel_mm), np.maximum(count, survey >= 0), density, survey)

    @property
    def overlap_share(self) -> float:
        return float((self.tiles > 1).sum() / (self.tiles > 0).sum())
