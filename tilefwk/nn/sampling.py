"""Drawing the next token, exactly, without sorting the vocabulary."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tilefwk as tw
from tilefwk.nn.common import TensorLike, floats, shaped, wide

_BLOCK = 1024  # A draw from a whole row picks a block of tokens, and then one in it.
_SEGMENT = 4096  # Tokens that a core sorts at once.
_FEW_BEST = 64  # A top-k that is known to be this short merges only so many of each run.
_FEW_ROWS = 3  # The host takes about as long to read a number as the cores take over the top-k of each of these.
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
    tokens = tw.empty((batch,), tw.int32)
    if not (hasattr(top_k, "shape") or isinstance(top_k, list | tuple)):
        _sample_by_steps(tokens, logits, rows, top_k, not 0 < top_k < vocabulary)
    elif batch <= _FEW_ROWS:
        _sample_with_no_host_read(tokens, logits, rows)
    else:  # The host waits for each number that it reads, so one holds both.
        both = (2 * tw.max(rows.top_k, initial=0) + tw.any(rows.top_k == 0)).item()
        _sample_by_steps(tokens, logits, rows, min(both // 2, vocabulary), both % 2 == 1)
    return tokens


def _for_each_row(name: str, setting: TensorLike, batch: int) -> tw.Tensor:
    tensor = tw.asarray(setting)
    return shaped(name, tensor, batch=batch) if tensor.ndim else tw.broadcast_to(tensor, (batch,))


def _draw(weights: tw.Tensor, totals: tw.Tensor, uniform: tw.Tensor) -> tw.Tensor:
    """A position, by its weight. Running totals are rounded, and may rise even where a weight is 0."""
    ends = tw.where(weights > 0, totals, 0)
    return tw.argmax(ends > uniform * tw.max(ends))


def _sample_by_steps(tokens: tw.Tensor, logits: tw.Tensor, rows: _RowSettings, most: int, some_keep_all: bool) -> None:
    """The host launches only the steps that some row needs. `most` is the greatest `top_k`."""
    batch, vocabulary = logits.shape
    if 0 < most < vocabulary:
        best, places = tw.topk(logits, most)
        for row in tw.loop(batch):
            tokens[row] = _draw_from_the_best(best[row], [places[row]], vocabulary, rows, row)
    if some_keep_all:
        weights = _weights_in_blocks(logits, rows.scale)
        masses = tw.sum(weights, axis=2)
        for row in tw.loop(batch, parallel=True):
            if rows.top_k[row] == 0:
                tokens[row] = _draw_by_rejection(weights[row], masses[row], vocabulary, rows, row)


def _sample_with_no_host_read(tokens: tw.Tensor, logits: tw.Tensor, rows: _RowSettings) -> None:
    """All cores take the best of each segment, and one then finishes each row. They read `top_k` themselves."""
    batch, vocabulary = logits.shape
    winners, places = tw.empty_like(logits), tw.empty(logits.shape, tw.int32)

    def with_top_k(row: int, work: Callable[[int, int], None]) -> None:
        count = rows.top_k[row].item()
        if count > _FEW_BEST:
            work(row, min(max(1, count), vocabulary))
        elif count > 0:
            work(row, min(max(1, count), _FEW_BEST))

    def play(start: int, row: int, count: int) -> None:
        own, first = logits[row, start : start + _SEGMENT], start // _SEGMENT * min(count, _SEGMENT)
        best, order = tw.topk(own, kept := min(count, own.shape[0]))
        winners[row, first : first + kept], places[row, first : first + kept] = best, order + start

    def finish(row: int, count: int) -> None:
        """Winners are in the order of their segments, so ties fall as they would in one top-k."""
        finalists = slice(vocabulary // _SEGMENT * min(count, _SEGMENT) + min(count, vocabulary % _SEGMENT))
        best, order = tw.topk(winners[row, finalists], count)
        tokens[row] = _draw_from_the_best(best, [order, places[row, finalists]], vocabulary, rows, row)

    for row in tw.loop(batch, parallel=True):
        for start in tw.loop(0, vocabulary, _SEGMENT, parallel=True):
            with_top_k(row, partial(play, start))
    for row in tw.loop(batch, parallel=True):
        with_top_k(row, finish)
        if rows.top_k[row] == 0:
            (weights,) = _weights_in_blocks(logits[row][None], rows.scale[row][None])
            tokens[row] = _draw_by_rejection(weights, tw.sum(weights, axis=1), vocabulary, rows, row)


def _draw_from_the_best(
    best: tw.Tensor, places: list[tw.Tensor], none: int, rows: _RowSettings, row: int
) -> TensorLike:
    """`best` are sorted logits. Each of `places` says where in the next they were, and the last has their tokens."""
    scores = (wide(best) - wide(best[0])) * rows.scale[row]
    weights = tw.where(tw.arange(best.shape[0]) < rows.top_k[row], tw.exp(scores), 0)
    totals = tw.cumulative_sum(weights)
    least = tw.min(tw.where(totals - weights < rows.top_p[row] * totals[-1], weights, 1))
    place = _draw(tw.where(weights >= least, weights, 0), totals, rows.uniforms[row, 0, 0])
    for each in places:
        place = tw.max(tw.where(tw.arange(each.shape[0]) == place, each, 0), initial=0)
    return tw.where(totals[-1] > 0, place, none)


def _weights_in_blocks(logits: tw.Tensor, scale: tw.Tensor) -> tw.Tensor:
    batch, vocabulary = logits.shape
    blocks = (vocabulary + _BLOCK - 1) // _BLOCK
    scores = (wide(logits) - wide(tw.max(logits, axis=1, keepdims=True))) * scale[:, None]
    padded = tw.empty((batch, blocks * _BLOCK))
    padded[:, :vocabulary], padded[:, vocabulary:] = tw.exp(scores), 0
    return tw.reshape(padded, (batch, blocks, _BLOCK))


def _draw_by_rejection(weights: tw.Tensor, masses: tw.Tensor, none: int, rows: _RowSettings, row: int) -> int:
    """Draws from all tokens, and while the likelier ones than that hold `top_p`, again from those.

    Every draw is from a set that has all the tokens that stay, so those keep their odds. Each leaves a uniform share of
    the probability, so it takes about 1 - ln(top_p) draws.
    """
    masses, token, bar = masses.copy(), none, tw.zeros(())
    enough = rows.top_p[row] * tw.sum(masses)
    for attempt in tw.loop(_MOST_DRAWS):
        mass, uniforms = tw.sum(masses), rows.uniforms[row, attempt]
        if not (mass > 0) & (mass >= enough):
            break
        block = _draw(masses, tw.cumulative_sum(masses), uniforms[0]).item()
        choices = _above(weights[block], bar)
        place = _draw(choices, tw.cumulative_sum(choices), uniforms[1]).item()
        token, bar = block * _BLOCK + place, choices[place].copy()
        masses = tw.sum(_above(weights, bar), axis=1)
    return token


def _above(weights: tw.Tensor, bar: tw.Tensor) -> TensorLike:
    return tw.where(weights > bar, weights, 0)
