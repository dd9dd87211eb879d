"""What a rewritten function's expressions call: `and`, `or`, `not`, comparisons, and the built-ins that need help."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from tilefwk.errors import CapacityError, TraceError
from tilefwk.frontend.control.branches import Fork
from tilefwk.frontend.control.loops import loop
from tilefwk.frontend.control.snapshot import Snapshot
from tilefwk.frontend.control.statements import check_unchanged, decide
from tilefwk.frontend.methods import PROVIDED
from tilefwk.frontend.trace.guards import require
from tilefwk.frontend.trace.recorder import Trace, current
from tilefwk.frontend.values import scalar
from tilefwk.frontend.values.scalar import QUOTE, SymbolicFloat, SymbolicScalar, resolved, scalar_kind
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frontend.values.variables import Unbound
from tilefwk.ir.common import Failure
from tilefwk.symbolic import Expr

Thunk: TypeAlias = Callable[[], Any]

_FAILURES = {IndexError: Failure.BOUNDS, CapacityError: Failure.CAPACITY}


def _is_symbolic(value: object) -> bool:
    """Whether only the run can tell the number that `value` is."""
    if isinstance(value, Tensor):
        return value.storage is not None and value.storage.cell is not None
    return isinstance(resolved(value), SymbolicScalar | SymbolicFloat)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else resolved(value)


def choose(condition: object, then: Thunk, otherwise: Thunk) -> Any:
    """`then() if condition else otherwise()`."""
    test, trace = decide(condition), current()
    if isinstance(test, bool) or trace is None:
        return then() if test else otherwise()
    fork, snapshot, values = Fork.on(trace, test.expr), Snapshot({"then": then, "otherwise": otherwise}), []
    for side, thunk in zip(fork.sides, (then, otherwise), strict=True):
        with trace.inside(side):
            values.append(thunk())
    check_unchanged(snapshot, "condition", fork.location)
    result = fork.merge(values[0], values[1], "choice")
    if isinstance(result, Unbound):
        raise TraceError(f"this expression cannot be compiled: {result.reason}")
    fork.close()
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
    if isinstance(container, range) and _is_symbolic(item):
        offset = _number(item) - container.start
        position = offset // container.step
        return (offset % container.step == 0) & (position >= 0) & (position < len(container))
    is_plain = isinstance(container, tuple | list | set | frozenset | dict)
    if is_plain and (_is_symbolic(item) or (scalar_kind(item) and any(map(_is_symbolic, container)))):
        return _any(item == entry for entry in container)
    return item in container


_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": _contains,
    "NotIn": lambda item, container: negated(_contains(item, container)),
}


def compare(left: Any, relation: str, right: Any, *rest: Any) -> Any:
    """A chain of comparisons. `rest` has relations and thunks in turn."""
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


def _any(values: Iterable[Any]) -> Any:
    return negated(_all(map(negated, values)))


def _all(values: Iterable[Any]) -> Any:
    result: Any = True
    for value in values:
        result = result & decide(value)
        if result is False:
            break
    return result


def _extreme(builtin: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*arguments: Any, **options: Any) -> Any:
        if options or not arguments:
            return builtin(*arguments, **options)
        values = list(arguments[0]) if len(arguments) == 1 else arguments
        return symbolic(*map(_number, values)) if any(map(_is_symbolic, values)) else builtin(values)

    return extreme


def _lifted(builtin: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def lifted(*arguments: Any, **options: Any) -> Any:
        if any(map(_is_symbolic, arguments)):
            return symbolic(*map(_number, arguments), **options)
        return builtin(*arguments, **options)

    return lifted


def _on_scalars(ufunc: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    """A NumPy function of run-time scalars. Tensors have their own way into NumPy's."""
    lifted = _lifted(ufunc, symbolic)
    return lambda *values, **options: (lifted if all(map(scalar_kind, values)) else ufunc)(*values, **options)


def _float_function(name: str) -> Callable[..., Any]:
    return lambda *values: SymbolicFloat(name, *values)


def _log(value: Any, base: Any = None) -> Any:
    return SymbolicFloat("log", value) / (1 if base is None else SUBSTITUTES[math.log](base))


def _isinstance(value: Any, kinds: Any) -> bool:
    kind = scalar_kind(value) if isinstance(value, SymbolicScalar | SymbolicFloat) else None
    return isinstance(value, kinds) or (kind is not None and isinstance(kind(), kinds))


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    min: _extreme(min, scalar.minimum),
    max: _extreme(max, scalar.maximum),
    any: _any,
    all: _all,
    isinstance: _isinstance,
    len: lambda value: value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value),
    range: _lifted(range, loop),
    bool: _lifted(bool, decide),
    int: _lifted(int, lambda value: math.trunc(value) + 0),
    float: _lifted(float, _float_function("float")),
    math.sqrt: _lifted(math.sqrt, _float_function("sqrt")),
    math.exp: _lifted(math.exp, _float_function("exp")),
    math.pow: _lifted(math.pow, _float_function("pow")),
    math.log: _lifted(math.log, _log),
    math.log2: _lifted(math.log2, lambda value: _log(value, 2)),
    np.float32: _on_scalars(np.float32, _float_function("float")),
    np.minimum: _on_scalars(np.minimum, scalar.minimum),
    np.maximum: _on_scalars(np.maximum, scalar.maximum),
    **{ufunc: _on_scalars(ufunc, _float_function(ufunc.__name__)) for ufunc in (np.sqrt, np.exp, np.log)},
}
