"""Sort copies of the tokens by expert, and mix each token's copies again.

It is a counting sort, so it takes two launches at any size. In the first, each block of tokens counts its choices of
each expert. In the second, those counts tell a block where its copies go, and it moves them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tilefwk as tw
from tilefwk.nn.common import TensorLike, floats, shaped, to, wide

_MOST_BLOCKS = 128  # Every block reads the counts of all, so that work grows with the square of this.
_SHORTEST_BLOCK = 4


class Grouping(NamedTuple):
    sizes: tw.Tensor  # For each expert, how many rows it has,
    ends: tw.Tensor  # and where they end.
    busy: tw.Tensor  # The experts that have rows, then others. With few tokens it is short, and quick to go through.
    places: tw.Tensor  # The row of each token's copy for each of its experts.


def moe_dispatch(x: TensorLike, experts: TensorLike, num_experts: int) -> tuple[tw.Tensor, tw.Tensor, tw.Tensor]:
    """A copy of each token for each of its experts, sorted by expert; the size of each group; where each copy went."""
    x = shaped("x", x, tokens=None, width=None)
    experts = shaped("experts", experts, tokens=x.shape[0], k=None)
    rows = tw.empty((experts.numel(), x.shape[1]), x.dtype)
    grouping = sort_by_expert(rows, lambda tokens: x[tokens], experts, num_experts)
    return rows, grouping.sizes, grouping.places


def sort_by_expert(rows: tw.Tensor, rows_of: Callable[[slice], tw.Tensor], experts: tw.Tensor, count: int) -> Grouping:
    """Fill `rows`. `rows_of` gives a row for each of some tokens. Those of one expert stay in their order."""
    tokens, k = experts.shape
    step = max(_SHORTEST_BLOCK, -(-tokens // _MOST_BLOCKS))
    blocks = max(1, -(-tokens // step))
    choices, counts = tw.empty((tokens, k), tw.int32), tw.empty((blocks, count), tw.int32)
    for block in tw.loop(blocks, parallel=True):
        own = slice(block * step, (block + 1) * step)
        choices[own] = chosen = tw.take(tw.arange(count), experts[own])  # Raises for an expert that does not exist.
        counts[block] = tw.count_nonzero(chosen.reshape(chosen.numel(), 1) == tw.arange(count), axis=0)

    most_busy = min(count, tokens * k)
    grouping = Grouping(*(tw.empty(shape, tw.int32) for shape in ((count,), (count,), (most_busy,), (tokens, k))))
    for block in tw.loop(blocks, parallel=True):
        own = slice(block * step, (block + 1) * step)
        sizes = tw.sum(counts, axis=0)
        if block == 0:
            grouping.sizes[...], grouping.ends[...] = sizes, tw.cumulative_sum(sizes)
            grouping.busy[...] = tw.topk(wide(tw.minimum(sizes, 1)), most_busy)[1]
        # Ahead of a copy are the block's own that sort before it, and of the other blocks', those for lower experts and
        # the earlier ones for the same expert.
        others = tw.cumulative_sum(sizes - counts[block]) - tw.sum(counts[block + 1 :], axis=0)
        chosen = choices[own].reshape(choices[own].numel())
        places = tw.take(others, chosen) + tw.argsort(wide(tw.argsort(wide(chosen))))
        grouping.places[own] = places.reshape(choices[own].shape)
        sources = rows_of(own)
        for copy in tw.loop(places.shape[0]):
            rows[tw.get_tensor_data(places, [copy])] = sources[copy // k]
    return grouping


def moe_combine(y: TensorLike, places: TensorLike, weights: TensorLike) -> tw.Tensor:
    """For each token, the weighted sum of its copies in `y`. `places` comes from `moe_dispatch`."""
    y, places = shaped("y", floats(y), rows=None, width=None), shaped("places", places, tokens=None, k=None)
    weights = shaped("weights", weights, tokens=places.shape[0], k=places.shape[1])
    return to(tw.sum(wide(tw.take(y, places, axis=0)) * wide(weights)[..., None], axis=1), y.dtype)
