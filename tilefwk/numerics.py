"""What converting a number means, in NumPy. Both IRs take their casts from here."""

from __future__ import annotations

import enum
from collections.abc import Callable
from functools import cache

import numpy as np

from tilefwk.dtypes import SCALED_BLOCK, Array, DataType, as_dtype, bool_, float4_e2m1fn

# The fields of a float32, for work on its bits.
SIGN_BIT = -(1 << 31)  # As an int32.
FRACTION_WIDTH = 23
EXPONENT_BIAS = 127
LEAST_NORMAL_BITS = 1 << FRACTION_WIDTH
INFINITY_BITS = 0xFF << FRACTION_WIDTH  # Also the mask of the exponent.

_WORTH_A_TABLE = 512  # From this many elements, looking float16 up is twice as fast as NumPy's conversion.


class Rounding(enum.Enum):
    RINT = "rint"  # To nearest, ties to even.
    ROUND = "round"  # To nearest, ties away from zero.
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    ODD = "odd"  # An inexact result gets its last bit set; float32 to float16 only.


def _round_half_away(x: Array) -> Array:
    whole: Array = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


TO_WHOLE: dict[Rounding, Callable[[Array], Array]] = {
    Rounding.RINT: np.rint,
    Rounding.ROUND: _round_half_away,
    Rounding.FLOOR: np.floor,
    Rounding.CEIL: np.ceil,
    Rounding.TRUNC: np.trunc,
}


def _is_float(x: Array) -> bool:
    return x.dtype.kind not in "biu"  # bfloat16's kind is not "f".


@cache
def _every_float16() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@cache
def _every_code(dtype: DataType) -> Array:
    return np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy).astype(dtype.widened.numpy)


def widen(x: Array) -> Array:
    """16-bit floats as float32, and storage dtypes widened. NumPy is slow on them, and sums them in their own width."""
    if x.dtype.itemsize == 1 and _is_float(x):
        x = x.astype(as_dtype(x.dtype).widened.numpy)
    if x.dtype == np.float16 and x.size >= _WORTH_A_TABLE:
        rows = x.T if x.flags.f_contiguous else x
        wide: Array = _every_float16().take(rows.view(np.uint16), mode="wrap")
        return wide if rows is x else wide.T
    return x.astype(np.float32) if x.dtype.itemsize == 2 and _is_float(x) else x


def float4_pairs(held: Array) -> Array:
    """The two float4 in each byte of a matrix, the low one first, as float32."""
    codes = np.stack([held.view(np.uint8) & 15, held.view(np.uint8) >> 4], axis=2)
    return _every_code(float4_e2m1fn).take(codes).reshape(len(held), 2 * held.shape[1])


def block_scaled_product(a: Array, b: Array, a_scales: Array, b_scales: Array) -> Array:
    """[M, K] by [K, N] in float32, with a scale for each block along K. A plain byte is two float4."""

    def scaled(elements: Array, scales: Array) -> Array:
        if _is_float(elements):
            values = _every_code(as_dtype(elements.dtype)).take(elements.view(np.uint8))
        else:
            values = float4_pairs(elements)
        rows, blocks = len(values), values.shape[1] // SCALED_BLOCK
        products: Array = values.reshape(rows, blocks, SCALED_BLOCK) * widen(scales)[:, :blocks, None]
        return products.reshape(rows, blocks * SCALED_BLOCK)

    return np.asarray(scaled(a, a_scales) @ scaled(b.T, b_scales.T).T)


def cast(x: Array, dtype: DataType, rounding: Rounding | None = None) -> Array:
    """`x` as `dtype`.

    To a float, the default is RINT; an integer goes to a narrow float through float32. From a float to an integer, the
    default is TRUNC, values out of range saturate and NaN gives 0. Integers wrap around. Whatever is not 0 is True.
    """
    with np.errstate(all="ignore"):
        x = widen(x)
        if dtype is bool_:
            return np.asarray(x != 0)
        if dtype.is_float:
            if dtype.itemsize <= 2 and not _is_float(x):
                x = _to_float(x, DataType.float32, rounding or Rounding.RINT)
            return _to_float(x, dtype, rounding or Rounding.RINT)
        if not _is_float(x):
            return x.astype(dtype.numpy)
        low, high = dtype.limits
        whole = np.asarray(TO_WHOLE[rounding or Rounding.TRUNC](x), np.float64)
        too_high = whole >= float(high)
        inside = np.where(too_high | np.isnan(whole), 0, np.maximum(whole, low)).astype(dtype.numpy)
        return np.where(too_high, dtype.numpy.type(high), inside)


def _to_float(x: Array, dtype: DataType, rounding: Rounding) -> Array:
    nearest = x.astype(dtype.numpy)
    if rounding is Rounding.RINT:
        return nearest
    # The magnitude bits of a float count up with its value, so the two neighbours of x are one step apart.
    size = np.abs(x.astype(np.longdouble))
    bits = nearest.view(f"u{dtype.itemsize}")

    def magnitude(pattern: Array) -> Array:
        return np.asarray(np.abs(widen(np.asarray(pattern).view(dtype.numpy)).astype(np.longdouble)))

    inner = bits - (magnitude(bits) > size).astype(bits.dtype)
    inexact = magnitude(inner) < size
    outer = inner + inexact.astype(bits.dtype)
    outwards = {
        Rounding.TRUNC: False,
        Rounding.FLOOR: x < 0,
        Rounding.CEIL: x > 0,
        Rounding.ODD: inner % 2 == 0,
        Rounding.ROUND: (bits == outer) | (size - magnitude(inner) == magnitude(outer) - size),
    }[rounding]
    chosen: Array = np.where(outwards, outer, inner)
    return chosen.view(dtype.numpy)


def fill(shape: tuple[int, ...], value: int | float, dtype: DataType) -> Array:
    """An array of one Python number. Floats pass through float32, as they do on a device."""
    with np.errstate(all="ignore"):
        number = np.asarray(value, np.float32 if isinstance(value, float) or dtype.is_float else np.int64)
    return np.full(shape, cast(number, dtype), dtype.numpy)
