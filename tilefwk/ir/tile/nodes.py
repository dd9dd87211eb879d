"""The tile IR: what the simulator runs and the code generator prints.

A program is a host part that launches kernels. A kernel has a cube part, a vector part or both, each a list of
statements run by the core's scalar unit, which queues instructions on the pipes. Variables are int64 `Symbol`s.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import field, replace
from typing import TypeAlias

from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, FloatArg, Require, Scalar, Signature, TensorType, exactly
from tilefwk.ir.remarks import Remark
from tilefwk.symbolic import Expr, Symbol
from tilefwk.target import VECTORS_PER_CUBE, Core, Pipe, Space, Target
from tilefwk.target.isa.operands import Tile, Window

# A block is one vector core in a vector kernel, one cube core in a cube kernel, and a cube core with its two vector
# cores in a mixed kernel, where SUBBLOCK tells those two apart.
BLOCK = Symbol("block", 0)
BLOCKS = Symbol("blocks", 1)
SUBBLOCK = Symbol("subblock", 0, VECTORS_PER_CUBE - 1)
RESERVED_NAMES = frozenset(symbol.name for symbol in (BLOCK, BLOCKS, SUBBLOCK))


@frozen
class Ring:
    """Copies of some slots, which pass through `pipes` in order and then go back to the first, under flag id `flag`.

    If the last pipe is the first, a copy comes back within its transaction, and needs no flag to say that it is free.
    """

    pipes: tuple[Pipe, ...]
    copies: int
    flag: Expr
    height: int = 0  # Tells apart those that have no flags of their own, and so are all under the rendezvous's id.

    @property
    def is_closed(self) -> bool:
        return self.pipes[0] is self.pipes[-1]

    @property
    def release(self) -> SetFlag:
        """What the last pipe does when it has finished with a copy."""
        return SetFlag(self.pipes[-1], self.pipes[0], self.flag)


@frozen
class Slot:
    """`size` bytes of an on-chip buffer. A multi-buffered slot has several addresses, and `phase` picks one.

    `phase` is evaluated at each instruction. Slots have no addresses until they are allocated, unless an author gives
    them some. From `ring` to `copies`, fields tell the last passes what it needs, and a finished program has none.
    """

    name: str
    space: Space
    size: int
    addresses: tuple[int, ...] = ()
    phase: Expr = 0
    ring: Ring | None = None
    pinned: bool = False  # It keeps its bytes to itself for the whole kernel.
    # How many loops are around the place where it is made: its contents last from trip to trip of any loop deeper than
    # that. With None, it is made in the innermost block that holds all its uses.
    depth: int | None = None
    copies: int | None = None  # As many as its ring is to have. With 0 it has none: another's flags order its uses.
    # Rows keep their pitch, so the capacity of some of a tile's columns ends past the tile. It may by this many bytes,
    # which no instruction touches through this slot, and other slots may have.
    overhang: int = 0

    def outlasts(self, depth: int) -> bool:
        """Whether its contents last across the trips of a loop, whose body is inside `depth` loops."""
        return self.depth is not None and self.depth < depth


Operand: TypeAlias = Tile | Window | Scalar


@frozen
class Instruction:
    """An entry of the instruction table, applied. The destination comes first and scratch last."""

    name: str
    operands: tuple[Operand, ...]
    mode: str = ""  # A rounding or a comparison, for the instructions that take one.
    location: Location | None = field(default=None, compare=False)

    def _key(self) -> tuple[object, ...]:
        return self.name, self.mode, *map(exactly, self.operands)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Instruction) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@frozen
class SetFlag:
    source: Pipe
    target: Pipe
    id: Expr
    location: Location | None = field(default=None, compare=False)


@frozen
class WaitFlag:
    source: Pipe
    target: Pipe
    id: Expr
    location: Location | None = field(default=None, compare=False)


@frozen
class PipeBarrier:
    pipe: Pipe
    location: Location | None = field(default=None, compare=False)


class Peers(enum.Enum):
    """Whom a cross-core flag reaches, within one block. The value is the hardware's mode."""

    VECTORS = 1  # Both vector cores set it; that releases one wait on each.
    OTHER_KIND = 2  # The cube's set releases a wait on each vector core; the cube's wait takes a set from both.


@frozen
class SetCrossFlag:
    """Count a cross-core flag up once the earlier work of `pipe` is done."""

    pipe: Pipe
    peers: Peers
    id: int
    location: Location | None = field(default=None, compare=False)


@frozen
class WaitCrossFlag:
    """Hold up a pipe until a cross-core flag is up, and count it down. The scalar unit holds up the whole core."""

    id: int
    location: Location | None = field(default=None, compare=False)
    pipe: Pipe = Pipe.S


@frozen
class Assign:
    """Set a variable. Variables may be set again, and live to the end of the kernel part or host program."""

    variable: Symbol
    value: Expr
    location: Location | None = field(default=None, compare=False)


@frozen
class Read:
    """Set a variable to one integer or bool element of GM.

    The host first waits for the launches so far. In a kernel the scalar unit reads through a cache that DMA does not
    update, so a buffer that the same launch writes needs `refresh`, which drops the cached line first. The read is
    complete before the next statement issues.
    """

    variable: Symbol
    buffer: str
    dtype: DataType
    offset: Expr
    refresh: bool = False
    location: Location | None = field(default=None, compare=False)
    if_finite: int | None = None  # What it is if the data behind it are finite. A profile that has no data takes this.


