"""Which site effect a place gets."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, ConfigDict

from mapper import crs
from mapper.errors import InputError, choices

_EARTH_RADIUS_M = 6_371_000
# Sites whose plots are mingled would otherwise have a spacing near zero.
_LEAST_SPACING_M = 100.0
# Nearness is judged on a lattice of this many squares to a spacing, so that no layer locates a plot better.
_SQUARES = 4
_NEAR_SPACINGS = 1 / 3
_AMBIGUOUS = -1
# The flag for a new site is published, so it says no more of the plots than this.
_LEAST_DISTRICT_M = 10_000.0


def geocentric_m(lonlat: ArrayLike) -> NDArray[np.float64]:
    """(n, 3) on a sphere, so that distances can be taken between plots in any CRSs."""
    lon, lat = np.radians(lonlat).reshape(-1, 2).T
    return _EARTH_RADIUS_M * np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def same_place_m(side_m: float) -> float:
    """Plots this close share over half their trees, as when one is measured again under a new id."""
    return 0.4 * side_m


class Sites(BaseModel):
    """The sites of a model's plots."""

    model_config = ConfigDict(frozen=True)

    names: tuple[str, ...]
    plot_sites: tuple[int, ...]
    plot_lonlat: tuple[tuple[float, float], ...]

    @classmethod
    def of(cls, plot_names: Sequence[str], lonlat: NDArray[np.float64]) -> Sites:
        names, numbers = np.unique(plot_names, return_inverse=True)
        return cls(names=names.tolist(), plot_sites=numbers.tolist(), plot_lonlat=lonlat.round(7).tolist())

    def spacing_m(self) -> float:
        """The median distance from a site's centre to the nearest other."""
        centres = np.zeros((len(self.names), 3))
        np.add.at(centres, list(self.plot_sites), geocentric_m(self.plot_lonlat))
        centres /= np.bincount(self.plot_sites)[:, None]
        nearest = [np.partition(np.linalg.norm(centres - centre, axis=1), 1)[1] for centre in centres]
        return max(round(float(np.median(nearest))), _LEAST_SPACING_M)

    def number(self, name: str, where: str) -> int:
        if name not in self.names:
            raise InputError(f"{where}: the model has no site {name!r}. {choices(name, self.names)}")
        return self.names.index(name)

    def number_or_group(self, name: str) -> int:
        """A known site's number, or a group of the population for all the plots of a new site."""
        return self.names.index(name) if name in self.names else -1 - zlib.crc32(name.encode())


@dataclass(frozen=True)
class SiteMap:
    """The sites of a model, laid over one CRS."""

    spacing_m: float | None
    """None if the model has one site, which then holds everywhere."""
    near_plots: dict[tuple[int, int], int]
    """The site of each lattice square that is near the plots of one site only."""
    district_m: float
    sampled: frozenset[tuple[int, int]]
    """The squares of that side which have plots in or near them."""

    @classmethod
    def of(cls, sites: Sites, map_crs: str) -> SiteMap:
        plots_m = crs.transform(sites.plot_lonlat, crs.LONGITUDE_LATITUDE, map_crs)
        is_placed = np.isfinite(plots_m).all(axis=1)
        spacing_m = sites.spacing_m() if len(sites.names) > 1 else None
        # Each plot's reach takes in all the squares that get its site.
        reach_m = max((spacing_m or 0) / 2, _LEAST_DISTRICT_M / 10)
        district_m = max(reach_m, _LEAST_DISTRICT_M)
        sampled = ((plots_m[is_placed, None] + reach_m * _around(1)) // district_m).astype(int).reshape(-1, 2)
        squares: dict[tuple[int, int], int] = {}
        for plot in np.flatnonzero(is_placed) if spacing_m else ():
            position, site = plots_m[plot] * _SQUARES / spacing_m, sites.plot_sites[plot]
            candidates = np.floor(position).astype(np.int64) + _around(2)
            near = np.linalg.norm(candidates + 0.5 - position, axis=1) <= _NEAR_SPACINGS * _SQUARES
            for x, y in candidates[near].tolist():
                squares[x, y] = site if squares.get((x, y), site) == site else _AMBIGUOUS
        near_plots = {square: site for square, site in squares.items() if site != _AMBIGUOUS}
        return cls(spacing_m, near_plots, district_m, frozenset((x, y) for x, y in sampled.tolist()))

    def assign(self, xy_m: NDArray[np.float64]) -> NDArray[np.int64]:
        """For (n, 2) places: the site's number, or a negative group."""
        if not self.spacing_m:
            return np.zeros(len(xy_m), np.int64)
        return _by_square(xy_m * _SQUARES / self.spacing_m, lambda x, y: self.near_plots.get((x, y), _group(x, y)))

    def lacks_plots(self, xy_m: NDArray[np.float64]) -> NDArray[np.bool_]:
        return _by_square(xy_m / self.district_m, lambda x, y: (x, y) not in self.sampled) > 0


def _around(reach: int) -> NDArray[np.int64]:
    return np.indices((2 * reach + 1,) * 2).reshape(2, -1).T - reach


def _by_square(positions: NDArray[np.float64], value: Callable[[int, int], int]) -> NDArray[np.int64]:
    """Asks once for each unit square that holds any of the (n, 2) positions."""
    squares = np.floor(positions).astype(np.int64)
    _, firsts, inverse = np.unique(squares @ (1 << 32, 1), return_index=True, return_inverse=True)
    return np.array([value(x, y) for x, y in squares[firsts].tolist()], np.int64)[inverse]


def _group(x: int, y: int) -> int:
    """A negative number for the block, one spacing wide, that holds a lattice square."""
    return -1 - (x // _SQUARES % (1 << 31) << 31 | y // _SQUARES % (1 << 31))
