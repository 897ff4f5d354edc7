"""`mapper status`."""

import time
from typing import Any

import numpy as np

from mapper.api.options import claim_picture
from mapper.engine.lease import EXPIRY_S, claims, read_status
from mapper.engine.output import read_record, record_files
from mapper.errors import InputError
from mapper.progress import MARKS
from mapper.storage import Location, PathLike

_NOTHING_KNOWN: dict[str, Any] = dict.fromkeys(("started", "updated", "stage", "error", "map"))
_NOTHING_KNOWN |= {"workers": 0, "failure_count": 0, "failures": []}


def status(folder: PathLike, *, output: PathLike | None = None, overwrite: bool = False) -> dict[str, Any]:
    """How far the run in `folder` is, and what has failed. Its map is drawn as the PNG file `output`.

    It changes nothing in the folder. docs/outputs.md lists the keys of the result, which is plain JSON.
    """
    place, picture = Location.of(folder), claim_picture(output, overwrite=overwrite)
    holders, told = claims(place), read_status(place)
    finished, incomplete, pending = map(read_record, record_files(place))
    if not (finished or incomplete or pending or holders):
        raise InputError(f"{place} holds no run of `mapper map` or `mapper metrics`. Check the path.")
    report = {key: told.get(key, unknown) for key, unknown in _NOTHING_KNOWN.items()}
    # A run that has only just claimed the folder has yet to write its status.
    beats = [report["updated"] or 0, *(claim.get("started", 0) for claim in holders.values())]
    if holders and time.time() - max(beats) < EXPIRY_S:
        state = "running"
    elif incomplete and not (pending and pending["inputs"] != incomplete["inputs"]):
        state = "incomplete"
        report |= {"failure_count": len(incomplete["faults"]), "failures": incomplete["faults"]}
    else:
        state = "stopped" if pending else "finished"
    if picture and report["map"] and (rows := report["map"]["rows"]):
        from mapper.products.figures import draw_progress  # Matplotlib is slow to load

        west, south, side_m = (report["map"][key] for key in ("west", "south", "square_m"))
        marks = np.array([[list(MARKS).index(mark) for mark in row] for row in rows])
        limits_m = west, west + len(rows[0]) * side_m, south, south + len(rows) * side_m
        draw_progress(picture, marks, limits_m, list(MARKS.values()))
    elif picture:
        raise InputError(f"{place} holds no map of progress, since its run has not planned its work or was copied.")
    return {"output": str(place), "state": state, "has_whole_product": finished is not None, **report}
