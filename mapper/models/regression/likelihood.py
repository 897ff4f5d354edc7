"""The linear mixed model that every regression here is a case of.

    y = X β + Z u[site] + ε        β ~ N(0, diag(prior_sd²))        u ~ N(0, Λ Λᵀ)        ε ~ N(0, σ²)

Given the scales (prior_sd, Λ and σ) it is Gaussian, so β and u are integrated out exactly. What is left has a
few parameters, no funnel and no collinearity, and its cost does not grow with the number of plots.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Keeps a batch's arrays in the CPU's cache.
_VALUES_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Scales:
    """A batch of n sets of scales."""

    prior_sd: NDArray[np.float64]
    """(n, columns of X)"""
    site_root: NDArray[np.float64]
    """Λ, (n, columns of Z, columns of Z)"""
    sigma: NDArray[np.float64]

    def __getitem__(self, rows: slice) -> Scales:
        return Scales(self.prior_sd[rows], self.site_root[rows], self.sigma[rows])


@dataclass(frozen=True)
class Factors:
    """Cholesky factors for a batch of scales, in units of the prior deviations."""

    sites: NDArray[np.float64]
    """(n, q, sites, q + p + 1): the rows of each site's upper factor, followed by their part of [X, y]."""
    fixed: NDArray[np.float64]
    """(n, p + 1, p + 1), lower. Its last row holds the conditional mean, and its last entry the misfit."""

    @property
    def log_determinant(self) -> NDArray[np.float64]:
        """Of the covariance of y, relative to σ² I."""
        sites = np.einsum("nqsq->nqs", self.sites[..., : self.sites.shape[1]])
        return 2 * (np.log(sites).sum(axis=(1, 2)) + np.log(np.einsum("nii->ni", self.fixed)[:, :-1]).sum(axis=1))

    @property
    def misfit(self) -> NDArray[np.float64]:
        """yᵀ V⁻¹ y, for the covariance V of y."""
        return self.fixed[:, -1, -1] ** 2 - 1


@dataclass(frozen=True)
class MixedModel:
    """The sufficient statistics of some plots."""

    plots: int
    gram: NDArray[np.float64]
    """[X, y]ᵀ [X, y]"""
    site_grams: NDArray[np.float64]
    """Zᵀ [Z, X, y] of each site, (q, sites, q + p + 1)."""

    @classmethod
    def of(
        cls, x: NDArray[np.float64], z: NDArray[np.float64], y: NDArray[np.float64], sites: NDArray[np.int64]
    ) -> MixedModel:
        """`sites` numbers the plots' sites from 0. Z may have no columns."""
        table = np.column_stack([x, y])
        site_grams = np.zeros((sites.max() + 1, z.shape[1], z.shape[1] + table.shape[1]))
        np.add.at(site_grams, sites, z[:, :, None] * np.hstack([z, table])[:, None, :])
        return cls(len(y), table.T @ table, site_grams.transpose(1, 0, 2).copy())

    def factor(self, scales: Scales) -> Factors:
        (q, sites, width), count = self.site_grams.shape, len(scales.sigma)
        relative = scales.site_root / scales.sigma[:, None, None]
        rows = (relative.mT.reshape(count * q, q) @ self.site_grams.reshape(q, sites * width)).reshape(
            count, q, sites, width
        )
        rows[..., :q] = rows[..., :q] @ relative[:, None] + np.eye(q)[:, None]
        # Cholesky's elimination, on all the sites' small blocks at once.
        for k in range(q):
            rows[:, k] /= np.sqrt(rows[:, k, :, k, None])
            rows[:, k + 1 :] -= rows[:, k, :, k + 1 : q].mT[..., None] * rows[:, k, None]
        explained = rows[..., q:].reshape(count, q * sites, width - q)
        units = np.column_stack([scales.prior_sd, np.ones(count)]) / scales.sigma[:, None]
        precision = (self.gram - explained.mT @ explained) * units[:, :, None] * units[:, None, :]
        return Factors(rows, np.linalg.cholesky(precision + np.eye(width - q)))

    def log_likelihood(self, scales: Scales) -> NDArray[np.float64]:
        """Up to a constant."""
        deviances = [f.log_determinant + f.misfit for f in map(self.factor, self._batches(scales))]
        return -np.concatenate(deviances) / 2 - self.plots * np.log(scales.sigma)

    def estimate(self, scales: Scales) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean and deviation of β, given one set of scales."""
        root = self.factor(scales).fixed[0]
        spread = scales.prior_sd[0, :, None] * np.linalg.inv(root[:-1, :-1].T)
        return spread @ root[-1, :-1], np.linalg.norm(spread, axis=1)

    def draw(self, scales: Scales, rng: np.random.Generator) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """One draw of β, (n, p), and of u, (n, sites, q), for each set of scales."""
        betas, effects, q = [], [], len(self.site_grams)
        for batch in self._batches(scales):
            factors = self.factor(batch)
            mean = factors.fixed[:, -1, :-1, None]
            unit = np.linalg.solve(factors.fixed[:, :-1, :-1].mT, mean + rng.standard_normal(mean.shape))
            beta = batch.prior_sd * unit[..., 0]
            rows, weights = factors.sites.swapaxes(1, 2), np.column_stack([-beta, np.ones(len(beta))])
            mean = rows[..., q:] @ (weights / batch.sigma[:, None])[:, None, :, None]
            unit = np.linalg.solve(np.triu(rows[..., :q]), mean + rng.standard_normal(mean.shape))
            betas.append(beta)
            effects.append(unit[..., 0] @ batch.site_root.mT)
        return np.concatenate(betas), np.concatenate(effects)

    def _batches(self, scales: Scales) -> list[Scales]:
        step = max(_VALUES_AT_ONCE // (self.gram.size + self.site_grams.size), 1)
        return [scales[first : first + step] for first in range(0, len(scales.sigma), step)]
