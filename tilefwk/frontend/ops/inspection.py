"""What the array API lets a program ask about dtypes and devices."""

from __future__ import annotations

from functools import reduce
from typing import Any

from tilefwk.dtypes import COMPUTED, DataType, as_dtype, bfloat16, category, float16, float32, float64, int32
from tilefwk.errors import DTypeError, ShapeError
from tilefwk.frontend.ops.core import DEFAULT_DTYPES, scalar_kind
from tilefwk.frontend.ops.promotion import promote
from tilefwk.frontend.trace.recorder import current
from tilefwk.frozen import frozen
from tilefwk.ir.common import MAX_RANK

# The letters of `np.dtype.kind` that each covers.
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "",
    "numeric": "iuf",
}


def _dtype_of(x: Any) -> DataType:
    """Of a dtype or a tensor."""
    return as_dtype(x if isinstance(x, type) else getattr(x, "dtype", x))


def isdtype(dtype: object, kind: object) -> bool:
    """Whether `dtype` is of a kind, such as "integral", or is a given dtype. `kind` may be a tuple of either."""
    own = as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(own, each) for each in kind)
    if not isinstance(kind, str):
        return kind is not float64 and own is as_dtype(kind)
    if kind not in _KINDS:
        raise ShapeError(f"{kind!r} is not a kind of dtype; use one of {', '.join(map(repr, _KINDS))}")
    return ("f" if own.is_float else own.widened.numpy.kind) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DataType:
    """The dtype that these tensors, dtypes and numbers meet in."""
    strong = [_dtype_of(x) for x in arrays_and_dtypes if not scalar_kind(x)]
    weak = [DEFAULT_DTYPES[kind] for x in arrays_and_dtypes if (kind := scalar_kind(x))]
    if not strong:
        raise DTypeError("result_type needs at least one tensor or dtype")
    return max((reduce(promote, strong), *weak), key=category)


def can_cast(from_: Any, to: object, /) -> bool:
    """Whether `to` is of the same kind as a tensor or a dtype, and holds all of its values."""
    source, target = _dtype_of(from_), as_dtype(to)
    return category(source) == category(target) and promote(source, target) is target


@frozen
class FloatLimits:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DataType


@frozen
class IntegerLimits:
    bits: int
    max: int
    min: int
    dtype: DataType


def finfo(type: Any, /) -> FloatLimits:
    """The limits of a float dtype, or of a tensor's, as Python numbers."""
    import ml_dtypes

    if not (dtype := _dtype_of(type)).is_float:
        raise DTypeError(f"finfo takes a float dtype, not {dtype}; for integers, use tw.iinfo")
    found = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    eps, largest, smallest = map(float, (found.eps, found.max, found.smallest_normal))
    return FloatLimits(found.bits, eps, largest, float(found.min), smallest, dtype)


def iinfo(type: Any, /) -> IntegerLimits:
    """The limits of an integer dtype, or of a tensor's."""
    if not (dtype := _dtype_of(type)).is_integer:
        raise DTypeError(f"iinfo takes an integer dtype, not {dtype}; for floats, use tw.finfo")
    low, high = dtype.limits
    return IntegerLimits(dtype.bits, high, low, dtype)


class NamespaceInfo:
    """What `__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        """A kernel that is being compiled takes no shape that depends on data."""
        has_data = current() is None
        return {"boolean indexing": has_data, "data-dependent shapes": has_data, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        return ("cpu",)

    def default_dtypes(self, *, device: object = None) -> dict[str, DataType]:
        return {"real floating": float32, "integral": int32, "indexing": int32}

    def dtypes(self, *, device: object = None, kind: object = None) -> dict[str, DataType]:
        """Those that the standard has too, which leaves out the 16-bit floats."""
        standard = (dtype for dtype in COMPUTED if dtype not in (float16, bfloat16))
        return {str(dtype): dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
