"""How points become variables. A model stores its settings, and mapping uses the model's."""

from collections.abc import Mapping
from enum import StrEnum
from itertools import combinations
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from mapper.errors import InputError, choices

CLASS_ROLES = ("ground_classes", "water_classes", "noise_classes", "wire_classes", "building_classes")


def _split_classes(value: object) -> object:
    return str(value).replace(",", " ").split() if isinstance(value, str | int) else value


Classes = Annotated[tuple[Annotated[int, Field(ge=0, le=255)], ...], BeforeValidator(_split_classes)]


class Heights(StrEnum):
    """What z means in the files. It describes a survey, so a model does not store it."""

    RAW = "raw"
    NORMALIZED = "normalized"

    @classmethod
    def parse(cls, name: str) -> Heights:
        if name.lower() not in list(cls):
            raise InputError(f"--heights cannot be {name!r}. {choices(name, map(str, cls))}")
        return cls(name.lower())


class Settings(BaseModel):
    """See docs/variables.md for the meaning of each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    ground_classes: Classes = (2,)
    water_classes: Classes = (9,)
    noise_classes: Classes = (7, 18)
    # Not 15, transmission towers, which French surveys use for vegetation.
    wire_classes: Classes = (13, 14, 16)
    building_classes: Classes = (6, 17)
    keep_withheld: bool = False
    remove_isolated: bool = True
    detect_roofs: bool = True
    thin: bool = True
    pulses_per_m2: float | None = Field(default=None, ge=0.001, le=100_000)
    least_pulses_per_m2: float | None = Field(default=None, ge=0, le=100_000)
    # The triangulation's integer predicates are exact up to this limit.
    ground_reach_m: float = Field(default=40.0, ge=1, le=200)
    canopy_height_m: float = Field(default=2.0, ge=0.1, le=50)
    pixel_m: float = Field(default=1.0, ge=0.25, le=10)
    grey_step_m: float = Field(default=0.25, ge=0.01, le=10)
    coverage_radius_m: float = Field(default=2.0, ge=0, le=10)

    @model_validator(mode="after")
    def _classes_differ(self) -> Self:
        # A class that the user names leaves the role that it has by default.
        named = [name for name in CLASS_ROLES if getattr(self, name) != type(self).model_fields[name].default]
        for first, second in combinations(named, 2):
            if both := set(getattr(self, first)) & set(getattr(self, second)):
                raise ValueError(f"class {min(both)} cannot be in both {first} and {second}")
        return self

    @property
    def class_roles(self) -> dict[int, str]:
        """The setting that decides what becomes of each class."""
        fields = type(self).model_fields
        names = sorted(CLASS_ROLES, key=lambda name: getattr(self, name) != fields[name].default)
        return {code: name for name in names for code in getattr(self, name)}

    @classmethod
    def parse(cls, values: Mapping[str, object] | None) -> Settings:
        return parse_options(cls, "setting", values or {})


def parse_options[Options: BaseModel](kind: type[Options], noun: str, values: Mapping[str, object]) -> Options:
    """Check a user's names and values, with a message for the first fault."""
    for name in values:
        if name not in kind.model_fields:
            raise InputError(f"There is no {noun} {name!r}. {choices(name, kind.model_fields)}")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        where = f" {fault['loc'][0]} = {fault['input']!r}" if fault["loc"] else ""
        raise InputError(f"Correct the {noun}{where or 's'}: {fault['msg']}.") from error
