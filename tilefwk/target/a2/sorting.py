"""The vector pipe's sorting instructions. They order *pairs* of words, a float32 key and a payload, greatest key first.

Equal keys keep their order. The vendor does not say where NaN or -0.0 go, so neither may be a key.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilefwk.dtypes import Array, float32, int32, uint32
from tilefwk.target.hardware import Pipe, Space, block_elements
from tilefwk.target.isa.record import Cost, Parameter, Reach, Record, Role, Traversal
from tilefwk.target.isa.rules import COLS, MAX_REPEATS, ROWS, Operands, capacity_at_most, same_extent, same_extents

_RUN = 32
_LISTS = 4
# A list has at most 4095 pairs. Any multiple of 32 would do, and these are at most a quarter apart from 128 on.
_RUN_LENGTHS = sorted({_RUN * factor << doublings for factor in range(1, 9) for doublings in range(4)})

_OUT, _IN = Parameter(Role.WRITE, (Space.UB,)), Parameter(Role.READ, (Space.UB,))


def _sort_groups(dst: Array, keys: Array, payloads: Array, size: int) -> None:
    rows, length = keys.shape
    falling = np.full((rows, -(-length // size), size), np.inf, np.float32)
    np.negative(keys, out=falling.reshape(rows, -1)[:, :length])
    order = falling.argsort(kind="stable") + np.arange(0, length, size)[:, None]
    places = np.arange(rows)[:, None], order.reshape(rows, -1)[:, :length]
    dst[:, 0::2], dst[:, 1::2] = keys[places], payloads[places].view(np.float32)


def _sort_runs(dst: Array, keys: Array, payloads: Array) -> None:
    _sort_groups(dst, keys, payloads, _RUN)


def _merge_runs(dst: Array, src: Array, mode: str) -> None:
    _sort_groups(dst, src[:, 0::2], src[:, 1::2], min(_LISTS * int(mode.removeprefix("of_")), src.shape[1] // 2))


def _whole_runs(operands: Operands) -> str | None:
    pairs, keys = (operand.valid[COLS] for operand in operands[:2])
    if keys % _RUN:
        return f"operand 1 has {keys} valid columns, which are not whole runs of {_RUN}"
    return None if pairs == 2 * keys else f"operand 0 has {pairs} valid columns, but {keys} pairs take {2 * keys}"


def _whole_pairs(operands: Operands) -> str | None:
    words = operands[1].valid[COLS]
    return f"operand 1 has {words} valid columns, which are not whole pairs" if words % 2 else None


RECORDS = (
    # Each run of 32 keys of a row, with their payloads. The vendor's peak is 2 keys a cycle; the header adds a barrier
    # after each row.
    Record(
        "sort_runs",
        Pipe.V,
        (_OUT, _IN, _IN),
        ((float32, float32, int32),),
        _sort_runs,
        "TSORT32({0}, {1}, {2})",
        views=lambda operands: [*operands[:2], replace(operands[2], dtype=uint32)],
        rules=(capacity_at_most(1, COLS, _RUN * MAX_REPEATS),),
        limits=(same_extents(1, 2), same_extent(0, ROWS, 1, ROWS), _whole_runs),
        cost=Cost(16, 0, 20 + 18, Traversal.ROWS),
    ),
    # Each four sorted runs of a row, of the length that the mode names. The last may be fewer, and end in a short run.
    # The vendor's fit is 78 cycles for 128 pairs, and 20 to start. Every row is charged for a ragged end: a second
    # start, and the barrier and the copy that the header adds to it.
    Record(
        "merge_runs",
        Pipe.V,
        (_OUT, _IN, Parameter(Role.SCRATCH, (Space.UB,), Reach.CAPACITY)),
        ((float32, float32),),
        _merge_runs,
        "tw::merge_runs<{mode}>({0}, {1}, {2})",
        modes={f"of_{length}": str(length) for length in _RUN_LENGTHS},
        scratch=lambda operands: (float32, (1, block_elements(float32))),
        limits=(same_extents(0, 1), _whole_pairs),
        cost=Cost(78 / 4, 0, 20 + 20 + 18 + 24, Traversal.ROWS),
    ),
)
