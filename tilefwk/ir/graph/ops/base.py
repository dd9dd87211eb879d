"""What every op is, and the checks that their type rules share."""

from __future__ import annotations

from abc import ABC, abstractmethod

from tilefwk.dtypes import COMPUTED, Array, DataType
from tilefwk.errors import DTypeError, ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, TensorType


@frozen
class Op(ABC):
    @abstractmethod
    def infer(self, *inputs: TensorType) -> TensorType:
        """The result's type. Raises for inputs that can never be right."""

    @abstractmethod
    def reference(self, *inputs: Array) -> Array:
        """The result, on logical (never NZ-packed) arrays, for an op whose expressions are all numbers."""


def numbers(dims: Dims) -> tuple[int, ...]:
    assert all(isinstance(dim, int) for dim in dims)
    return dims  # type: ignore[return-value]


def surely_differ(first: Dims, second: Dims) -> bool:
    """Whether two shapes differ whatever their symbols are."""
    return len(first) != len(second) or any(
        a != b and isinstance(a - b, int) for a, b in zip(first, second, strict=True)
    )


def check_shapes(what: str, first: Dims, second: Dims) -> None:
    if surely_differ(first, second):
        raise ShapeError(f"{what} needs matching sizes, but got {list(first)} and {list(second)}")


def check_dtype(what: str, dtype: DataType, *allowed: DataType) -> None:
    if dtype not in allowed:
        raise DTypeError(f"{what} takes {' or '.join(map(str, allowed))}, not {dtype}; convert with astype")


def check_axes(what: str, axes: tuple[int, ...], shape: Dims) -> None:
    if len(set(axes)) != len(axes) or any(not 0 <= axis < len(shape) for axis in axes):
        raise ShapeError(f"{what} got axes {list(axes)} for a tensor of rank {len(shape)}")


FLOATS = tuple(dtype for dtype in COMPUTED if dtype.is_float)
INTEGERS = tuple(dtype for dtype in COMPUTED if dtype.is_integer)
NUMBERS = INTEGERS + FLOATS
ANY = COMPUTED
