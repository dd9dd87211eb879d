"""Matrix products."""

from __future__ import annotations

from tilefwk.dtypes import as_dtype, int8, int32
from tilefwk.errors import DTypeError, ShapeError, UnsupportedError
from tilefwk.frontend.ops.core import Operand, apply, as_tensor, broadcast_shapes, dims, expand, placeholders, require
from tilefwk.frontend.ops.primitives import convert
from tilefwk.frontend.ops.promotion import promote
from tilefwk.frontend.ops.views import reshape
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.graph.ops import Matmul
from tilefwk.symbolic import equal, product

__all__ = ["matmul"]


def matmul(a: Operand, b: Operand, /, out_dtype: object = None) -> Tensor:
    """The matrix product, with NumPy's rules for batches and vectors.

    Floats accumulate in float32 and are rounded once, to `out_dtype` or else their own dtype. int8 gives int32.
    """
    left, right = as_tensor(a), as_tensor(b)
    dtype = promote(left.dtype, right.dtype)
    if not dtype.is_float and dtype is not int8:
        raise UnsupportedError(f"the cube multiplies floats or int8, not {dtype}; convert with astype")
    natural = dtype if dtype.is_float else int32
    target = natural if out_dtype is None else as_dtype(out_dtype)
    if not target.is_float and target is not natural:
        allowed = "a float" if dtype.is_float else "int32 or a float"
        raise DTypeError(f"a matmul of {dtype} gives {allowed}, not {target}; convert the result with astype")

    message = f"cannot matmul {placeholders(dims(left))} by {placeholders(dims(right))}: "
    sizes = (*dims(left), *dims(right))
    if not (left.ndim and right.ndim):
        raise ShapeError(message.format(*sizes) + "a tensor of rank 0 has no axis to sum over; use *")
    inner, other = dims(left)[-1], dims(right)[-min(right.ndim, 2)]
    message += "the inner sizes {} and {} must be equal; to multiply by a transpose, write a @ b.mT"
    require(equal(inner, other), message, *sizes, inner, other)

    op = Matmul(target if dtype.is_float else int32)
    return convert(_product(op, convert(left, dtype), convert(right, dtype)), target)


def _product(op: Matmul, a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return _product(op, a, b[:, None])[..., 0]
    if a.ndim == 1:
        return _product(op, a[None], b)[..., 0, :]
    if b.ndim == 2 < a.ndim:  # One tall product fills the cube's tiles, where a batch of short ones would not.
        rows = dims(a)[:-1]
        return reshape(apply(op, reshape(a, (product(rows), dims(a)[-1])), b), (*rows, dims(b)[-1]))
    batch = broadcast_shapes(dims(a)[:-2], dims(b)[:-2])
    return apply(op, expand(a, batch + dims(a)[-2:]), expand(b, batch + dims(b)[-2:]))
