"""Turn a task's grid inside out, so that a block's share of it is a loop like any other.

    grid b in range(B)                  grid place in range(min(24, B))
    body                        =>      for item in range(place, B, min(24, B)):
                                            b = item;  body

Then its iterations can be pipelined, and what they all read can stay on chip.
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.tile import Assign
from tilefwk.names import Names
from tilefwk.symbolic import Symbol, all_of, bounds, maximum, minimum, product
from tilefwk.target import Target


def with_own_loop(task: s.Task, target: Target) -> s.Task:
    """If no block can have more than one iteration, this is `task` itself."""
    counts, where, names = [loop.trips for loop in task.grid], task.location, Names(task.names)
    if bounds(total := product(counts))[1] <= task.most_blocks(target):
        return task
    blocks = minimum(task.most_blocks(target), total)
    block, flat = Symbol(names.fresh("place"), 0), Symbol(names.fresh("item"), 0)
    trips = zip(task.grid, unflatten(flat, counts), strict=True)
    indices = (Assign(loop.index, loop.start + trip * loop.step, where) for loop, trip in trips)
    body: s.Steps = (*indices, s.BranchStep(1, task.body, (), where, all_of(*(loop.in_range for loop in task.grid))))
    private = tuple(entry.name for entry in task.private)
    own = s.LoopStep(flat, block, total, maximum(1, blocks), body, (), private, location=where, independent=True)
    return replace(task, grid=(s.LoopStep(block, 0, blocks, 1, (), location=where, independent=True),), body=(own,))
