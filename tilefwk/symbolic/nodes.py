"""The sympy nodes that expressions are made of, and the interval each can take.

sympy supplies sums and products. Its own floor, Mod, Min and Max are slow to build and wrong on tiling arithmetic
(in 1.14, `(8*(x % 4)) % 64` at 2 gives 32), so those are inert nodes of ours that sympy never looks into.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import sympy

Node: TypeAlias = Any  # A sympy expression, always expanded into a sum of products of the atoms below.
Interval: TypeAlias = tuple[float, float]  # Exact ints, or infinities.

CACHE_SIZE = 1 << 16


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

    __getnewargs__ = _hashable_content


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


def integer(value: int) -> Node:
    return sympy.Integer(value)


def add(nodes: Iterable[Node]) -> Node:
    return sympy.Add(*nodes)


def multiply(a: Node, b: Node) -> Node:
    return sympy.Add(*(x * y for x in sympy.Add.make_args(a) for y in sympy.Add.make_args(b)))


@lru_cache(CACHE_SIZE)
def terms(node: Node) -> dict[Node, int]:
    """The coefficient of each product in a sum. The constant is the coefficient of ONE."""
    pairs = (term.as_coeff_Mul() for term in sympy.Add.make_args(node))
    return {monomial: int(coefficient) for coefficient, monomial in pairs if coefficient}


@lru_cache(CACHE_SIZE)
def factors(monomial: Node) -> tuple[Node, ...]:
    """The atoms of a product, with powers written out."""
    if monomial is ONE:
        return ()
    powers = (factor.args if factor.is_Pow else (factor, 1) for factor in sympy.Mul.make_args(monomial))
    return tuple(base for base, exponent in powers for _ in range(int(exponent)))


def from_factors(atoms: Iterable[Node]) -> Node:
    return sympy.Mul(*atoms)


def from_terms(coefficients: dict[Node, int]) -> Node:
    return sympy.Add(*(monomial * coefficient for monomial, coefficient in coefficients.items()))


ONE = integer(1)


@lru_cache(CACHE_SIZE)
def variables(node: Node) -> frozenset[Node]:
    if isinstance(node, Variable):
        return frozenset([node])
    return frozenset().union(*map(variables, node.args))


@lru_cache(CACHE_SIZE)
def measure(node: Node) -> tuple[int, int]:
    parts = [measure(part) for part in (factors(node) if node.is_Pow else node.args)]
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
    parts = [reduce(_times, map(interval, factors(monomial)), (c, c)) for monomial, c in terms(node).items()]
    return sum(low for low, _ in parts), sum(high for _, high in parts)


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _atom_interval(node: Node) -> Interval:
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
