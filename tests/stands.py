"""Stands that maps meet and plots rarely hold: partly cleared ones, and young ones."""

import csv
from itertools import product

import laspy
import numpy as np
from clouds import CRS, X0, Y0, cloud_of, write_las

import mapper

CLEARED_SHARES = (0.5, 0.75, 0.9)


def _predict(model, folder, rows):
    table = folder / "stands.csv"
    table.write_text("\n".join(["plot_id,x,y,crs,radius_m,laz", *(",".join(map(str, row)) for row in rows)]))
    return mapper.predict(table, model=model, heights="normalized")["agb_mg_ha"]


def cleared_stands(plots, model, folder, every=1):
    """The biomass of real plots, and by share, of the same with a sector of that share cut down to the ground.

    A plot's trees stand unevenly, so each value is the mean over sectors that face four ways.
    """
    rows = []
    for plot in list(csv.DictReader((plots / "plots.csv").read_text().splitlines()))[::every]:
        las = laspy.read(plots / plot["laz_normalised"])
        turn = np.arctan2(las.y - float(plot["y"]), las.x - float(plot["x"])) / (2 * np.pi)
        for share, start in [(0, 0), *product(CLEARED_SHARES, np.arange(4) / 4)]:
            cleared = (turn + start) % 1 < share
            # A pulse on open ground has one return.
            kept = ~cleared | (np.asarray(las.return_number) <= 1)
            cut = laspy.LasData(las.header, las.points[kept])
            cut.z = np.where(cleared[kept], 0, cut.z)
            name = f"{len(rows)}.las"
            cut.write(folder / name)
            rows.append([name, plot["x"], plot["y"], plot["crs"], plot["radius_m"], name])
    found = _predict(model, folder, rows).reshape(-1, 1 + 4 * len(CLEARED_SHARES))
    return found[:, 0], dict(zip(CLEARED_SHARES, found[:, 1:].reshape(len(found), -1, 4).mean(axis=2).T, strict=True))


def young_stands(model, folder):
    """The biomass of made-up stands 3 m tall: a closed one, and one whose crowns cover a tenth of the ground."""
    rng, rows = np.random.default_rng(0), []
    x, y = rng.integers(0, 40_000, (2, 16_000))
    for cover in (1, 0.1):
        in_crown = (rng.random((20, 20)) < cover)[x // 2000, y // 2000] & (rng.random(len(x)) < 0.9)
        z = in_crown * rng.integers(2400, 3200, len(x))
        write_las(folder / f"young-{cover}.las", cloud_of(x + X0 * 1000, y + Y0 * 1000, z, 1, np.where(in_crown, 1, 2)))
        rows.append([cover, X0 + 20, Y0 + 20, CRS, 15, f"young-{cover}.las"])
    return _predict(model, folder, rows)
