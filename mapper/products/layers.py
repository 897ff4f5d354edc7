"""The layers of a product: their names, types, units and meaning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from mapper.cells.variables import NAMES
from mapper.models.prediction import STORED_DRAWS
from mapper.quality import Quality

Values = dict[str, NDArray[Any]]
"""Arrays by layer name with a row for each cell, and under `CELLS` the cells' columns and rows."""
CELLS = "_cells"

_UNITS = {
    "_mg_ha": "Mg ha-1",
    "_m3_ha": "m3 ha-1",
    "_m2_ha": "m2 ha-1",
    "stems_ha": "ha-1",
    "_cm": "cm",
    "_m": "m",
}
_MEANINGS = {"agb_mg_ha": "above-ground dry biomass"}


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


def product_layers(targets: Sequence[str], site_names: Sequence[str], survey_names: Sequence[str] = ()) -> list[Layer]:
    layers = []
    for target in targets:
        plain = target_layer(target)
        what, units = plain.long_name, plain.units
        draws = ("draw", range(STORED_DRAWS))
        layers += [
            Layer(target, f"{what}, predictive mean", units),
            Layer(f"{target}_sd", f"{what}, predictive standard deviation", units),
            Layer(f"{target}_q05", f"{what}, lower end of the 90% predictive interval", units),
            Layer(f"{target}_q95", f"{what}, upper end of the 90% predictive interval", units),
            Layer(
                f"{target}_draws", f"{what}, draws of the expected value", units, "float16", bands=draws, has_cog=False
            ),
            Layer(f"{target}_residual_sd", f"{what}, residual standard deviation", units, has_cog=False),
        ]
    surveys = {"survey_names": list(survey_names)}
    flags = {"flag_masks": [flag.value for flag in Quality], "flag_meanings": (~Quality(0)).label}
    layers += [
        Layer("metrics", "lidar variables", bands=("metric", NAMES)),
        Layer("quality", "quality flags; 0 is clean", dtype="uint16", fill=Quality.NO_DATA.value, attributes=flags),
        Layer("coverage", "share of the cell that was scanned", "1", fill=0),
        Layer("point_density", "points per scanned area", "m-2", fill=0),
        Layer("pulse_density", "pulses per scanned area, before thinning", "m-2", fill=0),
        Layer("survey", "survey of the cell, newest first from 1", dtype="uint16", fill=0, attributes=surveys),
        Layer("survey_year", "date of the survey, as a year with its fraction"),
    ]
    if site_names:
        names = {"site_names": list(site_names)}
        layers.append(
            Layer("site", "site given by the user, from 1; 0 is none", dtype="uint16", fill=0, attributes=names)
        )
    return layers


def clashing_names(targets: Sequence[str]) -> list[str]:
    """Names that a product or a table of predictions with these targets would use twice."""
    names = [layer.name for layer in product_layers(targets, ["any"])]
    names += ["x", "y", "draw", "metric", "spatial_ref", "plot_id"]
    return sorted({name for name in names if names.count(name) > 1})
