"""How pipeline stages keep pace with each other, and how many copies of their temporaries that takes.

With a *slack* of one tick, the two kinds of core meet at the start of each, and both idle while flags and first loads
travel. With two, each waits only for what the other did a whole tick ago, which is usually long done:

    cube:    f(0)  f(1)  f(2)  f(3)  f(4) h(0)  f(5) h(1) ...
    vector:              g(0)  g(1)  g(2)       g(3)      ...
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.traversal import rewrite
from tilefwk.names import Names
from tilefwk.passes.schedule.skew.stages import cores_of
from tilefwk.symbolic import Expr, bounds
from tilefwk.target import Core, Target

_SHARE_OF_L2 = 4  # All the copies of all the blocks may take one part in this many, if there is to be more slack.
_FEW_TRIPS = 8  # Up to here, the extra ticks that fill and drain the pipeline cost what slack gains.


@frozen
class Pipeline:
    stages: Mapping[int, s.Steps]  # By how many ticks each is behind the first.
    slack: int
    by_trip: Mapping[str, int]  # The copies of each temporary that a trip passes on,
    by_item: Mapping[str, int]  # and of each that passes between an inner loop and the work around it.
    location: Location | None
    may_use_queues: bool

    @property
    def depth(self) -> int:
        return max(self.stages)

    @property
    def exchange(self) -> s.Steps:
        """What starts each tick."""
        if self.slack == 1:
            return (s.Exchange(self.location, tuple(self.by_trip)),)
        return s.Signal(self.location), s.Await(self.location, tuple(self.by_trip))

    def around(self, *loops: s.Step) -> s.Steps:
        """The loops of ticks, with the signal that they run ahead by."""
        ahead, where = self.slack - 1, self.location
        # The next run starts on the vector cores too, so it needs the second exchange of `_on_vector_cores`.
        again = _on_vector_cores(self.stages[0], self.stages[self.depth])
        ticks = *[s.Signal(where, opens=True)] * ahead, *loops, *[s.Await(where)] * ahead
        if self.may_use_queues:
            passed = (*self.by_trip, *self.by_item)
            ticks = s.PipelineEdge(where, passed), *ticks, s.PipelineEdge(where, passed)
        return *ticks, *[s.Exchange(where)] * again

    def rotated(self, stage: s.Steps, trip: Expr, item: Expr = 0) -> s.Steps:
        def rotate(access: s.Access) -> s.Access:
            count = self.by_trip.get(access.buffer) or self.by_item.get(access.buffer, 1)
            number = item if access.buffer in self.by_item else trip + self.depth * count  # Never negative.
            return replace(access, copy=number % count, box=None)

        return rewrite(stage, s.Access, rotate)


class Skewer:
    """What the pipelines of one task share. They may pass on `results`, which need no copies."""

    def __init__(self, task: s.Task, target: Target, results: Collection[str] = ()) -> None:
        self.task, self.target, self.results, self.names = task, target, results, Names(task.names)
        self.copies: dict[str, int] = {}
        self.places, self.remarks = list(task.places), list(task.remarks)

    def task_with(self, body: s.Steps) -> s.Task:
        private = tuple(replace(entry, copies=self.copies.get(entry.name, 1)) for entry in self.task.private)
        return replace(self.task, body=body, private=private, places=tuple(self.places), remarks=tuple(self.remarks))

    def with_own_places(self, steps: s.Steps, kept: Collection[str]) -> s.Steps:
        """For a second copy of some ticks. The two share only the places that are `kept` from tick to tick."""
        used = set(s.buffer_uses(steps)).difference(kept)
        own = {each: self.names.fresh(each.name) for each in self.task.places if each.name in used}
        self.places = [replace(each, lasts=True) if each.name in kept else each for each in self.places]
        self.places += (replace(each, name=name, takes_room=False) for each, name in own.items())
        return s.rename_buffers(steps, {each.name: name for each, name in own.items()})

    def pipeline(
        self, loop: s.LoopStep, stages: Sequence[s.Steps], of_trip: Collection[str], most_trips: float
    ) -> Pipeline | None:
        """None if the stages pass on anything but the temporaries of `loop`. Those `of_trip` change at each tick."""
        passed, sizes = _copies_passed(stages), {entry.name: entry.size for entry in self.task.private}
        lasting = {name: passed.pop(name) for name in sorted(self.results) if name in passed and name not in sizes}
        if not passed.keys() <= set(loop.private):
            return None
        taken = self.target.cube_cores * sum(bounds(sizes[name])[1] * count for name, count in passed.items())
        slack = 2 if most_trips > _FEW_TRIPS and 2 * taken * _SHARE_OF_L2 <= self.target.l2_bytes else 1
        products = {each.out.buffer for stage in stages for each in s.stages_in(stage) if isinstance(each, s.CubeStage)}
        drained = sum(bounds(sizes[name])[1] * count for name, count in passed.items() if name in products)
        if drained <= self.target.room_for_products < slack * drained:  # Better in UB, with a queue each.
            slack = 1
        if lasting:  # Only half exchanges signal from every pipe, whatever it is known to have touched.
            slack = 2
        copies = {name: slack * count for name, count in sorted(passed.items())}
        self.copies |= copies
        by_trip = {name: count for name, count in copies.items() if name in of_trip} | dict.fromkeys(lasting, 1)
        by_item = {name: count for name, count in copies.items() if name not in of_trip}
        by_lag = {slack * number: stage for number, stage in enumerate(stages)}
        return Pipeline(by_lag, slack, by_trip, by_item, loop.location, self.target.arch.has_intra_flags)


def _copies_passed(stages: Sequence[s.Steps]) -> dict[str, int]:
    """How many copies each buffer needs that passes between pipeline stages, for each tick of slack."""
    users: defaultdict[str, set[int]] = defaultdict(set)
    for number, stage in enumerate(stages):
        for access in (access for step in s.walk(stage) for access in s.accesses_of(step)):
            users[access.buffer].add(number)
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
    return cores_of(*first, *last) == {Core.VECTOR}
