"""Runs a tile program on data."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.errors import BoundsError, HazardError, Location
from tilefwk.ir.common import TensorType
from tilefwk.ir.tile import Print, Read, TileProgram
from tilefwk.sim.checks.chip_races import BlockOrder, Moment
from tilefwk.sim.checks.gm_races import GmRaces
from tilefwk.sim.checks.unwritten import UNWRITTEN, ChipShadows, Shadows
from tilefwk.sim.chip import Action, Chip
from tilefwk.sim.steps import Memo, Step, element_access
from tilefwk.sim.threads import BLAS, run_together
from tilefwk.sim.walk import Block, BufferRanges, Launched, Observer, Transfer, Walker
from tilefwk.target import Pipe
from tilefwk.target.isa.record import Role

_POISON = 0xFF  # NaN in every float type.

# Limits on what is kept between runs, and on what a run remembers of its earlier blocks.
_KEPT_STEPS = 50_000
_KEPT_TAPES = 64
_KEPT_CALLS = 1_000_000

# Threads gain on a launch whose tiles hold this many bytes, in all and for each call.
_HEAVY_BYTES = 1 << 23
_HEAVY_CALL_BYTES = 1 << 14

Call: TypeAlias = tuple[Action, str | None, int]  # With the GM buffer and the offset that the action takes, if any.


@dataclass
class _Tape:
    """The calls of a run that passed without looking at its data. Another with the same scalars makes the same."""

    extents: BufferRanges
    calls: list[Call]
    launches: list[list[int]]  # Where among the calls each starts, and where each of its blocks ends.
    heavy: list[list[int]] | None = None  # Those that are worth several threads. The first replay finds them.
    shares: dict[tuple[int, int], list[list[Call]]] = field(default_factory=dict)  # By start and count of threads.


class Machine:
    """A program, prepared. One thread uses it at a time."""

    def __init__(self, program: TileProgram) -> None:
        signature = program.signature
        self.walker = Walker(program)
        target = program.target
        self._chips = Memo[int, Chip](lambda _: Chip(target, _POISON, mirrors=True))  # One for each thread.
        self._multiplies = any(kernel.cube is not None for kernel in program.kernels)
        self.shadow_chip = Chip(target, UNWRITTEN)
        self.actions = {check: Memo(partial(self._bind, 0, check)) for check in (False, True)}
        self.indices: list[Array] = []  # What has steered each move of the current block.
        self._given = [buffer.name for buffer in (*signature.arguments, *signature.results)]
        self._tapes: dict[tuple[bool, tuple[int, ...]], _Tape] = {}
        self._first_steps = 0

    @cached_property
    def _constants(self) -> dict[str, Array]:
        return {constant.buffer.name: _bytes(constant.elements) for constant in self.walker.signature.constants}

    def is_bloated(self) -> bool:
        """New sizes and scalars make new steps without end, so a machine is dropped at many times its first."""
        self._first_steps = self._first_steps or len(self.walker.made)
        return len(self.walker.made) > _KEPT_STEPS + 4 * self._first_steps

    def _bind(self, thread: int, check: bool, step: Step) -> Call:
        if check and step.depth and step.depth % step.tiles[1].placement.width:
            step = replace(step, meaning=partial(_padded_with_zeros, step))
        action = self._chips[thread].action(step)
        if step.indices:
            action = partial(_steered, step, action, self._chips[thread].matrix(step.indices), self.indices)
        return action, None, 0

    def memory(self, arrays: Mapping[str, Array], extents: BufferRanges, *, poisoned: bool) -> dict[str, Array]:
        memory = {name: _bytes(arrays[name]) for name in self._given} | self._constants
        if extents.temporaries:
            workspace = np.empty(extents.workspace, np.uint8)
            if poisoned:
                workspace.fill(_POISON)
            for name, offset in extents.temporaries.items():
                memory[name] = workspace[offset : offset + extents.sizes[name]]
        return memory

    def run(self, arrays: Mapping[str, Array], scalars: Mapping[str, int | float], check: bool) -> None:
        values = self.walker.values(scalars)
        if tape := self._tapes.get((check, values)):
            self._replay(tape, self.memory(arrays, tape.extents, poisoned=not check), check)
            self.indices.clear()
            return
        extents = self.walker.extents(values)
        run = (CheckedExecution if check else Execution)(self, self.memory(arrays, extents, poisoned=True), extents)
        with BLAS.borrow_threads() if self._multiplies else nullcontext():
            self.walker.walk(values, extents, run)
        if (calls := run.finish()) is not None:
            self._tapes[check, values] = _Tape(extents, calls, run.launches)
            while len(self._tapes) > _KEPT_TAPES or sum(len(tape.calls) for tape in self._tapes.values()) > _KEPT_CALLS:
                del self._tapes[next(iter(self._tapes))]

    def _replay(self, tape: _Tape, memory: dict[str, Array], check: bool) -> None:
        if tape.heavy is None:
            steps = self._steps(check)
            tape.heavy = [
                cuts
                for cuts in tape.launches
                if len(cuts) > 2 and _is_heavy([steps[call[0]] for call in tape.calls[cuts[0] : cuts[-1]]])
            ]
        done = 0
        with BLAS.borrow_threads() if tape.heavy or self._multiplies else nullcontext(1) as threads:
            for cuts in tape.heavy if threads > 1 else ():
                if (key := (cuts[0], threads)) not in tape.shares:
                    tape.shares[key] = self._share_out([tape.calls[a:b] for a, b in pairwise(cuts)], threads, check)
                play(tape.calls[done : cuts[0]], memory)
                run_together([partial(play, calls, memory) for calls in tape.shares[key]])
                done = cuts[-1]
            play(tape.calls[done:] if done else tape.calls, memory)

    def _steps(self, check: bool) -> dict[Action, Step]:
        return {call[0]: step for step, call in self.actions[check].items()}

    def _share_out(self, blocks: list[list[Call]], threads: int, check: bool) -> list[list[Call]]:
        """Each block goes to the thread that has least to do, and is bound again to that thread's chip."""
        steps, shares = self._steps(check), [list[Call]() for _ in range(threads)]
        bound = [self.actions[check], *(Memo(partial(self._bind, thread, check)) for thread in range(1, threads))]
        for calls in blocks:
            thread = min(range(threads), key=lambda thread: len(shares[thread]))
            shares[thread] += [(bound[thread][steps[action]][0], buffer, offset) for action, buffer, offset in calls]
        return shares


