import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import crowns_mm
from safetensors.torch import load_file

import mapper
from mapper import ConvergenceError, InputError
from mapper.models.network import fitting, trainer
from mapper.models.network.architecture import build
from mapper.models.network.checkpoints import Checkpoint
from mapper.models.network.designs import DESIGNS
from mapper.models.network.optimiser import AdaBelief
from mapper.models.network.samples import Footprint, take_sample
from mapper.progress import Stage
from mapper.storage import Location


@pytest.fixture
def fit(survey, tmp_path):
    """A few steps on 40 plots."""
    (tmp_path / "plots.csv").write_text("\n".join((survey / "plots.csv").read_text().splitlines()[:41]))

    def run(name="model", training=None, **options):
        options = {"model": "mamba-small", "target": "agb_mg_ha", "cv": "none", "pretrain": "none"} | options
        training = {"epochs": 2, "pretrain_samples": 64} | (training or {})
        table, lidar = tmp_path / "plots.csv", survey / "tiles"
        return mapper.fit(table, lidar=lidar, output=tmp_path / name, training=training, **options)

    return run


def stop_at(stage, done):
    def listen(event):
        if (event.stage, event.done) == (stage, done):
            raise KeyboardInterrupt

    return listen


def test_a_short_training_scores_held_out_sites_with_honest_intervals(network):
    card = json.loads((network / "model.json").read_text())
    for fitted in card["fit"].values():
        assert fitted["validation"]["r2"] > 0.6
        assert 0.8 < fitted["validation"]["coverage"] < 0.98
    with (network / "held_out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len({(row["site"], row["fold"]) for row in rows}) == len({row["site"] for row in rows})
    assert min(float(row["q05"]) for row in rows) >= 0
    assert {file.name for file in network.iterdir()} == {
        "model.json",
        "weights.safetensors",
        "draws.npz",
        "held_out.csv",
        "scores.csv",
        "report.html",
    }


def test_no_site_is_in_two_of_training_validation_and_test(fit, monkeypatch):
    """Each call's plots are known by their values."""
    calls = []

    def spy(network, examples, validation, *_):
        calls.append([set(part.values[:, 0]) - {0} for part in (examples, validation)])
        return 0

    monkeypatch.setattr(fitting, "train", spy)
    folder = Location.of(fit(cv=3).output)
    rows = list(csv.DictReader((folder / "held_out.csv").read_bytes().decode("utf-8-sig").splitlines()))
    site_of = {float(row["observed"]): row["site"] for row in rows}
    for fold, parts in enumerate(calls[:3], 1):
        training, validation = ({site_of[value] for value in part if value in site_of} for part in parts)
        test = {row["site"] for row in rows if row["fold"] == str(fold)}
        assert validation
        assert len(training | validation | test) == len(training) + len(validation) + len(test)


@pytest.mark.slow
def test_the_full_network_takes_steps_that_lower_its_loss(tmp_path):
    footprint, reaches_m = Footprint(), np.linspace(2, 5, 6)
    samples = [take_sample(crowns_mm(seed, 300, reach), 1.0, footprint) for seed, reach in enumerate(reaches_m)]
    examples = trainer.Examples(samples, ((reaches_m - reaches_m.mean()) / reaches_m.std())[:, None], footprint)
    torch.manual_seed(0)
    network = build(DESIGNS["mamba"], 1)

    def loss():
        with torch.no_grad(), torch.random.fork_rng():
            return np.mean([trainer._batch_loss(network.train(), examples, np.arange(6), rng) for rng in generators()])

    def generators():
        return np.random.default_rng(0).spawn(3)

    class Unsaved(Checkpoint):
        def save(self, state):
            pass

    before, schedule = loss(), trainer.Schedule(16, 6, 1e-4, 1000, 0.01, (0,))
    trainer.train(network, examples, None, schedule, Unsaved(Location.of(tmp_path / "none")), Stage(None, "", 16, ""))
    assert loss() < 0.7 * before


def test_the_optimiser_follows_the_formulas_of_its_papers():
    """Algorithm 2 of Zhuang et al. (2020), with the rectifier of algorithm 2 of Liu et al. (2020)."""
    parameter = torch.nn.Parameter(torch.tensor([1.0, -2.0, 40.0], dtype=torch.float64))
    optimiser, theta, m, s = AdaBelief([parameter], 0.01), np.array([1.0, -2.0, 40.0]), 0, 0
    for t in range(1, 30):
        optimiser.step(parameter.pow(4).sum(), 0.005)
        g = (4 * theta**3).clip(-100, 100)
        m = 0.9 * m + 0.1 * g
        s = 0.999 * s + 0.001 * (g - m) ** 2 + 1e-16
        rho, step = 1999 - 2 * t * 0.999**t / (1 - 0.999**t), m / (1 - 0.9**t)
        if rho >= 5:
            step *= np.sqrt((rho - 4) * (rho - 2) * 1999 / (1995 * 1997 * rho)) / np.sqrt(s / (1 - 0.999**t))
        theta = theta * (1 - 0.005 * 0.01) - 0.005 * step
    np.testing.assert_allclose(parameter.detach(), theta, rtol=1e-9)


@pytest.mark.parametrize(("stage", "done"), [("Pre-training", 2), ("Training fold 2", 1), ("Training", 3)])
@pytest.mark.slow
def test_interrupted_training_resumes_to_the_same_model(fit, stage, done, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(trainer, "_SAVING_SHARE", np.inf)
    options, events = {"pretrain": "simulated", "cv": 2}, []
    fit("whole", **options)
    with pytest.raises(KeyboardInterrupt):
        fit(progress=stop_at(stage, done + 1), **options)
    with pytest.raises(InputError, match="unfinished"):
        mapper.predict(tmp_path / "plots.csv", model=tmp_path / "model")
    fit(progress=events.append, **options)
    assert next((event.stage, event.done) for event in events if event.unit == "steps" and event.done) == (stage, done)
    for name in ("weights.safetensors", "held_out.csv"):
        assert (tmp_path / "model" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.slow
def test_a_damaged_checkpoint_is_done_again(fit, tmp_path, caplog):
    fit("whole")
    with pytest.raises(KeyboardInterrupt):
        fit(progress=stop_at("Training", 2))
    (file,) = (tmp_path / "model").rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4000] + bytes(range(200)) * 20)
    fit()
    assert "is damaged" in caplog.text
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in ("model", "whole")}) == 1


