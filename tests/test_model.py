import csv
import json
import shutil

import numpy as np
import pytest
import rasterio
from clouds import open_product
from scipy import stats

import mapper
from mapper import ConvergenceError, InputError
from mapper.cells.measurements import Measurements
from mapper.cells.variables import COLUMN, NAMES
from mapper.models.model import Model
from mapper.models.regression import hbm
from mapper.models.regression.predictors import PREDICTORS
from mapper.models.validation import make_folds
from mapper.storage import Location

SIGMA, SITE_SD, SLOPE = 0.3, 0.4, 0.5


def footprints(variables):
    count = len(variables)
    return Measurements(
        variables, np.ones(count, "f4"), np.ones(count, "f4"), np.zeros(count, "u2"), np.empty((count, 0))
    )


def made_up_plots(seed, count=600, site_count=30):
    """Plots that follow the model exactly, with one predictor that matters."""
    rng = np.random.default_rng(seed)
    variables = rng.uniform(1, 2, (count, len(NAMES))).astype("f4")
    variables[:, COLUMN["TCHmean"]] = rng.uniform(5, 30, count)
    variables[:, COLUMN["H95"]] = rng.normal(0, 1, count)
    sites, effects = np.arange(count) % site_count, rng.normal(0, SITE_SD, site_count)
    root = 4 + SLOPE * variables[:, COLUMN["H95"]] + effects[sites] + rng.normal(0, SIGMA, count)
    return variables, variables[:, COLUMN["TCHmean"]] * root**2, sites, effects


@pytest.fixture(scope="module")
def fitted():
    variables, values, sites, effects = made_up_plots(0)
    return hbm.fit_hbm("y", variables, values, sites, site_count=31, seed=0)[0], variables, effects


def test_known_parameters_are_recovered(fitted):
    posterior, _, effects = fitted
    slope = posterior.draws.coefficients[PREDICTORS.index("H95")] / posterior.scaling.deviation[PREDICTORS.index("H95")]
    for draws, truth in ((slope, SLOPE), (posterior.draws.sigma, SIGMA), (posterior.draws.site_sd, SITE_SD)):
        assert abs(draws.mean() - truth) < 3 * draws.std() < 0.6 * truth
    assert np.corrcoef(posterior.draws.site_effects[:30].mean(axis=1), effects)[0, 1] > 0.97
    # The last site has no plots, so it is a draw from the population.
    assert posterior.draws.site_effects[30].std() == pytest.approx(posterior.draws.site_sd.mean(), rel=0.1)


def test_the_integrated_model_equals_the_plain_one():
    """Importance sampling of the model as the docs state it, with its full covariance, is the oracle."""
    variables, values, sites, _ = made_up_plots(1, count=24, site_count=4)
    posterior = hbm.fit_hbm("y", variables, values, sites, site_count=4, seed=0)[0]
    x = posterior.scaling.apply(hbm.raw_predictors(variables))[0]
    root = np.sqrt(values / variables[:, COLUMN["TCHmean"]])
    y = (root - root.mean()) / root.std()
    scales = np.abs(np.random.default_rng(0).normal(0, [1, 1, 0.5, 1], (60_000, 4)))
    parts = [x[:, :31] @ x[:, :31].T / 31, x[:, 31:] @ x[:, 31:].T / 9, sites == sites[:, None], np.eye(24)]
    covariance = 4 + np.tensordot(scales**2, np.array(parts, float), 1)
    solved = np.linalg.solve(covariance, np.tile(y, (len(scales), 1))[..., None])[..., 0]
    weights = np.exp(-0.5 * (np.linalg.slogdet(covariance)[1] + solved @ y))
    weights /= weights.sum()
    column = PREDICTORS.index("H95")
    expected = [
        (posterior.draws.sigma, scales[:, 3]),
        (posterior.draws.site_sd, scales[:, 2]),
        (posterior.draws.coefficients[column], scales[:, 0] ** 2 / 31 * (solved @ x[:, column])),
        (posterior.draws.site_effects[0], scales[:, 2] ** 2 * solved[:, sites == 0].sum(axis=1)),
    ]
    for draws, oracle in expected:
        assert abs(draws.mean() - weights @ oracle * root.std()) < 0.15 * draws.std()


def test_summaries_equal_brute_force_sampling(fitted):
    posterior, variables, _ = fitted
    variables, cells = variables[:30], 30
    prediction = posterior.predict(footprints(variables), np.arange(cells), (0,))
    x = posterior.scaling.apply(hbm.raw_predictors(variables))[0]
    mu = x @ posterior.draws.coefficients + posterior.draws.intercept + posterior.draws.site_effects[:cells]
    eta = stats.norm(mu, posterior.draws.sigma).rvs((400, *mu.shape), random_state=0)
    outcomes = (variables[:, COLUMN["TCHmean"], None] * eta**2).transpose(1, 0, 2).reshape(cells, -1)
    np.testing.assert_allclose(prediction.mean, outcomes.mean(axis=1), rtol=2e-3)
    np.testing.assert_allclose(prediction.sd, outcomes.std(axis=1), rtol=1e-2)
    errors = ([prediction.q05, prediction.q95] - np.quantile(outcomes, [0.05, 0.95], axis=1)) / prediction.sd
    # A 5% quantile of 1,000 plain draws has a standard error of 0.067 deviations; stratified ones must beat that.
    assert np.sqrt(np.mean(errors**2)) < 0.055
    assert np.abs(errors).max() < 0.15


