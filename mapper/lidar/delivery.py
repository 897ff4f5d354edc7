"""What the user says of how lidar was delivered. It describes a survey, so a model does not store it."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from mapper import crs
from mapper.settings import parse_options

METRE, FOOT, US_FOOT = 1.0, 0.3048, 1200 / 3937
UNIT_NAMES = {METRE: "m", FOOT: "ft", US_FOOT: "us-ft"}
_SPELLINGS = {
    METRE: r"m|met(re|er)s?",
    FOOT: r"(international|intl)?f(t|oot|eet)",
    US_FOOT: r"us(survey)?f(t|oot|eet)|ftus",
}


def _metres_in(unit: object) -> float:
    for metres, spelling in _SPELLINGS.items():
        if re.fullmatch(spelling, re.sub(r"[\W_]", "", str(unit).lower())):
            return metres
    raise ValueError("the unit must be m, ft or us-ft")


def _split_patterns(value: object) -> object:
    return [pattern.strip() for pattern in value.split(",")] if isinstance(value, str) else value


Unit = Annotated[float, BeforeValidator(_metres_in)]


class Delivery(BaseModel):
    """See docs/lidar.md for the meaning of each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    crs: str | None = None
    xy_unit: Unit | None = None
    z_unit: Unit | None = None
    ground: Annotated[Literal["auto", "classify"], BeforeValidator(lambda name: str(name).lower())] = "auto"
    pipeline: Annotated[str, BeforeValidator(str)] | None = None
    exclude: Annotated[tuple[str, ...], BeforeValidator(_split_patterns)] = ()

    @classmethod
    def parse(cls, values: Mapping[str, object] | None, where: str = "--delivery crs") -> Delivery:
        texts = {name: str(value) if name == "crs" else value for name, value in (values or {}).items()}
        delivery = parse_options(cls, "delivery option", texts)
        if delivery.crs is not None:
            crs.require(delivery.crs, where)
        return delivery
