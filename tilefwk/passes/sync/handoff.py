"""Order the stages of one block where they meet in GM, or in a memory that another core writes.

Within a stage, tiles are disjoint and each store follows its loads, so only whole stages need ordering: by a barrier or
a rendezvous on one core, and by cross-core flags between the three cores of a mixed block.

    cube:   t = a @ b              cube:   t = a @ b;  set_cross_flag FIX
    vector: y = exp(t)     =>      vector: wait_cross_flag;  y = exp(t)
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import field, replace
from typing import NamedTuple

from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.tile import Peers, PipeBarrier, SetCrossFlag, Sync, WaitCrossFlag
from tilefwk.passes.sync.dataflow import Site, rewrite_by_flow
from tilefwk.passes.sync.flags import rendezvous
from tilefwk.symbolic import Expr, Symbol
from tilefwk.target import Architecture, Core, Pipe, Target

_LOADS = Pipe.MTE2
_STORES = {Core.CUBE: Pipe.FIX, Core.VECTOR: Pipe.MTE3}
_OTHER = {Core.CUBE: Core.VECTOR, Core.VECTOR: Core.CUBE}

_MARKERS = s.Exchange, s.Signal, s.Await, s.PipelineEdge
_DIRECT_READS = {Core.CUBE: Pipe.MTE1, Core.VECTOR: Pipe.V}  # Of what another core has put in its memory.

# Sets from different pipes can arrive out of order, so each pipe and direction has its own id. The counters of a half
# exchange stay up across other steps, so it has ids of its own.
_TO_OTHER_KIND = [(core, pipe, Peers.OTHER_KIND) for core in Core for pipe in (_LOADS, _STORES[core])]
_AMONG_VECTORS = [(Core.VECTOR, pipe, Peers.VECTORS) for pipe in (_LOADS, _STORES[Core.VECTOR])]
_DIRECT = [(core, pipe, Peers.OTHER_KIND) for core, pipe in _DIRECT_READS.items()]
_CROSS_IDS = {
    key: number
    for number, key in enumerate(
        (*route, is_half)
        for routes, is_half in (
            (_TO_OTHER_KIND + _AMONG_VECTORS, False),
            (_TO_OTHER_KIND, True),
            (_DIRECT, False),
            (_DIRECT, True),
        )
        for route in routes
    )
}


class Agent(NamedTuple):
    core: Core
    pipe: Pipe


class _Touch(NamedTuple):
    """An access to a buffer."""

    agent: Agent
    buffer: str
    writes: bool
    copy: Expr = 0
    box: s.Box | None = None  # Holds what it reaches; None is the whole buffer.


class _Wait(NamedTuple):
    """A wait on the cross-core flag that goes before one step."""

    agent: Agent
    site: Site


_Pending = frozenset[tuple[Agent, _Touch | _Wait]]  # What each agent cannot yet count on being over.


@frozen
class Divergent:
    """Control flow that the two vector cores may take differently. No cross-core flag would balance inside it."""

    steps: s.Steps
    location: Location | None = field(default=None, compare=False)


def touches_of(step: s.Step | Divergent, cores: Collection[Core]) -> Iterator[_Touch]:
    """Those of the steps within it too."""
    if isinstance(step, Divergent):
        varying = s.variables_set_in(step.steps)
        yield from (_widened(touch, varying) for each in step.steps for touch in touches_of(each, [Core.VECTOR]))
        return
    for each in s.walk((step,)):
        if isinstance(each, s.Fetch):
            yield from (_touch(core, Pipe.S, each.access, False) for core in cores)
        elif isinstance(each, s.Stage):
            yield from (_touch(each.core, Pipe.S if read.is_index else _LOADS, read, False) for read in each.reads)
            yield from (_touch(each.core, _STORES[each.core], write, True) for write in each.writes)


def _touch(core: Core, pipe: Pipe, access: s.Access, writes: bool) -> _Touch:
    return _Touch(Agent(core, pipe), access.buffer, writes, access.copy, access.box)


def _widened(touch: _Touch, variables: Collection[Symbol]) -> _Touch:
    return touch._replace(box=touch.box.for_any(variables)) if touch.box else touch


def _outdated(pending: _Pending, variables: Collection[Symbol]) -> _Pending:
    """What is pending once these variables have changed."""
    return frozenset((a, _widened(event, variables) if isinstance(event, _Touch) else event) for a, event in pending)


def _without(pending: _Pending, buffers: Collection[str]) -> _Pending:
    return frozenset(pair for pair in pending if isinstance(pair[1], _Wait) or pair[1].buffer not in buffers)


def insert_handoffs(task: s.Task, target: Target, queued: frozenset[str] = frozenset()) -> s.Task:
    """The buffers that are `queued` have their flags already. So have the results that a pipeline passes on."""
    private = {entry.name for entry in task.private}
    queued |= {name for step in s.walk(task.body) if isinstance(step, s.Await) for name in step.rotating} - private

    def across_iterations(loop: s.LoopStep | None, pending: _Pending) -> _Pending:
        apart = set(task.buffers) - private if loop is None or loop.independent else loop.partitioned
        return _without(pending, apart)

    orderer = _Orderer(task.cores, target.arch, shared_buffers(task) - queued, direct=direct_buffers(task))
    return replace(task, body=rewrite_by_flow(task.body, orderer.visit, across_iterations, orderer.enter))


def direct_buffers(task: s.Task) -> dict[str, Core]:
    """Those that lie in the memory of one kind of core, and that the other kind writes."""
    inserted = {place.name: Core.CUBE for place in task.places if place.is_inserted}
    return inserted | {entry.name: Core.VECTOR for entry in task.private if entry.ub_pitch}


def shared_buffers(task: s.Task) -> set[str]:
    """Those that stages must be ordered in. The flags of one core's pipes see to the rest."""
    on_chip = {place.name for place in task.places} | {entry.name for entry in task.private if entry.ub_bytes}
    return s.buffers_written_in(task.body) - (on_chip - direct_buffers(task).keys())


