"""Remove the work that no result, guard or print depends on, with the carries and outputs that only it needed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tilefwk.ir.common import Require
from tilefwk.ir.graph import (
    Apply,
    Branch,
    Call,
    Invoke,
    Let,
    Loop,
    Node,
    Operand,
    ReadScalar,
    Region,
    Show,
    Value,
    Variable,
    walk,
)
from tilefwk.ir.traversal import find
from tilefwk.symbolic import Formula, symbols_in

Item = TypeVar("Item")


def without_dead_code(body: Region, guarded: Mapping[int, Variable] | None = None) -> Region:
    """`guarded` has, by their ids, the guards that matter only if a later variable is used."""
    return _Liveness(guarded or {}).sweep(body, range(len(body.results)))


def _pick(items: Sequence[Item], places: Iterable[int]) -> tuple[Item, ...]:
    return tuple(items[place] for place in places)


class _Liveness:
    """Goes backwards, so that every user of a variable has been seen when its definition is reached."""

    def __init__(self, guarded: Mapping[int, Variable]) -> None:
        self.guarded = guarded
        self.live: set[Variable] = set()

    def use(self, operands: Iterable[Operand]) -> None:
        for operand in operands:
            if not isinstance(operand, Value):
                self.live.update(symbols_in(operand))
            elif operand not in self.live:
                self.live.update([operand], symbols_in(*operand.shape))

    def live_places(self, variables: Sequence[Variable]) -> list[int]:
        return [place for place, variable in enumerate(variables) if variable in self.live]

    def sweep(self, region: Region, places: Iterable[int]) -> Region:
        """The region as it needs to be for the results at `places`."""
        results = _pick(region.results, places)
        self.use(results)
        nodes = [kept for node in reversed(region.nodes) if (kept := self._node(node))]
        return Region(tuple(reversed(nodes)), results)

    def _node(self, node: Node) -> Node | None:
        match node:
            case Apply() if node.output in self.live:
                self.use((*node.inputs, *find(node.op, Formula)))
            case ReadScalar() if node.symbol in self.live:
                self.use((node.source, *node.index))
            case Let() if node.symbol in self.live:
                self.use([node.value])
            case Require() if id(node) not in self.guarded or self.guarded[id(node)] in self.live:
                self.use((node.condition, *node.values))
            case Show():
                self.use([node.source])
            case Invoke():  # It may have guards.
                self.use((*node.inputs, *node.outputs, *find(node.scalars, Formula)))
            case Call():
                return self._call(node)
            case Loop():
                return self._loop(node)
            case Branch():
                return self._branch(node)
            case _:
                return None
        return node

    def _loop(self, loop: Loop) -> Loop | None:
        self.use(_pick(loop.carries, self.live_places(loop.outputs)))
        kept = None
        while kept != (places := self.live_places(loop.carries)):  # What one trip reads, the trip before must make.
            kept, body = places, self.sweep(loop.body, places)
            if body.nodes or body.results:
                self.use([loop.condition])
        if not (body.nodes or body.results):
            return None
        carries, initial, outputs = (
            _pick(loop.carries, places),
            _pick(loop.initial, places),
            _pick(loop.outputs, places),
        )
        self.use((loop.start, loop.stop, loop.step, *initial))
        return replace(loop, carries=carries, initial=initial, body=body, outputs=outputs)

    def _branch(self, branch: Branch) -> Branch | None:
        places = self.live_places(branch.outputs)
        then, otherwise = self.sweep(branch.then, places), self.sweep(branch.otherwise, places)
        if not (places or then.nodes or otherwise.nodes):
            return None
        self.use([branch.condition])
        return replace(branch, then=then, otherwise=otherwise, outputs=_pick(branch.outputs, places))

    def _call(self, call: Call) -> Call | None:
        """A call keeps all its inputs and outputs, since its name says what they are."""
        has_effect = (isinstance(node, Require | Show | Invoke) for node in walk(call.body))
        if not (self.live_places(call.outputs) or any(has_effect)):
            return None
        self.use(call.inputs)
        return replace(call, body=self.sweep(call.body, range(len(call.outputs))))