@pytest.mark.slow
def test_a_loss_that_turns_nan_stops_and_keeps_the_last_good_checkpoint(fit, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(progress=stop_at("Training", 2))
    with pytest.raises(ConvergenceError, match=r"no longer finite.*lower --training learning_rate"):
        fit(training={"learning_rate": 1e30})
    (file,) = (tmp_path / "model").rglob("*.safetensors")
    state = Checkpoint(Location.of(file)).load()
    assert state["step"] == 1
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert fit().targets["agb_mg_ha"]["plots"] == 40


def test_training_that_cannot_fit_in_memory_is_refused(fit, monkeypatch):
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", 10**9)
    with pytest.raises(InputError, match=r"takes about \d+ GB.*has 1\. Lower --training batch_size"):
        fit(model="msenet50")

    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(AdaBelief, "step", full)
    with pytest.raises(InputError, match="GPU has too little memory"):
        fit()


def test_an_uncalibrated_network_maps_with_site_polygons(fit, survey, tmp_path):
    model, sites = fit(training={"epochs": 0}).output, survey / "sites.geojson"
    totals = mapper.map(min((survey / "tiles").iterdir()), model=model, sites=sites, output=tmp_path / "map").totals
    assert totals.site_cells["given"] > 0


@pytest.mark.slow
def test_fine_tuning_does_not_score_what_the_first_model_had_seen(fit, network, caplog):
    summary = fit(init=network, cv=2, target=["agb_mg_ha", "stems_ha"])
    assert "40 plots were learnt by" in caplog.text
    assert summary.targets["agb_mg_ha"]["validation"] is None


def test_fine_tuning_starts_from_the_weights_and_fits_the_head_to_new_values(fit, network, survey, tmp_path):
    """The new target is the old one in other units."""
    with (tmp_path / "plots.csv").open(encoding="utf-8-sig") as file:
        rows = [
            f"{r['plot_id']},{r['x']},{r['y']},{r['radius_m']},{float(r['agb_mg_ha']) / 10}"
            for r in csv.DictReader(file)
        ]
    (tmp_path / "plots.csv").write_text("\n".join(["plot_id,x,y,radius_m,agb_kg_m2", *rows]))
    fit(init=network, target="agb_kg_m2", training={"epochs": 0})
    before, after = (load_file(folder / "weights.safetensors") for folder in (network, tmp_path / "model"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"head.weight", "head.bias", "target_centre", "target_scale"}
    old, new = (
        mapper.predict(survey / "plots.csv", model=m, lidar=survey / "tiles") for m in (network, tmp_path / "model")
    )
    assert np.abs(10 * new["agb_kg_m2"] - old["agb_mg_ha"]).mean() < 0.15 * old["agb_mg_ha"].mean()


@pytest.mark.slow
def test_the_papers_schedule_is_a_configuration_that_fits(fit, survey, tmp_path):
    config = Path(__file__).parents[1] / "configs/paper-schedule.toml"
    arguments = [tmp_path / "plots.csv", "--lidar", survey / "tiles", "--config", config, "-o", tmp_path / "model"]
    quick = ["--model", "mamba-small", "--training", "epochs=1"]
    done = subprocess.run([sys.executable, "-m", "mapper", "fit", *arguments, *quick], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    card = json.loads((tmp_path / "model/model.json").read_text())
    assert (card["targets"], card["network"]["footprint"]["hexagon"]) == (["agb_mg_ha", "volume_m3_ha"], True)
    assert "not calibrated" in done.stderr


@pytest.mark.slow
def test_pretraining_on_unlabelled_tiles_helps(fit, survey):
    training = {"pretrain_samples": 1200}
    scores = [
        fit(str(number), training, pretrain=source, cv=2).targets["agb_mg_ha"]["validation"]["rmse"]
        for number, source in enumerate([survey / "tiles", "none"])
    ]
    assert scores[0] < 0.8 * scores[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"training": {"epoch": 3}}, "Did you mean 'epochs'"),
        ({"training": {"batch_size": "1"}}, "batch_size"),
        ({"model": "mamba-smal"}, "Did you mean 'mamba-small'"),
        ({"model": "hbm"}, "are for networks"),
        ({"model": "msenet14", "training": {"fusion": False}}, "no fusion to switch"),
        ({"pretrain": ["none", "simulated"]}, "cannot go with"),
        ({"cv": "loo"}, "keep sites whole"),
        ({"device": "gpu"}, "--device cannot be"),
    ],
)
def test_bad_options_are_named(fit, options, message):
    with pytest.raises(InputError, match=message):
        fit(**options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu_is_refused_and_auto_says_what_it_picked(fit, caplog):
    with pytest.raises(InputError, match=r"--device cuda cannot be used: .*(no CUDA|no GPU)"):
        fit(device="cuda")
    with caplog.at_level("INFO", "mapper"):
        fit(training={"epochs": 0})
    assert "runs on the CPU, since" in caplog.text


@pytest.mark.parametrize("command", ["map", "fit", "import-checkpoint"])
def test_without_torch_a_network_asks_for_it(command, network, survey, tmp_path):
    arguments = {
        "map": [survey / "tiles", "--model", network],
        "fit": [survey / "plots.csv", "--target", "agb_mg_ha", "--model", "mamba"],
        "import-checkpoint": ["weights.pt"],
    }[command]
    script = "import sys; sys.modules['torch'] = None; from mapper.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, command, *arguments, "-o", tmp_path], capture_output=True)
    assert done.returncode == 2
    assert done.stderr.startswith(b"Error: Networks need torch")
    assert done.stderr.count(b"\n") == 1
