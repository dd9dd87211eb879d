"""Times a call, launch by launch, with a bounded effort."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.errors import HazardError, Location
from tilefwk.ir.tile import Assign, Read, TileProgram, walk
from tilefwk.sim.execute import MACHINES, Machine
from tilefwk.sim.steps import Memo, Processor, Step, element_access
from tilefwk.sim.timing.clock import CoreRuns, LaunchClock, Runs, Seat
from tilefwk.sim.timing.memory import MemorySystem
from tilefwk.sim.timing.profile import Profile
from tilefwk.sim.timing.records import Activity, CallSizes, Event, LaunchProfile, Passed, called_at, cores_of_kind
from tilefwk.sim.timing.runs import StraightRun, TimedKernel
from tilefwk.sim.timing.sampling import Audit, Dealt, LoopTraits, Samples, Survey, TripRanges
from tilefwk.sim.timing.steering import Steering, SteeringData
from tilefwk.sim.timing.tally import tally
from tilefwk.sim.translate import blame
from tilefwk.sim.walk import Launched, outside
from tilefwk.symbolic import Symbol
from tilefwk.target import Core, Pipe, Target

_EVENTS = 20_000  # A profile keeps every block's events until it has this many, then the first block's up to 10 times.
_EFFORT = 2_400_000  # For a whole call.
_AUDIT_DENSITY = 4  # How many times as many trips are counted as are timed.
_REPEATS = 2  # Of like launches, when effort is short. The first may find L2 cold.
_SURVEYED_BLOCKS = 6

_Counts: TypeAlias = dict[StraightRun, float]


def profile(
    program: TileProgram,
    scalars: Mapping[str, int | float],
    arrays: Mapping[str, Array] | None = None,
    *,
    effort: float = _EFFORT,
) -> Profile:
    """The modelled timing of one call, with L2 empty at its start.

    `arrays` needs only the arguments that steer the program, and they are left unchanged. Hazards are not looked for.
    A call that is too long for `effort` is sampled; with infinite effort, every trip of every loop is timed.
    """
    with MACHINES.borrow(program) as machine, np.errstate(all="ignore"):
        try:
            # Skipping trips can unbalance cross-core flags that were placed by hand. A true deadlock shows again.
            with suppress(HazardError):
                return _Timer(program, machine, scalars, arrays or {}, effort).profile()
            return _Timer(program, machine, scalars, arrays or {}, float("inf")).profile()
        except (ZeroDivisionError, NameError) as error:
            raise blame(error) from None


@dataclass
class _Pending:
    """A launch that is yet to be timed."""

    launch: Launched
    runs: CoreRuns
    likeness: object
    host_reads: int  # Before it.
    vectors_follow_cube: bool
    instructions: float = 0
    dealt: Dealt = field(default_factory=dict)


class _Findings(NamedTuple):
    """What a survey expects of a launch that is timed in full."""

    efforts: Counter[Core]
    instructions: int
    dealt: Dealt


class _Timer:
    def __init__(
        self,
        program: TileProgram,
        machine: Machine,
        scalars: Mapping[str, int | float],
        arrays: Mapping[str, Array],
        effort: float,
    ) -> None:
        self._walker, self._target, self._effort = machine.walker, program.target, effort
        self._values = self._walker.values(scalars)
        self._extents = self._walker.extents(self._values)
        self._steering = Steering(program, arrays)
        self._data = SteeringData(self._steering, machine, self._extents, arrays)
        self._memory = MemorySystem(program.target, program.signature, self._extents)
        self._kernels: dict[tuple[str, frozenset[int]], TimedKernel] = {}
        self._by_statement: dict[tuple[int, bool], TimedKernel] = {}
        self._assignments = tuple(each for each in walk(program.host) if isinstance(each, Assign))
        self._timeline: list[LaunchProfile] = []
        self._busy_us = 0.0
        self._clock = 0.0  # The memory system's time, which leaves out what was skipped.
        self._events = 0

    def profile(self) -> Profile:
        """Launches are gathered so that they can share the effort, until one changes the data that they would read."""
        batch: list[_Pending] = []
        for launch in self._walker.launches(self._values, self._extents, self._data):
            if computes := self._data.computes(launch):
                self._time_batch(batch, self._effort / 3)
                batch = []
            seen = self._data.run(launch) if computes else None
            kernel = self._kernel(launch, reads_all=False)
            # A launch may have overwritten what it read. Then it is given the values that it saw, and none is skipped.
            if replays := computes and any(
                launch.buffers[name] in self._steering.computed for name in kernel.truly_read
            ):
                kernel = self._kernel(launch, reads_all=True)
            runs = self._runs(launch, kernel, seen if replays else None)
            likeness = self._likeness(launch, kernel)
            pending = _Pending(launch, runs, likeness, len(self._data.host_reads), kernel.vectors_follow_cube)
            if replays:
                pending.instructions = self._data.instructions
                self._append(self._time(pending, thinning=1))
            else:
                batch.append(pending)
        self._time_batch(batch, self._effort)
        signature, reads = self._walker.signature, tuple(self._data.host_reads)
        time_us = self._busy_us + len(reads) * self._target.rates.host_read_us
        sizes = {
            each: value for each, value in zip(signature.scalars, self._values, strict=True) if isinstance(each, Symbol)
        }
        return Profile(
            signature.name, self._target, time_us, tuple(self._timeline), reads, CallSizes(sizes, self._assignments)
        )

    def _likeness(self, launch: Launched, kernel: TimedKernel) -> object:
        """The same for launches that do the same work, wherever in memory."""
        if kernel.is_sized_by_data:
            read = [launch.buffers[name] for name in kernel.truly_read]
            return kernel, launch.blocks, tuple(launch.scalars), *map(self._data.fingerprint, read)
        sizing = set().union(*(variables.sizing for variables in kernel.variables.values()))
        scalars = zip(launch.shape.kernel.scalars, launch.scalars, strict=True)
        return kernel, launch.blocks, tuple(value for scalar, value in scalars if scalar.name in sizing)

    def _time_batch(self, batch: list[_Pending], allowed: float) -> None:
        """Effort is saved first by repeating the times of like launches, and then by sampling all launches alike.

        The cube's own loops have the whole budget to themselves. They live on reuse in L2, which samples see badly.
        """
        surveys: dict[object, _Findings] = {}
        for pending in batch:
            if pending.likeness not in surveys:
                surveys[pending.likeness] = _survey(pending.launch, pending.runs)
            _, pending.instructions, pending.dealt = surveys[pending.likeness]
        needed, in_full = Counter[Core](), 0
        for likeness, count in Counter(pending.likeness for pending in batch).items():
            efforts = surveys[likeness].efforts
            needed.update({core: effort * min(count, _REPEATS) for core, effort in efforts.items()})
            in_full += efforts.total() * count
        thinning, cube_share = needed.total() / max(allowed, 1), needed[Core.CUBE] / max(needed.total(), 1)
        timed: dict[object, list[LaunchProfile]] = defaultdict(list)
        for pending in batch:
            alike = timed[pending.likeness]
            if in_full <= allowed or len(alike) < _REPEATS:
                alike.append(self._time(pending, thinning, cube_share))
                self._append(alike[-1])
            else:
                self._append(replace(alike[-1], events=(), **self._place(pending)))

    def _place(self, pending: _Pending) -> dict[str, Any]:
        launch, start_us = pending.launch, self._busy_us + pending.host_reads * self._target.rates.host_read_us
        statement, kernel, extents = launch.statement, launch.shape.kernel, self._extents
        return {
            "location": called_at(statement.location or kernel.location, statement.remarks),
            "start_us": start_us,
            "buffers": {
                own: Passed(name, extents.sizes[name], name in extents.temporaries)
                for own, name in launch.buffers.items()
            },
            "remarks": kernel.remarks + statement.remarks,
        }

    def _append(self, timed: LaunchProfile) -> None:
        self._timeline.append(timed)
        self._busy_us += timed.time_us

    def _time(self, pending: _Pending, thinning: float, cube_share: float = 1) -> LaunchProfile:
        launch, target, memory, mhz = pending.launch, self._target, self._memory, self._target.clock_mhz
        is_small = self._events + pending.instructions <= _EVENTS
        traced = launch.blocks if is_small else int(self._events < 10 * _EVENTS)
        width = min(launch.blocks, target.vector_cores if launch.shape.kernel.cube is None else target.cube_cores)
        cores = Counter(processor.core for processor in launch.shape.processors)
        overhead_us = target.rates.start_us(width * cores[Core.CUBE], width * cores[Core.VECTOR])

        before, begin = (memory.hbm_bytes, memory.hbm_cycles, memory.l2_cycles), self._clock
        clock = LaunchClock(launch, pending.runs, memory, thinning, cube_share, pending.dealt)
        seats = clock.time(begin + overhead_us * mhz, width, traced)
        self._clock = max(ends := [seat.end for seat in seats])
        self._effort -= clock.effort
        memory.cache.end_launch()
        runs, scale = clock.counts, 1.0  # The work that there is, over the work that the samples stand for.
        if any(seat.skipped_work for seat in seats):
            ends, runs = _extrapolate(clock, seats, vectors_follow_cube=pending.vectors_follow_cube)
            scale = _work(runs) / _work(clock.counts)

        activities, scalar_us = tally(launch.shape, runs, clock.routes, scale)
        busy, end = _busy(target, activities, scalar_us), max(ends)
        busy["HBM"] = (memory.hbm_cycles - before[1]) * scale / mhz
        busy["L2"] = (memory.l2_cycles - before[2]) * scale / mhz
        # Samples may undershoot, but no launch is shorter than its busiest unit.
        floor_us = max(busy.get(unit, 0) for unit in ("HBM", "L2", Pipe.S.name, Pipe.V.name, Pipe.M.name))
        place = self._place(pending)
        events = tuple(_events(clock, place["start_us"] - begin / mhz))
        self._events += len(events)
        return LaunchProfile(
            launch.statement.kernel,
            blocks=launch.blocks,
            time_us=max((end - begin) / mhz, overhead_us + floor_us),
            overhead_us=overhead_us,
            uneven_us=(end - sum(ends) / len(ends)) / mhz,
            hbm_bytes=round((memory.hbm_bytes - before[0]) * scale),
            busy_us=busy,
            scalar_us=scalar_us,
            activities=activities,
            slots=launch.shape.kernel.slots,
            events=events,
            **place,
        )

    def _kernel(self, launch: Launched, *, reads_all: bool) -> TimedKernel:
        if (id(launch.statement), reads_all) not in self._by_statement:
            kernel, steering = launch.shape.kernel, self._steering
            variables = {core: steering.variables[kernel.name, core] for core in kernel.parts}
            true_reads = frozenset(
                id(read)
                for core, body in kernel.parts.items()
                for read in walk(body)
                if isinstance(read, Read)
                and (reads_all or steering.is_true(read, launch.buffers[read.buffer], variables[core]))
            )
            if (key := (kernel.name, true_reads)) not in self._kernels:
                self._kernels[key] = TimedKernel(launch.shape, variables, true_reads)
            self._by_statement[id(launch.statement), reads_all] = self._kernels[key]
        return self._by_statement[id(launch.statement), reads_all]

    def _runs(
        self, launch: Launched, kernel: TimedKernel, seen: Mapping[tuple[int, Processor], list[int]] | None
    ) -> CoreRuns:
        """`seen` has the values of each core's reads, in order, to use in place of the data."""
        views: dict[int, Array] = {}  # By the statement's id. The data stays as it is until the launch has been timed.

        def read(statement: Read, offset: int) -> int:
            buffer = launch.buffers[statement.buffer]
            if (elements := views.get(id(statement))) is None:
                elements = views[id(statement)] = self._data.elements(statement, buffer)
            if not 0 <= offset < len(elements):
                size = self._extents.sizes[buffer]
                raise outside("scalar read", element_access(statement), buffer, offset, size, statement.location)
            return int(elements.item(offset))

        def runs(block: int, processor: Processor, trips: Callable[[LoopTraits, range], TripRanges]) -> Runs:
            values = iter(() if seen is None else seen[block, processor])
            services = trips, read if seen is None else lambda *_: next(values)
            return kernel.cores[processor](*services, block, launch.blocks, processor.subblock, *launch.scalars)

        return runs


