"""Reductions, scans and differences. Floats accumulate in float32, and bools and narrow integers in int32."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TypeAlias

from tilefwk.dtypes import DataType, as_dtype, bfloat16, bool_, float32, int32, int64, uint32
from tilefwk.errors import DTypeError, ShapeError
from tilefwk.frontend.hints import along_axis
from tilefwk.frontend.ops.choosing import where
from tilefwk.frontend.ops.core import (
    Number,
    Operand,
    apply,
    as_tensor,
    as_widened,
    copy,
    dims,
    expand,
    from_expr,
    full,
    normalize_axes,
    normalize_axis,
    require,
)
from tilefwk.frontend.ops.creation import positions
from tilefwk.frontend.ops.joining import concat, flatten, pad
from tilefwk.frontend.ops.primitives import SIGN_BIT, bits_of, convert, from_bits, sqrt
from tilefwk.frontend.ops.promotion import as_operands, common_dtype
from tilefwk.frontend.ops.views import reshape, squeeze
from tilefwk.frontend.values import scalar
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Failure, with_axis
from tilefwk.ir.graph.ops import Map, Reduce, Reduction, Scan
from tilefwk.numerics import INFINITY_BITS, LEAST_NORMAL_BITS
from tilefwk.symbolic import less, less_equal, product

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "cumulative_max",
    "cumulative_min",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]

Axes: TypeAlias = int | Iterable[int] | None

_EXTREMES = Reduction.MAX, Reduction.MIN


def _with_axes(x: Operand, axis: Axes) -> tuple[Tensor, tuple[int, ...]]:
    source = as_widened(x)
    return source, tuple(sorted(normalize_axes(axis, source.ndim)))


def _reduce(kind: Reduction, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return apply(Reduce(kind, axes), x) if axes else copy(x)


def _shaped(result: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return result if keepdims or not axes else squeeze(result, axes)


def _total_dtype(x: Tensor, asked: object) -> DataType:
    if asked is None:
        return x.dtype if x.dtype.is_float or x.dtype.itemsize >= int32.itemsize else int32
    if (dtype := as_dtype(asked)) is bool_:
        raise DTypeError("a sum or a product cannot be a bool; use tw.any or tw.all")
    return dtype


def _total(kind: Reduction, x: Operand, axis: Axes, dtype: object, keepdims: bool) -> Tensor:
    source, axes = _with_axes(x, axis)
    return _shaped(_reduce(kind, convert(source, _total_dtype(source, dtype)), axes), axes, keepdims)


@along_axis
def sum(x: Operand, /, axis: Axes = None, *, dtype: object = None, keepdims: bool = False) -> Tensor:
    """The sum, which is 0 for no elements."""
    return _total(Reduction.SUM, x, axis, dtype, keepdims)


@along_axis
def prod(x: Operand, /, axis: Axes = None, *, dtype: object = None, keepdims: bool = False) -> Tensor:
    """The product, which is 1 for no elements."""
    return _total(Reduction.PROD, x, axis, dtype, keepdims)


@along_axis
def count_nonzero(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not 0."""
    return sum(convert(as_tensor(x), bool_), axis, keepdims=keepdims)


def _per_element(total: Tensor, x: Tensor, axes: tuple[int, ...], correction: Number = 0) -> Tensor:
    count = from_expr(product(dims(x)[axis] for axis in axes))
    divisor: Number = scalar.maximum(count - correction, 0)
    return total / divisor


