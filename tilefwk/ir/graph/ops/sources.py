"""Ops that take no input."""

from __future__ import annotations

import numpy as np

from tilefwk.dtypes import Array, DataType, int32
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, Scalar, TensorType, exactly
from tilefwk.ir.graph.ops.base import Op, numbers
from tilefwk.numerics import fill
from tilefwk.symbolic import Expr


@frozen
class Full(Op):
    dtype: DataType
    shape: Dims
    value: Scalar

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Full) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self.dtype, self.shape, exactly(self.value)

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def reference(self, *inputs: Array) -> Array:
        assert isinstance(self.value, int | float)
        return fill(numbers(self.shape), self.value, self.dtype)


@frozen
class Empty(Op):
    """Elements that may not be read until an Update or a Scatter has replaced them."""

    dtype: DataType
    shape: Dims

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def reference(self, *inputs: Array) -> Array:
        return np.zeros(numbers(self.shape), self.dtype.numpy)


@frozen
class Iota(Op):
    """The int32 values 0, 1, ..., length - 1."""

    length: Expr

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(int32, (self.length,))

    def reference(self, *inputs: Array) -> Array:
        return np.arange(*numbers((self.length,)), dtype=np.int32)
