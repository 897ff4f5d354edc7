"""How each layer is drawn, in the report and in QGIS alike."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.cells.variables import COLUMN
from mapper.products.stored import Product
from mapper.quality import Quality

# Each darkens steadily, so that it reads in grey and with any colour vision.
_GREENS = ("#fbf8dc", "#c5dd8f", "#6fb360", "#27794a", "#08382b")
_PURPLES = ("#fdf3e6", "#f5bf9b", "#dd7a7c", "#9a3f85", "#3f1a63")
_LOSS_TO_GAIN = ("#7c3a08", "#d9a25b", "#f6f5f0", "#5db0a5", "#04504a")
SHOWN_VARIABLE = "H95"
_SAMPLED_CHUNKS, _SAMPLED_BANDED_CHUNKS, _SAMPLED_CELLS = 16, 3, 100_000
# A cell with several flags is drawn as the first of them.
FLAG_COLOURS = {
    Quality.UNREAD: "#000000",
    Quality.MASKED: "#c9c9c9",
    Quality.IMPLAUSIBLE_HEIGHT: "#7a0177",
    Quality.NO_GROUND: "#8c510a",
    Quality.NO_DATA: "#6b6b6b",
    Quality.EXTRAPOLATED: "#d7301f",
    Quality.UNLIKE_SEASON: "#e7298a",
    Quality.UNLIKE_DENSITY: "#7570b3",
    Quality.NOT_LATER: "#3f3f8f",
    Quality.TERRAIN_JUMP: "#bf812d",
    Quality.OTHER_SEASON: "#fd8d3c",
    Quality.SPARSE: "#fed976",
    Quality.DENSE: "#b8a400",
    Quality.PARTIAL_COVERAGE: "#fbb4b9",
    Quality.WATER: "#4292c6",
    Quality.NEW_SITE: "#c6dbef",
    Quality(0): "#d9ecd0",
}


@dataclass(frozen=True)
class Ramp:
    low: float
    high: float
    colours: tuple[str, ...]

    @classmethod
    def of(cls, product: Product, name: str) -> Ramp:
        """Over nearly all the values of a sample of chunks."""
        chunks, most = sorted(product.chunks), _SAMPLED_BANDED_CHUNKS if product.layers[name].bands else _SAMPLED_CHUNKS
        sample = [shown_values(product.read(name, c)).ravel() for c in chunks[:: len(chunks) // most + 1]]
        values = np.concatenate([np.empty(0), *sample])
        values = values[~np.isnan(values)]
        values = values[:: len(values) // _SAMPLED_CELLS + 1]
        low, high = np.quantile(values, (0.005, 0.995)).tolist() if len(values) else (0, 1)
        if name == "survey_year":
            return cls(low // 1, high // 1 + 1, _PURPLES)
        high = float(f"{max(high, -low) or 1:.2g}")
        if name.endswith("_sd"):
            return cls(0, high, _PURPLES)
        return (
            cls(-high, high, _LOSS_TO_GAIN)
            if product.description.change and name != "coverage"
            else cls(0, high, _GREENS)
        )

    @property
    def stops(self) -> list[tuple[float, str]]:
        return list(zip(np.linspace(self.low, self.high, len(self.colours)).tolist(), self.colours, strict=True))

    def palette(self, count: int) -> NDArray[np.uint8]:
        known, at = rgb(self.colours), np.linspace(0, len(self.colours) - 1, count)
        return (
            np.array([np.interp(at, np.arange(len(known)), channel) for channel in known.T]).T.round().astype(np.uint8)
        )


def rgb(colours: tuple[str, ...]) -> NDArray[np.uint8]:
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours], np.uint8)


def shown_values(block: NDArray[np.float32]) -> NDArray[np.float32]:
    return block[COLUMN[SHOWN_VARIABLE]] if block.ndim > 2 else block


def flag_classes(quality: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """The position in `FLAG_COLOURS` of each value's first flag."""
    classes = np.full(quality.shape, len(FLAG_COLOURS) - 1, np.uint8)
    for number, flag in reversed(list(enumerate(FLAG_COLOURS))):
        classes[quality & flag.value > 0] = number
    return classes
