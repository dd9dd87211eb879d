"""Attention.

Keys are visited a block at a time, with a running softmax, so no matrix of all the scores ever exists.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tilefwk as tw
from tilefwk.nn.common import TensorLike, floats, shaped, to

_QUERY_BLOCK = 128
_KEY_BLOCK = 512
_BLOCKS_TO_FILL = 48
_LOWEST = -3.4028234663852886e38  # A peak of -inf would make NaN of a row whose keys so far are all masked.

# For each query: its greatest score so far, the sum of exp(score - peak), and the values summed with those weights.
Running: TypeAlias = tuple[tw.Tensor, tw.Tensor, tw.Tensor]
# An elementwise function of the scores and of an operand, such as a mask, that has their shape.
Edit: TypeAlias = tuple[Callable[[tw.Tensor, tw.Tensor], tw.Tensor], tw.Tensor]


def _start(queries: tw.Tensor, width: Any) -> Running:
    rows = queries.shape[:-1]
    return tw.full((*rows, 1), _LOWEST), tw.zeros((*rows, 1)), tw.zeros((*rows, width))


def _absorb(running: Running, scores: tw.Tensor, values: tw.Tensor) -> Running:
    old_peak, total, mixed = running
    peak = tw.maximum(old_peak, tw.max(scores, axis=-1, keepdims=True, initial=-math.inf))
    weights, decay = tw.exp(scores - peak), tw.exp(old_peak - peak)
    total = total * decay + tw.sum(weights, axis=-1, keepdims=True)
    return peak, total, mixed * decay + tw.matmul(to(weights, values.dtype), values, out_dtype=tw.float32)


def _finish(running: Running, least_total: Any = 1.0) -> tw.Tensor:
    _, total, mixed = running
    divisor: tw.Tensor = tw.maximum(total, least_total)  # The peak weighs 1, so a total is less only if it is 0.
    return mixed / divisor


def _scores(queries: tw.Tensor, keys: tw.Tensor, scale: Any) -> tw.Tensor:
    factor: float = tw.maximum(queries.shape[-1], 1) ** -0.5 if scale is None else scale
    return tw.matmul(queries, keys.mT, out_dtype=tw.float32) * factor


def masked(scores: tw.Tensor, mask: tw.Tensor) -> tw.Tensor:
    result: tw.Tensor = tw.where(mask, scores, -math.inf) if mask.dtype is tw.bool_ else scores + mask
    return result


def _group_size(heads: Any, kv_heads: Any) -> Any:
    if kv_heads == 0 or heads % kv_heads != 0:
        raise tw.ShapeError(f"{heads} query heads cannot share {kv_heads} key heads evenly")
    return heads // kv_heads


def _edited(scores: tw.Tensor, edits: Sequence[Edit], keys: slice) -> tw.Tensor:
    for edit, operand in edits:
        scores = edit(scores, operand[:, keys])
    return scores


def _attend(queries: tw.Tensor, k: tw.Tensor, v: tw.Tensor, edits: Sequence[Edit], scale: Any, first: Any) -> Running:
    """A block of queries against one head's keys. If it is causal, `first` is the position of the first query."""
    running = _start(queries, v.shape[-1])
    stop = k.shape[0] if first is None else min(first, k.shape[0])
    for j in tw.loop(0, stop, _KEY_BLOCK):
        block = slice(j, min(j + _KEY_BLOCK, stop))
        running = _absorb(running, _edited(_scores(queries, k[block], scale), edits, block), v[block])
    if first is not None and first < k.shape[0]:  # Only the block on the diagonal pays for a causal select.
        block = slice(first, first + _QUERY_BLOCK)
        scores = _scores(queries, k[block], scale)
        is_past = tw.arange(scores.shape[1]) <= tw.arange(scores.shape[0])[:, None]
        running = _absorb(running, masked(_edited(scores, edits, block), is_past), v[block])
    return running


