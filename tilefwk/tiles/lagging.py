"""Software pipelining where the author asks for it, with `tiles.lag`.

    for j in range(n):              for tick in range(n + 4):
        first(j)                        if tick < n:   first(tick)
        lag(4)              =>          if tick >= 4:  second(tick - 4)
        second(j)

Each pipeline stage works out the scalars that it needs again, in variables of its own. That includes the phase of a
tile that passes from one to another, which is how both agree on the copy.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate, combinations

from tilefwk.errors import UnsupportedError
from tilefwk.ir import schedule as s
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import renamed, scalars_of, substitute_all
from tilefwk.names import Names
from tilefwk.symbolic import Symbol, all_of, less, less_equal
from tilefwk.tiles.steps import LagPoint, touched_in


def lags_in(block: s.Steps) -> list[int]:
    """How many trips each step runs behind the first."""
    return list(accumulate(step.trips if isinstance(step, LagPoint) else 0 for step in block))


def lagged(
    loop: s.LoopStep, local: Collection[str], written: Collection[str], phases: list[Symbol], names: Names
) -> s.Steps:
    """`local` are the tiles that a trip makes. Each new variable for one of `phases` is added to them."""
    stages: dict[int, list[s.Step]] = {}
    for lag, step in zip(lags := lags_in(loop.body), loop.body, strict=True):
        stages.setdefault(lag, []).extend([] if isinstance(step, LagPoint) else [step])
    _check(loop, [tuple(steps) for steps in stages.values()], {*local, *loop.partitioned}, written)
    tick, trips, where = Symbol(names.fresh("tick"), 0), Symbol(names.fresh("trips"), 0), loop.location
    setup, body = [Assign(trips, loop.trips, where)], list[s.Step]()
    for lag in stages:
        is_first = not body  # It keeps the loop's own variables, and so leaves the carries as they are to end.
        steps = _with_scalars(loop.body, [each == lag for each in lags], loop.carried if is_first else ())
        steps = (Assign(loop.index, loop.start + (tick - lag) * loop.step, where), *steps)
        changing = [] if is_first else sorted(s.variables_set_in(steps), key=repr)
        own = {variable: renamed(variable, names.fresh(variable.name)) for variable in changing}
        setup += [Assign(own[carry], carry, where) for carry in loop.carried if carry in own]
        phases += [own[phase] for phase in phases if phase in own]
        is_due = all_of(less_equal(lag, tick), less(tick, trips + lag))
        body.append(s.BranchStep(is_due, substitute_all(steps, own), (), where))
    ticks = replace(loop, index=tick, start=0, stop=trips + lags[-1], step=1, body=tuple(body))
    return (*setup, ticks)


def _check(loop: s.LoopStep, stages: list[s.Steps], apart: Collection[str], written: Collection[str]) -> None:
    where = next(step.location for step in loop.body if isinstance(step, LagPoint))
    if loop.condition != 1:
        raise UnsupportedError("a loop that can end early has no later trips to run ahead on; drop the lag", where)
    for step in s.walk(loop.body):
        if isinstance(step, s.Fetch) and step.access.buffer in written:
            raise UnsupportedError("a loop with a lag cannot read a scalar that the kernel writes", step.location)
    for first, second in combinations(map(touched_in, stages), 2):
        for name in first:
            if name in second and name not in apart and (first[name] or second[name]):
                raise UnsupportedError(
                    f"{name} lasts from trip to trip, is used on both sides of this lag and is written, so the lag "
                    "would change the result; keep it to one side, and pass values in tiles that the trip makes",
                    where,
                )


def _with_scalars(body: s.Steps, is_own: list[bool], wanted: Collection[Symbol]) -> s.Steps:
    """A pipeline stage's own steps, among those of the others that set the variables that it needs."""
    needed: set[object] = set(wanted)
    while True:
        parts = ((step,) if own else _setting((step,), needed) for step, own in zip(body, is_own, strict=True))
        steps = tuple(step for part in parts for step in part if not isinstance(step, LagPoint))
        if needed.issuperset(used := scalars_of(steps)):
            return steps
        needed.update(used)


def _setting(steps: s.Steps, variables: Collection[object]) -> s.Steps:
    pruned = (s.map_bodies(step, lambda body: _setting(body, variables)) for step in steps)
    return tuple(
        step
        for step in pruned
        if any(isinstance(each, Assign | s.Fetch) and each.variable in variables for each in s.walk((step,)))
    )
