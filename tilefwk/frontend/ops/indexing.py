"""NumPy's indexing: slices and integers give views, integer tensors gather and scatter."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from tilefwk.dtypes import DataType, TileOpFormat, bool_, category, int32
from tilefwk.errors import BoundsError, DTypeError, ShapeError, TraceError, UnsupportedError
from tilefwk.frontend.methods import provide
from tilefwk.frontend.ops.core import (
    Operand,
    ShapeLike,
    apply,
    as_sizes,
    as_tensor,
    broadcast,
    copy,
    cut_to_match,
    dims,
    expand,
    full,
)
from tilefwk.frontend.ops.searching import masked
from tilefwk.frontend.ops.views import extent_from, moveaxis, view_of
from tilefwk.frontend.trace.guards import facts, proves, require, simplify
from tilefwk.frontend.trace.recorder import current
from tilefwk.frontend.values import storage
from tilefwk.frontend.values.declarations import FRESH_PREFIX, fresh_size
from tilefwk.frontend.values.scalar import Index, SymbolicScalar, as_expr, scalar_kind
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Dims, Failure
from tilefwk.ir.graph import ReadScalar
from tilefwk.ir.graph.ops import INDEX_OUT_OF_RANGE, Cast, Flip, Gather, Reshape, Scatter, Slice, Where
from tilefwk.nested import leaves
from tilefwk.symbolic import Expr, Symbol, ceil_div, less, less_equal, maximum, minimum, select, static_upper


def _by_sign(value: Expr, negative: Expr, otherwise: Expr) -> Expr:
    if proves(less_equal(0, value)):
        return otherwise
    return negative if proves(less(value, 0)) else select(less(value, 0), negative, otherwise)


def _position(index: Expr, size: Expr) -> Expr:
    """Where an integer index points. It is in range even if its guard fails."""
    if isinstance(index, int) and isinstance(size, int) and not -size <= index < size:
        raise BoundsError(INDEX_OUT_OF_RANGE.format(index, size))
    limits = (less(index, size), less_equal(-size, index))
    holds = [require(limit, INDEX_OUT_OF_RANGE, index, size, failure=Failure.BOUNDS) for limit in limits]
    position = _by_sign(index, index + size, index)
    return position if all(holds) else maximum(0, minimum(position, size - 1))


class _AxisSlice(NamedTuple):
    lowest: Expr
    extent: Expr
    step: int = 1  # Negative if it starts from the other end.


def _slice_axis(key: slice, size: Expr) -> _AxisSlice:
    start, stop, step = (None if part is None else as_expr(part) for part in (key.start, key.stop, key.step))
    step = 1 if step is None else step
    if not isinstance(step, int):
        raise TraceError(f"a slice's step must be a constant, not {step}; index with tw.arange(...) * step")
    if step == 0:
        raise ShapeError("a slice's step cannot be 0")
    if step < 0:
        high = size - 1 if start is None else _by_sign(start, start + size, minimum(start, size - 1))
        low = -1 if stop is None else _by_sign(stop, maximum(stop + size, -1), stop)
        count = ceil_div(extent_from(low, high), -step)
        return _AxisSlice(simplify(high + (count - 1) * step), count, step)
    start = 0 if start is None else start
    low = simplify(_by_sign(start, maximum(start + size, 0), start))
    high = size if stop is None else _by_sign(stop, stop + size, minimum(stop, size))
    extent = extent_from(low, high)
    # Whatever the signs turn out to be, x[s : s + 128] has at most 128 elements.
    limit = None if stop is None else static_upper(stop - start)
    if stop is not None and limit is not None and (facts().at_most(start, stop) or facts().at_most(0, stop)):
        extent = minimum(extent, max(limit, 0))
    return _AxisSlice(low, ceil_div(extent, step), step)


@dataclass
class _SplitKey:
    """A key, split into a view and the integer tensors that then index some of the view's axes."""

    view: Tensor
    indices: dict[int, Tensor] = field(default_factory=dict)  # By the view's axis.
    place: int = 0  # Where the indices' axes come in the result.
    is_element: bool = False


