"""Proofs about expressions, from what enclosing loops, branches and guards establish."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import lru_cache

from tilefwk.frozen import frozen
from tilefwk.symbolic import nodes
from tilefwk.symbolic.expr import (
    Expr,
    Formula,
    Symbol,
    bounds,
    known_factor,
    map_operands,
    maximum,
    minimum,
    negate,
    operands,
    product,
    split_linear,
    symbols_in,
    terms_of,
    truth,
    wrap,
)
from tilefwk.symbolic.nodes import CACHE_SIZE
from tilefwk.symbolic.parts import factors_of, may_divide_by_zero

# A proof is a search; this many steps settle tiling arithmetic and keep a failed search short.
_PROOF_STEPS = 4
_MAX_FACTS = 24


def divides(divisor: int, expr: Expr) -> bool:
    """Whether `expr` is provably a multiple of `divisor`."""
    return known_factor(expr) % divisor == 0


@frozen
class Facts:
    """Expressions known not to be negative. Sound, not complete: False means only "not proved"."""

    known: tuple[Formula, ...] = ()

    def assume(self, *conditions: Expr) -> Facts:
        slacks = [slack for condition in conditions for slack in _slacks(truth(condition))]
        new = [slack for slack in slacks if isinstance(slack, Formula) and bounds(slack)[0] < 0]
        return Facts(tuple(dict.fromkeys([*self.known, *new]))[-_MAX_FACTS:]) if new else self

    def proves(self, condition: Expr) -> bool:
        condition = truth(condition)
        if isinstance(condition, int):
            return bool(condition)
        if isinstance(condition.node, nodes.All | nodes.Any_):
            return (all if isinstance(condition.node, nodes.All) else any)(map(self.proves, operands(condition)))
        (gap,) = operands(condition)
        if isinstance(condition.node, nodes.NonZero):
            return self.at_most(1, gap) or self.at_most(gap, -1)
        return self.at_most(0, gap) and (isinstance(condition.node, nodes.NonNegative) or self.at_most(gap, 0))

    def at_most(self, a: Expr, b: Expr) -> bool:
        return bounds(a)[1] <= bounds(b)[0] or _nonnegative(b - a, self.known, _PROOF_STEPS)

    def simplify(self, expr: Expr) -> Expr:
        """`expr` without the choices that these facts decide."""
        return expr if isinstance(expr, int | Symbol) else _simplify(self, expr)

    def upper_bound(self, expr: Expr, over: Collection[Symbol]) -> Expr | None:
        """An expression in the symbols `over` that `expr` never exceeds, if one can be found."""
        return self._bound(expr, frozenset(over), 1, _PROOF_STEPS)

    def _bound(self, expr: Expr, over: frozenset[Symbol], side: int, steps: int) -> Expr | None:
        """A bound from above if `side` is 1, from below if it is -1."""
        if isinstance(expr, int) or symbols_in(expr) <= over:
            return expr
        found = [bound for bound in self._candidate_bounds(expr, over, side, steps) if bound is not None]
        if not math.isinf(static := bounds(expr)[side > 0]):
            found.append(int(static))
        return (minimum if side > 0 else maximum)(*found) if found else None

    def _candidate_bounds(self, expr: Formula, over: frozenset[Symbol], side: int, steps: int) -> Iterator[Expr | None]:
        def bound(part: Expr) -> Expr | None:
            return self._bound(part, over, side, steps)

        if isinstance(expr, Symbol):
            for fact in self.known if steps else ():
                coefficient, rest = split_linear(fact, expr)
                if coefficient == -side and expr not in symbols_in(rest):
                    yield self._bound(side * rest, over, side, steps - 1)
        elif isinstance(expr.node, nodes.Min if side > 0 else nodes.Max):
            yield from map(bound, operands(expr))
        elif isinstance(expr.node, nodes.Min | nodes.Max | nodes.Select):
            parts = _complete([bound(part) for part in _choices(expr)])
            # The bound evaluates both sides of a choice, without the condition that may guard a division in one.
            if parts and not (isinstance(expr.node, nodes.Select) and any(map(may_divide_by_zero, parts))):
                yield (maximum if side > 0 else minimum)(*parts)
        elif isinstance(expr.node, nodes.FloorDiv):
            dividend, divisor = operands(expr)
            if symbols_in(divisor) <= over and bounds(divisor)[0] > 0 and (limit := bound(dividend)) is not None:
                yield limit // divisor
        elif isinstance(expr.node, nodes.Mod):
            divisor = operands(expr)[1]
            if side > 0 and bounds(divisor)[0] >= 0 and (limit := bound(divisor)) is not None:
                yield limit - 1
        elif not isinstance(expr.node, nodes.Inert):
            yield self._bound_of_sum(expr, over, side, steps)

    def _bound_of_sum(self, expr: Formula, over: frozenset[Symbol], side: int, steps: int) -> Expr | None:
        """Term by term. A product is bounded by its factors' bounds only if no factor is negative."""
        total: Expr = 0
        for coefficient, term in terms_of(expr):
            atoms, towards = factors_of(term), side if coefficient > 0 else -side
            parts = _complete([self._bound(atom, over, towards, steps) for atom in atoms])
            if parts is None or (len(atoms) > 1 and not all(self.at_most(0, atom) for atom in atoms)):
                return None
            if len(atoms) > 1:
                parts = [maximum(0, part) for part in parts]
            total = total + coefficient * product(parts)
        return total


