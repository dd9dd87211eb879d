"""The graph under construction: a stack of open regions, and the memory that the kernel's tensors name.

A kernel mutates tensors and the graph does not. Each piece of memory is a `Cell`, and each open region knows the
value that a cell has there. A loop that touches a cell from outside gets a carry for it on the spot, so a body is
traced once; the carries that turn out unchanged are pruned afterwards.
"""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from tilefwk.dtypes import Array
from tilefwk.errors import CapacityError, Location, TraceError
from tilefwk.frontend.location import here
from tilefwk.frontend.trace.aliasing import Aliases, Cell, Moment, Write
from tilefwk.frozen import frozen
from tilefwk.ir.common import Buffer, Constant, Dims, FloatArg, TensorType
from tilefwk.ir.graph import Apply, Branch, Call, Let, Node, Operand, Region, Tiling, Value, Variable
from tilefwk.ir.graph.ops import Op
from tilefwk.ir.packing import pack
from tilefwk.ir.tile import RESERVED_NAMES
from tilefwk.ir.traversal import find
from tilefwk.names import Names
from tilefwk.symbolic import (
    Expr,
    Facts,
    Formula,
    Symbol,
    bounds,
    known_factor,
    less,
    negate,
    size_of,
    substitute,
    symbols_in,
)

MAX_OPS = 200_000
MAX_NESTING = 64
_LONGEST_SCALAR = 48  # In parts. A longer expression gets a name, or each step of a recurrence could double it.

ESCAPED = (
    "{} was made inside a run-time loop or branch, or in another kernel, and is used outside it; "
    "assign it to a plain variable that has a value before the loop, or on both sides of the branch"
)
CAUGHT = "an error was caught outside the run-time loop or branch that raised it; test for its cause instead"

traced_target: ContextVar[str | None] = ContextVar("traced_target", default=None)  # The chip that a trace is for.


@contextmanager
def tracing_for(target: str) -> Iterator[None]:
    token = traced_target.set(target)
    try:
        yield
    finally:
        traced_target.reset(token)


@frozen
class TripRange:
    """The trips of a loop: `range(start, stop, step)` with a positive step."""

    index: Symbol
    start: Expr
    stop: Expr
    step: Expr
    begins: Expr | None = None  # If the loop can end early: whether its condition lets it make the first trip.

    @property
    def last(self) -> Expr:
        return self.start + (self.stop - self.start - 1) // self.step * self.step


@dataclass(eq=False)
class Scope:
    """A region: the kernel's body, a loop's (with a `span`), one side of a branch (with a `condition`) or a call's."""

    facts: Facts = field(default_factory=Facts)
    span: TripRange | None = None
    condition: Expr = 1
    sibling: Scope | None = None  # The other side of the branch.
    began: int = 0  # When it was last opened.
    nodes: list[Node] = field(default_factory=list)
    values: dict[Cell, Value] = field(default_factory=dict)
    carries: dict[Cell, Value] = field(default_factory=dict)  # What cells from outside hold as a trip begins.
    guarded: set[Expr] = field(default_factory=set)
    views: dict[tuple[Op, Value], Value] = field(default_factory=dict)
    elements: dict[tuple[Value, Dims], Symbol] = field(default_factory=dict)
    named: dict[Expr, Symbol] = field(default_factory=dict)


@frozen
class Captured:
    """An array of the author's that the kernel has read."""

    original: Array
    copy: Array  # What it held then, which is the program's constant.
    cell: Cell


class Run:
    """A kernel's function being run: eagerly, or for a Trace."""

    def __init__(self) -> None:
        self.sizes: dict[str, Expr] = {}  # What the symbols of the kernel's annotations stand for.
        self.has_effect = False


