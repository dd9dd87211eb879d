"""Mixture of experts: route tokens, sort them by expert, multiply each group by its own weight, and mix the results."""

from __future__ import annotations

import operator

import tilefwk as tw
from tilefwk.nn.activations import softmax
from tilefwk.nn.common import Constant, TensorLike, floats, shaped, to, wide

_ROW_BLOCK = 128
_COLUMN_BLOCK = 256


def moe_route(logits: TensorLike, k: Constant, normalize: bool = True) -> tuple[tw.Tensor, tw.Tensor]:
    """For each token, the float32 weights and int32 numbers of its `k` likeliest experts.

    The weights are the softmax over all experts; with `normalize`, they are scaled to sum to 1.
    """
    scores = wide(floats(logits))
    best, experts = tw.topk(scores, operator.index(k))
    return softmax(best) if normalize else tw.take_along_axis(softmax(scores), experts), experts


def moe_dispatch(x: TensorLike, experts: TensorLike, num_experts: int) -> tuple[tw.Tensor, tw.Tensor, tw.Tensor]:
    """A copy of each token for each of its experts, sorted by expert; the size of each group; where each copy went."""
    x = shaped("x", x, tokens=None, width=None)
    experts = shaped("experts", experts, tokens=x.shape[0], k=None)
    numbers = tw.arange(num_experts)
    choices = tw.take(numbers, experts.reshape(experts.numel()))  # Raises for an expert that does not exist.
    is_chosen = numbers[:, None] == choices  # There are few experts, so counting is cheaper than sorting.
    group_sizes = tw.count_nonzero(is_chosen, axis=1)
    ranks = tw.cumulative_sum(is_chosen, axis=1) - 1
    starts = tw.cumulative_sum(group_sizes) - group_sizes
    places = tw.sum(is_chosen * (starts[:, None] + ranks), axis=0)
    order = tw.scatter(tw.zeros_like(places), places, tw.arange(places.shape[0]))
    return tw.take(x, order // experts.shape[1], axis=0), group_sizes, places.reshape(experts.shape)


def grouped_matmul(x: TensorLike, weights: TensorLike, group_sizes: TensorLike) -> tw.Tensor:
    """The first `group_sizes[0]` rows of `x` times `weights[0]`, the next by `weights[1]`, and so on; then zeros."""
    x = shaped("x", floats(x), rows=None, inputs=None)
    weights = shaped("weights", weights, groups=None, inputs=x.shape[1], outputs=None)
    rows, (groups, _, outputs) = x.shape[0], weights.shape
    group_sizes = shaped("group_sizes", group_sizes, groups=groups)
    out = tw.zeros((rows, outputs), x.dtype)
    for i in tw.loop(0, rows, _ROW_BLOCK, parallel=True):
        for j in tw.loop(0, outputs, _COLUMN_BLOCK, parallel=True):
            columns = slice(j, j + _COLUMN_BLOCK)
            block, results = x[i : i + _ROW_BLOCK], out[i : i + _ROW_BLOCK, columns]
            start = 0
            for group in tw.loop(groups):
                size = tw.get_tensor_data(group_sizes, [group])
                if size < 0 or start + size > rows:
                    raise tw.BoundsError(f"group {group} has {size} rows from row {start}, but x has {rows}")
                low, high = max(start - i, 0), min(start + size - i, block.shape[0])
                if low < high:
                    results[low:high] = tw.matmul(block[low:high], weights[group, :, columns], out_dtype=x.dtype)
                start = start + size
    return out


def moe_combine(y: TensorLike, places: TensorLike, weights: TensorLike) -> tw.Tensor:
    """For each token, the weighted sum of its copies in `y`. `places` comes from `moe_dispatch`."""
    y, places = shaped("y", floats(y), rows=None, width=None), shaped("places", places, tokens=None, k=None)
    weights = shaped("weights", weights, tokens=places.shape[0], k=places.shape[1])
    return to(tw.sum(wide(tw.take(y, places, axis=0)) * wide(weights)[..., None], axis=1), y.dtype)
