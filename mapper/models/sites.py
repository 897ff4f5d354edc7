"""Which site effect a place gets."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, ConfigDict

from mapper import crs
from mapper.cells.mask import inside
from mapper.errors import InputError, choices
from mapper.storage import digest

if TYPE_CHECKING:
    import shapely

_EARTH_RADIUS_M = 6_371_000
# Sites whose plots are mingled would otherwise have a spacing near zero.
_LEAST_SPACING_M = 100.0
# Nearness is judged on a lattice of this many squares to a spacing, so that no layer locates a plot better.
_SQUARES = 4
_NEAR_SPACINGS = 1 / 3
_AMBIGUOUS = -1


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
    given_names: tuple[str, ...]
    given: tuple[tuple[int, shapely.Geometry | None], ...]
    """For each given name, its site's number and its area; None is everywhere."""

    @classmethod
    def of(cls, sites: Sites, map_crs: str, given: dict[str, shapely.Geometry | None], where: str = "") -> SiteMap:
        areas = tuple((sites.number(name, where), area) for name, area in given.items())
        if len(sites.names) == 1:
            return cls(None, {}, tuple(given), areas)
        spacing_m = sites.spacing_m()
        squares: dict[tuple[int, int], int] = {}
        positions = crs.transform(sites.plot_lonlat, crs.LONGITUDE_LATITUDE, map_crs) * _SQUARES / spacing_m
        around = np.indices((5, 5)).reshape(2, -1).T - 2
        for position, site in zip(positions, sites.plot_sites, strict=True):
            if np.isfinite(position).all():
                candidates = np.floor(position).astype(np.int64) + around
                near = np.linalg.norm(candidates + 0.5 - position, axis=1) <= _NEAR_SPACINGS * _SQUARES
                for x, y in candidates[near].tolist():
                    squares[x, y] = site if squares.get((x, y), site) == site else _AMBIGUOUS
        return cls(spacing_m, {k: site for k, site in squares.items() if site != _AMBIGUOUS}, tuple(given), areas)

    @cached_property
    def fingerprint(self) -> str:
        """Of the user's choice; the rest follows from the model."""
        return digest([(site, None if area is None else area.wkb_hex) for site, area in self.given])

    def assign(self, xy_m: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.uint16]]:
        """For (n, 2) places: the site's number or a negative group, and the given name's position from 1."""
        sites, given = np.zeros(len(xy_m), np.int64), np.zeros(len(xy_m), np.uint16)
        if self.spacing_m:
            squares, inverse = np.unique(xy_m * _SQUARES // self.spacing_m, axis=0, return_inverse=True)
            found = [self.near_plots.get((x, y), _block_group(x, y)) for x, y in squares.astype(int).tolist()]
            sites = np.array(found, np.int64)[inverse.ravel()]
        for position, (site, area) in enumerate(self.given, 1):
            within = slice(None) if area is None else inside(area, xy_m)
            sites[within], given[within] = site, position
        return sites, given


def _block_group(x: int, y: int) -> int:
    """A negative number for the block, one spacing wide, that holds a lattice square."""
    return -1 - (x // _SQUARES % (1 << 31) << 31 | y // _SQUARES % (1 << 31))
