"""`mapper map` and `mapper metrics`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from mapper.api.lidar_options import LidarOptions
from mapper.api.networks import check_datum, warn_of_uncalibrated
from mapper.api.options import Sources, as_list, check_cell, check_range, check_run, choose_cluster
from mapper.cells.footprints import Layout
from mapper.cells.mask import Mask
from mapper.engine.cluster import WAIT_S, Cluster, Tls
from mapper.engine.job import Estimator, Job
from mapper.engine.run import run
from mapper.engine.summary import RunSummary, Totals
from mapper.errors import InputError
from mapper.grid import FARTHEST_M, Box, Grid, to_mm
from mapper.lidar.archive import Archive, choose_crs
from mapper.lidar.catalog import Source
from mapper.lidar.reader import warn_of_withheld
from mapper.models.model import Model
from mapper.models.network.devices import check_device, choose_device
from mapper.models.sites import SiteMap
from mapper.progress import Listener
from mapper.quality import HEIGHT_ADVICE, UNUSUAL_CANOPY_M, Quality
from mapper.settings import Heights, Settings
from mapper.storage import Location, PathLike

if TYPE_CHECKING:
    from distributed import Client

DEFAULT_CELL_M = 20.0
_WORRYING_SHARE, _WORRYING_BUILT_SHARE = 0.25, 0.1
_DOUBTS = {
    Quality.EXTRAPOLATED: "They are unlike the model's plots, and their intervals do not cover that. Add such plots.",
    Quality.IMPLAUSIBLE_HEIGHT: HEIGHT_ADVICE,
    Quality.NO_GROUND: "If only some files are classified, label them as surveys, or add --delivery ground=classify.",
    Quality.SPARSE: "They have far fewer pulses than the model's plots. Fit a model with a lower pulses_per_m2.",
    Quality.TERRAIN_JUMP: "If files with different vertical datums overlap, label them as separate surveys.",
}
_log = logging.getLogger(__name__)


def map(
    lidar: Sources,
    *,
    model: PathLike,
    output: PathLike,
    cell: float | None = None,
    origin: Sequence[float] = (0, 0),
    bounds: Sequence[float] | None = None,
    sites: PathLike | None = None,
    site: str | None = None,
    mask: PathLike | None = None,
    crs: str | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    delivery: Mapping[str, object] | None = None,
    device: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    scheduler: "Client | PathLike | None" = None,
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    wait: float = WAIT_S,
    scratch: PathLike | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> RunSummary:
    """Map a model's targets over a survey, as Zarr and COGs in the folder `output`.

    Calling it again resumes an unfinished run, or updates the product with added and changed files.
    docs/commands.md describes the options.
    """
    check_run(workers, seed)
    cluster = choose_cluster(workers, scheduler, Tls(tls_ca_file, tls_cert, tls_key), wait)
    if sites is not None and site is not None:
        raise InputError("Give --sites or --site, not both.")
    fitted = Model.load(Location.of(model))
    settings, delivered = fitted.card.settings, LidarOptions.of(source_crs, heights, delivery)
    layout = choose_layout(cell, origin, fitted, settings)
    network = fitted.card.network
    if network:
        layout = replace(layout, radius_mm=to_mm(network.footprint.radius_m))
    device = (check_device if cluster.is_given else choose_device)(device, for_network=network is not None)
    sources = delivered.catalog(as_list(lidar), progress, cluster.spread if cluster.is_given else None)
    job, archive = plan_job(sources, output, crs, layout, bounds, settings, delivered.heights)
    if network:
        check_datum(fitted, archive.tiles(), job.heights)
    estimator = Estimator(fitted, _site_map(fitted, job.crs, sites, site), seed, device, _mask(mask, job.crs))
    warn_of_uncalibrated(fitted)
    summary = _run(replace(job, estimator=estimator), archive, cluster, scratch, overwrite, progress)
    if mask is not None and summary.totals.flagged_cells["masked"] == summary.totals.cells:
        _log.warning(f"No cell lies in a polygon of {Location.of(mask)}. Check its CRS.")
    elif sites is not None and not summary.totals.site_cells["given"]:
        _log.warning(f"No cell lies in a polygon of {Location.of(sites)}. Check its CRS.")
    return summary


def metrics(
    lidar: Sources,
    *,
    output: PathLike,
    cell: float | None = None,
    model: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    origin: Sequence[float] = (0, 0),
    bounds: Sequence[float] | None = None,
    crs: str | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    delivery: Mapping[str, object] | None = None,
    workers: int | None = None,
    scheduler: "Client | PathLike | None" = None,
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    wait: float = WAIT_S,
    scratch: PathLike | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> RunSummary:
    """Map the lidar variables alone; with a `model`, under that model's settings and cell size."""
    check_run(workers)
    cluster = choose_cluster(workers, scheduler, Tls(tls_ca_file, tls_cert, tls_key), wait)
    if model is not None and settings:
        raise InputError("Give --model or --setting, not both: a model brings its own settings.")
    fitted = None if model is None else Model.load(Location.of(model))
    chosen = fitted.card.settings if fitted else Settings.parse(settings)
    layout = choose_layout(cell, origin, fitted, chosen)
    delivered = LidarOptions.of(source_crs, heights, delivery)
    sources = delivered.catalog(as_list(lidar), progress, cluster.spread if cluster.is_given else None)
    job, archive = plan_job(sources, output, crs, layout, bounds, chosen, delivered.heights)
    return _run(job, archive, cluster, scratch, overwrite, progress)


