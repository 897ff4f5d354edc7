"""Users' TOML files."""

import tomllib
from pathlib import Path
from typing import Any

from mapper.errors import InputError


def read_toml(file: Path, example: str) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot open {file}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{file} is not TOML in UTF-8: {error}. Text needs quotes, as in {example}.") from error
