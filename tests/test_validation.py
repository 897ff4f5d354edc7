"""Folds, scores, reports and `mapper compare`."""

import base64
import csv
import re
from dataclasses import asdict
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn import metrics
from test_regressions import write_table

import mapper
from mapper import InputError
from mapper.models.folds import NEVER, Grouping, given_folds, make_folds
from mapper.models.scores import resampled_rmse, score


def read(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def made_up(tmp_path, count=60, **more):
    rng = np.random.default_rng(0)
    height = rng.uniform(2, 30, count)
    columns = {"plot_id": [f"{i:03}" for i in range(count)], "site": np.arange(count) % 6, "height": height}
    columns |= {"noise": rng.normal(size=count), "agb": 10 * height * rng.lognormal(0, 0.15, count)}
    return write_table(tmp_path / "plots.csv", columns | more)


def pairs_of_plots(sites):
    """200 plots in pairs 2 m apart."""
    centres = np.random.default_rng(0).uniform(0, 1e5, (100, 3)) * (1, 1, 0)
    return Grouping.located(sites, centres.repeat(2, axis=0) + np.outer(np.arange(200) % 2, (2, 0, 0)), 8)


@pytest.mark.parametrize(("cv", "count"), [("auto", 10), ("site", 25), ("loo", 100), (4, 4)])
def test_folds_keep_places_and_sites_whole(cv, count):
    sites = np.arange(200) // 8
    folds = make_folds(cv, pairs_of_plots(sites), 0).of_plot
    assert len(set(folds)) == count
    assert (folds[::2] == folds[1::2]).all()
    assert (len(set(zip(sites, folds, strict=True))) == 25) == (cv in ("auto", "site"))


def test_sites_that_share_a_place_share_a_fold():
    assert len(make_folds("site", pairs_of_plots(np.arange(200) % 6), 0).rotated) == 3


def test_without_sites_folds_are_compact_blocks():
    grouping = pairs_of_plots(np.zeros(200, int))
    folds = make_folds("auto", grouping, 0)
    assert (folds.design, np.bincount(folds.of_plot).tolist()) == ("10 folds of spatial blocks", [20] * 10)
    within = np.mean([grouping.positions[folds.of_plot == fold].var(axis=0).sum() for fold in range(10)])
    assert within < 0.15 * grouping.positions.var(axis=0).sum()


def test_a_column_gives_a_split_or_folds(caplog):
    grouping = Grouping(np.zeros(4, int), np.array([0, 1, 2, 2]), np.empty((4, 0)))
    split = given_folds("c", ["Training", "validation", "TEST", "test"], grouping, 0)
    assert (split.of_plot.tolist(), split.tuning.tolist()) == ([NEVER, NEVER, 0, 0], [False, True, False, False])
    assert (split.rotated, caplog.text) == ([], "")
    assert given_folds("c", ["1", "2", "1", "3"], grouping, 0).rotated == [0, 1, 2]
    assert "1 locations have plots on both sides" in caplog.text
    with pytest.raises(InputError, match="holds train, tset"):
        given_folds("c", ["train", "tset", "train", "train"], grouping, 0)


def test_scores_match_scikit_learn():
    observed, predicted = np.array([0, 10, 20, 50.0]), np.array([2, 8, 25, 49.0])
    found = score(np.r_[observed, np.nan], np.array([[*predicted, 1], [*predicted - 3, 1], [*predicted + 3, 1]]))
    rmse = metrics.root_mean_squared_error(observed, predicted)
    mape = metrics.mean_absolute_percentage_error(observed[1:], predicted[1:])
    expected = [4, metrics.r2_score(observed, predicted), rmse, rmse / 20, mape, 1, 0.05, 0.75]
    assert list(asdict(found).values()) == pytest.approx(expected)


def test_intervals_of_differences_hold_the_truth_when_errors_are_shared_within_sites():
    sites, inside = np.arange(30).repeat(8), []
    for rng in np.random.default_rng(0).spawn(40):
        errors = np.array([[1], [2]]) * (0.6 * rng.normal(size=(2, 30))[:, sites] + 0.8 * rng.normal(size=(2, 240)))
        low, high = np.quantile(np.diff(resampled_rmse(errors, sites, 0), axis=0), (0.05, 0.95))
        inside.append(low < 1 < high)
    assert 0.75 <= np.mean(inside) < 1


@pytest.mark.parametrize("kind", ["hbm", "hbm-stepwise", "rf"])
def test_a_fold_learns_nothing_from_its_own_plots(kind, tmp_path):
    rows = read(made_up(tmp_path))
    predictions = []
    for factor in (1, 5):
        agb = [float(row["agb"]) * (factor if row["site"] == "0" else 1) for row in rows]
        options = {"target": "agb", "predictors": ["height", "noise"], "model": kind, "overwrite": True}
        mapper.fit(made_up(tmp_path, agb=agb), output=tmp_path / "model", **options)
        predictions.append(
            [(r["predicted"], r["q95"]) for r in read(tmp_path / "model/held_out.csv") if r["site"] == "0"]
        )
    assert predictions[0] == predictions[1] != []


def test_the_test_plots_of_a_split_are_scored_by_the_saved_model_and_new_to_it(tmp_path):
    table = made_up(tmp_path, role=["test" if i % 6 == 0 or i < 12 else "" for i in range(60)])
    options = {"target": "agb", "predictors": "height", "split": "role", "output": tmp_path / "model"}
    with pytest.raises(InputError, match=r"line 15 \(plot 013\) has no role.*--fill role=train"):
        mapper.fit(table, **options)
    fitted = mapper.fit(table, fill={"role": "train"}, **options)
    again = mapper.validate(table, model=tmp_path / "model", by="role", output=tmp_path / "report").targets["agb"]
    assert (fitted.sites, fitted.targets["agb"]["plots"], again["plots"]) == (5, 40, 20)
    assert again["validation"]["rmse"] == pytest.approx(fitted.targets["agb"]["validation"]["rmse"], rel=0.01)
    assert list(again["by"]["role"]) == ["test"]
    with pytest.raises(InputError, match="is not from `mapper validate`"):
        mapper.validate(table, model=tmp_path / "model", output=tmp_path / "model", overwrite=True)


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path):
    names = ["<script>alert(1)</script>", "=1+1", r"$\frac$", "竹林", "{{ 7 * 7 }}", "_a\x01"]
    more = {"site": names * 10, "<b>share</b>": np.linspace(0, 1, 60), "noise": ["", *range(59)]}
    options = {"target": "agb", "predictors": ["height", "noise"], "by": "<b>share</b>", "output": tmp_path / "model"}
    mapper.fit(made_up(tmp_path, **more), **options)
    page = Page(tmp_path / "model/report.html")
    assert page.tags.isdisjoint({"script", "b", "link"})
    assert all(
        text in page.text for text in [*names, "By <b>share</b>", "0.2 to 0.4", "R-hat", "has no value of noise"]
    )
    charts = [
        ElementTree.fromstring(base64.b64decode(re.fullmatch("data:.*;base64,(.*)", url)[1])) for url in page.links
    ]
    assert len(charts) == 2
    assert {*names[:5], "_a"} <= set(charts[0].itertext())

    scores, held_out = read(tmp_path / "model/scores.csv"), read(tmp_path / "model/held_out.csv")
    errors = [float(row["predicted"]) - float(row["observed"]) for row in held_out if row["site"] == "'=1+1"]
    assert float(next(row for row in scores if row["group"] == "'=1+1")["bias"]) == pytest.approx(
        np.mean(errors), abs=1e-4
    )
    for by in ("all", "site", "observed agb", "<b>share</b>"):
        assert sum(int(row["plots"]) for row in scores if row["by"] == by) == 59


