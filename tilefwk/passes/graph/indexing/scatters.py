"""Scatters on all cores. A sum that may go in any order is left to atomic stores.

Otherwise each place in the table has one *owner*, by a hash of its index. An owner moves the values for a place in the
order of the indices, so repeated indices give the same bits as they would on one core.

    for owner in range(owners):
        for each pick whose index is its own:           see `owners`
            k = indices[pick];  require -N <= k < N
            table[k] = combine(table[k], values[pick])
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilefwk.dtypes import float32, int32
from tilefwk.ir.common import Dims
from tilefwk.ir.graph import Value, ops
from tilefwk.ir.remarks import Reason
from tilefwk.passes.graph.indexing.keys import IndexKey, Surroundings
from tilefwk.passes.graph.indexing.owners import MarkedPicks, SortedPicks
from tilefwk.symbolic import (
    Expr,
    all_of,
    any_of,
    bounds,
    ceil_div,
    less,
    less_equal,
    maximum,
    minimum,
    product,
    select,
)
from tilefwk.target import KIB

_MOVE_CYCLES = 300  # A move waits for the store before it, which may be to the same place.
_COMBINING_CYCLES = 700
_SORTED_MOVE_CYCLES = 110  # It waits for nothing but the scalar unit.
_BYTES_A_CYCLE = 32
_PART_BYTES = 4 * KIB  # A longer row is shared among cores.
_FEW_MOVES = 24  # Marking them would take longer than sharing them out saves.
_WORTH_SORTING = 360_000  # Cycles of moves that wait. From here, a launch that sorts them takes less than it saves.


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
        self.picks, self.waiting = key.count(key.picked), _COMBINING_CYCLES if op.accumulate else _MOVE_CYCLES
        # The axes of the table that move whole, each with its axis of `values`.
        self.whole = {number: axis for number, axis in key.counted.items() if axis in key.rows}
        self.whole |= {at: at + len(key.shape) - len(key.indices) for at in range(len(key.indices), len(key.sizes))}
        self.parted = next((axis for axis in self.whole if key.sizes[axis] != 1), None)

    def into(self, base: Value) -> Value:
        builder, batch = self.builder, self.key.count(self.key.batch)
        # One move has no order to keep, so the planner can cut it up as it does the stages around it.
        if batch * self.picks == 1 and not self.around.loops:
            whole = 0, 1 if self.parted is None else self.key.sizes[self.parted]
            only = MarkedPicks(self.key, self.lines, 1, self.op.skip_negative)
            return builder.carry(1, base, lambda _, table: only.visit(0, 0, table, partial(self._visit, 0, whole)))
        is_long = all_of(int(batch == 1 and not self.around.loops), less(_WORTH_SORTING // self.waiting, self.picks))
        return builder.branch(is_long, partial(self._shared_out, base, True), partial(self._shared_out, base, False))

    def _shared_out(self, base: Value, sorts: bool) -> Value:
        builder, key, let = self.builder, self.key, self.builder.let
        batch, row_bytes = key.count(key.batch), product(key.sizes[axis] for axis in self.whole) * base.dtype.itemsize
        move = (_SORTED_MOVE_CYCLES if sorts else self.waiting) + row_bytes // _BYTES_A_CYCLE
        spare = let("cores", maximum(1, self.around.cores_for(batch * self.picks * move) // maximum(1, batch)))
        length = 1 if self.parted is None else key.sizes[self.parted]
        parts = let("parts", maximum(1, minimum(spare, length, row_bytes // _PART_BYTES)))
        owners = 1 if bounds(self.picks)[1] <= _FEW_MOVES else let("owners", maximum(1, spare // parts))
        step = let("step", ceil_div(length, parts))
        finder = (SortedPicks if sorts else MarkedPicks)(key, self.lines, owners, self.op.skip_negative)

        def work(item: Expr, table: Value) -> Value:
            line, start = let("line", item // (parts * owners)), let("start", item // owners % parts * step)
            extent = length if parts == 1 else let("length", maximum(0, minimum(step, length - start)))
            return finder.each(line, let("owner", item % owners), table, partial(self._visit, line, (start, extent)))

        result = builder.carry(batch * parts * owners, base, work, parallel=True)
        builder.remark(Reason.DETERMINISTIC if _is_sum(self.op) and base.dtype is float32 else Reason.IN_ORDER)
        return result

    def _visit(self, line: Expr, part: tuple[Expr, Expr], pick: Expr, indices: Sequence[Expr], table: Value) -> Value:
        builder, key, skips = self.builder, self.key, self.op.skip_negative
        position = _unflattened(line, key.batch, key.shape) | _unflattened(pick, key.picked, key.shape)
        place = {number: position[axis] for number, axis in key.counted.items() if axis in key.batch}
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


def _unflattened(flat: Expr, axes: Sequence[int], shape: Dims) -> dict[int, Expr]:
    position: dict[int, Expr] = {}
    for axis in reversed(axes):
        extent = maximum(1, shape[axis])
        position[axis], flat = (flat, 0) if axis == axes[0] else (flat % extent, flat // extent)
    return position


def _window(shape: Dims, fixed: dict[int, Expr], parted: int | None, part: tuple[Expr, Expr]) -> ops.Slice:
    spans = [(fixed[axis], 1) if axis in fixed else part if axis == parted else (0, n) for axis, n in enumerate(shape)]
    return ops.Slice(tuple(start for start, _ in spans), tuple(extent for _, extent in spans), (1,) * len(shape))
