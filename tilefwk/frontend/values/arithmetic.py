"""Python's arithmetic beyond sums and products, on expressions: its answers, and a guard wherever it would raise.

A float is the expression of its bits as a double. See `symbolic.intrinsics`.
"""

from __future__ import annotations

import math
from bisect import bisect_right

from tilefwk.frontend.trace.guards import proves, require
from tilefwk.ir.common import Failure
from tilefwk.symbolic import (
    Expr,
    all_of,
    any_of,
    ceil_div,
    double_bits,
    equal,
    intrinsic,
    less,
    less_equal,
    maximum,
    minimum,
    negate,
    not_equal,
    product,
    select,
)
from tilefwk.symbolic.intrinsics import INT64_MAX

DIVISION_BY_ZERO = "division by zero; test the divisor first"
NOT_AN_INT = "this float is NaN, infinite or past 64 bits, so it cannot become an int; test it first"
_MAX_UNROLLED_POWER = 16
_HUGE_FACTOR = 1 << 24
_EXACT_IN_A_DOUBLE = 1 << 53
_ZERO, _INFINITY = double_bits(0.0), double_bits(math.inf)


def _require_fits(condition: Expr, text: str, *values: Expr) -> None:
    message = f"{text} does not fit the 64 bits of a run-time int; use a float, or a smaller number"
    require(condition, message, *values, failure=Failure.CAPACITY)


def _require_within(value: Expr, limit: int, text: str, *values: Expr) -> None:
    for condition in (less_equal(value, limit), less_equal(-limit, value)):
        _require_fits(condition, text, *values)


