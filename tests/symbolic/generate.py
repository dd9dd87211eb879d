"""Random integer expressions, each paired with the same computation on Python's ints."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from tilefwk import symbolic as s

SYMBOLS = (
    s.Symbol("a"),
    s.Symbol("b", -9, 9),
    s.Symbol("m", 0),
    s.Symbol("n", 1),
    s.Symbol("k", 16, 256, 16),
    s.Symbol("d", -math.inf, -1),
    s.Symbol("e", 0, 3),
)
CONSTANTS = (0, 1, 1, 2, 2, 3, 4, 7, 8, 16, 64, -1, -2, -5)

# Each way to combine expressions: its arity, our constructor, and its meaning on thunks (some do not evaluate all).
COMPARISONS = (
    (2, s.less, lambda a, b: a() < b()),
    (2, s.less_equal, lambda a, b: a() <= b()),
    (2, s.equal, lambda a, b: a() == b()),
    (2, s.not_equal, lambda a, b: a() != b()),
)
LOGIC = (
    (1, s.negate, lambda a: not a()),
    (2, s.all_of, lambda a, b: bool(a() and b())),
    (2, s.any_of, lambda a, b: bool(a() or b())),
    (3, s.select, lambda c, a, b: a() if c() else b()),
)
ARITHMETIC = (
    *[(2, operator.add, lambda a, b: a() + b()), (2, operator.sub, lambda a, b: a() - b())] * 2,
    (1, operator.neg, lambda a: -a()),
    (2, operator.mul, lambda a, b: a() * b()),
    (2, operator.floordiv, lambda a, b: a() // b()),
    (2, operator.mod, lambda a, b: a() % b()),
    (2, s.ceil_div, lambda a, b: -(-a() // b())),
    (2, s.minimum, lambda a, b: min(a(), b())),
    (2, s.maximum, lambda a, b: max(a(), b())),
)


class Sample(NamedTuple):
    expr: s.Expr
    meaning: Callable[[dict[str, int]], int]

    def at(self, point):
        """Python's answer, or None where Python divides by zero."""
        try:
            return int(self.meaning(point))
        except ZeroDivisionError:
            return None


def sample(rng, depth, symbols=SYMBOLS, constants=CONSTANTS, root=None):
    if root is None and (depth == 0 or rng.random() < 0.15):
        leaf = rng.choice(symbols if rng.random() < 0.6 else constants)
        return Sample(leaf, lambda point: leaf if isinstance(leaf, int) else point[leaf.name])
    while True:
        arity, build, meaning = rng.choice(root or ARITHMETIC * 3 + COMPARISONS + LOGIC)
        parts = [sample(rng, depth - 1, symbols, constants) for _ in range(arity)]
        try:
            expr = build(*(part.expr for part in parts))
        except ZeroDivisionError:
            continue
        return Sample(expr, lambda at, f=meaning, parts=parts: f(*(lambda p=p: int(p.meaning(at)) for p in parts)))


def point(rng, reach=None):
    """A value for each symbol, within its range and often at its edge."""
    values = {}
    for symbol in SYMBOLS:
        span = reach or rng.choice((2, 6, 40))
        low, high = (bound // symbol.multiple_of if math.isfinite(bound) else bound for bound in s.bounds(symbol))
        values[symbol.name] = rng.randint(max(low, -span), min(high, span)) * symbol.multiple_of
    return values


def answers(case, rng, count=12):
    """Points at which Python gives an answer, with the answer."""
    points = (point(rng) for _ in range(count))
    return [(at, answer) for at in points if (answer := case.at(at)) is not None]
