"""Everything that a task needs besides its own description. Each worker receives it once."""

from dataclasses import asdict, dataclass
from functools import cached_property

from mapper.cells.footprints import Layout, halo
from mapper.cells.mask import Mask
from mapper.grid import Box, CellSet, Grid
from mapper.lidar.points import Halo, Region
from mapper.models.model import Model
from mapper.models.network.voxels import Run
from mapper.models.sites import SiteMap
from mapper.settings import Heights, Settings
from mapper.storage import Location, digest

WORK_FOLDER = ".mapper"
# Raise this when the layout of a part changes, or the same input would give other values.
WORK_FORMAT = 1


@dataclass(frozen=True)
class Estimator:
    """A model, where it runs, and how cells get their site effects."""

    model: Model
    sites: SiteMap
    seed: int
    device: str = "cpu"
    mask: Mask | None = None
    network: Run | None = None
    """Given once it is known which workers run it."""


@dataclass(frozen=True)
class Job:
    output: Location
    crs: str
    layout: Layout
    bounds: Box | None
    """The cells to map, or None for all."""
    settings: Settings
    heights: Heights
    estimator: Estimator | None
    """None maps the variables alone."""
    scratch_root: Location | None = None
    """Where the user wants the strips, if not in the output."""

    @property
    def grid(self) -> Grid:
        return self.layout.grid

    @cached_property
    def recipe(self) -> dict[str, object]:
        """All that decides a cell's values, apart from the points."""
        estimator = self.estimator
        return {
            "model": estimator and estimator.model.fingerprint,
            "sites": estimator and estimator.sites.fingerprint,
            "mask": estimator and estimator.mask and estimator.mask.fingerprint,
            "seed": estimator and estimator.seed,
            "crs": self.crs,
            "grid": asdict(self.grid),
            "footprint_mm": self.layout.side_mm,
            "bounds": self.bounds and list(self.bounds),
            "heights": self.heights.value,
            "settings": self.settings.model_dump(mode="json"),
        }

    @cached_property
    def work(self) -> Location:
        """The folder of this recipe's parts."""
        return self.output / WORK_FOLDER / digest(WORK_FORMAT, self.recipe)

    @property
    def parts(self) -> Location:
        return self.work / "parts"

    @property
    def staging(self) -> Location:
        return self.work / "staging"

    @cached_property
    def scratch(self) -> Location:
        """A folder of this job alone, even where others are given the same one."""
        root = self.scratch_root
        return root / f"mapper-{digest(self.work.resolve().url)}" if root else self.work / "scratch"

    @property
    def strips(self) -> Location:
        return self.scratch / "strips"

    def halo(self, classifies: bool) -> Halo:
        """Of a cell, in a survey whose ground is to be found or not."""
        return halo(self.settings, self.heights, classifies=classifies).widen(self.layout.reach_mm)

    def cells_reached(self, box_mm: Box, classifies: bool) -> Box:
        """The cells whose values points inside this box can change."""
        cells = self.grid.cells_touching(box_mm.pad(self.halo(classifies).widest_mm))
        return cells.clip(self.bounds) if self.bounds else cells

    def region(self, cells: CellSet | Box, classifies: bool) -> Region:
        """Where the points lie that can change these cells."""
        box, mask = (cells, None) if isinstance(cells, Box) else (cells.box, cells.mask)
        return Region(self.grid.box_mm(box), self.halo(classifies), mask)
