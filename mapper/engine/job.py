"""Everything that a task needs besides its own description. Each worker receives it once."""

from dataclasses import asdict, dataclass
from functools import cached_property

from mapper.cells.footprints import Layout, halo
from mapper.cells.regions import Regions
from mapper.engine.estimator import Estimator
from mapper.engine.workspace import Workspace
from mapper.grid import Box, CellSet, Grid
from mapper.lidar.points import Halo, Region
from mapper.products.description import Description
from mapper.settings import Heights, Settings
from mapper.storage import Location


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
    decoding_cores: int = 1
    """More where there are fewer files than cores."""

    @property
    def grid(self) -> Grid:
        return self.layout.grid

    @property
    def mask(self) -> Regions | None:
        return self.estimator.mask if self.estimator else None

    @cached_property
    def space(self) -> Workspace:
        recipe: dict[str, object] = {
            **(self.estimator.recipe if self.estimator else {"model": None}),
            "crs": self.crs,
            "grid": asdict(self.grid),
            "footprint_mm": self.layout.side_mm,
            "bounds": self.bounds and list(self.bounds),
            "heights": self.heights.value,
            "settings": self.settings.model_dump(mode="json"),
        }
        return Workspace(self.output, recipe, self.scratch_root)

    @property
    def description(self) -> Description:
        """But for its surveys."""
        measured = Description(settings=self.settings, heights=self.heights, footprint_mm=self.layout.side_mm)
        return self.estimator.describe(measured) if self.estimator else measured

    def wants(self, cells: Box) -> bool:
        return cells.area > 0 and (not self.mask or bool(self.mask.within(cells).any()))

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
