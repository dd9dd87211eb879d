"""Move pools and sums ahead of the work before them, which then has less to do.

    y = convolve(x, w)                       y = convolve(x, w)
    z = max_pool(tanh(y) * c)        =>      z = maximum(tanh(max_pool(y)) * c, tanh(min_pool(y)) * c)

    y = convolve(x, w)                       y = convolve(x, w summed over the pool's taps, with its stride)
    z = sum_pool(y * c + d)          =>      z = y * c + d * taps

The first is exact. The others change only the order of sums and where they are rounded. Both take `c` and `d` to be
finite unless they are constants. It runs before `inline`, while there are still calls that say that they rise.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilefwk.ir.graph import Apply, Graph, Node, Region, Value, map_regions, ops
from tilefwk.ir.graph.dead_code import without_dead_code
from tilefwk.ir.graph.uses import every_use
from tilefwk.passes.graph.builder import GraphBuilder
from tilefwk.passes.graph.pools.chains import Dataflow, Pool
from tilefwk.passes.graph.pools.convolutions import pooled_convolution, summed_convolution
from tilefwk.symbolic import product

_FEWEST_FOR_BOTH_ENDS = 8  # Elements for each window. With fewer, a second pool costs what the chain would save.


def pool_early(graph: Graph) -> Graph:
    """Until nothing moves, since one pool may follow another."""
    while True:
        body = without_dead_code(graph.body)
        moved = _Mover(GraphBuilder.beside(graph), Counter(every_use(body))).region(body)
        if moved == body:
            return replace(graph, body=body)
        graph = replace(graph, body=moved)


class _Mover:
    def __init__(self, builder: GraphBuilder, uses: Counter[Value]) -> None:
        self.builder, self.uses = builder, uses

    def region(self, region: Region) -> Region:
        flow, nodes = Dataflow(region, self.uses), list[Node]()
        for node in region.nodes:
            self.builder.nodes, self.builder.location = [], node.location
            if isinstance(node, Apply) and (result := self._moved(node, flow)):
                nodes += (*self.builder.nodes, replace(node, op=ops.Reshape(result.shape), inputs=(result,)))
            else:
                nodes.append(map_regions(node, self.region))
        return Region(tuple(nodes), region.results)

    def _moved(self, node: Apply, flow: Dataflow) -> Value | None:
        if not node.output.dtype.is_float:
            return None
        if isinstance(node.op, ops.Reduce) and node.op.kind is ops.Reduction.SUM:
            total = self._sum(node.inputs[0], node.op.axes, flow)
        elif (pool := flow.pools.get(node.output)) is None:
            return None
        else:
            total = self._sum_pool(pool, flow) if pool.function == "add" else self._extreme_pool(pool, flow)
        return total and self.builder.apply(ops.Cast(node.output.dtype), total)

    def _extreme_pool(self, pool: Pool, flow: Dataflow) -> Value | None:
        """A monotonic function is greatest at one end of a window's range."""
        chain = flow.chain(pool.source, pool.first_axis, linear=False)
        if not chain.does_work or pool.shrinkage < (2 if chain.rises else _FEWEST_FOR_BOTH_ENDS):
            return None
        root = self.builder.reshape(chain.root, *pool.source.shape)
        functions = [pool.function] if chain.rises else ["maximum", "minimum"]
        first, *others = (chain.applied(self.builder, pool.applied(self.builder, root, each)) for each in functions)
        return self.builder.map(pool.function, first, *others) if others else first

    def _sum_pool(self, pool: Pool, flow: Dataflow) -> Value | None:
        chain = flow.chain(pool.source, pool.first_axis, linear=True)
        if pool.first_axis < 2 or not (convolution := flow.convolution_of(chain)):
            return None
        total = pooled_convolution(self.builder, convolution, pool)
        return total and chain.applied_to_sum(self.builder, total, len(pool.taps))

    def _sum(self, source: Value, axes: tuple[int, ...], flow: Dataflow) -> Value | None:
        if self.uses[source] > 1 or not (spatial := sorted(axis for axis in axes if axis >= 2)):
            return None
        chain = flow.chain(source, spatial[0], linear=True)
        convolution = flow.convolution_of(chain)
        if not convolution or not (total := summed_convolution(self.builder, convolution, spatial)):
            return None
        total = chain.applied_to_sum(self.builder, total, product(source.shape[axis] for axis in spatial))
        return self.builder.apply(ops.Reduce(ops.Reduction.SUM, axes), total)
