"""The ways to run a vector stage: as it is, with short rows turned into columns, or with a long reduction shared out.

    vector [4, N] inner [1]: y = x / sum(x)     =>     for p in range(48): partial[p] = sum(x[:, part p])
                                                       total = sum(partial)
                                                       y = x / total

Each round of reductions takes two launches. The parts are always added in one order, so the result is deterministic.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from tilefwk.dtypes import DataType
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, with_axis
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.plans import Orientation
from tilefwk.passes.plan.cores import useful_cores
from tilefwk.passes.plan.vector import STRIP_WIDTH, orient
from tilefwk.passes.split.candidates import Candidate, Candidates
from tilefwk.passes.split.rewrite import Additions, StepBuilder
from tilefwk.symbolic import all_of, bounds, ceil_div, less, less_equal, maximum, minimum, product
from tilefwk.target import L2_LINE_BYTES, Target

_SMALL_STAGE = 2048  # Elements. One core does these in the time that another launch would take.
_SHORT_ROW = 32  # Half of what the vector unit takes at once, in float32.


def vector_candidates(stage: s.VectorStage, target: Target) -> Candidates:
    found: Candidates = {"whole": lambda _: Candidate((stage,))}
    if stage.tiling != Tiling() or bounds(product(stage.extents))[1] <= _SMALL_STAGE:
        return found
    axes = orient(stage, False)
    if axes.row is not None and not axes.transposes and axes.row not in axes.stage.inner:
        is_short, is_tall = (
            bounds(axes.extent(axes.col))[0] <= _SHORT_ROW,
            bounds(axes.extent(axes.row))[1] > 2 * _SHORT_ROW,
        )
        if is_short and is_tall and (axes.stage.inner or isinstance(axes.extent(axes.col), int)):
            found["short rows as columns"] = partial(_transposed, axes)
    if axes.stage.inner and bounds(product(axes.stage.extents[axis] for axis in axes.stage.inner))[1] > _SHORT_ROW:
        most = target.vector_cores * (1 if axes.col in axes.stage.inner else STRIP_WIDTH)
        if bounds(product(_outer(axes.stage)))[0] <= 2 * most:
            found["reduction split"] = partial(_shared_out, axes, 2 * most)
    return found


def _transposed(axes: Orientation, additions: Additions) -> Candidate:
    assert axes.col is not None
    width = axes.extent(axes.col)
    extents = with_axis(axes.stage.extents, axes.col, additions.let("width", maximum(1, minimum(_SHORT_ROW, width))))
    return Candidate(
        (replace(axes.stage, extents=extents, transposed=True),), all_of(less(0, width), less_equal(width, _SHORT_ROW))
    )


def _outer(stage: s.VectorStage) -> Dims:
    return tuple(1 if axis in stage.inner else extent for axis, extent in enumerate(stage.extents))


def _shared_out(axes: Orientation, most_results: int, additions: Additions) -> Candidate:
    stage, results = axes.stage, product(_outer(axes.stage))
    axis = max(stage.inner, key=lambda axis: (bounds(stage.extents[axis])[1], -axis))
    steps = _Rounds(stage, additions, most_results).steps(axis, L2_LINE_BYTES // 2 if axis == axes.col else 1)
    return Candidate(steps, all_of(less(0, results), less_equal(results, most_results), less(0, stage.extents[axis])))


class _Rounds:
    def __init__(self, stage: s.VectorStage, additions: Additions, most_results: int) -> None:
        self.stage, self.additions, self.outer = stage, additions, _outer(stage)
        self.most_results = additions.at_most(product(self.outer), most_results)
        self.results: dict[int, s.Access] = {}  # Where each finished reduction is, by its term.

    def steps(self, axis: int, unit: int) -> s.Steps:
        stage, rounds, steps = self.stage, self.stage.rounds, list[s.Step]()
        for number in range(1, max(rounds) + 1):
            positions = [
                k for k, term in enumerate(stage.terms) if isinstance(term, s.ReduceTerm) and rounds[k] == number
            ]
            steps += self._round(positions, axis, unit)
        # A store along the inner axes can overwrite nothing that the others need.
        for is_outer in (False, True):
            if stores := [store for store in stage.stores if bool(store.access.constant_axes) == is_outer]:
                terms, moved = self._terms(store.term for store in stores)
                kept = tuple(replace(store, term=moved[store.term]) for store in stores)
                extents = self.outer if is_outer else stage.extents
                steps.append(
                    s.VectorStage(extents, frozenset(), tuple(terms.items), kept, location=stage.location).squeezed()
                )
        return self.additions.fused(tuple(steps), (access.buffer for access in self.results.values()))

    def _terms(self, roots: Iterable[int]) -> tuple[s.Terms, Mapping[int, int]]:
        """What computes `roots`, given the reductions so far."""
        terms, roots = s.Terms(), list(roots)
        needed = self.stage.needed_by(roots, self.results.__contains__)
        read = {*roots, *(arg for position in needed for arg in s.args_of(self.stage.terms[position]))}
        moved = {position: terms.add(s.Load(access)) for position, access in self.results.items() if position in read}
        for position in needed:
            moved[position] = terms.copy(self.stage.terms[position], moved)
        return terms, moved

    def _temporary(self, stem: str, dtype: DataType, copies: int) -> s.Access:
        access = self.additions.temporary(stem, dtype, self.outer, self.most_results * copies)
        return replace(
            access, strides=tuple(0 if axis in self.stage.inner else n for axis, n in enumerate(access.strides))
        )

    def _round(self, positions: list[int], axis: int, unit: int) -> s.Steps:
        stage, pitch, reductions = self.stage, product(self.outer), [self.stage.terms[each] for each in positions]
        first, moved = self._terms(arg for term in reductions for arg in s.args_of(term))
        let, target = self.additions.let, self.additions.target
        reading = replace(stage, terms=tuple(first.items), stores=())
        size = let(
            "share", maximum(1, ceil_div(stage.extents[axis], useful_cores([reading], target, let) * unit)) * unit
        )
        parts = let("parts", maximum(1, ceil_div(stage.extents[axis], size)), 1, target.vector_cores)
        body = StepBuilder(self.additions, stage.location)
        index = body.index("part", parts)
        second, partials, totals = s.Terms(), [], []
        for position, term in zip(positions, reductions, strict=True):
            assert isinstance(term, s.ReduceTerm)
            wide = term.summed_as
            part = self._temporary("partial", wide, self.additions.target.vector_cores)
            reduced = first.add(replace(term, args=(first.cast(moved[term.args[0]], wide),), dtype=wide))
            partials.append(s.Store(replace(part, offset=index * pitch), reduced, term.location))

            every = replace(part, strides=tuple(pitch if at == axis else n for at, n in enumerate(part.strides)))
            total = second.add(replace(term, args=(second.add(s.Load(every)),), dtype=wide))
            self.results[position] = self._temporary("total", term.dtype, 1)
            totals.append(s.Store(self.results[position], second.cast(total, term.dtype), term.location))
        whole = replace(stage, terms=tuple(first.items), stores=tuple(partials))
        extents = tuple(parts if at == axis else n for at, n in enumerate(self.outer))
        combine = replace(stage, extents=extents, terms=tuple(second.items), stores=tuple(totals))
        return body.loop(index, parts, body.split([whole], (axis,), size, index)), combine.squeezed()
