"""`mapper fit` and `mapper predict`."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mapper import crs
from mapper.api.options import Sources, as_list, check_run
from mapper.engine.plots import Placed, measure_plots, place_plots
from mapper.errors import InputError, choices, listing
from mapper.field.plots import Plot, read_plots
from mapper.field.table import write_table
from mapper.models.model import TARGET_NAME, Card, Model, claim_model_folder
from mapper.models.regression.predictors import has_canopy
from mapper.models.sites import SiteMap, Sites
from mapper.models.validation import Folds, make_folds
from mapper.products.layers import clashing_names
from mapper.progress import Listener
from mapper.quality import Quality
from mapper.settings import Heights, Settings
from mapper.storage import Location, PathLike

if TYPE_CHECKING:
    from mapper.models.training import TargetFit

KINDS = ("hbm",)
_HELD_OUT = "held_out.csv"
_UNNAMED_SITE = "all"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitSummary:
    output: str
    sites: int
    cell_m: int
    """The default cell size of its maps."""
    targets: dict[str, dict[str, Any]]
    """For each target: `plots`, `convergence`, and `validation` or None."""


def fit(
    plots: PathLike,
    *,
    target: str | Iterable[str],
    output: PathLike,
    lidar: Sources | None = None,
    model: str = "hbm",
    cv: str | int = "auto",
    columns: Mapping[str, str] | None = None,
    settings: Mapping[str, object] | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> FitSummary:
    """Fit a model of each target on field plots, validate it, and save it in the folder `output`.

    A target is a column's name, or `name=column`. docs/commands.md describes the options.
    """
    check_run(workers, seed)
    check_kind(model)
    chosen, kind, folder = Settings.parse(settings), Heights.parse(heights), Location.of(output)
    table, values = read_plots(Location.of(plots), _target_columns(as_list(target)), columns or {})
    placed = place_plots(table, as_list(lidar), source_crs, chosen, kind)
    lonlat = np.vstack([crs.transform(plot.centre_m, plot.crs, crs.LONGITUDE_LATITUDE) for plot in placed])
    sites = Sites.of([plot.site or _UNNAMED_SITE for plot in table], lonlat)
    plot_sites = np.array(sites.plot_sites)
    # Five decimals of a degree are about a metre.
    folds = make_folds(cv, plot_sites, np.unique(lonlat.round(5), axis=0, return_inverse=True)[1].ravel(), seed)
    claim_model_folder(folder, [_HELD_OUT], overwrite=overwrite)
    measured = measure_plots(table, placed, chosen, kind, workers=workers, listener=progress)
    _warn_of_unused(table, values, has_canopy(measured.variables))

    from mapper.models.training import fit_targets  # PyMC takes seconds to load

    fits = fit_targets(values, measured, plot_sites, folds, seed=seed, listener=progress)
    card = Card(
        targets=tuple(fits),
        settings=chosen,
        footprint_m=round(math.sqrt(np.median([plot.outline.area_m2 for plot in placed]))),
        density_per_m2=round(float(np.median(measured.density_per_m2)), 2),
        fit={
            t: {"plots": f.plots, "convergence": asdict(f.convergence), "validation": f.scores and asdict(f.scores)}
            for t, f in fits.items()
        },
        sites=sites,
    )
    Model(card, {t: f.posterior for t, f in fits.items()}).save(folder)
    _write_held_out(folder / _HELD_OUT, table, values, fits, folds)
    return FitSummary(str(folder), len(sites.names), card.footprint_m, card.fit)


def check_kind(kind: str) -> None:
    if kind.lower() not in KINDS:
        raise InputError(f"There is no kind of model {kind!r}. {choices(kind, KINDS)}")


def _target_columns(targets: Sequence[str]) -> dict[str, str]:
    pairs = [
        (name.strip().lower(), column if equals else name)
        for name, equals, column in (t.partition("=") for t in targets)
    ]
    if not pairs:
        raise InputError("Name the column to model with --target, such as --target agb_mg_ha.")
    for name, column in pairs:
        if not TARGET_NAME.fullmatch(name):
            raise InputError(
                f"{name!r} cannot name a layer: use letters, digits and underscores. "
                f"Give a name and the column apart, as in --target 'agb_mg_ha={column}'."
            )
    if clashes := clashing_names([name for name, _ in pairs]):
        raise InputError(f"Two layers would be called {clashes[0]!r}. Rename a target with --target NAME=COLUMN.")
    return dict(pairs)


def _warn_of_unused(
    plots: Sequence[Plot], values: Mapping[str, NDArray[np.float64]], canopy: NDArray[np.bool_]
) -> None:
    for target, column in values.items():
        for rows, reason in (
            (np.isnan(column), "have no value"),
            (~canopy & (column > 0), "have no tree in the lidar"),
        ):
            if ids := [plots[i].id for i in np.flatnonzero(rows).tolist()]:
                _log.warning(f"{len(ids)} plots {reason}, so {target} is fitted without them: {listing(ids, most=10)}.")


def _write_held_out(
    file: Location,
    plots: Sequence[Plot],
    values: Mapping[str, NDArray[np.float64]],
    fits: Mapping[str, "TargetFit"],
    folds: Folds | None,
) -> None:
    file.remove()
    if folds:
        rows = (
            [
                plot.id,
                plot.site,
                target,
                folds.of_plot[i] + 1,
                values[target][i],
                *fitted.held_out[:, i].astype(np.float32),
            ]
            for target, fitted in fits.items()
            for i, plot in enumerate(plots)
            if not np.isnan(fitted.held_out[0, i])
        )
        write_table(file, ["plot_id", "site", "target", "fold", "observed", "predicted", "q05", "q95"], rows)


def predict(
    plots: PathLike,
    *,
    model: PathLike,
    output: PathLike | None = None,
    lidar: Sources | None = None,
    columns: Mapping[str, str] | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> dict[str, NDArray[Any]]:
    """Predict a model's targets at plots. Returns the table's columns, and writes it as CSV to `output`."""
    check_run(workers, seed)
    fitted, kind, source = Model.load(Location.of(model)), Heights.parse(heights), Location.of(plots)
    table, _ = read_plots(source, {}, columns or {})
    file = None if output is None else _claim_table(Location.of(output), source, overwrite=overwrite)
    placed = place_plots(table, as_list(lidar), source_crs, fitted.card.settings, kind)
    measured = measure_plots(table, placed, fitted.card.settings, kind, workers=workers, listener=progress)
    result: dict[str, NDArray[Any]] = {"plot_id": np.array([plot.id for plot in table])}
    quality = measured.quality.copy()
    for target, prediction in fitted.predict(measured, _plot_sites(fitted.card.sites, table, placed), seed).items():
        result |= prediction.columns(target)
        quality[prediction.extrapolated] |= Quality.EXTRAPOLATED.value
    result |= {"quality": quality, "coverage": measured.coverage, "point_density": measured.density_per_m2}
    if file:
        write_table(file, list(result), zip(*result.values(), strict=True))
    return result


def _claim_table(file: Location, source: Location, *, overwrite: bool) -> Location:
    if file.is_folder() or file.resolve() == source.resolve():
        raise InputError(f"{file} is a folder or the plot table itself. Name a new CSV file as the output.")
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists. Add --overwrite to replace it, or choose another output.")
    file.parent.require_writable()
    return file


def _plot_sites(sites: Sites, plots: Sequence[Plot], placed: Sequence[Placed]) -> NDArray[np.int64]:
    """By name where the table has a site column, and else by location, as for a map's cells."""
    if plots[0].site:
        if (new := sorted({plot.site for plot in plots}.difference(sites.names))) and len(sites.names) > 1:
            _log.warning(f"The model has no plots at {listing(new)}, so intervals there allow for a new site.")
        return np.array([sites.number_or_group(plot.site) for plot in plots])
    maps = {plot_crs: SiteMap.of(sites, plot_crs, {}) for plot_crs in {plot.crs for plot in placed}}
    return np.concatenate([maps[plot.crs].assign(plot.centre_m)[0] for plot in placed])
