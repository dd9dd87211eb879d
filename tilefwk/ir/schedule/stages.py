"""A stage is one iteration space on one kind of core, run as if all its loads came before its stores."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, Self, TypeVar

from tilefwk.dtypes import TileOpFormat
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, with_axis
from tilefwk.ir.graph import Tiling
from tilefwk.ir.graph.ops import Reshape
from tilefwk.ir.schedule.access import Access, listed
from tilefwk.ir.schedule.terms import Load, Ramp, ReduceTerm, Term, Terms, args_of, describe
from tilefwk.symbolic import Expr
from tilefwk.target import Core, Layout

Indexed = TypeVar("Indexed", Access, Ramp)


class Stage:
    """All that the listing, the verifier and the passes that order, distribute and synchronise stages know of one."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """A word for it, in the name of its kernel."""

    @property
    @abstractmethod
    def core(self) -> Core: ...

    @property
    @abstractmethod
    def reads(self) -> list[Access]: ...

    @property
    @abstractmethod
    def writes(self) -> list[Access]: ...

    @property
    @abstractmethod
    def tiling(self) -> Tiling: ...

    @property
    @abstractmethod
    def location(self) -> Location | None: ...

    @abstractmethod
    def listing(self) -> Iterator[str]:
        """Its lines of text."""

    @abstractmethod
    def problems(self) -> Iterator[str]:
        """Each way in which it breaks the rules of its kind."""


class NestStage(Stage):
    """A stage that is a nest of loops over `extents`, so that it can be cut along any of them."""

    if TYPE_CHECKING:  # Real properties would be in the way of a kind that has these as fields.

        @property
        def extents(self) -> Dims: ...

        @property
        def inner(self) -> frozenset[int]:
            """The axes that it reduces along."""

    @property
    @abstractmethod
    def footprints(self) -> list[Access]:
        """Its reads and then its writes, each with a stride for every axis."""

    @abstractmethod
    def part(self, axis: int, start: Expr, extent: Expr) -> Self:
        """The same work, for `extent` indices of one axis. Along an inner axis, it reduces only those."""


def _wrong_ranks(accesses: Iterable[Access], rank: int) -> Iterator[str]:
    return (f"{access} needs {rank} strides" for access in accesses if len(access.strides) != rank)


@frozen
class Store:
    """A store varies along every axis, or along exactly those that are not inner."""

    access: Access
    term: int
    location: Location | None = field(default=None, compare=False)


@frozen
class VectorStage(NestStage):
    extents: Dims = field()
    inner: frozenset[int] = field()
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)
    transposed: bool = False  # Whether its rows are so short that tiles hold them as columns.
    cores: Expr = 1  # How many are worth starting for it, where it has a launch of its own.

    core = Core.VECTOR

    @property
    def kind(self) -> str:
        return "reduce" if self.inner else "map"

    @property
    def reads(self) -> list[Access]:
        return [term.access for term in self.terms if isinstance(term, Load)]

    @property
    def writes(self) -> list[Access]:
        return [store.access for store in self.stores]

    def listing(self) -> Iterator[str]:
        yield f"vector [{listed(self.extents)}]" + (f" inner {sorted(self.inner)}:" if self.inner else ":")
        yield from (f"  t{k}: {term.dtype} = {describe(term)}" for k, term in enumerate(self.terms))
        yield from (f"  {store.access} = t{store.term}" for store in self.stores)

    def problems(self) -> Iterator[str]:
        rank = len(self.extents)
        yield from _wrong_ranks((*self.reads, *self.writes), rank)
        if not self.inner <= set(range(rank)):
            yield f"the inner axes {sorted(self.inner)} are not among its {rank}"
        for position, term in enumerate(self.terms):
            if not all(0 <= arg < position for arg in args_of(term)):
                yield f"t{position} = {describe(term)} uses a term that does not come before it"
            if isinstance(term, Ramp) and len(term.strides) != rank:
                yield f"{describe(term)} needs {rank} strides"
        if not self.stores:
            yield "it stores nothing"
        for store in self.stores:
            if not 0 <= store.term < len(self.terms):
                yield f"there is no t{store.term} to store"
            elif self.terms[store.term].dtype is not store.access.dtype:
                yield f"t{store.term} is {self.terms[store.term].dtype}, but is stored as {store.access.dtype}"
            if store.access.constant_axes not in (frozenset(), self.inner):
                yield f"{store.access} is written again and again along an axis that is not reduced"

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

    @property
    def footprints(self) -> list[Access]:
        return [*self.reads, *self.writes]

    def map_indexing(self, change: Callable[[Expr, Dims], tuple[Expr, Dims]]) -> Self:
        """With another offset and other strides for every load, ramp and store."""

        def move(item: Indexed) -> Indexed:
            offset, strides = change(item.offset, item.strides)
            return replace(item, offset=offset, strides=strides)

        def move_term(term: Term) -> Term:
            return move(term) if isinstance(term, Ramp) else Load(move(term.access)) if isinstance(term, Load) else term

        stores = tuple(replace(store, access=move(store.access)) for store in self.stores)
        return replace(self, terms=tuple(map(move_term, self.terms)), stores=stores)

    def part(self, axis: int, start: Expr, extent: Expr) -> Self:
        moved = self if start == 0 else self.map_indexing(lambda at, strides: (at + start * strides[axis], strides))
        return replace(moved, extents=with_axis(self.extents, axis, extent))

    def squeezed(self) -> VectorStage:
        """Without its axes of size 1."""
        return self.keeping([axis for axis, extent in enumerate(self.extents) if extent != 1])

    def reshaped(self, extents: Dims) -> VectorStage | None:
        """Its elements in the same order, over other axes; None if strides cannot say that. It reduces nothing."""
        moved = {strides: Reshape(extents).restride(self.extents, strides) for strides in self.strides}
        found = {old: new[1] for old, new in moved.items() if new}
        return self.reindexed(extents, (), found.__getitem__) if len(found) == len(moved) else None

    @property
    def rounds(self) -> list[int]:
        """For each term, how many reductions lie between it and the loads, itself included."""
        rounds: list[int] = []
        for term in self.terms:
            rounds.append(max((rounds[arg] for arg in args_of(term)), default=0) + isinstance(term, ReduceTerm))
        return rounds

    @property
    def varying(self) -> list[frozenset[int]]:
        """For each term, the axes that it varies along."""
        varying: list[frozenset[int]] = []
        for term in self.terms:
            strides = term.access.strides if isinstance(term, Load) else term.strides if isinstance(term, Ramp) else ()
            axes = frozenset(axis for axis, stride in enumerate(strides) if stride != 0)
            axes = axes.union(*(varying[arg] for arg in args_of(term)))
            varying.append(frozenset(range(len(self.extents))) - self.inner if isinstance(term, ReduceTerm) else axes)
        return varying

    def reindexed(self, extents: Dims, inner: Iterable[int], restride: Callable[[Dims], Dims]) -> VectorStage:
        """The same work over other axes."""
        moved = self.map_indexing(lambda offset, strides: (offset, restride(strides)))
        return replace(moved, extents=extents, inner=frozenset(inner))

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

    @property
    def staged_layout(self) -> Layout:
        """How it lies in L1."""
        return Layout.ZN if self.transposed else Layout.NZ

    def from_index(self, axis: int, start: Expr) -> Matrix:
        """What lies at `start` and beyond, on an axis that is counted from the end."""
        if self.format is TileOpFormat.NZ and axis >= -2:
            row, col = self.origin
            return replace(self, origin=(row + start, col) if axis == -2 else (row, col + start))
        return replace(self, access=self.access.from_index(axis, start))


@frozen
class CubeTiles:
    """How a matmul's result is cut up."""

    m: int  # A tile's capacity.
    n: int
    m_step: Expr  # How far a tile goes, which may be less, and settled only at run time.
    n_step: Expr
    kept: str = ""  # "a" or "b": that operand stays in L1, all of K deep, while a core works along the other.


