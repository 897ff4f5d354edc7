"""Where a network runs. torch is optional, so this is the first place that asks for it."""

import logging
from importlib.util import find_spec

from mapper.errors import InputError, choices

DEVICES = ("auto", "cpu", "cuda")
_log = logging.getLogger(__name__)


def require_torch() -> None:
    if not (find_spec("torch") and find_spec("safetensors")):
        raise InputError("Networks need torch and safetensors. Run: pip install 'biomass-mapper[network]'")


def check_device(wanted: str, *, for_network: bool) -> str:
    if (wanted := wanted.lower()) not in DEVICES:
        raise InputError(f"--device cannot be {wanted!r}. {choices(wanted, DEVICES)}")
    if wanted == "cuda" and not for_network:
        raise InputError("Only networks run on a GPU, and this model is not one. Leave out --device cuda.")
    return wanted


def choose_device(wanted: str, *, for_network: bool) -> str:
    """`cpu` or `cuda`, for this process. Says which."""
    wanted = check_device(wanted, for_network=for_network)
    if not for_network:
        return "cpu"
    require_torch()
    obstacle = "" if wanted == "cpu" else _obstacle_to_cuda()
    if wanted == "cuda" and obstacle:
        raise InputError(f"--device cuda cannot be used: {obstacle}. Mend that, or use --device cpu.")
    if wanted == "cpu" or obstacle:
        _log.info(f"The network runs on the CPU{obstacle and f', since {obstacle}'}.")
        return "cpu"
    import torch

    _log.info(f"The network runs on the GPU, {torch.cuda.get_device_name()}.")
    return "cuda"


def _obstacle_to_cuda() -> str:
    import torch

    if not torch.version.cuda:
        return "this build of torch has no CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"the {torch.cuda.get_device_name()} is older than compute capability 8.0"
    return "" if find_spec("triton") else "Triton is not installed"
