"""The gradients of attention. Its weights are made again a block at a time, from the log-sum-exp of the forward pass.

One sweep sums over keys for the queries, and one over queries for the keys and values. So no two cores add to one
result, and the bits are always the same.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tilefwk as tw
from tilefwk.nn.attending.blocks import KEY_BLOCK, QUERY_BLOCK
from tilefwk.nn.attending.dense import checked, edits_of, first_position, score_by
from tilefwk.nn.attending.keys import Dropout
from tilefwk.nn.attending.scoring import NO_WINDOW, Edit, Scoring, group_size, scoring_of
from tilefwk.nn.common import TensorLike, floats, shaped, to, wide


def attention_backward(
    dout: TensorLike,
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    out: TensorLike,
    lse: TensorLike,
    causal: bool = False,
    mask: TensorLike = None,
    scale: float | None = None,
    *,
    align: str = "upper_left",
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float | None = None,
) -> tuple[tw.Tensor, tw.Tensor, tw.Tensor]:
    """The gradients of `q`, `k` and `v`, from that of `out`. `out` and `lse` are what `attention` gave for them."""
    q, k, v = checked(q, k, v)
    (batch, heads, length, dim), width = q.shape, v.shape[-1]
    dout = shaped("dout", floats(dout), batch=batch, heads=heads, seq=length, dim=width)
    out = shaped("out", floats(out), batch=batch, heads=heads, seq=length, dim=width)
    lse = shaped("lse", floats(lse), batch=batch, heads=heads, seq=length)
    scoring = scoring_of(dim, scale, causal, window_size, softcap)
    return gradients_in_blocks(dout, q, k, v, out, lse, scoring, first_position(q, k, align), edits_of(mask, q, k))


def gradients_in_blocks(
    dout: tw.Tensor,
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    out: tw.Tensor,
    lse: tw.Tensor,
    scoring: Scoring,
    first: Any,
    edits: Sequence[Edit],
    dropout: Dropout | None = None,
) -> tuple[tw.Tensor, tw.Tensor, tw.Tensor]:
    """Those of `attend_in_blocks`. An edit may only add to a score, or hide it."""
    (batch, heads, length, _), (_, kv_heads, keys, _) = q.shape, v.shape
    group = group_size(heads, kv_heads)
    offsets = tw.where(lse == -math.inf, 0, wide(lse))  # All the scores of such a query are -inf too.
    expected = tw.sum(wide(dout) * wide(out), axis=-1)  # The mean gradient of a query's weights.

    def block(b: Any, head: Any, rows: slice, columns: slice) -> tuple[tw.Tensor, tw.Tensor]:
        """The weights of some queries for some keys, and the gradient of their products, short of the scale."""
        queries, shared = (b, head, rows), (b, head // group, columns)
        products = tw.matmul(q[queries], k[shared].mT, out_dtype=tw.float32)
        of_weights = tw.matmul(dout[queries], v[shared].mT, out_dtype=tw.float32)
        own = [(edit, operand[queries]) for edit, operand in edits]
        score = score_by(scoring, tw.arange(products.shape[0]) + (first + rows.start), own)
        weights = tw.exp(score(products, columns.start) - offsets[queries][:, None])
        mixing = weights
        if dropout is not None:
            part = dropout.part((*queries, columns))
            mixing, of_weights = part.applied(weights), part.applied(of_weights)
        of_scores = weights * (of_weights - expected[queries][:, None])
        return to(mixing, dout.dtype), to(scoring.through_cap(of_scores, products), q.dtype)

    dq, dk, dv = tw.empty_like(q), tw.empty_like(k), tw.empty_like(v)
    for b in tw.loop(batch):
        for top in tw.loop(0, length, QUERY_BLOCK):
            for head in tw.loop(heads):
                rows = slice(top, top + QUERY_BLOCK)
                total = tw.zeros(q[b, head, rows].shape)
                start, stop = scoring.visible(first + top, total.shape[0], keys)
                for left in tw.loop(start, stop, KEY_BLOCK):
                    columns = slice(left, min(left + KEY_BLOCK, stop))
                    gradient = block(b, head, rows, columns)[1]
                    total = total + tw.matmul(gradient, k[b, head // group, columns], out_dtype=tw.float32)
                dq[b, head, rows] = total * scoring.scale

    for b in tw.loop(batch):
        for left in tw.loop(0, keys, QUERY_BLOCK):
            for shared in tw.loop(kv_heads):
                columns = slice(left, left + QUERY_BLOCK)
                of_k, of_v = tw.zeros(k[b, shared, columns].shape), tw.zeros(v[b, shared, columns].shape)
                start, stop = scoring.mirrored().visible(left - first, of_k.shape[0], length)
                for item in tw.loop(tw.ceil_div(max(stop - start, 0), KEY_BLOCK) * group):
                    head, top = shared * group + item % group, start + item // group * KEY_BLOCK
                    rows = slice(top, min(top + KEY_BLOCK, stop))
                    weights, gradient = block(b, head, rows, columns)
                    of_k = of_k + tw.matmul(gradient.mT, q[b, head, rows], out_dtype=tw.float32)
                    of_v = of_v + tw.matmul(weights.mT, dout[b, head, rows], out_dtype=tw.float32)
                dk[b, shared, columns], dv[b, shared, columns] = of_k * scoring.scale, of_v
    return dq, dk, dv
