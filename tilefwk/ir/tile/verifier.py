"""The tile IR's verifier: everything that can be checked without running the program.

Synchronisation, run-time extents and GM bounds are left to the simulator, so a program with hazards verifies.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from tilefwk.dtypes import bool_
from tilefwk.errors import BoundsError, CapacityError, DTypeError, Error, Location, ShapeError, UnsupportedError
from tilefwk.ir.common import FloatArg, Require
from tilefwk.ir.tile import (
    BLOCK,
    BLOCKS,
    SUBBLOCK,
    Assign,
    Body,
    For,
    If,
    Instruction,
    Iteration,
    Kernel,
    Launch,
    Layout,
    Operand,
    Peers,
    PipeBarrier,
    Print,
    Read,
    SetCrossFlag,
    SetFlag,
    Slot,
    Statement,
    Tile,
    TileProgram,
    WaitCrossFlag,
    WaitFlag,
    Window,
)
from tilefwk.ir.tile.instructions import record_for
from tilefwk.symbolic import Expr, Formula, Symbol, bounds, symbols_in
from tilefwk.target import BLOCK_BYTES, Core, Pipe, Space, Target, fractal_units
from tilefwk.target.isa.record import Parameter, Record, Role

MAX_GUARD_VALUES = 32  # What the status record of a failed guard has room for.


def verify_tiles(program: TileProgram) -> None:
    """Raise if `program` breaks a rule of the IR or of the target. Slots need not have addresses yet."""
    signature = program.signature
    buffers = [buffer.name for buffer in signature.buffers] + [temporary.name for temporary in program.temporaries]
    _distinct("buffer or scalar", [*buffers, *(scalar.name for scalar in signature.scalars)], None)
    _distinct("kernel", [kernel.name for kernel in program.kernels], None)
    host = _PartChecker(program.target, None, set(buffers), kernels={kernel.name: kernel for kernel in program.kernels})
    host.declare(signature.scalars)
    host.known(program.workspace_size, *(dim for buffer in signature.buffers for dim in buffer.type.shape))
    host.known(*(expr for temporary in program.temporaries for expr in (temporary.offset, temporary.size)))
    if unknown := set(signature.written) - {buffer.name for buffer in signature.arguments}:
        host.fail(UnsupportedError, f"{min(unknown)!r} is marked as written, but is not a tensor parameter")
    if unknown := {each.buffer for each in program.bypasses} - {buffer.name for buffer in signature.arguments}:
        host.fail(UnsupportedError, f"{min(unknown)!r} is to bypass L2, but is not a tensor parameter")
    host.known(*(each.condition for each in program.bypasses))
    host.body(program.host)
    for kernel in program.kernels:
        _verify_kernel(kernel, program.target)


def _distinct(kind: str, names: Iterable[str], location: Location | None) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UnsupportedError(f"the {kind} name {name!r} is used {count} times; rename all but one", location)


def _verify_kernel(kernel: Kernel, target: Target) -> None:
    scalars = (BLOCK, BLOCKS, SUBBLOCK, *kernel.scalars)
    _distinct("kernel parameter", [*kernel.buffers, *(scalar.name for scalar in scalars)], kernel.location)
    _distinct("slot", [slot.name for slot in kernel.slots], kernel.location)
    if not kernel.parts:
        raise UnsupportedError(f"kernel {kernel.name} needs a cube part or a vector part", kernel.location)
    for slot in kernel.slots:
        _verify_slot(slot, target, kernel.location)
    slots = {slot.name: slot for slot in kernel.slots}
    for core, body in kernel.parts.items():
        scope = _PartChecker(
            target, core, set(kernel.buffers), slots, mixed=len(kernel.parts) > 1, location=kernel.location
        )
        scope.declare(scalars)
        scope.body(body)


def _verify_slot(slot: Slot, target: Target, location: Location | None) -> None:
    memory, reach = target.memory(slot.space), slot.size + slot.overhang
    for address in slot.addresses or (0,):
        if address % memory.alignment:
            message = (
                f"slot {slot.name} is at {address}, but {slot.space} addresses are multiples of {memory.alignment}"
            )
            raise UnsupportedError(message, location)
        if min(address, slot.size, slot.overhang) < 0 or address + reach > memory.size:
            message = f"slot {slot.name} needs {reach} bytes at {address}, but {slot.space} has {memory.size}"
            raise CapacityError(f"{message}; use smaller tiles", location)


@dataclass
class _PartChecker:
    """The host program (`core` is None) or one part of a kernel, with what is in scope so far."""

    target: Target
    core: Core | None
    buffers: set[str]
    slots: dict[str, Slot] = field(default_factory=dict)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    mixed: bool = False
    location: Location | None = None
    variables: set[str] = field(default_factory=set)
    fixed: set[str] = field(default_factory=set)  # Parameters and loop indices, which may not be set.
    floats: set[str] = field(default_factory=set)

    def fail(self, error: type[Error], message: str) -> NoReturn:
        raise error(message, self.location)

    def declare(self, scalars: Iterable[Symbol | FloatArg]) -> None:
        for scalar in scalars:
            (self.floats if isinstance(scalar, FloatArg) else self.variables).add(scalar.name)
            self.fixed.add(scalar.name)

    def known(self, *exprs: Expr) -> None:
        if unknown := [symbol.name for symbol in symbols_in(*exprs) if symbol.name not in self.variables]:
            self.fail(UnsupportedError, f"{min(unknown)!r} is not an integer in scope here; set it first, or pass it")

    def known_float(self, scalar: FloatArg) -> None:
        if scalar.name not in self.floats:
            self.fail(UnsupportedError, f"{scalar.name!r} is not a float parameter in scope here")

    def known_buffers(self, *names: str) -> None:
        if unknown := set(names) - self.buffers:
            self.fail(UnsupportedError, f"{min(unknown)!r} is not a buffer in scope here")

    def define(self, variable: Symbol) -> None:
        if variable.name in self.fixed:
            self.fail(UnsupportedError, f"{variable.name!r} is a parameter or a loop index, and cannot be set")
        self.variables.add(variable.name)

    def body(self, body: Body) -> None:
        for statement in body:
            self.location = statement.location or self.location
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Assign(variable, value):
                self.known(value)
                self.define(variable)
            case Read(variable, buffer, dtype, offset):
                self.known_buffers(buffer)
                self.known(offset)
                if dtype.is_float:
                    self.fail(DTypeError, f"a variable can be read from integers or bools, not from {dtype}")
                self.define(variable)
            case Require(condition, _, _, values):
                self.known(condition, *values)
                if len(values) > MAX_GUARD_VALUES:
                    self.fail(CapacityError, f"a guard shows {len(values)} values; the limit is {MAX_GUARD_VALUES}")
            case For():
                self.loop(statement)
            case If(condition, then, otherwise):
                self.known(condition)
                self.body(then)
                self.body(otherwise)
            case Iteration(indices, shared):
                self.known(*indices)
                self.known_buffers(*shared)
            case _ if self.core is None:
                self.host_statement(statement)
            case _:
                self.kernel_statement(statement, self.core)

    def loop(self, loop: For) -> None:
        name = loop.index.name
        self.known(loop.start, loop.stop, loop.step, loop.condition)
        if bounds(loop.step)[1] < 1 or loop.unroll < 1:
            self.fail(UnsupportedError, f"the step {loop.step} and unroll factor {loop.unroll} must be positive")
        if name in self.variables | self.floats:
            self.fail(UnsupportedError, f"the loop index {name!r} is already in scope; rename it")
        self.declare([loop.index])
        self.body(loop.body)
        self.variables.remove(name)
        self.fixed.remove(name)

    def host_statement(self, statement: Statement) -> None:
        if isinstance(statement, Print):
            self.known_buffers(statement.buffer)
            self.known(*statement.type.shape)
            return
        if not isinstance(statement, Launch):
            self.fail(UnsupportedError, f"{type(statement).__name__} belongs in a kernel, not on the host")
        kernel = self.kernels.get(statement.kernel)
        if kernel is None:
            self.fail(UnsupportedError, f"there is no kernel {statement.kernel!r} to launch")
        given, taken = ((len(side.buffers), len(side.scalars)) for side in (statement, kernel))
        if given != taken:
            self.fail(ShapeError, f"{kernel.name} takes {taken[0]} buffers and {taken[1]} scalars, not {given}")
        self.known(statement.blocks)
        self.known_buffers(*statement.buffers)
        for parameter, value in zip(kernel.scalars, statement.scalars, strict=True):
            if isinstance(parameter, FloatArg) != isinstance(value, FloatArg):
                self.fail(DTypeError, f"{parameter.name!r} of {kernel.name} is given a scalar of the wrong kind")
            if isinstance(value, FloatArg):
                self.known_float(value)
            else:
                self.known(value)

    def kernel_statement(self, statement: Statement, core: Core) -> None:
        match statement:
            case Instruction():
                self.instruction(statement)
            case SetFlag(source, target, flag) | WaitFlag(source, target, flag):
                if frozenset((source, target)) not in self.target.arch.flag_pairs[core]:
                    self.fail(UnsupportedError, f"a {core.value} core has no flags from {source} to {target}")
                self.known(flag)
                self.flag_id(flag, self.target.arch.flag_ids)
            case PipeBarrier(pipe):
                self.queue(pipe, core)
            case SetCrossFlag() | WaitCrossFlag() if not self.mixed:
                self.fail(UnsupportedError, "cross-core flags work only in a kernel with a cube and a vector part")
            case SetCrossFlag(pipe, peers, flag):
                self.queue(pipe, core)
                self.flag_id(flag, self.target.arch.cross_flag_ids)
                if peers is Peers.VECTORS and core is Core.CUBE:
                    self.fail(UnsupportedError, "a cube core cannot set a flag that is between the vector cores")
            case WaitCrossFlag(flag, _, pipe):
                if pipe is not Pipe.S:
                    self.queue(pipe, core)
                    if not self.target.arch.has_intra_flags:
                        self.fail(UnsupportedError, f"on {self.target.name}, a cross-core wait cannot name a pipe")
                self.flag_id(flag, self.target.arch.cross_flag_ids)
            case _:
                self.fail(UnsupportedError, f"{type(statement).__name__} belongs on the host, not in a kernel")

    def queue(self, pipe: Pipe, core: Core) -> None:
        if pipe is Pipe.S or pipe not in self.target.arch.pipes(core):
            self.fail(UnsupportedError, f"{pipe} is not a pipe that a {core.value} core can wait for")

    def flag_id(self, flag: Expr, count: int) -> None:
        low, high = bounds(flag)
        if high < 0 or low >= count:
            self.fail(CapacityError, f"flag id {flag} is outside 0 to {count - 1}")

    def instruction(self, instruction: Instruction) -> None:
        record, operands, name = record_for(instruction, self.target.arch), instruction.operands, instruction.name
        if len(operands) != len(record.parameters) or not all(map(Parameter.accepts, record.parameters, operands)):
            self.fail(UnsupportedError, f"{name} takes {record.usage}")
        for operand, parameter in zip(operands, record.parameters, strict=True):
            self.operand(operand)
            if isinstance(operand, Tile):
                self.reach(operand, parameter)
        self.types(instruction, record)
        for rule in record.rules:
            if problem := rule(operands):
                self.fail(UnsupportedError, f"{name}: {problem}")
        if all(map(_is_static, operands)):
            for rule in record.limits:
                if problem := rule(operands):
                    self.fail(ShapeError, f"{name}: {problem}")
        self.scratch(instruction, record)
        self.aliases(instruction, record)

    def types(self, instruction: Instruction, record: Record) -> None:
        name, operands = instruction.name, instruction.operands
        dtypes = tuple(
            operand.dtype
            for operand, parameter in zip(operands, record.parameters, strict=True)
            if isinstance(operand, Tile | Window) and parameter.role is not Role.SCRATCH
        )
        if dtypes not in record.dtypes:
            self.fail(DTypeError, f"{name} has no form for {', '.join(map(str, dtypes))} on {self.target.name}")
        if instruction.mode not in (modes := record.modes or [""]):
            takes = f"takes {' or '.join(modes)}" if record.modes else "takes no mode"
            self.fail(UnsupportedError, f"{name} of {dtypes[-1]} {takes}, not {instruction.mode!r}")
        if (not dtypes[-1].is_float or record.indices) and any(isinstance(x, float | FloatArg) for x in operands):
            self.fail(DTypeError, f"{name} of {dtypes[-1]} takes integers, not floats")

    def operand(self, operand: Operand) -> None:
        if isinstance(operand, Tile):
            self.tile(operand)
        elif isinstance(operand, Window):
            self.known_buffers(operand.buffer)
            self.known(operand.offset, operand.stride, *operand.extents)
            if any(bounds(extent)[1] < 1 for extent in operand.extents):
                self.fail(ShapeError, f"the window {operand.extents} of {operand.buffer} is empty")
        elif isinstance(operand, FloatArg):
            self.known_float(operand)
        elif isinstance(operand, Formula):
            self.known(operand)

    def reach(self, tile: Tile, parameter: Parameter) -> None:
        core = next(each for each in Core if (each is tile.space.core) != parameter.is_remote)
        if core is not self.core:
            self.fail(UnsupportedError, f"only a {core.value} core can reach {tile.slot}, in {tile.space}")
        if parameter.is_remote and not self.mixed:
            self.fail(UnsupportedError, f"{tile.slot} is another core's, so the kernel needs a cube and a vector part")

    def tile(self, tile: Tile) -> None:
        slot = self.slots.get(tile.slot)
        if slot is None or slot.space is not tile.space:
            self.fail(UnsupportedError, f"the kernel has no slot {tile.slot!r} in {tile.space}")
        self.known(slot.phase, tile.offset, *tile.valid)
        low, high = bounds(slot.phase)
        if slot.addresses and (high < 0 or low >= len(slot.addresses)):
            self.fail(
                BoundsError, f"phase {slot.phase} picks none of the {len(slot.addresses)} addresses of {slot.name}"
            )
        if min(tile.capacity) < 1 or tile.dtype is bool_:
            self.fail(ShapeError, f"{slot.name} cannot be a {tile.capacity} tile of {tile.dtype}")
        units = capacity_units(tile)
        if any(size % unit for size, unit in zip(tile.capacity, units, strict=True)):
            shown = f"{tile.dtype} {tile.layout.name} tile in {tile.space}"
            self.fail(ShapeError, f"{slot.name} has capacity {tile.capacity}; a {shown} needs multiples of {units}")
        for extent, size in zip(tile.valid, tile.capacity, strict=True):
            low, high = bounds(extent)
            if high < 1 or low > size:
                self.fail(ShapeError, f"{slot.name} has valid extents {tile.valid}, not within 1 and {tile.capacity}")
        alignment = self.target.memory(tile.space).alignment
        if isinstance(tile.offset, int) and tile.offset % alignment:
            self.fail(UnsupportedError, f"offset {tile.offset} into {slot.name} is not a multiple of {alignment}")
        low, high = bounds(tile.offset)
        if high < 0 or max(low, 0) + tile.nbytes > slot.size + slot.overhang:
            self.fail(CapacityError, f"{tile.nbytes} bytes at {tile.offset} leave the {slot.size} of slot {slot.name}")

    def scratch(self, instruction: Instruction, record: Record) -> None:
        *operands, given = instruction.operands
        if record.scratch is None or not isinstance(given, Tile):
            return
        dtype, capacity = record.scratch(operands)
        if given.dtype is not dtype or given.capacity[0] < capacity[0] or given.capacity[1] < capacity[1]:
            found = f"{given.capacity} of {given.dtype}"
            self.fail(CapacityError, f"{instruction.name} needs scratch of {capacity} {dtype}, but has {found}")

    def aliases(self, instruction: Instruction, record: Record) -> None:
        dst, *others = instruction.operands
        if not isinstance(dst, Tile) or record.parameters[0].is_remote:
            return
        for position, other in enumerate(others, 1):
            if not isinstance(other, Tile) or (other.slot, other.offset) != (dst.slot, dst.offset):
                continue
            same_rows = other.capacity[1] == dst.capacity[1] or dst.valid[0] == 1
            if position not in record.in_place or not same_rows:
                self.fail(UnsupportedError, f"{instruction.name} cannot write over operand {position}, {other.slot}")


def capacity_units(tile: Tile) -> tuple[int, int]:
    """What a tile's capacity must be a multiple of, along each axis."""
    block = BLOCK_BYTES // tile.dtype.itemsize
    if tile.layout is Layout.ND:
        return 1, 2 * block if tile.space is Space.BIAS else block  # The bias table is read 64 bytes at a time.
    if tile.layout is Layout.DN:
        return block, 1
    if tile.space is Space.UB:  # Fractals on their way to L1, whose strips may be any number of rows apart.
        return 1, block
    # The transposing loads move squares, and float32 operands are laid out with k aligned to 16.
    return fractal_units(tile.dtype, tile.layout)


def _is_static(operand: Operand) -> bool:
    if isinstance(operand, Tile):
        return not symbols_in(*operand.valid)
    if isinstance(operand, Window):
        return not symbols_in(operand.stride, *operand.extents)
    return not isinstance(operand, Formula)
