import os
import sys
from pathlib import Path

import numpy as np
import pytest

import mapper
from mapper.cli import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mapper", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def data():
    """The collection of real plots and tiles, which is not part of the project."""
    folder = Path(os.environ.get("MAPPER_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "plots").is_dir():
        pytest.skip("set MAPPER_DATA to the folder of real plots and tiles")
    return folder


@pytest.fixture(scope="session")
def survey(tmp_path_factory):
    """A simulated forest of 18 ha, in six tiles, with 120 plots."""
    folder = tmp_path_factory.mktemp("survey")
    mapper.simulate(folder, size=(600, 300), density=4, plots=120, seed=1)
    return folder


@pytest.fixture(scope="session")
def model(survey, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    mapper.fit(survey / "plots.csv", target=["agb_mg_ha", "stems_ha"], lidar=survey / "tiles", cv=3, output=folder)
    return folder


@pytest.fixture(scope="session")
def product(survey, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("product")
    mapper.map(survey / "tiles", model=model, output=folder)
    return folder


@pytest.fixture(scope="session")
def network(survey, tmp_path_factory):
    """mamba-small, on a fraction of its usual schedule."""
    folder, training = tmp_path_factory.mktemp("network"), {"pretrain_samples": 3000, "epochs": 2}
    targets, lidar = ["agb_mg_ha", "volume_m3_ha"], survey / "tiles"
    mapper.fit(survey / "plots.csv", target=targets, lidar=lidar, model="mamba-small", training=training, output=folder)
    return folder


@pytest.fixture(scope="session")
def stands(product):
    from landscapes import Stands  # needs libraries that `make gpu-check` does without

    return Stands.of(product)


@pytest.fixture(scope="session")
def county(stands, model, tmp_path_factory):
    """A map of four chunks, 5.8 by 5.4 km, with a lake of unscanned cells. Its variables lie beside it."""
    folder, rng = tmp_path_factory.mktemp("county"), np.random.default_rng(0)
    numbers = rng.integers(len(stands.variables), size=(270, 290))
    numbers[100:150, 240:270] = -1
    mapper.map(stands.write(folder / "variables", numbers), model=model, output=folder / "map")
    return folder / "map"
