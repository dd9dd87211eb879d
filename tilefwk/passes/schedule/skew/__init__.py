"""Let a block's cube and vector cores work at the same time, on different trips of a loop.

    for j in range(n):                 for t in range(n + 2):
        cube:   s = f(j)                   exchange
        vector: p = g(s)        =>         cube:   s[t % 2] = f(t)                  if t < n
        cube:   o = h(p)                   vector: p[(t-1) % 2] = g(s[(t-1) % 2])   if 0 <= t-1 < n
                                           cube:   o = h(p[(t-2) % 2])              if 0 <= t-2

This is software pipelining. Each run of work on one kind of core is a pipeline stage, and works some *ticks* behind the
stage before it. That is the same computation as long as values only pass forward between pipeline stages, through
temporaries of one trip, which get enough copies for the trips in flight. Scalars do not pass: every pipeline stage has
all the body's branches and scalar work, which it does again for its own trip, on its own copy of what the loop carries.

`stages` cuts a body into pipeline stages, `ticks` says how they keep pace, and `nests` runs a whole nest of loops
through one pipeline, so that it does not drain at the end of each inner loop.
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import renamed, substitute_all
from tilefwk.passes.schedule.grid import with_even_shares, with_own_loop
from tilefwk.passes.schedule.independence import results_passed
from tilefwk.passes.schedule.skew.nests import skewed_nest
from tilefwk.passes.schedule.skew.stages import passes_scalars, pipeline_stages, stage_numbers
from tilefwk.passes.schedule.skew.ticks import Skewer
from tilefwk.symbolic import Symbol, all_of, bounds, less, less_equal
from tilefwk.target import Target


def skew(task: s.Task, target: Target) -> s.Task:
    if (looped := with_own_loop(task, target)) is not task:
        (own,), skewer = looped.body, Skewer(looped, target, results_passed(task.body, target))
        if skewed := _pipelined(own, skewer):
            return skewer.task_with(skewed)
    skewer = Skewer(task, target)

    def visit(steps: s.Steps) -> s.Steps:
        return tuple(each for step in steps for each in _pipelined(step, skewer) or [s.map_bodies(step, visit)])

    return with_even_shares(skewer.task_with(visit(task.body)), target)


def _pipelined(step: s.Step, skewer: Skewer) -> s.Steps:
    """What replaces a loop, or nothing if it may not be skewed."""
    if not isinstance(step, s.LoopStep) or bounds(step.trips)[1] <= 1:
        return ()
    skewed = skewed_nest(step, skewer) or _skewed_loop(step, skewer)
    if skewed or any(stage_numbers(step.body)):
        skewer.remarks.append(Remark(Reason.SKEWED if skewed else Reason.NOT_SKEWED, step.location))
    return skewed


def _skewed_loop(loop: s.LoopStep, skewer: Skewer) -> s.Steps:
    stages = pipeline_stages(loop.body, stage_numbers(loop.body))
    if loop.condition != 1 or len(stages) < 2 or passes_scalars(loop):
        return ()
    if (pipeline := skewer.pipeline(loop, stages, loop.private, bounds(loop.trips)[1])) is None:
        return ()
    tick, where = Symbol(skewer.names.fresh("tick"), 0), loop.location
    body, behind = [*pipeline.exchange], list[Assign]()
    for lag, stage in pipeline.stages.items():
        trip = tick - lag
        own = {each: renamed(each, skewer.names.fresh(f"{each.name}_behind")) for each in loop.carried if lag}
        behind += (Assign(copy, original, where) for original, copy in own.items())
        work = substitute_all(pipeline.rotated(stage, trip), own)
        steps = (Assign(loop.index, loop.start + trip * loop.step, where), *work)
        body.append(s.BranchStep(all_of(less_equal(0, trip), less(trip, loop.trips)), steps, (), where, loop.in_range))
    carried = (*loop.carried, *(each.variable for each in behind))
    ticks = replace(loop, index=tick, start=0, stop=loop.trips + pipeline.depth, step=1, unroll=1, private=())
    return (*behind, *pipeline.around(replace(ticks, body=tuple(body), carried=carried)))
