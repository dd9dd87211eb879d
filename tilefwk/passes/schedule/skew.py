"""Let a block's cube and vector cores work at the same time, on different trips of a loop.

    for j in range(n):                 for t in range(n + 2):
        cube:   s = f(j)                   exchange
        vector: p = g(s)        =>         cube:   s[t % 2] = f(t)                  if t < n
        cube:   o = h(p)                   vector: p[(t-1) % 2] = g(s[(t-1) % 2])   if 0 <= t-1 < n
                                           cube:   o = h(p[(t-2) % 2])              if 0 <= t-2

This is software pipelining. Each run of work on one kind of core is a pipeline stage, and works one trip behind the
stage before it. That is the same computation as long as values only pass forward between pipeline stages, through
temporaries of one trip, which get enough copies for the trips in flight. Scalars do not pass: every pipeline stage has
all the body's branches and scalar work, which it does again for its own trip, on its own copy of what the loop carries.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import renamed, rewrite, substitute_all
from tilefwk.names import Names
from tilefwk.passes.schedule.grid import with_own_loop
from tilefwk.symbolic import Symbol, all_of, bounds, less, less_equal
from tilefwk.target import Core, Target


def skew(task: s.Task, target: Target) -> s.Task:
    if not task.is_mixed:
        return task
    if len(_pipeline_stages(task.body)) > 1 and (looped := with_own_loop(task, target)) is not task:
        skewed = _skew_loops(looped)
        if skewed.body != looped.body:
            return skewed
    return _skew_loops(task)


def _skew_loops(task: s.Task) -> s.Task:
    names, copies = Names(task.names), dict[str, int]()

    def visit(steps: s.Steps) -> s.Steps:
        rewritten: list[s.Step] = []
        for step in steps:
            skewed = _skewed(step, names, copies) if isinstance(step, s.LoopStep) else ()
            rewritten += skewed or [s.map_bodies(step, visit)]
        return tuple(rewritten)

    body = visit(task.body)
    private = tuple(replace(entry, copies=copies.get(entry.name, 1)) for entry in task.private)
    return replace(task, body=body, private=private)


def _cores_of(step: s.Step) -> set[Core]:
    return {stage.core for stage in s.stages_in((step,))}


def _work_in(steps: s.Steps) -> Iterator[s.Step]:
    """The stages and the loops of stages, in whichever branches."""
    for step in steps:
        if isinstance(step, s.BranchStep):
            yield from _work_in((*step.then, *step.otherwise))
        elif _cores_of(step):
            yield step


def _pipeline_stages(body: s.Steps) -> list[s.Steps]:
    """The body, once for each, with only that stage's work. Empty if an inner loop needs both kinds of core."""
    kinds = [_cores_of(step) for step in _work_in(body)]
    if not kinds or any(len(cores) > 1 for cores in kinds):
        return []

    def keeping(lag: int, steps: s.Steps, now: int) -> tuple[s.Steps, int]:
        """The steps without the work of other lags, and the lag that they end at if they start at `now`."""
        kept: list[s.Step] = []
        for step in steps:
            if isinstance(step, s.BranchStep):
                (then, after), (otherwise, other) = (keeping(lag, arm, now) for arm in (step.then, step.otherwise))
                kept += [replace(step, then=then, otherwise=otherwise)] if then or otherwise else []
                now = max(after, other)
            elif cores := _cores_of(step):
                is_its_turn = (cores == kinds[0]) == (now % 2 == 0)  # The first kind of core has the even lags.
                now += not is_its_turn
                kept += [step] if now == lag else []
            else:
                kept.append(step)
        return tuple(kept), now

    first, last = keeping(0, body, 0)
    return [first, *(keeping(lag, body, 0)[0] for lag in range(1, last + 1))]


def _skewed(loop: s.LoopStep, names: Names, copies: dict[str, int]) -> s.Steps:
    """The skewed loop, or nothing if it may not be skewed. Its temporaries' `copies` are recorded."""
    stages = _pipeline_stages(loop.body)
    if loop.condition != 1 or bounds(loop.trips)[1] <= 1 or len(stages) < 2 or _passes_scalars(loop):
        return ()
    passed = _copies_passed(stages)
    if not passed.keys() <= set(loop.private):
        return ()
    copies |= passed

    tick, where = Symbol(names.fresh("tick"), 0), loop.location
    body: list[s.Step] = [s.Exchange(where)]
    behind: list[Assign] = []
    for lag, stage in enumerate(stages):
        trip = tick - lag

        def rotate(access: s.Access, lag: int = lag) -> s.Access:
            count = passed.get(access.buffer)
            return replace(access, copy=(tick + -lag % count) % count) if count else access

        own = {each: renamed(each, names.fresh(f"{each.name}_behind")) for each in loop.carried if lag}
        behind += (Assign(copy, original, where) for original, copy in own.items())
        work = substitute_all(rewrite(stage, s.Access, rotate), own)
        steps = (Assign(loop.index, loop.start + trip * loop.step, where), *work)
        body.append(s.BranchStep(all_of(less_equal(0, trip), less(trip, loop.trips)), steps, (), where, loop.in_range))
    carried, ticks = (*loop.carried, *(each.variable for each in behind)), loop.trips + len(stages) - 1
    skewed = s.LoopStep(tick, 0, ticks, 1, tuple(body), carried, location=where, independent=loop.independent)
    # The next run of the loop starts on the vector cores too, so it needs the second exchange of `_on_vector_cores`.
    return (*behind, skewed, *[s.Exchange(where)] * _on_vector_cores(stages[0], stages[-1]))


def _passes_scalars(loop: s.LoopStep) -> bool:
    """Whether some scalar depends on the work itself, so that another pipeline stage could not work it out again."""
    written = s.buffers_written_in(loop.body)
    inner = [step for step in _work_in(loop.body) if isinstance(step, s.LoopStep)]
    if any(each.carried for each in inner):
        return True
    fetches, own = (_buffers_fetched(steps) for steps in (loop.body, tuple(inner)))
    return not written.isdisjoint(fetches - own)


def _buffers_fetched(steps: s.Steps) -> Counter[str]:
    return Counter(step.access.buffer for step in s.walk(steps) if isinstance(step, s.Fetch))


def _copies_passed(stages: list[s.Steps]) -> dict[str, int]:
    """How many copies each buffer needs that passes between pipeline stages."""
    users: defaultdict[str, set[int]] = defaultdict(set)
    for lag, stage in enumerate(stages):
        for access in (access for step in s.walk(stage) for access in s.accesses_of(step)):
            users[access.buffer].add(lag)
    written = set[str]().union(*map(s.buffers_written_in, stages))
    spans = {name: (min(users[name]), max(users[name])) for name in written if len(users[name]) > 1}
    return {
        name: last - first + 1 + _on_vector_cores(stages[first], stages[last]) for name, (first, last) in spans.items()
    }


def _on_vector_cores(first: s.Steps, last: s.Steps) -> bool:
    """If so, a copy that `last` has read is free for `first` only two exchanges later, and one more is in flight.

    An exchange joins each vector core to the cube, but not to its twin, which may be the one that writes next:

        vector 0:  reads copy k --+
        cube:                     +-- exchange t --+
        vector 1:                                  +-- exchange t + 1 --> may write copy k
    """
    return all(stage.core is Core.VECTOR for stage in s.stages_in((*first, *last)))
