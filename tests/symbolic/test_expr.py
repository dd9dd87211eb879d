"""Expressions mean what Python's ints do."""

import copy
import os
import pickle
import random
import subprocess
import sys

import pytest

from tests.symbolic.generate import SYMBOLS, answers, sample
from tilefwk import symbolic as s
from tilefwk.errors import CapacityError
from tilefwk.ir.common import Failure, Require, Signature
from tilefwk.ir.graph import Graph, Region
from tilefwk.ir.text import parse_text


def cases(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        yield sample(rng, rng.randint(2, 5), rng.sample(SYMBOLS, rng.randint(1, 4))), rng


def test_values_bounds_and_factors(seed=0, count=2500):
    for case, rng in cases(seed, count):
        low, high = s.bounds(case.expr)
        factors = [factor for factor in (2, 3, 4, 16, 64) if s.divides(factor, case.expr)]
        for at, answer in answers(case, rng):
            assert s.evaluate(case.expr, at) == answer, (case.expr, at)
            assert low <= answer <= high, (case.expr, at)
            assert not any(answer % factor for factor in factors), (case.expr, at)


def test_substitution_in_two_steps(seed=1, count=1000):
    for case, rng in cases(seed, count):
        for at, answer in answers(case, rng, 3):
            partial = s.substitute(case.expr, {symbol: at[symbol.name] for symbol in rng.sample(SYMBOLS, 3)})
            assert s.evaluate(partial, at) == answer, (case.expr, at)
            assert s.substitute(partial, {symbol: at[symbol.name] for symbol in SYMBOLS}) == answer, (case.expr, at)


def test_substitution_of_expressions(seed=2, count=500):
    unbounded = SYMBOLS[0]
    for case, rng in cases(seed, count):
        inner = sample(rng, 2)
        for at, value in answers(inner, rng, 3):
            if (answer := case.at({**at, unbounded.name: value})) is not None:
                assert s.evaluate(s.substitute(case.expr, {unbounded: inner.expr}), at) == answer, (case, inner, at)


def test_split_linear(seed=3, count=500):
    for case, rng in cases(seed, count):
        symbol = rng.choice(SYMBOLS)
        scale, rest = s.split_linear(case.expr, symbol)
        for at, answer in answers(case, rng, 3):
            assert s.evaluate(scale, at) * at[symbol.name] + s.evaluate(rest, at) == answer


def test_text_gives_back_an_equal_expression(seed=4, count=1500):
    guards = tuple(Require(case.expr, Failure.SHAPE, "") for case, _ in cases(seed, count))
    parsed = parse_text(str(Graph(Signature("f", SYMBOLS), Region(guards))))
    for before, after in zip(guards, parsed.body.nodes, strict=True):
        assert before.condition == after.condition


def test_pickles_and_text_are_the_same_in_another_process():
    exprs = [case.expr for case, _ in cases(5, 200)]
    assert copy.deepcopy(exprs) == exprs
    code = (
        "import pickle, sys; from tests.symbolic.test_expr import cases; own = [c.expr for c, _ in cases(5, 200)]; "
        "exprs, text = pickle.load(sys.stdin.buffer); "
        "print(own == exprs, set(own) == set(exprs), repr(own) == text)"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    message = pickle.dumps((exprs, repr(exprs)))
    result = subprocess.run([sys.executable, "-c", code], input=message, env=environment, capture_output=True)
    assert result.stdout.split() == [b"True"] * 3, result.stderr


def test_the_remainders_that_sympy_gets_wrong():
    x = s.Symbol("x")
    assert s.evaluate((8 * (x % 4)) % 64, {"x": 2}) == 16
    assert s.evaluate((2 * (x % 3)) % 3, {"x": 2}) == 1
    powers = [1 << n for n in range(1, 7)]
    for k, m, q in ((k, m, q) for k in powers for m in powers for q in powers):
        assert all(s.evaluate((k * (x % m)) % q, {"x": n}) == (k * (n % m)) % q for n in range(-3, 70))


def test_floors_are_kept():
    a, b, x = s.Symbol("a", 1), s.Symbol("b", 1), s.Symbol("x")
    assert s.substitute(((2 * a + 2) * b + 5) // 6, {a: 1, b: 1}) == 1
    assert s.evaluate(x // 49, {"x": 49}) == 1
    assert [s.evaluate(expr, {"x": -7}) for expr in (x // 3, x % 3, s.ceil_div(-x, -3))] == [-3, 2, -2]


def test_the_normal_form_does_not_depend_on_the_route():
    a, b, n = s.Symbol("a", 0), s.Symbol("b", 0), s.Symbol("n", 0)
    assert (a + b) * (a - b) == a * a - b * b
    assert s.minimum(a + 128, n) - a == s.minimum(n - a, 128)
    assert s.equal(a, b + 1) == s.equal(b, a - 1)
    assert a - a == 0 and isinstance(a - a, int)


def test_a_float_is_never_taken_for_an_int():
    x = s.Symbol("x")
    for combine in (lambda: x + 1.5, lambda: x * 2.5, lambda: x // 2.5, lambda: s.minimum(x, 0.5)):
        with pytest.raises(TypeError):
            combine()


def test_runaway_growth_is_refused():
    x = n = s.Symbol("n")
    with pytest.raises(CapacityError, match="limit"):
        for step in range(100):
            x = s.select(s.less(x, n * step + 1), x + 1, x * 2)


def test_arithmetic_loads_no_more_of_sympy():
    code = (
        "import sys; from tilefwk.symbolic import *; before = set(sys.modules); x, n = Symbol('x'), Symbol('n', 1); "
        "Facts().assume(less(x, n)).simplify(minimum(x + 1, n) * x * x // 3 - x); print(set(sys.modules) - before)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
