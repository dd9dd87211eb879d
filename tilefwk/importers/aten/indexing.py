"""Gathers and scatters, and finding the places that a mask picks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tilefwk as tw
from tilefwk.frontend.ops.core import as_expr, require
from tilefwk.frontend.ops.indexing import scatter_into
from tilefwk.importers.aten.promotion import converted
from tilefwk.importers.aten.rule import Operands, along, is_constant, replaced, rules
from tilefwk.ir.graph.ops import Scatter
from tilefwk.nn.common import to
from tilefwk.symbolic import equal, less_equal

_MASKS = (tw.bool_, tw.uint8)  # As an index, torch reads uint8 as bool.
_REDUCTIONS = {"add": "add", "sum": "add", "mean": "add", "multiply": "multiply", "prod": "multiply"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def _unwrapped(index: tw.Tensor, size: Any) -> Any:
    """Outside `x[...]`, torch refuses a negative index. Ours would count from the end, so it is put out of range."""
    return tw.where(index < 0, index - size, index)


def embedding(table: tw.Tensor, ids: tw.Tensor, *_: Any) -> tw.Tensor:
    return tw.take(table, _unwrapped(ids, table.shape[0]), 0)


def _index_select(x: tw.Tensor, dim: int, index: tw.Tensor) -> tw.Tensor:
    return tw.take(x, _unwrapped(index, x.shape[dim]).reshape(index.numel()), dim)


def _corner(x: tw.Tensor, dim: int, index: tw.Tensor) -> tuple[slice, ...]:
    """The part of `x` that an index reaches: off its axis, the index may be the smaller."""
    return tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(index.shape))


def _gather(x: tw.Tensor, dim: int, index: tw.Tensor, sparse_grad: bool = False) -> tw.Tensor:
    return tw.take_along_axis(x[_corner(x, dim, index)], _unwrapped(index, x.shape[dim]), dim)


def add_at(x: tw.Tensor, index: tw.Tensor, addends: Any, dim: int = 0) -> tw.Tensor:
    return _combined(x, index, addends, dim, "add")


def _combined(x: tw.Tensor, index: tw.Tensor, values: Any, dim: int, reduce: str | None) -> tw.Tensor:
    """The sum of bools is their `or`, and their product their `and`."""
    if x.dtype is not tw.bool_ or reduce is None:
        return tw.scatter(x, index, values, dim, reduce)
    return to(tw.scatter(to(x, tw.int32), index, converted(values, tw.int32), dim, reduce), tw.bool_)


def _reduced(x: tw.Tensor, index: tw.Tensor, values: Any, dim: int, reduce: str | None, include_self: bool) -> Any:
    """Without `include_self`, a place that is reached starts from any value of its own, or from the identity."""
    how = _REDUCTIONS[reduce] if reduce else None
    start = x if include_self else tw.scatter(x, index, {"add": False, "multiply": True}.get(how or "", values), dim)
    total = _combined(start, index, values, dim, how)
    if reduce != "mean":
        return total
    shape = [
        size if axis == dim % x.ndim or not is_constant(index.shape[axis], 1) else 1
        for axis, size in enumerate(x.shape)
    ]
    counts = tw.maximum(tw.scatter_add(tw.full(shape, int(include_self), tw.int32), index, 1, dim), 1)
    return to(total, tw.float32) / counts if x.dtype.is_float else total // counts


def _scatter(
    x: tw.Tensor, dim: int, index: tw.Tensor, source: Any, reduce: str | None = None, include_self: bool = True
) -> tw.Tensor:
    if isinstance(source, tw.Tensor):
        source = source[tuple(map(slice, index.shape))]
    corner, places = _corner(x, dim, index), _unwrapped(index, x.shape[dim])
    return replaced(x, corner, _reduced(x[corner], places, converted(source, x.dtype), dim, reduce, include_self))


def _index_reduce(
    x: tw.Tensor, dim: int, index: tw.Tensor, source: tw.Tensor, reduce: str, include_self: bool = True
) -> Any:
    shape = [index.numel() if axis == dim % x.ndim else 1 for axis in range(x.ndim)]
    return _reduced(x, _unwrapped(index, x.shape[dim]).reshape(shape), source, dim, reduce, include_self)


def _index_add(x: tw.Tensor, dim: int, index: tw.Tensor, source: tw.Tensor, alpha: Any = 1) -> Any:
    scaled = source if is_constant(alpha, 1) else to(source * converted(alpha, x.dtype), x.dtype)
    return _index_reduce(x, dim, index, scaled, "sum")


def _key(indices: Sequence[tw.Tensor | None]) -> Any:
    key = tuple(slice(None) if index is None else index for index in indices)
    return key[0] if len(key) == 1 else key


def _true_places(mask: tw.Tensor, size: Any) -> tw.Tensor:
    """The first `size` row-major positions at which it holds, and then -1. The others go to a place past the last."""
    chosen = to(mask, tw.bool_).reshape(mask.numel())
    ranks = tw.where(chosen, tw.minimum(tw.cumulative_sum(chosen) - 1, size), size)
    return tw.scatter(tw.full(size + 1, -1, tw.int32), ranks, tw.arange(mask.numel()))[:size]


def all_true_places(mask: tw.Tensor) -> tw.Tensor:
    """Their number is data, so a program may compute with them, but not return them."""
    return _true_places(mask, mask.numel())[: tw.count_nonzero(mask).item()]


def _unravelled(places: tw.Tensor, shape: tw.Shape) -> list[tw.Tensor]:
    return [places // step % size for step, size in zip(shape.strides(), shape, strict=True)]


def _as_rows(places: tw.Tensor, shape: tw.Shape) -> tw.Tensor:
    return tw.stack(_unravelled(places, shape), 1) if shape else tw.zeros((places.shape[0], 0), tw.int32)


def _nonzero_static(x: tw.Tensor, size: Any, fill_value: int = -1) -> Any:
    places = _true_places(x, size)
    return tw.where(places[:, None] < 0, fill_value, to(_as_rows(places, x.shape), tw.int64))


def _triangle_indices(part: Callable[..., tw.Tensor], rows: Any, columns: Any, offset: int = 0) -> tw.Tensor:
    if not (isinstance(rows, int) and isinstance(columns, int)):
        raise tw.UnsupportedError("its sizes must be constants; use a mask from torch.tril or torch.triu")
    below = sum(min(max(row + offset + (part is tw.tril), 0), columns) for row in range(rows))
    mask = part(tw.ones((rows, columns), tw.bool_), offset)
    return _as_rows(_true_places(mask, below if part is tw.tril else rows * columns - below), mask.shape).T


def _masked_select(x: tw.Tensor, mask: tw.Tensor) -> tw.Tensor:
    x, mask = tw.broadcast_arrays(x, mask)
    return tw.take(x, all_true_places(mask))


def _index(x: tw.Tensor, indices: Sequence[tw.Tensor | None]) -> tw.Tensor:
    """A mask stands for an index along each of its axes."""
    key: list[tw.Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in _MASKS:
            key += _unravelled(all_true_places(index), index.shape)
        else:
            key.append(index)
    return x[_key(key)]


def _index_put(x: tw.Tensor, indices: Sequence[Any], values: tw.Tensor, accumulate: bool = False) -> tw.Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if any(index.dtype in _MASKS for _, index in given):
        if len(given) > 1:
            raise tw.UnsupportedError("a mask beside another tensor index; join them in one mask, or use torch.where")
        return _put_where(x, *given[0], converted(values, x.dtype), accumulate)
    if not accumulate:
        return replaced(x, _key(indices), values)
    if all(index.ndim == 0 for _, index in given):
        return replaced(x, _key(indices), x[_key(indices)] + values)
    total = to(x, tw.float32 if x.dtype.is_float else tw.int32 if x.dtype is tw.bool_ else x.dtype).copy()
    scatter_into(total, _key(indices), converted(values, x.dtype), Scatter(accumulate=True))
    return to(total, x.dtype)


def _put_where(x: tw.Tensor, axis: int, mask: tw.Tensor, values: tw.Tensor, accumulate: bool) -> tw.Tensor:
    """A write through a mask that starts at `axis`. In `values`, one axis stands for all those of the mask."""
    after = x.shape[axis + mask.ndim :]
    rank = axis + 1 + len(after)
    values = values.reshape((*[1] * rank, *values.shape)[-rank:])
    chosen, count = to(mask, tw.bool_).reshape(mask.numel()), values.shape[axis]
    if not is_constant(count, 1):  # The nth place that is chosen takes the nth value.
        total = as_expr(tw.count_nonzero(chosen).item())
        require(
            equal(total, as_expr(count)), "the mask picks {} places, but there are {} values", total, as_expr(count)
        )
        if is_constant(count, 0):
            return x
        if not isinstance(count, int):  # It may be 0, and the places that are not chosen need a value to read.
            values = tw.pad(values, [(0, int(each == axis)) for each in range(rank)])
        values = tw.take(values, tw.maximum(tw.cumulative_sum(chosen) - 1, 0), axis)
    flat = x.reshape((*x.shape[:axis], mask.numel(), *after))
    chosen = chosen.reshape((mask.numel(), *[1] * len(after)))
    written: tw.Tensor = tw.where(chosen, flat + values if accumulate else values, flat)
    return written.reshape(x.shape)


def _masked_scatter(x: tw.Tensor, mask: tw.Tensor, source: tw.Tensor) -> Any:
    """The nth place that is chosen takes the nth value. Where the mask picks whole rows, they move as rows."""
    x, _ = tw.broadcast_arrays(x, mask)
    mask = tw.expand_dims(to(mask, tw.bool_), range(x.ndim - mask.ndim))
    rank = max((axis + 1 for axis, size in enumerate(mask.shape) if not is_constant(size, 1)), default=0)
    rows, width = x.shape[:rank].numel(), x.shape[rank:].numel()
    chosen = tw.broadcast_to(mask.reshape(mask.shape[:rank]), x.shape[:rank]).reshape(rows)
    total, count = as_expr(tw.count_nonzero(chosen).item() * width), as_expr(source.numel())
    require(less_equal(total, count), "the mask picks {} places, but there are {} values", total, count)
    if is_constant(count, 0) or is_constant(width, 0):
        return x
    whole = tw.maximum(source.numel() // width, 1)  # The places that are not chosen need a row to read.
    values = tw.pad(source.reshape(source.numel()), (0, tw.maximum(width - source.numel(), 0)))[: whole * width]
    taken = tw.take(values.reshape(whole, width), tw.maximum(tw.cumulative_sum(chosen) - 1, 0), 0)
    return tw.where(mask, taken.reshape(x.shape), x)


def _put(x: tw.Tensor, index: tw.Tensor, source: tw.Tensor, accumulate: bool = False) -> tw.Tensor:
    flat, places, values = (each.reshape(each.numel()) for each in (x, index, source))
    return _combined(flat, places, values, 0, "add" if accumulate else None).reshape(x.shape)


RULES = {
    **rules(
        Operands.AS_GIVEN,
        {
            "embedding": embedding,
            "masked_scatter": _masked_scatter,
            "put": _put,
            "masked_select": _masked_select,
            "nonzero": lambda x: _as_rows(all_true_places(x), x.shape),
            "nonzero_static": _nonzero_static,
            "tril_indices": partial(_triangle_indices, tw.tril),
            "triu_indices": partial(_triangle_indices, tw.triu),
            "index _unsafe_index": _index,
            "index_put _unsafe_index_put": _index_put,
        },
    ),
    **rules(
        Operands.AS_GIVEN,
        {
            "index_select": _index_select,
            "index_fill": lambda x, dim, index, value: replaced(x, along(x, dim, index), value),
            "gather": _gather,
            "scatter scatter_reduce": _scatter,
            "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, "add"),
            "index_add": _index_add,
            "index_reduce": _index_reduce,
        },
        has_axis=True,
    ),
}
