"""The schedule: the form between the two IRs, in which fused stages read and write buffers in GM.

A stage is one iteration space on one kind of core. Stages run in order, each as if all its loads came before its
stores.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tilefwk.dtypes import DataType, TileOpFormat, int32
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, FloatArg, Require, Scalar, Signature, exactly, in_whole_lines
from tilefwk.ir.graph import Tiling
from tilefwk.ir.ops import Bitcast, Cast, Map, Reduction, Where
from tilefwk.ir.tile import Assign, Print
from tilefwk.symbolic import Expr, Facts, Symbol, ceil_div, less, less_equal, maximum, negate
from tilefwk.target import Target


@frozen
class Box:
    """A part of a buffer seen as a dense tensor of `shape`: on each axis, `spans` elements from `starts`."""

    shape: Dims
    starts: Dims
    spans: Dims


@frozen
class Access:
    """The element `offset + sum(index * strides)` of a buffer, at each index of an iteration space.

    Strides are never negative, and distinct indices reach distinct elements except along a stride of 0.
    """

    buffer: str
    dtype: DataType
    offset: Expr
    strides: Dims
    box: Box | None = field(default=None, compare=False)  # Holds every element reached; None is the whole buffer.
    copy: Expr = 0  # Which copy, of a temporary that has several.


# The terms of a vector stage. Each is a value at every index, and names its arguments by their positions in the stage.


@frozen
class Load:
    access: Access

    @property
    def dtype(self) -> DataType:
        return self.access.dtype


@dataclass(frozen=True, slots=True, eq=False)
class Literal:
    value: Scalar
    dtype: DataType

    def _key(self) -> tuple[object, DataType]:
        return exactly(self.value), self.dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@frozen
class Ramp:
    """`offset + sum(index * strides)` itself."""

    offset: Expr
    strides: Dims
    dtype: DataType = int32


@frozen
class Compute:
    """An elementwise op of the graph. Instruction selection replaces it with Primitives."""

    op: Map | Where | Cast | Bitcast
    args: tuple[int, ...]
    dtype: DataType
    location: Location | None = field(default=None, compare=False)


@frozen
class Primitive:
    """An elementwise instruction of the table, by the name of its tile-by-tile form, on dtypes that it takes.

    Tiling picks the scalar or broadcasting form where one fits the arguments. Two names are its own: `bitcast`, which
    is free, and `choose(a, b, then, otherwise)`, which compares `a` with `b` by `mode` and selects.
    """

    name: str
    args: tuple[int, ...]
    dtype: DataType
    mode: str = ""
    location: Location | None = field(default=None, compare=False)


@frozen
class Fold:
    """Its one argument combined along the stage's inner axes."""

    kind: Reduction
    args: tuple[int, ...]
    dtype: DataType
    location: Location | None = field(default=None, compare=False)


Term: TypeAlias = Load | Literal | Ramp | Compute | Primitive | Fold


def args_of(term: Term) -> tuple[int, ...]:
    return term.args if isinstance(term, Compute | Primitive | Fold) else ()


class Terms:
    """Builds a stage's terms in order, sharing equal ones."""

    def __init__(self) -> None:
        self.items: list[Term] = []
        self._positions: dict[Term, int] = {}

    def add(self, term: Term) -> int:
        position = self._positions.setdefault(term, len(self.items))
        if position == len(self.items):
            self.items.append(term)
        return position

    def copy(self, term: Term, moved: Sequence[int] | Mapping[int, int]) -> int:
        """Add a term of another stage, whose terms are here at the positions `moved`."""
        if isinstance(term, Compute | Primitive | Fold):
            term = replace(term, args=tuple(moved[arg] for arg in term.args))
        return self.add(term)


@frozen
class Store:
    """A store varies along every axis, or along exactly those that are not inner."""

    access: Access
    term: int
    location: Location | None = field(default=None, compare=False)


