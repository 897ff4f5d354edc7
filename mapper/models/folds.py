"""Which plots are held out together."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.errors import InputError, listing
from mapper.models.calibration import FEWEST_PLOTS

MOST_FOLDS = 10
NETWORK_FOLDS = 4
NEVER = -1
# With fewer, holding some out could not show how sites differ.
_FEWEST_SITES = 3
_ROLES = {"train": "train", "cal": "train", "fit": "train", "val": "val", "test": "test"}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Grouping:
    """What plots have in common."""

    sites: NDArray[np.int64]
    places: NDArray[np.int64]
    """A number that the plots at one location share."""
    positions: NDArray[np.float64]
    """(n, 3) in any Cartesian frame, or (n, 0) if they are unknown."""

    @classmethod
    def located(cls, sites: NDArray[np.int64], positions: NDArray[np.float64], reach: float) -> Grouping:
        """Plots within `reach` of each other are at one location."""
        from scipy.spatial import KDTree

        distinct, inverse = np.unique(positions, axis=0, return_inverse=True)
        pairs = KDTree(distinct).query_pairs(reach, output_type="ndarray")
        return cls(sites, _components(pairs, len(distinct))[inverse.ravel()], positions)

    def __getitem__(self, rows: NDArray[np.bool_]) -> Grouping:
        return Grouping(self.sites[rows], self.places[rows], self.positions[rows])

    @property
    def whole_sites(self) -> NDArray[np.int64]:
        """Numbered from 0. Sites that share a location count as one."""
        first = self.sites.max() + 1
        joined = _components(np.column_stack([self.sites, first + self.places]), int(first + self.places.max()) + 1)
        return _numbered(joined[self.sites])

    @property
    def units(self) -> NDArray[np.int64]:
        """The groups that can be taken as independent, numbered from 0: sites if there are enough, else locations."""
        sites = self.whole_sites
        return sites if sites.max() + 1 >= _FEWEST_SITES else _numbered(self.places)

    def inner_folds(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """For a model to learn its own errors from. No fold holds over half of the plots."""
        folds = _deal(self.units, MOST_FOLDS, rng)
        return folds if 2 * np.bincount(folds).max() <= len(folds) else _deal(np.arange(len(folds)), MOST_FOLDS, rng)


@dataclass(frozen=True)
class Folds:
    design: str
    of_plot: NDArray[np.int64]
    """From 0, or `NEVER`."""
    set_aside: NDArray[np.bool_]
    """Test plots, which not even the saved model is fitted on."""
    tuning: NDArray[np.bool_]
    """The plots of a given split that calibrate a network."""

    @classmethod
    def rotating(cls, design: str, of_plot: NDArray[np.int64]) -> Folds:
        none = np.zeros(len(of_plot), np.bool_)
        return cls(design, of_plot, none, none)

    @property
    def rotated(self) -> list[int]:
        """The folds that each need a fit of their own."""
        return np.unique(self.of_plot[(self.of_plot != NEVER) & ~self.set_aside]).tolist()


def make_folds(cv: str | int, grouping: Grouping, seed: int, *, for_network: bool = False) -> Folds:
    """Plots at one location always share a fold. A network learns its intervals from them, so its sites stay whole."""
    cv, rng = check_cv(cv), np.random.default_rng(seed)
    sites, places = grouping.whole_sites, _numbered(grouping.places)
    site_count = int(sites.max()) + 1

    def named(of_plot: NDArray[np.int64], what: str) -> Folds:
        return Folds.rotating(f"{of_plot.max() + 1} folds of {what}", of_plot)

    if cv == "none":
        return Folds.rotating("not validated", np.full(len(sites), NEVER))
    if cv == "site":
        if site_count == 1:
            raise InputError("--cv site needs plots at two or more separate sites. Use --cv loo, or a number of folds.")
        return Folds.rotating("one site left out at a time", sites)
    if cv == "auto":
        most = NETWORK_FOLDS if for_network else MOST_FOLDS
        if len(sites) - np.bincount(by_site := _deal(sites, most, rng)).max() >= FEWEST_PLOTS:
            return named(by_site, "whole sites")
        if grouping.positions.size:
            return named(_blocks(places, grouping.positions, most), "spatial blocks")
        return named(_deal(places, most, rng), "random plots")
    if for_network and site_count >= _FEWEST_SITES:
        if cv == "loo" or int(cv) > site_count:
            raise InputError(
                f"A network's folds keep sites whole, and these plots have {site_count} sites. "
                f"Use --cv site, or at most {site_count} folds."
            )
        return named(_deal(sites, int(cv), rng), "whole sites")
    if cv == "loo":
        return Folds.rotating("one plot left out at a time", places)
    return named(_deal(places, int(cv), rng), "random plots")


def check_cv(cv: str | int) -> str:
    text = str(cv).lower()
    if text not in ("auto", "site", "loo", "none") and not (text.isdecimal() and int(text) >= 2):
        raise InputError(f"--cv must be auto, site, loo, none or a number of folds from 2, not {text!r}.")
    return text


def given_folds(column: str, labels: Sequence[str], grouping: Grouping, seed: int) -> Folds:
    """Labels that begin like train, val and test are one split. Any others each name a fold."""
    names, of_plot = np.unique([label.casefold() for label in labels], return_inverse=True)
    roles = np.array([next((r for start, r in _ROLES.items() if name.startswith(start)), "") for name in names])
    if len(names) < 2 or ("train" in roles and ("" in roles or set(roles) == {"train"})):
        raise InputError(
            f"--split {column} holds {listing(names)}. Use train, val and test, or the names of two or more folds."
        )
    folds = Folds.rotating(f"{len(names)} folds given by {column}", of_plot)
    if "train" in roles:
        test = roles[of_plot] == ("test" if "test" in roles else "val")
        tuning = (roles[of_plot] == "val") & ~test
        if not tuning.any():
            tuning[~test] = _deal(grouping[~test].units, NETWORK_FOLDS, np.random.default_rng(seed)) == 0
        folds = Folds(f"the test plots of {column}", np.where(test, 0, NEVER), test, tuning)
    sides = np.unique(np.column_stack([grouping.places, folds.of_plot]), axis=0)
    if shared := np.count_nonzero(np.bincount(sides[:, 0]) > 1):
        _log.warning(f"{shared} locations have plots on both sides of --split {column}, which flatters the scores.")
    return folds


def _numbered(groups: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.unique(groups, return_inverse=True)[1]


def _components(pairs: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def _deal(groups: NDArray[np.int64], most: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Give the groups, largest first, each to the fold with the fewest plots."""
    sizes = np.bincount(groups)
    shuffled = rng.permutation(len(sizes))
    load, fold_of_group = np.zeros(min(most, len(sizes))), np.zeros(len(sizes), np.int64)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold_of_group[group] = load.argmin()
        load[fold_of_group[group]] += sizes[group]
    return fold_of_group[groups]


def _blocks(places: NDArray[np.int64], positions: NDArray[np.float64], most: int) -> NDArray[np.int64]:
    """Compact blocks with equal numbers of locations, by cutting each part across its longest direction."""
    centres = positions[np.unique(places, return_index=True)[1]]

    def cut(members: NDArray[np.int64], count: int) -> list[NDArray[np.int64]]:
        if count == 1:
            return [members]
        offsets = centres[members] - centres[members].mean(axis=0)
        direction = np.linalg.eigh(offsets.T @ offsets)[1][:, -1]
        ordered = members[np.argsort(offsets @ direction * np.sign(direction[np.abs(direction).argmax()]))]
        half = count // 2
        first, second = np.split(ordered, [len(members) * half // count])
        return cut(first, half) + cut(second, count - half)

    block_of_place = np.empty(len(centres), np.int64)
    for number, members in enumerate(cut(np.arange(len(centres)), min(most, len(centres)))):
        block_of_place[members] = number
    return block_of_place[places]
