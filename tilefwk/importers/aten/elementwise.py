"""Elementwise ops, casts and the ops that make a tensor from numbers."""

from __future__ import annotations

import math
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


def _ldexp(x: tw.Tensor, exponent: tw.Tensor, *, dtype: tw.DataType) -> Any:
    """A float to a whole exponent is in range if the result is, so the power is taken in three parts."""
    if exponent.dtype.is_float or not x.dtype.is_float:
        return wide(x) * to(tw.exp2(exponent), dtype)
    whole = tw.clip(wide(exponent), -300, 300)
    third = tw.trunc(whole / 3)
    return wide(x) * tw.exp2(third) * tw.exp2(third) * tw.exp2(whole - 2 * third)


def _frexp(x: tw.Tensor) -> tuple[Any, Any]:
    is_small, is_ordinary = abs(x) < 1, tw.isfinite(x) & (x != 0)
    bits = tw.bitcast(tw.where(is_small, wide(x) * 2.0**32, wide(x)), tw.int32)  # So none is subnormal.
    shift = ((bits >> 23) & 255) - 126
    mantissa = tw.bitcast(bits - (shift << 23), tw.float32)
    return tw.where(is_ordinary, mantissa, x), tw.where(is_ordinary, tw.where(is_small, shift - 32, shift), 0)


def _where(condition: tw.Tensor, x: Any, y: Any, *, dtype: tw.DataType) -> Any:
    return tw.where(condition, as_tensor_of(x, dtype), as_tensor_of(y, dtype))


def _arange(*limits: Any, dtype: tw.DataType) -> tw.Tensor:
    if dtype.is_integer and any(isinstance(limit, float) and not limit.is_integer() for limit in limits):
        raise tw.UnsupportedError(f"a range of {dtype} by fractions; count in floats, then convert")
    return tw.arange(*limits, dtype=dtype)  # type: ignore[misc]


def _points(start: Any, end: Any, steps: Any, dtype: tw.DataType) -> list[float]:
    """torch counts integers in float64, from both ends. In float32, some would be truncated to the one below."""
    if not all(isinstance(number, int | float) for number in (start, end, steps)):
        raise tw.UnsupportedError(f"evenly spaced values of {dtype} need constant arguments; use torch.arange")
    start, end = int(start), int(end)
    step, middle = (end - start) / max(steps - 1, 1), max(steps // 2, 1)
    return [start + step * k if k < middle else end - step * (steps - 1 - k) for k in range(steps)]


def _linspace(start: Any, end: Any, steps: Any, *, dtype: tw.DataType) -> Any:
    if not dtype.is_float:
        return tw.asarray(converted(_points(start, end, steps, dtype), dtype), dtype)
    if not isinstance(start, tw.Tensor) and not isinstance(end, tw.Tensor):
        return tw.linspace(start, end, steps, dtype)
    start, end, k = as_tensor_of(start, tw.float32), as_tensor_of(end, tw.float32), tw.arange(steps)
    step = (end - start) / tw.maximum(steps - 1, 1)
    return tw.where(k < tw.maximum(steps // 2, 1), start + step * k, end - step * (steps - 1 - k))


def _logspace(start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: tw.DataType) -> Any:
    if dtype.is_float:
        return tw.pow(float(base), _linspace(start, end, steps, dtype=tw.float32))
    exponents = _points(start, end, steps, dtype)
    try:
        return tw.asarray(converted([math.pow(base, x) for x in exponents], dtype), dtype)
    except (ValueError, OverflowError):
        raise tw.DTypeError(f"some of these powers of {base} are not numbers that {dtype} holds") from None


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
            "angle": lambda x: tw.where(x != x, x, tw.where(x < 0, math.pi, 0.0)),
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
    **rules(Operands.AS_GIVEN, {"frexp": _frexp}),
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
            "linspace": _linspace,
            "logspace": _logspace,
            "ldexp": _ldexp,
            "full": filled,
            "full_like fill": lambda x, value, *, dtype: filled(x.shape, value, dtype),
            "new_full": lambda _, size, value, *, dtype: filled(size, value, dtype),
            "scalar_tensor": lambda value, *, dtype: filled((), value, dtype),
            "empty_strided empty_permuted": _empty,
            "new_empty_strided": lambda _, *arguments, dtype: _empty(*arguments, dtype=dtype),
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
