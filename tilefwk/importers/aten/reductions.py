"""Reductions, and running sums and products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tilefwk as tw
from tilefwk.importers.aten.promotion import converted
from tilefwk.importers.aten.rule import Operands, along, rules
from tilefwk.nn.common import wide

Dim = int | Sequence[int] | None


def _axes(dim: Dim) -> Any:
    """No axes mean all of them."""
    return None if isinstance(dim, Sequence) and not dim else dim


def _over(reduce: Callable[..., tw.Tensor]) -> Callable[..., tw.Tensor]:
    return lambda x, dim=None, keepdim=False: reduce(x, _axes(dim), keepdims=keepdim)


def _summands(x: tw.Tensor, dtype: tw.DataType) -> Any:
    """Counts are taken in int32, which is far cheaper than torch's int64."""
    return converted(x, tw.int32 if x.dtype is tw.bool_ and dtype.is_integer else dtype)


def _sum(x: tw.Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: tw.DataType) -> tw.Tensor:
    return tw.sum(_summands(x, dtype), _axes(dim), keepdims=keepdim)


def _prod(x: tw.Tensor, dim: int | None = None, keepdim: bool = False) -> tw.Tensor:
    """torch multiplies all integers in int64, which no instruction reduces. A scan multiplies them elementwise."""
    if x.dtype is not tw.int64:
        return tw.prod(x, dim, keepdims=keepdim)
    lines, axis = (x.reshape(x.numel()), 0) if dim is None else (x, dim)
    running = tw.cumulative_prod(lines, axis, include_initial=True)
    return running[along(lines, axis, slice(-1, None) if keepdim else -1)]


def _of_truth(reduce: Callable[..., tw.Tensor]) -> Callable[..., tw.Tensor]:
    """To `any` and `all`, unlike the others, no axes mean none."""
    return lambda x, dim=None, keepdim=False: reduce(x, dim, keepdims=keepdim)


def _with_place(value: Callable[..., tw.Tensor], place: Callable[..., tw.Tensor]) -> Callable[..., Any]:
    return lambda *arguments: (_over(value)(*arguments), _over(place)(*arguments))


def _var(x: tw.Tensor, dim: Dim = None, *, correction: Any = None, keepdim: bool = False) -> tw.Tensor:
    return tw.var(wide(x), _axes(dim), correction=1 if correction is None else correction, keepdims=keepdim)


def _var_mean(x: tw.Tensor, dim: Dim = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return _var(x, dim, correction=correction, keepdim=keepdim), _over(tw.mean)(x, dim, keepdim)


def norm(x: tw.Tensor, order: float = 2, dim: Dim = None, keepdim: bool = False) -> Any:
    size = abs(wide(x))
    if math.isinf(order):
        return _over(partial(tw.max, initial=0) if order > 0 else tw.min)(size, dim, keepdim)
    if order == 0:
        return _over(tw.count_nonzero)(size, dim, keepdim)
    return _over(tw.sum)(size**order, dim, keepdim) ** (1 / order)


RULES = {
    **rules(
        Operands.WITH_DTYPE,
        {"sum": _sum, "cumsum": lambda x, dim, *, dtype: tw.cumulative_sum(_summands(x, dtype), dim)},
        has_axis=True,
    ),
    **rules(Operands.CAST, {"mean": _over(tw.mean), "prod": _prod, "cumprod": tw.cumulative_prod}, has_axis=True),
    **rules(
        Operands.AS_GIVEN,
        {
            "amax max.default": _over(tw.max),
            "amin min.default": _over(tw.min),
            "max.dim": _with_place(tw.max, tw.argmax),
            "min.dim": _with_place(tw.min, tw.argmin),
            "argmax": _over(tw.argmax),
            "argmin": _over(tw.argmin),
            "any": _of_truth(tw.any),
            "all": _of_truth(tw.all),
            "var.correction": _var,
            "var_mean.correction": _var_mean,
            "std.correction": lambda *arguments, **named: tw.sqrt(_var(*arguments, **named)),
            "linalg_vector_norm": norm,
        },
        has_axis=True,
    ),
}
