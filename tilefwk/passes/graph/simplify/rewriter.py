"""Apply rules to each node of a graph in turn, and share common subexpressions."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping
from functools import cached_property

from tilefwk.ir.common import Require, TensorType
from tilefwk.ir.graph import Apply, Graph, Node, Region, Value, map_regions, ops
from tilefwk.ir.graph.uses import substituted, with_operands
from tilefwk.names import Names
from tilefwk.numerics import fill
from tilefwk.passes.graph.builder import GraphBuilder

# A rule gives a value that already holds the node's result, a simpler node, or None.
Rule = Callable[["Simplifier", Apply], Value | Apply | None]


class Simplifier:
    def __init__(
        self, graph: Graph, rules: Mapping[type[ops.Op], tuple[Rule, ...]], uses: Counter[Value] | None = None
    ) -> None:
        self.graph, self.rules = graph, rules
        self.uses = uses or Counter()
        self.definitions: dict[Value, Apply] = {}
        self.replacements: dict[Value, Value] = {}
        self.seen: ChainMap[object, Node] = ChainMap()
        self.nodes: list[Node] = []

    def region(self, region: Region) -> Region:
        outer, self.nodes, self.seen = self.nodes, [], self.seen.new_child()
        for node in region.nodes:
            self._visit(node)
        rewritten = Region(tuple(self.nodes), substituted(region.results, self.replacements))
        self.nodes, self.seen = outer, self.seen.parents
        return rewritten

    def _visit(self, node: Node) -> None:
        node = with_operands(node, self.replacements)
        if isinstance(node, Apply):
            if (value := self.add(node)) is not node.output:
                self.replacements[node.output] = value
        elif not isinstance(node, Require):
            self.nodes.append(map_regions(node, self.region))
        elif node.condition != 1 and node.condition not in self.seen:
            self.seen[node.condition] = node
            self.nodes.append(node)

    def add(self, node: Apply) -> Value:
        for rule in self.rules.get(type(node.op), ()):
            simpler = rule(self, node)
            if isinstance(simpler, Apply):
                return self.add(simpler)
            if simpler is not None and simpler.type == node.output.type:
                return simpler
        # Two Empties stay apart: each is about to be written in place.
        twin = node if isinstance(node.op, ops.Empty) else self.seen.get((node.op, node.inputs), node)
        if twin is node:
            self.seen[node.op, node.inputs] = self.definitions[node.output] = node
            self.nodes.append(node)
        assert isinstance(twin, Apply)
        return twin.output

    @cached_property
    def _names(self) -> Names:
        return GraphBuilder.beside(self.graph).names

    def new_value(self, node: Apply, role: str, type: TensorType) -> Value:
        """For a step towards the result of `node`, which more than one rule may rewrite."""
        return Value(self._names.fresh(f"{node.output.name}_{role}"), type)

    def made_by(self, value: Value, kind: type[ops.Op]) -> Apply | None:
        node = self.definitions.get(value)
        return node if node and isinstance(node.op, kind) else None

    def is_here(self, node: Apply) -> bool:
        """Whether it is in the region being simplified, and not in one around it."""
        return (node.op, node.inputs) in self.seen.maps[0]

    def number_in(self, value: Value) -> float | None:
        """What every element is, if that is known."""
        node = self.definitions.get(value)
        if node is None or not isinstance(node.op, ops.Full) or not isinstance(node.op.value, int | float):
            return None
        number: float = fill((1,), node.op.value, value.dtype).item()
        return number
