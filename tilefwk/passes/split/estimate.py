"""What a candidate's launches would take, in cycles: the busiest core's time, or the memory's if that is longer."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import substitute_all
from tilefwk.passes.plan.amounts import Amount, Reader, ceil_div, less, maximum, minimum, select, times
from tilefwk.passes.plan.cost import Demand, StageCosts
from tilefwk.symbolic import Expr, Symbol, product, substitute, symbols_in
from tilefwk.target import VECTORS_PER_CUBE, Core, Target


class LaunchWork(NamedTuple):
    """Stages, each with how often it runs: across the chip, or in a block for each of `trips` iterations."""

    stages: list[tuple[s.NestStage, Expr]]
    trips: Expr | None = None
    overlaps: bool = False  # Whether its cube and vector work can be pipelined.


class Either(NamedTuple):
    condition: Expr
    then: list[LaunchWork | Either]
    otherwise: list[LaunchWork | Either]


def launches_of(steps: s.Steps) -> list[LaunchWork | Either]:
    """A loop is taken to be like its first trip."""
    found: list[LaunchWork | Either] = []
    for step in steps:
        if isinstance(step, s.NestStage):
            found.append(LaunchWork([(step, 1)]))
        elif isinstance(step, s.BranchStep):
            found.append(Either(step.condition, launches_of(step.then), launches_of(step.otherwise)))
        elif isinstance(step, s.LoopStep):
            stages = list(_first_trip(step.body, {step.index: step.start}, 1))
            touched = [{a.buffer for each, _ in stages if each.core is core for a in each.footprints} for core in Core]
            passed = s.buffers_written_in(step.body).intersection(*touched)
            found.append(LaunchWork(stages, step.trips, passed <= set(step.private)))
    return found


def _first_trip(steps: s.Steps, values: dict[Symbol, Expr], repeats: Expr) -> Iterator[tuple[s.NestStage, Expr]]:
    for step in steps:
        if isinstance(step, Assign):
            values[step.variable] = substitute(step.value, values)
        elif isinstance(step, s.LoopStep):
            inside = values | {step.index: substitute(step.start, values)}
            yield from _first_trip(step.body, inside, repeats * substitute(step.trips, values))
        elif isinstance(step, s.NestStage):
            yield substitute_all(step, values), repeats


def bytes_touched(steps: s.Steps) -> dict[str, Expr]:
    """Of each buffer, by its largest access."""
    sizes: dict[str, Expr] = {}
    for step in steps:
        if isinstance(step, s.NestStage):
            found = [(access.buffer, _bytes_of(access, step)) for access in step.footprints]
        elif isinstance(step, s.LoopStep):
            accesses = (access for inner in s.walk(step.body) for access in s.accesses_of(inner))
            moving = {access.buffer for access in accesses if step.index in symbols_in(access.offset)}
            found = [
                (name, substitute(size, {step.index: step.start}) * (step.trips if name in moving else 1))
                for name, size in bytes_touched(step.body).items()
            ]
        else:
            continue
        sizes |= {name: maximum(size, sizes.get(name, size)) for name, size in found}
    return sizes


def _bytes_of(access: s.Access, stage: s.NestStage) -> Expr:
    walked = (extent for extent, stride in zip(stage.extents, access.strides, strict=True) if stride != 0)
    return product(walked) * access.dtype.itemsize


@frozen
class Estimate:
    target: Target
    let: Reader
    sizes: Mapping[str, Expr]  # How much of each buffer the work touches. Those that a split adds stay in L2.
    temporaries: Container[str]

    def cycles(self, launches: list[LaunchWork | Either], seen: frozenset[str] = frozenset()) -> Amount:
        total: Amount = 0
        for each in launches:
            if isinstance(each, Either):
                arms = (self.cycles(arm, seen) for arm in (each.then, each.otherwise))
                total += self.let("cycles", select(each.condition, *arms))
            else:
                total += self._launch(each, seen)
                seen |= {access.buffer for stage, _ in each.stages for access in stage.footprints}
        return total

    def _launch(self, launch: LaunchWork, seen: frozenset[str]) -> Amount:
        target, let, rates = self.target, self.let, self.target.rates
        has_cube = any(stage.core is Core.CUBE for stage, _ in launch.stages)
        cores = target.cube_cores if has_cube else target.vector_cores
        written = {access.buffer for stage, _ in launch.stages for access in stage.writes}
        read = dict.fromkeys(access.buffer for stage, _ in launch.stages for access in stage.reads)
        cold = {name: self._cold(name, seen) for name in read if name not in written or name not in self.temporaries}
        if launch.trips is None:
            ((stage, _),) = launch.stages
            load = StageCosts(target, let, cold).of(
                stage, let("cores", stage.cores) if isinstance(stage, s.VectorStage) else cores
            )
            load = load._replace(latency=load.latency + int(rates.hbm_latency + rates.l2_latency))
        else:
            load = self._iteration(launch, maximum(1, let("items", launch.trips)), cold)

        per_byte = target.clock_mhz / 1000
        fetched = let("fetched", load.fetched * load.items)
        stored = sum(let("bytes", self.sizes.get(name, 0)) for name in sorted(written) if name in self.sizes)
        evicted = maximum(0, minimum(stored, fetched + stored - target.l2_bytes))
        in_hbm = times(fetched, per_byte / rates.hbm_read_gbps) + times(evicted, per_byte / rates.hbm_write_gbps)
        blocks = let("blocks", minimum(cores, load.items))
        in_l2 = times(load.moved * load.items * cores // blocks, per_byte / rates.l2_read_gbps)  # Each has its share.
        kinds = {stage.core for stage, _ in launch.stages}
        one = int(has_cube), (Core.VECTOR in kinds) * (VECTORS_PER_CUBE if has_cube else 1)
        first, second = (rates.start_us(count * one[0], count * one[1]) * target.clock_mhz for count in (1, 2))
        starting = int(first) + times(blocks - 1, second - first)
        return let(
            "cycles", starting + load.latency + maximum(ceil_div(load.items, cores) * load.cycles, in_hbm, in_l2)
        )

    def _cold(self, buffer: str, seen: frozenset[str]) -> Amount:
        """What was written or read just before is still in L2, if it is small."""
        size = self.let("bytes", self.sizes.get(buffer, 0))
        is_recent = buffer in seen or buffer in self.temporaries
        return self.let("bytes", size * less(self.target.l2_bytes // 2, size)) if is_recent else size

    def _iteration(self, launch: LaunchWork, trips: Amount, cold: Mapping[str, Amount]) -> Demand:
        """The stages of a block meet in GM, so each waits for the one before on its own kind of core, or for a flag."""
        let, rates = self.let, self.target.rates
        turns = len(list(groupby(stage.core for stage, _ in launch.stages)))
        busy, unread = dict[Core, Amount](), dict(cold)
        fetched: Amount = 0
        moved: Amount = 0
        for stage, count in launch.stages:
            repeats, cores = (
                maximum(1, let("trips", count)),
                VECTORS_PER_CUBE if turns > 1 and stage.core is Core.VECTOR else 1,
            )
            share = {
                each.buffer: unread.pop(each.buffer) // (trips * repeats)
                for each in stage.reads
                if each.buffer in unread
            }
            load = StageCosts(self.target, let, share).of(stage, cores)
            cycles, latency = ceil_div(load.items, cores) * load.cycles, load.latency + int(2 * rates.l2_latency)
            fetched, moved = fetched + repeats * load.items * load.fetched, moved + repeats * load.items * load.moved
            if len(launch.stages) == 1 and count == 1:
                return Demand(trips, let("cycles", cycles), latency, fetched, moved)
            busy[stage.core] = busy.get(stage.core, 0) + repeats * (
                cycles + latency + int(rates.cross_flag_latency) * (turns > 1)
            )
        whole = let("cycles", sum(busy.values()))
        cycles = let("cycles", maximum(*busy.values())) if launch.overlaps else whole
        return Demand(trips, cycles, whole - cycles, fetched, moved)