def _parts(key: Any) -> list[Any]:
    """The entries of a key: None, Ellipsis, slices, expressions and tensors."""
    parts: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if part is None or part is Ellipsis or isinstance(part, slice):
            parts.append(part)
        elif kind := scalar_kind(part):
            if kind is not int:
                raise DTypeError(f"an index must be an integer, not the {kind.__name__} {part!r}; divide with //")
            parts.append(as_expr(part))
        elif isinstance(part, list) and not part:
            parts.append(as_tensor(part, int32))
        elif (index := as_tensor(part)).dtype is bool_:
            raise UnsupportedError("a mask must be the only index; use tw.where(mask, a, b), or x[:, 0][mask]")
        elif index.dtype.is_float:
            raise DTypeError(f"an index must be an integer, not {index.dtype}; convert with astype")
        else:
            parts.append(index if index.ndim else as_expr(index))
    return parts


def _select(source: Tensor, key: Any) -> _SplitKey:
    parts = _parts(key)
    spare = source.ndim - sum(part is not None and part is not Ellipsis for part in parts)
    ellipses = sum(part is Ellipsis for part in parts)
    if spare < 0 or ellipses > 1:
        problem = "more than one ..." if spare >= 0 else f"{source.ndim - spare} indices"
        raise BoundsError(f"a tensor of shape {list(source.shape)} was given {problem}")
    axes: list[_AxisSlice] = []
    shape: list[Expr] = []
    indices = {}
    picks = []  # For each integer and integer tensor: its place in the key, and the axes of the view before it.
    for place, part in enumerate(parts if ellipses else [*parts, ...]):
        rest = dims(source)[len(axes) :]
        if part is None:
            shape.append(1)
        elif part is Ellipsis:
            axes += [_AxisSlice(0, size) for size in rest[:spare]]
            shape += rest[:spare]
        elif isinstance(part, slice):
            axes.append(_slice_axis(part, rest[0]))
            shape.append(axes[-1].extent)
        elif isinstance(part, Tensor):
            picks.append((place, len(shape)))
            indices[len(shape)] = part
            axes.append(_AxisSlice(0, rest[0]))
            shape.append(rest[0])
        else:
            picks.append((place, len(shape)))
            axes.append(_AxisSlice(_position(part, rest[0]), 1))
    starts, extents = tuple(axis.lowest for axis in axes), tuple(axis.extent for axis in axes)
    view = view_of(source, Slice(starts, extents, tuple(abs(axis.step) for axis in axes)))
    if flipped := tuple(place for place, axis in enumerate(axes) if axis.step < 0):
        view = view_of(view, Flip(flipped))
    if tuple(shape) != extents:
        view = view_of(view, Reshape(tuple(shape)))
    # As in NumPy, the indices' axes come first in the result unless the indices stand together in the key.
    adjacent = bool(picks) and picks[-1][0] - picks[0][0] == len(picks) - 1
    return _SplitKey(view, indices, picks[0][1] if adjacent else 0, is_element=not shape and not ellipses)


def _indexed_axes_first(selection: _SplitKey) -> tuple[Tensor, list[Tensor]]:
    front = moveaxis(selection.view, selection.indices, range(len(selection.indices)))
    return front, broadcast(*selection.indices.values())


@provide
def get_item(x: Tensor, key: Any) -> Tensor:
    if (mask := _sole_mask(key)) is not None:
        return masked(as_tensor(x), mask)
    selection = _select(as_tensor(x), key)
    if not selection.indices:
        return copy(selection.view) if selection.is_element else selection.view
    source, indices = _indexed_axes_first(selection)
    rank = indices[0].ndim
    return moveaxis(apply(Gather(), source, *indices), range(rank), range(selection.place, selection.place + rank))


def _fitted(value: Operand, dtype: DataType, shape: Dims) -> Tensor:
    """`value` as what is assigned to elements of this dtype and shape."""
    if scalar_kind(value):
        return full(shape, value, dtype)
    source = as_tensor(value, dtype)
    extra = source.ndim - len(shape)
    if extra > 0 and dims(source)[:extra] == (1,) * extra:
        source = view_of(source, Reshape(dims(source)[extra:]))
    return expand(source if source.dtype is dtype else apply(Cast(dtype), source), shape)


def _starts_with_bool(values: list[Any]) -> bool:
    return any(scalar_kind(leaf) is bool for _, leaf in islice(leaves(values), 1))


def _sole_mask(key: Any) -> Tensor | None:
    part = key[0] if isinstance(key, tuple) and len(key) == 1 else key
    is_array = hasattr(part, "__dlpack__") or (isinstance(part, list) and _starts_with_bool(part))
    return mask if is_array and (mask := as_tensor(part)).dtype is bool_ else None


