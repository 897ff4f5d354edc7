"""Check and convert the options that several commands share."""

import math
import os
from collections.abc import Iterable
from typing import Any

from mapper.engine.cluster import Cluster, Tls
from mapper.errors import InputError
from mapper.storage import Location, PathLike

Sources = PathLike | Iterable[PathLike]
SMALLEST_CELL_M, LARGEST_CELL_M = 1, 500


def as_list(sources: Sources | None) -> list[str]:
    if sources is None:
        return []
    return [os.fspath(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]


def check_range(option: str, value: float | None, lowest: float, highest: float = math.inf) -> None:
    if value is not None and not lowest <= value <= highest:
        rule = f"{lowest:g} or more" if highest == math.inf else f"from {lowest:,} to {highest:,}"
        raise InputError(f"{option} must be {rule}, not {value}.")


def check_run(workers: int | None, seed: int = 0) -> None:
    check_range("--workers", workers, 1)
    check_range("--seed", seed, 0, 2**32 - 1)


def choose_cluster(workers: int | None, scheduler: Any, tls: Tls, wait_s: float) -> Cluster:
    check_range("--wait", wait_s, 0)
    is_named = isinstance(scheduler, str | os.PathLike)
    if scheduler is not None and workers is not None:
        raise InputError("Give --workers or --scheduler, not both: a cluster brings its own workers.")
    if any(tls) and not is_named:
        raise InputError("TLS files are for the address of a cluster. Add --scheduler ADDRESS, or leave them out.")
    for file in filter(None, tls):
        if not os.path.isfile(file):
            raise InputError(f"The TLS file {file} does not exist. Check the path.")
    if not (scheduler is None or is_named):
        from distributed import Client

        if not isinstance(scheduler, Client) or scheduler.asynchronous:
            raise InputError("`scheduler` takes an address, a scheduler file, or a Client that is not asynchronous.")
    return Cluster(workers, scheduler, tls, wait_s)


def check_cell(cell_m: float) -> None:
    check_range("--cell", cell_m, SMALLEST_CELL_M, LARGEST_CELL_M)
    if not math.isclose(cell_m, round(cell_m, 3), abs_tol=1e-9):
        raise InputError(f"--cell must be a whole number of millimetres, such as {cell_m:.3f}.")


def claim_table(file: Location, sources: Iterable[Location], *, overwrite: bool) -> Location:
    if file.is_folder() or file.resolve() in [source.resolve() for source in sources]:
        raise InputError(f"{file} is a folder or an input table. Name a new CSV file as the output.")
    if file.name.lower().endswith((".xlsx", ".xls", ".gpkg", ".shp", ".geojson", ".html", ".json")):
        raise InputError(f"{file} would hold CSV text. Give it the ending .csv.")
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists. Add --overwrite to replace it, or choose another output.")
    file.parent.require_writable()
    return file


def claim_picture(output: PathLike | None, *, overwrite: bool) -> Location | None:
    if output is None:
        return None
    file = Location.of(output)
    if file.suffix != ".png":
        raise InputError(f"{file} would hold a picture. Give it the ending .png.")
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists. Add --overwrite to replace it, or choose another output.")
    file.parent.require_writable()
    return file
