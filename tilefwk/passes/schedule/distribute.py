"""Decide what each launch runs. A loop of independent iterations becomes one task whose blocks share them out.

    for b in range(B):                        task grid (b, h):
      for h in range(H):              =>        stage; stage; for ...: stage
        stage; stage; for ...: stage

Any other loop stays on the host, and each stage in it spans all cores. Tasks that differ only in names are one task.
Cores have no doubles, so the host works those out and passes them. A loop that needs new ones each trip stays there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from tilefwk.errors import HazardError, Location
from tilefwk.ir import schedule as s
from tilefwk.ir.common import FloatArg
from tilefwk.ir.schedule import rename_buffers
from tilefwk.ir.tile import RESERVED_NAMES, Print
from tilefwk.ir.traversal import find, renamed, rewrite, scalars_of, substitute_all
from tilefwk.names import Names
from tilefwk.symbolic import (
    Expr,
    Facts,
    Formula,
    Symbol,
    bounds,
    host_parts,
    replace_parts,
    split_linear,
    symbols_in,
    terms_of,
)


def distribute(schedule: s.Schedule) -> s.Schedule:
    distributor = _Distributor(schedule)
    steps = distributor.host(schedule.steps, Facts())
    return replace(schedule, steps=steps, tasks=tuple(distributor.tasks.values()))


class _Distributor:
    def __init__(self, schedule: s.Schedule) -> None:
        self.schedule = schedule
        self.tasks: dict[object, s.Task] = {}
        self.names = Names()

    def host(self, steps: s.Steps, facts: Facts) -> s.Steps:
        return tuple(self._step(step, facts) for step in steps)

    def _step(self, step: s.Step, facts: Facts) -> s.Step:
        if isinstance(step, s.Stage):
            return self._call((), (step,), step.kind, step.location)
        if isinstance(step, s.BranchStep):
            then, otherwise = map(self.host, (step.then, step.otherwise), step.facts_inside(facts))
            return replace(step, then=then, otherwise=otherwise)
        if not isinstance(step, s.LoopStep):
            return step
        grid, body = _grid(step, facts)
        # One trip would keep one block busy, where the stages on their own fill the chip.
        if any(loop.parallel or bounds(loop.trips)[1] > 1 for loop in grid) and not _needs_host(step):
            return self._call(grid, body, "loop", step.location)
        return replace(step, body=self.host(step.body, step.facts_inside(facts)))

    def _call(self, grid: tuple[s.LoopStep, ...], body: s.Steps, kind: str, location: Location | None) -> s.TaskCall:
        accesses = (access for step in s.walk(body) for access in s.accesses_of(step))
        buffers = tuple(dict.fromkeys(access.buffer for access in accesses))
        private = [name for name in buffers if grid and name in grid[0].private]
        sizes = tuple(self.schedule.temporaries[name] for name in private)
        passed = {part: Symbol(self._fresh("worked_out"), *bounds(part)) for part in _host_parts((grid, body, sizes))}
        if passed:
            grid, body, sizes = rewrite((grid, body, sizes), Formula, lambda expr: replace_parts(expr, passed))
        every_scalar, local = scalars_of((grid, body, sizes)), s.variables_set_in((*grid, *body))
        scalars = tuple(scalar for scalar in every_scalar if scalar not in local)
        body = _without_foreign_boxes(body, set(every_scalar))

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
        return s.TaskCall(self.tasks[key].name, buffers, tuple(parts.get(each, each) for each in scalars), location)

    @cached_property
    def _fresh(self) -> Callable[[str], str]:
        taken = (*self.schedule.signature.buffers, *self.schedule.signature.scalars, *scalars_of(self.schedule.steps))
        return Names([*self.schedule.temporaries, *(each.name for each in taken)]).fresh


def _host_parts(tree: object) -> list[Formula]:
    return list(dict.fromkeys(part for expr in dict.fromkeys(find(tree, Formula)) for part in host_parts(expr)))


def _needs_host(loop: s.LoopStep) -> bool:
    return not s.variables_set_in((loop,)).isdisjoint(symbols_in(*_host_parts(loop)))


def _without_foreign_boxes(body: s.Steps, visible: set[Symbol | FloatArg]) -> s.Steps:
    """A box may speak of sizes that the task has no other use for, and so is not given."""

    def change(access: s.Access) -> s.Access:
        return access if visible.issuperset(scalars_of(access.box)) else replace(access, box=None)

    return rewrite(body, s.Access, change)


def _without_reserved_names(task: s.Task, scalars: list[Symbol | FloatArg]) -> s.Task:
    names = Names([*RESERVED_NAMES, *(scalar.name for scalar in scalars)])
    clashing = (scalar for scalar in scalars if isinstance(scalar, Symbol) and scalar.name in RESERVED_NAMES)
    return substitute_all(task, {symbol: renamed(symbol, names.fresh(f"{symbol.name}_")) for symbol in clashing})


def _grid(loop: s.LoopStep, facts: Facts) -> tuple[tuple[s.LoopStep, ...], s.Steps]:
    """The nest of independent loops with rectangular bounds that starts at `loop`, and its body."""
    grid: list[s.LoopStep] = []
    prologue: list[s.Step] = []  # Scalar work between the loops, which each iteration can redo.
    body: s.Steps = (loop,)
    while body and isinstance(inner := body[-1], s.LoopStep):
        scalar_work = [*prologue, *body[:-1]]
        if not all(isinstance(step, s.ScalarStep) for step in scalar_work):
            break
        if symbols_in(inner.start, inner.stop, inner.step) & s.variables_set_in((*grid, *scalar_work)):
            break
        written = s.buffers_written_in(inner.body)
        if any(access.buffer in written for step in scalar_work for access in s.reads_of(step)):
            break
        if not written or not _is_independent(inner, facts):
            break
        grid.append(replace(inner, body=()))
        prologue, body, facts = scalar_work, inner.body, inner.facts_inside(facts)
    return tuple(grid), (*prologue, *body)


def _is_independent(loop: s.LoopStep, facts: Facts) -> bool:
    if loop.parallel and loop.carried:
        raise HazardError(
            "this loop is marked parallel=True, but iteration 1 needs a number that iteration 0 sets; "
            "compute it from the loop index, or drop parallel=True",
            loop.location,
        )
    if loop.parallel is False or loop.carried or any(isinstance(step, Print) for step in s.walk(loop.body)):
        return False
    if loop.parallel:
        return True
    accesses: defaultdict[str, list[tuple[s.Access, Facts]]] = defaultdict(list)
    written: set[str] = set()
    for step, known in s.walk_with_facts(loop.body, loop.facts_inside(facts)):
        written.update(access.buffer for access in s.writes_of(step))
        for access in s.accesses_of(step):
            accesses[access.buffer].append((access, known))
    return all(_each_has_its_own(loop, accesses[buffer]) for buffer in written - set(loop.private))


def _each_has_its_own(loop: s.LoopStep, accesses: list[tuple[s.Access, Facts]]) -> bool:
    """Whether some axis of a buffer is cut into equal slabs, with each iteration keeping to its own."""
    boxes = [(access.box, facts) for access, facts in accesses if access.box is not None]
    if len(boxes) < len(accesses) or len({box.shape for box, _ in boxes}) != 1:
        return False
    varying = s.variables_set_in(loop.body)
    for axis in range(len(boxes[0][0].shape)):
        for slab in dict.fromkeys(_without(box.starts[axis], varying) for box, _ in boxes):
            rate, rest = split_linear(slab, loop.index)
            if rate == 0 or loop.index in symbols_in(rate, rest):
                continue
            width = (-rate if bounds(rate)[1] <= 0 else rate) * loop.step
            if all(
                facts.at_most(slab, box.starts[axis])
                and facts.at_most(box.starts[axis] + box.spans[axis], slab + width)
                for box, facts in boxes
            ):
                return True
    return False


def _without(expr: Expr, symbols: set[Symbol]) -> Expr:
    return sum(coefficient * term for coefficient, term in terms_of(expr) if symbols.isdisjoint(symbols_in(term)))
