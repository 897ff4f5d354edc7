"""A network's weights as safetensors."""

from typing import Any

import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode

from mapper.models.network.architecture import Network, build
from mapper.models.network.designs import Design

State = dict[str, torch.Tensor]


class _Uninitialised(TorchFunctionMode):
    """Leaves out the drawing of weights. torch's meta device does too, but takes over a second to load."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return function(*args, **kwargs or {})


def empty_network(design: Design, targets: int) -> Network:
    """With shapes and no values. Its memory is never touched, so it costs none."""
    with torch.random.fork_rng(devices=[]), _Uninitialised():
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