@frozen
class VectorStage:
    extents: Dims
    inner: frozenset[int]  # The axes that Folds combine along.
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    @property
    def reads(self) -> list[Access]:
        return [term.access for term in self.terms if isinstance(term, Load)]

    @property
    def writes(self) -> list[Access]:
        return [store.access for store in self.stores]

    def needed_by(self, roots: Iterable[int], given: Callable[[int], bool] = lambda _: False) -> list[int]:
        """The terms to compute for `roots`, in order, where those that are `given` are at hand."""
        needed = set(roots)
        for position in reversed(range(max(needed, default=-1) + 1)):
            if position in needed and not given(position):
                needed.update(args_of(self.terms[position]))
        return sorted(position for position in needed if not given(position))

    def pruned(self) -> VectorStage:
        """Without the terms that no store needs."""
        terms, moved = Terms(), dict[int, int]()
        for position in self.needed_by(store.term for store in self.stores):
            moved[position] = terms.copy(self.terms[position], moved)
        stores = tuple(replace(store, term=moved[store.term]) for store in self.stores)
        return replace(self, terms=tuple(terms.items), stores=stores)

    @property
    def strides(self) -> list[Dims]:
        """Those of every load, ramp and store."""
        ramps = [term.strides for term in self.terms if isinstance(term, Ramp)]
        return [access.strides for access in (*self.reads, *self.writes)] + ramps

    def reindexed(self, extents: Dims, inner: Iterable[int], restride: Callable[[Dims], Dims]) -> VectorStage:
        """The same work over other axes."""

        def move(access: Access) -> Access:
            return replace(access, strides=restride(access.strides))

        def move_term(term: Term) -> Term:
            if isinstance(term, Ramp):
                return replace(term, strides=restride(term.strides))
            return Load(move(term.access)) if isinstance(term, Load) else term

        terms = tuple(map(move_term, self.terms))
        stores = tuple(replace(store, access=move(store.access)) for store in self.stores)
        return replace(self, extents=extents, inner=frozenset(inner), terms=terms, stores=stores)

    def keeping(self, axes: Sequence[int], extents: Dims | None = None) -> VectorStage:
        """Over only `axes`, in that order."""
        inner = (position for position, axis in enumerate(axes) if axis in self.inner)
        kept = tuple((extents or self.extents)[axis] for axis in axes)
        return self.reindexed(kept, inner, lambda strides: tuple(strides[axis] for axis in axes))


@frozen
class Matrix:
    """An operand of the cube, over the batch axes, rows and columns. One of its last two strides is 1.

    NZ counts the other stride between strips of fractals, and starts `origin` rows and columns into its matrix.
    """

    access: Access
    format: TileOpFormat = TileOpFormat.ND
    transposed: bool = False  # Whether it is the rows that lie next to each other.
    origin: tuple[Expr, Expr] = (0, 0)


@frozen
class CubeStage:
    """`out[batch, m, n] = a[batch, m, k] @ b[batch, k, n] + bias[n]`."""

    batch: Dims
    m: Expr
    n: Expr
    k: Expr
    a: Matrix
    b: Matrix
    bias: Access | None
    out: Access
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    @property
    def reads(self) -> list[Access]:
        return [self.a.access, self.b.access, *([self.bias] if self.bias else [])]

    @property
    def writes(self) -> list[Access]:
        return [self.out]


Stage: TypeAlias = VectorStage | CubeStage


@frozen
class Prefetch:
    """Pull the first `size` elements of a buffer into L2."""

    access: Access
    size: Expr
    location: Location | None = field(default=None, compare=False)


@frozen
class Fetch:
    """Read one element into a variable."""

    variable: Symbol
    access: Access
    location: Location | None = field(default=None, compare=False)


@frozen
class Loop:
    index: Symbol
    start: Expr
    stop: Expr
    step: Expr
    body: Steps
    carried: tuple[Symbol, ...] = ()  # The variables that one trip sets for the next.
    private: tuple[str, ...] = field(default=(), compare=False)  # The temporaries that do not outlive a trip.
    parallel: bool | None = None
    unroll: int = 1
    location: Location | None = field(default=None, compare=False)

    @property
    def trips(self) -> Expr:
        return maximum(0, ceil_div(self.stop - self.start, self.step))

    def facts_inside(self, facts: Facts) -> Facts:
        return facts.assume(less_equal(self.start, self.index), less(self.index, self.stop))


