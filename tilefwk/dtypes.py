"""Element types, storage formats and cache policies."""

from __future__ import annotations

import enum
import re
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tilefwk.errors import DTypeError

Array: TypeAlias = npt.NDArray[Any]


class DataType(enum.Enum):
    """The type of a tensor's elements."""

    bool_ = "bool"
    int8 = "int8"
    uint8 = "uint8"
    int16 = "int16"
    int32 = "int32"
    uint32 = "uint32"
    int64 = "int64"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    int4 = "int4"
    float8_e4m3fn = "float8_e4m3fn"
    float8_e5m2 = "float8_e5m2"
    float8_e8m0fnu = "float8_e8m0fnu"
    float4_e2m1fn = "float4_e2m1fn"

    __hash__ = object.__hash__  # Enum's own hash runs Python code, and dtypes key many hot tables.

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return f"tw.{self.name}"

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype with the same numbers."""
        if self is DataType.bfloat16 or self.is_storage:
            import ml_dtypes  # noqa: F401 (importing it teaches NumPy the name)

        dtype: np.dtype[Any] = np.dtype(self.value)
        return dtype

    @cached_property
    def itemsize(self) -> int:
        """Bytes per element of a NumPy array."""
        return -(-self.bits // 8)

    @cached_property
    def bits(self) -> int:
        """Per element of a device's memory."""
        return 8 if self is DataType.bool_ else int(re.findall(r"\d+", self.value)[0])

    @cached_property
    def per_byte(self) -> int:
        """How many elements share a byte there."""
        return max(1, 8 // self.bits)

    @cached_property
    def widened(self) -> DataType:
        """What arithmetic takes it as."""
        return _WIDENED.get(self, self)

    @cached_property
    def is_storage(self) -> bool:
        """Whether it is only stored, moved and cast."""
        return self in _WIDENED

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer dtype."""
        low = 0 if self.value.startswith("u") else -(1 << self.bits - 1)
        return low, low + (1 << self.bits) - 1

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value


bool_ = DataType.bool_
int8 = DataType.int8
uint8 = DataType.uint8
int16 = DataType.int16
int32 = DataType.int32
uint32 = DataType.uint32
int64 = DataType.int64
float16 = DataType.float16
bfloat16 = DataType.bfloat16
float32 = DataType.float32
int4 = DataType.int4
float8_e4m3fn = DataType.float8_e4m3fn
float8_e5m2 = DataType.float8_e5m2
float8_e8m0fnu = DataType.float8_e8m0fnu
float4_e2m1fn = DataType.float4_e2m1fn

# Each storage dtype, and one that holds all its values.
_WIDENED = {int4: int8} | dict.fromkeys((float8_e4m3fn, float8_e5m2, float8_e8m0fnu, float4_e2m1fn), float32)
FLOAT8 = float8_e4m3fn, float8_e5m2  # Those of 8 bits that have a sign and a fraction.
SCALED_BLOCK = 32  # How many elements share a scale, in the MX formats.
COMPUTED = tuple(dtype for dtype in DataType if not dtype.is_storage)


class AbsentType(enum.Enum):
    """A dtype that array API code takes for granted. It can be compared with, but no tensor can have it."""

    float64 = "float64"


float64 = AbsentType.float64

_BY_NAME = {dtype.value: dtype for dtype in DataType}


def as_dtype(spec: object) -> DataType:
    """The DataType for one of ours, or for a NumPy, ml_dtypes or torch dtype."""
    if isinstance(spec, DataType):
        return spec
    if spec is float64:
        raise DTypeError("write tw.float32, since Ascend has no float64")
    name = _dtype_name(spec)
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name == "float64":
        raise DTypeError("Ascend has no float64; convert with x.astype(np.float32), or x.float() in torch")
    if name == "float4_e2m1fn_x2":
        raise DTypeError(f"a {name} is two elements; write tw.float4_e2m1fn, or in a model view the tensor as uint8")
    raise DTypeError(f"{name} is not a dtype that tilefwk has; use one of {', '.join(_BY_NAME)}")


def _dtype_name(spec: Any) -> str:
    if type(spec).__module__ == "torch" or isinstance(spec, str):
        return str(spec).removeprefix("torch.")
    try:
        return "None" if spec is None else str(np.dtype(spec).name)
    except (TypeError, ValueError):
        return repr(spec)


def category(dtype: DataType) -> int:
    """Ranks the kinds of dtype: bool, then the integers, then the floats."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def accumulator_of(dtype: DataType) -> DataType:
    """What the cube sums products of `dtype` in."""
    return float32 if dtype.is_float else int32


class TileOpFormat(enum.Enum):
    """How a tensor is stored: row-major, or in the cube's fractals over its last two axes."""

    ND = "ND"
    NZ = "NZ"


class CachePolicy(enum.Enum):
    """How a kernel argument uses the L2 cache."""

    PREFETCH = "prefetch"
    NONE_CACHEABLE = "none_cacheable"
