"""Order the stages of one block where they meet in GM.

Within a stage, tiles are disjoint and each store follows its loads, so only whole stages need ordering: by a barrier or
a rendezvous on one core, and by cross-core flags between the three cores of a mixed block.

    cube:   t = a @ b              cube:   t = a @ b;  set_cross_flag FIX
    vector: y = exp(t)     =>      vector: wait_cross_flag;  y = exp(t)
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from tilefwk.ir import schedule as s
from tilefwk.ir.tile import Peers, PipeBarrier, SetCrossFlag, Sync, WaitCrossFlag
from tilefwk.passes.memo import once_per_node
from tilefwk.passes.sync.dataflow import Site, rewrite_by_flow
from tilefwk.passes.sync.flags import rendezvous
from tilefwk.symbolic import Expr
from tilefwk.target import Core, Pipe, Target

_LOADS = Pipe.MTE2
_STORES = {Core.CUBE: Pipe.FIX, Core.VECTOR: Pipe.MTE3}
_OTHER = {Core.CUBE: Core.VECTOR, Core.VECTOR: Core.CUBE}

# Sets from different pipes can arrive out of order, so each pipe and direction has its own id.
_CROSS_IDS = {
    route: number
    for number, route in enumerate(
        (core, pipe, peers)
        for core, peers in (
            (Core.CUBE, Peers.OTHER_KIND),
            (Core.VECTOR, Peers.OTHER_KIND),
            (Core.VECTOR, Peers.VECTORS),
        )
        for pipe in (_LOADS, _STORES[core])
    )
}


class _Agent(NamedTuple):
    core: Core
    pipe: Pipe


class _Touch(NamedTuple):
    """An access to a buffer."""

    agent: _Agent
    buffer: str
    writes: bool
    copy: Expr = 0


class _Wait(NamedTuple):
    """A wait on the cross-core flag that goes before one step."""

    agent: _Agent
    site: Site


_Pending = frozenset[tuple[_Agent, _Touch | _Wait]]  # What each agent cannot yet count on being over.


@once_per_node
def insert_handoffs(task: s.Task, target: Target) -> s.Task:
    if not task.grid:
        return task
    private = {entry.name for entry in task.private}

    def across_iterations(loop: s.LoopStep | None, pending: _Pending) -> _Pending:
        apart = set(task.buffers) - private if loop is None or loop.independent else loop.partitioned
        return frozenset(pair for pair in pending if isinstance(pair[1], _Wait) or pair[1].buffer not in apart)

    return replace(task, body=rewrite_by_flow(task.body, _Orderer(task, target).visit, across_iterations))


class _Orderer:
    def __init__(self, task: s.Task, target: Target) -> None:
        self.most_pending = target.arch.max_pending_cross_flags
        self.cores = [core for core in (Core.VECTOR, Core.CUBE) if core in task.cores]
        self.agents = [_Agent(core, pipe) for core in self.cores for pipe in (Pipe.S, _LOADS, _STORES[core])]
        on_chip = {place.name for place in task.places} | {entry.name for entry in task.private if entry.ub_bytes}
        self.written = s.buffers_written_in(task.body) - on_chip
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
        touches = self._touches(step)
        for touch in touches:
            while rivals := self._rivals(touch):
                self._order(rivals, touch.agent)
        for touch in touches:
            self._record(touch)
        syncs = tuple(s.CoreSync(core, sync, step.location) for core, sync in self.syncs)
        return syncs if isinstance(step, s.Exchange | s.Signal | s.Await) else (*syncs, step), self.pending

    def _touches(self, step: s.Step) -> list[_Touch]:
        touches = []
        if isinstance(step, s.Fetch):
            touches = [_Touch(_Agent(core, Pipe.S), step.access.buffer, False) for core in self.cores]
        elif isinstance(step, s.Stage):
            loader, storer = _Agent(step.core, _LOADS), _Agent(step.core, _STORES[step.core])
            readers = {False: loader, True: _Agent(step.core, Pipe.S)}
            touches = [_Touch(readers[access.is_index], access.buffer, False, access.copy) for access in step.reads]
            touches += [_Touch(storer, access.buffer, True, access.copy) for access in step.writes]
        return [touch for touch in touches if touch.buffer in self.written]

    def _is_one_core(self, a: _Agent, b: _Agent) -> bool:
        return a.core is b.core and (a.core is Core.CUBE or len(self.cores) == 1)

    def _record(self, touch: _Touch) -> None:
        # A scalar read is over before its core issues anything else.
        unaware = (a for a in self.agents if touch.agent.pipe is not Pipe.S or not self._is_one_core(a, touch.agent))
        self.pending |= {(agent, touch) for agent in unaware}

    def _rivals(self, touch: _Touch) -> set[_Agent]:
        return {
            other.agent
            for agent, other in self.pending
            if agent == touch.agent and isinstance(other, _Touch)
            if (other.buffer, other.copy) == (touch.buffer, touch.copy) and (other.writes or touch.writes)
        }

    def _order(self, rivals: set[_Agent], agent: _Agent) -> None:
        """Make `agent` wait for some of `rivals`. The other kind of core goes first: it may bring news of the rest."""
        other = _OTHER[agent.core]
        rival = min(rivals, key=self.agents.index)
        if any(rival.core is other for rival in rivals):
            self._cross(other, Peers.OTHER_KIND)
        elif not self._is_one_core(rival, agent):
            self._cross(Core.VECTOR, Peers.VECTORS)
        elif agent == (Core.CUBE, Pipe.S):  # No flag reaches a cube's scalar unit, but a cross-core wait stops it.
            self._cross(Core.CUBE, Peers.OTHER_KIND)
            self._cross(Core.VECTOR, Peers.OTHER_KIND)
        else:
            syncs = [PipeBarrier(agent.pipe)] if rival == agent else rendezvous(rival.pipe, agent.pipe)
            self.syncs += [(agent.core, sync) for sync in syncs]
            waiting = self.agents if agent.pipe is Pipe.S else [agent]
            self.pending = frozenset(pair for pair in self.pending if pair[0] not in waiting or pair[1].agent != rival)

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
        """Its counters stay up across other steps, so it has ids of its own."""
        if isinstance(step, s.Await):
            self._forget(step.rotating, self.cores)
        elif step.opens:
            self._exchange()
        self.syncs = [
            (core, SetCrossFlag(pipe, peers, len(_CROSS_IDS) + number))
            if isinstance(step, s.Signal)
            else (_OTHER[core], WaitCrossFlag(len(_CROSS_IDS) + number))
            for (core, pipe, peers), number in _CROSS_IDS.items()
            if peers is Peers.OTHER_KIND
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
        sender, receiver = _Agent(source, Pipe.S), _Agent(target, Pipe.S)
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
        for pipe in [pipe for pipe in (_LOADS, _STORES[source]) if (source, pipe) in busy] or [_STORES[source]]:
            number = _CROSS_IDS[source, pipe, peers]
            self.syncs += [(source, SetCrossFlag(pipe, peers, number)), (target, WaitCrossFlag(number))]
        unknown = {
            event for agent, event in self.pending if agent == (source, Pipe.S) and event.agent.core is not source
        }
        self.pending = frozenset(pair for pair in self.pending if pair[0].core is not target or pair[1] in unknown)
