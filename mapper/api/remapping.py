"""When `mapper map` is given a product in place of lidar, and whether its variables suit the model."""

import posixpath
import shlex
from collections.abc import Sequence
from dataclasses import replace

from mapper.cells.footprints import Layout
from mapper.engine.output import Finished, product_folder, record_files
from mapper.errors import InputError, listing
from mapper.grid import MM_PER_M, to_mm
from mapper.models.model import Model
from mapper.settings import Heights, Settings
from mapper.storage import Location


def stored_metrics(lidar: Sequence[str], output: Location) -> Finished | None:
    """The product that `lidar` names, if it names one."""
    if len(lidar) != 1 or (place := Location.of(lidar[0])).is_web:
        return None
    folder = product_folder(place)
    if not any(file.exists() for file in record_files(folder)):
        return None
    is_output = folder.resolve() == output.resolve()
    if is_output and place == folder and not (folder / "run.json").exists():
        return None
    found = Finished.open(folder)
    if place == folder and any(file["path"].startswith(f"{folder.resolve()}/") for file in found.record["inputs"]):
        if is_output:
            return None
        raise InputError(f"{folder} holds both lidar and a product. Name the lidar files, or {folder / 'map.zarr'}.")
    if is_output:
        raise InputError(f"{folder} cannot be both the input and the output. Choose another output.")
    return found


def check_suits(stored: Finished, model: Model) -> None:
    product = stored.product
    if product.description.change:
        raise InputError(f"{product.folder} is a change, which holds no lidar variables. Name one of its two maps.")
    if model.card.network:
        raise InputError(f"{model.card.kind} reads points, which {product.folder} does not hold. Give it the lidar.")
    own, wanted = _decisive(product.description.settings), _decisive(model.card.settings)
    differing = [name for name in own if own[name] != wanted[name]]
    faults = [f"{name} is {_shown(own[name])}, and the model's {_shown(wanted[name])}" for name in differing]
    layout = replace(product.layout, side_mm=to_mm(model.card.footprint_m or 0))
    if layout.divisions > 1 or _footprint_m(layout) != _footprint_m(product.layout):
        faults.append(
            f"their footprint is {_footprint_m(product.layout):g} m, and the model's {model.card.footprint_m} m"
        )
    if not faults:
        return
    paths = [file["path"] for file in stored.record["inputs"] if "points" in file]
    lidar = posixpath.dirname(posixpath.commonprefix(paths)) if paths[1:] else "".join(paths)
    command = ["mapper", "metrics", lidar or "LIDAR", "--model", str(model.folder), "-o", f"{product.folder}-new"]
    command += ["--cell", f"{layout.grid.cell_mm / MM_PER_M:g}"] * (layout.divisions == 1)
    command += ["--heights", "normalized"] * (product.description.heights is Heights.NORMALIZED)
    refit = ""
    if len(differing) == len(faults):
        settings = product.description.settings
        told = {"thin": False} if "pulses_per_m2" in differing and not own["pulses_per_m2"] else {}
        told |= {name: getattr(settings, name) for name in differing if own[name] is not None}
        refit = f"\nOr fit the model again with {' '.join(f'--setting {n}={_shown(v)}' for n, v in told.items())}"
    raise InputError(
        f"The variables in {product.folder} were not measured as the model's plots were: {listing(faults)}. "
        f"Make matching ones with:\n  {shlex.join(command)}{refit}"
    )


def _decisive(settings: Settings) -> dict[str, object]:
    """The settings that change variables, with thinning as one density or None."""
    thinning = {"pulses_per_m2": settings.pulses_per_m2 if settings.thin else None}
    return settings.model_dump(exclude={"thin", "least_pulses_per_m2"}) | thinning


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "unlimited" if value is None else str(value).lower()


def _footprint_m(layout: Layout) -> float:
    """Of the variables that a product stores."""
    return (layout.side_mm if layout.margin_mm else layout.grid.cell_mm) / MM_PER_M
