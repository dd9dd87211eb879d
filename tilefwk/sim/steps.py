"""Steps: statements whose expressions have values, on one core of a block.

A kernel repeats a few steps many times, so each is made and checked once. What changes every time, a window's offset,
is kept beside the step and not in it.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tilefwk.errors import BoundsError, CapacityError, HazardError, Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import FloatArg
from tilefwk.ir.tile import (
    Instruction,
    Kernel,
    Layout,
    PipeBarrier,
    Read,
    SetCrossFlag,
    SetFlag,
    Sync,
    Tile,
    WaitFlag,
    Window,
    walk,
)
from tilefwk.ir.tile.instructions import record_for
from tilefwk.sim.geometry import Footprint, Placement, place_tile, place_window
from tilefwk.symbolic import Expr, align_up
from tilefwk.target import FRACTAL_ROWS, SCALE_ADDRESS_RATIO, VECTORS_PER_CUBE, Core, Pipe, Space, Target
from tilefwk.target.isa import meanings
from tilefwk.target.isa.record import Reach, Record, Role

Key = TypeVar("Key")
Value = TypeVar("Value")

Queued: TypeAlias = Instruction | Read | Sync


class Memo(dict[Key, Value]):
    """A dict that makes what it lacks. A hit runs no Python code."""

    def __init__(self, make: Callable[[Key], Value]) -> None:
        self.make = make

    def __missing__(self, key: Key) -> Value:
        value = self[key] = self.make(key)
        return value


class Kind(enum.Enum):
    INSTRUCTION = enum.auto()
    READ = enum.auto()
    SET = enum.auto()
    WAIT = enum.auto()
    BARRIER = enum.auto()
    CROSS_SET = enum.auto()
    CROSS_WAIT = enum.auto()


@frozen
class Processor:
    """One core of a block. A lane is a pipe of one core, numbered across the block."""

    core: Core
    subblock: int
    lanes: dict[Pipe, int]

    __eq__, __hash__ = object.__eq__, object.__hash__  # There is one of each, and they key hot tables.

    def __str__(self) -> str:
        return "the cube core" if self.core is Core.CUBE else f"vector core {self.subblock}"


class OperandUse(NamedTuple):
    """What a step does to one matrix: on chip, or with no `space` in GM."""

    role: Role
    name: str  # The slot, or the kernel's buffer.
    space: Space | None
    placement: Placement
    footprint: Footprint
    owner: int = 0  # Which of the block's cores of its kind has the memory.


@dataclass(eq=False, slots=True)
class Step:
    kind: Kind
    statement: Queued
    processor: Processor
    pipe: Pipe
    lane: int
    flag: tuple[int, int, int] = (0, 0, 0)  # The source lane, the target lane and the id.
    record: Record | None = None
    meaning: Callable[..., object] | None = None
    arguments: list[Any] = field(default_factory=list)  # What `meaning` takes, with an OperandUse for each matrix.
    tiles: list[OperandUse] = field(default_factory=list)
    window: OperandUse | None = None
    depth: int = 0  # A matmul's valid K.
    span: int = 0  # From the window's first byte to the end of its last.

    @property
    def location(self) -> Location | None:
        return self.statement.location

    @property
    def indices(self) -> OperandUse | None:
        """The operand that steers a move, if there is one: its values matter, unlike those that are moved."""
        matrices = [argument for argument in self.arguments if isinstance(argument, OperandUse)]
        return matrices[2] if self.record and self.record.moves_only and len(matrices) > 2 else None

    @property
    def name(self) -> str:
        match self.statement:
            case Instruction(name=name):
                return name
            case SetFlag(source, target) | WaitFlag(source, target):
                return f"{'set' if self.kind is Kind.SET else 'wait'}_flag({source}, {target}, {self.flag[2]})"
            case PipeBarrier(pipe):
                return f"pipe_barrier({pipe})"
            case Read():
                return "scalar read"
            case cross:
                return f"the {'set of' if self.kind is Kind.CROSS_SET else 'wait for'} cross-core flag {cross.id}"

    def __str__(self) -> str:
        place = f" at {self.location}" if self.location else ""
        return f"{self.name} on {self.pipe}{place}" if self.tiles else self.name + place


def float_bits(value: float) -> int:
    """Floats travel as their bits, since as keys 0.0 would equal -0.0 and NaN would equal nothing."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


