"""The options of `mapper map` that lay sites, a mask and factors of carbon over a grid."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mapper.cells.regions import Regions
from mapper.engine.estimator import Estimator
from mapper.errors import InputError, choices, listing
from mapper.field.formats import read_table
from mapper.field.table import Reading
from mapper.grid import Grid
from mapper.models.model import Model
from mapper.products.carbon import AGB, Carbon, Factors
from mapper.settings import parse_options
from mapper.storage import Location, PathLike

if TYPE_CHECKING:
    from mapper.field.overlays import Overlay

_NUMBERS = ("fraction", "fraction_sd", "root_shoot", "root_shoot_sd")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overlays:
    sites: PathLike | None
    site: str | None
    site_codes: Mapping[str, str] | Mapping[int, str]
    mask: PathLike | None
    mask_values: Iterable[float | str] | float | str
    carbon: Mapping[str, object]
    strata: PathLike | None
    factors: PathLike | None

    def __post_init__(self) -> None:
        if self.sites is not None and self.site is not None:
            raise InputError("Give --sites or --site, not both.")
        if (self.strata is None) != (self.factors is None):
            raise InputError("--strata says where each stratum lies, and --factors what it has. Give both.")
        if self._values and self.mask is None:
            raise InputError("--mask-values needs --mask, a raster.")
        if self.site_codes and self.sites is None:
            raise InputError("--site-code needs --sites, a raster.")

    @property
    def _values(self) -> list[float]:
        given = self.mask_values
        text = str(given) if isinstance(given, str | float | int) else " ".join(map(str, given))
        try:
            return [float(value) for value in text.replace(",", " ").split()]
        except ValueError as error:
            raise InputError(f"--mask-values takes numbers, as in 1,2, and not {text!r}.") from error

    def estimator(self, model: Model, grid: Grid, crs: str, seed: int, device: str) -> Estimator:
        if AGB not in model.targets and (self.carbon or self.strata):
            raise InputError(f"The model has no target {AGB}, and so gives no carbon. Leave out --carbon and --strata.")
        default = parse_options(Factors, "carbon factor", self.carbon)
        if default.root_shoot_sd is not None and not default.root_shoot:
            raise InputError("root_shoot_sd is the error of a ratio. Add --carbon root_shoot=RATIO.")
        carbon = Carbon(default=default) if AGB in model.targets else None
        sites = mask = strata = None
        if self.site is not None:
            model.card.sites.number(self.site, "--site")
            sites = Regions.everywhere(self.site)
        if any(file is not None for file in (self.sites, self.mask, self.strata)):
            from mapper.field.overlays import Overlay  # loads a second copy of GDAL

            overlay = Overlay(grid, crs)
            sites = sites if self.sites is None else self._sites(overlay, model, self.sites)
            mask = None if self.mask is None else overlay.mask(self.mask, self._values)
            if self.strata is not None and self.factors is not None:
                strata, carbon = _strata(overlay, self.strata, self.factors, default)
        return Estimator(model, model.site_map(crs), seed, carbon, sites, mask, strata, device)

    def _sites(self, overlay: Overlay, model: Model, source: PathLike) -> Regions:
        known, where = model.card.sites, str(Location.of(source))
        legend = {str(code): str(name) for code, name in self.site_codes.items()}
        for name in legend.values():
            known.number(name, "--site-code")
        if overlay.is_raster(source):
            advice = f"{where}, whose values are names unless --site-code VALUE=NAME says otherwise"
            return overlay.raster_classes(source, known.names, legend, lambda name: known.number(name, advice))
        if legend:
            raise InputError("--site-code is for a raster. Polygons name their sites in the field `site`.")
        regions = overlay.polygon_classes(source, "site")
        for name in regions.names:
            known.number(name, where)
        return regions


def _strata(overlay: Overlay, source: PathLike, table: PathLike, default: Factors) -> tuple[Regions, Carbon]:
    factors, file = _read_factors(table, default), Location.of(source)
    if overlay.is_raster(source):
        if worded := [name for name in factors if not name.isdigit()]:
            raise InputError(f"The strata of {file} are its values, and not {worded[0]!r}. Put those in the table.")
        regions = overlay.raster_classes(source, list(factors), {}, lambda _: 0)
    else:
        regions = overlay.polygon_classes(source, "stratum")
        for name in factors.keys() - regions.names:
            raise InputError(f"{file} has no stratum {name!r}. {choices(name, regions.names)}")
        if others := [name for name in regions.names if name not in factors]:
            _log.warning(f"{Location.of(table)} has no row for {listing(others)}, which take the factors of --carbon.")
    return regions, Carbon(default=default, strata={name: factors.get(name, default) for name in regions.names})


def _read_factors(source: PathLike, default: Factors) -> dict[str, Factors]:
    """Blanks are those of the default."""
    columns = ("stratum", *_NUMBERS, "source")
    table = read_table(source, columns, Reading())
    table.require("stratum")
    if not table.has("root_shoot"):
        table.require("fraction")
    if others := table.unused(columns):
        _log.warning(f"{table.file}: mapper reads the columns {listing(columns, 9)}, and not {listing(others)}.")
    numbers, sources, found = {name: table.numbers(name).tolist() for name in _NUMBERS}, table.values("source"), {}
    for row, stratum in enumerate(table.texts("stratum")):
        if not stratum or stratum in found:
            raise InputError(f"{table.where(row)} needs a stratum of its own. Name one, or delete the row.")
        own: dict[str, object] = {name: column[row] for name, column in numbers.items() if column[row] == column[row]}
        if own.keys() & _NUMBERS[2:] and not default.root_shoot:
            raise InputError(f"{table.where(row)} counts roots. Add --carbon root_shoot=RATIO for the other land.")
        # The default's source and error are not those of another ratio.
        inherited = default.model_dump(exclude={"root_shoot_sd"} if "root_shoot" in own else set())
        try:
            told = {"source": sources[row] or (table.file.name if own else default.source)}
            found[str(stratum)] = parse_options(Factors, "carbon factor", inherited | own | told)
        except InputError as error:
            raise InputError(f"{table.where(row)}: {error}") from error
    return found