def agent_of(touch: _Touch, direct: Mapping[str, Core]) -> Agent:
    core = touch.agent.core
    return Agent(core, _DIRECT_READS[core]) if direct.get(touch.buffer) is core else touch.agent


def spare_flags(arch: Architecture) -> list[int]:
    """The ids that a task with no half exchanges leaves free."""
    taken = {number for (*_, is_half), number in _CROSS_IDS.items() if not is_half}
    return [number for number in range(arch.cross_flag_ids) if number not in taken]


def order_accesses(
    steps: s.Steps, cores: Collection[Core], arch: Architecture, written: Collection[str], split: Collection[str]
) -> s.Steps:
    """For stages of one instruction each, which need no order if their parts of a buffer are provably apart.

    In the buffers that are `split`, each vector core keeps to a part of its own.
    """

    def across_iterations(loop: s.LoopStep | None, pending: _Pending) -> _Pending:
        return _outdated(_without(pending, loop.partitioned), [loop.index]) if loop else frozenset()

    return rewrite_by_flow(steps, _Orderer(cores, arch, written, split, by_parts=True).visit, across_iterations)


class _Orderer:
    def __init__(
        self,
        cores: Collection[Core],
        arch: Architecture,
        written: Collection[str],
        split: Collection[str] = (),
        by_parts: bool = False,
        direct: Mapping[str, Core] = {},
    ) -> None:
        self.written, self.split, self.by_parts, self.direct = written, split, by_parts, direct
        self.most_pending = arch.max_pending_cross_flags
        self.cores = [core for core in (Core.VECTOR, Core.CUBE) if core in cores]
        self.pipes = {
            core: [_LOADS, _STORES[core]] + [_DIRECT_READS[core]] * (core in direct.values()) for core in Core
        }
        self.agents = [Agent(core, pipe) for core in self.cores for pipe in (Pipe.S, *self.pipes[core])]
        self.site: Site = 0
        self.syncs: list[tuple[Core, Sync]] = []  # What goes before the step at `site`.
        self.pending: _Pending = frozenset()

    def visit(self, site: Site, step: s.Step, pending: _Pending) -> tuple[s.Steps, _Pending]:
        self.site, self.syncs, self.pending = site, [], pending
        if isinstance(step, s.Exchange):
            self._exchange()
            self._forget(step.rotating, [Core.VECTOR])
        elif isinstance(step, s.Signal | s.Await):
            self._half_exchange(step)
        touches = [self._as_ordered(touch) for touch in touches_of(step, self.cores) if touch.buffer in self.written]
        self._wait_for_rivals(touches)
        for touch in touches:
            self._record(touch)
        if self.by_parts:
            self.pending = _outdated(
                self.pending, s.variables_set_in(step.steps if isinstance(step, Divergent) else (step,))
            )
        syncs = tuple(s.CoreSync(core, sync, step.location) for core, sync in self.syncs)
        return syncs if isinstance(step, _MARKERS) else (*syncs, step), self.pending

    def enter(self, site: Site, loop: s.LoopStep, pending: _Pending) -> tuple[s.Steps, _Pending]:
        """Trips that need not wait for each other wait once for what came before. Mixed blocks overlap with that."""
        self.site, self.syncs, self.pending = site, [], pending
        if loop.partitioned and len(self.cores) == 1:
            own = (touch for touch in touches_of(loop, self.cores) if touch.buffer in loop.partitioned)
            self._wait_for_rivals([self._as_ordered(touch) for touch in own if touch.buffer in self.written])
        return tuple(s.CoreSync(core, sync, loop.location) for core, sync in self.syncs), self.pending

    def _wait_for_rivals(self, touches: list[_Touch]) -> None:
        for touch in touches:
            while rivals := self._rivals(touch):
                self._order(rivals, touch.agent, touch.buffer in self.split)

    def _as_ordered(self, touch: _Touch) -> _Touch:
        touch = touch._replace(agent=agent_of(touch, self.direct))
        return touch if self.by_parts else touch._replace(box=None)

    def _is_one_core(self, a: Agent, b: Agent) -> bool:
        return a.core is b.core and (a.core is Core.CUBE or len(self.cores) == 1)

    def _record(self, touch: _Touch) -> None:
        # A scalar read is over before its core issues anything else.
        unaware = (a for a in self.agents if touch.agent.pipe is not Pipe.S or not self._is_one_core(a, touch.agent))
        self.pending |= {(agent, touch) for agent in unaware}

    def _rivals(self, touch: _Touch) -> set[Agent]:
        return {
            other.agent
            for agent, other in self.pending
            if agent == touch.agent and isinstance(other, _Touch)
            if (other.buffer, other.copy) == (touch.buffer, touch.copy) and (other.writes or touch.writes)
            if not (other.box and touch.box and other.box.is_apart_from(touch.box))
        }

    def _order(self, rivals: set[Agent], agent: Agent, is_split: bool) -> None:
        """Make `agent` wait for some of `rivals`. The other kind of core goes first: it may bring news of the rest."""
        other = _OTHER[agent.core]
        rival = min(rivals, key=self.agents.index)
        if any(rival.core is other for rival in rivals):
            self._cross(other, Peers.OTHER_KIND)
        elif not (is_split or self._is_one_core(rival, agent)):
            self._cross(Core.VECTOR, Peers.VECTORS)
        elif agent == (Core.CUBE, Pipe.S):  # No flag reaches a cube's scalar unit, but a cross-core wait stops it.
            self._cross(Core.CUBE, Peers.OTHER_KIND)
            self._cross(Core.VECTOR, Peers.OTHER_KIND)
        else:
            syncs = [PipeBarrier(agent.pipe)] if rival == agent else rendezvous(rival.pipe, agent.pipe)
            self.syncs += [(agent.core, sync) for sync in syncs]
            waiting = self.agents if agent.pipe is Pipe.S else [agent]
            over = frozenset(pair for pair in self.pending if pair[0] in waiting and pair[1].agent == rival)
            # A vector core learns nothing of its twin this way, so only what they do not share is settled.
            self.pending -= over if self._is_one_core(rival, agent) else over - _without(over, self.split)

    def _exchange(self) -> None:
        """Both kinds signal before either waits, so the two flags cross in flight.

            cube:    ... set A, wait B ...
            vector:  ... set B, wait A ...

        Between two exchanges, the pipeline stages of a skewed loop use different copies, which is why only touches of
        one copy are rivals. This leaves the two vector cores unordered with each other.
        """
        before, after = self.pending, []
        for core in self.cores:
            self.pending = before
            self._signal(core, _OTHER[core], Peers.OTHER_KIND)
            after.append(self.pending)
        self.pending = frozenset.intersection(*after)
        self.syncs.sort(key=lambda entry: isinstance(entry[1], WaitCrossFlag))

    def _half_exchange(self, step: s.Signal | s.Await) -> None:
        if isinstance(step, s.Await):
            self._forget(step.rotating, self.cores)
        elif step.opens:
            self._exchange()
        ids = {
            (core, pipe): _CROSS_IDS[core, pipe, Peers.OTHER_KIND, True] for core in Core for pipe in self.pipes[core]
        }
        self.syncs = [
            (core, SetCrossFlag(pipe, Peers.OTHER_KIND, number))
            if isinstance(step, s.Signal)
            else (_OTHER[core], WaitCrossFlag(number))
            for (core, pipe), number in ids.items()
        ]

    def _forget(self, rotating: Collection[str], cores: Collection[Core]) -> None:
        """`skew` has put enough exchanges between any two ticks that touch one copy of these buffers."""
        self.pending = frozenset(
            (agent, event)
            for agent, event in self.pending
            if agent.core not in cores or isinstance(event, _Wait) or event.buffer not in rotating
        )

    def _cross(self, source: Core, peers: Peers) -> None:
        target = source if peers is Peers.VECTORS else _OTHER[source]
        sender, receiver = Agent(source, Pipe.S), Agent(target, Pipe.S)
        if peers is Peers.OTHER_KIND:
            # The counter holds only so many sets, so the sender must hear back before it can lap the receiver.
            waits = {event.site for agent, event in self.pending if agent == sender and isinstance(event, _Wait)}
            if self.site in waits or len(waits) >= self.most_pending - 1:
                self._signal(target, source, peers)
        self._signal(source, target, peers)
        if peers is Peers.OTHER_KIND:
            self.pending |= {(sender, _Wait(receiver, self.site))}

    def _signal(self, source: Core, target: Core, peers: Peers) -> None:
        busy = {event.agent for agent, event in self.pending if agent.core is target}
        pipes = [pipe for pipe in self.pipes[source] if (source, pipe, peers, False) in _CROSS_IDS]
        for pipe in [pipe for pipe in pipes if (source, pipe) in busy] or [_STORES[source]]:
            number = _CROSS_IDS[source, pipe, peers, False]
            self.syncs += [(source, SetCrossFlag(pipe, peers, number)), (target, WaitCrossFlag(number))]
        unknown = {
            event for agent, event in self.pending if agent == (source, Pipe.S) and event.agent.core is not source
        }
        self.pending = frozenset(pair for pair in self.pending if pair[0].core is not target or pair[1] in unknown)
