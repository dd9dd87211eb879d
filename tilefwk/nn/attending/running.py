"""The softmax of scores that come a block of keys at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tilefwk as tw
from tilefwk.nn.attending.blocks import KEY_BLOCK, QUERY_BLOCK
from tilefwk.nn.attending.keys import Keys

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
        return self.mixed * (1 / divisor)

    def log_sum_exp(self) -> tw.Tensor:
        return (self.peak + tw.log(self.total))[..., 0]


def attend(queries: tw.Tensor, keys: Keys, start: Any, stop: Any, score: Score, step: Any = KEY_BLOCK) -> Running:
    """A block of queries against the keys from `start` to `stop`."""
    rows = queries.shape[0]
    peak, total, mixed = tw.full((rows, 1), _LOWEST), tw.zeros((rows, 1)), tw.zeros((rows, keys.width))
    # Where products stay on chip, steps are short and starting a vector function is much of one. So a step's sums wait
    # for the next step's work on columns. Long steps have nothing to gain, and no room in UB for the copies.
    defers, waiting = tw.product_width(QUERY_BLOCK, KEY_BLOCK) < KEY_BLOCK, total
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
