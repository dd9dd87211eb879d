"""The schedule: the IR between the other two, in which stages read and write buffers in GM, in loops and branches.

Steps run in order. Variables are int64 `Symbol`s, which may be set again and live to the end of the host program or the
task. A schedule starts as one host program; `distribute` moves its stages into tasks, and `plan` gives them tiles.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import TypeAlias, TypeVar

from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, FloatArg, Require, Scalar, Signature, in_whole_lines
from tilefwk.ir.graph import Callee, Choice
from tilefwk.ir.remarks import Remark
from tilefwk.ir.schedule.access import Access, disjoint
from tilefwk.ir.schedule.stages import Stage
from tilefwk.ir.tile import Assign, Bypass, Print, Sync
from tilefwk.ir.traversal import rewrite, scalars_of
from tilefwk.symbolic import Expr, Facts, Symbol, all_of, ceil_div, less, less_equal, maximum, negate, substitute
from tilefwk.target import Core, Layout, Space, Target

Tree = TypeVar("Tree")


@frozen
class Fetch:
    """Read one element into a variable."""

    variable: Symbol
    access: Access
    location: Location | None = field(default=None, compare=False)
    if_finite: int | None = None


@frozen
class LoopStep:
    index: Symbol
    start: Expr
    stop: Expr
    step: Expr
    body: Steps
    carried: tuple[Symbol, ...] = ()  # The variables that one trip sets for the next.
    private: tuple[str, ...] = ()  # The temporaries that do not outlive a trip.
    parallel: bool | None = None
    unroll: int = 1
    location: Location | None = field(default=None, compare=False)
    condition: Expr = 1  # Or one of `carried`: the loop ends before the first trip on which that is 0.
    independent: bool = False  # Whether its trips are known to touch no element that another writes, `private` aside.
    partitioned: tuple[str, ...] = ()  # The buffers that it writes, of which each trip keeps to a part of its own.
    remarks: tuple[Remark, ...] = field(default=(), compare=False)
    proved: bool = False  # As in the graph. On one core, an author's `parallel=True` loop still runs in order.

    @property
    def trips(self) -> Expr:
        return maximum(0, ceil_div(self.stop - self.start, self.step))

    @property
    def in_range(self) -> Expr:
        return all_of(less_equal(self.start, self.index), less(self.index, self.stop))

    def facts_inside(self, facts: Facts) -> Facts:
        return facts.assume(less_equal(self.start, self.index), less(self.index, self.stop))


@frozen
class BranchStep:
    condition: Expr
    then: Steps
    otherwise: Steps
    location: Location | None = field(default=None, compare=False)
    implies: Expr = 1  # What else the stages of `then` can count on.
    # On the host: one for `then`, any more for the rest.
    remarks: tuple[Remark, ...] = field(default=(), compare=False)

    def facts_inside(self, facts: Facts) -> tuple[Facts, Facts]:
        return facts.assume(self.condition, self.implies), facts.assume(negate(self.condition))


@frozen
class Promise:
    """What follows belongs to this iteration of loops that the author marked parallel. The simulator checks that."""

    indices: Dims
    location: Location | None = field(default=None, compare=False)


@frozen
class Exchange:
    """A mixed block's cores all finish their earlier stages before any starts a later one."""

    location: Location | None = field(default=None, compare=False)
    rotating: tuple[str, ...] = ()  # Temporaries whose later users take other copies than the earlier ones.


@frozen
class Signal:
    """Half an exchange: each kind of core tells the other when its earlier stages are done."""

    location: Location | None = field(default=None, compare=False)
    opens: bool = False  # Whether no stage comes between it and its `Await`.


@frozen
class Await:
    """The other half: each kind of core waits for the oldest signal that it has not waited for yet."""

    location: Location | None = field(default=None, compare=False)
    rotating: tuple[str, ...] = ()


@frozen
class PipelineEdge:
    """One stands before the ticks of a pipeline and one after them, where queues may replace their exchanges."""

    location: Location | None = field(default=None, compare=False)
    passed: tuple[str, ...] = ()  # The temporaries that go from one pipeline stage to another.


@frozen
class CoreSync:
    """A flag or a barrier, run by the cores of one kind."""

    core: Core
    sync: Sync
    location: Location | None = field(default=None, compare=False)


@frozen
class TaskCall:
    """Run a task, on these buffers and scalars."""

    task: str
    buffers: tuple[str, ...]
    scalars: tuple[Expr | FloatArg, ...]
    location: Location | None = field(default=None, compare=False)
    remarks: tuple[Remark, ...] = field(default=(), compare=False)

    def arguments(self, task: Task) -> dict[Symbol, Expr]:
        """What it passes for each integer of `task` that the caller knows by another name."""
        pairs = zip(task.scalars, self.scalars, strict=True)
        return {a: b for a, b in pairs if isinstance(a, Symbol) and isinstance(b, Expr) and a != b}

    def at_call(self, expr: Expr, task: Task) -> Expr:
        """An expression in the scalars of `task`, in the caller's terms."""
        return substitute(expr, self.arguments(task))


