"""What the index tensors of a gather or a scatter do along each of their axes.

In `x[arange(B)[:, None, None], ids[:, :, None], arange(C)]`, with ids of [B, K], the three axes are of three kinds:

    B   a *batch* axis: one index only counts along it, so different positions never meet in the table
    K   a *picked* axis
    C   a *row* axis: it is counted too, and no other index changes along it, so it can move whole
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from tilefwk.dtypes import int32
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, Failure, Require, dense_strides
from tilefwk.ir.graph import Apply, Branch, Loop, Value, ops
from tilefwk.passes.graph.builder import Carried, GraphBuilder
from tilefwk.symbolic import Expr, any_of, ceil_div, equal, intrinsic, less, less_equal, maximum, minimum, product
from tilefwk.target import Target

_ELEMENTWISE = (ops.Map, ops.Where, ops.Cast)
_LOOK_BACK = 6  # Ops, for a broadcast behind an index.
_PICKS_A_REPEAT = 64
_FAR = int32.limits[1]
_FAR_OUT = ops.INDEX_OUT_OF_RANGE.replace("index {}", "an index of 2**31 - 1 or more in size")


@frozen
class Surroundings:
    builder: GraphBuilder
    definitions: dict[Value, Apply]
    target: Target
    deterministic: bool
    loops: tuple[Loop, ...] = ()

    def cores_for(self, cycles: Expr) -> Expr:
        """Each core takes time to start, so the best number goes with the square root of the work."""
        if any(loop.parallel for loop in self.loops):  # The author has shared the cores out already.
            return 1
        best = intrinsic("isqrt64", cycles // math.ceil(self.target.rates.dispatch_us * self.target.clock_mhz))
        return self.builder.let("cores", maximum(1, minimum(self.target.vector_cores, best)))

    def require(self, condition: Expr, index: Expr, size: Expr) -> None:
        guard = Require(condition, Failure.BOUNDS, ops.INDEX_OUT_OF_RANGE, (index, size), self.builder.location)
        self.builder.nodes.append(guard)

    def strides(self, value: Value) -> Dims:
        """Those that `value` has if what it is a view of is dense."""
        node = self.definitions.get(value)
        if node is not None and isinstance(node.op, ops.IndexMap):
            source = node.inputs[0]
            if moved := node.op.restride(source.shape, self.strides(source)):
                return moved[1]
        return dense_strides(value.shape)


class IndexKey:
    """Indices on the leading axes of a table of `sizes`."""

    def __init__(self, around: Surroundings, sizes: Dims, indices: Sequence[Value]) -> None:
        self.around, self.sizes, self.indices, self.shape = around, sizes, indices, indices[0].shape
        self.counted: dict[int, int] = {}  # For an axis of the table, the axis of the indices that counts along it.
        for number, index in enumerate(indices):
            free = [axis for axis in self._counts_along(index, sizes[number]) if axis not in self.counted.values()]
            if free and len(self.counted) < len(indices) - 1:
                self.counted[number] = min(free, key=lambda axis: abs(axis - number))
        self.data = [number for number in range(len(indices)) if number not in self.counted]
        varying = frozenset[int]().union(*(self._varying(indices[number]) for number in self.data))
        rows = [axis for axis in self.counted.values() if axis not in varying]
        self.rows = rows if rows == sorted(rows) else []
        self.batch = [axis for axis in self.counted.values() if axis not in self.rows]
        self.picked = [axis for axis in range(len(self.shape)) if axis not in self.counted.values()]

    def count(self, axes: Collection[int]) -> Expr:
        return product(self.shape[axis] for axis in axes)

    def _counts_along(self, index: Value, size: Expr) -> list[int]:
        """The axes along which it may be said to count from 0 to `size`."""
        steps, node = list[Apply](), self.around.definitions.get(index)
        while node is not None and ops.keeps_a_count(node.op):
            steps, node = [node, *steps], self.around.definitions.get(node.inputs[0])
        if node is None or node.op != ops.Iota(size):
            return []
        strides: Dims = (1,)
        for step in steps:
            if isinstance(step.op, ops.IndexMap):
                if (moved := step.op.restride(step.inputs[0].shape, strides)) is None:
                    return []
                strides = moved[1]
        moving = {axis for axis, stride in enumerate(strides) if stride != 0 and self.shape[axis] != 1}
        return [axis for axis, extent in enumerate(self.shape) if extent == size and moving <= {axis}]

    def _varying(self, value: Value, depth: int = _LOOK_BACK) -> frozenset[int]:
        node = self.around.definitions.get(value)
        if node is not None and isinstance(node.op, ops.Full):
            return frozenset()
        if node is not None and isinstance(node.op, _ELEMENTWISE) and depth:
            return frozenset[int]().union(*(self._varying(each, depth - 1) for each in node.inputs))
        strides = self.around.strides(value)
        return frozenset(axis for axis, stride in enumerate(strides) if stride != 0 and value.shape[axis] != 1)

    def narrowed(self, value: Value, depth: int = _LOOK_BACK) -> Value:
        """An index with a size of 1 along the row axes. What was computed from a broadcast is computed once."""
        builder, node = self.around.builder, self.around.definitions.get(value)
        if all(self.shape[axis] == 1 for axis in self.rows):
            return value
        if node is not None and isinstance(node.op, _ELEMENTWISE) and depth:
            return builder.apply(node.op, *(self.narrowed(each, depth - 1) for each in node.inputs))
        extents = tuple(1 if axis in self.rows else extent for axis, extent in enumerate(self.shape))
        return builder.apply(ops.Slice((0,) * len(extents), extents, (1,) * len(extents)), value)

    def plainly(self) -> list[Value]:
        """The same indices, in which the broadcasts show."""
        spread = self.around.builder.spread
        return [
            spread(self.narrowed(index), self.shape) if number in self.data else index
            for number, index in enumerate(self.indices)
        ]

    def lines(self, number: int) -> Value:
        """An index as a matrix: a row for each position in the batch, with its picks in order."""
        builder, order = self.around.builder, (*self.rows, *self.batch, *self.picked)
        arranged = builder.apply(ops.Permute(order), self.narrowed(self.indices[number]))
        return builder.reshape(arranged, self.count(self.batch), self.count(self.picked))

    def places(self, parts: Sequence[Value], fit_int32: bool) -> Value:
        """For parts of the data indices, the low word of which element of their axes they name. It is not checked."""
        builder, total = self.around.builder, None
        for number, index in zip(self.data, parts, strict=True):
            size, low = self.sizes[number], builder.apply(ops.Cast(int32), index)
            if fit_int32 or index.dtype.itemsize < 8:
                signs = builder.map("shift_right", low, 31)
            else:
                signs = builder.map("multiply", builder.apply(ops.Cast(int32), builder.map("less", index, 0)), -1)
            place = builder.map("subtract", low, builder.map("multiply", signs, size))
            total = place if total is None else builder.map("add", builder.map("multiply", total, size), place)
        assert total is not None
        return total

    def check_if_rows_are_empty(self) -> None:
        """An index is checked as its row moves, and an empty row never does."""
        builder = self.around.builder
        if (is_empty := any_of(*(equal(size, 0) for size in self.sizes[len(self.indices) :]))) == 0:
            return

        def check() -> Carried:
            lines = map(self.lines, self.data)
            self.check([builder.reshape(each, product(each.shape)) for each in lines], 0, 1)
            return ()

        builder.nodes.append(Branch(is_empty, builder.region(check), builder.region(tuple), (), builder.location))

    def check(self, indices: Sequence[Value], core: Expr, cores: Expr) -> None:
        """Guard one core's share of the flat data indices, by their extremes."""
        builder, total = self.around.builder, indices[0].shape[0]
        size = share_of(total, cores)
        count = builder.let("count", maximum(0, minimum(size, total - core * size)))
        for number, index in zip(self.data, indices, strict=True):
            share, width = builder.along(index, 0, core * size, count), self.sizes[number]
            if is_wide := index.dtype.limits[1] > _FAR:  # Saturated, since only int32 is reduced at vector speed.
                share = builder.map("minimum", share, _FAR)
                share = builder.map("maximum", share, max(-_FAR, index.dtype.limits[0]))
            share = builder.apply(ops.Cast(int32), share)
            extremes = [builder.apply(ops.Reduce(kind, (0,)), share) for kind in (ops.Reduction.MIN, ops.Reduction.MAX)]
            low, high = (builder.read(extreme, (0,)) for extreme in extremes)
            # A guard for each end, since a guard runs as soon as what it tests has been read.
            for is_near in (less(-_FAR, low), less(high, _FAR)) if is_wide else ():
                builder.nodes.append(Require(is_near, Failure.BOUNDS, _FAR_OUT, (width,), builder.location))
            self.around.require(less_equal(-width, low), low, width)
            self.around.require(less(high, width), high, width)


def share_of(picks: Expr, parts: Expr) -> Expr:
    return ceil_div(picks, parts * _PICKS_A_REPEAT) * _PICKS_A_REPEAT
