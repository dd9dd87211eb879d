"""Elementwise work and reductions, on the vector cores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field, replace
from typing import Self, TypeVar

from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, with_axis
from tilefwk.ir.graph import Tiling
from tilefwk.ir.graph.ops import Reshape
from tilefwk.ir.schedule.access import Access, Coordinate, listed
from tilefwk.ir.schedule.stages.base import NestStage, wrong_ranks
from tilefwk.ir.schedule.terms import Load, Ramp, ReduceTerm, Term, Terms, args_of, describe
from tilefwk.symbolic import Expr, bounds, product
from tilefwk.target import Core

_SMALL_COPY = 1 << 18  # Elements. Below this, a launch costs more than any way of reading them.

Indexed = TypeVar("Indexed", Access, Coordinate, Ramp)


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
    down: int | None = None  # The axis that tiles go down, if the usual one is too short to fill them.

    core = Core.VECTOR

    @property
    def kind(self) -> str:
        return "reduce" if self.inner else "map"

    @property
    def reads(self) -> list[Access]:
        loads = self.loads
        return [*loads, *(index.source for access in (*loads, *self.writes) for index in access.indices)]

    @property
    def loads(self) -> list[Access]:
        return [term.access for term in self.terms if isinstance(term, Load)]

    @property
    def writes(self) -> list[Access]:
        return [store.access for store in self.stores]

    def listing(self) -> Iterator[str]:
        yield f"vector [{listed(self.extents)}]" + (f" inner {sorted(self.inner)}:" if self.inner else ":")
        yield from (f"  t{k}: {term.dtype} = {describe(term)}" for k, term in enumerate(self.terms))
        yield from (f"  {store.access} {'+' * store.access.adds}= t{store.term}" for store in self.stores)

    def problems(self) -> Iterator[str]:
        rank = len(self.extents)
        yield from wrong_ranks((*self.reads, *self.writes), rank)
        if not self.inner <= set(range(rank)):
            yield f"the inner axes {sorted(self.inner)} are not among its {rank}"
        for position, term in enumerate(self.terms):
            if not all(0 <= arg < position for arg in args_of(term)):
                yield f"t{position} = {describe(term)} uses a term that does not come before it"
            if isinstance(term, Ramp) and len(term.strides) != rank:
                yield f"{describe(term)} needs {rank} strides"
        if self.inner and self.is_stencil:
            yield "it has taps, and reduces"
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
        coordinates = [coordinate.strides for access in self.reads for coordinate in access.coordinates]
        return [access.strides for access in (*self.reads, *self.writes)] + ramps + coordinates

    @property
    def is_stencil(self) -> bool:
        """Whether it has taps. Such a stage reduces nothing."""
        return any(access.coordinates for access in self.reads)

    @property
    def contiguous_axes(self) -> list[int]:
        """Those along which a tile could lie with nothing to transpose."""
        accesses = (*self.reads, *self.writes)
        return [axis for axis in range(len(self.extents)) if all(each.strides[axis] in (0, 1) for each in accesses)]

    @property
    def is_copy(self) -> bool:
        """Whether all that it does is to move elements by their strides."""
        is_bare = (len(self.terms), len(self.loads), len(self.stores)) == (1, 1, 1) and not self.inner
        return is_bare and not self.is_stencil and all(access.is_plain for access in self.footprints)

    @property
    def is_large_transpose(self) -> bool:
        """Whether all that it does is to copy a large tensor to another layout."""
        is_copy = (len(self.terms), len(self.reads), len(self.stores)) == (1, 1, 1)
        if not is_copy or bounds(product(self.extents))[1] <= _SMALL_COPY:
            return False
        return all(1 in each.strides for each in self.footprints) and not self.contiguous_axes

    @property
    def footprints(self) -> list[Access]:
        return [*self.reads, *self.writes]

    def map_indexing(self, change: Callable[[Expr, Dims], tuple[Expr, Dims]]) -> Self:
        """With another offset and other strides for every load, ramp and store."""

        def move(item: Indexed) -> Indexed:
            offset, strides = change(item.offset, item.strides)
            return replace(item, offset=offset, strides=strides)

        def move_access(access: Access) -> Access:
            if not access.coordinates and not access.indices:
                return move(access)
            indices = tuple(replace(index, source=move(index.source)) for index in access.indices)
            return replace(move(access), coordinates=tuple(map(move, access.coordinates)), indices=indices)

        def move_term(term: Term) -> Term:
            if isinstance(term, Load):
                return Load(move_access(term.access))
            return move(term) if isinstance(term, Ramp) else term

        stores = tuple(replace(store, access=move_access(store.access)) for store in self.stores)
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
        return replace(moved, extents=extents, inner=frozenset(inner), down=None)

    def keeping(self, axes: Sequence[int], extents: Dims | None = None) -> VectorStage:
        """Over only `axes`, in that order."""
        inner = (position for position, axis in enumerate(axes) if axis in self.inner)
        kept = tuple((extents or self.extents)[axis] for axis in axes)
        stage = self.reindexed(kept, inner, lambda strides: tuple(strides[axis] for axis in axes))
        return replace(stage, down=axes.index(self.down)) if self.down in axes else stage
