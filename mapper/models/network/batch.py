"""Voxelised footprints together on one device, and which voxels neighbour which."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mapper.models.network.voxels import KEY_BITS, PAD, Voxels, grouped

_FIELD = (1 << KEY_BITS) - 1


@dataclass(frozen=True)
class Neighbours:
    """Input row `index[centres[i] + offsets[k]]` is the k-th neighbour of output row i; -1 is none."""

    index: Tensor
    centres: Tensor
    offsets: Tensor
    is_strided: bool

    @cached_property
    def table(self) -> Tensor:
        """(outputs, offsets)"""
        return self.index.index_select(0, (self.centres[:, None] + self.offsets).ravel()).view(len(self.centres), -1)


class Level:
    """The voxels of one resolution. Rows run by footprint, and then by z, y and x."""

    def __init__(self, keys: Sequence[NDArray[np.int32]], side: int, device: torch.device) -> None:
        self.counts = [len(part) for part in keys]
        self._side = side + PAD
        # The footprints are stacked into one tall grid.
        layers = np.cumsum([PAD + 1, *(int(part[-1] >> 2 * KEY_BITS) + 1 + PAD for part in keys)])
        self._grid_size = int(layers[-1] + 1) * self._side**2
        self._corners = _upload([layers[:-1].astype(np.int32) * self._side**2], device)
        self._keys = _upload(keys, device)
        self.starts = _upload([np.cumsum([0, *self.counts], dtype=np.int32)], device)
        self._windows: dict[tuple[int, Level | None], Neighbours] = {}

    @cached_property
    def sizes(self) -> Tensor:
        """The voxels of each footprint, as a column."""
        return self.starts.diff()[:, None]

    @cached_property
    def owners(self) -> Tensor:
        """The footprint of each row."""
        return torch.repeat_interleave(self.sizes[:, 0], output_size=len(self._keys))

    def window(self, size: int, outputs: "Level | None" = None) -> Neighbours:
        """Cubes of `size` voxels around each voxel, or around the lowest corner of each voxel of the next level."""
        if (size, outputs) not in self._windows:
            centres = self._locate(outputs._keys * 2, outputs.owners) if outputs else self._positions
            offsets = _offsets(size, self._side, centres.device)
            self._windows[size, outputs] = Neighbours(self._index, centres, offsets, outputs is not None)
        return self._windows[size, outputs]

    def _locate(self, keys: Tensor, owners: Tensor) -> Tensor:
        rows = (keys >> 2 * KEY_BITS) * self._side + (keys >> KEY_BITS & _FIELD)
        return rows * self._side + (keys & _FIELD) + self._corners.index_select(0, owners)

    @cached_property
    def _positions(self) -> Tensor:
        return self._locate(self._keys, self.owners)

    @cached_property
    def _index(self) -> Tensor:
        index = self._keys.new_full((self._grid_size,), -1)
        index[self._positions] = torch.arange(len(self._keys), dtype=torch.int32, device=index.device)
        return index


class Batch:
    def __init__(self, footprints: Sequence[Voxels], device: torch.device) -> None:
        self.footprints, self.device = footprints, device
        coarse = np.concatenate([voxels.keys[-1] for voxels in footprints])
        side = int(max((coarse & _FIELD).max(), (coarse >> KEY_BITS & _FIELD).max())) + 1
        by_level = list(zip(*(voxels.keys for voxels in footprints), strict=True))
        self.levels = [Level(keys, side << len(by_level) - 1 - i, device) for i, keys in enumerate(by_level)]
        self.features = _upload([voxels.features for voxels in footprints], device)
        self.gains = _upload([np.array([[voxels.gain] for voxels in footprints], np.float32)], device)

    def parts(self, most_voxels: int | None) -> Iterator["Batch"]:
        if most_voxels is None or len(self.footprints) == 1:
            return iter([self])
        return (Batch(group, self.device) for group in grouped(self.footprints, most_voxels))


def _upload(parts: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Join arrays in pinned memory, from which a copy to a GPU does not make the host wait."""
    first = torch.from_numpy(parts[0])
    host = torch.empty(sum(map(len, parts)), *first.shape[1:], dtype=first.dtype, pin_memory=device.type == "cuda")
    np.concatenate(parts, out=host.numpy())
    return host.to(device, non_blocking=True)


@cache
def _offsets(size: int, side: int, device: torch.device) -> Tensor:
    """x varies fastest, as in MinkowskiEngine's kernels."""
    z, y, x = np.indices((size,) * 3).reshape(3, -1) - size // 2
    return torch.tensor((z * side + y) * side + x, dtype=torch.int32, device=device)
