"""From variables to the standardised predictors of a model, by rules that are learnt from its plots alone."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from mapper.cells.variables import COLUMN

# A predictor this many deviations beyond every plot marks a footprint as extrapolated.
_FAR_DEVIATIONS = 1.0
_SHIFT_SHARE = 0.1
_TINY = 1e-30
_OPEN_COVER, _HIGHEST_POWER, _OFFSET_SHARE, _LEAST_SIZE = 0.3, 1.25, 0.4, 1e-4


def has_canopy(variables: NDArray[np.float32]) -> NDArray[np.bool_]:
    return ~np.isnan(variables[:, COLUMN["Hmean"]])


def _cover_and_height(variables: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The height is the mean top of the covered part, which clearing the rest does not change."""
    cover, mean_top_m = np.maximum(variables[:, [COLUMN["CC"], COLUMN["TCHmean"]]].T, np.float32(_LEAST_SIZE))
    return cover, np.minimum(mean_top_m / cover, variables[:, COLUMN["Hmax"]])


@dataclass(frozen=True)
class Basis:
    """The size S of a stand, to which its target is proportional. From lidar, it is 0 where there is no tree."""

    from_lidar: bool
    height_power: float = math.nan
    """S is cover × height to this power, or 1 if it is NaN."""
    offset: float = 0.0
    """Errors grow with S + offset: a plot that is almost bare from above may still hold the stem of a large tree."""

    @classmethod
    def learn(cls, variables: NDArray[np.float32], values: NDArray[np.float64]) -> Basis:
        """Biomass grows a little faster than height, basal area more slowly, and stems not at all.

        The power is the highest that the plots allow, since a lower one gives a young stand more.
        """
        cover, height_m = _cover_and_height(variables)
        rows, power = (values > 0) & (cover > _OPEN_COVER), 1.0
        heights = np.log(height_m[rows], dtype=np.float64)
        if rows.sum() > 4 and heights.std() > 0.01:
            (slope, _), covariance = np.polyfit(heights, np.log(values[rows] / cover[rows]), 1, cov=True)
            power = float(np.clip(slope + 2 * np.sqrt(covariance[0, 0]), 0, _HIGHEST_POWER))
        basis = cls(True, power)
        return replace(basis, offset=_OFFSET_SHARE * float(basis.of(variables).mean()))

    def of(self, variables: NDArray[np.float32]) -> NDArray[np.float32]:
        size = np.ones(len(variables), np.float32)
        if not math.isnan(self.height_power):
            cover, height_m = _cover_and_height(variables)
            size = cover * height_m**self.height_power
        return np.where(has_canopy(variables), size, np.float32(0)) if self.from_lidar else size

    def terms(self, variables: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The T and w of `Draws`, with which √target is √S times the mean plus √(S + offset) times the error."""
        size = self.of(variables)
        scale = (size + np.float32(self.offset)) * (size > 0)
        return scale, np.sqrt(size / np.where(size > 0, scale, 1))


def log_shift(values: NDArray[np.floating]) -> NDArray[np.float64]:
    """What to add to each column before its logarithm: 0 if it is positive, and else enough to make it so.

    >>> log_shift(np.array([[1.0, 0.0, -1.0], [3.0, 4.0, 3.0]])).tolist()
    [0.0, 0.2, 1.2]
    """
    known = np.ma.masked_invalid(values.astype(np.float64))
    lowest, mean = known.min(axis=0).filled(1), known.mean(axis=0).filled(1)
    return np.where(lowest > 0, 0, _SHIFT_SHARE * np.where(mean > lowest, mean - lowest, 1) - lowest)


@dataclass(frozen=True)
class Scaling:
    """Standardises predictors by the plots' means and deviations, and holds them to the plots' range."""

    centre: NDArray[np.float64]
    deviation: NDArray[np.float64]
    lowest: NDArray[np.float64]
    highest: NDArray[np.float64]

    @classmethod
    def learn(cls, raw: NDArray[np.float64]) -> Scaling:
        known = np.ma.masked_invalid(raw)
        lowest, highest = known.min(axis=0).filled(0), known.max(axis=0).filled(0)
        # A predictor that is constant or always missing becomes 0, and so has no effect.
        varies = highest > lowest
        centre = np.where(varies, known.mean(axis=0).filled(0), lowest)
        return cls(centre, np.where(varies, known.std(axis=0).filled(1), 1), lowest, highest)

    def apply(self, raw: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Standardised predictors, with 0 for missing ones, and whether each row lay far out of range."""
        held = raw.clip(self.lowest, self.highest)
        far = (np.abs(raw - held) > _FAR_DEVIATIONS * self.deviation).any(axis=1)
        return np.nan_to_num((held - self.centre) / self.deviation), far


@dataclass(frozen=True)
class Sources:
    """The variables that a model reads."""

    columns: NDArray[np.int64]
    shifts: NDArray[np.float64]
    """A variable x becomes log(x + shift), or stays as it is if its shift is NaN."""
    starts: NDArray[np.int64]
    """Each predictor is the mean of the defined variables from its start to the next, which share a shift."""

    @classmethod
    def each(cls, columns: NDArray[np.int64], shifts: NDArray[np.float64] | None = None) -> Sources:
        return cls(columns, np.full(len(columns), np.nan) if shifts is None else shifts, np.arange(len(columns)))

    def read(self, variables: NDArray[np.float32]) -> NDArray[np.float64]:
        # With a row for each variable, which is how a product stores them.
        values, predictors = variables.T[self.columns], np.empty((len(self.starts), len(variables)))
        for row, (first, end) in enumerate(pairwise([*self.starts.tolist(), len(values)])):
            own = values[first:end]
            if not math.isnan(shift := float(self.shifts[first])):
                own = np.log(np.maximum(own + shift, _TINY))
            if len(own) > 1:
                defined = own == own
                counts = defined.sum(axis=0, dtype=np.float32)
                own = np.where(defined, own, 0).sum(axis=0) / np.where(counts > 0, counts, np.nan)
            predictors[row] = own
        return predictors.T


@dataclass(frozen=True)
class Predictors:
    basis: Basis
    sources: Sources
    scaling: Scaling
    axes: NDArray[np.float64]
    """(predictors, axes). The products of each pair of these principal axes are further predictors."""
    products: Scaling

    @classmethod
    def learn(cls, variables: NDArray[np.float32], basis: Basis, sources: Sources) -> Predictors:
        raw = sources.read(variables)
        return cls(basis, sources, Scaling.learn(raw), np.zeros((raw.shape[1], 0)), Scaling(*np.zeros((4, 0))))

    def curved(self, variables: NDArray[np.float32], first: int, most_axes: int) -> Predictors:
        """Add the products of the leading principal axes of the first few predictors."""
        standard = self.apply(variables)[0]
        strengths, directions = np.linalg.eigh(standard[:, :first].T @ standard[:, :first])
        axes = directions[:, strengths > 1e-6 * len(standard)][:, ::-1][:, :most_axes]
        if not axes.size:
            return self
        # The signs that LAPACK picks differ between machines.
        axes = axes * np.sign(np.linspace(1, 2, first) @ axes)
        axes = np.pad(axes, ((0, standard.shape[1] - first), (0, 0)))
        products = Scaling.learn(_products(standard @ axes))
        # One deviation for all, so that the weak axes stay weak.
        common = np.sqrt(np.mean(products.deviation**2))
        return replace(self, axes=axes, products=replace(products, deviation=np.full_like(products.centre, common)))

    def apply(self, variables: NDArray[np.float32]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The predictors, and whether each row lay far out of the plots' range."""
        standard, far = self.scaling.apply(self.sources.read(variables))
        return np.hstack([standard, self.products.apply(_products(standard @ self.axes))[0]]), far


def _products(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Weighted so that a prior on them does not depend on how the axes are turned."""
    a, b = np.triu_indices(scores.shape[1])
    return scores[:, a] * scores[:, b] * np.where(a == b, 1, np.sqrt(2))
