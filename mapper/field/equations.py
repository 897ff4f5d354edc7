"""Allometric equations. A user's is parsed into a tree of arithmetic, and never run as code."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mapper.errors import InputError, listing

# Each gives a tree's above-ground dry biomass in kg.
NAMED = {
    # Liu, Li, Li and Lu (2026), Remote Sensing 18(1):115, for culms of Moso bamboo.
    "moso": "0.386 * dbh_cm^1.658",
    # Chave et al. (2014), Global Change Biology 20(10), for tropical trees.
    "chave2014": "0.0673 * (wood_density * dbh_cm^2 * height_m)^0.976",
}
MOSO_MIN_DBH_CM = 5.0
LONGEST_EQUATION = 400

Values = Mapping[str, NDArray[np.float64]]
_Term = Callable[[Values], NDArray[np.float64] | float]
_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
# `log` is left out: it is natural in R and Python, and of base 10 in a spreadsheet.
_FUNCTIONS: dict[str, np.ufunc] = {
    "exp": np.exp,
    "ln": np.log,
    "log10": np.log10,
    "sqrt": np.sqrt,
    "min": np.minimum,
    "max": np.maximum,
}


@dataclass(frozen=True)
class Equation:
    names: tuple[str, ...]
    """The columns that it reads."""
    _term: _Term

    @classmethod
    def parse(cls, text: str, option: str) -> Equation:
        """
        >>> Equation.parse("2 * DBH_cm^2 + ln(1)", "")({"dbh_cm": np.array([3.0])})
        array([18.])
        """
        if len(text) > LONGEST_EQUATION:
            raise InputError(f"{option} has {len(text):,} characters; the limit is {LONGEST_EQUATION}. Shorten it.")
        names: list[str] = []
        try:
            plain = text.strip().lower().replace("^", "**").replace("×", "*").replace("−", "-")
            term = _term(ast.parse(plain, mode="eval").body, names)
        except (SyntaxError, ValueError, OverflowError, RecursionError) as error:
            part = f"{error.args[0]!r} in " if isinstance(error, _NotArithmeticError) else ""
            raise InputError(
                f"{option} cannot read {part}{text!r}. Use numbers with decimal points, columns, + - * / ^, pi, "
                f"and the functions {listing(_FUNCTIONS, 10)}, as in '{NAMED['moso']}'."
            ) from error
        return cls(tuple(dict.fromkeys(names)), term)

    def __call__(self, values: Values) -> NDArray[np.float64] | float:
        with np.errstate(all="ignore"):  # the caller names the row
            return self._term(values)


class _NotArithmeticError(ValueError):
    pass


def _term(node: ast.expr, names: list[str]) -> _Term:
    match node:
        case ast.Constant(value=int() | float() as value):
            number = float(value)
            return lambda _: number
        case ast.Name(id="pi"):
            return lambda _: np.pi
        case ast.Name(id=name):
            names.append(name)
            return lambda values: values[name]
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            function, arguments = _OPERATORS[type(operator)], [left, right]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            function, arguments = _OPERATORS[type(sign)], [operand]
        case ast.Call(ast.Name(id=name), arguments, []) if name in _FUNCTIONS and _FUNCTIONS[name].nin == len(
            arguments
        ):
            function = _FUNCTIONS[name]
        case _:
            raise _NotArithmeticError(ast.unparse(node))
    terms = [_term(argument, names) for argument in arguments]
    return lambda values: function(*[term(values) for term in terms])
