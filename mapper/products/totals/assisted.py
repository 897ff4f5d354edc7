"""The model-assisted estimate: the map's mean, plus the mean residual of a probability sample of plots.

Särndal, Swensson and Wretman (1992), Model Assisted Survey Sampling. Its interval rests on the sample alone, and so
holds even if the map is biased.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.special import stdtrit

from mapper.grid import Box
from mapper.products.layers import SUMMARIES
from mapper.products.stored import Product
from mapper.products.totals.rows import Row
from mapper.products.totals.sums import Weightings, ZoneSums
from mapper.quality import Quality

# With fewer, a table would come close to giving away the plots' values, and its variance would mean little.
FEWEST_CLUSTERS = 5


@dataclass(frozen=True)
class Sample:
    """The plots that lie on mapped cells."""

    tree: shapely.STRtree
    weights: NDArray[np.float64]
    clusters: NDArray[np.int64]
    strata: NDArray[np.int64]
    residuals: dict[str, NDArray[np.float64]]
    """By target: observed minus mapped, or NaN."""

    @classmethod
    def on(
        cls,
        product: Product,
        xy_m: NDArray[np.float64],
        observed: Mapping[str, NDArray[np.float64]],
        weights: NDArray[np.float64],
        clusters: NDArray[np.int64],
    ) -> Sample:
        west, cell_m, _, north, _, _ = product.raster.geotransform
        pixels = np.floor(((xy_m - (west, north)) / (cell_m, -cell_m)).clip(-1, 2**31)).astype(np.int64)
        by_chunk = defaultdict(list)
        for plot, (column, row) in enumerate(pixels.tolist()):
            for chunk in product.raster.chunks_touching(product.raster.cells_of(Box(column, row, column + 1, row + 1))):
                by_chunk[chunk].append(plot)

        def at_plots(layer: str) -> NDArray[np.float64]:
            values = np.full(len(pixels), product.layers[layer].fill, np.float64)
            for chunk, plots in by_chunk.items():
                values[plots] = product.read(layer, chunk)[pixels[plots, 1] - chunk.y0, pixels[plots, 0] - chunk.x0]
            return values

        kept = at_plots("quality").astype(np.int64) & (Quality.NO_DATA | Quality.MASKED).value == 0
        strata = at_plots("stratum") if product.description.strata else np.zeros(len(pixels))
        residuals = {t: (values - at_plots(product.description.layer(t)))[kept] for t, values in observed.items()}
        tree = shapely.STRtree(shapely.points(xy_m[kept]))
        return cls(tree, weights[kept], clusters[kept], strata[kept].astype(np.int64), residuals)

    def columns(
        self, areas: Mapping[str, shapely.Geometry], sums: ZoneSums, weightings: Mapping[str, Weightings]
    ) -> Iterator[Row]:
        """For each of a zone's rows. With no `areas`, the zone is the whole map."""
        inside = self.tree.query(areas[sums.zone.name], "intersects") if areas else np.arange(len(self.weights))
        area_ha = sums.hectares["mapped"]
        for target, (conversions, _, _) in weightings.items():
            residuals = self.residuals.get(target, np.full(len(self.weights), np.nan))
            plots = inside[~np.isnan(residuals[inside])]
            names, clusters = np.unique(self.clusters[plots], return_inverse=True)
            count, strata = len(names), self.strata[plots]
            for conversion in conversions:
                means: list[float | None] = [None] * len(SUMMARIES)
                if count >= FEWEST_CLUSTERS and area_ha:
                    weights = self.weights[plots] / self.weights[plots].sum()
                    own = conversion.factors[strata] * residuals[plots]
                    by_stratum = sums.targets[target].by_stratum / area_ha
                    by_stratum += np.bincount(strata, weights * residuals[plots], len(by_stratum))
                    sampling = (
                        np.square(np.bincount(clusters, weights * (own - weights @ own))).sum() * count / (count - 1)
                    )
                    mean = float(conversion.factors @ by_stratum)
                    sd = math.sqrt(sampling + np.square(conversion.errors @ by_stratum).sum())
                    reach = float(stdtrit(count - 1, 0.95)) * sd
                    means = [mean, sd, mean - reach, mean + reach]
                row: Row = {"plots": len(plots), "assisted_mean": means[0], "assisted_mean_sd": means[1]}
                for end, value in zip(SUMMARIES, means, strict=True):
                    row[f"assisted_total{end}"] = (
                        float(value * area_ha) if value is not None and target.endswith("_ha") else None
                    )
                yield row
