"""Turn a planned task into a kernel. Each kind of core gets all the control flow, and its own stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Require
from tilefwk.ir.schedule.plans import CubePlan, Plan, VectorPlan
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.tile import BLOCK, BLOCKS, RESERVED_NAMES, SUBBLOCK, Assign, Body, For, Iteration, Kernel, Read
from tilefwk.names import Names
from tilefwk.passes.emit.builder import Builder, Workers
from tilefwk.passes.memo import once_per_node
from tilefwk.symbolic import Expr, Facts, Symbol, product
from tilefwk.target import VECTORS_PER_CUBE, Core, Target


def _emitter_of(plan: Plan[Any]) -> Callable[[Builder, Any, Workers], None]:
    match plan.stage:
        case s.VectorStage() if isinstance(plan, VectorPlan):
            from tilefwk.passes.emit.vector import emit_vector

            return emit_vector
        case s.VectorStage():
            from tilefwk.passes.emit.windows.stencil import emit_stencil

            return emit_stencil
        case s.CubeStage() | s.CubeMove():
            from tilefwk.passes.emit.cube import emit_cube, emit_move

            return emit_cube if isinstance(plan, CubePlan) else emit_move
        case s.ConvolutionStage():
            from tilefwk.passes.emit.windows.convolution import emit_convolution

            return emit_convolution
        case s.SortStage() | s.ScanStage():
            from tilefwk.passes.emit.ordering.scan import emit_scan
            from tilefwk.passes.emit.ordering.sort import emit_sort

            return emit_sort if isinstance(plan.stage, s.SortStage) else emit_scan
    from tilefwk.passes.emit.prefetch import emit_prefetch

    return emit_prefetch


@once_per_node
def emit_kernel(task: s.Task, target: Target) -> Kernel:
    builder = Builder(target.arch, Names([*RESERVED_NAMES, *task.names]), task.private, task.places)
    builder.written = s.buffers_written_in(task.body)
    builder.scalars = [each for each in task.scalars if isinstance(each, Symbol)]
    parts = {core: _Part(builder, task, core, _workers(task, core, target)).emit() for core in task.cores}
    buffers = tuple(name for name in task.buffers if name in builder.buffers)
    cube, vector = parts.get(Core.CUBE), parts.get(Core.VECTOR)
    return Kernel(task.name, buffers, task.scalars, tuple(builder.slots), cube, vector, task.location, task.ring_copies)


def _workers(task: s.Task, core: Core, target: Target) -> Workers:
    if not task.grid:
        return Workers(BLOCK, BLOCKS, task.most_blocks(target))
    return Workers(SUBBLOCK, VECTORS_PER_CUBE) if task.is_mixed and core is Core.VECTOR else Workers()


class _Part:
    def __init__(self, builder: Builder, task: s.Task, core: Core, workers: Workers) -> None:
        self.builder, self.task, self.core, self.workers = builder, task, core, workers
        self.written = dict.fromkeys(access.buffer for step in s.walk(task.body) for access in s.writes_of(step))

    def emit(self) -> Body:
        builder, task = self.builder, self.task
        builder.location = task.location
        if not task.grid:
            return self._side_by_side()
        counts = [builder.let("trips", loop.trips) for loop in task.grid]
        with builder.loop("iteration", BLOCK, product(counts), BLOCKS) as flat:
            for loop, trip in zip(task.grid, unflatten(flat, counts), strict=True):
                builder.add(Assign(loop.index, loop.start + trip * loop.step, loop.location))
            builder.add(*self._block(task.body, task.facts))
        return builder.take()

    def _side_by_side(self) -> Body:
        """Each stage's first tile goes to the block after the one that had the last tile of the stage before."""
        dealt: Expr = 0
        for stage in self.task.body:
            assert isinstance(stage, Plan)
            if dealt != 0:
                index = self.builder.let("place", (BLOCK + BLOCKS - dealt % BLOCKS) % BLOCKS)
                self.workers = replace(self.workers, index=index)
            self._step(stage, self.task.facts)
            dealt += stage.tile_total
        return self.builder.take()

    def _block(self, steps: s.Steps, facts: Facts) -> Body:
        with self.builder.block() as statements:
            for step in steps:
                self._step(step, facts)
        return tuple(statements)

    def _step(self, step: s.Step, facts: Facts) -> None:
        builder = self.builder
        match step:
            case Plan() if step.core is self.core:
                builder.facts = facts
                _emitter_of(step)(builder, step, self.workers)
            case CubePlan() if step.tiles.prefetched:
                from tilefwk.passes.emit.prefetch import emit_operand_prefetch

                emit_operand_prefetch(builder, step, self.workers)
            case s.CoreSync() if step.core is self.core:
                builder.add(replace(step.sync, location=step.location))
            case s.Fetch(variable, access):
                offset, refresh = builder.offset(access, 0), access.buffer in self.written
                builder.add(Read(variable, access.buffer, access.dtype, offset, refresh, step.location, step.if_finite))
            case s.Promise():
                shared = tuple(name for name in self.written if name not in builder.private.keys() | builder.places)
                builder.add(Iteration(step.indices, shared, step.location))
            case Assign() | Require():
                builder.add(step)
            case s.LoopStep():
                if body := self._block(step.body, step.facts_inside(facts)):
                    trips = step.index, step.start, step.stop, step.step
                    builder.add(For(*trips, body, step.unroll, step.location, step.condition))
            case s.BranchStep():
                then, otherwise = map(self._block, (step.then, step.otherwise), step.facts_inside(facts))
                builder.location = step.location
                builder.choose(step.condition, then, otherwise)
