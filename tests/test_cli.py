import csv
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
import rasterio
from clouds import forest, open_product, write_las, write_tiles

import mapper

ROOT = Path(__file__).parents[1]


def test_help_loads_nothing_heavy():
    log = subprocess.run([sys.executable, "-X", "importtime", "-m", "mapper", "--help"], capture_output=True, text=True)
    assert all(command in log.stdout for command in ("demo", "simulate", "metrics", "fit", "predict", "map"))
    assert "numpy" not in log.stderr


def test_a_small_map_loads_neither_dask_nor_the_fitting_libraries(survey, model, tmp_path):
    command = ["-X", "importtime", "-m", "mapper", "map", survey / "tiles", "--model", model, "-o", tmp_path]
    log = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True).stderr
    assert "million points/s" in log
    assert not re.search(r"\| +(distributed|arviz_stats|sklearn|xarray|pandas)$", log, re.MULTILINE)


def test_a_script_with_no_main_guard_can_use_workers(tmp_path):
    write_tiles(tmp_path / "tiles", forest(0), [50], [])
    (tmp_path / "script.py").write_text(
        "import mapper\nprint(mapper.metrics('tiles', output='out', workers=2).workers)"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "2\n", "")


def test_a_mistake_is_one_message_and_status_2(tmp_path, cli):
    status, out, err = cli("metrics", "gone.laz", "-o", "out")
    assert (status, out, err) == (2, "", f"Error: {tmp_path}/gone.laz does not exist. Check the path.\n")
    assert cli("map", "gone.laz", "-o", "out")[0] == 2


def test_options_come_from_a_file_unless_typed(cli, tmp_path):
    write_las(tmp_path / "a.laz", forest(0), crs=None)
    (tmp_path / "run.toml").write_text(
        'lidar = "a.laz"\noutput = "out"\ncell = 10\nsource-crs = "EPSG:32633"\norigin = [5, 5]\noverwrite = true\n'
        "[settings]\ncanopy_height_m = 3\nground_classes = [2, 8]\nkeep_withheld = true\n"
    )
    assert cli("metrics", "--config", "run.toml", "--cell", 25, "--setting", "canopy_height_m=4")[0] == 0
    recipe = json.loads((tmp_path / "out/run.json").read_text())["recipe"]
    assert recipe["grid"] == {"cell_mm": 25_000, "origin_x_mm": 5000, "origin_y_mm": 5000}
    assert [recipe["settings"][name] for name in ("canopy_height_m", "ground_classes", "keep_withheld")] == [
        4,
        [2, 8],
        True,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cel = 10", "no option 'cel'. Did you mean 'cell'"),
        ("cell: 10", "not TOML"),
        ("cell = [1, 2]", "one value"),
        ("[cell]", "not a table"),
    ],
)
def test_a_bad_config_names_the_cause(cli, text, message, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    status, _, err = cli("metrics", "a.laz", "-o", "out", "--config", "run.toml")
    assert status == 2
    assert "run.toml" in err
    assert message in err


def follow(page, cli):
    text = (ROOT / "docs" / page).read_text()
    commands = [line for line in text.splitlines() if line.startswith("mapper ")]
    assert len(commands) >= 5
    for command in commands:
        status, _, err = cli(*shlex.split(command.replace("configs/", f"{ROOT}/configs/"))[1:])
        assert status == 0, err
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(code, {})


def test_the_tutorial_runs(cli, tmp_path):
    follow("tutorial.md", cli)
    assert open_product(tmp_path / "map").agb_mg_ha.mean() > 50


def test_the_how_to_gives_tonnes_near_the_truth(cli, tmp_path):
    follow("tonnes.md", cli)
    with open(tmp_path / "tonnes.csv") as table, rasterio.open(tmp_path / "forest/truth/agb_mg_ha.tif") as truth:
        rows = [row for row in csv.DictReader(table) if row["layer"] == "carbon_mg_ha"]
        expected = 0.47 * truth.read(1).sum() * 0.04
    assert [row["zone"] for row in rows] == [f"site_{number}" for number in range(1, 7)]
    assert sum(float(row["total"]) for row in rows) == pytest.approx(expected, rel=0.08)


def test_the_demo_says_that_it_is_simulated_and_draws_a_picture(cli, tmp_path):
    status, out, _ = cli("demo")
    assert status == 0
    assert out.startswith("This forest, its scan and its plots are simulated.")
    assert out.rstrip().endswith(str(tmp_path / "demo/comparison.png"))
    assert (tmp_path / "demo/comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("command", "name"), [("demo", "model/model.json"), ("simulate", "plots.csv")])
def test_simulations_never_replace_a_users_files(cli, command, name, tmp_path):
    (tmp_path / "mine" / name).parent.mkdir(parents=True)
    (tmp_path / "mine" / name).write_text("mine")
    assert cli(command, "mine", *["--overwrite"] * (command == "simulate"))[0] == 2
    assert (tmp_path / "mine" / name).read_text() == "mine"


def test_a_simulation_has_occlusion_clearings_and_a_truth_that_matches_its_plots(survey):
    las = laspy.read(next((survey / "tiles").iterdir()))
    last = las.return_number == las.number_of_returns
    assert set(np.unique(las.return_number)) == {1, 2, 3, 4}
    assert 0.1 < np.mean(las.classification[last] == 2) < 0.9
    plots = np.genfromtxt(survey / "plots.csv", delimiter=",", names=True)
    for target in ("agb_mg_ha", "volume_m3_ha", "stems_ha"):
        with rasterio.open(survey / f"truth/{target}.tif") as truth:
            under = np.ravel(list(truth.sample(zip(plots["x"], plots["y"], strict=True))))
            assert truth.read(1).min() == 0
        assert np.corrcoef(under, plots[target])[0, 1] > 0.7
        assert under.mean() == pytest.approx(plots[target].mean(), rel=0.1)


def test_every_command_is_a_python_function():
    assert all(callable(getattr(mapper, name)) for name in mapper.__all__)
