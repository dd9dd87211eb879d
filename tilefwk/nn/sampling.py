"""Drawing the next token, exactly, without sorting the vocabulary."""

from __future__ import annotations

from typing import NamedTuple

import tilefwk as tw
from tilefwk.nn.common import TensorLike, floats, shaped, wide

_BLOCK = 1024  # A draw from a whole row picks a block of tokens, and then one in it.
_MOST_DRAWS = 64  # The chance that a row of a million tokens needs more is below 1e-20.
_COLDEST = 1e-30


class _RowSettings(NamedTuple):
    scale: tw.Tensor
    top_k: tw.Tensor  # 0 keeps all.
    top_p: tw.Tensor
    uniforms: tw.Tensor  # Two for each draw.


def sample(
    logits: TensorLike, seed: TensorLike, temperature: TensorLike = 1.0, top_k: TensorLike = 0, top_p: TensorLike = 1.0
) -> tw.Tensor:
    """An int32 token for each row of `logits`. The last three are as in vLLM, each a number or one for each row.

    Of the softmax of `logits / temperature`, the `top_k` likeliest tokens stay, or all if that is 0 or less. Of those,
    a token stays if the likelier ones hold less than `top_p` of their probability. A temperature of 0 takes the first
    of the likeliest. A row whose softmax is NaN gives the size of the vocabulary, which is no token.
    """
    logits = shaped("logits", floats(logits), batch=None, vocabulary=None)
    batch, vocabulary = logits.shape
    temperature, counts = wide(_for_each_row("temperature", temperature, batch)), _for_each_row("top_k", top_k, batch)
    if not counts.dtype.is_integer:
        raise tw.DTypeError(f"top_k is a number of tokens, so it cannot be {counts.dtype}; convert with astype")
    rows = _RowSettings(
        1 / tw.maximum(temperature, _COLDEST),
        tw.where(counts < vocabulary, tw.maximum(counts, 0), 0),
        tw.where(temperature > 0, tw.minimum(wide(_for_each_row("top_p", top_p, batch)), 1), 0),
        tw.where(temperature[:, None, None] > 0, tw.random_uniform(seed, (batch, _MOST_DRAWS, 2)), 0),
    )
    if hasattr(top_k, "shape") or isinstance(top_k, list | tuple):
        # The host waits for each number that it reads, so one holds both.
        both = (2 * tw.max(rows.top_k, initial=0) + tw.any(rows.top_k == 0)).item()
        most, some_keep_all = min(both // 2, vocabulary), both % 2 == 1
    else:
        most, some_keep_all = top_k, not 0 < top_k < vocabulary
    tokens = tw.empty((batch,), tw.int32)
    if 0 < most < vocabulary:
        _draw_from_the_best(tokens, logits, most, rows)
    if some_keep_all:
        _draw_by_rejection(tokens, logits, rows)
    return tokens


def _for_each_row(name: str, setting: TensorLike, batch: int) -> tw.Tensor:
    tensor = tw.asarray(setting)
    return shaped(name, tensor, batch=batch) if tensor.ndim else tw.broadcast_to(tensor, (batch,))


def _draw(weights: tw.Tensor, totals: tw.Tensor, uniform: tw.Tensor) -> tw.Tensor:
    """A position, by its weight. Running totals are rounded, and may rise even where a weight is 0."""
    ends = tw.where(weights > 0, totals, 0)
    return tw.argmax(ends > uniform * tw.max(ends))


def _draw_from_the_best(tokens: tw.Tensor, logits: tw.Tensor, most: int, rows: _RowSettings) -> None:
    (best, places), ranks = tw.topk(logits, most), tw.arange(most)
    for row in tw.loop(best.shape[0]):
        scores = (wide(best[row]) - wide(best[row, 0])) * rows.scale[row]
        weights = tw.where(ranks < rows.top_k[row], tw.exp(scores), 0)
        totals = tw.cumulative_sum(weights)
        least = tw.min(tw.where(totals - weights < rows.top_p[row] * totals[-1], weights, 1))
        rank = _draw(tw.where(weights >= least, weights, 0), totals, rows.uniforms[row, 0, 0])
        tokens[row] = tw.where(totals[-1] > 0, tw.max(tw.where(ranks == rank, places[row], 0)), logits.shape[1])


def _draw_by_rejection(tokens: tw.Tensor, logits: tw.Tensor, rows: _RowSettings) -> None:
    """Draws from all tokens, and while the likelier ones than that hold `top_p`, again from those.

    Every draw is from a set that has all the tokens that stay, so those keep their odds. Each leaves a uniform share of
    the probability, so it takes about 1 - ln(top_p) draws.
    """
    batch, vocabulary = logits.shape
    blocks = (vocabulary + _BLOCK - 1) // _BLOCK
    scores = (wide(logits) - wide(tw.max(logits, axis=1, keepdims=True))) * rows.scale[:, None]
    padded = tw.empty((batch, blocks * _BLOCK))
    padded[:, :vocabulary], padded[:, vocabulary:] = tw.exp(scores), 0
    weights = padded.reshape((batch, blocks, _BLOCK))
    all_masses = tw.sum(weights, axis=2)
    for row in tw.loop(batch, parallel=True):
        if rows.top_k[row] == 0:
            masses, token, bar = all_masses[row].copy(), vocabulary, tw.zeros(())
            enough = rows.top_p[row] * tw.sum(masses)
            for attempt in tw.loop(_MOST_DRAWS):
                mass, uniforms = tw.sum(masses), rows.uniforms[row, attempt]
                if not (mass > 0) & (mass >= enough):
                    break
                block = _draw(masses, tw.cumulative_sum(masses), uniforms[0]).item()
                choices = _above(weights[row, block], bar)
                place = _draw(choices, tw.cumulative_sum(choices), uniforms[1]).item()
                token, bar = block * _BLOCK + place, choices[place].copy()
                masses = tw.sum(_above(weights[row], bar), axis=1)
            tokens[row] = token


def _above(weights: tw.Tensor, bar: tw.Tensor) -> TensorLike:
    return tw.where(weights > bar, weights, 0)
