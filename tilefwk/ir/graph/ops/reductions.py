"""Ops that combine elements along axes."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from tilefwk.dtypes import Array, DataType, bool_
from tilefwk.frozen import frozen
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph.ops.base import Op, check_axes, check_dtype
from tilefwk.ir.graph.ops.elementwise import FUNCTIONS
from tilefwk.numerics import widen


class Reduction(enum.Enum):
    """The value is the elementwise function that combines two partial results."""

    SUM = "add"
    PROD = "multiply"
    MAX = "maximum"
    MIN = "minimum"

    def identity(self, dtype: DataType) -> int | float:
        if self in (Reduction.SUM, Reduction.PROD):
            return int(self is Reduction.PROD)
        if dtype.is_integer:
            limits = np.iinfo(dtype.numpy)
            return int(limits.min if self is Reduction.MAX else limits.max)
        if dtype is bool_:
            return int(self is Reduction.MIN)
        return float("-inf" if self is Reduction.MAX else "inf")


@frozen
class Reduce(Op):
    """Combine along `axes`, which stay with size 1. Floats accumulate in float32; no elements give the identity."""

    kind: Reduction
    axes: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        check_axes("a reduction", self.axes, source.shape)
        check_dtype(self.kind.name.lower(), source.dtype, *FUNCTIONS[self.kind.value].dtypes)
        return TensorType(source.dtype, tuple(1 if axis in self.axes else n for axis, n in enumerate(source.shape)))

    def reference(self, *inputs: Array) -> Array:
        (source,) = inputs
        wide = widen(source)
        # NumPy sums pairwise only along contiguous axes; float64 keeps the reference accurate along the others too.
        exact = np.float64 if self.kind is Reduction.SUM and wide.dtype == np.float32 else wide.dtype
        combine: Any = FUNCTIONS[self.kind.value].numpy
        start = self.kind.identity(DataType(wide.dtype.name))
        with np.errstate(all="ignore"):
            total = combine.reduce(wide, self.axes, exact, keepdims=True, initial=start)
            return np.asarray(total).astype(wide.dtype).astype(source.dtype)
