"""Have the `pdal` program run a user's filters, or read a format that is not LAS.

A program, and not PDAL's Python bindings, so that it may be of any version and a crash fails only one file.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mapper.errors import InputError
from mapper.lidar.faults import UnreadableError, naming_faults
from mapper.storage import Location

_READERS: dict[str, dict[str, object]] = {".xyz": {"type": "readers.text"}}
_MOVING_STAGES = ("filters.reprojection", "filters.projpipeline")


def find_pdal(purpose: str) -> str:
    program = shutil.which("pdal", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if program is None:
        raise InputError(f"{purpose} needs PDAL. Install it with `conda install -c conda-forge python-pdal`.")
    return program


def read_filters(file: Location) -> str:
    """A pipeline's filters, as JSON. mapper supplies the reader and the writer."""
    find_pdal("--delivery pipeline")
    try:
        stages = file.read_json()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the pipeline {file} as JSON: {error}.") from error
    stages = stages.get("pipeline") if isinstance(stages, dict) else stages
    stages = [stage for stage in stages if isinstance(stage, dict)] if isinstance(stages, list) else []
    filters = [
        {key: value for key, value in stage.items() if key not in ("tag", "inputs")}
        for stage in stages
        if str(stage.get("type")).startswith("filters.")
    ]
    if not filters:
        raise InputError(f'{file} holds no stage such as {{"type": "filters.smrf"}}. Give a PDAL pipeline.')
    if any(stage["type"] in _MOVING_STAGES for stage in filters):
        raise InputError(f"{file} reprojects the points. Remove that stage, and give --crs.")
    if any(len(stage.get("inputs", ())) > 1 for stage in stages):
        raise InputError(f"{file} branches. Give a pipeline whose filters follow each other.")
    return json.dumps(filters)


@contextmanager
def as_las(file: Location, filters: str, *, is_las: bool) -> Iterator[Location]:
    """A temporary LAS file of what the filters make of the file."""
    program = find_pdal(f"Reading {file}, which is not LAS or LAZ,")
    with tempfile.TemporaryDirectory() as folder:
        source, made = file.path, Path(folder, "points.las")
        if not file.is_local:
            source = str(Path(folder, f"source{file.suffix}"))
            with naming_faults(file), file.open() as stream, open(source, "wb") as copy:
                shutil.copyfileobj(stream, copy)
        automatic = {f"{part}_{axis}": "auto" for part in ("scale", "offset") for axis in "xyz"}
        writer = {"type": "writers.las", "filename": str(made), "minor_version": 4, "dataformat_id": 6}
        # The CRS of a LAS file is mapper's to read, and PDAL would stop at a malformed one.
        reader = {"type": "readers.las", "nosrs": True} if is_las else _READERS.get(file.suffix, {})
        writer |= {"forward": "scale,offset,global_encoding"} if is_las else automatic
        pipeline = json.dumps([reader | {"filename": source}, *json.loads(filters or "[]"), writer])
        # While it streams, PDAL takes an automatic scale to be 1.
        command = [program, "pipeline", "--stdin", *["--nostream"] * (not is_las)]
        done = subprocess.run(command, input=pipeline, capture_output=True, text=True, errors="replace")
        if done.returncode or not made.exists():
            said = " ".join(done.stderr.split())[-400:].rstrip(".") or f"it ended with status {done.returncode}"
            raise UnreadableError(f"PDAL cannot read or filter {file}: {said}.")
        yield Location.of(made)
