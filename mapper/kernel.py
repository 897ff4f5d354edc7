"""The one set of numba options that every CPU kernel uses."""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

import numba
import numpy as np

# To a signed 64-bit integer: numba makes a float of a variable that is signed here and unsigned there.
widen = cast(Callable[[object], int], np.int64)
# Wrappers that nothing calls would take a good part of the time to compile.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel[F: Callable[..., object]](function: F) -> F:
    """Compile on first use and cache on disk. No fast-math: results must not depend on the CPU."""
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # neither the package nor the user's cache folder can be written
        compiled.enable_caching()
    return cast(F, compiled)


def inlined[F: Callable[..., object]](function: F) -> F:
    """A helper of kernels that is too hot to pay for a call. Python cannot call it."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
