"""The graph IR: immutable SSA over whole tensors, with loops, branches and calls as regions.

Tensors are `Value`s and integer scalars are expressions over `Symbol`s; each is defined once, and a region sees what
is defined before it outside. Nothing is mutated: writing a slice gives a new value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import field, replace
from typing import TypeAlias

from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, Require, Scalar, Signature, TensorType
from tilefwk.ir.graph.ops import Op
from tilefwk.ir.remarks import Remark
from tilefwk.ir.tile import TileProgram
from tilefwk.symbolic import Expr, Symbol


@frozen
class Value:
    """A tensor. An argument or constant of the signature is the value with its buffer's name and type."""

    name: str
    type: TensorType

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def dtype(self) -> DataType:
        return self.type.dtype

    @property
    def shape(self) -> Dims:
        return self.type.shape


@frozen
class Tiling:
    """Tile sizes asked for by the author. None leaves the choice to the compiler."""

    vec: tuple[int, int] | None = None
    cube: tuple[int, int, int] | None = None
    buffers: int | None = None


@frozen
class Apply:
    """`output = op(*inputs)`."""

    op: Op
    inputs: tuple[Value, ...]
    output: Value
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)


@frozen
class ReadScalar:
    """`symbol = source[index]`, for an integer or bool tensor. A guard before it keeps `index` in range."""

    symbol: Symbol
    source: Value
    index: Dims
    location: Location | None = field(default=None, compare=False)
    if_finite: int | None = None  # What it is if the data behind it are finite. A profile that has no data takes this.


@frozen
class Let:
    """`symbol = value`. Later expressions mention the name, and so stay short."""

    symbol: Symbol
    value: Expr
    location: Location | None = field(default=None, compare=False)


@frozen
class Show:
    """Print a tensor at run time."""

    label: str
    source: Value
    location: Location | None = field(default=None, compare=False)


Variable: TypeAlias = Value | Symbol
Operand: TypeAlias = Value | Expr


@frozen
class Region:
    nodes: tuple[Node, ...]
    results: tuple[Operand, ...] = ()


@frozen
class Loop:
    """`for index in range(start, stop, step)`, with a positive step.

    `carries` start as `initial` and all take the body's results at once after each trip; `outputs` are their last
    values. The four have one type at each position.
    """

    index: Symbol
    start: Expr
    stop: Expr
    step: Expr
    carries: tuple[Variable, ...]
    initial: tuple[Operand, ...]
    body: Region
    outputs: tuple[Variable, ...]
    parallel: bool | None = None  # True promises independent iterations; False keeps them in order.
    unroll: int = 1
    location: Location | None = field(default=None, compare=False)
    condition: Expr = 1  # Or a scalar carry: the loop ends before the first trip on which that is 0.
    remarks: tuple[Remark, ...] = field(default=(), compare=False)
    proved: bool = False  # Whether `parallel` is the compiler's own finding, and not an author's promise.


@frozen
class Branch:
    """`outputs` are the results of whichever region `condition` picks."""

    condition: Expr
    then: Region
    otherwise: Region
    outputs: tuple[Variable, ...]
    location: Location | None = field(default=None, compare=False)


@frozen
class Call:
    """A library op, kept whole until it is lowered. Its meaning is `body`, in which `parameters` stand for `inputs`.

    The body sees the scalars around it, but no other tensors.
    """

    name: str
    parameters: tuple[Value, ...]
    inputs: tuple[Value, ...]
    body: Region
    outputs: tuple[Value, ...]
    location: Location | None = field(default=None, compare=False)
    rises: bool = False  # It is elementwise in one operand, and but for rounding never falls as that grows.


class Callee:
    """A whole program, with no constants. It is no dataclass, so that traversals stop here: its names are its own."""

    def __init__(self, program: Graph | TileProgram) -> None:
        self.program, self.signature = program, program.signature

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Callee) and (self.program is other.program or self.program == other.program)

    def __hash__(self) -> int:
        return hash(self.signature)


@frozen
class Invoke:
    """Run another program, with launches of its own.

    `inputs` and `scalars` go with its signature's `arguments` and `scalars`. `outputs` are its results, and then the
    final value of each parameter that it writes.
    """

    callee: Callee
    inputs: tuple[Value, ...]
    scalars: tuple[Scalar, ...]
    outputs: tuple[Value, ...]
    location: Location | None = field(default=None, compare=False)


Node: TypeAlias = Apply | ReadScalar | Let | Require | Show | Loop | Branch | Call | Invoke


@frozen
class Choice:
    """The planner is to take this candidate for this work, whatever it costs. Both go by its own names for them."""

    work: str
    plan: str


@frozen
class Graph:
    """The body's results are the signature's `results`, then the final value of each parameter in `written`."""

    signature: Signature
    body: Region
    choices: tuple[Choice, ...] = ()

    def __str__(self) -> str:
        from tilefwk.ir.text import print_graph  # The printer is built on this module.

        return print_graph(self)


def as_value(operand: Operand) -> Value:
    """An operand that is known to be a tensor."""
    assert isinstance(operand, Value)
    return operand


def regions_of(node: Node) -> tuple[Region, ...]:
    if isinstance(node, Loop | Call):
        return (node.body,)
    return (node.then, node.otherwise) if isinstance(node, Branch) else ()


def map_regions(node: Node, rewrite: Callable[[Region], Region]) -> Node:
    if isinstance(node, Loop | Call):
        return replace(node, body=rewrite(node.body))
    if isinstance(node, Branch):
        return replace(node, then=rewrite(node.then), otherwise=rewrite(node.otherwise))
    return node


def walk(region: Region) -> Iterator[Node]:
    """Every node, nested ones too, in program order."""
    for node in region.nodes:
        yield node
        for inner in regions_of(node):
            yield from walk(inner)