def _float_from(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


class KernelShape:
    """What the steps of one kernel share: its cores, its slots and the buffers it writes."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel = kernel
        self.target = target
        self.slots = {slot.name: slot for slot in kernel.slots}
        self.processors: list[Processor] = []
        self.lanes = 0
        for core in kernel.parts:
            for subblock in range(VECTORS_PER_CUBE if core is Core.VECTOR and kernel.cube is not None else 1):
                lanes = {pipe: lane for lane, pipe in enumerate(target.arch.pipes(core), self.lanes)}
                self.processors.append(Processor(core, subblock, lanes))
                self.lanes += len(lanes)
        self.written = {
            operand.buffer
            for body in kernel.parts.values()
            for statement in walk(body)
            if isinstance(statement, Instruction) and isinstance(operand := statement.operands[0], Window)
        }

    def inputs(self, statement: Queued) -> Iterator[Expr | FloatArg]:
        """The expressions that decide which step a statement is."""
        if isinstance(statement, SetFlag | WaitFlag):
            yield statement.id
        elif isinstance(statement, Instruction):
            for operand in statement.operands:
                if isinstance(operand, Tile):
                    yield from (*operand.valid, operand.offset, self.slots[operand.slot].phase)
                elif isinstance(operand, Window):
                    yield from (*operand.extents, operand.stride)
                elif not isinstance(operand, float):
                    yield operand

    def step(self, statement: Queued, processor: Processor, values: dict[Expr | FloatArg, int]) -> Step:
        """`values` has those of the statement's `inputs` that are not constants."""

        def value(expr: Expr | FloatArg) -> int:
            return int(expr if isinstance(expr, int) else values[expr])

        def on(kind: Kind, pipe: Pipe) -> Step:
            return Step(kind, statement, processor, pipe, processor.lanes[pipe])

        match statement:
            case Instruction():
                record = record_for(statement, self.target.arch)
                step = on(Kind.INSTRUCTION, record.pipe)
                self._resolve(step, statement, record, value)
            case SetFlag(source, target) | WaitFlag(source, target):
                step = on(Kind.SET, source) if isinstance(statement, SetFlag) else on(Kind.WAIT, target)
                step.flag = processor.lanes[source], processor.lanes[target], value(statement.id)
                if not 0 <= step.flag[2] < (ids := self.target.arch.flag_ids):
                    raise BoundsError(f"{step.name}: flag ids run from 0 to {ids - 1}", step.location)
            case Read():
                step = on(Kind.READ, Pipe.S)
                step.window = element_access(statement)
            case PipeBarrier():
                step = on(Kind.BARRIER, statement.pipe)
            case SetCrossFlag():
                step = on(Kind.CROSS_SET, statement.pipe)
            case _:
                step = on(Kind.CROSS_WAIT, statement.pipe)
        step.span = step.window.footprint.end if step.window else 0
        return step

    def _resolve(
        self, step: Step, instruction: Instruction, record: Record, value: Callable[[Expr | FloatArg], int]
    ) -> None:
        step.record, step.meaning = record, record.meaning
        operands: list[Any] = []
        tiles: dict[int, OperandUse] = {}
        for position, (operand, parameter) in enumerate(zip(instruction.operands, record.parameters, strict=True)):
            argument: OperandUse | int | float
            if isinstance(operand, Tile):
                valid, offset = (value(operand.valid[0]), value(operand.valid[1])), value(operand.offset)
                reach = Reach.CAPACITY if parameter.role is Role.SCRATCH else parameter.reach
                placement = self._place(step, operand, valid, offset, value(self.slots[operand.slot].phase), reach)
                owner = _owner(instruction, record, position) if parameter.is_remote else step.processor.subblock
                argument = OperandUse(
                    parameter.role, operand.slot, operand.space, placement, placement.footprint, owner
                )
                tiles[position] = argument
                if reach is Reach.DEPTH and operand.space is Space.L0A:
                    step.depth = valid[1]
                is_static = valid == operand.valid and offset == operand.offset
                operands.append(operand if is_static else replace(operand, valid=valid, offset=offset))
            elif isinstance(operand, Window):
                extents, stride = (value(operand.extents[0]), value(operand.extents[1])), value(operand.stride)
                placement = place_window(operand.dtype, operand.layout, extents, stride, parameter.reach)
                if min(extents) < 0 or (stride < 0 and placement.rows > 1):
                    message = f"{step.name}: a window of {extents[0]} x {extents[1]} with stride {stride}"
                    raise BoundsError(f"{message} on '{operand.buffer}'; none may be negative", step.location)
                argument = step.window = OperandUse(
                    parameter.role, operand.buffer, None, placement, placement.footprint
                )
                operands.append(replace(operand, extents=extents, stride=stride))
            else:
                argument = operand if isinstance(operand, float) else value(operand)
                argument = _float_from(value(operand)) if isinstance(operand, FloatArg) else argument
                operands.append(argument)
            if parameter.role is not Role.SCRATCH:
                step.arguments.append(argument)
        for limit in record.limits:
            if problem := limit(operands):
                raise CapacityError(f"{step.name}: {problem}", step.location)
        _check_aliasing(step, record, tiles)
        _check_scales(step, record, tiles)
        if instruction.mode:
            step.arguments.append(instruction.mode)
        if record.takes_valid:
            step.arguments.append(operands[0].valid)
        if record.meaning is meanings.extract:
            tiles[1] = _extracted(step, *step.arguments)
            step.meaning, step.arguments = meanings.copy, [tiles[0], tiles[1]]
        for position in tiles if record.indices and step.window else ():
            if record.parameters[position].in_parts:
                tiles[position] = step.arguments[position] = _under_window(step, tiles[position], step.arguments.pop())
        step.tiles = list(tiles.values())
        step.tiles += [spill for at, tile in tiles.items() if record.parameters[at].spills for spill in _spill(tile)]

    def _place(
        self, step: Step, tile: Tile, valid: tuple[int, int], offset: int, phase: int, reach: Reach
    ) -> Placement:
        def fail(problem: str) -> BoundsError:
            return BoundsError(f"{step.name}: {tile.space} slot '{tile.slot}' {problem}", step.location)

        slot, memory = self.slots[tile.slot], self.target.memory(tile.space)
        rows, cols = tile.capacity
        if not (1 <= valid[0] <= rows and 1 <= valid[1] <= cols):
            raise fail(f"has a valid region of {valid[0]} x {valid[1]}; it must be from 1 x 1 to {rows} x {cols}")
        if not 0 <= phase < len(slot.addresses):
            raise fail(f"has {len(slot.addresses)} addresses, and the phase is {phase}")
        address = slot.addresses[phase]
        placement = place_tile(address + offset, tile.space, tile.dtype, tile.layout, tile.capacity, valid, reach)
        end = placement.footprint.end
        if offset < 0 or end > address + slot.size:
            raise fail(f"has {slot.size} bytes, and the tile covers bytes {offset} to {end - address}")
        if address < 0 or end > memory.size:
            raise fail(f"covers bytes {address + offset} to {end}, and a kernel may use {memory.size}")
        if placement.start % memory.alignment:
            raise fail(f"is used at address {placement.start}, which is not a multiple of {memory.alignment}")
        return placement


def _owner(instruction: Instruction, record: Record, position: int) -> int:
    return list(record.modes).index(instruction.mode) if record.modes else position


def element_access(read: Read) -> OperandUse:
    placement = place_window(read.dtype, Layout.ND, (1, 1), 1, Reach.VALID)
    return OperandUse(Role.READ, read.buffer, None, placement, placement.footprint)


def _extracted(step: Step, destination: OperandUse, source: OperandUse, row: int, col: int) -> OperandUse:
    """The part of its source that an extract reads."""
    (rows, cols), whole = destination.placement.shape, source.placement.shape
    if row + rows > whole[0] or col + cols > whole[1]:
        message = f"{rows} x {cols} at ({row}, {col}) leaves '{source.name}', which holds {whole[0]} x {whole[1]}"
        raise BoundsError(f"{step.name}: {message}", step.location)
    part = source.placement.part(row, col, rows, cols)
    return source._replace(placement=part, footprint=part.footprint)


def _under_window(step: Step, tile: OperandUse, row: int) -> OperandUse:
    """The part of a tile that a transfer moves. A load fills whole blocks."""
    assert step.window
    rows, cols = step.window.placement.shape
    part = tile.placement.part(row, 0, rows, cols if tile.role is Role.READ else align_up(cols, tile.placement.width))
    return tile._replace(placement=part, footprint=part.footprint)


def _spill(tile: OperandUse) -> list[OperandUse]:
    """The junk between the end of each row and the end of its last block, and in NZ the rest of the last fractals."""
    matrix, size = tile.placement, tile.placement.dtype.itemsize
    rest = -matrix.cols % matrix.width
    if matrix.layout is Layout.ND:
        parts = [matrix._replace(start=matrix.start + matrix.cols * size, cols=rest)]
    else:
        edge = matrix.part(0, matrix.cols, matrix.rows, rest).start + matrix.cols % matrix.width * size
        beside = matrix._replace(start=edge, layout=Layout.ND, cols=rest, pitch=matrix.width * size)
        parts = [beside, matrix.part(matrix.rows, 0, -matrix.rows % FRACTAL_ROWS, matrix.cols + rest)]
    return [tile._replace(role=Role.SCRATCH, placement=part, footprint=part.footprint) for part in parts if part.nbytes]


def _check_scales(step: Step, record: Record, tiles: dict[int, OperandUse]) -> None:
    for position, scales in tiles.items():
        if (scaled := record.parameters[position].scales) is not None:
            wanted = tiles[scaled].placement.start // SCALE_ADDRESS_RATIO
            if scales.placement.start != wanted:
                raise HazardError(
                    f"{step.name}: the scales of '{tiles[scaled].name}' are read at {scales.space} byte {wanted}, "
                    f"its address over {SCALE_ADDRESS_RATIO}, but '{scales.name}' is at byte {scales.placement.start}",
                    step.location,
                )


def _check_aliasing(step: Step, record: Record, tiles: dict[int, OperandUse]) -> None:
    for (first, a), (second, b) in combinations(tiles.items(), 2):
        if (a.space, a.owner) != (b.space, b.owner) or a.role is b.role is Role.READ:
            continue
        shared = a.footprint.first_shared(b.footprint)
        if shared is None or (first == 0 and second in record.in_place and a.footprint == b.footprint):
            continue
        rule = "they must coincide exactly or not at all" if first == 0 and second in record.in_place else ""
        raise HazardError(
            f"{step.name}: operands {first} ('{a.name}') and {second} ('{b.name}') overlap at {a.space} byte {shared}; "
            + (rule or "it cannot run in place, so give them separate addresses"),
            step.location,
        )
