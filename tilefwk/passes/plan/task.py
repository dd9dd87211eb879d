"""Plan all the stages of one task, with tiles as large as fit on chip together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilefwk.errors import CapacityError
from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.plans import MovePlan, Plan, PrefetchPlan, VectorPlan
from tilefwk.ir.traversal import rewrite
from tilefwk.passes.emit import in_registers
from tilefwk.passes.emit.kernel import emit_kernel
from tilefwk.passes.memory.slots import Overflow, allocate_slots
from tilefwk.passes.plan.budget import Budget
from tilefwk.passes.plan.cube import kept_bytes, plan_cube
from tilefwk.passes.plan.residency import with_residents
from tilefwk.passes.plan.vector import MODEST_TILE, needs_patches, plan_vector
from tilefwk.passes.sync import with_handoffs
from tilefwk.passes.sync.pipeline import DEFAULT_COPIES, pipeline
from tilefwk.symbolic import Facts, all_of, bounds, less, minimum, product
from tilefwk.target import KIB, Space, Target

_PREFETCH_CHUNK = 32 * KIB
_SMALLEST_BUDGET = 256
_SHORT_ROW = 4096


def _plan_stage(stage: s.Step, facts: Facts, budget: Budget) -> Plan[Any]:
    match stage:
        case s.CubeStage():
            return plan_cube(stage, facts, budget)
        case s.CubeMove():
            return MovePlan(stage)
        case s.VectorStage() if needs_patches(stage):
            from tilefwk.passes.plan.windows.stencil import plan_stencil

            return plan_stencil(stage, facts, budget)
        case s.VectorStage():
            return plan_vector(stage, facts, budget)
        case s.ConvolutionStage():
            from tilefwk.passes.plan.windows.convolution import plan_convolution

            return plan_convolution(stage, budget)
        case s.SortStage() | s.ScanStage():
            from tilefwk.passes.plan.ordering import plan_scan, plan_sort

            return plan_sort(stage, budget) if isinstance(stage, s.SortStage) else plan_scan(stage, budget)
    assert isinstance(stage, s.Prefetch)
    return PrefetchPlan(stage, _PREFETCH_CHUNK)


def plan_task(task: s.Task, target: Target, *, long_rows: bool = False) -> s.Task:
    if task.grid:
        task = replace(task, body=_with_empty_rows_apart(task.body, task.facts))
    if task.is_mixed and "insert" in target.arch.instructions:
        from tilefwk.passes.plan.places.inserting import with_operands_inserted

        task = with_operands_inserted(task, target)
    try:
        return fit(task, target, copies_asked(task), long_rows=long_rows)
    except Overflow as overflow:
        raise _explain(task, target, overflow) from None


def _with_empty_rows_apart(steps: s.Steps, facts: Facts) -> s.Steps:
    """Only a stage that streams can reduce nothing. With a branch of its own for that, short rows take one pass."""

    def change(step: s.Step) -> s.Step:
        if not isinstance(step, s.VectorStage) or not any(access.constant_axes for access in step.writes):
            return s.map_bodies_with_facts(step, facts, _with_empty_rows_apart)
        reduced = [step.extents[axis] for axis in step.inner]
        doubts = [less(0, extent) for extent in reduced if not facts.proves(less(0, extent))]
        is_short = 0 < bounds(product(reduced))[1] <= _SHORT_ROW
        return s.BranchStep(all_of(*doubts), (step,), (step,), step.location) if doubts and is_short else step

    return tuple(map(change, steps))


def copies_asked(task: s.Task) -> int:
    return next((stage.tiling.buffers for stage in s.stages_in(task.body) if stage.tiling.buffers), DEFAULT_COPIES)


def fit(task: s.Task, target: Target, copies: int, *, one_pass: bool = False, long_rows: bool = False) -> s.Task:
    """Shrink the tiles until they can be allocated. With `one_pass`, give up rather than stream."""
    stages = [pair for pair in s.walk_with_facts(task.body, task.facts) if isinstance(pair[0], s.Stage)]
    capacity = target.memory(Space.UB).size
    products = [stage for stage, _ in stages if isinstance(stage, s.CubeStage)]
    matmuls, placed = len(products), frozenset(place.name for place in task.places)
    kept = max((kept_bytes(stage, stage.tiles, target) for stage in products if stage.tiles), default=0)
    l1_bytes = target.memory(Space.L1).size - int(kept) - s.bytes_placed(task.places, Space.L1)
    overflow, tried = Overflow(Space.UB, capacity + 1, capacity), None
    rooms = [capacity * 3 // 4] * (task.is_mixed and target.room_for_products > 0) + [capacity // 2]
    all_in_gm = _reduces_between_matmuls(task, target)
    for room in (*rooms, 0) if task.private and not all_in_gm else (0,):  # For the temporaries that stay in UB.
        ub_bytes, favours = capacity - room // 4, False
        while ub_bytes >= _SMALLEST_BUDGET:
            budget = Budget(
                target, bool(task.grid), task.is_mixed, matmuls, copies, ub_bytes, l1_bytes, placed, long_rows, favours
            )
            plans = [_plan_stage(stage, facts, replace(budget, has_residents=not all_in_gm)) for stage, facts in stages]
            if one_pass and any(isinstance(plan, VectorPlan) and plan.streams for plan in plans):
                break
            private = with_residents(task, plans, room, target.arch)
            if (plans, private) == tried:
                ub_bytes = ub_bytes * 7 // 8
                continue
            tried, planned = (plans, private), _planned(task, target, plans, private, copies)
            try:
                _lower_on_trial(planned, target)
            except Overflow as error:
                if (overflow := error).space is not Space.UB:
                    raise
                if not favours and _has_tiles_to_spare(plans, task):
                    favours = True
                    continue
                fixed = sum(entry.ub_bytes * entry.copies for entry in private)
                ub_bytes = int(ub_bytes * min(0.97, max(0.25, (capacity - fixed) / (error.needed - fixed))))
            else:
                return planned
    raise overflow


def _reduces_between_matmuls(task: s.Task, target: Target) -> bool:
    """Whether it has a reduction, and only temporaries that the cube uses in GM. Its tiles can then take all of UB."""
    stages = list(s.stages_in(task.body))
    on_cube = s.buffer_uses(tuple(stage for stage in stages if isinstance(stage, s.CubeStage)))
    reduces = any(isinstance(stage, s.VectorStage) and stage.inner for stage in stages)
    is_direct = target.room_for_products > 0
    return task.is_mixed and reduces and not is_direct and all(entry.name in on_cube for entry in task.private)


def _has_tiles_to_spare(plans: list[Plan[Any]], task: s.Task) -> bool:
    """Whether elementwise stages share a block with a reduction. That pays far more for a tile, so it shrinks last."""
    vectors = [plan for plan in plans if isinstance(plan, VectorPlan)]
    is_large = any(not plan.stage.inner and plan.rows * plan.cols > MODEST_TILE for plan in vectors)
    return bool(task.grid) and is_large and any(plan.stage.inner for plan in vectors)


def _lower_on_trial(task: s.Task, target: Target) -> None:
    """The passes from here to `allocate`. While this matches their list, the trial that succeeds is not run again."""
    kernel = in_registers(emit_kernel(with_handoffs(task, target), target), target)
    allocate_slots(pipeline(kernel, target), target)


def _planned(
    task: s.Task, target: Target, plans: list[Plan[Any]], private: tuple[s.Private, ...], copies: int
) -> s.Task:
    remaining = iter(plans)
    body = s.map_steps(task.body, lambda step: next(remaining) if isinstance(step, s.Stage) else step)
    work = product(loop.trips for loop in task.grid) if task.grid else sum(plan.blocks for plan in plans)
    return replace(task, body=body, private=private, blocks=minimum(task.most_blocks(target), work), ring_copies=copies)


def _explain(task: s.Task, target: Target, overflow: Overflow) -> CapacityError:
    """Only the author's own tile sizes can be too large. Find smaller ones to suggest."""
    kind = "vec" if overflow.space is Space.UB else "cube"
    stage = next((stage for stage in s.stages_in(task.body) if getattr(stage.tiling, kind)), None)
    if stage is None:
        return CapacityError(f"{overflow.message}; split the expression, or lower buffers=", task.location)
    asked = getattr(stage.tiling, kind)
    remedy = "leave the tiles to the compiler"
    for sizes in _halvings(asked):
        try:
            fit(_resized(task, kind, sizes), target, copies_asked(task))
        except Overflow as error:
            if (error.space is Space.UB) == (kind == "vec"):
                continue
        remedy = f"{kind}={sizes} fits, or {remedy}"
        break
    return CapacityError(
        f"tiling({kind}={asked}) needs {overflow.needed} bytes of {overflow.space}, which has "
        f"{overflow.available}; {remedy}",
        stage.location,
    )


def _resized(task: s.Task, kind: str, sizes: tuple[int, ...]) -> s.Task:
    return rewrite(task, Tiling, lambda hint: replace(hint, **{kind: sizes}) if getattr(hint, kind) else hint)


def _halvings(sizes: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    while max(sizes) > 1:
        largest = sizes.index(max(sizes))
        sizes = tuple(size // 2 if axis == largest else size for axis, size in enumerate(sizes))
        yield sizes
