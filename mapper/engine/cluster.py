"""Where a command's tasks run: in its own process, on workers that it starts, or on the user's cluster."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from threadpoolctl import threadpool_limits

from mapper.engine.workers import Needs, Workers
from mapper.storage import Location, PathLike

if TYPE_CHECKING:
    from distributed import Client

WAIT_S = 300.0


class Tls(NamedTuple):
    """Files. Those that are not given come from Dask's configuration."""

    ca_file: PathLike | None = None
    cert: PathLike | None = None
    key: PathLike | None = None


@dataclass
class Cluster:
    """Nothing is started or connected until it is needed, and all is let go at the end of a `with` block."""

    requested_workers: int | None = None
    scheduler: Client | PathLike | None = None
    """The user's: a client, an address or a scheduler file."""
    tls: Tls = field(default_factory=Tls)
    wait_s: float = WAIT_S
    _stack: ExitStack = field(default_factory=ExitStack)
    _workers: Workers | None = None

    @property
    def is_given(self) -> bool:
        return self.scheduler is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers = None
        self._stack.close()

    def enlist(self, count: int, needs: Needs) -> Workers:
        """The user's cluster, or else `count` processes. Once there are several, later calls get the same ones."""
        if count == 1 and not self.is_given:
            # BLAS threads would spin between the small products of the posterior.
            self._stack.enter_context(threadpool_limits(1))
            return Workers()
        if self._workers is None:
            from mapper.engine.dask import launch
            from mapper.engine.dask.workers import DaskWorkers

            if self.scheduler is None:
                connection = launch.local_cluster(count, with_gpus=needs.device == "cuda")
            else:
                connection = launch.connect(self.scheduler, self.tls, self.wait_s)
            workers = DaskWorkers(self._stack.enter_context(connection), needs, self.wait_s)
            self._stack.callback(workers.close)
            workers.start()
            self._workers = workers
        return self._workers

    def spread[T](self, function: Callable[[Any], T], arguments: Iterable[object], needed: Location) -> Iterator[T]:
        """Over the user's cluster. See `Workers.map`."""
        with self:
            workers = self.enlist(1, Needs((needed,)))
            yield from workers.map(operator.call, workers.share(function), arguments)
