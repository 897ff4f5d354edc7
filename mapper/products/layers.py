"""The layers of a product: their names, types, units and meaning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from mapper.cells.variables import NAMES
from mapper.models.prediction import STORED_DRAWS
from mapper.products.carbon import ABOVE, AGB, POOLS, Carbon, Factors
from mapper.products.description import Description, TargetFacts
from mapper.quality import Quality
from mapper.settings import Heights, Settings

Values = dict[str, NDArray[Any]]
"""Arrays by layer name with a row for each cell, and under `CELLS` the cells' columns and rows.

As blocks, they have the rows and columns of a chunk on their last axes.
"""
CELLS = "_cells"
SUMMARIES = ("", "_sd", "_q05", "_q95")

_UNITS = {
    "_mg_ha": "Mg ha-1",
    "_m3_ha": "m3 ha-1",
    "_m2_ha": "m2 ha-1",
    "stems_ha": "ha-1",
    "_cm": "cm",
    "_m": "m",
}
_MEANINGS = {AGB: "above-ground dry biomass"}


@dataclass(frozen=True)
class Layer:
    name: str
    long_name: str
    units: str = ""
    dtype: str = "float32"
    fill: float = math.nan
    """The value of a cell with no points."""
    bands: tuple[str, Sequence[str] | Sequence[int]] | None = None
    """The name and labels of a third dimension."""
    has_cog: bool = True
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def band_shape(self) -> tuple[int, ...]:
        return (len(self.bands[1]),) if self.bands else ()


def target_layer(target: str) -> Layer:
    """Units come from the ending of the name."""
    units = next((unit for ending, unit in _UNITS.items() if target.endswith(ending)), "")
    return Layer(target, _MEANINGS.get(target, target), units)


def product_layers(description: Description) -> list[Layer]:
    layers, change = [], description.change
    for target in description.targets:
        plain = target_layer(target)
        name, what = description.layer(target), "change in " * bool(change) + plain.long_name
        draws = ("draw", range(STORED_DRAWS))
        layers += [
            *_summaries(name, what, plain.units, {"pool": ABOVE} if target == AGB else {}),
            Layer(
                f"{name}_draws",
                f"{what}, draws of the expected value",
                plain.units,
                "float16",
                bands=draws,
                has_cog=False,
            ),
            Layer(f"{name}_residual_sd", f"{what}, residual standard deviation", plain.units, has_cog=False),
        ]
        if change and change.offsets:
            layers.append(
                Layer(f"{name}_offset_sd", f"{what}, error of the surveys' offset", plain.units, has_cog=False)
            )
        for conversion in description.carbon_of(target):
            assert description.carbon
            pool, is_co2 = POOLS[conversion.name]
            what = "change in " * bool(change) + f"{'CO2 equivalent' if is_co2 else 'carbon'} of {pool}"
            told = {"pool": pool, "factors": description.carbon.describe(pool) + "; CO2 is 44/12 of carbon" * is_co2}
            layers += _summaries(description.layer(conversion.name), what, plain.units, told)
    flags = {"flag_masks": [flag.value for flag in Quality], "flag_meanings": (~Quality(0)).label}
    layers += [
        Layer("quality", "quality flags; 0 is clean", dtype="uint16", fill=Quality.NO_DATA.value, attributes=flags),
        Layer("coverage", "share of the cell that was scanned", "1", fill=0),
    ]
    labelled = {"stratum": ("stratum of the carbon factors", description.strata)}
    if not change:
        labelled["site"] = "site given by the user", list(description.site_names)
        surveys = {"survey_names": [survey.name for survey in description.surveys]}
        layers += [
            Layer("metrics", "lidar variables", bands=("metric", NAMES)),
            Layer("dry_share", "share of the footprint that is not open water", "1", has_cog=False),
            Layer("point_density", "points per scanned area", "m-2", fill=0),
            Layer("pulse_density", "pulses per scanned area, before thinning", "m-2", fill=0),
            Layer("survey", "survey of the cell, newest first from 1", dtype="uint16", fill=0, attributes=surveys),
            Layer("survey_year", "date of the survey, as a year with its fraction"),
        ]
    return layers + [
        Layer(name, f"{what}, from 1; 0 is none", dtype="uint16", fill=0, attributes={f"{name}_names": names})
        for name, (what, names) in labelled.items()
        if names
    ]


def _summaries(name: str, what: str, units: str, attributes: dict[str, Any]) -> list[Layer]:
    meanings = (
        "predictive mean",
        "predictive standard deviation",
        "lower end of the 90% predictive interval",
        "upper end of the 90% predictive interval",
    )
    others = {"ancillary_variables": " ".join([*(name + end for end in SUMMARIES[1:]), "quality"])}
    return [
        Layer(name + end, f"{what}, {meaning}", units, attributes=attributes | ({} if end else others))
        for end, meaning in zip(SUMMARIES, meanings, strict=True)
    ]


def add_carbon(blocks: Values, description: Description) -> None:
    for conversion in description.carbon_of(AGB):
        biomass = [blocks[description.layer(AGB) + end] for end in SUMMARIES]
        names = [description.layer(conversion.name) + end for end in SUMMARIES]
        blocks.update(zip(names, conversion.apply(biomass, blocks.get("stratum", 0)), strict=True))


def clashing_names(targets: Sequence[str]) -> list[str]:
    """Names that a product or a table of predictions with these targets could use twice."""
    factors = Factors(root_shoot=1)
    fullest = Description(
        settings=Settings(),
        heights=Heights.RAW,
        footprint_mm=1,
        targets=dict.fromkeys(targets, TargetFacts()),
        carbon=Carbon(default=factors, strata={"any": factors}),
        site_names=("any",),
    )
    names = [layer.name for layer in product_layers(fullest)]
    names += ["x", "y", "draw", "metric", "spatial_ref", "plot_id"]
    return sorted({name for name in [*names, *targets] if names.count(name) > 1 or targets.count(name) > 1})
