"""Products that are made from other products, chunk by chunk and with no points: a new model's map, or a change."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from mapper.engine.cluster import Cluster
from mapper.engine.estimator import Estimator
from mapper.engine.lease import Record
from mapper.engine.output import Finished
from mapper.engine.production import Production, producing
from mapper.engine.remapping import Remapping
from mapper.engine.staging import Draft, Staged
from mapper.engine.summary import RunSummary, Totals
from mapper.engine.workspace import Workspace
from mapper.errors import InputError
from mapper.products.change import Change
from mapper.products.stored import Product, cog_name
from mapper.products.writer import Staging, output_names
from mapper.progress import Listener
from mapper.storage import Location, digest


@dataclass(frozen=True)
class Derivation:
    output: Location
    sources: Sequence[Finished]
    cluster: Cluster
    overwrite: bool
    listener: Listener | None

    def remap(self, source: Product, estimator: Estimator) -> RunSummary:
        """`source` is all or part of the one source."""
        (earlier,), raster = self.sources, source.raster
        description = estimator.describe(source.description, raster)
        estimator.cover([raster.cells_of(chunk) for chunk in source.chunks_of("quality")])
        remapping = Remapping(source, estimator)
        if not any(remapping.holds(chunk).any() for chunk in source.chunks):
            raise InputError(f"No mapped cell of {source.folder} lies within --mask and --bounds. Check their CRS.")
        is_same = raster == earlier.product.raster and not estimator.mask
        copied = source.folder if is_same and (source.folder / cog_name("metrics")).exists() else None

        def draft(staging: Staging) -> Draft:
            return Draft(staging, remapping, estimator, metrics_from=copied)

        def results(staged: Staged) -> Record:
            return {"totals": asdict(Totals(**earlier.record["totals"]).with_rasters(staged, description))}

        recipe = estimator.recipe | {"cells": list(raster.cells)}
        record, production = self._make(recipe, replace(source, description=description), draft, results)
        return RunSummary.of(self.output, record, 0, production.workers, production.seconds)

    def change(self, change: Change) -> Record:
        recipe: dict[str, object] = {
            "order": [str(source.product.folder) for source in self.sources],
            "change": digest(change.plan.description.model_dump(mode="json")["change"]),
        }
        return self._make(
            recipe,
            change.plan,
            lambda staging: Draft(staging, change.blocks),
            lambda s: {"flagged_cells": s.flagged_cells},
        )[0]

    def _make(
        self,
        recipe: dict[str, object],
        plan: Product,
        draft: Callable[[Staging], Draft],
        results: Callable[[Staged], Record],
    ) -> tuple[Record, Production]:
        space, inputs = Workspace(self.output, recipe), [source.as_input() for source in self.sources]
        names = output_names(plan.description)
        with producing(
            space, inputs, names, self.cluster, overwrite=self.overwrite, listener=self.listener
        ) as production:
            if finished := production.begin():
                return finished, production
            production.needed = tuple(source.file for source in self.sources)
            folder = space.staging / digest(recipe, inputs)
            staging = Staging(folder, plan.raster, plan.description, plan.chunks, plan.bare_chunks)
            return production.publish(draft(staging), dict.fromkeys(plan.chunks_of("quality")), results), production
