"""Sum a product's cells over zones, within each draw, in one sweep of its chunks."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from mapper.grid import M2_PER_HA, MM_PER_M, Box
from mapper.models.correlation import Correlation
from mapper.products.carbon import Conversion
from mapper.products.layers import Values
from mapper.products.raster import CHUNK_CELLS
from mapper.products.stored import Product
from mapper.products.totals.correlated import CorrelatedSum
from mapper.products.totals.zones import Zone
from mapper.progress import Listener, Stage
from mapper.quality import DOUBTS, UNLIKE_SURVEYS, Quality

FLAGS = {
    "flagged": DOUBTS,
    "extrapolated": Quality.EXTRAPOLATED,
    "other_season": Quality.OTHER_SEASON,
    "new_site": Quality.NEW_SITE,
    "unlike_surveys": UNLIKE_SURVEYS,
}
# Each holds a chunk's draws, of about 50 MB for a target.
_MOST_THREADS = 8


@dataclass
class TargetSums:
    """In the target's unit times hectares. Weightings are the distinct ways in which its layers weight the strata."""

    by_stratum: NDArray[np.float64]
    offset_by_stratum: NDArray[np.float64]
    """For one deviation of the offset between two surveys."""
    draws: NDArray[np.float64]
    """(weightings, draws)"""
    independent: NDArray[np.float64]
    """By weighting, the variance of the independent part of the residuals."""
    correlated: NDArray[np.float64]

    def add(self, other: TargetSums) -> None:
        for name, values in vars(self).items():
            values += getattr(other, name)


@dataclass
class ZoneSums:
    zone: Zone
    hectares: Counter[str]
    """The `zone`, its part that is `mapped` or `masked`, and the mapped part that has each of `FLAGS`."""
    targets: dict[str, TargetSums]
    """Empty if nothing is mapped."""


class Weightings(NamedTuple):
    conversions: list[Conversion]
    weights: NDArray[np.float64]
    """(weightings, strata). The first is the target's own, and without strata there is no other."""
    of_conversion: list[int]

    @classmethod
    def of(cls, product: Product, target: str) -> Weightings:
        description = product.description
        conversions = [Conversion.none(target, len(description.strata)), *description.carbon_of(target)]
        relative = [tuple((conversion.factors / conversion.factors[0]).round(12)) for conversion in conversions]
        distinct = list(dict.fromkeys(relative))
        return cls(conversions, np.array(distinct), list(map(distinct.index, relative)))


class _Piece(NamedTuple):
    number: int
    window: Box
    sums: ZoneSums
    deviations: dict[str, NDArray[np.float64]]


