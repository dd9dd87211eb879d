"""A second opinion on a tile program's run, by brute force: whether anything races, or reads another slot's bytes.

It takes the simulator's list of steps and none of its checks. Sets of bytes and sets of steps are both ints, one bit
a member, and nothing is ever forgotten. The program's shapes must be static, and its control flow must not read data.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from functools import lru_cache

from tilefwk.ir.tile import TileProgram
from tilefwk.sim.geometry import Footprint
from tilefwk.sim.steps import Kind, Step
from tilefwk.sim.walk import Block, Launched, Observer, Walker, channels_of_set, channels_of_wait
from tilefwk.target import Pipe, Space
from tilefwk.target.isa.record import Role


@lru_cache(maxsize=1024)
def _bytes_of(footprint: Footprint) -> int:
    run = (1 << footprint.length) - 1
    return sum(run << row * footprint.pitch for row in range(footprint.runs)) << footprint.start


def _waits_for_its_own_pipe(step: Step) -> bool:
    if step.pipe is not Pipe.M:
        return step.pipe is Pipe.MTE1
    rows, cols = step.tiles[0].placement.shape
    return -(-rows // 16) * -(-cols // 16) >= 10


class Audit(Observer):
    def __init__(self, program: TileProgram) -> None:
        self.races: list[str] = []
        self.lost: list[str] = []  # Reads of bytes that another slot has overwritten.
        self.executed: set[int] = set()  # The ids of statements.
        walker = Walker(program)
        walker.walk((), walker.extents(()), self)

    def begin(self, launch: Launched) -> None:
        self._launch = launch

    def block(self, block: Block) -> None:
        self.executed.update(id(step.statement) for step in block.steps)
        self._find_races(block)
        self._find_overwritten(block)

    def _finished_before(self, steps: list[Step]) -> Iterator[tuple[int, Step, int]]:
        """Each instruction's bit, the instruction, and the set of those that are sure to be over when it starts."""
        processors = self._launch.shape.processors
        issued, over, signals = defaultdict[int, int](int), defaultdict[int, int](int), defaultdict(deque)
        for place, step in enumerate(steps):
            lane = step.lane
            if step.kind is Kind.INSTRUCTION:
                yield 1 << place, step, over[lane] | (issued[lane] if _waits_for_its_own_pipe(step) else 0)
                issued[lane] |= 1 << place
            elif step.kind is Kind.BARRIER:
                over[lane] |= issued[lane]
            elif step.kind in (Kind.SET, Kind.CROSS_SET):
                for flag in [step.flag] if step.kind is Kind.SET else channels_of_set(step, processors):
                    signals[flag].append(over[lane] | issued[lane])
            else:
                for flag in [step.flag] if step.kind is Kind.WAIT else channels_of_wait(step, processors, signals.get):
                    announced = signals[flag].popleft()
                    for held in step.processor.lanes.values() if step.pipe is Pipe.S else [lane]:
                        over[held] |= announced

    def _find_races(self, block: Block) -> None:
        transfers = iter(block.transfers)
        history: dict[Hashable, dict[tuple[Footprint, bool], int]] = defaultdict(lambda: defaultdict(int))
        for bit, step, over in self._finished_before(block.steps):
            touched = [((step.processor, tile.space), tile.footprint, tile.role) for tile in step.tiles]
            if step.window:
                _, buffer, offset, _ = next(transfers)
                if buffer in self._launch.written:
                    touched.append((buffer, step.window.footprint.moved(offset), step.window.role))
            for memory, footprint, role in touched:
                writes = role is not Role.READ
                for (other, wrote), steps in history[memory].items():
                    if (writes or wrote) and steps & ~(over | bit) and _bytes_of(footprint) & _bytes_of(other):
                        self.races.append(str(step))
                history[memory][footprint, writes] |= bit

    def _find_overwritten(self, block: Block) -> None:
        """A slot's bytes are lost when they are written as another slot."""
        own: dict[Hashable, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        lost: dict[Hashable, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for step in block.steps:
            for tile in reversed(step.tiles):  # The destination is the first operand, and is written last.
                memory, mask = (step.processor, tile.space), _bytes_of(tile.footprint)
                if tile.role in (Role.READ, Role.UPDATE):
                    if lost[memory][tile.name] & mask:
                        self.lost.append(f"{tile.name} in {step}")
                    continue
                if tile.space is Space.L1:  # It is read by capacity, of which only the latest load counts.
                    whole = ((1 << self._launch.shape.slots[tile.name].size) - 1) << tile.footprint.start
                    own[memory][tile.name] &= ~whole
                    lost[memory][tile.name] &= ~whole
                for name, held in own[memory].items():
                    lost[memory][name] |= held & mask
                own[memory][tile.name] |= mask
                lost[memory][tile.name] &= ~mask
