"""What becomes of a `view` that its tensor's edge has cut short.

Ops work on the valid part, but their results remember the *uncut* shape, which they would have away from the edge.
Where such a result meets a tensor of that shape, the tensor is cut to match, so one body serves every block:

    total[...] = total + view(x, [32, 8], [i, 0])           total[:n] = total[:n] + x[i : i + n]
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tilefwk.ir.common import Dims
from tilefwk.ir.graph.ops import Bitcast, Broadcast, Cast, Map, Matmul, Op, Permute, Reduce, Reshape, Scan, Slice, Where
from tilefwk.symbolic import Expr, minimum


class Extents(NamedTuple):
    valid: Dims
    uncut: Dims


def uncut_result(op: Op, valid: Dims, inputs: Sequence[Extents]) -> Dims:
    """The uncut shape of the result of `op`, whose shape is `valid`. An op that moves the edge forgets it."""
    first = inputs[0]
    match op:
        case Map() | Where() | Cast() | Bitcast() | Scan() | Broadcast():
            return tuple(_uncut_size(size, axis, inputs) for axis, size in enumerate(valid, -len(valid)))
        case Slice() if not any(start != 0 for start in op.starts) and valid == first.valid:
            return first.uncut
        case Reshape() if valid == tuple(size for size, uncut in zip(*first, strict=True) if uncut != 1):
            return tuple(size for size in first.uncut if size != 1)
        case Permute():
            return tuple(first.uncut[axis] for axis in op.axes)
        case Reduce():
            return tuple(1 if axis in op.axes else size for axis, size in enumerate(first.uncut))
        case Matmul():
            return (*first.uncut[:-1], inputs[1].uncut[-1])
    return valid


def _cut_along(axis: int, operands: Sequence[Extents]) -> list[Extents]:
    """Axes count from the last, as in broadcasting."""
    return [each for each in operands if -axis <= len(each.valid) and each.valid[axis] != each.uncut[axis] != 1]


def _uncut_size(size: Expr, axis: int, operands: Sequence[Extents]) -> Expr:
    return next((each.uncut[axis] for each in _cut_along(axis, operands) if each.valid[axis] == size), size)


def common_part(own: Extents, others: Sequence[Extents]) -> Dims:
    """As much of `own` as is valid in all the `others` that have its uncut size."""
    sizes = []
    for axis, size in enumerate(own.valid, -len(own.valid)):
        cuts = [each.valid[axis] for each in _cut_along(axis, others) if each.uncut[axis] == own.uncut[axis]]
        sizes.append(reduce(minimum, cuts, size))
    return tuple(sizes)


def valid_reshape(source: Extents, asked: Dims) -> Dims:
    """The valid part of `asked`, if that only adds and drops axes of size 1 in the uncut shape."""
    kept = [(valid, uncut) for valid, uncut in zip(*source, strict=True) if uncut != 1]
    if [uncut for _, uncut in kept] != [size for size in asked if size != 1]:
        return asked
    sizes = (valid for valid, _ in kept)
    return tuple(1 if size == 1 else next(sizes) for size in asked)
