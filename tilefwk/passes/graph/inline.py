"""Replace each call with its body.

It comes before `simplify`, which must see every op in order to know what is shared: a matmul takes in its bias only if
nothing else needs the product.
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir.graph import Apply, Call, Graph, Node, Operand, Region, Value, as_value, map_regions, ops


def inline_calls(graph: Graph) -> Graph:
    return replace(graph, body=_inlined(graph.body))


def _inlined(region: Region) -> Region:
    def alias(output: Value, source: Operand, call: Call) -> Apply:
        """A reshape to the same shape, which `simplify` removes."""
        return Apply(ops.Reshape(output.shape), (as_value(source),), output, location=call.location)

    nodes: list[Node] = []
    for node in region.nodes:
        node = map_regions(node, _inlined)
        if isinstance(node, Call):
            nodes += (alias(*pair, node) for pair in zip(node.parameters, node.inputs, strict=True))
            nodes += node.body.nodes
            nodes += (alias(*pair, node) for pair in zip(node.outputs, node.body.results, strict=True))
        else:
            nodes.append(node)
    return Region(tuple(nodes), region.results)
