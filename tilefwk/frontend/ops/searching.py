"""Finding elements: by value, by a mask, or once each.

Most of these give a shape that depends on the data. They work on tensors that hold data, and a kernel refuses them.
"""

from __future__ import annotations

from typing import NamedTuple

from tilefwk.dtypes import bool_, int32, int64
from tilefwk.errors import BoundsError, DTypeError, ShapeError, UnsupportedError
from tilefwk.frontend.methods import provide
from tilefwk.frontend.ops import reductions
from tilefwk.frontend.ops.core import Operand, as_tensor, dims, expand, full
from tilefwk.frontend.ops.creation import positions
from tilefwk.frontend.ops.elementwise import equal, isnan, less, less_equal
from tilefwk.frontend.ops.gathering import scatter, scatter_add, take
from tilefwk.frontend.ops.joining import flatten, pad
from tilefwk.frontend.ops.primitives import convert
from tilefwk.frontend.ops.promotion import as_operands, common_dtype
from tilefwk.frontend.ops.sorting import argsort
from tilefwk.frontend.ops.views import reshape
from tilefwk.frontend.trace.recorder import current
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.symbolic import product

__all__ = ["isin", "nonzero", "searchsorted", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


def _against_each(queries: Operand) -> tuple[Operand, tuple[int, ...]]:
    """A column of the queries, to compare with a row of candidates, and their own shape. A number stays weak."""
    (given,) = as_operands(queries)
    return (flatten(given)[:, None], given.shape) if isinstance(given, Tensor) else (given, ())


def searchsorted(x1: Operand, x2: Operand, /, *, side: str = "left", sorter: Operand = None) -> Tensor:
    """The int32 places in the sorted vector `x1` at which each of `x2` would keep it sorted. NaN counts as greatest.

    It counts what precedes each value. A binary search would gather, which moves one element at a time.
    """
    if side not in ("left", "right"):
        raise ShapeError(f'side is "left" or "right", not {side!r}')
    table, (column, shape) = as_tensor(x1), _against_each(x2)
    if table.ndim != 1:
        raise ShapeError(f"searchsorted searches a vector, not a tensor of shape {list(table.shape)}")
    if sorter is not None:
        expand(as_tensor(sorter), dims(table))  # A count needs no order, but the sizes must still agree.
    precedes = less(table, column) if side == "left" else less_equal(table, column)
    if common_dtype([column]).is_float:
        is_nan = isnan(column)
        precedes = precedes | (is_nan & (table == table) if side == "left" else is_nan)
    return reshape(reductions.count_nonzero(precedes, -1), shape)


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`, or with `invert`, none."""
    (column, shape), (given,) = _against_each(x1), as_operands(x2)
    matches = equal(column, flatten(given) if isinstance(given, Tensor) else given)
    found = reshape(reductions.any(matches, -1) if matches.ndim else matches, shape)
    return ~found if invert else found


def _with_data(x: Operand, what: str, remedy: str) -> Tensor:
    source = as_tensor(x)
    if current() or source.data is None:
        raise UnsupportedError(f"{what} would give a shape that depends on the data; {remedy}")
    return source


def _true_places(mask: Tensor) -> Tensor:
    """The row-major positions at which a mask holds."""
    return argsort(flatten(mask), descending=True)[: reductions.count_nonzero(mask)]


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """For each axis, the int32 indices of the elements that are not 0, in row-major order."""
    source = _with_data(x, "nonzero", "use tw.where, or tw.argsort(x == 0), which puts them first")
    if not source.ndim:
        raise ShapeError("a tensor of rank 0 has no indices; add an axis: x[None]")
    places = _true_places(convert(source, bool_))
    return tuple(places // step % size for step, size in zip(source.shape.strides(), source.shape, strict=True))


def masked(x: Tensor, mask: Tensor) -> Tensor:
    """`x[mask]`, for a mask over the leading axes."""
    _with_data(mask, "indexing by a mask", "use tw.where(mask, a, b), or x[mask] = number")
    pairs = zip(dims(mask), dims(x), strict=False)
    if mask.ndim > x.ndim or any(size not in (wanted, 0) for size, wanted in pairs):
        raise BoundsError(f"a mask of shape {list(mask.shape)} does not fit a tensor of shape {list(x.shape)}")
    return take(reshape(x, (product(dims(x)[: mask.ndim]), *dims(x)[mask.ndim :])), _true_places(mask), axis=0)


@provide
def repeated_each(x: Tensor, repeats: Tensor, axis: int) -> Tensor:
    """`repeat`, with a count for each position along an axis."""
    counts = expand(_with_data(repeats, "a count for each element", "use tw.take"), (dims(x)[axis],))
    if not counts.dtype.is_integer:
        raise DTypeError(f"the counts must be integers, not {counts.dtype}; convert with astype")
    if (least := int(reductions.min(counts, initial=0))) < 0:
        raise ShapeError(f"a count is {least}, but cannot be negative")
    total = int(reductions.sum(counts, dtype=int64))
    steps = scatter_add(full((total + 1,), 0, int32), reductions.cumulative_sum(counts), 1)
    return take(x, reductions.cumulative_sum(steps)[:total], axis=axis)


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Operand, /) -> UniqueAll:
    """The distinct elements in order, where each first is, which each element is, and their counts. NaNs all differ."""
    source = _with_data(x, "finding the unique elements", "use tw.sort, and compare neighbours")
    order = argsort(flatten(source))
    ordered, (length,) = take(source, order), dims(order)
    is_first = pad(ordered[1:] != ordered[:-1], (1, 0), constant_values=True)[:length]
    starts = _true_places(is_first)
    inverse = scatter(positions(length), order, reductions.cumulative_sum(is_first) - 1)
    counts = reductions.diff(starts, append=length)
    return UniqueAll(take(ordered, starts), take(order, starts), reshape(inverse, dims(source)), counts)


def unique_counts(x: Operand, /) -> UniqueCounts:
    """Two parts of `unique_all`."""
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """Two parts of `unique_all`."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Operand, /) -> Tensor:
    """The distinct elements in order."""
    return unique_all(x).values
