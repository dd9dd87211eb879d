"""Integer expressions in a normal form.

An `Expr` is an int or a `Formula`. Whatever folds to a constant comes back as an int, so static shapes never touch
sympy. `==` compares structure; `equal`, `less` and their kin build conditions, which are expressions worth 0 or 1.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

from tilefwk.errors import CapacityError
from tilefwk.symbolic import nodes
from tilefwk.symbolic.intrinsics import INTRINSICS, NAMES
from tilefwk.symbolic.nodes import CACHE_SIZE, ONE, Interval, Node

# Limits on one expression as written out. Sharing lets a few steps build one too large to ever print or evaluate.
MAX_SIZE = 10_000
MAX_DEPTH = 100


class Formula:
    """An expression that is not a constant."""

    __slots__ = ("_hash", "node")

    def __init__(self, node: Node) -> None:
        self.node = node
        self._hash = hash(node)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Formula) and self._hash == other._hash and self.node == other.node)

    def __reduce__(self) -> tuple[Callable[..., Expr], tuple[Any, ...]]:
        return _rebuilt, (type(self.node), *operands(self))  # sympy's own pickling would reorder the terms.

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known at compile time")

    def __repr__(self) -> str:
        from tilefwk.symbolic.printers import to_python  # The printers are built on this module.

        return to_python(self)

    def __add__(self, other: Expr) -> Expr:
        return self if other == 0 else _add(self, other, 1)

    def __mul__(self, other: Expr) -> Expr:
        return self if other == 1 else 0 if other == 0 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return _multiply(self, -1)

    def __sub__(self, other: Expr) -> Expr:
        return self if other == 0 else _add(self, other, -1)

    def __rsub__(self, other: Expr) -> Expr:
        return _add(other, self, -1)

    def __floordiv__(self, other: Expr) -> Expr:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Expr) -> Expr:
        return _floor_divide(other, self)

    def __mod__(self, other: Expr) -> Expr:
        return _modulo(self, other)

    def __rmod__(self, other: Expr) -> Expr:
        return _modulo(other, self)


class Symbol(Formula):
    """A named integer in [low, high]. Two symbols are equal if name, range and multiple are."""

    __slots__ = ()

    def __init__(self, name: str, low: float = -math.inf, high: float = math.inf, multiple_of: int = 1) -> None:
        super().__init__(_variable(name, low, high, multiple_of))

    def __reduce__(self) -> tuple[Callable[..., Expr], tuple[Any, ...]]:
        return Symbol, (self.name, self.node.low, self.node.high, self.multiple_of)

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def multiple_of(self) -> int:
        return int(self.node.multiple_of)


Expr: TypeAlias = int | Formula

_variable = lru_cache(CACHE_SIZE)(nodes.Variable)


@lru_cache(CACHE_SIZE)
def wrap(node: Node) -> Expr:
    if node.is_Integer:
        return int(node)
    if isinstance(node, nodes.Variable):
        return Symbol(node.name, node.low, node.high, node.multiple_of)
    _check_limits(*nodes.measure(node))
    return Formula(node)


def _check_limits(size: int, depth: int = 0) -> None:
    if size > MAX_SIZE or depth > MAX_DEPTH:
        raise CapacityError(
            f"an integer expression grew past the limit of {MAX_SIZE} parts, nested {MAX_DEPTH} deep; "
            "simplify it, or build it up in a tw.loop"
        )


def _rebuilt(kind: type, *arguments: Expr) -> Expr:
    return wrap(nodes.build(kind, *map(unwrap, arguments)))


def unwrap(expr: Expr) -> Node:
    return expr.node if isinstance(expr, Formula) else nodes.integer(operator.index(expr))


def operands(expr: Formula) -> list[Expr]:
    """The arguments of an atom."""
    return [wrap(argument) for argument in expr.node.args]


def _is(expr: Expr, kind: type | tuple[type, ...]) -> bool:
    return isinstance(expr, Formula) and isinstance(expr.node, kind)


def _atom(kind: type, *arguments: Expr) -> Expr:
    node = nodes.build(kind, *map(unwrap, arguments))
    low, high = nodes.interval(node)
    return int(low) if low == high else wrap(node)


def bounds(expr: Expr) -> Interval:
    """The least and greatest value, which may be infinite."""
    return nodes.interval(expr.node) if isinstance(expr, Formula) else (expr, expr)


def static_upper(expr: Expr) -> int | None:
    high = bounds(expr)[1]
    return None if math.isinf(high) else int(high)


def symbols_in(*exprs: Expr) -> frozenset[Symbol]:
    return frozenset().union(*[_symbols_in(expr) for expr in exprs if isinstance(expr, Formula)])


@lru_cache(CACHE_SIZE)
def _symbols_in(formula: Formula) -> frozenset[Symbol]:
    return frozenset(symbol for symbol in map(wrap, nodes.variables(formula.node)) if isinstance(symbol, Symbol))


@lru_cache(CACHE_SIZE)
def terms_of(expr: Expr) -> tuple[tuple[int, Expr], ...]:
    """The (coefficient, product) pairs that `expr` is the sum of. The constant's product is 1."""
    return tuple((coefficient, wrap(monomial)) for monomial, coefficient in nodes.terms(unwrap(expr)).items())


