"""The product as other programs open it."""

import hashlib
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pystac
import pytest
import rasterio
from clouds import X0, Y0, flown, forest, open_product, write_las
from playwright.sync_api import sync_playwright
from pystac.extensions.file import FileExtension
from pystac.validation import JsonSchemaSTACValidator

import mapper
from mapper.engine.output import Finished
from mapper.products import pictures
from mapper.storage import Location


def test_the_stac_item_is_valid_and_its_checksums_are_right(county):
    item = pystac.Item.from_file(county / "stac.json")
    # The schemas of extensions are not in the package, so pystac's own classes read those fields.
    JsonSchemaSTACValidator().validate_core(json.loads((county / "stac.json").read_text()), "Feature", "1.1.0")
    with rasterio.open(item.assets["carbon_mg_ha"].get_absolute_href()) as cog:
        assert (item.ext.proj.code, item.ext.proj.shape) == (cog.crs.to_string(), list(cog.shape))
        assert item.ext.proj.transform == list(cog.transform)[:6]
        assert item.bbox == pytest.approx(rasterio.warp.transform_bounds(cog.crs, "EPSG:4326", *cog.bounds))
    assert item.assets["quality"].ext.classification.bitfields[4].name == "extrapolated"
    listed = {asset.href.removeprefix("./"): FileExtension.ext(asset) for asset in item.assets.values()}
    assert listed.keys() > {"report.html", *(f"cog/{path.name}" for path in (county / "cog").iterdir())}
    for name, told in listed.items():
        if name != "map.zarr":
            content = (county / name).read_bytes()
            assert (told.checksum, told.size) == ("1220" + hashlib.sha256(content).hexdigest(), len(content))
    assert str(county.parent) not in (county / "stac.json").read_text()


def test_the_item_has_the_date_of_the_flight(tmp_path):
    mapper.metrics(write_las(tmp_path / "a.laz", flown(forest(0), "2019-07-20")), output=tmp_path / "out")
    assert f"{pystac.Item.from_file(tmp_path / 'out/stac.json').datetime:%F}" == "2019-07-20"


@pytest.mark.skipif(not shutil.which("gdalinfo"), reason="needs GDAL 3.11 or later")
@pytest.mark.parametrize("layer", ["agb_mg_ha", "co2e_mg_ha_sd", "quality"])
@pytest.mark.parametrize("source", ['ZARR:"{0}/map.zarr":/{1}', "{0}/cog/{1}.tif"])
def test_gdals_tools_read_the_position_no_data_and_units(source, layer, county):
    def run(*command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    name, own = source.format(county, layer), open_product(county)[layer]
    info = json.loads(run("gdalinfo", "-json", name))
    assert info["stac"]["proj:epsg"] == 32633
    assert info["geoTransform"] == [X0, 20, 0, Y0 + 5400, 0, -20]
    (band,) = info["bands"]
    assert (band.get("unit"), band.get("noDataValue")) == ((None, 1) if layer == "quality" else ("Mg ha-1", "NaN"))
    for x, y in ((X0 + 5510, Y0 + 130), (X0 + 5010, Y0 + 3010)):
        found = float(run("gdallocationinfo", "-valonly", "-geoloc", name, str(x), str(y)))
        np.testing.assert_allclose(found, own.sel(x=x, y=y), rtol=1e-6)


def test_each_cog_has_a_style_that_covers_its_values(county):
    for cog in (county / "cog").glob("*.tif"):
        assert ElementTree.parse(cog.with_suffix(".qml")).find("pipe/rasterrenderer") is not None
    store = open_product(county)
    entries = ElementTree.parse(county / "cog/quality.qml").iter("paletteEntry")
    assert [int(entry.get("value")) for entry in entries] == np.unique(store.quality).tolist()
    highest = float(ElementTree.parse(county / "cog/agb_mg_ha.qml").find(".//colorrampshader").get("maximumValue"))
    assert 0.97 < float((store.agb_mg_ha < highest).sum() / store.agb_mg_ha.count()) <= 1


def test_pictures_shrink_to_their_budget(county, monkeypatch):
    monkeypatch.setattr(pictures, "_PIXELS_IN_ALL", 30_000)
    shrunk = pictures.Pictures(Finished.open(Location.of(county)).product, 3)
    assert (shrunk.step, shrunk.box) == (3, (0, 0, 97, 90))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_works_offline_in_a_browser(county):
    faults, requests, expected = [], [], open_product(county).agb_mg_ha
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_context(offline=True).new_page()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((county / "report.html").as_uri())
        image = page.locator("#sheet img:visible")
        whole = image.bounding_box()
        x, y = whole["x"] + whole["width"] / 2, whole["y"] + whole["height"] / 2
        for _ in range(3):
            page.click("#in")
        page.mouse.move(x, y)
        page.mouse.wheel(0, -100)
        page.wait_for_function(
            "width => document.images[0].getBoundingClientRect().width > width", arg=9 * whole["width"]
        )
        zoomed = image.bounding_box()
        assert zoomed["width"] == pytest.approx(10 * whole["width"], rel=0.01)
        page.mouse.down()
        page.mouse.move(x + 100, y - 50)
        page.mouse.up()
        assert image.bounding_box()["x"] == pytest.approx(zoomed["x"] + 100, abs=1)
        page.mouse.move(x + 108, y - 42)
        east, north, value = re.fullmatch(r"(\d+) E, (\d+) N: \D+([\d.]+) Mg/ha", page.inner_text("#where")).groups()
        assert float(value) == pytest.approx(float(expected.sel(x=int(east), y=int(north), method="nearest")), abs=3)
        for layer, legend in (("agb_mg_ha_sd", "Mg/ha"), ("quality", "new_site")):
            page.select_option("#choice", layer)
            assert legend in page.inner_text("#legends")
            assert image.evaluate("image => image.naturalWidth") == 290
        text = page.inner_text("body")
    assert not faults
    assert [url for url in requests if not url.startswith("data:")] == [(county / "report.html").as_uri()]
    assert f"{mapper.totals(county)[1]['total']:,.0f} Mg" in text
    assert all(words in text for words in ("all land", "3 folds", "carbon fraction 0.47", "allometric"))


def test_a_product_holds_nothing_of_the_plots(product, survey, model):
    # Images are random letters, in which any short id turns up.
    files = (path.read_bytes() for path in product.rglob("*") if path.suffix in (".json", ".html", ".qml"))
    text = re.sub(rb"base64,[^\"]+", b"", b"".join(files))
    header, *rows = (line.split(",") for line in (survey / "plots.csv").read_text().split())
    secrets = [row[header.index(name)] for row in rows for name in ("plot_id", "x", "y", "agb_mg_ha")]
    card = json.loads((model / "model.json").read_text())
    secrets += [str(degrees) for degrees in np.ravel(card["sites"]["plot_lonlat"])] + card["sites"]["names"]
    found = set(re.findall(r"[\w.]+", text.decode()))
    assert not [secret for secret in secrets if secret in found and not secret.endswith(".0")]
    assert "site" not in open_product(product)
    assert {path.name for path in product.iterdir()} == {
        ".mapper",
        "cog",
        "map.zarr",
        "report.html",
        "run.json",
        "stac.json",
    }
