"""Exponentials, logarithms and their kin, in float32 primitives.

A select costs several additions on this hardware, while minimum and maximum cost one. So tanh, erf and sigmoid, which
networks spend their time in, have no select: one rational function covers the range, and a clamp ends it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilefwk.frontend.ops.primitives import (
    clamp,
    copysign,
    exp,
    halves,
    log,
    maximum,
    minimum,
    polynomial,
    rint,
    scale,
    select,
    sqrt,
)
from tilefwk.frontend.values.tensor import Tensor

LN2 = math.log(2)

# f(x) = x P(x^2) / Q(x^2), as minimax fits of the relative error up to where f rounds to 1.
_TANH_END = 9.0
_TANH_P = (1.0, 0.13381027, 0.0034955896, 2.0609104e-05, 1.3354688e-08)
_TANH_Q = (1.0, 0.46714342, 0.025876988, 0.0003285637, 7.7765696e-07)
_SHORT_TANH_END, _SHORT_TANH_SCALE = 4.6, 0.05398133  # These polynomials are monic, which saves a product in each.
_SHORT_TANH_P, _SHORT_TANH_Q = (1396.0115, 145.02735), (75.35856, 32.937228)
_ERF_END = 4.1
_ERF_P = (1.1283791, 0.18966754, 0.05266818, 0.0037383775, 0.000285063, 2.066469e-06)
_ERF_Q = (1.0, 0.5014213, 0.11381926, 0.014914339, 0.0011573839, 3.8270016e-05)

# (x + 1/2) exp(x^2) erfc(x) = P((x - 2) / (x + 2)), a fit of the relative error for all x >= 0.
_SCALED_ERFC = (
    *(0.6384892, -0.04638188, -0.08301557, 0.082024686, -0.027105832, -0.0040093088),
    *(0.004344165, 0.0006083743, -0.00069737673, -0.00017867831, 8.021035e-05, 3.1596333e-05),
)
_GAUSSIAN_END = 11.0  # exp(-x^2) is 0 from here on, and exp(x^2) infinite.

# Taylor series of f(x) / x, for the range around 0 where exp(x) would cancel.
_EXPM1_SERIES = tuple(1 / math.factorial(n) for n in range(1, 12))
_SINH_SERIES = tuple(1 / math.factorial(n) for n in range(1, 12, 2))

_NEAR_ZERO = 2.0**-7  # Below it two terms of a series are enough for 16 bits, and above it 1 + x keeps as many.
_ONE_IS_LOST = 2.0**12  # From here on, x * x + 1 rounds to x * x.


def odd_rational(x: Tensor, numerator: Sequence[float], denominator: Sequence[float]) -> Tensor:
    square = x * x
    return x * polynomial(square, numerator) / polynomial(square, denominator)


def tanh(x: Tensor) -> Tensor:
    return clamp(odd_rational(clamp(x, -_TANH_END, _TANH_END), _TANH_P, _TANH_Q), -1, 1)


def short_tanh(x: Tensor) -> Tensor:
    bounded = clamp(x, -_SHORT_TANH_END, _SHORT_TANH_END)
    square = bounded * bounded
    top, bottom = ((square + linear) * square + constant for constant, linear in (_SHORT_TANH_P, _SHORT_TANH_Q))
    return bounded * _SHORT_TANH_SCALE * top / bottom


def erf(x: Tensor) -> Tensor:
    return clamp(odd_rational(clamp(x, -_ERF_END, _ERF_END), _ERF_P, _ERF_Q), -1, 1)


def scaled_erfc(size: Tensor) -> Tensor:
    """exp(size^2) erfc(size)."""
    return polynomial(1 - 4 / (size + 2), _SCALED_ERFC) / (size + 0.5)


def times_gaussian(factor: Tensor | float, size: Tensor, sign: int) -> Tensor:
    """factor * exp(sign * size^2). Rounding the square would cost up to 64 units, so it is taken in two parts."""
    head, tail = halves(bounded := minimum(size, _GAUSSIAN_END))
    return exp(tail * (bounded + head) * sign) * factor * exp(head * head * sign)


def erfc(x: Tensor) -> Tensor:
    tail = times_gaussian(scaled_erfc(size := abs(x)), size, -1)
    return select(x < 0, 2 - tail, tail)


def exp2(x: Tensor) -> Tensor:
    whole = rint(bounded := clamp(x, -200, 200))
    return scale(exp((bounded - whole) * LN2), whole)


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


def expm1(x: Tensor) -> Tensor:
    return select(abs(x) < 1, x * polynomial(x, _EXPM1_SERIES), exp(x) - 1)


def short_expm1(x: Tensor) -> Tensor:
    return select(abs(x) < _NEAR_ZERO, x * (x * 0.5 + 1), exp(x) - 1)


def short_log1p(x: Tensor) -> Tensor:
    return select(abs(x) < _NEAR_ZERO, x * (x * -0.5 + 1), log(x + 1))


def log1p(x: Tensor) -> Tensor:
    # What rounding added to 1 + x is taken off again, to first order. Outside the clamp it is nothing, or negligible.
    inner = clamp(x, -0.5, 2.0**23)
    rounded = 1 + inner
    return select(x == 0, x, log(1 + x) - (rounded - 1 - inner) / rounded)


def split_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    """(e, m) with x = 2 ** e * m exactly. For a positive finite x, m is within about a factor sqrt(2) of 1."""
    exponent = clamp(rint(log(x) * (1 / LN2)), -150, 128)
    return exponent, scale(x, -exponent)


def log2(x: Tensor) -> Tensor:
    exponent, mantissa = split_exponent(x)
    return exponent + log(mantissa) * (1 / LN2)


def log10(x: Tensor) -> Tensor:
    exponent, mantissa = split_exponent(x)
    head = round(math.log10(2) * 2**16) / 2**16  # Short enough for an exact product.
    return exponent * head + (exponent * (math.log10(2) - head) + log(mantissa) * math.log10(math.e))


def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    gap = select(x == y, 0, abs(x - y))  # Equal infinities would give NaN.
    return maximum(x, y) + log1p(exp(-gap))


def _half_exp(size: Tensor) -> Tensor:
    """exp(size) / 2, which is finite a little further than exp is."""
    return exp(size - 1) * (math.e / 2)


def sinh(x: Tensor) -> Tensor:
    size = abs(x)
    half = _half_exp(size)
    return select(size < 1, x * polynomial(x * x, _SINH_SERIES), copysign(half - 0.25 / half, x))


def cosh(x: Tensor) -> Tensor:
    half = _half_exp(abs(x))
    return maximum(half + 0.25 / half, 1)


def asinh(x: Tensor) -> Tensor:
    size, square = abs(x), x * x
    near = log1p(size + square / (1 + sqrt(1 + square)))
    return copysign(select(size < _ONE_IS_LOST, near, log(size) + LN2), x)


def acosh(x: Tensor) -> Tensor:
    excess = x - 1
    return select(x < _ONE_IS_LOST, log1p(excess + sqrt(excess) * sqrt(x + 1)), log(x) + LN2)


def atanh(x: Tensor) -> Tensor:
    size = abs(x)
    return copysign(0.5 * log1p(2 * (size / (1 - size))), x)


def hypot(x: Tensor, y: Tensor) -> Tensor:
    a, b = abs(x), abs(y)
    larger = maximum(a, b)
    ratio = select(larger == 0, 0, minimum(a, b) / larger)
    return select((a == math.inf) | (b == math.inf), math.inf, larger * sqrt(1 + ratio * ratio))
