"""Views: tensors on another's memory. A write through one changes the other, as in NumPy."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilefwk.errors import ShapeError
from tilefwk.frontend.hints import along_axis
from tilefwk.frontend.methods import provide
from tilefwk.frontend.ops import core
from tilefwk.frontend.ops.core import (
    Operand,
    ShapeLike,
    as_dims,
    as_sizes,
    as_tensor,
    dims,
    expand,
    normalize_axes,
    normalize_axis,
    placeholders,
)
from tilefwk.frontend.trace.guards import require, simplify
from tilefwk.frontend.values import storage
from tilefwk.frontend.values.edges import valid_reshape
from tilefwk.frontend.values.scalar import Index
from tilefwk.frontend.values.shape import Shape
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Dims, Failure
from tilefwk.ir.graph.ops import Broadcast, Flip, IndexMap, Permute, Reshape, Slice
from tilefwk.symbolic import Expr, equal, less, less_equal, maximum, minimum, product


def view_of(x: Tensor, op: IndexMap) -> Tensor:
    return Tensor.from_storage(storage.view(x._held, op))


@provide
def reshape(x: Operand, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, of which one size may be -1. A view wherever NumPy's is."""
    source = core.copy(x) if copy else as_tensor(x)
    uncut, count = as_sizes(shape), product(dims(source))
    asked = valid_reshape(storage.extents_of(source._held), uncut)
    if asked.count(-1) > 1:
        raise ShapeError(f"only one size of {list(asked)} can be -1")
    message = f"cannot reshape {placeholders(dims(source))} to {placeholders(asked)}: "
    values = (*dims(source), *asked)
    known = product(as_dims([size for size in asked if size != -1]))
    if -1 in asked:
        require(less(0, known), message + "-1 beside a size of 0 could be anything; give its value", *values)
    sizes = tuple(count // known if size == -1 else size for size in asked)
    fits = equal(count % known, 0) if -1 in asked else equal(count, known)
    wanted = "a multiple of {}" if -1 in asked else "{}"
    require(fits, message + f"there are {{}} elements, not {wanted}; slice or tw.pad it first", *values, count, known)
    result = view_of(source, Reshape(sizes))
    if asked != uncut:
        storage.with_uncut(result._held, uncut)
    if copy is False and result._held.base is None and 0 not in sizes:
        raise ShapeError(message.format(*values) + "its strides need a copy, and copy is False")
    return result


@provide
def permute_dims(x: Operand, /, axes: Iterable[int]) -> Tensor:
    """Axis `i` of the result is axis `axes[i]` of `x`."""
    source = as_tensor(x)
    return view_of(source, Permute(normalize_axes(axes, source.ndim)))


def moveaxis(x: Operand, source: int | Iterable[int], destination: int | Iterable[int], /) -> Tensor:
    """Move some axes, and keep the order of the others."""
    tensor = as_tensor(x)
    moved, places = normalize_axes(source, tensor.ndim), normalize_axes(destination, tensor.ndim)
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis got {len(moved)} axes to move and {len(places)} places for them")
    order = [axis for axis in range(tensor.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return permute_dims(tensor, order)


@provide
def matrix_transpose(x: Operand, /) -> Tensor:
    """Swap the last two axes."""
    source = as_tensor(x)
    if source.ndim < 2:
        raise ShapeError(f"a transpose needs a matrix, but the shape is {list(source.shape)}; add an axis: x[None]")
    return moveaxis(source, -1, -2)


def broadcast_to(x: Operand, /, shape: ShapeLike) -> Tensor:
    """`x` repeated along new leading axes and those of size 1. The view is read-only."""
    sizes = as_dims(shape)
    return view_of(expand(as_tensor(x), sizes), Broadcast(sizes))


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """`broadcast_to` of each, to the shape that they all broadcast to."""
    shape = core.broadcast_shapes(*(dims(as_tensor(x)) for x in arrays))
    return tuple(broadcast_to(x, shape) for x in arrays)


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape of an elementwise op on tensors of these shapes."""
    return Shape(core.broadcast_shapes(*map(as_dims, shapes)))


@along_axis
def flip(x: Operand, /, *, axis: int | Iterable[int] | None = None) -> Tensor:
    """Reverse the order along some axes, or along all."""
    source = as_tensor(x)
    return view_of(source, Flip(tuple(sorted(normalize_axes(axis, source.ndim)))))


@along_axis
def expand_dims(x: Operand, /, axis: int | Iterable[int] = 0) -> Tensor:
    """Add axes of size 1."""
    source = as_tensor(x)
    added = tuple(axis) if isinstance(axis, Iterable) else (axis,)
    sizes = list(dims(source))
    for place in sorted(normalize_axes(added, source.ndim + len(added))):
        sizes.insert(place, 1)
    return view_of(source, Reshape(tuple(sizes)))


@along_axis
def squeeze(x: Operand, /, axis: int | Iterable[int]) -> Tensor:
    """Drop axes of size 1."""
    source = as_tensor(x)
    dropped = normalize_axes(axis, source.ndim)
    for each in dropped:
        size = dims(source)[each]
        require(equal(size, 1), f"axis {each} has size {{}}, and only an axis of size 1 can be squeezed", size)
    return view_of(source, Reshape(tuple(size for each, size in enumerate(dims(source)) if each not in dropped)))


def extent_from(start: Expr, stop: Expr) -> Expr:
    """`max(0, stop - start)`, in the form whose static bound shows."""
    return simplify(maximum(0, simplify(stop - start)))


def _per_axis(what: str, sizes: ShapeLike, source: Tensor) -> Dims:
    found = as_sizes(sizes)
    if len(found) != source.ndim:
        raise ShapeError(f"{what} {list(found)} must have one entry for each axis of {list(source.shape)}")
    return found


def _window(source: Tensor, offsets: ShapeLike, shape: Dims) -> Slice:
    """As much of `shape` at `offsets` as lies inside `source`."""
    starts = []
    for offset in _per_axis("the offsets", offsets, source):
        holds = require(
            less_equal(0, offset), "an offset is {}, but cannot be negative", offset, failure=Failure.BOUNDS
        )
        starts.append(offset if holds else maximum(offset, 0))
    axes = zip(starts, shape, dims(source), strict=True)
    extents = tuple(extent_from(start, minimum(start + extent, size)) for start, extent, size in axes)
    return Slice(tuple(starts), extents, (1,) * source.ndim)


def view(t: Operand, shape: ShapeLike, offsets: ShapeLike, valid_shape: ShapeLike | None = None) -> Tensor:
    """A window of `shape` at `offsets`. Its valid part, which ops work on, ends where `t` or `valid_shape` does."""
    source = as_tensor(t)
    frame = as_dims(_per_axis("the shape", shape, source))
    limits = frame if valid_shape is None else _per_axis("the valid shape", valid_shape, source)
    window = _window(source, offsets, tuple(map(minimum, frame, limits)))
    return Tensor.from_storage(replace(storage.view(source._held, window), frame=frame))


def assemble(src: Operand, offsets: ShapeLike, dst: Operand) -> None:
    """Write the valid part of `src` into `dst` at `offsets`. What would lie past the end of `dst` is left out."""
    piece, target = as_tensor(src), as_tensor(dst)
    window = _window(target, offsets, _per_axis("the shape", dims(piece), target))
    view_of(target, window)[...] = view_of(piece, replace(window, starts=(0,) * piece.ndim))


def get_input_shape(t: Operand, axis: int | None = None) -> Shape | Index:
    """The shape of the tensor that `t` is a view of, or its size along one axis."""
    shape = (t if isinstance(t, Tensor) else as_tensor(t))._held.root.shape
    return shape if axis is None else shape[normalize_axis(axis, len(shape))]