@frozen
class Linked:
    """Host only: run another tile program. `buffers` go with its signature's, and then with its temporaries."""

    callee: Callee
    buffers: tuple[Access, ...]
    scalars: tuple[Scalar, ...]
    location: Location | None = field(default=None, compare=False)

    @property
    def writes(self) -> list[Access]:
        signature = self.callee.signature
        kept = {at for at, each in enumerate(signature.arguments) if each.name not in signature.written}
        return [access for at, access in enumerate(self.buffers) if at not in kept]


ScalarStep: TypeAlias = Fetch | Assign | Require | Promise
SyncStep: TypeAlias = Exchange | Signal | Await | PipelineEdge | CoreSync
Step: TypeAlias = Stage | ScalarStep | Print | LoopStep | BranchStep | SyncStep | TaskCall | Linked
Steps: TypeAlias = tuple[Step, ...]


@frozen
class Private:
    """A temporary that each block has to itself."""

    name: str
    size: Expr  # Bytes in one copy.
    copies: int = 1
    ub_bytes: int = 0  # What one copy takes in each vector core's UB, if it stays there and never reaches GM.
    ub_pitch: int = 0  # The elements from one of its rows to the next there, if it is the cube that writes them.
    remarks: tuple[Remark, ...] = field(default=(), compare=False)

    @property
    def pitch(self) -> Expr:
        return in_whole_lines(self.size)


@frozen
class Place:
    """A matrix that stays in one of the cube's memories from stage to stage. Accesses name it as they do a buffer."""

    name: str
    space: Space
    dtype: DataType
    capacity: tuple[int, int]
    layout: Layout
    lasts: bool = False  # Whether it keeps its contents across the trips of every loop.
    takes_room: bool = True  # Or else it has the bytes of one that is no longer in use.
    copies: int = 1  # Its accesses pick one. Or else, if the cube fills it, each move takes the next.
    is_inserted: bool = False  # Whether it is the vector cores that write it.

    @property
    def nbytes(self) -> int:
        return math.prod(self.capacity) * self.dtype.itemsize * self.copies


def bytes_placed(places: Iterable[Place], space: Space) -> int:
    return sum(each.nbytes for each in places if each.space is space and each.takes_room)


@frozen
class Task:
    """What becomes one kernel: independent stages that span all cores, or a body for each iteration of `grid`."""

    name: str
    buffers: tuple[str, ...]
    scalars: tuple[Symbol | FloatArg, ...]
    grid: tuple[LoopStep, ...]  # Nested loops of independent iterations, outermost first, without their bodies.
    body: Steps
    private: tuple[Private, ...] = ()
    location: Location | None = field(default=None, compare=False)
    blocks: Expr | None = None  # Once it is planned: how many blocks to launch,
    ring_copies: int | None = None  # and how many copies of its tiles there is room for.
    places: tuple[Place, ...] = ()
    remarks: tuple[Remark, ...] = field(default=(), compare=False)

    @cached_property
    def cores(self) -> tuple[Core, ...]:
        """The kinds of core that a block needs."""
        steps, written = list(walk(self.body)), buffers_written_in(self.body)
        cores = {core for step in steps if isinstance(step, Stage) for core in step.cores_used}
        # A cube's scalar unit can only learn of its own stores by way of the vector cores.
        if not cores or any(isinstance(step, Fetch) and step.access.buffer in written for step in steps):
            cores.add(Core.VECTOR)
        return tuple(core for core in Core if core in cores)

    @property
    def is_mixed(self) -> bool:
        return len(self.cores) > 1

    @cached_property
    def facts(self) -> Facts:
        """What holds in the body, by the bounds of the grid."""
        facts = Facts()
        for loop in self.grid:
            facts = loop.facts_inside(facts)
        return facts

    @property
    def names(self) -> list[str]:
        """Those of its buffers, scalars and variables."""
        named = *self.places, *self.scalars, *variables_set_in((*self.grid, *self.body))
        return [*self.buffers, *(each.name for each in named)]

    def most_blocks(self, target: Target) -> int:
        return target.cube_cores if Core.CUBE in self.cores else target.vector_cores


@frozen
class Schedule:
    target: Target
    signature: Signature
    temporaries: Mapping[str, Expr]  # The most bytes that each can need.
    steps: Steps
    tasks: tuple[Task, ...] = ()
    choices: tuple[Choice, ...] = ()
    bypasses: tuple[Bypass, ...] = ()
    remarks: tuple[Remark, ...] = field(default=(), compare=False)  # Each names a buffer.


