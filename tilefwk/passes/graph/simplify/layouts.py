"""Store a tensor that is filled piece by piece in the order that its reader wants, so that nothing has to copy it.

    out = empty([H, S, D])                         out = empty([S, H, D])
    for h in range(H): out[h] = f(h)      =>       for h in range(H): out[:, h] = f(h)
    y = reshape(permute(out, 1, 0, 2))             y = reshape(out)

Each version of the tensor is made in the new order and permuted back. `simplify` then cancels the pairs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from tilefwk.ir.graph import Apply, Branch, Graph, Loop, Node, Operand, Region, Value, Variable, as_value, ops, walk
from tilefwk.ir.graph.uses import every_use
from tilefwk.passes.graph.builder import GraphBuilder

Order: TypeAlias = tuple[int, ...]
Item = TypeVar("Item")


def in_their_readers_order(graph: Graph) -> Graph:
    """`graph` itself, if no tensor gains."""
    nodes = list(walk(graph.body))
    earlier = {version: before for node in nodes for version, before in _earlier_versions(node)}
    blank = {node.output for node in nodes if isinstance(node, Apply) and isinstance(node.op, ops.Empty | ops.Full)}
    orders: dict[Value, Order] = {}
    for last, order in _wanted_orders(graph, nodes):
        versions, unseen = dict[Value, None](), [last]
        while unseen:
            if (version := unseen.pop()) not in versions:
                versions[version] = None
                unseen += earlier.get(version, ())
        is_filled = last in earlier and not blank.isdisjoint(versions)
        if is_filled and orders.keys().isdisjoint(versions) and _stays_in_place(versions, nodes):
            orders |= dict.fromkeys(versions, order)
    if not orders:
        return graph
    return replace(graph, body=_Reorderer(orders, GraphBuilder.beside(graph)).region(graph.body, ()))


def _wanted_orders(graph: Graph, nodes: Sequence[Node]) -> Iterator[tuple[Value, Order]]:
    """The tensors whose only reader permutes whole rows, for a reshape or a result, which both need them dense."""
    uses, applied = Counter(every_use(graph.body)), [node for node in nodes if isinstance(node, Apply)]
    dense = {*graph.body.results, *(node.inputs[0] for node in applied if isinstance(node.op, ops.Reshape))}
    for node in applied:
        match node:
            case Apply(ops.Permute(axes), (source,)) if node.output in dense and uses[source] == 1:
                if axes[-1] == len(axes) - 1:
                    yield source, axes


def _stays_in_place(versions: Collection[Value], nodes: Sequence[Node]) -> bool:
    """Whether the loops that carry the tensor only slice and update it.

    A reshape or a scatter needs the old order, so each trip would copy all of it, and trips could not run in parallel.
    """
    loops = (node for node in nodes if isinstance(node, Loop) and any(each in versions for each in node.carries))
    return all(
        isinstance(node.op, ops.Slice | ops.Update)
        for loop in loops
        for node in walk(loop.body)
        if isinstance(node, Apply) and any(each in versions for each in node.inputs)
    )


def _earlier_versions(node: Node) -> Iterator[tuple[Value, list[Value]]]:
    """Each value of the node that goes on from others, and those. A loop's carry and its output go together."""
    links: list[tuple[Operand, Sequence[Operand]]] = []
    if isinstance(node, Apply) and isinstance(node.op, ops.Update):
        links = [(node.output, node.inputs[:1])]
    elif isinstance(node, Loop):
        links = [*zip(node.outputs, zip(node.carries, strict=True), strict=True)]
        links += zip(node.carries, zip(node.initial, node.body.results, node.outputs, strict=True), strict=True)
    elif isinstance(node, Branch):
        links = [*zip(node.outputs, zip(node.then.results, node.otherwise.results, strict=True), strict=True)]
    return ((later, [*map(as_value, before)]) for later, before in links if isinstance(later, Value))


def _picked(items: Sequence[Item], order: Order) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


class _Reorderer:
    def __init__(self, orders: dict[Value, Order], builder: GraphBuilder) -> None:
        self.orders, self.builder = orders, builder
        self.stored = {
            value: Value(builder.names.fresh(value.name), ops.Permute(order).infer(value.type))
            for value, order in orders.items()
        }

    def region(self, region: Region, outputs: Sequence[Operand], carries: Sequence[Variable] = ()) -> Region:
        """`outputs` are what its results become."""

        def write() -> tuple[Operand, ...]:
            self._restore(carries)
            for node in region.nodes:
                self._node(node)
            return self._reordered(region.results, outputs) if outputs else region.results

        return self.builder.region(write)

    def _node(self, node: Node) -> None:
        outputs: Sequence[Variable] = ()
        match node:
            case Loop(outputs=outputs, carries=carries):
                initial, body = self._reordered(node.initial, carries), self.region(node.body, carries, carries)
                carries, stored = self._stored(carries), self._stored(outputs)
                node = replace(node, carries=carries, initial=initial, body=body, outputs=stored)
            case Branch(outputs=outputs):
                then, otherwise = (self.region(arm, outputs) for arm in (node.then, node.otherwise))
                node = replace(node, then=then, otherwise=otherwise, outputs=self._stored(outputs))
            case Apply(ops.Empty() | ops.Full() | ops.Update() as op, inputs, output) if output in self.orders:
                outputs, order = [output], self.orders[output]
                if isinstance(op, ops.Update):
                    op = ops.Update(_picked(op.starts, order), _picked(op.steps, order))
                else:
                    op = replace(op, shape=_picked(op.shape, order))
                inputs = tuple(self.builder.apply(ops.Permute(order), each) for each in inputs)
                node = replace(node, op=op, inputs=inputs, output=as_value(self._stored(outputs)[0]))
        self.builder.nodes.append(node)
        self._restore(outputs)

    def _reordered(self, operands: Sequence[Operand], like: Sequence[Operand]) -> tuple[Operand, ...]:
        return tuple(
            self.builder.apply(ops.Permute(self.orders[other]), as_value(each))
            if isinstance(other, Value) and other in self.orders
            else each
            for each, other in zip(operands, like, strict=True)
        )

    def _stored(self, variables: Sequence[Variable]) -> tuple[Variable, ...]:
        return tuple(self.stored.get(each, each) if isinstance(each, Value) else each for each in variables)

    def _restore(self, variables: Sequence[Variable]) -> None:
        for each in variables:
            if isinstance(each, Value) and (order := self.orders.get(each)):
                back = ops.Permute(tuple(map(order.index, range(len(order)))))
                self.builder.nodes.append(Apply(back, (self.stored[each],), each))