def _run(
    job: Job, archive: Archive, cluster: Cluster, scratch: PathLike | None, overwrite: bool, progress: Listener | None
) -> RunSummary:
    job = replace(job, scratch_root=None if scratch is None else Location.of(scratch))
    summary = run(job, archive, cluster, overwrite=overwrite, listener=progress)
    _warn(summary.totals)
    return summary


def plan_job(
    sources: Sequence[Source],
    output: PathLike,
    wanted_crs: str | None,
    layout: Layout,
    bounds_m: Sequence[float] | None,
    settings: Settings,
    heights: Heights,
) -> tuple[Job, Archive]:
    """A job with no model, and the archive as it sees it."""
    cells = _cells_within(bounds_m, layout.grid)
    job = Job(Location.of(output), choose_crs(sources, wanted_crs), layout, cells, settings, heights, None)
    reach_mm = cells and job.region(cells, classifies=True).box_mm
    wanted = (lambda box_mm, _: box_mm.meets(reach_mm)) if reach_mm else None
    return job, Archive(sources, lambda _: job.crs, settings, heights, wanted)


def _coordinates_mm(option: str, values: Sequence[float], count: int) -> list[int]:
    if len(values) != count:
        raise InputError(f"{option} takes {count} numbers, not {len(values)}.")
    for value in values:
        check_range(option, value, -FARTHEST_M, FARTHEST_M)
    return [to_mm(value) for value in values]


def choose_layout(cell_m: float | None, origin_m: Sequence[float], model: Model | None, settings: Settings) -> Layout:
    if model and model.card.predictors:
        raise InputError(
            f"The model in {model.folder} was fitted on a table's own predictors, which mapper cannot compute from "
            "lidar. Use it with `mapper predict`, or fit on the plots' lidar."
        )
    footprint_m = model.card.footprint_m if model else None
    if cell_m is None:
        cell_m = footprint_m or DEFAULT_CELL_M
    check_cell(cell_m)
    cell_mm = to_mm(cell_m)
    side_mm = to_mm(footprint_m) if footprint_m else cell_mm
    if cell_m < settings.pixel_m:
        raise InputError(f"--cell must be at least the setting pixel_m, which is {settings.pixel_m:g}.")
    x_mm, y_mm = _coordinates_mm("--origin", origin_m, 2)
    return Layout(Grid(cell_mm, x_mm % cell_mm, y_mm % cell_mm), side_mm)


def _cells_within(bounds_m: Sequence[float] | None, grid: Grid) -> Box | None:
    if bounds_m is None:
        return None
    box_mm = Box(*_coordinates_mm("--bounds", bounds_m, 4))
    if not box_mm.area:
        raise InputError("--bounds encloses nothing. Give west, south, east and north, in that order.")
    return grid.cells_touching(box_mm)


def _site_map(model: Model, crs: str, sites: PathLike | None, site: str | None) -> SiteMap:
    if sites is None:
        return model.site_map(crs, {} if site is None else {site: None}, "--site")
    from mapper.field.areas import read_site_areas  # loads a second copy of GDAL

    return model.site_map(crs, read_site_areas(Location.of(sites), crs), str(Location.of(sites)))


def _mask(file: PathLike | None, crs: str) -> Mask | None:
    if file is None:
        return None
    from mapper.field.areas import read_area

    return Mask(read_area(Location.of(file), crs))


def _warn(totals: Totals) -> None:
    warn_of_withheld(totals.dropped_points["withheld"], totals.points)
    if totals.tall_share > _WORRYING_SHARE:
        _log.warning(
            f"{totals.tall_share:.0%} of the wooded cells are over {UNUSUAL_CANOPY_M:g} m tall. "
            "If the heights are feet, add --delivery z_unit=ft."
        )
    # Before LAS 1.4 these classes were free for any use.
    built = totals.building_points + totals.dropped_points["wire"]
    if built > _WORRYING_BUILT_SHARE * totals.points:
        _log.warning(
            f"{built / totals.points:.0%} of the points count as buildings or wires, and not as trees. "
            "If that is wrong, see the settings building_classes, wire_classes and detect_roofs."
        )
    for flag, advice in _DOUBTS.items():
        if (share := totals.flagged_cells[flag.label] / totals.cells) > _WORRYING_SHARE:
            _log.warning(f"{share:.0%} of the cells are flagged {flag.label}. {advice}")
