"""Turn a task into a kernel whose tiles fit on chip."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilefwk.errors import CapacityError
from tilefwk.frozen import frozen
from tilefwk.ir.common import Require
from tilefwk.ir.graph import Tiling
from tilefwk.ir.names import Names
from tilefwk.ir.tile import BLOCK, BLOCKS, RESERVED_NAMES, SUBBLOCK, Assign, For, Iteration, Kernel, Read
from tilefwk.passes import stages as s
from tilefwk.passes.allocate import Overflow, allocate_slots
from tilefwk.passes.handoff import Handoffs, plan_handoffs
from tilefwk.passes.pipeline import DEFAULT_COPIES, pipeline
from tilefwk.passes.rewriting import rewrite, scalars_of
from tilefwk.passes.tile.builder import Builder, Workers
from tilefwk.passes.tile.cube import CubePlan, emit_cube, plan_cube
from tilefwk.passes.tile.residency import OnChip, residents
from tilefwk.passes.tile.shapes import Orientation, VectorPlan, bytes_per_element, orient, plan_vector
from tilefwk.passes.tile.vector import emit_vector, tile_total
from tilefwk.symbolic import Expr, Facts, ceil_div, minimum, product
from tilefwk.target import BLOCK_BYTES, KIB, VECTORS_PER_CUBE, Core, Space, Target

_PREFETCH_CHUNK = 32 * KIB
_SMALLEST_BUDGET = 256


@frozen
class Tiled:
    kernel: Kernel
    blocks: Expr
    copies: int  # What its tiles were sized for.
    cubes: tuple[CubePlan, ...]


def cores_of(task: s.Task) -> list[Core]:
    steps = list(s.walk(task.body))
    if not any(isinstance(step, s.CubeStage) for step in steps):
        return [Core.VECTOR]
    written = s.buffers_written_in(task.body)
    # A cube's scalar unit can only learn of its own stores by way of the vector cores.
    relays = any(isinstance(step, s.Fetch) and step.access.buffer in written for step in steps)
    return [Core.CUBE, Core.VECTOR] if relays or any(isinstance(step, s.VectorStage) for step in steps) else [Core.CUBE]


def most_blocks(task: s.Task, target: Target) -> int:
    return target.cube_cores if Core.CUBE in cores_of(task) else target.vector_cores


class Tiler:
    def __init__(self, task: s.Task, target: Target, narrow: bool = False) -> None:
        self.task, self.target, self.narrow = task, target, narrow
        self.cores = cores_of(task)
        self.is_mixed = len(self.cores) > 1
        facts = Facts()
        for loop in task.grid:
            facts = loop.facts_inside(facts)
        self.stages = [
            (step, known) for step, known in s.walk_with_facts(task.body, facts) if isinstance(step, s.Stage)
        ]
        self.axes = {
            id(step): orient(step, bool(task.grid)) for step, _ in self.stages if isinstance(step, s.VectorStage)
        }
        self.copies = next((step.tiling.buffers for step, _ in self.stages if step.tiling.buffers), DEFAULT_COPIES)
        self.taken = [*RESERVED_NAMES, *task.buffers, *(scalar.name for scalar in scalars_of(task))]

    def tile(self) -> Tiled:
        try:
            return self.fit(self.copies)
        except Overflow as overflow:
            raise self._explain(overflow) from None

    def fit(self, copies: int, one_pass: bool = False) -> Tiled:
        """Shrink the tiles until they can be allocated. With `one_pass`, give up rather than stream."""
        capacity = self.target.memory(Space.UB).size
        overflow, tried = Overflow(Space.UB, capacity + 1, capacity), None
        for room in (capacity // 2, 0) if self.task.private else (0,):
            budget = capacity - room // 4
            while budget >= _SMALLEST_BUDGET:
                plans = self._vector_plans(budget, copies)
                if one_pass and any(plan.streams for plan in plans.values()):
                    break
                on_chip = residents(self.task, plans, self.is_mixed, room)
                if (shapes := ([(plan.rows, plan.cols) for plan in plans.values()], on_chip)) == tried:
                    budget = budget * 7 // 8
                    continue
                tried, tiled = shapes, self._emit(plans, on_chip, copies)
                try:
                    allocate_slots(pipeline(tiled.kernel, self.target, copies), self.target)
                except Overflow as error:
                    if (overflow := error).space is not Space.UB:
                        raise
                    fixed = sum(on_chip.get(entry.name, 0) * entry.copies for entry in self.task.private)
                    budget = int(budget * min(0.97, max(0.25, (capacity - fixed) / (error.needed - fixed))))
                else:
                    return tiled
        raise overflow

    def _vector_plans(self, budget: int, copies: int) -> dict[int, VectorPlan]:
        def plan(axes: Orientation, facts: Facts) -> VectorPlan:
            elements = max(BLOCK_BYTES, budget // bytes_per_element(axes, copies))
            return plan_vector(axes, elements, facts, bool(self.task.grid), self.is_mixed)

        return {id(step): plan(self.axes[id(step)], facts) for step, facts in self.stages if id(step) in self.axes}

    def _emit(self, plans: dict[int, VectorPlan], on_chip: dict[str, int], copies: int) -> Tiled:
        most = most_blocks(self.task, self.target)
        cubes = {
            id(step): plan_cube(step, facts, self.target, copies, 1 if self.task.grid else most, self.narrow)
            for step, facts in self.stages
            if isinstance(step, s.CubeStage)
        }
        builder = Builder(Names(self.taken), self.task.private)
        slots = {
            name: (builder.slot(f"{name}_kept", Space.UB, size * builder.private[name].copies, pinned=True), size)
            for name, size in on_chip.items()
        }
        handoffs = plan_handoffs(self.task, self.cores, on_chip) if self.task.grid else {}
        parts = {}
        for core in self.cores:
            _Part(builder, self.task, core, self.is_mixed, most, plans, cubes, slots, handoffs).emit()
            parts[core] = builder.take()

        (first, *_), task = self.task.body, self.task
        if task.grid:
            work = product(loop.trips for loop in task.grid)
        elif isinstance(first, s.Prefetch):
            work = ceil_div(first.size, _PREFETCH_CHUNK)
        else:
            work = tile_total(plans[id(first)], most) if plans else product(cubes[id(first)].counts)
        buffers = tuple(name for name in task.buffers if name in builder.buffers)
        cube, vector = parts.get(Core.CUBE), parts.get(Core.VECTOR)
        kernel = Kernel(task.name, buffers, task.scalars, tuple(builder.slots), cube, vector, task.location)
        return Tiled(kernel, minimum(most, work), copies, tuple(cubes.values()))

    def _explain(self, overflow: Overflow) -> CapacityError:
        """Only the author's own tile sizes can be too large. Find smaller ones to suggest."""
        kind = "vec" if overflow.space is Space.UB else "cube"
        stage = next((step for step, _ in self.stages if getattr(step.tiling, kind)), None)
        if stage is None:
            return CapacityError(f"{overflow.message}; split the expression, or lower buffers=", self.task.location)
        asked = getattr(stage.tiling, kind)
        remedy = "leave the tiles to the compiler"
        for sizes in _halvings(asked):
            smaller = rewrite(self.task, Tiling, lambda hint, sizes=sizes: _resized(hint, kind, sizes))  # type: ignore[misc]
            try:
                Tiler(smaller, self.target).fit(self.copies)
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


