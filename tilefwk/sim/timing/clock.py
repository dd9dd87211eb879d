"""Times each launch: every pipe of every core keeps its own time, and the blocks meet in the memory system."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.errors import Location, TraceError
from tilefwk.ir.tile import Launch, Read, TileProgram, walk
from tilefwk.sim.execute import MACHINES, Execution, Machine
from tilefwk.sim.steps import Kind, Memo, Step
from tilefwk.sim.timing.costs import cycles, operations
from tilefwk.sim.timing.memory import MemorySystem
from tilefwk.sim.timing.profile import Profile
from tilefwk.sim.timing.records import Event, LaunchProfile
from tilefwk.sim.walk import (
    Block,
    BufferRanges,
    Channel,
    Launched,
    Observer,
    Transfer,
    channels_of_set,
    channels_of_wait,
)
from tilefwk.target import Core, Pipe

_EVENTS = 20_000  # A profile keeps every block's events until it has this many, then the first block's up to 10 times.

_WORK, _SET, _WAIT, _TRANSFER, _BARRIER, _CROSS_SET, _CROSS_WAIT = range(7)
_CODES = {
    Kind.INSTRUCTION: _WORK,
    Kind.SET: _SET,
    Kind.WAIT: _WAIT,
    Kind.BARRIER: _BARRIER,
    Kind.CROSS_SET: _CROSS_SET,
    Kind.CROSS_WAIT: _CROSS_WAIT,
}

_Entry: TypeAlias = tuple[int, int, int, float, int, Step]  # A code, the lane, its scalar lane, cycles and a flag.
_Span: TypeAlias = tuple[Step, float, float]
# A block being timed. It is sent its start, pauses at the time of each transfer, and returns its end.
_Timing: TypeAlias = Generator[float, float, float]


class Timer(Observer):
    def __init__(
        self, machine: Machine, extents: BufferRanges, data: Mapping[str, Array], run: Execution | None
    ) -> None:
        self.now = 0.0
        self.timeline: list[LaunchProfile] = []
        self._target, self._data, self._run = machine.walker.target, data, run
        self._rates = self._target.rates
        self._memory = MemorySystem(self._target, machine.walker.signature, extents)
        self._flags: Memo[tuple[int, int, int], int] = Memo(lambda _: len(self._flags))
        self._entries = Memo(self._entry)
        self._events = 0

    def _entry(self, step: Step) -> _Entry:
        code = _TRANSFER if step.window else _CODES[step.kind]
        cost = cycles(step, self._rates) if step.tiles else 0
        return code, step.lane, step.processor.lanes[Pipe.S], cost, self._flags[step.flag], step

    def compute(self, block: Block) -> None:
        if self._run:
            self._run.compute(block)

    def read(self, statement: Read, buffer: str, offset: int, *, on_host: bool) -> int:
        if on_host:
            self.now += self._rates.host_read_us * self._target.clock_mhz
        if buffer not in self._data:
            message = "this reads a tensor to decide what to do, so profile it with arrays that hold real data"
            raise TraceError(message, statement.location)
        return int(np.ndarray((), statement.dtype.numpy, self._data[buffer].reshape(-1).view(np.uint8), offset))

    def begin(self, launch: Launched) -> None:
        self._launch = launch
        self._blocks: list[tuple[list[list[_Entry]], list[Transfer]]] = []
        self._plans: dict[tuple[Step, ...], tuple[list[list[_Entry]], Counter[Step]]] = {}
        self._counts: Counter[Step] = Counter()
        self._transferring: dict[Step, float] = defaultdict(float)

    def block(self, block: Block) -> None:
        if self._run:
            self._run.block(block)
        steps = tuple(block.steps)
        if (plan := self._plans.get(steps)) is None:
            cores = self._launch.shape.processors
            parts = [[self._entries[step] for step in steps if step.processor is core] for core in cores]
            plan = self._plans[steps] = parts, Counter(steps)
        self._counts.update(plan[1])
        self._blocks.append((plan[0], block.transfers))

    def end(self) -> None:
        launch, target, memory = self._launch, self._target, self._memory
        cores = target.vector_cores if launch.shape.kernel.cube is None else target.cube_cores
        start, width = self.now, min(cores, launch.blocks)
        overhead = (self._rates.launch_us + self._rates.dispatch_us * width) * target.clock_mhz
        before = memory.hbm_bytes, memory.hbm_cycles, memory.l2_cycles

        instructions = sum(count for step, count in self._counts.items() if step.tiles)
        traced = launch.blocks if self._events + instructions <= _EVENTS else int(self._events < 10 * _EVENTS)
        spans: list[list[_Span]] = [[] for _ in range(traced)]
        waiting = (
            self._time_block(parts, transfers, spans[index] if index < traced else None)
            for index, (parts, transfers) in enumerate(self._blocks)
        )
        self.now = _share_cores(waiting, width, start + overhead)

        events = tuple(self._trace(spans))
        self._events += len(events)
        busy, lines = self._busy()
        busy["HBM"] = (memory.hbm_cycles - before[1]) / target.clock_mhz
        busy["L2"] = (memory.l2_cycles - before[2]) / target.clock_mhz
        work: Counter[str] = Counter()
        for step, count in self._counts.items():
            work[step.pipe.name] += count * operations(step) if step.tiles else 0
        self.timeline.append(
            LaunchProfile(
                launch.statement.kernel,
                launch.statement.location or launch.shape.kernel.location,
                launch.blocks,
                start_us=start / target.clock_mhz,
                time_us=(self.now - start) / target.clock_mhz,
                overhead_us=overhead / target.clock_mhz,
                gm_bytes=sum(step.window.placement.nbytes * n for step, n in self._counts.items() if step.window),
                hbm_bytes=round(memory.hbm_bytes - before[0]),
                operations=dict(+work),
                busy_us=busy,
                lines=lines,
                slots=launch.shape.kernel.slots,
                events=events,
            )
        )

    def _time_block(self, parts: list[list[_Entry]], transfers: list[Transfer], spans: list[_Span] | None) -> _Timing:
        """Advances the earliest of the block's cores, so that none books memory ahead of another."""
        end = begin = yield 0.0
        pending: dict[Channel, deque[float]] = defaultdict(deque)
        cores = [
            self._time_core(part, [t for t in transfers if t[0].processor is processor], begin, pending, spans)
            for part, processor in zip(parts, self._launch.shape.processors, strict=True)
        ]
        if len(cores) == 1:
            return (yield from cores[0])
        times = dict.fromkeys(cores, begin)
        while times:
            if (now := min(times.values())) < math.inf:
                yield now
            for core in [core for core, time in times.items() if time in (now, math.inf)]:
                try:
                    times[core] = next(core)
                except StopIteration as stop:
                    end = max(end, stop.value)
                    del times[core]
        return end

    def _time_core(
        self,
        plan: list[_Entry],
        transfers: list[Transfer],
        begin: float,
        pending: dict[Channel, deque[float]],
        spans: list[_Span] | None,
    ) -> Generator[float, float | None, float]:
        """Pauses at the time of each transfer, and at infinity while a cross-core flag is yet to be set."""
        processors, rates, move = self._launch.shape.processors, self._rates, self._memory.transfer
        free = [begin] * self._launch.shape.lanes  # When each lane can start something new,
        landed = free.copy()  # and when its transfers have arrived.
        flags, issue, windows = [begin] * len(self._flags), rates.issue_cycles, iter(transfers)
        for code, lane, scalar, cost, flag, step in plan:
            now = free[scalar] = free[scalar] + issue
            if free[lane] > now:
                now = free[lane]
            if code == _WORK:
                free[lane] = now + cost
                if spans is not None:
                    spans.append((step, now, now + cost))
            elif code == _SET:
                flags[flag] = landed[lane] if landed[lane] > now else now
            elif code == _WAIT:
                free[lane] = flags[flag] if flags[flag] > now else now
            elif code == _TRANSFER:
                yield now
                _, buffer, offset, _ = next(windows)
                free[lane], arrival = move(step, buffer, offset, now, cost)
                if lane == scalar:
                    free[lane] = arrival
                since, landed[lane] = max(now, landed[lane]), max(arrival, landed[lane])
                self._transferring[step] += landed[lane] - since
                if spans is not None:
                    spans.append((step, since, landed[lane]))
            elif code == _BARRIER:
                free[lane] = max(now, landed[lane])
            elif code == _CROSS_SET:
                for channel in channels_of_set(step, processors):
                    pending[channel].append(max(now, landed[lane]) + rates.cross_flag_latency)
            else:
                while not (channels := channels_of_wait(step, processors, pending.get)):
                    yield math.inf
                free[lane] = max(now, *(pending[channel].popleft() for channel in channels))
        return max(begin, *free, *landed)

    def _busy(self) -> tuple[dict[str, float], dict[tuple[Location | None, str], float]]:
        target = self._target
        cores = {Core.CUBE: target.cube_cores, Core.VECTOR: target.vector_cores}
        pipes: dict[tuple[str, Core], float] = defaultdict(float)
        lines: dict[tuple[Location | None, str], float] = defaultdict(float)
        for step, count in self._counts.items():
            core = step.processor.core
            scale = 1 / (cores[core] * target.clock_mhz)
            pipes[Pipe.S.name, core] += count * self._rates.issue_cycles * scale
            if time := (self._transferring[step] if step.window else count * self._entries[step][3]) * scale:
                pipes[step.pipe.name, core] += time
                lines[step.location, step.pipe.name] += time
        return {pipe: max(pipes.get((pipe, core), 0) for core in Core) for pipe, _ in pipes}, dict(lines)

    def _trace(self, spans: list[list[_Span]]) -> Iterator[Event]:
        def label(step: Step) -> tuple[str, str, str, Location | None]:
            name = "cube" if step.processor.core is Core.CUBE else f"vector {step.processor.subblock}"
            return name, step.pipe.name, step.name, step.location

        labels, clock = Memo(label), self._target.clock_mhz
        for block, its_spans in enumerate(spans):
            for step, start, end in its_spans:
                yield Event(block, *labels[step], start / clock, end / clock)


