"""Write a short axis of a vector stage out as terms, so that a reduction along it is elementwise work.

vector [B, 2, N] inner [1]: y = x / sum(x)     =>     vector [B, N]: total = x[:, 0] + x[:, 1]
                                                                     y[:, 0] = x[:, 0] / total;  y[:, 1] = ...
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Tiling, ops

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