def _resized(hint: Tiling, kind: str, sizes: tuple[int, ...]) -> Tiling:
    return replace(hint, **{kind: sizes}) if getattr(hint, kind) else hint  # type: ignore[arg-type]


def _halvings(sizes: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    while max(sizes) > 1:
        largest = sizes.index(max(sizes))
        sizes = tuple(size // 2 if axis == largest else size for axis, size in enumerate(sizes))
        yield sizes


@frozen
class _Part:
    """One kind of core's view of a task: all the control flow, and its own stages."""

    builder: Builder
    task: s.Task
    core: Core
    is_mixed: bool
    most_blocks: int
    vectors: dict[int, VectorPlan]
    cubes: dict[int, CubePlan]
    on_chip: OnChip
    handoffs: Handoffs

    @property
    def written(self) -> list[str]:
        return list(dict.fromkeys(access.buffer for step in s.walk(self.task.body) for access in s.writes_of(step)))

    def emit(self) -> None:
        builder, grid = self.builder, self.task.grid
        builder.location = self.task.location
        if not grid:
            self._steps(self.task.body, Workers(BLOCK, BLOCKS))
            return
        counts = [builder.let("trips", loop.trips) for loop in grid]
        with builder.loop("iteration", BLOCK, product(counts), BLOCKS) as flat:
            for loop, trip in zip(grid, builder.unflatten(flat, counts), strict=True):
                builder.add(Assign(loop.index, loop.start + trip * loop.step, loop.location))
            if promised := [loop for loop in grid if loop.parallel]:
                shared = tuple(name for name in self.written if name not in builder.private)
                builder.add(Iteration(tuple(loop.index for loop in grid), shared, promised[0].location))
            halves = self.is_mixed and self.core is Core.VECTOR
            self._steps(self.task.body, Workers(SUBBLOCK, VECTORS_PER_CUBE) if halves else Workers())

    def _steps(self, steps: s.Steps, workers: Workers) -> None:
        builder = self.builder
        for step in steps:
            syncs = self.handoffs.get(id(step), ())
            builder.add(*(replace(sync, location=step.location) for core, sync in syncs if core is self.core))
            if isinstance(step, s.VectorStage) and self.core is Core.VECTOR:
                cores = 1 if self.task.grid else self.most_blocks
                emit_vector(builder, self.vectors[id(step)], workers, cores, self.on_chip)
            elif isinstance(step, s.CubeStage) and self.core is Core.CUBE:
                emit_cube(builder, self.cubes[id(step)], workers)
            elif isinstance(step, s.Prefetch):
                self._prefetch(step)
            elif isinstance(step, s.Fetch):
                access = step.access
                refresh = access.buffer in self.written
                builder.add(
                    Read(step.variable, access.buffer, access.dtype, builder.offset(access, 0), refresh, step.location)
                )
            elif isinstance(step, Assign | Require):
                builder.add(step)
            elif isinstance(step, s.Loop):
                with builder.block() as body:
                    self._steps(step.body, workers)
                if body:
                    builder.add(
                        For(step.index, step.start, step.stop, step.step, tuple(body), step.unroll, step.location)
                    )
            elif isinstance(step, s.Branch):
                with builder.block() as then:
                    self._steps(step.then, workers)
                with builder.block() as otherwise:
                    self._steps(step.otherwise, workers)
                builder.location = step.location
                builder.choose(step.condition, then, otherwise)

    def _prefetch(self, step: s.Prefetch) -> None:
        builder, chunk = self.builder, _PREFETCH_CHUNK
        with builder.loop("byte", BLOCK * chunk, step.size, BLOCKS * chunk, chunk) as start:
            valid = 1, builder.span("byte", start, step.size, chunk).length
            sink = builder.tile("discarded", Space.UB, step.access.dtype, (1, chunk), valid)
            builder.emit("prefetch", sink, builder.window(step.access, start, valid, valid[1]))