@lru_cache(CACHE_SIZE)
def split_linear(expr: Expr, atom: Formula) -> tuple[Expr, Expr]:
    """`(a, b)` such that `expr == a * atom + b`, where no term of `b` has `atom` as a factor."""
    quotient, rest = _divide_terms(unwrap(expr), 1, (atom.node,))
    return _normalised(quotient), _normalised(rest)


def _divide_terms(node: Node, scale: int, atoms: tuple[Node, ...]) -> tuple[Node, Node]:
    """Split a sum into its multiples of `scale * product(atoms)`, divided by that, and the other terms."""
    quotient, rest = {}, {}
    for monomial, coefficient in nodes.terms(node).items():
        left = list(nodes.factors(monomial))
        if coefficient % scale == 0 and all(left.count(atom) >= atoms.count(atom) for atom in atoms):
            for atom in atoms:
                left.remove(atom)
            quotient[nodes.from_factors(left)] = coefficient // scale
        else:
            rest[monomial] = coefficient
    return nodes.from_terms(quotient), nodes.from_terms(rest)


@lru_cache(CACHE_SIZE, typed=True)
def _add(a: Expr, b: Expr, scale: int) -> Expr:
    return _normalised(nodes.add(unwrap(a), unwrap(b), scale))


def _normalised(total: Node) -> Expr:
    """A sum in normal form. Every sum is built through here, so that the form does not depend on the route."""
    coefficients = nodes.terms(total)
    for atom, sign in coefficients.items():
        # min(s + 128, n) - s becomes min(128, n - s), whose interval shows that it fits a tile.
        if isinstance(atom, nodes.Min | nodes.Max) and abs(sign) == 1 and _cancels(atom, sign, coefficients):
            rest = nodes.add(total, atom, -sign)
            choose = minimum if isinstance(atom, nodes.Min) == (sign > 0) else maximum
            return choose(*(_normalised(nodes.add(rest, argument, sign)) for argument in atom.args))
    return wrap(total)


def _cancels(atom: Node, sign: int, coefficients: Mapping[Node, int]) -> bool:
    return any(
        monomial is not ONE and coefficients.get(monomial) == -sign * coefficient
        for argument in atom.args
        for monomial, coefficient in nodes.terms(argument).items()
    )


@lru_cache(CACHE_SIZE, typed=True)
def _multiply(a: Expr, b: Expr) -> Expr:
    left, right = unwrap(a), unwrap(b)
    _check_limits(len(nodes.terms(left)) * len(nodes.terms(right)))
    return _normalised(nodes.multiply(left, right))


def product(exprs: Iterable[Expr]) -> Expr:
    result: Expr = 1
    for expr in exprs:
        result = result * expr
    return result


@lru_cache(CACHE_SIZE)
def known_factor(expr: Expr) -> int:
    """An int that always divides `expr`; 0 for 0."""
    if isinstance(expr, int):
        return abs(expr)
    if isinstance(expr, Symbol):
        return expr.multiple_of
    if isinstance(expr.node, nodes.Min | nodes.Max | nodes.Mod):
        return math.gcd(*map(known_factor, operands(expr)))
    if isinstance(expr.node, nodes.Inert):
        return 1
    terms = nodes.terms(expr.node).items()
    return math.gcd(*(scale * math.prod(map(known_factor, map(wrap, nodes.factors(term)))) for term, scale in terms))


