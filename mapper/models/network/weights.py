"""A network's weights as safetensors."""

import safetensors.torch
import torch

from mapper.models.network.architecture import Network, build
from mapper.models.network.designs import Design

State = dict[str, torch.Tensor]


def empty_network(design: Design, targets: int) -> Network:
    """With shapes and no values, which saves drawing millions of random numbers."""
    with torch.device("meta"):
        return build(design, targets)


def from_state(design: Design, state: State) -> Network:
    network = empty_network(design, len(state["target_scale"]))
    network.load_state_dict(state, assign=True)
    return network


def from_bytes(design: Design, data: bytes) -> Network:
    return from_state(design, safetensors.torch.load(data))


def to_bytes(network: Network) -> bytes:
    return safetensors.torch.save(portable(network.state_dict()))


def portable(state: State) -> State:
    """Trained parameters are views of one vector, which safetensors refuses."""
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in state.items()}
