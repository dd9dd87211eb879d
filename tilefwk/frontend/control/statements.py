"""What a rewritten function's `for`, `if` and `return` statements call.

With a known condition or an ordinary iterable they leave Python to do its work. Otherwise the body runs once, inside
a region of the graph, and the variables that it rebinds are swapped before and after: see `syntax`.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from tilefwk.errors import CapacityError, TraceError, UnsupportedError
from tilefwk.frontend.control.branches import Fork
from tilefwk.frontend.control.carries import Carries
from tilefwk.frontend.control.copies import Copies, visible_to
from tilefwk.frontend.control.jumps import RETURNED
from tilefwk.frontend.control.loops import ENDLESS, Range
from tilefwk.frontend.control.references import LoopReferences
from tilefwk.frontend.control.snapshot import Snapshot
from tilefwk.frontend.location import is_generated
from tilefwk.frontend.trace.guards import proves, simplify
from tilefwk.frontend.trace.recorder import CAUGHT, Trace, current
from tilefwk.frontend.values.scalar import SymbolicFloat, SymbolicScalar, from_condition, scalar_kind
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frontend.values.variables import UNSPECIFIED, Unbound
from tilefwk.nested import children, leaves, rebuild
from tilefwk.symbolic import less_equal, truth

_UNSET = Unbound()
_MAX_UNDECIDED_TRIPS = 256  # Of a loop over an iterator, which may have no end.


class Usage(NamedTuple):
    """What the source of a loop or a branch does with names."""

    rebound: tuple[str, ...]
    augmented: tuple[str, ...]  # Those rebound only by `+=` and its kin, which for a tensor is no rebinding.
    slots: tuple[str, ...]  # Those whose `assign` or `move` is called.
    containers: tuple[str, ...]  # Those that have an item set.
    counters: tuple[str, ...]  # Those that have an item changed by `+=` and its kin.
    mentioned: tuple[str, ...]


def decide(value: object) -> bool | SymbolicScalar:
    """Python's `bool(value)`, which may be known only at run time."""
    if isinstance(value, Tensor):
        value = value.item()
    if isinstance(value, SymbolicFloat):
        value = value != 0
    return from_condition(simplify(truth(value.expr))) if isinstance(value, SymbolicScalar) else bool(value)


def check_unchanged(snapshot: Snapshot, region: str, location: Any) -> None:
    if (name := snapshot.changed()) is not None:
        raise TraceError(
            f"this run-time {region} changes {name}, a Python object from outside it, but is traced only once; keep "
            "the value in a plain local variable, write into slices of a tensor, or use range() with constants",
            location,
        )


def _is_slot(value: object) -> bool:
    return isinstance(value, Tensor) and not (value.storage and value.storage.is_argument)


def _refill(name: str, holder: Any, contents: Any) -> None:
    if isinstance(holder, Tensor):
        holder._rebind(contents.storage if isinstance(contents, Tensor) else None)
    elif isinstance(contents, Unbound):
        raise TraceError(f"an item of {name} cannot be set under run-time control: {contents.reason}")
    elif isinstance(holder, list):
        holder[:] = contents
    else:
        holder.clear()
        holder.update(contents)


class _Returned(BaseException):
    """Leaves one side of a run-time branch at a `return`."""


