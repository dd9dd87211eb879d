"""Rules that drop an op that changes nothing, or that work one out on constants."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilefwk.dtypes import float32, int32, int64
from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.numerics import fill
from tilefwk.passes.graph.simplify.rewriter import Simplifier
from tilefwk.symbolic import Facts, minimum


def drop_identity(_: Simplifier, node: Apply) -> Value | None:
    op, source = node.op, node.inputs[0]
    if isinstance(op, ops.Permute) and op.axes != tuple(range(len(op.axes))):
        return None
    if isinstance(op, ops.Slice | ops.Update) and (set(op.starts) - {0} or set(op.steps) - {1}):
        return None
    return node.inputs[1] if isinstance(op, ops.Update) else source


def compose(simplifier: Simplifier, node: Apply) -> Apply | None:
    first = simplifier.made_by(node.inputs[0], type(node.op))
    if first is None:
        return None
    if isinstance(node.op, ops.Permute) and isinstance(first.op, ops.Permute):
        return replace(node, op=ops.Permute(tuple(first.op.axes[axis] for axis in node.op.axes)), inputs=first.inputs)
    return replace(node, inputs=first.inputs)


def map_a_fill(simplifier: Simplifier, node: Apply) -> Apply | None:
    source = simplifier.made_by(node.inputs[0], ops.Full)
    if source is None or not isinstance(source.op, ops.Full):
        return None
    return replace(node, op=replace(source.op, shape=node.output.shape), inputs=())


def fold_numbers(simplifier: Simplifier, node: Apply) -> Apply | None:
    numbers = []
    for value in node.inputs:
        source = simplifier.made_by(value, ops.Full)
        if source is None or not isinstance(source.op, ops.Full) or not isinstance(source.op.value, int | float):
            return None
        numbers.append(fill((1,), source.op.value, value.dtype))
    result = node.op.reference(*numbers)[0]
    number = float(np.float32(result)) if node.output.dtype.is_float else int(result)
    return replace(node, op=ops.Full(node.output.dtype, node.output.shape, number), inputs=())


def drop_unit_factor(simplifier: Simplifier, node: Apply) -> Value | None:
    is_scaling = node.op in (ops.Map("multiply"), ops.Map("divide")) and node.output.dtype is float32
    return node.inputs[0] if is_scaling and simplifier.number_in(node.inputs[1]) == 1 else None


def drop_exact_cast(simplifier: Simplifier, node: Apply) -> Value | None:
    """A cast to its own dtype only matters after a 16-bit matmul, where it keeps a bias out of the accumulator."""
    (source,) = node.inputs
    maker = simplifier.definitions.get(source)
    is_rounded = maker is None or not isinstance(maker.op, ops.Matmul | ops.Reshape)
    return source if is_rounded or not source.dtype.is_float or source.dtype is float32 else None


def slice_a_progression(simplifier: Simplifier, node: Apply) -> Apply | None:
    """`x[arange(n) * step + start]` needs no index to be read, if it is known to stay within `x`."""
    source, index, *others = node.inputs
    if others or len(index.shape) != 1 or (found := _progression(simplifier, index)) is None:
        return None
    (start, step), size, rest = found, source.shape[0], len(source.shape) - 1
    last = start + (index.shape[0] - 1) * step
    if not (Facts().at_most(last + 1, minimum(size, int32.limits[1])) and Facts().at_most(start, size)):
        return None
    cut = ops.Slice((start, *[0] * rest), node.output.shape, (step, *[1] * rest))
    return replace(node, op=cut, inputs=(source,))


def _progression(simplifier: Simplifier, value: Value) -> tuple[int, int] | None:
    """The start and the step. Nothing on the way is negative, so none has overflowed unless the last has."""
    match simplifier.definitions.get(value):
        case Apply(ops.Iota()):
            return 0, 1
        case Apply(op, (counted,)) if op == ops.Cast(int64):
            return _progression(simplifier, counted)
        case Apply(ops.Map("add" | "multiply" as function), inputs):
            for counted, other in (inputs, inputs[::-1]):
                number = simplifier.number_in(other)
                if isinstance(number, int) and number >= 0 and (found := _progression(simplifier, counted)):
                    start, step = (found[0] + number, found[1]) if function == "add" else (n * number for n in found)
                    return (start, step) if step else None
    return None
