"""Ops that find their elements by the indices in other tensors."""

from __future__ import annotations

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.errors import BoundsError, ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, TensorType
from tilefwk.ir.graph.ops.base import INTEGERS, NUMBERS, Op, check_dtype, check_shapes

INDEX_OUT_OF_RANGE = "index {} is out of range for an axis of size {}; clip the indices, or fix their source"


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


@frozen
class Scatter(Op):
    """`base[i, j, ...] = values`, or `+=`, one index after another. The inputs are base, values and the indices."""

    accumulate: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        base, values, *indices = inputs
        check_dtype("scatter", values.dtype, base.dtype)
        check_shapes("scatter", _indexed_shape(base, indices), values.shape)
        if self.accumulate:
            check_dtype("scatter_add", base.dtype, *NUMBERS)
        return TensorType(base.dtype, base.shape)

    def reference(self, *inputs: Array) -> Array:
        base, values = inputs[:2]
        result, key = base.copy(), _checked_key(inputs[2:], base.shape)
        if self.accumulate:
            with np.errstate(all="ignore"):
                np.add.at(result, key, values)
        else:
            result[tuple(index.reshape(-1) for index in key)] = values.reshape(key[0].size, *base.shape[len(key) :])
        return result
