"""How torch brings tensors and Python numbers to the dtype of an op. Where its back ends differ, the CPU's is meant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tilefwk as tw
from tilefwk.frontend.ops.core import scalar_kind
from tilefwk.nn.common import to, wide


def converted(x: Any, dtype: tw.DataType) -> Any:
    """Tensors and numbers as `dtype` holds them. What is too large for an integer wraps around."""
    if isinstance(x, list | tuple):
        return [converted(each, dtype) for each in x]
    if isinstance(x, tw.Tensor) and x.dtype is not dtype and dtype in (tw.float8_e4m3fn, tw.float8_e8m0fnu):
        return to(_within_range(wide(x), dtype), dtype)
    if isinstance(x, tw.Tensor):
        is_narrowed = x.dtype.is_float and dtype.is_integer and dtype.itemsize < tw.int32.itemsize
        return to(to(x, tw.int32) if is_narrowed else x, dtype)  # A direct cast would saturate.
    kind = scalar_kind(x)
    if kind is None or dtype.is_float:
        return x
    if dtype is tw.bool_:
        return x != 0
    whole = math.trunc(x) if kind is float else x + 0
    if dtype is tw.int64:
        return whole
    lowest = int(np.iinfo(dtype.numpy).min)
    return (whole - lowest) % (1 << 8 * dtype.itemsize) + lowest


def _within_range(x: tw.Tensor, dtype: tw.DataType) -> Any:
    """Where ml_dtypes gives NaN, torch saturates an e4m3, and takes the size of an e8m0. Its subnormals round up."""
    limits = tw.finfo(dtype)
    if dtype is tw.float8_e4m3fn:
        return tw.clip(x, limits.min, limits.max)
    return tw.where(abs(x) <= limits.min, limits.min, tw.maximum(abs(x), 2 * limits.min))


def filled(shape: Sequence[Any], value: Any, dtype: tw.DataType) -> tw.Tensor:
    return tw.full(shape, converted(value, dtype), dtype)


def as_tensor_of(x: Any, dtype: tw.DataType) -> tw.Tensor:
    return converted(x, dtype) if isinstance(x, tw.Tensor) else filled((), x, dtype)


def scaling(x: Any, factor: Any, dtype: tw.DataType) -> tuple[Any, Any]:
    """The operands of a product or a quotient. A 16-bit one keeps a single factor in float32, whatever its size."""
    if not dtype.is_float or (isinstance(factor, tw.Tensor) and not _is_single(factor)):
        return as_tensor_of(x, dtype), converted(factor, dtype)
    return wide(as_tensor_of(x, dtype)), converted(factor, tw.float32)


def _is_single(x: tw.Tensor) -> bool:
    return all(isinstance(size, int) and size == 1 for size in x.shape)
