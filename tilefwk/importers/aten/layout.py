"""Ops that only move elements. Most become index maps, which cost nothing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tilefwk as tw
from tilefwk.frontend.ops.core import dims, require
from tilefwk.importers.aten.rule import Operands, Rule, along, first, replaced, rules
from tilefwk.symbolic import not_equal

_TO_THE_END = 2**63 - 1


def _transpose(x: tw.Tensor, a: int = 0, b: int = -1) -> tw.Tensor:
    axes = list(range(x.ndim))
    if axes:
        axes[a], axes[b] = axes[b], axes[a]
    return tw.permute_dims(x, axes)


def _expand(x: tw.Tensor, size: Sequence[Any], implicit: bool = False) -> tw.Tensor:
    own = (*[1] * (len(size) - x.ndim), *x.shape)
    return tw.broadcast_to(x, [old if _is(new, -1) else new for old, new in zip(own, size, strict=True)])


def _is(size: Any, number: int) -> bool:
    return isinstance(size, int) and size == number


def _squeeze(x: tw.Tensor, dim: int | Sequence[int] | None = None) -> tw.Tensor:
    """Ranks are fixed, so a symbolic axis stays, and may not then be 1."""
    asked = range(x.ndim) if dim is None or not x.ndim else [dim] if isinstance(dim, int) else dim
    for axis in asked:
        if not isinstance(size := dims(x)[axis], int):
            require(not_equal(size, 1), f"squeeze would drop axis {axis}, which export kept; name the axes to drop")
    return tw.squeeze(x, [axis for axis in asked if _is(x.shape[axis], 1)])


def _flatten(x: tw.Tensor, start_dim: int = 0, end_dim: int = -1) -> tw.Tensor:
    start, stop = start_dim % max(x.ndim, 1), end_dim % max(x.ndim, 1) + 1
    return x.reshape((*x.shape[:start], x.shape[start:stop].numel(), *x.shape[stop:]))


def _unflatten(x: tw.Tensor, dim: int, sizes: Sequence[Any]) -> tw.Tensor:
    return x.reshape((*x.shape[: dim % x.ndim], *sizes, *x.shape[dim % x.ndim + 1 :]))


def _stretch(x: tw.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> tuple[Any, ...]:
    return along(x, dim, slice(start, None if _is(end, _TO_THE_END) else end, step))


def _split_with_sizes(x: tw.Tensor, sizes: Sequence[Any], dim: int = 0) -> list[tw.Tensor]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[_stretch(x, dim, start, stop)] for start, stop in edges]


def _split(x: tw.Tensor, size: Any, dim: int = 0, *, count: int) -> list[tw.Tensor]:
    return [x[_stretch(x, dim, k * size, (k + 1) * size)] for k in range(count)]


def _cat(tensors: Sequence[tw.Tensor], dim: int = 0) -> tw.Tensor:
    """torch lets a tensor of shape [0] stand for nothing beside tensors of any rank."""
    kept = [x for x in tensors if not (x.ndim == 1 and _is(x.shape[0], 0))] or tensors[:1]
    head, tail = kept[0], kept[-1]
    if len(kept) == 2 and dim in (-1, head.ndim - 1) and dims(head) == dims(tail) and isinstance(head.shape[-1], int):
        # Two halves, as in a rotary embedding. A select fuses with its readers, where two writes would not.
        both: tw.Tensor = tw.where(tw.arange(2)[:, None] == 0, head[..., None, :], tail[..., None, :])
        return _flatten(both, -2)
    return head if len(kept) == 1 else tw.concat(kept, dim)


def _pad(x: tw.Tensor, pad: Sequence[Any], value: Any = 0) -> tw.Tensor:
    """The widths come last axis first, and a negative one crops."""
    pairs = [*[(0, 0)] * (x.ndim - len(pad) // 2), *reversed(list(zip(pad[::2], pad[1::2], strict=True)))]
    kept = [slice(tw.maximum(-a, 0), n + tw.minimum(b, 0)) for (a, b), n in zip(pairs, x.shape, strict=True)]
    return tw.pad(x[tuple(kept)], [(tw.maximum(a, 0), tw.maximum(b, 0)) for a, b in pairs], constant_values=value)


def _diagonal(x: tw.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> tw.Tensor:
    square = tw.moveaxis(x, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    rows, cols = square.shape[-2:]
    if not isinstance(cols, int):
        raise tw.UnsupportedError("the diagonal of a matrix of dynamic width; index it with torch.arange")
    return _flatten(square, -2)[..., : tw.minimum(rows, cols) * (cols + 1) : cols + 1]


def _broadcast_in_dim(x: tw.Tensor, shape: Sequence[Any], axes: Sequence[int]) -> tw.Tensor:
    return tw.broadcast_to(tw.expand_dims(x, [axis for axis in range(len(shape)) if axis not in axes]), shape)


RULES: dict[str, Rule | None] = {
    **rules(
        Operands.AS_GIVEN,
        {
            "alias clone contiguous detach detach_ lift_fresh lift_fresh_copy": first,
            "view reshape _unsafe_view": tw.reshape,
            "view_as reshape_as": lambda x, other: x.reshape(other.shape),
            "flatten": _flatten,
            "unflatten": _unflatten,
            "permute": tw.permute_dims,
            "t transpose": _transpose,
            "expand": _expand,
            "expand_as": lambda x, other: tw.broadcast_to(x, other.shape),
            "unsqueeze": tw.expand_dims,
            "squeeze": _squeeze,
            "flip": lambda x, dims: tw.flip(x, axis=dims),
            "diagonal": _diagonal,
            "slice": lambda x, *where: x[_stretch(x, *where)],
            "select": lambda x, dim, index: x[along(x, dim, index)],
            "slice_scatter": lambda x, source, *where: replaced(x, _stretch(x, *where), source),
            "select_scatter": lambda x, source, dim, index: replaced(x, along(x, dim, index), source),
            "split_with_sizes": _split_with_sizes,
            "unbind": tw.unstack,
            "cat": _cat,
            "stack": tw.stack,
            "repeat": tw.tile,
            "roll": lambda x, shifts, dims=(): tw.roll(x, shifts, dims or None),
            "constant_pad_nd": _pad,
        },
    ),
    **rules(Operands.WITH_COUNT, {"split.Tensor": _split}),
    **rules(Operands.AS_GIVEN, {"broadcast_in_dim": _broadcast_in_dim}, "prims."),
    "aten.view.dtype": None,
}
