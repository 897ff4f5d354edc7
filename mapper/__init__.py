"""Forest biomass maps with honest uncertainty, from airborne and drone lidar.

Each command is a function of the same name, loaded on first use so that the command line starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mapper.errors import ConvergenceError, IncompleteError, InputError

if TYPE_CHECKING:
    from mapper.api.changing import change
    from mapper.api.comparing import compare
    from mapper.api.fitting import fit
    from mapper.api.importing import import_checkpoint
    from mapper.api.inspecting import inspect
    from mapper.api.mapping import map, metrics
    from mapper.api.predicting import predict, validate
    from mapper.api.simulating import demo, simulate
    from mapper.api.totalling import totals
    from mapper.api.tree_lists import plots
    from mapper.api.watching import status

__version__ = "0.1.0"
__all__ = [
    "ConvergenceError",
    "IncompleteError",
    "InputError",
    "change",
    "compare",
    "demo",
    "fit",
    "import_checkpoint",
    "inspect",
    "map",
    "metrics",
    "plots",
    "predict",
    "simulate",
    "status",
    "totals",
    "validate",
]

_MODULES = {
    "change": "changing",
    "compare": "comparing",
    "demo": "simulating",
    "fit": "fitting",
    "import_checkpoint": "importing",
    "inspect": "inspecting",
    "map": "mapping",
    "metrics": "mapping",
    "plots": "tree_lists",
    "predict": "predicting",
    "simulate": "simulating",
    "status": "watching",
    "totals": "totalling",
    "validate": "predicting",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'mapper' has no attribute {name!r}")
    return getattr(import_module(f"mapper.api.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
