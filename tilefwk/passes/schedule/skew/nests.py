"""Run a nest of loops through one pipeline, which then fills and drains only once.

    for i in items:                    for i_ahead in items:
        a(i)                               for j_ahead in range(max(1, n(i_ahead))):
        for j in range(n(i)):                  queue[0] = i_ahead, j_ahead
            f(i, j);  g(i, j)     =>           i, j = queue[0];  a(i) if j is the first;  f(i, j)
        z(i)                                   i, j = queue[1];  g(i, j);  z(i) if j is the last
                                               queue[1] = queue[0]
                                       once more, without the first pipeline stage

The loops keep only their scalar work, under other names, and say what each tick starts. A queue of variables takes that
to the later pipeline stages. So the loops may be ragged, and may carry scalars.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from tilefwk.ir import schedule as s
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import renamed, scalars_of, substitute_all
from tilefwk.passes.schedule.skew.stages import (
    buffers_fetched,
    cores_of,
    map_work,
    passes_scalars,
    pipeline_stages,
    stage_numbers,
    with_ends,
    work_in,
)
from tilefwk.passes.schedule.skew.ticks import Pipeline, Skewer
from tilefwk.symbolic import (
    Expr,
    Symbol,
    all_of,
    bounds,
    divides_by_a_variable,
    equal,
    less,
    less_equal,
    maximum,
    negate,
    symbols_in,
)


class _Trips(NamedTuple):
    """The body of a loop over items, as one of `total` trips."""

    body: s.Steps
    numbers: list[int]  # The pipeline stage of each piece of work in it.
    counting: s.Steps  # Its scalar work, which sets `total`.
    number: Symbol
    total: Expr
    are_independent: bool
    of_trip: tuple[str, ...]  # The temporaries that do not outlive a trip,
    kept: Collection[str] = ()  # and the places on chip that do.


def skewed_nest(outermost: s.LoopStep, skewer: Skewer) -> s.Steps:
    """Nothing, if the loop is no nest or may not be skewed as one."""
    path = [outermost]
    while len(work := list(work_in(path[-1].body))) == 1 and _is_mixed_loop(work[0]):
        assert isinstance(work[0], s.LoopStep)
        path.append(work[0])
    items, inner = path[-1], [step for step in work if _is_mixed_loop(step)]
    is_steered = not s.buffers_written_in((outermost,)).isdisjoint(buffers_fetched((outermost,)))
    if is_steered or len(inner) > 1 or len(path) + len(inner) == 1:
        return ()
    indices = _costly_indices(items)
    trips = (_with_inner_loop if inner else _alone)(replace(items, body=items.body[len(indices) :]), skewer)
    if trips is None or passes_scalars(replace(items, body=trips.body)):
        return ()
    body = (*_promises(outermost, items), *trips.body)
    stages = pipeline_stages(body, trips.numbers)
    most = math.prod(bounds(loop.trips)[1] for loop in s.walk((outermost,)) if isinstance(loop, s.LoopStep))
    pipeline = skewer.pipeline(items, stages, trips.of_trip, most)
    return _Queue(path, trips, pipeline, skewer).steps() if pipeline else ()


def _costly_indices(items: s.LoopStep) -> s.Steps:
    """The assignments that start a trip, if they divide or build on each other.

    They are queued, not done again by each pipeline stage.
    """
    found = [*takewhile(lambda step: isinstance(step, Assign) and step.variable not in items.carried, items.body)]
    values = [step.value for step in found if isinstance(step, Assign) and not isinstance(step.value, int)]
    is_chain = not s.variables_set_in(tuple(found)).isdisjoint(symbols_in(*values))
    return tuple(found) if is_chain or any(map(divides_by_a_variable, values)) else ()


def _is_mixed_loop(step: s.Step) -> bool:
    return len(cores_of(step)) > 1


def _alone(items: s.LoopStep, skewer: Skewer) -> _Trips:
    counting, number = map_work(items.body, lambda _: ()), Symbol(skewer.names.fresh("trip"), 0)
    return _Trips(items.body, stage_numbers(items.body), counting, number, 1, items.independent, items.private)


def _with_inner_loop(items: s.LoopStep, skewer: Skewer) -> _Trips | None:
    """The work before the inner loop goes with its first trip, and the work after it with its last."""
    work, where, names = list(work_in(items.body)), items.location, skewer.names
    at = next(at for at, step in enumerate(work) if _is_mixed_loop(step))
    before, loop, after = work[:at], work[at], work[at + 1 :]
    assert isinstance(loop, s.LoopStep)
    if loop.carried or not stage_numbers(loop.body) or not _passes_forward(loop):
        return None
    number, count = Symbol(names.fresh("trip"), 0), Symbol(names.fresh("inner_trips"), 1)
    once, counted = Assign(count, 1, where), Assign(count, maximum(1, loop.trips), where)
    runs = 1 if bounds(loop.trips)[0] > 0 else less(number, loop.trips)
    trip = (Assign(loop.index, loop.start + number * loop.step, where), *loop.body)
    pieces = iter(
        [
            *((s.BranchStep(equal(number, 0), (step,), (), where),) for step in before),
            (counted, s.BranchStep(runs, trip, (), where, loop.in_range)),
            *((s.BranchStep(equal(number + 1, count), (step,), (), where),) for step in after),
        ]
    )
    body = (once, *map_work(items.body, lambda _: next(pieces)))
    counting = (once, *map_work(items.body, lambda step: (counted,) if step is loop else ()))

    # Trips of one item are not independent if two of its three parts touch something that outlives it.
    lasting = s.buffers_written_in(items.body).intersection(skewer.task.buffers) - set(items.private)
    first, middle, last = (lasting & _buffers_in(tuple(part)) for part in (before, [loop], after))
    uses = Counter(name for part in (before, [loop], after) for name in _buffers_in(tuple(part)))
    kept = {place.name for place in skewer.task.places if uses[place.name] > 1}
    is_apart = not (first & middle or middle & last or first & last) and (loop.independent or not middle)
    numbers = with_ends(before, loop.body, after)
    if kept and max(numbers) < 2:
        return None  # A place has one copy, so the cube would have no other work while it is filled or drained.
    return _Trips(body, numbers, counting, number, count, items.independent and is_apart, loop.private, kept)


def _buffers_in(steps: s.Steps) -> set[str]:
    return set(s.buffer_uses(steps))


def _passes_forward(loop: s.LoopStep) -> bool:
    """Whether each buffer that it carries from trip to trip stays with one pipeline stage."""
    carried = s.buffers_written_in(loop.body) - set(loop.private)
    used = [carried & _buffers_in(stage) for stage in pipeline_stages(loop.body, stage_numbers(loop.body))]
    return sum(map(len, used)) == len(carried)


def _promises(outermost: s.LoopStep, items: s.LoopStep) -> list[s.Promise]:
    """Those made outside `items`, which each pipeline stage has to make again for its own trip."""
    outside = _with_body(outermost, items, lambda _: ())
    return [step for step in s.walk(outside) if isinstance(step, s.Promise)]


def _with_body(loop: s.LoopStep, items: s.LoopStep, change: Callable[[s.LoopStep], s.Steps]) -> s.Steps:
    """The nest from `loop` down, with another body for `items`."""
    if loop is items:
        return (replace(loop, body=change(loop)),)
    return (replace(loop, body=map_work(loop.body, lambda step: _with_body(step, items, change))),)  # type: ignore[arg-type]


def _facts_at(steps: s.Steps, items: s.LoopStep) -> Iterator[Expr]:
    """What the loops and branches on the way to the body of `items` establish."""
    for step in steps:
        if isinstance(step, s.LoopStep) and cores_of(step):
            yield step.in_range
            yield from () if step is items else _facts_at(step.body, items)
        elif isinstance(step, s.BranchStep) and cores_of(*step.then):
            yield from (step.condition, step.implies, *_facts_at(step.then, items))
        elif isinstance(step, s.BranchStep) and cores_of(*step.otherwise):
            yield from (negate(step.condition), *_facts_at(step.otherwise, items))


class _Queue:
    def __init__(self, path: list[s.LoopStep], trips: _Trips, pipeline: Pipeline, skewer: Skewer) -> None:
        self.skewer, names = skewer, skewer.names
        self.path, self.trips, self.pipeline, self.names, self.where = path, trips, pipeline, names, pipeline.location
        self.tick, self.item = Symbol(names.fresh("tick"), 0), Symbol(names.fresh("items_begun"), 0)
        outside = s.variables_set_in(_with_body(path[0], path[-1], lambda _: ()))
        self.indices = _costly_indices(path[-1])
        outside.update(s.variables_set_in(self.indices), *(loop.carried for loop in path))
        used = scalars_of(tuple(pipeline.stages.values()))
        self.inputs = [each for each in used if isinstance(each, Symbol) and each in outside]
        queued = [*self.inputs, *[trips.number] * (trips.total != 1), *[self.item] * bool(pipeline.by_item)]
        self.queue = [
            {each: Symbol(names.fresh(f"{each.name}_{lag}"), *_with_zero(each)) for each in queued}
            for lag in range(pipeline.depth + 1)
        ]
        self.facts = all_of(*_facts_at((path[0],), path[-1]))
        self.is_independent = trips.are_independent and all(loop.independent for loop in path)

    def steps(self) -> s.Steps:
        outermost, tick, depth = self.path[0], self.tick, self.pipeline.depth
        variables = sorted(
            {*s.variables_set_in((outermost,)), *outermost.carried, *symbols_in(self.trips.total)}, key=str
        )
        ahead = {each: renamed(each, self.names.fresh(f"{each.name}_ahead")) for each in variables}
        state = (tick, self.item, *(each for place in self.queue for each in place.values()))
        hole = s.Exchange(self.where)  # Stands for the ticks, whose variables keep their names.

        def filled(step: s.Step) -> s.Step:
            if step is hole:
                return self._ticks_of_item(substitute_all(self.trips.total, ahead), state)
            if isinstance(step, s.LoopStep) and cores_of(step):
                return replace(
                    step, carried=(*step.carried, *state), private=(), partitioned=(), independent=self.is_independent
                )
            return step

        def counting(_: s.LoopStep) -> s.Steps:
            queued = (self._set(self.queue[0][each], each) for each in self.inputs)
            return (*self.indices, *queued, *self.trips.counting, hole)

        nest = s.map_steps(
            substitute_all(_without_promises(_with_body(outermost, self.path[-1], counting)), ahead), filled
        )
        drained = Symbol(self.names.fresh("drained"), 0, depth - 1)
        draining = self.skewer.with_own_places(self._tick(lambda lag: less(drained, lag)), self.trips.kept)
        drain = s.LoopStep(drained, 0, depth, 1, draining, state, location=self.where, independent=self.is_independent)
        return (
            *(self._set(each, 0) for each in state),
            *(self._set(ahead[each], each) for each in outermost.carried),
            *self.pipeline.around(*nest, drain),
            *(self._set(each, ahead[each]) for each in outermost.carried),
        )

    def _ticks_of_item(self, count: Expr, state: tuple[Symbol, ...]) -> s.Step:
        first, number = self.queue[0], Symbol(self.names.fresh("trip_ahead"), 0)
        begun = (
            [self._set(first[self.item], self.item), self._set(self.item, self.item + 1)] if self.item in first else []
        )
        if count == 1:
            return s.BranchStep(1, (*begun, *self._tick(lambda _: 1)), (), self.where)
        body = (self._set(first[self.trips.number], number), *self._tick(lambda _: 1))
        ticks = s.LoopStep(number, 0, count, 1, body, state, location=self.where, independent=self.is_independent)
        return s.BranchStep(1, (*begun, ticks), (), self.where)

    def _tick(self, is_fed: Callable[[int], Expr]) -> s.Steps:
        """`is_fed` says whether the loops were still running, so many ticks ago."""
        pipeline, tick, steps = self.pipeline, self.tick, [*self.pipeline.exchange]
        for lag, stage in pipeline.stages.items():
            place = self.queue[lag]
            if (runs := all_of(is_fed(lag), less_equal(lag, tick))) != 0:
                taken = (self._set(each, place[each]) for each in place if each != self.item)
                work = pipeline.rotated(stage, tick - lag, place.get(self.item, 0))
                steps.append(s.BranchStep(runs, (*taken, *work), (), self.where, self.facts))
        for lag in range(pipeline.depth, 0, -1):
            steps += (self._set(later, self.queue[lag - 1][each]) for each, later in self.queue[lag].items())
        return (*steps, self._set(tick, tick + 1))

    def _set(self, variable: Symbol, value: Expr) -> Assign:
        return Assign(variable, value, self.where)


def _with_zero(variable: Symbol) -> tuple[float, float, int]:
    """Its range, widened for a place in the queue that is still empty."""
    low, high = bounds(variable)
    return min(0, low), max(0, high), variable.multiple_of


def _without_promises(steps: s.Steps) -> s.Steps:
    return tuple(s.map_bodies(step, _without_promises) for step in steps if not isinstance(step, s.Promise))
