"""The sympy nodes that expressions are made of, and the interval each can take.

sympy supplies sums and products. Its own floor, Mod, Min and Max are slow to build and wrong on tiling arithmetic
(in 1.14, `(8*(x % 4)) % 64` at 2 gives 32), so those are inert nodes of ours that sympy never looks into.

Sums and products are built with their terms already collected and in order. Left to do that itself, sympy imports its
tensor algebra (70 ms) and asks each term about infinities and signs, which is most of the cost of a compile.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import sympy

from tilefwk.symbolic.intrinsics import INTRINSICS, NAMES

Node: TypeAlias = Any  # A sympy expression, always expanded into a sum of products of the atoms below.
Interval: TypeAlias = tuple[float, float]  # Exact ints, or infinities.

CACHE_SIZE = 1 << 16
_HUGE = 1 << 160  # Bounds stop here: an int too large for a float cannot be added to an infinity.


class Variable(sympy.AtomicExpr):
    """A named integer. Its declared range is part of its identity."""

    __slots__ = ("high", "low", "multiple_of", "name")
    is_commutative = True
    is_number = False
    name: str
    low: float
    high: float
    multiple_of: int

    def __new__(cls, name: str, low: float, high: float, multiple_of: int) -> Node:
        self = sympy.AtomicExpr.__new__(cls)
        self.name, self.low, self.high, self.multiple_of = name, low, high, multiple_of
        return self

    def _hashable_content(self) -> tuple[str, float, float, int]:
        return self.name, self.low, self.high, self.multiple_of


class Inert(sympy.Expr):
    __slots__ = ()
    is_commutative = True
    is_number = False


class FloorDiv(Inert):
    """Python's `//`."""


class Mod(Inert):
    """Python's `%`."""


class Min(Inert):
    """The least of two or more."""


class Max(Inert):
    """The greatest of two or more."""


class Select(Inert):
    """`b if a else c`; only the chosen side is evaluated."""


class IntrinsicCall(Inert):
    """The first argument is the function's place in the table."""

    @property
    def function(self) -> str:
        return NAMES[int(self.args[0])]


class Condition(Inert):
    """An atom that is 0 or 1."""


class NonNegative(Condition):
    """`a >= 0`: every ordering comparison takes this form."""


class Zero(Condition):
    """`a == 0`."""


class NonZero(Condition):
    """`a != 0`."""


class All(Condition):
    """Python's `and` of conditions."""


class Any_(Condition):
    """Python's `or` of conditions."""


@lru_cache(CACHE_SIZE)
def integer(value: int) -> Node:
    return sympy.Integer(value)


ONE = integer(1)
_KINDS = (FloorDiv, Mod, Min, Max, Select, NonNegative, Zero, NonZero, All, Any_, sympy.Mul, sympy.Add, IntrinsicCall)


@lru_cache(CACHE_SIZE)
def build(kind: Any, *arguments: Node) -> Node:
    """A node, as given. Equal nodes are mostly one object, which makes comparing them quick."""
    is_arithmetic = kind is sympy.Add or kind is sympy.Mul
    return kind._from_args(arguments, is_commutative=True) if is_arithmetic else kind(*arguments)


@lru_cache(CACHE_SIZE)
def order(node: Node) -> tuple[Any, ...]:
    """A sort key that is the same in every process: numbers, symbols by name, then the rest."""
    if node.is_Integer:
        return 0, int(node)
    if isinstance(node, Variable):
        return 1, *node._hashable_content()
    return 2 + _KINDS.index(type(node)), *map(order, node.args)


@lru_cache(CACHE_SIZE)
def terms(node: Node) -> Mapping[Node, int]:
    """The coefficient of each product in a sum. The constant is the coefficient of ONE."""
    if node.is_Add:
        return {monomial: coefficient for term in node.args for monomial, coefficient in terms(term).items()}
    if node.is_Integer:
        return {ONE: int(node)} if int(node) else {}
    if node.is_Mul and node.args[0].is_Integer:
        return {from_factors(node.args[1:]): int(node.args[0])}
    return {node: 1}


