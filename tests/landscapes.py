"""Simulated landscapes, too large to scan: each cell borrows the variables of a stand from a small scanned forest."""

import json
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import shapely
from clouds import CRS, X0, Y0

from mapper import crs
from mapper.cells.measurements import Measurements
from mapper.cells.regions import Regions
from mapper.cells.variables import COLUMN
from mapper.engine.cluster import Cluster
from mapper.engine.estimator import Estimator
from mapper.engine.output import Finished
from mapper.engine.production import producing
from mapper.engine.remapping import Remapping
from mapper.engine.staging import Draft
from mapper.engine.summary import Totals
from mapper.engine.workspace import Workspace
from mapper.grid import Box, Grid
from mapper.models.correlation import Correlation, fit_correlation
from mapper.models.folds import Grouping, make_folds
from mapper.models.model import Card, Model
from mapper.models.regression.fitting import fit_targets
from mapper.models.regression.options import Recipe, Schedule
from mapper.models.sites import Sites, geocentric_m
from mapper.products.change import Change
from mapper.products.raster import Raster
from mapper.products.stored import Product
from mapper.products.totals.table import own_correlations, totals_table
from mapper.products.totals.zones import Zone
from mapper.products.writer import Staging, output_names
from mapper.storage import Location

AGB = "agb_mg_ha"
TRUE_CORRELATION = Correlation(range_m=300, share=0.6, source="simulated")
PERSISTENCE = 0.7
CELL_M, SITE_CELLS, SITE_SD, RESIDUAL_SD = 50, 100, 0.06, 0.12
# By hectares: cells along a side, and how many are drawn in a landscape.
ZONES = {1: (2, 20), 100: (20, 10), 10_000: (200, 1)}


def write_polygons(path, shapes, field="zone", system=CRS):
    """`shapes` are by name, in metres from the corner."""
    features = []
    for name, shape in shapes.items() if isinstance(shapes, dict) else shapes:
        moved = shapely.transform(shape, lambda xy: crs.transform(xy + np.array([X0, Y0]), CRS, system))
        features.append({"type": "Feature", "properties": {field: name}, "geometry": moved.__geo_interface__})
    named = {"type": "name", "properties": {"name": system}}
    path.write_text(json.dumps({"type": "FeatureCollection", "crs": named, "features": features}))
    return path


