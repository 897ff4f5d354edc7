"""Print totals and change."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mapper.api.changing import ChangeSummary
    from mapper.products.totals.rows import Row

_MOST_ZONES = 10


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"


def _estimate(row: Row, name: str, style: str) -> str:
    text = format(row[name], style)
    return (
        text if row[f"{name}_sd"] is None else f"{text} ({row[f'{name}_q05']:{style}} to {row[f'{name}_q95']:{style}})"
    )


def show_estimates(rows: Sequence[Row]) -> None:
    """Of one zone."""
    for zone in rows[:1]:
        name = "".join(filter(str.isprintable, zone["zone"]))
        if not zone["area_ha"]:
            print(f"  {name}: not mapped")
            return
        land = f"{zone['area_ha']:,.1f} ha, {zone['land']}; {zone['unmapped_share']:.1%} unmapped"
        print(f"  {name}: {land}, {zone['flagged_share']:.1%} flagged; with 90% intervals")
    for row in rows:
        total = "" if row["total"] is None else f", total {_estimate(row, 'total', 'z,.0f')} {row['total_unit']}"
        print(f"    {row['layer']}: mean {_estimate(row, 'mean', 'z,.1f')}{total}".rstrip())
        if row.get("assisted_total") is not None:
            print(f"      model-assisted, on {row['plots']:,} plots: total {_estimate(row, 'assisted_total', 'z,.0f')}")
    for warning in dict.fromkeys(row["warning"] for row in rows if row["warning"]):
        print(f"    WARNING: {warning}")


def show_totals(rows: Sequence[Row], output: str | None) -> None:
    zones = [list(own) for _, own in groupby(rows, itemgetter("zone"))]
    shown = zones[:_MOST_ZONES] if output else zones
    print(f"Totals of {len(zones):,} zone{'s' * (len(zones) > 1)}{f': {output}' if output else ''}")
    for own in shown:
        show_estimates(own)
    if rest := zones[len(shown) :]:
        doubtful = sum(any(row["warning"] for row in own) for own in rest)
        print(f"  The table has {len(rest):,} more, {doubtful:,} with warnings")
    correlations = "{correlated_fraction:.0%} of the residual variance correlates over {correlation_range_m:,g} m"
    for text, alike in groupby(zones[0], f"{correlations} ({{correlation_source}})".format_map):
        print(f"  {next(alike)['layer']}: {text}")


def show_change(summary: ChangeSummary) -> None:
    print(f"Mapped the change, with {'paired' if summary.is_paired else 'independent'} draws: {summary.output}")
    print(f"  Cells flagged: {describe_counts(summary.flagged_cells)}")
    for target, offset in summary.offsets.items():
        ratio = f"{offset.ratio:.3f} (sd {offset.ratio_sd:.3f})"
        print(
            f"  On {offset.area_ha:,.1f} stable ha, the later survey gives {ratio} times the {target}, and is levelled"
        )
    show_estimates(summary.estimates)