def _is_heavy(steps: list[Step]) -> bool:
    """Blocks stay in order if they add into GM, or if data steers a move and so decides which of them fails first.

    Vector work gains nothing: its many short calls only queue for the interpreter.
    """
    counts = Counter(steps)
    if any(step.pipe in (Pipe.V, Pipe.MTE3) for step in counts):
        return False
    if any(step.indices or (step.window and step.window.role is Role.UPDATE) for step in counts):
        return False
    moved = sum(tile.placement.nbytes * count for step, count in counts.items() for tile in step.tiles)
    return moved >= max(_HEAVY_BYTES, _HEAVY_CALL_BYTES * len(steps))


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _steered(step: Step, action: Action, indices: Array, log: list[Array]) -> None:
    steering = indices.copy()
    try:
        action()
    except IndexError as error:
        raise BoundsError(f"{step.name}: {error}", step.location) from None
    log.append(steering)


def _padded_with_zeros(step: Step, result: Array, a: Array, b: Array, *bias: Array) -> None:
    """What an earlier tile left in the padding of K is written, and still wrong."""
    for padding, tile in ((a[:, step.depth :], step.tiles[1]), (b[step.depth :], step.tiles[2])):
        if padding.any():
            raise HazardError(
                f"{step.name} has a valid K of {step.depth} but consumes {len(b)}, and {tile.space} slot '{tile.name}' "
                "holds stale data there; the padding of K must be zeroed in both operands",
                step.location,
            )
    assert step.meaning
    step.meaning(result, a, b, *bias)


def play(calls: list[Call], memory: dict[str, Array]) -> None:
    for action, buffer, offset in calls:
        if buffer is None:
            action()
        else:
            action(memory[buffer], offset)


def _show(label: str, type: TensorType, memory: Array, offset: int) -> None:
    shape = tuple(extent for extent in type.shape if isinstance(extent, int))
    print(f"{label}: {np.ndarray(shape, type.dtype.numpy, memory, offset)}")


class Execution(Observer):
    """Computes, and checks only what the walk does."""

    _checked = False

    def __init__(self, machine: Machine, memory: dict[str, Array], extents: BufferRanges) -> None:
        self._machine, self._memory = machine, memory
        self._tape: list[Call] | None = []
        self._steps_done = self._transfers_done = 0  # Of the current block.
        self.launches: list[list[int]] = []  # As a tape has them.
        machine.indices.clear()

    def begin(self, launch: Launched) -> None:
        if self._tape is not None:
            self.launches.append([len(self._tape)])

    def _play(self, calls: list[Call]) -> None:
        play(calls, self._memory)
        if self._tape is not None:
            self._tape += calls
            if len(self._tape) > _KEPT_CALLS:
                self._tape = None

    def _selected(self, steps: list[Step], transfers: list[Transfer]) -> tuple[list[Step], list[Transfer]]:
        """Those that are to be computed."""
        return steps, transfers

    def compute(self, block: Block) -> None:
        steps, moves = self._selected(block.steps[self._steps_done :], block.transfers[self._transfers_done :])
        self._steps_done, self._transfers_done = len(block.steps), len(block.transfers)
        actions, transfers = self._machine.actions[self._checked], iter(moves)
        calls: list[Call] = []
        for step in steps:
            if step.window:
                _, buffer, offset, _ = next(transfers)
                if step.tiles:
                    calls.append((actions[step][0], buffer, offset))
            elif step.tiles:
                calls.append(actions[step])
        self._play(calls)

    def block(self, block: Block) -> None:
        self._steps_done = self._transfers_done = 0
        self._machine.indices.clear()
        if self._tape is not None:
            self.launches[-1].append(len(self._tape))

    def show(self, statement: Print, shape: tuple[int, ...]) -> None:
        type = TensorType(statement.type.dtype, shape)
        self._play([(partial(_show, statement.label, type), statement.buffer, 0)])

    def read(self, statement: Read, buffer: str, offset: int, *, on_host: bool) -> int:
        self._tape = None
        return int(np.ndarray((), statement.dtype.numpy, self._memory[buffer], offset))

    def finish(self) -> list[Call] | None:
        """The calls that were made, if they do not depend on the data."""
        return self._tape


