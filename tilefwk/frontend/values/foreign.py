"""Other libraries' arrays: telling them apart, and taking their memory without a copy."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from tilefwk.dtypes import Array, TileOpFormat
from tilefwk.errors import BackendError, DTypeError, ShapeError
from tilefwk.frontend.values import dlpack
from tilefwk.frontend.values.sizes import match_shapes
from tilefwk.frontend.values.storage import static
from tilefwk.ir.common import TensorType


def host_array(x: object) -> Array | None:
    """The memory of a NumPy array or another library's DLPack producer; None for anything else."""
    if isinstance(x, np.ndarray):
        if type(x).__name__ == "MaskedArray":
            raise DTypeError("a masked array would lose its mask; pass x.filled(value)")
        return np.asarray(x)
    if is_on_npu(x):
        raise BackendError("this tensor is on an NPU; pass it to a kernel with backend='npu', or move it with x.cpu()")
    if is_torch(x):
        return dlpack.import_array(x.detach())  # type: ignore[attr-defined]
    if not isinstance(x, type) and (hasattr(x, "__dlpack__") or dlpack.is_capsule(x)):
        return dlpack.import_array(x)
    return None


def is_torch(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, getattr(torch, "Tensor", ()))


def is_on_npu(x: object) -> bool:
    """Whether `x` is a torch_npu tensor, which has no memory on the host."""
    return is_torch(x) and bool(getattr(x, "is_npu", False))


def borrow(declared: TensorType, buffer: Any) -> tuple[TensorType, Array]:
    """`buffer` as the memory of a `declared` tensor, and that type with numbers for its symbols."""
    array = host_array(buffer)
    if array is None:
        try:
            raw = memoryview(buffer)
        except TypeError:
            raise DTypeError(f"a {type(buffer).__name__} has no memory to borrow; pass np.asarray(x)") from None
        if raw.format == "B" and raw.nbytes % declared.dtype.itemsize:
            raise ShapeError(f"{raw.nbytes} bytes are not a whole number of {declared.dtype} elements")
        array = np.frombuffer(raw, declared.dtype.numpy) if raw.format == "B" else np.asarray(raw)
    if array.dtype != declared.dtype.numpy:
        raise DTypeError(f"the tensor is {declared.dtype}, but the data is {array.dtype}; convert it with astype")
    if all(isinstance(size, int) for size in declared.shape):
        stored = static(declared.stored_shape)
        if array.size != math.prod(stored):
            raise ShapeError(f"the tensor stores {math.prod(stored)} elements, but the data has {array.size}")
        if array.shape != stored and not array.flags.c_contiguous:
            raise ShapeError(f"data of shape {list(array.shape)} with gaps cannot be borrowed as {list(stored)}")
        return declared, array.reshape(stored)
    if declared.format is TileOpFormat.NZ:
        raise ShapeError("packed data does not tell its logical sizes; give numbers for them, or use tw.to_nz")
    match_shapes([("the data", declared.shape, array.shape)], {})
    return replace(declared, shape=array.shape), array