@frozen
class CubeStage(NestStage):
    """`out[batch, m, n] = a[batch, m, k] @ b[batch, k, n] + bias[n]`, added up in L0C along the axes in `summed`."""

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
    summed: frozenset[int] = frozenset()  # Of the batch. `out` has a stride of 0 along them.
    sharers: tuple[tuple[Expr, Expr], ...] = ()  # Its index among the blocks that read each operand, and their number.
    tiles: CubeTiles | None = None
    resumes: Expr = 0  # Whether it adds to what `out` holds, which it can only in L0C.

    kind = "matmul"
    core = Core.CUBE

    @property
    def extents(self) -> Dims:
        return *self.batch, self.m, self.n, self.k

    @property
    def inner(self) -> frozenset[int]:
        return self.summed | {len(self.batch) + 2}

    @property
    def result_extents(self) -> Dims:
        return tuple(1 if axis in self.summed else extent for axis, extent in enumerate(self.extents[:-1]))

    @property
    def footprints(self) -> list[Access]:
        (*a, a_m, a_k), (*b, b_k, b_n) = self.a.access.strides, self.b.access.strides
        strides = [(*a, a_m, 0, a_k), (*b, 0, b_n, b_k), *[(0,) * len(a) + (0, 1, 0)] * bool(self.bias)]
        pairs = zip((*self.reads, self.out), (*strides, (*self.out.strides, 0)), strict=True)
        return [replace(access, strides=each) for access, each in pairs]

    def part(self, axis: int, start: Expr, extent: Expr) -> Self:
        a, b, bias, out = self.a, self.b, self.bias, self.out
        match axis - len(self.batch):
            case 0:
                return replace(self, m=extent, a=a.from_index(-2, start), out=out.from_index(-2, start))
            case 1:
                bias = bias and bias.from_index(-1, start)
                return replace(self, n=extent, b=b.from_index(-1, start), bias=bias, out=out.from_index(-1, start))
            case 2:
                return replace(self, k=extent, a=a.from_index(-1, start), b=b.from_index(-2, start))
        a, b = (matrix.from_index(axis - len(self.batch) - 2, start) for matrix in (a, b))
        return replace(self, batch=with_axis(self.batch, axis, extent), a=a, b=b, out=out.from_index(axis, start))

    @property
    def reads(self) -> list[Access]:
        return [self.a.access, self.b.access, *([self.bias] if self.bias else [])]

    @property
    def writes(self) -> list[Access]:
        return [self.out]

    def listing(self) -> Iterator[str]:
        product = f"{self.a.access} @ {self.b.access}" + (f" + {self.bias}" if self.bias else "")
        summed = f" summed {sorted(self.summed)}" if self.summed else ""
        resumed = "" if self.resumes == 0 else f" + itself if {self.resumes}"
        yield f"cube [{listed(self.extents)}]{summed}: {self.out} = {product}{resumed}"

    def problems(self) -> Iterator[str]:
        yield from _wrong_ranks((self.a.access, self.b.access, self.out), len(self.batch) + 2)
        yield from _wrong_ranks([self.bias] if self.bias else [], 1)
        if self.a.access.dtype is not self.b.access.dtype:
            yield f"the cube cannot multiply {self.a.access.dtype} by {self.b.access.dtype}"
        for matrix in (self.a, self.b):
            if matrix.access.strides[-2 if matrix.transposed else -1] != 1:
                yield f"the {'columns' if matrix.transposed else 'rows'} of {matrix.access} are not contiguous"
        if any(axis >= len(self.batch) or self.out.strides[axis] != 0 for axis in self.summed):
            yield f"{self.out} varies along an axis that is summed"
        if self.out.strides[-1] != 1 and self.n != 1:
            yield f"the rows of {self.out} are not contiguous"


@frozen
class CubeMove(Stage):
    """Take a whole matrix from GM to its place in L1, or from its place in L0C to GM."""

    rows: Expr
    cols: Expr
    source: Matrix
    out: Access
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    kind = "move"
    core = Core.CUBE

    @property
    def reads(self) -> list[Access]:
        return [self.source.access]

    @property
    def writes(self) -> list[Access]:
        return [self.out]

    def listing(self) -> Iterator[str]:
        yield f"cube [{self.rows}, {self.cols}]: {self.out} = {self.source.access}"

    def problems(self) -> Iterator[str]:
        return _wrong_ranks((self.source.access, self.out), 2)


@frozen
class Prefetch(Stage):
    """Pull the first `size` elements of a buffer into L2."""

    access: Access
    size: Expr
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    kind = "prefetch"
    core = Core.VECTOR

    @property
    def reads(self) -> list[Access]:
        return [self.access]

    @property
    def writes(self) -> list[Access]:
        return []

    def listing(self) -> Iterator[str]:
        yield f"prefetch {self.access.buffer}"

    def problems(self) -> Iterator[str]:
        if self.access.strides != (1,):
            yield f"{self.access} is not one contiguous run"