def _average(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return _per_element(_reduce(Reduction.SUM, x, axes), x, axes)


def _variance(x: Tensor, axes: tuple[int, ...], correction: Number) -> Tensor:
    wide = convert(x, float32)
    deviation = wide - _average(wide, axes)  # The mean of squares less the squared mean would cancel.
    squares = _reduce(Reduction.SUM, deviation * deviation, axes)
    if x.dtype is bfloat16 or x.dtype.itemsize > 2:
        # The mean of equal elements can be off in its last place, and from 1e26 on the square of that overflows.
        highest, lowest = (_reduce(kind, wide, axes) for kind in _EXTREMES)
        squares = where(highest - lowest == 0, 0.0, squares)
    return _per_element(squares, x, axes, correction)


def _statistic(result: Tensor, source: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return _shaped(convert(result, source.dtype) if source.dtype.is_float else result, axes, keepdims)


@along_axis
def mean(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean, which is NaN for no elements."""
    source, axes = _with_axes(x, axis)
    return _statistic(_average(convert(source, float32), axes), source, axes, keepdims)


@along_axis
def var(x: Operand, /, axis: Axes = None, *, correction: Number = 0, keepdims: bool = False) -> Tensor:
    """The variance, over a count less `correction`."""
    source, axes = _with_axes(x, axis)
    return _statistic(_variance(source, axes, correction), source, axes, keepdims)


@along_axis
def std(x: Operand, /, axis: Axes = None, *, correction: Number = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    source, axes = _with_axes(x, axis)
    return _statistic(sqrt(_variance(source, axes, correction)), source, axes, keepdims)


def _extreme(kind: Reduction, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    for axis in axes:
        message = f"axis {axis} has {{}} elements, so it has no {kind.value}; test for an empty axis first"
        require(less(0, dims(x)[axis]), message, dims(x)[axis])
    return _reduce(kind, x, axes)


def _bound(kind: Reduction, x: Operand, axis: Axes, keepdims: bool, initial: Number | None) -> Tensor:
    source, axes = _with_axes(x, axis)
    if initial is None:
        return _shaped(_extreme(kind, source, axes), axes, keepdims)
    result = _reduce(kind, source, axes)
    if not (isinstance(initial, int | float) and initial == kind.identity(source.dtype)):
        result = apply(Map(kind.value), result, full(dims(result), initial, source.dtype))
    return _shaped(result, axes, keepdims)


@along_axis
def max(x: Operand, /, axis: Axes = None, *, keepdims: bool = False, initial: Number | None = None) -> Tensor:
    """The greatest element, or NaN if there is one. An empty axis raises, unless there is an `initial` element."""
    return _bound(Reduction.MAX, x, axis, keepdims, initial)


@along_axis
def min(x: Operand, /, axis: Axes = None, *, keepdims: bool = False, initial: Number | None = None) -> Tensor:
    """The least element, or NaN if there is one. An empty axis raises, unless there is an `initial` element."""
    return _bound(Reduction.MIN, x, axis, keepdims, initial)


def _position_of(kind: Reduction, x: Operand, axis: int | None, keepdims: bool) -> Tensor:
    source = as_widened(x)
    if axis is None:
        return reshape(_position_of(kind, flatten(source), 0, False), (1,) * source.ndim if keepdims else ())
    axis = normalize_axis(axis, source.ndim)
    is_best = source == _extreme(kind, source, (axis,))
    if source.dtype.is_float:
        is_best = is_best | (source != source)
    # Floats reduce faster than integers, and normal ones are in the order of their bits.
    length, message = dims(source)[axis], "{} positions are too many to search; work on the axis in pieces"
    require(less_equal(length, INFINITY_BITS - LEAST_NORMAL_BITS), message, length, failure=Failure.CAPACITY)
    index = reshape(from_bits(positions(length) + LEAST_NORMAL_BITS), (length, *[1] * (source.ndim - axis - 1)))
    first = bits_of(_reduce(Reduction.MIN, where(is_best, index, math.inf), (axis,))) - LEAST_NORMAL_BITS
    return _shaped(first, (axis,), keepdims)


@along_axis
def argmax(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int32 position of the first NaN, or else of the first greatest element."""
    return _position_of(Reduction.MAX, x, axis, keepdims)


@along_axis
def argmin(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int32 position of the first NaN, or else of the first least element."""
    return _position_of(Reduction.MIN, x, axis, keepdims)


@along_axis
def any(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not 0."""
    source, axes = _with_axes(x, axis)
    return _shaped(_reduce(Reduction.MAX, convert(source, bool_), axes), axes, keepdims)


@along_axis
def all(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is 0."""
    source, axes = _with_axes(x, axis)
    return _shaped(_reduce(Reduction.MIN, convert(source, bool_), axes), axes, keepdims)


def _running(kind: Reduction, x: Operand, axis: int | None, dtype: object, include_initial: bool) -> Tensor:
    source = as_widened(x)
    if axis is None and source.ndim > 1:
        raise ShapeError(f"cumulative_{kind.name.lower()} needs an axis for a tensor of shape {list(source.shape)}")
    source = source if source.ndim else flatten(source)
    along = normalize_axis(axis or 0, source.ndim)
    target = source.dtype if kind in _EXTREMES else _total_dtype(source, dtype)
    result = _scan(kind, convert(source, target), along)
    margins = [(int(each == along), 0) for each in range(source.ndim)]
    return pad(result, margins, constant_values=kind.identity(target)) if include_initial else result


def _scan(kind: Reduction, x: Tensor, axis: int) -> Tensor:
    if x.dtype.is_float or x.dtype is int64:
        return apply(Scan(axis, kind), x)
    if x.dtype is uint32 and kind in _EXTREMES:  # With the sign bit flipped, int32 has the same order.
        return convert(_scan(kind, convert(x, int32) ^ SIGN_BIT, axis) ^ SIGN_BIT, uint32)
    return convert(apply(Scan(axis, kind), convert(x, int32)), x.dtype)


@along_axis
def cumulative_sum(
    x: Operand, /, axis: int | None = None, *, dtype: object = None, include_initial: bool = False
) -> Tensor:
    """The running sum. `include_initial` puts a 0 in front."""
    return _running(Reduction.SUM, x, axis, dtype, include_initial)


@along_axis
def cumulative_prod(
    x: Operand, /, axis: int | None = None, *, dtype: object = None, include_initial: bool = False
) -> Tensor:
    """The running product. `include_initial` puts a 1 in front."""
    return _running(Reduction.PROD, x, axis, dtype, include_initial)


@along_axis
def cumulative_max(x: Operand, /, axis: int | None = None) -> Tensor:
    """The greatest element so far, which is NaN from the first NaN on."""
    return _running(Reduction.MAX, x, axis, None, False)


@along_axis
def cumulative_min(x: Operand, /, axis: int | None = None) -> Tensor:
    """The least element so far, which is NaN from the first NaN on."""
    return _running(Reduction.MIN, x, axis, None, False)


@along_axis
def diff(x: Operand, /, *, axis: int = -1, n: int = 1, prepend: Operand = None, append: Operand = None) -> Tensor:
    """Each element less the one before it, `n` times over. The two ends are joined on first, and may be numbers."""
    source = as_widened(x)
    axis = normalize_axis(axis, source.ndim)
    if operator.index(n) < 0:
        raise ShapeError(f"diff cannot be taken {n} times")
    if n and (prepend is not None or append is not None):
        parts = as_operands(*(part for part in (prepend, source, append) if part is not None))
        tensors = [as_tensor(part, common_dtype(parts)) for part in parts]
        source = concat(
            [each if each.ndim else expand(each, with_axis(dims(source), axis, 1)) for each in tensors], axis
        )
    for _ in range(n):
        later, earlier = (source[(*[slice(None)] * axis, part)] for part in (slice(1, None), slice(-1)))
        source = later != earlier if source.dtype is bool_ else later - earlier
    return source if n else copy(source)
