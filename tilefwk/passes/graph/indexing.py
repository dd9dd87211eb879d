"""Gathers, scatters and flips, as loops that move one slice at a time. DMA can do no more."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tilefwk.ir.common import Dims, Failure, Require
from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.passes.graph.builder import GraphBuilder
from tilefwk.symbolic import Expr, all_of, less, less_equal, select

Definitions = Mapping[Value, Apply]


def flip(builder: GraphBuilder, value: Value, axes: tuple[int, ...]) -> Value:
    for axis in axes:
        last = value.shape[axis] - 1

        def move(index: Expr, result: Value, source: Value = value, axis: int = axis, last: Expr = last) -> Value:
            return builder.put(result, builder.along(source, axis, last - index, 1), axis, index)

        value = builder.carry(last + 1, builder.apply(ops.Empty(value.dtype, value.shape)), move)
    return value


def gather(builder: GraphBuilder, source: Value, indices: Sequence[Value], definitions: Definitions) -> Value:
    lookup = _Lookup(builder, source, indices, definitions)

    def move(position: Dims, place: Dims, result: Value) -> Value:
        return _put(builder, result, position, builder.reshape(_take(builder, source, place), *lookup.piece(position)))

    result = builder.apply(ops.Empty(source.dtype, (*indices[0].shape, *source.shape[len(indices) :])))
    return lookup.loops(range(len(indices[0].shape)), {}, result, move)


def scatter(
    builder: GraphBuilder,
    base: Value,
    values: Value,
    indices: Sequence[Value],
    definitions: Definitions,
    accumulate: bool,
) -> Value:
    lookup = _Lookup(builder, base, indices, definitions)

    def move(position: Dims, place: Dims, result: Value) -> Value:
        piece = builder.reshape(_take(builder, values, position), *lookup.piece(place))
        return _put(
            builder, result, place, builder.map("add", _take(builder, result, place), piece) if accumulate else piece
        )

    # Indices may repeat, so they go in order on one core. Only an axis that merely counts can be shared out.
    axes = range(len(indices[0].shape))
    counted = [axis for axis in axes if indices[0].shape[axis] != 1 and axis in lookup.counted.values()]
    order = [*counted, *(axis for axis in axes if axis not in counted)]
    if counted:
        return lookup.loops(order, {}, base, move)
    return builder.carry(1, base, lambda _, result: lookup.loops(order, {}, result, move), parallel=True)


def _take(builder: GraphBuilder, value: Value, index: Dims) -> Value:
    rest = value.shape[len(index) :]
    return builder.apply(
        ops.Slice((*index, *(0 for _ in rest)), (*(1 for _ in index), *rest), (1,) * len(value.shape)), value
    )


def _put(builder: GraphBuilder, base: Value, index: Dims, piece: Value) -> Value:
    rank = len(base.shape)
    return builder.apply(ops.Update((*index, *(0,) * (rank - len(index))), (1,) * rank), base, piece)


class _Lookup:
    """Walks the positions of some index tensors, and finds the place in `table` that each names."""

    def __init__(self, builder: GraphBuilder, table: Value, indices: Sequence[Value], definitions: Definitions) -> None:
        self.builder, self.table, self.indices = builder, table, indices
        # An index tensor that just counts along one of its axes need not be read.
        self.counted = {
            number: strides.index(1)
            for number, index in enumerate(indices)
            if (strides := _counting_strides(index, definitions))
            and 1 in strides
            and strides.count(0) == len(strides) - 1
        }

    def piece(self, index: Dims) -> Dims:
        return (*(1 for _ in index), *self.table.shape[len(self.indices) :])

    def loops(
        self, axes: Sequence[int], chosen: dict[int, Expr], result: Value, move: Callable[[Dims, Dims, Value], Value]
    ) -> Value:
        if not axes:
            return self._visit(tuple(chosen[axis] for axis in sorted(chosen)), result, move)
        axis, *rest = axes
        if (extent := self.indices[0].shape[axis]) == 1:
            return self.loops(rest, {**chosen, axis: 0}, result, move)
        return self.builder.carry(
            extent, result, lambda index, value: self.loops(rest, {**chosen, axis: index}, value, move)
        )

    def _visit(self, position: Dims, result: Value, move: Callable[[Dims, Dims, Value], Value]) -> Value:
        builder, place, in_range = self.builder, [], []
        for number, (tensor, size) in enumerate(zip(self.indices, self.table.shape, strict=False)):
            index = position[self.counted[number]] if number in self.counted else builder.read(tensor, position)
            in_range.append(all_of(less_equal(-size, index), less(index, size)))
            builder.nodes.append(
                Require(in_range[-1], Failure.BOUNDS, ops.INDEX_OUT_OF_RANGE, (index, size), builder.location)
            )
            place.append(select(less(index, 0), index + size, index))
        # A kernel runs on after a failed guard, and must then touch nothing.
        return builder.branch(all_of(*in_range), lambda: move(position, tuple(place), result), lambda: result)


def _counting_strides(value: Value, definitions: Definitions) -> Dims | None:
    """If `value` is an iota seen through index maps, how much it grows along each axis."""
    node = definitions.get(value)
    if node is None or not isinstance(node.op, ops.Iota | ops.Reshape | ops.Broadcast | ops.Permute):
        return None
    if isinstance(node.op, ops.Iota):
        return (1,)
    strides = _counting_strides(node.inputs[0], definitions)
    moved = None if strides is None else node.op.restride(node.inputs[0].shape, strides)
    return moved and tuple(0 if extent == 1 else stride for extent, stride in zip(value.shape, moved[1], strict=True))
