"""What a rewritten function's expressions call: `and`, `or`, `not`, comparisons, and guards."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tilefwk.errors import CapacityError, TraceError
from tilefwk.frontend.control.branches import Fork
from tilefwk.frontend.control.identity import RunTimeText, identical
from tilefwk.frontend.control.loops import ENDLESS, Range
from tilefwk.frontend.control.snapshot import Snapshot
from tilefwk.frontend.control.statements import check_unchanged, decide
from tilefwk.frontend.methods import PROVIDED
from tilefwk.frontend.trace.guards import require
from tilefwk.frontend.trace.recorder import Trace, current
from tilefwk.frontend.values.scalar import (
    QUOTE,
    RunTimeNumber,
    SymbolicScalar,
    from_expr,
    resolved,
    scalar_kind,
)
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frontend.values.variables import Unbound
from tilefwk.ir.common import Failure
from tilefwk.symbolic import Expr

Thunk: TypeAlias = Callable[[], Any]

_FAILURES = {IndexError: Failure.BOUNDS, CapacityError: Failure.CAPACITY}


def is_symbolic(value: object) -> bool:
    """Whether only the run can tell the number that `value` is."""
    if isinstance(value, Tensor):
        return value.storage is not None and value.storage.cell is not None
    return isinstance(resolved(value), RunTimeNumber)


def number_of(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else resolved(value)


def choose(condition: object, then: Thunk, otherwise: Thunk) -> Any:
    """`then() if condition else otherwise()`."""
    test, trace = decide(condition), current()
    if isinstance(test, bool) or trace is None:
        return then() if test else otherwise()
    fork, snapshot, values = Fork(trace, test.expr), Snapshot({"then": then, "otherwise": otherwise}), []
    for side, thunk in zip(fork.sides, (then, otherwise), strict=True):
        with trace.inside(side):
            try:
                values.append(thunk())
            except Exception:  # Only some runs would raise it, so no handler may take it for all.
                trace.is_broken = True
                raise
    check_unchanged(snapshot, "condition", fork.location)
    result = fork.merge(values[0], values[1], "choice")
    if isinstance(result, Unbound):
        raise TraceError(f"this expression cannot be compiled: {result.reason}")
    fork.close()
    fork.copies.watch(trace, {})
    return result


def both(first: Any, second: Thunk) -> Any:
    return choose(first, second, lambda: False if _is_condition(first) else first)


def either(first: Any, second: Thunk) -> Any:
    return choose(first, lambda: True if _is_condition(first) else first, second)


def _is_condition(value: object) -> bool:
    return isinstance(value, SymbolicScalar) and value.is_bool


def negated(value: object) -> Any:
    return invert(decide(value))


def invert(value: Any) -> Any:
    """`~`, which negates a condition whether it is known or not. Python's own gives -2 for True."""
    return not value if isinstance(value, bool) else ~value


def _contains(item: Any, container: Any) -> Any:
    if isinstance(container, Tensor):
        return decide(PROVIDED["any"](container == item))
    if isinstance(container, Range) or (isinstance(container, range) and is_symbolic(item)):
        start, step = from_expr(container.start), from_expr(container.step)
        count = from_expr(container.trips) if isinstance(container, Range) else len(container)
        position, rest = divmod(number_of(item) - start, step)
        return (rest == 0) & (position >= 0) & (position < count)
    if isinstance(item, RunTimeText) or isinstance(container, RunTimeText):
        RunTimeText.refuse(item if isinstance(item, RunTimeText) else container)
    is_plain = isinstance(container, tuple | list | set | frozenset | dict)
    if is_plain and (is_symbolic(item) or (scalar_kind(item) and any(map(is_symbolic, container)))):
        return any_true(item == entry for entry in container)
    return item in container


_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Is": identical,
    "IsNot": lambda a, b: negated(identical(a, b)),
    "In": _contains,
    "NotIn": lambda item, container: negated(_contains(item, container)),
}


def compare(left: Any, relation: str, right: Any, *rest: Any) -> Any:
    """A chain of comparisons. `rest` has relations and thunks in turn."""
    if rest and isinstance(right, RunTimeText):
        right.refuse()
    result = _RELATIONS[relation](left, right)
    return both(result, lambda: compare(right, rest[0], rest[1](), *rest[2:])) if rest else result


def _guard(condition: Expr, trace: Trace, error: Thunk) -> None:
    """Require `condition`, with the message of an error in which run-time ints show as their values."""
    quoted: list[Expr] = []
    trace.quoted = quoted
    try:
        raised = error()
        pieces = (str(raised) or "the kernel raised an error").replace("{}", "{ }").split(QUOTE)
    finally:
        trace.quoted = None
    failure = next((kind for error_type, kind in _FAILURES.items() if isinstance(raised, error_type)), Failure.SHAPE)
    require(condition, "{}".join(pieces[::2]), *(quoted[int(number)] for number in pieces[1::2]), failure=failure)


def holds(condition: object, message: Thunk) -> Any:
    """The test of an `assert`. One that only the run can decide becomes a guard."""
    test = decide(condition)
    if isinstance(test, SymbolicScalar) and (trace := current()):
        _guard(test.expr, trace, message)
        return True
    return test


def rejects(condition: object, error: Thunk) -> Any:
    """The test of an `if` that only raises."""
    return negated(holds(negated(condition), error))


def any_true(values: Iterable[Any]) -> Any:
    return negated(all_true(map(negated, values)))


def all_true(values: Iterable[Any]) -> Any:
    result: Any = True
    for value in values:
        result = result & decide(value)
        if result is False:
            break
    return result


def trips_while(condition: Any) -> Iterable[Any]:
    """The next trip of a `while` that is known to make it, or else all that remain."""
    return (None,) if condition is True else ENDLESS


def is_sequence(value: Any, length: int) -> bool:
    """Whether a sequence pattern of this length fits."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray) and len(value) == length
