"""Rules for a cast from floats to integers, which rounds and saturates by itself. So this is one instruction:

clip(round(x), -128, 127).astype(int32).astype(int8)     =>     cast(x, int8, rounding=rint)
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.numerics import Rounding
from tilefwk.passes.graph.simplify.rewriter import Simplifier

_ROUNDINGS = {"round": Rounding.RINT, "floor": Rounding.FLOOR, "ceil": Rounding.CEIL, "trunc": Rounding.TRUNC}


def _makes_integers(node: Apply) -> bool:
    return node.inputs[0].dtype.is_float and node.output.dtype.is_integer


def _clamp(simplifier: Simplifier, value: Value) -> tuple[Value, float, float] | None:
    """What `value` is the maximum or the minimum of with a constant, and the range that this leaves."""
    match simplifier.definitions.get(value):
        case Apply(ops.Map("maximum" | "minimum" as function), (source, limit)):
            if (number := simplifier.number_in(limit)) is not None and not math.isnan(number):
                return (source, number, math.inf) if function == "maximum" else (source, -math.inf, number)
    return None


def _range_of(simplifier: Simplifier, value: Value) -> tuple[float, float]:
    """NaN aside."""
    if (clamp := _clamp(simplifier, value)) is None:
        return -math.inf, math.inf
    source, low, high = clamp
    least, most = (min(max(end, low), high) for end in _range_of(simplifier, source))
    return least, most


def narrow_directly(simplifier: Simplifier, node: Apply) -> Apply | None:
    """Integers wrap around where floats saturate, but not those that are in range."""
    first, dtype = simplifier.made_by(node.inputs[0], ops.Cast), node.output.dtype
    if first is None or not isinstance(first.op, ops.Cast) or not _makes_integers(first) or not dtype.is_integer:
        return None
    low, high = _range_of(simplifier, first.inputs[0])
    if all(each.limits[0] <= low and high <= each.limits[1] for each in (dtype, first.output.dtype)):
        return replace(node, op=replace(first.op, dtype=dtype), inputs=first.inputs)
    return None


def saturate_in_the_cast(simplifier: Simplifier, node: Apply) -> Apply | None:
    if not _makes_integers(node) or (clamp := _clamp(simplifier, node.inputs[0])) is None:
        return None
    (source, low, high), (least, most) = clamp, node.output.dtype.limits
    return replace(node, inputs=(source,)) if low <= least and most <= high else None


def round_in_the_cast(simplifier: Simplifier, node: Apply) -> Apply | None:
    match simplifier.definitions.get(node.inputs[0]):
        case Apply(ops.Map(function), inputs) if function in _ROUNDINGS and _makes_integers(node):
            return replace(node, op=ops.Cast(node.output.dtype, _ROUNDINGS[function]), inputs=inputs)
    return None
