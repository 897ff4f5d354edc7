"""`mapper predict` and `mapper validate`."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.api.networks import check_datum, warn_of_uncalibrated
from mapper.api.options import Sources, as_list, check_run
from mapper.api.plot_tables import HELD_OUT, FieldData, target_columns
from mapper.cells.measurements import Measurements
from mapper.engine.cluster import core_count
from mapper.engine.placing import place_plots
from mapper.engine.plots import check_plots, cut_plots, measure_plots
from mapper.errors import InputError, choices, listing
from mapper.field.plots import read_plots
from mapper.field.table import write_table
from mapper.models import calibration
from mapper.models.model import Model, claim_model_folder
from mapper.models.network.devices import choose_device
from mapper.models.validation import make_folds, score
from mapper.progress import Listener, Stage
from mapper.quality import Quality
from mapper.settings import Heights
from mapper.storage import Location, PathLike

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationSummary:
    targets: dict[str, dict[str, Any]]
    """For each target: `plots`, the `validation` scores, and those after `calibration` or None."""
    output: str | None
    """The folder of the calibrated model."""


def predict(
    plots: PathLike,
    *,
    model: PathLike,
    output: PathLike | None = None,
    lidar: Sources | None = None,
    columns: Mapping[str, str] | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    device: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> dict[str, NDArray[Any]]:
    """Predict a model's targets at plots. Returns the table's columns, and writes it as CSV to `output`."""
    check_run(workers, seed)
    fitted, kind, source = Model.load(Location.of(model)), Heights.parse(heights), Location.of(plots)
    device = choose_device(device, for_network=fitted.card.network is not None)
    file = None if output is None else _claim_table(Location.of(output), source, overwrite=overwrite)
    data = _read(fitted, source, {}, columns, lidar, source_crs, kind)
    measured = _measure(fitted, data, kind, device, workers, progress)
    warn_of_uncalibrated(fitted)
    result: dict[str, NDArray[Any]] = {"plot_id": np.array([plot.id for plot in data.plots])}
    quality = measured.quality.copy()
    for target, prediction in fitted.predict(measured, _plot_sites(fitted, data), seed).items():
        result |= prediction.columns(target)
        quality[prediction.extrapolated] |= Quality.EXTRAPOLATED.value
    result |= {"quality": quality, "coverage": measured.coverage, "point_density": measured.density_per_m2}
    if file:
        write_table(file, list(result), zip(*result.values(), strict=True))
    return result


def validate(
    plots: PathLike,
    *,
    model: PathLike,
    target: str | Iterable[str] | None = None,
    calibrate: bool = False,
    output: PathLike | None = None,
    lidar: Sources | None = None,
    columns: Mapping[str, str] | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    device: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> ValidationSummary:
    """Score a model on plots that it has not seen. With `calibrate`, save a copy that is calibrated on them."""
    check_run(workers, seed)
    if calibrate != (output is not None):
        raise InputError("--calibrate and --output go together: the output is the folder of the calibrated model.")
    fitted, kind = Model.load(Location.of(model)), Heights.parse(heights)
    device = choose_device(device, for_network=fitted.card.network is not None)
    wanted = target_columns(as_list(target) or fitted.targets)
    for name in wanted:
        if name not in fitted.targets:
            raise InputError(f"The model has no target {name!r}. {choices(name, fitted.targets)}")
    folder = None if output is None else Location.of(output)
    if folder:
        claim_model_folder(folder, [HELD_OUT], overwrite=overwrite)
    data = _independent(fitted, _read(fitted, Location.of(plots), wanted, columns, lidar, source_crs, kind))
    measured = _measure(fitted, data, kind, device, workers, progress)

    predictions = fitted.predict(measured, _plot_sites(fitted, data), seed)
    results = {}
    for name, observed in data.values.items():
        found = np.array([predictions[name].mean, predictions[name].q05, predictions[name].q95], np.float64)
        scores = asdict(score("independent plots", observed, found))
        results[name] = {"plots": int(np.isfinite(observed).sum()), "validation": scores, "calibration": None}
    if folder:
        _save_calibrated(fitted, data, measured, results, folder, seed)
    return ValidationSummary(results, str(folder) if folder else None)


def _read(
    model: Model,
    table: Location,
    targets: Mapping[str, str],
    columns: Mapping[str, str] | None,
    lidar: Sources | None,
    source_crs: str | None,
    heights: Heights,
) -> FieldData:
    plots, values = read_plots(table, targets, columns or {})
    radius_m = model.card.network.footprint.radius_m if model.card.network else None
    settings, circles = model.card.settings, radius_m is not None
    placed = place_plots(plots, as_list(lidar), source_crs, settings, heights, circles=circles, radius_m=radius_m)
    return FieldData(plots, placed, values)


def _measure(
    model: Model, data: FieldData, heights: Heights, device: str, workers: int | None, listener: Listener | None
) -> Measurements:
    settings, network = model.card.settings, model.card.network
    if network is None:
        return measure_plots(data.plots, data.placed, settings, heights, workers=workers, listener=listener)
    check_datum(model, data.files, heights)
    as_heights = network.footprint.reads_heights
    cutouts = cut_plots(data.placed, settings, heights, as_heights=as_heights, workers=workers, listener=listener)
    estimate = model.network_on(device, core_count(workers))
    measured = estimate(Stage(listener, "Predicting", len(cutouts), "plots").counting(cutouts))
    check_plots(data.plots, measured, settings)
    return measured


def _independent(model: Model, data: FieldData) -> FieldData:
    seen = model.card.has_seen(data.lonlat)
    if seen.all():
        raise InputError(
            "The model has learnt from every one of these plots, so they would flatter it. Give other plots."
        )
    data.warn(seen, "are where the model's own plots were, and are left out")
    data = data[~seen]
    for target, column in data.values.items():
        if np.isnan(column).all():
            raise InputError(f"No plot has a value of {target}. Name the targets that they do have with --target.")
    return data


def _save_calibrated(
    model: Model,
    data: FieldData,
    measured: Measurements,
    results: dict[str, dict[str, Any]],
    folder: Location,
    seed: int,
) -> None:
    """Adds to `results` the scores of a calibration that is made without each fold in turn."""
    sites, card = data.site_numbers, model.card
    folds = make_folds("auto", sites, data.places, seed)
    assert folds
    calibrations, held_out = dict(model.calibrations), {}
    for target, observed in data.values.items():
        estimates, _ = model.estimates(measured, target)
        if not calibration.can_calibrate(estimates, observed):
            raise InputError(
                f"Calibrating {target} needs {calibration.FEWEST_PLOTS} wooded plots with a value. Add plots."
            )
        calibrations[target] = calibration.calibrate(estimates, observed, sites, np.random.default_rng(seed))
        held_out[target] = calibration.cross_calibrated(measured, estimates, observed, sites, folds.of_plot, seed)
        results[target]["calibration"] = asdict(score(f"calibrated, {folds.design}", observed, held_out[target]))
    if len(data.sites.names) == 1:
        _log.warning("The plots are at one site, so the intervals leave out how other sites differ.")
    calibrated = replace(model, calibrations=calibrations)
    # These plots set the distance over which cells share an effect, unless some target still has its own sites.
    kept, other = (card.sites, data.sites) if calibrated.has_site_effects else (data.sites, card.sites)
    changes = {
        "calibrated": tuple(target for target in model.targets if target in calibrations),
        "fit": card.fit | {t: {"plots": r["plots"], "validation": r["calibration"]} for t, r in results.items()},
        "sites": kept,
        "earlier_lonlat": card.earlier_lonlat + other.plot_lonlat,
    }
    replace(calibrated, card=card.model_copy(update=changes)).save(folder, model.read_weights())
    data.write_held_out(folder, held_out, folds)


def _claim_table(file: Location, source: Location, *, overwrite: bool) -> Location:
    if file.is_folder() or file.resolve() == source.resolve():
        raise InputError(f"{file} is a folder or the plot table itself. Name a new CSV file as the output.")
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists. Add --overwrite to replace it, or choose another output.")
    file.parent.require_writable()
    return file


def _plot_sites(model: Model, data: FieldData) -> NDArray[np.int64]:
    """By name where the table has a site column, and else by location, as for a map's cells."""
    sites, plots = model.card.sites, data.plots
    if plots[0].site:
        new = sorted({plot.site for plot in plots}.difference(sites.names))
        if new and len(sites.names) > 1 and model.has_site_effects:
            _log.warning(f"The model has no plots at {listing(new)}, so intervals there allow for a new site.")
        return np.array([sites.number_or_group(plot.site) for plot in plots])
    maps = {plot_crs: model.site_map(plot_crs, {}) for plot_crs in {plot.crs for plot in data.placed}}
    return np.concatenate([maps[plot.crs].assign(plot.centre_m)[0] for plot in data.placed])
