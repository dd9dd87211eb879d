"""Rewrite the ops that have no stage of their own into loops over those that do.

y = gather(table, ids)     =>     for i in range(n):
                                      k = ids[i]; require 0 <= k < len(table)
                                      y[i] = table[k]
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import float32, int32
from tilefwk.ir import ops
from tilefwk.ir.graph import Apply, Graph, Node, Region, Value, map_regions, walk
from tilefwk.ir.names import Names
from tilefwk.passes.expand import indexing, ordering
from tilefwk.passes.expand.writer import Carried, Writer
from tilefwk.passes.rewriting import find, symbols_of_graph
from tilefwk.symbolic import bounds, product

_LONG_REDUCTION = 1 << 16
_PARTIAL_RESULTS = 240  # A multiple of every chip's vector cores.


def expand(graph: Graph) -> Graph:
    """The same graph object if there is nothing to rewrite."""
    if not any(map(_is_compound, walk(graph.body))) and not any(map(_is_long_reduction, graph.body.nodes)):
        return graph
    taken = [*(buffer.name for buffer in graph.signature.buffers), *(value.name for value in find(graph.body, Value))]
    writer = Writer(Names([*taken, *symbols_of_graph(graph)]))
    definitions = {node.output: node for node in walk(graph.body) if isinstance(node, Apply)}

    def rewrite(region: Region) -> Region:
        def write() -> Carried:
            for node in region.nodes:
                if isinstance(node, Apply) and (
                    _is_compound(node) or (region is graph.body and _is_long_reduction(node))
                ):
                    writer.location = node.location
                    node = replace(
                        node, op=ops.Reshape(node.output.shape), inputs=(_expanded(writer, node, definitions),)
                    )
                writer.nodes.append(map_regions(node, rewrite))
            return region.results

        return writer.region(write)

    return replace(graph, body=rewrite(graph.body))


def _is_compound(node: Node) -> bool:
    return isinstance(node, Apply) and isinstance(node.op, ops.Gather | ops.Scatter | ops.Scan | ops.Argsort | ops.Flip)


def _is_long_reduction(node: Node) -> bool:
    """One result from many elements would keep a single core busy."""
    if not (isinstance(node, Apply) and isinstance(node.op, ops.Reduce) and product(node.output.shape) == 1):
        return False
    (source,) = node.inputs
    return source.dtype in (float32, int32) and bounds(product(source.shape))[1] >= _LONG_REDUCTION


def _expanded(writer: Writer, node: Apply, definitions: indexing.Definitions) -> Value:
    first, *rest = node.inputs
    match node.op:
        case ops.Gather():
            return indexing.gather(writer, first, rest, definitions)
        case ops.Scatter(accumulate):
            return indexing.scatter(writer, first, rest[0], rest[1:], definitions, accumulate)
        case ops.Flip(axes):
            return indexing.flip(writer, first, axes)
        case ops.Scan(axis):
            return ordering.scan(writer, first, axis)
        case ops.Argsort(count):
            return ordering.argsort(writer, first, count)
    assert isinstance(node.op, ops.Reduce)
    return _in_two_levels(writer, first, node.op.kind)


def _in_two_levels(writer: Writer, source: Value, kind: ops.Reduction) -> Value:
    """Fold equal shares side by side, then their results, and what was left over."""
    total = product(source.shape)
    flat, share = writer.reshape(source, total), total // _PARTIAL_RESULTS
    shares = writer.reshape(writer.along(flat, 0, 0, share * _PARTIAL_RESULTS), _PARTIAL_RESULTS, share)
    partial = writer.reshape(writer.apply(ops.Reduce(kind, (1,)), shares), _PARTIAL_RESULTS)
    left_over = writer.along(flat, 0, share * _PARTIAL_RESULTS, total % _PARTIAL_RESULTS)
    return writer.map(kind.value, *(writer.apply(ops.Reduce(kind, (0,)), part) for part in (partial, left_over)))
