"""Attention over a batch of sequences of one length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tilefwk as tw
from tilefwk.nn.attending.blocks import QUERY_BLOCK, Blocks, BytesMoved, in_cheapest_blocks
from tilefwk.nn.attending.decoding import decode
from tilefwk.nn.attending.keys import Dropout, DroppedKeys, KeyRows
from tilefwk.nn.attending.running import Running, Score, attend
from tilefwk.nn.attending.scoring import NO_WINDOW, Edit, Scoring, group_size, masked, scoring_of
from tilefwk.nn.common import TensorLike, floats, shaped

_FEW_QUERIES = 16
_ALIGNMENTS = ("upper_left", "lower_right")


def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    causal: bool = False,
    mask: TensorLike = None,
    scale: float | None = None,
    *,
    align: str = "upper_left",
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(q @ k.mT * scale + mask) @ v, on [batch, heads, seq, dim]. `k` and `v` may have fewer heads.

    A bool mask is True where a query may look, and a float mask is added; either broadcasts to [batch, heads, queries,
    keys]. With `causal`, a query sees the keys up to its own position: `align` puts the first query at the first key,
    or the last at the last. A query that sees no key gives zeros.
    """
    q, k, v = checked(q, k, v)
    scoring = scoring_of(q.shape[-1], scale, causal, window_size, softcap)
    out, lse = attend_in_blocks(q, k, v, scoring, first_position(q, k, align), edits_of(mask, q, k))
    return (out, lse) if return_lse else out


def checked(q: TensorLike, k: TensorLike, v: TensorLike) -> tuple[tw.Tensor, tw.Tensor, tw.Tensor]:
    q = shaped("q", floats(q), batch=None, heads=None, seq=None, dim=None)
    k = shaped("k", floats(k), batch=q.shape[0], heads=None, seq=None, dim=q.shape[-1])
    return q, k, shaped("v", floats(v), batch=q.shape[0], heads=k.shape[1], seq=k.shape[2], dim=None)


def first_position(q: tw.Tensor, k: tw.Tensor, align: str) -> Any:
    """That of the first query, among the keys."""
    if align not in _ALIGNMENTS:
        raise tw.UnsupportedError(f"align is {' or '.join(map(repr, _ALIGNMENTS))}, not {align!r}")
    return 0 if align == "upper_left" else k.shape[2] - q.shape[2]


def edits_of(mask: TensorLike, q: tw.Tensor, k: tw.Tensor) -> list[Edit]:
    if mask is None:
        return []
    mask = tw.broadcast_to(mask, (*q.shape[:-1], k.shape[2]))
    if mask.dtype.is_integer:
        raise tw.DTypeError(f"a mask is bool or float, not {mask.dtype}; write mask != 0")
    return [(masked, mask)]


def reach_of(mask: tw.Tensor) -> tw.Tensor:
    """Where the keys start, and where they stop, that each block of queries sees through a [queries, keys] mask."""
    length, keys = mask.shape
    order, blocks = tw.arange(keys), tw.ceil_div(length, QUERY_BLOCK)

    def greatest(x: tw.Tensor) -> tw.Tensor:
        by_row = tw.pad(tw.max(tw.where(mask, x, 0), axis=1, initial=0), [(0, blocks * QUERY_BLOCK - length)])
        return tw.max(by_row.reshape(blocks, QUERY_BLOCK), axis=1)

    # A stack would be writes to a fresh tensor, which the layers of a model could not share as they share this.
    starts = (keys - greatest(keys - order)) // QUERY_BLOCK * QUERY_BLOCK
    reach: tw.Tensor = tw.where(tw.arange(2)[:, None] == 0, starts, greatest(order + 1))
    return reach


