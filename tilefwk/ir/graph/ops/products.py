"""Sums of products, which the cube computes."""

from __future__ import annotations

import numpy as np

from tilefwk.dtypes import Array, DataType, accumulator_of, bfloat16, float16, float32, int8, int32
from tilefwk.errors import ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph.ops.base import FLOATS, Op, check_dtype, check_shapes


@frozen
class Matmul(Op):
    """[..., M, K] times [..., K, N], with equal batch axes, plus an optional [N] bias in the accumulator's dtype."""

    dtype: DataType

    def infer(self, *inputs: TensorType) -> TensorType:
        a, b, *bias = inputs
        if len(bias) > 1:
            raise ShapeError(f"matmul takes at most one bias, not {len(bias)}")
        check_dtype("matmul", a.dtype, float16, bfloat16, float32, int8)
        check_dtype("matmul", b.dtype, a.dtype)
        check_dtype(f"the result of a {a.dtype} matmul", self.dtype, *(FLOATS if a.dtype.is_float else (int32,)))
        if min(len(a.shape), len(b.shape)) < 2:
            raise ShapeError(f"matmul needs matrices, but got {list(a.shape)} and {list(b.shape)}")
        check_shapes("matmul", (*a.shape[:-2], a.shape[-1]), b.shape[:-1])
        for row in bias:
            check_dtype("a bias", row.dtype, accumulator_of(a.dtype))
            check_shapes("a bias", row.shape, b.shape[-1:])
        return TensorType(self.dtype, (*a.shape[:-1], b.shape[-1]))

    def reference(self, *inputs: Array) -> Array:
        a, b, *bias = inputs
        # float64 holds every sum of int8 products exactly, and BLAS has no integer matmul.
        wide = np.float32 if self.dtype.is_float else np.float64
        with np.errstate(all="ignore"):
            total: Array = sum(bias, np.matmul(a.astype(wide, copy=False), b.astype(wide, copy=False)))
            return (total if self.dtype.is_float else total.astype(np.int64)).astype(self.dtype.numpy, copy=False)
