"""Ops that only move elements. Most become index maps, which cost nothing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tilefwk as tw
from tilefwk.frontend.ops.core import dims, require
from tilefwk.frozen import frozen
from tilefwk.importers.aten.indexing import add_at
from tilefwk.importers.aten.promotion import converted
from tilefwk.importers.aten.rule import Operands, along, first, is_constant, pad_widths, replaced, rules
from tilefwk.symbolic import not_equal

_TO_THE_END = 2**63 - 1


def _transpose(x: tw.Tensor, a: int = 0, b: int = -1) -> tw.Tensor:
    axes = list(range(x.ndim))
    if axes:
        axes[a], axes[b] = axes[b], axes[a]
    return tw.permute_dims(x, axes)


def _expand(x: tw.Tensor, size: Sequence[Any], implicit: bool = False) -> tw.Tensor:
    own = (*[1] * (len(size) - x.ndim), *x.shape)
    return tw.broadcast_to(x, [old if is_constant(new, -1) else new for old, new in zip(own, size, strict=True)])


def _squeeze(x: tw.Tensor, dim: int | Sequence[int] | None = None) -> tw.Tensor:
    """Ranks are fixed, so a symbolic axis stays, and may not then be 1."""
    asked = range(x.ndim) if dim is None or not x.ndim else [dim] if isinstance(dim, int) else dim
    for axis in asked:
        if not isinstance(size := dims(x)[axis], int):
            require(not_equal(size, 1), f"squeeze would drop axis {axis}, which export kept; name the axes to drop")
    return tw.squeeze(x, [axis for axis in asked if is_constant(x.shape[axis], 1)])


def _flatten(x: tw.Tensor, start_dim: int = 0, end_dim: int = -1) -> tw.Tensor:
    start, stop = start_dim % max(x.ndim, 1), end_dim % max(x.ndim, 1) + 1
    return x.reshape((*x.shape[:start], x.shape[start:stop].numel(), *x.shape[stop:]))


def _unflatten(x: tw.Tensor, dim: int, sizes: Sequence[Any]) -> tw.Tensor:
    return x.reshape((*x.shape[: dim % x.ndim], *sizes, *x.shape[dim % x.ndim + 1 :]))


def _slice_key(x: tw.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> tuple[Any, ...]:
    return along(x, dim, slice(start, None if is_constant(end, _TO_THE_END) else end, step))


def _split_with_sizes(x: tw.Tensor, sizes: Sequence[Any], dim: int = 0) -> list[tw.Tensor]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[_slice_key(x, dim, start, stop)] for start, stop in edges]


def _split(x: tw.Tensor, size: Any, dim: int = 0, *, count: int) -> list[tw.Tensor]:
    return [x[_slice_key(x, dim, k * size, (k + 1) * size)] for k in range(count)]


def _cat(tensors: Sequence[tw.Tensor], dim: int = 0) -> tw.Tensor:
    """torch lets a tensor of shape [0] stand for nothing beside tensors of any rank."""
    kept = [x for x in tensors if not (x.ndim == 1 and is_constant(x.shape[0], 0))] or tensors[:1]
    head, tail = kept[0], kept[-1]
    if len(kept) == 2 and dim in (-1, head.ndim - 1) and dims(head) == dims(tail) and isinstance(head.shape[-1], int):
        # Two halves, as in a rotary embedding. A select fuses with its readers, where two writes would not.
        both: tw.Tensor = tw.where(tw.arange(2)[:, None] == 0, head[..., None, :], tail[..., None, :])
        return _flatten(both, -2)
    return head if len(kept) == 1 else tw.concat(kept, dim)


def _stack(tensors: Sequence[tw.Tensor], dim: int = 0) -> tw.Tensor:
    head, tail = tensors[0], tensors[-1]
    if len(tensors) == 2 and dim in (-1, head.ndim) and dims(head) == dims(tail):  # Pairs fuse as halves do.
        pairs: tw.Tensor = tw.where(tw.arange(2) == 0, head[..., None], tail[..., None])
        return pairs
    return tw.stack(tensors, dim)


def _pad(x: tw.Tensor, pad: Sequence[Any], value: Any = 0) -> tw.Tensor:
    pairs = pad_widths(x, pad)
    kept = [slice(tw.maximum(-a, 0), n + tw.minimum(b, 0)) for (a, b), n in zip(pairs, x.shape, strict=True)]
    widths = [(tw.maximum(a, 0), tw.maximum(b, 0)) for a, b in pairs]
    return tw.pad(x[tuple(kept)], widths, constant_values=converted(value, x.dtype))


def _diagonal(x: tw.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> tw.Tensor:
    square = tw.moveaxis(x, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    rows, cols = square.shape[-2:]
    if not isinstance(cols, int):  # The step of a slice must be a constant.
        steps = tw.arange(tw.minimum(rows, cols))
        return square[..., steps, steps]
    return _flatten(square, -2)[..., : tw.minimum(rows, cols) * (cols + 1) : cols + 1]


def _diagonal_scatter(x: tw.Tensor, source: tw.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> tw.Tensor:
    steps, matrices = tw.arange(source.shape[-1]), tw.moveaxis(x, (dim1, dim2), (-2, -1))
    written = replaced(matrices, (..., steps + max(-offset, 0), steps + max(offset, 0)), source)
    return tw.moveaxis(written, (-2, -1), (dim1, dim2))


def _window_places(length: Any, size: Any, step: int) -> tw.Tensor:
    return tw.arange((length - size) // step + 1)[:, None] * step + tw.arange(size)


def _unfold(x: tw.Tensor, dim: int, size: Any, step: int) -> tw.Tensor:
    if not x.ndim:
        return x.reshape(1)[:size]
    return tw.moveaxis(tw.take(x, _window_places(x.shape[dim], size, step), dim), dim % x.ndim + 1, -1)


def unfold_scatter(x: tw.Tensor, windows: tw.Tensor, dim: int, size: Any, step: int) -> tw.Tensor:
    """`x` with `windows`, which do not overlap, where `unfold` would read them."""
    places = along(x, dim, _window_places(x.shape[dim], size, step))
    return replaced(x, places, tw.moveaxis(windows, -1, dim % x.ndim + 1))


def _unfold_backward(windows: tw.Tensor, shape: Sequence[Any], dim: int, size: Any, step: int) -> tw.Tensor:
    if not shape:
        return windows.reshape(())
    places = _window_places(shape[dim], size, step)
    addends = _flatten(tw.moveaxis(windows, (dim % len(shape), -1), (0, 1)), 0, 1)
    index = places.reshape((places.numel(), *[1] * (len(shape) - 1)))
    return tw.moveaxis(add_at(tw.zeros((shape[dim], *addends.shape[1:]), windows.dtype), index, addends), 0, dim)


@frozen
class StridedBase:
    """What a view by strides sees: all of the tensor that its operand is a view of, as torch would store it."""

    whole: tw.Tensor
    order: Sequence[int]  # Its axes, outermost first.
    offset: int | None  # Where the operand starts, if that is a constant.
    is_operand: bool

    def flat(self) -> tw.Tensor:
        return tw.permute_dims(self.whole, self.order).reshape(self.whole.numel())

    def shaped(self, flat: tw.Tensor) -> tw.Tensor:
        """The inverse of `flat`."""
        laid_out = flat.reshape([self.whole.shape[axis] for axis in self.order])
        return tw.moveaxis(laid_out, range(len(self.order)), self.order)

    def start(self, offset: Any = None) -> Any:
        if offset is None and self.offset is None:
            raise tw.UnsupportedError("where its operand starts depends on sizes; pass storage_offset, or a clone")
        return self.offset if offset is None else offset

    def places(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> tw.Tensor:
        places = tw.full((), self.start(offset), tw.int32)
        for size, stride in zip(shape, strides, strict=True):
            places = places[..., None] + tw.arange(size) * stride
        return places

    def require_operand(self) -> None:
        if not self.is_operand:
            raise tw.UnsupportedError("its operand is a view; apply it to the whole tensor, or to a clone")


def _as_strided(memory: StridedBase, shape: Sequence[Any], strides: Sequence[Any], offset: Any = None) -> tw.Tensor:
    """An axis that steps over whole runs of adjacent elements needs no index for each, so those move as rows."""
    flat, start = memory.flat(), memory.start(offset)
    rank, width = len(shape), 1
    while rank and isinstance(shape[rank - 1], int) and shape[rank - 1] and is_constant(strides[rank - 1], width):
        rank, width = rank - 1, width * shape[rank - 1]
    if not all(isinstance(step, int) and step % width == 0 for step in strides[:rank]):
        rank, width = len(shape), 1
    count = tw.maximum(flat.numel() - start, 0) // width
    places = memory.places(shape[:rank], [step // width for step in strides[:rank]], 0)
    return tw.take(flat[start : start + count * width].reshape(count, width), places, 0).reshape(shape)


def _as_strided_scatter(
    memory: StridedBase, source: tw.Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any = None
) -> tw.Tensor:
    memory.require_operand()
    return memory.shaped(replaced(memory.flat(), memory.places(shape, strides, offset), source))


def _stride(memory: StridedBase, dim: int) -> Any:
    memory.require_operand()
    inner = memory.order[memory.order.index(dim % len(memory.order)) + 1 :]
    return tw.Shape([memory.whole.shape[axis] for axis in inner]).numel()


def _view_as_dtype(x: tw.Tensor, *_: Any, dtype: tw.DataType) -> tw.Tensor:
    return tw.bitcast(x, tw.uint8 if dtype is tw.bool_ else dtype)


def _broadcast_in_dim(x: tw.Tensor, shape: Sequence[Any], axes: Sequence[int]) -> tw.Tensor:
    return tw.broadcast_to(tw.expand_dims(x, [axis for axis in range(len(shape)) if axis not in axes]), shape)


RULES = {
    **rules(
        Operands.AS_GIVEN,
        {
            "alias clone contiguous detach detach_ lift_fresh lift_fresh_copy": first,
            "view view_copy reshape _unsafe_view": tw.reshape,
            "view_as reshape_as": lambda x, other: x.reshape(other.shape),
            "flatten": _flatten,
            "unflatten": _unflatten,
            "permute permute_copy": tw.permute_dims,
            "t transpose": _transpose,
            "expand": _expand,
            "expand_as": lambda x, other: tw.broadcast_to(x, other.shape),
            "unsqueeze": tw.expand_dims,
            "squeeze": _squeeze,
            "diagonal": _diagonal,
            "diagonal_scatter": _diagonal_scatter,
            "unfold": _unfold,
            "unfold_backward": _unfold_backward,
            "slice": lambda x, *where: x[_slice_key(x, *where)],
            "select": lambda x, dim, index: x[along(x, dim, index)],
            "slice_scatter": lambda x, source, *where: replaced(x, _slice_key(x, *where), source),
            "select_scatter": lambda x, source, dim, index: replaced(x, along(x, dim, index), source),
            "split_with_sizes": _split_with_sizes,
            "unbind unbind_copy": tw.unstack,
            "repeat": tw.tile,
            "constant_pad_nd": _pad,
        },
    ),
    **rules(
        Operands.AS_GIVEN,
        {
            "flip": lambda x, dims: tw.flip(x, axis=dims),
            "roll": lambda x, shifts, dims=(): tw.roll(x, shifts, dims or None),
        },
        has_axis=True,
    ),
    **rules(Operands.CAST, {"cat": _cat, "stack": _stack}),
    **rules(Operands.AS_GIVEN, {"unfold_scatter": unfold_scatter}, ""),
    **rules(Operands.WITH_COUNT, {"split.Tensor": _split}),
    **rules(Operands.AS_GIVEN, {"broadcast_in_dim": _broadcast_in_dim}, "prims."),
    **rules(Operands.WITH_DTYPE, {"view.dtype view_copy.dtype": _view_as_dtype}),
    **rules(
        Operands.IN_MEMORY,
        {
            "as_strided as_strided_copy": _as_strided,
            "as_strided_scatter": _as_strided_scatter,
            "sym_stride.int": _stride,
            "sym_storage_offset": StridedBase.start,
        },
    ),
}
