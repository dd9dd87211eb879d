"""Scans and sorts: ops that depend on the order of the elements along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilefwk.dtypes import Array, float32, int32, int64
from tilefwk.frozen import frozen
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph.ops.base import Op, check_axes, check_dtype, numbers
from tilefwk.ir.graph.ops.elementwise import FUNCTIONS
from tilefwk.ir.graph.ops.reductions import Reduction
from tilefwk.symbolic import Expr


@frozen
class Scan(Op):
    """The running total along an axis. A kernel combines the elements in the order of a tree."""

    axis: int
    kind: Reduction = Reduction.SUM

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        check_axes("a scan", (self.axis,), source.shape)
        check_dtype("a scan", source.dtype, float32, int32, int64)
        return TensorType(source.dtype, source.shape)

    def reference(self, *inputs: Array) -> Array:
        (source,) = inputs
        with np.errstate(all="ignore"):
            exact = np.float64 if source.dtype == np.float32 else source.dtype
            combine: Any = FUNCTIONS[self.kind.value].numpy
            return np.asarray(combine.accumulate(source, self.axis, exact)).astype(source.dtype)


@frozen
class Argsort(Op):
    """The int32 positions of the `count` least of int32 keys along the last axis, in order. Ties keep their order."""

    count: Expr

    def infer(self, *inputs: TensorType) -> TensorType:
        (keys,) = inputs
        check_axes("a sort", (len(keys.shape) - 1,), keys.shape)
        check_dtype("a sort", keys.dtype, int32)
        return TensorType(int32, (*keys.shape[:-1], self.count))

    def reference(self, *inputs: Array) -> Array:
        (count,) = numbers((self.count,))
        return np.argsort(inputs[0], kind="stable")[..., :count].astype(np.int32)