def test_new_sites_share_an_effect_within_a_group_only(fitted):
    posterior, variables, _ = fitted
    prediction = posterior.predict(footprints(variables[[0, 1, 0, 0]]), np.array([-5, -5, -6, 0]), (0,))
    correlation = np.corrcoef(prediction.draws.astype(float))
    assert correlation[0, 1] > 0.85
    assert abs(correlation[0, 2]) < 0.4
    assert prediction.mean[0] == pytest.approx(prediction.mean[2], rel=2e-3)
    assert prediction.sd[0] > 1.3 * prediction.sd[3]


def test_far_predictors_are_flagged_and_cannot_run_away(fitted):
    posterior, variables, _ = fitted
    rows = variables[[0, 0, 0]]
    rows[1:, COLUMN["H95"]] = variables[:, COLUMN["H95"]].max(), 1e4
    prediction = posterior.predict(footprints(rows), np.zeros(3, int), (0,))
    assert prediction.extrapolated.tolist() == [False, False, True]
    assert prediction.mean[2] == pytest.approx(prediction.mean[1])


def test_a_fit_that_does_not_converge_is_retried_and_then_refused(monkeypatch):
    variables, values, sites, _ = made_up_plots(2, count=60, site_count=5)
    hasty = hbm.Attempt(tune=20, draws=20, target_accept=0.8)
    monkeypatch.setattr(hbm, "ATTEMPTS", (hasty, hbm.ATTEMPTS[1]))
    assert hbm.fit_hbm("y", variables, values, sites, site_count=5, seed=0)[1].attempts == 2
    monkeypatch.setattr(hbm, "ATTEMPTS", (hasty, hasty))
    with pytest.raises(ConvergenceError, match=r"y did not converge in 2 attempts: R-hat .* effective sample size"):
        hbm.fit_hbm("y", variables, values, sites, site_count=5, seed=0)


@pytest.mark.parametrize("worst", [(1.02, 900, 0), (1.0, 300, 0), (1.0, 900, 1), (np.nan, 900, 0)])
def test_each_diagnostic_can_fail_a_fit(worst):
    assert not hbm.Convergence(*worst, attempts=1).passed


def test_on_a_simulated_forest_intervals_are_calibrated_and_the_map_is_unbiased(tmp_path):
    """The default simulation, with 600 more plots than the model sees."""
    mapper.simulate(tmp_path, plots=840)
    header, *rows = (tmp_path / "plots.csv").read_text().splitlines()
    for name, lines in (("train", rows[:240]), ("test", rows[240:])):
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *lines]))
    targets, tiles, model = ["agb_mg_ha", "volume_m3_ha", "stems_ha"], tmp_path / "tiles", tmp_path / "model"
    mapper.fit(tmp_path / "train.csv", target=targets, lidar=tiles, cv="none", output=model)
    predicted = mapper.predict(tmp_path / "test.csv", model=model, lidar=tiles)
    mapper.map(tiles, model=model, output=tmp_path / "map")
    for target in targets:
        truth = np.array([float(row[target]) for row in csv.DictReader([header, *rows[240:]])])
        assert 0.85 <= np.mean((predicted[f"{target}_q05"] <= truth) & (truth <= predicted[f"{target}_q95"])) <= 0.95
        with rasterio.open(tmp_path / f"truth/{target}.tif") as raster:
            assert float(open_product(tmp_path / "map")[target].mean()) == pytest.approx(
                raster.read(1).mean(), rel=0.03
            )


def test_held_out_predictions_give_the_reported_scores(model):
    rows = [
        row for row in csv.DictReader((model / "held_out.csv").read_text().splitlines()) if row["target"] == "agb_mg_ha"
    ]
    errors = np.array([float(row["predicted"]) - float(row["observed"]) for row in rows])
    scores = json.loads((model / "model.json").read_text())["fit"]["agb_mg_ha"]["validation"]
    assert (len(rows), {row["fold"] for row in rows}) == (120, {"1", "2", "3"})
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert scores["r2"] > 0.6


def test_default_folds_keep_sites_and_places_whole():
    sites, places = np.arange(200) % 25, np.arange(200) // 2
    by_site, by_place = make_folds("auto", sites, places, 0).of_plot, make_folds(4, sites, places, 0).of_plot
    assert (len(set(by_site)), len(set(zip(sites, by_site, strict=True)))) == (10, 25)
    assert (np.bincount(by_place).tolist(), len(set(zip(places, by_place, strict=True)))) == ([50] * 4, 100)


def test_the_same_plots_and_seed_give_the_same_model(survey, model, tmp_path):
    options = {"target": ["agb_mg_ha", "stems_ha"], "lidar": survey / "tiles", "cv": "none", "output": tmp_path}
    mapper.fit(survey / "plots.csv", **options)
    assert Model.load(Location.of(tmp_path)).fingerprint == Model.load(Location.of(model)).fingerprint
    with pytest.raises(InputError, match=r"already holds a model.*--overwrite"):
        mapper.fit(survey / "plots.csv", **options)


@pytest.mark.parametrize("fault", ["missing", "truncated", "pickle", "other draws", "newer", "path as target"])
def test_a_damaged_model_is_refused(model, fault, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    card, draws = json.loads((copy / "model.json").read_text()), copy / "draws.npz"
    arrays = dict(np.load(draws))
    if fault == "missing":
        draws.unlink()
    elif fault == "truncated":
        draws.write_bytes(draws.read_bytes()[:9000])
    elif fault in ("pickle", "other draws"):
        np.savez(draws, **arrays | {"agb_mg_ha.sigma": np.array([print]) if fault == "pickle" else np.ones(1000, "f4")})
    else:
        (copy / "model.json").write_text(
            json.dumps(card | ({"format_version": 2} if fault == "newer" else {"targets": ["../a"]}))
        )
    with pytest.raises(InputError, match="newer mapper" if fault == "newer" else "damaged or incomplete"):
        Model.load(Location.of(copy))
