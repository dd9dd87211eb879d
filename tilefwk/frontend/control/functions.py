"""What a rewritten function calls in place of the functions of Python, `math` and NumPy that need a real number."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilefwk.errors import TraceError
from tilefwk.frontend.control import identity
from tilefwk.frontend.control.expressions import all_true, any_true, invert, is_symbolic, negated, number_of
from tilefwk.frontend.control.loops import Range, loop
from tilefwk.frontend.control.statements import decide
from tilefwk.frontend.location import is_generated
from tilefwk.frontend.methods import PROVIDED, op_for, provide
from tilefwk.frontend.trace.guards import require
from tilefwk.frontend.values import scalar
from tilefwk.frontend.values.scalar import SymbolicFloat, as_expr, double_of, float_function, from_expr, scalar_kind
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Failure
from tilefwk.nested import leaves
from tilefwk.symbolic import intrinsic, less_equal, maximum

_Function = Callable[..., Any]
_FLOAT_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "copysign")


def _lifted(builtin: _Function, symbolic: _Function) -> _Function:
    """`builtin`, or `symbolic` if an argument is known only at run time."""

    def lifted(*arguments: Any, **options: Any) -> Any:
        if any(map(is_symbolic, arguments)):
            return symbolic(*map(number_of, arguments), **options)
        return builtin(*arguments, **options)

    return lifted


def _on_scalars(function: _Function, symbolic: _Function) -> _Function:
    """A NumPy function of run-time scalars, alone or in a list. Tensors have their own way into NumPy's."""

    def lifted(*arguments: Any, **options: Any) -> Any:
        numbers = [leaf for _, leaf in leaves(arguments)]
        if not options and all(map(scalar_kind, numbers)) and any(map(is_symbolic, numbers)):
            return symbolic(*arguments)
        return function(*arguments, **options)

    return lifted


def _extreme(builtin: _Function, of_ints: _Function, beats: _Function) -> _Function:
    def better(best: Any, other: Any) -> Any:
        """Python keeps the first unless the second beats it, which a NaN never does."""
        if double_of(best) is not None and double_of(other) is not None:
            return scalar.where(beats(other, best), other, best)
        first, second = (PROVIDED["as_tensor"](each * 1.0) for each in (best, other))
        return scalar.one_of(SymbolicFloat.leaf(PROVIDED["where"](beats(second, first), second, first)), best, other)

    def extreme(*arguments: Any, **options: Any) -> Any:
        if not arguments or options.get("key"):
            return builtin(*arguments, **options)
        values = list(arguments[0]) if len(arguments) == 1 else arguments
        if not any(map(is_symbolic, values)):
            return builtin(values, **options)
        numbers = list(map(number_of, values))
        if float in map(scalar_kind, numbers):
            return functools.reduce(better, numbers)
        return scalar.one_of(of_ints(*numbers), *numbers)

    return extreme


def _length(value: Any) -> Any:
    if isinstance(value, Range):
        return from_expr(maximum(value.trips, 0))
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)


def _log(value: Any, base: Any = None) -> Any:
    logarithm = SUBSTITUTES[math.log]
    return float_function("log", value) if base is None else logarithm(value) / logarithm(base)


