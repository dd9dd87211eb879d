"""Trigonometric functions and their inverses, in float32 and int32 primitives.

An angle is reduced exactly, however large it is (after Payne and Hanek), with no table and no branch. It is cut into
digits, x = sum of d * 2 ** p, and the fraction of a turn in each 2 ** p is a constant. Held in fixed point, whole turns
drop out as int32 products wrap around.
"""

from __future__ import annotations

import math

from tilefwk.dtypes import float32, int32
from tilefwk.frontend.ops.elementwise.exponential import odd_rational
from tilefwk.frontend.ops.primitives import (
    convert,
    copysign,
    maximum,
    minimum,
    polynomial,
    rint,
    select,
    signbit,
    sqrt,
    trunc,
)
from tilefwk.frontend.values.tensor import Tensor

_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EAF7AEF158  # 2 ** 256 / (2 pi).
_WORD = 1 << 32
# A float32 of 0.5 or more has no bit below 2 ** -24. Digits of 22 bits leave a float32 sum good to half a unit.
_DIGIT_PLACES = range(108, -25, -22)

# Taylor series of sin(x) / x and cos(x), in powers of x^2, for |x| <= pi / 4.
_SIN_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(5))
_COS_SERIES = tuple((-1) ** n / math.factorial(2 * n) for n in range(6))

# atan(x) = x P(x^2) / Q(x^2), a minimax fit of the relative error on [0, 1].
_ATAN_P = (1.0, 1.1290547, 0.2861522, 0.008895996)
_ATAN_Q = (1.0, 1.4623879, 0.5736175, 0.050458215)


def _signed(word: int) -> int:
    return (word + _WORD // 2) % _WORD - _WORD // 2


def _turn_words(place: int) -> tuple[int, int, int]:
    """The fraction of a turn in 2 ** place radians, as three signed 32-bit words, the highest first."""
    fraction = _TURNS_PER_RADIAN >> (256 - 96 - place)
    low = _signed(fraction)
    upper = (fraction - low) // _WORD
    middle = _signed(upper)
    return _signed((upper - middle) // _WORD), middle, low


def _reduce(x: Tensor) -> tuple[Tensor, Tensor]:
    """(q, r) with x = q * pi / 2 + r, up to whole turns, and |r| <= pi / 4."""
    columns: list[Tensor] = []
    rest = x
    for place in _DIGIT_PLACES:
        digit = trunc(rest * 2.0**-place)
        rest = rest - digit * 2.0**place
        whole = convert(digit, int32)
        words = _turn_words(place)
        terms = [whole * words[0], whole * words[1], digit * (words[1] / _WORD), digit * (words[2] / _WORD)]
        columns = [total + term for total, term in zip(columns, terms, strict=True)] if columns else terms
    high, middle, unwrapped_middle, low = columns
    below = convert(middle, float32)
    high = high + convert(rint(unwrapped_middle - below * (1 / _WORD)), int32)  # What `middle` lost by wrapping.
    quadrant = (high + (1 << 29)) >> 30
    turns = convert(high - (quadrant << 30), float32) + (below + low) * (1 / _WORD)
    return quadrant, select(abs(x) < 0.75, x, turns * (2 * math.pi / _WORD))


def _sin_and_cos(angle: Tensor) -> tuple[Tensor, Tensor]:
    square = angle * angle
    return angle * polynomial(square, _SIN_SERIES), polynomial(square, _COS_SERIES)


def _sin_in(quadrant: Tensor, angle: Tensor) -> Tensor:
    return select((quadrant & 1) == 0, *_sin_and_cos(angle)) * convert(1 - (quadrant & 2), float32)


def sin(x: Tensor) -> Tensor:
    return _sin_in(*_reduce(x))


def cos(x: Tensor) -> Tensor:
    quadrant, angle = _reduce(x)
    return _sin_in(quadrant + 1, angle)


def tan(x: Tensor) -> Tensor:
    quadrant, angle = _reduce(x)
    sine, cosine = _sin_and_cos(angle)
    return select((quadrant & 1) == 0, sine / cosine, -cosine / sine)


def _first_quadrant(ratio: Tensor, is_steep: Tensor) -> Tensor:
    """The angle of a right triangle, from its shorter leg over its longer."""
    angle = odd_rational(ratio, _ATAN_P, _ATAN_Q)
    return select(is_steep, math.pi / 2 - angle, angle)


def _angle(y: Tensor, x: Tensor) -> Tensor:
    """atan2 of sizes that are neither both 0 nor both infinite."""
    return _first_quadrant(minimum(x, y) / maximum(x, y), y > x)


def atan(x: Tensor) -> Tensor:
    size = abs(x)
    return copysign(_first_quadrant(minimum(size, 1 / size), size > 1), x)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = abs(y), abs(x)
    angle = select(rise == run, select(rise == 0, rise, math.pi / 4), _angle(rise, run))
    return copysign(select(signbit(x), math.pi - angle, angle), y)


def _other_leg(x: Tensor) -> Tensor:
    return sqrt((1 - x) * (1 + x))


def asin(x: Tensor) -> Tensor:
    return copysign(_angle(abs(x), _other_leg(x)), x)


def acos(x: Tensor) -> Tensor:
    angle = _angle(_other_leg(x), abs(x))
    return select(x < 0, math.pi - angle, angle)
