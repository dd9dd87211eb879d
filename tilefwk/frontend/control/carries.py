"""A run-time loop's carries: the variables that its body rebinds, and the memory that it writes.

Before the body is traced, each such variable is given a placeholder. Afterwards, what the variable then holds is the
placeholder's value on the next trip.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tilefwk.errors import TraceError
from tilefwk.frontend.control.branches import hand_over, phi, storage_of, zeros_like
from tilefwk.frontend.control.copies import Copies
from tilefwk.frontend.control.loops import Range
from tilefwk.frontend.control.references import CarrySlot, LoopReferences
from tilefwk.frontend.location import is_generated
from tilefwk.frontend.ops.core import placeholders
from tilefwk.frontend.trace import paths
from tilefwk.frontend.trace.aliasing import Cell, Source
from tilefwk.frontend.trace.guards import proves, require, require_if_used
from tilefwk.frontend.values.scalar import (
    SymbolicFloat,
    SymbolicScalar,
    as_expr,
    double_of,
    from_condition,
    from_expr,
    one_of,
    resolved,
    scalar_kind,
    widened,
)
from tilefwk.frontend.values.storage import LogicalTensor
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frontend.values.variables import UNSPECIFIED, Placed, Unbound, describe, is_tensor, rebuild_or_unbound
from tilefwk.ir.graph import Loop, Operand, Region, Value, Variable
from tilefwk.nested import children, leaves, same_structure
from tilefwk.symbolic import Expr, all_of, bounds, equal, less, substitute, symbols_in


@dataclass(eq=False)
class _Carry:
    """One number or tensor of a rebound variable."""

    name: str
    before: Any  # What the variable holds before the loop.
    initial: Operand  # That, in the graph.
    source: LogicalTensor | None = None  # Its storage, unless it is an int or a bool.
    starts_as: Source | None = None
    variable: Variable | None = None
    cell: Cell | None = None
    placeholder: Any = None
    after: Any = None  # What the body leaves.
    result: Operand | None = None  # That, in the graph; None if it does not fit.
    ends_as: Source | None = None
    final: Any = None  # What the variable holds after the loop.
    needs_a_trip: bool = False  # It has no value before the loop.


@dataclass
class _Tree:
    """A tuple, list or dict of carries."""

    like: Any
    entries: list[Any]
    after: tuple[Any, ...] = ()  # What a trip leaves, once that is known.


@dataclass
class _Double:
    """A float has two carries, its float32 and its double's bits: see SymbolicFloat. One that is unused is pruned."""

    number: Any
    bits: Any
    is_exact: bool = True  # Until a trip turns out to take it from a tensor.


