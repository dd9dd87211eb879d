"""How an author declares sizes and types: `symbol`, and `Tensor[dtype, *sizes]`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from tilefwk.dtypes import CachePolicy, DataType, TileOpFormat, as_dtype
from tilefwk.errors import DTypeError, ShapeError, UnsupportedError
from tilefwk.frontend.trace.guards import require
from tilefwk.frontend.values.scalar import Index, SymbolicScalar, as_expr, scalar_kind
from tilefwk.frontend.values.storage import checked
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, TensorType
from tilefwk.symbolic import Expr, Symbol, less_equal

FRESH_PREFIX = "_size"  # Of the symbols that -1 stands for.
_DTYPE_STEMS = ("bool", "int", "uint", "float", "bfloat")

Dim: TypeAlias = Index | Expr | str

_fresh_sizes = itertools.count()


def symbol(name: str, min: int | None = 0, max: int | None = None, multiple_of: int = 1) -> SymbolicScalar:
    """A size that is known only at run time. Its range and multiple are checked at each call."""
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
        raise ShapeError(
            f"a symbol's name must be an ASCII identifier, not {name!r}; for arithmetic, write 2 * tw.symbol('N')"
        )
    low = -math.inf if min is None else operator.index(min)
    high = math.inf if max is None else operator.index(max)
    if low > high or operator.index(multiple_of) < 1:
        raise ShapeError(f"{name} needs min <= max and multiple_of >= 1, but has {min}, {max} and {multiple_of}")
    return SymbolicScalar(Symbol(name, low, high, int(multiple_of)), is_declared=True)


def fresh_size() -> Symbol:
    return Symbol(f"{FRESH_PREFIX}{next(_fresh_sizes)}", 0)


def _declared_size(dim: Dim) -> Expr:
    if dim is None or isinstance(dim, tuple | list):
        raise ShapeError(
            f'{dim!r} is not a size; give an int, a name or -1 for each axis, as in tw.Tensor[tw.float32, "M", 64]'
        )
    size = as_expr(symbol(dim) if isinstance(dim, str) else dim)
    if size == -1:
        return fresh_size()
    require(less_equal(0, size), "a size is {}; it must be 0 or more, or -1 for any size", size)
    return size


def declared_type(dtype: object, shape: Sequence[Dim], format: TileOpFormat) -> TensorType:
    if isinstance(shape, DataType):
        raise DTypeError(f"the dtype comes before the shape: tw.Tensor({shape!r}, {dtype!r})")
    if not isinstance(shape, tuple | list):
        raise ShapeError(f"a shape is a list of sizes, such as [{shape!r}]")
    if TileOpFormat(format) is TileOpFormat.NZ and len(shape) < 2:
        raise ShapeError(f"NZ is a layout of matrices, but the shape is {list(shape)}; use ND")
    return checked(TensorType(as_dtype(dtype), tuple(map(_declared_size, shape)), TileOpFormat(format)))


@frozen
class Annotation:
    """`Tensor[dtype, *dims]`. A format or a cache policy may follow the dims."""

    dtype: DataType
    shape: Dims
    format: TileOpFormat | None = None  # None takes the argument's.
    policy: CachePolicy | None = None

    @classmethod
    def of(cls, dtype: object, *rest: Any) -> Annotation:
        if scalar_kind(dtype) or (isinstance(dtype, str) and not dtype.startswith(_DTYPE_STEMS)):
            raise DTypeError(f'an annotation starts with a dtype, not {dtype!r}: tw.Tensor[tw.float32, "M", 64]')
        format = next((part for part in rest if isinstance(part, TileOpFormat)), None)
        policies = [part for part in rest if isinstance(part, CachePolicy)]
        if len(policies) > 1:
            raise UnsupportedError("a tensor takes one cache policy; keep one of the two")
        sizes = [part for part in rest if not isinstance(part, TileOpFormat | CachePolicy)]
        type_ = declared_type(dtype, sizes, format or TileOpFormat.ND)
        return cls(type_.dtype, type_.shape, format, *policies)

    def __or__(self, other: None) -> Any:
        return self if other is None else NotImplemented  # Any tensor argument may be None.

    def __repr__(self) -> str:
        return f"Tensor[{', '.join(map(str, (self.dtype, *self.shape)))}]"
