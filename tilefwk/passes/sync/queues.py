"""A ring between the cube and the vector cores of a block. It is like one between pipes, with counters for its flags.

    cube:   store t           cube:   wait free;  store t[phase];  set full
    vector: load t      =>    vector: wait full;  load t[phase];   set free

All four stand in one block of steps, so they balance on every path. The consumer starts by setting `free` once for each
copy, and the producer ends by waiting for them all. So no counter ever holds more than there are copies.

Its copies lie in GM, or on a chip with direct paths in the consumer's own memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.tile import Peers, SetCrossFlag, WaitCrossFlag
from tilefwk.passes.sync.handoff import Agent, touches_of
from tilefwk.target import Core, Pipe


@frozen
class CoreQueue:
    producer: Agent
    consumer: Agent
    spans: tuple[tuple[int, int], ...]  # For each of the two, the positions of its first and last steps.
    full: int  # The ids of its flags.
    free: int
    is_direct: bool = False  # A chip with those paths has waits that hold up only one pipe.

    @staticmethod
    def of(buffer: str, block: s.Steps, first_id: int) -> CoreQueue | None:
        """The queue for a buffer that only this block uses, if one kind of core fills it and the other then reads."""
        users = ([each.agent for each in touches_of(step, list(Core)) if each.buffer == buffer] for step in block)
        queue = CoreQueue.between(users, first_id)
        is_in_gm = queue and queue.producer.pipe not in (Pipe.S, Pipe.MTE2) and queue.consumer.pipe is Pipe.MTE2
        return queue if is_in_gm else None

    @staticmethod
    def between(users: Iterable[Iterable[Agent]], first_id: int, is_direct: bool = False) -> CoreQueue | None:
        """`users` are those of each step. They must be one pipe, and then one of the other kind of core."""
        placed = [(at, agent) for at, agents in enumerate(users) for agent in dict.fromkeys(agents)]
        sides = [(agent, [at for at, _ in uses]) for agent, uses in groupby(placed, key=lambda user: user[1])]
        if len(sides) != 2:
            return None
        (producer, filling), (consumer, reading) = sides
        if producer.core is consumer.core or filling[-1] >= reading[0]:
            return None
        spans = (filling[0], filling[-1]), (reading[0], reading[-1])
        return CoreQueue(producer, consumer, spans, first_id, first_id + 1, is_direct)

    def opening(self, copies: int) -> s.Steps:
        return (_set(self.consumer, self.free),) * copies

    def closing(self, copies: int) -> s.Steps:
        return (self._wait(self.producer, self.free),) * copies

    def _wait(self, agent: Agent, flag: int, location: Location | None = None) -> s.CoreSync:
        return s.CoreSync(agent.core, WaitCrossFlag(flag, pipe=agent.pipe if self.is_direct else Pipe.S), location)

    def with_flags(self, block: s.Steps) -> s.Steps:
        before: defaultdict[int, s.Steps] = defaultdict(tuple)
        after: defaultdict[int, s.Steps] = defaultdict(tuple)
        sides = (self.producer, self.free, self.full), (self.consumer, self.full, self.free)
        for (agent, awaited, raised), (first, last) in zip(sides, self.spans, strict=True):
            before[first] = (self._wait(agent, awaited, block[first].location),)
            after[last] = (_set(agent, raised, block[last].location),)
        return tuple(each for at, step in enumerate(block) for each in (*before[at], step, *after[at]))


def _set(agent: Agent, flag: int, location: Location | None = None) -> s.CoreSync:
    return s.CoreSync(agent.core, SetCrossFlag(agent.pipe, Peers.OTHER_KIND, flag), location)
