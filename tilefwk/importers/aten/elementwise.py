"""Elementwise ops, casts and the ops that make a tensor from numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tilefwk as tw
from tilefwk.importers.aten.promotion import as_tensor_of, converted, filled
from tilefwk.importers.aten.rule import Operands, first, is_constant, rules
from tilefwk.nn.common import to, wide

_SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh bitwise_left_shift bitwise_right_shift ceil copysign cos cosh erf "
    "erfc exp exp2 expm1 floor fmax fmin gcd hypot log log10 log1p log2 logaddexp maximum minimum nextafter "
    "reciprocal remainder rsqrt sigmoid sin sinh sqrt tan tanh trunc"
)
_PREDICATES = "isfinite isinf isnan logical_not signbit"


def _with_alpha(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """`combine(x, alpha * y)`, rounded once."""

    def function(x: Any, y: Any, alpha: Any = 1) -> Any:
        if is_constant(alpha, 1):
            return combine(x, y)
        dtype = (x if isinstance(x, tw.Tensor) else y).dtype
        x, y, alpha = (as_tensor_of(each, dtype) for each in (x, y, alpha))
        return combine(wide(x), wide(y) * wide(alpha)) if dtype.is_float else combine(x, y * alpha)

    return function


_subtract = _with_alpha(tw.subtract)


def _truncated_divmod(x: Any, y: Any) -> tuple[Any, Any]:
    """Of integers, from the floored ones: the lowest integer has no `abs`."""
    quotient, rest = tw.floor_divide(x, y), tw.remainder(x, y)
    overshoots = (rest != 0) & ((x ^ y) < 0)
    return tw.where(overshoots, quotient + 1, quotient), tw.where(overshoots, rest - y, rest)


def _fmod(x: tw.Tensor, y: Any) -> Any:
    return tw.copysign(tw.remainder(abs(x), abs(y)), x) if x.dtype.is_float else _truncated_divmod(x, y)[1]


def _divide(x: tw.Tensor, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return tw.floor_divide(x, y)
    if rounding_mode == "trunc":
        return tw.trunc(x / y) if x.dtype.is_float else _truncated_divmod(x, y)[0]
    return tw.divide(x, y)


def _power(x: Any, y: Any) -> Any:
    return x | tw.logical_not(y) if isinstance(x, tw.Tensor) and x.dtype is tw.bool_ else tw.pow(x, y)


def _power_by_number(x: tw.Tensor, y: Any, *, dtype: tw.DataType) -> Any:
    if x.dtype is tw.bool_ and isinstance(y, bool) and dtype is not tw.bool_:
        raise tw.UnsupportedError(f"torch traces bool ** {y} as {dtype}, but runs it as bool; write ** {int(y)}")
    return _power(converted(x, dtype), converted(y, dtype))


def _sign(x: tw.Tensor) -> Any:
    """torch gives 0 for NaN."""
    return x if x.dtype is tw.bool_ else to(x > 0, x.dtype) - to(x < 0, x.dtype)


def _round(x: tw.Tensor, decimals: int = 0) -> tw.Tensor:
    if not decimals:
        return tw.round(x)
    power = 10.0 ** abs(decimals)
    return tw.round(wide(x) * power) / power if decimals > 0 else tw.round(wide(x) / power) * power


def _where(condition: tw.Tensor, x: Any, y: Any, *, dtype: tw.DataType) -> Any:
    return tw.where(condition, as_tensor_of(x, dtype), as_tensor_of(y, dtype))


def _arange(*limits: Any, dtype: tw.DataType) -> tw.Tensor:
    if dtype.is_integer and any(isinstance(limit, float) and not limit.is_integer() for limit in limits):
        raise tw.UnsupportedError(f"a range of {dtype} by fractions; count in floats, then convert")
    return tw.arange(*limits, dtype=dtype)  # type: ignore[misc]


def _linspace(start: Any, end: Any, steps: Any, *, dtype: tw.DataType) -> tw.Tensor:
    """torch counts integers in float64, from both ends. In float32, some would be truncated to the one below."""
    if dtype.is_float:
        return tw.linspace(start, end, steps, dtype)
    if not all(isinstance(number, int | float) for number in (start, end, steps)):
        raise tw.UnsupportedError(f"a linspace of {dtype} needs constant arguments; use torch.arange")
    start, end = int(start), int(end)
    step, middle = (end - start) / max(steps - 1, 1), max(steps // 2, 1)
    values = [start + step * k if k < middle else end - step * (steps - 1 - k) for k in range(steps)]
    return tw.asarray(converted(values, dtype), dtype)


def _filled(value: Any) -> dict[str, Any]:
    return {
        "{}": lambda size, *, dtype: tw.full(size, value, dtype),
        "{}_like": lambda x, *, dtype: tw.full(x.shape, value, dtype),
        "new_{}": lambda _, size, *, dtype: tw.full(size, value, dtype),
    }


def _copy(x: tw.Tensor, source: tw.Tensor, non_blocking: bool = False) -> tw.Tensor:
    return tw.broadcast_to(source, x.shape)


def _empty(size: Sequence[Any], *_: Any, dtype: tw.DataType) -> tw.Tensor:
    return tw.zeros(size, dtype)


RULES = {
    **rules(Operands.PROMOTED, {name: getattr(tw, name) for name in _SAME_NAME.split()}),
    **rules(Operands.AS_GIVEN, {name: getattr(tw, name) for name in _PREDICATES.split()}),
    **rules(
        Operands.PROMOTED,
        {
            "add": _with_alpha(tw.add),
            "sub": _subtract,
            "rsub": lambda x, y, alpha=1: _subtract(y, x, alpha),
            "pow": _power,
            "square": lambda x: x * x,
            "fmod": _fmod,
            "lcm": lambda x, y: abs(x // tw.gcd(x, y) * y),
            "neg": tw.negative,
            "sign sgn": _sign,
            "max.other": tw.maximum,
            "min.other": tw.minimum,
            "clamp clip": tw.clip,
            "clamp_min": tw.maximum,
            "clamp_max": tw.minimum,
            "hardtanh": lambda x, low=-1, high=1: tw.clip(x, low, high),
            "relu": lambda x: tw.maximum(x, 0),
            "bitwise_and __and__": tw.bitwise_and,
            "bitwise_or __or__": tw.bitwise_or,
            "bitwise_xor __xor__": tw.bitwise_xor,
            "bitwise_not": tw.bitwise_invert,
            "__lshift__": tw.bitwise_left_shift,
            "__rshift__": tw.bitwise_right_shift,
        },
    ),
    **rules(Operands.PROMOTED, {"fma": lambda x, y, z: wide(x) * y + z}, "prims."),
    **rules(Operands.SCALED, {"mul": tw.multiply, "div true_divide": _divide, "floor_divide": tw.floor_divide}),
    **rules(Operands.CAST, {"round": _round}),
    **rules(
        Operands.COMPARED,
        {
            "eq": tw.equal,
            "ne": tw.not_equal,
            "lt": tw.less,
            "le": tw.less_equal,
            "gt": tw.greater,
            "ge": tw.greater_equal,
            "logical_and": tw.logical_and,
            "logical_or": tw.logical_or,
            "logical_xor": tw.logical_xor,
        },
    ),
    **rules(Operands.AS_GIVEN, {"to _to_copy type_as": first, "copy": _copy, "tril": tw.tril, "triu": tw.triu}),
    **rules(Operands.AS_GIVEN, {"convert_element_type copy_strided": first}, "prims."),
    **rules(
        Operands.WITH_DTYPE,
        {
            "where.self where.Scalar where.ScalarSelf where.ScalarOther": _where,
            "masked_fill": lambda x, mask, value, *, dtype: _where(mask, value, x, dtype=dtype),
            "pow.Tensor_Scalar": _power_by_number,
            "arange": _arange,
            "linspace.default": _linspace,
            "full": filled,
            "full_like fill": lambda x, value, *, dtype: filled(x.shape, value, dtype),
            "new_full": lambda _, size, value, *, dtype: filled(size, value, dtype),
            "scalar_tensor": lambda value, *, dtype: filled((), value, dtype),
            "empty_strided empty_permuted": _empty,
            **{
                form.format(name): function
                for name, value in (("zeros", 0), ("ones", 1), ("empty", 0))
                for form, function in _filled(value).items()
            },
        },
    ),
    **rules(
        Operands.WITH_DTYPE,
        {"iota": lambda length, *, start, step, dtype: tw.arange(length, dtype=dtype) * step + start},
        "prims.",
    ),
}
