"""What the cube can do to a product on its way out of L0C, where that changes no answer.

    t = matmul(a, b)
    u = maximum(cast(t) to float32, 0) * 0.25       =>      y = matmul(a, b, relu, scale=0.25) as int8
    y = cast(round(u)) to int8

Three facts limit it. The vendor does not say what this ReLU makes of NaN. A scale keeps 10 bits of its fraction. And a
scaled float16 saturates, where a cast would give an infinity.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilefwk.dtypes import DataType, accumulator_of, float16, float32, int8, uint8
from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.numerics import Rounding
from tilefwk.symbolic import bounds


class Pointwise(NamedTuple):
    """An elementwise op on one tensor, and the number that is its other operand."""

    op: ops.Op
    number: float | None = None


RELU = Pointwise(ops.Map("maximum"), 0)
_ROUNDINGS = Pointwise(ops.Map("round")), Pointwise(ops.Map("round_plus_zero"))
_LARGEST_PRODUCT = 128 * 128  # Of two int8.


def as_pointwise(node: Apply, number_in: Callable[[Value], float | None]) -> tuple[Pointwise, Value] | None:
    """What the node does to a tensor, if all else that it takes is a number, and that tensor."""
    if not isinstance(node.op, ops.Map | ops.Cast):
        return None
    if len(node.inputs) == 1:
        return Pointwise(node.op), node.inputs[0]
    tensor, other = node.inputs
    if node.op in (ops.Map("multiply"), ops.Map("maximum"), ops.Map("minimum")) and number_in(other) is None:
        tensor, other = other, tensor
    if (number := number_in(other)) is None or (number == 0 and math.copysign(1, number) < 0):  # -0.0 is no ReLU.
        return None
    if node.op == ops.Map("divide") and math.frexp(number)[0] == 0.5:  # A power of two has an exact reciprocal.
        return Pointwise(ops.Map("multiply"), 1 / number), tensor
    return Pointwise(node.op, number), tensor


def finished(matmul: Apply, steps: Sequence[Pointwise], propagate_nan: bool) -> ops.Matmul | None:
    """The one op that gives what these steps make of the product, if there is one."""
    op, source = matmul.op, matmul.inputs[0].dtype
    assert isinstance(op, ops.Matmul)
    # Every other step that is taken in keeps both order and zero, so ReLU may stand anywhere among them.
    op = replace(op, relu=op.relu or RELU in steps)
    rest = [step for step in steps if step != RELU]
    if all(step.op == ops.Cast(op.dtype) for step in rest):
        return op if RELU in steps and not (source.is_float and op.dtype.is_float and propagate_nan) else None
    cast = rest.pop().op
    if not isinstance(cast, ops.Cast) or op.dtype is not accumulator_of(source):
        return None
    if cast.dtype in (int8, uint8):  # NaN becomes 0 here, whatever ReLU has made of it.
        is_rounded = _drop_rounding(rest, cast.dtype) or cast.rounding is Rounding.RINT
        return _scaled(op, rest, cast.dtype) if is_rounded else None
    if cast not in (ops.Cast(float16), ops.Cast(float16, Rounding.RINT)) or source.is_float or len(matmul.inputs) > 2:
        return None
    scaled, largest = _scaled(op, rest, float16), bounds(matmul.inputs[0].shape[-1])[1] * _LARGEST_PRODUCT
    return scaled if scaled and scaled.scale and largest * scaled.scale <= float(np.finfo(np.float16).max) else None


def _drop_rounding(steps: list[Pointwise], dtype: DataType) -> bool:
    """Drop the last steps that a cast to the nearest `dtype` does by itself, and say whether one of them rounds."""
    low, high = dtype.limits
    implied, rounds = (*_ROUNDINGS, Pointwise(ops.Map("maximum"), low), Pointwise(ops.Map("minimum"), high)), False
    while steps and steps[-1] in implied:
        rounds |= steps.pop() in _ROUNDINGS
    return rounds


def _scaled(op: ops.Matmul, steps: list[Pointwise], dtype: DataType) -> ops.Matmul | None:
    """If the steps make the sums float32, and then at most multiply them by a scale that the hardware holds."""
    widening = [] if op.dtype is float32 else [Pointwise(ops.Cast(float32))]
    if steps[: len(widening)] != widening:
        return None
    match steps[len(widening) :]:
        case []:
            return replace(op, dtype=dtype, scale=1.0)
        case [Pointwise(ops.Map("multiply"), int() | float() as scale)] if ops.Matmul.holds(scale):
            return replace(op, dtype=dtype, scale=float(scale))
    return None
