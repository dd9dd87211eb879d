"""Tidying a traced body: carries that never change give way to their initial values, and unused work goes.

Tracing carries every variable that a loop rebinds and every tensor that it touches, not knowing what comes later.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tilefwk.frontend.trace.recorder import formulas_of
from tilefwk.ir.common import Require
from tilefwk.ir.graph import Apply, Branch, Loop, Node, Operand, ReadScalar, Region, Show, Value
from tilefwk.symbolic import symbols_in

_ROOT = ""  # Stands for what the kernel must do. Everything else is known by its name.


def prune(body: Region, unchanged: Mapping[Value, Value]) -> tuple[Region, set[str]]:
    """The body, and the names that it still uses."""
    pruner = _Pruner(unchanged)
    pruner.need(_ROOT, body.results)
    pruner.link(body, _ROOT)
    pending = [_ROOT]
    while pending:
        if (name := pending.pop()) not in pruner.live:
            pruner.live.add(name)
            pending += pruner.needs[name]
    return pruner.sweep(body, range(len(body.results))), pruner.live


class _Pruner:
    def __init__(self, unchanged: Mapping[Value, Value]) -> None:
        self.unchanged = unchanged
        self.needs: defaultdict[str, list[str]] = defaultdict(list)
        self.live: set[str] = set()

    def resolve(self, operand: Any) -> Any:
        while isinstance(operand, Value) and operand in self.unchanged:
            operand = self.unchanged[operand]
        return operand

    def need(self, user: str, operands: Iterable[Operand]) -> None:
        for operand in map(self.resolve, operands):
            is_tensor = isinstance(operand, Value)
            self.needs[user] += [symbol.name for symbol in symbols_in(*(operand.shape if is_tensor else [operand]))]
            self.needs[user] += [operand.name] if is_tensor else []

    def link(self, region: Region, around: str) -> None:
        """`around` is what the region needs in order to run at all."""
        for node in region.nodes:
            match node:
                case Apply():
                    self.need(node.output.name, [*node.inputs, *formulas_of(node.op)])
                case ReadScalar():
                    self.need(node.symbol.name, [node.source, *node.index])
                case Require() | Show():
                    self.need(_ROOT, [node.source] if isinstance(node, Show) else [node.condition, *node.values])
                    self.needs[_ROOT].append(around)
                case Loop():
                    self._link_region(node, [node.start, node.stop, node.step], around, node.body)
                    for carry, output, *sources in zip(
                        node.carries, node.outputs, node.initial, node.body.results, strict=True
                    ):
                        self.need(carry.name, sources)
                        self.needs[output.name].append(carry.name)
                case Branch():
                    self._link_region(node, [node.condition], around, node.then, node.otherwise)
                    for output, *sources in zip(node.outputs, node.then.results, node.otherwise.results, strict=True):
                        self.need(output.name, sources)

    def _link_region(self, node: Loop | Branch, control: list[Operand], around: str, *regions: Region) -> None:
        key = str(id(node))
        self.need(key, control)
        self.needs[key].append(around)
        for output in node.outputs:
            self.needs[output.name].append(key)
        for region in regions:
            self.link(region, key)

    def sweep(self, region: Region, kept: Iterable[int]) -> Region:
        nodes = tuple(swept for node in region.nodes if (swept := self._sweep_node(node)))
        return Region(nodes, self._pick(region.results, kept))

    def _pick(self, operands: tuple[Any, ...], kept: Iterable[int]) -> tuple[Any, ...]:
        return tuple(self.resolve(operands[place]) for place in kept)

    def _sweep_node(self, node: Node) -> Node | None:
        match node:
            case Apply() if node.output.name in self.live:
                return replace(node, inputs=tuple(map(self.resolve, node.inputs)))
            case ReadScalar() | Show() if isinstance(node, Show) or node.symbol.name in self.live:
                return replace(node, source=self.resolve(node.source))
            case Loop() if str(id(node)) in self.live:
                kept = [place for place, carry in enumerate(node.carries) if carry.name in self.live]
                carries, initial, outputs = (
                    self._pick(row, kept) for row in (node.carries, node.initial, node.outputs)
                )
                return replace(
                    node, carries=carries, initial=initial, body=self.sweep(node.body, kept), outputs=outputs
                )
            case Branch() if str(id(node)) in self.live:
                kept = [place for place, output in enumerate(node.outputs) if output.name in self.live]
                then, otherwise = self.sweep(node.then, kept), self.sweep(node.otherwise, kept)
                return replace(node, then=then, otherwise=otherwise, outputs=self._pick(node.outputs, kept))
        return node if isinstance(node, Require) else None
