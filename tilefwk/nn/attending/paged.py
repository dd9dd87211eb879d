"""Attention over sequences whose lengths are data: packed end to end, or in the pages of a cache."""

from __future__ import annotations

from typing import Any

import tilefwk as tw
from tilefwk.nn.attending.blocks import KEY_BLOCK, QUERY_BLOCK
from tilefwk.nn.attending.decoding import decode
from tilefwk.nn.attending.dense import score_by
from tilefwk.nn.attending.keys import KeyPages, KeyRows, Keys, ScaledPages
from tilefwk.nn.attending.running import Running, attend
from tilefwk.nn.attending.scoring import NO_WINDOW, group_size, scoring_of
from tilefwk.nn.common import TensorLike, floats, shaped, wide


class _PagedCache:
    """Keys and values of [pages, page_size, kv_heads, dim], and the pages of each sequence."""

    def __init__(self, q: tw.Tensor, k: TensorLike, v: TensorLike, table: TensorLike, batch: Any, *scales: Any) -> None:
        self.k = shaped("k_cache", k, pages=None, page_size=None, heads=None, dim=q.shape[-1])
        pages, page_size, heads, _ = self.k.shape
        self.v = shaped("v_cache", v, pages=pages, page_size=page_size, heads=heads, dim=None)
        self.table, self.dtype = shaped("block_table", table, batch=batch, pages=None), q.dtype
        self.page_size, self.most_keys = page_size, self.table.shape[1] * page_size
        self.block_size = max(1, KEY_BLOCK // page_size) * page_size
        self.scales = None
        if all(scale is None for scale in scales):
            if not (self.k.dtype.is_float and self.v.dtype.is_float):
                raise tw.DTypeError(f"caches of {self.k.dtype} and {self.v.dtype} need a k_scale and a v_scale")
        else:
            factors = (wide(tw.asarray(1.0 if scale is None else scale)) for scale in scales)
            self.scales = [tw.broadcast_to(*pair) for pair in zip(factors, (self.k.shape, self.v.shape), strict=True)]

    def length(self, lengths: tw.Tensor, b: Any) -> Any:
        length = tw.get_tensor_data(lengths, [b])
        if length < 0 or length > self.most_keys:
            raise tw.BoundsError(f"sequence {b} has {length} tokens, but block_table has room for {self.most_keys}")
        return length

    def keys(self, b: Any, head: Any) -> Keys:
        pages = KeyPages(self.k[:, :, head], self.v[:, :, head], self.table[b])
        if self.scales is None:
            return pages
        return ScaledPages(pages, self.scales[0][:, :, head], self.scales[1][:, :, head], self.dtype)


def paged_attention(
    q: TensorLike,
    k_cache: TensorLike,
    v_cache: TensorLike,
    block_table: TensorLike,
    lengths: TensorLike,
    scale: float | None = None,
    *,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float | None = None,
    k_scale: TensorLike = None,
    v_scale: TensorLike = None,
    return_lse: bool = False,
) -> Any:
    """One decoding step, for `q` of [batch, heads, dim] and caches of [pages, page_size, kv_heads, dim].

    Sequence b has `lengths[b]` tokens, in the pages that `block_table[b]` lists. Nothing past them is read.
    An int8 cache stands for itself times its scale, which broadcasts to it.
    """
    q = shaped("q", floats(q), batch=None, heads=None, dim=None)
    batch, heads, dim = q.shape
    cache = _PagedCache(q, k_cache, v_cache, block_table, batch, k_scale, v_scale)
    lengths, scoring = shaped("lengths", lengths, batch=batch), scoring_of(dim, scale, True, window_size, softcap)
    _, _, kv_heads, width = cache.v.shape
    grouped = q.reshape(batch, kv_heads, group_size(heads, kv_heads), dim)

    def visible(b: Any) -> tuple[Any, Any]:
        length = cache.length(lengths, b)
        start, stop = scoring.visible(length - 1, 1, length)
        return start - start % cache.page_size, stop

    def attend_part(b: Any, head: Any, rows: slice, start: Any, stop: Any, step: Any) -> Running:
        queries = grouped[b, head, rows]
        last = None if scoring.left is None else tw.full(queries.shape[:1], visible(b)[1] - 1, tw.int32)
        score = score_by(scoring._replace(right=None), last)  # A window may start inside a page.
        return attend(queries, cache.keys(b, head), start, stop, score, step)

    out = tw.empty((*grouped.shape[:-1], width), q.dtype)
    grain = max(1, cache.block_size // cache.page_size // 2) * cache.page_size
    lse = decode(out, cache.most_keys, visible, attend_part, cache.block_size, grain=grain).reshape(batch, heads)
    return (out.reshape(batch, heads, width), lse) if return_lse else out.reshape(batch, heads, width)


def varlen_attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    cu_seqlens_q: TensorLike,
    cu_seqlens_k: TensorLike = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float | None = None,
    block_table: TensorLike = None,
    seqused_k: TensorLike = None,
    k_scale: TensorLike = None,
    v_scale: TensorLike = None,
    return_lse: bool = False,
) -> Any:
    """Sequences packed end to end in [tokens, heads, dim]. A sequence's last query stands at its last key.

    Sequence b has the queries from `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`, and its keys likewise. Or, for a chunked
    prefill, `k` and `v` are caches as in `paged_attention`, and it has `seqused_k[b]` keys in `block_table[b]`.
    """
    q = shaped("q", floats(q), tokens=None, heads=None, dim=None)
    tokens, heads, dim = q.shape
    starts = shaped("cu_seqlens_q", cu_seqlens_q, bounds=None)
    batch, scoring = starts.shape[0] - 1, scoring_of(dim, scale, causal, window_size, softcap)
    if batch < min(tokens, 1):
        raise tw.ShapeError(f"cu_seqlens_q must rise from 0 to {tokens}, but it has {batch + 1} entries")
    if (block_table is None, seqused_k is None) != (cu_seqlens_k is not None,) * 2:
        raise tw.ShapeError("say where the keys are: pass either cu_seqlens_k, or block_table and seqused_k")
    if block_table is None:
        if k_scale is not None or v_scale is not None:
            raise tw.UnsupportedError("k_scale and v_scale are for a cache; pass block_table, or scale k and v")
        k = shaped("k", floats(k), tokens=None, heads=None, dim=dim)
        v = shaped("v", floats(v), tokens=k.shape[0], heads=k.shape[1], dim=None)
        key_starts = shaped("cu_seqlens_k", cu_seqlens_k, bounds=batch + 1)
    else:
        cache = _PagedCache(q, k, v, block_table, batch, k_scale, v_scale)
        k, v, seqused_k = cache.k, cache.v, shaped("seqused_k", seqused_k, batch=batch)
    group = group_size(heads, k.shape[-2])
    out, lse = tw.empty((tokens, heads, v.shape[-1]), q.dtype), tw.empty((heads, tokens))

    for b in tw.loop(batch, parallel=True):
        low, high = _bounds("cu_seqlens_q", starts, b, tokens)
        if block_table is None:
            key_low, key_high = _bounds("cu_seqlens_k", key_starts, b, k.shape[0])
            length = key_high - key_low
        else:
            length = cache.length(seqused_k, b)
        for item in tw.loop(tw.ceil_div(high - low, QUERY_BLOCK) * heads, parallel=True):
            top, head = low + item // heads * QUERY_BLOCK, item % heads
            queries = q[top:high, head][:QUERY_BLOCK]
            count, first = queries.shape[0], length - (high - top)
            start, stop = scoring.visible(first, count, length)
            score = score_by(scoring, tw.arange(count) + first)
            if block_table is None:
                keys = KeyRows(k[key_low:, head // group], v[key_low:, head // group])
                running = attend(queries, keys, start, stop, score, tw.product_width(count, KEY_BLOCK))
            else:
                pages = cache.keys(b, head // group)
                running = attend(queries, pages, start - start % cache.page_size, stop, score, cache.block_size)
            out[top:high, head][:QUERY_BLOCK] = running.result()
            lse[head, top:high][:QUERY_BLOCK] = running.log_sum_exp()
    return (out, lse) if return_lse else out


def _bounds(name: str, starts: tw.Tensor, b: Any, tokens: Any) -> tuple[Any, Any]:
    low, high = tw.get_tensor_data(starts, [b]), tw.get_tensor_data(starts, [b + 1])
    if not 0 <= low <= high <= tokens or (b == 0 and low != 0) or (b + 2 == starts.shape[0] and high != tokens):
        raise tw.BoundsError(f"{name} must rise from 0 to {tokens}, but sequence {b} goes from {low} to {high}")
    return max(low, 0), max(high, 0)  # So the compiler knows that neither counts from the end.
