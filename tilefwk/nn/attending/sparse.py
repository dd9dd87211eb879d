"""DeepSeek's sparse attention: a light indexer chooses each query's keys, and attention reads only those."""

from __future__ import annotations

from typing import Any

import tilefwk as tw
from tilefwk.nn.attending.blocks import QUERY_BLOCK
from tilefwk.nn.attending.decoding import decode
from tilefwk.nn.attending.keys import ChosenKeys
from tilefwk.nn.attending.latent import values_of
from tilefwk.nn.attending.running import Running, attend
from tilefwk.nn.attending.scoring import NO_WINDOW, masked, scoring_of
from tilefwk.nn.common import Constant, TensorLike, floats, is_static, shaped, wide

_INDEXED_QUERIES, _INDEXED_KEYS = 8, 128


def topk_indexer(q: TensorLike, k: TensorLike, weights: TensorLike, topk: Constant, causal: bool = True) -> tw.Tensor:
    """The int32 positions of each query's `topk` best keys, best first, and then -1 if it sees fewer.

    `q` is [batch, seq, heads, dim] and `k` is [batch, keys, dim]. A key's score is the sum over the heads of
    relu(q . k) times `weights`, of [batch, seq, heads]. With `causal`, the last query stands at the last key.
    """
    q = shaped("q", floats(q), batch=None, seq=None, heads=None, dim=None)
    batch, length, heads, dim = q.shape
    k = shaped("k", floats(k), batch=batch, keys=None, dim=dim)
    weights, keys = shaped("weights", weights, batch=batch, seq=length, heads=heads), k.shape[1]

    seen = tw.arange(length)[:, None] + (keys - length + 1) if causal else tw.full((length, 1), keys, tw.int32)
    # Small blocks share out evenly and fill the pipeline soon. With few rows, more keys make up a block's work.
    is_short = is_static(length * heads) and length * heads <= QUERY_BLOCK
    scores, step = tw.empty((batch, length, keys)), 4 * _INDEXED_KEYS if is_short else _INDEXED_KEYS
    for b in tw.loop(batch):
        for top in tw.loop(0, length, _INDEXED_QUERIES):
            for first in tw.loop(0, keys, step):
                rows, columns = slice(top, top + _INDEXED_QUERIES), slice(first, first + step)
                queries, some = q[b, rows], k[b, columns]
                products = tw.matmul(queries.reshape(queries.shape[0] * heads, dim), some.mT, out_dtype=tw.float32)
                by_head = tw.maximum(products.reshape(queries.shape[0], heads, some.shape[0]), 0)
                total = tw.sum(by_head * wide(weights[b, rows, :, None]), axis=1)
                scores[b, rows, columns] = masked(total, tw.arange(some.shape[0]) + first < seen[rows])

    fewest = keys - length + 1 if causal else keys
    if is_static(fewest) and fewest >= int(topk):  # Hidden keys come last, and so lose even a tie at -inf.
        return tw.topk(scores, int(topk))[1]
    chosen = tw.full((batch, length, int(topk)), -1, tw.int32)
    found = min(chosen.shape[-1], keys)
    _, best = tw.topk(scores, found)
    chosen[..., :found] = tw.where(best < seen, best, -1)
    return chosen


def sparse_attention(
    q: TensorLike,
    kv: TensorLike,
    indices: TensorLike,
    head_dim_v: Constant,
    scale: float | None = None,
    *,
    return_lse: bool = False,
) -> Any:
    """Each token of `q`, [tokens, heads, dim], attends to the rows of `kv`, [rows, dim], that its `indices` name.

    A negative index names none. A key's first `head_dim_v` features are its value.
    """
    q = shaped("q", floats(q), tokens=None, heads=None, dim=None)
    tokens, heads, dim = q.shape
    kv, indices = shaped("kv", floats(kv), rows=None, dim=dim), shaped("indices", indices, tokens=tokens, topk=None)
    scoring, topk = scoring_of(dim, scale, False, NO_WINDOW, None), indices.shape[1]
    width = values_of(kv, head_dim_v).shape[1]

    def attend_part(token: Any, _: Any, rows: slice, start: Any, stop: Any, __: Any) -> Running:
        def score(products: tw.Tensor, first: Any) -> tw.Tensor:
            return masked(scoring.scaled(products), indices[token, first:][: products.shape[1]] >= 0)

        return attend(q[token, rows], ChosenKeys(kv, indices[token], width), start, stop, score)

    out = tw.empty((tokens, heads, width), q.dtype)
    lse = decode(out[:, None], topk, lambda _: (0, topk), attend_part, QUERY_BLOCK)[:, 0]
    return (out, lse) if return_lse else out