def _set_where(target: Tensor, mask: Tensor, value: Operand) -> None:
    if as_tensor(value, target.dtype).ndim:
        raise UnsupportedError("x[mask] can be given only one number; write x[...] = tw.where(mask, values, x)")
    if mask.ndim > target.ndim or any(a == 1 != b for a, b in zip(dims(mask), dims(target), strict=False)):
        raise ShapeError(f"a mask of shape {list(mask.shape)} does not fit a tensor of shape {list(target.shape)}")
    chosen = expand(mask[(..., *[None] * (target.ndim - mask.ndim))], dims(target))
    storage.write(target._held, apply(Where(), chosen, _fitted(value, target.dtype, dims(target)), target)._held)


@provide
def set_item(x: Tensor, key: Any, value: Operand) -> None:
    whole = as_tensor(x)
    storage.check_writable(whole._held)
    if (mask := _sole_mask(key)) is not None:
        _set_where(whole, mask, value)
        return
    selection = _select(whole, key)
    if not selection.indices:
        part = cut_to_match(selection.view, as_tensor(value)) if isinstance(value, Tensor) else selection.view
        storage.write(part._held, _fitted(value, whole.dtype, dims(part))._held)
        return
    _scatter(selection, value, Scatter())


def scatter_into(x: Tensor, key: Any, value: Operand, op: Scatter) -> None:
    """`x[key] = value`, or whatever else `op` does there, for a key with an integer tensor that is not of rank 0."""
    storage.check_writable(x._held)
    _scatter(_select(x, key), value, op)


def _scatter(selection: _SplitKey, value: Operand, op: Scatter) -> None:
    target, indices = _indexed_axes_first(selection)
    picked, rest, place = dims(indices[0]), dims(target)[len(indices) :], selection.place
    values = _fitted(value, target.dtype, (*rest[:place], *picked, *rest[place:]))
    values = moveaxis(values, range(place, place + len(picked)), range(len(picked)))
    storage.scatter(op, target._held, values._held, [index._held for index in indices])


@provide
def store_result(target: Tensor, result: Tensor) -> None:
    """The second half of `target += ...`."""
    if category(result.dtype) > category(target.dtype):
        raise DTypeError(
            f"the result is {result.dtype}, which cannot be put back in {target.dtype}; "
            "make a new tensor, as in x = x / y for x /= y"
        )
    if result.ndim > target.ndim:
        raise ShapeError(f"the result has shape {list(result.shape)}, which does not fit {list(target.shape)}")
    target[...] = result


def _element(t: Operand, offsets: ShapeLike, verb: str) -> Tensor:
    tensor, key = as_tensor(t), as_sizes(offsets)
    if tensor.dtype.is_float:
        raise DTypeError(f"{verb}_tensor_data is for integers, not {tensor.dtype}; index the tensor: t[i, j]")
    if len(key) != tensor.ndim:
        raise ShapeError(f"the offsets {list(key)} must have one entry for each axis of {list(tensor.shape)}")
    if tensor.format is TileOpFormat.NZ:
        raise UnsupportedError(f"{verb}_tensor_data needs an ND tensor; convert with tw.to_nd")
    return view_of(tensor, Slice(tuple(map(_position, key, dims(tensor))), (1,) * len(key), (1,) * len(key)))


@provide
def get_tensor_data(t: Operand, offsets: ShapeLike) -> Index:
    """One element of an integer or bool tensor, as a scalar for sizes, indices and conditions."""
    element = _element(t, offsets, "get")._held
    limits = (0, 1) if element.dtype is bool_ else element.dtype.limits
    if (trace := current()) is None:
        if element.array is None and element.cell is None:
            return SymbolicScalar(Symbol(fresh_size().name.replace(FRESH_PREFIX, "element"), *limits))
        return int(element.elements().item())
    source, index = storage.locate(trace, element)
    trace.use(*index)
    if (source, index) not in trace.scope.elements:
        symbol = trace.scope.elements[source, index] = trace.symbol(f"{element.root.name or 'element'}_at", *limits)
        trace.scope.nodes.append(ReadScalar(symbol, source, index, trace.location()))
    return SymbolicScalar(trace.scope.elements[source, index])


def set_tensor_data(value: Index, offsets: ShapeLike, t: Operand) -> None:
    """Write a scalar to one element of an integer or bool tensor."""
    _element(t, offsets, "set")[...] = as_expr(value)
