"""Exact floor division, remainder and gcd, on hardware whose only divider is for floats.

A float32 quotient gives the leading 21 bits of the true one. The remainder that it leaves is small, so it is exact in
integers even where the product behind it wraps around. Dividing that remainder gives the next 21 bits.
"""

from __future__ import annotations

import math

from tilefwk.dtypes import float32, int32, int64, uint32
from tilefwk.frontend.ops.core import apply
from tilefwk.frontend.ops.primitives import (
    bits_of,
    convert,
    copysign,
    floor,
    maximum,
    power_of_two,
    rint,
    select,
)
from tilefwk.frontend.values.arithmetic import is_power_of_two
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.graph.ops import Cast
from tilefwk.numerics import FRACTION_WIDTH, Rounding

_PELL_GROWTH = 1 + math.sqrt(2)


def _nearest_quotient(x: Tensor, divisor: Tensor) -> Tensor:
    return convert(rint(convert(x, float32) / divisor), x.dtype)


def _integer_divmod(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """As in NumPy, a divisor of 0 gives 0 and 0."""
    wide = int64 if x.dtype in (uint32, int64) else int32
    x, y = convert(x, wide), convert(y, wide)
    is_zero = y == 0
    x, y = select(is_zero, 0, x), select(is_zero, 1, y)
    divisor = convert(y, float32)
    quotient = convert(convert(x, float32) / divisor, wide)  # Truncated, so that the remainder cannot overflow.
    rest = x - quotient * y
    for _ in range(wide.itemsize // 4):
        more = _nearest_quotient(rest, divisor)
        quotient, rest = quotient + more, rest - more * y
    overshoots = (rest != 0) & ((rest ^ y) < 0)
    return select(overshoots, quotient - 1, quotient), select(overshoots, rest + y, rest)


def integer_floor_divide(x: Tensor, y: Tensor) -> Tensor:
    return convert(_integer_divmod(x, y)[0], x.dtype)


def integer_remainder(x: Tensor, y: Tensor) -> Tensor:
    return convert(_integer_divmod(x, y)[1], x.dtype)


def _euclid(x: Tensor, y: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """A pair with the same gcd, of which one is 0 or both are at least 2 ** bits times smaller.

    With nearest quotients, remainders fall at least as the Pell numbers do. Any quotient keeps the gcd, so it need not
    be exact, and one by 0 is multiplied by 0.
    """
    dividend = convert(x, float32)
    for _ in range(math.ceil(bits / math.log2(_PELL_GROWTH)) + 1):
        divisor = convert(y, float32)
        x, y, dividend = y, x - apply(Cast(x.dtype, Rounding.RINT), dividend / divisor) * y, divisor
    return x, y


def gcd(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype not in (uint32, int64):
        a, b = _euclid(convert(x, int32), convert(y, int32), x.dtype.bits - 1)
        return convert(abs(a + b), x.dtype)
    # Two words cost ten times what one does, so they are used only until one is enough.
    a, b = _euclid(convert(x, int64), convert(y, int64), x.dtype.bits - 30)
    rest = convert(gcd(convert(a, int32), convert(b, int32)), int64)
    return convert(select((a == 0) | (b == 0), abs(a + b), rest), x.dtype)


def constant_floor_divide(x: Tensor, y: float) -> Tensor | None:
    return x >> (int(y).bit_length() - 1) if x.dtype.is_integer and is_power_of_two(int(y)) else None


def constant_remainder(x: Tensor, y: float) -> Tensor | None:
    return x & (int(y) - 1) if x.dtype.is_integer and is_power_of_two(int(y)) else None


def _unpack(size: Tensor) -> tuple[Tensor, Tensor]:
    """The int32 (e, m) with size = m * 2 ** (e - 150)."""
    bits = bits_of(size)
    exponent = maximum(bits >> FRACTION_WIDTH, 1)
    return exponent, bits - ((exponent - 1) << FRACTION_WIDTH)


def _truncated_remainder(x: Tensor, y: Tensor) -> Tensor:
    """C's `fmod`. With x = a * 2 ** d and y = m in the same unit, 2 ** d mod m comes from repeated squaring."""
    x_size, y_size = abs(x), abs(y)
    (x_exponent, x_mantissa), (y_exponent, modulus) = _unpack(x_size), _unpack(y_size)
    divisor = convert(modulus, float32)

    def modular_product(a: Tensor, b: Tensor) -> Tensor:
        estimate = convert(rint(convert(a, float32) * convert(b, float32) / divisor), int32)
        rest = a * b - estimate * modulus
        return rest - _nearest_quotient(rest, divisor) * modulus

    gap = maximum(x_exponent - y_exponent, 0)
    residue = convert(power_of_two(gap >> 4), int32)
    for _ in range(4):
        residue = modular_product(residue, residue)
    residue = modular_product(modular_product(residue, convert(power_of_two(gap & 15), int32)), x_mantissa)
    size = convert(residue + (modulus & (residue >> 31)), float32) * (y_size / divisor)
    is_defined = (x_size < math.inf) & (y_size > 0)
    return select(is_defined, select(x_size < y_size, x, copysign(size, x)), math.nan)


def _has_wrong_sign(rest: Tensor, y: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) ^ (y < 0))


def float_remainder(x: Tensor, y: Tensor) -> Tensor:
    rest = _truncated_remainder(x, y)
    return copysign(select(_has_wrong_sign(rest, y), rest + y, rest), y)


def float_floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """As Python and NumPy define it: from the remainder, since floor(x / y) is one too high for 1 // 0.1."""
    rest, rough = _truncated_remainder(x, y), x / y
    quotient = (x - rest) / y - convert(_has_wrong_sign(rest, y), float32)
    whole = floor(quotient)
    return select(y == 0, rough, copysign(select(quotient - whole > 0.5, whole + 1, whole), rough))
