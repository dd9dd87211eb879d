"""Write a short axis of a vector stage out as terms, so that a reduction or a choice along it costs nothing.

vector [B, 2, N] inner [1]: y = x / sum(x)     =>     vector [B, N]: total = x[:, 0] + x[:, 1]
                                                                     y[:, 0] = x[:, 0] / total;  y[:, 1] = ...
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tilefwk.dtypes import Array
from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Tiling, ops
from tilefwk.ir.schedule.terms import args_of
from tilefwk.numerics import fill

_LONGEST = 8


def axis_to_unroll(stages: Sequence[s.VectorStage]) -> int | None:
    """Of stages over one space, a short axis that is all that keeps them from reducing the same axes."""
    inners = {stage.inner for stage in stages if stage.inner}
    if len(inners) < 2 or stages[0].tiling != Tiling():
        return None
    for axis in sorted(frozenset().union(*inners)):
        extent = stages[0].extents[axis]
        is_short = isinstance(extent, int) and 0 < extent <= _LONGEST
        if is_short and len({inner - {axis} for inner in inners} - {frozenset()}) == 1:
            return axis
    return None


def with_choices_unrolled(step: s.Step) -> s.Step:
    """A `where` on the index along a short axis, as joins two halves, becomes a store for each side."""
    if not isinstance(step, s.VectorStage) or step.tiling != Tiling() or step.is_stencil:
        return step
    varying, known = step.varying, _of_indices(step)
    for term in step.terms:
        if isinstance(term, s.Compute) and isinstance(term.op, ops.Where) and known[term.args[0]]:
            match [(axis, step.extents[axis]) for axis in varying[term.args[0]]]:
                case [(axis, 2)] if axis not in step.inner and len(step.extents) > 1:
                    if all(access.is_plain for access in step.writes):
                        return _folded(unrolled(step, axis))
    return step


def _of_indices(stage: s.VectorStage) -> list[bool]:
    """For each term, whether it is a constant at each index."""
    known: list[bool] = []
    for term in stage.terms:
        match term:
            case s.Literal(int() | float()):
                known.append(True)
            case s.Ramp(int(), strides):
                known.append(all(isinstance(stride, int) for stride in strides))
            case _:
                is_map = isinstance(term, s.Compute) and isinstance(term.op, ops.Map)
                known.append(is_map and all(known[arg] for arg in args_of(term)))
    return known


def _folded(stage: s.VectorStage) -> s.VectorStage:
    """Without the choices that are the same at every index."""
    terms, moved, numbers = s.Terms(), list[int](), dict[int, Array]()
    for position, term in enumerate(stage.terms):
        match term:
            case s.Literal(int() | float() as number):
                numbers[position] = fill((1,), number, term.dtype)
            case s.Ramp(int(number), strides) if set(strides) <= {0}:
                numbers[position] = fill((1,), number, term.dtype)
            case s.Compute(ops.Map() as op, args) if numbers.keys() >= set(args):
                numbers[position] = op.reference(*(numbers[arg] for arg in args))
            case s.Compute(ops.Where(), (condition, then, otherwise)) if condition in numbers:
                moved.append(moved[then if numbers[condition][0] else otherwise])
                continue
        moved.append(terms.copy(term, moved))
    stores = tuple(replace(store, term=moved[store.term]) for store in stage.stores)
    return replace(stage, terms=tuple(terms.items), stores=stores).pruned()


def unrolled(stage: s.VectorStage, axis: int) -> s.VectorStage:
    extent, others = stage.extents[axis], [other for other in range(len(stage.extents)) if other != axis]
    assert isinstance(extent, int)
    slices = [stage.part(axis, index, 1).keeping(others) for index in range(extent)]
    terms, moved = s.Terms(), [list[int]() for _ in slices]
    for position, term in enumerate(stage.terms):
        if isinstance(term, s.ReduceTerm) and axis in stage.inner:
            total = _combined(terms, term, [each[term.args[0]] for each in moved], bool(slices[0].inner))
            places = [total] * extent
        else:
            places = [terms.copy(part.terms[position], each) for part, each in zip(slices, moved, strict=True)]
        for each, place in zip(moved, places, strict=True):
            each.append(place)
    stores = (
        replace(store, term=each[store.term]) for part, each in zip(slices, moved, strict=True) for store in part.stores
    )
    return replace(slices[0], terms=tuple(terms.items), stores=tuple(dict.fromkeys(stores)))


def _combined(terms: s.Terms, reduction: s.ReduceTerm, positions: list[int], goes_on: bool) -> int:
    """The reduction of those terms, and if it `goes_on`, along the other inner axes too."""
    wide, op = reduction.summed_as, ops.Map(reduction.kind.value)
    total = reduce(
        lambda a, b: terms.add(s.Compute(op, (a, b), wide, reduction.location)),
        (terms.cast(position, wide) for position in positions),
    )
    return terms.cast(terms.add(replace(reduction, args=(total,), dtype=wide)) if goes_on else total, reduction.dtype)
