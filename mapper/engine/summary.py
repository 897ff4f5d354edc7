"""What a run reports."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from mapper.engine.estimator import SITE_KINDS
from mapper.engine.job import Job
from mapper.engine.lease import Record
from mapper.engine.staging import Staged
from mapper.grid import M2_PER_HA, MM_PER_M
from mapper.products.description import Description
from mapper.products.totals.rows import Row
from mapper.quality import Quality
from mapper.storage import Location

_DROPPED = ("withheld", "noise", "wire", "duplicate", "isolated", "thinned")


@dataclass(frozen=True)
class Totals:
    """Counts over the whole product."""

    crs: str
    files: int
    points: int
    dropped_points: dict[str, int]
    """By kind: withheld, noise, wire, duplicate, isolated and thinned."""
    building_points: int
    """They count as open ground."""
    surveys: list[dict[str, Any]]
    """Newest first: `name`, `year` or None, `months`, and whether mapper `classified` its ground."""
    cell_m: float
    cells: int
    """Those that hold points."""
    tall_share: float
    """Of the cells with a canopy, those whose `H95` is unusually high."""
    scanned_ha: float
    flagged_cells: dict[str, int]
    site_cells: dict[str, int]
    """Cells by where their site effect came from: given, near_plots or population."""
    means: dict[str, float]
    """Of each target, over the scanned area."""

    @classmethod
    def of_parts(cls, counts: Counter[str], job: Job, files: int, description: Description) -> Totals:
        """Until `with_rasters`, it lacks areas, means, and most flags."""
        return cls(
            crs=job.crs,
            files=files,
            points=counts["decoded"],
            dropped_points={kind: counts[kind] for kind in _DROPPED},
            building_points=counts["building"],
            surveys=[survey.model_dump(mode="json") for survey in description.surveys],
            cell_m=job.grid.cell_mm / MM_PER_M,
            cells=counts["cells"],
            tall_share=counts["tall"] / max(counts["wooded"], 1),
            scanned_ha=0,
            flagged_cells={flag.label: counts[f"flag:{flag.label}"] for flag in Quality},
            site_cells={},
            means={},
        )

    def with_rasters(self, staged: Staged, description: Description) -> Totals:
        return replace(
            self,
            cells=staged.cells,
            scanned_ha=staged.scanned_cells * self.cell_m**2 / M2_PER_HA,
            flagged_cells={flag.label: staged.flagged_cells[flag.label] for flag in Quality},
            site_cells={kind: staged.site_cells[kind] for kind in SITE_KINDS if description.model},
            means={
                r["layer"]: r["mean"] for r in staged.estimates if r["layer"] in description.targets and r["area_ha"]
            },
        )


@dataclass(frozen=True)
class RunSummary:
    output: str
    totals: Totals
    estimates: list[Row]
    """The rows of `mapper totals` for the whole map."""
    points_decoded: int
    """By this call; 0 if the product was already up to date."""
    workers: int
    seconds: float

    @classmethod
    def of(cls, output: Location, record: Record, points_decoded: int, workers: int, seconds: float) -> RunSummary:
        return cls(str(output), Totals(**record["totals"]), record["estimates"], points_decoded, workers, seconds)