def multiply(a: Expr, b: Expr) -> Expr:
    """Only a huge factor is guarded, as in a hash. Guards on products of sizes and indices would slow every loop."""
    for value, factor in ((a, b), (b, a)):
        if isinstance(factor, int) and abs(factor) >= _HUGE_FACTOR:
            _require_within(value, INT64_MAX // abs(factor), f"{{}} * {factor}", value)
    return a * b


def power(base: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, int) and exponent <= _MAX_UNROLLED_POWER:
        if exponent > 1:  # The limit is the greatest base whose power fits.
            limit = bisect_right(range(1 << 32), INT64_MAX, key=lambda root: root**exponent) - 1
            _require_within(base, limit, "{} ** {}", base, exponent)
        return product([base] * exponent)
    require(less_equal(0, exponent), "an int's exponent is {}, but cannot be negative; use a float base", exponent)
    result = intrinsic("power64", base, exponent)
    fits = less_equal(exponent, 62) if base == 2 else any_of(not_equal(result, 0), equal(base, 0))
    _require_fits(fits, "{} ** {}", base, exponent)
    return result


def _require_count(count: Expr) -> None:
    require(less_equal(0, count), "a shift count is {}, but cannot be negative", count)


def shift_left(value: Expr, count: Expr) -> Expr:
    _require_count(count)
    if isinstance(count, int):
        return multiply(value, 1 << count)
    _require_fits(less_equal(intrinsic("bit_length64", value) + count, 63), "{} << {}", value, count)
    return value * intrinsic("power64", 2, count)


def shift_right(value: Expr, count: Expr) -> Expr:
    _require_count(count)
    if proves(less_equal(count, 62)):
        return value // intrinsic("power64", 2, count)
    return select(less_equal(count, 62), value // intrinsic("power64", 2, minimum(count, 62)), -less(value, 0))


def is_power_of_two(number: int) -> bool:
    return number > 0 and number.bit_count() == 1


def bitwise_and(a: Expr, b: Expr) -> Expr:
    for value, mask in ((a, b), (b, a)):  # As divisions, which proofs can see into.
        if not isinstance(mask, int) or not -(1 << 62) <= mask < 1 << 62:
            continue
        if is_power_of_two(mask + 1):  # The low bits, as in 0b0011.
            return value % (mask + 1)
        if is_power_of_two(-mask):  # All but those, as in 0b1100.
            return value // -mask * -mask
    return intrinsic("and64", a, b)


def rounded_ratio(function: str, a: Expr, b: Expr) -> Expr:
    """The floor, ceil, trunc or round of `a / b`. A double of that quotient never crosses a whole number or a half."""
    limit = _EXACT_IN_A_DOUBLE // 2
    message = "{} is too large to divide exactly as a float; use // or tw.ceil_div"
    for condition in (less_equal(a, limit), less_equal(-limit, a)):
        require(condition, message, a, failure=Failure.CAPACITY)
    if function == "round":
        return nearest_even(a, b)
    if function == "trunc":
        return a // b if proves(less_equal(0, a * b)) else select(equal(less(a, 0), less(b, 0)), a // b, ceil_div(a, b))
    return a // b if function == "floor" else ceil_div(a, b)


def nearest_even(a: Expr, b: Expr) -> Expr:
    """`a / b` to the nearest integer, with ties to the even one."""
    return (2 * a + b) // (2 * b) - equal((2 * a - b) % (4 * b), 0)


def compare(relation: str, a: Expr, b: Expr) -> Expr:
    if relation.startswith("greater"):
        return compare(relation.replace("greater", "less"), b, a)
    return negate(compare("equal", a, b)) if relation == "not_equal" else intrinsic(f"double_{relation}", a, b)


def compare_between_doubles(relation: str, number: int, bits: Expr) -> Expr:
    """`compare` for a constant that no double equals. Python does not round it."""
    if relation in ("equal", "not_equal"):
        return int(relation == "not_equal")
    nearest = float(number)
    below = double_bits(nearest if nearest < number else math.nextafter(nearest, -math.inf))
    return compare("less" if relation.startswith("less") else "greater_equal", below, bits)


def compare_int(relation: str, number: Expr, bits: Expr) -> Expr:
    """`compare` for an int and a double. The int stays one, so it is exact, and a core can compare a loop's index."""
    floor, ceil = (intrinsic("double_to_int", intrinsic(f"double_{name}", bits)) for name in ("floor", "ceil"))
    is_equal = all_of(compare("equal", bits, bits), equal(number, floor), equal(number, ceil))
    if relation in ("equal", "not_equal"):
        return is_equal if relation == "equal" else negate(is_equal)
    holds = {
        "less": less(number, ceil),
        "less_equal": less_equal(number, floor),
        "greater": less(floor, number),
        "greater_equal": less_equal(ceil, number),
    }
    return all_of(compare("equal", bits, bits), holds[relation])


def is_finite(bits: Expr) -> Expr:
    return compare("less", intrinsic("double_abs", bits), _INFINITY)


def to_int(function: str, bits: Expr) -> Expr:
    fits = compare("less", intrinsic("double_abs", bits), double_bits(2.0**63))
    require(fits, NOT_AN_INT, failure=Failure.CAPACITY)
    return intrinsic("double_to_int", bits if function == "trunc" else intrinsic(f"double_{function}", bits))


def evaluate_double(function: str, *operands: Expr) -> Expr:
    if function == "float":
        return operands[0]
    if function in ("minimum", "maximum"):  # NumPy's, which pass a NaN on.
        a, b = operands
        wins = compare("less_equal" if function == "minimum" else "greater_equal", a, b)
        return select(any_of(wins, compare("not_equal", a, a)), a, b)
    return intrinsic(f"double_{function}", *operands)


def require_defined(function: str, result: Expr, *operands: Expr) -> None:
    """Python raises for a zero divisor, and where one of `math`'s functions leaves its domain or overflows."""
    if function in ("divide", "floor_divide", "remainder"):
        require(compare("not_equal", operands[1], _ZERO), DIVISION_BY_ZERO)
    elif function in ("sqrt", "pow") or function.startswith(("log", "exp")):
        is_special = maximum(*(negate(is_finite(operand)) for operand in operands))
        require(any_of(is_finite(result), is_special), f"the {function} of this number is undefined or overflows")