def walk(steps: Steps) -> Iterator[Step]:
    """Every step, nested ones too, in order."""
    stack = list(reversed(steps))
    while stack:
        yield (step := stack.pop())
        if isinstance(step, LoopStep):
            stack += reversed(step.body)
        elif isinstance(step, BranchStep):
            stack += reversed((*step.then, *step.otherwise))


def walk_with_facts(steps: Steps, facts: Facts) -> Iterator[tuple[Step, Facts]]:
    """Every step, with what the loops and branches around it establish."""
    for step in steps:
        yield step, facts
        if isinstance(step, LoopStep):
            yield from walk_with_facts(step.body, step.facts_inside(facts))
        elif isinstance(step, BranchStep):
            for arm, known in zip((step.then, step.otherwise), step.facts_inside(facts), strict=True):
                yield from walk_with_facts(arm, known)


def stages_in(steps: Steps) -> Iterator[Stage]:
    return (step for step in walk(steps) if isinstance(step, Stage))


def variables_set_in(steps: Steps) -> set[Symbol]:
    setters = (step for step in walk(steps) if isinstance(step, Assign | Fetch | LoopStep))
    return {step.index if isinstance(step, LoopStep) else step.variable for step in setters}


def map_bodies(step: Step, change: Callable[[Steps], Steps]) -> Step:
    if isinstance(step, LoopStep):
        return replace(step, body=change(step.body))
    if isinstance(step, BranchStep):
        return replace(step, then=change(step.then), otherwise=change(step.otherwise))
    return step


def map_bodies_with_facts(step: Step, facts: Facts, change: Callable[[Steps, Facts], Steps]) -> Step:
    """`facts` hold at the step. `change` also gets what holds inside each of its bodies."""
    if isinstance(step, LoopStep):
        return replace(step, body=change(step.body, step.facts_inside(facts)))
    if isinstance(step, BranchStep):
        then, otherwise = map(change, (step.then, step.otherwise), step.facts_inside(facts))
        return replace(step, then=then, otherwise=otherwise)
    return step


def map_steps(steps: Steps, change: Callable[[Step], Step]) -> Steps:
    """With `change` applied to every step in order, but to a loop or a branch after the steps within it."""
    return tuple(change(map_bodies(step, lambda body: map_steps(body, change))) for step in steps)


def rename_buffers(tree: Tree, names: Mapping[str, str]) -> Tree:
    def change(user: Access | Print | LoopStep) -> Access | Print | LoopStep:
        if isinstance(user, LoopStep):
            private, partitioned = (tuple(names.get(n, n) for n in each) for each in (user.private, user.partitioned))
            return replace(user, body=rename_buffers(user.body, names), private=private, partitioned=partitioned)
        return replace(user, buffer=names[user.buffer]) if user.buffer in names else user

    return rewrite(tree, (Access, Print, LoopStep), change) if names else tree


def reads_of(step: Step) -> list[Access]:
    """What the step itself reads, nested steps aside."""
    if isinstance(step, Print):
        return [Access(step.buffer, step.type.dtype, 0, ())]
    if isinstance(step, Fetch):
        return [step.access]
    if isinstance(step, Linked):
        return list(step.buffers)
    return step.reads if isinstance(step, Stage) else []


def writes_of(step: Step) -> list[Access]:
    return step.writes if isinstance(step, Stage | Linked) else []


def accesses_of(step: Step) -> list[Access]:
    return [*reads_of(step), *writes_of(step)]


def buffer_uses(steps: Steps) -> Counter[str]:
    """How many accesses each buffer has, at any depth."""
    return Counter(access.buffer for step in walk(steps) for access in accesses_of(step))


def passed_once(schedule: Schedule) -> set[str]:
    """The temporaries with just two uses: one to write them, and one to read."""
    return {name for name, uses in buffer_uses(schedule.steps).items() if uses == 2 and name in schedule.temporaries}


def buffers_written_in(steps: Steps) -> set[str]:
    return {access.buffer for step in walk(steps) for access in writes_of(step)}


def inputs_outlast(stage: Stage, steps: Steps) -> bool:
    """Whether `steps` leave the buffers and the variables that `stage` reads as they were."""
    is_unwritten = buffers_written_in(steps).isdisjoint(access.buffer for access in stage.reads)
    return is_unwritten and variables_set_in(steps).isdisjoint(scalars_of(stage))


def conflict(first: Step, second: Step) -> bool:
    """Whether the buffers that they touch keep `second` after `first` and the steps within it."""
    reads, writes = reads_of(second), writes_of(second)
    return any(
        not disjoint(a, b)
        for step in walk((first,))
        for earlier, later in ((writes_of(step), [*reads, *writes]), (reads_of(step), writes))
        for a in reversed(earlier)  # A step most often depends on what was done last.
        for b in later
    )
