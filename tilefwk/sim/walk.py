"""Runs a tile program's control flow and hands each block's steps to an observer.

No flag joins two blocks, so they are walked one after another. The cores of a block take turns, each running until it
waits for another; the steps come out in an order that the device could have run them in.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from tilefwk.errors import BoundsError, Error, HazardError, Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import FloatArg
from tilefwk.ir.tile import Iteration, Launch, Peers, Print, Read, SetCrossFlag, TileProgram, WaitCrossFlag
from tilefwk.sim.steps import KernelShape, Memo, OperandUse, Processor, Step, element_access, float_bits
from tilefwk.sim.translate import blame, translate_core, translate_host
from tilefwk.symbolic import Expr, evaluate
from tilefwk.target import Core

CurrentIteration: TypeAlias = tuple[Iteration, tuple[int, ...]] | None  # Which of the author's iterations is running.
# A step's window: the program's buffer and the offset in bytes.
Transfer: TypeAlias = tuple[Step, str, int, CurrentIteration]
Channel: TypeAlias = tuple[Processor, Processor, int]  # A cross-core counter: the setter, the waiter and the id.


@frozen
class BufferRanges:
    """Where the buffers of one run lie, in bytes."""

    sizes: dict[str, int]
    temporaries: dict[str, int]  # The offset of each in the workspace.
    workspace: int
    bypassing: frozenset[str]  # Those that go past L2 at these sizes, though they have no policy.


@frozen
class Launched:
    statement: Launch
    shape: KernelShape
    blocks: int
    buffers: dict[str, str]  # The program's buffer for each of the kernel's.
    scalars: tuple[int, ...]

    @property
    def written(self) -> set[str]:
        return {self.buffers[name] for name in self.shape.written}


@dataclass
class Block:
    index: int
    steps: list[Step] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)  # One for each step that has a window.


class Observer:
    """What a walk reports to."""

    def begin(self, launch: Launched) -> None:
        """A launch starts."""

    def compute(self, block: Block) -> None:
        """Run the block's steps so far, if there is data."""

    def block(self, block: Block) -> None:
        """A block has ended."""

    def end(self) -> None:
        """The launch has ended."""

    def interrupted(self, block: Block) -> None:
        """A block has raised. An observer that knows an earlier fault raises that instead."""

    def show(self, statement: Print, shape: tuple[int, ...]) -> None:
        """The host prints a tensor."""

    def read(self, statement: Read, buffer: str, offset: int, *, on_host: bool) -> int:
        """The element at a byte offset."""
        raise NotImplementedError


def channels_of_set(step: Step, processors: list[Processor]) -> list[Channel]:
    assert isinstance(step.statement, SetCrossFlag)
    among_vectors = step.statement.peers is Peers.VECTORS
    kind = Core.VECTOR if among_vectors or step.processor.core is Core.CUBE else Core.CUBE
    return [(step.processor, peer, step.statement.id) for peer in processors if peer.core is kind]


def choices_of_wait(step: Step, processors: list[Processor]) -> list[list[Channel]]:
    """The counters that a wait can take from: those of all the block's cores of either kind."""
    assert isinstance(step.statement, WaitCrossFlag)
    id = step.statement.id
    choices = ([(peer, step.processor, id) for peer in processors if peer.core is kind] for kind in Core)
    return [channels for channels in choices if channels]


def channels_of_wait(step: Step, processors: list[Processor], is_up: Callable[[Channel], object]) -> list[Channel]:
    """The counters that a wait takes from, or none if it has to go on waiting."""
    return next((channels for channels in choices_of_wait(step, processors) if all(map(is_up, channels))), [])


