"""A model, and all that the user has laid over its map: from measured cells to the layers of its targets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.cells.regions import Regions
from mapper.grid import Box, Grid, to_mm
from mapper.models.model import Model
from mapper.models.network.voxels import Run
from mapper.models.sites import SiteMap
from mapper.products.carbon import Carbon
from mapper.products.description import Description, ModelFacts, target_facts
from mapper.products.layers import CELLS, Values, add_carbon
from mapper.products.raster import Raster
from mapper.products.stored import Product
from mapper.quality import Quality
from mapper.seasons import is_other_season, northern_months
from mapper.storage import digest

SITE_KINDS = ("given", "near_plots", "population")


@dataclass(frozen=True)
class Estimator:
    model: Model
    sites: SiteMap
    seed: int
    carbon: Carbon | None
    given_sites: Regions | None = None
    mask: Regions | None = None
    strata: Regions | None = None
    device: str = "cpu"
    network: Run | None = None
    """Given once it is known which workers run it."""

    @property
    def recipe(self) -> dict[str, object]:
        strata = self.strata and self.strata.fingerprint
        return {
            "model": self.model.fingerprint,
            "sites": self.given_sites and self.given_sites.fingerprint,
            "mask": self.mask and self.mask.fingerprint,
            "seed": self.seed,
            "carbon": self.carbon and digest(self.carbon.model_dump(), strata),
            "validation": digest([facts.model_dump() for facts in target_facts(self.model).values()]),
        }

    def describe(self, measured: Description, raster: Raster | None = None) -> Description:
        """Of its map, from that of the variables."""
        changes = {
            "settings": self.model.card.settings,
            "footprint_mm": to_mm(self.model.card.footprint_m or 0),
            "targets": target_facts(self.model),
            "model": ModelFacts.of(self.model, raster),
            "carbon": self.carbon,
            "has_mask": measured.has_mask or self.mask is not None,
            "site_names": self.given_sites.names if self.given_sites else (),
        }
        return measured.model_copy(update=changes)

    def cover(self, boxes: Sequence[Box]) -> None:
        """Before it is sent to workers, for all the cells that they will meet."""
        for regions in filter(None, [self.mask, self.given_sites, self.strata]):
            regions.cover(boxes)

    def estimate(self, values: Values, footprints: Measurements, stands: Measurements, grid: Grid) -> None:
        """Adds to the rows of some cells. `stands` hold the variables by which they are compared with the plots."""
        cells, quality = values[CELLS], values["quality"]
        sites, values["site"] = self._sites(cells, grid)
        quality |= self.model.doubts(stands, len(cells))
        quality[self.sites.lacks_plots(grid.centres_m(cells)) & (values["site"] == 0)] |= Quality.NEW_SITE.value
        for target, prediction in self.model.predict(footprints, sites, self.seed).items():
            values |= prediction.layers(target)
            quality[prediction.extrapolated] |= Quality.EXTRAPOLATED.value

    def _sites(self, cells: NDArray[np.int64], grid: Grid) -> tuple[NDArray[np.int64], NDArray[np.uint16]]:
        """Each cell's site or group, and its label among the given sites."""
        sites = self.sites.assign(grid.centres_m(cells))
        if not self.given_sites:
            return sites, np.zeros(len(cells), np.uint16)
        given = self.given_sites.at(cells)
        numbers = np.array([0, *map(self.model.card.sites.names.index, self.given_sites.names)])
        return np.where(given > 0, numbers[given], sites), given

    def count_sites(self, cells: NDArray[np.int64], grid: Grid) -> Counter[str]:
        sites, given = self._sites(cells, grid)
        # The one site of a model holds everywhere.
        is_own = (sites >= 0) & (self.model.has_site_effects or not self.sites.spacing_m)
        kinds = np.select([given > 0, is_own], [0, 1], 2)
        return Counter(dict(zip(SITE_KINDS, np.bincount(kinds, minlength=3).tolist(), strict=True)))

    def finish(self, blocks: Values, chunk: Box, product: Product) -> None:
        """Adds what depends on no points, and so is not kept in parts."""
        cells, quality = product.raster.cells_of(chunk), blocks["quality"]
        if self.mask:
            quality[self.mask.within(cells)[::-1] == 0] = Quality.MASKED.value
        if chunk not in product.chunks:
            return
        latitude, own = product.raster.lonlat(chunk)[1], self.model.card.flight_months
        differs = (is_other_season(northern_months(s.months, latitude), own) for s in product.description.surveys)
        quality[np.array([False, *differs])[blocks["survey"]]] |= Quality.OTHER_SEASON.value
        if self.strata:
            blocks["stratum"] = self.strata.within(cells)[::-1] * (blocks["survey"] > 0)
        add_carbon(blocks, product.description)