def _share_cores(blocks: Iterator[_Timing], cores: int, start: float) -> float:
    """Runs each block on the first core that is free, always advancing the one that is earliest. Gives the last end."""
    # The middle element breaks ties, and a core with no block is free at its time.
    queue: list[tuple[float, int, _Timing | None]] = [(start, core, None) for core in range(cores)]
    now = start
    while queue:
        now, core, block = queue[0]
        if block is None:
            if (block := next(blocks, None)) is None:
                heapq.heappop(queue)
                continue
            next(block)
        try:
            heapq.heapreplace(queue, (block.send(now), core, block))
        except StopIteration as stop:
            heapq.heapreplace(queue, (stop.value, core, None))
    return now


def _reads_own_results(program: TileProgram) -> bool:
    """Whether a scalar read could see something that the program computes."""
    signature, kernels = program.signature, {kernel.name: kernel for kernel in program.kernels}
    read = set()
    for statement in walk(program.host):
        if isinstance(statement, Read):
            read.add(statement.buffer)
        elif isinstance(statement, Launch):
            kernel = kernels[statement.kernel]
            names = dict(zip(kernel.buffers, statement.buffers, strict=True))
            read.update(names[s.buffer] for body in kernel.parts.values() for s in walk(body) if isinstance(s, Read))
    computed = {*signature.written, *(result.name for result in signature.results)}
    computed.update(temporary.name for temporary in program.temporaries)
    return not read.isdisjoint(computed)


def profile(
    program: TileProgram, scalars: Mapping[str, int | float], arrays: Mapping[str, Array] | None = None
) -> Profile:
    """The modelled timing of one call, with L2 empty at its start.

    `arrays` holds the arguments, and is needed only if the program reads them to decide what to do. They are left
    unchanged. Nothing is computed unless such a read depends on it, and hazards are not looked for.
    """
    signature = program.signature
    with MACHINES.borrow(program) as machine, np.errstate(all="ignore"):
        values = machine.walker.values(scalars)
        extents = machine.walker.extents(values)
        data, run = {**machine.constants, **(arrays or {})}, None
        computes = _reads_own_results(program)
        if computes and all(argument.name in data for argument in signature.arguments):
            data.update({name: data[name].copy() for name in signature.written})
            data.update({result.name: np.empty(extents.sizes[result.name], np.uint8) for result in signature.results})
            data = machine.memory(data, extents, poisoned=True)
            run = Execution(machine, data, extents)
        elif computes:
            data = {}
        timer = Timer(machine, extents, data, run)
        machine.walker.walk(values, extents, timer)
    return Profile(signature.name, program.target, timer.now / program.target.clock_mhz, tuple(timer.timeline))
