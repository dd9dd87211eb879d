"""Sorts, order statistics, searches in sorted rows, and running extremes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import tilefwk as tw
from tilefwk.importers.aten.promotion import as_tensor_of
from tilefwk.importers.aten.rule import Operands, along, is_constant, rules
from tilefwk.nn.activations import logcumsumexp


def _sort(x: tw.Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return tw.sort(x, dim, descending=descending), tw.argsort(x, dim, descending=descending)


def _places(x: tw.Tensor, dim: int) -> tw.Tensor:
    return tw.arange(x.shape[dim]).reshape([size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)])


def _kthvalue(x: tw.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    key = along(x, dim, slice(k - 1, k) if keepdim else k - 1)
    return [each[key] for each in tw.topk(x, k, dim, largest=False)]


def _median(x: tw.Tensor, dim: int, keepdim: bool = False, *, skips_nan: bool) -> Any:
    """The lower of two middle elements. Sorted, the first NaN follows all the numbers."""
    numbers = tw.count_nonzero(x == x, dim, keepdims=True)
    rank = tw.maximum(numbers - 1, 0) // 2
    rank = rank if skips_nan else tw.where(numbers < x.shape[dim], numbers, rank)
    found = [tw.take_along_axis(each, rank, dim) for each in _sort(x, dim)]
    return found if keepdim else [tw.squeeze(each, dim) for each in found]


def _median_of_all(x: tw.Tensor, *, skips_nan: bool) -> Any:
    if is_constant(x.numel(), 0):
        return tw.full((), math.nan)
    return _median(x.reshape(x.numel()), 0, skips_nan=skips_nan)[0]


def _running(extreme: Callable[..., tw.Tensor], x: tw.Tensor, dim: int) -> Any:
    """The position is that of the last of equals, or of the last NaN."""
    values = extreme(x, dim)
    return values, tw.cumulative_max(tw.where((x == values) | (x != x), _places(x, dim), 0), dim)


def _mode(x: tw.Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """The least of the most frequent values, at its last position. Sorted, it ends the first of the longest runs."""
    values, order = _sort(x, dim)
    places = _places(x, dim)
    starts = tw.cumulative_max(tw.where(values != tw.roll(values, 1, dim), places, 0), dim)
    end = tw.argmax(places - starts, dim, keepdims=True)
    found = [tw.take_along_axis(each, end, dim) for each in (values, order)]
    return found if keepdim else [tw.squeeze(each, dim) for each in found]


def _searchsorted(rows: tw.Tensor, values: Any, *, right: bool = False, side: str | None = None, **_: Any) -> Any:
    """Counts what precedes each value, so a `sorter` changes nothing, and NaN goes last."""
    column, candidates = as_tensor_of(values, rows.dtype)[..., None], rows[..., None, :] if rows.ndim > 1 else rows
    precedes = candidates <= column if right or side == "right" else candidates < column
    return tw.count_nonzero(precedes | (column != column), -1)


RULES = {
    **rules(
        Operands.AS_GIVEN,
        {
            "sort": _sort,
            "topk": lambda x, k, dim=-1, largest=True, ordered=True: tw.topk(x, k, dim, largest=largest),
            "kthvalue": _kthvalue,
            "median.dim": partial(_median, skips_nan=False),
            "median.default": partial(_median_of_all, skips_nan=False),
            "nanmedian.dim": partial(_median, skips_nan=True),
            "nanmedian.default": partial(_median_of_all, skips_nan=True),
            "mode": _mode,
            "cummax": partial(_running, tw.cumulative_max),
            "cummin": partial(_running, tw.cumulative_min),
            "logcumsumexp": logcumsumexp,
        },
        has_axis=True,
    ),
    **rules(
        Operands.COMPARED,
        {"searchsorted": _searchsorted, "bucketize": lambda values, edges, **how: _searchsorted(edges, values, **how)},
    ),
}
