"""What a run-time value may not answer as though it were a constant: `is`, its type, and its text."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tilefwk.errors import TraceError
from tilefwk.frontend.control.snapshot import Snapshot
from tilefwk.frontend.location import is_authored
from tilefwk.frontend.trace.recorder import current
from tilefwk.frontend.values.scalar import RunTimeNumber, resolved, scalar_kind, type_of
from tilefwk.frontend.values.tensor import Tensor

_WHICH_OBJECT = (
    "which object this is depends on the run, so `is` and id() cannot be compiled here; "
    "compare numbers with ==, or keep a flag or an index that says which it is"
)


def _is_chosen(value: object) -> bool:
    """Whether `value` stands for one of several objects, as only the run can tell."""
    if isinstance(value, Tensor):
        cell = value.storage and value.storage.cell
        return bool(cell and (cell.sources or cell.reference))
    return (trace := current()) is not None and id(value) in trace.chosen


def _is_one_of_type(a: object, b: object) -> bool:
    return type(a) is type(b) and (_is_chosen(a) or _is_chosen(b))


def identical(first: Any, second: Any) -> Any:
    a, b = resolved(first), resolved(second)
    if first is second or a is b:
        return True
    if (isinstance(a, RunTimeNumber) or isinstance(b, RunTimeNumber)) and scalar_kind(a) and scalar_kind(b):
        kinds = {_type(a), _type(b)}
        if kinds != {bool} and len(kinds) == 1:
            raise TraceError(_WHICH_OBJECT)
        return kinds == {bool} and a == b
    if _is_one_of_type(a, b):
        raise TraceError(_WHICH_OBJECT)
    return False


def _id(value: object) -> int:
    if isinstance(value, RunTimeNumber) or _is_chosen(value):
        raise TraceError(_WHICH_OBJECT)
    return id(value)


def _type(*arguments: Any, **options: Any) -> Any:
    if len(arguments) != 1 or not isinstance(value := arguments[0], RunTimeNumber):
        return type(*arguments, **options)
    return type_of(value)


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, kinds) or not isinstance(value, RunTimeNumber):
        return isinstance(value, kinds)
    examples = (False, 0, 0.0) if scalar_kind(value) is float else (False, 0)
    answers = {isinstance(example, kinds) for example in examples}
    return answers.pop() if len(answers) == 1 else isinstance(_type(value)(), kinds)


def subject(value: Any) -> Any:
    """The subject of a `match` statement whose patterns would ask a number for its identity or its class."""
    if current() and Snapshot({"the subject": value}, every=True).has_run_time_scalars:
        raise TraceError("these patterns cannot be compiled for a run-time number; write an if statement")
    return value


class RunTimeText(str):
    """Text made from a run-time scalar. It has the scalar's name where its value would be, so it can only be shown."""

    __slots__ = ()

    def __str__(self) -> str:
        if trace := current():
            trace.texts += 1
        return str.__str__(self)

    def __repr__(self) -> str:
        return repr(str(self))

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __add__(self, other: str) -> str:
        return RunTimeText(str(self) + other)

    def __radd__(self, other: str) -> str:
        return RunTimeText(other + str(self))

    def refuse(self, *_: object) -> Any:
        raise TraceError(
            f"the text {str(self)!r} is made from a number that is known only at run time, so it can be printed but "
            "not used; choose with an if statement, or index a tw.stack of the tensors"
        )

    __int__ = __float__ = refuse


def _for_libraries_only(method: Callable[..., Any]) -> Callable[..., Any]:
    """`logging` and its kin take text apart in order to show it."""

    def checked(self: RunTimeText, *arguments: Any, **options: Any) -> Any:
        caller = sys._getframe(1).f_globals
        if current() and (is_authored(caller) or caller.get("__package__") == __package__):
            self.refuse()
        return method(self, *arguments, **options)

    return checked


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "hash", "len", "iter", "contains", "getitem"):
    setattr(RunTimeText, f"__{_name}__", _for_libraries_only(getattr(str, f"__{_name}__")))


def texts() -> int:
    trace = current()
    return trace.texts if trace else 0


def text(before: int, result: Any) -> Any:
    """The result of some formatting, which began when `texts()` was `before`."""
    return RunTimeText(result) if texts() != before and type(result) is str else result


def formatting(function: Callable[..., Any]) -> Callable[..., Any]:
    """`str`, `repr`, `format` or a method of a string."""

    def call(*arguments: Any, **options: Any) -> Any:
        given: Iterable[Any] = arguments
        if function.__name__ == "join":  # Its iterable is read twice.
            arguments = tuple(map(list, arguments))
            given = arguments[0]
        parts = [*given, getattr(function, "__self__", None)]
        made = next((part for part in parts if isinstance(part, RunTimeText)), None)
        before = texts() if made is None else -1  # No count equals that, so what is made of such text is one too.
        result = text(before, function(*arguments, **options))
        return result if made is None or isinstance(result, str) else made.refuse()

    return call


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    isinstance: _isinstance,
    type: _type,
    id: _id,
    operator.is_: identical,
    operator.is_not: lambda a, b: identical(a, b) ^ True,
    **{function: formatting(function) for function in (str, repr, ascii, format)},
}
