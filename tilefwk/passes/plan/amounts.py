"""Arithmetic for costs. An amount is an expression, or an array of what one comes to at several sizes."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import cache, reduce
from typing import Any, TypeAlias

import numpy as np

from tilefwk import symbolic

Amount: TypeAlias = Any
Reader: TypeAlias = Callable[[str, Amount], Amount]  # Gives an expression a name, or its values.


def _for_both(on_expressions: Callable[..., Amount], on_arrays: Callable[..., Amount]) -> Callable[..., Amount]:
    return lambda *amounts: (on_arrays if np.ndarray in map(type, amounts) else on_expressions)(*amounts)


minimum = _for_both(symbolic.minimum, lambda *amounts: reduce(np.minimum, amounts))
maximum = _for_both(symbolic.maximum, lambda *amounts: reduce(np.maximum, amounts))
ceil_div = _for_both(symbolic.ceil_div, lambda a, b: -(-a // b))
less = _for_both(symbolic.less, lambda a, b: 1.0 * (a < b))
not_equal = _for_both(symbolic.not_equal, lambda a, b: 1.0 * (a != b))
select = _for_both(symbolic.select, np.where)


def times(amount: Amount, rate: float) -> Amount:
    numerator, denominator = _ratio(rate)
    return amount * numerator // denominator


@cache
def _ratio(rate: float) -> tuple[int, int]:
    """The host computes in integers."""
    return Fraction(rate).limit_denominator(max(64, round(64 / rate)) if rate else 1).as_integer_ratio()
