"""Histograms, and the distinct values of a tensor."""

from __future__ import annotations

from typing import Any

import tilefwk as tw
from tilefwk.frontend.ops.core import as_expr
from tilefwk.frontend.trace.guards import require
from tilefwk.importers.aten.indexing import all_true_places
from tilefwk.importers.aten.rule import Operands, is_constant, rules
from tilefwk.nn.common import TensorLike, to, wide
from tilefwk.symbolic import all_of, less, less_equal


def _histc(x: tw.Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> tw.Tensor:
    """Equal limits stand for the data's own. Each step rounds to the dtype of `x`, as eager's do."""
    if is_constant(x.numel(), 0):
        return tw.zeros(bins)
    dtype, values = x.dtype if x.dtype.is_float else tw.float32, wide(x).reshape(x.numel())

    def rounded(value: Any) -> tw.Tensor:
        return wide(to(value, dtype))

    if min == max:
        low, high = tw.min(values), tw.max(values)
        low, high = low - (low == high), high + (low == high)
    else:
        low, high = tw.full((), min, tw.float32), tw.full((), max, tw.float32)
    low, high = rounded(low), rounded(high)
    scaled = rounded(rounded(rounded(values - low) * bins) / rounded(high - low))
    places = tw.where((low <= values) & (values <= high), tw.minimum(tw.floor(scaled), bins - 1), -1)
    return tw.count_nonzero(places[:, None] == wide(tw.arange(bins)), axis=0)


def _bincount(x: tw.Tensor, weights: TensorLike = None, minlength: Any = 0) -> tw.Tensor:
    """Results are allocated before a program runs, so this has `minlength` bins, and raises where eager has more."""
    if is_constant(minlength, 0):
        raise tw.UnsupportedError("the length of the result depends on the data; pass a minlength above every value")
    if weights is not None and weights.dtype is not tw.float32:
        raise tw.UnsupportedError(f"torch sums weights of {weights.dtype} in float64; convert them with float()")
    low, high, bins = as_expr(tw.min(x, initial=0).item()), as_expr(tw.max(x, initial=0).item()), as_expr(minlength)
    message = (
        "bincount has values from {} to {}, but only {} bins; pass a minlength above every value, and none below 0"
    )
    require(all_of(less_equal(0, low), less(high, bins)), message, low, high, bins)
    if weights is None:
        return tw.scatter_add(tw.zeros(minlength, tw.int32), x, 1)
    return tw.scatter_add(tw.zeros(minlength), x, weights)


def _unique_consecutive(
    x: tw.Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[tw.Tensor, tw.Tensor, tw.Tensor]:
    """The first value of each run, each element's run, and their lengths. What is not asked for is empty."""
    if dim is not None:
        raise tw.UnsupportedError("it compares elements, and not slices; leave out dim")
    values = x.reshape(x.numel())
    is_first = (tw.arange(x.numel()) == 0) | (values != tw.roll(values, 1))
    starts, nothing = all_true_places(is_first), tw.zeros(0, tw.int32)
    runs = (tw.cumulative_sum(is_first) - 1).reshape(x.shape) if return_inverse else nothing
    counts = tw.concat([starts, tw.full(1, x.numel(), tw.int32)])[1:] - starts if return_counts else nothing
    return tw.take(values, starts), runs, counts


def _unique(x: tw.Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    """Always sorted, as eager's is."""
    values = x.reshape(x.numel())
    distinct, runs, counts = _unique_consecutive(tw.sort(values), return_inverse, return_counts)
    if return_inverse:
        runs = tw.scatter(tw.zeros_like(runs), tw.argsort(values), runs).reshape(x.shape)
    return distinct, runs, counts


RULES = rules(
    Operands.AS_GIVEN,
    {"histc": _histc, "bincount": _bincount, "unique_consecutive": _unique_consecutive, "_unique2": _unique},
)
