"""An explicit kernel while it is traced.

The tracer is that of any kernel, and records a graph. Instructions have effects and a graph has none, so each takes a
*token* and gives the next. That keeps them alive and in order through loops and branches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter

from tilefwk.dtypes import Array, bool_
from tilefwk.errors import Location, TraceError
from tilefwk.frontend.trace.aliasing import Cell
from tilefwk.frontend.trace.recorder import Trace, current
from tilefwk.frozen import frozen
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph import Value
from tilefwk.ir.graph.ops import Op
from tilefwk.ir.tile import Instruction
from tilefwk.symbolic import Expr, Symbol
from tilefwk.target import TARGETS, Architecture, Space, Target

_chip: ContextVar[Target] = ContextVar("chip", default=TARGETS["910B1"])


def chip() -> Target:
    """The one that the kernel in hand is being made for."""
    return _chip.get()


@contextmanager
def made_for(arch: Architecture) -> Iterator[None]:
    """What is made suits every chip of a generation. Linking gives it fewer blocks where there are fewer cores."""
    token = _chip.set(max((each for each in TARGETS.values() if each.arch is arch), key=attrgetter("cube_cores")))
    try:
        yield
    finally:
        _chip.reset(token)


@frozen
class TokenOp(Op):
    """Takes the token, and gives the next."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]


@frozen
class Issue(TokenOp):
    """The other inputs are the views that its windows stand for. It is skipped unless it `has_elements`."""

    instruction: Instruction
    has_elements: Expr


@frozen
class Delay(TokenOp):
    trips: int


@dataclass
class Declaration:
    """A tile that the author has made. One with no `space` is in GM, where each block has its own."""

    space: Space | None
    size: int  # Bytes, of one copy.
    depth: int  # How many loops are around it. A nest of grids is one loop.
    copies: int | None
    addresses: tuple[int, ...]
    location: Location | None
    is_remote: bool = False  # Whether the other kind of core writes it.


class Recording:
    def __init__(self, trace: Trace, arguments: dict[Value, Cell]) -> None:
        self.trace = trace
        self.token = trace.allocate(Value(trace.name("effects"), TensorType(bool_, ())))
        self.homes = arguments  # The cell of each buffer in GM. Any other that holds its value is a copy.
        self.tiles: dict[str, Declaration] = {}
        self.grid: set[Symbol] = set()  # The indices of the loops that blocks share out.
        self.core_asked_at: Location | None = None
        # For each tile in L1, by its axes in NZ: those that are a matmul's K, and how far extracts reach along each.
        self.summed: defaultdict[str, set[int]] = defaultdict(set)
        self.reach: dict[tuple[str, int], int] = {}

    @property
    def loops(self) -> list[Symbol]:
        return [scope.span.index for scope in self.trace.scopes if scope.span]

    def declare(
        self, name: str, space: Space | None, size: int, copies: int | None = None, addresses: tuple[int, ...] = ()
    ) -> None:
        depth = len(self.loops) - max(0, len(self.grid.intersection(self.loops)) - 1)
        self.tiles[name] = Declaration(space, size, depth, copies, addresses, self.trace.location())

    def add(self, effect: TokenOp, *views: Value) -> None:
        self.trace.store(self.token, self.trace.emit(effect, self.trace.load(self.token), *views))


_open: ContextVar[Recording | None] = ContextVar("recording", default=None)


def recording_for(function: str) -> Recording:
    if (recording := _open.get()) is None or recording.trace is not current():
        raise TraceError(f"tiles.{function} can be used only in an explicit kernel; decorate it with @tiles.kernel")
    return recording


@contextmanager
def recorded(recording: Recording) -> Iterator[None]:
    token = _open.set(recording)
    try:
        yield
    finally:
        _open.reset(token)
