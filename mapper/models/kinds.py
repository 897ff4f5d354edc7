"""The kinds of model."""

from mapper.errors import InputError, choices
from mapper.models.network.designs import DESIGNS

STEPWISE = ("mlr", "mem", "hbm-stepwise")
REGRESSIONS = ("hbm", *STEPWISE, "linear", "rf")
NETWORKS = tuple(DESIGNS)
KINDS = REGRESSIONS + NETWORKS


def check_kind(kind: str) -> str:
    if kind.lower() not in KINDS:
        raise InputError(f"There is no kind of model {kind!r}. {choices(kind, KINDS)}")
    return kind.lower()
