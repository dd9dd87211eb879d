"""Let work that is independent share a launch: stages side by side, and short loops end to end.

for i in range(m): f(i)                 for item in range(m + n):
for j in range(n): g(j)         =>          f(item) if item < m else g(item - m)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import scalars_of
from tilefwk.passes.schedule.independence import grid_of, promise_of
from tilefwk.symbolic import Expr, Facts, Symbol, all_of, bounds, less, product
from tilefwk.target import Core, Target

_MOST_SHARING = 8  # Stages in one launch.
_LOOK_BACK = 8  # How many launches a small stage may move up to join another.
_SMALL_STAGE = 1 << 20  # Elements, or products.
_LONG_ROW = 4096


def in_launches(steps: s.Steps, fetched: set[str]) -> list[s.Step | list[s.Stage]]:
    """The steps, with each stage in a list of those that it shares a launch with."""
    grouped: list[s.Step | list[s.Stage]] = []
    for step in steps:
        if isinstance(step, Assign):
            grouped.insert(_ahead_of_launches(step, grouped), step)
        elif not isinstance(step, s.Stage):
            grouped.append(step)
        elif (launch := _launch_to_join(step, grouped, fetched)) is not None:
            launch.append(step)
        else:
            grouped.append([step])
    return grouped


def _ahead_of_launches(assignment: Assign, earlier: list[s.Step | list[s.Stage]]) -> int:
    """Where the host can do it, so that it keeps no stages apart. With symbolic sizes, most stages come with some."""
    at = len(earlier)
    for launch in reversed(earlier[-_LOOK_BACK:]):
        if not isinstance(launch, list) or assignment.variable in scalars_of(tuple(launch)):
            break
        at -= 1
    return at


def _launch_to_join(stage: s.Stage, earlier: list[s.Step | list[s.Stage]], fetched: set[str]) -> list[s.Stage] | None:
    """Only a small stage goes ahead of other launches. A large result would have left L2 by the time it is wanted."""
    if not isinstance(stage, s.NestStage) or not _shares_well(stage, fetched):
        return None
    is_small = bounds(product(stage.extents))[1] <= _SMALL_STAGE
    for launch in reversed(earlier[-_LOOK_BACK if is_small else -1 :]):
        if not isinstance(launch, list) or any(s.conflict(other, stage) for other in launch):
            break
        if len(launch) < _MOST_SHARING and launch[0].core is stage.core and _shares_well(launch[0], fetched):
            return launch
    return None


def _shares_well(stage: s.Stage, fetched: set[str]) -> bool:
    """The author's tiles, a kept operand and long rows that are read again each want a core's memory to themselves.

    What a scalar is read from stays apart too: a profile has to run that launch with its data.
    """
    if any(access.buffer in fetched for access in stage.writes):
        return False
    if isinstance(stage, s.CubeStage):
        return stage.tiling == Tiling() and not (stage.tiles and (stage.tiles.kept or stage.tiles.prefetched))
    if isinstance(stage, s.VectorStage):
        longest = bounds(product(stage.extents[axis] for axis in stage.inner))[1]
        streams_once = max(stage.rounds) == 1 and all(access.constant_axes for access in stage.writes)
        return stage.tiling == Tiling() and (longest <= _LONG_ROW or (streams_once and longest < math.inf))
    return False


@dataclass(repr=False, eq=False)
class LoopJoiner:
    target: Target
    facts: Facts
    fetched: set[str]
    fresh: Callable[[str], str]

    def joined(self, steps: s.Steps) -> s.Steps:
        done: list[s.Step] = []
        for step in steps:
            if isinstance(step, s.LoopStep) and (at := self._partner(step, done)) is not None:
                first = done[at]
                assert isinstance(first, s.LoopStep)
                done[at] = self._end_to_end(first, step)
            else:
                done.append(step)
        return tuple(done)

    def _partner(self, loop: s.LoopStep, earlier: list[s.Step]) -> int | None:
        """The position of a loop that it can move up to and join."""
        if (core := self._core_of(loop)) is None:
            return None
        for at in reversed(range(max(0, len(earlier) - _LOOK_BACK), len(earlier))):
            other = earlier[at]
            is_launch = isinstance(other, s.Stage) or (isinstance(other, s.LoopStep) and grid_of(other, self.facts)[0])
            if not is_launch or any(s.conflict(other, step) for step in s.walk(loop.body)):
                break
            if isinstance(other, s.LoopStep) and self._core_of(other) is core:
                return at
        return None

    def _core_of(self, loop: s.LoopStep) -> Core | None:
        """The one kind that it needs, if it is a launch so short that starting it counts."""
        stages = list(s.stages_in(loop.body))
        if len(cores := {stage.core for stage in stages}) != 1 or len(stages) >= _MOST_SHARING:
            return None
        (core,), (grid, _) = cores, grid_of(loop, self.facts)
        most = self.target.cube_cores if core is Core.CUBE else self.target.vector_cores
        is_short = bool(grid) and bounds(product(each.trips for each in grid))[1] <= most
        return core if is_short and all(_shares_well(stage, self.fetched) for stage in stages) else None

    def _end_to_end(self, first: s.LoopStep, second: s.LoopStep) -> s.LoopStep:
        item, where = Symbol(self.fresh("item"), 0), first.location
        count, then = self._iteration(first, item)
        more, otherwise = self._iteration(second, item - count)
        body, private = (s.BranchStep(less(item, count), then, otherwise, where),), (*first.private, *second.private)
        return s.LoopStep(item, 0, count + more, 1, body, (), private, location=where, independent=True)

    def _iteration(self, loop: s.LoopStep, number: Expr) -> tuple[Expr, s.Steps]:
        """How many it has, and the steps of one."""
        (grid, body), where = grid_of(loop, self.facts), loop.location
        counts = [each.trips for each in grid]
        trips = zip(grid, unflatten(number, counts), strict=True)
        indices = (Assign(each.index, each.start + trip * each.step, where) for each, trip in trips)
        work = s.BranchStep(1, (*promise_of(grid), *body), (), where, all_of(*(each.in_range for each in grid)))
        return product(counts), (*indices, work)
