"""A part holds the finished cells of one task. It is written atomically, and is its completion record.

It is one zstd frame with a checksum: a line of JSON, and then the arrays that the line lists.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numcodecs import Zstd

from mapper.products.layers import CELLS, Values
from mapper.storage import Location


@dataclass(frozen=True)
class Part:
    values: Values
    """Empty if none of its cells holds points."""
    counts: Counter[str]


def write_part(location: Location, pieces: Sequence[Values], counts: Mapping[str, int]) -> None:
    pieces = [piece for piece in pieces if len(piece[CELLS])]
    values = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]} if pieces else {}
    head = {"counts": counts, "arrays": {name: [array.dtype.str, array.shape] for name, array in values.items()}}
    data = b"".join([json.dumps(head).encode(), b"\n", *(array.tobytes() for array in values.values())])
    location.write_bytes(Zstd(level=1, checksum=True).encode(data), durable=False)


def read_part(location: Location) -> Part | None:
    """None if it is missing or fails its checksum, as after a power cut."""
    try:
        data = Zstd().decode(location.read_bytes())
        at = data.index(b"\n") + 1
    except FileNotFoundError, RuntimeError, ValueError:
        return None
    head, values = json.loads(data[:at]), {}
    for name, (dtype, shape) in head["arrays"].items():
        values[name] = np.frombuffer(data, dtype, math.prod(shape), at).reshape(shape)
        at += values[name].nbytes
    return Part(values, Counter(head["counts"]))
