"""Few queries against many keys: the heads of a group are the rows of one block, and a long sequence is split."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilefwk as tw
from tilefwk.nn.attending.blocks import KEY_BLOCK, QUERY_BLOCK
from tilefwk.nn.attending.running import Running, merged
from tilefwk.nn.common import is_static

_MOST_PARTS = 32
_MANY_WAVES = 12  # With more, a fuller last one would gain little more than its merge costs.
_FEW_WAVES = 5  # The same for few rows. They wait on HBM, of which a part of the cores can draw more than its share.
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
    Parts start a multiple of `unit` keys apart, or of `grain` in a last wave that would leave cores idle.
    """
    batch, heads, rows, width = out.shape
    blocks = heads * tw.ceil_div(rows, QUERY_BLOCK)
    # Short parts share out more evenly, and long ones leave less to merge. That grows with the rows.
    shortest = unit * (1 + math.isqrt(batch * heads * tw.ceil_div(rows, _FEW_ROWS)) // 3)
    most = max(1, min(most_keys // shortest, _MOST_PARTS))
    whole, filling = batch, most  # The sequences from `whole` on have up to `filling` parts.
    if all(map(is_static, (batch, blocks, most_keys, unit, grain))) and batch * blocks and most_keys >= 2 * unit:
        whole, filling = _last_wave(batch, blocks, most, most_keys // grain, rows)
    is_uneven = is_static(filling) and filling > most
    step = unit if is_uneven and not whole else 2 * unit  # If each core gets one part, only its steps can overlap.
    first_split = whole if is_static(most) and most == 1 else 0
    lse = tw.empty((batch, heads, rows))
    parts = Running(*(tw.empty((batch - first_split, filling, heads, rows, columns)) for columns in (1, 1, width)))

    def split(b: Any) -> tuple[Any, Any, Any, Any]:
        """Where the keys start and stop, how many a part has, and the number of parts."""
        start, stop = visible(b)
        size, limit = _part_size(stop - start, most, shortest, unit), most
        if is_uneven:  # By arithmetic, since parts under a branch would not be dealt out.
            is_late, shorter = min(max(b - whole + 1, 0), 1), _part_size(stop - start, filling, grain, grain)
            size, limit = max(grain, size + is_late * (shorter - size)), filling
        return start, stop, size, max(1, min(tw.ceil_div(stop - start, size), limit))

    for b in tw.loop(batch, parallel=True):
        start, stop, size, count = split(b)
        for item in tw.loop(count * blocks, parallel=True):
            part, head, top = item // blocks, item % heads, item % blocks // heads * QUERY_BLOCK
            some, first = slice(top, top + QUERY_BLOCK), start + part * size
            running = attend(b, head, some, first, min(first + size, stop), step)
            if count == 1:
                out[b, head, some], lse[b, head, some] = running.result(least_total), running.log_sum_exp()
            else:
                for every, own in zip(parts, running, strict=True):
                    every[b - first_split, part, head, some] = own
    if filling > 1:
        for b in tw.loop(first_split, batch, parallel=True):
            for head in tw.loop(heads, parallel=True):
                for top in tw.loop(0, rows, _MERGED_ROWS, parallel=True):
                    some, count = slice(top, top + _MERGED_ROWS), split(b)[-1]
                    if count > 1:
                        running = merged(Running(*(every[b - first_split, :count, head, some] for every in parts)))
                        out[b, head, some], lse[b, head, some] = running.result(least_total), running.log_sum_exp()
    return lse


def _part_size(keys: Any, parts: Any, least: Any, unit: Any) -> Any:
    return max(least, tw.ceil_div(keys, parts * unit) * unit)


def _last_wave(batch: int, blocks: int, parts: int, most: int, rows: Any) -> tuple[int, int]:
    """How many sequences fill whole waves of cores, and the parts that the others need to fill theirs."""
    wave, items = tw.parts_per_trip(1), blocks * parts
    whole = batch * items // wave * wave // items
    filling = min(wave // (blocks * max(1, batch - whole)), most)
    most_waves = _FEW_WAVES if is_static(rows) and rows <= _FEW_ROWS else _MANY_WAVES
    is_worth_it = whole < batch and filling > parts and batch * items < most_waves * wave
    return (whole, filling) if is_worth_it else (batch, parts)
