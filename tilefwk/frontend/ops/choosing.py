"""Ops that convert elements or choose between them."""

from __future__ import annotations

from typing import Any

from tilefwk.dtypes import as_dtype, bool_, float16, float32
from tilefwk.errors import DTypeError, ShapeError
from tilefwk.frontend.ops import core
from tilefwk.frontend.ops.core import Index, Operand, apply, as_tensor, dims, on_device, require, scalar_kind
from tilefwk.frontend.ops.elementwise import maximum, minimum
from tilefwk.frontend.ops.promotion import aligned, as_operands, common_dtype
from tilefwk.frontend.values import scalar
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.graph.ops import Bitcast, Cast, Iota, Repack, Where
from tilefwk.numerics import Rounding
from tilefwk.symbolic import Expr, equal

__all__ = ["astype", "bitcast", "clip", "tril", "triu", "where"]


def astype(
    x: Operand, dtype: object, /, rounding: str | None = None, *, copy: bool = True, device: object = None
) -> Tensor:
    """The elements in another dtype.

    `rounding` is "rint" (ties to even; the default to a float), "round" (ties away from 0), "floor", "ceil", "trunc"
    (the default to an integer) or "odd" (float32 to float16 only). Floats saturate in an integer, and NaN gives 0.
    """
    source, target = on_device(as_tensor(x), device), as_dtype(dtype)
    modes = [mode.value for mode in Rounding]
    if rounding is not None and rounding not in modes:
        raise DTypeError(f"{rounding!r} is not a rounding; use one of {', '.join(modes)}")
    if rounding == "odd" and (source.dtype, target) != (float32, float16):
        raise DTypeError(f"rounding to odd is only for float32 to float16, not {source.dtype} to {target}")
    if rounding not in (None, "rint") and target.is_float and target.is_storage:
        raise DTypeError(f"{target} is only rounded to nearest, not by {rounding!r}")
    if not copy and source.dtype is target:
        return source
    is_exact = source.dtype is target or bool_ in (source.dtype, target)
    rounds = rounding is not None and not is_exact and (source.dtype.is_float or target.is_float)
    return apply(Cast(target, Rounding(rounding) if rounds else None), source)


def bitcast(x: Operand, dtype: object, /) -> Tensor:
    """A copy of the bits of `x`, as `ndarray.view` reads them: the last axis changes size if the elements do."""
    source, target = as_tensor(x), as_dtype(dtype)
    if target is source.dtype:
        return core.copy(source)
    if target is bool_:
        raise DTypeError("a bool is a byte of 0 or 1, so other bits cannot be one; write tw.bitcast(x, tw.uint8) != 0")
    if target.bits == source.dtype.bits:
        return apply(Bitcast(target), source)
    if not source.ndim:
        raise ShapeError(f"a bitcast of {source.dtype} to {target} resizes the last axis, but there is none: x[None]")
    length, group = dims(source)[-1], max(1, target.bits // source.dtype.bits)
    message = f"one {target} takes {group} of {source.dtype}, but the last axis has {{}}; slice or tw.pad it first"
    require(equal(length % group, 0), message, length)
    return apply(Repack(target), source)


def where(condition: Operand, x: Operand, y: Operand, /) -> Any:
    """`x` where the condition holds and `y` elsewhere. Three numbers give a number."""
    if all(map(scalar_kind, (condition, x, y))):
        return scalar.where(condition, x, y)
    operands = as_operands(condition, x, y)
    dtype = common_dtype(operands[1:])
    return apply(Where(), *aligned(operands, (bool_, dtype, dtype)))


def clip(x: Operand, /, min: Operand = None, max: Operand = None) -> Any:
    """`x` held between two bounds, of which either may be None. NaN stays NaN."""
    if min is None and max is None:
        return core.copy(x)
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def diagonal_offsets(rows: Expr, columns: Expr) -> Tensor:
    """Which diagonal each element of a matrix is on: its column less its row."""
    return apply(Iota(columns)) - apply(Iota(rows))[:, None]


def _offsets_in(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"only a matrix has a triangle, but the shape is {list(x.shape)}; add an axis: x[None]")
    return diagonal_offsets(*dims(x)[-2:])


def tril(x: Operand, /, k: Index = 0) -> Tensor:
    """Zeros above the `k`-th diagonal of the last two axes."""
    source = as_tensor(x)
    result: Tensor = where(_offsets_in(source) <= k, source, False)
    return result


def triu(x: Operand, /, k: Index = 0) -> Tensor:
    """Zeros below the `k`-th diagonal of the last two axes."""
    source = as_tensor(x)
    result: Tensor = where(_offsets_in(source) >= k, source, False)
    return result