class TracedCall:
    """One call of a rewritten function."""

    def __init__(self) -> None:
        self.frame: FrameType = sys._getframe(1)
        self.regions: list[_Statement] = []  # Its open run-time loops and branches.
        self.values: dict[str, Any] = {}  # What the variables of the last statement are to be set to.
        self.trace = current()

    def __enter__(self) -> TracedCall:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        del self.frame
        if self.trace is None or error is None:
            return
        if self.regions:
            self.trace.is_broken = True
        if isinstance(error, _Returned):
            raise TraceError(CAUGHT).with_traceback(traceback) from None
        self._note(error)

    def _note(self, error: BaseException) -> None:
        """Eager execution would not raise what only tracing does, so the trace fails even if a handler catches it."""
        assert self.trace
        quoted = re.search(r"variable '(\w+)'", str(error)) if isinstance(error, NameError) else None
        if quoted and (reason := self.trace.unbound.get(quoted[1])):
            name = "the result" if is_generated(quoted[1]) else quoted[1]
            self.trace.refusal = TraceError(f"{name} has no value here: {reason}").with_traceback(error.__traceback__)
            raise self.trace.refusal from None
        if isinstance(error, TraceError | UnsupportedError | CapacityError):
            self.trace.refusal = self.trace.refusal or error

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Around the body of a `try` or a `with`."""
        if self.trace is None:
            yield
            return
        self.trace.handlers += 1
        try:
            yield
        except Exception as error:
            self._note(error)
            raise
        finally:
            self.trace.handlers -= 1

    def loop(
        self,
        items: Iterable[Any],
        index_name: str,
        going: str | None,
        sources: tuple[str, ...],
        *usage: tuple[str, ...],
    ) -> TracedFor:
        return TracedFor(self, Usage(*usage), items, index_name, going, sources)

    def branch(self, condition: object, may_return: bool, *usage: tuple[str, ...]) -> TracedIf:
        return TracedIf(self, Usage(*usage), decide(condition), may_return)

    def returns(self, value: Any) -> Any:
        if self.trace:
            self.trace.last_return = self.trace.location()
        while self.regions:
            region = self.regions[-1]
            if not isinstance(region, TracedIf):
                raise TraceError(CAUGHT)
            region.results[region.side] = region.detached(value)
            if len(region.results) < 2 or not region.is_resumed:
                raise _Returned
            region.leave_side()
            value = region.merge_results()
        return value


class _Statement:
    """One execution of a `for` or an `if`. It `is_symbolic` if it opens a region, and is not left to Python."""

    is_symbolic = False

    def __init__(self, call: TracedCall, usage: Usage) -> None:
        self.call, self.usage = call, usage

    def _begin(self) -> Trace:
        assert self.call.trace
        self.is_symbolic = True
        self.call.regions.append(self)
        found = self.call.frame.f_locals
        # Objects whose contents are rebound carry like variables: a Tensor's storage, a list's or a dict's items.
        holders = {name: found.get(name) for name in self.usage.slots if _is_slot(found.get(name))}
        for name in (*self.usage.containers, *self.usage.counters):
            if type(holder := found.get(name)) not in (list, dict):
                continue
            # `items[0] += 1` rebinds a number, but writes a tensor in place.
            if name in self.usage.containers or any(scalar_kind(leaf) for _, leaf in leaves(holder)):
                holders[name] = holder
        own = {name: holder for name, holder in holders.items() if holder not in self.call.trace.surroundings}
        unique = {id(holder): (name, holder) for name, holder in own.items() if name not in self.usage.rebound}
        self.holders: dict[str, Any] = dict(unique.values())
        return self.call.trace

    def _variables(self) -> dict[str, Any]:
        found = self.call.frame.f_locals
        contents = {
            name: _UNSET if isinstance(holder, Tensor) and holder.is_empty else copy.copy(holder)
            for name, holder in self.holders.items()
        }
        return {name: found.get(name, _UNSET) for name in self.usage.rebound} | contents

    def _set_variables(self, values: dict[str, Any]) -> None:
        assert self.call.trace
        for name, value in values.items():
            if name in self.holders:
                _refill(name, self.holders[name], value)
            elif isinstance(value, Unbound) and value.reason:
                self.call.trace.unbound[name] = value.reason
        self.call.values = {name: value for name, value in values.items() if not isinstance(value, Unbound)}

    def _snapshot(self, names: Iterable[str], overrides: dict[str, Any] | None = None) -> Snapshot:
        frame, names = self.call.frame, list(names)
        found = {**frame.f_locals, **(overrides or {})}
        roots = {name: found[name] for name in names if name in found}
        snapshot = Snapshot(roots, names, self.usage.rebound, self.holders.values())
        snapshot.watch_frame(frame, names)
        return snapshot

    def _watch(self, copies: Copies, values: dict[str, Any]) -> None:
        assert self.call.trace
        copies.watch(self.call.trace, values, self.call.frame, self.holders)

    def _check_innermost(self) -> None:
        innermost = self.call.regions[-1]
        if innermost is not self or (self.call.trace and self.call.trace.is_broken):
            raise TraceError(CAUGHT)


class TracedFor(_Statement):
    def __init__(
        self,
        call: TracedCall,
        usage: Usage,
        items: Iterable[Any],
        index_name: str,
        going: str | None,
        sources: tuple[str, ...],
    ) -> None:
        """`going` is the flag that ends the loop early, if any, and `sources` are the names in its iterable."""
        super().__init__(call, usage)
        self.items, self.going, self.is_while = items, going, items is ENDLESS
        if not isinstance(items, Range) or call.trace is None:
            self.items = self._until_stopped(items, sources) if going else items
            return
        if proves(less_equal(items.trips, 0)):
            self.items = ()
            return
        self.items = self._traced_trips(LoopReferences(self._begin()), items, index_name)

    def _traced_trips(self, references: LoopReferences, trips: Range, index_name: str) -> Iterator[Any]:
        """One trip stands for all, once it is known which memory the carries can be."""
        variables, values = self._variables(), None
        in_place = {name: variables[name] for name in self.usage.augmented if isinstance(variables[name], Tensor)}
        rebound = {name: value for name, value in variables.items() if name not in in_place}
        while values is None:
            self.carries = Carries(references, trips, index_name, rebound, self.going)
            self._set_variables(self.carries.inside | in_place)
            snapshot = self._snapshot(self.usage.mentioned, self.carries.inside)
            yield self.carries.index
            self._check_innermost()
            check_unchanged(snapshot, "loop", self.carries.location)
            values = self.carries.close(self._variables())
        values |= in_place
        self._set_variables(values | ({self.going: False} if self.going and self.is_while else {}))
        self._watch(self.carries.copies, values)
        self.call.regions.pop()

    def _until_stopped(self, items: Iterable[Any], sources: tuple[str, ...]) -> Iterator[Any]:
        """Once the run decides where a Python loop ends, tracing goes through all its items."""
        assert self.going
        watched, undecided = None, 0
        for item in items:
            yield item
            if (going := self.call.frame.f_locals[self.going]) is False:
                break
            undecided += going is not True
            if undecided > _MAX_UNDECIDED_TRIPS and not isinstance(items, Sized):
                raise TraceError(
                    "only the run can end this loop, so each of its items is traced, and there are over "
                    f"{_MAX_UNDECIDED_TRIPS}; write a while loop or use tw.loop, or pass the items as a list"
                )
            if going is not True and watched is None:
                found = self.call.frame.f_locals
                watched = Snapshot({name: found[name] for name in sources if isinstance(found.get(name), Iterator)})
        if watched:
            check_unchanged(watched, "loop", None)


class TracedIf(_Statement):
    """If only one side returns, the other is opened again, and the rest of the function is traced inside it."""

    is_resumed = False
    has_returned = False

    def __init__(self, call: TracedCall, usage: Usage, condition: bool | SymbolicScalar, may_return: bool) -> None:
        super().__init__(call, usage)
        self.takes_then = condition is not False
        if isinstance(condition, SymbolicScalar):
            self.fork = Fork(self._begin(), condition.expr)
            if may_return and self.holders:  # Only the result is merged then, so what a caller can see may not change.
                seen = visible_to(self.fork.trace, lambda frame, _: frame is not call.frame)
                self.holders = {name: holder for name, holder in self.holders.items() if holder not in seen}
            self.before = self._variables()
            self.after: dict[int, dict[str, Any]] = {}
            self.results: dict[int, Any] = {}
            self.snapshot = self._snapshot(usage.mentioned)
            self._enter_side(0)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return self.is_symbolic and isinstance(error, _Returned)

    def detached(self, value: Any) -> Any:
        """`value` with copies of the holders in it, which are about to be refilled for the other side."""
        if (entries := children(value)) is not None and self.holders:
            return rebuild(value, map(self.detached, entries.values()))
        return copy.copy(value) if any(value is holder for holder in self.holders.values()) else value

    def _enter_side(self, side: int) -> None:
        self.side = side
        self.fork.trace.open(self.fork.sides[side])

    def leave_side(self) -> None:
        self._check_innermost()
        check_unchanged(self.snapshot, "branch", self.fork.location)
        self.after[self.side] = self._variables()
        self.fork.trace.scopes.pop()

    def otherwise(self) -> bool:
        if not self.is_symbolic:
            return not self.takes_then
        self.leave_side()
        self._carry_first_values()
        self._set_variables(self.before)
        self._enter_side(1)
        return True

    def _carry_first_values(self) -> None:
        """What `if is_loop_begin(i):` sets needs no value before the loop: the other side sees the last trip's."""
        loop = self.call.regions[-2] if len(self.call.regions) > 1 else None
        unset = [name for name, value in self.before.items() if isinstance(value, Unbound)]
        if unset and isinstance(loop, TracedFor) and loop.carries.is_true_on_first_trip(self.fork.condition):
            for name in unset:
                if (placeholder := loop.carries.adopt(name, self.after[0][name])) is not None:
                    self.before[name] = placeholder

    def join(self) -> bool:
        if not self.is_symbolic:
            return False
        self.leave_side()
        if len(self.results) == 2:
            self.has_returned, self.result = True, self.merge_results()
            return False
        if self.results:
            self._resume(1 - next(iter(self.results)))
            return True
        for after in self.after.values():
            if any(name.startswith(RETURNED) and value is True for name, value in after.items()):
                after |= {name: UNSPECIFIED for name, value in after.items() if self._is_moot(name, value)}
        merged = {name: self.fork.merge(self.after[0][name], self.after[1][name], name) for name in self.before}
        self.fork.close()
        self.call.regions.pop()
        self._set_variables(merged)
        self._watch(self.fork.copies, merged)
        return True

    def _is_moot(self, name: str, value: Any) -> bool:
        """Whether a variable lacks a value only on a side that has returned, where none is needed."""
        return value is _UNSET and not all(isinstance(after[name], Unbound) for after in self.after.values())

    def _resume(self, side: int) -> None:
        self.is_resumed = True
        self._set_variables(self.after[side])
        # Local objects are this side's alone from here on; the caller's are not.
        code = self.call.frame.f_code
        shared = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars, *code.co_names)
        self.usage = self.usage._replace(rebound=(*code.co_cellvars, *code.co_varnames))
        self.snapshot = self._snapshot((name for name in shared if not is_generated(name)), self.after[side])
        self._enter_side(side)

    def merge_results(self) -> Any:
        result = self.fork.merge(self.results[0], self.results[1], "result")
        if isinstance(result, Unbound):
            raise TraceError(f"the value that is returned cannot be compiled: {result.reason}", self.fork.location)
        self.fork.close()
        self.call.regions.pop()
        self._watch(self.fork.copies, dict.fromkeys(self.call.frame.f_locals))
        return result
