"""The steps that sorts and scans become. Their number does not grow with a row's length, or grows as its logarithm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, with_axis
from tilefwk.ir.graph import Apply, Node, Value, ops
from tilefwk.passes.schedule.ordering.scans import widens_as_it_loads, write_scan
from tilefwk.passes.schedule.ordering.sorts import write_sort
from tilefwk.passes.schedule.ordering.steps import StepWriter
from tilefwk.passes.schedule.sources import Recipe, Source, View
from tilefwk.symbolic import product

__all__ = ["StepWriter", "lower"]


def lower(
    out: StepWriter, nodes: Sequence[Node], sources: Sequence[Source], copy: Callable[[Value], View]
) -> dict[Value, View]:
    """Does the first of `nodes`, and with a sort the later ones that take something else from it."""
    if isinstance(out.node.op, ops.Scan):
        return {out.node.output: _scan(out, sources[0], copy)}
    return _sort(out, nodes, sources, copy)


def _in_runs(source: Source, shape: Dims, axis: int) -> s.Access | None:
    """Its elements over `shape`, if they lie in memory with no gaps along `axis`."""
    view = source.through(ops.Reshape(shape), shape) if isinstance(source, View) else None
    if view is None or view.repeats or not (view.access.strides[axis] == 1 or shape[axis] == 1):
        return None
    return replace(view.access, strides=with_axis(view.access.strides, axis, 1))


def _dense(view: View, shape: Dims) -> s.Access:
    return View.whole(view.access.buffer, view.access.dtype, shape).access


def _scan(out: StepWriter, source: Source, copy: Callable[[Value], View]) -> View:
    node = out.node
    op, shape, result = node.op, node.output.shape, out.allocate(node.output.type)
    assert isinstance(op, ops.Scan)
    if isinstance(source, Recipe) and isinstance(source.node.op, ops.Cast):
        is_fused = widens_as_it_loads(source.node.inputs[0].dtype, node.output.dtype)
        source = source.inputs[0] if is_fused else source
    extents = product(shape[: op.axis]), shape[op.axis], product(shape[op.axis + 1 :])
    if 0 not in extents:
        access = _in_runs(source, extents, 1 if extents[2] == 1 else 2) or _dense(copy(node.inputs[0]), extents)
        write_scan(out, op.kind, extents, access, _dense(result, extents))
    return result


def _as_sort(node: Node) -> ops.Sort | None:
    op = node.op if isinstance(node, Apply) else None
    return ops.Sort(op.count) if isinstance(op, ops.Argsort) else op if isinstance(op, ops.Sort) else None


def _sort(
    out: StepWriter, nodes: Sequence[Node], keys: Sequence[Source], copy: Callable[[Value], View]
) -> dict[Value, View]:
    first, op = out.node, _as_sort(out.node)
    assert op
    wanted = {
        other.gives: node.output
        for node in reversed(nodes)
        if isinstance(node, Apply) and node.inputs == first.inputs
        if (other := _as_sort(node)) and replace(other, gives=op.gives) == op
    }
    views = {value: out.allocate(value.type) for value in wanted.values()}
    *batch, length = first.inputs[0].shape
    rows, direction = product(batch), s.Direction.FALLING if op.descending else s.Direction.RISING
    results = {gives: _dense(views[value], (rows, op.count)) for gives, value in wanted.items()}
    columns = [
        s.SortColumn(
            _in_runs(key, (rows, length), 1) or _dense(copy(value), (rows, length)), results.get(at), direction
        )
        for at, (key, value) in enumerate(zip(keys, first.inputs, strict=True))
    ]
    if None in results:
        columns.append(s.SortColumn(None, results[None]))
    write_sort(out, rows, length, op.count, columns)
    return views
