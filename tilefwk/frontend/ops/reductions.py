"""Reductions and running sums. Floats accumulate in float32, and bools and narrow integers in int32."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from tilefwk.dtypes import DataType, as_dtype, bool_, float32, int32, int64
from tilefwk.errors import DTypeError, ShapeError
from tilefwk.frontend.ops.choosing import where
from tilefwk.frontend.ops.core import (
    Number,
    Operand,
    apply,
    as_tensor,
    copy,
    dims,
    from_expr,
    full,
    normalize_axes,
    normalize_axis,
    require,
)
from tilefwk.frontend.ops.creation import positions
from tilefwk.frontend.ops.joining import flatten, pad
from tilefwk.frontend.ops.primitives import MAGNITUDE_BITS, convert, sqrt
from tilefwk.frontend.ops.views import reshape, squeeze
from tilefwk.frontend.values import scalar
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.graph.ops import Map, Reduce, Reduction, Scan
from tilefwk.symbolic import less, product

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "cumulative_sum",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]

Axes: TypeAlias = int | Iterable[int] | None


def _with_axes(x: Operand, axis: Axes) -> tuple[Tensor, tuple[int, ...]]:
    source = as_tensor(x)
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


def sum(x: Operand, /, axis: Axes = None, *, dtype: object = None, keepdims: bool = False) -> Tensor:
    """The sum, which is 0 for no elements."""
    return _total(Reduction.SUM, x, axis, dtype, keepdims)


def prod(x: Operand, /, axis: Axes = None, *, dtype: object = None, keepdims: bool = False) -> Tensor:
    """The product, which is 1 for no elements."""
    return _total(Reduction.PROD, x, axis, dtype, keepdims)


def count_nonzero(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not 0."""
    return sum(convert(as_tensor(x), bool_), axis, keepdims=keepdims)


def _average(x: Tensor, axes: tuple[int, ...], correction: Number = 0) -> Tensor:
    count = from_expr(product(dims(x)[axis] for axis in axes))
    divisor: Number = scalar.maximum(count - correction, 0)
    return _reduce(Reduction.SUM, x, axes) / divisor


def _variance(x: Tensor, axes: tuple[int, ...], correction: Number) -> Tensor:
    wide = convert(x, float32)
    deviation = wide - _average(wide, axes)  # The mean of squares less the squared mean would cancel.
    return _average(deviation * deviation, axes, correction)


def _statistic(result: Tensor, source: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return _shaped(convert(result, source.dtype) if source.dtype.is_float else result, axes, keepdims)


def mean(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean, which is NaN for no elements."""
    source, axes = _with_axes(x, axis)
    return _statistic(_average(convert(source, float32), axes), source, axes, keepdims)


def var(x: Operand, /, axis: Axes = None, *, correction: Number = 0, keepdims: bool = False) -> Tensor:
    """The variance, over a count less `correction`."""
    source, axes = _with_axes(x, axis)
    return _statistic(_variance(source, axes, correction), source, axes, keepdims)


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


def max(x: Operand, /, axis: Axes = None, *, keepdims: bool = False, initial: Number | None = None) -> Tensor:
    """The greatest element, or NaN if there is one. An empty axis raises, unless there is an `initial` element."""
    return _bound(Reduction.MAX, x, axis, keepdims, initial)


def min(x: Operand, /, axis: Axes = None, *, keepdims: bool = False, initial: Number | None = None) -> Tensor:
    """The least element, or NaN if there is one. An empty axis raises, unless there is an `initial` element."""
    return _bound(Reduction.MIN, x, axis, keepdims, initial)


def _position_of(kind: Reduction, x: Operand, axis: int | None, keepdims: bool) -> Tensor:
    source = as_tensor(x)
    if axis is None:
        return reshape(_position_of(kind, flatten(source), 0, False), (1,) * source.ndim if keepdims else ())
    axis = normalize_axis(axis, source.ndim)
    is_best = source == _extreme(kind, source, (axis,))
    if source.dtype.is_float:
        is_best = is_best | (source != source)
    index = reshape(positions(dims(source)[axis]), (dims(source)[axis], *[1] * (source.ndim - axis - 1)))
    return _shaped(_reduce(Reduction.MIN, where(is_best, index, MAGNITUDE_BITS), (axis,)), (axis,), keepdims)


def argmax(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int32 position of the first NaN, or else of the first greatest element."""
    return _position_of(Reduction.MAX, x, axis, keepdims)


def argmin(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int32 position of the first NaN, or else of the first least element."""
    return _position_of(Reduction.MIN, x, axis, keepdims)


def any(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not 0."""
    source, axes = _with_axes(x, axis)
    return _shaped(_reduce(Reduction.MAX, convert(source, bool_), axes), axes, keepdims)


def all(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is 0."""
    source, axes = _with_axes(x, axis)
    return _shaped(_reduce(Reduction.MIN, convert(source, bool_), axes), axes, keepdims)


def cumulative_sum(
    x: Operand, /, axis: int | None = None, *, dtype: object = None, include_initial: bool = False
) -> Tensor:
    """The running sum. `include_initial` puts a 0 in front."""
    source = as_tensor(x)
    if axis is None and source.ndim > 1:
        raise ShapeError(f"cumulative_sum needs an axis for a tensor of shape {list(source.shape)}")
    source = source if source.ndim else flatten(source)
    axis, target = normalize_axis(axis or 0, source.ndim), _total_dtype(source, dtype)
    counter = float32 if target.is_float else int64 if target is int64 else int32
    result = convert(apply(Scan(axis), convert(convert(source, target), counter)), target)
    return pad(result, [(int(each == axis), 0) for each in range(source.ndim)]) if include_initial else result
