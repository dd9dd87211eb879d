"""Few queries against many keys: the heads of a group are the rows of one block, and a long sequence is split."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilefwk as tw
from tilefwk.nn.attending.running import KEY_BLOCK, QUERY_BLOCK, Running, merged
from tilefwk.nn.common import is_static

_MOST_PARTS = 32
_FEW_ROWS = 32
_MERGED_ROWS = 8


def decode(
    out: tw.Tensor,
    most_keys: Any,
    visible: Callable[[Any], tuple[Any, Any]],
    attend: Callable[[Any, Any, slice, Any, Any, Any], Running],
    unit: Any = KEY_BLOCK,
    least_total: Any = 1.0,
    grain: Any = KEY_BLOCK // 2,
) -> tw.Tensor:
    """Fills `out`, of [batch, kv_heads, rows, width], and gives each row's log-sum-exp.

    `visible(b)` is the range of a sequence's keys, and `attend(b, head, rows, start, stop, step)` takes some.
    Parts start a multiple of `unit` keys apart, or of `grain` if there would be too few of them for the chip.
    """
    batch, heads, rows, width = out.shape
    blocks = heads * tw.ceil_div(rows, QUERY_BLOCK)
    # Short parts share out more evenly, and long ones leave less to merge. That grows with the rows.
    shortest = unit * (1 + math.isqrt(batch * heads * tw.ceil_div(rows, _FEW_ROWS)) // 3)
    most = max(1, min(most_keys // shortest, _MOST_PARTS))
    step = 2 * unit
    if all(map(is_static, (batch, blocks, most_keys, unit, grain))) and batch * blocks and most_keys >= 2 * unit:
        filling = min(tw.parts_per_trip(batch * blocks), most_keys // grain)
        if filling > most:  # Cores would idle. Each gets one part, so only its steps can overlap.
            most, shortest, unit, step = filling, grain, grain, unit
    lse = tw.empty((batch, heads, rows))
    parts = Running(*(tw.empty((batch, most, heads, rows, columns)) for columns in (1, 1, width)))

    def split(b: Any) -> tuple[Any, Any, Any, Any]:
        """Where the keys start and stop, how many a part has, and the number of parts."""
        start, stop = visible(b)
        size = max(shortest, tw.ceil_div(stop - start, most * unit) * unit)
        return start, stop, size, max(1, min(tw.ceil_div(stop - start, size), most))

    for b in tw.loop(batch, parallel=True):
        start, stop, size, count = split(b)
        for item in tw.loop(count * blocks, parallel=True):
            part, head, top = item // blocks, item % heads, item % blocks // heads * QUERY_BLOCK
            some, first = slice(top, top + QUERY_BLOCK), start + part * size
            running = attend(b, head, some, first, min(first + size, stop), step)
            if count == 1:
                out[b, head, some], lse[b, head, some] = running.result(least_total), running.log_sum_exp()
            else:
                for whole, own in zip(parts, running, strict=True):
                    whole[b, part, head, some] = own
    if most > 1:
        for b in tw.loop(batch, parallel=True):
            for head in tw.loop(heads, parallel=True):
                for top in tw.loop(0, rows, _MERGED_ROWS, parallel=True):
                    some, count = slice(top, top + _MERGED_ROWS), split(b)[-1]
                    if count > 1:
                        running = merged(Running(*(whole[b, :count, head, some] for whole in parts)))
                        out[b, head, some], lse[b, head, some] = running.result(least_total), running.log_sum_exp()
    return lse
