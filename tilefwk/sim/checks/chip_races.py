"""Finds races on chip and misused flags in one block, with vector clocks.

A step's time is its position in the block. Each lane has a clock: for every lane, the time up to which that lane's
work is certain to be over before this one starts anything more. Only flags and barriers move clocks, so a verdict
holds for every timing that the device might choose.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TypeAlias

from tilefwk.errors import HazardError
from tilefwk.sim.checks.regions import ByteRegion, Regions
from tilefwk.sim.geometry import Footprint
from tilefwk.sim.steps import KernelShape, Kind, Memo, OperandUse, Processor, Step
from tilefwk.sim.walk import Channel, channels_of_set, channels_of_wait
from tilefwk.target import FRACTAL_ROWS, Architecture, Pipe
from tilefwk.target.isa.record import Role

Clock: TypeAlias = list[int]  # Never changed once made, so it can be kept without a copy.
Moment: TypeAlias = tuple[int, Clock]  # A step's time, and its lane's clock then.


def in_order(earlier: Step, later: Step, arch: Architecture) -> bool:
    """Whether two steps that touch the same bytes are safe with no synchronisation."""
    if earlier.lane != later.lane:
        return False
    if earlier.pipe is Pipe.M:
        result = earlier.tiles[0].placement
        return -(-result.rows // FRACTAL_ROWS) * -(-result.cols // FRACTAL_ROWS) >= arch.in_order_fractals
    return earlier.pipe in arch.in_order_pipes


def remedy(earlier: Step, later: Step) -> str:
    if earlier.processor is not later.processor:
        return f"{earlier.processor} must set a cross-core flag on {earlier.pipe}, and {later.processor} wait for it"
    if earlier.pipe is later.pipe:
        return f"put pipe_barrier({later.pipe}) between them"
    return f"put set_flag({earlier.pipe}, {later.pipe}) and its wait_flag between them"


def verb(access: OperandUse) -> str:
    return "reads" if access.role is Role.READ else "writes"


def quote(earlier: Step, later: Step) -> str:
    """The other party's line. An error quotes its own."""
    text = earlier.location.text if earlier.location and earlier.location != later.location else ""
    return text and f"\n    {text}"


class _History(ByteRegion):
    """The last write of a region, and each lane's last read since."""

    __slots__ = ("reads", "write_lane", "write_time")

    def __init__(self, access: OperandUse) -> None:
        super().__init__(access)
        self.write_lane = self.write_time = 0
        self.reads: dict[int, int] = {}


def _join(a: Clock, b: Clock) -> Clock:
    return [x if x > y else y for x, y in zip(a, b, strict=False)]


def _advanced(clock: Clock, lane: int, time: int) -> Clock:
    clock = clock.copy()
    clock[lane] = time
    return clock


