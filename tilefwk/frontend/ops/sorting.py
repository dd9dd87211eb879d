"""Sorting. The Sort primitive takes keys of 16 and 32 bits, so bytes are widened and an int64 is two keys."""

from __future__ import annotations

from collections.abc import Callable

from tilefwk.dtypes import float8_e8m0fnu, float16, float32, int32, int64, uint32
from tilefwk.frontend.hints import along_axis
from tilefwk.frontend.ops.core import Index, Operand, apply, as_dims, as_tensor, dims, normalize_axis, require
from tilefwk.frontend.ops.gathering import take_along_axis
from tilefwk.frontend.ops.primitives import convert
from tilefwk.frontend.ops.views import moveaxis
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.graph.ops import Sort
from tilefwk.symbolic import Expr, less_equal

__all__ = ["argsort", "sort", "topk"]


def _keys(x: Tensor) -> list[Tensor]:
    if x.dtype is int64:
        return [convert(x >> 32, int32), convert(x, uint32)]
    if x.dtype is float8_e8m0fnu:  # Its range is float32's.
        return [convert(x, float32)]
    return [convert(x, float16) if x.dtype.itemsize == 1 else x]


def _sorted(x: Tensor, axis: int, descending: bool, count: Expr | None = None) -> Callable[[int | None], Tensor]:
    """A function that gives one of the keys in order, or for None their positions."""
    keys = _keys(moveaxis(x, axis, -1))
    first = dims(keys[0])[-1] if count is None else count
    return lambda gives: moveaxis(apply(Sort(first, bool(descending), gives), *keys), -1, axis)


def _values(x: Tensor, axis: int, taken: Callable[[int | None], Tensor]) -> Tensor:
    if x.dtype.is_float and x.dtype.is_storage:  # Narrowing the keys again would lose the bits of a NaN.
        return take_along_axis(x, taken(None), axis=axis)
    leading = convert(taken(0), x.dtype)
    return leading << 32 | convert(taken(1), int64) if x.dtype is int64 else leading


@along_axis
def argsort(x: Operand, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The int32 positions that sort an axis. NaN counts as greatest, and equal elements always keep their order."""
    return _sorted(as_tensor(x), axis, descending)(None)


@along_axis
def sort(x: Operand, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The elements in the order of `argsort`."""
    source = as_tensor(x)
    return _values(source, axis, _sorted(source, axis, descending))


@along_axis
def topk(x: Operand, k: Index, /, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` greatest or least elements along an axis, in order, and their int32 positions."""
    source, (count,) = as_tensor(x), as_dims(k)
    length = dims(source)[normalize_axis(axis, source.ndim)]
    require(less_equal(count, length), "topk cannot take {} of {} elements; use tw.minimum(k, n)", count, length)
    taken = _sorted(source, axis, largest, count)
    return _values(source, axis, taken), taken(None)
