"""Rewrite the ops that have no stage of their own into loops over those that do.

y = gather(table, ids)     =>     for i in range(n):
                                      k = ids[i]; require 0 <= k < len(table)
                                      y[i] = table[k]
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import float32, int32
from tilefwk.ir.graph import Apply, Graph, Node, Region, Value, map_regions, ops, walk
from tilefwk.ir.graph.uses import scalar_names
from tilefwk.ir.traversal import find
from tilefwk.names import Names
from tilefwk.passes.graph import indexing, sorting
from tilefwk.passes.graph.builder import Carried, GraphBuilder
from tilefwk.passes.graph.simplify import simplify
from tilefwk.symbolic import bounds, product
from tilefwk.target import Architecture

_LONG_REDUCTION = 1 << 16


def expand(graph: Graph, arch: Architecture) -> Graph:
    if not any(map(_is_compound, walk(graph.body))) and not any(map(_is_long_reduction, graph.body.nodes)):
        return graph
    taken = [*(buffer.name for buffer in graph.signature.buffers), *(value.name for value in find(graph.body, Value))]
    builder = GraphBuilder(Names([*taken, *scalar_names(graph)]))
    definitions = {node.output: node for node in walk(graph.body) if isinstance(node, Apply)}

    def rewrite(region: Region) -> Region:
        def write() -> Carried:
            for node in region.nodes:
                if isinstance(node, Apply) and (
                    _is_compound(node) or (region is graph.body and _is_long_reduction(node))
                ):
                    builder.location = node.location
                    node = replace(
                        node, op=ops.Reshape(node.output.shape), inputs=(_expanded(builder, node, definitions, arch),)
                    )
                builder.nodes.append(map_regions(node, rewrite))
            return region.results

        return builder.region(write)

    return simplify(replace(graph, body=rewrite(graph.body)))


def _is_compound(node: Node) -> bool:
    return isinstance(node, Apply) and isinstance(node.op, ops.Gather | ops.Scatter | ops.Scan | ops.Argsort | ops.Flip)


def _is_long_reduction(node: Node) -> bool:
    """One result from many elements would keep a single core busy."""
    if not (isinstance(node, Apply) and isinstance(node.op, ops.Reduce) and product(node.output.shape) == 1):
        return False
    (source,) = node.inputs
    return source.dtype in (float32, int32) and bounds(product(source.shape))[1] >= _LONG_REDUCTION


def _expanded(builder: GraphBuilder, node: Apply, definitions: indexing.Definitions, arch: Architecture) -> Value:
    first, *rest = node.inputs
    match node.op:
        case ops.Gather():
            return indexing.gather(builder, first, rest, definitions)
        case ops.Scatter(accumulate):
            return indexing.scatter(builder, first, rest[0], rest[1:], definitions, accumulate)
        case ops.Flip(axes):
            return indexing.flip(builder, first, axes)
        case ops.Scan(axis, kind):
            return sorting.scan(builder, first, axis, kind)
        case ops.Argsort(count):
            return sorting.argsort(builder, first, count)
    assert isinstance(node.op, ops.Reduce)
    return _in_two_levels(builder, first, node.op.kind, arch.vector_core_multiple)


def _in_two_levels(builder: GraphBuilder, source: Value, kind: ops.Reduction, count: int) -> Value:
    """Reduce `count` equal shares side by side, then their results, and what was left over."""
    total = product(source.shape)
    flat, share = builder.reshape(source, total), total // count
    shares = builder.reshape(builder.along(flat, 0, 0, share * count), count, share)
    partial = builder.reshape(builder.apply(ops.Reduce(kind, (1,)), shares), count)
    left_over = builder.along(flat, 0, share * count, total % count)
    return builder.map(kind.value, *(builder.apply(ops.Reduce(kind, (0,)), part) for part in (partial, left_over)))
