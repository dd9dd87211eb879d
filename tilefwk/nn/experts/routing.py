"""Choose each token's experts."""

from __future__ import annotations

import math
import operator

import tilefwk as tw
from tilefwk.nn.activations import softmax
from tilefwk.nn.common import Constant, TensorLike, floats, shaped, wide

_BLOCKS = 32  # Tokens are routed in about this many blocks,
_LONGEST_BLOCK = 32  # or in more if those would have more tokens than this.
_TINY = 1e-20  # Keeps weights that are all 0 from becoming NaN.


def moe_route(
    logits: TensorLike,
    k: Constant,
    normalize: bool = True,
    *,
    scoring: str = "softmax",
    bias: TensorLike = None,
    groups: Constant = 1,
    top_groups: Constant = 1,
    scale: float = 1.0,
) -> tuple[tw.Tensor, tw.Tensor]:
    """For each token, the float32 weights and int32 numbers of its `k` best experts.

    Scores are the softmax or the sigmoid of the logits. Experts are ranked by their score plus `bias`, within the best
    `top_groups` of `groups` equal groups. A weight is a score times `scale`; `normalize` first makes them sum to 1.
    """
    if scoring not in ("softmax", "sigmoid"):
        raise tw.UnsupportedError(f'scoring must be "softmax" or "sigmoid", not {scoring!r}')
    source, (k, groups, top_groups) = floats(logits), map(operator.index, (k, groups, top_groups))
    batch, count = source.shape[:-1], source.shape[-1]
    if not 1 <= top_groups <= groups or count % groups != 0:
        raise tw.ShapeError(f"cannot take {top_groups} of {groups} equal groups of {count} experts")
    if k > count // groups * top_groups:
        raise tw.ShapeError(f"k is {k}, but there are only {count // groups * top_groups} experts to choose from")
    if bias is not None:
        bias = shaped("bias", bias, experts=count)

    tokens = batch.numel()
    rows, step = source.reshape(tokens, count), min(_LONGEST_BLOCK, tokens // _BLOCKS + 1)
    weights, experts = tw.empty((tokens, k)), tw.empty((tokens, k), tw.int32)
    for block in tw.loop(-(-tokens // step), parallel=True):
        own = slice(block * step, (block + 1) * step)
        values = wide(rows[own])
        scores = softmax(values) if scoring == "softmax" else tw.sigmoid(values)
        keys = scores if bias is None else scores + wide(bias)
        if top_groups < groups:
            keys = _in_best_groups(keys, groups, top_groups, by_pairs=bias is not None)
        elif bias is None:
            keys = values  # They are in the same order as the scores, and stay apart where those have underflowed.
        _, chosen = tw.topk(keys, k)
        best = tw.take_along_axis(scores, chosen)
        if normalize:
            best = best / (tw.sum(best, axis=-1, keepdims=True) + _TINY)
        weights[own], experts[own] = best * scale, chosen
    return weights.reshape((*batch, k)), experts.reshape((*batch, k))


def _in_best_groups(keys: tw.Tensor, groups: int, top_groups: int, by_pairs: bool) -> tw.Tensor:
    """The keys, with -inf for the other groups. A group counts for its best key, or for the sum of its best two."""
    grouped = keys.reshape(keys.shape[0], groups, keys.shape[1] // groups)
    merits = tw.sum(tw.topk(grouped, 2)[0], axis=-1) if by_pairs else tw.max(grouped, axis=-1)
    ranks = tw.argsort(wide(tw.argsort(merits, descending=True)))
    return tw.reshape(tw.where(ranks[..., None] < top_groups, grouped, -math.inf), keys.shape)
