"""Decide what each launch runs. A loop of independent iterations becomes one task whose blocks share them out.

    for b in range(B):                        task grid (b, h):
      for h in range(H):              =>        stage; stage; for ...: stage
        stage; stage; for ...: stage

Any other loop stays on the host, and each stage in it spans all cores; `launches` says which
share one. Tasks that differ only in names are one task. Cores have no doubles, so the host works those out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, reduce

from tilefwk.errors import Location
from tilefwk.ir import schedule as s
from tilefwk.ir.common import FloatArg
from tilefwk.ir.remarks import Reason, Remark, Topic
from tilefwk.ir.schedule import rename_buffers
from tilefwk.ir.tile import RESERVED_NAMES
from tilefwk.ir.traversal import renamed, rewrite, scalars_of, substitute_all
from tilefwk.names import Names
from tilefwk.passes.schedule.gaps import with_gaps_claimed
from tilefwk.passes.schedule.independence import grid_of, host_parts_in, promise_of, with_partitions
from tilefwk.passes.schedule.launches import LoopJoiner, in_launches
from tilefwk.symbolic import Facts, Formula, Symbol, bounds, product, replace_parts


def distribute(schedule: s.Schedule) -> s.Schedule:
    distributor = _Distributor(schedule)
    steps = distributor.host(schedule.steps, Facts())
    return replace(schedule, steps=steps, tasks=tuple(distributor.tasks.values()))


class _Distributor:
    def __init__(self, schedule: s.Schedule) -> None:
        self.schedule = schedule
        self.tasks: dict[object, s.Task] = {}
        self.names = Names()
        self.given = {buffer.name for buffer in schedule.signature.arguments}
        self.fetched = {step.access.buffer for step in s.walk(schedule.steps) if isinstance(step, s.Fetch)}
        self.remarks: defaultdict[str, list[Remark]] = defaultdict(list)
        for remark in schedule.remarks:
            self.remarks[remark.buffer].append(remark)

    def host(self, steps: s.Steps, facts: Facts) -> s.Steps:
        joined = LoopJoiner(self.schedule.target, facts, self.fetched, self._fresh).joined(steps)
        return tuple(
            self._launch(step) if isinstance(step, list) else self._step(step, facts)
            for step in in_launches(joined, self.fetched)
        )

    def _launch(self, stages: list[s.Stage]) -> s.TaskCall:
        return self._call((), tuple(stages), stages[0].kind, stages[0].location)

    def _step(self, step: s.Step, facts: Facts) -> s.Step:
        grid, body = grid_of(step, facts) if isinstance(step, s.LoopStep) else ((), ())
        if not grid:
            return s.map_bodies_with_facts(step, facts, self.host)
        body = with_partitions(body, reduce(lambda known, loop: loop.facts_inside(known), grid, facts))
        return self._call(grid, (*promise_of(grid), *body), "loop", step.location)

    def _call(self, grid: tuple[s.LoopStep, ...], body: s.Steps, kind: str, location: Location | None) -> s.TaskCall:
        accesses = (access for step in s.walk(body) for access in s.accesses_of(step))
        buffers = tuple(dict.fromkeys(access.buffer for access in accesses))
        private = [name for name in buffers if grid and name in grid[0].private]
        sizes = tuple(self.schedule.temporaries[name] for name in private)
        passed = {part: Symbol(self._fresh("worked_out"), *bounds(part)) for part in host_parts_in((grid, body, sizes))}
        if passed:
            grid, body, sizes = rewrite((grid, body, sizes), Formula, lambda expr: replace_parts(expr, passed))
        every_scalar, local = scalars_of((grid, body, sizes)), s.variables_set_in((*grid, *body))
        scalars = tuple(scalar for scalar in every_scalar if scalar not in local)
        body = with_gaps_claimed(_without_foreign_boxes(body, set(every_scalar)), bool(grid), private, self.given)

        numbered = {name: str(position) for position, name in enumerate(buffers)}
        anonymous = {
            symbol: renamed(symbol, f"#{position}")
            for position, symbol in enumerate(every_scalar)
            if isinstance(symbol, Symbol) and symbol not in self.schedule.signature.scalars
        }
        key = (
            substitute_all(rename_buffers((grid, body), numbered), anonymous),
            tuple(map(numbered.get, private)),
            sizes,
        )
        if key not in self.tasks:
            name = self.names.fresh(f"{self.schedule.signature.name}_{kind}")
            task = s.Task(name, buffers, scalars, grid, body, tuple(map(s.Private, private, sizes)), location)
            self.tasks[key] = _without_reserved_names(task, every_scalar)
        parts: dict[Symbol | FloatArg, Formula] = {symbol: part for part, symbol in passed.items()}
        task = self.tasks[key]
        names = dict(zip(buffers, task.buffers, strict=True))
        remarks = (*_own_lines(task, grid, body), *self._remarks(grid, body, names))
        return s.TaskCall(task.name, buffers, tuple(parts.get(each, each) for each in scalars), location, remarks)

    def _remarks(self, grid: tuple[s.LoopStep, ...], body: s.Steps, names: Mapping[str, str]) -> Iterator[Remark]:
        """Those on a call's loops and buffers. `names` has the task's name for each buffer."""
        if (trips := product(loop.trips for loop in grid)) != 1:
            yield Remark(Reason.GRID, grid[0].location, (trips,))
        yield from (each for loop in grid for each in loop.remarks if each.reason.topic is not Topic.DEPENDENCE)
        yield from (each for step in s.walk(body) if isinstance(step, s.LoopStep) for each in step.remarks)
        made = {(stage.location, access.buffer) for stage in s.stages_in(body) for access in stage.writes}
        for buffer, name in names.items():
            for remark in self.remarks.get(buffer, ()):
                if remark.reason.topic is not Topic.PLAN or (remark.location, buffer) in made:
                    yield Remark(remark.reason, remark.location, remark.values, name)

    @cached_property
    def _fresh(self) -> Callable[[str], str]:
        taken = (*self.schedule.signature.buffers, *self.schedule.signature.scalars, *scalars_of(self.schedule.steps))
        return Names([*self.schedule.temporaries, *(each.name for each in taken)]).fresh


def _own_lines(task: s.Task, grid: tuple[s.LoopStep, ...], body: s.Steps) -> Iterator[Remark]:
    """A task has the lines of its first call. Each later one says which are its own."""
    if task.body is not body:
        pairs = zip(_lines_of((*task.grid, *task.body)), _lines_of((*grid, *body)), strict=False)
        own = {first.path: (first, line) for first, line in pairs if first and line and first.path != line.path}
        if own:
            yield Remark(Reason.SAME_KERNEL, None, tuple(own.values()))


def _lines_of(steps: s.Steps) -> Iterator[Location | None]:
    for step in s.walk(steps):
        yield step.location
        if isinstance(step, s.VectorStage):
            yield from (getattr(part, "location", None) for part in (*step.terms, *step.stores))


def _without_foreign_boxes(body: s.Steps, visible: set[Symbol | FloatArg]) -> s.Steps:
    """A box may speak of sizes that the task has no other use for, and so is not given."""

    def change(access: s.Access) -> s.Access:
        return access if visible.issuperset(scalars_of(access.box)) else replace(access, box=None)

    return rewrite(body, s.Access, change)


def _without_reserved_names(task: s.Task, scalars: list[Symbol | FloatArg]) -> s.Task:
    names = Names([*RESERVED_NAMES, *(scalar.name for scalar in scalars)])
    clashing = (scalar for scalar in scalars if isinstance(scalar, Symbol) and scalar.name in RESERVED_NAMES)
    return substitute_all(task, {symbol: renamed(symbol, names.fresh(f"{symbol.name}_")) for symbol in clashing})