class BlockOrder:
    """Checks the steps of one block. `moments` then says when each step with a window ran, for the check of GM."""

    def __init__(self, shape: KernelShape, steps: Sequence[Step]) -> None:
        self.moments: list[Moment] = []
        self._processors = shape.processors
        self._arch = shape.target.arch
        self._steps = steps
        self._clocks: list[Clock] = [[0] * shape.lanes] * shape.lanes
        self._regions = Regions(_History)
        self._raised: dict[tuple[int, int, int], Clock] = {}
        self._waited: dict[tuple[int, int, int], int] = {}
        self._pending: dict[Channel, deque[tuple[int, Clock]]] = defaultdict(deque)
        # The times of the latest sets of each counter, and of the waits that took them.
        self._taken: dict[Channel, deque[tuple[int, int]]] = defaultdict(
            lambda: deque(maxlen=self._arch.max_pending_cross_flags)
        )
        self._check()

    def _at(self, time: int) -> Step:
        return self._steps[time - 1]

    def _plan(self, step: Step) -> tuple[list[_History], list[_History]]:
        regions = [(tile.role is Role.READ, self._regions.of(tile)) for tile in step.tiles]
        return [region for read, region in regions if read], [region for read, region in regions if not read]

    def _check(self) -> None:
        clocks, raised, waited, plans = self._clocks, self._raised, self._waited, Memo(self._plan)
        instruction, set_flag, wait_flag, barrier = Kind.INSTRUCTION, Kind.SET, Kind.WAIT, Kind.BARRIER
        for now, step in enumerate(self._steps, 1):
            kind, lane = step.kind, step.lane
            clock = clocks[lane]
            if kind is instruction:
                self._touch(now, step, clock, *plans[step])
            elif kind is set_flag:
                if step.flag in raised or waited.get(step.flag, 0) > clock[step.flag[1]]:
                    raise self._set_twice(step)
                raised[step.flag] = _advanced(clock, lane, now)
            elif kind is wait_flag:
                if step.flag not in raised:
                    message = f"deadlock: no set_flag before it is left for {step.name} on {step.processor}"
                    raise HazardError(message, step.location)
                waited[step.flag] = now
                if step.pipe is Pipe.S:
                    self._stall(step.processor, raised.pop(step.flag))
                else:
                    clocks[lane] = _join(clock, raised.pop(step.flag))
            elif kind is barrier:
                clocks[lane] = _advanced(clock, lane, now)
            elif kind is Kind.READ:
                self.moments.append((now, clock))
                self._stall(step.processor, _advanced(clock, lane, now))
            elif kind is Kind.CROSS_SET:
                self._cross_set(now, step)
            else:
                self._cross_wait(now, step)

    def _touch(self, now: int, step: Step, clock: Clock, reads: list[_History], writes: list[_History]) -> None:
        for region in writes:
            for other in region.overlaps:
                if other.write_time > clock[other.write_lane]:
                    self._race(other.write_time, other, "writes", step, region, "writes")
                for lane, time in other.reads.items():
                    if time > clock[lane]:
                        self._race(time, other, "reads", step, region, "writes")
        for region in reads:
            for other in region.overlaps:
                if other.write_time > clock[other.write_lane]:
                    self._race(other.write_time, other, "writes", step, region, "reads")
            region.reads[step.lane] = now
        for region in writes:
            region.write_lane, region.write_time = step.lane, now
            region.reads.clear()
        if step.window:
            self.moments.append((now, clock))

    def _race(self, time: int, theirs: ByteRegion, did: str, step: Step, ours: ByteRegion, does: str) -> None:
        earlier = self._at(time)
        if in_order(earlier, step, self._arch):
            return
        byte = ours.access.footprint.first_shared(theirs.access.footprint)
        raise HazardError(
            f"race at {ours.access.space} byte {byte}: {step.name} on {step.pipe} {does} "
            f"'{_slot(step, ours.access.footprint)}' while {earlier} still {did} "
            f"'{_slot(earlier, theirs.access.footprint)}'; {remedy(earlier, step)}{quote(earlier, step)}",
            step.location,
        )

    def _stall(self, processor: Processor, clock: Clock) -> None:
        """What the scalar unit waits for is over before anything that it issues later."""
        for lane in processor.lanes.values():
            self._clocks[lane] = _join(self._clocks[lane], clock)

    def _set_twice(self, step: Step) -> HazardError:
        if step.flag in self._raised:
            earlier = self._at(self._raised[step.flag][step.lane])
            problem = f"no wait_flag has cleared the earlier {earlier}"
        else:
            earlier = self._at(self._waited[step.flag])
            problem = (
                f"{step.pipe} may get here before {earlier} has cleared it; it needs a flag back from {earlier.pipe}"
            )
        return HazardError(f"{step.name} sets a flag twice, which can hang the core: {problem}", step.location)

    def _cross_set(self, now: int, step: Step) -> None:
        clock = self._clocks[step.lane]
        for channel in channels_of_set(step, self._processors):
            open_sets = [time for time, waited in self._taken[channel] if waited > clock[self._at(waited).lane]]
            open_sets += [time for time, _ in self._pending[channel]]
            if len(open_sets) >= self._arch.max_pending_cross_flags:
                raise HazardError(
                    f"{step.name} may make more than {self._arch.max_pending_cross_flags} pending, since nothing holds "
                    f"{step.processor} back until {channel[1]} has waited; it needs a flag coming back",
                    step.location,
                )
            for time in open_sets:
                if (earlier := self._at(time)).lane != step.lane and time > clock[earlier.lane]:
                    raise HazardError(
                        f"{step.name} on {step.pipe} may overtake {earlier} on {earlier.pipe} and release the wait "
                        "meant for that; give each pipe its own flag",
                        step.location,
                    )
            self._pending[channel].append((now, _advanced(clock, step.lane, now)))

    def _cross_wait(self, now: int, step: Step) -> None:
        clock = self._clocks[step.lane]
        for channel in channels_of_wait(step, self._processors, self._pending.get):
            time, theirs = self._pending[channel].popleft()
            self._taken[channel].append((time, now))
            clock = _join(clock, theirs)
        if step.pipe is Pipe.S:
            self._stall(step.processor, _advanced(clock, step.lane, now))
        else:
            self._clocks[step.lane] = clock

    def check_flags_cleared(self) -> None:
        left = [clock[flag[0]] for flag, clock in self._raised.items()]
        left += [time for pending in self._pending.values() for time, _ in pending]
        if left:
            step = self._at(min(left))
            raise HazardError(
                f"{step.name} on {step.processor} is left set when the kernel ends, and would carry into the next; "
                "every set needs its wait",
                step.location,
            )


def _slot(step: Step, footprint: Footprint) -> str:
    return next(tile.name for tile in step.tiles if tile.footprint == footprint)
