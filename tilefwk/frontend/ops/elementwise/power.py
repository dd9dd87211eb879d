"""Powers.

exp(y * log(x)) multiplies the logarithm's rounding error by up to 88. So the logarithm and the product are carried as
pairs of floats, a rounded value and what it lacks.
"""

from __future__ import annotations

import math

import numpy as np

from tilefwk.dtypes import DataType
from tilefwk.frontend.ops.core import Number, as_expr, copy, dims, full, require
from tilefwk.frontend.ops.elementwise.exponential import LN2, split_exponent
from tilefwk.frontend.ops.primitives import (
    clamp,
    copysign,
    exp,
    floor,
    halves,
    log,
    polynomial,
    rint,
    scale,
    select,
    sqrt,
)
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.symbolic import less_equal

_ATANH_TAIL = tuple(1 / n for n in range(3, 13, 2))  # (atanh(s) - s) / s^3, in powers of s^2.
_SATURATING_EXPONENT = 2.0**32  # Takes every base but 1 to 0 or infinity.
_MAX_MULTIPLIED = 8  # Each multiplication adds half a unit of error.


def _exact_product(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    (a_head, a_tail), (b_head, b_tail) = halves(a), halves(b)
    rounded = a * b
    return rounded, a_head * b_head - rounded + a_head * b_tail + a_tail * b_head + a_tail * b_tail


def _exact_sum(larger: Tensor, smaller: Tensor) -> tuple[Tensor, Tensor]:
    rounded = larger + smaller
    return rounded, smaller - (rounded - larger)


def _log2_pair(x: Tensor) -> tuple[Tensor, Tensor]:
    """log2(2 ** e * m) = e + atanh(s) * 2 / ln 2, where s = (m - 1) / (m + 1)."""
    exponent, mantissa = split_exponent(x)
    above, below = mantissa - 1, mantissa + 1
    below_error = mantissa - (below - 1)
    s = above / below
    back, back_error = _exact_product(s, below)
    s_error = (above - back - back_error - s * below_error) / below
    square = s * s
    atanh, atanh_error = _exact_sum(s, s * square * polynomial(square, _ATANH_TAIL) + s_error / (1 - square))
    factor = float(np.float32(2 / LN2))
    fraction, fraction_error = _exact_product(atanh, full(dims(x), factor, x.dtype))
    total, total_error = _exact_sum(exponent, fraction)
    return total, total_error + (fraction_error + atanh_error * factor + atanh * (2 / LN2 - factor))


def _positive_power(x: Tensor, y: Tensor) -> Tensor:
    logarithm, logarithm_error = _log2_pair(x)
    product, error = _exact_product(y, logarithm)
    product = clamp(product, -200, 200)
    whole = rint(product)
    rest = product - whole + clamp(error + y * logarithm_error, -1, 1)
    return scale(exp(rest * LN2), whole)


def float_power(x: Tensor, y: Tensor) -> Tensor:
    """With the special cases of C's `pow`."""
    size, bounded = abs(x), clamp(y, -_SATURATING_EXPONENT, _SATURATING_EXPONENT)
    is_ordinary = (size > 0) & (size < math.inf)
    result = select(is_ordinary, _positive_power(size, bounded), exp(y * log(size)))
    parity = abs(bounded) - 2 * floor(abs(bounded) * 0.5)
    result = select(parity == 1, copysign(result, x), result)
    result = select(is_ordinary & (x < 0) & (floor(y) != y), math.nan, result)
    return select((y == 0) | (x == 1), 1, result)


def integer_power(x: Tensor, y: Tensor) -> Tensor:
    """It wraps around. A negative exponent gives the quotient truncated, as in PyTorch."""
    is_signed = x.dtype.numpy.kind == "i"
    result, square = select((y & 1) != 0, x, 1), x
    for bit in range(1, 8 * x.dtype.itemsize - is_signed):
        square = square * square
        result = select((y & (1 << bit)) != 0, result * square, result)
    return select((y < 0) & (abs(x) != 1), 0, result) if is_signed else result


def _multiplied(x: Tensor, count: int) -> Tensor:
    if count < 2:
        return copy(x) if count else full(dims(x), 1, x.dtype)
    square = x * x if count < 4 else (half := _multiplied(x, count // 2)) * half
    return square * x if count % 2 else square


def check_exponent(dtype: DataType, y: Number) -> None:
    if dtype.is_integer:
        message = f"{dtype} to the power {{}} is not an integer; convert the base with astype"
        require(less_equal(0, as_expr(y)), message, as_expr(y))


def constant_power(x: Tensor, y: float) -> Tensor | None:
    """The cheap form of x ** y, if there is one. As in NumPy and PyTorch, an exponent of 0.5 means `sqrt`."""
    if x.dtype.is_integer:
        return _multiplied(x, int(y))
    if y in range(_MAX_MULTIPLIED + 1):
        return _multiplied(x, int(y))
    if y in (-1, -2):
        return _multiplied(1 / x, int(-y))
    return sqrt(x) if y == 0.5 else 1 / sqrt(x) if y == -0.5 else None
