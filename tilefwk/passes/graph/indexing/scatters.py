"""Scatters on all cores. A sum that may go in any order is left to atomic stores.

Otherwise each place in the table has one *owner*, by a hash of its index. An owner goes through the indices in order
and moves the values that are its own, so repeated indices give the same bits as they would on one core.

    for owner in range(owners):
        marks = hash(indices) == owner                  on the vector unit, packed into words
        for each bit that is set in marks:
            k = indices[bit];  require -N <= k < N
            table[k] = combine(table[k], values[bit])

Every owner looks at every index. The scalar unit would take longer over that than over the moves, hence the marks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilefwk.dtypes import float32, int32, int64
from tilefwk.ir.common import Dims
from tilefwk.ir.graph import Operand, Value, as_value, ops
from tilefwk.ir.remarks import Reason
from tilefwk.numerics import EXPONENT_BIAS, FRACTION_WIDTH
from tilefwk.passes.graph.indexing.keys import IndexKey, Surroundings
from tilefwk.symbolic import (
    Expr,
    all_of,
    any_of,
    bounds,
    ceil_div,
    intrinsic,
    less,
    less_equal,
    maximum,
    minimum,
    not_equal,
    product,
    select,
)
from tilefwk.target import KIB

_MOVE_CYCLES = 300  # A move waits for the store before it, which may be to the same place.
_COMBINING_CYCLES = 700
_BYTES_A_CYCLE = 32
_PART_BYTES = 4 * KIB  # A longer row is shared among cores.
_FEW_MOVES = 24  # Marking them would take longer than sharing them out saves.

_GOLDEN_RATIO = 0x9E3779B1 - (1 << 32)  # Multiplying by it spreads evenly spaced indices evenly.
_HALF_WORD = 24  # Marks are added up in float32, which holds this many bits. Two such sums are read as one int64.
_WORD = 2 * _HALF_WORD
_MOST_WORDS = 128  # That are made at a time.

_Step: TypeAlias = Callable[[Expr, Value], Value]  # From an index and the table, to the table.


def scatter(around: Surroundings, op: ops.Scatter, base: Value, values: Value, indices: Sequence[Value]) -> Value:
    builder, key, dtype = around.builder, IndexKey(around, base.shape, indices), base.dtype
    if _is_sum(op) and ((dtype.is_integer and dtype.itemsize <= 4) or (dtype is float32 and not around.deterministic)):
        key.check_if_rows_are_empty()
        wide = ops.Cast(dtype if dtype.itemsize == 4 else int32)  # Narrow atomics are not said to wrap around.
        total = builder.apply(ops.AtomicAdd(), builder.apply(wide, base), builder.apply(wide, values), *key.plainly())
        return builder.apply(ops.Cast(dtype), total)
    if len(row := base.shape[len(indices) :]) < 2 or not all(
        _ends_in_a_run(around, each, row) for each in (base, values)
    ):
        return _InOrder(key, op, values).into(base)
    # One long row moves in better tiles than a matrix does, and can be shared in any number of parts.
    table, rows = (builder.reshape(each, *each.shape[: -len(row)], product(row)) for each in (base, values))
    return builder.reshape(_InOrder(IndexKey(around, table.shape, indices), op, rows).into(table), *base.shape)


def _is_sum(op: ops.Scatter) -> bool:
    return op.accumulate and op.kind is ops.Reduction.SUM and not op.skip_negative


def _ends_in_a_run(around: Surroundings, value: Value, row: Dims) -> bool:
    return ops.Reshape((product(row),)).restride(row, around.strides(value)[-len(row) :]) is not None


class _InOrder:
    def __init__(self, key: IndexKey, op: ops.Scatter, values: Value) -> None:
        self.key, self.around, self.builder, self.op, self.values = key, key.around, key.around.builder, op, values
        self.lines = [key.lines(number) for number in key.data]
        self.picks = key.count(key.picked)
        # The axes of the table that move whole, each with its axis of `values`.
        self.whole = {number: axis for number, axis in key.counted.items() if axis in key.rows}
        self.whole |= {at: at + len(key.shape) - len(key.indices) for at in range(len(key.indices), len(key.sizes))}
        self.parted = next((axis for axis in self.whole if key.sizes[axis] != 1), None)

    def into(self, base: Value) -> Value:
        builder, key, let = self.builder, self.key, self.builder.let
        batch, row_bytes = key.count(key.batch), product(key.sizes[axis] for axis in self.whole) * base.dtype.itemsize
        # One move has no order to keep, so the planner can cut it up as it does the stages around it.
        if batch * self.picks == 1 and not self.around.loops:
            whole = 0, 1 if self.parted is None else key.sizes[self.parted]
            return builder.carry(1, base, lambda _, table: self._visit(0, 0, whole, table))
        move = (_COMBINING_CYCLES if self.op.accumulate else _MOVE_CYCLES) + row_bytes // _BYTES_A_CYCLE
        spare = let("cores", maximum(1, self.around.cores_for(batch * self.picks * move) // maximum(1, batch)))
        length = 1 if self.parted is None else key.sizes[self.parted]
        parts = let("parts", maximum(1, minimum(spare, length, row_bytes // _PART_BYTES)))
        owners = 1 if bounds(self.picks)[1] <= _FEW_MOVES else let("owners", maximum(1, spare // parts))
        step = let("step", ceil_div(length, parts))

        def work(item: Expr, table: Value) -> Value:
            line, start = let("line", item // (parts * owners)), let("start", item // owners % parts * step)
            extent = length if parts == 1 else let("length", maximum(0, minimum(step, length - start)))

            def visit(pick: Expr, table: Value) -> Value:
                return self._visit(line, pick, (start, extent), table)

            if owners == 1:
                return builder.carry(self.picks, table, visit, parallel=False)
            return self._owned(line, let("owner", item % owners), owners, table, visit)

        result = builder.carry(batch * parts * owners, base, work, parallel=True)
        builder.remark(Reason.DETERMINISTIC if _is_sum(self.op) and base.dtype is float32 else Reason.IN_ORDER)
        return result

    def _owned(self, line: Expr, owner: Expr, owners: Expr, table: Value, visit: _Step) -> Value:
        builder, let = self.builder, self.builder.let
        most = int(min(_MOST_WORDS, bounds(ceil_div(self.picks, _WORD))[1])) * _WORD

        def chunk(number: Expr, table: Value) -> Value:
            count = let("count", maximum(1, minimum(most, self.picks - number * most)))
            window = ops.Slice((line, number * most), (1, count), (1, 1))
            indices = [builder.reshape(builder.apply(window, lines), count) for lines in self.lines]
            words = self._packed(self._marks(indices, owner, owners), most)

            def each_word(at: Expr, word: Expr, table: Value) -> list[Operand]:
                def take(_: Expr, word: Expr, table: Value) -> list[Operand]:
                    lowest = let("lowest", intrinsic("and64", word, -word))
                    return [word - lowest, visit(let("pick", number * most + at * _WORD + _place_of(lowest)), table)]

                _, written = builder.loop(_WORD, [word, table], take, parallel=False, until_zero=0)
                return [builder.read(words, (minimum(at + 1, words.shape[0] - 1),)), written]

            # The first read waits for all stores so far, the words' among them. Ahead of the loop, it does so once.
            first = builder.read(words, (0,))
            return as_value(builder.loop(words.shape[0], [first, table], each_word, parallel=False)[1])

        return builder.carry(ceil_div(self.picks, most), table, chunk, parallel=False)

    def _marks(self, indices: Sequence[Value], owner: Expr, owners: Expr) -> Value:
        """Even an index out of range has an owner, who reports it."""
        combine = self.builder.map
        hashed = combine(
            "and",
            combine("shift_right", combine("multiply", self.key.places(indices, fit_int32=False), _GOLDEN_RATIO), 16),
            0xFFFF,
        )
        marks = combine("equal", combine("shift_right", combine("multiply", hashed, owners), 16), owner)
        for index in indices if self.op.skip_negative else ():
            marks = combine("and", marks, combine("less_equal", self.builder.full(index.dtype, index.shape, 0), index))
        return marks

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

    def _visit(self, line: Expr, pick: Expr, part: tuple[Expr, Expr], table: Value) -> Value:
        builder, key, skips = self.builder, self.key, self.op.skip_negative
        position = _unflattened(line, key.batch, key.shape) | _unflattened(pick, key.picked, key.shape)
        place = {number: position[axis] for number, axis in key.counted.items() if axis in key.batch}
        indices = [builder.read(lines, (line, pick)) for lines in self.lines]
        in_range, negative = [], [less(index, 0) for index in indices if skips]
        for number, index in zip(key.data, indices, strict=True):
            size = key.sizes[number]
            in_range.append(all_of(less_equal(0 if skips else -size, index), less(index, size)))
            self.around.require(any_of(*negative, in_range[-1]), index, size)
            place[number] = index if skips else select(less(index, 0), index + size, index)

        def move() -> Value:
            target = _window(table.shape, place, self.parted, part)
            given = _window(self.values.shape, position, None if self.parted is None else self.whole[self.parted], part)
            piece = builder.reshape(builder.apply(given, self.values), *target.extents)
            if self.op.accumulate:
                piece = builder.map(self.op.kind.value, builder.apply(target, table), piece)
            return builder.apply(ops.Update(target.starts, target.steps), table, piece)

        # A kernel runs on after a failed guard, and must then touch nothing.
        return builder.branch(all_of(*in_range), move, lambda: table)


def _place_of(bit: Expr) -> Expr:
    """Which mark a power of two is, a binary digit at a time."""
    bits = [1 << half * 32 + place for half in range(2) for place in range(_HALF_WORD)]
    digits = (1 << power for power in range((_WORD - 1).bit_length()))
    masks = {digit: sum(each for place, each in enumerate(bits) if place & digit) for digit in digits}
    return sum(digit * not_equal(intrinsic("and64", bit, mask), 0) for digit, mask in masks.items())


def _unflattened(flat: Expr, axes: Sequence[int], shape: Dims) -> dict[int, Expr]:
    position: dict[int, Expr] = {}
    for axis in reversed(axes):
        extent = maximum(1, shape[axis])
        position[axis], flat = (flat, 0) if axis == axes[0] else (flat % extent, flat // extent)
    return position


def _window(shape: Dims, fixed: dict[int, Expr], parted: int | None, part: tuple[Expr, Expr]) -> ops.Slice:
    spans = [(fixed[axis], 1) if axis in fixed else part if axis == parted else (0, n) for axis, n in enumerate(shape)]
    return ops.Slice(tuple(start for start, _ in spans), tuple(extent for _, extent in spans), (1,) * len(shape))
