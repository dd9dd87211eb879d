"""What `storage` needs in order to hand floats of 8 and 4 bits to a cube that takes them as they are.

x = cast(a: float8_e4m3fn) to bfloat16
y = cast(b: float8_e5m2) to bfloat16        =>      z = matmul(bitcast(bytes of a), permute(bitcast(bytes of b)))
z = matmul(x, permute(y))
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilefwk.dtypes import FLOAT8, float32
from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.passes.graph.builder import GraphBuilder
from tilefwk.symbolic import bounds, ceil_div, divides, maximum
from tilefwk.target import SCALES_PER_FRACTAL, Architecture


class NarrowOperands:
    def __init__(self, builder: GraphBuilder, arch: Architecture) -> None:
        self.builder = builder
        self.dtypes = [each for each in FLOAT8 if arch.instructions.takes("matmul", (float32, each, each))]
        self.narrow: dict[Value, Value] = {}  # The same elements, for each value that is known to have only 8 bits.

    def follow(self, node: Apply, bytes_of: Callable[[Value], Value]) -> Apply:
        """The node, or a matmul of the narrow operands in its place. Every wider float holds them exactly."""
        op, narrow = node.op, [self.narrow.get(each) for each in node.inputs]
        match op, narrow:
            case ops.Cast(dtype), _ if dtype.is_float and node.inputs[0].dtype in self.dtypes:
                (source,) = node.inputs
                self.narrow[node.output] = self.builder.apply(ops.Bitcast(source.dtype), bytes_of(source))
            case ops.Cast(dtype), [Value() as source] if dtype.is_float:
                self.narrow[node.output] = source
            case ops.IndexMap(), [Value() as source]:
                self.narrow[node.output] = self.builder.apply(op, source)
            case ops.Matmul(), [Value() as a, Value() as b, *_]:
                return replace(node, inputs=(a, b, *node.inputs[2:]))
        return node


def in_pairs(builder: GraphBuilder, scales: Value) -> Value:
    """Rows of the bytes of block scales, padded if need be to one or more whole pairs."""
    rows, count = scales.shape
    if divides(SCALES_PER_FRACTAL, count) and bounds(count)[0] > 0:
        return scales
    padded = builder.full(scales.dtype, (rows, maximum(1, ceil_div(count, SCALES_PER_FRACTAL)) * SCALES_PER_FRACTAL), 0)
    return builder.put(padded, scales, -1, 0)