def attend_in_blocks(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, causal: bool, edits: Sequence[Edit], scale: Any, least_total: Any = 1.0
) -> tw.Tensor:
    """`attention`, with any edits between the scaling and the softmax.

    A query that sees no key gives 0 / `least_total`: zeros, or the NaN of a plain softmax.
    """
    batch, heads, length, _ = q.shape
    group = _group_size(heads, k.shape[1])
    out = tw.empty((batch, heads, length, v.shape[-1]), q.dtype)
    for b in tw.loop(batch):
        for i in tw.loop(0, length, _QUERY_BLOCK):  # Causal blocks grow with i, so cores take equal ones together.
            for h in tw.loop(heads):
                rows, shared = (b, h, slice(i, i + _QUERY_BLOCK)), (b, h // group)
                own = [(edit, operand[rows]) for edit, operand in edits]
                running = _attend(q[rows], k[shared], v[shared], own, scale, i if causal else None)
                out[rows] = _finish(running, least_total)
    return out


def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    causal: bool = False,
    mask: TensorLike = None,
    scale: float | None = None,
) -> tw.Tensor:
    """softmax(q @ k.mT * scale + mask) @ v, on [batch, heads, seq, dim]. `k` and `v` may have fewer heads.

    A bool mask is True where a query may look, and a float mask is added; either broadcasts to [batch, heads, queries,
    keys]. With `causal`, query i sees keys 0 to i. A query that sees no key gives zeros.
    """
    q = shaped("q", floats(q), batch=None, heads=None, seq=None, dim=None)
    batch, heads, length, dim = q.shape
    k = shaped("k", floats(k), batch=batch, heads=None, seq=None, dim=dim)
    v = shaped("v", floats(v), batch=batch, heads=k.shape[1], seq=k.shape[2], dim=None)
    if mask is not None:
        mask = tw.broadcast_to(mask, (batch, heads, length, k.shape[2]))
        if mask.dtype.is_integer:
            raise tw.DTypeError(f"a mask is bool or float, not {mask.dtype}; write mask != 0")
    return attend_in_blocks(q, k, v, causal, [] if mask is None else [(masked, mask)], scale)


def paged_attention(
    q: TensorLike,
    k_cache: TensorLike,
    v_cache: TensorLike,
    block_table: TensorLike,
    lengths: TensorLike,
    scale: float | None = None,
) -> tw.Tensor:
    """One decoding step, for `q` of [batch, heads, dim] and caches of [pages, page_size, kv_heads, dim].

    Sequence b has `lengths[b]` tokens, in the pages that `block_table[b]` lists. Nothing past them is read.
    """
    q = shaped("q", floats(q), batch=None, heads=None, dim=None)
    batch, heads, dim = q.shape
    k_cache = shaped("k_cache", floats(k_cache), pages=None, page_size=None, heads=None, dim=dim)
    pages, page_size, kv_heads, _ = k_cache.shape
    v_cache = shaped("v_cache", floats(v_cache), pages=pages, page_size=page_size, heads=kv_heads, dim=None)
    block_table = shaped("block_table", block_table, batch=batch, pages=None)
    lengths = shaped("lengths", lengths, batch=batch)
    group, width = _group_size(heads, kv_heads), v_cache.shape[-1]
    grouped = q.reshape(batch, kv_heads, group, dim)
    out = tw.empty((batch, kv_heads, group, width), q.dtype)
    keys, values = (tw.permute_dims(cache, (0, 2, 1, 3)) for cache in (k_cache, v_cache))
    # One head's page is too little work to hide a hand-off between cores, so heads go in pairs if no core idles for it.
    together = max(1, min(2, batch * kv_heads // _BLOCKS_TO_FILL))
    for b in tw.loop(batch):
        for h in tw.loop(0, kv_heads, together):
            length, some = tw.get_tensor_data(lengths, [b]), slice(h, h + together)
            running = _start(grouped[b, some], width)
            for p in tw.loop(tw.ceil_div(length, page_size)):
                filled = (tw.get_tensor_data(block_table, [b, p]), some, slice(length - p * page_size))
                running = _absorb(running, _scores(grouped[b, some], keys[filled], scale), values[filled])
            out[b, some] = _finish(running)
    return out.reshape(batch, heads, width)
