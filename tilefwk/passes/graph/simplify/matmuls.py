"""Rules that move into a matmul what comes just before or after it.

a = matmul(x, w)                       c = matmul(x, w, bias) as float16
b = add(a, broadcast(bias))     =>
c = cast(b) to float16
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilefwk.dtypes import DataType, accumulator_of, bfloat16, float16, float32, int8, int32
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.numerics import Rounding
from tilefwk.passes.graph.simplify.finishing import RELU, Pointwise, as_pointwise, finished
from tilefwk.passes.graph.simplify.rewriter import Simplifier
from tilefwk.symbolic import bounds

_MOST_STEPS = 8  # Of all that the cube can do to a product.
_MOST_INT8_TERMS = (1 << 31) // 128**2 - 1  # Their sum still fits in int32.
_FEW_ROWS = 32  # Three times as many still leave the cube waiting for the weight.
_ROWS_TO_A_SIDE = 8  # With more rows, their three products would move as many bytes as a widened weight does.
_LARGE_WEIGHT = 1 << 21  # Elements. A smaller one is widened in less time than the two more stages take.
_LARGEST = (2 - 2**-23) * 2.0**127
_NEGLIGIBLE = 2.0**-40


def _before_widening(simplifier: Simplifier, value: Value) -> list[Apply]:
    """The cast that made a float32 value of a narrower one, and the index maps since. Empty if there is none."""
    node = simplifier.definitions.get(value)
    if node is not None and isinstance(node.op, ops.IndexMap):
        return [*earlier, node] if (earlier := _before_widening(simplifier, node.inputs[0])) else []
    return [node] if node is not None and isinstance(node.op, ops.Cast) and node.inputs[0].dtype.itemsize < 4 else []


def _holds(narrow: DataType, dtype: DataType) -> bool:
    """Either 16-bit float holds every integer of 8 bits, but neither the other one nor int16."""
    return dtype is narrow or dtype.itemsize == 1


def _unwidened(simplifier: Simplifier, node: Apply, route: list[Apply], narrow: DataType) -> Value:
    """The operand that a route leads to, in `narrow`."""
    cast, *maps = route
    (value,) = cast.inputs
    for step in [*[replace(cast, op=ops.Cast(narrow))] * (value.dtype is not narrow), *maps]:
        output = simplifier.new_value(node, "operand", TensorType(narrow, step.output.shape))
        value = simplifier.add(replace(step, inputs=(value,), output=output))
    return value


def multiply_before_widening(simplifier: Simplifier, node: Apply) -> Apply | None:
    """The cube sums in float32 anyway, and products of 16-bit floats are exact in it. Sums of int8 are in int32."""
    if node.inputs[0].dtype is not float32:
        return None
    routes = [_before_widening(simplifier, operand) for operand in node.inputs[:2]]
    if not all(routes):
        return None
    dtypes = {route[0].inputs[0].dtype for route in routes}
    is_whole = dtypes == {int8} and len(node.inputs) == 2 and bounds(node.inputs[0].shape[-1])[1] <= _MOST_INT8_TERMS
    is_whole = is_whole and node.op == ops.Matmul(node.output.dtype)
    narrow = int8 if is_whole else bfloat16 if bfloat16 in dtypes else float16
    if not all(_holds(narrow, dtype) for dtype in dtypes):
        return None
    operands = [_unwidened(simplifier, node, route, narrow) for route in routes]
    if not is_whole:
        return replace(node, inputs=(*operands, *node.inputs[2:]))
    sums = simplifier.new_value(node, "sums", TensorType(int32, node.output.shape))
    sums = simplifier.add(replace(node, op=ops.Matmul(int32), inputs=tuple(operands), output=sums))
    return replace(node, op=ops.Cast(node.output.dtype), inputs=(sums,))


def multiply_in_thirds(simplifier: Simplifier, node: Apply) -> Apply | None:
    """A few float32 rows are the sum of three times as many bfloat16 ones. Cutting them up spares widening a weight.

    Each piece has its element's sign, and is finite and not zero if that is, so that infinities come out as they would.
    """
    a, b, *bias = node.inputs
    *batch, m, k = a.shape
    if node.op != ops.Matmul(float32) or a.dtype is not float32 or bias:
        return None
    is_few = bounds(m)[1] <= min(_FEW_ROWS, min(bounds(k)[0], bounds(b.shape[-1])[0]) // _ROWS_TO_A_SIDE)
    if not is_few or bounds(math.prod(b.shape))[0] < _LARGE_WEIGHT or not (route := _before_widening(simplifier, b)):
        return None
    if not _holds(bfloat16, route[0].inputs[0].dtype):
        return None

    def apply(op: ops.Op, *inputs: Value) -> Value:
        output = simplifier.new_value(node, "third", op.infer(*(each.type for each in inputs)))
        return simplifier.add(replace(node, op=op, inputs=inputs, output=output))

    def combine(function: str, x: Value, y: Value | float) -> Value:
        return apply(ops.Map(function), x, y if isinstance(y, Value) else apply(ops.Full(float32, x.shape, y)))

    cut, ones = ops.Cast(bfloat16, Rounding.TRUNC), (1,) * len(a.shape)
    rest = combine("minimum", combine("maximum", a, -_LARGEST), _LARGEST)
    trace, rows = combine("multiply", rest, _NEGLIGIBLE), apply(ops.Empty(bfloat16, (*batch, 3 * m, k)))
    corners = [(*[0] * len(batch), third * m, 0) for third in range(3)]
    rows = apply(ops.Update(corners[0], ones), rows, apply(cut, a))
    for corner in corners[1:]:
        rest = combine("add", combine("subtract", rest, apply(ops.Cast(float32), apply(cut, rest))), trace)
        rows = apply(ops.Update(corner, ones), rows, apply(cut, rest))
    sums = apply(node.op, rows, _unwidened(simplifier, node, route, bfloat16))
    high, middle, low = (apply(ops.Slice(corner, node.output.shape, ones), sums) for corner in corners)
    return replace(node, op=ops.Map("add"), inputs=(combine("add", low, middle), high))


def _sole_matmul(simplifier: Simplifier, value: Value) -> Apply | None:
    """The matmul in this region that makes `value`, with its rows perhaps regrouped, if nothing else uses it."""
    reshape = simplifier.made_by(value, ops.Reshape)
    if reshape and simplifier.uses[value] == 1 and reshape.inputs[0].shape[-1:] == value.shape[-1:]:
        value = reshape.inputs[0]
    matmul = simplifier.made_by(value, ops.Matmul) or simplifier.made_by(value, ops.BlockScaledMatmul)
    return matmul if matmul and simplifier.is_here(matmul) and simplifier.uses[value] == 1 else None


def _in_place_of(simplifier: Simplifier, node: Apply, matmul: Apply) -> Apply:
    """A node that gives the result of `matmul`, which now does the work of `node`, in the shape that `node` had."""
    if matmul.output.shape == node.output.shape:
        return replace(matmul, output=node.output)
    product = simplifier.new_value(node, "product", TensorType(node.output.dtype, matmul.output.shape))
    simplifier.uses[product] = 1
    return replace(node, op=ops.Reshape(node.output.shape), inputs=(simplifier.add(replace(matmul, output=product)),))


def cast_before_permuting(simplifier: Simplifier, node: Apply) -> Apply | None:
    """A product that is permuted and then narrowed can be narrowed on its way out."""
    permute = simplifier.made_by(node.inputs[0], ops.Permute)
    if permute is None or simplifier.uses[permute.output] != 1 or not _sole_matmul(simplifier, permute.inputs[0]):
        return None
    if node.output.dtype.itemsize >= permute.output.dtype.itemsize:
        return None
    narrow = simplifier.new_value(node, "unpermuted", TensorType(node.output.dtype, permute.inputs[0].shape))
    narrow = simplifier.add(replace(node, inputs=permute.inputs, output=narrow))
    return replace(permute, inputs=(narrow,), output=node.output)


def cast_on_the_way_out(simplifier: Simplifier, node: Apply) -> Apply | None:
    matmul = _sole_matmul(simplifier, node.inputs[0])
    assert isinstance(node.op, ops.Cast)
    if matmul is None or not isinstance(op := matmul.op, ops.Matmul | ops.BlockScaledMatmul):
        return None
    if op.dtype is not float32 or not node.op.dtype.is_float or node.op.dtype.is_storage:
        return None
    if node.op.rounding not in (None, Rounding.RINT) or node.op.dtype is float32:
        return None
    # The cast stays, at no cost, so that no bias can later slip in ahead of its rounding.
    product = replace(node, output=simplifier.new_value(node, "narrow", node.output.type))
    narrow = simplifier.add(_in_place_of(simplifier, product, replace(matmul, op=replace(op, dtype=node.op.dtype))))
    simplifier.uses[narrow] = 1
    return replace(node, inputs=(narrow,))


def finish_on_the_way_out(simplifier: Simplifier, node: Apply, propagate_nan: bool) -> Apply | None:
    """Follow back the steps that have no other user. If they start at a matmul, it may be able to take them in."""
    steps: list[Pointwise] = []
    last: Apply | None = node
    while last and len(steps) < _MOST_STEPS:
        if isinstance(last.op, ops.Reshape):
            (value,) = last.inputs
        elif found := as_pointwise(last, simplifier.number_in):
            step, value = found
            steps.insert(0, step)
        else:
            return None
        if matmul := _sole_matmul(simplifier, value):
            op = finished(matmul, steps, propagate_nan) if isinstance(matmul.op, ops.Matmul) else None
            return _in_place_of(simplifier, node, replace(matmul, op=op)) if op else None
        last = simplifier.definitions.get(value) if simplifier.uses[value] == 1 else None
    return None


def rectify_a_convolution(simplifier: Simplifier, node: Apply) -> Apply | None:
    """Only where NaN may become 0."""
    step, value = as_pointwise(node, simplifier.number_in) or (None, node.output)
    maker = simplifier.definitions.get(value)
    if step != RELU or simplifier.graph.signature.propagate_nan or not maker or not isinstance(maker.op, ops.Convolve):
        return None
    is_sole = simplifier.is_here(maker) and simplifier.uses[value] == 1
    return replace(maker, op=replace(maker.op, relu=True), output=node.output) if is_sole else None


def bias_in_the_cube(simplifier: Simplifier, node: Apply) -> Apply | None:
    if node.op != ops.Map("add"):
        return None
    for product, addend in (node.inputs, reversed(node.inputs)):
        matmul, spread = _sole_matmul(simplifier, product), simplifier.made_by(addend, ops.Broadcast)
        if matmul is None or spread is None or len(matmul.inputs) > 2 or matmul.op != ops.Matmul(product.dtype):
            continue
        bias, wide = spread.inputs[0], accumulator_of(matmul.inputs[0].dtype)
        if (reshape := simplifier.made_by(bias, ops.Reshape)) and reshape.inputs[0].shape == bias.shape[-1:]:
            (bias,) = reshape.inputs
        if len(bias.shape) > 1 and set(bias.shape[:-1]) == {1} and bias.dtype is not bfloat16:
            row = simplifier.new_value(node, "row", TensorType(bias.dtype, bias.shape[-1:]))
            bias = simplifier.add(replace(node, op=ops.Reshape(row.shape), inputs=(bias,), output=row))
        # The cube reads no bfloat16 bias, and a launch to widen one would cost what this saves.
        if bias.shape != matmul.output.shape[-1:] or bias.dtype is bfloat16:
            continue
        if bias.dtype is not wide:
            widened = simplifier.new_value(node, "bias", TensorType(wide, bias.shape))
            bias = simplifier.add(replace(node, op=ops.Cast(wide), inputs=(bias,), output=widened))
        return _in_place_of(simplifier, node, replace(matmul, inputs=(*matmul.inputs, bias)))
    return None
