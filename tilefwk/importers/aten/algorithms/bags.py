"""Reductions over runs of rows whose lengths are data, and the ops that lay such runs out."""

from __future__ import annotations

import math
from typing import Any

import tilefwk as tw
from tilefwk.frontend.ops.core import as_expr, require
from tilefwk.importers.aten.indexing import embedding
from tilefwk.importers.aten.reductions import norm
from tilefwk.importers.aten.rule import Operands, along, rules
from tilefwk.nn.common import to, wide
from tilefwk.symbolic import equal

_MEAN, _MAX = 1, 2  # torch's numbers for the modes of a bag.
_SEGMENT_REDUCTIONS = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("multiply", 1),
    "max": ("max", -math.inf),
    "min": ("min", math.inf),
}


def _runs(starts: tw.Tensor, length: Any) -> tw.Tensor:
    """For each of `length` places, the last run that starts at or before it."""
    return tw.cumulative_sum(tw.scatter_add(tw.zeros(length + 1, tw.int32), starts, 1)[:length]) - 1


def _require_total(total: tw.Tensor, expected: Any, message: str) -> None:
    actual = as_expr(total.item())
    require(equal(actual, as_expr(expected)), message, actual, as_expr(expected))


def _embedding_bag(
    table: tw.Tensor,
    ids: tw.Tensor,
    offsets: tw.Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: tw.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[tw.Tensor, None, None, None]:
    """Padding goes to a bag past the last. The other results are only for the backward pass."""
    if include_last_offset:  # What eager makes of any other last offset depends on the mode and the table's strides.
        _require_total(offsets[-1], ids.numel(), "the last offset is {}, but must be the number of indices, {}")
        offsets = offsets[:-1]
    count = offsets.shape[0]
    bags = tw.where(ids == padding_idx, count, _runs(offsets, ids.numel()))[:, None]
    rows = wide(embedding(table, ids)) if weights is None else wide(embedding(table, ids)) * wide(weights)[:, None]
    start = tw.full((count + 1, table.shape[1]), -math.inf if mode == _MAX else 0.0)
    totals = tw.scatter(start, bags, rows, 0, "max" if mode == _MAX else "add")
    if mode in (_MEAN, _MAX):
        sizes = tw.scatter_add(tw.zeros((count + 1, 1), tw.int32), bags, 1, 0)
        totals = tw.where(sizes > 0, totals / sizes if mode == _MEAN else totals, 0)
    return totals[:count], None, None, None


def _embedding_renorm(table: tw.Tensor, ids: tw.Tensor, limit: float, order: float) -> tw.Tensor:
    rows = tw.take(table, ids.reshape(ids.numel()), 0)
    sizes = norm(rows, order, 1, True)
    scaled = tw.where(sizes > limit, to(wide(rows) * (limit / (sizes + 1e-7)), table.dtype), rows)
    return tw.scatter(table, ids.reshape(ids.numel(), 1), scaled, 0)


def _repeat_interleave(repeats: tw.Tensor, output_size: Any = None) -> tw.Tensor:
    if output_size is None:
        raise tw.UnsupportedError("the length of the result depends on the data; pass output_size")
    counts = to(repeats, tw.int32).reshape(repeats.numel())
    _require_total(tw.min(counts, initial=0), 0, "a count is {}, but cannot be less than {}")
    _require_total(tw.sum(counts), output_size, "the counts add up to {}, but output_size is {}")
    return _runs(tw.cumulative_sum(counts) - counts, output_size)


def _segment_reduce(
    x: tw.Tensor,
    reduce: str,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    initial: Any = None,
    **_: Any,
) -> Any:
    """Each line along the axis has its own segments. What lies outside them goes to one past the last."""
    edges = tw.cumulative_sum(to(lengths, tw.int32), -1, include_initial=True) if offsets is None else offsets
    count, after = edges.shape[-1] - 1, [1] * (x.ndim - edges.ndim)
    segments = tw.count_nonzero(edges[..., None, :] <= tw.arange(x.shape[axis])[:, None], -1) - 1
    shape = (*edges.shape, *x.shape[edges.ndim :])
    how, identity = _SEGMENT_REDUCTIONS[reduce]
    start = tw.full(shape, float(identity if initial is None else initial))
    totals = tw.scatter(start, segments.reshape((*segments.shape, *after)), wide(x), axis, how)
    totals = totals[along(x, axis, slice(count))]
    if reduce != "mean":
        return totals
    sizes = tw.diff(edges).reshape((*edges.shape[:-1], count, *after))
    return totals / (sizes if initial is None else tw.maximum(sizes, 1))


RULES = rules(
    Operands.AS_GIVEN,
    {
        "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
        "embedding_renorm": _embedding_renorm,
        "repeat_interleave.Tensor": _repeat_interleave,
        "segment_reduce": _segment_reduce,
    },
)
