"""Which loops have trips that can run in any order, and so on different cores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tilefwk.errors import HazardError
from tilefwk.ir import schedule as s
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.tile import Assign, Print
from tilefwk.ir.traversal import find
from tilefwk.symbolic import (
    Expr,
    Facts,
    Formula,
    Symbol,
    bounds,
    host_parts,
    product,
    split_linear,
    symbols_in,
    terms_of,
)
from tilefwk.target import Core, Target


def grid_of(loop: s.LoopStep, facts: Facts) -> tuple[tuple[s.LoopStep, ...], s.Steps]:
    """The loops that blocks would share out, without their bodies, and what each iteration runs. There may be none."""
    grid, body = _independent_nest(loop, facts)
    # One trip would keep one block busy, where the stages on their own fill the chip.
    is_spread = loop.independent or any(each.parallel or bounds(each.trips)[1] > 1 for each in grid)
    return (grid, body) if grid and is_spread and not needs_host(loop) else ((), (loop,))


def host_parts_in(tree: object) -> list[Formula]:
    return list(dict.fromkeys(part for expr in dict.fromkeys(find(tree, Formula)) for part in host_parts(expr)))


def needs_host(loop: s.LoopStep) -> bool:
    """Whether each trip launches another program, or needs new doubles, which the cores do not have."""
    if any(isinstance(step, s.Linked) for step in s.walk(loop.body)):
        return True
    return not s.variables_set_in((loop,)).isdisjoint(symbols_in(*host_parts_in(loop)))


def promise_of(grid: tuple[s.LoopStep, ...]) -> s.Steps:
    """What lets the simulator hold the author to `parallel=True`."""
    promised = [loop for loop in grid if loop.parallel]
    indices = tuple(loop.index for loop in grid)
    return (s.Promise(indices, promised[0].location),) if promised else ()


def _independent_nest(loop: s.LoopStep, facts: Facts) -> tuple[tuple[s.LoopStep, ...], s.Steps]:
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
        if not written or not is_independent(inner, facts):
            break
        grid.append(replace(inner, body=(), independent=True))
        prologue, body, facts = scalar_work, inner.body, inner.facts_inside(facts)
    return tuple(grid), (*prologue, *body)


def is_independent(loop: s.LoopStep, facts: Facts) -> bool:
    if loop.independent:
        return not loop.carried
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
    return all(_which_are_partitioned(loop, facts).values())


def with_trips_remarked(grid: tuple[s.LoopStep, ...]) -> tuple[s.LoopStep, ...]:
    """For the author's loops, whose trips may be too few for the cores. The compiler's own have remarks already."""
    outer, trips = grid[0], product(loop.trips for loop in grid)
    return replace(outer, remarks=outer.remarks or (Remark(Reason.FEW_TRIPS, outer.location, (trips,)),)), *grid[1:]


def with_dependence(loop: s.LoopStep, facts: Facts, partitioned: Mapping[str, bool] | None = None) -> s.LoopStep:
    """With a remark on what keeps the trips of a loop in order. The first pass to ask has the last word."""
    if loop.remarks or bounds(loop.trips)[1] <= 1:
        return loop
    reason, *values = _dependence(loop, facts, partitioned)
    return replace(loop, remarks=(Remark(reason, loop.location, tuple(values)),))


def _dependence(
    loop: s.LoopStep, facts: Facts, partitioned: Mapping[str, bool] | None
) -> tuple[Reason, *tuple[object, ...]]:
    steps = list(s.walk(loop.body))
    for step in steps:
        if isinstance(step, s.Linked | Print):
            return Reason.CALLS if isinstance(step, s.Linked) else Reason.PRINTS, step.location
    if loop.condition != 1:
        return (Reason.ENDS_EARLY,)
    if loop.carried:
        return Reason.CARRIES_NUMBER, "` and `".join(each.name for each in loop.carried)
    if loop.parallel is False:
        return (Reason.MARKED_SEQUENTIAL,)
    if loop.parallel or loop.independent:
        partitioned = {}
    elif partitioned is None:
        partitioned = _which_are_partitioned(loop, facts)
    if not (shared := {name for name, is_partitioned in partitioned.items() if not is_partitioned}):
        return (Reason.NEEDS_DOUBLES if needs_host(loop) else Reason.NOT_IN_GRID,)

    writes = {access: step.location for step in steps for access in s.writes_of(step) if access.buffer in shared}
    reads = {access: step.location for step in steps for access in s.reads_of(step) if access.buffer in shared}
    varying = s.variables_set_in((loop,))
    for written, where in writes.items():
        readers = {access: line for access, line in reads.items() if access.buffer == written.buffer}
        if readers and varying.isdisjoint(symbols_in(written.offset)):
            return Reason.CARRIES_TENSOR, where
        if others := [line for access, line in readers.items() if access.offset != written.offset]:
            return Reason.MAY_READ_EARLIER, where, others[0]
    return Reason.MAY_OVERLAP, next(iter(writes.values()))


def with_partitions(steps: s.Steps, facts: Facts) -> s.Steps:
    """With each loop knowing the buffers that need no ordering between its trips."""

    def marked(step: s.Step) -> s.Step:
        if not isinstance(step, s.LoopStep):
            return s.map_bodies_with_facts(step, facts, with_partitions)
        found = {} if step.carried else _which_are_partitioned(step, facts)
        names = tuple(name for name, is_partitioned in found.items() if is_partitioned or step.proved)
        step = step if step.independent else with_dependence(step, facts, found)
        return replace(step, body=with_partitions(step.body, step.facts_inside(facts)), partitioned=names)

    return tuple(map(marked, steps))


def _which_are_partitioned(loop: s.LoopStep, facts: Facts) -> dict[str, bool]:
    """For each buffer that the loop writes and that outlives a trip."""
    accesses: defaultdict[str, list[tuple[s.Access, Facts]]] = defaultdict(list)
    written: set[str] = set()
    for step, known in s.walk_with_facts(loop.body, loop.facts_inside(facts)):
        written.update(access.buffer for access in s.writes_of(step))
        for access in s.accesses_of(step):
            accesses[access.buffer].append((access, known))
    return {buffer: _each_has_its_own(loop, accesses[buffer]) for buffer in sorted(written - set(loop.private))}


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


def results_passed(body: s.Steps, target: Target) -> frozenset[str]:
    """The results of convolutions that only the vector stages after them use, in the flat body of a grid.

    Each trip has its own elements of those, so they can pass between pipeline stages and still outlive the loop.
    Queues, which replace the exchanges where there are flags for them, cannot pass them.
    """
    if target.arch.has_intra_flags or not all(isinstance(step, s.Stage | Assign) for step in body):
        return frozenset()
    return frozenset(
        step.out.buffer
        for at, step in enumerate(body)
        if isinstance(step, s.ConvolutionStage)
        and {stage.core for stage in s.stages_in(body[at + 1 :])} == {Core.VECTOR}
        and step.out.buffer not in s.buffers_written_in(body[at + 1 :])
        and step.out.buffer not in {*s.buffer_uses(body[:at]), *(access.buffer for access in step.reads)}
    )
