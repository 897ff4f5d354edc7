"""Give a job's network to the workers that run it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from mapper.engine.job import Job
from mapper.engine.workers import Shared, Workers
from mapper.models.model import Model
from mapper.models.network.devices import choose_device
from mapper.models.network.voxels import Run, Voxels


@dataclass(frozen=True)
class _Network:
    """Holds the weights, so only workers that run it fetch it."""

    model: Model
    device: str
    cores: int

    @cached_property
    def _run(self) -> Run:
        return self.model.network_on(choose_device(self.device, for_network=True), self.cores)

    def __call__(self, footprints: Iterable[Voxels]) -> NDArray[np.float32]:
        return self._run(footprints)


def with_network(job: Job, workers: Workers, device: str, cores: int) -> Job:
    """`cores` are those that a network on the CPU may use."""
    if not (job.estimator and job.estimator.model.card.network):
        return job
    model = job.estimator.model
    network: Shared[Run] = workers.share(_Network(replace(model, weights=model.read_weights()), device, cores))
    run: Run = partial(_run_here, network)
    if workers.gpu_list:
        from mapper.engine.dask.gpus import run_on_gpu_workers

        run = partial(run_on_gpu_workers, network, workers.gpu_list, len(model.targets))
    return replace(job, estimator=replace(job.estimator, network=run))


def _run_here(network: Shared[Run], footprints: Iterable[Voxels]) -> NDArray[np.float32]:
    return network()(footprints)
