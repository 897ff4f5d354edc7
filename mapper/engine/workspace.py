"""Where a run keeps its work."""

from dataclasses import dataclass
from functools import cached_property

from mapper.storage import Location, digest

WORK_FOLDER = ".mapper"
# Raise this when the layout of a part changes, or the same input would give other values.
WORK_FORMAT = 1
# These parts of a recipe act only when the rasters are written, so finished cells outlast a change in them.
FINISHING = ("carbon", "validation")


@dataclass(frozen=True)
class Workspace:
    output: Location
    recipe: dict[str, object]
    """All that decides the product, apart from its inputs."""
    scratch_root: Location | None = None
    """Where the user wants the strips, if not in the output."""

    @cached_property
    def work(self) -> Location:
        of_cells = {name: value for name, value in self.recipe.items() if name not in FINISHING}
        return self.output / WORK_FOLDER / digest(WORK_FORMAT, of_cells)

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
