"""Elementwise ops, casts and the ops that make a tensor from numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tilefwk as tw
from tilefwk.importers.aten.rule import Operands, first, rules
from tilefwk.nn.common import to

_SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh bitwise_left_shift bitwise_right_shift ceil copysign cos cosh erf exp "
    "expm1 floor floor_divide hypot log log10 log1p log2 logaddexp maximum minimum nextafter pow reciprocal remainder "
    "rsqrt sigmoid sin sinh sqrt square tan tanh trunc"
)
_PREDICATES = "isfinite isinf isnan logical_and logical_not logical_or logical_xor signbit"


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _is_bool(x: Any) -> bool:
    return isinstance(x, tw.Tensor) and x.dtype is tw.bool_


def _add(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x | y if _is_bool(x) else x + _scaled(y, alpha)


def _fmod(x: tw.Tensor, y: Any) -> Any:
    size = tw.remainder(abs(x), abs(y))
    return tw.where(x < 0, -size, size)


def _divide(x: tw.Tensor, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return tw.floor_divide(x, y)
    if rounding_mode == "trunc":
        return tw.trunc(x / y) if x.dtype.is_float else tw.floor_divide(x - _fmod(x, y), y)
    return tw.divide(x, y)


def _sign(x: tw.Tensor) -> Any:
    """torch gives 0 for NaN."""
    return to(x > 0, x.dtype) - to(x < 0, x.dtype)


def _where(condition: tw.Tensor, x: Any, y: Any, *, dtype: tw.DataType) -> Any:
    return tw.where(condition, *(to(v, dtype) if isinstance(v, tw.Tensor) else tw.full((), v, dtype) for v in (x, y)))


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
            "add": _add,
            "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
            "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
            "mul": lambda x, y: x & y if _is_bool(x) else x * y,
            "div true_divide": _divide,
            "fmod": _fmod,
            "neg": tw.negative,
            "sign sgn": _sign,
            "round.default": tw.round,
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
    **rules(
        Operands.COMPARED,
        {
            "eq": tw.equal,
            "ne": tw.not_equal,
            "lt": tw.less,
            "le": tw.less_equal,
            "gt": tw.greater,
            "ge": tw.greater_equal,
        },
    ),
    **rules(Operands.AS_GIVEN, {"to _to_copy type_as": first, "copy": _copy, "tril": tw.tril, "triu": tw.triu}),
    **rules(Operands.AS_GIVEN, {"convert_element_type": first}, "prims."),
    **rules(
        Operands.WITH_DTYPE,
        {
            "where.self where.Scalar where.ScalarSelf where.ScalarOther": _where,
            "masked_fill": lambda x, mask, value, *, dtype: _where(mask, value, x, dtype=dtype),
            "arange": tw.arange,
            "full": tw.full,
            "full_like fill": lambda x, value, *, dtype: tw.full(x.shape, value, dtype),
            "new_full": lambda _, size, value, *, dtype: tw.full(size, value, dtype),
            "scalar_tensor": lambda value, *, dtype: tw.full((), value, dtype),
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
