"""The rules that every schedule obeys. Only a pass can break one, so the tests check them after every pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations, starmap
from typing import NoReturn

from tilefwk.errors import Error, Location
from tilefwk.ir import schedule as s
from tilefwk.ir.common import FloatArg, dense_strides
from tilefwk.ir.schedule.plans import Plan
from tilefwk.ir.tile import Assign, Print
from tilefwk.ir.traversal import scalars_of
from tilefwk.symbolic import Symbol, bounds


def verify_schedule(schedule: s.Schedule) -> None:
    """Raise at the first broken rule, naming it."""
    signature, tasks = schedule.signature, {task.name: task for task in schedule.tasks}
    buffers = [*(buffer.name for buffer in signature.buffers), *schedule.temporaries]
    writable = {*signature.written, *(result.name for result in signature.results), *schedule.temporaries}
    host = _Frame(schedule.steps, buffers, writable, schedule.temporaries, set(signature.scalars), tasks=tasks)
    host.distinct([*buffers, *(scalar.name for scalar in signature.scalars)])
    host.distinct(task.name for task in schedule.tasks)
    host.in_scope(*schedule.temporaries.values())
    host.steps(schedule.steps)
    for task in schedule.tasks:
        _verify_task(task)


def _verify_task(task: s.Task) -> None:
    private = [entry.name for entry in task.private]
    buffers = [*task.buffers, *(place.name for place in task.places if not place.is_inserted)]
    frame = _Frame(task.body, buffers, buffers, private, set(task.scalars), task, location=task.location)
    frame.distinct([*buffers, *(scalar.name for scalar in task.scalars)])
    frame.known_buffers(private)
    frame.in_scope(task.private, task.blocks, tuple(loop.trips for loop in task.grid))
    if any(loop.body or loop.carried for loop in task.grid):
        frame.fail("tasks", "the loops of a grid have no bodies and carry nothing")
    if not task.grid and (task.private or not _are_independent_stages(task.body)):
        frame.fail("tasks", "a task without a grid is independent stages, since only a launch orders all the cores")
    frame.scalars.update(loop.index for loop in task.grid)
    frame.steps(task.body)


def _are_independent_stages(steps: s.Steps) -> bool:
    return all(isinstance(step, s.Stage) for step in steps) and not any(starmap(s.conflict, combinations(steps, 2)))


@dataclass
class _Frame:
    """The host program (`task` is None) or one task, with the scalars that are set so far."""

    body: s.Steps
    buffers: Collection[str]
    writable: Collection[str]
    temporaries: Collection[str]
    scalars: set[Symbol | FloatArg]
    task: s.Task | None = None
    tasks: Mapping[str, s.Task] = field(default_factory=dict)
    location: Location | None = None

    def fail(self, rule: str, message: str) -> NoReturn:
        where = f"in task {self.task.name}" if self.task else "on the host"
        raise Error(f"{where}, {message} (rule: {rule})", self.location)

    def distinct(self, names: Iterable[str]) -> None:
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            self.fail("names", f"the name {repeated[0]!r} is used twice")

    def in_scope(self, *trees: object) -> None:
        if unset := [scalar for scalar in scalars_of(trees) if scalar not in self.scalars]:
            self.fail("scope", f"{unset[0].name} is used where it is not set")

    def known_buffers(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self.buffers]:
            self.fail("buffers", f"there is no buffer {unknown[0]!r}")

    def write(self, names: Iterable[str]) -> None:
        if fixed := [name for name in names if name not in self.writable]:
            self.fail("buffers", f"{fixed[0]} is written, but the signature says that it is only read")

    def steps(self, steps: s.Steps) -> None:
        for step in steps:
            self.location = step.location or self.location
            self.placement(step)
            self.step(step)
            for access in s.accesses_of(step):
                self.access(access)
            self.write(access.buffer for access in s.writes_of(step))

    def placement(self, step: s.Step) -> None:
        if self.task and isinstance(step, s.TaskCall | Print):
            self.fail("placement", f"a {type(step).__name__} belongs on the host")
        if not self.task and isinstance(step, s.SyncStep | Plan):
            self.fail("placement", f"a {type(step).__name__} belongs in a task")
        if self.tasks and isinstance(step, s.Stage):
            self.fail("placement", "a stage is left outside the tasks")
        if self.task and isinstance(step, s.Stage) and isinstance(step, Plan) != (self.task.blocks is not None):
            self.fail("placement", "a task is planned whole, or not at all")
        if self.task and isinstance(step, s.CoreSync) and step.core not in self.task.cores:
            self.fail("placement", f"there is no {step.core.value} core to synchronise")

    def step(self, step: s.Step) -> None:
        match step:
            case s.LoopStep():
                self.loop(step)
            case s.BranchStep():
                self.in_scope(step.condition)
                before = set(self.scalars)
                self.steps(step.then)
                if step.condition == 1:
                    return
                after_then, self.scalars = self.scalars, before
                self.steps(step.otherwise)
                self.scalars &= after_then
            case s.Fetch(variable, source) | Assign(variable, source):
                self.in_scope(source)
                self.scalars.add(variable)
            case s.TaskCall():
                self.call(step)
            case _:
                self.in_scope(step)
        if isinstance(step, s.Stage) and (problem := next(step.problems(), None)):
            self.fail("stages", problem)

    def loop(self, loop: s.LoopStep) -> None:
        self.in_scope(loop.start, loop.stop, loop.step, loop.carried, loop.condition)
        if bounds(loop.step)[1] < 1 or loop.index in self.scalars:
            self.fail("loops", f"the loop over {loop.index} needs a positive step and an index of its own")
        if loop.private:
            everywhere, inside = (_uses_of_buffers(steps) for steps in (self.body, loop.body))
            for name in loop.private:
                if name not in self.temporaries or everywhere[name] > inside[name]:
                    self.fail("private", f"{name} is not a temporary that only the loop over {loop.index} uses")
        before = set(self.scalars)
        self.scalars.add(loop.index)
        self.steps(loop.body)
        self.scalars = before

    def call(self, call: s.TaskCall) -> None:
        task = self.tasks.get(call.task)
        if task is None:
            self.fail("calls", f"there is no task {call.task!r}")
        if (len(call.buffers), len(call.scalars)) != (len(task.buffers), len(task.scalars)):
            self.fail("calls", f"{task.name} takes {len(task.buffers)} buffers and {len(task.scalars)} scalars")
        self.in_scope(call.scalars)
        self.known_buffers(call.buffers)
        given = dict(zip(task.buffers, call.buffers, strict=True))
        self.write(given[name] for name in s.buffers_written_in(task.body) if name in given)
        if shared := [given[entry.name] for entry in task.private if given.get(entry.name) not in self.temporaries]:
            self.fail("private", f"{shared[0]} is private to the blocks of {task.name}, but is no temporary")

    def access(self, access: s.Access) -> None:
        self.known_buffers([access.buffer])
        if not access.is_flipped and any(bounds(stride)[1] < 0 for stride in access.strides):
            self.fail("accesses", f"{access} has a negative stride")
        private = self.task.private if self.task else ()
        copies = next((entry.copies for entry in private if entry.name == access.buffer), 1)
        if bounds(access.copy)[0] < 0 or bounds(access.copy)[1] >= copies:
            self.fail("accesses", f"{access} picks none of its {copies} copies")
        if (box := access.box) is None:
            return
        self.in_scope(box)
        if not len(box.shape) == len(box.starts) == len(box.spans):
            self.fail("boxes", f"the box of {access} needs a start and a span for each axis")
        corner = sum(start * stride for start, stride in zip(box.starts, dense_strides(box.shape), strict=True))
        if bounds(access.offset - corner)[1] < 0 and not access.is_padded:
            self.fail("boxes", f"{access} starts before its box, which starts at {list(box.starts)}")


def _uses_of_buffers(steps: s.Steps) -> Counter[str]:
    uses = s.buffer_uses(steps)
    uses.update(name for step in s.walk(steps) if isinstance(step, s.TaskCall) for name in step.buffers)
    return uses
