"""From a plot table and its lidar to measured plots."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mapper.api.field_data import FieldData
from mapper.api.lidar_options import LidarOptions
from mapper.api.options import Sources, as_list
from mapper.cells.cleaning import MUCH_DENSER
from mapper.cells.measurements import Measurements
from mapper.engine.placing import Placed, Placer
from mapper.engine.plots import Cuts, Scan, Scanner
from mapper.errors import InputError, listing
from mapper.field.formats import read_table
from mapper.field.plots import COLUMNS, SIZES, Plot, predictor_headings, read_plots, read_target
from mapper.field.table import Reading
from mapper.lidar.datum import holds_heights
from mapper.models.network.samples import Footprint
from mapper.progress import Listener
from mapper.quality import FULL_COVERAGE, HEIGHT_ADVICE, TALLEST_CANOPY_M, Quality
from mapper.settings import Heights, Settings
from mapper.storage import PathLike

_LARGEST_PREDICTOR = 1e15


@dataclass(frozen=True)
class PlotSource:
    """The options that say where plots and their lidar are, and how to read them."""

    table: PathLike
    reading: Reading
    lidar: Sources | None
    delivered: LidarOptions
    workers: int | None
    listener: Listener | None

    @property
    def heights(self) -> Heights:
        return self.delivered.heights

    def read(
        self, targets: Mapping[str, str], predictors: Sequence[str] = (), reserved: Sequence[str] = ()
    ) -> FieldData:
        """`targets` maps their names to their columns. With `predictors`, the plots are measured already."""
        if predictors and self.lidar:
            raise InputError("A model of a table's own predictors reads no lidar. Leave out --lidar.")
        reading = replace(self.reading, columns={**self.reading.columns, **targets})
        table = read_table(self.table, ["plot_id", "x", "y", "wkt", *targets, *predictors], reading)
        for name in filter(self.reading.columns.get, self.reading.columns):
            table.require(name)
        headings = predictor_headings(table, predictors, [*targets, *reserved])
        self.reading.check([*targets, *SIZES], [*COLUMNS, *predictors, *headings, *reserved])
        plots = read_plots(table, outlines=not predictors)
        values = {name: read_target(table, name, plots) for name in targets}
        data = FieldData(table, np.arange(len(plots)), plots, values, tuple(headings))
        for name, column in values.items():
            if np.isnan(column).all():
                raise InputError(f"No plot has a value of {name}. Name the targets that they do have with --target.")
        if values:
            data = data.without(np.where(np.isnan([*values.values()]).all(axis=0), "has no value of any target", ""))
        return _with_predictors(data) if predictors else data

    def scan(
        self,
        data: FieldData,
        settings: Settings,
        *,
        variables: bool,
        footprint_of: Callable[[FieldData], Footprint] | None = None,
        least_coverage: float = FULL_COVERAGE,
        sets_density: bool = False,
    ) -> tuple[FieldData, Footprint | None]:
        """Measure the variables, cut a network's footprints, or both. Plots with no lidar to speak of are left out.

        Of the surveys that cover a plot, it takes the one nearest its census. With `sets_density`, the
        returned data has settings with the plots' own density, to which it was thinned.
        """
        if data.predictors:  # measured already
            return data, None
        told = self.delivered
        lidar = told.names(as_list(self.lidar))
        placer = Placer(data.plots, lidar, told.source_crs, told.delivery, settings, told.heights, self.listener)
        surveys = [placer.place(plot) for plot in data.plots]
        data = data.without("" if found else placer.why_missed(p) for p, found in zip(data.plots, surveys, strict=True))
        data = replace(data, placed=[found[0] for found in surveys if found])
        footprint = footprint_of(data) if footprint_of else None
        cut_heights = bool(footprint and footprint.reads_heights and not holds_heights(data.files, settings))
        scanner = Scanner(settings, told.heights, cut_heights)
        while True:
            surveys = [placer.place(plot, footprint.radius_m if footprint else 0) for plot in data.plots]
            with scanner.cut([placed for found in surveys for placed in found], self.workers, self.listener) as cuts:
                if not cuts.findings:
                    fault = partial(_fault, settings=settings, needs_heights=variables or cut_heights)
                    data = _measured(data, surveys, cuts, scanner, fault, least_coverage, sets_density=sets_density)
                    return data.without(map(fault, data.scans)), footprint
            placer.learn(cuts.findings)


def _measured(
    data: FieldData,
    surveys: Sequence[Sequence[Placed]],
    cuts: Cuts,
    scanner: Scanner,
    fault: Callable[[Scan], str],
    least_coverage: float,
    *,
    sets_density: bool,
) -> FieldData:
    """Each plot takes the first survey that covers it, or else the one that comes closest to that."""
    scans = cuts.measure(scanner, range(len(cuts.placed)))
    plots, chosen, first = [], [], 0
    for plot, found in zip(data.plots, surveys, strict=True):
        own = range(first, first := first + len(found))
        chosen.append(max(own, key=lambda i: min(scans[i].coverage, least_coverage) - bool(fault(scans[i]))))
        plots.append(_with_gap(plot, cuts.placed[chosen[-1]], is_only=len(found) == 1))
    settings = scanner.settings
    pulses = [scans[i].measured.pulses_per_m2[0] for i in chosen if not fault(scans[i])]
    if sets_density and any(pulses):
        settings = _with_density(settings, np.array(pulses))
        if settings.thin and settings.pulses_per_m2 and not scanner.settings.pulses_per_m2:
            denser = [i for i in chosen if scans[i].densest_per_m2 > MUCH_DENSER * settings.pulses_per_m2]
            scans |= cuts.measure(replace(scanner, settings=settings), denser)
    placed, best = [cuts.placed[i] for i in chosen], [scans[i] for i in chosen]
    return replace(data, plots=plots, placed=placed, scans=best, settings=settings)


def _with_density(settings: Settings, pulses_per_m2: NDArray[np.float32]) -> Settings:
    """The plots' median, and half of what the sparser ones have, unless the user has set them."""
    sparse, median = np.quantile(pulses_per_m2[pulses_per_m2 > 0], [0.1, 0.5]).tolist()
    usual = settings.pulses_per_m2 or max(round(median, 3), 0.001)
    least = round(min(sparse, usual) / 2, 3) if settings.least_pulses_per_m2 is None else settings.least_pulses_per_m2
    return settings.model_copy(update={"pulses_per_m2": usual, "least_pulses_per_m2": least})


