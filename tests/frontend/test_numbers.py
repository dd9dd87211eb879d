"""Arithmetic on sizes and on `int` and `float` arguments gives exactly what Python gives, or raises where it does."""

import linecache
import math

import numpy as np
import pytest

import tilefwk as tw
from tests.frontend.harness import F32, Vector, check, compiled_ways, numbers
from tests.passes.support import verified

INTS = (-(2**40), -7, -1, 0, 1, 2, 5, 10, 25, 50, 62, 8192, 2**29, 2_000_000_000, 2**49 + 1)
FLOATS = (0.3, -2.5, 0.125, 0.0, 1e-50, 1e300, math.inf, math.nan)
EXPRESSIONS = """
    math.ceil(n * 0.3); int(n * 1.5); int(n / -3); round(n / 10); round(n * 0.1); math.floor(7.5 / n); round(n, -1)
    math.ceil(math.log2(n)); int(math.log(n, 2)); int(math.log10(n)); int(math.sqrt(n)); int(n ** 0.5)
    1 << n; 3 << n % 60; n >> 3; -(2**62) >> n; 3 ** n; n ** (n % 3); n & 12; n & -8; n & (n - 1); n | 6; n ^ (n >> 1)
    n * 6364136223846793005; n << 40; n ** 3; pow(n, 5, 7); pow(3, n % 20, -5)
    n.bit_length(); 1 << (n - 1).bit_length(); math.gcd(n, 20); math.lcm(n, 6); math.isqrt(n); divmod(n, 7)[1]
    len(range(n)); len(range(3, n, 4)); len(range(n, 0, -3)); range(2, n, 3)[-1]; 7 in range(1, n, 3)
    int(np.ceil(np.log2(abs(n) + 1))); int(np.floor(n * 0.7)); np.prod([n, 3]); np.clip(n, 2, 9); np.int64(2) * n
    np.abs(n); np.maximum(n, 3); int(np.round(n / 4)); np.int32(3) < n; int(np.sqrt(abs(n)) * 10)
    math.ceil(n * s); int(s * 10); round(s); n < s; n * 0.1 == 0.5; s != s; int(n // s); int(n % s * 1000)
    int(round(s, 2) * 1000); math.isfinite(s * s); min(s, 1) < 2; max(1, s) < 2; (n * s).is_integer(); 1 / s > 0
    int((s if n > 1 else 0.1) * n); int(math.exp(s)); int(2.0 ** (n % 70))
"""
EACH = [each.strip() for line in EXPRESSIONS.strip().splitlines() for each in line.split(";")]


def define(body):
    source, space = f"def kernel(n: int, s: float):\n    {body}\n", {"math": math, "np": np, "tw": tw}
    name = f"<{body}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), space)
    return space["kernel"]


def pythons(expression, n, s):
    """None where Python raises, or its answer is not an int of 64 bits."""
    if expression in ("1 << n", "3 ** n") and not 0 <= n < 100:
        return None
    try:
        answer = int(eval(expression))
    except (ArithmeticError, ValueError, TypeError, IndexError):
        return None
    return answer if abs(answer) < 2**63 else None


def points(expression):
    uses_s = "s" in compile(expression, "", "eval").co_names
    return [(n, s) for n in INTS[:: 3 if uses_s else 1] for s in (FLOATS if uses_s else [0.0])]


@pytest.mark.parametrize("expression", EACH)
def test_pythons_answer_or_an_error(expression):
    program = tw.jit(define(f"return {expression}"), backend="eager").compile()
    for n, s in points(expression):
        if (expected := pythons(expression, n, s)) is not None:
            assert program(n, s) == expected, (n, s)
        elif expression != "n ** (n % 3)":  # Products are not checked for overflow.
            with pytest.raises((tw.ShapeError, tw.CapacityError, tw.BoundsError)):
                program(n, s)


@pytest.mark.toolchain
def test_the_same_in_cpp():
    branches = (f"if which == {k}: out = {each}" for k, each in enumerate(EACH))
    kernel = define("\n    ".join(["which, n, out = n % 128, n // 128, 0", *branches, "return out"]))
    program = tw.jit(kernel, backend="pto-cpu").compile()
    for k, expression in enumerate(EACH):
        for n, s in points(expression):
            if (expected := pythons(expression, n, s)) is not None:
                assert program(n * 128 + k, s) == expected, (expression, n, s)


def fraction(x: Vector, n: int, s: float):
    return x[: math.ceil(len(x) * 0.3)] * round(s, 2), x[: int(len(x) * s)] * float(np.log2(len(x)))


def shifts_in_a_loop(x: Vector, n: int, s: float):
    for i in range(n):
        x[i] += (1 << i) + (i ^ 5) + (i < len(x) * s) + int(i * 0.5)


def doubles_in_a_loop(x: Vector, n: int, s: float):
    weight = 1.0
    for i in range(n):
        weight *= 0.1
        x[i] = int(i * 0.1 * 30) + math.ceil(weight * 1000) + (weight if i > 1 else s) // 0.01


def long_chains(x: Vector, n: int, s: float):
    t = x[0].item()
    for k in range(150):
        s, n = s * 0.999, (n * n + k) % 11 + n // 2
        t = t * 0.5 + t * 0.25 if k < 30 else t
    return x[:n].sum() * s + t


@compiled_ways
@pytest.mark.parametrize("function", [fraction, shifts_in_a_loop, doubles_in_a_loop, long_chains])
def test_in_kernels(function, way):
    check(function, way, (numbers(50), 5, 0.3), (numbers(8), 0, 0.123))


def test_the_host_passes_doubles_to_a_loop_on_the_cores():
    program = verified(tw.jit(shifts_in_a_loop))
    (kernel,) = program.tiles.kernels
    assert "double_" not in repr(kernel)
    assert "double s;" in program.source
    assert tw.parse(str(program.tiles)).signature == tw.parse(str(program.graph)).signature == program.signature


def test_a_handler_never_hides_a_division_by_zero():
    def kernel(x: tw.Tensor[F32, 2], n: int):
        try:
            scale = 1 / n + 1 / x[0].item()
        except ZeroDivisionError:
            scale = 0.0
        return x * scale

    program = tw.jit(kernel, backend="eager").compile()
    np.testing.assert_array_equal(program(np.float32([2, 4]), 2), [2, 4])
    for first, n in [(2, 0), (0, 2)]:
        with pytest.raises(tw.ShapeError, match="division by zero"):
            program(np.float32([first, 4]), n)


@pytest.mark.parametrize("number", [2**53 + 1, 2**53 + 3, -(2**63) + 1])
def test_an_int_that_no_double_holds_is_compared_exactly(number):
    def kernel(x: tw.Tensor[F32, 2], s: float):
        relations = s < number, s <= number, s > number, s >= number, s == number, s != number
        return x + sum(holds * 2**bit for bit, holds in enumerate(relations))

    x, compiled = np.zeros(2, np.float32), tw.jit(kernel)
    for s in (float(number), *(math.nextafter(number, way) for way in (-math.inf, math.inf)), math.nan):
        np.testing.assert_array_equal(compiled(x, s), kernel(x, s))
