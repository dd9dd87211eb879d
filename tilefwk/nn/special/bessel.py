"""Bessel functions of the orders 0 and 1: power series near 0, and beyond that an envelope times a function of 1 / x.

The formulas are those of chapter 10 of the DLMF.
"""

from __future__ import annotations

import math

import numpy as np

import tilefwk as tw
from tilefwk.frontend.ops.primitives import polynomial
from tilefwk.nn.special import where

_I_TERMS, _I_END = 18, 9  # The asymptotic series of I is good to the last bit only from 9 on.
_TERMS = 8  # The other power series cancel, so they end at 2 or before.

# For each order, fits of sqrt(x) exp(x) K(x) in powers of 1 / x - 1/2, for x >= 1.
_K = (
    (
        *(1.1901572, -0.10455811, 0.03226652, -0.015260207, 0.009199797),
        *(-0.006465691, 0.0039233402, -0.0027731247, 0.0072886315, -0.0077944524),
    ),
    (
        *(1.4615569, 0.375958, -0.06340774, 0.024884054, -0.013621877),
        *(0.009068204, -0.005396592, 0.0034796742, -0.009086712, 0.010037745),
    ),
)
# And of Hankel's P and Q in powers of 2 / x - 1/2, for x >= 2.
_P = (
    (0.9959524, -0.01505511, -0.011249217, 0.0054003294, -0.0008660206, -0.0010994874, 0.001401679, -0.00066855527),
    (1.0068703, 0.025972975, 0.020845655, -0.007498335, 0.0007831338, 0.0015703047, -0.0017079394, 0.0007302165),
)
_Q = (
    (
        *(-0.030265585, -0.057077084, 0.008847073, 0.002024906, -0.0029395847),
        *(0.0017265924, -0.00033713455, -0.0009438679, 0.0010133504),
    ),
    (
        *(0.092346594, 0.17968926, -0.0130760195, -0.0036936228, 0.0040118694),
        *(-0.002057516, 0.00026540144, 0.001182564, -0.0011800887),
    ),
)


def _series(order: int, x: tw.Tensor, sign: int, weights: list[float]) -> tw.Tensor:
    """With weights of 1, this is I for the sign 1 and J for -1."""
    terms = [w * (sign / 4) ** k / (math.factorial(k) * math.factorial(k + order)) for k, w in enumerate(weights)]
    total = polynomial(x * x, terms)
    return total * x / 2 if order else total


def _logarithmic_series(order: int, x: tw.Tensor, sign: int) -> tw.Tensor:
    """The series of K for the sign 1 and of Y for -1, but for a factor and the pole of order 1."""
    digammas = [sum(1 / n for n in range(1, k + 1)) - np.euler_gamma for k in range(_TERMS + 1)]
    weights = [(digammas[k] + digammas[k + order]) / 2 + math.log(2) for k in range(_TERMS)]
    return tw.log(x) * _series(order, x, sign, [1] * _TERMS) - _series(order, x, sign, weights)


def _scaled_i(order: int, size: tw.Tensor) -> tw.Tensor:
    terms = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, 13):
        terms.append(terms[-1] * ((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    return polynomial(1 / size, terms) / tw.sqrt(size)


def _with_parity(order: int, y: tw.Tensor, x: tw.Tensor) -> tw.Tensor:
    """A function's value at x, from that at its size."""
    return where(tw.signbit(x), -y, y) if order else y


def iv(order: int, x: tw.Tensor) -> tw.Tensor:
    size = tw.minimum(abs(x), 100)
    half = tw.exp(size / 2)  # I overflows a little later than exp.
    far = half * _scaled_i(order, size) * half
    return _with_parity(order, where(size < _I_END, _series(order, size, 1, [1] * _I_TERMS), far), x)


def ive(order: int, x: tw.Tensor) -> tw.Tensor:
    size = abs(x)
    near = _series(order, size, 1, [1] * _I_TERMS) * tw.exp(-size)
    return _with_parity(order, where(size < _I_END, near, _scaled_i(order, size)), x)


def _k_near_and_far(order: int, x: tw.Tensor) -> tuple[tw.Tensor, tw.Tensor]:
    """K below 1, and exp(x) K above."""
    series = _logarithmic_series(order, x, 1)
    near = where(x == 0, math.inf, 1 / x + series) if order else -series
    return near, polynomial(1 / x - 0.5, _K[order]) / tw.sqrt(x)


def kv(order: int, x: tw.Tensor) -> tw.Tensor:
    near, far = _k_near_and_far(order, x)
    return where(x < 1, near, far * tw.exp(-x))


def kve(order: int, x: tw.Tensor) -> tw.Tensor:
    near, far = _k_near_and_far(order, x)
    return where(x < 1, near * tw.exp(x), far)


def _hankel(order: int, x: tw.Tensor) -> tuple[tw.Tensor, tw.Tensor]:
    """J and Y from 2 on. Their phase is x less an odd multiple of pi / 4, which must not be rounded."""
    sine, cosine = tw.sin(x), tw.cos(x)
    real, imaginary = (sine - cosine, -sine - cosine) if order else (sine + cosine, sine - cosine)
    p, q = (polynomial(2 / x - 0.5, fits[order]) for fits in (_P, _Q))
    envelope = 1 / math.sqrt(math.pi) / tw.sqrt(x)
    return (p * real - q * imaginary) * envelope, (p * imaginary + q * real) * envelope


def jv(order: int, x: tw.Tensor) -> tw.Tensor:
    size = abs(x)
    return _with_parity(order, where(size < 2, _series(order, size, -1, [1] * _TERMS), _hankel(order, size)[0]), x)


def yv(order: int, x: tw.Tensor) -> tw.Tensor:
    near = _logarithmic_series(order, x, -1) * (2 / math.pi)
    near = where(x == 0, -math.inf, near - 2 / math.pi / x) if order else near
    return where(x < 2, near, _hankel(order, x)[1])


def spherical_j0(x: tw.Tensor) -> tw.Tensor:
    return where(x == 0, 1, where(tw.isinf(x), 0, tw.sin(x) / x))
