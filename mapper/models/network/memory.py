"""One message, in place of a killed process or a traceback, when training does not fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mapper.errors import InputError
from mapper.models.network.architecture import Network
from mapper.models.network.batch import Batch
from mapper.models.network.kernels.plain import PlainKernels
from mapper.models.network.voxels import Voxels

# Gradients, the optimiser, the best epoch, and a checkpoint of them on its way to the disk; measured on `mamba`.
_WEIGHT_COPIES = 16
_REMEDY = "Lower --training batch_size, or use --model mamba-small."


def training_bytes(network: Network, typical: Voxels, batch_size: int) -> int:
    """From what one footprint keeps for its gradient."""
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        network.eval()(PlainKernels(), Batch([typical], network.target_scale.device))
    for parameter in network.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return batch_size * sum(kept.values()) + _WEIGHT_COPIES * sum(p.nbytes for p in network.parameters())


@contextmanager
def within_memory(network: Network, typical: Voxels, batch_size: int) -> Iterator[None]:
    """A GPU says when it is full. The host's system would kill the process, so there the need is estimated first."""
    if network.target_scale.is_cpu and network.design.is_full_size:
        from distributed.system import MEMORY_LIMIT

        if (needed := training_bytes(network, typical, batch_size)) > MEMORY_LIMIT:
            raise InputError(
                f"Training on batches of {batch_size} plots takes about {needed / 1e9:.0f} GB of memory, and this "
                f"machine has {MEMORY_LIMIT / 1e9:.0f}. {_REMEDY}"
            )
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"The GPU has too little memory to train on batches of {batch_size} plots. {_REMEDY}"
        ) from error