class Carries:
    """One tracing of a loop's body. `inside` has what each variable holds in it, and `close` records the loop."""

    def __init__(
        self, references: LoopReferences, loop: Range, index_name: str, variables: dict[str, Any], going: str | None
    ) -> None:
        """Open the body's region. `variables` has what each one that the body rebinds holds now.

        If the loop can stop early, `going` is the variable that says whether it goes on.
        """
        trace = references.trace
        self.going, self.references, self.copies = going, references, Copies()
        begins = as_expr(variables[going]) if going else None
        self.has_trips = all_of(less(0, loop.trips), 1 if begins is None else begins)
        if going and loop.parallel:
            raise TraceError(
                "the trips of a parallel loop have no order, so none can end it; "
                "drop parallel=True, or write tw.loop for tiles.grid"
            )
        self.trace, self.loop, self.location = trace, loop, trace.location()
        self.line = self.location.line if self.location else "?"
        self.carries: list[_Carry] = []
        self.trees = {name: self._plan(name, value) for name, value in variables.items()}
        self.unset = {name for name, value in variables.items() if isinstance(value, Unbound)}
        self.scope, self.index = loop.open(trace, index_name, begins)
        self.opened = trace.now()
        for carry in self.carries:
            self._give_placeholder(carry)
        self.inside = {name: self._fill(name, tree, "placeholder") for name, tree in self.trees.items()}
        if going:
            self.inside[going] = True

    def _plan(self, name: str, value: Any, is_unread: bool = False) -> Any:
        """`value` with a carry in the place of each number and tensor. Anything else may stay if it `is_unread`."""
        if (entries := children(value)) is not None:
            return _Tree(value, [self._plan(name, entry, is_unread) for entry in entries.values()])
        if scalar_kind(value) is float and (bits := double_of(value := resolved(value))) is not None:
            return _Double(self._plan_leaf(name, value), self._plan_leaf(f"{name}_bits", from_expr(bits)))
        if value is UNSPECIFIED or (is_unread and not (scalar_kind(value) or is_tensor(value))):
            return value
        return self._plan_leaf(name, value)

    def _plan_leaf(self, name: str, value: Any) -> Any:
        try:
            if scalar_kind(value) in (int, bool):
                if not self.trace.is_visible(as_expr(value)):
                    self.trace.use(as_expr(value))
                self.carries.append(_Carry(name, value, as_expr(value)))
            elif scalar_kind(value) or is_tensor(value):
                source = storage_of(value)
                initial, starts_as = hand_over(self.trace, source)
                self.carries.append(_Carry(name, value, initial, source, starts_as))
            elif isinstance(value, Unbound):
                return Unbound(
                    f"it is first set inside the run-time loop on line {self.line}, which may make no trips; "
                    "give it a value of the same type before the loop"
                )
            elif isinstance(value, Placed):
                return Unbound(f"the run-time loop on line {self.line} rebinds it, and carries no tile; {value.REMEDY}")
            else:
                return Unbound(
                    f"it is {describe(value)} before the run-time loop on line {self.line} that rebinds it, and only "
                    "tensors and numbers can be carried; start from one of those, and test tw.is_loop_begin(i)"
                )
        except TraceError as error:
            return Unbound(error.message)
        return self.carries[-1]

    def _give_placeholder(self, carry: _Carry) -> None:
        if isinstance(carry.initial, Value) and carry.source and carry.starts_as:
            carry.variable = Value(self.trace.name(carry.name), carry.initial.type)
            carry.cell = self.trace.allocate(carry.variable)
            if self.trace.by_reference:
                carry.cell.reference = self.references.enter(self._key(carry), carry.name, carry.source)
            else:
                self.trace.aliases.link(carry.cell, self, carry.starts_as)
            tensor = phi(carry.cell, carry.source)
            carry.placeholder = SymbolicFloat.leaf(tensor) if scalar_kind(carry.before) else tensor
        elif scalar_kind(carry.before) is bool:
            carry.variable = self.trace.symbol(carry.name, 0, 1)
            carry.placeholder = from_condition(carry.variable)
        else:
            carry.variable = self.trace.symbol(carry.name, -math.inf, math.inf)
            carry.placeholder = SymbolicScalar(carry.variable)

    def _key(self, carry: _Carry) -> tuple[str, int]:
        """What stands for a carry each time that the body is traced."""
        return carry.name, [each for each in self.carries if each.name == carry.name].index(carry)

    def adopt(self, name: str, like: Any) -> Any:
        """Carry a variable that the first trip sets to `like` before reading it. Returns its placeholder, if it can."""
        before, count = self.trees.get(name), len(self.carries)
        if not (isinstance(before, Unbound) or before is UNSPECIFIED) or isinstance(like, Unbound):
            return None
        if before is not UNSPECIFIED and not all(scalar_kind(leaf) or is_tensor(leaf) for _, leaf in leaves(like)):
            return None
        with self.trace.outside():
            try:
                self.trees[name] = self._plan(name, zeros_like(self.trace, like), is_unread=True)
            except TraceError as error:
                self.trees[name] = Unbound(error.message)
                return None
        for carry in self.carries[count:]:
            self._give_placeholder(carry)
            carry.needs_a_trip = before is not UNSPECIFIED
            if carry.cell:
                carry.cell.born = self.opened.time  # It has held the last trip's value since this one began.
        return self._fill(name, self.trees[name], "placeholder")

    def is_true_on_first_trip(self, condition: Expr) -> bool:
        assert self.scope.span
        return proves(substitute(condition, {self.scope.span.index: self.scope.span.start}))

    def close(self, variables: dict[str, Any]) -> dict[str, Any] | None:
        """Record the loop, given what the variables hold at the end of its body.

        Returns what they hold after it, or None if the body must be traced again.
        """
        for name, tree in list(self.trees.items()):
            # A loop that stops early is often a search, whose caller wants what the last trip found.
            if tree is UNSPECIFIED and isinstance(variables[name], Unbound):
                self.trees[name] = variables[name]
            elif tree is UNSPECIFIED or (name in self.unset and self.going and not is_generated(name)):
                self.adopt(name, variables[name])
            _match(self.trees[name], variables[name])
        for carry in self.carries:
            self._take_result(carry)
        for carry in self.carries:
            if carry.result is None:
                self._give_up(carry)
        kept = [carry for carry in self.carries if carry.result is not None]
        is_settled = self._end_trip(kept)
        self.trace.scopes.pop()
        if not is_settled:
            return None
        self._record([*(slot for carry in kept for slot in self._finish(carry)), *self._memory_slots()])
        return {name: self._fill(name, tree, "final") for name, tree in self.trees.items()}

    def _memory_slots(self) -> Iterator[CarrySlot]:
        """For the cells from outside that the body has written."""
        trace = self.trace
        for cell, placeholder in self.scope.carries.items():
            initial, result = trace.value_of(cell), self.scope.values[cell]
            if result == placeholder:
                trace.unchanged[placeholder] = initial
            else:
                output = trace.scope.values[cell] = trace.next_version(placeholder, cell.type)
                yield CarrySlot(placeholder, initial, result, output)

    def _record(self, slots: list[CarrySlot]) -> None:
        span = self.scope.span
        assert span
        node = Loop(
            span.index,
            span.start,
            span.stop,
            span.step,
            carries=tuple(slot.variable for slot in slots),
            initial=tuple(slot.initial for slot in slots),
            body=Region(tuple(self.scope.nodes), tuple(slot.result for slot in slots)),
            outputs=tuple(slot.output for slot in slots),
            parallel=self.loop.parallel,
            unroll=self.loop.unroll,
            location=self.location,
            condition=self.trees[self.going].variable if self.going else 1,
        )
        self.trace.scope.nodes.append(node)

    def _end_trip(self, kept: list[_Carry]) -> bool:
        """Give the next trip the tensors that this one leaves. False if the body was traced without knowing of some."""
        ends = {}
        for carry in kept:
            if carry.cell and carry.cell.reference:
                ends[self._key(carry)] = storage_of(carry.after)
            elif carry.cell and carry.ends_as:
                self.trace.aliases.link(carry.cell, self, carry.ends_as)
                if isinstance(carry.after, Tensor) and carry.after.ndim > 1 and carry.after._held.base:
                    # The body took it to be dense, and so may have written through a reshape that is really a copy.
                    self.trace.aliases.check_unwritten(carry.cell)
        self.trace.aliases.check_again(self.opened.time)
        return self.references.end_trip(ends)

    def _fill(self, name: str, tree: Any, attribute: Literal["placeholder", "final"]) -> Any:
        """The inverse of `_plan`: the variable's value in the body, or after the loop."""
        if isinstance(tree, _Tree):
            entries = (self._fill(name, entry, attribute) for entry in tree.entries)
            return self.copies.note(name, rebuild_or_unbound(tree.like, entries), tree.like, *tree.after)
        if isinstance(tree, _Double):
            number, bits = (self._fill(name, part, attribute) for part in (tree.number, tree.bits))
            if not isinstance(number, SymbolicFloat) or number.source is None or not scalar_kind(bits):
                return number
            return one_of(SymbolicFloat.leaf(number.source, bits=as_expr(bits) if tree.is_exact else None), number)
        return getattr(tree, attribute) if isinstance(tree, _Carry) else tree

    def _take_result(self, carry: _Carry) -> None:
        before, after = scalar_kind(carry.before), scalar_kind(carry.after)
        if not isinstance(carry.initial, Value):
            if after in (before, bool) and self.trace.is_visible(as_expr(carry.after)):
                carry.result = as_expr(carry.after)
            return
        if not (is_tensor(carry.after) or (before and after)):
            return
        try:
            value, ends_as = hand_over(self.trace, storage_of(carry.after))
        except TraceError as error:
            carry.after = Unbound(error.message)
            return
        wanted = carry.initial.type
        if (value.dtype, value.type.format, len(value.shape)) != (wanted.dtype, wanted.format, len(wanted.shape)):
            return
        same_shape = all_of(*map(equal, value.shape, wanted.shape))
        if not proves(same_shape):
            if same_shape == 0 or not self._is_read(carry):
                return
            shapes = f"{placeholders(wanted.shape)} before the loop and {placeholders(value.shape)} after a trip"
            message = f"{carry.name} has shape {shapes}, but a carry must keep its shape; write into a slice of it"
            require(same_shape, message, *wanted.shape, *value.shape)
        carry.result, carry.ends_as = paths.relabel(self.trace, value, wanted.shape), ends_as

    def _is_read(self, carry: _Carry) -> bool:
        if carry.cell:
            read = [cell for cell in self.trace.aliases.used.since(self.opened.time) if cell.reads]
            ends = [other.ends_as.cell for other in self.carries if other.ends_as]
            return any(carry.cell in cell.lineage() for cell in (*read, *ends))
        results = [other.result for other in self.carries if not isinstance(other.result, Value | None)]
        return carry.variable in self.trace.used or carry.variable in symbols_in(*results)

    def _give_up(self, carry: _Carry) -> None:
        """A variable that changes its type is an error, unless the body only reuses the name."""
        reason = carry.after.reason if isinstance(carry.after, Unbound) else ""
        reason = reason or (
            f"it is {describe(carry.before)} before the run-time loop on line {self.line} and "
            f"{describe(carry.after)} after a trip, but must keep one type and shape; start it as what the loop "
            "makes it (tw.zeros, say), or write into a slice of it"
        )
        if self._is_read(carry):
            raise TraceError(f"{carry.name} cannot be carried: {reason}", self.location)
        carry.final = Unbound(reason)

    def _finish(self, carry: _Carry) -> list[CarrySlot]:
        """Give the variable its value after the loop. Returns the carry's entries in the node."""
        variable, initial, result = carry.variable, carry.initial, carry.result
        assert variable is not None and result is not None
        output: Variable
        address: list[CarrySlot] = []
        if isinstance(variable, Value) and isinstance(initial, Value) and carry.source and carry.cell:
            if result == variable and carry.after is carry.placeholder and not carry.cell.reference:
                self.trace.unchanged[variable], carry.final = initial, carry.before
                return []
            output = Value(self.trace.name(carry.name), variable.type)
            cell = self.trace.allocate(output)
            if carry.cell.reference:
                cell.reference, address = self.references.leave(self._key(carry), carry.name)
            else:
                self.trace.aliases.link(cell, self.scope, Source(carry.cell, self.opened))
            tensor = phi(cell, carry.source, *([carry.after._held] if isinstance(carry.after, Tensor) else []))
            carry.final = SymbolicFloat.leaf(tensor) if scalar_kind(carry.after) else tensor
        else:
            assert not isinstance(initial, Value) and not isinstance(result, Value)
            self.trace.use(initial)
            lows, highs = zip(bounds(initial), bounds(result), strict=True)
            output = self.trace.symbol(carry.name, min(lows), max(highs))
            carry.final = from_condition(output) if scalar_kind(carry.before) is bool else SymbolicScalar(output)
            if carry.after is carry.placeholder:
                carry.final = carry.before
        if carry.final is not carry.before:
            one_of(carry.final, carry.before, carry.after)
        if carry.needs_a_trip:
            message = f"{carry.name} is first set in a loop that makes no trips; set it before"
            require_if_used(self.trace, address[0].output if address else output, self.has_trips, message)
        return [CarrySlot(variable, initial, result, output), *address]


def _match(tree: Any, after: Any) -> None:
    """Tell each carry in `tree` its part of what a trip leaves in the variable."""
    if isinstance(tree, _Carry):
        tree.after = after
    elif isinstance(tree, _Double):
        is_number = scalar_kind(after) or (isinstance(after, Tensor) and not after.is_empty and not after.ndim)
        tree.is_exact = bool(scalar_kind(after)) and double_of(resolved(after)) is not None
        _match(tree.number, after)
        _match(tree.bits, from_expr(widened(after)) if is_number else 0)
    elif isinstance(tree, _Tree):
        if not same_structure(tree.like, after) and not isinstance(after, Unbound):
            raise TraceError(
                f"a run-time loop turns {describe(tree.like)} into {describe(after)}, but its body is traced once; "
                "write into slices of a tensor, or use range() with constants"
            )
        tree.after = (after,)
        values = [after] * len(tree.entries) if (entries := children(after)) is None else entries.values()
        for entry, value in zip(tree.entries, values, strict=True):
            _match(entry, value)
