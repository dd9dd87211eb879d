"""The tails of the normal distribution, and its inverse."""

from __future__ import annotations

import math

import tilefwk as tw
from tilefwk.frontend.ops.elementwise.exponential import scaled_erfc, times_gaussian
from tilefwk.frontend.ops.primitives import polynomial
from tilefwk.nn.special import where

# erfinv(x) / x is smooth in w = -log(1 - x^2), as Giles observed. These are fits of its relative error: P(w - 5/2) for
# w < 5, and then sqrt(w) P(1 / sqrt(w) - 1/4) as far as the least float32 takes it.
_CENTRE = (
    *(1.5014094, 0.24664028, -0.0041773883, -0.0012527253, 0.00021834589),
    *(-4.9730697e-06, -3.463093e-06, 4.6826696e-07, 2.32648e-08, -8.941414e-09),
)
_TAIL = (
    *(0.9599459, -0.19818822, 0.080654114, 0.566137, -0.5831391, 5.772734, 39.419262),
    *(77.771255, -1072.8938, -3367.912, 17562.887, 39726.582, -163607.02),
)


def erfcx(x: tw.Tensor) -> tw.Tensor:
    tail = scaled_erfc(abs(x))
    return where(x < 0, times_gaussian(2, abs(x), 1) - tail, tail)


def _erfinv(x: tw.Tensor, one_minus_square: tw.Tensor) -> tw.Tensor:
    w = -tw.log(one_minus_square)
    root = tw.sqrt(w)
    return x * where(w < 5, polynomial(w - 2.5, _CENTRE), root * polynomial(1 / root - 0.25, _TAIL))


def erfinv(x: tw.Tensor) -> tw.Tensor:
    return _erfinv(x, (1 - x) * (1 + x))


def ndtri(p: tw.Tensor) -> tw.Tensor:
    return _erfinv(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)
