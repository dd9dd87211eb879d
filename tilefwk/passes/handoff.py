"""Order the stages of one block where they meet in GM.

Within a stage, tiles are disjoint and each store follows its loads, so only whole stages need ordering: by a barrier or
a rendezvous on one core, and by cross-core flags between the three cores of a mixed block.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tilefwk.ir.tile import Peers, PipeBarrier, SetCrossFlag, Sync, WaitCrossFlag
from tilefwk.passes import stages as s
from tilefwk.passes.dataflow import flow
from tilefwk.passes.flags import rendezvous
from tilefwk.symbolic import Expr
from tilefwk.target import MAX_PENDING_CROSS_FLAGS, Core, Pipe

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
    """An access to a buffer. One with a number for a buffer is the wait on that step's cross-core flag."""

    agent: _Agent
    buffer: str | int
    writes: bool
    copy: Expr = 0


_Pending = frozenset[tuple[_Agent, _Touch]]  # The touches that an agent cannot yet count on being over.
Handoffs = dict[int, list[tuple[Core, Sync]]]  # By the id of the step that they go before.


def plan_handoffs(task: s.Task, cores: Collection[Core], on_chip: Collection[str]) -> Handoffs:
    planner = _Planner(task, cores, on_chip)
    private = {entry.name for entry in task.private}

    def across_iterations(pending: _Pending) -> _Pending:
        return frozenset(pair for pair in pending if pair[1].buffer in private or isinstance(pair[1].buffer, int))

    flow(task.body, planner.visit, across_iterations)
    return planner.handoffs


class _Planner:
    def __init__(self, task: s.Task, cores: Collection[Core], on_chip: Collection[str]) -> None:
        self.cores = [core for core in (Core.VECTOR, Core.CUBE) if core in cores]
        self.agents = [_Agent(core, pipe) for core in self.cores for pipe in (Pipe.S, _LOADS, _STORES[core])]
        self.written = s.buffers_written_in(task.body) - set(on_chip)
        self.handoffs: Handoffs = {}
        self.site = 0
        self.pending: _Pending = frozenset()

    def visit(self, step: s.Step, pending: _Pending) -> _Pending:
        self.site, self.pending = id(step), pending
        self.handoffs[self.site] = []
        if isinstance(step, s.Exchange):
            self._exchange()
        touches = self._touches(step)
        for touch in touches:
            while rivals := self._rivals(touch):
                self._order(rivals, touch.agent)
        for touch in touches:
            self._record(touch)
        return self.pending

    def _touches(self, step: s.Step) -> list[_Touch]:
        if isinstance(step, s.Fetch):
            touches = [_Touch(_Agent(core, Pipe.S), step.access.buffer, False) for core in self.cores]
        else:
            core = Core.CUBE if isinstance(step, s.CubeStage) else Core.VECTOR
            touches = [_Touch(_Agent(core, _LOADS), access.buffer, False, access.copy) for access in s.reads_of(step)]
            touches += [
                _Touch(_Agent(core, _STORES[core]), access.buffer, True, access.copy) for access in s.writes_of(step)
            ]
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
            if agent == touch.agent and (other.buffer, other.copy) == (touch.buffer, touch.copy)
            if other.writes or touch.writes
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
            self.handoffs[self.site] += [(agent.core, sync) for sync in syncs]
            waiting = self.agents if agent.pipe is Pipe.S else [agent]
            self.pending = frozenset(pair for pair in self.pending if pair[0] not in waiting or pair[1].agent != rival)

    def _exchange(self) -> None:
        """Both kinds signal before either waits, so the two flags cross in flight.

        A skewed loop's legs use different copies within a step, which is why only touches of one copy are rivals. A
        vector core hears of its twin's work one exchange later, by way of the cube, and that is soon enough: two vector
        legs are two steps apart, and what they share has a spare copy.
        """
        before, after = self.pending, []
        for core in self.cores:
            self.pending = before
            self._signal(core, _OTHER[core], Peers.OTHER_KIND)
            after.append(self.pending)
        self.pending = frozenset.intersection(*after)
        self.handoffs[self.site].sort(key=lambda entry: isinstance(entry[1], WaitCrossFlag))
        self.pending = frozenset(pair for pair in self.pending if pair[1].copy == 0 or pair[0].core is Core.CUBE)

    def _cross(self, source: Core, peers: Peers) -> None:
        target = source if peers is Peers.VECTORS else _OTHER[source]
        sender, receiver = _Agent(source, Pipe.S), _Agent(target, Pipe.S)
        if peers is Peers.OTHER_KIND:
            # The counter holds only so many sets, so the sender must hear back before it can lap the receiver.
            waits = {touch.buffer for agent, touch in self.pending if agent == sender and isinstance(touch.buffer, int)}
            if self.site in waits or len(waits) >= MAX_PENDING_CROSS_FLAGS - 1:
                self._signal(target, source, peers)
        self._signal(source, target, peers)
        if peers is Peers.OTHER_KIND:
            self.pending |= {(sender, _Touch(receiver, self.site, False))}

    def _signal(self, source: Core, target: Core, peers: Peers) -> None:
        busy = {touch.agent for agent, touch in self.pending if agent.core is target}
        for pipe in [pipe for pipe in (_LOADS, _STORES[source]) if (source, pipe) in busy] or [_STORES[source]]:
            number = _CROSS_IDS[source, pipe, peers]
            self.handoffs[self.site] += [(source, SetCrossFlag(pipe, peers, number)), (target, WaitCrossFlag(number))]
        unknown = {
            touch for agent, touch in self.pending if agent == (source, Pipe.S) and touch.agent.core is not source
        }
        self.pending = frozenset(pair for pair in self.pending if pair[0].core is not target or pair[1] in unknown)
