"""Ops that find their elements by the indices in other tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilefwk.dtypes import Array, float32, int32, int64, uint32
from tilefwk.errors import BoundsError, ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, TensorType
from tilefwk.ir.graph.ops.base import INTEGERS, NUMBERS, Op, check_dtype, check_shapes
from tilefwk.ir.graph.ops.elementwise import Cast
from tilefwk.ir.graph.ops.index_maps import Broadcast, Permute, Reshape
from tilefwk.ir.graph.ops.reductions import Reduction
from tilefwk.symbolic import static_upper

INDEX_OUT_OF_RANGE = "index {} is out of range for an axis of size {}; clip the indices, or fix their source"


def keeps_a_count(op: Op) -> bool:
    """Whether an index that counts from 0 still does after `op`, along some axis."""
    return isinstance(op, Reshape | Broadcast | Permute) or op == Cast(int64)


def _checked_key(indices: tuple[Array, ...], shape: tuple[int, ...]) -> tuple[Array, ...]:
    for index, size in zip(indices, shape, strict=False):
        wide = index.astype(np.int64)
        if (outside := wide[(wide < -size) | (wide >= size)]).size:
            raise BoundsError(INDEX_OUT_OF_RANGE.format(outside[0], size))
    return indices


def _indexed_shape(source: TensorType, indices: list[TensorType]) -> Dims:
    if not 0 < len(indices) <= len(source.shape):
        raise ShapeError(f"{len(indices)} index tensors were given for a tensor of rank {len(source.shape)}")
    for index in indices:
        check_dtype("an index", index.dtype, *INTEGERS)
        check_shapes("indexing", indices[0].shape, index.shape)
    return (*indices[0].shape, *source.shape[len(indices) :])


@frozen
class Gather(Op):
    """`source[i, j, ...]`, for index tensors of one shape on the leading axes. Negative indices count from the end."""

    def infer(self, *inputs: TensorType) -> TensorType:
        source, *indices = inputs
        return TensorType(source.dtype, _indexed_shape(source, indices))

    def reference(self, *inputs: Array) -> Array:
        return np.array(inputs[0][_checked_key(inputs[1:], inputs[0].shape)])


def _scattered(inputs: Sequence[Array], combine: np.ufunc | None, skip_negative: bool = False) -> Array:
    base, values, *indices = inputs
    kept = np.logical_and.reduce([(index >= 0) | (not skip_negative) for index in indices])
    result, key = base.copy(), _checked_key(tuple(index[kept] for index in indices), base.shape)
    if combine:
        with np.errstate(all="ignore"):
            combine.at(result, key, values[kept])
    else:
        result[key] = values[kept]
    return result


def _scattered_type(inputs: Sequence[TensorType], combines: bool) -> TensorType:
    base, values, *indices = inputs
    check_dtype("scatter", values.dtype, base.dtype)
    check_shapes("scatter", _indexed_shape(base, indices), values.shape)
    if combines:
        check_dtype("a scatter that combines", base.dtype, *NUMBERS)
    return TensorType(base.dtype, base.shape)


@frozen
class Scatter(Op):
    """`base[i, j, ...] = values`, one index after another. The inputs are base, values and the indices.

    With `accumulate`, each value is combined by `kind` with what is there. With `skip_negative`, one with a negative
    index is left out.
    """

    accumulate: bool = False
    kind: Reduction = Reduction.SUM
    skip_negative: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        return _scattered_type(inputs, self.accumulate)

    def reference(self, *inputs: Array) -> Array:
        combine = getattr(np, self.kind.value) if self.accumulate else None
        return _scattered(inputs, combine, self.skip_negative)


# What `expand` makes of some of those.


@frozen
class AtomicAdd(Op):
    """A Scatter that sums, in any order."""

    def infer(self, *inputs: TensorType) -> TensorType:
        check_dtype("an atomic sum", inputs[0].dtype, int32, uint32, float32)
        return _scattered_type(inputs, combines=True)

    def reference(self, *inputs: Array) -> Array:
        return _scattered(inputs, np.add)


@frozen
class Lookup(Op):
    """`table[offsets]`, for a vector that is not empty and fits on chip, and offsets from 0 to its last, unchecked."""

    def infer(self, *inputs: TensorType) -> TensorType:
        table, offsets = inputs
        check_dtype("an offset", offsets.dtype, int32)
        if len(table.shape) != 1 or table.dtype.itemsize < 2 or static_upper(table.shape[0]) is None:
            raise ShapeError("a lookup needs a vector of bounded length, with elements of at least 2 bytes")
        return TensorType(table.dtype, offsets.shape)

    def reference(self, *inputs: Array) -> Array:
        return np.array(inputs[0][inputs[1]])
