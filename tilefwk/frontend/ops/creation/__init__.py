"""Tensors from nothing but a shape and some numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilefwk.dtypes import DataType, as_dtype, bool_, float32, int32, int64
from tilefwk.errors import DTypeError, ShapeError, TraceError
from tilefwk.frontend.ops import core
from tilefwk.frontend.ops.choosing import diagonal_offsets
from tilefwk.frontend.ops.core import (
    DEFAULT_DTYPES,
    Index,
    Number,
    Operand,
    ShapeLike,
    apply,
    as_dims,
    as_expr,
    as_tensor,
    dims,
    expand,
    from_expr,
    on_device,
    require,
    scalar_kind,
    simplify,
)
from tilefwk.frontend.ops.inspection import iinfo
from tilefwk.frontend.ops.primitives import convert, floor, select
from tilefwk.frontend.ops.promotion import common_dtype
from tilefwk.frontend.ops.views import reshape
from tilefwk.frontend.values import scalar
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Failure, with_axis
from tilefwk.ir.graph.ops import Empty, Iota
from tilefwk.symbolic import Expr, ceil_div, less_equal, maximum, product

__all__ = [
    "arange",
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "linspace",
    "meshgrid",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]


def _dtype_or(dtype: object, default: DataType) -> DataType:
    if scalar_kind(dtype):
        raise DTypeError(f"{dtype} is in the place of the dtype; give a shape as one list, as in tw.zeros([4, 64])")
    return default if dtype is None else as_dtype(dtype)


def asarray(x: Operand, /, dtype: object = None, *, device: object = None, copy: bool | None = None) -> Tensor:
    """A tensor of an array, nested lists or a number. It shares an array's memory unless it must convert."""
    return on_device(_tensor_of(x, None if dtype is None else as_dtype(dtype), copy), device)


def _tensor_of(x: Operand, asked: DataType | None, copy: bool | None) -> Tensor:
    if asked and isinstance(x, np.ndarray) and x.dtype == np.float64 and copy is not False:
        return core.from_elements(core.array_of(x, asked))
    source = as_tensor(x, asked)
    if asked in (None, source.dtype):
        return core.copy(source) if copy else source
    if copy is False:
        raise DTypeError(f"converting {source.dtype} to {asked} needs a copy, and copy is False")
    return convert(source, as_dtype(asked))


def empty(shape: ShapeLike, dtype: object = None, *, device: object = None) -> Tensor:
    """Elements that must be written before they are read."""
    return on_device(apply(Empty(_dtype_or(dtype, float32), as_dims(shape))), device)


def full(shape: ShapeLike, fill_value: Operand, dtype: object = None, *, device: object = None) -> Tensor:
    """One value everywhere."""
    if kind := scalar_kind(fill_value):
        return on_device(core.full(as_dims(shape), fill_value, _dtype_or(dtype, DEFAULT_DTYPES[kind])), device)
    return on_device(core.copy(expand(asarray(fill_value, dtype), as_dims(shape))), device)


