"""Work a moved pool out again as it was written, where moving it holds only for finite numbers and they are not.

`(a + b) * c` is `a * c + b * c` only for finite numbers: with 2, -1 and infinity, one is infinite and the other NaN.
But wherever they differ in that way, the moved sum is not finite, so it is its own *witness*.

    z = moved pool         =>        z = moved pool
                                     on one block, if the sum of a witness is not finite: z = the pool as it was written

The block reads that flag itself, so the host waits for nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

from tilefwk.dtypes import float32, int32
from tilefwk.ir.graph import Apply, Loop, Node, Region, Value, map_regions, ops, walk
from tilefwk.ir.graph.uses import every_use
from tilefwk.ir.remarks import Reason
from tilefwk.passes.graph.builder import GraphBuilder
from tilefwk.symbolic import not_equal


def or_as_written(
    builder: GraphBuilder, moved: Value, witnesses: Sequence[Value], written: Callable[[], Value]
) -> Value:
    total = reduce(partial(builder.map, "add"), (_total(builder, each) for each in witnesses))
    zero = builder.map("subtract", total, total)
    flag = builder.apply(ops.Cast(int32), builder.map("not_equal", zero, zero))

    def on_a_block(_: object, result: Value) -> Value:
        return builder.branch(not_equal(builder.read(flag, (), if_finite=0), 0), written, lambda: result)

    return builder.carry(1, moved, on_a_block, parallel=True, reason=Reason.FALLBACK)


def is_fallback(node: Node) -> bool:
    return isinstance(node, Loop) and any(remark.reason is Reason.FALLBACK for remark in node.remarks)


def with_fallbacks(body: Region, sums: Container[Value], written: Region, builder: GraphBuilder) -> Region:
    """`written` is the body before those sums moved. Where one has moved through another, only the last is left."""
    makers = {node.output: node for node in walk(written) if isinstance(node, Apply)}
    at_hand = set(every_use(body))

    def as_written(node: Apply) -> Value:
        @cache
        def again(value: Value) -> Value:
            if value in at_hand and value != node.output:
                return value
            return builder.apply(makers[value].op, *map(again, makers[value].inputs))

        return again(node.output)

    def checked(node: Apply) -> Apply:
        moved = builder.apply(node.op, *node.inputs)
        result = or_as_written(builder, moved, [moved], partial(as_written, node))
        return replace(node, op=ops.Reshape(result.shape), inputs=(result,))

    def guarded(region: Region) -> Region:
        nodes = list[Node]()
        for node in region.nodes:
            builder.nodes, builder.location = nodes, node.location
            is_moved = isinstance(node, Apply) and node.output in sums and node.output in makers
            nodes.append(checked(node) if isinstance(node, Apply) and is_moved else map_regions(node, guarded))
        return Region(tuple(nodes), region.results)

    return guarded(body)


def _total(builder: GraphBuilder, value: Value) -> Value:
    every_axis = tuple(range(len(value.shape)))
    return builder.reshape(
        builder.apply(ops.Reduce(ops.Reduction.SUM, every_axis), builder.apply(ops.Cast(float32), value))
    )
