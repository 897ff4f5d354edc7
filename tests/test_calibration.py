"""Calibration against known truth, and `mapper validate`."""

import numpy as np
import pytest

import mapper
from mapper import InputError
from mapper.cells.measurements import Measurements
from mapper.models.calibration import calibrate


def made_up(rng, sites, plots_per_site):
    """Estimates that are a fifth too low, with errors that grow with them and are partly shared within a site."""
    site = np.arange(sites).repeat(plots_per_site)
    estimates = rng.gamma(3, 50, len(site)).astype("f4")
    errors = rng.normal(0, 0.1, sites)[site] + rng.normal(0, 0.2, len(site))
    return estimates, 1.25 * estimates * np.exp(errors), site


def predict(calibration, estimates, sites):
    footprints = Measurements.given(np.empty((len(sites), 0), "f4"))
    return calibration.predict(footprints, estimates, np.zeros(len(sites), bool), -1 - sites, (0,))


def test_intervals_of_cells_and_of_totals_hold_the_truth_at_new_sites():
    cells, totals, ratios = [], [], []
    for rng in np.random.default_rng(0).spawn(60):
        calibration = calibrate(*made_up(rng, 12, 10), rng)
        estimates, truth, sites = made_up(rng, 5, 100)
        found = predict(calibration, estimates, sites)
        cells.append(np.mean((found.q05 <= truth) & (truth <= found.q95)))
        deviation = np.sqrt(found.draws.astype(float).sum(axis=0).var() + np.square(found.residual_sd).sum())
        totals.append(abs(found.mean.sum() - truth.sum()) < 1.645 * deviation)
        ratios.append(found.mean.sum() / truth.sum())
    assert np.mean(cells) == pytest.approx(0.9, abs=0.02)
    assert np.mean(totals) == pytest.approx(0.9, abs=0.08)
    assert np.mean(ratios) == pytest.approx(1, abs=0.02)


def test_nothing_is_negative_and_bare_stays_zero():
    rng = np.random.default_rng(0)
    found = predict(calibrate(*made_up(rng, 3, 10), rng), np.float32([0, 1e-6, 1, 900]), np.zeros(4, int))
    assert (found.mean[0], found.sd[0], found.q95[0]) == (0, 0, 0)
    assert found.q05.min() >= 0
    assert found.draws.min() >= 0
    assert (np.diff(found.mean) > 0).all()


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """Another forest, whose table also has biomass by an allometry that gives 40% more."""
    folder = tmp_path_factory.mktemp("elsewhere")
    mapper.simulate(folder, size=(400, 300), density=4, plots=100, seed=2)
    header, *rows = (folder / "plots.csv").read_text("utf-8-sig").splitlines()
    at = header.split(",").index("agb_mg_ha")
    rows = [f"{row},{1.4 * float(row.split(',')[at])}" for row in rows]
    (folder / "plots.csv").write_text("\n".join([f"{header},heavy", *rows]))
    return folder


@pytest.mark.parametrize("kind", ["model", "network"])
def test_validate_scores_any_model_and_calibrating_removes_its_bias(kind, elsewhere, request, tmp_path):
    model, table, lidar = request.getfixturevalue(kind), elsewhere / "plots.csv", elsewhere / "tiles"
    truth = np.genfromtxt(table, delimiter=",", names=True)["heavy"]
    summary = mapper.validate(
        table, model=model, lidar=lidar, target="agb_mg_ha=heavy", calibrate=True, output=tmp_path
    )
    before, after = (mapper.predict(table, model=folder, lidar=lidar) for folder in (model, tmp_path))
    scores = summary.targets["agb_mg_ha"]
    # Both forests have the same coordinates, so some of these plots overlap the model's.
    errors = (before["agb_mg_ha"] - truth)[~np.isin(before["plot_id"], [entry.plot_id for entry in summary.left_out])]
    assert 80 < len(errors) == scores["plots"] < 100
    assert scores["validation"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert scores["validation"]["bias"] < -0.15 * truth.mean()
    assert after["agb_mg_ha"].mean() == pytest.approx(truth.mean(), rel=0.05)
    assert scores["validation"]["coverage"] < 0.8 < scores["calibration"]["coverage"]


def test_a_model_is_not_validated_on_its_own_plots(network, survey):
    with pytest.raises(InputError, match="learnt from every one"):
        mapper.validate(survey / "plots.csv", model=network, lidar=survey / "tiles")
