"""Rules that drop an op that changes nothing, or that work one out on constants."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilefwk.dtypes import float32
from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.numerics import fill
from tilefwk.passes.graph.simplify.rewriter import Simplifier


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
