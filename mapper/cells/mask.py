"""The area inside which a model is run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mapper.storage import digest

if TYPE_CHECKING:
    import shapely


@dataclass(frozen=True)
class Mask:
    area_m: shapely.Geometry

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.area_m.wkb_hex)

    def holds(self, xy_m: NDArray[np.float64]) -> NDArray[np.bool_]:
        return inside(self.area_m, xy_m)


def inside(area_m: shapely.Geometry, xy_m: NDArray[np.float64]) -> NDArray[np.bool_]:
    import shapely

    shapely.prepare(area_m)
    return shapely.intersects_xy(area_m, xy_m)
