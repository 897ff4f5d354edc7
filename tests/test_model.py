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
from mapper.models.draws import _thinned
from mapper.models.folds import Grouping
from mapper.models.model import Model
from mapper.models.regression import sampler
from mapper.models.regression.methods import fit_regression
from mapper.models.regression.options import Recipe, Schedule
from mapper.storage import Location

SIGMA, SITE_SD, SLOPE = 0.3, 0.4, 0.5
H95 = NAMES.index("H95")
footprints = Measurements.given


def fit_hbm(variables, values, sites):
    grouping = Grouping(sites, np.arange(len(sites)), np.empty((len(sites), 0)))
    return fit_regression(Recipe.of("hbm"), "y", variables, values, grouping, np.random.default_rng(0)).model.posterior


def made_up_plots(seed, count=600, site_count=30):
    """Plots that follow the model exactly, with one predictor that matters."""
    rng = np.random.default_rng(seed)
    variables = rng.uniform(1, 2, (count, len(NAMES))).astype("f4")
    variables[:, COLUMN["TCHmean"]] = rng.uniform(5, 30, count)
    variables[:, COLUMN["H95"]] = rng.normal(0, 1, count)
    sites, effects = np.arange(count) % site_count, rng.normal(0, SITE_SD, site_count)
    variables[:, [COLUMN["CC"], COLUMN["Hmax"]]] = 1, 40
    height_m, mean = variables[:, COLUMN["TCHmean"]], 4 + SLOPE * variables[:, H95] + effects[sites]
    root = np.sqrt(height_m) * mean + np.sqrt(height_m + 0.4 * height_m.mean()) * rng.normal(0, SIGMA, count)
    return variables, root**2, sites, effects


@pytest.fixture(scope="module")
def fitted():
    variables, values, sites, effects = made_up_plots(0)
    return fit_hbm(variables, values, sites), variables, effects


def test_known_parameters_are_recovered(fitted):
    posterior, variables, effects = fitted
    draws = posterior.draws
    slope = draws.coefficients[H95] / posterior.predictors.scaling.deviation[H95]
    # The plots were made with a power of 1, and the parameters are in units of the root of the size.
    unit = np.sqrt(posterior.predictors.basis.of(variables).mean() / variables[:, COLUMN["TCHmean"]].mean())
    for found, truth in ((unit * slope, SLOPE), (unit * draws.sigma, SIGMA), (unit * draws.site_root, SITE_SD)):
        assert abs(found.mean() - truth) < 3 * found.std() < 0.6 * truth
    assert np.corrcoef(draws.site_effects[:, 0].mean(axis=1), effects)[0, 1] > 0.97


def test_the_integrated_model_equals_the_plain_one():
    """Importance sampling of the model as the docs state it, with its full covariance, is the oracle."""
    variables, values, sites, _ = made_up_plots(1, count=24, site_count=4)
    posterior = fit_hbm(variables, values, sites)
    x, height_m = posterior.predictors.apply(variables)[0], variables[:, COLUMN["TCHmean"]].astype(float)
    size = height_m**posterior.predictors.basis.height_power
    scale = size + 0.4 * size.mean()
    root, w = np.sqrt(values / scale), np.sqrt(size / scale)
    y = root - w * (w @ root) / (w @ w)
    deviation = np.sqrt(np.mean(y**2))
    scales = np.abs(np.random.default_rng(0).normal(0, [1, 1, 0.25, 0.5, 1], (60_000, 5)))
    parts = [family @ family.T / family.shape[1] for family in np.split(x, [31, 40], axis=1)] + [
        sites == sites[:, None]
    ]
    covariance = (4 + np.tensordot(scales[:, :4] ** 2, np.array(parts, float), 1)) * np.outer(w, w)
    covariance += scales[:, 4, None, None] ** 2 * np.eye(24)
    solved = np.linalg.solve(covariance, np.tile(y / deviation, (len(scales), 1))[..., None])[..., 0]
    weights = np.exp(-0.5 * (np.linalg.slogdet(covariance)[1] + solved @ y / deviation))
    weights /= weights.sum()
    expected = [
        (posterior.draws.sigma, scales[:, 4]),
        (posterior.draws.site_root, scales[:, 3]),
        (posterior.draws.coefficients[H95], scales[:, 0] ** 2 / 31 * (solved @ (w * x[:, H95]))),
        (posterior.draws.site_effects[0], scales[:, 3] ** 2 * (solved @ (w * (sites == 0)))),
    ]
    for draws, oracle in expected:
        assert abs(draws.mean() - weights @ oracle * deviation) < 0.15 * draws.std()


