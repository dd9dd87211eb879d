"""The loop nest of a vector stage.

One pass, where the inner axes fit in a tile:      Streaming, where they may not:

    for each tile:                                     for each tile of the outer axes:
        load, compute, fold, compute, store                for each round of folds:
                                                               for each piece: load, compute, fold into a total
                                                           for each piece: load, compute, store
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from tilefwk.passes.stages import Fold, Literal, Load, Ramp, Store, args_of
from tilefwk.passes.tile.builder import Builder, Span, Workers, tile_count
from tilefwk.passes.tile.residency import OnChip
from tilefwk.passes.tile.shapes import VectorPlan, half_of
from tilefwk.passes.tile.values import Position, TileValues, Value
from tilefwk.symbolic import Expr, all_of, bounds, ceil_div, less, maximum, minimum, product

_LEAST_TILE = 2048  # Elements. Below this, one more core costs more to start than it saves.
_SHARE_UNIT = 256


def tile_steps(plan: VectorPlan, cores: int) -> dict[int, Expr]:
    """How far a tile goes along each axis. A stage too small to give each of `cores` a full tile takes smaller ones."""
    axes, stage = plan.axes, plan.stage
    steps: dict[int, Expr] = dict.fromkeys(range(len(stage.extents)), 1)
    steps |= {axis: step for axis, step in ((axes.row, plan.rows), (axes.col, plan.cols)) if axis is not None}
    spread = [axis for axis in steps if axis not in stage.inner and tile_count(stage.extents[axis], steps[axis]) != 1]
    spread = spread or [axis for axis in (axes.row, axes.col) if axis is not None and axis not in stage.inner][:1]
    if cores > 1 and len(spread) == 1 and stage.tiling.vec is None:
        (axis,) = spread
        if axis == axes.row:
            least = max(1, _LEAST_TILE // plan.cols)
            steps[axis] = minimum(plan.rows, maximum(least, ceil_div(stage.extents[axis], cores)))
        elif axis == axes.col and not stage.inner:
            share = ceil_div(stage.extents[axis], cores * _SHARE_UNIT) * _SHARE_UNIT
            steps[axis] = minimum(plan.cols, maximum(_LEAST_TILE, share))
    return steps


def tile_total(plan: VectorPlan, cores: int) -> Expr:
    stage = plan.stage
    return product(
        tile_count(stage.extents[a], step) for a, step in tile_steps(plan, cores).items() if a not in stage.inner
    )


def emit_vector(builder: Builder, plan: VectorPlan, workers: Workers, cores: int, on_chip: OnChip) -> None:
    """`cores` is how many the stage can spread over at most: 1 inside a block."""
    _Nest(builder, plan, cores, on_chip).emit(workers)


class _Nest:
    def __init__(self, builder: Builder, plan: VectorPlan, cores: int, on_chip: OnChip) -> None:
        self.builder, self.plan, self.stage, self.cores, self.on_chip = builder, plan, plan.stage, cores, on_chip
        self.extents = list(self.stage.extents)
        self.origin: dict[int, Expr] = {}
        self.steps: dict[int, Expr] = {}
        self.varying: list[frozenset[int]] = []  # For each term, the axes that it varies along.
        self.rounds: list[int] = []  # And how many folds lie between it and the loads.
        for term in self.stage.terms:
            strides = term.access.strides if isinstance(term, Load) else term.strides if isinstance(term, Ramp) else ()
            axes = frozenset(axis for axis, stride in enumerate(strides) if stride != 0)
            axes = axes.union(*(self.varying[arg] for arg in args_of(term)))
            is_fold = isinstance(term, Fold)
            self.varying.append(frozenset(range(len(self.extents))) - self.stage.inner if is_fold else axes)
            self.rounds.append(max((self.rounds[arg] for arg in args_of(term)), default=0) + is_fold)

    def emit(self, workers: Workers) -> None:
        builder, plan, inner = self.builder, self.plan, self.stage.inner
        builder.location = self.stage.location
        self.steps = {axis: builder.let("stride", step, 1) for axis, step in tile_steps(plan, self.cores).items()}
        if plan.halved is not None:
            half = half_of(self.extents[plan.halved])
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
        with builder.when(all_of(*(plan.facts.simplify(less(0, self.extents[axis])) for axis in whole))):
            limits = {axis: bounds(self.steps[axis])[1] for axis in whole}
            spans = {
                axis: Span(0, builder.let(self._stem(axis) + "s", self.extents[axis], 1, limits[axis]))
                for axis in whole
            }
            counts = [builder.let("tiles", tile_count(self.extents[axis], self.steps[axis])) for axis in looped]
            hoisted = self._hoist(spans, product(counts))
            with builder.loop("tile", workers.index, product(counts), workers.count) as flat:
                for axis, index in zip(looped, builder.unflatten(flat, counts), strict=True):
                    spans[axis] = self._span(axis, index * self.steps[axis])
                if plan.streams:
                    self._stream(spans)
                else:
                    self._values(spans, hoisted).compute((), self.stage.stores)

    def _stem(self, axis: int) -> str:
        return "row" if axis == self.plan.axes.row else "col" if axis == self.plan.axes.col else "index"

    def _span(self, axis: int, start: Expr) -> Span:
        return self.builder.span(self._stem(axis), start, self.extents[axis], self.steps[axis])

    def _values(self, spans: Mapping[int, Span], given: Mapping[int, Value]) -> TileValues:
        return TileValues(self.builder, self.plan, Position(self.origin, dict(spans)), self.on_chip, given)

    def _frontier(self, roots: Sequence[int], is_outer: list[bool]) -> list[int]:
        """The outer terms that computing `roots` in an inner block would read."""
        inside = self.stage.needed_by(roots, is_outer.__getitem__)
        read = [*roots, *(arg for position in inside for arg in args_of(self.stage.terms[position]))]
        return [position for position in dict.fromkeys(read) if is_outer[position]]

    def _hoist(self, spans: Mapping[int, Span], total: Expr) -> Mapping[int, Value]:
        """Compute once what is the same in every tile, such as a norm's weights."""
        if self.cores == 1 or self.plan.streams or bounds(total)[1] <= self.cores:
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
            folds = {
                k: term for k, term in enumerate(stage.terms) if isinstance(term, Fold) and self.rounds[k] == number
            }
            sources = [fold.args[0] for fold in folds.values()]
            outer.compute(self._frontier(sources, is_outer), lasting=True)
            totals = {
                k: outer.spread(Literal(f.kind.identity(f.dtype), f.dtype), outer.folded) for k, f in folds.items()
            }
            with self._pieces(spans, outer) as piece:
                piece.compute(sources)
                for position, fold in folds.items():
                    piece.accumulate(fold, totals[position])
            for position, total in totals.items():
                outer.keep(position, total)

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
