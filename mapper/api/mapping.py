"""`mapper map` and `mapper metrics`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from mapper.api.lidar_options import LidarOptions
from mapper.api.networks import check_datum, warn_of_uncalibrated
from mapper.api.options import Sources, as_list, check_cell, check_range, check_run, choose_cluster
from mapper.api.overlays import Overlays
from mapper.api.remapping import check_suits, stored_metrics
from mapper.cells.footprints import Layout
from mapper.engine.cluster import WAIT_S, Cluster, Tls
from mapper.engine.derive import Derivation
from mapper.engine.job import Job
from mapper.engine.run import run
from mapper.engine.summary import RunSummary, Totals
from mapper.errors import InputError
from mapper.grid import FARTHEST_M, Box, Grid, to_mm
from mapper.lidar.archive import Archive, choose_crs
from mapper.lidar.catalog import Source
from mapper.lidar.reader import warn_of_withheld
from mapper.models.model import Model
from mapper.models.network.devices import check_device, choose_device
from mapper.products.stored import Reframed
from mapper.progress import Listener
from mapper.quality import HEIGHT_ADVICE, UNUSUAL_CANOPY_M, WORRYING_SHARE, Quality
from mapper.settings import Heights, Settings
from mapper.storage import Location, PathLike

if TYPE_CHECKING:
    from distributed import Client

DEFAULT_CELL_M = 20.0
_WORRYING_BUILT_SHARE = 0.1
_DOUBTS = {
    Quality.EXTRAPOLATED: "They are unlike the model's plots, and their intervals do not cover that. Add such plots.",
    Quality.IMPLAUSIBLE_HEIGHT: HEIGHT_ADVICE,
    Quality.NO_GROUND: "If only some files are classified, label them as surveys, or add --delivery ground=classify.",
    Quality.SPARSE: "They have far fewer pulses than the model's plots. Fit a model with a lower pulses_per_m2.",
    Quality.DENSE: "They have far more pulses than the model's plots. Fit a model that thins them.",
    Quality.OTHER_SEASON: "Leaves change what lidar sees. Fit on plots that were flown in this season.",
    Quality.TERRAIN_JUMP: "If files with different vertical datums overlap, label them as separate surveys.",
}
_log = logging.getLogger(__name__)


def map(
    lidar: Sources,
    *,
    model: PathLike,
    output: PathLike,
    cell: float | None = None,
    origin: Sequence[float] | None = None,
    align: PathLike | None = None,
    bounds: Sequence[float] | None = None,
    sites: PathLike | None = None,
    site: str | None = None,
    site_codes: Mapping[str, str] | Mapping[int, str] | None = None,
    mask: PathLike | None = None,
    mask_values: Iterable[float | str] | float | str = (),
    carbon: Mapping[str, object] | None = None,
    strata: PathLike | None = None,
    factors: PathLike | None = None,
    crs: str | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    delivery: Mapping[str, object] | None = None,
    device: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    scheduler: "Client | PathLike | None" = None,  # noqa: UP037 (`inspect.signature` would need Dask loaded)
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    wait: float = WAIT_S,
    scratch: PathLike | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> RunSummary:
    """Map a model's targets over a survey, as Zarr and COGs in the folder `output`.

    `lidar` may also be a product, whose stored variables are then used. Calling it again resumes an unfinished run,
    or updates the product with added and changed files. docs/commands.md describes the options.
    """
    check_run(workers, seed)
    cluster = choose_cluster(workers, scheduler, Tls(tls_ca_file, tls_cert, tls_key), wait)
    overlays = Overlays(sites, site, site_codes or {}, mask, mask_values, carbon or {}, strata, factors)
    fitted = Model.load(Location.of(model))
    settings, delivered = fitted.card.settings, LidarOptions.of(source_crs, heights, delivery)
    network = fitted.card.network
    device = (check_device if cluster.is_given else choose_device)(device, for_network=network is not None)
    if stored := stored_metrics(as_list(lidar), Location.of(output)):
        raster = stored.product.raster
        of_points: dict[str, object] = {
            "origin": origin,
            "crs": crs,
            "align": align,
            "source-crs": source_crs,
            "delivery": delivery,
        }
        of_points |= {"cell": cell and to_mm(cell) != raster.grid.cell_mm, "heights": heights != "raw"}
        for option in filter(of_points.get, of_points):
            raise InputError(
                f"--{option} cannot change the variables in {stored.product.folder}. Give the lidar instead."
            )
        _require_lidar_model(fitted)
        check_suits(stored, fitted)
        part = Reframed.of(stored.product, raster.cells.clip(_cells_within(bounds, raster.grid) or raster.cells))
        estimator = overlays.estimator(fitted, raster.grid, raster.crs, seed, device)
        summary = Derivation(Location.of(output), [stored], cluster, overwrite, progress).remap(part, estimator)
        _warn(summary.totals)
    else:
        crs, cell, origin = _aligned(align, crs, cell, origin)
        layout = choose_layout(cell, origin, fitted, settings)
        if network:
            layout = replace(layout, radius_mm=to_mm(network.footprint.radius_m))
        sources = delivered.catalog(as_list(lidar), progress, cluster.spread if cluster.is_given else None)
        job, archive = plan_job(sources, output, crs, layout, bounds, settings, delivered.heights)
        check_datum(fitted, archive.tiles() if network else (), job.heights)
        estimator = overlays.estimator(fitted, job.grid, job.crs, seed, device)
        warn_of_uncalibrated(fitted)
        summary = _run(replace(job, estimator=estimator), archive, cluster, scratch, overwrite, progress)
    if sites is not None and not summary.totals.site_cells["given"]:
        _log.warning(f"No cell lies in a site of {Location.of(sites)}. Check its CRS.")
    return summary


def metrics(
    lidar: Sources,
    *,
    output: PathLike,
    cell: float | None = None,
    model: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    origin: Sequence[float] | None = None,
    align: PathLike | None = None,
    bounds: Sequence[float] | None = None,
    crs: str | None = None,
    source_crs: str | None = None,
    heights: str = "raw",
    delivery: Mapping[str, object] | None = None,
    workers: int | None = None,
    scheduler: "Client | PathLike | None" = None,  # noqa: UP037 (`inspect.signature` would need Dask loaded)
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
    crs, cell, origin = _aligned(align, crs, cell, origin)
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


def _aligned(
    reference: PathLike | None, crs: str | None, cell_m: float | None, origin_m: Sequence[float] | None
) -> tuple[str | None, float | None, Sequence[float]]:
    if reference is None:
        return crs, cell_m, (0, 0) if origin_m is None else origin_m
    if crs is not None or origin_m is not None:
        raise InputError("--align takes the CRS and the origin from its raster. Leave out --crs and --origin.")
    from mapper.field.overlays import reference_grid  # loads GDAL

    crs, own_m, origin_m = reference_grid(reference)
    return crs, cell_m or own_m, origin_m


def _require_lidar_model(model: Model | None) -> None:
    if model and model.card.predictors:
        raise InputError(
            f"The model in {model.folder} was fitted on a table's own predictors, which mapper cannot compute from "
            "lidar. Use it with `mapper predict`, or fit on the plots' lidar."
        )


def choose_layout(cell_m: float | None, origin_m: Sequence[float], model: Model | None, settings: Settings) -> Layout:
    _require_lidar_model(model)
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


def _warn(totals: Totals) -> None:
    warn_of_withheld(totals.dropped_points["withheld"], totals.points)
    if totals.tall_share > WORRYING_SHARE:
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
        if (share := totals.flagged_cells[flag.label] / totals.cells) > WORRYING_SHARE:
            _log.warning(f"{share:.0%} of the cells are flagged {flag.label}. {advice}")
