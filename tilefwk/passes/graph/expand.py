"""Rewrite gathers and scatters in terms of what the hardware has: see `indexing`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilefwk.ir.graph import Apply, Graph, Loop, Node, Region, Value, map_regions, ops, walk
from tilefwk.passes.graph.builder import Carried, GraphBuilder
from tilefwk.passes.graph.indexing.gathers import gather
from tilefwk.passes.graph.indexing.keys import Surroundings
from tilefwk.passes.graph.indexing.scatters import scatter
from tilefwk.passes.graph.simplify import simplify
from tilefwk.target import Target


def expand(graph: Graph, target: Target) -> Graph:
    builder = GraphBuilder.beside(graph)
    definitions = {node.output: node for node in walk(graph.body) if isinstance(node, Apply)}

    def rewrite(region: Region, around: Surroundings) -> Region:
        def write() -> Carried:
            for node in region.nodes:
                if isinstance(node, Apply) and _is_compound(node):
                    builder.location = node.location
                    node = replace(node, op=ops.Reshape(node.output.shape), inputs=(_expanded(around, node),))
                inside = replace(around, loops=(*around.loops, node)) if isinstance(node, Loop) else around
                builder.nodes.append(map_regions(node, partial(rewrite, around=inside)))
            return region.results

        return builder.region(write)

    body = rewrite(graph.body, Surroundings(builder, definitions, target, graph.signature.deterministic))
    return simplify(replace(graph, body=body))


def _is_compound(node: Node) -> bool:
    return isinstance(node, Apply) and isinstance(node.op, ops.Gather | ops.Scatter)


def _expanded(around: Surroundings, node: Apply) -> Value:
    first, *rest = node.inputs
    if isinstance(node.op, ops.Scatter):
        return scatter(around, node.op, first, rest[0], rest[1:])
    return gather(around, first, rest)