class CheckedExecution(Execution):
    """Blocks often take the very same steps, which need the same verdict on chip only once."""

    _checked = True

    def __init__(self, machine: Machine, memory: dict[str, Array], extents: BufferRanges) -> None:
        super().__init__(machine, memory, extents)
        self._shadows = Shadows(machine.walker.signature, extents)
        self._on_chip = ChipShadows(machine.shadow_chip, self._shadows)
        self._moments: dict[tuple[Step, ...], list[Moment]] = {}
        self._repeatable: set[tuple[Step, ...]] = set()
        self._remembered = 0
        self._last: Location | None = None

    def begin(self, launch: Launched) -> None:
        super().begin(launch)
        self._launch, self._gm_races, self._last = launch, GmRaces(launch), launch.statement.location
        self._unwritten: HazardError | None = None
        self._shadows.begin(launch)
        self._on_chip.new_kernel()

    def block(self, block: Block) -> None:
        self._check(block)
        super().block(block)

    def _check(self, block: Block) -> None:
        steps = tuple(block.steps)
        if (moments := self._moments.get(steps)) is None:
            order = BlockOrder(self._launch.shape, steps)
            order.check_flags_cleared()
            if self._remembered > _KEPT_CALLS:
                self._moments, self._repeatable, self._remembered = {}, set(), 0
            moments = self._moments[steps] = order.moments
            self._remembered += len(steps)
        self._gm_races.add(block, moments)
        if self._unwritten or (steps in self._repeatable and self._on_chip.repeat(block.transfers)):
            return
        try:
            if self._on_chip.follow(block, iter(self._machine.indices)):
                self._repeatable.add(steps)
        except HazardError as error:
            self._unwritten = error  # It may be only the symptom of a race with a block that is yet to run.

    def end(self) -> None:
        self._gm_races.check()
        if self._unwritten:
            raise self._unwritten
        self._shadows.end(self._launch)

    def interrupted(self, block: Block) -> None:
        try:
            self._gm_races.add(block, BlockOrder(self._launch.shape, block.steps).moments)
            self._gm_races.check()
            if self._unwritten:
                raise self._unwritten
            self._on_chip.follow(block, iter(self._machine.indices))
        except HazardError as error:
            raise error from None

    def read(self, statement: Read, buffer: str, offset: int, *, on_host: bool) -> int:
        if on_host:
            self._shadows.check_read(statement, element_access(statement), buffer, offset)
        return super().read(statement, buffer, offset, on_host=on_host)

    def finish(self) -> list[Call] | None:
        self._shadows.check_outputs(self._last)
        return None if self._on_chip.looked_at_data else self._tape


class _Machines:
    """Keeps machines for a program object while that lives. Each thread that runs it gets its own."""

    def __init__(self) -> None:
        self._idle: dict[int, list[Machine]] = {}

    @contextmanager
    def borrow(self, program: TileProgram) -> Iterator[Machine]:
        if id(program) not in self._idle:
            weakref.finalize(program, self._idle.pop, id(program), None)
        idle = self._idle.setdefault(id(program), [])
        try:
            machine = idle.pop()
        except IndexError:
            machine = None
        machine = machine or Machine(program)
        try:
            yield machine
        finally:
            if not machine.is_bloated():
                idle.append(machine)


MACHINES = _Machines()


def run(
    program: TileProgram, arrays: Mapping[str, Array], scalars: Mapping[str, int | float], check: bool = True
) -> None:
    """Run `program`, writing its results and written arguments in `arrays`. If it raises, the arguments are unchanged.

    Bounds, limits and guards are always checked; races, flags and unwritten bytes only with `check`.
    """
    originals = {name: arrays[name].copy() for name in program.signature.written}
    try:
        with MACHINES.borrow(program) as machine, np.errstate(all="ignore"):
            machine.run(arrays, scalars, check)
    except BaseException:
        for name, original in originals.items():
            arrays[name][...] = original
        raise
