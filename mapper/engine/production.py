"""What every run does with its output: hold it, stage a product, and publish that."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version

import mapper
from mapper.engine.cluster import Cluster
from mapper.engine.lease import Lease, Record
from mapper.engine.output import Output
from mapper.engine.staging import Draft, Staged, stage
from mapper.engine.tracker import Tracker
from mapper.engine.workers import START_POINTS, Needs, Workers, worker_count
from mapper.engine.workspace import Workspace
from mapper.grid import Box
from mapper.products.stac import write_stac
from mapper.progress import Listener
from mapper.storage import Location


@dataclass
class Production:
    cluster: Cluster
    lease: Lease
    tracker: Tracker
    output: Output
    needed: tuple[Location, ...] = ()
    """Files that workers must find in order to write chunks."""
    workers: int = 0
    started: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def begin(self) -> Record | None:
        """Gives the record of the product, if that is there already."""
        if self.output.is_current():
            return self.output.finished
        self.tracker.begin()
        self.output.begin()
        return None

    def enlist(self, points: int, tasks: int) -> Workers:
        """For the rasters. Small ones are written here, where the libraries are loaded once."""
        count = worker_count(self.cluster.requested_workers, points, tasks) if points > START_POINTS else 1
        workers = self.cluster.enlist(count, Needs((self.lease.claim, *self.needed)))
        self.workers = self.tracker.workers = workers.count
        return workers

    def publish(
        self,
        draft: Draft,
        contents: Mapping[Box, object],
        results: Callable[[Staged], Record],
        parts: Sequence[str] = (),
    ) -> Record:
        """See `stage`. The record of the product includes the `results`."""
        staged = stage(draft, contents, self.enlist, self.tracker)
        record = {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {"mapper": mapper.__version__} | {name: version(name) for name in ("numpy", "numba", "laspy")},
            "estimates": staged.estimates,
            **results(staged),
            **draft.staging.record(),
        }
        if draft.whole:
            write_stac(draft.staging, record | self.output.provenance, staged.checksums)
        self.output.publish(draft.staging, record, parts, self.lease.check, whole=draft.whole)
        return record


@contextmanager
def producing(
    space: Workspace,
    inputs: list[Record],
    names: Sequence[str],
    cluster: Cluster,
    *,
    overwrite: bool,
    listener: Listener | None,
) -> Iterator[Production]:
    """Of the outputs `names`. Each input has a `path`, and whatever tells that it has changed."""
    for folder in filter(None, [space.output, space.scratch_root]):
        folder.require_writable()
    tracker = Tracker(listener)
    with Lease(space.output, tracker.status) as lease:
        tracker.check = lease.check
        try:
            with cluster:
                yield Production(cluster, lease, tracker, Output(space, inputs, names, overwrite=overwrite))
        except BaseException as error:
            tracker.error = str(error) or type(error).__name__
            raise
