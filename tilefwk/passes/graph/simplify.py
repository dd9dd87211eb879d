"""Local algebra on the graph, shared subexpressions and dead code.

a = matmul(x, w)                       c = matmul(x, w, bias) as float16
b = add(a, broadcast(bias))     =>
c = cast(b) to float16
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from tilefwk.dtypes import accumulator_of, bfloat16, float16, float32
from tilefwk.ir.common import Require, TensorType
from tilefwk.ir.graph import (
    Apply,
    Graph,
    Node,
    Region,
    Value,
    map_regions,
    ops,
    walk,
)
from tilefwk.ir.graph.dead_code import without_dead_code
from tilefwk.ir.graph.uses import every_use, substituted, with_operands
from tilefwk.numerics import Rounding, fill
from tilefwk.passes.graph.finishing import Pointwise, as_pointwise, finished
from tilefwk.passes.graph.layouts import in_their_readers_order

_MOST_STEPS = 8  # Of all that the cube can do to a product.


def simplify(graph: Graph) -> Graph:
    """Of a graph that has no calls."""
    graph = _forwarded(graph)
    body = (graph if (reordered := in_their_readers_order(graph)) is graph else _forwarded(reordered)).body
    # These rules need to know that a matmul has no other user, so they wait until the dead users are gone.
    if any(isinstance(node, Apply) and isinstance(node.op, ops.Matmul) for node in walk(body)):
        finishing = partial(_finish_on_the_way_out, propagate_nan=graph.signature.propagate_nan)
        rules: dict[type[ops.Op], tuple[Rule, ...]] = {
            ops.Cast: (_cast_on_the_way_out, finishing),
            ops.Map: (_bias_in_the_cube, finishing),
        }
        body = without_dead_code(_Simplifier(rules, Counter(every_use(body))).region(body))
    return replace(graph, body=body)


def _forwarded(graph: Graph) -> Graph:
    return replace(graph, body=without_dead_code(_Simplifier(_FORWARDING).region(graph.body)))


# A rule gives a value that already holds the node's result, a simpler node, or None.
Rule = Callable[["_Simplifier", Apply], Value | Apply | None]


class _Simplifier:
    def __init__(self, rules: Mapping[type[ops.Op], tuple[Rule, ...]], uses: Counter[Value] | None = None) -> None:
        self.rules = rules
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

    def made_by(self, value: Value, kind: type[ops.Op]) -> Apply | None:
        node = self.definitions.get(value)
        return node if node and isinstance(node.op, kind) else None

    def number_in(self, value: Value) -> float | None:
        """What every element is, if that is known."""
        node = self.definitions.get(value)
        if node is None or not isinstance(node.op, ops.Full) or not isinstance(node.op.value, int | float):
            return None
        number: float = fill((1,), node.op.value, value.dtype).item()
        return number


def _drop_identity(_: _Simplifier, node: Apply) -> Value | None:
    op, source = node.op, node.inputs[0]
    if isinstance(op, ops.Permute) and op.axes != tuple(range(len(op.axes))):
        return None
    if isinstance(op, ops.Slice | ops.Update) and (set(op.starts) - {0} or set(op.steps) - {1}):
        return None
    return node.inputs[1] if isinstance(op, ops.Update) else source


def _compose(simplifier: _Simplifier, node: Apply) -> Apply | None:
    first = simplifier.made_by(node.inputs[0], type(node.op))
    if first is None:
        return None
    if isinstance(node.op, ops.Permute) and isinstance(first.op, ops.Permute):
        return replace(node, op=ops.Permute(tuple(first.op.axes[axis] for axis in node.op.axes)), inputs=first.inputs)
    return replace(node, inputs=first.inputs)


def _map_a_fill(simplifier: _Simplifier, node: Apply) -> Apply | None:
    source = simplifier.made_by(node.inputs[0], ops.Full)
    if source is None or not isinstance(source.op, ops.Full):
        return None
    return replace(node, op=replace(source.op, shape=node.output.shape), inputs=())


def _fold_numbers(simplifier: _Simplifier, node: Apply) -> Apply | None:
    numbers = []
    for value in node.inputs:
        source = simplifier.made_by(value, ops.Full)
        if source is None or not isinstance(source.op, ops.Full) or not isinstance(source.op.value, int | float):
            return None
        numbers.append(fill((1,), source.op.value, value.dtype))
    result = node.op.reference(*numbers)[0]
    number = float(np.float32(result)) if node.output.dtype.is_float else int(result)
    return replace(node, op=ops.Full(node.output.dtype, node.output.shape, number), inputs=())


def _drop_exact_cast(simplifier: _Simplifier, node: Apply) -> Value | None:
    """A cast to its own dtype only matters after a 16-bit matmul, where it keeps a bias out of the accumulator."""
    (source,) = node.inputs
    maker = simplifier.definitions.get(source)
    is_rounded = maker is None or not isinstance(maker.op, ops.Matmul | ops.Reshape)
    return source if is_rounded or not source.dtype.is_float or source.dtype is float32 else None


def _before_widening(simplifier: _Simplifier, value: Value) -> list[Apply]:
    """The cast that made a float32 value of a narrower one, and the index maps since. Empty if there is none."""
    node = simplifier.definitions.get(value)
    if node is not None and isinstance(node.op, ops.IndexMap):
        return [*earlier, node] if (earlier := _before_widening(simplifier, node.inputs[0])) else []
    return [node] if node is not None and isinstance(node.op, ops.Cast) and node.inputs[0].dtype.itemsize < 4 else []


def _multiply_before_widening(simplifier: _Simplifier, node: Apply) -> Apply | None:
    """The cube sums in float32 anyway, and products of 16-bit floats are exact in it."""
    if node.inputs[0].dtype is not float32:
        return None
    routes = [_before_widening(simplifier, operand) for operand in node.inputs[:2]]
    if not all(routes):
        return None
    dtypes = {route[0].inputs[0].dtype for route in routes}
    narrow = bfloat16 if bfloat16 in dtypes else float16
    if any(dtype is not narrow and dtype.itemsize > 1 for dtype in dtypes):
        return None
    operands = []
    for side, (cast, *maps) in zip("ab", routes, strict=True):
        (value,) = cast.inputs
        for place, step in enumerate([*[replace(cast, op=ops.Cast(narrow))] * (value.dtype is not narrow), *maps]):
            output = Value(f"{node.output.name}_{side}{place}", TensorType(narrow, step.output.shape))
            value = simplifier.add(replace(step, inputs=(value,), output=output))
        operands.append(value)
    return replace(node, inputs=(*operands, *node.inputs[2:]))


def _sole_matmul(simplifier: _Simplifier, value: Value) -> Apply | None:
    """The matmul in this region that makes `value`, with its rows perhaps regrouped, if nothing else uses it."""
    reshape = simplifier.made_by(value, ops.Reshape)
    if reshape and simplifier.uses[value] == 1 and reshape.inputs[0].shape[-1:] == value.shape[-1:]:
        value = reshape.inputs[0]
    matmul = simplifier.made_by(value, ops.Matmul)
    is_here = matmul is not None and (matmul.op, matmul.inputs) in simplifier.seen.maps[0]
    return matmul if is_here and simplifier.uses[value] == 1 else None


def _in_place_of(simplifier: _Simplifier, node: Apply, matmul: Apply) -> Apply:
    """A node that gives the result of `matmul`, which now does the work of `node`, in the shape that `node` had."""
    if matmul.output.shape == node.output.shape:
        return replace(matmul, output=node.output)
    product = Value(f"{node.output.name}_product", TensorType(node.output.dtype, matmul.output.shape))
    simplifier.uses[product] = 1
    return replace(node, op=ops.Reshape(node.output.shape), inputs=(simplifier.add(replace(matmul, output=product)),))


def _cast_on_the_way_out(simplifier: _Simplifier, node: Apply) -> Apply | None:
    matmul = _sole_matmul(simplifier, node.inputs[0])
    assert isinstance(node.op, ops.Cast)
    if matmul is None or not isinstance(op := matmul.op, ops.Matmul):
        return None
    if op.dtype is not float32 or not node.op.dtype.is_float:
        return None
    if node.op.rounding not in (None, Rounding.RINT) or node.op.dtype is float32:
        return None
    # The cast stays, at no cost, so that no bias can later slip in ahead of its rounding.
    product = replace(node, output=Value(f"{node.output.name}_narrow", node.output.type))
    narrow = simplifier.add(_in_place_of(simplifier, product, replace(matmul, op=replace(op, dtype=node.op.dtype))))
    simplifier.uses[narrow] = 1
    return replace(node, inputs=(narrow,))


def _finish_on_the_way_out(simplifier: _Simplifier, node: Apply, propagate_nan: bool) -> Apply | None:
    """Follow back the steps that have no other user. If they start at a matmul, it may be able to take them in."""
    steps: list[Pointwise] = []
    last: Apply | None = node
    while last and len(steps) < _MOST_STEPS:
        if isinstance(last.op, ops.Reshape):
            (value,) = last.inputs
        elif found := as_pointwise(last, simplifier.number_in):
            step, value = found
            steps.insert(0, step)
        else:
            return None
        if matmul := _sole_matmul(simplifier, value):
            op = finished(matmul, steps, propagate_nan)
            return _in_place_of(simplifier, node, replace(matmul, op=op)) if op else None
        last = simplifier.definitions.get(value) if simplifier.uses[value] == 1 else None
    return None


def _bias_in_the_cube(simplifier: _Simplifier, node: Apply) -> Apply | None:
    if node.op != ops.Map("add"):
        return None
    for product, addend in (node.inputs, reversed(node.inputs)):
        matmul, spread = _sole_matmul(simplifier, product), simplifier.made_by(addend, ops.Broadcast)
        if matmul is None or spread is None or len(matmul.inputs) > 2 or matmul.op != ops.Matmul(product.dtype):
            continue
        bias, wide = spread.inputs[0], accumulator_of(matmul.inputs[0].dtype)
        # The cube reads no bfloat16 bias, and a launch to widen one would cost what this saves.
        if bias.shape != matmul.output.shape[-1:] or bias.dtype is bfloat16:
            continue
        if bias.dtype is not wide:
            widened = Value(f"{node.output.name}_bias", TensorType(wide, bias.shape))
            bias = simplifier.add(replace(node, op=ops.Cast(wide), inputs=(bias,), output=widened))
        return _in_place_of(simplifier, node, replace(matmul, inputs=(*matmul.inputs, bias)))
    return None


_FORWARDING: dict[type[ops.Op], tuple[Rule, ...]] = {
    ops.Slice: (_drop_identity, _map_a_fill),
    ops.Permute: (_drop_identity, _map_a_fill, _compose),
    ops.Broadcast: (_drop_identity, _map_a_fill, _compose),
    ops.Reshape: (_drop_identity, _map_a_fill, _compose),
    ops.Update: (_drop_identity,),
    ops.Reduce: (_drop_identity,),
    ops.Map: (_fold_numbers,),
    ops.Where: (_fold_numbers,),
    ops.Bitcast: (_drop_identity,),
    ops.Matmul: (_multiply_before_widening,),
    ops.Cast: (_drop_exact_cast, _fold_numbers),
}
