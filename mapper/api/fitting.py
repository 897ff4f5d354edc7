"""`mapper fit`."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from mapper.api.options import Sources, as_list, check_run
from mapper.api.plot_tables import HELD_OUT, FieldData, target_columns
from mapper.api.training import NetworkFit
from mapper.engine.placing import place_plots
from mapper.engine.plots import measure_plots
from mapper.errors import InputError, choices
from mapper.field.plots import read_plots
from mapper.models.model import KINDS, Card, Model, claim_model_folder
from mapper.models.network.devices import choose_device
from mapper.models.regression.predictors import has_canopy
from mapper.models.validation import make_folds
from mapper.progress import Listener
from mapper.settings import Heights, Settings
from mapper.storage import Location, PathLike


@dataclass(frozen=True)
class FitSummary:
    output: str
    sites: int
    cell_m: int
    """The default cell size of its maps."""
    targets: dict[str, dict[str, Any]]
    """For each target: `plots`, `validation` or None, and the HBM's `convergence` or a network's best `epoch`."""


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
    training: Mapping[str, object] | None = None,
    init: PathLike | None = None,
    pretrain: Sources | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    device: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> FitSummary:
    """Fit a model of each target on field plots, validate it, and save it in the folder `output`.

    A target is a column's name, or `name=column`. Calling it again resumes a network's unfinished training.
    docs/commands.md describes the options.
    """
    check_run(workers, seed)
    model = check_kind(model)
    chosen, kind, folder = Settings.parse(settings), Heights.parse(heights), Location.of(output)
    if model == "hbm" and (training or init is not None or pretrain):
        raise InputError("--training, --init and --pretrain are for networks. Name one with --model.")
    device = choose_device(device, for_network=model != "hbm")
    table, values = read_plots(Location.of(plots), target_columns(as_list(target)), columns or {})
    if model == "hbm":
        data = FieldData(table, place_plots(table, as_list(lidar), source_crs, chosen, kind), values)
        card = _fit_hbm(data, chosen, kind, cv, folder, seed, workers, overwrite, progress)
    else:
        network = NetworkFit.of(model, training, init, pretrain, chosen, kind, device, seed, workers, progress)
        placed = place_plots(table, as_list(lidar), source_crs, chosen, kind, circles=True)
        card = network.run(FieldData(table, placed, values), cv, folder, overwrite=overwrite)
    return FitSummary(str(folder), len(card.sites.names), card.footprint_m, card.fit)


def check_kind(kind: str) -> str:
    if kind.lower() not in KINDS:
        raise InputError(f"There is no kind of model {kind!r}. {choices(kind, KINDS)}")
    return kind.lower()


def _fit_hbm(
    data: FieldData,
    settings: Settings,
    heights: Heights,
    cv: str | int,
    folder: Location,
    seed: int,
    workers: int | None,
    overwrite: bool,
    listener: Listener | None,
) -> Card:
    folds = make_folds(cv, data.site_numbers, data.places, seed)
    claim_model_folder(folder, [HELD_OUT], overwrite=overwrite)
    measured = measure_plots(data.plots, data.placed, settings, heights, workers=workers, listener=listener)
    data.warn_of_unused(has_canopy(measured.variables))

    from mapper.models.regression.fitting import fit_targets  # PyMC takes seconds to load

    fits = fit_targets(data.values, measured, data.site_numbers, folds, seed=seed, listener=listener)
    card = data.card(
        "hbm",
        settings,
        measured,
        {
            t: {"plots": f.plots, "convergence": asdict(f.convergence), "validation": f.scores and asdict(f.scores)}
            for t, f in fits.items()
        },
    )
    Model(card, {t: f.posterior for t, f in fits.items()}).save(folder)
    data.write_held_out(folder, {t: f.held_out for t, f in fits.items()}, folds)
    return card
