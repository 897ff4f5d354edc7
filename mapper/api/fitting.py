"""`mapper fit`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mapper.api.evaluation import FILES
from mapper.api.field_data import LeftOut, target_columns
from mapper.api.lidar_options import LidarOptions
from mapper.api.options import Sources, as_list, check_run
from mapper.api.plot_source import PlotSource
from mapper.api.screening import Screening
from mapper.api.study import Study, Validation, check_options
from mapper.api.training import NetworkFit
from mapper.field.table import Reading
from mapper.models.kinds import NETWORKS, check_kind
from mapper.models.model import TRAINING_FOLDER, claim_model_folder
from mapper.models.network.devices import choose_device
from mapper.models.regression.options import Names, Recipe, Schedule
from mapper.progress import Listener
from mapper.settings import Settings
from mapper.storage import Location, PathLike


@dataclass(frozen=True)
class FitSummary:
    output: str
    sites: int
    cell_m: int | None
    """The default cell size of its maps; None for a model of a table."""
    targets: dict[str, dict[str, Any]]
    """For each target: `plots`, `validation` or None, and what its kind has to tell, as in docs/outputs.md."""
    left_out: tuple[LeftOut, ...]


def fit(
    plots: PathLike,
    *,
    target: str | Iterable[str],
    output: PathLike,
    lidar: Sources | None = None,
    predictors: str | Iterable[str] | None = None,
    model: str = "hbm",
    variables: Names | None = None,
    fixed: Mapping[str, Names] | None = None,
    varying: Mapping[str, Names] | None = None,
    sampler: Mapping[str, object] | None = None,
    cv: str | int = "auto",
    split: str | None = None,
    by: str | Iterable[str] | None = None,
    columns: Mapping[str, str] | None = None,
    fill: Mapping[str, object] | None = None,
    units: Mapping[str, str] | None = None,
    screening: Mapping[str, object] | None = None,
    settings: Mapping[str, object] | None = None,
    training: Mapping[str, object] | None = None,
    init: PathLike | None = None,
    pretrain: Sources | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    delivery: Mapping[str, object] | None = None,
    device: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> FitSummary:
    """Fit a model of each target on field plots, validate it, and save it with its report in the folder `output`.

    A target is a column's name, or `name=column`. Calling it again resumes a network's unfinished training.
    docs/commands.md describes the options.
    """
    check_run(workers, seed)
    kind, targets, folder = check_kind(model), target_columns(as_list(target)), Location.of(output)
    of_regression = {"predictors": predictors, "variables": variables, "fixed": fixed, "varying": varying}
    check_options([kind], targets, of_regression | {"training": training, "init": init, "pretrain": pretrain})
    chosen, device = Settings.parse(settings), choose_device(device, for_network=kind in NETWORKS)
    reading, delivered = Reading(columns or {}, fill or {}, units or {}), LidarOptions.of(source_crs, heights, delivery)
    source = PlotSource(plots, reading, lidar, delivered, workers, progress)
    validation = Validation(cv, split, as_list(by), Screening.parse(screening), seed)
    data = source.read(targets, as_list(predictors), as_list(split))
    validation.check(data)
    if kind in NETWORKS:
        network = NetworkFit.of(kind, training, init, pretrain, chosen, source, device, seed)
        claim_model_folder(folder, FILES, overwrite=overwrite)
        study = Study.prepare(source, data, chosen, validation, variables=False, network=network)
        card, _ = study.fit_network(network, folder)
        (folder / TRAINING_FOLDER).remove()
    else:
        recipe = Recipe.of(kind, data.predictors, variables, fixed, varying, Schedule.parse(sampler))
        claim_model_folder(folder, FILES, overwrite=overwrite)
        study = Study.prepare(source, data, chosen, validation, variables=True, network=None)
        card, _ = study.fit_regression(recipe, folder)
    return FitSummary(str(folder), len(card.sites.names), card.footprint_m, card.fit, study.data.left_out)
