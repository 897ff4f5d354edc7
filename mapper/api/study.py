"""Screened plots and their folds, on which `fit` and `compare` make each of their models."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.api.evaluation import Evaluation, check_by, clear_results
from mapper.api.field_data import FieldData
from mapper.api.networks import warn_of_uncalibrated
from mapper.api.plot_source import PlotSource
from mapper.api.screening import Screening, check_biomass_unit
from mapper.api.training import NetworkFit
from mapper.engine.workers import core_count
from mapper.errors import InputError, listing
from mapper.models.correlation import Correlation
from mapper.models.folds import Folds, Grouping, check_cv, given_folds, make_folds
from mapper.models.kinds import NETWORKS, STEPWISE
from mapper.models.model import Card, Model
from mapper.models.network.samples import Footprint
from mapper.models.regression.options import Recipe
from mapper.models.regression.predictors import has_canopy
from mapper.models.target import TargetFit
from mapper.products.carbon import AGB
from mapper.settings import Settings
from mapper.storage import Location

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    """The options that say how models are judged."""

    cv: str | int
    split: str | None
    by: Sequence[str]
    screening: Screening
    seed: int

    def check(self, data: FieldData) -> None:
        """Before any lidar is read."""
        check_by(data, self.by)
        if check_cv(self.cv) != "auto" and self.split:
            raise InputError("Give --cv or --split, not both.")
        if self.split:
            data.table.require(self.split)
            for plot, label in zip(data.plots, data.labels(self.split), strict=True):
                if not label:
                    raise InputError(f"{plot.where} has no {self.split}. Fill it in, or use --fill {self.split}=train.")

    def folds(self, data: FieldData, *, for_network: bool) -> Folds:
        if self.split:
            return given_folds(self.split, data.labels(self.split), data.grouping, self.seed)
        return make_folds(self.cv, data.grouping, self.seed, for_network=for_network)


def check_options(kinds: Sequence[str], targets: Mapping[str, str], given: Mapping[str, Any]) -> None:
    """Refuse the options, by name, that none of these kinds of model would heed."""
    networks = [kind for kind in kinds if kind in NETWORKS]
    if not networks and any(given.get(name) for name in ("training", "init", "pretrain")):
        raise InputError("--training, --init and --pretrain are for networks. Name one with --model.")
    if networks and given["predictors"]:
        raise InputError(f"{networks[0]} reads points, and not --predictors. Choose another --model.")
    if given["variables"] and len(networks) == len(kinds):
        raise InputError(f"{networks[0]} reads points, and not --variables. Leave that out.")
    for option in filter(given.get, ("fixed", "varying")):
        if not set(kinds) & set(STEPWISE):
            raise InputError(f"--{option} is for the models {listing(STEPWISE)}. Name one with --model.")
        if others := [name for name in given[option] if name.lower() not in targets]:
            if len(others) == len(given[option]):
                raise InputError(f"--{option} names no target of this fit. Write it as {next(iter(targets))}=H90,CC.")
            _log.warning(f"--{option} is not used for {listing(others)}, which is not a target here.")
    if AGB not in targets and not given["predictors"]:
        _log.info(f"No target is {AGB}, so no carbon layer will result. If one is biomass, use --target {AGB}=COLUMN.")


@dataclass(frozen=True)
class Study:
    source: PlotSource
    settings: Settings
    validation: Validation
    data: FieldData
    footprint: Footprint | None
    folds: Folds
    scorable: NDArray[np.bool_]

    @classmethod
    def prepare(
        cls,
        source: PlotSource,
        data: FieldData,
        settings: Settings,
        validation: Validation,
        *,
        variables: bool,
        network: NetworkFit | None,
    ) -> Study:
        screening = validation.screening
        data, footprint = source.scan(
            data,
            settings,
            variables=variables,
            footprint_of=network.footprint if network else None,
            least_coverage=screening.least_coverage,
            sets_density=True,
        )
        measured = network.survey(data, footprint) if network and footprint else data.measured
        data, scorable = screening.scorable(screening.screen(data, measured, screening.training_years))
        check_biomass_unit(data)
        if variables and not data.predictors:
            low = ~has_canopy(data.measured.variables) & data.stocked
            reason = f"has no return above {settings.canopy_height_m:g} m, and so is predicted as 0"
            data = data.noting(np.where(low, reason, ""), "fitting")
        folds = validation.folds(data, for_network=network is not None)
        return cls(source, data.settings or settings, validation, data, footprint, folds, scorable)

    @cached_property
    def fitted_on(self) -> FieldData:
        return self.data[~self.folds.set_aside]

    @cached_property
    def grouping(self) -> Grouping:
        """Sites are numbered as in the saved model, and those that have only test plots follow."""
        own = self.fitted_on.sites.names
        numbers = {name: number for number, name in enumerate(dict.fromkeys([*own, *self.data.sites.names]))}
        return replace(self.data.grouping, sites=np.array([numbers[name] for name in self.data.site_names]))

    def fit_regression(self, recipe: Recipe, folder: Location) -> tuple[Card, Evaluation]:
        from mapper.models.regression.fitting import fit_targets  # SciPy and ArviZ are slow to load

        data, cores, seed = self.data, core_count(self.source.workers), self.validation.seed
        fits = fit_targets(
            recipe,
            data.values,
            data.measured,
            self.grouping,
            self.folds,
            seed=seed,
            cores=cores,
            listener=self.source.listener,
        )
        return self._save(recipe.kind, fits, data.measured.density_per_m2, folder)

    def fit_network(self, network: NetworkFit, folder: Location) -> tuple[Card, Evaluation]:
        """Its checkpoints stay, for the caller to remove."""
        assert self.footprint
        trained = replace(network, settings=self.settings).run(
            self.data, self.footprint, self.grouping, self.folds, folder
        )
        changes = {"network": trained.card, "earlier_lonlat": network.init.card.seen_lonlat if network.init else ()}
        return self._save(network.kind, trained.fits, trained.density_per_m2, folder, changes, trained.weights)

    def _save(
        self,
        kind: str,
        fits: Mapping[str, TargetFit],
        density_per_m2: NDArray[np.float32],
        folder: Location,
        changes: Mapping[str, Any] | None = None,
        weights: bytes | None = None,
    ) -> tuple[Card, Evaluation]:
        held_out = {target: np.where(self.scorable, fit.held_out, np.nan) for target, fit in fits.items()}
        evaluation, own = Evaluation(self.data, self.folds, held_out, self.validation.by), self.fitted_on
        card = Card(
            kind=kind,
            targets=tuple(fits),
            settings=self.settings,
            predictors=own.predictors,
            footprint_m=own.footprint_m,
            density_per_m2=None if own.predictors else round(float(np.median(density_per_m2)), 2),
            fit={target: fit.facts | evaluation.facts(target) for target, fit in fits.items()},
            sites=own.sites,
            seen_rows=own.row_digests,
            flight_months=own.flight_months,
            **(changes or {}),
        )
        parts = {target: fit.model for target, fit in fits.items()}
        for target, values in self.data.values.items() if own.placed else ():
            used = ~self.folds.set_aside & ~np.isnan(values) & has_canopy(self.data.measured.variables)
            correlation = Correlation(**card.fit[target]["correlation"])
            parts[target] = parts[target].allowing_for(correlation, self.grouping[used], self.validation.seed)
        model = Model(card, parts, own.learn_applicability())
        clear_results(folder)
        model.save(folder, weights)
        evaluation.write(folder, f"Model {kind}", card.fit)
        warn_of_uncalibrated(model)
        return card, evaluation
