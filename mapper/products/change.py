"""The change between two maps on one grid: later minus earlier, within each draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.cells.cleaning import MUCH_DENSER
from mapper.errors import InputError
from mapper.grid import Box
from mapper.models.prediction import STORED_DRAWS, Z_90
from mapper.products.description import ChangeFacts, Description, Offset, TargetFacts
from mapper.products.layers import Values, add_carbon
from mapper.products.stored import Product, Reframed
from mapper.products.totals.sums import Sweep, TargetSums
from mapper.products.totals.zones import Zone
from mapper.quality import Quality
from mapper.seasons import is_other_season, northern_months

# Thinning leaves two surveys up to `MUCH_DENSER` apart, and cells of one survey differ about as much by chance.
_UNLIKE_DENSITY = 2.0
_FEWEST_POLYGONS = 3
_WORST_RELATIVE_SD = 0.3
_LACKING = (Quality.NO_DATA | Quality.MASKED).value
_SHUFFLED = np.random.default_rng(0).permutation(STORED_DRAWS)


@dataclass(frozen=True)
class _Side(Reframed):
    """One of two maps, on the cells that both have."""

    other: Product
    draw_order: NDArray[np.int64] | None

    def read(self, name: str, chunk: Box) -> NDArray[Any]:
        own = super().read(name, chunk)
        if name.endswith("_draws") and self.draw_order is not None:
            return own[self.draw_order]
        if name not in ("quality", "coverage"):
            return own
        other = self.other.read_cells(name, self.raster.cells_of(chunk))
        if name == "coverage":
            return np.minimum(own, other)
        flags = own | other
        flags[flags & Quality.NO_DATA.value > 0] = Quality.NO_DATA.value
        flags[(own | other) & Quality.MASKED.value > 0] = Quality.MASKED.value
        return flags


@dataclass(frozen=True)
class Change:
    before: _Side
    after: _Side
    plan: Product
    """The product of the change, with no folder of its own yet."""
    ratios: dict[str, NDArray[np.float32]]
    """By target, each draw's offset between the surveys."""

    @classmethod
    def between(cls, before: Product, after: Product, residual_correlation: float) -> Change:
        """They are on one grid, and share cells and targets."""
        early, late = before.description, after.description
        assert early.model
        assert late.model
        cells, is_paired = (
            before.raster.cells.clip(after.raster.cells),
            early.model.fingerprint == late.model.fingerprint,
        )
        # Unlike models draw their new sites from the same seed, which must not cancel.
        earlier = _Side(**vars(Reframed.of(before, cells)), other=after, draw_order=None)
        later = _Side(**vars(Reframed.of(after, cells)), other=before, draw_order=None if is_paired else _SHUFFLED)
        facts = ChangeFacts(
            earlier_model=early.model,
            earlier_surveys=early.surveys,
            is_paired=is_paired,
            residual_correlation=residual_correlation,
            offsets={},
        )
        targets = {
            name: _joined(early.targets[name], own) for name, own in late.targets.items() if name in early.targets
        }
        has_mask = early.has_mask or late.has_mask
        carbon = late.carbon if any(map(late.carbon_of, targets)) else None
        description = late.model_copy(
            update={"targets": targets, "carbon": carbon, "has_mask": has_mask, "change": facts}
        )
        chunks = earlier.chunks & later.chunks
        bare = (earlier.chunks_of("quality") | later.chunks_of("quality")) - chunks
        return cls(earlier, later, Product(after.folder, later.raster, description, chunks, bare), {})

    @property
    def facts(self) -> ChangeFacts:
        assert self.plan.description.change
        return self.plan.description.change

    def levelled(self, stable: Zone, polygons: Sequence[Zone], threads: int) -> Change:
        """With the later survey scaled so that nothing changes over `stable`, the union of the `polygons`."""
        correlations = {target: facts.correlation for target, facts in self.plan.description.targets.items()}
        sides = [
            dict(Sweep(side, correlations).run([stable, *polygons], threads)) for side in (self.before, self.after)
        ]
        if not (area_ha := sides[0][0].hectares["mapped"]):
            raise InputError("No stable polygon lies on cells that both maps have. Check their CRS.")
        ratios, offsets = {}, {}
        for target in correlations:
            earlier, later = ([own[n].targets[target] for n in sorted(own) if own[n].targets] for own in sides)
            ratio, sd, ratios[target] = _offset(earlier, later, self.facts.residual_correlation)
            if not sd <= _WORST_RELATIVE_SD * ratio:
                raise InputError(
                    f"The stable polygons hold too little {target} to compare the surveys by. "
                    "Give some hectares of forest that has not changed."
                )
            offsets[target] = Offset(ratio=ratio, ratio_sd=sd, area_ha=area_ha)
        description = self.plan.description.model_copy(
            update={"change": self.facts.model_copy(update={"offsets": offsets})}
        )
        return replace(self, plan=replace(self.plan, description=description), ratios=ratios)

    def blocks(self, product: Product, chunk: Box, _: object) -> Values:
        blocks, description = self.after.read_all(["quality"], chunk), product.description
        if chunk not in product.chunks:
            return blocks
        blocks |= self.after.read_all(["coverage", *["stratum"] * bool(description.strata)], chunk)
        blocks["quality"] |= self._differences(chunk) * (blocks["quality"] & _LACKING == 0)
        for target in description.targets:
            blocks |= {description.layer(target) + end: layer for end, layer in self._layers(target, chunk).items()}
        add_carbon(blocks, description)
        return blocks

    def _layers(self, target: str, chunk: Box) -> Values:
        names, offset = [target + end for end in ("", "_draws", "_residual_sd")], self.facts.offsets.get(target)
        (early, early_draws, early_sd), (late, draws, late_sd) = (
            [side.read(name, chunk).astype(np.float32) for name in names] for side in (self.before, self.after)
        )
        if offset:
            late, late_sd = late / offset.ratio, late_sd / offset.ratio
            draws /= self.ratios[target][:, None, None]
        mean = late - early
        draws -= early_draws
        draws -= draws.mean(axis=0)
        residual = _variance_of_difference(early_sd**2, late_sd**2, self.facts.residual_correlation)
        offset_sd = (late + 0 * early) * (offset.ratio_sd / offset.ratio if offset else 0)
        sd = np.sqrt(np.einsum("dyx,dyx->yx", draws, draws) / STORED_DRAWS + residual + offset_sd**2)
        draws += mean
        summaries = {"": mean, "_sd": sd, "_q05": mean - Z_90 * sd, "_q95": mean + Z_90 * sd}
        return summaries | {"_draws": draws, "_residual_sd": np.sqrt(residual), "_offset_sd": offset_sd}

    def _differences(self, chunk: Box) -> NDArray[np.uint16]:
        sides, latitude = (self.before, self.after), self.plan.raster.lonlat(chunk)[1]
        early, late = (_used_pulses(side.read("pulse_density", chunk), side.description) for side in sides)
        is_land = self.after.read("quality", chunk) & Quality.WATER.value == 0
        flags = (
            is_land & (np.maximum(early, late) > _UNLIKE_DENSITY * np.minimum(early, late))
        ) * Quality.UNLIKE_DENSITY
        flags |= (self.after.read("survey_year", chunk) <= self.before.read("survey_year", chunk)) * Quality.NOT_LATER
        pairs = self.before.read("survey", chunk).astype(np.int64) << 16 | self.after.read("survey", chunk)
        for pair in np.unique(pairs).tolist():
            numbers = zip(sides, divmod(pair, 1 << 16), strict=True)
            a, b = (northern_months(s.description.surveys[n - 1].months if n else (), latitude) for s, n in numbers)
            if is_other_season(a, b) or is_other_season(b, a):
                flags[pairs == pair] |= Quality.UNLIKE_SEASON
        return flags.astype(np.uint16)


