"""What a run reports."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mapper.engine.job import Job
from mapper.grid import MM_PER_M
from mapper.lidar.tiles import Survey
from mapper.quality import Quality

# Sums of fractions are counted in millionths.
FIXED_POINT = 10**6
_DROPPED = ("withheld", "noise", "wire", "duplicate", "isolated", "thinned")


def describe_survey(survey: Survey) -> dict[str, Any]:
    year = None if math.isnan(survey.year) else round(survey.year, 3)
    return {"name": survey.name, "year": year, "classified": survey.classifies}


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
    """Newest first: `name`, `year` or None, and whether mapper `classified` its ground."""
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
    def of(cls, counts: Counter[str], job: Job, files: int, surveys: Sequence[Survey]) -> "Totals":
        cell_m = job.grid.cell_mm / MM_PER_M
        targets = job.estimator.model.targets if job.estimator else ()
        site_kinds = ("given", "near_plots", "population") if job.estimator else ()
        return cls(
            crs=job.crs,
            files=files,
            points=counts["decoded"],
            dropped_points={kind: counts[kind] for kind in _DROPPED},
            building_points=counts["building"],
            surveys=[describe_survey(survey) for survey in surveys],
            cell_m=cell_m,
            cells=counts["cells"],
            tall_share=counts["tall"] / max(counts["wooded"], 1),
            scanned_ha=counts["scanned_cells"] / FIXED_POINT * cell_m**2 / 10_000,
            flagged_cells={flag.label: counts[f"flag:{flag.label}"] for flag in Quality},
            site_cells={kind: counts[f"site:{kind}"] for kind in site_kinds},
            means={t: counts[f"sum:{t}"] / counts[f"weight:{t}"] for t in targets if counts[f"weight:{t}"]},
        )


@dataclass(frozen=True)
class RunSummary:
    output: str
    totals: Totals
    points_decoded: int
    """By this call; 0 if the product was already up to date."""
    workers: int
    seconds: float
