"""What a user can choose about a regression: its variables, and its sampler's schedule."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from mapper.cells.variables import MOMENTS, NAMES, REGULAR, TEXTURES
from mapper.errors import InputError, choices
from mapper.models.kinds import STEPWISE
from mapper.settings import parse_options

Names = str | Iterable[str]
"""A list, or one text with commas."""

SETS = {"regular": REGULAR, "hybrid": REGULAR + TEXTURES, "all": NAMES}
MOST_VARYING = 4
_USUAL_SETS = {"hbm": REGULAR + MOMENTS + TEXTURES, "linear": REGULAR, "rf": NAMES}


class Schedule(BaseModel):
    """Of the sampler, in the terms of brms."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    chains: int = Field(default=4, ge=2, le=16)
    iterations: int = Field(default=1400, le=100_000)
    """Of each chain, with its warm-up."""
    warmup: int = Field(default=400, ge=200)
    thin: int = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _keeps_draws(self) -> Self:
        if self.iterations - self.warmup < 20 * self.thin:
            raise ValueError("iterations must leave at least 20 draws after warmup and thin")
        return self

    @classmethod
    def parse(cls, values: Mapping[str, object] | None) -> Schedule:
        return parse_options(cls, "sampler option", values or {})


@dataclass(frozen=True)
class Recipe:
    """One way to fit a regression. Variables are positions in `names`."""

    kind: str
    names: Sequence[str]
    """Of the columns of `Measurements.variables`: the lidar's, or a table's own."""
    from_lidar: bool
    variables: Sequence[int]
    fixed: Mapping[str, Sequence[int]] = field(default_factory=dict)
    varying: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By target, like `fixed`. Each replaces a search."""
    schedule: Schedule = field(default_factory=Schedule)

    @classmethod
    def of(
        cls,
        kind: str,
        table_columns: Sequence[str] = (),
        variables: Names | None = None,
        fixed: Mapping[str, Names] | None = None,
        varying: Mapping[str, Names] | None = None,
        schedule: Schedule | None = None,
    ) -> Recipe:
        names, sets = (table_columns, {"all": table_columns}) if table_columns else (NAMES, SETS)
        usual = table_columns or _USUAL_SETS.get(kind, SETS["hybrid"])

        def positions(option: str, wanted: Names) -> list[int]:
            known = {name.casefold(): [name] for name in names} | sets
            words = (
                [word for word in re.split(r"\s*,\s*", wanted.strip()) if word] if isinstance(wanted, str) else wanted
            )
            found: list[str] = []
            for word in words:
                if word.casefold() not in known:
                    raise InputError(f"{option}: there is no variable {word!r}. {choices(word, [*sets, *names])}")
                found += known[word.casefold()]
            return [names.index(name) for name in dict.fromkeys(found)]

        chosen = positions("--variables", variables or usual)
        if not chosen:
            raise InputError(f"--variables names nothing. {choices('', [*sets, *names])}")
        given = [
            {target.lower(): positions(option, wanted) for target, wanted in (by_target or {}).items()}
            for option, by_target in (("--fixed", fixed), ("--varying", varying))
        ]
        if any(len(columns) > MOST_VARYING for columns in given[1].values()):
            raise InputError(f"--varying takes at most {MOST_VARYING} variables for a target. Name fewer.")
        fixed_given, varying_given = given if kind in STEPWISE else ({}, {})
        return cls(kind, names, not table_columns, chosen, fixed_given, varying_given, schedule or Schedule())
