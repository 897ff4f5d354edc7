"""Options that take lists or pairs, and options from a TOML file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

import mapper
from mapper.errors import InputError, choices
from mapper.toml import read_toml

_LIST_OPTIONS = ("--lidar", "--target", "--pretrain", "--predictors", "--by")
_LISTS_OF_COMPARE = ("--model", "--variables")
# Their Python keywords, and their flags.
_TABLE_OPTIONS = {
    name: f"--{name}"
    for name in ("training", "fill", "fixed", "varying", "sampler", "screening", "only", "delivery", "carbon")
}
_TABLE_OPTIONS |= {f"{name}s": f"--{name}" for name in ("setting", "column", "unit", "subplot")}
_TABLE_OPTIONS["site_codes"] = "--site-code"
_SECTIONS = ("fit", "compare")


def spread_lists(arguments: Sequence[str]) -> list[str]:
    """Repeat a list option before each of its values, so that it can take a shell's glob.

    >>> spread_lists(["--lidar", "a", "b", "-o", "c"])
    ['--lidar', 'a', '--lidar', 'b', '-o', 'c']
    """
    spread: list[str] = []
    option, lists = None, _LIST_OPTIONS + _LISTS_OF_COMPARE * ("compare" in arguments[:1])
    for argument in arguments:
        if argument.startswith("-"):
            option = argument if argument in lists else None
        elif option and spread[-1] != option:
            spread.append(option)
        spread.append(argument)
    return spread


def pairs(option: str, texts: Sequence[str] | None) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise InputError(f"{option} takes NAME=VALUE, not {text!r}.")
    return {_key(name): value.strip() for name, value in (text.split("=", 1) for text in texts or ())}


def _key(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def load_config(context: typer.Context, file: Path | None) -> None:
    """Make the file's values the defaults of the command's options."""
    if file is None:
        return
    values = read_toml(file, "model = 'hbm'")
    sections = {name: values.pop(name) for name in _SECTIONS if isinstance(values.get(name), dict)}
    values |= sections.get(str(context.info_name), {})
    options = {option.name: option for option in context.command.params if option.name and option.name != "config"}
    defaults: dict[str, Any] = {}
    for written, value in values.items():
        name = _key(written)
        if name not in options:
            raise InputError(
                f"{file}: `mapper {context.info_name}` has no option {written!r}. {choices(name, options)}"
            )
        if isinstance(value, dict):
            # Tables merge with the same option on the command line, which wins.
            context.meta[name] = [f"{key}={_text(entry)}" for key, entry in value.items()]
            if name not in _TABLE_OPTIONS:
                raise InputError(f"{file}: {written} takes a value, not a table.")
        elif options[name].multiple or options[name].nargs != 1:
            defaults[name] = [_text(entry) for entry in (value if isinstance(value, list) else [value])]
        elif isinstance(value, list) and name != "variables":
            raise InputError(f"{file}: {written} takes one value, not a list.")
        else:
            defaults[name] = _text(value)
    context.default_map = defaults


def _text(value: object) -> str:
    """The value as it would be typed, so that it meets the same checks."""
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def api_options(context: typer.Context) -> dict[str, Any]:
    """The command's options as keywords of the Python function of the same name."""
    options = {name: value for name, value in context.params.items() if name != "config" and value not in (None, ())}
    for name, flag in _TABLE_OPTIONS.items():
        if name in context.params:
            options[name] = pairs(flag, [*context.meta.get(name, ()), *options.get(name, ())])
    return options


def call(context: typer.Context) -> Any:
    """The Python function of the command's name, with its progress shown."""
    from mapper.cli.display import showing_progress

    with showing_progress() as listener:
        return getattr(mapper, str(context.info_name).replace("-", "_"))(**api_options(context), progress=listener)
