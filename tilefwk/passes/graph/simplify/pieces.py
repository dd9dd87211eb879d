"""Multiply operands that were joined along K a piece at a time, so that neither is copied.

matmul(concat(a, c), concat(b, d))      =>      matmul(a, b) + matmul(c, d)
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilefwk.dtypes import accumulator_of
from tilefwk.ir.common import with_axis
from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.ir.schedule import LARGE_RESULT
from tilefwk.passes.graph.simplify.rewriter import Simplifier
from tilefwk.passes.graph.simplify.updates import history_of
from tilefwk.symbolic import Facts, bounds, product

_COPIED_FOR_EACH_SUM = 2  # Elements. Fewer cost less than a second product does, unless L0C adds it.


class _Concatenation(NamedTuple):
    """A value that is two `pieces` end to end, seen through some index maps that each keep that axis whole."""

    pieces: tuple[Value, ...]
    axis: int  # Of the pieces, from the end.
    maps: tuple[tuple[Apply, int], ...] = ()  # Each with that axis of its result.


def multiply_in_pieces(simplifier: Simplifier, node: Apply) -> Apply | None:
    a, b, *bias = node.inputs
    left, right = _joined(simplifier, a, -1), _joined(simplifier, b, -2)
    if not left or not right or node.op != ops.Matmul(node.output.dtype):
        return None
    copied = sum(product(piece.shape) for piece in (*left.pieces, *right.pieces))
    sums = product(node.output.shape)
    is_worth_it = bounds(sums)[0] >= LARGE_RESULT or Facts().at_most(_COPIED_FOR_EACH_SUM * sums, copied)
    if not is_worth_it or left.pieces[0].shape[left.axis] != right.pieces[0].shape[right.axis]:
        return None

    def apply(op: ops.Op, *inputs: Value) -> Value:
        output = simplifier.new_value(node, "piece", op.infer(*(each.type for each in inputs)))
        return simplifier.add(replace(node, op=op, inputs=inputs, output=output))

    def operand(joined: _Concatenation, number: int) -> Value:
        value = joined.pieces[number]
        depth = value.shape[joined.axis]
        for step, axis in joined.maps:
            shape = with_axis(step.output.shape, axis, depth)
            value = apply(
                replace(step.op, shape=shape) if isinstance(step.op, ops.Reshape | ops.Broadcast) else step.op, value
            )
        return value

    multiply = ops.Matmul(accumulator_of(a.dtype))
    first = apply(multiply, operand(left, 0), operand(right, 0), *bias)
    total = replace(node, op=ops.Map("add"), inputs=(first, apply(multiply, operand(left, 1), operand(right, 1))))
    if first.dtype is node.output.dtype:
        return total
    return replace(node, op=ops.Cast(node.output.dtype), inputs=(apply(total.op, *total.inputs),))


def _joined(simplifier: Simplifier, value: Value, axis: int) -> _Concatenation | None:
    node = simplifier.definitions.get(value)
    if node is None or simplifier.uses[value] != 1 or not simplifier.is_here(node):
        return None
    if isinstance(node.op, ops.Permute):
        earlier = _joined(simplifier, node.inputs[0], node.op.axes[axis] - len(value.shape))
    elif isinstance(node.op, ops.Reshape | ops.Broadcast) and node.inputs[0].shape[axis:] == value.shape[axis:]:
        earlier = _joined(simplifier, node.inputs[0], axis)
    else:
        return _pieces(simplifier, value, axis)
    return earlier and earlier._replace(maps=(*earlier.maps, (node, axis)))


def _pieces(simplifier: Simplifier, value: Value, axis: int) -> _Concatenation | None:
    root, updates = history_of(simplifier, value)
    if len(updates) != 2 or not simplifier.made_by(root, ops.Empty):
        return None
    first, second = pieces = tuple(update.inputs[1] for update in updates)
    zeros, ones, cut = (0,) * len(value.shape), (1,) * len(value.shape), first.shape[axis]
    is_end_to_end = [each.op for each in updates] == [
        ops.Update(zeros, ones),
        ops.Update(with_axis(zeros, axis, cut), ones),
    ]
    shapes = tuple(with_axis(value.shape, axis, size) for size in (cut, value.shape[axis] - cut))
    return _Concatenation(pieces, axis) if is_end_to_end and (first.shape, second.shape) == shapes else None
