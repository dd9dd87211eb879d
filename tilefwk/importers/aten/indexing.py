"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tilefwk as tw
from tilefwk.importers.aten.rule import Operands, replaced, rules


def _unwrapped(index: tw.Tensor, size: Any) -> Any:
    """Outside `x[...]`, torch refuses a negative index. Ours would count from the end, so it is put out of range."""
    return tw.where(index < 0, index - size, index)


def _index_select(x: tw.Tensor, dim: int, index: tw.Tensor) -> tw.Tensor:
    return tw.take(x, _unwrapped(index, x.shape[dim]).reshape(index.numel()), dim)


def _corner(x: tw.Tensor, dim: int, index: tw.Tensor) -> tuple[slice, ...]:
    """The part of `x` that an index reaches: off its axis, the index may be the smaller."""
    return tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(index.shape))


def _gather(x: tw.Tensor, dim: int, index: tw.Tensor, sparse_grad: bool = False) -> tw.Tensor:
    return tw.take_along_axis(x[_corner(x, dim, index)], _unwrapped(index, x.shape[dim]), dim)


def _scatter(x: tw.Tensor, dim: int, index: tw.Tensor, source: Any, reduce: str | None = None) -> tw.Tensor:
    if reduce not in (None, "add"):
        raise tw.UnsupportedError(f"a scatter can replace or add, but not {reduce}")
    if isinstance(source, tw.Tensor):
        source = source[tuple(map(slice, index.shape))]
    corner, scatter = _corner(x, dim, index), tw.scatter_add if reduce else tw.scatter
    return replaced(x, corner, scatter(x[corner], _unwrapped(index, x.shape[dim]), source, dim))


def _scatter_reduce(
    x: tw.Tensor, dim: int, index: tw.Tensor, source: Any, reduce: str, include_self: bool = True
) -> Any:
    start = x if include_self else _scatter(x, dim, index, 0)
    return _scatter(start, dim, index, source, "add" if reduce == "sum" else reduce)


def _key(indices: Sequence[tw.Tensor | None]) -> Any:
    key = tuple(slice(None) if index is None else index for index in indices)
    return key[0] if len(key) == 1 else key


def _index_put(x: tw.Tensor, indices: Sequence[Any], values: tw.Tensor, accumulate: bool = False) -> tw.Tensor:
    if not accumulate:
        return replaced(x, _key(indices), values)
    places = tw.arange(x.numel()).reshape(x.shape)[_key(indices)]
    addends = tw.broadcast_to(values, places.shape).reshape(places.numel())
    return tw.scatter_add(x.reshape(x.numel()), places.reshape(places.numel()), addends).reshape(x.shape)


RULES = rules(
    Operands.AS_GIVEN,
    {
        "embedding": lambda table, ids, *_: tw.take(table, _unwrapped(ids, table.shape[0]), 0),
        "index_select": _index_select,
        "gather": _gather,
        "index _unsafe_index": lambda x, indices: x[_key(indices)],
        "index_put _unsafe_index_put": _index_put,
        "scatter": _scatter,
        "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, "add"),
        "scatter_reduce": _scatter_reduce,
    },
)
