"""`mapper predict` and `mapper validate`."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.api.evaluation import FILES, Evaluation, check_by, clear_results
from mapper.api.field_data import FieldData, LeftOut, target_columns
from mapper.api.lidar_options import LidarOptions
from mapper.api.networks import check_datum, warn_of_uncalibrated
from mapper.api.options import Sources, as_list, check_run, claim_table
from mapper.api.plot_source import PlotSource
from mapper.api.screening import Screening, check_biomass_unit
from mapper.cells.measurements import Measurements
from mapper.engine.workers import core_count
from mapper.errors import InputError, choices, listing
from mapper.field.formats import table_location
from mapper.field.plots import plot_ids
from mapper.field.table import Reading, write_table
from mapper.models import calibration
from mapper.models.folds import Folds, make_folds
from mapper.models.model import Model, claim_model_folder
from mapper.models.network.devices import choose_device
from mapper.models.network.samples import Footprint
from mapper.progress import Listener, Stage
from mapper.quality import Quality
from mapper.storage import Location, PathLike

_MARK = ".mapper-validation"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationSummary:
    targets: dict[str, dict[str, Any]]
    """For each target: `plots`, the `validation` scores, the same `by` group, and those after `calibration` or None."""
    output: str | None
    """The folder of the report, and of the calibrated model."""
    left_out: tuple[LeftOut, ...]


def predict(
    plots: PathLike,
    *,
    model: PathLike,
    output: PathLike | None = None,
    lidar: Sources | None = None,
    columns: Mapping[str, str] | None = None,
    fill: Mapping[str, object] | None = None,
    units: Mapping[str, str] | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    delivery: Mapping[str, object] | None = None,
    device: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> dict[str, NDArray[Any]]:
    """Predict a model's targets at plots. Returns the table's columns, and writes it as CSV to `output`.

    A plot with no lidar keeps its row, with blanks and the flag for no data.
    """
    check_run(workers, seed)
    fitted = Model.load(Location.of(model))
    reading, delivered = Reading(columns or {}, fill or {}, units or {}), LidarOptions.of(source_crs, heights, delivery)
    source = PlotSource(plots, reading, lidar, delivered, workers, progress)
    device = choose_device(device, for_network=fitted.card.network is not None)
    file = None if output is None else claim_table(Location.of(output), table_location(plots)[:1], overwrite=overwrite)
    data, measured = _measure(fitted, source, source.read({}, fitted.card.predictors), device, Screening())
    warn_of_uncalibrated(fitted)
    found: dict[str, NDArray[Any]] = {}
    quality = measured.quality.copy()
    for target, prediction in fitted.predict(measured, _plot_sites(fitted, data), seed).items():
        found |= prediction.columns(target)
        quality[prediction.extrapolated] |= Quality.EXTRAPOLATED.value
    quality |= fitted.doubts(data.measured, len(quality))
    found |= {"quality": quality, "coverage": measured.coverage, "point_density": measured.density_per_m2}
    for flag in Quality:
        data.warn(quality & flag.value > 0, f"are flagged {flag.label}")
    result = {"plot_id": np.array(plot_ids(data.table))}
    for name, column in found.items():
        blank = {"quality": Quality.NO_DATA.value, "coverage": 0}.get(name, np.nan)
        result[name] = np.full(len(data.table.rows), blank, column.dtype)
        result[name][data.rows] = column
    if file:
        write_table(file, list(result), zip(*result.values(), strict=True))
    return result


def validate(
    plots: PathLike,
    *,
    model: PathLike,
    target: str | Iterable[str] | None = None,
    calibrate: bool = False,
    by: str | Iterable[str] | None = None,
    screening: Mapping[str, object] | None = None,
    output: PathLike | None = None,
    lidar: Sources | None = None,
    columns: Mapping[str, str] | None = None,
    fill: Mapping[str, object] | None = None,
    units: Mapping[str, str] | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    delivery: Mapping[str, object] | None = None,
    device: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> ValidationSummary:
    """Score a model on plots that it has not seen, and write the report to the folder `output`.

    With `calibrate`, that folder also gets a copy of the model that is calibrated on them.
    """
    check_run(workers, seed)
    if calibrate and output is None:
        raise InputError("--calibrate needs --output, the folder of the calibrated model.")
    fitted, limits = Model.load(Location.of(model)), Screening.parse(screening)
    reading, delivered = Reading(columns or {}, fill or {}, units or {}), LidarOptions.of(source_crs, heights, delivery)
    source = PlotSource(plots, reading, lidar, delivered, workers, progress)
    device = choose_device(device, for_network=fitted.card.network is not None)
    wanted = target_columns(as_list(target) or fitted.targets)
    for name in wanted:
        if name not in fitted.targets:
            raise InputError(f"The model has no target {name!r}. {choices(name, fitted.targets)}")
    folder = None if output is None else Location.of(output)
    if folder and calibrate:
        claim_model_folder(folder, FILES, overwrite=overwrite)
    elif folder:
        _claim_report_folder(folder, overwrite=overwrite)
    data = source.read(wanted, fitted.card.predictors)
    check_by(data, as_list(by))
    every, measured = _measure(fitted, source, data, device, limits)
    data = _independent(fitted, limits.screen(every, measured, limits.validation_years))
    measured = measured[np.isin(every.rows, data.rows)]
    check_biomass_unit(data)

    predictions = fitted.predict(measured, _plot_sites(fitted, data), seed)
    folds = Folds.rotating("independent plots", np.zeros(len(data.plots), np.int64))
    evaluation = Evaluation(data, folds, {name: predictions[name].interval for name in wanted}, as_list(by))
    results: dict[str, dict[str, Any]] = {}
    for name, observed in data.values.items():
        if not (scores := evaluation.overall(name)):
            raise InputError(f"No plot that is left has a value of {name}. Name the other targets with --target.")
        groups = {c: {g: asdict(s) for g, s in found.items()} for c, found in evaluation.breakdown(name).items()}
        results[name] = {
            "plots": int(np.isfinite(observed).sum()),
            "validation": scores,
            "by": groups,
            "calibration": None,
        }
    if folder and calibrate:
        calibrated = _save_calibrated(fitted, evaluation, measured, folder, seed)
        results = {name: result | {"calibration": calibrated.overall(name)} for name, result in results.items()}
    elif folder:
        (folder / _MARK).write_bytes(b"")
        clear_results(folder)
        evaluation.write(folder, f"Model {fitted.card.kind} on independent plots", fitted.card.fit)
    return ValidationSummary(results, str(folder) if folder else None, data.left_out)


def _claim_report_folder(folder: Location, *, overwrite: bool) -> None:
    folder.require_writable()
    if taken := [folder / name for name in FILES if (folder / name).exists()]:
        if not (folder / _MARK).exists():
            raise InputError(f"{taken[0]} is not from `mapper validate`, so it stays. Choose another output.")
        if not overwrite:
            raise InputError(f"{folder} already holds a report. Add --overwrite, or choose another output.")


def _measure(
    model: Model, source: PlotSource, data: FieldData, device: str, screening: Screening
) -> tuple[FieldData, Measurements]:
    network = model.card.network

    def footprint(placed: FieldData) -> Footprint:
        assert network
        check_datum(model, placed.files, source.heights)
        return network.footprint

    data, _ = source.scan(
        data,
        model.card.settings,
        variables=network is None,
        footprint_of=footprint if network else None,
        least_coverage=screening.least_coverage,
    )
    if network is None:
        return data, data.measured
    stage = Stage(source.listener, "Predicting", len(data.scans), "plots")
    cutouts = stage.counting(scan.cutout for scan in data.scans if scan.cutout)
    return data, network.estimate(cutouts, model.network_on(device, core_count(source.workers)))


def _independent(model: Model, data: FieldData) -> FieldData:
    card = model.card
    seen = np.isin(data.row_digests, card.seen_rows) if card.predictors else card.has_seen(data.lonlat)
    if seen.all():
        raise InputError(
            "The model has learnt from every one of these plots, so they would flatter it. Give other plots."
        )
    return data.without(np.where(seen, "is where one of the model's own plots was", ""))


def _save_calibrated(
    model: Model, before: Evaluation, measured: Measurements, folder: Location, seed: int
) -> Evaluation:
    """Returns the results of a calibration that is made without each fold in turn."""
    data, card = before.data, model.card
    sites, folds = data.grouping.sites, make_folds("auto", data.grouping, seed)
    parts, held_out = dict(model.parts), {}
    for target, observed in data.values.items():
        estimates, _ = parts[target].estimates(measured, model.targets.index(target))
        if not calibration.can_calibrate(estimates, observed):
            raise InputError(
                f"Calibrating {target} needs {calibration.FEWEST_PLOTS} wooded plots with a value. Add plots."
            )
        rng = np.random.default_rng(seed)
        parts[target] = replace(parts[target], calibration=calibration.calibrate(estimates, observed, sites, rng))
        held_out[target] = calibration.cross_calibrated(measured, estimates, observed, sites, folds.of_plot, seed)
    after = replace(before, folds=replace(folds, design=f"calibrated, {folds.design}"), held_out=held_out)
    if len(data.sites.names) == 1:
        _log.warning("The plots are at one site, so the intervals leave out how other sites differ.")
    known = model.applicability
    applicability = known.with_plots(data.measured.variables) if known else data.learn_applicability()
    calibrated = replace(model, parts=parts, applicability=applicability)
    # These plots set the distance over which cells share an effect, unless some target still has its own sites.
    kept, other = (card.sites, data.sites) if calibrated.has_site_effects else (data.sites, card.sites)
    facts = {t: {"plots": int(np.isfinite(v).sum())} | after.facts(t) for t, v in data.values.items()}
    changes = {
        "fit": card.fit | facts,
        "sites": kept,
        "earlier_lonlat": card.earlier_lonlat + other.plot_lonlat,
        "seen_rows": card.seen_rows + data.row_digests,
        "flight_months": card.flight_months + data.flight_months,
    }
    clear_results(folder)
    replace(calibrated, card=card.model_copy(update=changes)).save(folder, model.read_weights())
    after.write(folder, f"Model {card.kind}, calibrated", facts)
    return after


def _plot_sites(model: Model, data: FieldData) -> NDArray[np.int64]:
    """By name where the table has a site column, and else by location, as for a map's cells."""
    sites, plots = model.card.sites, data.plots
    if plots[0].site:
        new = sorted({plot.site for plot in plots}.difference(sites.names))
        if new and len(sites.names) > 1 and model.has_site_effects:
            _log.warning(f"The model has no plots at {listing(new)}, so intervals there allow for a new site.")
        return np.array([sites.number_or_group(plot.site) for plot in plots])
    if not data.placed:
        return np.full(len(plots), -1)
    maps = {plot_crs: model.site_map(plot_crs) for plot_crs in {plot.crs for plot in data.placed}}
    return np.concatenate([maps[plot.crs].assign(plot.centre_m) for plot in data.placed])
