"""Add up in L0C the products that a vector stage would only add.

cube:   t = a @ b
cube:   u = c @ d                               =>      cube:   t = a @ b + c @ d, as float16
vector: y = f(cast(t + u) to float16)                   vector: y = f(t)
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import bfloat16, float16, float32
from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Tiling, ops
from tilefwk.passes.schedule.independence import grid_of
from tilefwk.symbolic import Facts, bounds, product

_NARROWINGS = ops.Cast(float16), ops.Cast(bfloat16)


def join_products(schedule: s.Schedule) -> s.Schedule:
    passed = s.passed_once(schedule)

    def block(steps: s.Steps, loops: tuple[s.LoopStep, ...]) -> s.Steps:
        done: list[s.Step] = []
        for step in steps:
            within = (*loops, step) if isinstance(step, s.LoopStep) else loops
            step = s.map_bodies(step, lambda body: block(body, within))  # noqa: B023
            while isinstance(step, s.VectorStage) and (simpler := _joined(done, step, passed, loops)):
                step = simpler
            done.append(step)
        return tuple(done)

    return replace(schedule, steps=block(schedule.steps, ()))


def _joined(
    earlier: list[s.Step], stage: s.VectorStage, passed: set[str], loops: tuple[s.LoopStep, ...]
) -> s.VectorStage | None:
    """The stage without one addition of two products, if it has any. Those become one among the `earlier` steps."""
    if len(passed.intersection(access.buffer for access in stage.loads)) < 2:
        return None
    made = {step.out.buffer: at for at, step in enumerate(earlier) if isinstance(step, s.CubeStage)}
    for position, term in enumerate(stage.terms):
        if not isinstance(term, s.Compute) or term.op != ops.Map("add"):
            continue
        loads = [load.access for arg in term.args if isinstance(load := stage.terms[arg], s.Load)]
        places = sorted({made[each.buffer] for each in loads if each.buffer in passed and each.buffer in made})
        if len(places) < 2 or loads[0] != replace(loads[1], buffer=loads[0].buffer):
            continue
        first, *between, second = earlier[places[0] : places[1] + 1]
        assert isinstance(first, s.CubeStage) and isinstance(second, s.CubeStage)
        # Padding would be added once instead of twice, and another dtype sees only the bits of a sum.
        if loads[0].is_padded or loads[0].dtype is not first.out.dtype or _readers(stage, *term.args) != [position]:
            continue
        if not s.inputs_outlast(first, (*between, second)) or not (total := _sum_of(first, second)):
            continue
        is_small = bounds(product(total.result_extents))[0] < s.LARGE_RESULT
        if is_small and not any(grid_of(each, Facts())[0] for each in loops):
            continue
        match _readers(stage, position):
            case [int(at)] if isinstance(cast := stage.terms[at], s.Compute) and cast.op in _NARROWINGS:
                position = at if term.dtype is float32 else position
        dtype = stage.terms[position].dtype
        earlier[places[1]] = replace(total, out=replace(total.out, dtype=dtype))
        del earlier[places[0]]
        load = s.Load(replace(loads[0], buffer=total.out.buffer, dtype=dtype))
        return replace(stage, terms=(*stage.terms[:position], load, *stage.terms[position + 1 :])).pruned()
    return None


def _readers(stage: s.VectorStage, *positions: int) -> list[int | None]:
    """The terms that read any of these, and None for each store that does."""
    terms = (at for at, term in enumerate(stage.terms) if not set(positions).isdisjoint(s.args_of(term)))
    return [*terms, *(None for store in stage.stores if store.term in positions)]


def _sum_of(first: s.CubeStage, second: s.CubeStage) -> s.SumOfProducts | None:
    """The deepest product leads, since tiles are planned for it."""
    both = first, second
    if not all(each.gives_sums and not each.summed and each.tiling == Tiling() and each.out.is_plain for each in both):
        return None
    if first.result_extents != second.result_extents or first.out != replace(second.out, buffer=first.out.buffer):
        return None
    parts = [*first.products, *second.products]
    biases = [each.bias for each in parts if each.bias]
    if first.scales or second.scales or len(biases) > 1 or first.a.access.dtype is not second.a.access.dtype:
        return None
    lead, *others = sorted(parts, key=lambda each: bounds(each.k)[1], reverse=True)
    operands = lead.k, lead.a, lead.b, biases[0] if biases else None
    factors = tuple(s.Factors(each.a, each.b, each.k) for each in others)
    return s.SumOfProducts(lead.batch, lead.m, lead.n, *operands, second.out, location=second.location, others=factors)