def test_summaries_equal_brute_force_sampling(fitted):
    posterior, variables, _ = fitted
    variables, cells, draws = variables[:30], 30, posterior.draws
    prediction = posterior.predict(footprints(variables), np.arange(cells), (0,))
    x, height_m = posterior.predictors.apply(variables)[0], variables[:, COLUMN["TCHmean"], None]
    size = height_m**posterior.predictors.basis.height_power
    mu = np.sqrt(size) * (x @ draws.coefficients + draws.intercept + draws.site_effects[:, 0])
    spread = np.sqrt(size + posterior.predictors.basis.offset) * draws.sigma
    outcomes = (stats.norm(mu, spread).rvs((400, *mu.shape), random_state=0) ** 2).transpose(1, 0, 2).reshape(cells, -1)
    np.testing.assert_allclose(prediction.mean, outcomes.mean(axis=1), rtol=2e-3)
    np.testing.assert_allclose(prediction.sd, outcomes.std(axis=1), rtol=1e-2)
    errors = ([prediction.q05, prediction.q95] - np.quantile(outcomes, [0.05, 0.95], axis=1)) / prediction.sd
    # A 5% quantile of 1,000 plain draws has a standard error of 0.067 deviations; stratified ones must beat that.
    assert np.sqrt(np.mean(errors**2)) < 0.055
    assert np.abs(errors).max() < 0.15


def test_the_stored_draws_have_the_covariance_of_all_and_the_same_coefficients_at_every_site():
    rng = np.random.default_rng(0)
    shared = rng.normal(size=(40, 40)) @ rng.normal(1, 1, (40, 1000))
    shared[7] = 0
    draws = [np.vstack([shared, rng.normal(size=1000) - shared[site]]).astype("f4") for site in (0, 1)]
    first, second = map(_thinned, draws)
    np.testing.assert_allclose(first[:40], second[:40], atol=1e-5)
    np.testing.assert_allclose(first.mean(axis=1), draws[0].mean(axis=1), atol=1e-4)
    np.testing.assert_allclose(np.cov(first, bias=True), np.cov(draws[0], bias=True), atol=1e-3)
    assert np.corrcoef(first[0], shared[0, :100])[0, 1] > 0.999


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


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_the_power_of_height_is_learnt(power):
    variables, _, sites, _ = made_up_plots(3, count=100, site_count=5)
    values = 50 * variables[:, COLUMN["TCHmean"]] ** power * np.random.default_rng(0).lognormal(0, 0.2, 100)
    assert power <= fit_hbm(variables, values, sites).predictors.basis.height_power < power + 0.2


def test_a_big_stem_on_an_almost_bare_plot_does_not_upset_the_fit():
    variables, values, sites, _ = made_up_plots(4, count=100, site_count=5)
    before = fit_hbm(variables, values, sites).predict(footprints(variables[1:]), sites[1:], (0,))
    variables[0, [COLUMN["TCHmean"], COLUMN["CC"]]], values[0] = 0.005, 30
    after = fit_hbm(variables, values, sites).predict(footprints(variables[1:]), sites[1:], (0,))
    assert np.median(np.abs(after.mean / before.mean - 1)) < 0.03


def test_intervals_can_hold_plots_with_nothing_on_them():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 5, (400, 1)).astype("f4")
    values, sites = np.maximum(x[:, 0] + rng.normal(0, 0.7, 400), 0) ** 2, np.zeros(400, int)
    grouping = Grouping(sites, np.arange(400), np.empty((400, 0)))
    model = fit_regression(Recipe.of("hbm", ["x"]), "y", x, values, grouping, rng).model
    found = model.predict(footprints(x), 0, sites, 0)
    assert np.mean(found.q05[values == 0] == 0) > 0.85
    assert found.mean.mean() == pytest.approx(values.mean(), rel=0.02)


def test_the_sampler_finds_a_narrow_skewed_posterior_far_from_the_prior():
    """The logarithms of gamma variates, whose moments are known."""
    shapes, rates = np.array([2, 30, 5000]), np.array([1, 2, 50_000])
    chains, convergence = sampler.sample(
        lambda z: (shapes * z - rates * np.exp(z.clip(max=50))).sum(axis=1), 3, Schedule(), np.random.default_rng(0)
    )
    found, deviations = np.exp(chains.reshape(-1, 3)), np.sqrt(shapes) / rates
    assert (np.abs(found.mean(axis=0) - shapes / rates) < 4 * deviations / np.sqrt(convergence.ess)).all()
    np.testing.assert_allclose(found.std(axis=0), deviations, rtol=0.08)


def test_a_fit_that_does_not_converge_is_retried_and_then_refused(monkeypatch):
    def sample():
        return sampler.sample(lambda z: -(z**2).sum(axis=1), 2, Schedule(iterations=440), np.random.default_rng(0))

    assert sample()[1].attempts > 1
    monkeypatch.setattr(sampler, "ATTEMPTS", 1)
    with pytest.raises(ConvergenceError, match=r"did not converge in 1 attempts: R-hat .* effective sample size"):
        sample()


@pytest.mark.parametrize("worst", [(1.02, 900), (1.0, 300), (np.nan, 900)])
def test_each_diagnostic_can_fail_a_fit(worst):
    assert not sampler.Convergence(*worst, attempts=1).passed


@pytest.mark.slow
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
        np.savez(
            draws,
            **arrays
            | {"agb_mg_ha.posterior.draws.sigma": np.array([print]) if fault == "pickle" else np.ones(1000, "f4")},
        )
    else:
        (copy / "model.json").write_text(
            json.dumps(card | ({"format_version": 2} if fault == "newer" else {"targets": ["../a"]}))
        )
    with pytest.raises(InputError, match="newer mapper" if fault == "newer" else "damaged or incomplete"):
        Model.load(Location.of(copy))