@frozen
class For:
    """Python's `range`, with a positive step."""

    index: Symbol
    start: Expr
    stop: Expr
    step: Expr
    body: Body
    unroll: int = 1
    location: Location | None = field(default=None, compare=False)
    condition: Expr = 1  # Worked out before each trip. If it is 0, the loop ends.


@frozen
class If:
    condition: Expr
    then: Body
    otherwise: Body = ()
    location: Location | None = field(default=None, compare=False)


@frozen
class Iteration:
    """Says which iteration of the author's distributed loops the statements that follow belong to.

    It does nothing on a device. The simulator holds iterations to being independent: two with different `indices`
    may not touch the same byte of `shared` if either writes it, even on one core.
    """

    indices: Dims
    shared: tuple[str, ...]
    location: Location | None = field(default=None, compare=False)


@frozen
class Launch:
    """Host only: run a kernel on `blocks` blocks, after the launches before it. No blocks, no launch."""

    kernel: str
    blocks: Expr
    buffers: tuple[str, ...]  # The program's buffers, one for each of the kernel's.
    scalars: tuple[Expr | FloatArg, ...]
    location: Location | None = field(default=None, compare=False)
    remarks: tuple[Remark, ...] = field(default=(), compare=False)


@frozen
class Print:
    """Host only: show the dense tensor at the start of a buffer. Only the simulator does."""

    label: str
    buffer: str
    type: TensorType
    location: Location | None = field(default=None, compare=False)


Sync: TypeAlias = SetFlag | WaitFlag | PipeBarrier | SetCrossFlag | WaitCrossFlag
Statement: TypeAlias = Instruction | Sync | Assign | Read | Require | For | If | Iteration | Launch | Print
Body: TypeAlias = tuple[Statement, ...]


@frozen
class Kernel:
    """Sees only its own parameters, BLOCK, BLOCKS and SUBBLOCK. A part that is None takes no core."""

    name: str
    buffers: tuple[str, ...]
    scalars: tuple[Symbol | FloatArg, ...]
    slots: tuple[Slot, ...]
    cube: Body | None = None
    vector: Body | None = None
    location: Location | None = field(default=None, compare=False)
    ring_copies: int | None = None  # Until it has its rings: how many copies its tiles leave room for.
    finished: bool = False  # It is linked in from a program that is compiled already, so the passes leave it alone.
    remarks: tuple[Remark, ...] = field(default=(), compare=False)

    @property
    def parts(self) -> dict[Core, Body]:
        return {core: body for core, body in ((Core.CUBE, self.cube), (Core.VECTOR, self.vector)) if body is not None}

    def statements(self) -> Iterator[Statement]:
        """Those of both parts, nested ones too."""
        return (statement for body in self.parts.values() for statement in walk(body))

    @property
    def names(self) -> list[str]:
        """Every name that is taken in it."""
        variables = (variable for body in self.parts.values() for variable in variables_of(body))
        return [*RESERVED_NAMES, *self.buffers, *(each.name for each in (*self.scalars, *self.slots, *variables))]


@frozen
class Temporary:
    """A buffer in the workspace. `offset` and `size` are bytes, known before the program starts.

    Temporaries that are never live together share bytes.
    """

    name: str
    offset: Expr
    size: Expr


@frozen
class Bypass:
    """A parameter that goes past L2 as a NONE_CACHEABLE one does, in the calls whose sizes meet `condition`."""

    buffer: str
    condition: Expr = 1


@frozen
class TileProgram:
    target: Target
    signature: Signature
    workspace_size: Expr
    temporaries: tuple[Temporary, ...]
    kernels: tuple[Kernel, ...]
    host: Body
    bypasses: tuple[Bypass, ...] = ()

    def statements(self) -> Iterator[Statement]:
        """The host's and then each kernel's, nested ones too."""
        yield from walk(self.host)
        for kernel in self.kernels:
            yield from kernel.statements()

    def __str__(self) -> str:
        from tilefwk.ir.text import print_tiles  # The printer is built on this module.

        return print_tiles(self)


def bodies_of(statement: Statement) -> tuple[Body, ...]:
    if isinstance(statement, For):
        return (statement.body,)
    return (statement.then, statement.otherwise) if isinstance(statement, If) else ()


def walk(body: Body) -> Iterator[Statement]:
    """Every statement, nested ones too, in program order."""
    for statement in body:
        yield statement
        if isinstance(statement, For):
            yield from walk(statement.body)
        elif isinstance(statement, If):
            yield from walk(statement.then)
            yield from walk(statement.otherwise)


def variables_of(body: Body) -> Iterator[Symbol]:
    """What its statements set, loop indices included."""
    setters = (statement for statement in walk(body) if isinstance(statement, Assign | Read | For))
    return (setter.index if isinstance(setter, For) else setter.variable for setter in setters)


def map_bodies(statement: Statement, rewrite: Callable[[Body], Body]) -> Statement:
    if isinstance(statement, For):
        return replace(statement, body=rewrite(statement.body))
    if isinstance(statement, If):
        return replace(statement, then=rewrite(statement.then), otherwise=rewrite(statement.otherwise))
    return statement


def map_parts(kernel: Kernel, rewrite: Callable[[Body], Body]) -> Kernel:
    parts = {core: rewrite(body) for core, body in kernel.parts.items()}
    return replace(kernel, cube=parts.get(Core.CUBE), vector=parts.get(Core.VECTOR))
