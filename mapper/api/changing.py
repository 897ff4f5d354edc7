"""`mapper change`."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mapper import crs
from mapper.api.options import check_range, check_run, choose_cluster
from mapper.engine.cluster import WAIT_S, Tls
from mapper.engine.derive import Derivation
from mapper.engine.output import Finished
from mapper.engine.workers import core_count
from mapper.errors import InputError, listing
from mapper.grid import MM_PER_M
from mapper.products.change import Change
from mapper.products.description import Offset
from mapper.products.stored import Product
from mapper.products.totals.rows import Row
from mapper.products.totals.zones import Zone
from mapper.progress import Listener
from mapper.storage import Location, PathLike

if TYPE_CHECKING:
    from distributed import Client

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChangeSummary:
    output: str
    estimates: list[Row]
    """The rows of `mapper totals` for the whole map."""
    flagged_cells: dict[str, int]
    is_paired: bool
    """Whether the two maps share their model, so that most of its error cancels."""
    offsets: dict[str, Offset]
    """By target, with `stable`: the `ratio` of the later survey to the earlier, its `ratio_sd`, and the `area_ha`."""


def change(
    before: PathLike,
    after: PathLike,
    *,
    output: PathLike,
    stable: PathLike | None = None,
    residual_correlation: float = 0.0,
    workers: int | None = None,
    scheduler: "Client | PathLike | None" = None,  # noqa: UP037 (`inspect.signature` would need Dask loaded)
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    wait: float = WAIT_S,
    overwrite: bool = False,
    progress: Listener | None = None,
) -> ChangeSummary:
    """Map the change between two products of `map` on one grid, as a product in the folder `output`.

    docs/totals.md describes the options.
    """
    check_run(workers)
    check_range("--residual-correlation", residual_correlation, 0, 1)
    cluster, folder = choose_cluster(workers, scheduler, Tls(tls_ca_file, tls_cert, tls_key), wait), Location.of(output)
    sources = [Finished.open(Location.of(place)) for place in (before, after)]
    early, late = (source.product for source in sources)
    if len({place.resolve() for place in (early.folder, late.folder, folder)}) < 3:
        raise InputError("The two maps and the output must be three different folders.")
    _check_comparable(early, late)
    found = Change.between(early, late, residual_correlation)
    if not any(found.after.read("coverage", chunk).any() for chunk in found.plan.chunks):
        raise InputError(f"{early.folder} and {late.folder} have no mapped cell in common. Check the paths.")
    if stable is not None:
        found = found.levelled(*_stable_zones(stable, found.plan), core_count(workers))
    _warn(found)
    record = Derivation(folder, sources, cluster, overwrite, progress).change(found)
    facts = found.facts
    return ChangeSummary(
        str(folder), record["estimates"], dict(record["flagged_cells"]), facts.is_paired, facts.offsets
    )


def _check_comparable(early: Product, late: Product) -> None:
    for product in (early, late):
        if product.description.change or not product.description.targets:
            raise InputError(f"{product.folder} is not a map of stocks. Name two outputs of `mapper map`.")
    if not early.description.targets.keys() & late.description.targets.keys():
        raise InputError(
            f"{early.folder} maps {listing(early.description.targets)} and {late.folder} "
            f"{listing(late.description.targets)}. Map both with the same model."
        )
    if not early.raster.lines_up_with(late.raster):
        raise InputError(
            f"The maps are on different grids: {_grid(early)}, and {_grid(late)}. "
            f"Make the later one again with --align {early.folder / 'cog/quality.tif'}."
        )
    years = [[survey.year for survey in product.description.surveys] for product in (early, late)]
    if all(years[0] + years[1]) and max(years[1]) < min(years[0]):  # type: ignore[type-var,operator]
        raise InputError(f"{late.folder} was flown before {early.folder}. Name the earlier map first.")


def _grid(product: Product) -> str:
    cell_m, x_m, y_m = (mm / MM_PER_M for mm in vars(product.raster.grid).values())
    return f"cells of {cell_m:g} m from {x_m:g} {y_m:g} in {crs.label(product.raster.crs)}"


def _stable_zones(source: PathLike, product: Product) -> tuple[Zone, list[Zone]]:
    import shapely

    from mapper.field.areas import read_polygons  # loads a second copy of GDAL

    shapes = read_polygons(source, product.raster.crs).shapes
    whole, *each = (Zone.of("", shape, product.raster) for shape in [shapely.union_all(shapes), *shapes])
    return whole, each


def _warn(found: Change) -> None:
    early, late = found.before.description, found.after.description
    if not found.facts.is_paired:
        _log.warning(
            "The maps have different models, whose errors do not cancel. Map both with one for a tighter result."
        )
    if late.carbon and early.carbon != late.carbon:
        _log.warning("The maps have different factors of carbon. The change is converted by those of the later one.")
    if not found.facts.offsets and not all(survey.months for survey in early.surveys + late.surveys):
        _log.warning(
            "A survey is undated, so a difference of season cannot be flagged. Give --stable to allow for one."
        )
