"""`Lanes`: a run of float32 values that numba keeps in vector registers.

LLVM will not block a matrix product in registers by itself. With this type, kernels say so in plain Python.
Arithmetic mixes lanes and numbers, and may fuse a product with a sum.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from mapper.kernel import inlined

Lanes = Any

# Six rows of accumulators and one of weights fill most of the registers: 32 of 16 values, or 16 of 8.
LANES = 64 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 16

_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_POINTER = _FLOATS.as_pointer()


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES = _LanesType(f"lanes{LANES}")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _LANES:
        return value
    first = builder.insert_element(_FLOATS(None), context.cast(builder, value, kind, types.float32), ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [at])


def _load(_: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(_address(context, builder, array, *values), _POINTER), align=4)

    return _LANES(array, types.int64), emit


def _load_one(_: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_lanes(context, builder, builder.load(_address(context, builder, array, *values)), types.float32)

    return _LANES(array, types.int64), emit


def _store(_: Any, array: Any, at: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], builder.bitcast(_address(context, builder, array, *values[:2]), _POINTER), align=4)

    return types.void(array, types.int64, _LANES), emit


load: Callable[[Any, int], Lanes] = intrinsic(_load)
"""The lanes from a position in a contiguous array, counted as if it were flat. Nothing checks the bounds."""
load_one: Callable[[Any, int], Lanes] = intrinsic(_load_one)
"""One value, in every lane."""
store: Callable[[Any, int, Lanes], None] = intrinsic(_store)


def _binary(build: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any], Lanes]:
    def typed(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return build(builder, _as_lanes(context, builder, values[0], a), _as_lanes(context, builder, values[1], b))

        return _LANES(a, b), emit

    return intrinsic(typed)


def _define(symbols: tuple[Any, Any], instruction: str) -> None:
    operation = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for symbol in symbols:
        overload(symbol, inline="always")(lambda a, b: (lambda a, b: operation(a, b)) if _LANES in (a, b) else None)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
_define((operator.truediv, operator.itruediv), "fdiv")
# A NaN in the first argument is kept.
larger = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
smaller = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))


def _add_to_exponent(builder: Any, a: Any, b: Any) -> Any:
    exponent = builder.shl(builder.bitcast(b, _INTEGERS), _INTEGERS([23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(a, _INTEGERS), exponent), _FLOATS)


_times_power_of_two = _binary(_add_to_exponent)
# Adding this rounds a float32 to a whole number, which is left in its lowest bits.
_ROUNDER = 1.5 * 2**23


def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> tuple[float, ...]:
    """The coefficients, highest first, of the polynomial that equals a function at Chebyshev's points."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return tuple(series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


# Each is as exact as float32 over its range.
_EXP2 = _fitted(lambda x: (2**x - 1) / x if abs(x) > 1e-9 else math.log(2), -0.5, 0.5, 4)
_LOG1P = _fitted(lambda x: math.log1p(x) / x, 0, 1, 8)
_TAIL_END = 6.0
_LOG2_TAIL = _fitted(lambda x: math.log2(math.erfc(x / math.sqrt(2)) / 2), 0, _TAIL_END, 9)
LOG2_E = math.log2(math.e)


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Lanes) -> Lanes:
    total = x * coefficients[0] + coefficients[1]
    for k in range(2, len(coefficients)):
        total = total * x + coefficients[k]
    return total


@inlined
def exp2(x: Lanes) -> Lanes:
    """For x up to 127. It stops at 2⁻⁶⁰, which keeps products clear of the slow subnormal numbers."""
    x = larger(x, -60.0)
    rounded = x + _ROUNDER
    rest = x - (rounded - _ROUNDER)
    return _times_power_of_two(_polynomial(_EXP2, rest) * rest + 1.0, rounded)


@inlined
def _magnitude(x: Lanes) -> Lanes:
    return larger(x, 0.0 - x)


@inlined
def gelu(x: Lanes) -> Lanes:
    """x Φ(x), from the normal distribution's tail Φ(−|x|)."""
    distance = smaller(_magnitude(x), _TAIL_END)
    return larger(x, 0.0) - distance * exp2(_polynomial(_LOG2_TAIL, distance))


@inlined
def silu(x: Lanes) -> Lanes:
    x = larger(x, -40.0)
    return x / (exp2(x * -LOG2_E) + 1.0)


@inlined
def softplus(x: Lanes) -> Lanes:
    small = exp2(_magnitude(x) * -LOG2_E)
    return larger(x, 0.0) + small * _polynomial(_LOG1P, small)
