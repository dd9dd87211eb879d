"""A gather of rows stays as it is, and becomes a load. One of single elements loads its table's rows and picks on chip.

    y = take_along_axis(x, i)     =>     for core in range(cores):
                                             for rows in its share: y[rows] = lookup(x[rows], clip(i[rows]) + starts)
                                             require -N <= min(its share of i) and max(its share of i) < N

The vector unit cannot stop a kernel, so it clips what it follows, and the scalar unit sees only the extremes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilefwk.dtypes import float16
from tilefwk.ir.common import Dims
from tilefwk.ir.graph import Value, ops
from tilefwk.passes.graph.indexing.keys import IndexKey, Surroundings, share_of
from tilefwk.symbolic import Expr, all_of, bounds, ceil_div, less, less_equal, maximum, minimum, product
from tilefwk.target import KIB

_MAX_TABLE_BYTES = 64 * KIB  # A block may hold two at once, and needs the rest of UB for tiles.
_TABLE_BYTES = 32 * KIB  # What is loaded at once, if rows are shorter than that.
_MAX_ROWS = 240
# The transfers for a few picks take less than a launch for the lookup, or in a loop, than the round trip for its check.
_FEW_PICKS, _FEW_IN_A_LOOP = 2048, 128
_BYTES_FOR_A_PICK = 2 * KIB  # Of a table, that load in the time that one element's own transfer takes.
_CYCLES_FOR_A_ROW = 80  # And about one for each pick.
_BYTES_A_CYCLE = 48


def gather(around: Surroundings, source: Value, indices: Sequence[Value]) -> Value:
    builder, key = around.builder, IndexKey(around, source.shape, indices)
    if narrow := _before_widening(around, source):
        return builder.apply(ops.Cast(source.dtype), gather(around, narrow, indices))
    key.check_if_rows_are_empty()
    shape = (*key.shape, *source.shape[len(indices) :])
    width, itemsize = product(source.shape[number] for number in key.data), max(2, source.dtype.itemsize)
    is_many = bounds(product(shape))[1] > (_FEW_IN_A_LOOP if around.loops else _FEW_PICKS)
    is_worth_loading = all_of(
        int(is_many and _picks_elements(key, source)),
        less(0, width),
        less_equal(width, _MAX_TABLE_BYTES // itemsize),
        less(width * itemsize, _BYTES_FOR_A_PICK * key.count(key.picked)),
    )
    # Made ahead of the branch, so that either way can write straight to it.
    room = builder.apply(ops.Empty(float16 if source.dtype.itemsize == 1 else source.dtype, shape))
    return builder.branch(
        is_worth_loading,
        lambda: _on_chip(key, source, room),
        lambda: builder.apply(ops.Gather(), source, *key.plainly()),
    )


def _before_widening(around: Surroundings, table: Value) -> Value | None:
    """The same view of what a table was widened from, if it was. Then only what is picked need be converted."""
    node = around.definitions.get(table)
    if node is not None and isinstance(node.op, ops.IndexMap) and (narrow := _before_widening(around, node.inputs[0])):
        around.definitions[view := around.builder.apply(node.op, narrow)] = replace(node, inputs=(narrow,))
        return view
    is_widened = node is not None and node.op == ops.Cast(table.dtype)
    return node.inputs[0] if node and is_widened and node.inputs[0].dtype.itemsize < table.dtype.itemsize else None


def _picks_elements(key: IndexKey, source: Value) -> bool:
    """Whether no axis that could move whole has its neighbours side by side in memory."""
    strides = key.around.strides(source)
    whole = [axis for axis in range(len(strides)) if axis >= len(key.indices) or key.counted.get(axis) in key.rows]
    return not any(strides[axis] in (1, -1) and source.shape[axis] != 1 for axis in whole)


def _on_chip(key: IndexKey, source: Value, room: Value) -> Value:
    """As a matrix: the table has a row for each position along the axes that are not picked."""
    builder, counters = key.around.builder, {axis: number for number, axis in key.counted.items()}
    shape, leading, trailing = room.shape, [*key.batch, *key.rows], range(len(key.indices), len(source.shape))
    table = builder.apply(ops.Permute((*(counters[axis] for axis in leading), *trailing, *key.data)), source)
    table = builder.apply(ops.Cast(room.dtype), table)  # No instruction gathers bytes, and float16 holds them all.
    order = [*leading, *range(len(key.shape), len(shape)), *key.picked]
    height = product(shape[axis] for axis in order if axis not in key.picked)
    picked = _Picker(key, builder.reshape(table, product(source.shape)), height).into(room)
    arranged = builder.reshape(builder.apply(ops.Cast(source.dtype), picked), *(shape[axis] for axis in order))
    return builder.apply(ops.Permute(tuple(map(order.index, range(len(order))))), arranged)


class _Picker:
    """Picks from each of the `height` rows of a flat table."""

    def __init__(self, key: IndexKey, table: Value, height: Expr) -> None:
        self.key, self.table, self.height = key, table, height
        self.around, self.builder = key.around, key.around.builder
        self.lines = [key.lines(number) for number in key.data]
        self.width, self.picks = product(key.sizes[number] for number in key.data), key.count(key.picked)

    def into(self, room: Value) -> Value:
        builder, let, height, picks = self.builder, self.builder.let, self.height, self.picks
        row_bytes = self.width * self.table.dtype.itemsize
        cores = self.around.cores_for(height * (_CYCLES_FOR_A_ROW + picks + row_bytes // _BYTES_A_CYCLE))
        fitting = maximum(1, minimum(_MAX_ROWS, _TABLE_BYTES // maximum(1, row_bytes)))
        waves = maximum(1, ceil_div(height, cores * fitting))
        rows = let("rows", maximum(1, minimum(fitting, ceil_div(height, cores * waves))))
        bands = let("bands", ceil_div(height, rows))
        pieces = let("pieces", maximum(1, cores // maximum(1, bands)))
        cols = picks if pieces == 1 else let("cols", share_of(picks, pieces))
        indices = [self._for_each_row(lines) for lines in self.lines]
        flat = [builder.reshape(lines, product(lines.shape)) for lines in self.lines]
        workers = let("workers", maximum(1, minimum(cores, bands * pieces)))

        def share(core: Expr, result: Value) -> Value:
            def tile(wave: Expr, result: Value) -> Value:
                number = core + wave * workers
                top, left = let("top", number // pieces * rows), let("left", number % pieces * cols)
                across = picks if pieces == 1 else maximum(0, minimum(cols, picks - left))
                extents = let("rows", maximum(1, minimum(rows, height - top))), let("cols", across)
                return builder.apply(ops.Update((top, left), (1, 1)), result, self._tile(indices, (top, left), extents))

            result = builder.carry(ceil_div(bands * pieces - core, workers), result, tile, parallel=False)
            self.key.check(flat, core, workers)
            return result

        return builder.carry(workers, builder.reshape(room, height, picks), share, parallel=True)

    def _for_each_row(self, lines: Value) -> Value:
        builder, (batch, picks) = self.builder, lines.shape
        if batch in (1, self.height):
            return builder.spread(lines, (self.height, picks))
        repeated = builder.spread(
            builder.reshape(lines, batch, 1, picks), (batch, self.height // maximum(1, batch), picks)
        )
        return builder.reshape(repeated, self.height, picks)

    def _tile(self, indices: Sequence[Value], corner: Dims, extents: Dims) -> Value:
        builder, width, itemsize = self.builder, self.width, self.table.dtype.itemsize
        most = min(_MAX_TABLE_BYTES, max(_TABLE_BYTES, bounds(width)[1] * itemsize)) // itemsize
        span = builder.let("span", maximum(1, minimum(int(most), extents[0] * width)))
        parts = [builder.apply(ops.Slice(corner, extents, (1, 1)), index) for index in indices]
        offsets = self.key.places(parts, fit_int32=True)
        offsets = builder.map("minimum", builder.map("maximum", offsets, 0), width - 1)
        if extents[0] != 1:
            offsets = builder.map("add", offsets, builder.map("multiply", builder.counting(extents, 0), width))
        return builder.apply(ops.Lookup(), builder.along(self.table, 0, corner[0] * width, span), offsets)
