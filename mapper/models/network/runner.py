"""Run a trained network over a stream of footprints, in batches, on the fastest kernels of a device."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mapper.errors import IncompleteError
from mapper.models.network.architecture import Network
from mapper.models.network.batch import Batch
from mapper.models.network.kernels import Kernels
from mapper.models.network.kernels.plain import PlainKernels
from mapper.models.network.voxels import Voxels, grouped

# In deviations of the target. float16 stays well within it, and a faulty kernel does not.
_LARGEST_MISMATCH = 0.02
# The host prepares a batch while the device works on those before it.
_BATCHES_IN_FLIGHT = 2


def fastest_kernels(device: torch.device) -> Kernels:
    if device.type == "cuda":
        from mapper.models.network.kernels.gpu import GpuKernels

        return GpuKernels()
    from mapper.models.network.kernels.cpu import CpuKernels

    return CpuKernels()


@contextmanager
def _one_thread() -> Iterator[None]:
    """Cores share the work by whole batches. torch's own threads would only spin between the kernels."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Runner:
    """Folds the network that it is given. If `checked`, as on a GPU, the first batch must match the reference."""

    def __init__(
        self, network: Network, device: torch.device, kernels: Kernels | None = None, *, checked: bool = False
    ) -> None:
        self._device, self._kernels = device, kernels or fastest_kernels(device)
        self._batch_voxels = self._kernels.batch_voxels
        self._reference = copy.deepcopy(network).to(device).eval() if checked or device.type == "cuda" else None
        self._network = network.to(device).fold(self._kernels)
        self._scale, self._centre = network.target_scale.cpu(), network.target_centre.cpu()
        self._streams = torch.get_device_module(device)
        self._copying = self._streams.Stream()

    @torch.no_grad()
    @_one_thread()
    def run(self, footprints: Iterable[Voxels]) -> NDArray[np.float32]:
        """(footprints, targets), in the targets' units."""
        outputs = [torch.empty(0, len(self._scale))]
        in_flight: deque[tuple[Batch, Any]] = deque()
        for whole in grouped(footprints, self._kernels.batch_voxels):
            waiting = deque(grouped(whole, self._batch_voxels))
            while waiting:
                group = waiting.popleft()
                try:
                    outputs.append(self._launch(group, in_flight))
                except torch.OutOfMemoryError as error:
                    if len(group) == 1:
                        raise IncompleteError(
                            "The GPU ran out of memory on a single footprint. Free its memory, or use --device cpu."
                        ) from error
                    self._batch_voxels //= 2
                    waiting.extendleft([group[len(group) // 2 :], group[: len(group) // 2]])
        self._streams.synchronize()
        standard = torch.cat(outputs)
        if not standard.isfinite().all():
            raise IncompleteError("The network gave a value that is not finite. On a GPU, try --device cpu.")
        return (standard * self._scale + self._centre).numpy()

    @_one_thread()
    def run_on_cores(self, footprints: Iterable[Voxels], cores: int) -> NDArray[np.float32]:
        """`run`, with a batch in each of several threads. The CPU's kernels release the GIL."""
        if cores == 1 or self._device.type != "cpu":
            return self.run(footprints)
        with ThreadPoolExecutor(cores) as pool:
            batches: list[Future[NDArray[np.float32]]] = [pool.submit(self.run, [])]
            for group in grouped(footprints, self._batch_voxels):
                batches.append(pool.submit(self.run, group))
                if len(batches) > 2 * cores:  # bounds the voxels that wait
                    batches[-2 * cores].result()
            return np.concatenate([batch.result() for batch in batches])

    def _launch(self, group: list[Voxels], in_flight: deque[tuple[Batch, Any]]) -> Tensor:
        """The outputs on the host, which are there only once the device has caught up."""
        while len(in_flight) >= _BATCHES_IN_FLIGHT:
            in_flight[0][1].synchronize()
            in_flight.popleft()
        with self._streams.stream(self._copying):
            batch = Batch(group, self._device)
        self._streams.current_stream().wait_stream(self._copying)
        # The batch is held until the device is done with it, since its memory belongs to the copying stream.
        done = self._streams.Event()
        in_flight.append((batch, done))
        try:
            outputs = self._network(self._kernels, batch)
            if self._reference:
                self._check(self._reference, group, outputs)
                self._reference = None
            return outputs.to("cpu", non_blocking=True)
        finally:
            done.record()

    def _check(self, reference: Network, group: list[Voxels], outputs: Tensor) -> None:
        plain = PlainKernels()
        expected = torch.cat(
            [reference(plain, Batch(some, self._device)) for some in grouped(group, plain.batch_voxels)]
        )
        mismatch = float(((outputs - expected).abs() / expected.abs().clamp(min=1)).max())
        if not mismatch <= _LARGEST_MISMATCH:
            raise IncompleteError(
                f"The GPU kernels differ from the reference by {mismatch:.3g} deviations of the target, so nothing "
                "was computed with them. Use --device cpu, and report the GPU and the versions of torch and Triton."
            )
