"""Weights trained elsewhere, in the layout of DPCR-AGB (Oehmcke et al. 2024). docs/checkpoints.md lists its keys."""

import io
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from mapper.errors import InputError, choices, listing
from mapper.models.network.architecture import Network
from mapper.models.network.designs import DESIGNS, Design
from mapper.models.network.weights import State, empty_network, from_state

_HEAD = re.compile(r"final\.linears\.\d+\.(weight|bias)")
_UNUSED = re.compile(r"reg_weights|.*\.num_batches_tracked")
_CONTAINERS = ("state_dict", "model_state_dict", "model")
_MEND = "docs/checkpoints.md gives the layout; rename or drop keys with --key-map."


class _Inert:
    """Stands in for every class and function that a checkpoint names, so that none of them runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _plain_dict(*_: object) -> dict[object, object]:
    return {}


def read_state(data: bytes, where: str, entry: str | None) -> tuple[State, str | None]:
    """The tensors of a torch or safetensors file, and the name of the entry of `models` that they are from."""
    try:
        stored = _read_torch(data) if zipfile.is_zipfile(io.BytesIO(data)) else safetensors.torch.load(data)
    except Exception as error:  # torch raises whatever its parser happens to meet
        raise InputError(
            f"{where} is damaged, or is not a safetensors file or a checkpoint that torch 1.6 or later saved in "
            "its default way. Copy or export it again."
        ) from error
    if isinstance(stored, dict) and isinstance(models := stored.get("models"), dict) and models:
        names = [name for name in models if isinstance(name, str)]
        best = [name for name in names if name.startswith("best")]
        entry = entry or (best[0] if len(best) == 1 else names[0] if len(names) == 1 else "latest")
        if entry not in names:
            raise InputError(
                f"{where} has no weights called {entry!r}. Name some with --entry. {choices(entry, names)}"
            )
        stored = models[entry]
    elif entry:
        raise InputError(f"{where} holds one set of weights. Leave out --entry.")
    elif isinstance(stored, dict):
        stored = next((stored[name] for name in _CONTAINERS if isinstance(stored.get(name), dict)), stored)
    state = {str(k): v for k, v in stored.items() if isinstance(v, Tensor)} if isinstance(stored, dict) else {}
    if not state:
        raise InputError(f"{where} holds no weights. Save the network's state_dict(), not the network itself.")
    return state, entry


def _read_torch(data: bytes) -> Any:
    """With torch's restricted reader. Settings and statistics beside the weights often hold other objects."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        # torch does not check its own checksums, and can be told to leave them 0.
        if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(f"wrong checksum of {damaged}")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    stand_ins: list[Any] = [(_plain_dict if name == "collections.defaultdict" else _Inert, name) for name in names]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def foreign_key(name: str) -> str:
    """The key that one of our tensors has in that layout. The head has one for each target, and is not covered.

    >>> foreign_key("stages.1.0.units.2.norm.weight"), foreign_key("stages.0.0.shortcut.kernel")
    ('blocks.2.0.norm3.bn.weight', 'blocks.1.0.downsample.0.kernel')
    """
    name = re.sub(r"^stages\.(\d+)", lambda found: f"blocks.{int(found[1]) + 1}", name)
    name = re.sub(
        r"units\.(\d+)(\.norm)?",
        lambda found: f"norm{int(found[1]) + 1}.bn" if found[2] else f"conv{int(found[1]) + 1}",
        name,
    )
    for ours, theirs in (
        ("stem.norm.", "blocks.0.0.norm.bn."),
        ("stem.", "blocks.0.0.conv."),
        ("shortcut.norm.", "downsample.1.bn."),
        ("shortcut.", "downsample.0."),
        ("fusion.norm.", "fusion.1.bn."),
        ("fusion.", "fusion.0."),
        ("gate.squeeze.", "se.fc.0.linear."),
        ("gate.excite.", "se.fc.2.linear."),
        ("gate.", "se."),
        ("target_scale", "reg_scale_targets"),
        ("target_centre", "reg_center_targets"),
    ):
        if ours in name:
            return name.replace(ours, theirs)
    return name


def convert(state: State, key_map: Mapping[str, str], where: str) -> tuple[str, Network]:
    """The kind of network that these tensors are, and that network. Every tensor must find its place."""
    state = _renamed(state, key_map, where)
    targets = sum(key.endswith("bias") for key in state if _HEAD.fullmatch(key))
    kind, design = _design(state)
    converted = {}
    missing = [] if targets else ["final.linears.0.bias"]
    for name, wanted in empty_network(design, max(targets, 1)).state_dict().items():
        if _UNUSED.fullmatch(name):
            converted[name] = torch.zeros((), dtype=wanted.dtype)
            continue
        part = name.removeprefix("head.")
        keys = [f"final.linears.{k}.{part}" for k in range(targets)] if part != name else [foreign_key(name)]
        missing += [key for key in keys if key not in state]
        if not missing:
            shape = wanted[:1].shape if part != name else wanted.shape
            converted[name] = torch.cat([_checked(state.pop(key), shape, f"{where}: {key}") for key in keys])
    if missing:
        raise InputError(
            f"{where} is not a whole MSENet14, MSENet50 or Minkowski-MambaNet: it lacks {listing(missing)}. {_MEND}"
        )
    if state:
        raise InputError(f"{where} holds weights that {kind} has no place for: {listing(state)}. {_MEND}")
    return kind, from_state(design, converted)


def _renamed(state: State, key_map: Mapping[str, str], where: str) -> State:
    if unused := [start for start in key_map if not any(key.startswith(start) for key in state)]:
        raise InputError(f"No key of {where} starts with {unused[0]!r}. Its first keys are {listing(state)}.")
    renamed: State = {}
    for key, tensor in state.items():
        if start := max((start for start in key_map if key.startswith(start)), key=len, default=""):
            key = key_map[start] and key_map[start] + key.removeprefix(start)
        key = key.removeprefix("module.").removeprefix("model.")
        if key in renamed:
            raise InputError(f"Two tensors of {where} would be called {key}. Correct --key-map.")
        if key and not _UNUSED.fullmatch(key):
            renamed[key] = tensor
    return renamed


def _design(state: State) -> tuple[str, Design]:
    if "blocks.1.0.conv3.kernel" not in state:
        return "msenet14", DESIGNS["msenet14"]
    design = replace(DESIGNS["msenet50"], fusion="fusion.0.kernel" in state)
    if (decays := state.get("blocks.1.2.se.mamba.A_log")) is not None and decays.dim() == 2:
        expansion = max(len(decays) // (design.widths[0] * design.expansion), 1)
        design = replace(design, mamba_gates=True, mamba_states=decays.shape[1], mamba_expansion=expansion)
    return "mamba" if design.fusion or design.mamba_gates else "msenet50", design


def _checked(tensor: Tensor, shape: torch.Size, what: str) -> Tensor:
    """MinkowskiEngine keeps or drops axes of length one by rules of its own."""
    if [side for side in tensor.shape if side != 1] != [side for side in shape if side != 1]:
        raise InputError(f"{what} has the shape {tuple(tensor.shape)} where {tuple(shape)} is needed. {_MEND}")
    if tensor.is_sparse or not (tensor.is_floating_point() and tensor.isfinite().all()):
        raise InputError(f"{what} holds values that are not finite numbers. Use an earlier checkpoint.")
    return tensor.detach().float().reshape(shape)