def factors(monomial: Node) -> tuple[Node, ...]:
    """The atoms of a product that has no coefficient. A power is its atom, repeated."""
    return monomial.args if monomial.is_Mul else () if monomial is ONE else (monomial,)


def from_factors(atoms: Iterable[Node]) -> Node:
    return build(sympy.Mul, *sorted(atoms, key=order))


def from_terms(coefficients: Mapping[Node, int]) -> Node:
    return build(sympy.Add, *(_scaled(m, coefficients[m]) for m in sorted(coefficients, key=order) if coefficients[m]))


def _scaled(monomial: Node, coefficient: int) -> Node:
    return monomial if coefficient == 1 else build(sympy.Mul, integer(coefficient), *factors(monomial))


def add(a: Node, b: Node, scale: int = 1) -> Node:
    """`a + scale * b`."""
    total = dict(terms(a))
    for monomial, coefficient in terms(b).items():
        total[monomial] = total.get(monomial, 0) + scale * coefficient
    return from_terms(total)


def multiply(a: Node, b: Node) -> Node:
    total: Counter[Node] = Counter()
    for left, x in terms(a).items():
        for right, y in terms(b).items():
            total[from_factors((*factors(left), *factors(right)))] += x * y
    return from_terms(total)


@lru_cache(CACHE_SIZE)
def variables(node: Node) -> frozenset[Node]:
    if isinstance(node, Variable):
        return frozenset([node])
    return frozenset().union(*map(variables, node.args))


@lru_cache(CACHE_SIZE)
def measure(node: Node) -> tuple[int, int]:
    """How many parts a node has when written out, and how deeply they nest."""
    parts = [measure(part) for part in node.args]
    return 1 + sum(size for size, _ in parts), max((depth + 1 for _, depth in parts), default=0)


@lru_cache(CACHE_SIZE)
def interval(node: Node) -> Interval:
    """The least and greatest value, from the declared ranges alone."""
    if isinstance(node, Variable):
        return node.low, node.high
    if isinstance(node, Condition):
        return 0, 1
    if isinstance(node, Inert):
        return _atom_interval(node)
    if node.is_Integer:
        return _limited(int(node), int(node))
    first, *rest = map(interval, node.args)
    for part in rest:
        first = _limited(first[0] + part[0], first[1] + part[1]) if node.is_Add else _times(first, part)
    return first


def _limited(low: float, high: float) -> Interval:
    return -math.inf if low < -_HUGE else min(low, _HUGE), math.inf if high > _HUGE else max(high, -_HUGE)


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return _limited(min(corners), max(corners))


def _atom_interval(node: Node) -> Interval:
    if isinstance(node, IntrinsicCall):
        return _limited(*INTRINSICS[node.function].interval(*map(interval, node.args[1:])))
    lows, highs = zip(*map(interval, node.args), strict=True)
    if isinstance(node, Min):
        return min(lows), min(highs)
    if isinstance(node, Max):
        return max(lows), max(highs)
    if isinstance(node, Select):
        return min(lows[1:]), max(highs[1:])
    (low, divisor_low), (high, divisor_high) = lows, highs
    if isinstance(node, Mod):
        if divisor_low >= 0:
            return 0, max(0, min(divisor_high - 1, high if low >= 0 else math.inf))
        return divisor_low + 1, max(0, divisor_high - 1)
    if divisor_low < 0:
        return -max(-low, high), max(-low, high)
    corners = [_floor_quotient(x, y) for x in (low, high) for y in (max(divisor_low, 1), max(divisor_high, 1))]
    return min(corners), max(corners)


def _floor_quotient(x: float, positive: float) -> float:
    if math.isinf(x):
        return x
    return (-1 if x < 0 else 0) if math.isinf(positive) else x // positive
