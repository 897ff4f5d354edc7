import json

import numpy as np
import pytest
from clouds import CRS, X0, Y0, open_product

import mapper
from mapper import InputError, crs
from mapper.models.sites import SiteMap, Sites


def site_map(plots_m, names):
    lonlat = crs.transform(np.add(plots_m, (X0, Y0)), CRS, crs.LONGITUDE_LATITUDE)
    return SiteMap.of(Sites.of(names, lonlat), CRS)


def assigned(sites, places_m):
    return sites.assign(np.add(places_m, (X0, Y0)).astype(float)).tolist()


def test_places_near_plots_take_their_site_and_others_a_block_of_the_population():
    sites = site_map([(0, 0), (0, 100), (8000, 0), (8000, 100), (16_000, 50)], list("aabbc"))
    assert sites.spacing_m == pytest.approx(8000, rel=0.01)
    assert assigned(sites, [(300, 300), (8200, -500), (15_000, 0)]) == [0, 1, 2]
    far = assigned(sites, [(x, 40_000) for x in range(0, 80_000, 100)])
    assert max(far) < 0
    assert len(set(far)) in (10, 11)


def test_the_area_of_a_site_does_not_give_away_its_plots_position():
    def squares(nudge_m):
        return site_map([(1000 + nudge_m, 500), (9000 + nudge_m, 500)], list("ab")).near_plots

    assert squares(0) == squares(40)


def test_a_place_near_two_sites_takes_neither():
    sites = site_map([(0, 0), (200, 0), (9000, 0), (18_000, 0), (27_000, 0)], list("abcde"))
    assert assigned(sites, [(100, 0)])[0] < 0


def test_one_site_holds_everywhere():
    assert assigned(site_map([(0, 0), (900, 0)], list("aa")), [(0, 0), (90_000, 0)]) == [0, 0]


def rewrite(survey, tmp_path, change):
    collection = json.loads((survey / "sites.geojson").read_text())
    change(collection)
    (tmp_path / "sites.geojson").write_text(json.dumps(collection))
    return tmp_path / "sites.geojson"


def test_polygons_in_another_crs_set_each_cells_site(survey, model, tmp_path):
    def in_degrees(collection):
        del collection["crs"], collection["features"][5]
        for feature in collection["features"]:
            ring = feature["geometry"]["coordinates"][0]
            ring[:] = crs.transform(ring, "EPSG:32632", crs.LONGITUDE_LATITUDE).tolist()

    totals = mapper.map(
        survey / "tiles", model=model, output=tmp_path / "a", sites=rewrite(survey, tmp_path, in_degrees)
    ).totals
    mapper.map(survey / "tiles", model=model, output=tmp_path / "b", site="site_3")
    by_polygon, by_name = open_product(tmp_path / "a"), open_product(tmp_path / "b")
    np.testing.assert_array_equal(by_polygon.site[[-1, 0], [0, 15, 29]], [[1, 2, 3], [4, 5, 0]])
    assert totals.site_cells["given"] == int((by_polygon.site > 0).sum())
    same = np.isclose(by_polygon.agb_mg_ha, by_name.agb_mg_ha, rtol=1e-5)
    assert same[by_polygon.site == 3].all()
    assert same[by_polygon.site == 1].mean() < 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["features"][0].update(properties={"site": "site_9"}), "no site 'site_9'"),
        (lambda c: c["features"][0].update(geometry=c["features"][1]["geometry"]), "'site_1' and 'site_2' overlap"),
        (lambda c: c["features"][0].update(geometry=None), "Feature 1 .* not a polygon"),
        (lambda c: c.pop("crs"), "does not fit its CRS"),
        (lambda c: [f.update(properties={"name": "a"}) for f in c["features"]], "field named 'site'"),
        (lambda c: c.clear(), "Cannot read"),
    ],
)
def test_bad_site_polygons_are_refused(survey, model, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        mapper.map(survey / "tiles", model=model, output=tmp_path / "out", sites=rewrite(survey, tmp_path, change))


def test_an_unknown_site_is_refused(survey, model, tmp_path):
    with pytest.raises(InputError, match=r"no site 'site1'\. Did you mean 'site_1'"):
        mapper.map(survey / "tiles", model=model, output=tmp_path, site="site1")
