"""The regularised incomplete gamma functions, P(a, x) and Q = 1 - P.

Whichever is the smaller is computed, in a fixed number of steps: by a series for x < a, a continued fraction for x > a,
and Temme's expansion near x = a, where those would need about sqrt(a) terms. See chapter 8 of the DLMF.
"""

from __future__ import annotations

import math

import tilefwk as tw
from tilefwk.frontend.ops.elementwise.exponential import scaled_erfc
from tilefwk.frontend.ops.primitives import polynomial
from tilefwk.nn.special import where
from tilefwk.nn.special.gamma import gammaln, gammaln_near_one, stirling_error

_LARGE = 10  # From this `a` on, the expansion serves a / 2 < x < 2 a.
_TERMS = 26  # Elsewhere the terms then at least halve, or nearly.
_ATANH_TAIL = tuple(2 / n for n in range(3, 19, 2))
# Temme's c_k, each as a Taylor series in eta.
_TEMME = (
    (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515, -571 / 261273600, -281 / 151559100),
    (-1 / 540, -1 / 288, 1 / 378, -77 / 77760, 1 / 4860, -1 / 2488320, -2743 / 151559100),
    (25 / 6048, -139 / 51840, 1 / 1296, 1 / 497664, -1.0736653e-4, 5.2923449e-5),
    (101 / 155520, 2.2947209e-4, -4.6918949e-4, 2.6772063e-4),
)


def _deviance(a: tw.Tensor, x: tw.Tensor, is_near: tw.Tensor) -> tw.Tensor:
    """r - 1 - log(r) for r = x / a, which cancels near 1."""
    excess = (x - a) / a
    s = excess / (2 + excess)
    return where(is_near, s * (excess - s * s * polynomial(s * s, _ATANH_TAIL)), excess - tw.log(x / a))


def _temme(a: tw.Tensor, x: tw.Tensor, deviance: tw.Tensor) -> tw.Tensor:
    """The smaller of P and Q, over exp(-a * deviance)."""
    side = where(x < a, -1.0, 1.0)
    eta, total = side * tw.sqrt(2 * deviance), tw.zeros_like(a)
    for series in reversed(_TEMME):
        total = total / a + polynomial(eta, series)
    return scaled_erfc(tw.sqrt(a * deviance)) / 2 + side * total / (tw.sqrt(a) * math.sqrt(2 * math.pi))


def _series_or_fraction(a: tw.Tensor, x: tw.Tensor, is_low: tw.Tensor) -> tw.Tensor:
    """P where x is low and Q elsewhere, over x ** a exp(-x) / gamma(a + 1). Both are summed from their far ends."""
    series, fraction, gap = tw.ones_like(x), tw.zeros_like(x), x - a
    for n in range(_TERMS, 0, -1):
        series = 1 + x / (a + n) * series
        fraction = (a - n) / (gap + (2 * n + 1) + fraction) * n
    return where(is_low, series, a / (gap + 1 + fraction))


def _upper_near_zero(a: tw.Tensor, x: tw.Tensor, log_leader: tw.Tensor) -> tw.Tensor:
    """Q for a < 1 and x < 1, where it vanishes with `a` although x is low."""
    total = tw.zeros_like(x)
    for n in range(11, 0, -1):
        total = (total + 1 / (a + n)) * x * (-1 / n)
    return -tw.expm1(log_leader) - tw.exp(log_leader) * a * total


def _both(a: tw.Tensor, x: tw.Tensor) -> tuple[tw.Tensor, tw.Tensor]:
    is_large, is_near, is_low = a >= _LARGE, (x > a / 2) & (x / 2 < a), x < tw.maximum(a, 1)
    deviance = _deviance(a, x, is_near)
    log_leader = a * tw.log(x) - where(a < 0.5, gammaln_near_one(a), gammaln(a + 1))
    stirling = tw.exp(-stirling_error(a)) / (tw.sqrt(a) * math.sqrt(2 * math.pi))
    factor = _series_or_fraction(a, x, is_low)
    factor = where(is_large, where(is_near, _temme(a, x, deviance), factor * stirling), factor)
    tail = tw.exp(where(is_large, -a * deviance, log_leader - x)) * factor
    tail = where((a == math.inf) ^ (x == math.inf), 0, tail)
    tail = where((a >= 0) & (x >= 0), tail, math.nan)
    upper = where((a >= 0) & (a < 1) & (x > 0), _upper_near_zero(a, x, log_leader), 1 - tail)
    return where(is_low, tw.minimum(tail, 1), 1 - tail), where(is_low, upper, tail)


def gammainc(a: tw.Tensor, x: tw.Tensor) -> tw.Tensor:
    return _both(a, x)[0]


def gammaincc(a: tw.Tensor, x: tw.Tensor) -> tw.Tensor:
    return _both(a, x)[1]
