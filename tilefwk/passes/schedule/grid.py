"""Turn a task's grid inside out, so that a block's share of it is a loop like any other.

    grid b in range(B)                  grid place in range(min(24, B))
    body                        =>      for item in range(place, B, min(24, B)):
                                            b = item;  body

Then its iterations can be pipelined, and what they all read can stay on chip.

Where iterations get longer along one axis, as causal attention's do, that would give the same blocks the longest of
every wave. So they are dealt there and back, from the longest down, and the last wave has only short ones:

    block       0  1  2  3
    wave 0      9  8  7  6
    wave 1      2  3  4  5
    wave 2      1  0
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.tile import Assign
from tilefwk.names import Names
from tilefwk.symbolic import Expr, Symbol, all_of, bounds, equal, less, maximum, minimum, product, select, trend
from tilefwk.target import Target


def with_own_loop(task: s.Task, target: Target) -> s.Task:
    """If no block can have more than one iteration, this is `task` itself."""
    if not _has_waves(task, target):
        return task
    where, names = task.location, Names(task.names)
    block, flat = Symbol(names.fresh("place"), 0), _flattened(task, target, names)
    blocks = minimum(task.most_blocks(target), flat.stop)
    own = replace(flat, start=block, step=maximum(1, blocks))
    return replace(task, grid=(s.LoopStep(block, 0, blocks, 1, (), location=where, independent=True),), body=(own,))


def with_even_shares(task: s.Task, target: Target) -> s.Task:
    """For a task that keeps its grid."""
    if not (_has_waves(task, target) and _growth(task)):
        return task
    flat = _flattened(task, target, Names(task.names))
    return replace(task, grid=(replace(flat, body=()),), body=flat.body)


def _has_waves(task: s.Task, target: Target) -> bool:
    return bounds(product(loop.trips for loop in task.grid))[1] > task.most_blocks(target)


def _flattened(task: s.Task, target: Target, names: Names) -> s.LoopStep:
    """The grid as one loop, in the order that blocks take its iterations."""
    counts, where = [loop.trips for loop in task.grid], task.location
    flat, total = Symbol(names.fresh("item"), 0), product(counts)
    if growth := _growth(task):
        turn, blocks = Symbol(names.fresh("turn"), 0, bounds(total)[1] - 1), task.most_blocks(target)
        indices = [Assign(turn, _there_and_back(flat, total, blocks), where)]
        trips = _downhill_last(turn, counts, blocks, *growth)
    else:
        indices, trips = [], unflatten(flat, counts)
    indices += (Assign(loop.index, loop.start + n * loop.step, where) for loop, n in zip(task.grid, trips, strict=True))
    body: s.Steps = (*indices, s.BranchStep(1, task.body, (), where, all_of(*(loop.in_range for loop in task.grid))))
    private = tuple(entry.name for entry in task.private)
    return s.LoopStep(flat, 0, total, 1, body, (), private, location=where, independent=True)


def _growth(task: s.Task) -> tuple[int, bool] | None:
    """The axis of the grid along which a sequential loop of matmuls gets more trips or fewer, and whether more."""
    for step in s.walk(task.body):
        if isinstance(step, s.LoopStep) and not step.independent and _multiplies(step):
            for axis, loop in enumerate(task.grid):
                if slope := trend(step.trips, loop.index, task.facts):
                    return axis, slope > 0
    return None


def _multiplies(loop: s.LoopStep) -> bool:
    return any(isinstance(stage, s.CubeStage) for stage in s.stages_in(loop.body))


def _there_and_back(flat: Expr, total: Expr, blocks: int) -> Expr:
    """With every other wave in reverse. They are counted from the end, since the last may not be full."""
    wave = flat // blocks
    return wave * blocks + _reversed_if(total // blocks - wave, flat % blocks, blocks)


def _downhill_last(turn: Expr, counts: list[Expr], blocks: int, axis: int, rises: bool) -> list[Expr]:
    """The trip of each loop. Laps of `axis` go up and down by turns, so that neighbours are alike at their ends too.

    Laps that fit in a wave all go down: reversing both them and the waves would cancel out.
    """
    trips, lap = unflatten(turn, counts), product(counts[axis:])
    laps_left = select(less(blocks, lap), product(counts[:axis]) - 1 - turn // lap, 0)
    trips[axis] = _reversed_if(laps_left + rises, trips[axis], counts[axis])
    return trips


def _reversed_if(odd: Expr, index: Expr, count: Expr) -> Expr:
    return select(equal(odd % 2, 0), index, count - 1 - index)
