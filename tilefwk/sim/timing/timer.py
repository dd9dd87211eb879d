"""Times a call, launch by launch, with a bounded effort."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.errors import HazardError, Location
from tilefwk.ir.tile import Read, TileProgram, walk
from tilefwk.sim.execute import MACHINES, Machine
from tilefwk.sim.steps import Memo, Processor, Step, element_access
from tilefwk.sim.timing.clock import CoreRuns, LaunchClock, Runs
from tilefwk.sim.timing.costs import launch_us, operations
from tilefwk.sim.timing.memory import MemorySystem
from tilefwk.sim.timing.profile import Profile
from tilefwk.sim.timing.records import Event, LaunchProfile
from tilefwk.sim.timing.runs import TimedKernel
from tilefwk.sim.timing.sampling import LoopTraits, Stretches, Survey
from tilefwk.sim.timing.steering import Steering, SteeringData
from tilefwk.sim.translate import blame
from tilefwk.sim.walk import Launched, outside
from tilefwk.target import Core, Pipe

_EVENTS = 20_000  # A profile keeps every block's events until it has this many, then the first block's up to 10 times.
_EFFORT = 2_400_000  # For a whole call. A launch may take a third of what is left,
_LEAST_EFFORT = 40_000  # and always this much.
_SURVEYED_BLOCKS = 6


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
        self._least_effort = min(effort, _LEAST_EFFORT)
        self._values = self._walker.values(scalars)
        self._extents = self._walker.extents(self._values)
        self._steering = Steering(program)
        self._data = SteeringData(self._steering, machine, self._extents, arrays)
        self._memory = MemorySystem(program.target, program.signature, self._extents)
        self._kernels: dict[tuple[str, frozenset[int]], TimedKernel] = {}
        self._by_statement: dict[int, TimedKernel] = {}
        self._timed: dict[object, list[LaunchProfile]] = defaultdict(list)
        self._clock = 0.0  # The memory system's time, which leaves out what was skipped.
        self._events = 0

    def profile(self) -> Profile:
        timeline, busy_us, read_us = [], 0.0, self._target.rates.host_read_us
        for launch in self._walker.launches(self._values, self._extents, self._data):
            timeline.append(self._launch(launch, busy_us + self._data.host_reads * read_us))
            busy_us += timeline[-1].time_us
        time_us = busy_us + self._data.host_reads * read_us
        return Profile(self._walker.signature.name, self._target, time_us, tuple(timeline))

    def _launch(self, launch: Launched, start_us: float) -> LaunchProfile:
        seen = self._data.run(launch)
        kernel = self._kernel(launch, is_computed=seen is not None)
        alike = self._timed[_likeness(launch, kernel)]
        location = launch.statement.location or launch.shape.kernel.location
        if self._effort < 3 * self._least_effort and len(alike) > 1:  # The first may have found L2 cold.
            return replace(alike[-1], start_us=start_us, location=location, events=())

        runs = self._runs(launch, kernel, seen)
        effort, instructions = _survey(launch, runs) if seen is None else (0, self._data.instructions)
        allowed = max(self._effort / 3, self._least_effort)
        traced = launch.blocks if self._events + instructions <= _EVENTS else int(self._events < 10 * _EVENTS)

        target, memory, mhz = self._target, self._memory, self._target.clock_mhz
        width = min(launch.blocks, target.vector_cores if launch.shape.kernel.cube is None else target.cube_cores)
        overhead_us = launch_us(launch.shape.kernel, width, target.rates)
        before = memory.hbm_bytes, memory.hbm_cycles, memory.l2_cycles
        clock = LaunchClock(launch, runs, memory, self._extents.sizes, effort / allowed)
        begin = self._clock
        self._clock, end = clock.time(begin + overhead_us * mhz, width, traced)
        self._effort -= clock.effort

        events = tuple(_events(clock, start_us - begin / mhz))
        self._events += len(events)
        counts: dict[Step, float] = defaultdict(float)
        for run, count in clock.counts.items():
            for *_, step in run.entries:
                counts[step] += count
        work: Counter[str] = Counter()
        for step, count in counts.items():
            work[step.pipe.name] += round(count * operations(step)) if step.tiles else 0
        busy, lines = _busy(clock)
        busy["HBM"], busy["L2"] = (memory.hbm_cycles - before[1]) / mhz, (memory.l2_cycles - before[2]) / mhz
        alike.append(
            LaunchProfile(
                launch.statement.kernel,
                location,
                launch.blocks,
                start_us=start_us,
                time_us=max((end - begin) / mhz, overhead_us + max(busy["HBM"], busy["L2"])),  # Samples may undershoot.
                overhead_us=overhead_us,
                gm_bytes=round(sum(step.window.placement.nbytes * n for step, n in counts.items() if step.window)),
                hbm_bytes=round(memory.hbm_bytes - before[0]),
                operations=dict(+work),
                busy_us=busy,
                lines=lines,
                slots=launch.shape.kernel.slots,
                events=events,
            )
        )
        return alike[-1]

    def _kernel(self, launch: Launched, *, is_computed: bool) -> TimedKernel:
        if id(launch.statement) not in self._by_statement:
            kernel, steering = launch.shape.kernel, self._steering
            variables = {core: steering.variables[kernel.name, core] for core in kernel.parts}
            true_reads = frozenset(
                id(read)
                for core, body in kernel.parts.items()
                for read in walk(body)
                if isinstance(read, Read)
                and (is_computed or steering.is_true(read, launch.buffers[read.buffer], variables[core]))
            )
            if (key := (kernel.name, true_reads)) not in self._kernels:
                self._kernels[key] = TimedKernel(launch.shape, variables, true_reads)
            self._by_statement[id(launch.statement)] = self._kernels[key]
        return self._by_statement[id(launch.statement)]

    def _runs(
        self, launch: Launched, kernel: TimedKernel, seen: Mapping[tuple[int, Processor], list[int]] | None
    ) -> CoreRuns:
        """A launch that has been computed may have overwritten what it read, so it is given the values that it saw."""

        def read(statement: Read, offset: int) -> int:
            buffer, itemsize = launch.buffers[statement.buffer], statement.dtype.itemsize
            if not 0 <= offset < (size := self._extents.sizes[buffer]) // itemsize:
                raise outside("scalar read", element_access(statement), buffer, offset, size, statement.location)
            return self._data.element(statement, buffer, offset * itemsize)

        def runs(block: int, processor: Processor, trips: Callable[[LoopTraits, range], Stretches]) -> Runs:
            values = iter(() if seen is None else seen[block, processor])
            services = trips, read if seen is None else lambda *_: next(values)
            return kernel.cores[processor](*services, block, launch.blocks, processor.subblock, *launch.scalars)

        return runs


def _likeness(launch: Launched, kernel: TimedKernel) -> object:
    """The same for launches that do the same work, wherever in memory."""
    sizing = set().union(*(variables.sizing for variables in kernel.variables.values()))
    scalars = zip(launch.shape.kernel.scalars, launch.scalars, strict=True)
    values = tuple(value for scalar, value in scalars if scalar.name in sizing)
    return object() if kernel.is_sized_by_data else (kernel, launch.blocks, values)


def _survey(launch: Launched, runs: CoreRuns) -> tuple[float, float]:
    """Estimates of the effort of timing a launch in full, and of its instructions."""
    effort = instructions = 0.0
    for turn in range(_SURVEYED_BLOCKS):
        position = (turn + 0.5) / _SURVEYED_BLOCKS
        for processor in launch.shape.processors:
            survey = Survey(position)
            for run, _ in runs(int(position * launch.blocks), processor, survey.trips):
                effort += run.effort * survey.weight
                instructions += run.instructions * survey.weight
    return effort * launch.blocks / _SURVEYED_BLOCKS, instructions * launch.blocks / _SURVEYED_BLOCKS


def _busy(clock: LaunchClock) -> tuple[dict[str, float], dict[tuple[Location | None, str], float]]:
    target = clock.launch.shape.target
    scales = {Core.CUBE: target.cube_cores * target.clock_mhz, Core.VECTOR: target.vector_cores * target.clock_mhz}
    pipes: dict[tuple[str, Core], float] = defaultdict(float)
    lines: dict[tuple[Location | None, str], float] = defaultdict(float)
    cycles = defaultdict(float, clock.transferring)
    for run, count in clock.counts.items():
        pipes[Pipe.S.name, run.core] += count * (run.rest + sum(entry[2] for entry in run.entries)) / scales[run.core]
        for _, _, _, cost, _, step in run.entries:
            if step.tiles and not step.window:
                cycles[step] += count * cost
    for step, total in cycles.items():
        if time := total / scales[step.processor.core]:
            pipes[step.pipe.name, step.processor.core] += time
            lines[step.location, step.pipe.name] += time
    return {pipe: max(pipes.get((pipe, core), 0) for core in Core) for pipe, _ in pipes}, dict(lines)


def _events(clock: LaunchClock, origin_us: float) -> Iterator[Event]:
    def label(step: Step) -> tuple[str, str, str, Location | None]:
        name = "cube" if step.processor.core is Core.CUBE else f"vector {step.processor.subblock}"
        return name, step.pipe.name, step.name, step.location

    labels, mhz = Memo(label), clock.launch.shape.target.clock_mhz
    for block, spans in enumerate(clock.spans):
        for step, start, end in spans:
            yield Event(block, *labels[step], origin_us + start / mhz, origin_us + end / mhz)
