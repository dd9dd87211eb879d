"""How a scan holds its totals, in one or two 32-bit words each, and how it combines them."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tilefwk.dtypes import DataType, float16, float32, int16, int32, int64
from tilefwk.ir.graph.ops import Reduction
from tilefwk.ir.schedule import ScanStage
from tilefwk.ir.tile import Tile
from tilefwk.numerics import EXPONENT_BIAS, FRACTION_WIDTH, SIGN_BIT
from tilefwk.passes.emit.builder import Builder
from tilefwk.passes.emit.dense import in_one_row
from tilefwk.passes.emit.folding import COMBINING
from tilefwk.passes.emit.ordering.words import Words, converted, tile_like
from tilefwk.target import Space

Totals: TypeAlias = tuple[Words, ...]  # A tile for each word.

SAFE_DOUBLINGS = 6

_MOST_EXPONENT = 1 << 24  # So that the sum of a tile's cannot wrap around.


def arithmetic_for(builder: Builder, stage: ScanStage) -> OneWord:
    kind = OneWord if stage.words == 1 else _TwoWords if stage.dtype is int64 else _ScaledProduct
    return kind(builder, stage.reduction, stage.dtype)


class OneWord:
    """float32 or int32, as the vector unit has them."""

    def __init__(self, builder: Builder, reduction: Reduction, dtype: DataType) -> None:
        self.builder, self.reduction, self.dtype = builder, reduction, dtype

    def identity(self) -> list[int]:
        """The bits of each word. Only -0.0 leaves both zeros as they are."""
        value = -0.0 if self.reduction is Reduction.SUM else self.reduction.identity(self.dtype)
        return list(map(int, np.array([value]).astype(self.dtype.numpy).view(np.int32)))

    def from_stored(self, tile: Tile, dtype: DataType) -> Totals:
        """From a tile of `dtype` as it was loaded."""
        by_way_of = [float16] if dtype.itemsize == 1 else [float32] if dtype is int16 else []
        return (Words(self.builder, converted(self.builder, tile, *by_way_of, float32 if dtype.is_float else int32)),)

    def to_stored(self, totals: Totals, dtype: DataType) -> Tile:
        return converted(self.builder, totals[0].seen_as(self.dtype), dtype)

    def combine(self, a: Totals, b: Totals, into: Totals) -> None:
        a[0].apply(COMBINING[self.reduction], b[0], dtype=self.dtype, into=into[0].tile)

    def normalised(self, totals: Totals) -> Totals:
        """The same totals, in a form in which more than 2 ** SAFE_DOUBLINGS of them can be combined."""
        return totals


def _is_below(a: Words, b: Words, difference: Words) -> Words:
    """-1 where taking `b` from `a`, both unsigned, has to borrow. Elsewhere 0."""
    inverse = ~a
    return ((inverse & b) | ((inverse | b) & difference)) >> 31


def _halves(word: Words) -> tuple[Words, Words]:
    """The low and the high 16 bits, each from 0 up."""

    def top_half(bits: Words) -> Words:
        """A shift keeps the sign. So the sign is flipped first, which takes 2**15 off the result."""
        return ((bits + SIGN_BIT) >> 16) + (1 << 15)

    return top_half(word << 16), top_half(word)


class _TwoWords(OneWord):
    """int64, the low word first."""

    def from_stored(self, tile: Tile, dtype: DataType) -> Totals:
        if dtype is not int64:
            (low,) = super().from_stored(tile, dtype)
            return low, low >> 31
        shape = (tile.capacity[0], tile.capacity[1] // 2), (tile.valid[0], tile.valid[1] // 2)
        words = [self.builder.tile(stem, Space.UB, int32, *shape) for stem in ("low", "high")]
        for word, mode in zip(words, ("first", "second"), strict=True):
            self.builder.emit("pick_of_2", in_one_row(word), in_one_row(tile), mode=mode)
        return tuple(Words(self.builder, word) for word in words)

    def to_stored(self, totals: Totals, dtype: DataType) -> Tile:
        """Word `i` of the result is element `i // 2` of the low words or of the high ones, which follow them."""
        builder, (rows, cols), valid = self.builder, totals[0].tile.capacity, totals[0].tile.valid
        both = builder.tile("both", Space.UB, int32, (2 * rows, cols), (2 * rows, cols))
        for place, word in enumerate(totals):
            builder.emit(
                "move",
                replace(word.seen_as(int32), slot=both.slot, offset=place * word.tile.nbytes),
                word.seen_as(int32),
            )
        woven = builder.tile("woven", Space.UB, int32, (rows, 2 * cols), (valid[0], 2 * valid[1]))
        builder.emit("iota", places := tile_like(builder, "places", in_one_row(woven)), 0)
        counter = Words(builder, places)
        sources = counter * (rows * cols) + (counter >> 1) * (1 - 2 * rows * cols)
        builder.emit("gather", in_one_row(woven), both, sources.tile)
        return woven

    def combine(self, a: Totals, b: Totals, into: Totals) -> None:
        if self.reduction is Reduction.SUM:
            low = a[0] + b[0]
            high = a[1] + b[1] - _is_below(low, a[0], b[0])
        elif self.reduction is Reduction.PROD:
            (a0, a1), (b0, b1) = _halves(a[0]), _halves(b[0])
            middle, first = _halves(a1 * b0 + _halves(a0 * b0)[1])
            low, high = a[0] * b[0], a1 * b1 + first + _halves(a0 * b1 + middle)[1] + a[0] * b[1] + a[1] * b[0]
        else:
            borrow = _is_below(a[0], b[0], a[0] - b[0])
            is_less = _is_below(b[1], a[1], a[1] - b[1] + borrow)  # For signed words, the two change places.
            then, otherwise = (b, a) if self.reduction is Reduction.MAX else (a, b)
            low, high = (other + ((one - other) & is_less) for one, other in zip(then, otherwise, strict=True))
        low.copy_to(into[0].tile)
        high.copy_to(into[1].tile)


def _power_of_two(exponent: Words) -> Words:
    return (exponent + EXPONENT_BIAS) << FRACTION_WIDTH


def _scaled(value: Words) -> tuple[Words, Words]:
    """A float over its own power of two, as far as that has an inverse, and the exponent."""
    biased = (value.apply("abs", dtype=float32) >> FRACTION_WIDTH).at_least(1).at_most(2 * EXPONENT_BIAS - 1)
    inverse = biased * -(1 << FRACTION_WIDTH) + ((2 * EXPONENT_BIAS) << FRACTION_WIDTH)
    return value.float_times(inverse), biased + -EXPONENT_BIAS


class _ScaledProduct(OneWord):
    """A float32, and the int32 power of two that scales it. Normalised, it is 1 to 2 in size, 0, or not finite.

    A scan multiplies runs from the middle too, which could overflow where no product from the start does.
    """

    def identity(self) -> list[int]:
        return [*super().identity(), 0]

    def from_stored(self, tile: Tile, dtype: DataType) -> Totals:
        value, first = _scaled(*super().from_stored(tile, dtype))
        if dtype is float16:
            return value, first
        # One factor cannot bring the least and the greatest floats all the way.
        value, second = _scaled(value)
        return value, first + second

    def to_stored(self, totals: Totals, dtype: DataType) -> Tile:
        if dtype is float16:  # What one factor cannot reach is far outside its range.
            factor = _power_of_two(totals[1].at_least(1 - EXPONENT_BIAS).at_most(EXPONENT_BIAS))
            return super().to_stored((totals[0].float_times(factor),), dtype)
        exponent = totals[1].at_least(2 - 2 * EXPONENT_BIAS).at_most(2 * EXPONENT_BIAS)
        half = exponent >> 1
        value = totals[0].float_times(_power_of_two(half)).float_times(_power_of_two(exponent - half))
        return super().to_stored((value,), dtype)

    def combine(self, a: Totals, b: Totals, into: Totals) -> None:
        super().combine(a, b, into)
        a[1].apply("add", b[1], into=into[1].tile)

    def normalised(self, totals: Totals) -> Totals:
        value, exponent = _scaled(totals[0])
        return value, (exponent + totals[1]).at_least(-_MOST_EXPONENT).at_most(_MOST_EXPONENT)
