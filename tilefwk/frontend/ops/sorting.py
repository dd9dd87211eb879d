"""Sorting. Every dtype maps to int32 keys in the same order, which is all that the Argsort primitive takes."""

from __future__ import annotations

from tilefwk.dtypes import float32, int32, int64, uint32
from tilefwk.frontend.hints import along_axis
from tilefwk.frontend.ops.core import Index, Operand, apply, as_dims, as_tensor, dims, normalize_axis, require
from tilefwk.frontend.ops.gathering import take_along_axis
from tilefwk.frontend.ops.primitives import MAGNITUDE_BITS, SIGN_BIT, bits_of, convert, select
from tilefwk.frontend.ops.views import moveaxis
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.graph.ops import Argsort
from tilefwk.symbolic import Expr, less_equal

__all__ = ["argsort", "sort", "topk"]


def _keys(x: Tensor) -> list[Tensor]:
    """One key for each 32 bits, the least significant first. NaN is greatest, and -0.0 equals 0.0."""
    if x.dtype.is_float:
        wide = convert(x, float32)
        bits = bits_of(wide)
        sign = bits >> 31
        return [select(wide == wide, ((bits & MAGNITUDE_BITS) ^ sign) - sign, MAGNITUDE_BITS)]
    low = convert(x, int32)
    if x.dtype is int64:
        return [low ^ SIGN_BIT, convert(x >> 32, int32)]
    return [low ^ SIGN_BIT if x.dtype is uint32 else low]


def _order(x: Tensor, axis: int, descending: bool, count: Expr | None = None) -> Tensor:
    """The first `count` positions in sorted order. The sort is stable, so a second pass refines the first."""
    lines = moveaxis(x, axis, -1)
    length = dims(lines)[-1]
    *minor, major = (~key if descending else key for key in _keys(lines))
    leading = Argsort(length if count is None else count)
    if not minor:
        return moveaxis(apply(leading, major), -1, axis)
    first = apply(Argsort(length), *minor)
    return moveaxis(take_along_axis(first, apply(leading, take_along_axis(major, first))), -1, axis)


@along_axis
def argsort(x: Operand, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The int32 positions that sort an axis. NaN counts as greatest, and equal elements always keep their order."""
    return _order(as_tensor(x), axis, descending)


@along_axis
def sort(x: Operand, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The elements in the order of `argsort`."""
    source = as_tensor(x)
    return take_along_axis(source, _order(source, axis, descending), axis)


@along_axis
def topk(x: Operand, k: Index, /, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` greatest or least elements along an axis, in order, and their int32 positions."""
    source, (count,) = as_tensor(x), as_dims(k)
    length = dims(source)[normalize_axis(axis, source.ndim)]
    require(less_equal(count, length), "topk cannot take {} of {} elements; use tw.minimum(k, n)", count, length)
    indices = _order(source, axis, largest, count)
    return take_along_axis(source, indices, axis), indices