def test_compare_uses_the_same_folds_and_tells_real_differences(tmp_path):
    options = {"target": "agb", "predictors": ["height", "noise"], "output": tmp_path / "out"}
    options |= {"model": ["linear", "hbm"], "variables": ["all", "noise"]}
    rows = mapper.compare(made_up(tmp_path), **options).rows
    assert [row["folder"] for row in rows] == ["linear-all", "linear-set2", "hbm-all", "hbm-set2"]
    assert [row["rmse_difference_q05"] > 20 for row in rows] == [False, True, False, True]
    folds = {tuple(r["fold"] for r in read(tmp_path / "out" / row["folder"] / "held_out.csv")) for row in rows}
    assert len(folds) == 1
    alone = mapper.fit(tmp_path / "plots.csv", target="agb", predictors=["height", "noise"], output=tmp_path / "alone")
    assert alone.targets["agb"]["validation"]["rmse"] == float(read(tmp_path / "out/comparison.csv")[2]["rmse"])
    assert all(
        (tmp_path / "out" / link).exists() for link in Page(tmp_path / "out/report.html").links if "data:" not in link
    )
    for folder, message in (("out", "already holds a comparison"), ("alone", "not part of a comparison")):
        with pytest.raises(InputError, match=message):
            mapper.compare(tmp_path / "plots.csv", **options | {"output": tmp_path / folder})


def test_a_model_that_cannot_be_fitted_does_not_cost_the_others(tmp_path):
    table = made_up(tmp_path, 12, **{f"v{i}": np.random.default_rng(i).random(12) for i in range(20)})
    with pytest.raises(InputError, match=r"linear could not be fitted: .* too few.* The other models are compared"):
        mapper.compare(table, target="agb", predictors="v*", model=["linear", "mlr"], output=tmp_path / "out")
    assert [row["model"] for row in read(tmp_path / "out/comparison.csv")] == ["mlr"]


@pytest.mark.slow
def test_a_network_is_compared_by_its_median_over_seeds_on_a_split(survey, tmp_path):
    rows = read(survey / "plots.csv")
    columns = {name: [row[name] for row in rows] for name in rows[0]} | {"role": ["train"] * 60 + ["val", "test"] * 30}
    options = {"model": ["mlr", "mamba-small"], "repeats": 3, "pretrain": "none", "training": {"epochs": 1}}
    table = write_table(tmp_path / "plots.csv", columns)
    mlr, network = mapper.compare(
        table, target="agb_mg_ha", lidar=survey / "tiles", split="role", output=tmp_path / "out", **options
    ).rows
    each = sorted(float(read(tmp_path / f"out/mamba-small-seed{seed}/scores.csv")[0]["rmse"]) for seed in range(3))
    assert [network[name] for name in ("rmse_lowest", "rmse", "rmse_highest")] == each
    assert (mlr["plots"], network["plots"], network["runs"], len(set(each))) == (30, 30, 3, 3)
    assert network["coverage"] > 0.7
    assert not list((tmp_path / "out").rglob(".training"))