def _power(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None or not any(map(is_symbolic, (base, exp, mod))):
        return pow(base, exp, mod)
    require(less_equal(0, number := as_expr(exp)), "pow with a modulus cannot take the exponent {} here", number)
    return (from_expr(as_expr(base)) % mod) ** exp % mod


def _locals() -> dict[str, Any]:
    """Without the variables that the rewrite adds."""
    return {name: value for name, value in sys._getframe(1).f_locals.items() if not is_generated(name)}


def _gcd(*values: Any) -> Any:
    return from_expr(functools.reduce(functools.partial(intrinsic, "gcd64"), map(as_expr, values), as_expr(0)))


def _lcm(*values: Any) -> Any:
    return functools.reduce(lambda a, b: abs(a // scalar.maximum(_gcd(a, b), 1) * b), values, 1)


def _isqrt(value: Any) -> Any:
    require(less_equal(0, number := as_expr(value)), "isqrt needs a number that is not negative, not {}", number)
    return from_expr(intrinsic("isqrt64", number))


def _as_integer(dtype: type[np.signedinteger[Any]]) -> _Function:
    def convert(value: Any) -> Any:
        number, limits = as_expr(math.trunc(value)), np.iinfo(dtype)
        for fits in (less_equal(int(limits.min), number), less_equal(number, int(limits.max))):
            require(fits, f"{{}} does not fit {limits.dtype}", number, failure=Failure.CAPACITY)
        return from_expr(number)

    return convert


def _to_whole(name: str) -> _Function:
    """NumPy's, which leaves a float a float."""
    return lambda value: float_function(name, value) if scalar_kind(value) is float else value


def _quietly(name: str, on_ints: _Function | None = None) -> _Function:
    """NumPy's, which gives a NaN or an infinity where Python's raises."""

    def apply(*values: Any) -> Any:
        if on_ints and float not in map(scalar_kind, values):
            return on_ints(*values)
        return float_function(name, *values, may_raise=False)

    return apply


_TESTS: dict[str, _Function] = {
    "isnan": lambda value: value != value,
    "isinf": lambda value: abs(value) == math.inf,
    "isfinite": lambda value: abs(value) < math.inf,
}
_OPERATORS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "negative": "neg",
    "positive": "pos",
    "absolute": "abs",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "left_shift": "lshift",
    "right_shift": "rshift",
}
_UFUNCS: dict[str, _Function] = {
    **{name: getattr(operator, function) for name, function in _OPERATORS.items()},
    **{name: _quietly(name) for name in (*_FLOAT_FUNCTIONS, "divide")},
    **{name: _to_whole(name) for name in ("floor", "ceil", "trunc")},
    **_TESTS,
    "floor_divide": _quietly("floor_divide", operator.floordiv),
    "remainder": _quietly("remainder", operator.mod),
    "power": _quietly("pow", operator.pow),
    "rint": _quietly("round"),
    "fabs": _quietly("abs"),
    "exp2": functools.partial(_quietly("pow"), 2.0),
    "square": lambda value: value * value,
    "sign": lambda value: scalar.where(value > 0, 1, scalar.where(value < 0, -1, value)),
    "minimum": scalar.minimum,
    "maximum": scalar.maximum,
    "gcd": _gcd,
    "lcm": _lcm,
    "invert": invert,
    "logical_not": negated,
    "logical_and": lambda *values: all_true(values),
    "logical_or": lambda *values: any_true(values),
}


@provide
def scalar_ufunc(ufunc: np.ufunc, *inputs: Any) -> Any:
    """A ufunc that has a run-time scalar among its inputs."""
    name = ufunc.__name__
    # NumPy's scalars come as arrays of rank 0, and their own operators would lead back here.
    values = [each[()] if isinstance(each, np.ndarray) and not each.ndim else each for each in inputs]
    values = [each.item() if isinstance(each, np.integer | np.bool_ | np.float64) else each for each in values]
    if not all(map(scalar_kind, values)):
        function = op_for(name)
    elif name in _OPERATORS and isinstance(values[0], np.generic):
        function, values = _UFUNCS[name], [SymbolicFloat("float", values[0]), *values[1:]]
    else:
        function = _UFUNCS.get(name)
    if function is None:
        raise TraceError(f"np.{name} cannot take a number that is known only at run time; use a tw op on a tensor")
    return function(*values)


def _numpy_round(value: Any, digits: int = 0) -> Any:
    """It scales, rounds and scales back, where Python's is exact."""
    if scalar_kind(value) is not float:
        return round(value, digits)
    return float_function("round", value * 10.0**digits) / 10.0**digits


def _over_all(function: _Function) -> _Function:
    return lambda values: function([leaf for _, leaf in leaves(values)])


SUBSTITUTES: dict[Any, _Function] = {
    min: _extreme(min, scalar.minimum, operator.lt),
    max: _extreme(max, scalar.maximum, operator.gt),
    any: any_true,
    all: all_true,
    len: _length,
    locals: _locals,
    pow: _power,
    range: _lifted(range, loop),
    bool: _lifted(bool, decide),
    int: _lifted(int, math.trunc),
    float: _lifted(float, functools.partial(float_function, "float")),
    operator.not_: negated,
    operator.truth: decide,
    **identity.SUBSTITUTES,
    **{
        getattr(math, name): _lifted(getattr(math, name), functools.partial(float_function, name))
        for name in (*_FLOAT_FUNCTIONS, "pow")
    },
    **{getattr(math, name): _lifted(getattr(math, name), test) for name, test in _TESTS.items()},
    math.log: _lifted(math.log, _log),
    math.fabs: _lifted(math.fabs, functools.partial(float_function, "abs")),
    math.gcd: _lifted(math.gcd, _gcd),
    math.lcm: _lifted(math.lcm, _lcm),
    math.isqrt: _lifted(math.isqrt, _isqrt),
    np.float32: _on_scalars(np.float32, functools.partial(SymbolicFloat, "float")),
    np.float64: _on_scalars(np.float64, functools.partial(float_function, "float")),
    **{dtype: _on_scalars(dtype, _as_integer(dtype)) for dtype in (np.int32, np.int64)},
    np.prod: _on_scalars(np.prod, _over_all(math.prod)),
    np.sum: _on_scalars(np.sum, _over_all(sum)),
    np.min: _on_scalars(np.min, _over_all(lambda values: scalar.minimum(*values))),
    np.max: _on_scalars(np.max, _over_all(lambda values: scalar.maximum(*values))),
    np.clip: _on_scalars(np.clip, lambda value, low, high: scalar.minimum(scalar.maximum(value, low), high)),
    np.where: _on_scalars(np.where, scalar.where),
    np.round: _on_scalars(np.round, _numpy_round),
}
