"""Make a matmul's right operand a piece at a time, just ahead of the cube, where few rows meet it.

    vector [K, N]:  b = widen(w)            for (p, j) in the pieces of K and N:
    cube [M, N, K]: y = x @ b       =>          vector: piece = widen(w[p, j])
                                                cube:   partial[p, j] = x[p] @ piece
                                            vector: y = sum(partial)

A chain's parts have all of K, so they are small enough to stay in L2 only if they are narrow, and narrow rows of `w`
move slowly. These pieces are small and have long rows. The partial sums cost little while the rows are few.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilefwk.ir import schedule as s
from tilefwk.ir.common import dense_strides
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.passes.split.candidates import Candidate, Candidates
from tilefwk.passes.split.matmuls import added_up, summing_to
from tilefwk.passes.split.rewrite import Additions, StepBuilder
from tilefwk.symbolic import all_of, bounds, ceil_div, less, less_equal, minimum

_FEW_ROWS = 64
_DEPTH, _WIDTH = 1024, 256  # Of a piece. It is a tile wide, and deep enough that its sums add little to the traffic.


class _Side(NamedTuple):
    """K or N: its extent, the vector stage's outermost axis along it, and how far one step of that axis goes."""

    extent: int
    axis: int
    group: int


def piecewise_candidates(producer: s.VectorStage, matmul: s.CubeStage) -> Candidates:
    """`producer` writes a temporary that only `matmul` reads."""
    if matmul.batch or bounds(matmul.m)[0] > _FEW_ROWS or not (sides := _sides(producer, matmul)):
        return {}
    k, n = sides
    if k.extent <= _DEPTH or _DEPTH % k.group or _WIDTH % n.group:
        return {}
    return {"B made in pieces": partial(_in_pieces, producer, matmul, k, n)}


def _sides(producer: s.VectorStage, matmul: s.CubeStage) -> tuple[_Side, _Side] | None:
    """K and N, if they are static and the stage writes just the operand, row after row."""
    b, k, n = matmul.b.access, matmul.k, matmul.n
    if producer.inner or [each.buffer for each in producer.writes] != [b.buffer] or matmul.a.access.buffer == b.buffer:
        return None
    (out,), extents = producer.writes, [extent for extent in producer.extents if isinstance(extent, int)]
    if isinstance(matmul, s.SumOfProducts):
        return None
    if not isinstance(k, int) or not isinstance(n, int) or len(extents) < len(producer.extents):
        return None
    is_dense = (out.dtype, out.offset, out.strides) == (b.dtype, 0, dense_strides(tuple(extents)))
    spans = [math.prod(extents[axis:]) for axis in range(len(extents) + 1)]  # Of each axis, with those inside it.
    if not is_dense or (b.offset, b.strides) != (0, (n, 1)) or spans[0] != k * n or not n or n not in spans[1:-1]:
        return None
    across = spans.index(n, 1)
    return _Side(k, 0, spans[1] // n), _Side(n, across, spans[across + 1])


def _in_pieces(producer: s.VectorStage, stage: s.CubeStage, k: _Side, n: _Side, additions: Additions) -> Candidate:
    applies = all_of(less(0, stage.m), less_equal(stage.m, _FEW_ROWS))
    stage = replace(stage, m=additions.let("rows", minimum(stage.m, _FEW_ROWS), 1))
    parts, columns = ceil_div(k.extent, _DEPTH), ceil_div(n.extent, _WIDTH)
    shape, most = (parts, stage.m, n.extent), parts * int(bounds(stage.m)[1]) * n.extent
    partials = additions.temporary("partial", stage.sum_dtype, shape, most)

    body = StepBuilder(additions, stage.location)
    item = body.index("piece", parts * columns)
    part, column = unflatten(item, [parts, columns])
    matmul = summing_to(stage, replace(partials, offset=part * partials.strides[0], strides=partials.strides[1:]))
    for side, axis, size, number in ((k, 2, _DEPTH, part), (n, 1, _WIDTH, column)):
        start, length = body.part(side.extent // side.group, size // side.group, number)
        producer = producer.part(side.axis, start, length)
        matmul = matmul.part(axis, start * side.group, length * side.group)

    piece = additions.temporary("piece", stage.b.access.dtype, (_DEPTH, _WIDTH), _DEPTH * _WIDTH)
    (store,) = producer.stores
    strides = tuple(step // n.extent * _WIDTH + step % n.extent for step in store.access.strides)
    producer = replace(producer, stores=(replace(store, access=replace(piece, strides=strides)),))
    loop = body.loop(item, parts * columns, [producer, replace(matmul, b=s.Matrix(piece))], [piece.buffer])
    return Candidate((loop, added_up(stage, partials, parts)), applies)