@frozen
class Branch:
    condition: Expr
    then: Steps
    otherwise: Steps
    location: Location | None = field(default=None, compare=False)
    implies: Expr = 1  # What else the stages of `then` can count on.


@frozen
class Exchange:
    """A mixed block's cores all finish their earlier stages before any starts a later one."""

    location: Location | None = field(default=None, compare=False)


@frozen
class Call:
    """Run a task, on these buffers and scalars."""

    task: str
    buffers: tuple[str, ...]
    scalars: tuple[Symbol | FloatArg, ...]
    location: Location | None = field(default=None, compare=False)


Step: TypeAlias = Stage | Prefetch | Fetch | Assign | Require | Print | Loop | Branch | Exchange | Call
Steps: TypeAlias = tuple[Step, ...]


@frozen
class Private:
    """A temporary that each block has to itself."""

    name: str
    size: Expr  # Bytes in one copy.
    copies: int = 1

    @property
    def pitch(self) -> Expr:
        return in_whole_lines(self.size)


@frozen
class Task:
    """What becomes one kernel: a stage that spans all cores, or a body that each block runs for its part of `grid`."""

    name: str
    buffers: tuple[str, ...]
    scalars: tuple[Symbol | FloatArg, ...]
    grid: tuple[Loop, ...]  # Nested loops of independent iterations, outermost first, without their bodies.
    body: Steps
    private: tuple[Private, ...] = ()
    location: Location | None = field(default=None, compare=False)


@frozen
class Schedule:
    target: Target
    signature: Signature
    temporaries: Mapping[str, Expr]  # The most bytes that each can need.
    steps: Steps
    tasks: tuple[Task, ...] = ()


def walk(steps: Steps) -> Iterator[Step]:
    """Every step, nested ones too, in order."""
    stack = list(reversed(steps))
    while stack:
        yield (step := stack.pop())
        if isinstance(step, Loop):
            stack += reversed(step.body)
        elif isinstance(step, Branch):
            stack += reversed((*step.then, *step.otherwise))


def walk_with_facts(steps: Steps, facts: Facts) -> Iterator[tuple[Step, Facts]]:
    """Every step, with what the loops and branches around it establish."""
    for step in steps:
        yield step, facts
        if isinstance(step, Loop):
            yield from walk_with_facts(step.body, step.facts_inside(facts))
        elif isinstance(step, Branch):
            yield from walk_with_facts(step.then, facts.assume(step.condition, step.implies))
            yield from walk_with_facts(step.otherwise, facts.assume(negate(step.condition)))


def variables_set_in(steps: Steps) -> set[Symbol]:
    setters = (step for step in walk(steps) if isinstance(step, Assign | Fetch | Loop))
    return {step.index if isinstance(step, Loop) else step.variable for step in setters}


def map_bodies(step: Step, rewrite: Callable[[Steps], Steps]) -> Step:
    if isinstance(step, Loop):
        return replace(step, body=rewrite(step.body))
    if isinstance(step, Branch):
        return replace(step, then=rewrite(step.then), otherwise=rewrite(step.otherwise))
    return step


def reads_of(step: Step) -> list[Access]:
    """What the step itself reads, nested steps aside."""
    if isinstance(step, Print):
        return [Access(step.buffer, step.type.dtype, 0, ())]
    if isinstance(step, Fetch | Prefetch):
        return [step.access]
    return step.reads if isinstance(step, VectorStage | CubeStage) else []


def writes_of(step: Step) -> list[Access]:
    return step.writes if isinstance(step, VectorStage | CubeStage) else []


def accesses_of(step: Step) -> list[Access]:
    return [*reads_of(step), *writes_of(step)]


def buffers_written_in(steps: Steps) -> set[str]:
    return {access.buffer for step in walk(steps) for access in writes_of(step)}
