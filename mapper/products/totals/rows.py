"""From a zone's sums to the rows of a table: each layer's total, its interval, and what qualifies it."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.models.correlation import Correlation
from mapper.models.draws import normal_quantiles
from mapper.models.prediction import STORED_DRAWS
from mapper.products.carbon import Conversion
from mapper.products.description import Description
from mapper.products.layers import SUMMARIES, target_layer
from mapper.products.totals.sums import FLAGS, TargetSums, Weightings, ZoneSums
from mapper.quality import WORRYING_SHARE

Row = dict[str, Any]
"""What is not known is None. docs/totals.md explains the columns."""
ERRORS = ("model", "residual", "correlated", "factor", "offset")
_RESIDUALS_A_DRAW = 10
_DOUBTS = {
    "extrapolated": "is unlike the model's plots, so the model may not suit this forest",
    "other_season": "was flown in another season than the plots",
    "unlike_surveys": "compares surveys of unlike density, season or order, which can pass as change",
}


def zone_rows(
    sums: ZoneSums,
    description: Description,
    weightings: Mapping[str, Weightings],
    correlations: Mapping[str, Correlation],
) -> Iterator[Row]:
    hectares = sums.hectares
    zone_ha, mapped_ha = float(hectares["zone"]), float(hectares["mapped"])
    parts = {"unmapped": zone_ha - mapped_ha - hectares["masked"], "masked": hectares["masked"]}
    shares = {f"{name}_share": _share(part, zone_ha) for name, part in parts.items()}
    shares |= {f"{name}_share": _share(hectares[name], mapped_ha) for name in FLAGS}
    for target, (conversions, _, numbers) in weightings.items():
        correlation, is_amount = correlations[target], target.endswith("_ha")
        for conversion, weighting in zip(conversions, numbers, strict=True):
            totals, variances = [math.nan] * len(SUMMARIES), np.full(len(ERRORS), np.nan)
            if target in sums.targets:
                totals, variances = _estimate(sums.targets[target], conversion, weighting)
                totals[2] = totals[2] if description.change else float(np.maximum(totals[2], 0))
            row = {"zone": sums.zone.name, "layer": description.layer(conversion.name), "area_ha": mapped_ha}
            means = {f"mean{end}": total / (mapped_ha or 1) for end, total in zip(SUMMARIES, totals, strict=True)}
            row["mean"] = means.pop("mean")
            row |= {f"total{end}": total if is_amount else None for end, total in zip(SUMMARIES, totals, strict=True)}
            row |= {"total_unit": target_layer(target).units.removesuffix("ha-1").strip() if is_amount else ""}
            row |= means | {"land": description.land, "zone_area_ha": zone_ha} | shares
            row |= {
                f"{name}_error_share": _share(v, variances.sum()) for name, v in zip(ERRORS, variances, strict=True)
            }
            row |= {
                "correlation_range_m": correlation.range_m,
                "correlated_fraction": correlation.share,
                "correlation_source": correlation.source,
                "warning": " ".join(warnings(shares, description, target)),
            }
            yield {name: None if value != value else value for name, value in row.items()}


def warnings(shares: Mapping[str, float | None], description: Description, target: str) -> list[str]:
    found = []
    for name, doubt in _DOUBTS.items():
        if (share := shares[f"{name}_share"] or 0) > WORRYING_SHARE:
            found.append(f"{share:.0%} of the mapped area {doubt}.")
    if not found and (share := shares["flagged_share"] or 0) > WORRYING_SHARE:
        found.append(f"{share:.0%} of the mapped area is flagged as doubtful.")
    if description.model and (km := description.model.remote_km):
        found.append(f"The model's plots are over {km:,} km away, where the trees and their wood may be others.")
    if description.model and description.model.sites == 1 and (shares["new_site_share"] or 0) > WORRYING_SHARE:
        found.append("The plots are at one other site, so the interval leaves out how sites differ.")
    if not description.targets[target].has_uncertainty:
        found.append("The model is not calibrated, so there is no interval.")
    return found


def _share(part: float, whole: float) -> float:
    return round(min(max(0.0, float(part / whole)), 1), 6) if whole > 0 else math.nan


def _estimate(sums: TargetSums, conversion: Conversion, weighting: int) -> tuple[list[float], NDArray[np.float64]]:
    """The total with its sd, q05 and q95, and the variance of each of `ERRORS`."""
    total, scale = float(conversion.factors @ sums.by_stratum), conversion.factors[0]
    draws = scale * (sums.draws[weighting] - sums.draws[weighting].mean())
    variances = np.array(
        [
            draws.var(),
            scale**2 * sums.independent[weighting],
            scale**2 * sums.correlated[weighting],
            np.square(conversion.errors @ sums.by_stratum).sum(),
            np.square(conversion.factors @ sums.offset_by_stratum),
        ]
    )
    # Each draw keeps its own skew. The other errors are normal and independent, and so are drawn as their sum.
    outcomes = np.sort(total + draws + np.sqrt(variances[1:].sum()) * _normals(), axis=None)
    ends = (float(outcomes[rank - 1] + outcomes[rank]) / 2 for rank in (len(outcomes) // 20, -len(outcomes) // 20))
    return [total, math.sqrt(variances.sum()), *ends], variances


@cache
def _normals() -> NDArray[np.float32]:
    """Each draw gets one from each tenth of the distribution."""
    tenths = normal_quantiles(_RESIDUALS_A_DRAW * STORED_DRAWS).reshape(_RESIDUALS_A_DRAW, STORED_DRAWS)
    return np.random.default_rng(0).permuted(tenths, axis=1)
