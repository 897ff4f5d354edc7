"""A fitted regression of one target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.cells.measurements import Measurements
from mapper.models.draws import Draws
from mapper.models.links import Link
from mapper.models.prediction import Prediction
from mapper.models.regression.likelihood import MixedModel, Scales
from mapper.models.regression.predictors import Predictors, log_shift


@dataclass(frozen=True)
class Posterior:
    predictors: Predictors
    draws: Draws

    def predict(self, footprints: Measurements, sites: NDArray[np.int64], seed: tuple[int, ...]) -> Prediction:
        """See `Draws.predict`."""
        predictors, far = self.predictors.apply(footprints.variables)
        scale, damping = self.predictors.basis.terms(footprints.variables)
        return self.draws.predict(footprints, predictors, scale, far, sites, seed, damping)


@dataclass(frozen=True)
class Response:
    """A target on the scale of a link, standardised."""

    link: Link
    shift: float
    centre: float
    deviation: float
    values: NDArray[np.float64]
    damping: NDArray[np.floating]
    """The w of each plot, as in `Draws`."""

    @classmethod
    def of(cls, values: NDArray[np.float64], link: Link, damping: NDArray[np.floating] | None = None) -> Response:
        damping = np.ones(len(values)) if damping is None else damping
        shift = float(log_shift(values[:, None])[0]) if link is Link.LOG else 0.0
        linked = {Link.ROOT: np.sqrt, Link.LOG: np.log, Link.IDENTITY: np.positive}[link](values + shift)
        centre = float(linked @ damping / (damping @ damping))
        centred = linked - centre * damping
        # A fold's plots may all have one value.
        deviation = max(float(np.sqrt(np.mean(centred**2))), 1e-6)
        return cls(link, shift, centre, deviation, centred / deviation, damping)


@dataclass(frozen=True)
class Terms:
    """A regression on standardised predictors, and the way from its parameters to stored draws."""

    x: NDArray[np.float64]
    response: Response
    sites: NDArray[np.int64]
    fixed: Sequence[int]
    varying: Sequence[int] | None
    """The columns of x whose slopes vary by site, beside the intercept. None is no site effect at all."""

    @property
    def site_columns(self) -> int:
        """One site cannot be told from the fixed effects."""
        return 0 if self.varying is None or not np.ptp(self.sites) else 1 + len(self.varying)

    def model(self, prior_mean: NDArray[np.float64] | None = None) -> MixedModel:
        """With a prior mean, its β is the departure from that."""
        table = np.insert(self.x, 0, 1, axis=1) * self.response.damping[:, None]
        x, z = (table[:, [0, *(1 + column for column in columns or ())]] for columns in (self.fixed, self.varying))
        y = self.response.values - (0 if prior_mean is None else x @ prior_mean)
        return MixedModel.of(x, z[:, : self.site_columns], y, self.sites * (self.site_columns > 0))

    def draws(self, scales: Scales, rng: np.random.Generator, prior_mean: NDArray[np.float64] | None = None) -> Draws:
        """Complete each draw of the scales with one of the coefficients and site effects."""
        beta, effects = self.model(prior_mean).draw(scales, rng)
        beta += 0 if prior_mean is None else prior_mean
        count, root, response = len(beta), scales.site_root, self.response
        if not self.site_columns:
            effects, root = np.zeros((count, 0, 1)), np.zeros((count, 1, 1))
        coefficients = np.zeros((count, self.x.shape[1]))
        coefficients[:, list(self.fixed)] = beta[:, 1:]

        def stored(draws: NDArray[np.float64]) -> NDArray[np.float32]:
            return np.ascontiguousarray(np.moveaxis(draws, 0, -1) * response.deviation, np.float32)

        return Draws(
            intercept=stored(beta[:, 0]) + np.float32(response.centre),
            coefficients=stored(coefficients),
            varying=np.array(self.varying if self.site_columns else (), np.int64),
            site_effects=stored(effects),
            site_root=stored(root),
            sigma=stored(scales.sigma),
            link=response.link,
            shift=response.shift,
        )