def _joined(early: TargetFacts, late: TargetFacts) -> TargetFacts:
    """With the correlation that gives the wider intervals."""
    correlation = max(late.correlation, early.correlation, key=lambda c: c.share * c.range_m**2)
    has_uncertainty = early.has_uncertainty and late.has_uncertainty
    return late.model_copy(update={"correlation": correlation, "has_uncertainty": has_uncertainty})


def _used_pulses(pulses_per_m2: NDArray[np.float32], description: Description) -> NDArray[np.float32]:
    wanted = description.settings.pulses_per_m2 if description.settings.thin else None
    return np.where(pulses_per_m2 > MUCH_DENSER * wanted, wanted, pulses_per_m2) if wanted else pulses_per_m2


def _variance_of_difference(early: Any, late: Any, correlation: float) -> Any:
    return np.maximum(early + late - 2 * correlation * np.sqrt(early * late), 0)


def _offset(
    earlier: Sequence[TargetSums], later: Sequence[TargetSums], residual_correlation: float
) -> tuple[float, float, NDArray[np.float32]]:
    """The ratio of the later total to the earlier, its sd, and its draws. The first sums are those of the union.

    The sd is the larger of what the residuals imply and what the scatter between polygons shows.
    """
    early, late = (np.array([sums.by_stratum.sum() for sums in side]) for side in (earlier, later))
    if not (early[0] > 0 and late[0] > 0):
        return math.nan, math.nan, np.empty(0, np.float32)
    ratio, count = late[0] / early[0], len(early) - 1
    own = [(side[0].independent + side[0].correlated)[0] for side in (earlier, later)]
    variance = _variance_of_difference(ratio**2 * own[0], own[1], residual_correlation) / early[0] ** 2
    if count >= _FEWEST_POLYGONS:
        variance = max(
            variance, np.square(late[1:] - ratio * early[1:]).sum() * count / (count - 1) / early[1:].sum() ** 2
        )
    return float(ratio), math.sqrt(variance), (later[0].draws[0] / earlier[0].draws[0]).astype(np.float32)
