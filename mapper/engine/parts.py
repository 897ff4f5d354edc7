"""A part holds the finished cells of one task. It is written atomically, and is its completion record."""

import json
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mapper.grid import Box, box_of
from mapper.products.layers import CELLS, Values
from mapper.storage import Location


@dataclass(frozen=True)
class PartSummary:
    location: Location
    cells: Box | None
    """Around its cells that hold points, if any do."""
    counts: Counter[str]


def write_part(location: Location, pieces: Sequence[Values], counts: Mapping[str, int]) -> None:
    pieces = [piece for piece in pieces if len(piece[CELLS])]
    values = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]} if pieces else {}
    summary = {"cells": box_of(values[CELLS]) if values else None, "counts": counts}
    with location.create() as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("summary.json", json.dumps(summary))
        for name, array in values.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def check_part(location: Location) -> PartSummary | None:
    """The part's summary, or None if it is missing or fails its checksums, as after a power cut."""
    try:
        with location.open() as stream, zipfile.ZipFile(stream) as archive:
            if archive.testzip():
                return None
            summary = json.loads(archive.read("summary.json"))
    except (FileNotFoundError, zipfile.BadZipFile):
        return None
    return PartSummary(location, summary["cells"] and Box(*summary["cells"]), Counter(summary["counts"]))


def read_part(location: Location) -> Values:
    with location.open() as stream, np.load(stream, allow_pickle=False) as archive:
        return {name: archive[name] for name in archive.files if name != "summary.json"}
