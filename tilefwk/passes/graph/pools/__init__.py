"""Move pools and sums ahead of the work before them, which then has less to do.

    y = convolve(x, w)                       y = convolve(x, w)
    z = max_pool(tanh(y) + c)        =>      z = maximum(tanh(max_pool(y)) + c, tanh(min_pool(y)) + c)

    y = convolve(x, w)                       y = convolve(x, w summed over the pool's taps, with its stride)
    z = sum_pool(y * c + d)          =>      z = y * c + d * taps

The first is exact, if any factor is finite. The second changes the order of sums and where they are rounded, and holds
for finite numbers. `fallback` sees to the others. This runs before `inline`, while calls still say that they rise.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

from tilefwk.dtypes import float32
from tilefwk.ir.graph import Apply, Graph, Node, Region, Value, map_regions, ops
from tilefwk.ir.graph.dead_code import without_dead_code
from tilefwk.ir.graph.uses import every_use
from tilefwk.passes.graph.builder import GraphBuilder
from tilefwk.passes.graph.pools.chains import Dataflow
from tilefwk.passes.graph.pools.convolutions import in_whole_fractals, pooled_convolution, summed_convolution
from tilefwk.passes.graph.pools.fallback import is_fallback, or_as_written, with_fallbacks
from tilefwk.symbolic import bounds, product

_FEWEST_FOR_BOTH_ENDS = 8  # Elements for each window. With fewer, a second pool costs what the chain would save.
_FEWEST_REDUCED = 4  # Pixels for each result. With fewer, the idle channels cost what the transpose would.

_Rule = Callable[[GraphBuilder, Apply, Dataflow], Value | None]


def pool_early(graph: Graph) -> Graph:
    builder, written = GraphBuilder.beside(graph), without_dead_code(graph.body)
    body, sums = _settled(written, builder, _moved_sum)
    body, _ = _settled(with_fallbacks(body, sums, written, builder), builder, _moved_extreme)
    return replace(graph, body=_settled(body, builder, _reduced_in_fractals)[0])


def _settled(body: Region, builder: GraphBuilder, rule: _Rule) -> tuple[Region, set[Value]]:
    """Until nothing moves, since one pool may follow another. Also the values that are now made in another way."""
    changed = set[Value]()

    def moved(region: Region) -> Region:
        flow, nodes = Dataflow(region, uses), list[Node]()
        for node in region.nodes:
            builder.nodes, builder.location = [], node.location
            if isinstance(node, Apply) and node.output.dtype.is_float and (result := rule(builder, node, flow)):
                nodes += (*builder.nodes, replace(node, op=ops.Cast(node.output.dtype), inputs=(result,)))
                changed.add(node.output)
            else:
                nodes.append(node if is_fallback(node) else map_regions(node, moved))
        return Region(tuple(nodes), region.results)

    while True:
        uses = Counter(every_use(body))
        if (new := moved(body)) == body:
            return body, changed
        body = without_dead_code(new)


def _moved_extreme(builder: GraphBuilder, node: Apply, flow: Dataflow) -> Value | None:
    """A monotonic function is greatest at one end of a window's range."""
    if (pool := flow.pools.get(node.output)) is None or pool.function == "add" or pool.shrinkage < 2:
        return None
    admits = attrgetter("rises" if pool.shrinkage < _FEWEST_FOR_BOTH_ENDS else "is_monotonic")
    if not (chain := flow.chain(pool.source, pool.first_axis, admits)).does_work:
        return None
    root = builder.reshape(chain.root, *pool.source.shape)
    functions = [pool.function] if chain.rises else ["maximum", "minimum"]
    first, *others = (chain.applied(builder, pool.applied(builder, root, each)) for each in functions)
    moved = builder.map(pool.function, first, *others) if others else first

    def as_written() -> Value:
        """It convolves again, so that the other result can stay within a band. A wider result keeps the two apart."""
        source = root
        if (maker := flow.convolution_of(chain)) and isinstance(maker.op, ops.Convolve):
            wide = builder.apply(replace(maker.op, dtype=float32), *maker.inputs)
            source = builder.apply(ops.Cast(root.dtype), wide)
        return pool.applied(builder, chain.applied(builder, source), pool.function)

    return or_as_written(builder, moved, factors, as_written) if (factors := chain.unknown_factors(builder)) else moved


def _moved_sum(builder: GraphBuilder, node: Apply, flow: Dataflow) -> Value | None:
    if isinstance(node.op, ops.Reduce) and node.op.kind is ops.Reduction.SUM:
        return _summed(builder, node.inputs[0], node.op.axes, flow)
    if (pool := flow.pools.get(node.output)) is None or pool.function != "add" or pool.first_axis < 2:
        return None
    chain = flow.chain(pool.source, pool.first_axis, attrgetter("is_linear"))
    if not (convolution := flow.convolution_of(chain)):
        return None
    total = pooled_convolution(builder, convolution, pool)
    return total and chain.applied_to_sum(builder, total, len(pool.taps))


def _summed(builder: GraphBuilder, source: Value, axes: tuple[int, ...], flow: Dataflow) -> Value | None:
    if flow.uses[source] > 1 or not (spatial := sorted(axis for axis in axes if axis >= 2)):
        return None
    chain = flow.chain(source, spatial[0], attrgetter("is_linear"))
    convolution = flow.convolution_of(chain)
    if not convolution or not (total := summed_convolution(builder, convolution, spatial)):
        return None
    total = chain.applied_to_sum(builder, total, product(source.shape[axis] for axis in spatial))
    return builder.apply(ops.Reduce(ops.Reduction.SUM, axes), total)


def _reduced_in_fractals(builder: GraphBuilder, node: Apply, flow: Dataflow) -> Value | None:
    """A narrow result's idle channels are dropped after a reduction over pixels, which then has no gaps to skip."""
    if not isinstance(node.op, ops.Reduce) or min(node.op.axes, default=0) < 2 or flow.uses[node.inputs[0]] > 1:
        return None
    (source,), shape = node.inputs, node.output.shape
    if bounds(product(source.shape[axis] for axis in node.op.axes))[0] < _FEWEST_REDUCED:
        return None
    convolution = flow.convolution_of(chain := flow.chain(source, 0, lambda _: True))
    if not convolution or not (wider := in_whole_fractals(builder, convolution)):
        return None
    reduced = builder.apply(node.op, chain.applied(builder, wider))
    return builder.apply(ops.Slice((0,) * len(shape), shape, (1,) * len(shape)), reduced)
