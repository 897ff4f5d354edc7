"""The one set of numba options that every CPU kernel uses."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., object])

# To a signed 64-bit integer: numba makes a float of a variable that is signed here and unsigned there.
widen = cast(Callable[[object], int], np.int64)


def kernel(function: F) -> F:
    """Compile on first use and cache on disk. No fast-math: results must not depend on the CPU."""
    return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: F) -> F:
    """A helper of kernels that is too hot to pay for a call."""
    return cast(F, numba.njit(error_model="numpy", forceinline=True)(function))
