"""The table of elementwise ops. An entry is a name, a meaning, and bodies for floats, integers and bools."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from tilefwk.dtypes import bool_, float32
from tilefwk.frontend.ops import primitives
from tilefwk.frontend.ops.core import apply, copy, dims, full
from tilefwk.frontend.ops.elementwise import division, exponential, power, trigonometric
from tilefwk.frontend.ops.elementwise.dispatch import TABLE, Body, Composite, binary, unary
from tilefwk.frontend.ops.primitives import bits_of, clamp, convert, from_bits, primitive, select
from tilefwk.frontend.values import scalar
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.graph.ops import Cast
from tilefwk.numerics import Rounding


def _for_all(body: Body) -> tuple[Body, Body, Body]:
    return body, body, body


def _swapped(body: Body) -> Body:
    return lambda x, y: body(y, x)


def _on_truth(body: Body) -> tuple[Body, Body, Body]:
    return _for_all(lambda *operands: body(*(convert(x, bool_) for x in operands)))


def _always(answer: bool) -> tuple[Body, Body]:
    """The bodies for integers and bools of a test that only floats can change."""

    def body(x: Tensor) -> Tensor:
        return full(dims(x), answer, bool_)

    return body, body


def _zero(x: Tensor) -> Tensor:
    return full(dims(x), 0, x.dtype)


def _is_signed(x: Tensor) -> bool:
    return x.dtype.numpy.kind != "u"


def _float_sign(x: Tensor) -> Tensor:
    return clamp(x * 2.0**100 * 2.0**100, -1, 1) + 0.0  # Even a subnormal gets past 1, and -0.0 + 0.0 is 0.0.


def _skipping_nan(extreme: Body) -> tuple[Body, Body, Body]:
    return lambda x, y: extreme(select(x == x, x, y), select(y == y, y, x)), extreme, extreme


def _nextafter(x: Tensor, y: Tensor) -> Tensor:
    """One step in the bits of a float32. A narrower float then rounds on in the same direction, to its next value."""
    start, goal = convert(x, float32), convert(y, float32)
    bits, rises = bits_of(start), goal > start
    stepped = from_bits(select(rises ^ (start < 0), bits + 1, bits - 1))
    step = select(start == 0, primitives.copysign(full(dims(x), 2.0**-149, float32), goal), stepped)
    step = select(rises | (goal < start), step, select(start == start, goal, start))
    if x.dtype is float32:
        return step
    return select(rises, *(apply(Cast(x.dtype, away), step) for away in (Rounding.CEIL, Rounding.FLOOR)))


def _shift(shift: Body, fills_with_sign: bool) -> tuple[Body, Callable[[Tensor, float], Tensor | None]]:
    """A shift by a tensor, and by a constant. As in NumPy, an amount outside the width shifts every bit out."""

    def by_tensor(x: Tensor, amount: Tensor) -> Tensor:
        last = x.dtype.bits - 1
        inside = amount & last
        return select(inside == amount, shift(x, inside), shift(x, last) if fills_with_sign and _is_signed(x) else 0)

    def by_constant(x: Tensor, amount: float) -> Tensor | None:
        return shift(x, amount) if 0 <= amount < x.dtype.bits else None

    return by_tensor, by_constant


_add, _subtract, _multiply, _abs = map(primitive, ("add", "subtract", "multiply", "abs"))
_and, _or, _xor = map(primitive, ("and", "or", "xor"))
_less, _less_equal = primitive("less"), primitive("less_equal")
_left, _left_by_constant = _shift(primitives.shift_left, fills_with_sign=False)
_right, _right_by_constant = _shift(primitives.shift_right, fills_with_sign=True)


def _invert(x: Tensor) -> Tensor:
    if x.dtype is bool_:
        return _xor(x, True)
    return _xor(x, -1 if _is_signed(x) else x.dtype.limits[1])


# Arithmetic
add = binary("add", "x + y", _add, _add, _or)
subtract = binary("subtract", "x - y", _subtract, _subtract)
multiply = binary("multiply", "x * y", _multiply, _multiply, _and)
divide = binary("divide", "x / y", primitive("divide"))
floor_divide = binary(
    "floor_divide",
    "x // y, as in Python; an integer divided by 0 gives 0",
    Composite(division.float_floor_divide),
    division.integer_floor_divide,
    by_constant=division.constant_floor_divide,
)
remainder = binary(
    "remainder",
    "x % y, with the sign of y; an integer modulo 0 gives 0",
    Composite(division.float_remainder),
    division.integer_remainder,
    by_constant=division.constant_remainder,
)
gcd = binary("gcd", "the greatest common divisor; 0 if both are 0", None, division.gcd)
pow = binary(
    "pow",
    "x ** y",
    Composite(power.float_power),
    power.integer_power,
    by_constant=power.constant_power,
    check_number=power.check_exponent,
)
negative = unary("negative", "-x", lambda x: x * -1, lambda x: 0 - x)
positive = unary("positive", "a copy of x", copy, copy)
abs = unary("abs", "the size of x", _abs, _abs, copy)
real = unary("real", "a copy of x, since no dtype is complex", copy, copy)
conj = unary("conj", "a copy of x, likewise", copy, copy)
imag = unary("imag", "0, likewise", _zero, _zero)
square = unary("square", "x * x", lambda x: x * x, lambda x: x * x)
reciprocal = unary("reciprocal", "1 / x", lambda x: 1 / x)
sqrt = unary("sqrt", "the square root", primitives.sqrt)
rsqrt = unary("rsqrt", "1 / sqrt(x)", Composite(lambda x: 1 / primitives.sqrt(x)))
hypot = binary("hypot", "sqrt(x * x + y * y), without overflow", Composite(exponential.hypot))
maximum = binary("maximum", "the greater; NaN if either is", *_for_all(primitives.maximum), on_numbers=scalar.maximum)
minimum = binary("minimum", "the lesser; NaN if either is", *_for_all(primitives.minimum), on_numbers=scalar.minimum)
fmax = binary("fmax", "the greater; NaN only if both are", *_skipping_nan(primitives.maximum))
fmin = binary("fmin", "the lesser; NaN only if both are", *_skipping_nan(primitives.minimum))

# Whole numbers, signs and classes
floor = unary("floor", "round down", primitive("floor"), copy, copy)
ceil = unary("ceil", "round up", primitive("ceil"), copy, copy)
trunc = unary("trunc", "round towards 0", primitive("trunc"), copy, copy)
round = unary("round", "round to nearest, ties to even", primitive("round"), copy, copy)
sign = unary("sign", "-1, 0, 1 or NaN", Composite(_float_sign), lambda x: clamp(x, -1 if _is_signed(x) else 0, 1))
signbit = unary("signbit", "whether the sign bit is set", Composite(primitives.signbit))
copysign = binary("copysign", "the size of x with the sign of y", Composite(primitives.copysign))
nextafter = binary("nextafter", "the neighbour of x on the side of y", _nextafter)
isnan = unary("isnan", "whether x is NaN", lambda x: x != x, *_always(False))
isinf = unary("isinf", "whether x is infinite", lambda x: _abs(x) == math.inf, *_always(False))
isfinite = unary("isfinite", "whether x is neither", lambda x: _abs(x) < math.inf, *_always(True))

# Exponentials and logarithms
exp = unary("exp", "e ** x", primitives.exp)
exp2 = unary("exp2", "2 ** x", Composite(exponential.exp2))
expm1 = unary("expm1", "exp(x) - 1, accurate near 0", Composite(exponential.expm1, exponential.short_expm1))
log = unary("log", "the natural logarithm", primitives.log)
log1p = unary("log1p", "log(1 + x), accurate near 0", Composite(exponential.log1p, exponential.short_log1p))
log2 = unary("log2", "the logarithm to base 2", Composite(exponential.log2))
log10 = unary("log10", "the logarithm to base 10", Composite(exponential.log10))
logaddexp = binary("logaddexp", "log(exp(x) + exp(y)), without overflow", Composite(exponential.logaddexp))
sigmoid = unary("sigmoid", "1 / (1 + exp(-x))", Composite(exponential.sigmoid, rises=True))
erf = unary("erf", "the error function", Composite(exponential.erf, rises=True))
erfc = unary("erfc", "1 - erf(x), accurate where that is small", Composite(exponential.erfc))
sinh = unary("sinh", "the hyperbolic sine", Composite(exponential.sinh))
cosh = unary("cosh", "the hyperbolic cosine", Composite(exponential.cosh))
tanh = unary("tanh", "the hyperbolic tangent", Composite(exponential.tanh, exponential.short_tanh, rises=True))
asinh = unary("asinh", "the inverse of sinh", Composite(exponential.asinh))
acosh = unary("acosh", "the inverse of cosh", Composite(exponential.acosh))
atanh = unary("atanh", "the inverse of tanh", Composite(exponential.atanh))

# Trigonometry
sin = unary("sin", "the sine of x radians", Composite(trigonometric.sin))
cos = unary("cos", "the cosine of x radians", Composite(trigonometric.cos))
tan = unary("tan", "the tangent of x radians", Composite(trigonometric.tan))
asin = unary("asin", "the inverse of sin", Composite(trigonometric.asin))
acos = unary("acos", "the inverse of cos", Composite(trigonometric.acos))
atan = unary("atan", "the inverse of tan", Composite(trigonometric.atan))
atan2 = binary("atan2", "the angle whose tangent is x / y, from -pi to pi", Composite(trigonometric.atan2))

# Comparisons
equal = binary("equal", "x == y", *_for_all(primitive("equal")), compares=True)
not_equal = binary("not_equal", "x != y", *_for_all(primitive("not_equal")), compares=True)
less = binary("less", "x < y", *_for_all(_less), compares=True)
less_equal = binary("less_equal", "x <= y", *_for_all(_less_equal), compares=True)
greater = binary("greater", "x > y", *_for_all(_swapped(_less)), compares=True)
greater_equal = binary("greater_equal", "x >= y", *_for_all(_swapped(_less_equal)), compares=True)

# Logic and bits
logical_and = binary("logical_and", "whether both are non-zero", *_on_truth(_and))
logical_or = binary("logical_or", "whether either is non-zero", *_on_truth(_or))
logical_xor = binary("logical_xor", "whether just one is non-zero", *_on_truth(_xor))
logical_not = unary("logical_not", "whether x is zero", *_on_truth(_invert))
bitwise_and = binary("bitwise_and", "the bits set in both", None, _and, _and)
bitwise_or = binary("bitwise_or", "the bits set in either", None, _or, _or)
bitwise_xor = binary("bitwise_xor", "the bits set in just one", None, _xor, _xor)
bitwise_invert = unary("bitwise_invert", "~x", None, _invert, _invert)
bitwise_left_shift = binary("bitwise_left_shift", "x << y", None, _left, by_constant=_left_by_constant)
bitwise_right_shift = binary("bitwise_right_shift", "x >> y", None, _right, by_constant=_right_by_constant)

if not TYPE_CHECKING:  # A type checker exports the definitions above by itself, but only if it sees no `__all__`.
    __all__ = list(TABLE)
