"""Users' TOML files."""

import tomllib
from pathlib import Path
from typing import Any

from mapper.errors import InputError, cannot_read


def read_toml(file: Path, example: str) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(cannot_read(file, error)) from error
    except ValueError as error:
        raise InputError(f"{file} is not TOML in UTF-8: {error}. Text needs quotes, as in {example}.") from error
