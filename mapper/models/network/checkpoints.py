"""The saved state of unfinished training, from which the same command goes on."""

import hashlib
import logging
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from mapper.models.network.weights import State, portable
from mapper.storage import Location

# Part of the folder's name. Raise it when a checkpoint's entries change their meaning.
CHECKPOINT_FORMAT = 1
_CHECKSUM = "sha256"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    file: Location

    def save(self, state: State) -> None:
        state = portable(state)
        self.file.write_bytes(safetensors.torch.save(state | {_CHECKSUM: _checksum(state)}))

    def load(self) -> State:
        """Empty if there is none that is sound."""
        if not self.file.exists():
            return {}
        try:
            state = safetensors.torch.load(self.file.read_bytes())
            if torch.equal(state.pop(_CHECKSUM), _checksum(state)):
                return state
        except (safetensors.SafetensorError, KeyError):
            pass
        _log.warning(f"The checkpoint {self.file} is damaged, so that part of the training starts again.")
        return {}


def prefixed(prefix: str, state: State) -> State:
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def under(prefix: str, state: State) -> State:
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in state.items() if name.startswith(f"{prefix}.")}


def _checksum(state: State) -> Tensor:
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(name.encode())
        digest.update(state[name].numpy().tobytes())
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)
