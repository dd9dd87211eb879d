"""The loop nest of a vector stage.

One pass, where the inner axes fit in a tile:      Streaming, where they may not:

    for each tile:                                     for each tile of the outer axes:
        load, compute, reduce, compute, store              for each round of reductions:
                                                               for each piece: load, compute, add to a total
                                                           for each piece: load, compute, store
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from tilefwk.dtypes import bool_
from tilefwk.ir.schedule import Load, Ramp, ReduceTerm, Store, args_of
from tilefwk.ir.schedule.plans import VectorPlan, tile_count
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.passes.emit.builder import Builder, Span, Workers
from tilefwk.passes.emit.frame import Position
from tilefwk.passes.emit.transfers.orders import Orders
from tilefwk.passes.emit.values import Computed, TileValues
from tilefwk.symbolic import Expr, all_of, bounds, less, maximum, minimum, product


def emit_vector(builder: Builder, plan: VectorPlan, workers: Workers) -> None:
    _Nest(builder, plan, workers.blocks).emit(workers)


class _Nest:
    def __init__(self, builder: Builder, plan: VectorPlan, cores: int) -> None:
        self.builder, self.plan, self.stage, self.cores = builder, plan, plan.stage, cores
        self.extents = list(self.stage.extents)
        self.origin: dict[int, Expr] = {}
        self.steps: dict[int, Expr] = {}
        self.varying, self.rounds = self.stage.varying, self.stage.rounds

    def emit(self, workers: Workers) -> None:
        builder, plan, inner = self.builder, self.plan, self.stage.inner
        builder.location = self.stage.location
        self.steps = {axis: builder.let("stride", step, 1) for axis, step in enumerate(plan.steps)}
        if plan.halved is not None:
            half = builder.half(self.extents[plan.halved])
            self.origin[plan.halved] = workers.index * half
            own = minimum(half, maximum(0, self.extents[plan.halved] - workers.index * half))
            self.extents[plan.halved], workers = builder.let("share", own), Workers()

        # An axis that one tile covers is no loop, but nothing may run if it is empty.
        whole = [
            axis
            for axis, step in self.steps.items()
            if bounds(self.extents[axis])[1] <= bounds(step)[0] and not (plan.streams and axis in inner)
        ]
        whole += [axis for axis in inner if not plan.streams and axis not in whole]
        looped = [axis for axis in self.steps if axis not in inner and axis not in whole]
        looped.sort(key=lambda axis: (axis == plan.axes.col, axis == plan.axes.row))
        with builder.when(all_of(*(builder.facts.simplify(less(0, self.extents[axis])) for axis in whole))):
            limits = {axis: bounds(self.steps[axis])[1] for axis in whole}
            spans = {
                axis: Span(0, builder.let(self._stem(axis) + "s", self.extents[axis], 1, limits[axis]))
                for axis in whole
            }
            counts = [builder.let("tiles", tile_count(self.extents[axis], self.steps[axis])) for axis in looped]
            self.orders = Orders(builder, plan, plan.row in whole)
            hoisted = self._hoist(spans, product(counts))
            with builder.loop("tile", workers.index, product(counts), workers.count) as flat:
                for axis, index in zip(looped, unflatten(flat, counts), strict=True):
                    spans[axis] = self._span(axis, index * self.steps[axis])
                if plan.streams:
                    self._stream(spans)
                else:
                    self._values(spans, hoisted).compute((), self.stage.stores)

    def _stem(self, axis: int) -> str:
        return "row" if axis == self.plan.axes.row else "col" if axis == self.plan.axes.col else "index"

    def _span(self, axis: int, start: Expr) -> Span:
        return self.builder.span(self._stem(axis), start, self.extents[axis], self.steps[axis])

    def _values(self, spans: Mapping[int, Span], given: Mapping[int, Computed]) -> TileValues:
        return TileValues(self.builder, self.plan, Position(self.origin, dict(spans)), given, self.orders)

    def _frontier(self, roots: Sequence[int], is_outer: list[bool]) -> list[int]:
        """The outer terms that computing `roots` in an inner block would read."""
        inside = self.stage.needed_by(roots, is_outer.__getitem__)
        read = [*roots, *(arg for position in inside for arg in args_of(self.stage.terms[position]))]
        return [position for position in dict.fromkeys(read) if is_outer[position]]

    def _hoist(self, spans: Mapping[int, Span], total: Expr) -> Mapping[int, Computed]:
        """Compute once what is the same in every tile, such as a norm's weights, a table to look up, or positions."""
        terms = self.stage.terms
        has_table = any(access.span != 0 for access in self.stage.loads)
        numbers = (term for term in terms if term.dtype is not bool_)  # A half-plane makes no tile of its ramps.
        has_iota = any(isinstance(terms[arg], Ramp) for term in numbers for arg in args_of(term))
        if (self.cores == 1 and not (has_table or has_iota)) or self.plan.streams or bounds(total)[1] <= self.cores:
            return {}
        is_invariant = [
            axes <= spans.keys() and not rounds for axes, rounds in zip(self.varying, self.rounds, strict=True)
        ]
        roots = self._frontier([store.term for store in self.stage.stores], is_invariant)
        values = self._values(spans, {})
        values.compute(roots)
        return {position: values.values[position] for position in roots}

    def _stream(self, spans: Mapping[int, Span]) -> None:
        stage, outer = self.stage, self._values(spans, {})
        is_outer = [axes.isdisjoint(stage.inner) for axes in self.varying]
        outer.compute([k for k, term in enumerate(stage.terms) if is_outer[k] and isinstance(term, Load)], lasting=True)
        for number in range(1, max(self.rounds) + 1):
            reductions = {
                k: term
                for k, term in enumerate(stage.terms)
                if isinstance(term, ReduceTerm) and self.rounds[k] == number
            }
            sources = [reduction.args[0] for reduction in reductions.values()]
            outer.compute(self._frontier(sources, is_outer), lasting=True)
            totals = {k: outer.empty_total(reduction) for k, reduction in reductions.items()}
            with self._pieces(spans, outer) as piece:
                piece.compute(sources)
                for position, reduction in reductions.items():
                    piece.accumulate(reduction, totals[position])
            for position, total in totals.items():
                outer.keep(position, outer.reduce(reductions[position], total))

        def is_along_inner(store: Store) -> bool:
            return any(store.access.strides[axis] != 0 for axis in stage.inner)

        if stores := [store for store in stage.stores if is_along_inner(store)]:
            outer.compute(self._frontier([store.term for store in stores], is_outer), lasting=True)
            with self._pieces(spans, outer) as piece:
                piece.compute((), stores)
        outer.compute((), [store for store in stage.stores if not is_along_inner(store)], lasting=True)

    @contextmanager
    def _pieces(self, spans: Mapping[int, Span], outer: TileValues) -> Iterator[TileValues]:
        """Loop over the inner axes."""
        spans, axes = dict(spans), self.plan.axes
        self.builder.location = self.stage.location
        with ExitStack() as loops:
            for axis in sorted(self.stage.inner, key=lambda axis: (axis in (axes.row, axes.col), axis)):
                step = self.steps[axis]
                assert isinstance(step, int)
                loop = self.builder.loop(self._stem(axis), 0, self.extents[axis], step, step, keep=True)
                spans[axis] = self._span(axis, loops.enter_context(loop))
            yield self._values(spans, outer.values)
