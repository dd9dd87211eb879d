"""How each owner of a scatter finds its own picks. The scalar unit is too slow to look at every index.

A scalar read takes a trip to L2, unless an earlier launch wrote the data and its line is in the cache. Marks that are
made in the scatter's own launch cost two trips for each pick. Picks that a launch before has sorted cost next to none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tilefwk.dtypes import float32, int16, int32, int64
from tilefwk.ir.graph import Operand, Value, as_value, ops
from tilefwk.numerics import EXPONENT_BIAS, FRACTION_WIDTH
from tilefwk.passes.graph.builder import Carried
from tilefwk.passes.graph.indexing.keys import IndexKey
from tilefwk.symbolic import Expr, bounds, ceil_div, intrinsic, less, less_equal, maximum, minimum, not_equal

_GOLDEN_RATIO = 0x9E3779B1 - (1 << 32)  # Multiplying by it spreads evenly spaced indices evenly.
_HASH_BITS = 14
_SKIPPED = 1 << _HASH_BITS  # Above every hash, so it has no owner.

_HALF_WORD = 24  # Marks are added up in float32, which holds this many bits. Two such sums are read as one int64.
_WORD = 2 * _HALF_WORD
_MOST_WORDS = 128  # That are made at a time.

_LONGEST_SEGMENT = 2048
_PICKS_FOR_A_SEGMENT = 70  # One more segment costs the owners what sorting this many picks does.

# From a pick, its indices and the table, to the table.
Move: TypeAlias = Callable[[Expr, Sequence[Expr], Value], Value]


class _Picks:
    def __init__(self, key: IndexKey, lines: Sequence[Value], owners: Expr, skips_negative: bool) -> None:
        self.key, self.builder, self.lines, self.count = key, key.around.builder, lines, key.count(key.picked)
        self.owners, self.skips_negative = owners, skips_negative

    def _indices(self, line: Expr, start: Expr, count: Expr) -> list[Value]:
        window = ops.Slice((line, start), (1, count), (1, 1))
        return [self.builder.reshape(self.builder.apply(window, lines), count) for lines in self.lines]

    def _hashes(self, indices: Sequence[Value]) -> Value:
        """Even an index out of range has one, and so an owner who reports it."""
        builder, combine = self.builder, self.builder.map
        mixed = combine("multiply", self.key.places(indices, fit_int32=False), _GOLDEN_RATIO)
        hashes = combine("add", combine("shift_right", mixed, 32 - _HASH_BITS), _SKIPPED // 2)
        for index in indices if self.skips_negative else ():
            skipped = builder.full(int32, index.shape, _SKIPPED)
            hashes = builder.apply(ops.Where(), combine("less", index, 0), skipped, hashes)
        return hashes


class MarkedPicks(_Picks):
    """Every owner hashes every index on its vector unit, and packs the answers into words.

    marks = owner_of(hash(indices)) == owner
    for each bit that is set in marks: move(bit)
    """

    def visit(self, line: Expr, pick: Expr, table: Value, move: Move) -> Value:
        return move(pick, [self.builder.read(lines, (line, pick)) for lines in self.lines], table)

    def each(self, line: Expr, owner: Expr, table: Value, move: Move) -> Value:
        builder, let, picks = self.builder, self.builder.let, self.count
        if self.owners == 1:
            return builder.carry(picks, table, lambda pick, table: self.visit(line, pick, table, move), parallel=False)
        most = int(min(_MOST_WORDS, bounds(ceil_div(picks, _WORD))[1])) * _WORD

        def chunk(number: Expr, table: Value) -> Value:
            count = let("count", maximum(1, minimum(most, picks - number * most)))
            scaled = builder.map("multiply", self._hashes(self._indices(line, number * most, count)), self.owners)
            words = self._packed(builder.map("equal", builder.map("shift_right", scaled, _HASH_BITS), owner), most)

            def each_word(at: Expr, word: Expr, table: Value) -> list[Operand]:
                def take(_: Expr, word: Expr, table: Value) -> list[Operand]:
                    lowest = let("lowest", intrinsic("and64", word, -word))
                    pick = let("pick", number * most + at * _WORD + _place_of(lowest))
                    return [word - lowest, self.visit(line, pick, table, move)]

                _, written = builder.loop(_WORD, [word, table], take, parallel=False, until_zero=0)
                return [builder.read(words, (minimum(at + 1, words.shape[0] - 1),)), written]

            # The first read waits for all stores so far, the words' among them. Ahead of the loop, it does so once.
            first = builder.read(words, (0,))
            return as_value(builder.loop(words.shape[0], [first, table], each_word, parallel=False)[1])

        return builder.carry(ceil_div(picks, most), table, chunk, parallel=False)

    def _packed(self, marks: Value, most: int) -> Value:
        builder, (count,) = self.builder, marks.shape
        words = builder.let("words", ceil_div(count, _WORD))
        flags = builder.put(builder.full(float32, (most,), 0), builder.apply(ops.Cast(float32), marks), 0, 0)
        halves = builder.along(builder.reshape(flags, most // _HALF_WORD, _HALF_WORD), 0, 0, 2 * words)
        exponents = builder.map(
            "shift_left", builder.map("add", builder.counting((_HALF_WORD,)), EXPONENT_BIAS), FRACTION_WIDTH
        )
        weighted = builder.map("multiply", halves, builder.apply(ops.Bitcast(float32), exponents))
        sums = builder.apply(ops.Cast(int32), builder.apply(ops.Reduce(ops.Reduction.SUM, (1,)), weighted))
        return builder.apply(ops.Repack(int64), builder.reshape(sums, 2 * words))


def _place_of(bit: Expr) -> Expr:
    """Which mark a power of two is, a binary digit at a time."""
    bits = [1 << (half * 32 + place) for half in range(2) for place in range(_HALF_WORD)]
    digits = (1 << power for power in range((_WORD - 1).bit_length()))
    masks = {digit: sum(each for place, each in enumerate(bits) if place & digit) for digit in digits}
    return sum(digit * not_equal(intrinsic("and64", bit, mask), 0) for digit, mask in masks.items())


class SortedPicks(_Picks):
    """A launch sorts segments of one line by their hashes, so an owner's picks in each lie side by side.

    for segment in segments: picks = argsort(hash(indices)), with where each owner's start
    for owner in owners, for segment in segments:
        for each pick that is the first with its hash: move(pick)       these places differ, so no move waits
        for each other pick: move(pick)
    """

    def __init__(self, key: IndexKey, lines: Sequence[Value], owners: Expr, skips_negative: bool) -> None:
        super().__init__(key, lines, owners, skips_negative)
        builder, let, cores = self.builder, self.builder.let, key.around.target.vector_cores
        wanted = maximum(1, minimum(cores, intrinsic("isqrt64", self.count // _PICKS_FOR_A_SEGMENT)))
        self.size = let("share", minimum(_LONGEST_SEGMENT, maximum(1, ceil_div(self.count, 32 * wanted)) * 32))
        self.segments = let("segments", ceil_div(self.count, self.size))
        most = maximum(cores, ceil_div(self.count, _LONGEST_SEGMENT))
        dtypes = int32, *(each.dtype if each.dtype.itemsize > 2 else int32 for each in lines)
        rooms = [ops.Empty(int32, (cores + 1, most)), *(ops.Empty(dtype, (self.count,)) for dtype in dtypes)]
        made = builder.loop(self.segments, [*map(builder.apply, rooms)], self._sort, parallel=True)
        self.starts, self.picks, *self.indices = map(as_value, made)

    def _sort(self, segment: Expr, starts: Value, picks: Value, *lists: Value) -> Carried:
        """A pick whose hash is that of the one before is stored as its complement."""
        builder, combine, first = self.builder, self.builder.map, segment * self.size
        count = builder.let("count", maximum(1, minimum(self.size, self.count - first)))
        indices = self._indices(0, first, count)
        keys = builder.apply(ops.Cast(int16), self._hashes(indices))
        order, hashes = (builder.apply(ops.Sort(count, gives=gives), keys) for gives in (None, 0))
        starts = builder.put(starts, self._ranks(keys), 1, segment)  # While the sort's results are on their way.

        picks = builder.put(picks, builder.along(order, 0, 0, 1), 0, first)
        is_repeat = combine("equal", *(builder.along(hashes, 0, start, count - 1) for start in (0, 1)))
        later = builder.along(order, 0, 1, count - 1)
        complements = combine("subtract", builder.full(int32, later.shape, -1), later)
        picks = builder.put(picks, builder.apply(ops.Where(), is_repeat, complements, later), 0, first + 1)
        found = (
            builder.put(room, builder.apply(ops.Lookup(), builder.apply(ops.Cast(room.dtype), index), order), 0, first)
            for room, index in zip(lists, indices, strict=True)
        )
        return starts, picks, *found

    def _ranks(self, hashes: Value) -> Value:
        """For each owner and one more, how many of the hashes belong to those before it."""
        builder, shape = self.builder, (self.owners + 1, *hashes.shape)
        scaled = builder.map("multiply", builder.apply(ops.Cast(float32), hashes), self.owners)
        limits = builder.apply(ops.Cast(float32), builder.map("multiply", builder.counting(shape, 0), _SKIPPED))
        gaps = builder.map("subtract", limits, scaled)  # Whole numbers, so clipping them is cheaper than a select.
        is_before = builder.map("minimum", builder.map("maximum", gaps, 0), 1)
        return builder.apply(ops.Cast(int32), builder.apply(ops.Reduce(ops.Reduction.SUM, (1,)), is_before))

    def each(self, line: Expr, owner: Expr, table: Value, move: Move) -> Value:
        builder = self.builder

        def segment(number: Expr, table: Value) -> Value:
            low, high = (builder.read(self.starts, (owner + end, number)) for end in (0, 1))
            first = number * self.size

            def step(repeats: bool, at: Expr, table: Value) -> Value:
                place = builder.let("place", first + low + at)
                stored = builder.read(self.picks, (place,))

                def moved() -> Value:
                    pick = builder.let("pick", first + (-1 - stored if repeats else stored))
                    return move(pick, [builder.read(each, (place,)) for each in self.indices], table)

                return builder.branch(less(stored, 0) if repeats else less_equal(0, stored), moved, lambda: table)

            table = builder.carry(high - low, table, partial(step, False), parallel=True)
            return builder.carry(high - low, table, partial(step, True), parallel=False)

        return builder.carry(self.segments, table, segment, parallel=False)
