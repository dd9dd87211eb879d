"""What a candidate's launches would take, in cycles: the busiest core's time, or the memory's if that is longer."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import substitute_all
from tilefwk.passes.plan.amounts import Amount, Reader, ceil_div, less, maximum, minimum, select, times
from tilefwk.passes.plan.cost import Demand, StageCosts
from tilefwk.passes.plan.cube import room_to_keep
from tilefwk.passes.schedule.independence import results_passed
from tilefwk.symbolic import Expr, Symbol, bounds, product, substitute, symbols_in
from tilefwk.target import VECTORS_PER_CUBE, Core, Space, Target


class LaunchWork(NamedTuple):
    """Stages, each with how often it runs: across the chip, or in a block for each of `trips` iterations."""

    stages: list[tuple[s.Stage, Expr]]
    trips: Expr | None = None
    overlaps: bool = False  # Whether its cube and vector work can be pipelined.
    forwarded: frozenset[str] = frozenset()  # Products that go from L0C to L1.
    shared: Mapping[str, float] = {}  # The bytes of the operands that every iteration reads, and L1 has room for.


class Either(NamedTuple):
    condition: Expr
    then: list[LaunchWork | Either]
    otherwise: list[LaunchWork | Either]


def launches_of(steps: s.Steps, target: Target) -> list[LaunchWork | Either]:
    """A loop is taken to be like its first trip."""
    found: list[LaunchWork | Either] = []
    for step in steps:
        if isinstance(step, s.Stage):
            found.append(LaunchWork([(step, 1)]))
        elif isinstance(step, s.BranchStep):
            found.append(Either(step.condition, launches_of(step.then, target), launches_of(step.otherwise, target)))
        elif isinstance(step, s.LoopStep):
            stages = list(_first_trip(step.body, {step.index: step.start}, 1))
            touched = [
                {a.buffer for each, _ in stages if each.core is core for a in s.accesses_of(each)} for core in Core
            ]
            passed = s.buffers_written_in(step.body).intersection(*touched)
            overlaps = passed <= results_passed(step.body, target).union(step.private)
            found.append(LaunchWork(stages, step.trips, overlaps, *_staying_in_l1(step, target)))
    return found


def _staying_in_l1(loop: s.LoopStep, target: Target) -> tuple[frozenset[str], dict[str, float]]:
    """Roughly what `place` will keep there."""
    from tilefwk.passes.plan.places.forwarding import home_in_l1

    stages, varying = list(s.stages_in(loop.body)), s.variables_set_in((loop,))
    products = [stage for stage in stages if isinstance(stage, s.CubeStage)]
    on_vector_cores = {access.buffer for stage in stages if stage.core is Core.VECTOR for access in stage.reads}
    forwarded = {each.out.buffer for each in products if home_in_l1(each, target)} & set(loop.private) - on_vector_cores
    shared, room = dict[str, float](), room_to_keep(target) if len(products) == 1 else target.memory(Space.L1).size / 2
    for stage in products:
        for access, extents in ((stage.a.access, (stage.m, stage.k)), (stage.b.access, (stage.k, stage.n))):
            size = bounds(product(extents))[1] * access.dtype.itemsize
            if (
                access.buffer not in loop.private
                and varying.isdisjoint(symbols_in(access.offset, *extents))
                and size <= room
            ):
                shared[access.buffer] = size
                room -= size
    return frozenset(forwarded), shared


def _first_trip(steps: s.Steps, values: dict[Symbol, Expr], repeats: Expr) -> Iterator[tuple[s.Stage, Expr]]:
    for step in steps:
        if isinstance(step, Assign):
            values[step.variable] = substitute(step.value, values)
        elif isinstance(step, s.LoopStep):
            inside = values | {step.index: substitute(step.start, values)}
            yield from _first_trip(step.body, inside, repeats * substitute(step.trips, values))
        elif isinstance(step, s.BranchStep):
            yield from _first_trip(step.then, values, repeats)
        elif isinstance(step, s.Stage):
            yield substitute_all(step, values), repeats


def bytes_touched(steps: s.Steps) -> dict[str, Expr]:
    """Of each buffer, by its largest access."""
    sizes: dict[str, Expr] = {}
    for step in steps:
        if isinstance(step, s.NestStage):
            found = [(access.buffer, _bytes_of(access, step)) for access in step.footprints]
        elif isinstance(step, s.ConvolutionStage):
            found = [(access.buffer, count * access.dtype.itemsize) for access, count in step.volumes]
        elif isinstance(step, s.LoopStep):
            accesses = (access for inner in s.walk(step.body) for access in s.accesses_of(inner))
            moving = {access.buffer for access in accesses if step.index in symbols_in(access.offset)}
            found = [
                (name, substitute(size, {step.index: step.start}) * (step.trips if name in moving else 1))
                for name, size in bytes_touched(step.body).items()
            ]
        elif isinstance(step, s.BranchStep):
            found = list(bytes_touched(step.then).items())
        else:
            continue
        sizes |= {name: maximum(size, sizes.get(name, size)) for name, size in found}
    return sizes


def _bytes_of(access: s.Access, stage: s.NestStage) -> Expr:
    walked = (extent for extent, stride in zip(stage.extents, access.strides, strict=True) if stride != 0)
    return product(walked) * access.dtype.itemsize * (maximum(1, access.span) if stage.core is Core.CUBE else 1)


@frozen
class Estimate:
    target: Target
    let: Reader
    sizes: Mapping[str, Expr]  # How much of each buffer the work touches, but for those that a split adds.
    temporaries: Container[str]

    def cycles(self, launches: list[LaunchWork | Either], seen: frozenset[str] = frozenset()) -> Amount:
        total: Amount = 0
        for each in launches:
            if isinstance(each, Either):
                arms = (self.cycles(arm, seen) for arm in (each.then, each.otherwise))
                total += self.let("cycles", select(each.condition, *arms))
            else:
                total += self._launch(each, seen)
                seen |= {access.buffer for stage, _ in each.stages for access in s.accesses_of(stage)}
        return total

    def _launch(self, launch: LaunchWork, seen: frozenset[str]) -> Amount:
        let, stages = self.let, [stage for stage, _ in launch.stages]
        kinds = {core for stage in stages for core in stage.cores_used}
        cores = self.target.cube_cores if Core.CUBE in kinds else self.target.vector_cores
        written = dict.fromkeys(access.buffer for stage in stages for access in stage.writes)
        read = dict.fromkeys(access.buffer for stage in stages for access in stage.reads)
        cold = {name: self._cold(name, seen) for name in read if name not in written or name not in self.temporaries}
        if launch.trips is None:
            demand = self._across_the_chip(stages[0], cores, cold)
        else:
            demand = self._iteration(launch, maximum(1, let("items", launch.trips)), cold)
        blocks = let("blocks", minimum(cores, demand.items))
        dirty = [*written, *(name for name in cold if name in self.temporaries)]
        in_memory = self._in_memory(demand, cores, blocks, [name for name in dirty if name in self.sizes])
        in_memory += self._spilling(launch, demand, cores) if launch.overlaps and len(kinds) > 1 else 0
        busiest = maximum(ceil_div(demand.items, cores) * demand.cycles, in_memory)
        return let("cycles", self._starting(kinds, blocks) + demand.latency + busiest)

    def _starting(self, kinds: set[Core], blocks: Amount) -> Amount:
        cubes = int(Core.CUBE in kinds)
        vectors = (Core.VECTOR in kinds) * (VECTORS_PER_CUBE if cubes else 1)
        one, two = (self.target.rates.start_us(n * cubes, n * vectors) * self.target.clock_mhz for n in (1, 2))
        return int(one) + times(blocks - 1, two - one)

    def _in_memory(self, demand: Demand, cores: int, blocks: Amount, dirty: list[str]) -> Amount:
        """The time of HBM, or that of L2, of which each block has its share. What overflows L2 is written back."""
        rates, per_byte = self.target.rates, self.target.clock_mhz / 1000
        fetched = self.let("fetched", demand.fetched * demand.items)
        stored = sum(self.let("bytes", self.sizes[name]) for name in dirty)
        evicted = maximum(0, minimum(stored, fetched + stored - self.target.l2_bytes))
        in_hbm = times(fetched, per_byte / rates.hbm_read_gbps) + times(evicted, per_byte / rates.hbm_write_gbps)
        return maximum(in_hbm, times(demand.moved * demand.items * cores // blocks, per_byte / rates.l2_read_gbps))

    def _spilling(self, launch: LaunchWork, demand: Demand, cores: int) -> Amount:
        """Each block has two parts in flight. If they outgrow L2, what passes between their stages goes through HBM."""
        passed = (
            _bytes_of(access, stage)
            for stage, _ in launch.stages
            if isinstance(stage, s.NestStage)
            for access in stage.footprints[len(stage.reads) :]
            if access.buffer not in self.sizes
        )
        part, rates = self.let("bytes", sum(passed)), self.target.rates
        spills = less(self.target.l2_bytes, (part + demand.fetched) * minimum(demand.items, 2 * cores))
        per_byte = (1 / rates.hbm_read_gbps + 1 / rates.hbm_write_gbps) * self.target.clock_mhz / 1000
        return spills * times(part * demand.items, per_byte)

    def _across_the_chip(self, stage: s.Stage, cores: int, cold: Mapping[str, Amount]) -> Demand:
        rates = self.target.rates
        started = self.let("cores", stage.cores) if isinstance(stage, s.VectorStage) else cores
        demand = StageCosts(self.target, self.let, cold).of(stage, started)
        return demand._replace(latency=demand.latency + int(rates.hbm_latency + rates.l2_latency))

    def _cold(self, buffer: str, seen: frozenset[str]) -> Amount:
        """What was written or read just before is still in L2, if it is small."""
        size = self.let("bytes", self.sizes.get(buffer, 0))
        is_recent = buffer in seen or buffer in self.temporaries
        return self.let("bytes", size * less(self.target.l2_bytes // 2, size)) if is_recent else size

    def _iteration(self, launch: LaunchWork, trips: Amount, cold: Mapping[str, Amount]) -> Demand:
        """The stages of a block meet in GM, so each waits for the one before on its own kind of core, or for a flag."""
        let, rates = self.let, self.target.rates
        is_mixed = len({stage.core for stage, _ in launch.stages}) > 1
        busy, unread = dict[Core, Amount](), dict(cold)
        in_l1, fetched, moved = launch.forwarded.union(launch.shared), 0, 0
        hidden = int(sum(launch.shared.values()) / rates.miss_rate)
        for stage, count in launch.stages:
            repeats = maximum(1, let("trips", count))
            cores = VECTORS_PER_CUBE if is_mixed and stage.core is Core.VECTOR else 1
            first_reads = [access.buffer for access in stage.reads if access.buffer in unread]
            share = {name: unread.pop(name) // (trips * repeats) for name in dict.fromkeys(first_reads)}
            demand = StageCosts(self.target, let, share, in_l1, in_block=True).of(stage, cores)
            cycles, latency = ceil_div(demand.items, cores) * demand.cycles, demand.latency + int(2 * rates.l2_latency)
            fetched += repeats * demand.items * demand.fetched
            moved += repeats * demand.items * demand.moved
            if len(launch.stages) == 1 and count == 1:
                # The parts of a split K keep in step, so HBM idles while they take what a sharer has fetched.
                hits = maximum(0, minimum(fetched, moved - fetched)) if stage.core is Core.CUBE else 0
                later = let("cycles", times(hits, 1 / rates.l1_fill_rate))
                return Demand(trips, let("cycles", cycles - later), hidden + latency + later, fetched, moved)
            if launch.forwarded and not is_mixed:  # Nothing waits for GM, so the next iteration's loads run ahead.
                hidden, latency = hidden + latency * 7 // 8, latency // 8
            elif is_mixed and launch.overlaps:  # The flags cross while both work, and each gets ahead with some loads.
                hidden, latency = hidden + latency * 3 // 4 + int(rates.cross_flag_latency), latency // 4
            elif is_mixed:
                latency += int(rates.cross_flag_latency)
            busy[stage.core] = busy.get(stage.core, 0) + repeats * (cycles + latency)
        whole = let("cycles", sum(busy.values()))
        cycles = let("cycles", maximum(*busy.values())) if launch.overlaps else whole
        return Demand(trips, cycles, whole - cycles + hidden, fetched, moved)