@dataclass(frozen=True)
class Stands:
    """The cells of a real product, from the lowest canopy to the highest."""

    finished: Finished
    variables: np.ndarray

    @classmethod
    def of(cls, folder):
        finished = Finished.open(Location.of(folder))
        blocks = [finished.product.read("metrics", chunk) for chunk in sorted(finished.product.chunks)]
        variables = np.vstack([block.reshape(len(block), -1).T for block in blocks])
        variables = variables[variables[:, COLUMN["TCHmean"]] > 1]
        return cls(finished, variables[variables[:, COLUMN["TCHmean"]].argsort()])

    def plan(self, numbers, cell_m=20, folder=None):
        """Of a product of variables whose south-west cell is at the corner."""
        cells = Box(0, 0, *numbers.shape[::-1]).shift(X0 // cell_m, Y0 // cell_m)
        raster = Raster(Grid(cell_m * 1000), cells, CRS)
        changes = {"targets": {}, "model": None, "carbon": None, "site_names": (), "footprint_mm": cell_m * 1000}
        description = self.finished.product.description.model_copy(update=changes)
        chunks = frozenset(
            c for c in raster.chunks_touching(cells) if (numbers[c.index_in(raster.stored(cells))] >= 0).any()
        )
        return Staging(folder, raster, description, chunks, frozenset())

    def write(self, folder, numbers, cell_m=20, noise=0.0, workers=1):
        """`numbers` holds each cell's stand, north up, or -1. With noise, it compresses as real variables do."""
        space = Workspace(Location.of(folder), {"landscape": list(numbers.shape)})
        staging = self.plan(numbers, cell_m, space.staging / "all")
        inputs, names = [{"path": "simulated", "fingerprint": str(numbers.sum())}], output_names(staging.description)
        totals = Totals(**self.finished.record["totals"])
        with producing(space, inputs, names, Cluster(workers), overwrite=True, listener=None) as production:
            production.begin()
            production.publish(
                Draft(staging, partial(_variables, self.variables, noise)),
                {chunk: numbers[chunk.y0 : chunk.y1, chunk.x0 : chunk.x1] for chunk in staging.chunks},
                lambda staged: {"totals": asdict(totals.with_rasters(staged, staging.description))},
            )
        return folder


def _variables(variables, noise, product, chunk, numbers):
    metrics = variables.T[:, numbers]
    if noise:
        metrics *= 1 + noise * np.random.default_rng(chunk).random(metrics.shape, np.float32)
    density = product.description.settings.pulses_per_m2
    blocks = {"metrics": metrics, "quality": 0, "coverage": 1, "dry_share": 1, "survey": 1, "survey_year": np.nan}
    blocks |= {"point_density": density, "pulse_density": density}
    return {name: np.where(numbers >= 0, v, product.empty(name, chunk)) for name, v in blocks.items()}


@dataclass(frozen=True)
class Held(Product):
    """In memory."""

    blocks: dict

    @classmethod
    def of(cls, plan, make):
        return cls(**vars(replace(plan)), blocks={chunk: make(plan, chunk, None) for chunk in plan.chunks})

    def read(self, name, chunk):
        return self.blocks[chunk][name]

    def whole(self, name):
        return self.read_cells(name, self.raster.cells)


def field(shape, correlation, cell_m, rng):
    """Standard normal, by circulant embedding."""
    y, x = np.meshgrid(*(np.minimum(np.arange(n), n - np.arange(n)) for n in np.add(shape, 64)), indexing="ij")
    spectrum = np.fft.rfft2(np.exp(-3 * cell_m * np.hypot(x, y) / correlation.range_m)).real.clip(0)
    smooth = np.fft.irfft2(np.fft.rfft2(rng.standard_normal(x.shape)) * np.sqrt(spectrum), x.shape)
    own = rng.standard_normal(shape)
    return np.sqrt(correlation.share) * smooth[: shape[0], : shape[1]] + np.sqrt(1 - correlation.share) * own


class Landscape:
    """Sites of 5 km, in 3 rows and 7 columns. The western 12 have plots, and the others are new to the model."""

    def __init__(self, stands, seed, kind="hbm"):
        self.stands, self.seed, self.rng = stands, seed, (rng := np.random.default_rng(seed))
        shape, count = (3 * SITE_CELLS, 7 * SITE_CELLS), len(stands.variables)
        rows, columns = np.indices(shape) // SITE_CELLS
        self.sites = columns * 3 + rows
        ages = 0.45 + 0.2 * field(shape, Correlation(range_m=800, share=0.8, source=""), CELL_M, rng)
        felled = field(shape, Correlation(range_m=500, share=1, source=""), CELL_M, rng) > 1.6
        self.numbers = [(a.clip(0, 1) * (count - 1)).astype(int) for a in (ages, np.where(felled, 0.02, ages + 0.1))]
        self.effects = 1 + SITE_SD * rng.standard_normal(self.sites.max() + 1)[self.sites]
        first, second = (field(shape, TRUE_CORRELATION, CELL_M, rng) for _ in range(2))
        self.truth = self._biomass(0, first)
        self.changes = {
            r: self._biomass(1, r * first + np.sqrt(1 - r**2) * second) - self.truth for r in (0, PERSISTENCE)
        }
        # A site's lattice has nothing to do with that of the CRS.
        self.corner = np.array([X0, Y0]) // CELL_M + rng.integers(0, 10 * SITE_CELLS, 2)
        self.model = self._fit(kind)

    def _biomass(self, date, residuals):
        size = 7 * self.stands.variables[self.numbers[date], COLUMN["TCHmean"]] ** 1.15
        return (np.sqrt(size) * self.effects + RESIDUAL_SD * np.sqrt(size + 60) * residuals).clip(0) ** 2

    def _cells(self, stored):
        north = self.corner[1] + len(self.sites)
        return Box(
            *map(int, (self.corner[0] + stored.x0, north - stored.y1, self.corner[0] + stored.x1, north - stored.y0))
        )

    def _fit(self, kind):
        """On five clusters of four plots at each site."""
        corners = np.array([(site % 3, site // 3) for site in range(12)]).repeat(5, axis=0) * SITE_CELLS
        clusters = corners + self.rng.integers(0, SITE_CELLS - 3, corners.shape)
        rows, columns = (clusters[:, None] + [(0, 0), (0, 1), (2, 0), (3, 2)]).reshape(-1, 2).T
        xy_m = (self.corner + np.column_stack([columns, len(self.sites) - 1 - rows]) + 0.5) * CELL_M
        lonlat, observed = crs.transform(xy_m, CRS, crs.LONGITUDE_LATITUDE), self.truth[rows, columns]
        sites = Sites.of([f"{site:02}" for site in self.sites[rows, columns]], lonlat)
        grouping = Grouping.located(np.array(sites.plot_sites), geocentric_m(lonlat), 20)
        measured = Measurements.given(self.stands.variables[self.numbers[0][rows, columns]])
        recipe, folds = Recipe.of(kind, (), None, None, None, Schedule()), make_folds(3, grouping, self.seed)
        fit = fit_targets(recipe, {AGB: observed}, measured, grouping, folds, seed=self.seed, cores=1, listener=None)[
            AGB
        ]
        correlation = fit_correlation(observed, fit.held_out, grouping)
        card = Card(
            kind=kind,
            targets=(AGB,),
            settings=self.stands.finished.product.description.settings,
            footprint_m=CELL_M,
            density_per_m2=None,
            fit={AGB: {"correlation": correlation.model_dump()}},
            sites=sites,
        )
        return Model(card, {AGB: fit.model.allowing_for(correlation, grouping, self.seed)})

    def _map(self, date, window):
        numbers, cells = self.numbers[date][window.y0 : window.y1, window.x0 : window.x1], self._cells(window)
        plan = self.stands.plan(numbers, CELL_M)
        plan = replace(plan, raster=replace(plan.raster, cells=cells))
        variables = Held.of(plan, lambda own, chunk, _: _variables(self.stands.variables, 0, own, chunk, numbers))
        whole = self._cells(Box(0, 0, *self.sites.shape[::-1]))

        def paint(block):
            labels = np.zeros((block.height, block.width), np.uint16)
            labels[whole.index_in(block)] = np.where(self.sites < 12, self.sites + 1, 0)[::-1][block.index_in(whole)]
            return labels

        given = Regions(self.model.card.sites.names, "", paint)
        estimator = Estimator(self.model, self.model.site_map(CRS), self.seed, None, given)
        estimator.cover([cells])
        return Held.of(replace(plan, description=estimator.describe(plan.description)), Remapping(variables, estimator))

    def trials(self, window_cells=200):
        """Yields the quantity, the kind of site, the hectares, and by method whether its interval holds the truth."""
        for kind, first, count in (("known", 0, 4), ("new", 4 * SITE_CELLS + 30, 2.7)):
            west = first + self.rng.integers(round(count * SITE_CELLS) - window_cells)
            window = Box(0, 0, window_cells, window_cells).shift(int(west), int(self.rng.integers(300 - window_cells)))
            before, after = self._map(0, window), self._map(1, window)
            boxes = [
                (hectares, Box(0, 0, side, side).shift(*self.rng.integers(0, window_cells - side + 1, 2).tolist()))
                for hectares, (side, number) in ZONES.items()
                for _ in range(number * (side <= window_cells))
            ]
            cases = {"stock": (before, self.truth)}
            for persistence, truth in self.changes.items():
                change = Change.between(before, after, persistence)
                name = f"change, persistence {persistence:g}"
                cases[name] = Held.of(change.plan, change.blocks), truth
            for quantity, (product, truth) in cases.items():
                own = truth[window.y0 : window.y1, window.x0 : window.x1]
                for (hectares, _), holds in zip(boxes, _holds(product, own, [box for _, box in boxes]), strict=True):
                    yield quantity, kind, hectares, holds


def _holds(product, truth, boxes):
    raster, cell_ha = product.raster, CELL_M**2 / 1e4
    zones = [Zone.of("", shapely.box(*np.divide(raster.grid.box_mm(raster.cells_of(b)), 1000)), raster) for b in boxes]
    fitted = totals_table(product, zones, own_correlations(product))
    known = totals_table(product, zones, {AGB: TRUE_CORRELATION})
    cell_sd = product.whole(product.description.layer(AGB) + "_sd")
    for box, row, given in zip(boxes, fitted, known, strict=True):
        cells = np.s_[box.y0 : box.y1, box.x0 : box.x1]
        total = truth[cells].sum() * cell_ha
        yield {
            "fitted": row["total_q05"] <= total <= row["total_q95"],
            "given": given["total_q05"] <= total <= given["total_q95"],
            "added": abs(total - row["total"]) <= 1.645 * cell_ha * np.sqrt(np.square(cell_sd[cells]).sum()),
        }