def _complete(parts: list[Expr | None]) -> list[Expr] | None:
    found = [part for part in parts if part is not None]
    return found if len(found) == len(parts) else None


def _choices(atom: Formula) -> list[Expr]:
    """The values that a minimum, a maximum or a select is one of."""
    return operands(atom)[1:] if isinstance(atom.node, nodes.Select) else operands(atom)


def _slacks(condition: Expr) -> Iterator[Expr]:
    """Expressions that are not negative where `condition` holds."""
    if isinstance(condition, int):
        return
    arguments = operands(condition)
    if isinstance(condition.node, nodes.All):
        for argument in arguments:
            yield from _slacks(argument)
    elif isinstance(condition.node, nodes.NonNegative):
        yield from _split_slack(arguments[0])
    elif isinstance(condition.node, nodes.Zero):
        yield from (arguments[0], -arguments[0])
    elif isinstance(condition.node, nodes.NonZero) and bounds(arguments[0])[0] == 0:
        yield arguments[0] - 1


def _split_slack(slack: Expr) -> Iterator[Expr]:
    """min(a, b) >= c says both a >= c and b >= c."""
    for coefficient, atom in terms_of(slack):
        if isinstance(atom, Formula) and isinstance(atom.node, nodes.Min if coefficient > 0 else nodes.Max):
            for argument in operands(atom):
                yield from _split_slack(_replace_term(slack, atom, coefficient * argument))
            return
    yield slack


def _replace_term(expr: Expr, monomial: Expr, replacement: Expr) -> Expr:
    return sum((c * other for c, other in terms_of(expr) if other != monomial), replacement)


@lru_cache(CACHE_SIZE)
def _nonnegative(expr: Expr, known: tuple[Formula, ...], steps: int) -> bool:
    low, high = bounds(expr)
    if low >= 0 or high < 0 or steps == 0 or isinstance(expr, int):
        return low >= 0
    return expr in known or any(
        all(_nonnegative(goal, known, steps - 1) for goal in goals) for goals in _sufficient_goals(expr, known)
    )


def _sufficient_goals(expr: Formula, known: tuple[Formula, ...]) -> Iterator[list[Expr]]:
    """Lists of expressions such that `expr` is not negative if none in a list is."""
    for coefficient, monomial in terms_of(expr):
        if isinstance(monomial, int):
            continue
        for atom in map(wrap, dict.fromkeys(nodes.factors(monomial.node))):
            assert isinstance(atom, Formula)
            scale, rest = split_linear(expr, atom)
            low, high = bounds(scale)
            if low >= 0 or high <= 0:
                yield from _eliminate(atom, scale, rest, known, from_below=low >= 0)
        if len(nodes.factors(monomial.node)) > 1:
            for fact in known:
                if (coefficient, monomial) in terms_of(fact):
                    yield [expr - fact]


def _eliminate(
    atom: Formula, scale: Expr, rest: Expr, known: tuple[Formula, ...], from_below: bool
) -> Iterator[list[Expr]]:
    """Goals for `scale * atom + rest >= 0`, with `atom` replaced by a bound on the side that could hurt."""
    arguments = operands(atom)
    if isinstance(atom.node, nodes.Select | (nodes.Min if from_below else nodes.Max)):
        yield [scale * argument + rest for argument in _choices(atom)]
    elif isinstance(atom.node, nodes.Min | nodes.Max):
        yield from ([scale * argument + rest] for argument in arguments)
    elif isinstance(atom.node, nodes.FloorDiv) and bounds(arguments[1])[0] >= 0:
        dividend, divisor = arguments
        exact = isinstance(divisor, int) and divides(divisor, dividend)
        scaled = dividend - divisor + 1 if from_below and not exact else dividend
        # Multiplied through by d, since n - d + 1 <= d * (n // d) <= n. A multiple of d above -d is not negative.
        yield [scale * scaled + rest * divisor + divisor - 1]
    elif isinstance(atom.node, nodes.Mod) and bounds(arguments[1])[0] >= 0 and not from_below:
        yield [scale * (arguments[1] - 1) + rest]
    for fact in known:
        weight, others = split_linear(fact, atom)
        if isinstance(weight, int) and weight != 0 and (weight > 0) == from_below:
            # Integers round in our favour: w * x >= 1 - w already means x >= 0.
            yield [abs(weight) * rest + (-scale if from_below else scale) * others + abs(weight) - 1]
    if not isinstance(scale, int) and not math.isinf(limit := bounds(atom)[not from_below]):
        yield [scale * int(limit) + rest]


@lru_cache(CACHE_SIZE)
def _simplify(facts: Facts, formula: Formula) -> Expr:
    expr = map_operands(formula, facts.simplify)
    if isinstance(expr, int):
        return expr
    if isinstance(expr.node, nodes.Condition):
        return 1 if facts.proves(expr) else 0 if facts.proves(negate(expr)) else expr
    if isinstance(expr.node, nodes.Min | nodes.Max):
        is_min = isinstance(expr.node, nodes.Min)
        kept = operands(expr)
        # A constant bound is dropped last: it is what gives a tile its static size.
        for loser in sorted(kept, key=lambda argument: isinstance(argument, int)):
            rivals = [other for other in kept if other != loser]
            if any(facts.at_most(*((other, loser) if is_min else (loser, other))) for other in rivals):
                kept = rivals
        return (minimum if is_min else maximum)(*kept)
    return expr
