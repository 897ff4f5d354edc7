"""The published method and the baselines, against statsmodels, scikit-learn, lme4 and brms."""

import csv
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from clouds import open_product
from sklearn.ensemble import RandomForestRegressor

import mapper
from mapper import InputError
from mapper.cells.measurements import Measurements
from mapper.models.folds import Grouping
from mapper.models.kinds import REGRESSIONS
from mapper.models.links import Link
from mapper.models.regression import stepwise
from mapper.models.regression.forest import Forest
from mapper.models.regression.methods import fit_regression
from mapper.models.regression.mixed import Reml
from mapper.models.regression.options import Recipe, Schedule
from mapper.models.regression.posterior import Response, Terms
from mapper.models.regression.predictors import Basis, Predictors, Sources

RECORDED = Path(__file__).with_name("recorded")
R = json.loads((RECORDED / "mixed.json").read_text())
TABLE = np.loadtxt(RECORDED / "mixed.csv", delimiter=",", skiprows=1)
SITES, Y, X = TABLE[:, 0].astype(int), TABLE[:, 1], TABLE[:, 2:].astype("f4")


def fit(kind, x=X, y=Y, sites=SITES):
    recipe = Recipe.of(kind, ["a", "b", "c"], None, {"y": "a,b"}, {"y": "b,c"}, Schedule(iterations=4000))
    grouping = Grouping(sites, np.arange(len(y)), np.empty((len(y), 0)))
    return fit_regression(recipe, "y", x, y, grouping, np.random.default_rng(0)).model


def terms(varying):
    logs = np.log(X.astype(float))
    return Terms((logs - logs.mean(axis=0)) / logs.std(axis=0), Response.of(Y, Link.LOG), SITES, [0, 1], varying)


def write_table(file, columns):
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return file


def test_least_squares_matches_statsmodels():
    own = terms(None)
    reference, found = sm.OLS(own.response.values, sm.add_constant(own.x[:, :2])).fit(), Reml.fit(own.model())
    np.testing.assert_allclose(found.coefficients, [reference.params, reference.bse], atol=1e-7)
    assert found.sigma**2 == pytest.approx(reference.scale)


@pytest.mark.parametrize(("kind", "forth", "back"), [("mlr", np.log, np.exp), ("linear", np.positive, np.positive)])
def test_predictions_and_intervals_match_statsmodels(kind, forth, back):
    design = sm.add_constant(forth(X[:, :2] if kind == "mlr" else X).astype(float))
    reference = sm.OLS(forth(Y), design).fit()
    expected = reference.get_prediction(design).summary_frame(alpha=0.1)
    found = fit(kind).predict(Measurements.given(X), 0, SITES, 0)
    # A mean, and not the median that a plain back-transform gives.
    mean = back(expected["mean"] + (kind == "mlr") * (reference.scale + expected["mean_se"] ** 2) / 2)
    for values, truth in (
        (found.mean, mean),
        (found.q05, back(expected["obs_ci_lower"])),
        (found.q95, back(expected["obs_ci_upper"])),
    ):
        assert np.median(np.abs(values - truth.clip(0)) / found.sd) < (0.01 if values is found.mean else 0.08)


def test_the_mem_matches_lme4():
    found, expected = Reml.fit(terms([1, 2]).model()), R["mem"]
    np.testing.assert_allclose(found.coefficients, [expected["estimates"], expected["errors"]], atol=2e-4)
    np.testing.assert_allclose([*found.site_sd, found.sigma], [*expected["site_sd"], expected["sigma"]], atol=5e-4)
    predicted = fit("mem").predict(Measurements.given(X), 0, SITES, 0)
    medians = (np.log(predicted.q05 * predicted.q95) / 2 - np.log(Y).mean()) / np.log(Y).std()
    np.testing.assert_allclose(medians, expected["fitted"], atol=0.06)