class Trace(Run):
    """A run that records a graph. `entry` is the frame that began it: the author's frames are those below."""

    def __init__(self, entry: FrameType, surroundings: Container[object], by_reference: bool = False) -> None:
        super().__init__()
        self.entry = entry
        self.surroundings = surroundings  # The Python objects that the kernel found, and did not make.
        self.by_reference = by_reference  # How tensors cross the edges of regions: see `aliasing`.
        self.scopes = [Scope()]  # The open regions, outermost first.
        self.tiling = Tiling()
        self.names = Names([*RESERVED_NAMES, "v"])  # So that the first value is v1.
        self.last_return: Location | None = None
        self.caller: Location | None = None  # The line of an imported model, which no frame has.
        self._ops = 0

        # Scalars
        self.homes: dict[Symbol, Scope] = {}  # The region that defines each.
        self.used: set[Symbol] = set()
        self.from_data: set[Symbol] = set()  # Symbols that the caller cannot know.
        self.at_call: set[Symbol] = set()  # Those that follow from its scalars alone.
        self.definitions: dict[Symbol, Expr] = {}  # Of those that name a long expression.
        self.floats: list[FloatArg] = []
        self.lazy_guards: dict[int, Variable] = {}  # By their ids: those that matter only if a variable is used.

        # Memory
        self.clock = 0  # Orders reads, writes and the openings of regions.
        self.aliases = Aliases()
        self.constants: list[Constant] = []
        self.captured: dict[object, Captured] = {}
        self.unchanged: dict[Value, Value] = {}  # Carries that always equal their initial value.
        self.declared: set[Value] = set()  # Temporaries that nothing has been written to.
        self.policies: dict[Any, Location | None] = {}  # The storages whose cache policy was set, and where.

        # What the author's Python is doing
        self.handlers = 0  # How many of the author's `try` and `with` statements are open.
        self.refusal: BaseException | None = None  # What a handler of the author's may have swallowed.
        self.is_broken = False  # An error has left a region half traced.
        self.unbound: dict[str, str] = {}  # Why a variable has no value.
        self.chosen: dict[int, object] = {}  # By their ids: the lists and dicts that stand for one of several.
        self.last_checks: list[Callable[[], None]] = []  # What must still hold when the function has returned.
        self.texts = 0  # How often a run-time scalar has been turned into text.
        self.quoted: list[Expr] | None = None  # While a guard's message is being made: the scalars that it shows.

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    @property
    def in_loop(self) -> bool:
        return any(scope.span for scope in self.scopes)

    def location(self) -> Location | None:
        """The author's line. Results are read after the function has returned, and take its `return`."""
        line = here(self.entry)
        if line and self.caller:
            return line.called_from(*self.caller.path)
        return line or self.caller or self.last_return

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def open(self, scope: Scope) -> None:
        if len(self.scopes) > MAX_NESTING:
            raise CapacityError(f"loops and branches nest more than {MAX_NESTING} deep; is a recursion unbounded?")
        scope.began = self.tick()
        self.scopes.append(scope)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        """Add to a region that is not open."""
        self.open(scope)
        try:
            yield
        finally:
            self.scopes.pop()

    @contextmanager
    def outside(self) -> Iterator[None]:
        """Add to the region around the innermost, ahead of it."""
        scope = self.scopes.pop()
        try:
            yield
        finally:
            self.scopes.append(scope)

    # Names

    def name(self, hint: str) -> str:
        """A name that nothing else in the graph has."""
        return self.names.fresh(re.sub(r"\W", "_", hint, flags=re.ASCII) or "v")

    def next_version(self, earlier: Value, type_: TensorType) -> Value:
        """A new value for the same memory, named after an earlier one: out2 after out1."""
        return Value(self.name(earlier.name.rstrip(string.digits)), type_)

    def symbol(self, hint: str, low: float, high: float, multiple_of: int = 1, from_data: bool = True) -> Symbol:
        """A new symbol, defined in the current region."""
        self.count_op()
        symbol = Symbol(self.name(hint), low, high, multiple_of)
        self.homes[symbol] = self.scope
        if from_data:
            self.from_data.add(symbol)
        return symbol

    def shortened(self, expr: Expr) -> Expr:
        """`expr`, or a symbol for it if it is long."""
        return expr if size_of(expr) <= _LONGEST_SCALAR or not self.is_visible(expr) else self.named(expr)

    def named(self, expr: Expr) -> Symbol:
        for scope in self.scopes:
            if expr in scope.named:
                return scope.named[expr]
        self.use(expr)
        from_data = not self.from_data.isdisjoint(symbols_in(expr))
        symbol = self.scope.named[expr] = self.symbol("number", *bounds(expr), known_factor(expr) or 1, from_data)
        self.definitions[symbol] = expr
        if self.is_known_at_call(expr):
            self.at_call.add(symbol)
        self.scope.nodes.append(Let(symbol, expr, self.location()))
        return symbol

    def spelled_out(self, expr: Expr) -> Expr:
        """`expr` without the symbols that `named` made."""
        while not self.definitions.keys().isdisjoint(symbols_in(expr)):
            expr = substitute(expr, self.definitions)
        return expr

    def is_known_at_call(self, *exprs: Expr) -> bool:
        return symbols_in(*exprs) <= self.at_call

    def is_visible(self, *exprs: Expr) -> bool:
        return all(self.homes.get(symbol) in self.scopes for symbol in symbols_in(*exprs))

    def use(self, *exprs: Expr) -> None:
        """Check that the current region can see every symbol in `exprs`."""
        for symbol in symbols_in(*exprs):
            if symbol not in self.homes:
                raise TraceError(
                    f"the symbol {symbol} is not a size of any argument of this kernel, so it has no value; "
                    "use it in an argument's annotation, or pass it as an int argument"
                )
            if self.homes[symbol] not in self.scopes:
                raise TraceError(ESCAPED.format(f"the scalar {symbol}"))
            self.used.add(symbol)

    # Nodes

    def count_op(self) -> None:
        self._ops += 1
        if self._ops > MAX_OPS:
            raise CapacityError(f"the kernel has more than {MAX_OPS} ops; turn long Python loops into tw.loop")

    def emit(self, op: Op, *inputs: Value) -> Value:
        self.count_op()
        self.use(*find(op, Formula))
        output = Value(self.name("v"), op.infer(*(value.type for value in inputs)))
        self.scope.nodes.append(Apply(op, inputs, output, self.tiling, self.location()))
        return output

    def call(self, name: str, inputs: Sequence[Value], body: Callable[[Sequence[Value]], Value], rises: bool) -> Value:
        """Record a Call. `body` traces its meaning, from its parameters."""
        parameters = tuple(Value(self.name("v"), value.type) for value in inputs)
        self.scopes.append(scope := Scope(self.scope.facts, began=self.tick()))
        try:
            result = body(parameters)
        finally:
            self.scopes.pop()
        output = Value(self.name("v"), result.type)
        region = Region(tuple(scope.nodes), (result,))
        self.scope.nodes.append(Call(name, parameters, tuple(inputs), region, (output,), self.location(), rises))
        return output

    def sides_of(self, condition: Expr) -> tuple[Scope, Scope]:
        """The regions of a new branch."""
        self.use(condition)
        self.count_op()
        then, otherwise = (Scope(self.scope.facts.assume(c), condition=c) for c in (condition, negate(condition)))
        then.sibling, otherwise.sibling = otherwise, then
        return then, otherwise

    def branch(
        self, sides: Sequence[Scope], outputs: Mapping[Variable, Sequence[Operand]], at: Location | None
    ) -> None:
        """Record a Branch. `outputs` has each side's value for each. The memory that they wrote is merged too."""
        merged = dict(outputs)
        for cell in dict.fromkeys(cell for side in sides for cell in side.values):
            if cell.scope in self.scopes:
                before = self.value_of(cell)
                output = self.scope.values[cell] = self.next_version(before, cell.type)
                merged[output] = [side.values.get(cell, before) for side in sides]
        then, otherwise = (
            Region(tuple(side.nodes), tuple(pair[place] for pair in merged.values()))
            for place, side in enumerate(sides)
        )
        self.scope.nodes.append(Branch(sides[0].condition, then, otherwise, tuple(merged), at))

    def switch(self, selector: Expr, cases: Sequence[Callable[[], Value | None]]) -> Value | None:
        """Trace each of `cases` for the runs on which `selector` is its place. All give one type, or nothing."""
        if len(cases) == 1:
            return cases[0]()
        half, results = len(cases) // 2, list[Value]()
        if isinstance(is_early := self.scope.facts.simplify(less(selector, half)), int):
            return self.switch(selector, cases[:half]) if is_early else self.switch(selector - half, cases[half:])
        sides = self.sides_of(is_early)
        for side, place, some in zip(sides, (selector, selector - half), (cases[:half], cases[half:]), strict=True):
            with self.inside(side):
                results += filter(None, [self.switch(place, some)])
        output = Value(self.name("v"), results[0].type) if results else None
        self.branch(sides, {output: results} if output else {}, self.location())
        return output

    def emit_view(self, op: Op, source: Value) -> Value:
        """`emit`, once for each region that reads the view."""
        if (op, source) not in self.scope.views:
            self.scope.views[op, source] = self.emit(op, source)
        return self.scope.views[op, source]

    def constant(self, type_: TensorType, data: Array | None, hint: str = "") -> Value:
        buffer = Buffer(self.name(hint or "constant"), type_)
        self.constants.append(Constant(buffer, None if data is None else pack(data)))
        return Value(buffer.name, type_)

    # Memory

    def now(self) -> Moment:
        return Moment(self.tick(), tuple(self.scopes))

    def allocate(self, value: Value, is_captured: bool = False) -> Cell:
        """A cell that holds `value`. A captured array was there before the kernel began."""
        cell = Cell(value.type, self.scopes[0], 0) if is_captured else Cell(value.type, self.scope, self.tick())
        cell.scope.values[cell] = value
        return cell

    def load(self, cell: Cell) -> Value:
        self.aliases.check_fresh(cell, now := self.now())
        cell.reads[self.scope] = now
        return self.value_of(cell)

    def value_of(self, cell: Cell, depth: int | None = None) -> Value:
        """What `cell` holds in the open region at `depth`, or in the innermost."""
        depth = len(self.scopes) - 1 if depth is None else depth
        if depth < 0:
            raise TraceError(ESCAPED.format("this tensor"))
        scope = self.scopes[depth]
        if cell in scope.values:
            return scope.values[cell]
        outer = self.value_of(cell, depth - 1)
        if scope.span is None or cell.frozen:
            return outer
        scope.values[cell] = scope.carries[cell] = self.next_version(outer, outer.type)
        return scope.carries[cell]

    def store(self, cell: Cell, value: Value) -> None:
        if cell.frozen:
            raise TraceError(cell.frozen)
        self.load(cell)
        self.scope.values[cell] = value
        self.aliases.note_write(cell, Write(self.now(), here(self.entry)))


_running: ContextVar[Run | None] = ContextVar("running", default=None)
current_run = _running.get


def current() -> Trace | None:
    """The trace that this thread is recording."""
    run = _running.get()
    return run if isinstance(run, Trace) else None


@contextmanager
def running(run: Run | None) -> Iterator[None]:
    token = _running.set(run)
    try:
        yield
    finally:
        _running.reset(token)
