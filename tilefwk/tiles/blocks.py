"""Who runs what: the blocks that share a grid, and the two vector cores of a block that has a cube."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilefwk.errors import HazardError, UnsupportedError
from tilefwk.ir import schedule as s
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.tile import BLOCK, BLOCKS, SUBBLOCK, Assign
from tilefwk.ir.traversal import scalars_of
from tilefwk.names import Names
from tilefwk.symbolic import Expr, Symbol, product, symbols_in
from tilefwk.target import Core
from tilefwk.tiles.steps import Issued, touched_in


def is_grid(step: s.Step) -> bool:
    return isinstance(step, s.LoopStep) and step.independent


def with_one_grid(steps: s.Steps, tiles: Collection[str], names: Names) -> tuple[s.Steps, Expr]:
    """A nest of grids becomes one loop over this block's trips. Also gives how many trips there are in all."""
    outermost = next((step for step in steps if is_grid(step)), None)
    nest, body = _nest(outermost) if isinstance(outermost, s.LoopStep) else ([], ())
    outside = tuple(step for step in steps if step is not outermost)
    if stray := next(filter(is_grid, s.walk((*outside, *body))), None):
        raise UnsupportedError(
            "a kernel has one grid, or one nest of them with fixed bounds and no instruction in between, and no loop "
            "or branch is around it; use tw.loop here, or call two kernels from a jit kernel",
            stray.location,
        )
    if not nest:
        return steps, 1
    _check_independent(nest, body, outside, tiles)
    where, flat = nest[0].location, Symbol(names.fresh("iteration"), 0)
    counts = [loop.trips for loop in nest]
    trips = zip(nest, unflatten(flat, counts), strict=True)
    indices = (Assign(loop.index, loop.start + trip * loop.step, loop.location) for loop, trip in trips)
    body = (*indices, s.Promise(tuple(loop.index for loop in nest), where), *body)
    grid = s.LoopStep(flat, BLOCK, product(counts), BLOCKS, body, parallel=True, location=where, independent=True)
    return tuple(grid if step is outermost else step for step in steps), product(counts)


def _nest(outermost: s.LoopStep) -> tuple[list[s.LoopStep], s.Steps]:
    nest, body = [outermost], outermost.body
    while body and isinstance(inner := body[-1], s.LoopStep) and is_grid(inner):
        varying = s.variables_set_in(body[:-1]) | {loop.index for loop in nest}
        if varying & symbols_in(inner.start, inner.stop, inner.step) or any(s.stages_in(body[:-1])):
            break
        nest, body = [*nest, inner], (*body[:-1], *inner.body)
    return nest, body


def _check_independent(nest: list[s.LoopStep], body: s.Steps, outside: s.Steps, tiles: Collection[str]) -> None:
    """What stands outside the grid, every block runs."""
    for loop in nest:
        if loop.carried:
            message = "the trips of a grid are independent, but one needs a number that another sets"
            raise HazardError(f"{message}; compute it from the index", loop.location)
    written = {name for name, writes in touched_in(body).items() if writes}
    for step in s.walk(outside):
        for name, writes in touched_in((step,) if isinstance(step, Issued | s.Fetch) else ()).items():
            if name in written or (writes and name not in tiles):
                raise HazardError(
                    "every block runs what stands outside the grid, so that may only read tensors that the grid does "
                    f"not write, and fill tiles for it to read; {name} is neither, so move this inside",
                    step.location,
                )


def divergent_variables(steps: s.Steps) -> set[Symbol]:
    """Those whose values may differ between the two vector cores."""
    found, count = {SUBBLOCK}, 0
    while count < len(found):  # Until a pass adds none.
        count = len(found)
        for step in s.walk(steps):
            if diverges(step, found):
                found |= s.variables_set_in((step,))
    for step in s.walk(steps):
        for stage in s.stages_in((step,) if diverges(step, found) else ()):
            if stage.core is Core.CUBE:
                message = "this runs on the cube, so neither it nor the control flow around it can use vector_core()"
                raise UnsupportedError(message, stage.location)
    return found


def diverges(step: s.Step, variables: set[Symbol]) -> bool:
    """Whether a step, or the head of a loop or a branch, uses one of the variables."""
    if isinstance(step, s.LoopStep):
        return not variables.isdisjoint(symbols_in(step.start, step.stop, step.step, step.condition))
    return not variables.isdisjoint(
        scalars_of(replace(step, then=(), otherwise=()) if isinstance(step, s.BranchStep) else step)
    )
