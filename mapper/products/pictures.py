"""A product's layers as small PNG images, whatever the size of the map."""

import base64
import io
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mapper.grid import Box, block_sums
from mapper.products.colours import FLAG_COLOURS, Ramp, flag_classes, rgb, shown_values
from mapper.products.stored import Product

# A pixel takes one byte at worst, and four thirds of that in a page, which so stays under 20 MB.
_PIXELS_IN_ALL, _MOST_PIXELS, _LONGEST_SIDE = 13_000_000, 4_000_000, 8192
LEVELS = 255
"""Of a ramp. The last entry of a palette is transparent."""


class Pictures:
    def __init__(self, product: Product, count: int) -> None:
        """For so many images."""
        whole, most = product.raster.stored(product.raster.cells), min(_PIXELS_IN_ALL // count, _MOST_PIXELS)
        self.step = max(math.isqrt(whole.area // most), -(-max(whole) // _LONGEST_SIDE))
        """Cells along the side of a pixel."""
        while whole.coarsen(self.step).area > most:
            self.step += 1
        self._product, self.box = product, whole.coarsen(self.step)

    def values(self, name: str, ramp: Ramp) -> str:
        """Each pixel shows the mean of its cells that have a value."""
        sums = np.zeros((2, self.box.height, self.box.width), np.float32)
        for chunk in sorted(self._product.chunks):
            values = shown_values(self._product.read(name, chunk))
            self._add(sums, chunk, np.array([np.nan_to_num(values), ~np.isnan(values)]))
        levels = (sums[0] / sums[1].clip(1) - ramp.low) / (ramp.high - ramp.low) * (LEVELS - 1)
        return _data_url(np.where(sums[1] > 0, levels.round().clip(0, LEVELS - 1), LEVELS), ramp.palette(LEVELS))

    def flags(self) -> tuple[str, Sequence[int]]:
        """Each pixel shows the commonest class of its cells. Also gives the classes that are shown."""
        product, counts = self._product, {}
        for chunk in product.chunks_of("quality"):
            quality = product.read("quality", chunk)
            classes = flag_classes(quality)
            reached = (quality != product.layers["quality"].fill) | (product.read("coverage", chunk) > 0)
            for number in np.unique(classes[reached]).tolist():
                if number not in counts:
                    counts[number] = np.zeros((1, self.box.height, self.box.width), np.float32)
                self._add(counts[number], chunk, (reached & (classes == number))[None].astype(np.float32))
        shown, most = np.full((self.box.height, self.box.width), LEVELS), np.float32(0)
        for number in sorted(counts):
            shown[counts[number][0] > most] = number
            most = np.maximum(most, counts[number][0])
        return _data_url(shown, rgb(tuple(FLAG_COLOURS.values()))), sorted(counts)

    def _add(self, sums: NDArray[np.float32], chunk: Box, values: NDArray[np.float32]) -> None:
        sums[:, *chunk.coarsen(self.step).index_in(self.box)] += block_sums(values, chunk, self.step)


def _data_url(levels: NDArray[np.number], palette: NDArray[np.uint8]) -> str:
    image, data = Image.fromarray(levels.astype(np.uint8)), io.BytesIO()
    image.putpalette(palette.tobytes().ljust(3 * (LEVELS + 1), b"\0"))
    image.save(data, "PNG", transparency=LEVELS, compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
