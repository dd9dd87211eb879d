"""Whether an expression rises or falls with one of its symbols. If so, a loop's ends are its worst trips."""

from __future__ import annotations

from collections.abc import Iterable

from tilefwk.symbolic import nodes
from tilefwk.symbolic.expr import Expr, Formula, Symbol, operands, split_linear, symbols_in, terms_of
from tilefwk.symbolic.facts import Facts
from tilefwk.symbolic.parts import factors_of


def trend(expr: Expr, index: Symbol, known: Facts) -> int | None:
    """1 if `expr` never falls as `index` rises, -1 if it never rises, 0 if it is constant; None if that is unknown."""
    if not isinstance(expr, Formula) or index not in symbols_in(expr):
        return 0
    if expr == index:
        return 1
    if isinstance(expr.node, nodes.NonNegative | nodes.Min | nodes.Max):
        return _common(trend(part, index, known) for part in operands(expr))
    if isinstance(expr.node, nodes.FloorDiv):
        dividend, divisor = operands(expr)
        is_steady = index not in symbols_in(divisor) and known.at_most(0, divisor)
        return trend(dividend, index, known) if is_steady else None
    if isinstance(expr.node, nodes.Inert):
        return None
    return _common(_term_trend(coefficient, term, index, known) for coefficient, term in terms_of(expr))


def _term_trend(coefficient: int, term: Expr, index: Symbol, known: Facts) -> int | None:
    """A product follows its one factor that depends on `index`, if the sign of the others is known."""
    moving = [atom for atom in factors_of(term) if isinstance(atom, Formula) and index in symbols_in(atom)]
    if len(moving) != 1:
        return None if moving else 0
    if (own := trend(moving[0], index, known)) is None:
        return None
    scale = coefficient * split_linear(term, moving[0])[0]
    if known.at_most(0, scale):
        return own
    return -own if known.at_most(scale, 0) else None


def _common(trends: Iterable[int | None]) -> int | None:
    moving = set(trends) - {0}
    return None if len(moving) > 1 else next(iter(moving), 0)