def score_by(scoring: Scoring, positions: tw.Tensor | None, edits: Sequence[Edit] = ()) -> Score:
    """For a block of queries. With no `positions`, they see every key that they are given."""

    def score(products: tw.Tensor, first: Any) -> tw.Tensor:
        scores = scoring.scaled(products)
        for edit, operand in edits:
            scores = edit(scores, operand[:, first:][:, : scores.shape[1]])
        return scores if positions is None else scoring.windowed(scores, positions, first)

    return score


def attend_in_blocks(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    scoring: Scoring,
    first: Any,
    edits: Sequence[Edit],
    least_total: Any = 1.0,
    reach: tw.Tensor | None = None,
    dropout: Dropout | None = None,
) -> tuple[tw.Tensor, tw.Tensor]:
    """`attention` and its log-sum-exp, with any edits between the scaling and the softmax.

    A query that sees no key gives 0 / `least_total`: zeros, or the NaN of a plain softmax. If the edits hide all
    the keys outside some `reach`, those are skipped.
    """
    batch, heads, length, _ = q.shape
    group = group_size(heads, k.shape[1])
    out, lse = tw.empty((batch, heads, length, v.shape[-1]), q.dtype), tw.empty((batch, heads, length))
    # The rows of an edit's operand make one matrix for a group of heads only if each head has one.
    if dropout is None and (length == 1 or (not edits and 0 < length <= _FEW_QUERIES)):
        lse[...] = _few_queries(q, k, v, scoring, first, edits, least_total, out).reshape(lse.shape)
        return out, lse

    def attend_in(blocks: Blocks) -> None:
        height, step = blocks
        for b in tw.loop(batch):
            for row in tw.loop(0, length, height):
                for head in tw.loop(heads):
                    rows, keys = (b, head, slice(row, row + height)), KeyRows(k[b, head // group], v[b, head // group])
                    own = [(edit, operand[rows]) for edit, operand in edits]
                    score = score_by(scoring, tw.arange(q[rows].shape[0]) + (first + row), own)
                    start, stop = scoring.visible(first + row, min(row + height, length) - row, k.shape[2])
                    if reach is not None:
                        start = max(start, tw.get_tensor_data(reach, [0, row // QUERY_BLOCK]))
                        stop = min(stop, tw.get_tensor_data(reach, [1, row // QUERY_BLOCK]))
                    thinned = keys if dropout is None else DroppedKeys(keys, dropout.part(rows))
                    running = attend(q[rows], thinned, start, stop, score, step)
                    out[rows], lse[rows] = running.result(least_total), running.log_sum_exp()

    # Masks, wide values and float32 weights each take the room that the sums of more queries would need.
    is_plain = not edits and dropout is None and scoring[1:] == (None, None, None) and v.dtype.itemsize == 2
    in_cheapest_blocks(
        attend_in, BytesMoved(batch * heads, length, k.shape[2], k.shape[3], v.shape[3]), may_grow=is_plain
    )
    return out, lse


def _few_queries(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    scoring: Scoring,
    first: Any,
    edits: Sequence[Edit],
    least_total: Any,
    out: tw.Tensor,
) -> tw.Tensor:
    """The heads of a group share one read of their keys."""
    batch, kv_heads, keys, dim = k.shape
    length, group = q.shape[2], q.shape[1] // kv_heads
    grouped = q.reshape(batch, kv_heads, group * length, dim)
    edits = [(edit, operand[:, :, 0].reshape(batch, kv_heads, group, keys)) for edit, operand in edits]

    def attend_part(b: Any, head: Any, rows: slice, start: Any, stop: Any, step: Any) -> Running:
        queries = grouped[b, head, rows]
        own = [(edit, operand[b, head, rows][: queries.shape[0]]) for edit, operand in edits]
        score = score_by(scoring, (tw.arange(queries.shape[0]) + rows.start) % length + first, own)
        return attend(queries, KeyRows(k[b, head], v[b, head]), start, stop, score, step)

    results = out.reshape(batch, kv_heads, group * length, v.shape[-1])
    return decode(results, keys, lambda _: scoring.visible(first, length, keys), attend_part, least_total=least_total)
