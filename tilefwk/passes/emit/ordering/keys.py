"""Keys for the sorting instructions, which take only floats, and of those neither NaN nor -0.0.

Each key column first becomes an int32 *rank*, which is greater for what comes earlier. There are fewer floats than
ranks, even than those of float32 with its NaN, so a sort takes several stable passes, each by a part of the ranks that
is written as the bits of a normal float.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilefwk.dtypes import float32, int32, uint32
from tilefwk.ir.graph.ops import Reduction
from tilefwk.ir.schedule import Direction, SortColumn
from tilefwk.ir.tile import Tile
from tilefwk.numerics import INFINITY_BITS, LEAST_NORMAL_BITS, SIGN_BIT
from tilefwk.passes.emit.builder import Builder
from tilefwk.passes.emit.folding import reduce_tile
from tilefwk.passes.emit.frame import as_column
from tilefwk.passes.emit.ordering.words import Words, converted, tile_like
from tilefwk.symbolic import Expr, align_up
from tilefwk.target import Space

_DIGIT_BITS = 30
_TWO = 1 << 30  # The bits of that float32.
_SPARE_BITS = 8  # The lowest of a float32, which are 0 in one that was widened from 16 bits.
_CLAMPED = 1 << 25  # How many more ranks there are than normal floats.


class BitField(NamedTuple):
    """Those from `low` up to `high` of a column's ranks."""

    column: SortColumn
    low: int
    high: int


class FloatKey(NamedTuple):
    """The bits of the keys are `words + bias`. The sum is left to the instruction that writes them out."""

    words: Words
    bias: int


def _significant(column: SortColumn) -> BitField:
    assert column.source
    return BitField(column, _SPARE_BITS if column.source.dtype.itemsize == 2 else 0, column.bits or 32)


def digits_of(columns: Sequence[SortColumn]) -> Iterator[list[BitField]]:
    """The keys' bits, cut into what one pass can sort by. The least significant come first."""
    digit, room = list[BitField](), _DIGIT_BITS
    for column, low, high in (_significant(column) for column in reversed(columns) if column.direction):
        while low < high:
            if room == 0:
                yield digit
                digit, room = [], _DIGIT_BITS
            taken = min(room, high - low)
            digit.append(BitField(column, low, low + taken))
            low, room = low + taken, room - taken
    yield digit


def ranks_of(builder: Builder, column: SortColumn, tile: Tile) -> Words:
    if tile.dtype in (int32, uint32):
        ranks = Words(builder, tile) + (SIGN_BIT if tile.dtype is uint32 else 0)
    else:
        bits = Words(builder, converted(builder, tile, float32))
        signed = bits.at_least(0) - (bits + SIGN_BIT).at_least(0)  # From a sign and a magnitude, so both zeros give 0.
        # This takes -inf to the least int32. Negative NaNs wrap around, to join the others above +inf.
        least_nan = INFINITY_BITS - LEAST_NORMAL_BITS + (1 << _significant(column).low)
        ranks = (signed + -LEAST_NORMAL_BITS).at_most(least_nan)
    return ~ranks if column.direction is Direction.RISING else ranks


def digit_key(parts: Iterator[tuple[BitField, Words]]) -> FloatKey:
    """Each part is taken as a signed number, which an arithmetic shift gives."""
    total, place = None, 0
    for (_, low, high), ranks in parts:
        width = high - low
        top = ranks if high == 32 else (ranks << (32 - high)) + SIGN_BIT
        part = (top >> (32 - width)) << place
        total = part if total is None else total + part
        place += width
    assert total
    return FloatKey(total, _TWO)


# The first few of a 32-bit column need only one pass over all of it. Its ranks fit the floats if the outermost at one
# end are clamped, and each row clamps the end that is away from its cut. That picks the right items. A second pass,
# over those alone, clamps the other end and so orders what the first left tied.


def clamping_for(ranks: Words, count: Expr) -> Words:
    """For each row, `_CLAMPED` if its first `count` ranks are none of them negative, and otherwise 0."""
    builder, (rows, length) = ranks.builder, ranks.tile.valid
    negatives = builder.tile("negatives", Space.UB, float32, (1, align_up(ranks.tile.capacity[0], 16)), (1, rows))
    signs = converted(builder, (ranks >> 31).tile, float32)
    reduce_tile(builder, Reduction.SUM, signs, negatives, across=True)
    spare = Words(builder, converted(builder, negatives, int32)) + (length - count + 1)
    return spare.at_least(0).at_most(1) * _CLAMPED


def other_end(clamping: Words) -> Words:
    return clamping * -1 + _CLAMPED


def clamped_key(ranks: Words, clamping: Words) -> FloatKey:
    """Of each row, the least `clamping` ranks tie, and the greatest `_CLAMPED - clamping`."""
    builder, shifted = ranks.builder, tile_like(ranks.builder, "shifted", ranks.tile, int32)
    builder.emit("row_expand_max", shifted, ranks.seen_as(int32), as_column((clamping + SIGN_BIT).tile))
    builder.emit("row_expand_sub", shifted, shifted, as_column(clamping.tile))
    centred = Words(builder, shifted).at_most(~SIGN_BIT - _CLAMPED) + _CLAMPED // 2
    return FloatKey(centred.at_least(~centred) + ((centred >> 31) << 31), LEAST_NORMAL_BITS)
