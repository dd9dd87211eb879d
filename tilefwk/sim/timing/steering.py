"""The data that a profile needs: what scalar reads see, and only as much of the program as computes that.

A read needs its true value if that decides how much work there is, or is an index that the caller supplies. An index
that the program computes, as a sort does, only says where: it is taken to be scattered over the range of its guard.

A test for numbers that are not finite depends on all the work before it, which would take a whole simulation. So it is
computed only if the caller's data hold such a number.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.errors import Location, TraceError
from tilefwk.ir.tile import Instruction, Launch, Print, Read, Tile, TileProgram, Window, walk
from tilefwk.ir.tile.instructions import record_for
from tilefwk.sim.execute import Execution, Machine
from tilefwk.sim.steps import KernelShape, Memo, Processor, Step
from tilefwk.sim.timing.variables import Variables, reachable
from tilefwk.sim.walk import Block, BufferRanges, Launched, Transfer
from tilefwk.target import Core
from tilefwk.target.isa.record import Role

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples fill an interval evenly.


class Steering:
    """What flows into the reads of one call. A slot is named with the number of the launch that it is in."""

    def __init__(self, program: TileProgram, arrays: Mapping[str, Array]) -> None:
        signature, kernels = program.signature, {kernel.name: kernel for kernel in program.kernels}
        self._arch = program.target.arch
        self._shapes = Memo[str, KernelShape](lambda name: KernelShape(kernels[name], program.target))
        self.variables = Memo[tuple[str, Core], Variables](
            lambda key: Variables(self._shapes[key[0]], kernels[key[0]].parts[key[1]])
        )
        self.given = {buffer.name for buffer in signature.arguments}
        self.constants = {each.buffer.name: each.data for each in signature.constants}
        temporaries = {temporary.name for temporary in program.temporaries}
        self.computed = {*signature.written, *(result.name for result in signature.results), *temporaries}
        launches = [statement for statement in walk(program.host) if isinstance(statement, Launch)]
        reads = [list(self._reads(launch)) for launch in launches]
        true_reads = [(read, read.buffer) for read in walk(program.host) if isinstance(read, Read)]
        true_reads += [
            (read, buffer) for found in reads for read, buffer, its in found if self.is_true(read, buffer, its)
        ]
        roots = {buffer for read, buffer in true_reads if read.if_finite is None}
        finite_tests = {buffer for read, buffer in true_reads if read.if_finite is not None}
        self._inputs: dict[str, set[str]] = defaultdict(set)
        writers: list[tuple[Launch, Instruction, set[str]]] = []
        for launch, found in zip(launches, reads, strict=True) if (roots | finite_tests) & self.computed else ():
            for instruction, written, used in self._flows(launch):
                writers.append((launch, instruction, written))
                for name in written:
                    self._inputs[name] |= used | {buffer for _, buffer, _ in found}
        roots |= {buffer for buffer in finite_tests if self._may_fail(buffer, arrays)}
        needed = reachable(self._inputs, roots)
        self.buffers = needed & {*temporaries, *(buffer.name for buffer in signature.buffers)}
        self.instructions: dict[int, set[int]] = {}  # By id: those of each launch that have to be run.
        for launch, instruction, written in writers:
            if written & needed:
                self.instructions.setdefault(id(launch), set()).add(id(instruction))

    def is_true(self, read: Read, buffer: str, variables: Variables) -> bool:
        """Whether a read in a kernel needs its true value."""
        is_scattered = buffer in self.computed and id(read) in variables.guards
        return read.variable.name in (variables.sizing if is_scattered else variables.used)

    def behind(self, buffer: str) -> set[str]:
        return reachable(self._inputs, [buffer])

    def _may_fail(self, finite_test: str, arrays: Mapping[str, Array]) -> bool:
        """Whether all the data behind a test are at hand, and some are not finite."""
        inputs = {**self.constants, **{name: arrays.get(name) for name in self.given}}
        behind = [inputs[name] for name in self.behind(finite_test) & inputs.keys()]
        at_hand = [data for data in behind if data is not None]
        return len(at_hand) == len(behind) and not all(np.isfinite(data).all() for data in at_hand)

    def _reads(self, launch: Launch) -> Iterator[tuple[Read, str, Variables]]:
        kernel = self._shapes[launch.kernel].kernel
        for core, body in kernel.parts.items():
            for statement in walk(body):
                if isinstance(statement, Read):
                    buffer = launch.buffers[kernel.buffers.index(statement.buffer)]
                    yield statement, buffer, self.variables[kernel.name, core]

    def _flows(self, launch: Launch) -> Iterator[tuple[Instruction, set[str], set[str]]]:
        """Each instruction, with the slots and buffers that it writes and those that it uses."""
        kernel = self._shapes[launch.kernel].kernel
        buffers = dict(zip(kernel.buffers, launch.buffers, strict=True))
        for instruction in (s for body in kernel.parts.values() for s in walk(body) if isinstance(s, Instruction)):
            roles = defaultdict(set)
            for parameter, operand in zip(
                record_for(instruction, self._arch).parameters, instruction.operands, strict=True
            ):
                if isinstance(operand, Tile | Window):
                    name = f"{id(launch)} {operand.slot}" if isinstance(operand, Tile) else buffers[operand.buffer]
                    roles[parameter.role].add(name)
            yield instruction, roles[Role.WRITE] | roles[Role.UPDATE], roles[Role.READ]


class SteeringData(Execution):
    """Holds the buffers that steer one call, and runs the instructions that write them."""

    def __init__(
        self, steering: Steering, machine: Machine, extents: BufferRanges, arrays: Mapping[str, Array]
    ) -> None:
        self._steering, self._extents = steering, extents
        memory = {name: x.reshape(-1).view(np.uint8) for name, x in steering.constants.items() if x is not None}
        self._lacking = (steering.given - arrays.keys()) | (steering.constants.keys() - memory.keys())
        self._can_compute = steering.buffers.isdisjoint(self._lacking)
        for name in steering.buffers - self._lacking - (set() if self._can_compute else steering.computed):
            if name in steering.given:
                copy = name in steering.computed or None
                array = np.array(arrays[name], arrays[name].dtype.newbyteorder("="), copy=copy, order="C")
                memory[name] = array.reshape(-1).view(np.uint8)
            elif name not in memory:
                memory[name] = np.zeros(extents.sizes[name], np.uint8)
        super().__init__(machine, memory, extents)
        self._tape = None
        self.host_reads: list[Location | None] = []
        self.instructions = 0  # Of the last launch that was run.

    def computes(self, launch: Launched) -> bool:
        return self._can_compute and id(launch.statement) in self._steering.instructions

    def run(self, launch: Launched) -> dict[tuple[int, Processor], list[int]]:
        """Computes what the launch adds, and gives the values that each core of each block read."""
        self._wanted = self._steering.instructions[id(launch.statement)]
        self._seen = defaultdict[tuple[int, Processor], list[int]](list)
        self.instructions = 0
        self._machine.walker.walk_launch(launch, self._extents, self)
        return self._seen

    def compute(self, block: Block) -> None:
        self._block = block
        super().compute(block)

    def block(self, block: Block) -> None:
        self.instructions += sum(bool(step.tiles) for step in block.steps)
        super().block(block)

    def _selected(self, steps: list[Step], transfers: list[Transfer]) -> tuple[list[Step], list[Transfer]]:
        return (
            [step for step in steps if id(step.statement) in self._wanted],
            [transfer for transfer in transfers if id(transfer[0].statement) in self._wanted],
        )

    def show(self, statement: Print, shape: tuple[int, ...]) -> None:
        """A profile prints nothing."""

    def read(self, statement: Read, buffer: str, offset: int, *, on_host: bool) -> int:
        value = int(self.elements(statement, buffer)[offset // statement.dtype.itemsize])
        if on_host:
            self.host_reads.append(statement.location)
        else:
            self._seen[self._block.index, self._block.steps[-1].processor].append(value)
        return value

    def fingerprint(self, buffer: str) -> int | None:
        """Equal for buffers that hold the same bytes now."""
        return hash(self._memory[buffer].tobytes()) if buffer in self._memory else None

    def elements(self, statement: Read, buffer: str) -> Array:
        """All that a statement could read of a buffer."""
        count = self._extents.sizes[buffer] // statement.dtype.itemsize
        if buffer not in self._memory:
            if statement.if_finite is not None:
                return np.broadcast_to(statement.if_finite, count)
            behind = self._steering.behind(buffer) & self._lacking or self._steering.buffers & self._lacking
            if weights := behind - self._steering.given:
                raise TraceError(
                    f"what this does depends on the values of weights, such as {min(weights)}, that have only a shape; "
                    "import the model from the CPU, with fewer layers if it is too large",
                    statement.location,
                )
            names = " and ".join(f"'{name}'" for name in sorted(behind))
            raise TraceError(
                f"what this does depends on the values in {names}, so profile it with real data there; "
                "other tensors need only a shape",
                statement.location,
            )
        return np.frombuffer(self._memory[buffer], statement.dtype.numpy, count)


class ScatteredIndex:
    """Makes up an index for the element at an offset, from 0 to the last that its guard allows.

    None repeats before all have come up. A repeat would be a hit in L2 that the real indices may not give.
    """

    def __init__(self) -> None:
        self._count = self._stride = 0

    def __call__(self, offset: int, is_allowed: Callable[[int], object]) -> int:
        if not is_allowed(self._count - 1) or is_allowed(self._count):
            self._count = allowed = bisect_left(range(1 << 40), True, key=lambda index: not is_allowed(index))
            strides = itertools.count(round(allowed * _GOLDEN_RATIO))
            self._stride = next(stride for stride in strides if math.gcd(stride, allowed) == 1)
        allowed = max(self._count, 1)
        return (offset * self._stride + offset // allowed) % allowed
