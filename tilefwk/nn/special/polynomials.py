"""Orthogonal polynomials, by their three-term recurrences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tilefwk as tw
from tilefwk.nn.common import is_static
from tilefwk.nn.special import where

# From x, the polynomial of degree 1; and from k, x and those of the degrees k - 1 and k, the next.
Family: TypeAlias = tuple[Callable[[tw.Tensor], tw.Tensor], Callable[[Any, tw.Tensor, tw.Tensor, tw.Tensor], tw.Tensor]]

_MOST_UNROLLED = 32


def _chebyshev(k: Any, x: tw.Tensor, before: tw.Tensor, last: tw.Tensor) -> tw.Tensor:
    return (x + x) * last - before


FAMILIES: dict[str, Family] = {
    "chebyshev_t": (lambda x: x, _chebyshev),
    "chebyshev_u": (lambda x: x + x, _chebyshev),
    "chebyshev_v": (lambda x: x + x - 1, _chebyshev),
    "chebyshev_w": (lambda x: x + x + 1, _chebyshev),
    "hermite_h": (lambda x: x + x, lambda k, x, before, last: (x + x) * last - 2 * k * before),
    "hermite_he": (lambda x: x, lambda k, x, before, last: x * last - k * before),
    "laguerre_l": (lambda x: 1 - x, lambda k, x, before, last: ((2 * k + (1 - x)) * last - k * before) / (k + 1)),
    "legendre_p": (lambda x: x, lambda k, x, before, last: ((2 * k + 1) * x * last - k * before) / (k + 1)),
}


def evaluate(family: Family, x: tw.Tensor, degree: Any) -> tw.Tensor:
    """`degree` is an int, or an int32 tensor like `x`. A negative one gives 0."""
    first, following = family
    highest = tw.max(degree, initial=0).item() if isinstance(degree, tw.Tensor) else degree
    before, last = tw.ones_like(x), first(x)
    if is_static(highest) and highest <= _MOST_UNROLLED:
        for k in range(1, highest):
            before, last = last, following(k, x, before, last)
    else:
        for k in tw.loop(1, highest):
            before, last = last, where(k < degree, following(k, x, before, last), last)
    return where(degree > 0, last, where(degree == 0, 1.0, 0.0))
