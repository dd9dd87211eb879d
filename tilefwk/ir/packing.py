"""Elements that are smaller than a byte. NumPy gives each a byte, and a device packs them along the last axis.

The first element of a byte is in its lowest bits, and each row starts on a byte.
"""

from __future__ import annotations

import numpy as np

from tilefwk.dtypes import Array, DataType, as_dtype


def pack(array: Array) -> Array:
    """As it lies in a device's memory: bytes if its elements are smaller, and otherwise `array` itself."""
    dtype = as_dtype(array.dtype)
    if dtype.per_byte == 1:
        return array
    codes = np.atleast_1d(array).view(np.uint8) & ((1 << dtype.bits) - 1)
    packed = codes[..., :: dtype.per_byte].copy()
    for place in range(1, dtype.per_byte):
        later = codes[..., place :: dtype.per_byte]
        packed[..., : later.shape[-1]] |= later << (place * dtype.bits)
    return packed


def unpack(packed: Array, dtype: DataType, shape: tuple[int, ...]) -> Array:
    """The array of `dtype` and `shape` that `pack` made this of."""
    if dtype.per_byte == 1:
        return packed
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * dtype.per_byte), np.uint8)
    for place in range(dtype.per_byte):
        codes[..., place :: dtype.per_byte] = packed >> (place * dtype.bits) & ((1 << dtype.bits) - 1)
    return np.ascontiguousarray(codes[..., : shape[-1] if shape else 1]).view(dtype.numpy).reshape(shape)
