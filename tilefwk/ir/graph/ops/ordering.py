"""Scans and sorts: ops that depend on the order of the elements along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilefwk.dtypes import Array, bfloat16, float16, float32, int16, int32, int64, uint32
from tilefwk.errors import ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph.ops.base import Op, check_axes, check_dtype, check_shapes, numbers
from tilefwk.ir.graph.ops.elementwise import FUNCTIONS
from tilefwk.ir.graph.ops.reductions import Reduction
from tilefwk.numerics import widen
from tilefwk.symbolic import Expr

_MOST_KEYS = 2


@frozen
class Scan(Op):
    """The running total along an axis. A kernel combines the elements in the order of a tree, and floats in float32.

    A product of floats keeps its exponent apart, so it comes back into range if its true value does.
    """

    axis: int
    kind: Reduction = Reduction.SUM

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        check_axes("a scan", (self.axis,), source.shape)
        check_dtype("a scan", source.dtype, float16, bfloat16, float32, int32, int64)
        return TensorType(source.dtype, source.shape)

    def reference(self, *inputs: Array) -> Array:
        (source,) = inputs
        wide = widen(source)
        combine: Any = FUNCTIONS[self.kind.value].numpy
        with np.errstate(all="ignore"):
            if wide.dtype == np.float32 and self.kind is Reduction.PROD:
                totals = _running_product(wide.astype(np.float64), self.axis)
            else:
                totals = combine.accumulate(wide, self.axis, np.float64 if wide.dtype == np.float32 else wide.dtype)
            return np.asarray(totals).astype(wide.dtype).astype(source.dtype)


def _running_product(x: Array, axis: int) -> Array:
    """Each factor is scaled by the power of two that keeps the product near 1."""
    exponents = np.rint(np.nan_to_num(np.log2(abs(x)), posinf=0, neginf=0).cumsum(axis)).astype(np.int64)
    balanced = np.ldexp(x, -np.diff(exponents, axis=axis, prepend=0))
    return np.asarray(np.ldexp(balanced.cumprod(axis), exponents))


@frozen
class Sort(Op):
    """The first `count` items along the last axis, in the order of one or two keys: their int32 positions, or one key.

    The first key decides first, and ties keep their order. NaN is greatest, and -0.0 equals 0.0. Sorts that differ only
    in what they give run as one.
    """

    count: Expr
    descending: bool = False
    gives: int | None = None

    def infer(self, *inputs: TensorType) -> TensorType:
        if not 1 <= len(inputs) <= _MOST_KEYS or self.gives not in (None, *range(len(inputs))):
            raise ShapeError(f"a sort takes one or two keys and can give one of them, but got {len(inputs)} keys")
        shape = inputs[0].shape
        check_axes("a sort", (len(shape) - 1,), shape)
        for keys in inputs:
            check_shapes("a sort", shape, keys.shape)
            check_dtype("a sort", keys.dtype, float16, bfloat16, float32, int16, int32, uint32)
        return TensorType(int32 if self.gives is None else inputs[self.gives].dtype, (*shape[:-1], self.count))

    def reference(self, *inputs: Array) -> Array:
        (count,), step = numbers((self.count,)), -1 if self.descending else 1
        # Sorted backwards and then turned around, ties are in their own order again.
        places = np.lexsort([widen(keys)[..., ::step] for keys in reversed(inputs)])[..., ::step][..., :count]
        order = inputs[0].shape[-1] - 1 - places if self.descending else places
        return order.astype(np.int32) if self.gives is None else np.take_along_axis(inputs[self.gives], order, -1)


@frozen
class Argsort(Op):
    """What stored graphs call a `Sort` of int32 keys that gives their positions, the least first."""

    count: Expr

    def infer(self, *inputs: TensorType) -> TensorType:
        (keys,) = inputs
        check_dtype("a sort", keys.dtype, int32)
        return Sort(self.count).infer(keys)

    def reference(self, *inputs: Array) -> Array:
        return Sort(self.count).reference(*inputs)
