"""A traced view is a path of index maps from a cell. Reading follows the path, and writing follows it backwards.

Slices move to the front of a path and merge there, so `out[b][s:e] = v` and `out.T[s:e, b] = v` are both one Update.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import TypeAlias

from tilefwk.errors import TraceError
from tilefwk.frontend.trace.aliasing import Cell, Reference, Referent
from tilefwk.frontend.trace.recorder import Trace
from tilefwk.ir.common import Dims, TensorType, dense_strides
from tilefwk.ir.graph import Value
from tilefwk.ir.graph.ops import Flip, IndexMap, Permute, Reshape, Slice, Update
from tilefwk.symbolic import Expr

Path: TypeAlias = tuple[IndexMap, ...]

BROADCAST = "a broadcast tensor repeats its elements, so it cannot be written; write a .copy() of it"


def whole(shape: Dims) -> Slice:
    return Slice((0,) * len(shape), shape, (1,) * len(shape))


def shape_after(root: TensorType, path: Path) -> Dims:
    for step in path:
        root = step.infer(root)
    return root.shape


def _inverse(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(axes.index, range(len(axes))))


def extend(root: TensorType, path: Path, step: IndexMap) -> Path:
    shape = shape_after(root, path)
    if step in (whole(shape), Reshape(shape), Permute(tuple(range(len(shape)))), Flip(())):
        return path
    earlier, last = path[:-1], path[-1] if path else None
    if isinstance(step, Reshape) and isinstance(last, Reshape):
        return extend(root, earlier, step)
    if isinstance(step, Permute) and isinstance(last, Permute):
        return extend(root, earlier, Permute(tuple(last.axes[axis] for axis in step.axes)))
    if isinstance(step, Flip) and isinstance(last, Flip):
        return extend(root, earlier, Flip(tuple(sorted(set(last.axes) ^ set(step.axes)))))
    if isinstance(step, Flip) and isinstance(last, Permute):
        return (*extend(root, earlier, Flip(tuple(sorted(last.axes[axis] for axis in step.axes)))), last)
    if not isinstance(step, Slice):
        return (*path, step)
    axes = list(zip(step.starts, step.extents, step.steps, strict=True))
    if isinstance(last, Slice):
        starts = (base + start * by for base, start, by in zip(last.starts, step.starts, last.steps, strict=True))
        steps = (a * b for a, b in zip(last.steps, step.steps, strict=True))
        return (*earlier, Slice(tuple(starts), step.extents, tuple(steps)))
    if isinstance(last, Permute):
        return (*extend(root, earlier, _slice([axes[axis] for axis in _inverse(last.axes)])), last)
    if isinstance(last, Reshape) and (moved := _before_unit_reshape(shape_after(root, earlier), shape, axes)):
        return extend(root, extend(root, earlier, moved), Reshape(step.extents))
    return (*path, step)


def _slice(axes: list[tuple[Expr, Expr, int]]) -> Slice:
    return Slice(tuple(axis[0] for axis in axes), tuple(axis[1] for axis in axes), tuple(axis[2] for axis in axes))


def _before_unit_reshape(before: Dims, after: Dims, axes: list[tuple[Expr, Expr, int]]) -> Slice | None:
    """The same slice of what a reshape was given, if it only adds and drops axes of size 1."""
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    if any(size == 1 and extent != 1 for size, (_, extent, _) in zip(after, axes, strict=True)):
        return None
    kept = (axis for size, axis in zip(after, axes, strict=True) if size != 1)
    return _slice([(0, 1, 1) if size == 1 else next(kept) for size in before])


def resolve(cell: Cell, path: Path) -> Reference:
    """A view, in terms of cells that are not references."""
    if cell.reference is None:
        return Reference(0, (Referent(cell, path),))
    # A referent's sizes equal the cell's on the runs where it is chosen, but may be other expressions.
    steps = (whole(cell.type.shape), *path)
    referents = (Referent(to, reduce(partial(extend, to.type), steps, first)) for to, first in cell.reference.referents)
    return Reference(cell.reference.selector, tuple(referents))


def strides_of(referent: Referent) -> Dims:
    type_ = referent.cell.type
    strides = dense_strides(type_.shape)
    for step in referent.path:
        restrided, type_ = step.restride(type_.shape, strides), step.infer(type_)
        strides = restrided[1] if restrided else dense_strides(type_.shape)
    return strides


def read(trace: Trace, cell: Cell, path: Path) -> Value:
    value = trace.load(cell)
    if cell.reference is None:
        return follow(trace, value, path)
    selector, referents = resolve(cell, path)
    chosen = trace.switch(selector, [partial(read, trace, *referent) for referent in referents])
    assert chosen
    return chosen


def follow(trace: Trace, value: Value, path: Path) -> Value:
    for step in path:
        value = trace.emit_view(step, value)
    return value


def relabel(trace: Trace, value: Value, shape: Dims) -> Value:
    """`value` under other expressions for its sizes, which guards have shown to be equal."""
    return value if value.shape == shape else trace.emit(whole(shape), value)


def write(trace: Trace, cell: Cell, path: Path, piece: Value) -> None:
    if cell.reference:
        trace.load(cell)
        selector, referents = resolve(cell, path)
        trace.switch(selector, [partial(write, trace, *referent, piece) for referent in referents])
        return
    piece = relabel(trace, piece, shape_after(cell.type, path))
    while path:
        path, step = path[:-1], path[-1]
        if isinstance(step, Slice):
            piece = trace.emit(Update(step.starts, step.steps), read(trace, cell, path), piece)
        elif isinstance(step, Permute):
            piece = trace.emit(Permute(_inverse(step.axes)), piece)
        elif isinstance(step, Reshape):
            piece = trace.emit(Reshape(shape_after(cell.type, path)), piece)
        elif isinstance(step, Flip):
            piece = trace.emit(step, piece)
        else:
            raise TraceError(BROADCAST)
    trace.store(cell, piece)
