"""Replace each call with its body, unless the chip has an instruction for it. `widen` lowers those.

It comes before `simplify`, which must see every op in order to know what is shared: a matmul takes in its bias only if
nothing else needs the product.
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir.graph import Apply, Call, Graph, Node, Operand, Region, Value, as_value, map_regions, ops
from tilefwk.target import Architecture


def inline_calls(graph: Graph, arch: Architecture) -> Graph:
    return replace(graph, body=_inlined(graph.body, arch))


def _is_native(call: Call, arch: Architecture) -> bool:
    """The cube does not mix elements of two sizes."""
    if call.name != ops.BlockScaledMatmul.CALL or "matmul_mx" not in arch.instructions:
        return False
    return call.inputs[0].dtype.bits == call.inputs[1].dtype.bits


def _inlined(region: Region, arch: Architecture) -> Region:
    def alias(output: Value, source: Operand, call: Call) -> Apply:
        """A reshape to the same shape, which `simplify` removes."""
        return Apply(ops.Reshape(output.shape), (as_value(source),), output, location=call.location)

    nodes: list[Node] = []
    for node in region.nodes:
        node = map_regions(node, lambda inner: _inlined(inner, arch))
        if isinstance(node, Call) and not _is_native(node, arch):
            nodes += (alias(*pair, node) for pair in zip(node.parameters, node.inputs, strict=True))
            nodes += node.body.nodes
            nodes += (alias(*pair, node) for pair in zip(node.outputs, node.body.results, strict=True))
        else:
            nodes.append(node)
    return Region(tuple(nodes), region.results)