class Walker:
    """A tile program as Python. It keeps no reference to the program, so a cache of walkers does not keep it alive."""

    def __init__(self, program: TileProgram) -> None:
        self.signature = program.signature
        self.target = target = program.target
        self.made: list[Step] = []
        self._temporaries, self._workspace_size = program.temporaries, program.workspace_size
        self._bypasses = program.bypasses
        self._host = translate_host(program.host, self.signature.scalars)
        self._scalars = [(scalar.name, isinstance(scalar, FloatArg)) for scalar in self.signature.scalars]
        self._sizes = {buffer.name: buffer.type.nbytes for buffer in self.signature.buffers}
        kernels, made = {kernel.name: kernel for kernel in program.kernels}, self.made
        shapes = self._shapes = Memo[str, KernelShape](lambda name: KernelShape(kernels[name], target))
        self._parts: Memo[str, list[Callable[..., Generator[Step]]]] = Memo(
            lambda name: [translate_core(shapes[name], processor, made) for processor in shapes[name].processors]
        )

    def values(self, scalars: Mapping[str, int | float]) -> tuple[int, ...]:
        """The scalars in the signature's order, as the walk takes them."""
        return tuple([float_bits(scalars[name]) if real else int(scalars[name]) for name, real in self._scalars])

    def extents(self, values: tuple[int, ...]) -> BufferRanges:
        known = {name: value for (name, _), value in zip(self._scalars, values, strict=True)}

        def measure(size: Expr) -> int:
            """Sizes are worked out ahead of the guards, so may be nonsense where one is about to fail."""
            try:
                return max(0, evaluate(size, known))
            except ZeroDivisionError:
                return 0

        sizes = {name: measure(size) for name, size in self._sizes.items()}
        offsets, workspace = {}, measure(self._workspace_size)
        for temporary in self._temporaries:
            offsets[temporary.name] = offset = min(measure(temporary.offset), workspace)
            sizes[temporary.name] = min(measure(temporary.size), workspace - offset)
        bypassing = frozenset(each.buffer for each in self._bypasses if measure(each.condition))
        return BufferRanges(sizes, offsets, workspace, bypassing)

    def walk(self, values: tuple[int, ...], extents: BufferRanges, observer: Observer) -> None:
        try:
            for launch in self.launches(values, extents, observer):
                self.walk_launch(launch, extents, observer)
        except (ZeroDivisionError, NameError) as error:
            raise blame(error) from None

    def launches(self, values: tuple[int, ...], extents: BufferRanges, observer: Observer) -> Iterator[Launched]:
        """Runs the host program, and leaves each launch to the caller."""

        def read(statement: Read, offset: int) -> int:
            start, size = offset * statement.dtype.itemsize, extents.sizes[statement.buffer]
            if not 0 <= start <= size - statement.dtype.itemsize:
                access = element_access(statement)
                raise outside("scalar read", access, statement.buffer, offset, size, statement.location)
            return observer.read(statement, statement.buffer, start, on_host=True)

        for statement, arguments in self._host(read, *values):
            if isinstance(statement, Print):
                observer.show(statement, arguments)
            elif arguments[0] > 0:
                shape = self._shapes[statement.kernel]
                buffers = dict(zip(shape.kernel.buffers, statement.buffers, strict=True))
                yield Launched(statement, shape, int(arguments[0]), buffers, arguments[1:])

    def walk_launch(self, launch: Launched, extents: BufferRanges, observer: Observer) -> None:
        observer.begin(launch)
        for index in range(launch.blocks):
            block = Block(index)
            try:
                _walk_block(launch, self._parts[launch.statement.kernel], block, extents.sizes, observer)
                observer.compute(block)
            except Error:
                observer.interrupted(block)
                raise
            observer.block(block)
        observer.end()


def outside(name: str, window: OperandUse, buffer: str, offset: int, size: int, location: Location | None) -> Error:
    itemsize = window.placement.dtype.itemsize
    last = offset + window.footprint.end // itemsize - 1
    covered = f"elements {offset} to {last}" if last > offset else f"element {offset}"
    return BoundsError(f"{name} touches {covered} of '{buffer}', which has {size // itemsize}", location)


def _walk_block(
    launch: Launched,
    parts: list[Callable[..., Generator[Step]]],
    block: Block,
    sizes: dict[str, int],
    observer: Observer,
) -> None:
    emit, record, buffers = block.steps.append, block.transfers.append, launch.buffers

    def transfer(step: Step, offset: int, current: CurrentIteration) -> None:
        window = step.window
        assert window
        buffer, start = buffers[window.name], offset * window.placement.dtype.itemsize
        if start < 0 or start + step.span > sizes[buffer]:
            raise outside(step.name, window, buffer, offset, sizes[buffer], step.location)
        emit(step)
        record((step, buffer, start, current))

    def read(step: Step, offset: int, current: CurrentIteration) -> int:
        assert isinstance(step.statement, Read)
        transfer(step, offset, current)
        observer.compute(block)
        return observer.read(step.statement, *block.transfers[-1][1:3], on_host=False)

    processors = launch.shape.processors
    cores = [
        part(emit, transfer, read, block.index, launch.blocks, processor.subblock, *launch.scalars)
        for part, processor in zip(parts, processors, strict=True)
    ]
    stopped = {core: step for core in cores if (step := next(core, None))}
    counters: Counter[Channel] = Counter()
    while stopped:
        before = len(block.steps)
        for core in list(stopped):
            at: Step | None = stopped[core]
            while at:
                if isinstance(at.statement, SetCrossFlag):
                    counters.update(channels_of_set(at, processors))
                elif channels := channels_of_wait(at, processors, counters.get):
                    counters.subtract(channels)
                else:
                    stopped[core] = at
                    break
                emit(at)
                at = next(core, None)
            else:
                del stopped[core]
        if len(block.steps) == before:
            waits = list(stopped.values())
            stuck = "; ".join(f"{wait.processor} is stuck in {wait}" for wait in waits)
            raise HazardError(f"deadlock in block {block.index}: {stuck}, and no core will set it", waits[0].location)
