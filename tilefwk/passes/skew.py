"""Let a block's cube and vector cores work at the same time, on different trips of a loop.

    for j in range(n):                 for t in range(n + 2):
        cube:   s = f(j)                   exchange
        vector: p = g(s)        =>         cube:   s[t % 2] = f(t)                  if t < n
        cube:   o = h(p)                   vector: p[(t-1) % 2] = g(s[(t-1) % 2])   if 0 <= t-1 < n
                                           cube:   o = h(p[(t-2) % 2])              if 0 <= t-2

Each run of stages on one kind of core is a *leg*, and runs one step behind the leg before it. That is the same
computation as long as values only pass forward between legs, through temporaries of one trip, which get enough copies
for the trips in flight.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

from tilefwk.ir.common import Require
from tilefwk.ir.names import Names
from tilefwk.ir.tile import Assign
from tilefwk.passes import stages as s
from tilefwk.passes.rewriting import rewrite, scalars_of
from tilefwk.symbolic import Symbol, all_of, bounds, less, less_equal


def skew(task: s.Task) -> s.Task:
    names = Names([*task.buffers, *(scalar.name for scalar in scalars_of(task))])
    copies: dict[str, int] = {}

    def visit(steps: s.Steps) -> s.Steps:
        rewritten: list[s.Step] = []
        for step in steps:
            skewed = _skewed(step, names, copies) if isinstance(step, s.Loop) else ()
            rewritten += skewed or [s.map_bodies(step, visit)]
        return tuple(rewritten)

    body = visit(task.body)
    private = tuple(replace(entry, copies=copies.get(entry.name, 1)) for entry in task.private)
    return replace(task, body=body, private=private)


def _kinds(step: s.Step) -> frozenset[type]:
    return frozenset(type(inner) for inner in s.walk((step,)) if isinstance(inner, s.Stage))


def _skewed(loop: s.Loop, names: Names, copies: dict[str, int]) -> s.Steps:
    """The skewed loop, or nothing if it may not be skewed. Its temporaries' `copies` are recorded."""
    scalar_work = tuple(step for step in loop.body if isinstance(step, s.Fetch | Assign | Require))
    runs = groupby((step for step in loop.body if not isinstance(step, s.Fetch | Assign | Require)), key=_kinds)
    legs = [(kinds, tuple(run)) for kinds, run in runs]
    if loop.carried or bounds(loop.trips)[1] <= 1 or len(legs) < 2 or any(len(kinds) != 1 for kinds, _ in legs):
        return ()

    users: defaultdict[str, set[int]] = defaultdict(set)
    written: set[str] = set()
    for lag, (_, leg) in enumerate(legs):
        if s.variables_set_in(leg) & set(scalars_of((scalar_work, *(other for _, other in legs[lag + 1 :])))):
            return ()
        for step in s.walk((*scalar_work, *leg)):  # Every leg redoes the scalar work, for its own trip.
            written.update(access.buffer for access in s.writes_of(step))
            for access in s.accesses_of(step):
                users[access.buffer].add(lag)

    def copies_for(first: int, last: int) -> int:
        # A vector core hears that its twin has read a copy only by way of the cube, one step later.
        return last - first + 1 + (legs[first][0] == legs[last][0] == {s.VectorStage})

    passed = {name: copies_for(min(users[name]), max(users[name])) for name in written if len(users[name]) > 1}
    if not passed.keys() <= set(loop.private) or any(a.buffer in written for x in scalar_work for a in s.reads_of(x)):
        return ()
    copies |= passed

    tick = Symbol(names.fresh("tick"), 0)
    body: list[s.Step] = [s.Exchange(loop.location)]
    for lag, (_, leg) in enumerate(legs):
        trip = tick - lag

        def rotate(access: s.Access, lag: int = lag) -> s.Access:
            count = passed.get(access.buffer)
            return replace(access, copy=(tick + -lag % count) % count) if count else access

        start = Assign(loop.index, loop.start + trip * loop.step, loop.location)
        steps = (start, *map(replace, scalar_work), *rewrite(leg, s.Access, rotate))
        known = all_of(less_equal(loop.start, loop.index), less(loop.index, loop.stop))
        body.append(s.Branch(all_of(less_equal(0, trip), less(trip, loop.trips)), steps, (), loop.location, known))
    skewed = s.Loop(tick, 0, loop.trips + len(legs) - 1, 1, tuple(body), location=loop.location)
    # The two vector cores hear of each other only through two exchanges, also from one run of the loop to the next.
    return (skewed, s.Exchange(loop.location)) if legs[0][0] == legs[-1][0] == {s.VectorStage} else (skewed,)
