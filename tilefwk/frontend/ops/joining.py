"""Ops that join, split, pad and repeat tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tilefwk.errors import ShapeError, TraceError, UnsupportedError
from tilefwk.frontend.hints import along_axis
from tilefwk.frontend.methods import PROVIDED
from tilefwk.frontend.ops.core import (
    Number,
    Operand,
    ShapeLike,
    apply,
    as_dims,
    as_sizes,
    as_tensor,
    copy,
    dims,
    expand,
    full,
    normalize_axes,
    normalize_axis,
    placeholders,
    require,
    scalar_kind,
)
from tilefwk.frontend.ops.primitives import convert
from tilefwk.frontend.ops.promotion import common_dtype
from tilefwk.frontend.ops.views import expand_dims, reshape, view_of
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Dims, with_axis
from tilefwk.ir.graph.ops import PADDED, Empty, Pad, Slice, Update
from tilefwk.symbolic import Expr, any_of, equal, less, maximum, minimum, product

__all__ = ["concat", "pad", "repeat", "roll", "stack", "tile", "unstack"]


def flatten(x: Tensor) -> Tensor:
    return reshape(x, (product(dims(x)),))


def _sliced(x: Tensor, axis: int, start: Expr, extent: Expr) -> Tensor:
    return view_of(x, Slice(with_axis((0,) * x.ndim, axis, start), with_axis(dims(x), axis, extent), (1,) * x.ndim))


def _pieces(arrays: Iterable[Operand], verb: str) -> list[Tensor]:
    pieces = [as_tensor(x) for x in arrays]
    if not pieces:
        raise ShapeError(f"{verb} needs at least one tensor")
    return pieces


def _require_alike(pieces: list[Tensor], verb: str, but: int | None = None) -> None:
    first = dims(pieces[0])
    for other in map(dims, pieces[1:]):
        rule = "the shapes must be equal" + ("" if but is None else f" except along axis {but}")
        message = f"cannot {verb} {placeholders(first)} and {placeholders(other)}: {rule}"
        if len(other) != len(first):
            raise ShapeError(message.format(*first, *other))
        for axis, (wanted, size) in enumerate(zip(first, other, strict=True)):
            if axis != but:
                require(equal(wanted, size), message, *first, *other)


@along_axis
def concat(arrays: Iterable[Operand], /, axis: int | None = 0) -> Tensor:
    """Join along an axis. With None, join the flattened tensors."""
    pieces = _pieces(arrays, "concat")
    if axis is None:
        pieces, axis = [flatten(x) for x in pieces], 0
    rank, dtype = pieces[0].ndim, common_dtype(pieces)
    axis = normalize_axis(axis, rank)
    _require_alike(pieces, "concat", but=axis)
    shape = with_axis(dims(pieces[0]), axis, sum(dims(x)[axis] for x in pieces))
    result = apply(Empty(dtype, shape))
    start: Expr = 0
    for piece in pieces:
        extent = dims(piece)[axis]
        fitted = expand(convert(piece, dtype), with_axis(shape, axis, extent))
        result = apply(Update(with_axis((0,) * rank, axis, start), (1,) * rank), result, fitted)
        start = start + extent
    return result


@along_axis
def stack(arrays: Iterable[Operand], /, axis: int = 0) -> Tensor:
    """Join along a new axis."""
    pieces = _pieces(arrays, "stack")
    _require_alike(pieces, "stack")
    return concat([expand_dims(x, axis) for x in pieces], axis)


@along_axis
def unstack(x: Operand, /, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along an axis of constant size."""
    source = as_tensor(x)
    axis = normalize_axis(axis, source.ndim)
    if not isinstance(count := dims(source)[axis], int):
        raise TraceError(f"cannot unstack an axis of {count} elements, known only at run time; index it in a tw.loop")
    return tuple(source[(*[slice(None)] * axis, index, ...)] for index in range(count))


def _margins(pad_width: Any, rank: int) -> list[Dims]:
    is_flat = scalar_kind(pad_width) or all(map(scalar_kind, pad_width))
    pairs = [as_dims(pair) for pair in ([pad_width] if is_flat else pad_width)]
    if rank and (len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs)):
        raise ShapeError(f"pad_width is a size, one (before, after) pair or {rank} of them, not {pad_width}")
    return [(pair[0], pair[-1]) for pair in (pairs * rank)[:rank]]