def zeros(shape: ShapeLike, dtype: object = None, *, device: object = None) -> Tensor:
    """0 everywhere."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: ShapeLike, dtype: object = None, *, device: object = None) -> Tensor:
    """1 everywhere."""
    return full(shape, 1.0, dtype, device=device)


def empty_like(x: Operand, /, dtype: object = None, *, device: object = None) -> Tensor:
    """`empty`, with the shape and dtype of `x`."""
    like = as_tensor(x)
    return empty(dims(like), _dtype_or(dtype, like.dtype), device=device)


def full_like(x: Operand, /, fill_value: Operand, dtype: object = None, *, device: object = None) -> Tensor:
    """`full`, with the shape and dtype of `x`."""
    like = as_tensor(x)
    return full(dims(like), fill_value, _dtype_or(dtype, like.dtype), device=device)


def zeros_like(x: Operand, /, dtype: object = None, *, device: object = None) -> Tensor:
    """`zeros`, with the shape and dtype of `x`."""
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Operand, /, dtype: object = None, *, device: object = None) -> Tensor:
    """`ones`, with the shape and dtype of `x`."""
    return full_like(x, 1, dtype, device=device)


def positions(count: Expr) -> Tensor:
    """The int32 values from 0 up to `count`."""
    message = "{} positions are more than int32 can count; work on the axis in pieces"
    require(less_equal(count, 1 << 31), message, count, failure=Failure.CAPACITY)
    return apply(Iota(count))


def _progression(count: Expr, start: Any, step: Any, dtype: DataType) -> Tensor:
    values = convert(positions(count), dtype)
    if not (isinstance(step, int) and step == 1):
        values = values * step
    return values if isinstance(start, int) and start == 0 else values + start


def arange(
    start: Number, /, stop: Number | None = None, step: Number = 1, dtype: object = None, *, device: object = None
) -> Tensor:
    """The values of `range(start, stop, step)`. Floats are allowed too, if they are constants."""
    limits: tuple[Any, ...] = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (x if scalar_kind(x) is float else from_expr(as_expr(x)) for x in limits)
    target = _dtype_or(dtype, common_dtype((start, stop, step)))
    if target is bool_:
        raise DTypeError("arange cannot count in bool; compare its result instead")
    if not isinstance(step, int | float | np.floating):
        raise TraceError(f"the step of arange must be a constant, not {step}; write start + tw.arange(n) * step")
    if step == 0:
        raise ShapeError("the step of arange cannot be 0")
    if float in map(scalar_kind, (start, stop, step)):
        count = max(0, math.ceil((float(stop) - float(start)) / step))
        return on_device(convert(_progression(count, start, step, float32), target), device)
    return on_device(_integer_range(as_expr(start), as_expr(stop), as_expr(step), target), device)  # type: ignore[arg-type]


def _integer_range(start: Expr, stop: Expr, step: int, dtype: DataType) -> Tensor:
    span = simplify(stop - start if step > 0 else start - stop)
    count = simplify(ceil_div(simplify(maximum(0, span)), abs(step)))
    if count == 0:
        return zeros(0, dtype)
    last = start + (count - 1) * step if isinstance(count, int) else stop - (1 if step > 0 else -1)
    is_huge = any(isinstance(x, int) and x.bit_length() > 31 for x in (start, last, step))
    counter = int64 if is_huge or dtype in (DataType.uint32, int64) else int32
    limits = iinfo(counter if dtype.is_float else dtype)
    low, high = (start, last) if step > 0 else (last, start)
    message = f"arange reaches {{}}, which does not fit {limits.dtype}; pass a wider dtype"
    require(less_equal(int(limits.min), low), message, low, failure=Failure.CAPACITY)
    if limits.bits < 64 or isinstance(high, int):
        require(less_equal(high, int(limits.max)), message, high, failure=Failure.CAPACITY)
    return convert(_progression(count, from_expr(start), step, counter), dtype)


def linspace(
    start: Number, stop: Number, /, num: Index, dtype: object = None, *, device: object = None, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced values, computed in float32. Each half is counted from its own end, so both are exact."""
    (count,) = as_dims(num)
    gaps = scalar.maximum(from_expr(count) - int(endpoint), 1)
    step = (stop - start) / gaps
    index = convert(positions(count), float32)
    values = select(index * 2 < gaps, start + index * step, stop - (gaps - index) * step)
    target = _dtype_or(dtype, float32)
    return on_device(convert(floor(values) if target.is_integer else values, target), device)


def eye(
    n_rows: Index, n_cols: Index | None = None, /, k: Index = 0, dtype: object = None, *, device: object = None
) -> Tensor:
    """Ones on the `k`-th diagonal, and zeros elsewhere."""
    offsets = diagonal_offsets(*as_dims((n_rows, n_rows if n_cols is None else n_cols)))
    return on_device(convert(offsets == k, _dtype_or(dtype, float32)), device)


def meshgrid(*arrays: Operand, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector repeated over the grid of them all. With "xy" and not "ij", the first two axes are swapped."""
    if indexing not in ("xy", "ij"):
        raise ShapeError(f'indexing is "xy" or "ij", not {indexing!r}')
    vectors = [as_tensor(x) for x in arrays]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = tuple(product(dims(vectors[axis])) for axis in axes)
    lines = (reshape(x, with_axis((1,) * len(axes), axis, shape[axis])) for x, axis in zip(vectors, axes, strict=True))
    return tuple(core.copy(expand(line, shape)) for line in lines)
