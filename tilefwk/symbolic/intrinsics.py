"""Functions of integers that are not algebra. Each has a meaning here and a C++ function of the same name.

The `double_` family is Python's float arithmetic, on the bits of doubles. Only the host has those: cores do not.
No function raises. Where Python would, a guard ahead of it reports that.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

INT64_MAX = (1 << 63) - 1
_ANY = (-math.inf, math.inf)
_NATURAL = (0, math.inf)
_DOUBLE, _BITS = struct.Struct("d"), struct.Struct("q")

_Interval = tuple[float, float]


class Intrinsic(NamedTuple):
    arity: int
    meaning: Callable[..., int]
    interval: Callable[..., _Interval] = lambda *_: _ANY  # From those of its arguments.


def double_bits(value: float) -> int:
    return int(_BITS.unpack(_DOUBLE.pack(value))[0])


def double_from(bits: int) -> float:
    return float(_DOUBLE.unpack(_BITS.pack((bits + (1 << 63)) % (1 << 64) - (1 << 63)))[0])


def _power(base: int, exponent: int) -> int:
    """0 if the exponent is negative, or the size of the result does not fit."""
    if exponent < 0 or (abs(base) > 1 and exponent > 62):
        return 0
    return result if abs(result := int(base**exponent)) <= INT64_MAX else 0


def _and_interval(a: _Interval, b: _Interval) -> _Interval:
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, min(highs)) if highs else _ANY


def _or_interval(a: _Interval, b: _Interval) -> _Interval:
    return (0, a[1] + b[1]) if min(a[0], b[0]) >= 0 else _ANY


def _ieee(python: Callable[..., float], ufunc: Any) -> Intrinsic:
    """Python's answer, and where Python raises, the infinity or the NaN of IEEE 754."""

    def meaning(*operands: int) -> int:
        values = [double_from(bits) for bits in operands]
        try:
            return double_bits(python(*values))
        except (ArithmeticError, ValueError):
            with np.errstate(all="ignore"):
                return double_bits(ufunc(*values))

    return Intrinsic(ufunc.nin, meaning)


def _relation(holds: Callable[[float, float], bool]) -> Intrinsic:
    return Intrinsic(2, lambda a, b: int(holds(double_from(a), double_from(b))), lambda *_: (0, 1))


def _to_int(bits: int) -> int:
    """Towards zero. It saturates, and NaN is 0."""
    value = double_from(bits)
    return 0 if math.isnan(value) else int(max(-INT64_MAX, min(value, INT64_MAX)))


def _round_to(bits: int, digits: int) -> int:
    try:
        return double_bits(round(double_from(bits), max(digits, 0)))
    except OverflowError:
        return bits


def _to_float32(bits: int) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(double_from(bits)).view(np.int32))


def _from_float32(bits: int) -> int:
    return double_bits(struct.unpack("f", struct.pack("I", bits % (1 << 32)))[0])


_MATH = ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "pow", "copysign")

INTRINSICS: dict[str, Intrinsic] = {
    "and64": Intrinsic(2, operator.and_, _and_interval),
    "or64": Intrinsic(2, operator.or_, _or_interval),
    "xor64": Intrinsic(2, operator.xor, _or_interval),
    "power64": Intrinsic(2, _power, lambda base, _: _NATURAL if base[0] >= 0 else _ANY),
    "bit_length64": Intrinsic(1, lambda a: int(a).bit_length(), lambda _: (0, 64)),
    "gcd64": Intrinsic(2, math.gcd, lambda *_: _NATURAL),
    "isqrt64": Intrinsic(1, lambda a: math.isqrt(max(a, 0)), lambda a: (0, max(a[1], 0))),
    "double_from_int": Intrinsic(1, lambda a: double_bits(float(max(-(1 << 1023), min(a, 1 << 1023))))),
    "double_to_int": Intrinsic(1, _to_int),
    "double_from_float32": Intrinsic(1, _from_float32),
    "double_to_float32": Intrinsic(1, _to_float32, lambda _: (-(1 << 31), (1 << 31) - 1)),
    "double_round_to": Intrinsic(2, _round_to),
    "double_less": _relation(operator.lt),
    "double_less_equal": _relation(operator.le),
    "double_equal": _relation(operator.eq),
    "double_add": _ieee(operator.add, np.add),
    "double_subtract": _ieee(operator.sub, np.subtract),
    "double_multiply": _ieee(operator.mul, np.multiply),
    "double_divide": _ieee(operator.truediv, np.divide),
    "double_floor_divide": _ieee(operator.floordiv, np.floor_divide),
    "double_remainder": _ieee(operator.mod, np.remainder),
    "double_abs": _ieee(abs, np.abs),
    "double_floor": _ieee(lambda a: math.copysign(math.floor(a), a), np.floor),
    "double_ceil": _ieee(lambda a: math.copysign(math.ceil(a), a), np.ceil),
    "double_trunc": _ieee(lambda a: math.copysign(math.trunc(a), a), np.trunc),
    "double_round": _ieee(lambda a: round(a, 0), np.rint),
    **{f"double_{name}": _ieee(getattr(math, name), getattr(np, name)) for name in _MATH},
}
NAMES = tuple(INTRINSICS)
MEANINGS = {name: intrinsic.meaning for name, intrinsic in INTRINSICS.items()}  # What printed Python needs in scope.