def pad(x: Operand, /, pad_width: Any, *, mode: str = "constant", constant_values: Number = 0) -> Tensor:
    """Surround with a constant, or with the nearest element if `mode` is "edge".

    `pad_width` is a size, a (before, after) pair, or a pair for each axis.
    """
    source = as_tensor(x)
    margins = _margins(pad_width, source.ndim)
    before, after = (tuple(pair[end] for pair in margins) for end in (0, 1))
    if mode == "edge":
        return _with_edges(source, before, after)
    if mode != "constant":
        raise UnsupportedError(f'pad has the modes "constant" and "edge", not {mode!r}; join slices with concat')
    if source.dtype in PADDED and isinstance(value := constant_values, int | float):
        if source.dtype.is_float:
            return apply(Pad(before, after, float(value)), source)
        if isinstance(value, int) and value.bit_length() < 8 * source.dtype.itemsize:
            return apply(Pad(before, after, int(value)), source)
    shape = tuple(map(sum, zip(before, dims(source), after, strict=True)))
    return apply(Update(before, (1,) * source.ndim), full(shape, constant_values, source.dtype), source)


def _with_edges(x: Tensor, before: Dims, after: Dims) -> Tensor:
    for axis, (size, *widths) in enumerate(zip(dims(x), before, after, strict=True)):
        message = f"axis {axis} is empty, so it has no edge to pad with; pad it with a constant"
        require(any_of(less(0, size), equal(sum(widths), 0)), message)
    if x.dtype in PADDED:
        return apply(Pad(before, after, None), x)
    for axis, (size, *widths) in enumerate(zip(dims(x), before, after, strict=True)):
        if widths != [0, 0]:
            edges = (_sliced(x, axis, start, minimum(1, size)) for start in (0, maximum(0, size - 1)))
            first, last = (_repeated(edge, axis, n, whole=True) for edge, n in zip(edges, widths, strict=True))
            shape = with_axis(dims(x), axis, size + sum(widths))
            x = reshape(concat([first, x, last], axis), shape)
    return copy(x)


@along_axis
def roll(x: Operand, /, shift: ShapeLike, axis: int | Iterable[int] | None = None) -> Tensor:
    """Move elements along axes; those that fall off one end come back at the other."""
    source = as_tensor(x)
    if axis is None:
        return reshape(roll(flatten(source), shift, 0), dims(source))
    axes, shifts = normalize_axes(axis, source.ndim), as_sizes(shift)
    if len(shifts) not in (1, len(axes)):
        raise ShapeError(f"roll got {len(shifts)} shifts for {len(axes)} axes; give one, or one for each")
    for each, amount in zip(axes, shifts * len(axes), strict=False):
        size = dims(source)[each]
        wrapped = amount % maximum(size, 1)
        pieces = [_sliced(source, each, size - wrapped, wrapped), _sliced(source, each, 0, size - wrapped)]
        source = concat(pieces, each)
    return source if axes else copy(source)


def _repeated(x: Tensor, axis: int, count: Expr, whole: bool) -> Tensor:
    """`count` copies along an axis, of the whole axis or of each element."""
    shape = dims(x)
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    size = shape[axis]
    before, after = (outer, size * inner) if whole else (outer * size, inner)
    copies = copy(expand(reshape(x, (before, 1, after)), (before, count, after)))
    return reshape(copies, with_axis(shape, axis, size * count))


def tile(x: Operand, repetitions: ShapeLike, /) -> Tensor:
    """Repeat the whole tensor along each axis. The counts line up with the last axes."""
    source, counts = as_tensor(x), as_dims(repetitions)
    result = source = reshape(source, (1,) * (len(counts) - source.ndim) + dims(source))
    for axis, count in enumerate(counts, source.ndim - len(counts)):
        if count != 1:
            result = _repeated(result, axis, count, whole=True)
    return copy(source) if result is source else result


@along_axis
def repeat(x: Operand, repeats: Operand, /, axis: int | None = None) -> Tensor:
    """Repeat each element along an axis, or of the flattened tensor. A kernel takes only one count for them all."""
    source = flatten(as_tensor(x)) if axis is None else as_tensor(x)
    axis = normalize_axis(axis or 0, source.ndim)
    if not scalar_kind(repeats) and dims(counts := as_tensor(repeats)) not in ((), (1,)):
        result: Tensor = PROVIDED["repeated_each"](source, counts, axis)
        return result
    (count,) = as_dims(repeats)
    return _repeated(source, axis, count, whole=False)
