"""The softmax of scores that come a block of keys at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tilefwk as tw
from tilefwk.nn.attending.keys import Keys

QUERY_BLOCK = 128
KEY_BLOCK = 512
_ROW_UNIT, _KEY_UNIT = 16, 128
_NARROW_HEAD = 80  # Its keys and sums are so few bytes that the vector cores are the bound.
_FILLING_STEPS = 3  # Scores, weights and sums are a step apart.
_LEAST_GAIN = 0.96  # Large blocks have fewer copies in flight, so less of their work overlaps.
_LOWEST = -3.4028234663852886e38  # A peak of -inf would make NaN of a row whose keys so far are all masked.

# From the products of the queries with a block of keys, and the position of its first key, to their scores.
Score: TypeAlias = Callable[[tw.Tensor, Any], tw.Tensor]


class Running(NamedTuple):
    """For each query, after some of its keys."""

    peak: tw.Tensor  # Its greatest score.
    total: tw.Tensor  # The sum of exp(score - peak).
    mixed: tw.Tensor  # The values, summed with those weights.

    def result(self, least_total: Any = 1.0) -> tw.Tensor:
        """The peak weighs 1, so a total is less only if it is 0. That query gives 0 / `least_total`."""
        divisor: tw.Tensor = tw.maximum(self.total, least_total)
        return self.mixed * (1 / divisor) if has_short_steps() else self.mixed / divisor

    def log_sum_exp(self) -> tw.Tensor:
        return (self.peak + tw.log(self.total))[..., 0]


def has_short_steps() -> bool:
    """Whether products stay on chip, a few keys at a time. The vector unit is then the bound, and not memory."""
    return tw.product_width(QUERY_BLOCK, KEY_BLOCK) < KEY_BLOCK


def block_sizes(width: Any) -> tuple[int, int]:
    """The queries and the keys of a block, for values of this width. Fewer, if both products then stay on chip."""
    queries = tw.product_width(max(width, QUERY_BLOCK), KEY_BLOCK)
    if queries == KEY_BLOCK:  # The product with the values cannot, however few they are.
        return QUERY_BLOCK, KEY_BLOCK
    queries = min(queries, QUERY_BLOCK)
    return queries, tw.product_width(queries, KEY_BLOCK)


def waves(trips: Any) -> Any:
    """How many turns the cores take over so many trips of a loop that multiplies."""
    return tw.ceil_div(trips, tw.parts_per_trip(1))


def cheapest_blocks(heads: int, queries: int, keys: int, dim: int, width: int) -> tuple[int, int]:
    """The queries and the keys of a block, where 16-bit queries see all the keys and their products go through GM.

    Its bandwidth is then the bound. A taller block reads the keys less often, and a longer one hands over fewer sums,
    but large blocks fill the last wave less evenly and the pipeline more slowly.
    """

    def moved(height: int, step: int) -> int:
        # Bytes: float32 scores and 16-bit weights are written and read, as the sums are.
        scores, operands, sums = 12 * height * step, 2 * step * (dim + width), 8 * height * width
        steps = waves(heads * tw.ceil_div(queries, height)) * tw.ceil_div(keys, step)
        return int((steps + _FILLING_STEPS) * (scores + operands + sums))

    if keys <= 3 * KEY_BLOCK or max(dim, width) <= _NARROW_HEAD:
        return QUERY_BLOCK, KEY_BLOCK
    # The cube and the vector cores keep pace step by step, so a short last step would take nearly a whole one's time.
    step = tw.ceil_div(keys, tw.ceil_div(keys, 2 * KEY_BLOCK) * _KEY_UNIT) * _KEY_UNIT
    fewest = tw.ceil_div(queries, 2 * QUERY_BLOCK)
    even = (tw.ceil_div(queries, count * _ROW_UNIT) * _ROW_UNIT for count in range(fewest, 2 * fewest))
    height = min([QUERY_BLOCK, *(each for each in even if each > QUERY_BLOCK)], key=lambda each: moved(each, step))
    is_better = moved(height, step) < _LEAST_GAIN * moved(QUERY_BLOCK, KEY_BLOCK)
    return (height, step) if is_better else (QUERY_BLOCK, KEY_BLOCK)


def attend(queries: tw.Tensor, keys: Keys, start: Any, stop: Any, score: Score, step: Any = KEY_BLOCK) -> Running:
    """A block of queries against the keys from `start` to `stop`."""
    rows = queries.shape[0]
    peak, total, mixed = tw.full((rows, 1), _LOWEST), tw.zeros((rows, 1)), tw.zeros((rows, keys.width))
    # A step's sums can wait for the next step's work on columns, and so need no vector function of their own.
    defers, waiting = has_short_steps(), total
    for first in tw.loop(start, stop, step):
        block = keys.block(first, min(step, max(stop - first, 0)))
        scores = score(block.products(queries), first)
        higher = tw.maximum(peak, tw.max(scores, axis=-1, keepdims=True, initial=-math.inf))
        weights, decay = tw.exp(scores - higher), tw.exp(peak - higher)
        if defers:
            peak, total, waiting = higher, (total + waiting) * decay, tw.sum(weights, axis=-1, keepdims=True)
        else:
            peak, total = higher, total * decay + tw.sum(weights, axis=-1, keepdims=True)
        mixed = mixed * decay + block.mixed(weights)
    return Running(peak, total + waiting if defers else total, mixed)


def merged(parts: Running) -> Running:
    """From the same queries against several sets of keys, which lie along the first axis."""
    peak = tw.max(parts.peak, axis=0, initial=_LOWEST)
    decay = tw.exp(parts.peak - peak)
    return Running(peak, tw.sum(parts.total * decay, axis=0), tw.sum(parts.mixed * decay, axis=0))
