"""The errors that are reported as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A fault in the user's files or options. The message names it and gives the next step."""


class ConvergenceError(InputError):
    """The sampler or the training did not converge on these plots, so no model was made."""


class IncompleteError(RuntimeError):
    """The run stopped before the product was whole. The same command resumes it."""


def cannot_read(file: object, error: OSError) -> str:
    return f"Cannot read {file}: {error.strerror or error}. Check its path and access to it."


def listing(names: Iterable[object], most: int = 5) -> str:
    """Join names for a message, shortening a long list.

    >>> listing("abcd", most=2)
    'a, b and 2 more'
    """
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def choices(wanted: str, known: Iterable[str]) -> str:
    """Tell the user what exists in place of an unknown name."""
    names = list(known)
    close = get_close_matches(wanted, names, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Choose from: {listing(names, most=30)}."
