"""Dataclasses of arrays and numbers, to and from the named arrays that a model stores."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

import numpy as np
from numpy.typing import NDArray


def to_arrays(value: object, name: str) -> dict[str, NDArray[Any]]:
    if not is_dataclass(value):
        return {name: np.asarray(value)}
    parts = (to_arrays(getattr(value, field.name), f"{name}.{field.name}") for field in fields(value))
    return {key: array for part in parts for key, array in part.items()}


def from_arrays[T](kind: type[T], arrays: Mapping[str, NDArray[Any]], name: str) -> T:
    if is_dataclass(kind):
        return kind(**{f: from_arrays(part, arrays, f"{name}.{f}") for f, part in get_type_hints(kind).items()})
    array: Any = arrays[name]
    return array if array.ndim else kind(array.item())  # type: ignore[call-arg]
