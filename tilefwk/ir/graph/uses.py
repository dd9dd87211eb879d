"""Who uses what in a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tilefwk.ir.graph import (
    Apply,
    Call,
    Graph,
    Invoke,
    Loop,
    Node,
    Operand,
    ReadScalar,
    Region,
    Show,
    Value,
    map_regions,
    regions_of,
)
from tilefwk.ir.traversal import scalars_of


def operands_of(node: Node) -> list[Value]:
    """The tensors that a node takes, its regions aside."""
    if isinstance(node, Apply | Call | Invoke):
        return list(node.inputs)
    if isinstance(node, ReadScalar | Show):
        return [node.source]
    return [value for value in node.initial if isinstance(value, Value)] if isinstance(node, Loop) else []


def every_use(region: Region) -> Iterator[Value]:
    yield from (result for result in region.results if isinstance(result, Value))
    for node in region.nodes:
        yield from operands_of(node)
        for inner in regions_of(node):
            yield from every_use(inner)


def with_operands(node: Node, values: Mapping[Value, Value]) -> Node:
    """The node with each key that it takes replaced by its value, its regions aside."""
    if values.keys().isdisjoint(operands_of(node)):
        return node
    if isinstance(node, Apply | Call | Invoke):
        return replace(node, inputs=tuple(values.get(value, value) for value in node.inputs))
    if isinstance(node, Loop):
        return replace(node, initial=substituted(node.initial, values))
    assert isinstance(node, ReadScalar | Show)
    return replace(node, source=values[node.source])


def substituted(operands: Iterable[Operand], values: Mapping[Value, Value]) -> tuple[Operand, ...]:
    return tuple(values.get(operand, operand) if isinstance(operand, Value) else operand for operand in operands)


def substitute_values(region: Region, values: Mapping[Value, Value]) -> Region:
    """The region with each use of a key replaced by its value, which may be a key itself."""

    def resolve(value: Value) -> Value:
        return resolve(values[value]) if value in values else value

    def visit(region: Region) -> Region:
        nodes = tuple(map_regions(with_operands(node, final), visit) for node in region.nodes)
        return Region(nodes, substituted(region.results, final))

    final = {value: resolve(value) for value in values}
    return visit(region) if final else region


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
