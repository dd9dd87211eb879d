"""The elementwise primitives as functions, for writing composites.

Nothing here promotes or broadcasts: tensors have one dtype and shape, and numbers take them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilefwk.dtypes import DataType, float32, int32
from tilefwk.frontend.ops.core import apply, dims, full
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.graph.ops import Bitcast, Cast, Map, Where
from tilefwk.numerics import EXPONENT_BIAS, FRACTION_WIDTH

SIGN_BIT = -(1 << 31)
MAGNITUDE_BITS = (1 << 31) - 1


def _as_tensors(operands: Sequence[Tensor | float]) -> list[Tensor]:
    like = next(x for x in operands if isinstance(x, Tensor))
    return [x if isinstance(x, Tensor) else full(dims(like), x, like.dtype) for x in operands]


def primitive(function: str) -> Callable[..., Tensor]:
    op = Map(function)
    return lambda *operands: apply(op, *_as_tensors(operands))


exp, log, sqrt = primitive("exp"), primitive("log"), primitive("sqrt")
floor, trunc, rint = (primitive(f"{name}_plus_zero") for name in ("floor", "trunc", "round"))
minimum, maximum = primitive("minimum"), primitive("maximum")
shift_left, shift_right = primitive("shift_left"), primitive("shift_right")


def select(condition: Tensor, then: Tensor | float, otherwise: Tensor | float) -> Tensor:
    return apply(Where(), condition, *_as_tensors((then, otherwise)))


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    return minimum(maximum(x, low), high)


def convert(x: Tensor, dtype: DataType) -> Tensor:
    """`x` as `dtype`; `x` itself if it has that dtype."""
    return x if x.dtype is dtype else apply(Cast(dtype), x)


def bits_of(x: Tensor) -> Tensor:
    return apply(Bitcast(int32), x)


def from_bits(bits: Tensor) -> Tensor:
    return apply(Bitcast(float32), bits)


def signbit(x: Tensor) -> Tensor:
    return bits_of(x) < 0


def copysign(x: Tensor, sign: Tensor) -> Tensor:
    return from_bits((bits_of(x) & MAGNITUDE_BITS) | (bits_of(sign) & SIGN_BIT))


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two floats of 12 significant bits that sum to `x`. Products of such halves are exact."""
    head = from_bits(bits_of(x) & -(1 << 12))
    return head, x - head


def power_of_two(exponent: Tensor) -> Tensor:
    """The float32 2 ** exponent, for an int32 exponent from -126 to 127."""
    return from_bits((exponent + EXPONENT_BIAS) << FRACTION_WIDTH)


def scale(x: Tensor, exponent: Tensor) -> Tensor:
    """x * 2 ** exponent, for a whole float32 exponent up to 252 in size."""
    whole = convert(exponent, int32)
    half = whole >> 1
    return x * power_of_two(half) * power_of_two(whole - half)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's rule. The constant term comes first."""
    *lower, highest = coefficients
    total = x * highest + lower.pop()
    while lower:
        total = total * x + lower.pop()
    return total
