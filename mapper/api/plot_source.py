"""From a plot table and its lidar to measured plots."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from mapper.api.field_data import FieldData
from mapper.api.options import Sources, as_list
from mapper.cells.measurements import Measurements
from mapper.engine.placing import Archive, Placed
from mapper.engine.plots import Scan, Scanner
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
    lidar: Sequence[str]
    source_crs: str | None
    heights: Heights
    workers: int | None
    listener: Listener | None

    @classmethod
    def of(
        cls,
        table: PathLike,
        columns: Mapping[str, str] | None,
        fill: Mapping[str, object] | None,
        units: Mapping[str, str] | None,
        lidar: Sources | None,
        source_crs: str | None,
        heights: str,
        workers: int | None,
        listener: Listener | None,
    ) -> "PlotSource":
        reading = Reading(columns or {}, fill or {}, units or {})
        return cls(table, reading, as_list(lidar), source_crs, Heights.parse(heights), workers, listener)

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
    ) -> tuple[FieldData, Footprint | None]:
        """Measure the variables, cut a network's footprints, or both. Plots with no lidar to speak of are left out.

        Of the surveys that cover a plot, it takes the one nearest its census.
        """
        if data.predictors:  # measured already
            return data, None
        archive = Archive(data.plots, self.lidar, self.source_crs, settings, self.heights)
        surveys = [archive.place(plot) for plot in data.plots]
        data = data.without(
            "" if found else archive.why_missed(p) for p, found in zip(data.plots, surveys, strict=True)
        )
        surveys = [found for found in surveys if found]
        data = replace(data, placed=[found[0] for found in surveys])
        scanner = Scanner(settings, self.heights, variables)
        footprint = footprint_of(data) if footprint_of else None
        if footprint:
            surveys = [archive.place(plot, footprint.radius_m) for plot in data.plots]
            scanner = replace(scanner, cut_heights=footprint.reads_heights and not holds_heights(data.files, settings))
        scans = iter(scanner.scan([placed for found in surveys for placed in found], self.workers, self.listener))
        chosen = [
            _choose(plot, found, list(islice(scans, len(found))), settings, least_coverage)
            for plot, found in zip(data.plots, surveys, strict=True)
        ]
        plots, placed, best = zip(*chosen, strict=True)
        data = replace(data, plots=plots, placed=placed, scans=best)
        return data.without(_fault(scan, settings) for scan in best), footprint


def _with_predictors(data: FieldData) -> FieldData:
    """A blank is not filled with the mean: in lidar tables it usually marks a plot with no trees."""
    columns = [data.table.numbers(heading) for heading in data.predictors]
    for heading, column in zip(data.predictors, columns, strict=True):
        data.table.refuse(heading, column, np.abs(column) > _LARGEST_PREDICTOR, "which is no measurement. Correct it.")
    variables = np.column_stack(columns)[data.rows].astype(np.float32)
    data = replace(data, scans=[Scan(1.0, math.nan, Measurements.given(row[None]), None) for row in variables])
    lacking = [data.predictors[blank.argmax()] if blank.any() else "" for blank in np.isnan(variables)]
    return data.without(name and f"has no value of {name}, which --fill can supply" for name in lacking)


def _choose(
    plot: Plot, surveys: Sequence[Placed], scans: Sequence[Scan], settings: Settings, least_coverage: float
) -> tuple[Plot, Placed, Scan]:
    """The first survey that covers the plot, or else the one that comes closest to that."""
    best = int(np.argmax([min(scan.coverage, least_coverage) - bool(_fault(scan, settings)) for scan in scans]))
    # What the table says of the flight can only be about one survey.
    told = math.isnan(surveys[best].year) or len(surveys) == 1
    gaps = [plot.gap_years, plot.census_year - plot.flight_year] if told else []
    gap_years = next((gap for gap in gaps if not math.isnan(gap)), plot.census_year - surveys[best].year)
    return replace(plot, gap_years=gap_years), surveys[best], scans[best]


def _fault(scan: Scan, settings: Settings) -> str:
    if not scan.coverage:
        return "holds no lidar points, so its x, y or crs may be swapped or wrong"
    if scan.measured and scan.measured.flagged(Quality.NO_DATA)[0]:
        if scan.measured.flagged(Quality.IMPLAUSIBLE_HEIGHT)[0]:
            return f"has a canopy over {TALLEST_CANOPY_M:g} m high. {HEIGHT_ADVICE.rstrip('.')}"
    elif not (scan.cutout and scan.cutout.lacks_heights and not len(scan.cutout.xyz_mm)):
        return ""
    return (
        f"has no ground point (class {listing(settings.ground_classes)}) within {settings.ground_reach_m:g} m. "
        "Classify the ground or, if z holds heights, add --heights normalized"
    )
