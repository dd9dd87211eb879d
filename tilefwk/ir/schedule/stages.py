"""A stage is one iteration space on one kind of core, run as if all its loads came before its stores."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field, replace

from tilefwk.dtypes import TileOpFormat
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.access import Access, listed
from tilefwk.ir.schedule.terms import Load, Ramp, Term, Terms, args_of, describe
from tilefwk.symbolic import Expr
from tilefwk.target import Core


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


def _wrong_ranks(accesses: Iterable[Access], rank: int) -> Iterator[str]:
    return (f"{access} needs {rank} strides" for access in accesses if len(access.strides) != rank)


@frozen
class Store:
    """A store varies along every axis, or along exactly those that are not inner."""

    access: Access
    term: int
    location: Location | None = field(default=None, compare=False)


@frozen
class VectorStage(Stage):
    extents: Dims
    inner: frozenset[int]  # The axes that its reductions combine along.
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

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
class CubeStage(Stage):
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

    kind = "matmul"
    core = Core.CUBE

    @property
    def reads(self) -> list[Access]:
        return [self.a.access, self.b.access, *([self.bias] if self.bias else [])]

    @property
    def writes(self) -> list[Access]:
        return [self.out]

    def listing(self) -> Iterator[str]:
        product = f"{self.a.access} @ {self.b.access}" + (f" + {self.bias}" if self.bias else "")
        yield f"cube [{listed([*self.batch, self.m, self.n, self.k])}]: {self.out} = {product}"

    def problems(self) -> Iterator[str]:
        yield from _wrong_ranks((self.a.access, self.b.access, self.out), len(self.batch) + 2)
        yield from _wrong_ranks([self.bias] if self.bias else [], 1)
        if self.a.access.dtype is not self.b.access.dtype:
            yield f"the cube cannot multiply {self.a.access.dtype} by {self.b.access.dtype}"
        for matrix in (self.a, self.b):
            if matrix.access.strides[-2 if matrix.transposed else -1] != 1:
                yield f"the {'columns' if matrix.transposed else 'rows'} of {matrix.access} are not contiguous"
        if self.out.strides[-1] != 1 and self.n != 1:
            yield f"the rows of {self.out} are not contiguous"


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