def test_the_published_hbm_matches_brms():
    draws, logs = fit("hbm-stepwise").posterior.draws, np.log(Y)
    root = draws.site_root / logs.std()
    site_sd = np.linalg.norm(root, axis=1)
    correlations = [(root[i] * root[j]).sum(axis=0) / site_sd[i] / site_sd[j] for i, j in ((0, 1), (0, 2), (1, 2))]
    coefficients = np.vstack([draws.intercept - logs.mean(), draws.coefficients[:2]]) / logs.std()
    for found, expected in zip(
        [*coefficients, *site_sd, *correlations, draws.sigma / logs.std()], R["posterior"], strict=True
    ):
        assert found.mean() == pytest.approx(expected["mean"], abs=0.13 * expected["sd"]), expected["variable"]
        assert found.std() == pytest.approx(expected["sd"], rel=0.12), expected["variable"]
    for plot, fold in enumerate(R["folds"]):
        rest = np.arange(len(Y)) != plot
        model = fit("hbm-stepwise", X[rest], Y[rest], SITES[rest])
        assert model.predict(Measurements.given(X[~rest]), 0, SITES[~rest], 0).mean[0] == pytest.approx(
            fold["predicted"], rel=0.015
        )


def slow_stepwise(x, y):
    def ols(columns):
        return sm.OLS(y, np.column_stack([np.ones(len(y)), x[:, columns]])).fit()

    pool, steps = [c for c in range(x.shape[1]) if ols([c]).pvalues[1] < 0.05], [[]]
    while True:
        chosen = steps[-1]
        entering = {c: ols([*chosen, c]).pvalues[-1] for c in pool if c not in chosen}
        if chosen and (leaving := ols(chosen).pvalues[1:]).max() > 0.1:
            steps.append([c for c in chosen if c != chosen[leaving.argmax()]])
        elif min(entering.values(), default=1) < 0.05:
            steps.append([*chosen, min(entering, key=entering.get)])
        else:
            return max(steps, key=lambda step: ols(step).rsquared_adj), any(len(b) < len(a) for a, b in pairwise(steps))


def test_stepwise_selection_matches_one_made_of_statsmodels_fits():
    removals = 0
    for rng in np.random.default_rng(0).spawn(12):
        x = rng.normal(size=(60, 12))
        x[:, 0] = x[:, 1] + x[:, 2] + rng.normal(0, 0.7, 60)
        y = x[:, 1] + x[:, 2] + 0.5 * x[:, 3] + rng.normal(0, 0.7, 60)
        expected, removed = slow_stepwise(x, y)
        assert stepwise.select(x, y) == expected
        removals += removed
    assert removals


def test_the_search_inside_small_sites_stays_small():
    rng = np.random.default_rng(0)
    sites, x = np.repeat(np.arange(8), [1, 2, 3, 4, 5, 6, 6, 6]), rng.normal(size=(33, 116))
    x[:, 5], x[:, 6] = 1, x[:, 7]
    y = rng.normal(size=8)[sites] * x[:, 20] + rng.normal(0, 0.001, 33)
    assert [len(stepwise.select(x[sites == site], y[sites == site])) for site in range(8)] == [0] * 4 + [1] * 4
    assert stepwise.select_varying(x, y, sites) == [20]


def test_the_stored_forest_predicts_like_scikit_learn():
    predictors = Predictors.learn(X, Basis(from_lidar=False), Sources.each(np.arange(3)))
    x = predictors.apply(X)[0]
    reference = RandomForestRegressor(20, random_state=0).fit(x[:70], Y[:70])
    forest = Forest.of(predictors, [tree.tree_ for tree in reference.estimators_])
    np.testing.assert_allclose(forest.estimates(np.tile(X, (3, 1)))[0], np.tile(reference.predict(x), 3), rtol=1e-5)


