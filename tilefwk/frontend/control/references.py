"""Tensors that cross the edge of a region by reference, for the kernels in which copies would go stale.

A reference is a list of views that the tensor may be, and the run-time ints that say which: its *address*.

    y = x[i] if n else z[::-1]          views:    x[start], z[::-1]
                                        address:  selector = 0 if n else 1,  start = i

Memory that is made inside the region moves to a *spill* cell outside it, so that the views can still name it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from tilefwk.errors import TraceError
from tilefwk.frontend.trace import paths
from tilefwk.frontend.trace.aliasing import AMBIGUOUS_WRITE, Cell, Reference, Referent
from tilefwk.frontend.trace.recorder import Scope, Trace
from tilefwk.frontend.values.storage import LogicalTensor, cell_of
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph import Operand, Value, Variable
from tilefwk.ir.graph.ops import Full, Slice
from tilefwk.ir.traversal import find
from tilefwk.symbolic import Expr, Formula, Symbol, all_of, equal, select

_MAX_VIEWS = 64


class Option(NamedTuple):
    """A tensor is the first of its options whose condition holds."""

    condition: Expr
    referent: Referent


class CarrySlot(NamedTuple):
    """One position in a Loop node's four lists."""

    variable: Variable
    initial: Operand
    result: Operand
    output: Variable


# For each view, with its slices moved to 0, where they really start. None stands for a start that the address gives.
_Views: TypeAlias = dict[Referent, list[Expr | None]]
_Key: TypeAlias = tuple[str, int]  # A variable, and the place of a tensor in it.


def options_of(trace: Trace, storage: LogicalTensor) -> list[Option]:
    cell = cell_of(trace, storage)
    trace.load(cell)
    selector, referents = paths.resolve(cell, storage.path)
    return [Option(equal(selector, place), referent) for place, referent in enumerate(referents)]


def _starts(referent: Referent) -> list[Expr]:
    return [start for step in referent.path if isinstance(step, Slice) for start in step.starts]


def _moved(referent: Referent, starts: Iterable[Expr] = ()) -> Referent:
    """With its slices at other starts, or at 0."""
    rest = iter(starts)
    path = (
        replace(step, starts=tuple(next(rest, 0) for _ in step.starts)) if isinstance(step, Slice) else step
        for step in referent.path
    )
    return Referent(referent.cell, tuple(path))


def _widen(trace: Trace, views: _Views, options: Sequence[Option]) -> bool:
    """Make `views` cover `options`. Returns whether they did not yet."""
    before = {view: list(starts) for view, starts in views.items()}
    for _, referent in options:
        view, starts = _moved(referent), _starts(referent)
        known = views.get(view, starts)
        views[view] = [a if a == b and trace.is_visible(a) else None for a, b in zip(starts, known, strict=True)]
        if len(views) > _MAX_VIEWS or not trace.is_visible(*find(view.path, Formula)):
            raise TraceError(AMBIGUOUS_WRITE)
    return views != before


def _address(trace: Trace, views: _Views, options: Sequence[Option]) -> list[Expr]:
    """The selector, and then each start that `views` leave open."""

    def first(values: Sequence[tuple[Expr, Expr]]) -> Expr:
        result = values[-1][1] if values else 0
        for condition, value in reversed(values[:-1]):
            result = trace.shortened(select(condition, value, result))
        return result

    address = [first([(condition, list(views).index(_moved(referent))) for condition, referent in options])]
    for view, starts in views.items():
        alike = [(condition, _starts(referent)) for condition, referent in options if _moved(referent) == view]
        address += (
            first([(condition, given[place]) for condition, given in alike])
            for place, start in enumerate(starts)
            if start is None
        )
    trace.use(*address)
    return address


def _reference(views: _Views, address: Sequence[Expr]) -> Reference:
    selector = address[0] if len(views) > 1 else 0
    rest = iter(address[1:])
    referents = (_moved(view, [next(rest) if s is None else s for s in starts]) for view, starts in views.items())
    return Reference(selector, tuple(referents))


def _spill_cell(trace: Trace, like: Cell) -> Cell:
    """Until something moves into it, it holds zeros that no view is of."""
    if not trace.is_visible(*like.type.shape) or like.sources:
        raise TraceError(AMBIGUOUS_WRITE)
    return trace.allocate(trace.emit(Full(like.type.dtype, like.type.shape, 0)))


