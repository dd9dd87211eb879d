"""What the kernels share: checking arguments, and computing in float32."""

from __future__ import annotations

from typing import Any, SupportsIndex, TypeAlias

import tilefwk as tw
from tilefwk.frontend.values.scalar import RunTimeNumber, as_expr

TensorLike: TypeAlias = Any  # A Tensor, or an array of any library.
Constant: TypeAlias = SupportsIndex  # An int known at compile time. `jit` takes the annotation `int` to mean run time.


def is_static(size: Any) -> bool:
    """Whether it is known at compile time. `isinstance` would take a run-time size for an int too."""
    return isinstance(as_expr(size), int)


def is_off(option: float | None) -> bool:
    """Whether it is known at compile time to be None or 0."""
    return not isinstance(option, RunTimeNumber) and not option


def floats(x: TensorLike) -> tw.Tensor:
    tensor = tw.asarray(x)
    if not tensor.dtype.is_float:
        raise tw.DTypeError(f"a float tensor is needed here, not {tensor.dtype}; convert with astype")
    return tensor


def to(x: TensorLike, dtype: object) -> tw.Tensor:
    return tw.astype(x, dtype, copy=False)


def wide(x: TensorLike) -> tw.Tensor:
    return to(x, tw.float32)


def shaped(name: str, x: TensorLike, **sizes: Any) -> tw.Tensor:
    """`x`, which must have one axis for each of `sizes`. A size of None may be anything."""
    tensor = tw.asarray(x)
    axes = ", ".join(sizes)
    if tensor.ndim != len(sizes):
        raise tw.ShapeError(f"{name} must have the axes [{axes}], but its shape is {list(tensor.shape)}")
    for (axis, wanted), size in zip(sizes.items(), tensor.shape, strict=True):
        if wanted is not None and size != wanted:
            raise tw.ShapeError(f"{name} has the axes [{axes}], and {axis} must be {wanted}, not {size}")
    return tensor
