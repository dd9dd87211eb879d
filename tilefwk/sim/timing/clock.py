"""Times one launch: every pipe of every core keeps its own time, and the blocks meet in the memory system.

Where trips are skipped, the clocks run as if the loop were that much shorter, so that the cores stay in step. Each core
keeps count of the time that it has left out.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import TypeAlias

from tilefwk.errors import Error, HazardError
from tilefwk.ir.tile import Read
from tilefwk.sim.steps import Memo, Processor, Step
from tilefwk.sim.timing.memory import Bandwidth, MemorySystem, Route
from tilefwk.sim.timing.runs import BARRIER, CROSS_SET, READ, SET, STALL, TRANSFER, WAIT, WORK, StraightRun
from tilefwk.sim.timing.sampling import Dealt, LoopTraits, Sampler, Samples, TripRanges
from tilefwk.sim.walk import Channel, Launched, channels_of_set, choices_of_wait, outside
from tilefwk.target import Core, Pipe

_SCALAR_LINE_BYTES = 64
_SCALAR_LINES = 512
_STUCK, _ENDED = -1, -2  # What a core gives in place of a time.
_WINDOWED = TRANSFER, READ

Span: TypeAlias = tuple[Step, float, float]
Runs: TypeAlias = Iterator[tuple[StraightRun, tuple[int, ...]]]
# The runs of one core of one block, given what chooses its trips.
CoreRuns: TypeAlias = Callable[[int, Processor, Callable[[LoopTraits, range], TripRanges]], Runs]


@dataclass
class Seat:
    """The cores that run one block at a time, and what they have done."""

    port: Bandwidth
    end: float
    blocks: list[int] = field(default_factory=list)
    left_out: float = 0  # Cycles, in skipped trips.
    timed_work: float = 0
    skipped_work: float = 0  # As the samples stand for it.


class LaunchClock:
    """Runs each block on the first core that is free, and always advances the core that is earliest."""

    def __init__(
        self, launch: Launched, runs: CoreRuns, memory: MemorySystem, thinning: float, cube_share: float, dealt: Dealt
    ) -> None:
        self.launch, self.runs, self.memory, self.thinning = launch, runs, memory, thinning
        self.cube_share = cube_share
        self.samples = Samples(dealt)
        self.counts: dict[StraightRun, float] = defaultdict(float)  # With those that the samples stand for.
        self.routes = Memo[Step, Route](lambda step: memory.route(step, launch.buffers))
        self.spans: list[list[Span]] = []
        self.effort = 0
        self.left_out: dict[Core, float] = defaultdict(float)  # By each kind of core, in the blocks that have ended.
        processors = launch.shape.processors
        self.sets = Memo[Step, list[Channel]](lambda step: channels_of_set(step, processors))
        self.waits = Memo[Step, list[list[Channel]]](lambda step: choices_of_wait(step, processors))
        self._queue: list[tuple[float, int, _CoreClock]] = []
        self._order = count()  # Breaks ties.

    def time(self, start: float, width: int, traced: int) -> list[Seat]:
        """`width` blocks run at once, and the first `traced` keep their spans."""
        self.spans = [[] for _ in range(traced)]
        waiting, queue = iter(range(self.launch.blocks)), self._queue
        seats = [Seat(self.memory.port(core), start) for core in range(width)]
        running = [_BlockClock(self, next(waiting), seat) for seat in seats]
        while queue:
            _, order, core = heapq.heappop(queue)
            while (time := next(core.ticks, _ENDED)) >= 0:
                _, order, core = heapq.heappushpop(queue, (time, order, core))
            if time == _ENDED:
                block, seat = core.block, core.block.seat
                block.ended.append(core)
                seat.end = max(seat.end, core.front())
                if len(block.ended) == len(self.launch.shape.processors):
                    seat.left_out = block.true_end() - seat.end
                    if (index := next(waiting, None)) is not None:
                        running.append(_BlockClock(self, index, seat))
        for block in running:
            if waits := list(block.stuck.values()):
                stuck = "; ".join(f"{wait.processor} is stuck in {wait}" for wait in waits)
                raise HazardError(
                    f"deadlock in block {block.index}: {stuck}, and no core will set it", waits[0].location
                )
        return seats

    def schedule(self, core: _CoreClock, time: float) -> None:
        heapq.heappush(self._queue, (time, next(self._order), core))


def _outside(step: Step, route: Route, offset: int) -> Error:
    assert step.window
    element, size = offset // route.itemsize, route.last + step.span
    return outside(step.name, step.window, route.buffer, element, size, step.location)


class _BlockClock:
    def __init__(self, clock: LaunchClock, index: int, seat: Seat) -> None:
        self._clock, self.index, self.seat = clock, index, seat
        seat.blocks.append(index)
        self.signals: dict[Channel, deque[tuple[float, float]]] = defaultdict(deque)  # When, and the sender's lag.
        self.stuck: dict[_CoreClock, Step] = {}
        self.ended: list[_CoreClock] = []
        for processor in clock.launch.shape.processors:
            clock.schedule(_CoreClock(clock, self, processor, seat.end, seat.left_out), seat.end)

    def true_end(self) -> float:
        """Each core has its own estimate of the trips that all of them skipped, and the slower kind sets the pace.

        The faster may still be working off a backlog in a sample. Which is slower is judged over the whole launch,
        since the greatest of one block's estimates would be the noisiest.
        """
        estimates: dict[Core, list[float]] = defaultdict(list)
        for core in self.ended:
            estimates[core.kind].append(core.left_out)
        totals = self._clock.left_out
        for kind, cycles in estimates.items():
            totals[kind] += fmean(cycles)
        slower = max(estimates, key=totals.__getitem__)
        return max(core.elapsed() - core.left_out for core in self.ended) + fmean(estimates[slower])


class _CoreClock(Sampler):
    def __init__(
        self, clock: LaunchClock, block: _BlockClock, processor: Processor, start: float, left_out: float
    ) -> None:
        super().__init__(clock.thinning, clock.samples, clock.cube_share if processor.core is Core.CUBE else 1)
        self.block, self.kind, self._clock, self._processor = block, processor.core, clock, processor
        self._free = [start] * clock.launch.shape.lanes  # When each lane can start something new,
        self._landed = self._free.copy()  # and when its transfers have arrived.
        self._flags: dict[float, float] = defaultdict(float)  # When each was last set.
        self.left_out = left_out  # In loops that the block's other cores have shortened too.
        self._lag = 0.0  # In loops of its own, which delays any core that waits for it.
        self._lines: dict[tuple[str, int], None] = {}  # The scalar unit's data cache, oldest first.
        self.ticks = self._ticks(start)

    def front(self) -> float:
        return max(*self._free, *self._landed)

    def elapsed(self) -> float:
        return self.front() + self._lag + self.left_out

    @contextmanager
    def charging(self, repeats: float, traits: LoopTraits) -> Iterator[None]:
        """A sample is measured on the lanes that it uses, since longer work on another would hide it."""
        before, credited = (*self._free, *self._landed), self._lag + self.left_out
        yield
        used = [(start, end) for start, end in zip(before, (*self._free, *self._landed), strict=True) if end > start]
        if not repeats or not used:
            return
        start, end = map(max, zip(*used, strict=True))
        taken = end - start
        if traits.looks_up:  # One late arrival before the sample would hide the scalar unit's stalls in it.
            scalar = self._processor.lanes[Pipe.S]
            taken = max(taken, self._free[scalar] - before[scalar])
        cycles = repeats * (taken + self._lag + self.left_out - credited)
        if traits.shared:
            self.left_out += cycles
        else:
            self._lag += cycles
        if self.front() > end:
            self._overlap(end, cycles)

    def _overlap(self, now: float, cycles: float) -> None:
        """Work that is still in flight goes on while the skipped trips run."""

        def sooner(time: float) -> float:
            return max(time - cycles, min(time, now))

        self._free[:], self._landed[:] = map(sooner, self._free), map(sooner, self._landed)
        self._flags.update({flag: sooner(time) for flag, time in self._flags.items()})

    def _ticks(self, start: float) -> Iterator[float]:
        """Pauses at the time of each transfer and at its end, and while a cross-core flag is not yet set."""
        clock, block, free, landed, flags = self._clock, self.block, self._free, self._landed, self._flags
        routes, counts, move = clock.routes, clock.counts, clock.memory.transfer
        spans = clock.spans[block.index] if block.index < len(clock.spans) else None
        port, timed_work, all_work = block.seat.port, 0.0, 0.0
        scalar, issued, effort = self._processor.lanes[Pipe.S], start, 0
        for run, offsets in clock.runs(block.index, self._processor, self.trips):
            passage, windows = self.passage, iter(offsets)
            weight = passage.weight
            counts[run] += weight
            effort += run.effort
            timed_work += run.work
            all_work += run.work * weight
            for code, lane, issue, cost, detail, step in run.merged if spans is None else run.entries:
                issued += issue
                now = free[lane]
                if code == WORK:
                    now += cost
                    free[lane] = now = now if now > issued + detail else issued + detail
                    if spans is not None and step.tiles:
                        self._record(spans, step, now - cost, now)
                    continue
                if issued > now:
                    now = issued
                if code == SET:
                    flags[detail] = landed[lane] if landed[lane] > now else now
                elif code == WAIT:
                    free[lane] = flags[detail] if flags[detail] > now else now
                    if lane == scalar:
                        issued = free[lane]
                elif code in _WINDOWED:
                    route = routes[step]
                    if not 0 <= (offset := next(windows) * route.itemsize) <= route.last:
                        raise _outside(step, route, offset)
                    if code == READ and self._is_cached(step, route.buffer, offset):
                        arrival = now + cost
                    else:
                        yield now
                        free[lane], arrival = move(port, route, offset, now, cost, detail, passage)
                    if code == READ:
                        free[lane] = issued = arrival
                    since = landed[lane] if landed[lane] > now else now
                    landed[lane] = arrival = arrival if arrival > since else since
                    route.busy += (arrival - since) * weight
                    if spans is not None:
                        self._record(spans, step, since, arrival)
                elif code == BARRIER:
                    free[lane] = max(now, landed[lane])
                elif code == STALL:
                    free[lane] = issued = now + cost
                    if spans is not None:
                        self._record(spans, step, now, issued)
                elif code == CROSS_SET:
                    self._signal(step, max(now, landed[lane]) + cost)
                else:
                    while (arrival := self._receive(step, now)) == _STUCK:
                        block.stuck[self] = step
                        yield _STUCK
                    free[lane] = arrival
                    if lane == scalar:
                        issued = arrival
            free[scalar] = issued = issued + run.rest
            self.resumes_lookups = False
        clock.effort += effort
        block.seat.timed_work += timed_work
        block.seat.skipped_work += all_work - timed_work
        yield self.front()

    def _record(self, spans: list[Span], step: Step, start: float, end: float) -> None:
        spans.append((step, start + self._lag + self.left_out, end + self._lag + self.left_out))

    def _is_cached(self, step: Step, buffer: str, offset: int) -> bool:
        assert isinstance(step.statement, Read)
        line, lines = (buffer, offset // _SCALAR_LINE_BYTES), self._lines
        if line in lines:
            return not step.statement.refresh
        lines[line] = None
        if len(lines) > _SCALAR_LINES:
            del lines[next(iter(lines))]
        return self.resumes_lookups and not step.statement.refresh

    def _signal(self, step: Step, arrival: float) -> None:
        for channel in self._clock.sets[step]:
            self.block.signals[channel].append((arrival, self._lag))
        while self.block.stuck:
            self._clock.schedule(self.block.stuck.popitem()[0], 0)

    def _receive(self, step: Step, now: float) -> float:
        """When a wait for a cross-core flag ends, or _STUCK if that is not known yet."""
        signals = self.block.signals
        for channels in self._clock.waits[step]:
            if all(map(signals.get, channels)):
                break
        else:
            return _STUCK
        arrivals, lags = zip(*[signals[channel].popleft() for channel in channels], strict=True)
        if self._lag or any(lags):
            front = self.front()
            self._lag = max(front + self._lag, *map(sum, zip(arrivals, lags, strict=True))) - max(front, *arrivals)
        return float(max(now, *arrivals))
