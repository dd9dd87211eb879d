"""Rewrite the ops that have no stage of their own into loops over those that do.

y = gather(table, ids)     =>     for i in range(n):
                                      k = ids[i]; require 0 <= k < len(table)
                                      y[i] = table[k]
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir.graph import Apply, Graph, Node, Region, Value, map_regions, ops, walk
from tilefwk.ir.graph.uses import scalar_names
from tilefwk.ir.traversal import find
from tilefwk.names import Names
from tilefwk.passes.graph import indexing
from tilefwk.passes.graph.builder import Carried, GraphBuilder
from tilefwk.passes.graph.simplify import simplify


def expand(graph: Graph) -> Graph:
    if not any(map(_is_compound, walk(graph.body))):
        return graph
    taken = [*(buffer.name for buffer in graph.signature.buffers), *(value.name for value in find(graph.body, Value))]
    builder = GraphBuilder(Names([*taken, *scalar_names(graph)]))
    definitions = {node.output: node for node in walk(graph.body) if isinstance(node, Apply)}

    def rewrite(region: Region) -> Region:
        def write() -> Carried:
            for node in region.nodes:
                if isinstance(node, Apply) and _is_compound(node):
                    builder.location = node.location
                    node = replace(
                        node, op=ops.Reshape(node.output.shape), inputs=(_expanded(builder, node, definitions),)
                    )
                builder.nodes.append(map_regions(node, rewrite))
            return region.results

        return builder.region(write)

    return simplify(replace(graph, body=rewrite(graph.body)))


def _is_compound(node: Node) -> bool:
    return isinstance(node, Apply) and isinstance(node.op, ops.Gather | ops.Scatter | ops.Flip)


def _expanded(builder: GraphBuilder, node: Apply, definitions: indexing.Definitions) -> Value:
    first, *rest = node.inputs
    match node.op:
        case ops.Gather():
            return indexing.gather(builder, first, rest, definitions)
        case ops.Scatter(accumulate):
            return indexing.scatter(builder, first, rest[0], rest[1:], definitions, accumulate)
    assert isinstance(node.op, ops.Flip)
    return indexing.flip(builder, first, node.op.axes)
