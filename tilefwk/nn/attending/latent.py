"""DeepSeek's multi-head latent attention (MLA), where all heads share one compressed key, which is also the value."""

from __future__ import annotations

from typing import Any

import tilefwk as tw
from tilefwk.nn.attending.paged import paged_attention
from tilefwk.nn.common import Constant, TensorLike, floats, shaped, to
from tilefwk.nn.layers import rms_norm
from tilefwk.nn.rotary import rope


def mla_prolog(
    x: TensorLike,
    w_dq: TensorLike,
    w_uq: TensorLike,
    w_uk: TensorLike,
    w_dkv: TensorLike,
    q_norm: TensorLike,
    kv_norm: TensorLike,
    cos: TensorLike,
    sin: TensorLike,
    kv_cache: TensorLike,
    slots: TensorLike,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> tw.Tensor:
    """From `x` of [tokens, hidden], writes each token's latent key to its slot, and gives the queries for `mla_decode`.

    `w_dq` and `w_dkv` project down, and `w_uq` up to all the heads. `w_uk`, of [heads, dim, rank], takes a head's query
    into the latent space. The features past `dim` in a query, and past `rank` in a key, are rotated instead.
    No two tokens may have one slot.
    """
    x = shaped("x", floats(x), tokens=None, hidden=None)
    w_uk = shaped("w_uk", w_uk, heads=None, dim=None, rank=None)
    (tokens, hidden), (heads, dim, rank) = x.shape, w_uk.shape
    cos = shaped("cos", cos, tokens=tokens, pairs=None)
    sin, rotated = shaped("sin", sin, tokens=tokens, pairs=cos.shape[1]), 2 * cos.shape[1]
    cache = shaped("kv_cache", kv_cache, pages=None, page_size=None, dim=rank + rotated)
    slots, page_size = shaped("slots", slots, tokens=tokens), cache.shape[1]

    compressed = x @ shaped("w_dq", w_dq, hidden=hidden, q_rank=None)
    latent = x @ shaped("w_dkv", w_dkv, hidden=hidden, dim=rank + rotated)
    normal = tw.empty_like(compressed)
    for token in tw.loop(tokens, parallel=True):
        slot, own = tw.get_tensor_data(slots, [token]), latent[token]
        key = [rms_norm(own[:rank], kv_norm, eps), rope(own[rank:], cos[token], sin[token], interleaved)]
        cache[slot // page_size, slot % page_size] = tw.concat(key)
        normal[token] = rms_norm(compressed[token], q_norm, eps)

    w_uq = shaped("w_uq", w_uq, q_rank=compressed.shape[1], features=heads * (dim + rotated))
    q = (normal @ w_uq).reshape(tokens, heads, dim + rotated)
    out = tw.empty((tokens, heads, rank + rotated), x.dtype)
    for head in tw.loop(heads):
        out[:, head, :rank] = to(q[:, head, :dim] @ w_uk[head], x.dtype)
    out[..., rank:] = rope(q[..., dim:], cos[:, None], sin[:, None], interleaved)
    return out


def mla_decode(
    q: TensorLike,
    kv_cache: TensorLike,
    block_table: TensorLike,
    lengths: TensorLike,
    head_dim_v: Constant,
    scale: float | None = None,
    *,
    return_lse: bool = False,
) -> Any:
    """`paged_attention` on a cache of [pages, page_size, dim]. A key's first `head_dim_v` features are its value."""
    keys = shaped("kv_cache", kv_cache, pages=None, page_size=None, dim=None)[:, :, None]
    return paged_attention(q, keys, values_of(keys, head_dim_v), block_table, lengths, scale, return_lse=return_lse)


def values_of(keys: tw.Tensor, width: Any) -> tw.Tensor:
    if not 0 <= width <= keys.shape[-1]:
        raise tw.ShapeError(f"a value is the start of a key of {keys.shape[-1]} features, so head_dim_v is not {width}")
    return keys[..., :width]
