"""Fill in the templates. All values are escaped, so a user's text stays text."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from mapper import __version__
from mapper.products.layers import target_layer
from mapper.storage import Location

_PRETTY_UNITS = {" ha-1": "/ha", "ha-1": "per ha", "m-2": "per m²", "m2": "m²", "m3": "m³"}


def template_text(name: str) -> str:
    return (files("mapper.products") / "templates" / name).read_text("utf-8")


def render(file: Location, template: str, values: Mapping[str, Any]) -> None:
    file.write_bytes(_pages().get_template(template).render(values, version=__version__).encode())


def _pretty(units: str) -> str:
    for plain, pretty in _PRETTY_UNITS.items():
        units = units.replace(plain, pretty)
    return units


@cache
def _pages() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("mapper.products"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters["shown"] = lambda value, style: "" if value is None else format(value, style).replace("-", "−")
    pages.filters["unit"] = lambda target: _pretty(target_layer(target).units)
    pages.filters["pretty"] = _pretty
    return pages
