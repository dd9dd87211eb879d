"""One kernel as PTO-ISA C++."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from tilefwk.codegen.control import ControlWriter, element_type
from tilefwk.codegen.interface import Interface
from tilefwk.codegen.text import Identifiers, Writer, comment, place, string
from tilefwk.dtypes import DataType, float32
from tilefwk.errors import Location, UnsupportedError
from tilefwk.frozen import frozen
from tilefwk.ir.common import FloatArg, Require, Scalar
from tilefwk.ir.tile import (
    BLOCK,
    BLOCKS,
    SUBBLOCK,
    Assign,
    Body,
    For,
    Instruction,
    Kernel,
    Layout,
    Peers,
    PipeBarrier,
    Read,
    SetCrossFlag,
    SetFlag,
    Statement,
    Tile,
    WaitCrossFlag,
    WaitFlag,
    Window,
    walk,
)
from tilefwk.ir.tile.expressions import assignments_in
from tilefwk.ir.tile.instructions import record_for
from tilefwk.symbolic import Expr, Formula, symbols_in
from tilefwk.target import Architecture, Core, Space

_TILE_TYPES = {
    (Space.UB, Layout.ND): "Vec",
    (Space.UB, Layout.DN): "Column",
    (Space.UB, Layout.NZ): "VecNZ",
    (Space.L1, Layout.ND): "MatND",
    (Space.L1, Layout.NZ): "MatNZ",
    (Space.L1, Layout.ZN): "MatZN",
    (Space.L0C, Layout.NZ): "Acc",
    (Space.BIAS, Layout.ND): "Bias",
    (Space.L1, Layout.ZZ): "MatZZ",
    (Space.L1, Layout.NN): "MatNN",
    (Space.L0A_MX, Layout.ZZ): "LeftScales",
    (Space.L0B_MX, Layout.NN): "RightScales",
}


def kind_of(kernel: Kernel) -> str:
    """The kernel's `tw::Kind`."""
    return "MIXED" if len(kernel.parts) > 1 else next(iter(kernel.parts)).name


def has_guards(kernel: Kernel) -> bool:
    return any(isinstance(statement, Require) for statement in kernel.statements())


@frozen
class EntryPoints:
    """The global names of a kernel, and of the host function that launches it."""

    kernel: str
    start: str


def write_kernel(out: Writer, interface: Interface, kernel: Kernel, names: EntryPoints, arch: Architecture) -> None:
    _KernelWriter(out, interface, kernel, arch).write(names)


def declare_start(out: Writer, interface: Interface, kernel: Kernel, names: EntryPoints, arch: Architecture) -> None:
    out.line(f"{_KernelWriter(out, interface, kernel, arch).start_head(names)};")


