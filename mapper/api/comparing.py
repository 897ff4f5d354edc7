"""`mapper compare`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from mapper.api.evaluation import FILES, LEFT_OUT, REPORT, SCORE_NAMES, SCORES, Evaluation, clear_results
from mapper.api.field_data import LeftOut, target_columns
from mapper.api.lidar_options import LidarOptions
from mapper.api.options import Sources, as_list, check_range, check_run
from mapper.api.plot_source import PlotSource
from mapper.api.screening import Screening
from mapper.api.study import Study, Validation, check_options
from mapper.api.training import NetworkFit
from mapper.errors import InputError
from mapper.field.table import Reading, write_table
from mapper.models.kinds import NETWORKS, STEPWISE, check_kind
from mapper.models.model import TRAINING_FOLDER, claim_model_folder
from mapper.models.network.devices import choose_device
from mapper.models.regression.options import SETS, Names, Recipe, Schedule
from mapper.models.scores import Scores, resampled_rmse, score
from mapper.progress import Listener
from mapper.settings import Settings
from mapper.storage import Location, PathLike

COMPARISON = "comparison.csv"
MOST_REPEATS = 100
_MARK = ".mapper-comparison"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    output: str
    design: str
    rows: list[dict[str, Any]]
    """Those of comparison.csv: one for each target and model."""
    left_out: tuple[LeftOut, ...]


@dataclass(frozen=True)
class _Entry:
    """One row of the table, and the runs behind it by their folders' names."""

    kind: str
    variables: str
    runs: Mapping[str, Recipe | NetworkFit]


