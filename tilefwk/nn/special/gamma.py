"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilefwk as tw
from tilefwk.frontend.ops.primitives import polynomial
from tilefwk.nn.special import where

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)  # B2, B4, B6 and B8.
_ASYMPTOTIC = 6  # From here on, a series in those is good to the last bit.
_STIRLING = tuple(b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1))
_DIGAMMA = tuple(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))
_SINE = tuple((-(math.pi**2)) ** n / math.factorial(2 * n + 1) for n in range(7))
# lgamma(2 + t) = t P(t), a fit of the relative error for |t| <= 1/2.
_NEAR_TWO = (0.42278433, 0.32246697, -0.06735326, 0.02058314, -0.007366478, 0.0028667732, -0.0013124128, 0.00059787056)


def _sine(t: tw.Tensor) -> tw.Tensor:
    """sin(pi t) / pi, for |t| <= 1/2."""
    return t * polynomial(t * t, _SINE)


def stirling_error(x: tw.Tensor) -> tw.Tensor:
    """lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2, for large x."""
    return polynomial(1 / (x * x), _STIRLING) / x


def gammaln_near_one(t: tw.Tensor) -> tw.Tensor:
    """lgamma(1 + t) for |t| <= 1/2, without rounding the sum."""
    return t * polynomial(t, _NEAR_TWO) - tw.log1p(t)


def gammaln(x: tw.Tensor) -> tw.Tensor:
    """Small arguments step to the stretch around 2, so that the zeros at 1 and 2 are exact. The negative reflect."""
    reflects = x < -0.5
    y = where(reflects, -x, x)
    whole = tw.round(y)
    t = y - whole
    steps = where(whole == 0, abs(y) * (1 + y), where(whole == 1, y, 1))
    for k in range(1, _ASYMPTOTIC - 1):
        steps = where(whole >= k + 2, steps * (y - k), steps)
    small = t * polynomial(t, _NEAR_TWO) + tw.log(steps) * where(whole < 2, -1.0, 1.0)
    large = (y - 0.5) * (tw.log(y) - 1) + (stirling_error(y) + (math.log(2 * math.pi) - 1) / 2)
    direct = where(y < _ASYMPTOTIC, small, large)
    reflected = where(abs(t) > 0, -tw.log(abs(y * _sine(t))) - direct, math.inf)
    return where(reflects, reflected, direct)


def digamma(x: tw.Tensor) -> tw.Tensor:
    y, t = where(x < 0, 1 - x, x), x - tw.round(x)
    far = y + _ASYMPTOTIC
    inverse_square = 1 / (far * far)
    total = tw.log(far) - (0.5 / far + inverse_square * polynomial(inverse_square, _DIGAMMA))
    for k in range(_ASYMPTOTIC - 1, 0, -1):
        total = total - 1 / (y + k)
    total = total - 1 / y
    return where(x < 0, where(t == 0, math.nan, total - math.pi * _sine(0.5 - abs(t)) / _sine(t)), total)


def _euler_maclaurin(power: Callable[[tw.Tensor], tw.Tensor], s: Any, q: tw.Tensor) -> tw.Tensor:
    """The sum of power(q + k) / (q + k) over k >= 0, for q > 0. `power` is a multiple of b ** (1 - s)."""
    bases = q + tw.arange(_ASYMPTOTIC + 1, dtype=tw.float32).reshape((-1, *[1] * q.ndim))
    powers, far = power(bases), bases[-1]
    series, rising = 0.5, tw.minimum(s / far, 100)  # Beyond that the series is multiplied by 0, and must be finite.
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        series = series + rising * (bernoulli / math.factorial(2 * k))
        rising = rising * tw.minimum((s + 2 * k - 1) / far * ((s + 2 * k) / far), 100)
    tail: tw.Tensor = powers[-1] * (1 / (s - 1) + series / far)
    return tw.sum(powers[:-1] / bases[:-1], 0) + tail


def _hurwitz(power: Callable[[tw.Tensor], tw.Tensor], s: Any, q: tw.Tensor) -> tw.Tensor:
    """For a vector `q`. If one is negative, `s` must be whole: its terms up to 0 are a difference of two more sums."""
    starts = tw.stack([where(q > 0, q, q - tw.floor(q)), tw.ceil(q) - q, 1 - q])
    above, below, beyond = tw.unstack(_euler_maclaurin(power, s, starts))
    is_even = s / 2 == tw.floor(s / 2)
    across = where(is_even, above + below - beyond, above - below + beyond)
    return where(q > 0, above, where(q == tw.floor(q), math.inf, across))


def zeta(s: tw.Tensor, q: tw.Tensor) -> tw.Tensor:
    order = s.reshape(s.numel())
    total = _hurwitz(lambda base: base ** (1 - order), order, q.reshape(q.numel())).reshape(q.shape)
    is_undefined = (s < 1) | ((q < 0) & (q != tw.floor(q)) & (s != tw.floor(s)))
    return where(s == 1, math.inf, where(is_undefined, math.nan, total))


def polygamma(n: int, x: tw.Tensor) -> tw.Tensor:
    """(-1) ** (n + 1) n! zeta(n + 1, x). The factorial goes inside the power, where it cannot overflow on its own."""
    if n == 0:
        return digamma(x)
    root = math.exp(math.lgamma(n + 1) / n)
    total = _hurwitz(lambda base: (root / base) ** n, n + 1.0, x.reshape(x.numel())).reshape(x.shape)
    return total if n % 2 else -total