def float_literal(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if math.isnan(single):
        return '__builtin_nanf("")'
    return f"{'-' if single < 0 else ''}__builtin_inff()" if math.isinf(single) else f"{single!s}f"


class _KernelWriter(ControlWriter):
    def __init__(self, out: Writer, interface: Interface, kernel: Kernel, arch: Architecture) -> None:
        super().__init__(out, interface, Identifiers())
        self._kernel, self._arch = kernel, arch
        operands = {(Space.L0A, arch.left_layout): "Left", (Space.L0B, arch.right_layout): "Right"}
        self._tile_types = _TILE_TYPES | operands
        self._slots = {slot.name: slot for slot in kernel.slots}
        for symbol in (BLOCK, BLOCKS, SUBBLOCK, *kernel.scalars):
            self.variable(symbol.name)
        self._buffers = {name: self.names.fresh(f"{name}_gm") for name in kernel.buffers}
        # The objects declared for operands that are still in scope and up to date, with the variables they depend on.
        self._objects: dict[Tile | Window, tuple[str, set[str]]] = {}
        self._announced: Location | None = None  # The line that the emulator is sure to have been told of last.

    def _is_intra(self, flag: int) -> bool:
        """Whether a cross-core flag uses the chip's flags within a block, which cannot join two vector cores.

        A wait has only an id, so the sets of that id decide.
        """
        return self._arch.has_intra_flags and flag not in self._flags_between_vectors

    @cached_property
    def _flags_between_vectors(self) -> set[int]:
        statements = self._kernel.statements()
        return {each.id for each in statements if isinstance(each, SetCrossFlag) and each.peers is Peers.VECTORS}

    def _parameters(self, in_gm: str = "") -> dict[str, str]:
        """What comes before each parameter's name."""
        kernel, pointer = self._kernel, f"{in_gm}uint8_t *"
        types = {"first_block": "int64_t ", "blocks": "int64_t "} | dict.fromkeys(self._buffers.values(), pointer)
        types |= {self.variable(s.name): "float " if isinstance(s, FloatArg) else "int64_t " for s in kernel.scalars}
        types |= {"ffts": "uint64_t "} if kind_of(kernel) == "MIXED" else {}
        return types | ({"status": pointer} if has_guards(kernel) else {})

    def _declarations(self, in_gm: str = "") -> str:
        return ", ".join(kind + name for name, kind in self._parameters(in_gm).items())

    def start_head(self, names: EntryPoints) -> str:
        return f"TW_EXPORT void {names.start}(tw::host::Run &run, uint32_t groups, {self._declarations()})"

    def write(self, names: EntryPoints) -> None:
        out, kernel, kind = self.out, self._kernel, kind_of(self._kernel)
        origin = f", from {place(kernel.location)}" if kernel.location else ""
        out.line(f"// {comment(f'{kind.capitalize()} kernel {kernel.name}{origin}')}")
        out.line(f"#ifdef TW_{kind}_KERNELS")
        with out.block(f"TW_KERNEL void {names.kernel}({self._declarations('__gm__ ')})"):
            for core, body in kernel.parts.items():
                out.line(f"#ifdef TW_{core.name}")
                self._part(core, body, kind)
                out.line("#endif")
        out.line()
        with out.block(self.start_head(names)):
            out.line(f"TW_START(run, {names.kernel}, {kind}, groups, {', '.join(self._parameters())});")
        out.line("#endif")

    def _part(self, core: Core, body: Body, kind: str) -> None:
        if kind == "VECTOR":
            head = "block = first_block + tw::vector_core(), subblock = 0; tw::has_block()"
        else:
            head = "block = first_block + tw::group(), subblock = tw::subblock(); "
            head += "tw::on_cube()" if core is Core.CUBE else "!tw::on_cube()"
        with self.out.block(f"if ([[maybe_unused]] const int64_t {head})"):
            self.out.line("using namespace tw::device;")
            self.out.line("const uint64_t control = tw::enter();")
            if kind == "MIXED" and not self._arch.has_intra_flags:
                self.out.line("set_ffts_base_addr(ffts);")
            if any(isinstance(statement, Require) for statement in walk(body)):
                self.out.line("bool failed = false;")
            self.declare_variables(body, self._kernel.slots)
            self.body(body)
            self.out.line("tw::leave(control);")

    def body(self, body: Body) -> None:
        outer = {name for name, _ in self._objects.values()}
        self._announced = None
        super().body(body)
        self._announced = None
        self._objects = {operand: entry for operand, entry in self._objects.items() if entry[0] in outer}

    def statement(self, statement: Statement) -> None:
        if isinstance(statement, Assign | Read | For) and (changed := assignments_in((statement,))):
            self._objects = {key: entry for key, entry in self._objects.items() if entry[1].isdisjoint(changed)}
        super().statement(statement)

    def goes_on(self, loop: For) -> str:
        """A kernel runs on after a failed guard, on values that might never end the loop."""
        has_guard = any(isinstance(statement, Require) for statement in walk(loop.body))
        return super().goes_on(loop) + " && !failed" * has_guard

    def failure(self, guard: int, values: list[str]) -> str:
        return f"tw::fail({', '.join(['status', 'failed', str(guard), *values])})"

    def other(self, statement: Statement) -> None:
        if statement.location and statement.location != self._announced:
            self._announced = statement.location
            self.out.line(f"TW_AT({string(place(statement.location))});")
        match statement:
            case Instruction():
                text = self._call(statement)
            case SetFlag(source, target, flag) | WaitFlag(source, target, flag):
                event = f"EVENT_ID{flag}" if isinstance(flag, int) else f"tw::event({self.expr(flag)})"
                verb = "set" if isinstance(statement, SetFlag) else "wait"
                text = f"{verb}_flag(PIPE_{source}, PIPE_{target}, {event})"
            case PipeBarrier(pipe):
                text = f"pipe_barrier(PIPE_{pipe})"
            case SetCrossFlag(pipe, _, flag) if self._is_intra(flag):
                text = f"tw::set_intra_flag<PIPE_{pipe}>({flag})"
            case WaitCrossFlag(flag, _, pipe) if self._is_intra(flag):
                text = f"tw::wait_intra_flag<PIPE_{pipe}>({flag})"
            case SetCrossFlag(pipe, peers, flag):
                text = f"tw::set_cross_flag<PIPE_{pipe}>(/*mode=*/{peers.value}, /*id=*/{flag})"
            case WaitCrossFlag(flag, _, pipe):
                text = f"wait_flag_dev(PIPE_{pipe}, {flag})" if self._arch.has_intra_flags else f"wait_flag_dev({flag})"
            case Read(variable, buffer, dtype, offset, refresh):
                arguments = f"{self._buffers[buffer]}, {self.expr(offset)}{', /*refresh=*/true' * refresh}"
                text = f"{self.variable(variable.name)} = tw::read<{element_type(dtype)}>({arguments})"
            case _:
                raise UnsupportedError(f"{type(statement).__name__} belongs on the host", statement.location)
        for line in (text if text.endswith("}") else f"{text};").split("\n"):
            self.out.line(line)

    def _call(self, instruction: Instruction) -> str:
        record = record_for(instruction, self._arch)
        operands = record.views(instruction.operands) if record.views else instruction.operands
        dtype, texts = None, []
        for operand in operands:
            if isinstance(operand, Tile | Window):
                dtype = operand.dtype  # A scalar takes the dtype of the operand before it.
                texts.append(self._object(operand))
            else:
                texts.append(self._scalar(operand, None if record.indices else record.scalar_dtype or dtype))
        return record.cpp.format(*texts, mode=record.modes[instruction.mode] if record.modes else "")

    def _scalar(self, value: Scalar, dtype: DataType | None) -> str:
        if isinstance(value, FloatArg):
            text = self.variable(value.name)
        elif isinstance(value, float) or (isinstance(value, int) and dtype and dtype.is_float):
            text = float_literal(value)
        elif dtype is None:
            return self.expr(value)
        else:
            text = f"{'float' if dtype.is_float else element_type(dtype)}({self.expr(value)})"
        if dtype is None or dtype is float32 or not dtype.is_float:
            return text
        return f"tw::element<{element_type(dtype)}>({text})"

    def _object(self, operand: Tile | Window) -> str:
        """The name of a C++ object for the operand, which is declared if there is none."""
        if operand not in self._objects:
            name, exprs = self._tile(operand) if isinstance(operand, Tile) else self._window(operand)
            self._objects[operand] = name, {symbol.name for symbol in symbols_in(*exprs)}
        return self._objects[operand][0]

    def _window(self, window: Window) -> tuple[str, tuple[Expr, ...]]:
        name = self.names.fresh(f"{window.buffer}_window")
        exprs = window.offset, *window.extents, window.stride
        arguments = ", ".join([self._buffers[window.buffer], *map(self.expr, exprs)])
        self.out.line(f"auto {name} = tw::{window.layout.name.lower()}<{element_type(window.dtype)}>({arguments});")
        return name, exprs

    def _tile(self, tile: Tile) -> tuple[str, tuple[Expr, ...]]:
        slot = self._slots[tile.slot]
        if not slot.addresses:
            raise UnsupportedError(f"slot {slot.name} has no address; allocate it first", self._kernel.location)
        suffix = f"_{tile.space.name.lower()}"
        name = self.names.fresh(slot.name.removesuffix(suffix) + suffix)
        choices = (slot.addresses[slot.phase],) if isinstance(slot.phase, int) else slot.addresses
        known_offset = tile.offset if isinstance(tile.offset, int) else 0
        addresses = ", ".join(hex(address + known_offset) for address in choices)
        if isinstance(tile.offset, Formula):
            base = addresses if len(choices) == 1 else f"tw::pick<{addresses}>({self.expr(slot.phase)})"
            assign = f"TASSIGN({name}, {base} + ({self.expr(tile.offset)}));"
        elif len(choices) == 1:
            assign = f"TASSIGN<{addresses}>({name});"
        else:
            assign = f"tw::assign<{addresses}>({name}, {self.expr(slot.phase)});"
        if tile.space in (Space.L0A, Space.L0B):
            # A transposing extract pads float32's k to 16 and not 8. A matmul cannot tell, so they all do.
            assign += f" {name}.SetKAligned({str(tile.dtype is float32).lower()});"
        rows, cols = tile.capacity
        kind = f"{self._tile_types[tile.space, tile.layout]}<{element_type(tile.dtype)}, {rows}, {cols}>"
        self.out.line(f"tw::{kind} {name}({', '.join(map(self.expr, tile.valid))}); {assign}")
        return name, (*tile.valid, tile.offset, slot.phase)