def compare(
    plots: PathLike,
    *,
    target: str | Iterable[str],
    output: PathLike,
    lidar: Sources | None = None,
    predictors: str | Iterable[str] | None = None,
    model: str | Iterable[str] = ("hbm", *STEPWISE, "rf"),
    variables: str | Iterable[str] | None = None,
    fixed: Mapping[str, Names] | None = None,
    varying: Mapping[str, Names] | None = None,
    sampler: Mapping[str, object] | None = None,
    repeats: int = 1,
    cv: str | int = "auto",
    split: str | None = None,
    by: str | Iterable[str] | None = None,
    columns: Mapping[str, str] | None = None,
    fill: Mapping[str, object] | None = None,
    units: Mapping[str, str] | None = None,
    screening: Mapping[str, object] | None = None,
    settings: Mapping[str, object] | None = None,
    training: Mapping[str, object] | None = None,
    pretrain: Sources | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    delivery: Mapping[str, object] | None = None,
    device: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> Comparison:
    """Score each kind of `model`, with each set of `variables`, on the same plots and folds.

    Every model is saved in a folder of its own under `output`. Differences are from the first. Calling it again
    resumes the training of networks. docs/validation.md describes the results.
    """
    check_run(workers, seed)
    check_range("--repeats", repeats, 1, MOST_REPEATS)
    kinds, targets = list(dict.fromkeys(map(check_kind, as_list(model)))), target_columns(as_list(target))
    if not kinds or str(cv).lower() == "none":
        raise InputError("A comparison needs at least one --model, and a --cv other than none.")
    of_regression = {"predictors": predictors, "variables": variables, "fixed": fixed, "varying": varying}
    check_options(kinds, targets, of_regression | {"training": training, "pretrain": pretrain})
    chosen, folder = Settings.parse(settings), Location.of(output)
    device = choose_device(device, for_network=not set(kinds).isdisjoint(NETWORKS))
    reading, delivered = Reading(columns or {}, fill or {}, units or {}), LidarOptions.of(source_crs, heights, delivery)
    source = PlotSource(plots, reading, lidar, delivered, workers, progress)
    validation = Validation(cv, split, as_list(by), Screening.parse(screening), seed)
    data = source.read(targets, as_list(predictors), as_list(split))
    validation.check(data)

    entries, network = [], None
    for kind in kinds:
        if kind in NETWORKS:
            network = NetworkFit.of(kind, training, None, pretrain, chosen, source, device, seed)
            runs = {f"{kind}-seed{number}": replace(network, seed=number) for number in range(seed, seed + repeats)}
            entries.append(_Entry(kind, "points", runs))
            continue
        for number, names in enumerate(dict.fromkeys(as_list(variables) or [""]), 1):
            recipe = Recipe.of(kind, data.predictors, names, fixed, varying, Schedule.parse(sampler))
            ending = names and f"-{names.lower() if names.lower() in SETS else f'set{number}'}"
            entries.append(_Entry(kind, names or "default", {kind + ending: recipe}))
    _claim(folder, entries, overwrite=overwrite)
    wants_variables = not set(kinds).issubset(NETWORKS)
    study = Study.prepare(source, data, chosen, validation, variables=wants_variables, network=network)
    return _run(study, entries, folder)


def _claim(folder: Location, entries: Sequence[_Entry], *, overwrite: bool) -> None:
    folder.require_writable()
    ours = (folder / _MARK).exists()
    for name in (COMPARISON, *FILES):
        if not ours and (folder / name).exists():
            raise InputError(f"{folder / name} is not part of a comparison, so it stays. Choose another output.")
    if (folder / COMPARISON).exists() and (folder / _MARK).read_bytes() and not overwrite:
        raise InputError(f"{folder} already holds a comparison. Add --overwrite, or choose another output.")
    for name in (name for entry in entries for name in entry.runs):
        claim_model_folder(folder / name, FILES, overwrite=ours or overwrite)


def _run(study: Study, entries: Sequence[_Entry], folder: Location) -> Comparison:
    """A model that cannot be fitted does not cost the user the others."""
    (folder / _MARK).write_bytes(b"")
    (folder / COMPARISON).remove()
    clear_results(folder)
    results, failures = [], []
    for entry in entries:
        try:
            results.append((entry, [_fit(study, run, folder / name) for name, run in entry.runs.items()]))
        except InputError as error:
            failures.append(f"{next(iter(entry.runs))} could not be fitted: {error}")
            _log.warning(failures[-1])
    rows = [row for target in study.data.values for row in _overall_rows(study, target, results)]
    if not rows:
        raise InputError(failures[0] if failures else "No plot could be scored. Add plots, or change --screening.")
    _write(study, folder, rows, [row for target in study.data.values for row in _group_rows(target, results)])
    if failures:
        raise InputError(f"{failures[0]} The other models are compared in {folder / COMPARISON}.")
    for name in (name for entry in entries for name in entry.runs):
        (folder / name / TRAINING_FOLDER).remove()
    (folder / _MARK).write_bytes(b"finished")
    return Comparison(str(folder), study.folds.design, rows, study.data.left_out)


def _fit(study: Study, run: Recipe | NetworkFit, folder: Location) -> Evaluation:
    return (study.fit_regression(run, folder) if isinstance(run, Recipe) else study.fit_network(run, folder))[1]


def _medians(runs: Sequence[Scores]) -> dict[str, Any]:
    columns = {name: [asdict(scores)[name] for scores in runs] for name in SCORE_NAMES}
    medians = {name: None if None in column else float(np.median(column)) for name, column in columns.items()}
    return medians | {"plots": runs[0].plots}


def _group_rows(target: str, results: Sequence[tuple[_Entry, Sequence[Evaluation]]]) -> list[dict[str, Any]]:
    rows = []
    for entry, evaluations in results:
        breakdowns = [evaluation.breakdown(target) for evaluation in evaluations]
        for by, groups in breakdowns[0].items():
            for group in groups:
                names = {"target": target, "model": entry.kind, "variables": entry.variables, "by": by, "group": group}
                rows.append(names | _medians([breakdown[by][group] for breakdown in breakdowns]))
    return rows


def _overall_rows(
    study: Study, target: str, results: Sequence[tuple[_Entry, Sequence[Evaluation]]]
) -> list[dict[str, Any]]:
    """Medians over each entry's runs, and a paired bootstrap of its RMSE against the first entry's."""
    results = [(entry, runs) for entry, runs in results if runs[0].overall(target)]
    errors = [np.array([run.held_out[target][0] for run in runs]) - study.data.values[target] for _, runs in results]
    if not errors:
        return []
    scored = ~np.isnan(np.vstack(errors)).any(axis=0)
    units = study.data.grouping[scored].units
    resampled = [np.median(resampled_rmse(found[:, scored], units, study.validation.seed), axis=0) for found in errors]
    rows: list[dict[str, Any]] = []
    for (entry, runs), rmse in zip(results, resampled, strict=True):
        scores = list(filter(None, (score(study.data.values[target], run.held_out[target]) for run in runs)))
        row: dict[str, Any] = {"target": target, "model": entry.kind, "variables": entry.variables, "runs": len(runs)}
        row |= _medians(scores)
        low, high = np.quantile(rmse - resampled[0], (0.05, 0.95)).tolist()
        row |= {"rmse_lowest": min(s.rmse for s in scores), "rmse_highest": max(s.rmse for s in scores)}
        difference = row["rmse"] - (rows[0] if rows else row)["rmse"]
        row |= {"rmse_difference": difference, "rmse_difference_q05": low, "rmse_difference_q95": high}
        rows.append(row | {"folder": next(iter(entry.runs))})
    return rows


def _write(study: Study, folder: Location, rows: list[dict[str, Any]], group_rows: list[dict[str, Any]]) -> None:
    from mapper.products.report import write_comparison

    write_table(folder / SCORES, list(group_rows[0]), [list(row.values()) for row in group_rows])
    if study.data.left_out:
        write_table(folder / LEFT_OUT, LeftOut._fields, study.data.left_out)
    write_comparison(folder / REPORT, study.folds.design, rows, group_rows, study.data.left_out)
    write_table(folder / COMPARISON, list(rows[0]), [list(row.values()) for row in rows])
