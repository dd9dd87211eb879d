"""Sums of products, which the cube computes."""

from __future__ import annotations

import math

import numpy as np

from tilefwk.dtypes import (
    FLOAT8,
    SCALED_BLOCK,
    Array,
    DataType,
    accumulator_of,
    bfloat16,
    float8_e8m0fnu,
    float16,
    float32,
    int8,
    int32,
    uint8,
)
from tilefwk.errors import DTypeError, ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph.ops.base import FLOATS, Op, check_dtype, check_shapes
from tilefwk.numerics import Rounding, block_scaled_product, cast

_SCALE_BITS = 11


@frozen
class Matmul(Op):
    """[..., M, K] times [..., K, N], with equal batch axes, plus an optional [N] bias in the accumulator's dtype.

    `relu` then makes negative sums 0, and leaves open what becomes of NaN. With a `scale`, the sums are multiplied by
    it in float32 and rounded to the nearest `dtype`, where they saturate.
    """

    dtype: DataType
    relu: bool = False
    scale: float | None = None

    @staticmethod
    def holds(scale: float) -> bool:
        """Whether it is a positive, normal float32 with no more bits than the cube keeps."""
        return 2.0**-126 <= scale < 2.0**127 and (math.frexp(scale)[0] * 2**_SCALE_BITS).is_integer()

    def infer(self, *inputs: TensorType) -> TensorType:
        a, b, *bias = inputs
        if len(bias) > 1:
            raise ShapeError(f"matmul takes at most one bias, not {len(bias)}")
        check_dtype("matmul", a.dtype, float16, bfloat16, float32, int8, *FLOAT8)
        check_dtype("matmul", b.dtype, *(FLOAT8 if a.dtype in FLOAT8 else [a.dtype]))
        if self.scale is None:
            check_dtype(f"the result of a {a.dtype} matmul", self.dtype, *(FLOATS if a.dtype.is_float else (int32,)))
        elif self.holds(self.scale):
            check_dtype(f"a scaled {a.dtype} matmul", self.dtype, int8, uint8, *[float16] * a.dtype.is_integer)
        else:
            raise DTypeError(f"a matmul's scale must be positive, with at most {_SCALE_BITS} bits, not {self.scale}")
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
        wide = np.float32 if a.dtype.kind != "i" else np.float64
        with np.errstate(all="ignore"):
            total: Array = sum(bias, np.matmul(a.astype(wide, copy=False), b.astype(wide, copy=False)))
            if wide is np.float64:
                total = total.astype(np.int64).astype(np.int32)
            if self.relu:
                total = np.maximum(total, 0)
            if self.scale is None:
                return total.astype(self.dtype.numpy, copy=False)
            most = np.finfo(np.float16).max
            scaled = np.clip(total.astype(np.float32) * np.float32(self.scale), -most, most)
            return cast(scaled, self.dtype, Rounding.RINT)


@frozen
class BlockScaledMatmul(Op):
    """[M, K] times [K, N], where each 32 elements along K share a scale, from matrices of [M, S] and [S, N].

    The elements are floats of 8 bits, or else bytes that hold two float4 along K. The cube takes scales in pairs, so S
    is even and not 0. A scale beyond the last block meets only zeros, and must not be NaN.
    """

    dtype: DataType

    CALL = "block_scaled_matmul"  # The library op that it is the native form of.

    @staticmethod
    def block(dtype: DataType) -> int:
        """How many elements of an operand share a scale."""
        return SCALED_BLOCK if dtype.is_float else SCALED_BLOCK // 2

    def infer(self, *inputs: TensorType) -> TensorType:
        a, b, a_scales, b_scales = inputs
        check_dtype("a block-scaled matmul", a.dtype, uint8, *FLOAT8)
        check_dtype("a block-scaled matmul", b.dtype, *(FLOAT8 if a.dtype.is_float else [uint8]))
        check_dtype("the result of a block-scaled matmul", self.dtype, *FLOATS)
        (m, k), n, count = a.shape, b.shape[-1], a_scales.shape[-1:]
        check_shapes("a block-scaled matmul", b.shape, (k, n))
        for scales, shape in ((a_scales, (m, *count)), (b_scales, (*count, n))):
            check_dtype("block scales", scales.dtype, float8_e8m0fnu)
            check_shapes("block scales", scales.shape, shape)
        return TensorType(self.dtype, (m, n))

    def reference(self, *inputs: Array) -> Array:
        with np.errstate(all="ignore"):
            return block_scaled_product(*inputs).astype(self.dtype.numpy, copy=False)
