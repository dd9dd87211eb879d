"""float64 that is there only to get an exact product of int8 matrices, as quantised models write it.

    (a.double() @ b.double() * scale.double() + bias.double()).half()

The cores have no doubles. But the cube's integer sums are exact, and scaling them in float32 loses nothing that 16 bits
can show, unless a float shift then cancels nearly all of the result.
Any other use of float64 is presumably for its precision, and is refused.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

import tilefwk as tw
from tilefwk.dtypes import as_dtype
from tilefwk.frozen import frozen
from tilefwk.nn.common import to

_CASTS = ("aten.to", "aten._to_copy")
_PRODUCTS = ("aten.matmul", "aten.mm", "aten.bmm")
_VIEW_NAMES = "view _unsafe_view reshape expand unsqueeze squeeze permute transpose t clone contiguous"
_VIEWS = tuple(f"aten.{name}" for name in _VIEW_NAMES.split())
_MOST_TERMS = (1 << 31) // 128**2 - 1  # Their sum still fits in int32.
_REMEDY = "float64 is supported only as a product of int8 matrices that is scaled, shifted and cast to 16 bits"


class _Progress(enum.Enum):
    WIDENED = enum.auto()  # It is a narrower tensor, exactly.
    SUMMED = enum.auto()  # The integer sums, exactly.
    SCALED = enum.auto()
    SHIFTED = enum.auto()  # A second sum could cancel the first, and leave only what float32 has lost.


@frozen
class Float64Tensor:
    """A float64 tensor, held in a dtype that the cores have."""

    held: tw.Tensor
    progress: _Progress


def meets_doubles(arguments: Sequence[Any], traced: Any) -> bool:
    given = (each for argument in arguments for each in (argument if isinstance(argument, list) else [argument]))
    return getattr(traced, "dtype", None) is torch.float64 or any(isinstance(each, Float64Tensor) for each in given)


def refuse_doubles(outputs: Sequence[Any]) -> None:
    if meets_doubles(outputs, None):
        raise tw.UnsupportedError(f"the model returns float64, but {_REMEDY}")


def in_doubles(
    name: str, rule: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any], traced: Any
) -> Any:
    match arguments:
        case _ if name == "aten._assert_tensor_metadata":
            return None
        case (tw.Tensor() as x, *_) if name in _CASTS and x.dtype.itemsize <= 4:
            return Float64Tensor(x, _Progress.WIDENED)
        case (Float64Tensor() as x, *_) if name in _CASTS and traced.dtype is torch.float64:
            return x
        case (Float64Tensor(held), *_) if name in _CASTS and traced.dtype in (torch.float16, torch.bfloat16):
            return to(to(held, tw.float32), as_dtype(traced.dtype))
        case (Float64Tensor(held) as x, *rest) if name in _VIEWS and traced.dtype is torch.float64:
            return replace(x, held=rule(held, *rest, **keywords))
        case (Float64Tensor(a), Float64Tensor(b)) if name in _PRODUCTS and a.dtype is b.dtype is tw.int8:
            if isinstance(depth := a.shape[-1], int) and depth <= _MOST_TERMS:
                return Float64Tensor(tw.matmul(a, b), _Progress.SUMMED)
        case (Float64Tensor() as a, Float64Tensor() as b) if name in ("aten.add", "aten.mul") and not keywords:
            product, other = (b, a) if a.progress is _Progress.WIDENED else (a, b)
            if other.progress is _Progress.WIDENED and product.progress is not _Progress.WIDENED:
                return (_shifted if name == "aten.add" else _scaled)(product, other.held)
    raise tw.UnsupportedError(_REMEDY)


def _scaled(product: Float64Tensor, factor: tw.Tensor) -> Float64Tensor:
    progress = _Progress.SHIFTED if product.progress is _Progress.SHIFTED else _Progress.SCALED
    return Float64Tensor(to(product.held, tw.float32) * to(factor, tw.float32), progress)


def _shifted(product: Float64Tensor, addend: tw.Tensor) -> Float64Tensor:
    if product.progress is _Progress.SUMMED and addend.dtype.is_integer:
        return replace(product, held=to(product.held, tw.int64) + to(addend, tw.int64))
    if product.progress is _Progress.SHIFTED:
        raise tw.UnsupportedError(f"{_REMEDY}; add the two shifts to each other first")
    return Float64Tensor(to(product.held, tw.float32) + to(addend, tw.float32), _Progress.SHIFTED)
