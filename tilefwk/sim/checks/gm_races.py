"""Finds races in GM within one launch, and breaches of the promise that iterations are independent.

Only buffers that the launch writes are looked at. Blocks have no way to synchronise, so any clash between two is a
race; within a block the clocks decide. Reads do not clash with each other, and nor do atomic adds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilefwk.errors import HazardError
from tilefwk.ir.tile import Read
from tilefwk.sim.checks.chip_races import Clock, Moment, quote, remedy, verb
from tilefwk.sim.geometry import Footprint
from tilefwk.sim.steps import OperandUse, Step
from tilefwk.sim.walk import Block, CurrentIteration, Launched
from tilefwk.target.isa.record import Role

_PAIRS_AT_ONCE = 1 << 20

_OWN_PARTS = "both vector cores run this, so give each its own part, by tiles.vector_core() or the IR's subblock"


class _Visit(NamedTuple):
    step: Step
    window: OperandUse
    start: int
    block: int
    time: int
    clock: Clock
    iteration: tuple[int, ...] | None  # Where the buffer is one that the iterations promise not to share.


class _Sharers:
    """Visits of one kind that do not clash with each other, but that a later one of another kind could clash with."""

    __slots__ = ("first", "iterations", "last")

    def __init__(self, first: _Visit) -> None:
        self.first = first  # If any block before this one has made such a visit, this is one.
        self.last: dict[int, _Visit] = {}  # Each lane's, since the write.
        self.iterations: list[_Visit] = []  # By at most two different iterations.

    def add(self, visit: _Visit) -> None:
        self.last[visit.step.lane], others = visit, self.iterations
        if visit.iteration is not None and len(others) < 2 and all(o.iteration != visit.iteration for o in others):
            others.append(visit)


class _Area:
    """One distinct footprint, and the visits to it that a later one could clash with."""

    __slots__ = ("overlaps", "sharers", "write")

    def __init__(self) -> None:
        self.overlaps = [self]
        self.write: _Visit | None = None
        self.sharers: dict[Role, _Sharers] = {}


class GmRaces:
    def __init__(self, launch: Launched) -> None:
        self._launch = launch
        self._written = launch.written
        self._visits: dict[str, list[_Visit]] = defaultdict(list)

    def add(self, block: Block, moments: list[Moment]) -> None:
        for (step, buffer, start, current), (time, clock) in zip(block.transfers, moments, strict=True):
            if buffer in self._written and step.window and step.span:
                iteration = self._iteration(current, buffer) if current else None
                self._visits[buffer].append(_Visit(step, step.window, start, block.index, time, clock, iteration))

    def _iteration(self, current: CurrentIteration, buffer: str) -> tuple[int, ...] | None:
        return current[1] if current and buffer in map(self._launch.buffers.get, current[0].shared) else None

    def check(self) -> None:
        for buffer, visits in self._visits.items():
            if len(visits) > 1:
                _check_buffer(buffer, visits)


def _check_buffer(buffer: str, visits: list[_Visit]) -> None:
    numbers: dict[tuple[int, int, int, int], int] = {}
    visited = [numbers.setdefault((visit.start, *visit.window.footprint[1:]), len(numbers)) for visit in visits]
    pairs = set(overlapping(list(numbers)))
    if not pairs and len(numbers) == len(visits):
        return
    areas = [_Area() for _ in numbers]
    for a, b in sorted(pairs):
        areas[a].overlaps.append(areas[b])
        areas[b].overlaps.append(areas[a])
    for visit, number in zip(visits, visited, strict=True):
        area, role = areas[number], visit.window.role
        for other in area.overlaps:
            if other.write:
                _check_pair(buffer, other.write, visit)
            for kind, sharers in other.sharers.items():
                for earlier in () if kind is role else (*sharers.iterations, sharers.first, *sharers.last.values()):
                    _check_pair(buffer, earlier, visit)
        if role is Role.WRITE:
            area.write = visit
            for sharers in area.sharers.values():
                sharers.last.clear()
        else:
            (area.sharers.get(role) or area.sharers.setdefault(role, _Sharers(visit))).add(visit)


def overlapping(footprints: list[tuple[int, int, int, int]]) -> Iterator[tuple[int, int]]:
    """The pairs of footprints that share a byte, by a sweep over all their runs."""
    if len(footprints) < 2:
        return
    start, runs, length, pitch = np.array(footprints, np.int64).T
    owner = np.repeat(np.arange(len(footprints)), runs)
    low = start[owner] + pitch[owner] * (np.arange(len(owner)) - np.repeat(np.cumsum(runs) - runs, runs))
    order = np.argsort(low, kind="stable")
    low, owner = low[order], owner[order]
    followers = np.searchsorted(low, low + length[owner]) - np.arange(1, len(low) + 1)
    (clashing,) = np.nonzero(followers)
    for some in np.array_split(clashing, int(followers.sum()) // _PAIRS_AT_ONCE + 1):
        counts = followers[some]
        first = np.repeat(some, counts)
        second = first + 1 + np.arange(len(first)) - np.repeat(np.cumsum(counts) - counts, counts)
        a, b = owner[first], owner[second]
        for code in set((np.minimum(a, b) * len(footprints) + np.maximum(a, b)).tolist()):
            yield divmod(code, len(footprints))


def _check_pair(buffer: str, earlier: _Visit, later: _Visit) -> None:
    first, second = earlier.step, later.step
    if earlier.iteration != later.iteration and earlier.iteration is not None and later.iteration is not None:
        theirs, ours = (f"iteration {', '.join(map(str, visit.iteration or ()))}" for visit in (earlier, later))
        problem, advice = "the loop's iterations are not independent", "keep them apart, or use a plain tw.loop"
    elif earlier.block != later.block:
        theirs, ours = f"block {earlier.block}", f"block {later.block}"
        problem, advice = "race", "blocks cannot synchronise, so keep them apart or use two launches"
    elif earlier.time > later.clock[first.lane]:
        theirs, ours = str(first.processor), str(second.processor)
        is_by_twins = first.statement is second.statement and first.processor is not second.processor
        problem, advice = "race", _OWN_PARTS if is_by_twins else remedy(first, second)
    elif isinstance(second.statement, Read) and not second.statement.refresh:
        theirs, ours = str(first.processor), str(second.processor)
        problem, advice = "stale data", "DMA does not update the scalar unit's cache, so the read needs `refresh`"
    else:
        return
    byte = _footprint(earlier).first_shared(_footprint(later)) or 0
    raise HazardError(
        f"{problem} at element {byte // later.window.placement.dtype.itemsize} of '{buffer}': {ours} "
        f"{verb(later.window)} it ({second.name}), and {theirs} {verb(earlier.window)} it ({first}); "
        f"{advice}{quote(first, second)}",
        second.location,
    )


def _footprint(visit: _Visit) -> Footprint:
    return visit.window.footprint.moved(visit.start)