@dataclass
class BranchReferences:
    """Only one side runs, so what the two sides make can share spill cells."""

    trace: Trace
    sides: tuple[Scope, Scope]
    spills: tuple[dict[Cell, Cell], dict[Cell, Cell]] = field(default_factory=lambda: ({}, {}))

    def merge(self, storages: Sequence[LogicalTensor], merge: Callable[[Expr, Expr], Expr]) -> Reference:
        """`merge` makes one int of the two sides'."""
        trace, options, addresses = self.trace, [], []
        views: _Views = {}
        for place, (side, storage) in enumerate(zip(self.sides, storages, strict=True)):
            with trace.inside(side):
                found = options_of(trace, storage)
            options.append([Option(condition, self._outside(place, each, views)) for condition, each in found])
            _widen(trace, views, options[-1])
        for side, each in zip(self.sides, options, strict=True):
            with trace.inside(side):
                addresses.append(_address(trace, views, each))
        return _reference(views, list(map(merge, *addresses)))

    def _outside(self, place: int, referent: Referent, views: _Views) -> Referent:
        cell, side, spills = referent.cell, self.sides[place], self.spills[place]
        if cell.scope is side and cell not in spills:
            free = (view.cell for view in views if view.cell in self.spills[0].values() and view.cell.type == cell.type)
            spill = next((each for each in free if each not in spills.values()), None)
            spills[cell] = spill or _spill_cell(self.trace, cell)
            side.values[spills[cell]] = side.values[cell]
        return Referent(spills.get(cell, cell), referent.path)


@dataclass(eq=False)
class _CarriedReference:
    views: _Views = field(default_factory=dict)
    spills: dict[TensorType, Cell] = field(default_factory=dict)
    initial: list[Expr] = field(default_factory=list)  # These three are addresses.
    variables: list[Symbol] = field(default_factory=list)
    results: list[Expr] = field(default_factory=list)


class LoopReferences:
    """The body is traced again until each carry's views cover what a trip can leave in it."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._carries: dict[_Key, _CarriedReference] = {}

    def enter(self, key: _Key, name: str, storage: LogicalTensor) -> Reference:
        """What a carry that starts as `storage` is in the body, whose region is open."""
        trace, carry = self.trace, self._carries.setdefault(key, _CarriedReference())
        with trace.outside():
            options = options_of(trace, storage)
            _widen(trace, carry.views, options)
            carry.initial = _address(trace, carry.views, options)
        carry.variables = self._new_address(carry, name)
        return _reference(carry.views, carry.variables)

    def _new_address(self, carry: _CarriedReference, name: str) -> list[Symbol]:
        selector = self.trace.symbol(f"{name}_selector", 0, len(carry.views) - 1)
        return [selector, *(self.trace.symbol(f"{name}_start", -math.inf, math.inf) for _ in carry.initial[1:])]

    def end_trip(self, ends: Mapping[_Key, LogicalTensor]) -> bool:
        """Hand these to the next trip. Returns False if the views had to grow, and the body must be traced again."""
        trace = self.trace
        found = {self._carries[key]: options_of(trace, storage) for key, storage in ends.items()}
        local = {cell for carry in self._carries.values() for cell in carry.spills.values()}
        local |= {each.cell for options in found.values() for _, each in options if each.cell.scope is trace.scope}
        with trace.outside():
            moved = {carry: self._spilled(options, found, local) for carry, options in found.items()}
            widened = [_widen(trace, carry.views, options) for carry, options in moved.items()]
        if any(widened):
            return False
        contents = {}
        for carry, storage in zip(found, ends.values(), strict=True):
            carry.results = _address(trace, carry.views, moved[carry])
            selector, referents = paths.resolve(cell_of(trace, storage), ())
            for spill in carry.spills.values():
                cells = [cell if cell in local and cell.type == spill.type else spill for cell, _ in referents]
                if set(cells) != {spill}:
                    contents[spill] = trace.switch(selector, [partial(trace.load, cell) for cell in cells])
        for spill, value in contents.items():
            assert isinstance(value, Value)
            trace.store(spill, value)
        return True

    def _spilled(
        self, options: list[Option], every: dict[_CarriedReference, list[Option]], local: set[Cell]
    ) -> list[Option]:
        """A `local` cell moves to the spill cell of the first carry that is a view of it, so that those stay one."""
        moved = []
        for condition, (cell, path) in options:
            if cell not in local:
                moved.append(Option(condition, Referent(cell, path)))
                continue
            for carry, theirs in every.items():
                shares = [1] if theirs is options else [holds for holds, each in theirs if each.cell is cell]
                if shares and cell.type not in carry.spills:
                    carry.spills[cell.type] = _spill_cell(self.trace, cell)
                moved += (Option(all_of(condition, holds), Referent(carry.spills[cell.type], path)) for holds in shares)
                if theirs is options or 1 in shares:
                    break
        return [option for option in moved if option.condition != 0]

    def leave(self, key: _Key, name: str) -> tuple[Reference, list[CarrySlot]]:
        """What a carry is after the loop, and its address's entries in the node."""
        carry = self._carries[key]
        outputs = self._new_address(carry, name)
        slots = map(CarrySlot, carry.variables, carry.initial, carry.results, outputs)
        return _reference(carry.views, outputs), list(slots)
