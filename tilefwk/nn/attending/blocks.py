"""How many queries and keys attention takes at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tilefwk as tw
from tilefwk.nn.common import is_static

QUERY_BLOCK = 128
KEY_BLOCK = 512
_DRAINING_STEPS = 2  # The weights are a step behind the scores, and the sums a step behind the weights.


class Blocks(NamedTuple):
    height: Any  # The queries of a block,
    step: Any  # and the keys of each of its steps.


def in_cheapest_blocks(attend: Callable[[Blocks], None], moved: BytesMoved, may_grow: bool) -> None:
    """Static sizes compile one kernel. Others may compile two, and the host picks one and works out its blocks."""
    usual, width = _usual_blocks(moved.width), moved.width
    if not (may_grow and usual.step == KEY_BLOCK and is_static(width) and width <= QUERY_BLOCK):
        attend(usual)
        return
    large = moved.large_blocks()
    gain = moved.of(usual) - moved.of_large(large)
    if moved.keys > usual.step and gain > 0:
        attend(large)
    else:
        attend(usual)


def _usual_blocks(width: Any) -> Blocks:
    """For values of this width. They are smaller on a chip where both products then stay on chip."""
    queries = tw.product_width(max(width, QUERY_BLOCK), KEY_BLOCK)
    if queries == KEY_BLOCK:  # The product with the values cannot, however few they are.
        return Blocks(QUERY_BLOCK, KEY_BLOCK)
    queries = min(queries, QUERY_BLOCK)
    return Blocks(queries, tw.product_width(queries, KEY_BLOCK))


class BytesMoved(NamedTuple):
    """The bytes that a core moves, where 16-bit queries see all the keys and their products go through GM.

    Its bandwidth is then the bound. A taller block reads the keys less often, and a longer step hands over fewer sums,
    but large blocks fill the last wave less evenly and the pipeline more slowly. Any size may be a run-time one.
    """

    heads: Any
    queries: Any
    keys: Any
    dim: Any
    width: Any

    def of(self, blocks: Blocks) -> Any:
        height, step = blocks
        waves = tw.ceil_div(self.heads * tw.ceil_div(self.queries, height), tw.parts_per_trip(1))
        return waves * self._of_block(height, self.keys, step) + _DRAINING_STEPS * self._of_block(height, step, step)

    def of_large(self, blocks: Blocks) -> Any:
        """With few copies in flight, the cores keep pace step by step, so a short last step counts as a whole one."""
        return self._replace(keys=self._padded(blocks.step)).of(blocks)

    def _padded(self, step: Any) -> Any:
        return tw.ceil_div(self.keys, step) * step

    def _of_block(self, height: Any, keys: Any, step: Any) -> Any:
        """Float32 scores and 16-bit weights are written and read, as each step's float32 sums are."""
        return keys * (12 * height + 2 * (self.dim + self.width)) + tw.ceil_div(keys, step) * 8 * height * self.width

    def large_blocks(self) -> Blocks:
        """The best even cut, into blocks that fill the fewest waves and steps, or a few more."""
        steps = [_STEP.even(self.keys, _STEP.fewest(self.keys) + more) for more in range(2)]
        step = _STEP.cheapest(steps, lambda each: self._of_block(_HEIGHT.most, self._padded(each), each))
        heads, cores = max(self.heads, 1), tw.parts_per_trip(1)
        waves = tw.ceil_div(heads * _HEIGHT.fewest(self.queries), cores)
        heights = [_HEIGHT.even(self.queries, (waves + more) * cores // heads) for more in range(4)]
        return Blocks(_HEIGHT.cheapest(heights, lambda each: self.of_large(Blocks(each, step))), step)


class _BlockSide(NamedTuple):
    """The sizes that one side of a large block may have."""

    least: int
    most: int
    unit: int

    def fewest(self, total: Any) -> Any:
        return tw.ceil_div(total, self.most)

    def even(self, total: Any, parts: Any) -> Any:
        return max(self.least, min(tw.ceil_div(total, max(parts, 1) * self.unit) * self.unit, self.most))

    def cheapest(self, sizes: list[Any], cost: Callable[[Any], Any]) -> Any:
        """Each size rides in the low digits of its cost, so that run-time sizes need no branch."""
        count = (self.most - self.least) // self.unit + 1
        best = min([cost(size) * count + (size - self.least) // self.unit for size in sizes])
        return self.least + best % count * self.unit


# UB holds the sums of twice the usual queries beside the work on rows twice as long. A fractal has 16 rows, and a line
# of L2 has 128 scores.
_HEIGHT, _STEP = _BlockSide(QUERY_BLOCK, 2 * QUERY_BLOCK, 16), _BlockSide(KEY_BLOCK, 2 * KEY_BLOCK, 128)
