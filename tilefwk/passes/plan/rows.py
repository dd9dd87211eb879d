"""In a block, do the arithmetic that follows a reduction for all the rows at once, and not for each tile's few.

    vector [128, 512]: p = exp(s - max(s))              vector [128, 512]: p = exp(s - max(s));  t = sum(p)
                       total = total * d + sum(p)  =>   vector [128]:      total = total * d + t

An instruction on 16 elements takes as long as one on 128. What the two stages pass on stays in UB.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilefwk.dtypes import DataType
from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Tiling
from tilefwk.names import Names
from tilefwk.symbolic import static_upper

_FEW_TILES = 1 << 15  # Elements. Up to here, each of two cores has a tile or two.
_LONGEST_ROW = 1024  # Fewer than 8 rows of a tile's results would start inside a block of UB.
_LEAST_OPS = 3


def with_row_work_apart(schedule: s.Schedule) -> s.Schedule:
    """On a chip with vector registers, such work joins the hardware loop before it instead."""
    if schedule.target.arch.has_registers:
        return schedule
    signature, temporaries = schedule.signature, dict(schedule.temporaries)
    named = (*signature.buffers, *signature.scalars, *s.variables_set_in(schedule.steps))
    names = Names([*temporaries, *(each.name for each in named)])

    def column(dtype: DataType, rows: int) -> s.Access:
        temporaries[name := names.fresh("by_row")] = rows * dtype.itemsize
        return s.Access(name, dtype, 0, (1, 0))

    def block(steps: s.Steps, in_block: bool) -> s.Steps:
        return tuple(each for step in steps for each in changed(step, in_block))

    def changed(step: s.Step, in_block: bool) -> s.Steps:
        if isinstance(step, s.LoopStep):
            older, body = len(temporaries), block(step.body, in_block or step.parallel is not False)
            return (replace(step, body=body, private=(*step.private, *tuple(temporaries)[older:])),)
        if isinstance(step, s.VectorStage) and in_block:
            return _apart(step, column)
        return (s.map_bodies(step, lambda body: block(body, in_block)),)

    return replace(schedule, steps=block(schedule.steps, False), temporaries=temporaries)


def _apart(stage: s.VectorStage, column: Callable[[DataType, int], s.Access]) -> s.Steps:
    if stage.inner != {1} or len(stage.extents) != 2 or stage.tiling != Tiling():
        return (stage,)
    rows, width = (static_upper(extent) or 0 for extent in stage.extents)
    by_row = [store for store in stage.stores if store.access.constant_axes]
    others = [store for store in stage.stores if store not in by_row]
    if rows * width <= _FEW_TILES or width > _LONGEST_ROW or not all(each.is_plain for each in stage.footprints):
        return (stage,)

    reductions = (at for at, term in enumerate(stage.terms) if isinstance(term, s.ReduceTerm))
    in_tiles = stage.needed_by([*reductions, *(store.term for store in others)])
    made = {at for at in in_tiles if isinstance(stage.terms[at], s.Compute | s.ReduceTerm)}
    late = stage.needed_by((store.term for store in by_row), made.__contains__)
    read = {*(store.term for store in by_row), *(arg for at in late for arg in s.args_of(stage.terms[at]))}
    loaded = {term.access.buffer for at in late if isinstance(term := stage.terms[at], s.Load)}
    is_worth_it = sum(isinstance(stage.terms[at], s.Compute) for at in late) >= _LEAST_OPS
    if not is_worth_it or any(store.access.buffer in loaded for store in others):
        return (stage,)

    terms, moved = s.Terms(), dict[int, int]()
    for at in sorted(read & made):
        passed = column(stage.terms[at].dtype, rows)
        others.append(s.Store(passed, at, stage.location))
        moved[at] = terms.add(s.Load(passed))
    for at in late:
        moved[at] = terms.copy(stage.terms[at], moved)
    stores = tuple(replace(store, term=moved[store.term]) for store in by_row)
    after = replace(stage, terms=tuple(terms.items), stores=stores).keeping([0])
    return replace(stage, stores=tuple(others)).pruned(), after
