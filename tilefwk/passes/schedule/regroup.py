"""Spare the copy that only puts a matmul's rows in another order, before it or after it.

    vector [G, S, K]: t[g, s] = q[s, g]
    cube [G * S, N, K]: y = t @ w           =>      cube [G, S, N, K]: y[g] = q[:, g] @ w

One stride cannot walk rows that come from two axes, but a batch has strides of its own. Heads that are folded into the
rows, as in grouped-query attention, are the usual case.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilefwk.dtypes import TileOpFormat
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, dense_strides
from tilefwk.ir.graph import Tiling, ops
from tilefwk.symbolic import Expr, bounds, product

_TALL = 128  # With fewer rows, tiles would be shorter, and each would load B again.


def regroup_rows(schedule: s.Schedule) -> s.Schedule:
    passed = s.passed_once(schedule)
    longest = schedule.target.arch.max_matrix_stride

    def block(steps: s.Steps) -> s.Steps:
        done = {at: s.map_bodies(step, block) for at, step in enumerate(steps)}
        copies = {at: step for at, step in done.items() if isinstance(step, s.VectorStage) and step.is_copy}
        writers = {copy.writes[0].buffer: at for at, copy in copies.items() if copy.writes[0].buffer in passed}
        readers = {copy.reads[0].buffer: at for at, copy in copies.items() if copy.reads[0].buffer in passed}

        def between(start: int, stop: int) -> s.Steps:
            """As they are now: an earlier matmul may have taken over a write from further on."""
            return tuple(done[at] for at in range(start, stop) if at in done)

        for at, matmul in enumerate(steps):
            if not isinstance(matmul, s.CubeStage) or not _has_plain_rows(matmul):
                continue
            first, last = writers.get(matmul.a.access.buffer, at), readers.get(matmul.out.buffer, at)
            ways = dict[s.CubeStage, int]()
            if first < at and first in done and s.inputs_outlast(copies[first], between(first + 1, at + 1)):
                ways |= dict.fromkeys(_reading_the_source(matmul, copies[first]), first)
            if last > at and _can_go_first(copies[last], between(at, last)):
                ways |= dict.fromkeys(_writing_the_destination(matmul, copies[last]), last)
            if best := next((way for way in ways if _has_good_rows(way, longest)), None):
                done[at] = best
                del done[ways[best]]
        return tuple(done.values())

    return replace(schedule, steps=block(schedule.steps))


def _has_plain_rows(matmul: s.CubeStage) -> bool:
    is_free = matmul.tiling == Tiling() and not matmul.summed and not matmul.scales
    return is_free and matmul.a.format is TileOpFormat.ND and not matmul.a.transposed


def _can_go_first(copy: s.VectorStage, steps: s.Steps) -> bool:
    """It may count on a guard among them."""
    return copy.writes[0].buffer not in s.buffer_uses(steps) and all(isinstance(step, s.Stage) for step in steps)


def _has_good_rows(matmul: s.CubeStage, longest: int) -> bool:
    """Rows that are further apart than `longest` would take a transfer each."""
    return bounds(matmul.m)[0] >= _TALL and bounds(matmul.a.access.strides[-2])[1] <= longest


def _reading_the_source(matmul: s.CubeStage, copy: s.VectorStage) -> Iterator[s.CubeStage]:
    (source,), (written,) = copy.reads, copy.writes
    if found := _far_side(copy, written, source, matmul.a.access, (*matmul.batch, matmul.m, matmul.k)):
        outer, inner, strides = found
        split = replace(_with_rows_split(matmul, outer, inner), a=s.Matrix(replace(source, strides=strides)))
        yield from _nearest_first(split, strides)


def _writing_the_destination(matmul: s.CubeStage, copy: s.VectorStage) -> Iterator[s.CubeStage]:
    if found := _far_side(copy, copy.reads[0], copy.writes[0], matmul.out, matmul.result_extents):
        outer, inner, strides = found
        split = replace(_with_rows_split(matmul, outer, inner), out=replace(copy.writes[0], strides=strides))
        yield from _nearest_first(split, strides)


def _far_side(
    copy: s.VectorStage, near: s.Access, far: s.Access, matrix: s.Access, extents: Dims
) -> tuple[Expr, Expr, Dims] | None:
    """If `near` is just the dense `matrix`, whose rows are two axes of the copy: those, and the strides of `far`."""
    shape = tuple(n if stride != 0 else 1 for n, stride in zip(extents, matrix.strides, strict=True))
    is_dense = matrix.moving_axes(shape) == replace(matrix, strides=dense_strides(shape)).moving_axes(shape)
    order = _dense_order(near, copy.extents)
    if not is_dense or len(order) < 3 or (near.offset, near.dtype) != (matrix.offset, matrix.dtype):
        return None
    sizes, (*batch, m, width) = tuple(copy.extents[axis] for axis in order), shape
    outer, inner = m // sizes[-2], sizes[-2]
    if (product(sizes), outer * inner, sizes[-1]) != (product(shape), m, width) or outer == 1:
        return None
    moved = ops.Reshape((*batch, outer, inner, width)).restride(sizes, tuple(far.strides[axis] for axis in order))
    if moved is None or moved[1][-1] != 1 or 0 in moved[1][-3:]:
        return None
    return (
        outer,
        inner,
        tuple(0 if n == 1 else step for n, step in zip((*batch, outer, inner, width), moved[1], strict=True)),
    )


def _dense_order(access: s.Access, extents: Dims) -> list[int]:
    """The axes from the outermost, if the access has no gaps. Otherwise none."""
    order, axes = list[int](), {stride: axis for axis, stride in enumerate(access.strides)}
    while (axis := axes.pop(product(extents[axis] for axis in order), None)) is not None:
        order.insert(0, axis)
    return order if len(order) == len(extents) else []


def _with_rows_split(matmul: s.CubeStage, outer: Expr, inner: Expr) -> s.CubeStage:
    def split(access: s.Access, is_by_row: bool = True) -> s.Access:
        *batch, down, across = access.strides
        return replace(access, strides=(*batch, down * inner * is_by_row, down, across))

    a, b = replace(matmul.a, access=split(matmul.a.access)), replace(matmul.b, access=split(matmul.b.access, False))
    return replace(matmul, batch=(*matmul.batch, outer), m=inner, a=a, b=b, out=split(matmul.out))


def _nearest_first(matmul: s.CubeStage, strides: Dims) -> list[s.CubeStage]:
    """As it is, and with its rows and its last batch axis swapped. First is the one whose rows `strides` put closer."""

    def swapped(dims: Dims) -> Dims:
        return *dims[:-3], dims[-2], dims[-3], dims[-1]

    a, out = (replace(access, strides=swapped(access.strides)) for access in (matmul.a.access, matmul.out))
    other = replace(matmul, batch=(*matmul.batch[:-1], matmul.m), m=matmul.batch[-1], a=s.Matrix(a), out=out)
    return [other, matmul] if bounds(strides[-3])[0] < bounds(strides[-2])[0] else [matmul, other]