def _survey(launch: Launched, runs: CoreRuns) -> _Findings:
    efforts, instructions = Counter[Core](), 0
    dealt: Dealt = {}
    for number in range(_SURVEYED_BLOCKS):
        position = (number + 0.5) / _SURVEYED_BLOCKS
        for processor in launch.shape.processors:
            survey = Survey(position, dealt)
            for run, _ in runs(int(position * launch.blocks), processor, survey.trips):
                survey.effort += run.effort * survey.weight
                instructions += run.instructions * survey.weight
            efforts[processor.core] += survey.effort * launch.blocks // _SURVEYED_BLOCKS
    return _Findings(efforts, instructions * launch.blocks // _SURVEYED_BLOCKS, dealt)


def _work(runs: Mapping[StraightRun, float]) -> float:
    return sum(run.work * count for run, count in runs.items())


def _paces(seats: list[Seat]) -> Iterator[float]:
    """Cycles for each unit of skipped work, averaged over the seats whose ports are as crowded.

    A seat's own samples would multiply its luck in the queues for memory, and the unluckiest would set the time.
    """
    crowds = Counter(seat.port for seat in seats)
    for seat in seats:
        peers = [peer for peer in seats if crowds[peer.port] == crowds[seat.port] and peer.skipped_work]
        peers = peers or seats
        yield sum(peer.left_out for peer in peers) / sum(peer.skipped_work for peer in peers)


def _extrapolate(clock: LaunchClock, seats: list[Seat], *, vectors_follow_cube: bool) -> tuple[list[float], _Counts]:
    """When each seat of a sampled launch would have ended, and how often each run occurs in it.

    An audit takes every trip of a ragged loop. Where that is dear, and the same data sizes the work of both kinds of
    core, it follows only the cube. The vector cores are taken to do as much for each unit of its work as they did in
    the samples.
    """
    processors, thinning = clock.launch.shape.processors, clock.thinning / _AUDIT_DENSITY
    cube_work = _work({run: count for run, count in clock.counts.items() if run.core is Core.CUBE})
    in_proportion: _Counts = {}
    if vectors_follow_cube and thinning > 1 and cube_work:
        processors = [processor for processor in processors if processor.core is Core.CUBE]
        in_proportion = {run: count / cube_work for run, count in clock.counts.items() if run.core is Core.VECTOR}

    runs: _Counts = defaultdict(float)
    samples, ends = Samples({}), []
    for seat, pace in zip(seats, _paces(seats), strict=True):
        own: _Counts = defaultdict(float)
        for block, processor in product(seat.blocks, processors):
            audit = Audit(thinning, samples)
            for run, _ in clock.runs(block, processor, audit.trips):
                own[run] += audit.passage.weight
        audited = _work(own)
        own |= {run: share * audited for run, share in in_proportion.items()}
        for run, count in own.items():
            runs[run] += count
        ends.append(seat.end + pace * (_work(own) - seat.timed_work))
    return ends, runs


def _busy(target: Target, activities: tuple[Activity, ...], scalar_us: Mapping[Core, float]) -> dict[str, float]:
    pipes = defaultdict(float, {(Pipe.S, core): time for core, time in scalar_us.items()})
    for each in activities:
        pipes[each.pipe, each.core] += each.busy_us
    return {
        pipe.name: max(pipes.get((pipe, core), 0) / cores_of_kind(target, core) for core in Core) for pipe, _ in pipes
    }


def _events(clock: LaunchClock, origin_us: float) -> Iterator[Event]:
    def label(step: Step) -> tuple[str, str, str, Location | None]:
        name = "cube" if step.processor.core is Core.CUBE else f"vector {step.processor.subblock}"
        return name, step.pipe.name, step.name, step.location

    labels, mhz = Memo(label), clock.launch.shape.target.clock_mhz
    for block, spans in enumerate(clock.spans):
        for step, start, end in spans:
            yield Event(block, *labels[step], origin_us + start / mhz, origin_us + end / mhz)
