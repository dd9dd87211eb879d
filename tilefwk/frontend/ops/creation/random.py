"""Counter-based random numbers: each element is a function of the seed and of its own row-major position.

The bits are those of Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011),
which needs no wide multiply. The floats are made from them by correctly rounded arithmetic alone, with no `log`
instruction, so they are the same on every back end.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tilefwk.dtypes import float32, int32, int64
from tilefwk.errors import DTypeError, ShapeError
from tilefwk.frontend.ops.core import Operand, ShapeLike, as_dims, as_tensor, call, dims, expand, scalar_kind
from tilefwk.frontend.ops.creation import positions
from tilefwk.frontend.ops.joining import stack
from tilefwk.frontend.ops.primitives import (
    MAGNITUDE_BITS,
    bits_of,
    convert,
    from_bits,
    polynomial,
    sqrt,
)
from tilefwk.frontend.ops.views import reshape
from tilefwk.frontend.values.shape import Shape
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.numerics import EXPONENT_BIAS, FRACTION_WIDTH
from tilefwk.symbolic import ceil_div, product

__all__ = ["random_normal", "random_uniform"]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_ROOT_HALF_BITS = 0x3F3504F3  # sqrt(0.5), as a float32.
_ATANH = tuple(1 / n for n in range(1, 11, 2))  # atanh(s) / s, in powers of s^2.
_SIN_PI = tuple((-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7))  # sin(pi t) / t.


def random_uniform(seed: Operand, shape: ShapeLike) -> Tensor:
    """float32 values from 0 up to 1, in steps of 2 ** -23. `seed` is a 64-bit integer, known now or at run time."""
    return _generated("random_uniform", 0, lambda first, second: _fraction(first ^ second), seed, shape)


def random_normal(seed: Operand, shape: ShapeLike) -> Tensor:
    """float32 values of mean 0 and variance 1. `seed` is as for `random_uniform`."""
    return _generated("random_normal", 1, _box_muller, seed, shape)


def random_flags(seed: Operand, shape: ShapeLike, chance: float) -> Tensor:
    """Bools that are True with `chance`, to the nearest 2 ** -16. A block gives four, at a quarter of the cost."""
    sizes, limit = as_dims(shape), round(chance * (1 << 16))

    def from_words(*words: Tensor) -> Tensor:
        return stack([half < limit for word in words for half in (word & 0xFFFF, _top_bits(word, 16))])

    quarters = _generated("random_flags", 2, from_words, seed, Shape([ceil_div(product(sizes), 4)]))
    return reshape(reshape(quarters, (quarters.numel(),))[: Shape(sizes).numel()], sizes)


def _generated(name: str, stream: int, from_words: Callable[..., Tensor], seed: Operand, shape: ShapeLike) -> Tensor:
    """Each distribution has a `stream` of its own, so that those of one seed are independent."""
    if isinstance(seed, int) and 1 << 63 <= seed < 1 << 64:
        seed -= 1 << 64
    key = as_tensor(seed, int64 if scalar_kind(seed) is int else None)
    if not key.dtype.is_integer:
        raise DTypeError(f"a seed is an integer, not {key.dtype}")
    if any(size != 1 for size in dims(key)):
        raise ShapeError(f"a seed is one integer, but its shape is {list(key.shape)}; index it")
    sizes = as_dims(shape)
    counter = reshape(positions(product(sizes)), sizes)
    return call(
        name, lambda *inputs: from_words(*_threefry(stream, *inputs)), reshape(convert(key, int64), ()), counter
    )


def _threefry(stream: int, key: Tensor, counter: Tensor) -> tuple[Tensor, Tensor]:
    """The two int32 words for the block (stream, counter), under the key (high word, low word)."""
    high, low = convert(key >> 32, int32), convert(key, int32)
    schedule = (high, low, high ^ low ^ _KEY_PARITY)
    a, b = expand(high + stream, dims(counter)), counter + low
    for injection in range(1, 6):
        for count in _ROTATIONS[(injection - 1) % 2]:
            a = a + b
            b = a ^ ((b << count) | _top_bits(b, count))
        a, b = a + schedule[injection % 3], b + (schedule[(injection + 1) % 3] + injection)
    return a, b


def _top_bits(word: Tensor, count: int) -> Tensor:
    return (word >> (32 - count)) & ((1 << count) - 1)


def _fraction(word: Tensor) -> Tensor:
    return from_bits(_top_bits(word, FRACTION_WIDTH) | EXPONENT_BIAS << FRACTION_WIDTH) - 1


def _box_muller(first: Tensor, second: Tensor) -> Tensor:
    """A radius from 31 bits, which reaches 6.5, times the sine of an angle in half a turn."""
    radius = sqrt(_log(convert(first & MAGNITUDE_BITS | 1, float32) * 2.0**-31) * -2)
    turn = convert(second, float32) * 2.0**-32
    return radius * (turn * polynomial(turn * turn, _SIN_PI))


def _log(x: Tensor) -> Tensor:
    """For a positive normal x = 2 ** e * m, with m near 1: e * ln 2 + 2 * atanh((m - 1) / (m + 1))."""
    exponent = (bits_of(x) - _ROOT_HALF_BITS) >> FRACTION_WIDTH
    mantissa = from_bits(bits_of(x) - (exponent << FRACTION_WIDTH))
    s = (mantissa - 1) / (mantissa + 1)
    return convert(exponent, float32) * math.log(2) + 2 * s * polynomial(s * s, _ATANH)
