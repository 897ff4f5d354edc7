"""CPU workers send voxels straight to a GPU worker, and wait for its outputs.

So no voxel passes through the scheduler, and a slow GPU holds back the workers that feed it.
"""

import asyncio
import pickle
import random
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import numpy as np
from distributed import Worker
from distributed.protocol.serialize import to_serialize
from distributed.utils import sync
from numpy.typing import NDArray

from mapper.engine.dask.workers import ask_scheduler, own_worker, packed_outcome, threads_of, unpack
from mapper.engine.workers import Shared
from mapper.errors import IncompleteError
from mapper.models.network.voxels import Run, Voxels, grouped

# One batch of the GPU, and about 50 MB.
MESSAGE_VOXELS = 1 << 21
# A CPU worker fills its next message while this many are with the GPU.
_UNANSWERED = 1
_HANDLER = "mapper_network"
_RETRY_S, _LAST_RETRY_S = 1, 3600


def serve_network(worker: Worker) -> None:
    """Messages take turns in one thread, which keeps the device's streams."""

    def run(message: bytes) -> object:
        network, footprints = pickle.loads(message)
        return network()(footprints)

    async def handle(message: bytes) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(thread, packed_outcome, partial(run, message))

    thread = threads_of(worker, 1)
    worker.handlers.setdefault(_HANDLER, handle)


def run_on_gpu_workers(
    network: Shared[Run], gpu_list: str, targets: int, footprints: Iterable[Voxels]
) -> NDArray[np.float32]:
    outputs = [np.empty((0, targets), np.float32)]
    unanswered: deque[Future[NDArray[np.float32]]] = deque()
    with threads_of(own_worker(), _UNANSWERED + 1) as pool:
        for group in grouped(footprints, MESSAGE_VOXELS):
            unanswered.append(pool.submit(_send, pickle.dumps((network, group)), gpu_list))
            if len(unanswered) > _UNANSWERED:
                outputs.append(unanswered.popleft().result())
    return np.concatenate([*outputs, *(future.result() for future in unanswered)])


def _send(message: bytes, gpu_list: str) -> NDArray[np.float32]:
    """The client ends the run if it has no GPU worker for long. The limit here is for when it was killed."""
    worker, ends = own_worker(), time.monotonic() + _LAST_RETRY_S
    while time.monotonic() < ends:
        hosts = ask_scheduler(gpu_list)
        if addresses := [address for address, host in hosts.items() if host == worker.ip] or list(hosts):
            answer = b""
            with suppress(OSError):  # that worker has gone
                send = partial(getattr(worker.rpc(random.choice(addresses)), _HANDLER), message=to_serialize(message))
                answer = sync(worker.loop, send)
            if answer:
                return unpack(answer)
        time.sleep(_RETRY_S)
    raise IncompleteError("No GPU worker answers. Once one does, the same command resumes.")
