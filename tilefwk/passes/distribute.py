"""Decide what each launch runs. A loop of independent iterations becomes one task whose blocks share them out.

    for b in range(B):                        task grid (b, h):
      for h in range(H):              =>        stage; stage; for ...: stage
        stage; stage; for ...: stage

Any other loop stays on the host, and each stage in it spans all cores. Tasks that differ only in names are one task.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilefwk.errors import HazardError
from tilefwk.ir.common import FloatArg, Require
from tilefwk.ir.names import Names
from tilefwk.ir.tile import RESERVED_NAMES, Assign, Print
from tilefwk.passes import stages as s
from tilefwk.passes.rewriting import rename_buffers, renamed, scalars_of, substitute_all
from tilefwk.passes.skew import skew
from tilefwk.symbolic import Expr, Facts, Symbol, bounds, negate, split_linear, symbols_in, terms_of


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
        if isinstance(step, s.VectorStage | s.CubeStage | s.Prefetch):
            return self._call((), (step,), step)
        if isinstance(step, s.Branch):
            then = self.host(step.then, facts.assume(step.condition))
            return replace(step, then=then, otherwise=self.host(step.otherwise, facts.assume(negate(step.condition))))
        if not isinstance(step, s.Loop):
            return step
        grid, body = _grid(step, facts)
        # One trip would keep one block busy, where the stages on their own fill the chip.
        if grid and any(loop.parallel or bounds(loop.trips)[1] > 1 for loop in grid):
            return self._call(grid, body, step)
        return replace(step, body=self.host(step.body, step.facts_inside(facts)))

    def _call(self, grid: tuple[s.Loop, ...], body: s.Steps, origin: s.Step) -> s.Call:
        accesses = (access for step in s.walk(body) for access in s.accesses_of(step))
        buffers = tuple(dict.fromkeys(access.buffer for access in accesses))
        private = [name for name in buffers if grid and name in grid[0].private]
        sizes = tuple(self.schedule.temporaries[name] for name in private)
        every_scalar, local = scalars_of((grid, body, sizes)), s.variables_set_in((*grid, *body))
        scalars = tuple(scalar for scalar in every_scalar if scalar not in local)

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
            name = self.names.fresh(f"{self.schedule.signature.name}_{_kind(grid, body)}")
            task = s.Task(name, buffers, scalars, grid, body, tuple(map(s.Private, private, sizes)), origin.location)
            self.tasks[key] = skew(_without_reserved_names(task, every_scalar))
        return s.Call(self.tasks[key].name, buffers, scalars, origin.location)


def _kind(grid: tuple[s.Loop, ...], body: s.Steps) -> str:
    (first, *_) = body
    if grid or not isinstance(first, s.VectorStage):
        return "loop" if grid else "matmul" if isinstance(first, s.CubeStage) else "prefetch"
    return "reduce" if first.inner else "map"


def _without_reserved_names(task: s.Task, scalars: list[Symbol | FloatArg]) -> s.Task:
    names = Names([*RESERVED_NAMES, *(scalar.name for scalar in scalars)])
    clashing = (scalar for scalar in scalars if isinstance(scalar, Symbol) and scalar.name in RESERVED_NAMES)
    return substitute_all(task, {symbol: renamed(symbol, names.fresh(f"{symbol.name}_")) for symbol in clashing})


def _grid(loop: s.Loop, facts: Facts) -> tuple[tuple[s.Loop, ...], s.Steps]:
    """The nest of independent loops with rectangular bounds that starts at `loop`, and its body."""
    grid: list[s.Loop] = []
    prologue: list[s.Step] = []  # Scalar work between the loops, which each iteration can redo.
    body: s.Steps = (loop,)
    while body and isinstance(inner := body[-1], s.Loop):
        scalar_work = [*prologue, *body[:-1]]
        if not all(isinstance(step, s.Fetch | Assign | Require) for step in scalar_work):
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


def _is_independent(loop: s.Loop, facts: Facts) -> bool:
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


def _each_has_its_own(loop: s.Loop, accesses: list[tuple[s.Access, Facts]]) -> bool:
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