def _take_multiples(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """`(q, r)` such that `a == q * b + r`, with the evident multiples of `b` in `q`."""
    if a == b:
        return 1, 0
    divisor = nodes.terms(unwrap(b))
    if len(divisor) != 1:
        return 0, a
    ((monomial, scale),) = divisor.items()
    quotient, rest = _divide_terms(unwrap(a), scale, nodes.factors(monomial))
    return _normalised(quotient), _normalised(rest)


def _is_remainder(a: Expr, b: Expr) -> bool:
    return a == 0 or (bounds(a)[0] >= 0 and bounds(a)[1] < bounds(b)[0])


@lru_cache(CACHE_SIZE)
def _floor_divide(a: Expr, b: Expr) -> Expr:
    if b == 0:
        raise ZeroDivisionError(f"{a} // 0")
    quotient, rest = _take_multiples(a, b)
    if _is_remainder(rest, b):
        return quotient
    if isinstance(rest, int) and isinstance(b, int):
        return quotient + rest // b
    if isinstance(b, int) and b > 0 and isinstance(rest, Formula) and isinstance(rest.node, nodes.FloorDiv):
        inner, first = operands(rest)
        if isinstance(first, int) and first > 0:
            return quotient + inner // (first * b)
    return quotient + _atom(nodes.FloorDiv, rest, b)


@lru_cache(CACHE_SIZE)
def _modulo(a: Expr, b: Expr) -> Expr:
    if b == 0:
        raise ZeroDivisionError(f"{a} % 0")
    _, rest = _take_multiples(a, b)
    if _is_remainder(rest, b):
        return rest
    if isinstance(b, int) and isinstance(rest, int):
        return rest % b
    if isinstance(b, int) and known_factor(rest) % b == 0:
        return 0
    return _atom(nodes.Mod, rest, b)


def ceil_div(a: Expr, b: Expr) -> Expr:
    return (a + b - 1) // b if bounds(b)[0] >= 0 else -(-a // b)


def align_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def minimum(*exprs: Expr) -> Expr:
    return _extreme(nodes.Min, exprs) if _any_formula(exprs) else min(exprs)  # type: ignore[type-var]


def maximum(*exprs: Expr) -> Expr:
    return _extreme(nodes.Max, exprs) if _any_formula(exprs) else max(exprs)  # type: ignore[type-var]


def _any_formula(exprs: tuple[Expr, ...]) -> bool:
    return set(map(type, exprs)) != {int}


def _flatten(kind: type, exprs: Iterable[Expr]) -> list[Expr]:
    parts = (operands(expr) if isinstance(expr, Formula) and _is(expr, kind) else [expr] for expr in exprs)
    return list(dict.fromkeys(expr for part in parts for expr in part))


@lru_cache(CACHE_SIZE)
def _extreme(kind: type, exprs: tuple[Expr, ...]) -> Expr:
    def beats(a: Expr, b: Expr) -> bool:
        low, high = (a, b) if kind is nodes.Min else (b, a)
        if bounds(low)[1] <= bounds(high)[0]:
            return True
        if isinstance(low, int) or isinstance(high, int) or symbols_in(low).isdisjoint(symbols_in(high)):
            return False
        return nodes.interval(nodes.add(high.node, low.node, -1))[0] >= 0

    candidates = _flatten(kind, exprs)
    _check_limits(len(candidates) ** 2)
    kept: list[Expr] = []
    for expr in sorted(candidates, key=lambda expr: nodes.order(unwrap(expr))):
        if not any(beats(other, expr) for other in kept):
            kept = [*(other for other in kept if not beats(expr, other)), expr]
    return kept[0] if len(kept) == 1 else _atom(kind, *kept)


def less_equal(a: Expr, b: Expr) -> Expr:
    slack = b - a
    low, high = bounds(slack)
    return 1 if low >= 0 else 0 if high < 0 else _atom(nodes.NonNegative, slack)


def less(a: Expr, b: Expr) -> Expr:
    return less_equal(a + 1, b)


def equal(a: Expr, b: Expr) -> Expr:
    gap = a - b
    low, high = bounds(gap)
    if low > 0 or high < 0:
        return 0
    if low == high:
        return 1
    leading = next(coefficient for coefficient, monomial in terms_of(gap) if monomial != 1)
    return _atom(nodes.Zero, gap if leading > 0 else -gap)


def not_equal(a: Expr, b: Expr) -> Expr:
    return negate(equal(a, b))


def is_condition(expr: Expr) -> bool:
    return _is(expr, nodes.Condition)


def truth(expr: Expr) -> Expr:
    """Python's `bool(expr)`, as 0 or 1."""
    return expr if is_condition(expr) else not_equal(expr, 0)


def negate(expr: Expr) -> Expr:
    """Python's `not expr`."""
    if isinstance(expr, int) or not is_condition(expr):
        return equal(expr, 0)
    arguments = operands(expr)
    if isinstance(expr.node, nodes.NonNegative):
        return less(arguments[0], 0)
    if isinstance(expr.node, nodes.Zero | nodes.NonZero):
        return _atom(nodes.NonZero if isinstance(expr.node, nodes.Zero) else nodes.Zero, *arguments)
    return (any_of if isinstance(expr.node, nodes.All) else all_of)(*map(negate, arguments))


def all_of(*conditions: Expr) -> Expr:
    return _connect(nodes.All, conditions, neutral=1)


def any_of(*conditions: Expr) -> Expr:
    return _connect(nodes.Any_, conditions, neutral=0)


def _connect(kind: type, conditions: Iterable[Expr], neutral: int) -> Expr:
    # The order is kept: an earlier condition may guard a division in a later one.
    kept = [condition for condition in _flatten(kind, map(truth, conditions)) if condition != neutral]
    if 1 - neutral in kept:
        return 1 - neutral
    return neutral if not kept else kept[0] if len(kept) == 1 else _atom(kind, *kept)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    condition = truth(condition)
    if isinstance(condition, int):
        return then if condition else otherwise
    return then if then == otherwise else _atom(nodes.Select, condition, then, otherwise)


def intrinsic(name: str, *arguments: Expr) -> Expr:
    """A call of one of `INTRINSICS`."""
    if all(isinstance(argument, int) for argument in arguments):
        return INTRINSICS[name].meaning(*arguments)
    return _atom(nodes.IntrinsicCall, NAMES.index(name), *arguments)


def size_of(expr: Expr) -> int:
    """How many parts it has when written out."""
    return 1 if isinstance(expr, int) else nodes.measure(expr.node)[0]


_BUILDERS: dict[type, Callable[..., Expr]] = {
    nodes.IntrinsicCall: lambda place, *arguments: intrinsic(NAMES[place], *arguments),
    nodes.FloorDiv: lambda a, b: a // b,
    nodes.Mod: lambda a, b: a % b,
    nodes.Min: minimum,
    nodes.Max: maximum,
    nodes.NonNegative: lambda a: less_equal(0, a),
    nodes.Zero: lambda a: equal(a, 0),
    nodes.NonZero: lambda a: not_equal(a, 0),
    nodes.All: all_of,
    nodes.Any_: any_of,
}


def map_operands(formula: Formula, rewrite: Callable[[Expr], Expr]) -> Expr:
    """`formula` rebuilt from its rewritten parts: an atom's arguments, or the atoms of a sum of products."""
    if isinstance(formula, Symbol):
        return formula
    if isinstance(formula.node, nodes.Select):
        return _map_choice(rewrite, *operands(formula))
    if isinstance(formula.node, nodes.All | nodes.Any_):
        first, *rest = operands(formula)
        rewritten = [rewrite(first)]
        with suppress(ZeroDivisionError):  # Such a condition must never be reached, and so neither are those after it.
            for condition in rest:
                rewritten.append(rewrite(condition))
        return _BUILDERS[type(formula.node)](*rewritten)
    if isinstance(formula.node, nodes.Inert):
        return _BUILDERS[type(formula.node)](*map(rewrite, operands(formula)))
    return sum(
        coefficient * product(rewrite(wrap(atom)) for atom in nodes.factors(monomial))
        for monomial, coefficient in nodes.terms(formula.node).items()
    )


def _map_choice(rewrite: Callable[[Expr], Expr], condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """Only the chosen side is evaluated, so a side that comes to divide by zero is the one not chosen."""
    if isinstance(condition := rewrite(condition), int):
        return rewrite(then if condition else otherwise)
    try:
        then = rewrite(then)
    except ZeroDivisionError:
        return rewrite(otherwise)
    with suppress(ZeroDivisionError):
        return select(condition, then, rewrite(otherwise))
    return then


def substitute(expr: Expr, values: Mapping[Symbol, Expr]) -> Expr:
    if isinstance(expr, int) or not any(symbol in values for symbol in _symbols_in(expr)):
        return expr
    return values[expr] if isinstance(expr, Symbol) else map_operands(expr, lambda part: substitute(part, values))