def _with_predictors(data: FieldData) -> FieldData:
    """A blank is not filled with the mean: in lidar tables it usually marks a plot with no trees."""
    columns = [data.table.numbers(heading) for heading in data.predictors]
    for heading, column in zip(data.predictors, columns, strict=True):
        data.table.refuse(heading, column, np.abs(column) > _LARGEST_PREDICTOR, "which is no measurement. Correct it.")
    variables = np.column_stack(columns)[data.rows].astype(np.float32)
    data = replace(data, scans=[Scan(math.nan, Measurements.given(row[None])) for row in variables])
    lacking = [data.predictors[blank.argmax()] if blank.any() else "" for blank in np.isnan(variables)]
    return data.without(name and f"has no value of {name}, which --fill can supply" for name in lacking)


def _with_gap(plot: Plot, placed: Placed, *, is_only: bool) -> Plot:
    # What the table says of the flight can only be about one survey.
    gaps = [plot.gap_years, plot.census_year - plot.flight_year] if math.isnan(placed.year) or is_only else []
    return replace(plot, gap_years=next((gap for gap in gaps if not math.isnan(gap)), plot.census_year - placed.year))


def _fault(scan: Scan, settings: Settings, needs_heights: bool) -> str:
    if not scan.coverage:
        return "holds no lidar points, so its x, y or crs may be swapped or wrong"
    if not (needs_heights and scan.measured.flagged(Quality.NO_DATA)[0]):
        return ""
    if scan.measured.flagged(Quality.IMPLAUSIBLE_HEIGHT)[0]:
        return f"has a canopy over {TALLEST_CANOPY_M:g} m high. {HEIGHT_ADVICE.rstrip('.')}"
    return (
        f"has no ground point (class {listing(settings.ground_classes)}) within {settings.ground_reach_m:g} m. "
        "Add --delivery ground=classify or, if z holds heights, --heights normalized"
    )
