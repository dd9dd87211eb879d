"""Who uses what in a graph."""

from __future__ import annotations

from tilefwk.ir.graph import Apply, Graph, Loop, Node, ReadScalar, Region, Show, Value, regions_of
from tilefwk.ir.traversal import scalars_of


def operands_of(node: Node) -> list[Value]:
    """The tensors that a node takes, its regions aside."""
    if isinstance(node, Apply):
        return list(node.inputs)
    if isinstance(node, ReadScalar | Show):
        return [node.source]
    return [value for value in node.initial if isinstance(value, Value)] if isinstance(node, Loop) else []


def scalar_names(graph: Graph) -> list[str]:
    return [scalar.name for scalar in (*graph.signature.scalars, *scalars_of(graph.body))]


class Uses:
    """Last uses, worked out once for each region so that nesting stays cheap."""

    def __init__(self) -> None:
        self._last: dict[int, dict[Value, int]] = {}

    def last(self, region: Region) -> dict[Value, int]:
        """For each tensor used in the region, the position of the last node to use it. Results come after all."""
        if id(region) not in self._last:
            last = {
                value: position
                for position, node in enumerate(region.nodes)
                for value in (*operands_of(node), *self.inside(node))
            }
            last.update((value, len(region.nodes)) for value in region.results if isinstance(value, Value))
            self._last[id(region)] = last
        return self._last[id(region)]

    def inside(self, node: Node) -> list[Value]:
        """The tensors used within a node's regions, wherever they are defined."""
        return [value for region in regions_of(node) for value in self.last(region)]
