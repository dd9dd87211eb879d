"""Closing a run-time branch: what its two sides leave behind becomes the outputs of one node."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilefwk.dtypes import float32
from tilefwk.errors import TraceError
from tilefwk.frontend.control.copies import Copies
from tilefwk.frontend.control.references import BranchReferences
from tilefwk.frontend.ops.core import as_tensor, dims, full
from tilefwk.frontend.trace import paths
from tilefwk.frontend.trace.aliasing import Cell, Source
from tilefwk.frontend.trace.recorder import Trace
from tilefwk.frontend.values.scalar import (
    SymbolicFloat,
    SymbolicScalar,
    as_expr,
    double_of,
    from_condition,
    one_of,
    resolved,
    scalar_kind,
    where,
)
from tilefwk.frontend.values.storage import LogicalTensor, cell_of
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frontend.values.variables import UNSPECIFIED, Placed, Unbound, describe, is_tensor, rebuild_or_unbound
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph import Operand, Value, Variable
from tilefwk.nested import children, map_leaves, same_structure
from tilefwk.symbolic import Expr, Symbol, bounds, known_factor, maximum, select, size_of

# A scalar that branches pick stays an expression, which proofs can see into, until it has this many parts.
_LONGEST_CHOICE = 44


def storage_of(value: Any) -> LogicalTensor:
    """The storage of a tensor, or a new one for a float."""
    if scalar_kind(value):
        return full((), value, float32)._held
    return (value if isinstance(value, Tensor) else as_tensor(value))._held


def hand_over(trace: Trace, storage: LogicalTensor) -> tuple[Value, Source]:
    """What a tensor holds as it crosses the edge of a region, which is not yet a use of it, and where that is from."""
    cell, now = cell_of(trace, storage), trace.now()
    trace.aliases.check_fresh(cell, now)
    return paths.follow(trace, trace.value_of(cell), storage.path), Source(cell, now)


def zeros_like(trace: Trace, value: Any) -> Any:
    """Something of the same type, for the paths on which a variable has no value that matters."""

    def zero(_: object, leaf: Any) -> Any:
        if not is_tensor(leaf):
            return kind() if (kind := scalar_kind(leaf)) else leaf
        like = as_tensor(leaf)
        if not trace.is_visible(*dims(like)):
            raise TraceError(
                f"its shape, {list(like.shape)}, depends on a number from inside a run-time loop or branch; "
                "write into a slice of a tensor that is made before"
            )
        return full(tuple(maximum(size, 0) for size in dims(like)), 0, like.dtype)

    return map_leaves(value, zero)


def phi(cell: Cell, *sources: LogicalTensor) -> Tensor:
    """A tensor on `cell` that is one of `sources`, as only the run can tell."""
    frames = {source.frame for source in sources}
    frame = frames.pop() if len(frames) == 1 else None
    reasons = (source.read_only or (source.cell.frozen if source.cell else "") for source in sources)
    storage = LogicalTensor(
        cell.type, sources[0].name, frame=frame, read_only=next(filter(None, reasons), ""), cell=cell
    )
    # Strides decide whether a reshape is a view. Those that depend on the run are unknown.
    if cell.reference:
        layouts = [paths.strides_of(referent) for referent in cell.reference.referents]
    else:  # The copy is dense, whatever its sources are.
        layouts = [each.strides for each in (*sources, storage)]
    storage.layout = tuple(
        strides[0] if len(set(strides)) == 1 else Symbol(f"stride{axis}", -math.inf)
        for axis, strides in enumerate(zip(*layouts, strict=True))
    )
    return Tensor.from_storage(storage)


class Fork:
    """The two sides of a branch. Neither is open while they are merged."""

    def __init__(self, trace: Trace, condition: Expr) -> None:
        self.trace, self.condition, self.location = trace, condition, trace.location()
        self.sides = trace.sides_of(condition)
        self.outputs: dict[Variable, Sequence[Operand]] = {}
        self.copies = Copies()
        self.references = BranchReferences(trace, self.sides)

    def merge(self, a: Any, b: Any, hint: str) -> Any:
        """`a` if the condition holds, and otherwise `b`."""
        if a is b:
            return a
        try:
            if a is UNSPECIFIED or b is UNSPECIFIED:
                given = b if a is UNSPECIFIED else a
                with self.trace.inside(self.sides[0 if a is UNSPECIFIED else 1]):
                    zeros = zeros_like(self.trace, given)
                a, b = (zeros, given) if a is UNSPECIFIED else (given, zeros)
                return self.merge(a, b, hint)
            if same_structure(a, b):
                entries = (self.merge(x, b[key], hint) for key, x in (children(a) or {}).items())
                return self.copies.note(hint, rebuild_or_unbound(a, entries), a, b)
            if scalar_kind(a) and scalar_kind(b):
                return one_of(self._scalars(resolved(a), resolved(b), hint), a, b)
            if is_tensor(a) and is_tensor(b):
                return self._tensors(a, b, hint)
        except TraceError as error:
            return Unbound(error.message)
        if type(a) is type(b) is str and a == b:
            return a
        explained = [side for side in (a, b) if isinstance(side, Unbound) and side.reason]
        return explained[0] if explained else self._mismatch(a, b)

    def _mismatch(self, a: object, b: object) -> Unbound:
        line = self.location.line if self.location else "?"
        if isinstance(a, Placed) or isinstance(b, Placed):
            return Unbound(f"which tile it is depends on the run-time condition on line {line}; {Placed.REMEDY}")
        return Unbound(
            f"it is {describe(a)} if the run-time condition on line {line} holds and {describe(b)} if not; "
            "make it a number on both sides, or a tensor of one dtype and rank"
        )

    def _scalars(self, a: Any, b: Any, hint: str) -> Any:
        if float in (scalar_kind(a), scalar_kind(b)):
            if isinstance(a, int | float) and isinstance(b, int | float):
                return a if repr(a) == repr(b) else where(from_condition(self.condition), a, b)
            first, second = double_of(a), double_of(b)
            is_double = first is not None and second is not None
            bits = as_expr(self._scalars(first, second, f"{hint}_bits")) if is_double else None
            return SymbolicFloat.leaf(self._tensors(a, b, hint), bits=bits)
        pair = as_expr(a), as_expr(b)
        if self.trace.is_visible(*pair) and sum(map(size_of, (self.condition, *pair))) <= _LONGEST_CHOICE:
            return where(from_condition(self.condition), a, b)
        for side, expr in zip(self.sides, pair, strict=True):
            with self.trace.inside(side):
                self.trace.use(expr)
        lows, highs = zip(*map(bounds, pair), strict=True)
        symbol = self.trace.symbol(hint, min(lows), max(highs), math.gcd(*map(known_factor, pair)) or 1)
        self.outputs[symbol] = pair
        return from_condition(symbol) if scalar_kind(a) is scalar_kind(b) is bool else SymbolicScalar(symbol)

    def _tensors(self, a: Any, b: Any, hint: str) -> Any:
        storages, values, sources = [], [], []
        for side, source in zip(self.sides, (a, b), strict=True):
            with self.trace.inside(side):
                storages.append(storage_of(source))
                value, handed = hand_over(self.trace, storages[-1])
            values.append(value)
            sources.append(handed)
        first, second = storages
        if first.cell and (first.cell, first.path, first.frame) == (second.cell, second.path, second.frame):
            return a
        if (first.dtype, first.format, len(first.shape)) != (second.dtype, second.format, len(second.shape)):
            return self._mismatch(a, b)
        shape = tuple(select(self.condition, x, y) for x, y in zip(values[0].shape, values[1].shape, strict=True))
        if not self.trace.is_visible(*shape):
            return Unbound("its shape depends on a value that is read inside a branch; read that before the branch")
        for place, side in enumerate(self.sides):
            with self.trace.inside(side):
                values[place] = paths.relabel(self.trace, values[place], shape)
        output = Value(self.trace.name(hint), TensorType(first.dtype, shape, first.format))
        self.outputs[output] = values
        cell = self.trace.allocate(output)
        if self.trace.by_reference:
            cell.reference = self.references.merge(storages, lambda x, y: as_expr(self._scalars(x, y, f"{hint}_at")))
        else:
            self.trace.aliases.link(cell, self, *sources)
        return phi(cell, first, second)

    def close(self) -> None:
        self.trace.branch(self.sides, self.outputs, self.location)
