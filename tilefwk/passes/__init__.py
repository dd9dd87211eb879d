"""From a graph to a tile program. Each pass is a plain function, and `_PASSES` is their order.

Importing is most of a first compile, so code for one kind of stage or task is imported where the first one is met.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from tilefwk.errors import UnsupportedError
from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Apply, Graph, Invoke, Value, ops, walk
from tilefwk.ir.schedule import Schedule, Task
from tilefwk.ir.tile import Kernel, TileProgram
from tilefwk.ir.traversal import find
from tilefwk.passes.emit import in_registers
from tilefwk.passes.emit.host import tile
from tilefwk.passes.graph.inline import inline_calls
from tilefwk.passes.graph.simplify import simplify
from tilefwk.passes.memo import once_per_node
from tilefwk.passes.memory.slots import allocate_slots
from tilefwk.passes.memory.workspace import allocate_workspace
from tilefwk.passes.plan import plan_tasks
from tilefwk.passes.scalars import optimise_scalars
from tilefwk.passes.schedule.absorb import accumulate
from tilefwk.passes.schedule.bufferize import bufferize
from tilefwk.passes.schedule.distribute import distribute
from tilefwk.passes.schedule.fuse import fuse
from tilefwk.passes.schedule.halos import share_halos
from tilefwk.passes.select import select_instructions
from tilefwk.passes.split import candidates_of, split_stages
from tilefwk.passes.split.bypass import bypass_l2
from tilefwk.passes.sync import with_handoffs
from tilefwk.passes.sync.barriers import synchronise
from tilefwk.passes.sync.pipeline import pipeline
from tilefwk.target import Target

IR: TypeAlias = Graph | Schedule | TileProgram


def _each_task(schedule: Schedule, change: Callable[[Task, Target], Task]) -> Schedule:
    return replace(schedule, tasks=tuple(change(task, schedule.target) for task in schedule.tasks))


def _each_kernel(program: TileProgram, change: Callable[[Kernel, Target], Kernel]) -> TileProgram:
    kernels = (kernel if kernel.finished else change(kernel, program.target) for kernel in program.kernels)
    return replace(program, kernels=tuple(kernels))


def _inline(graph: Graph, target: Target) -> Graph:
    if any(isinstance(node, Apply) and isinstance(node.op, ops.Convolve) for node in walk(graph.body)):
        from tilefwk.passes.graph.pools import pool_early

        graph = pool_early(graph)
    graph = inline_calls(graph, target.arch)
    if not any(isinstance(node, Invoke) for node in walk(graph.body)):
        return graph
    from tilefwk.passes.graph.callees import tile_callees

    return tile_callees(graph, target, lambda callee: _after(callee, target, "tile"))


def _widen(graph: Graph, target: Target) -> Graph:
    types = [each.type for each in graph.signature.buffers] + [each.type for each in find(graph.body, Value)]
    if not any(each.dtype.is_storage for each in types):
        return graph
    from tilefwk.passes.graph.storage import without_storage_dtypes

    return without_storage_dtypes(graph, target.arch)


def _expand(graph: Graph, target: Target) -> Graph:
    if not any(isinstance(node, Apply) and isinstance(node.op, ops.Gather | ops.Scatter) for node in walk(graph.body)):
        return graph
    from tilefwk.passes.graph.expand import expand

    return expand(graph, target)


def _has(schedule: Schedule, kind: type) -> bool:
    return any(isinstance(step, kind) for step in s.walk(schedule.steps))


def _accumulate(schedule: Schedule, _: Target) -> Schedule:
    if not _has(schedule, s.CubeStage):
        return schedule
    if not (schedule := accumulate(schedule)).temporaries:
        return schedule
    from tilefwk.passes.schedule.products import join_products
    from tilefwk.passes.schedule.regroup import regroup_rows

    return join_products(regroup_rows(schedule))


def _split(schedule: Schedule, _: Target) -> Schedule:
    if not _has(schedule := split_stages(schedule), s.LoopStep):
        return schedule
    from tilefwk.passes.plan.rows import with_row_work_apart

    return with_row_work_apart(schedule)


def _unpack(schedule: Schedule, _: Target) -> Schedule:
    if not _has(schedule, s.UnpackStage):
        return schedule
    from tilefwk.passes.plan.unpack import unpack_on_load

    return unpack_on_load(schedule)


def _place(task: Task, target: Target) -> Task:
    if not task.grid:
        return task
    from tilefwk.passes.plan.places import place

    return place(task, target)


def _skew(task: Task, target: Target) -> Task:
    if not task.is_mixed:
        return task
    from tilefwk.passes.schedule.skew import skew

    return skew(task, target)


def _after(graph: Graph, target: Target, name: str) -> Any:
    return next(program for done, program in run_passes(graph, target) if done == name)


_PASSES: dict[str, Callable[[Any, Target], IR]] = {
    "inline": _inline,
    "widen": _widen,
    "simplify": lambda graph, _: simplify(graph),
    "expand": _expand,
    "bufferize": bufferize,
    "accumulate": _accumulate,
    "fuse": lambda schedule, _: fuse(schedule),
    "halo": lambda schedule, _: share_halos(schedule),
    "bypass": lambda schedule, _: bypass_l2(schedule),
    "split": _split,
    "unpack": _unpack,
    "distribute": lambda schedule, _: distribute(schedule),
    "place": lambda schedule, _: _each_task(schedule, _place),
    "skew": lambda schedule, _: _each_task(schedule, _skew),
    "select": lambda schedule, _: _each_task(schedule, select_instructions),
    "plan": lambda schedule, _: plan_tasks(schedule),
    "handoff": lambda schedule, _: _each_task(schedule, with_handoffs),
    "tile": lambda schedule, _: tile(schedule),
    "registers": lambda program, _: _each_kernel(program, in_registers),
    "pipeline": lambda program, _: _each_kernel(program, pipeline),
    "allocate": lambda program, _: allocate_workspace(_each_kernel(program, allocate_slots)),
    "synchronise": lambda program, _: _each_kernel(program, synchronise),
    "scalars": lambda program, _: optimise_scalars(program),
}
PASSES = tuple(_PASSES)


def run_passes(graph: Graph, target: Target) -> Iterator[tuple[str, IR]]:
    """The program after each pass."""
    program: IR = graph
    for name, run in _PASSES.items():
        program = run(program, target)
        if name == "tile":  # It knows buffers only as bytes, so it can have those that `widen` changed as they were.
            program = replace(program, signature=graph.signature)
        yield name, program


def lower(graph: Graph, target: Target) -> TileProgram:
    *_, (_, program) = run_passes(graph, target)
    assert isinstance(program, TileProgram)
    return program


@once_per_node
def finish(program: TileProgram, target: Target) -> TileProgram:
    """The passes after `tile`, for the kernels that have not been through them."""
    from tilefwk.passes.graph.callees import retargeted

    done: Any = retargeted(program, target)
    for name in PASSES[PASSES.index("tile") + 1 :]:
        done = _PASSES[name](done, target)
    assert isinstance(done, TileProgram)
    return done


def candidates(graph: Graph, target: Target) -> dict[str, list[str]]:
    """The work that the planner has a choice about, and the names that `Graph.choices` may give for it."""
    return candidates_of(_after(graph, target, "halo"))


def text_after(graph: Graph, target: Target, name: str) -> str:
    """The program after one pass. A schedule's text is for reading only."""
    from tilefwk.ir.schedule.listing import list_schedule

    if name not in PASSES:
        raise UnsupportedError(f"there is no pass {name!r}; the passes are {', '.join(PASSES)}")
    program = _after(graph, target, name)
    return list_schedule(program) if isinstance(program, Schedule) else str(program)
