"""Real plots and tiles, where the collection is at hand."""

import csv

import numpy as np
import pytest
from clouds import open_product

import mapper
from mapper import InputError
from mapper.cells.variables import COLUMN
from mapper.engine.placing import place_plots
from mapper.engine.plots import measure_plots
from mapper.field.plots import read_plots
from mapper.settings import Heights, Settings
from mapper.storage import Location


def test_vercors_beats_the_log_linear_baseline_and_maps_two_forests(data, tmp_path):
    fitted = mapper.fit(data / "plots/vercors/plots.csv", target="agb_mg_ha", output=tmp_path / "model")
    scores = fitted.targets["agb_mg_ha"]["validation"]
    assert fitted.cell_m == 27
    assert scores["rmse"] < 48.4
    assert 0.85 <= scores["coverage"] <= 0.95
    for name in ("chablais", "bc_strip"):
        totals = mapper.map(data / "tiles" / name, model=tmp_path / "model", output=tmp_path / name).totals
        product = open_product(tmp_path / name)
        assert 50 < totals.means["agb_mg_ha"] < 400
        assert ((product.agb_mg_ha >= 0) == (product.coverage > 0)).all()


def test_a_network_on_vercors_beats_the_random_forest_and_maps(data, tmp_path):
    table, model = data / "plots/vercors/plots.csv", tmp_path / "model"
    scores = mapper.fit(table, target="agb_mg_ha", model="mamba-small", output=model).targets["agb_mg_ha"]["validation"]
    assert scores["design"] == "4 folds of whole sites"
    assert scores["r2"] > 0.757
    assert 0.85 <= scores["coverage"] <= 0.97
    assert (
        50 < mapper.map(data / "tiles/chablais", model=model, output=tmp_path / "map").totals.means["agb_mg_ha"] < 400
    )


def test_amazon_plots_in_four_crss_agree_with_the_published_table_and_fit(data, tmp_path):
    table = data / "plots/amazon/plots.csv"
    plots, _ = read_plots(Location.of(table), {}, {})
    placed = place_plots(plots, [], None, Settings(), Heights.RAW)
    measured = measure_plots(plots, placed, Settings(), Heights.RAW, workers=1, listener=None)
    with (data / "tables/amazon_metrics.csv").open() as file:
        published = {row["plot_id"]: float(row["h_p95"]) for row in csv.DictReader(file)}
    assert len({plot.crs for plot in placed}) == 4
    errors = measured.variables[:, COLUMN["H95"]] - [published[plot.id] for plot in plots]
    assert np.median(np.abs(errors)) < 0.05
    assert mapper.fit(table, target="agb_mg_ha", cv="none", output=tmp_path).sites == 10


def test_one_site_of_eucalyptus_maps_its_farm(data, tmp_path, caplog):
    mapper.fit(data / "plots/eucalyptus/plots.csv", target="volume_m3_ha", cv="none", output=tmp_path / "model")
    totals = mapper.map(data / "tiles/eucalyptus_farm", model=tmp_path / "model", output=tmp_path / "map").totals
    assert totals.scanned_ha == pytest.approx(11.76, rel=0.01)
    assert 100 < totals.means["volume_m3_ha"] < 500
    assert "flagged as withheld" in caplog.text


def test_laz_and_its_copc_copy_give_identical_variables(data, tmp_path):
    for name in ("Nsb_Verdal.laz", "Nsb_Verdal.copc.laz"):
        mapper.metrics(data / "tiles/norway" / name, output=tmp_path / name)
    assert open_product(tmp_path / "Nsb_Verdal.laz").identical(open_product(tmp_path / "Nsb_Verdal.copc.laz"))


def test_every_format_sample_is_mapped_or_refused_by_name(data, tmp_path):
    mapped, refusals = [], {}
    for number, path in enumerate(sorted((data / "formats").rglob("*.la[sz]"))):
        try:
            mapper.metrics(path, output=tmp_path / str(number))
            mapped.append(path.name)
        except InputError as error:
            refusals[path.name] = str(error)
    assert all(name in message for name, message in refusals.items())
    assert {"example.laz", "append-bug.laz", "autzen-utm.las"} <= set(mapped)
    for name in ("mvk-thin.las", "autzen-thin-srs.las", "autzen-bmx-2023.las", "4_6_crop.las", "epsg_4326.las"):
        assert "not in metres" in refusals[name]
