"""Work a moved pool out again as it was written, where moving it holds only for finite numbers and they are not.

`(a + b) * c` is `a * c + b * c` only for finite numbers: with 2, -1 and infinity, one is infinite and the other NaN.
But wherever they differ in that way, the moved sum is not finite, so it is its own *witness*.

    z = moved pool         =>        z = moved pool
                                     on one block, if the sum of a witness is not finite: z = the pool as it was written

The block reads that flag itself, so the host waits for nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

from tilefwk.dtypes import float32, int32
from tilefwk.ir.graph import Apply, Loop, Node, Region, Value, map_regions, ops, walk
from tilefwk.ir.graph.uses import every_use
from tilefwk.ir.remarks import Reason
from tilefwk.passes.graph.builder import GraphBuilder
from tilefwk.symbolic import bounds, not_equal, product

_LARGE_PLANE = 256  # Pixels. Sums of fewer would each pay for a short row.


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


def with_fallbacks(body: Region, sums: Iterable[Value], written: Region, builder: GraphBuilder) -> Region:
    """`written` is the body before those sums moved. Where one has moved through another, only the last is left."""
    makers = {node.output: node for node in walk(written) if isinstance(node, Apply)}
    uses, unchecked, witnesses = Counter(every_use(body)), set[Value](), set(sums)

    def follow(region: Region) -> Region:
        """The check waits for the steps that keep a witness one, so that they join its stage."""
        own = {node.output for node in region.nodes if isinstance(node, Apply) and node.output in makers}
        for node in region.nodes:
            map_regions(node, follow)
            if isinstance(node, Apply) and node.output in own:
                passed = {each for each in _passed_on(node) if each in witnesses and each in own and uses[each] == 1}
                witnesses.update([node.output] * bool(passed))
                unchecked.update(passed)
        return region

    follow(body)
    at_hand = uses.keys() - unchecked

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
            is_moved = isinstance(node, Apply) and node.output in makers and node.output in witnesses - unchecked
            nodes.append(checked(node) if isinstance(node, Apply) and is_moved else map_regions(node, guarded))
        return Region(tuple(nodes), region.results)

    return guarded(body)


def _passed_on(node: Apply) -> Sequence[Value]:
    """The operands that make its result infinite or NaN wherever they are."""
    match node.op:
        case ops.Map("add" | "subtract" | "multiply") | ops.Reshape():
            return node.inputs
        case ops.Map("divide"):
            return node.inputs[:1]
        case ops.Cast(dtype) if node.op == ops.Cast(dtype) and dtype.is_float and not dtype.is_storage:
            return node.inputs
    return ()


def _total(builder: GraphBuilder, value: Value) -> Value:
    """Large planes are summed first, which the stage that stores them can do on its way."""
    every_axis, total = tuple(range(len(value.shape))), builder.apply(ops.Cast(float32), value)
    if bounds(product(value.shape[2:]))[0] >= _LARGE_PLANE:
        total = builder.apply(ops.Reduce(ops.Reduction.SUM, every_axis[2:]), total)
    return builder.reshape(builder.apply(ops.Reduce(ops.Reduction.SUM, every_axis), total))
