"""Let a block's cube and vector cores work at the same time, on different trips of a loop.

    for j in range(n):                 for t in range(n + 2):
        cube:   s = f(j)                   exchange
        vector: p = g(s)        =>         cube:   s[t % 2] = f(t)                  if t < n
        cube:   o = h(p)                   vector: p[(t-1) % 2] = g(s[(t-1) % 2])   if 0 <= t-1 < n
                                           cube:   o = h(p[(t-2) % 2])              if 0 <= t-2

This is software pipelining. Each run of steps on one kind of core is a pipeline stage, and works one trip behind the
stage before it. That is the same computation as long as values only pass forward between pipeline stages, through
temporaries of one trip, which get enough copies for the trips in flight.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import rewrite, scalars_of
from tilefwk.names import Names
from tilefwk.symbolic import Symbol, all_of, bounds, less, less_equal
from tilefwk.target import Core


@frozen
class _PipelineStage:
    cores: frozenset[Core]
    steps: s.Steps


def skew(task: s.Task) -> s.Task:
    if not task.is_mixed:
        return task
    names = Names(task.names)
    copies: dict[str, int] = {}

    def visit(steps: s.Steps) -> s.Steps:
        rewritten: list[s.Step] = []
        for step in steps:
            skewed = _skewed(step, names, copies) if isinstance(step, s.LoopStep) else ()
            rewritten += skewed or [s.map_bodies(step, visit)]
        return tuple(rewritten)

    body = visit(task.body)
    private = tuple(replace(entry, copies=copies.get(entry.name, 1)) for entry in task.private)
    return replace(task, body=body, private=private)


def _cores_of(step: s.Step) -> frozenset[Core]:
    return frozenset(inner.core for inner in s.walk((step,)) if isinstance(inner, s.Stage))


def _skewed(loop: s.LoopStep, names: Names, copies: dict[str, int]) -> s.Steps:
    """The skewed loop, or nothing if it may not be skewed. Its temporaries' `copies` are recorded."""
    scalar_work = tuple(step for step in loop.body if isinstance(step, s.ScalarStep))
    runs = groupby((step for step in loop.body if not isinstance(step, s.ScalarStep)), key=_cores_of)
    stages = [_PipelineStage(cores, tuple(run)) for cores, run in runs]
    if loop.carried or bounds(loop.trips)[1] <= 1 or len(stages) < 2 or any(len(each.cores) != 1 for each in stages):
        return ()
    passed = _copies_passed(scalar_work, stages)
    if passed is None or not passed.keys() <= set(loop.private):
        return ()
    copies |= passed

    tick = Symbol(names.fresh("tick"), 0)
    body: list[s.Step] = [s.Exchange(loop.location)]
    for lag, stage in enumerate(stages):
        trip = tick - lag

        def rotate(access: s.Access, lag: int = lag) -> s.Access:
            count = passed.get(access.buffer)
            return replace(access, copy=(tick + -lag % count) % count) if count else access

        start = Assign(loop.index, loop.start + trip * loop.step, loop.location)
        steps = (start, *scalar_work, *rewrite(stage.steps, s.Access, rotate))
        known = all_of(less_equal(loop.start, loop.index), less(loop.index, loop.stop))
        body.append(s.BranchStep(all_of(less_equal(0, trip), less(trip, loop.trips)), steps, (), loop.location, known))
    skewed = s.LoopStep(tick, 0, loop.trips + len(stages) - 1, 1, tuple(body), location=loop.location)
    # The next run of the loop starts on the vector cores too, so it needs the second exchange of `_on_vector_cores`.
    return (skewed, s.Exchange(loop.location)) if _on_vector_cores(stages[0], stages[-1]) else (skewed,)


def _copies_passed(scalar_work: s.Steps, stages: list[_PipelineStage]) -> dict[str, int] | None:
    """How many copies each buffer needs that passes between stages. None if a scalar does, which has only one."""
    users: defaultdict[str, set[int]] = defaultdict(set)
    written: set[str] = set()
    for lag, stage in enumerate(stages):
        later = (other.steps for other in stages[lag + 1 :])
        if s.variables_set_in(stage.steps) & set(scalars_of((scalar_work, *later))):
            return None
        for step in s.walk((*scalar_work, *stage.steps)):  # Every stage redoes the scalar work, for its own trip.
            written.update(access.buffer for access in s.writes_of(step))
            for access in s.accesses_of(step):
                users[access.buffer].add(lag)
    if any(access.buffer in written for step in scalar_work for access in s.reads_of(step)):
        return None
    spans = {name: (min(users[name]), max(users[name])) for name in written if len(users[name]) > 1}
    return {
        name: last - first + 1 + _on_vector_cores(stages[first], stages[last]) for name, (first, last) in spans.items()
    }


def _on_vector_cores(first: _PipelineStage, last: _PipelineStage) -> bool:
    """If so, a copy that `last` has read is free for `first` only two exchanges later, and one more is in flight.

    An exchange joins each vector core to the cube, but not to its twin, which may be the one that writes next:

        vector 0:  reads copy k --+
        cube:                     +-- exchange t --+
        vector 1:                                  +-- exchange t + 1 --> may write copy k
    """
    return first.cores == last.cores == {Core.VECTOR}
