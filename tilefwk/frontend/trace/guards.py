"""Conditions that must hold: raised at once if false, dropped if proved, and otherwise checked at run time.

A guard in a loop moves in front of it where that is exact, so that the host checks it once and the body stays plain:

    for b in loop(n):                   require n <= 0 or n - 1 < B
        require b < B           ->      for b in loop(n):
        out[b] = ...                        out[b] = ...
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.frontend.location import here
from tilefwk.frontend.trace.recorder import Scope, Trace, current
from tilefwk.ir.common import Failure, Require
from tilefwk.ir.graph import Variable
from tilefwk.symbolic import (
    Expr,
    Facts,
    Formula,
    all_of,
    any_of,
    bounds,
    divides_by_a_variable,
    less,
    negate,
    substitute,
    symbols_in,
    trend,
    truth,
)

_NO_FACTS = Facts()


def facts() -> Facts:
    trace = current()
    return trace.scope.facts if trace else _NO_FACTS


def proves(condition: Expr) -> bool:
    return bool(condition) if isinstance(condition, int) else facts().proves(condition)


def simplify(expr: Expr) -> Expr:
    return expr if isinstance(expr, int) else facts().simplify(expr)


def shortened(expr: Expr) -> Expr:
    return trace.shortened(expr) if not isinstance(expr, int) and (trace := current()) else expr


def simplified_within_bounds(expr: Expr) -> Expr:
    """Passes size tiles and buffers by a limit even if the guards imply it, so one that they would lose gets a name.

    A name hides its expression from proofs. So it is kept for a quotient of two variables, about which nothing more
    could be proved, and for a limit that `upper_bound` could not find again.
    """
    simpler, trace = simplify(expr), current()
    if trace and isinstance(simpler, Formula) and bounds(simpler)[1] > (limit := bounds(expr)[1]):
        found = None if divides_by_a_variable(simpler) else facts().upper_bound(simpler, ())
        if (found is None or bounds(found)[1] > limit) and trace.is_visible(expr):
            return trace.named(expr)
    return shortened(simpler)


def require(condition: Expr, message: str, *values: Expr, failure: Failure = Failure.SHAPE) -> bool:
    """Insist on `condition`. Each `{}` in the message stands for the next of `values`.

    Returns whether what follows may rely on it. It may not if the check falls to a kernel, which runs on after failing.
    """
    if proves(condition):
        return True
    trace = current()
    guard = Require(truth(condition), failure, message, values, here(trace.entry if trace else None))
    if isinstance(condition, int):
        raise guard.error(list(values))  # type: ignore[arg-type]
    if trace is None:
        return True
    trace.use(condition, *values)
    place = _outside_loops(trace, guard)
    if place is None or not trace.from_data.isdisjoint(symbols_in(condition)):
        if not any(condition in scope.guarded for scope in trace.scopes):
            trace.scope.guarded.add(condition)
            trace.scope.nodes.append(guard)
        return False
    scope, guard = place
    if guard.condition not in scope.guarded and not scope.facts.proves(guard.condition):
        scope.guarded.add(guard.condition)
        scope.nodes.append(guard)
    trace.scope.facts = trace.scope.facts.assume(condition)
    return True


def require_if_used(trace: Trace, variable: Variable, condition: Expr, message: str) -> None:
    """A guard that is dropped with `variable`, which is about to be defined. Nothing may rely on it."""
    if not proves(condition):
        trace.use(condition)
        guard = Require(truth(condition), Failure.SHAPE, message, (), here(trace.entry))
        scope, guard = _outside_loops(trace, guard) or (trace.scope, guard)
        if not scope.facts.proves(guard.condition):
            scope.nodes.append(guard)
            trace.lazy_guards[id(guard)] = variable


def _outside_loops(trace: Trace, guard: Require) -> tuple[Scope, Require] | None:
    """The region around the outermost open loop, and a guard there that fails just when some trip would."""
    depth = next((depth for depth, scope in enumerate(trace.scopes) if scope.span), None)
    if depth is None:
        return trace.scope, guard
    reached: Expr = 1
    condition, values = guard.condition, guard.values
    for scope in reversed(trace.scopes[depth:]):
        if span := scope.span:
            slope = trend(condition, span.index, scope.facts)
            if slope is None or span.index in symbols_in(reached):
                return None
            if slope < 0 and span.begins is not None:  # The loop may end before its last trip.
                return None
            worst = {span.index: span.last if slope < 0 else span.start}
            condition, values = substitute(condition, worst), tuple(substitute(value, worst) for value in values)
            reached = all_of(less(span.start, span.stop), 1 if span.begins is None else span.begins, reached)
        else:
            reached = all_of(scope.condition, reached)
    if any(trace.homes[symbol] not in trace.scopes[:depth] for symbol in symbols_in(reached, condition, *values)):
        return None
    return trace.scopes[depth - 1], replace(guard, condition=any_of(negate(reached), condition), values=values)
