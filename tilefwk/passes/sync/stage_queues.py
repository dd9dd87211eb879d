"""Give a pipeline's temporaries a queue each, in place of the exchange that starts every tick.

    exchange                                cube:   FIX waits for free;  s[t % 2] = f(t);      FIX sets full
    cube:   s[t % 2] = f(t)        =>       vector: V waits for full;    g(s[(t - 1) % 2]);    V sets free
    vector: g(s[(t - 1) % 2])

An exchange stops each core until the other has finished a whole tick. Here only the pipe that touches a copy waits, and
only for that copy, so the cube loads and multiplies ahead, and two copies do the work of four. That needs a chip whose
waits name a pipe.

Every trip runs each pipeline stage once, so the flags balance. The consumer frees all the copies before the first tick,
and the producer takes them back after the last.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.schedule.plans import MovePlan
from tilefwk.ir.tile import Peers, SetCrossFlag, WaitCrossFlag
from tilefwk.passes.sync.handoff import Agent, agent_of, direct_buffers, shared_buffers, spare_flags, touches_of
from tilefwk.target import Core, Pipe, Space, Target


@frozen
class _End:
    """What the producer or the consumer of one temporary does."""

    buffer: str
    agent: Agent
    copies: int
    awaited: int
    raised: int

    def wait(self, step: s.Step) -> s.CoreSync:
        return s.CoreSync(self.agent.core, WaitCrossFlag(self.awaited, pipe=self.agent.pipe), step.location)

    def signal(self, step: s.Step) -> s.CoreSync:
        return s.CoreSync(self.agent.core, SetCrossFlag(self.agent.pipe, Peers.OTHER_KIND, self.raised), step.location)


def with_queues(task: s.Task, target: Target) -> tuple[s.Task, frozenset[str]]:
    """And the temporaries that got one. It is all of them or none, since queues take the ids of half exchanges."""
    direct, shared, flags = direct_buffers(task), shared_buffers(task), spare_flags(target.arch)
    copies, queued, refused = {entry.name: entry.copies for entry in task.private}, set[str](), list[str]()

    def visit(steps: s.Steps) -> s.Steps:
        edges = [(at, step) for at, step in enumerate(steps) if isinstance(step, s.PipelineEdge)]
        if not edges:
            return tuple(s.map_bodies(step, visit) for step in steps)
        (first, edge), (last, _) = edges[:2]
        ticks, passed = steps[first + 1 : last], [name for name in edge.passed if name in shared]
        producers, consumers, free_ids = list[_End](), list[_End](), iter(flags)
        for name in passed:
            if 2 * len(passed) > len(flags) or not (agents := _agents(name, ticks, direct)):
                refused.append(name)
                return steps
            full, free = next(free_ids), next(free_ids)
            producers.append(_End(name, agents[0], copies[name], free, full))
            consumers.append(_End(name, agents[1], copies[name], full, free))
        queued.update(passed)
        return (
            *visit(steps[:first]),
            *(end.signal(edge) for end in consumers for _ in range(end.copies)),
            *_with_flags(ticks, [*consumers, *producers]),
            *(end.wait(edge) for end in producers for _ in range(end.copies)),
            *visit(steps[last + 1 :]),
        )

    body = visit(task.body)
    if refused or not queued:
        return task, frozenset()
    return replace(task, body=body, places=_loading_ahead(task, target)), frozenset(queued)


def _loading_ahead(task: s.Task, target: Target) -> tuple[s.Place, ...]:
    """An operand that stays in L1 over ticks gets a second copy, so that the next one loads while it is in use."""
    room = target.memory(Space.L1).size // 2 - s.bytes_placed(task.places, Space.L1)
    first_stage = next(step for step in _first_tick(task.body) if any(s.stages_in((step,))))
    everywhere, there = s.buffer_uses(task.body), s.buffer_uses((first_stage,))
    looped = s.buffers_written_in(tuple(step for step in s.walk((first_stage,)) if isinstance(step, s.LoopStep)))
    places = []
    for place in task.places:
        name = place.name
        users = [stage for stage in s.stages_in((first_stage,)) if name in s.buffer_uses((stage,))]
        fills = [at for at, stage in enumerate(users) if name in s.buffers_written_in((stage,))]
        is_alone = place.lasts and place.space is Space.L1 and there[name] == everywhere[name] and name not in looped
        if is_alone and fills == [0] and isinstance(users[0], MovePlan) and place.nbytes <= room:
            place, room = replace(place, lasts=False, copies=2), room - place.nbytes
        places.append(place)
    return tuple(places)


def _is_tick(steps: s.Steps) -> bool:
    """If so, each branch among them is a pipeline stage."""
    return any(isinstance(step, s.Exchange) or (isinstance(step, s.Signal) and not step.opens) for step in steps)


def _first_tick(steps: s.Steps) -> s.Steps:
    """It has every pipeline stage. A later one only drains the pipeline."""
    bodies = (getattr(step, name, ()) for step in s.walk(steps) for name in ("body", "then", "otherwise"))
    return next(filter(_is_tick, bodies))


def _agents(buffer: str, ticks: s.Steps, direct: Mapping[str, Core]) -> tuple[Agent, Agent] | None:
    """Its producer and its consumer, if one pipeline stage fills it and one on the other kind of core only reads it."""
    stages = [step for step in _first_tick(ticks) if buffer in s.buffer_uses((step,))]
    uses = [
        {(agent_of(touch, direct), touch.writes) for touch in touches_of(stage, list(Core)) if touch.buffer == buffer}
        for stage in stages
    ]
    if [len(each) for each in uses] != [1, 1]:
        return None
    (producer, fills), (consumer, changes) = (each.pop() for each in uses)
    is_queue = fills and not changes and producer.core is not consumer.core and consumer.pipe is not Pipe.S
    return (producer, consumer) if is_queue and _most_writes(buffer, (stages[0],)) == 1 else None


def _most_writes(buffer: str, steps: s.Steps) -> float:
    """Of one element, on any path. Nothing would order two, since a pipe may overlap its transfers."""

    def writes(step: s.Step) -> float:
        if isinstance(step, s.BranchStep):
            return max(_most_writes(buffer, step.then), _most_writes(buffer, step.otherwise))
        if not isinstance(step, s.LoopStep):
            return buffer in s.buffers_written_in((step,))
        each_trip = _most_writes(buffer, step.body)
        return each_trip if not each_trip or step.independent or buffer in step.partitioned else math.inf

    return sum(map(writes, steps))


def _with_flags(steps: s.Steps, ends: Sequence[_End]) -> s.Steps:
    def flagged(stage: s.Step) -> s.Step:
        if not isinstance(stage, s.BranchStep):
            return stage
        users = {(touch.buffer, touch.agent.core) for touch in touches_of(stage, list(Core))}
        own = [end for end in ends if (end.buffer, end.agent.core) in users]
        return replace(
            stage, then=(*(end.wait(stage) for end in own), *stage.then, *(end.signal(stage) for end in own))
        )

    work = (step for step in steps if not isinstance(step, s.Exchange | s.Signal | s.Await))
    if _is_tick(steps):
        return tuple(map(flagged, work))
    return tuple(s.map_bodies(step, lambda body: _with_flags(body, ends)) for step in work)
