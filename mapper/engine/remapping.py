"""The chunks of a new model's map, from the variables that a product stores."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.cells.variables import COLUMN
from mapper.engine.estimator import Estimator
from mapper.grid import Box
from mapper.products.layers import CELLS, Values
from mapper.products.stored import Product
from mapper.quality import Quality

_MEASURED = ("metrics", "dry_share", "coverage", "point_density", "pulse_density", "survey", "survey_year")
_READ = ("metrics", "quality", "dry_share", "pulse_density")
_OF_A_MODEL = Quality.EXTRAPOLATED | Quality.OTHER_SEASON | Quality.NEW_SITE | Quality.DENSE
# So that the predictors stay in the CPU's cache.
_CELLS_AT_ONCE = 4096


@dataclass(frozen=True)
class Remapping:
    source: Product
    estimator: Estimator

    def holds(self, chunk: Box) -> NDArray[np.bool_]:
        """The cells that have points, inside any mask."""
        held, mask = self.source.read("survey", chunk) > 0, self.estimator.mask
        return held & (mask.within(self.source.raster.cells_of(chunk))[::-1] > 0) if mask else held

    def __call__(self, staging: Product, chunk: Box, _: object) -> Values:
        source, estimator = self.source, self.estimator
        quality = source.read("quality", chunk) & (~_OF_A_MODEL).value
        if chunk not in staging.chunks:
            return {"quality": quality}
        blocks, held = source.read_all(_MEASURED, chunk) | {"quality": quality}, self.holds(chunk)
        if estimator.mask:
            blocks |= {name: np.where(held, blocks[name], staging.layers[name].fill) for name in _MEASURED}
        self._reflag(blocks, held)
        cells, places = staging.raster.indices(chunk, held), np.flatnonzero(held)
        added = {name: staging.empty(name, chunk) for name in staging.layers.keys() - blocks.keys()} | {
            "quality": quality
        }
        flat = {name: blocks[name].reshape(*blocks[name].shape[:-2], -1) for name in _READ}
        for first in range(0, len(cells), _CELLS_AT_ONCE):
            some = places[first : first + _CELLS_AT_ONCE]
            at = slice(some[0], some[-1] + 1) if some[-1] - some[0] < len(some) else some
            rows = {name: block[..., at].T for name, block in flat.items()}
            footprints = replace(
                Measurements.given(rows["metrics"]),
                quality=rows["quality"],
                dry_share=rows["dry_share"],
                pulses_per_m2=rows["pulse_density"],
            )
            values = {CELLS: cells[first : first + _CELLS_AT_ONCE], "quality": rows["quality"].copy()}
            estimator.estimate(values, footprints, footprints, staging.raster.grid)
            for name in added.keys() & values.keys():
                added[name].reshape(*added[name].shape[:-2], -1)[..., at] = values[name].T
        return blocks | added

    def _reflag(self, blocks: Values, held: NDArray[np.bool_]) -> None:
        quality = blocks["quality"]
        # A network needs no ground, so its map has no flag where the variables lack it.
        heightless = held & np.isnan(blocks["metrics"][COLUMN["GF"]]) & (quality & Quality.NO_DATA.value == 0)
        quality[heightless] |= (Quality.NO_DATA | Quality.NO_GROUND).value
        least = self.estimator.model.card.settings.least_pulses_per_m2
        if least != self.source.description.settings.least_pulses_per_m2:
            quality &= (~Quality.SPARSE).value
            land = held & (quality & Quality.WATER.value == 0)
            quality[land & (blocks["pulse_density"] < (least or 0))] |= Quality.SPARSE.value
