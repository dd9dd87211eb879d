"""Strength reduction: a division of a loop's index by a run-time number becomes a pair of counters.

    for i in range(start, stop, step):          q, r = divmod(start, n);  dq, dr = divmod(step, n)
        use(i // n, i % n)               =>     for i in range(start, stop, step):
                                                    use(q, r)
                                                    q += dq;  r += dr
                                                    if r >= n:  q += 1;  r -= n

A quotient rises steadily too, but for its carry, so it can be divided in its turn: that makes an odometer. A division
by a constant is left alone, since the C++ compiler makes it a shift or a multiplication.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilefwk.frozen import frozen
from tilefwk.ir.tile import Assign, Body, For, If, Statement, map_bodies, variables_of, walk
from tilefwk.ir.tile.expressions import formulas_in, map_formulas
from tilefwk.names import Names
from tilefwk.symbolic import (
    Expr,
    Symbol,
    as_division,
    bounds,
    divides_by_a_variable,
    less_equal,
    map_operands,
    maximum,
    may_divide_by_zero,
    parts_of,
    split_linear,
    symbols_in,
)


@frozen
class _Induction:
    """A value that is `first` on the first trip, and rises by `rate` after each."""

    first: Expr
    rate: Expr
    on_carry: list[Statement] | None = None  # What runs after the trips on which it rises by one more.


@frozen
class _DivMod:
    quotient: Symbol
    remainder: Symbol
    divisor: Expr
    rise: _Induction  # Of the quotient.


def count_divisions(body: Body, names: Names) -> Body:
    statements: list[Statement] = []
    for statement in body:
        if isinstance(statement, For) and _may_gain(statement):
            *setup, statement = _LoopCounters(statement, names).rewritten()
            statements += setup
        statements.append(map_bodies(statement, lambda inner: count_divisions(inner, names)))
    return tuple(statements)


def _may_gain(loop: For) -> bool:
    formulas = (formula for statement in walk(loop.body) for formula in formulas_in(statement))
    repeats = bounds(loop.stop)[1] - bounds(loop.start)[0] > bounds(loop.step)[0]
    return repeats and any(divides_by_a_variable(each) and loop.index in symbols_in(each) for each in formulas)


class _LoopCounters:
    def __init__(self, loop: For, names: Names) -> None:
        self.loop, self.names = loop, names
        self.varying = set(variables_of((loop,)))
        self.counters: dict[tuple[Expr, Expr], _DivMod] = {}
        self.setup: list[Statement] = []
        self.updates: list[Statement] = []

    def rewritten(self) -> Body:
        """The statements that start the counters, then the loop."""

        def block(body: Body) -> Body:
            return tuple(map_bodies(self._counted_in(statement), block) for statement in body)

        body = block(self.loop.body) if self._is_invariant(self.loop.step) else self.loop.body
        carries = (
            If(less_equal(each.divisor, each.remainder), tuple(each.rise.on_carry or ()), (), self.loop.location)
            for each in self.counters.values()
        )
        return (*self.setup, replace(self.loop, body=(*body, *self.updates, *carries)))

    def _is_invariant(self, expr: Expr) -> bool:
        """And so safe to compute ahead of the loop."""
        return isinstance(expr, int) or (self.varying.isdisjoint(symbols_in(expr)) and not may_divide_by_zero(expr))

    def _counted_in(self, statement: Statement) -> Statement:
        if not any(map(divides_by_a_variable, formulas_in(statement))):
            return statement
        return map_formulas(statement, lambda formula, _: self._counted(formula))

    def _counted(self, expr: Expr) -> Expr:
        if isinstance(expr, int) or not divides_by_a_variable(expr) or self.loop.index not in symbols_in(expr):
            return expr
        if (division := as_division(expr)) and bounds(division.divisor) == (0, 1):  # It is 1, wherever this runs.
            return 0 if division.is_remainder else self._counted(division.dividend)
        if division and (counter := self._counter(division.dividend, division.divisor)):
            return counter.remainder if division.is_remainder else counter.quotient
        return map_operands(expr, self._counted)

    def _induction(self, expr: Expr) -> _Induction | None:
        if isinstance(expr, int) or expr == self.loop.index:
            return None if isinstance(expr, int) else _Induction(self.loop.start, self.loop.step)
        if division := as_division(expr):
            counter = None if division.is_remainder else self._counter(division.dividend, division.divisor)
            return counter.rise if counter else None
        varying = [part for part in parts_of(expr) if not self._is_invariant(part)]
        if len(varying) != 1:
            return None
        scale, rest = split_linear(expr, varying[0])
        inner = self._induction(varying[0]) if scale == 1 and self._is_invariant(rest) else None
        return replace(inner, first=inner.first + rest) if inner else None

    def _counter(self, dividend: Expr, divisor: Expr) -> _DivMod | None:
        if (dividend, divisor) not in self.counters:
            if not self._is_invariant(divisor) or bounds(divisor)[0] < 0 or not (rise := self._induction(dividend)):
                return None
            # If the divisor is 0, no trip divides by it, but the counters start all the same.
            self.counters[dividend, divisor] = self._start(rise, maximum(1, divisor), bounds(dividend)[0] >= 0)
        return self.counters[dividend, divisor]

    def _start(self, dividend: _Induction, divisor: Expr, is_natural: bool) -> _DivMod:
        stem = self.loop.index.name
        quotient, remainder = self._divmod(dividend.first, divisor, f"{stem}_div", f"{stem}_mod", is_natural)
        # One subtraction brings the remainder back in range, as long as it rises by no more than the divisor.
        steps: tuple[Expr, Expr] = 0, dividend.rate
        if bounds(dividend.rate)[1] + (dividend.on_carry is not None) > bounds(divisor)[0]:
            steps = self._divmod(dividend.rate, divisor, f"{quotient.name}_step", f"{remainder.name}_step", True)
        self.updates += [
            self._add(counter, step) for counter, step in zip((quotient, remainder), steps, strict=True) if step != 0
        ]
        if dividend.on_carry is not None:
            dividend.on_carry.append(self._add(remainder, 1))
        on_carry: list[Statement] = [self._add(remainder, -divisor), self._add(quotient, 1)]
        return _DivMod(quotient, remainder, divisor, _Induction(quotient, steps[0], on_carry))

    def _divmod(self, dividend: Expr, divisor: Expr, div: str, mod: str, is_natural: bool) -> tuple[Symbol, Symbol]:
        """Two new variables, set ahead of the loop."""
        quotient = Symbol(self.names.fresh(div), 0 if is_natural else -math.inf)
        remainder = Symbol(self.names.fresh(mod), 0)
        where = self.loop.location
        self.setup += Assign(quotient, dividend // divisor, where), Assign(remainder, dividend % divisor, where)
        return quotient, remainder

    def _add(self, counter: Symbol, amount: Expr) -> Assign:
        return Assign(counter, counter + amount, self.loop.location)