class Sweep:
    def __init__(self, product: Product, correlations: Mapping[str, Correlation]) -> None:
        """Of the targets that `correlations` names."""
        self._product, self._correlations = product, correlations
        self.weightings = {target: Weightings.of(product, target) for target in correlations}
        layout = product.layout
        self._cell_ha = (layout.grid.cell_mm / MM_PER_M) ** 2 / M2_PER_HA
        self._footprint_ha = (layout.side_mm / MM_PER_M) ** 2 / M2_PER_HA

    def run(
        self, zones: Sequence[Zone], threads: int = 1, listener: Listener | None = None
    ) -> Iterator[tuple[int, ZoneSums]]:
        """Each zone's number and sums, as soon as the sweep has passed it."""
        product = self._product
        found: dict[int, ZoneSums] = {}
        correlated: defaultdict[int, dict[str, CorrelatedSum]] = defaultdict(dict)
        ending = deque(sorted(range(len(zones)), key=lambda number: zones[number].box.y1))

        def passed(row: float) -> Iterator[tuple[int, ZoneSums]]:
            while ending and zones[ending[0]].box.y1 <= row:
                zone = zones[number := ending.popleft()]
                sums = found.pop(number, None) or ZoneSums(zone, Counter(), {})
                for target, pairs in correlated.pop(number, {}).items():
                    sums.targets[target].correlated = self._correlations[target].share * pairs.finish()
                if zone.cells is not None:
                    sums.hectares["zone"] = zone.cells * self._cell_ha  # type: ignore[assignment]
                yield number, sums

        chunks = sorted(product.chunks_of("quality"), key=lambda chunk: (chunk.y0, chunk.x0))
        stage = Stage(listener, "Summing", len(chunks), "chunks")
        with threadpool_limits(1), ThreadPoolExecutor(threads := min(threads, _MOST_THREADS)) as pool:
            for chunk, pieces in stage.counting(pool.map(self._pieces, _tasks(chunks, zones), buffersize=threads)):
                yield from passed(chunk.y0)
                for number, window, piece, deviations in pieces:
                    sums = found.setdefault(number, ZoneSums(zones[number], Counter(), {}))
                    sums.hectares.update(piece.hectares)
                    for target, own in piece.targets.items():
                        if target in sums.targets:
                            sums.targets[target].add(own)
                        else:
                            sums.targets[target] = own
                            settings = product.layout, self._correlations[target], len(own.draws)
                            correlated[number][target] = CorrelatedSum(zones[number].box, *settings)
                        correlated[number][target].add(window, deviations[target])
        yield from passed(np.inf)

    def _pieces(self, task: tuple[Box, dict[int, Zone]]) -> tuple[Box, list[_Piece]]:
        (chunk, zones), pieces = task, []
        blocks: Values = {}
        for number, zone in zones.items():
            window = zone.box.clip(chunk)
            if (shares := zone.shares(window)).any():
                blocks = blocks or self._read(chunk)
                own = {name: block[..., *window.index_in(chunk)] for name, block in blocks.items()}
                pieces.append(_Piece(number, window, *self._sum(zone, shares * self._cell_ha, own)))
        return chunk, pieces

    def _read(self, chunk: Box) -> Values:
        """With zeros where nothing is mapped."""
        product, description = self._product, self._product.description
        blocks = product.read_all(["quality", "coverage", *["stratum"] * bool(description.strata)], chunk)
        blocks["reached"] = (blocks["coverage"] > 0) | (blocks["quality"] != Quality.NO_DATA.value)
        blocks.setdefault("stratum", np.zeros_like(blocks["quality"]))
        empty = (blocks["coverage"] == 0) | (blocks["quality"] & Quality.NO_DATA.value > 0)
        blocks["coverage"] = np.where(empty, 0, blocks["coverage"])
        for target in self._correlations if chunk in product.chunks else ():
            for end in ("", "_draws", "_residual_sd", "_offset_sd"):
                if (name := description.layer(target) + end) in product.layers:
                    values = blocks[f"{target}:{end}"] = product.read(name, chunk).astype(np.float32)
                    np.copyto(values, 0, where=empty)
        return blocks

    def _sum(self, zone: Zone, inside_ha: NDArray[np.float64], blocks: Values) -> tuple[ZoneSums, Values]:
        quality, strata, mapped_ha = blocks["quality"], blocks["stratum"], inside_ha * blocks["coverage"]
        hectares = {name: mapped_ha.sum(where=quality & flags.value > 0) for name, flags in FLAGS.items()}
        hectares["zone"], hectares["mapped"] = inside_ha.sum(where=blocks["reached"]), mapped_ha.sum()
        hectares["masked"] = inside_ha.sum(where=quality & Quality.MASKED.value > 0)
        targets, deviations = {}, {}
        for target, (_, weightings, _) in self.weightings.items() if hectares["mapped"] else ():
            weights = weightings[:, strata]
            # A large cell's residual is the mean of those of its footprints.
            footprint_sd = weights * blocks[f"{target}:_residual_sd"] * self._product.layout.divisions
            deviations[target] = footprint_sd * mapped_ha
            # Independent errors add by area, so the parts of a cell that zones cut up have its variance between them.
            independent = (deviations[target] * footprint_sd).sum(axis=(1, 2)) * self._footprint_ha
            means, offsets = np.array(
                [
                    np.bincount(
                        strata.ravel(), (mapped_ha * blocks.get(f"{target}:{end}", 0)).ravel(), weightings.shape[1]
                    )
                    for end in ("", "_offset_sd")
                ],
                np.float64,
            )
            by_row = (weights * mapped_ha).astype(np.float32).swapaxes(0, 1) @ blocks[f"{target}:_draws"].transpose(
                1, 2, 0
            )
            independent *= 1 - self._correlations[target].share
            targets[target] = TargetSums(
                means, offsets, by_row.sum(axis=0, dtype=np.float64), independent, 0 * independent
            )
        return ZoneSums(zone, Counter(hectares), targets), deviations


def _tasks(chunks: Sequence[Box], zones: Sequence[Zone]) -> Iterator[tuple[Box, dict[int, Zone]]]:
    """Each chunk, with the zones that may touch it."""
    by_row = defaultdict(list)
    for number, zone in enumerate(zones):
        span = zone.box.coarsen(CHUNK_CELLS)
        for row in range(span.y0, span.y1) if zone.box.area else ():
            by_row[row * CHUNK_CELLS].append(number)
    for _, found in groupby(chunks, lambda chunk: chunk.y0):
        row_chunks = list(found)
        parts = [(n, zones[n].between(Box.around(row_chunks))) for n in by_row[row_chunks[0].y0]]
        west, east = np.array([part.box[::2] if part.box.area else (0, 0) for _, part in parts]).reshape(-1, 2).T
        for chunk in row_chunks:
            yield chunk, dict(parts[i] for i in np.flatnonzero((west < chunk.x1) & (east > chunk.x0)))
