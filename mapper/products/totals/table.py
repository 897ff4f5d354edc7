"""The table of a product's totals."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from mapper.models.correlation import Correlation
from mapper.products.stored import Product
from mapper.products.totals.rows import Row, zone_rows
from mapper.products.totals.sums import Sweep, Weightings, ZoneSums
from mapper.products.totals.zones import Zone
from mapper.progress import Listener


def own_correlations(product: Product) -> dict[str, Correlation]:
    return {target: facts.correlation for target, facts in product.description.targets.items()}


def totals_table(
    product: Product,
    zones: Sequence[Zone],
    correlations: Mapping[str, Correlation],
    *,
    more_columns: Callable[[ZoneSums, Mapping[str, Weightings]], Iterable[Row]] | None = None,
    threads: int = 1,
    listener: Listener | None = None,
) -> list[Row]:
    """A row for each zone and layer, in the zones' order."""
    sweep, found = Sweep(product, correlations), {}
    for number, sums in sweep.run(zones, threads, listener):
        rows = found[number] = list(zone_rows(sums, product.description, sweep.weightings, correlations))
        for row, more in zip(rows, more_columns(sums, sweep.weightings), strict=True) if more_columns else ():
            row |= more
    return [row for number in sorted(found) for row in found[number]]