@pytest.mark.parametrize("kind", REGRESSIONS[1:])
def test_every_kind_saves_loads_predicts_and_maps_with_intervals(kind, survey, product, tmp_path):
    table, tiles, model = survey / "plots.csv", survey / "tiles", tmp_path / "model"
    # Least squares has no defence against 26 variables on 80 plots.
    options = {"model": kind, "cv": 3, "variables": "CC,H50,H95,TCHmean,TCHsq" if kind == "linear" else None}
    scores = mapper.fit(table, target="agb_mg_ha", lidar=tiles, output=model, **options).targets["agb_mg_ha"]
    assert scores["validation"]["r2"] > 0.5
    assert scores["validation"]["coverage"] > 0.75
    mapper.map(tiles, model=model, output=tmp_path / "map")
    found, usual = open_product(tmp_path / "map"), open_product(product)
    assert float(found.agb_mg_ha.mean()) == pytest.approx(float(usual.agb_mg_ha.mean()), rel=0.1)
    assert ((found.agb_mg_ha_q05 >= 0) & (found.agb_mg_ha_q95 >= found.agb_mg_ha_q05)).all()
    assert (found.agb_mg_ha.where(usual.agb_mg_ha == 0, 0) == 0).all()
    np.testing.assert_allclose(found.agb_mg_ha_draws.astype(float).mean("draw"), found.agb_mg_ha, rtol=2e-3, atol=1e-3)


@pytest.mark.slow
def test_no_model_finds_skill_in_noise(tmp_path):
    """Choosing variables before validating would give an R² of about 0.2 here."""
    rng = np.random.default_rng(0)
    columns = {"site": np.arange(50) % 5, "agb": rng.gamma(9, 9, 50)} | {
        f"v{i}": rng.gamma(9, 1, 50) for i in range(116)
    }
    table = write_table(tmp_path / "plots.csv", columns)
    assert (
        max(row["r2"] for row in mapper.compare(table, target="agb", predictors="v*", cv=4, output=tmp_path).rows)
        < 0.05
    )


@pytest.mark.parametrize("kind", REGRESSIONS)
def test_a_table_with_zeros_constant_columns_and_one_site_fits_and_predicts(kind, tmp_path):
    rng = np.random.default_rng(1)
    height = np.r_[np.zeros(6), rng.uniform(0, 30, 54)]
    columns = {"Height": height, "twice": 2 * height, "constant": np.ones(60), "skew": rng.normal(size=60)}
    table = write_table(tmp_path / "plots.csv", columns | {"AGB": 10 * height * rng.lognormal(0, 0.1, 60)})
    fitted = mapper.fit(table, target="agb", predictors="*", model=kind, cv=3, output=tmp_path / "model")
    assert (fitted.targets["agb"]["plots"], fitted.cell_m) == (60, None)
    assert fitted.targets["agb"]["validation"]["r2"] > 0.8
    new = {"skew": [0, 0, 0], "constant": [1, 1, 1], "TWICE": [30, "", 600], "height": [15, 15, 300]}
    found = mapper.predict(write_table(tmp_path / "new.csv", new), model=tmp_path / "model")
    assert found["agb_q05"][0] < 150 < found["agb_q95"][0]
    assert found["quality"].tolist() == [0, 1, 16]
    with pytest.raises(InputError, match="learnt from every one"):
        mapper.validate(table, model=tmp_path / "model")
    with pytest.raises(InputError, match="a table's own predictors"):
        mapper.map(tmp_path, model=tmp_path / "model", output=tmp_path / "map")


@pytest.mark.parametrize("name", ["bamboo-method", "bamboo-variables"])
@pytest.mark.slow
def test_the_ready_files_fit_and_compare(name, survey, cli, tmp_path):
    config = Path(__file__).parents[1] / "configs" / f"{name}.toml"
    common = [survey / "plots.csv", "--lidar", survey / "tiles", "--config", config, "--cv", 2]
    assert cli("fit", *common, "-o", tmp_path / "model")[0] == 0
    assert cli("compare", *common, "--target", "agb_mg_ha", "-o", tmp_path / "all")[0] == 0
    card = json.loads((tmp_path / "model/model.json").read_text())
    assert (card["kind"], card["targets"]) == ("hbm-stepwise", ["stems_ha", "agb_mg_ha"])
    assert (card["fit"]["agb_mg_ha"]["varying"] == ["CC", "Mean6", "Hom0"]) == (name == "bamboo-variables")
    assert len((tmp_path / "all/comparison.csv").read_text().splitlines()) == (7 if name == "bamboo-method" else 4)
