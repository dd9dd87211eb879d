"""Rules for a tensor that is put together from pieces."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tilefwk.ir.common import with_axis
from tilefwk.ir.graph import Apply, Graph, Value, ops, walk
from tilefwk.ir.graph.dead_code import without_dead_code
from tilefwk.ir.graph.uses import every_use
from tilefwk.passes.graph.simplify.rewriter import Simplifier
from tilefwk.symbolic import Expr, Facts


def drop_overwritten_fill(simplifier: Simplifier, node: Apply) -> Apply | None:
    """Updates that leave nothing of a constant tensor start from an empty one."""
    root, earlier = history_of(simplifier, node.inputs[0])
    if not simplifier.made_by(root, ops.Full) or not _cover([*earlier, node]):
        return None
    output = simplifier.new_value(node, "empty", root.type)
    empty = simplifier.add(replace(node, op=ops.Empty(root.dtype, root.shape), inputs=(), output=output))
    return _replayed(simplifier, [*earlier, node], empty, node)


def write_pieces_directly(simplifier: Simplifier, node: Apply) -> Apply | None:
    """What is put together only to be written somewhere is put together there."""
    (base, whole), outer = node.inputs, node.op
    root, updates = history_of(simplifier, whole)
    if not updates or not simplifier.made_by(root, ops.Empty) or not isinstance(outer, ops.Update):
        return None

    def moved(inner: ops.Op) -> ops.Update:
        assert isinstance(inner, ops.Update)
        starts = (at + start * step for at, start, step in zip(outer.starts, inner.starts, outer.steps, strict=True))
        return ops.Update(tuple(starts), tuple(a * b for a, b in zip(inner.steps, outer.steps, strict=True)))

    return _replayed(simplifier, [replace(each, op=moved(each.op)) for each in updates], base, node)


def with_pieces_kept_apart(graph: Graph) -> Graph:
    """What is put together only to be cut into the same pieces again is never put together."""
    nodes = [node for node in walk(graph.body) if isinstance(node, Apply)]
    updates = {node.output: node for node in nodes if isinstance(node.op, ops.Update)}
    pieces: defaultdict[Value, dict[Apply, Value]] = defaultdict(dict)
    for node in nodes:
        if isinstance(node.op, ops.Slice) and (piece := _piece_at(node.op, node.inputs[0], updates)):
            pieces[node.inputs[0]][node] = piece
    uses = Counter(every_use(graph.body) if pieces else ())
    known = {
        cut.output: piece for whole, cuts in pieces.items() if len(cuts) == uses[whole] for cut, piece in cuts.items()
    }
    if not known:
        return graph

    def forwarded(simplifier: Simplifier, node: Apply) -> Value | None:
        piece = known.get(node.output)
        return None if piece is None else simplifier.replacements.get(piece, piece)

    return replace(graph, body=without_dead_code(Simplifier(graph, {ops.Slice: (forwarded,)}).region(graph.body)))


def _piece_at(cut: ops.Slice, whole: Value, updates: Mapping[Value, Apply]) -> Value | None:
    """What was written to just those elements, if the updates since have all been elsewhere."""
    while (node := updates.get(whole)) and isinstance(node.op, ops.Update) and {*cut.steps, *node.op.steps} == {1}:
        whole, piece = node.inputs
        if (node.op.starts, piece.shape) == (cut.starts, cut.extents):
            return piece
        axes = zip(cut.starts, cut.extents, node.op.starts, piece.shape, strict=True)
        if not any(Facts().at_most(a + m, b) or Facts().at_most(b + n, a) for a, m, b, n in axes):
            break
    return None


def history_of(simplifier: Simplifier, value: Value) -> tuple[Value, list[Apply]]:
    """The updates in this region that lead to `value` with nothing else looking on, and what they start from."""
    updates: list[Apply] = []
    while simplifier.uses[value] == 1 and (node := simplifier.made_by(value, ops.Update)) and simplifier.is_here(node):
        updates.append(node)
        value = node.inputs[0]
    return value, updates[::-1]


def _replayed(simplifier: Simplifier, updates: list[Apply], base: Value, node: Apply) -> Apply:
    """The last of the updates in place of `node`, once the others have been made again on `base`."""
    for update in updates[:-1]:
        step = simplifier.new_value(node, "step", base.type)
        simplifier.uses[step] = 1
        base = simplifier.add(replace(update, inputs=(base, update.inputs[1]), output=step))
    return replace(updates[-1], inputs=(base, updates[-1].inputs[1]), output=node.output)


def _cover(updates: list[Apply]) -> bool:
    """Whether they write every element, as slabs along one axis."""
    shape = updates[0].output.shape
    for axis, size in enumerate(shape):
        slabs = [
            (each.op.starts[axis], piece[axis], each.op.steps[axis])
            for each in updates
            if isinstance(each.op, ops.Update) and with_axis(piece := each.inputs[1].shape, axis, size) == shape
        ]
        if _reach(slabs) == size:
            return True
    return False


def _reach(slabs: list[tuple[Expr, Expr, int]]) -> Expr:
    """How far from 0 they go with no gap, end to end or interleaved. Each has a start, an extent and a step."""
    ends = {start: start + extent for start, extent, step in slabs if step == 1}
    reached: Expr = 0
    while reached in ends:
        reached = ends.pop(reached)
    for _, extent, step in slabs:
        if step > 1 and all((start, extent, step) in slabs for start in range(step)):
            return extent * step
    return reached
