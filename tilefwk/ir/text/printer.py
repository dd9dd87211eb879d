"""Either IR as text. Any program prints, valid or not, so that a broken one can be looked at."""

from __future__ import annotations

import base64
import enum
import math
import numbers
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.errors import Location
from tilefwk.ir import graph, tile
from tilefwk.ir.common import Buffer, FloatArg, Signature, TensorType
from tilefwk.ir.graph.ops import OPS
from tilefwk.ir.remarks import ANNOTATIONS
from tilefwk.ir.returns import plain_returns
from tilefwk.ir.text.syntax import COMMANDS, UNNAMED, VERSION, quote, spell, spell_member, spell_tensor
from tilefwk.numerics import widen
from tilefwk.symbolic import Formula, Symbol, bounds, symbols_in, to_python
from tilefwk.target import TARGETS, Target

_MAX_LISTED_ELEMENTS = 64
_COMMAND_OF = {kind: (word, positional) for word, (kind, positional) in COMMANDS.items()}
_OP_NAMES = {kind: name for name, kind in OPS.items()}


def print_graph(program: graph.Graph, *, data: bool = True, base_names: bool = False) -> str:
    """The text of a graph.

    `data=False` leaves out the elements of constants, for `parse_text` to be given by name. `base_names=True` leaves
    out the folders of source files, so that the text is the same on every machine.
    """
    printer = _GraphPrinter(data, base_names)
    printer.signature(program.signature)
    for choice in program.choices:
        printer.command(choice)
    printer.gap()
    with printer.block("body"):
        printer.region(program.body, "return")
    return printer.text("graph")


def print_tiles(program: tile.TileProgram, *, data: bool = True, base_names: bool = False) -> str:
    """The text of a tile program, with the options of `print_graph`."""
    printer = _TilePrinter(data, base_names)
    printer.program(program)
    return printer.text("tiles")


def _float(value: float) -> str:
    return "-nan" if math.isnan(value) and math.copysign(1, value) < 0 else repr(value)


def _elements(data: Array) -> str:
    """A short constant as numbers, any other as its little-endian bytes. Only bytes keep the payload of a NaN."""
    flat = data.reshape(-1)
    if flat.size <= _MAX_LISTED_ELEMENTS and not np.isnan(wide := widen(flat)).any():
        return f"[{', '.join(str(item).lower() for item in wide)}]"
    raw = flat.view(f"u{flat.itemsize}").astype(f"<u{flat.itemsize}").tobytes()
    return f'base64("{base64.b64encode(raw).decode()}")'


def _symbol_type(symbol: Symbol) -> str:
    low, high = ("" if abs(bound) == math.inf else str(int(bound)) for bound in bounds(symbol))
    multiple = "" if symbol.multiple_of == 1 else f", multiple_of={symbol.multiple_of}"
    return f"int[{low}..{high}{multiple}]" if low or high or multiple else "int"


class _Printer:
    """Declarations take effect in the order that the reader meets them, so lines are put together in that order."""

    def __init__(self, data: bool, base_names: bool) -> None:
        self.data, self.base_names = data, base_names
        self.lines: list[str] = []
        self.depth = 0
        self.files: dict[str, str] = {}
        self.scope: dict[str, Symbol | FloatArg] = {}

    def text(self, kind: str) -> str:
        files = [f"file {spell(short)} = {quote(path)}" for path, short in self.files.items() if short != path]
        return "\n".join([f"tilefwk {kind} {VERSION}", *([] if self.base_names else files), *self.lines, ""])

    def gap(self) -> None:
        self.lines.append("")

    def emit(self, statement: str, location: Location | None = None) -> None:
        if location is not None and location.file != UNNAMED:
            statement += f"  @ {spell(self._short_name(location.file))}:{location.line}"
        self.lines.append("  " * self.depth + statement)

    def _short_name(self, path: str) -> str:
        if path not in self.files:
            short = PureWindowsPath(path).name or path  # It splits at either kind of slash.
            while not self.base_names and short in self.files.values():
                short += "_"
            self.files[path] = short
        return self.files[path]

    @contextmanager
    def block(
        self, opener: str, location: Location | None = None, outputs: Iterable[graph.Variable] = ()
    ) -> Iterator[None]:
        self.emit(f"{opener} {{", location)
        self.depth += 1
        yield
        self.depth -= 1
        self.scope.update({output.name: output for output in outputs if isinstance(output, Symbol)})
        declared = ", ".join(map(self.declare, outputs))
        self.emit(f"}} -> {declared}" if declared else "}")

    def otherwise(self) -> None:
        self.lines.append(f"{'  ' * (self.depth - 1)}}} else {{")

    def declare(self, item: graph.Variable | Buffer | FloatArg) -> str:
        if isinstance(item, graph.Value | Buffer):
            return f"{(spell if isinstance(item, Buffer) else spell_tensor)(item.name)}: {self.term(item.type)}"
        self.scope[item.name] = item
        return f"{spell(item.name)}: {'float' if isinstance(item, FloatArg) else _symbol_type(item)}"

    def _mention(self, scalars: Iterable[Symbol | FloatArg]) -> None:
        """Declare whatever is used ahead of its definition, as a loop's index is in the phase of a slot."""
        missing = [scalar for scalar in scalars if self.scope.get(scalar.name) != scalar]
        for scalar in sorted(missing, key=lambda scalar: scalar.name):
            self.emit(f"symbol {self.declare(scalar)}")

    def term(self, value: Any) -> str:
        match value:
            case None | bool():
                return str(value).lower()
            case enum.Enum():
                return spell_member(value)
            case numbers.Integral():
                return str(int(value))
            case Formula():
                self._mention(symbols_in(value))
                return to_python(value, spell)
            case tuple():
                return f"[{self.terms(value)}]"
            case str():
                return spell(value)
            case numbers.Real():
                return _float(float(value))
            case FloatArg():
                self._mention([value])
                return spell(value.name)
            case graph.Value():
                return spell_tensor(value.name)
            case TensorType():
                return f"{value.dtype}[{self.arguments(value, value.shape, ('dtype', 'shape'))}]"
            case tile.Tile():
                head = value.slot, TensorType(value.dtype, value.capacity)
                implied = ("slot", "space", "dtype", "capacity", *(["valid"] if value.valid == value.capacity else []))
                return f"{value.space}({self.arguments(value, head, implied)})"
            case tile.Window():
                head = value.buffer, TensorType(value.dtype, value.extents)
                return f"GM({self.arguments(value, head, ('buffer', 'dtype', 'extents'))})"
        return f"{type(value).__name__}({self.arguments(value)})"

    def terms(self, values: Iterable[object]) -> str:
        return ", ".join(map(self.term, values))

    def arguments(self, record: Any, head: Iterable[object] = (), covered: Collection[str] = ()) -> str:
        """`head`, then by name each field that is not `covered` and is not its default."""
        parts = [self.term(value) for value in head]
        for entry in fields(record):
            if entry.name not in covered and entry.name not in ANNOTATIONS:
                value = getattr(record, entry.name)
                if value != entry.default:
                    parts.append(f"{entry.name}={self.term(value)}")
        return ", ".join(parts)

    def options(self, record: Any, *covered: str) -> str:
        rest = self.arguments(record, covered=covered)
        return f" with {rest}" if rest else ""

    def command(self, record: Any) -> None:
        word, positional = _COMMAND_OF[type(record)]
        leading = [entry.name for entry in fields(record)[:positional]]
        arguments = self.arguments(record, [getattr(record, name) for name in leading], leading)
        self.emit(f"{word} {arguments}", getattr(record, "location", None))

    def loop_head(self, loop: graph.Loop | tile.For) -> str:
        steps = self.terms((loop.start, loop.stop, loop.step))
        return f"for {spell(loop.index.name)}: {_symbol_type(loop.index)} in range({steps})"

    def signature(self, signature: Signature) -> None:
        self.gap()
        options = self.options(signature, "name", "params", "sizes", "results", "constants", "returns")
        if signature.returns != plain_returns(len(signature.results)):
            options += f"{',' if options else ' with'} returns={quote(signature.returns)}"
        self.emit(f"program {spell(signature.name)}{options}")
        for word, items in (("size", signature.sizes), ("param", signature.params), ("result", signature.results)):
            for item in items:
                options = self.options(item, "name", "type") if isinstance(item, Buffer) else ""
                self.emit(f"{word} {self.declare(item)}{options}")
        for constant in signature.constants:
            elements = f" = {_elements(constant.data)}" if self.data and constant.data is not None else ""
            self.emit(
                f"constant {self.declare(constant.buffer)}{elements}{self.options(constant.buffer, 'name', 'type')}"
            )


class _GraphPrinter(_Printer):
    def region(self, region: graph.Region, ending: str = "yield") -> None:
        for node in region.nodes:
            self._node(node)
        if region.results:
            self.emit(f"{ending} {self.terms(region.results)}")

    def _node(self, node: graph.Node) -> None:
        match node:
            case graph.Apply():
                call = f"{_OP_NAMES[type(node.op)]}({self.arguments(node.op, node.inputs)})"
                options = self.options(node, "op", "inputs", "output")
                self.emit(f"{self.declare(node.output)} = {call}{options}", node.location)
            case graph.ReadScalar():
                arguments = self.arguments(node, (node.source, node.index), ("symbol", "source", "index"))
                self.emit(f"let {self.declare(node.symbol)} = read({arguments})", node.location)
            case graph.Let():
                value = self.term(node.value)
                self.emit(f"let {self.declare(node.symbol)} = {value}", node.location)
            case graph.Loop():
                self._loop(node)
            case graph.Branch():
                options = self.options(node, "condition", "then", "otherwise", "outputs")
                with self.block(f"if {self.term(node.condition)}{options}", node.location, node.outputs):
                    self.region(node.then)
                    if node.otherwise.nodes or node.otherwise.results:
                        self.otherwise()
                        self.region(node.otherwise)
            case graph.Call():
                pairs = zip(node.parameters, node.inputs, strict=False)
                given = ", ".join(f"{self.declare(parameter)} = {self.term(value)}" for parameter, value in pairs)
                options = self.options(node, "name", "parameters", "inputs", "body", "outputs")
                with self.block(f"call {spell(node.name)}({given}){options}", node.location, node.outputs):
                    self.region(node.body)
            case graph.Invoke():
                self._invoke(node)
            case _:
                self.command(node)

    def _invoke(self, node: graph.Invoke) -> None:
        """A call whose block is the text of a whole program, which has names and files of its own."""
        program, signature = node.callee.program, node.callee.signature
        pairs = zip(signature.arguments, node.inputs, strict=False)
        given = ", ".join(
            f"{spell(param.name)}: {self.term(value.type)} = {self.term(value)}" for param, value in pairs
        )
        if isinstance(program, graph.Graph):
            kind, text = "graph", print_graph(program, base_names=self.base_names)
        else:
            kind, text = "tiles", print_tiles(program, base_names=self.base_names)
        head = f"call {spell(signature.name)}({given}) with scalars={self.term(node.scalars)}"
        with self.block(head, node.location, node.outputs), self.block(kind):
            for line in filter(None, text.split("\n")[1:]):
                self.emit(line)

    def _loop(self, loop: graph.Loop) -> None:
        head, initial = self.loop_head(loop), [self.term(operand) for operand in loop.initial]
        self.scope.update({item.name: item for item in (loop.index, *loop.carries) if isinstance(item, Symbol)})
        options = self.options(loop, "index", "start", "stop", "step", "carries", "initial", "body", "outputs")
        carries = ", ".join(
            f"{self.declare(carry)} = {first}" for carry, first in zip(loop.carries, initial, strict=False)
        )
        with self.block(f"{head}{f' carry {carries}' if carries else ''}{options}", loop.location, loop.outputs):
            self.region(loop.body)


class _TilePrinter(_Printer):
    def program(self, program: tile.TileProgram) -> None:
        self._target(program.target)
        self.signature(program.signature)
        self.emit(f"workspace {self.term(program.workspace_size)}")
        for each in (*program.temporaries, *program.bypasses):
            self.command(each)
        for kernel in program.kernels:
            self.gap()
            self._kernel(kernel)
        self.gap()
        with self.block("host"):
            self._body(program.host)

    def _target(self, target: Target) -> None:
        """A chip is its name, with whatever differs from the record of that name."""
        known = TARGETS.get(target.name)
        names = [entry.name for entry in fields(target) if entry.name != "name"]
        changed = [name for name in names if known is None or getattr(known, name) != getattr(target, name)]
        options = ", ".join(f"{name}={self.term(getattr(target, name))}" for name in changed)
        self.emit(f"target {quote(target.name)}{f' with {options}' if options else ''}")

    def _kernel(self, kernel: tile.Kernel) -> None:
        outside = self.scope
        self.scope = {symbol.name: symbol for symbol in (tile.BLOCK, tile.BLOCKS, tile.SUBBLOCK)}
        parameters = ", ".join([*map(spell, kernel.buffers), *map(self.declare, kernel.scalars)])
        options = self.options(kernel, "name", "buffers", "scalars", "slots", "cube", "vector")
        with self.block(f"kernel {spell(kernel.name)}({parameters}){options}", kernel.location):
            for slot in kernel.slots:
                self.command(slot)
            for core, body in kernel.parts.items():
                with self.block(spell_member(core)):
                    self._body(body)
        self.scope = outside

    def _body(self, body: tile.Body) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, statement: tile.Statement) -> None:
        match statement:
            case tile.Instruction():
                arguments = self.arguments(statement, statement.operands, ("name", "operands"))
                self.emit(f"{statement.name} {arguments}".rstrip(), statement.location)
            case tile.Assign():
                value = self.term(statement.value) + self.options(statement, "variable", "value")
                self.emit(f"let {self.declare(statement.variable)} = {value}", statement.location)
            case tile.Read():
                arguments = self.arguments(
                    statement, (statement.buffer, statement.dtype), ("variable", "buffer", "dtype")
                )
                self.emit(f"let {self.declare(statement.variable)} = read({arguments})", statement.location)
            case tile.For():
                head = self.loop_head(statement) + self.options(statement, "index", "start", "stop", "step", "body")
                self.declare(statement.index)
                with self.block(head, statement.location):
                    self._body(statement.body)
            case tile.If():
                options = self.options(statement, "condition", "then", "otherwise")
                with self.block(f"if {self.term(statement.condition)}{options}", statement.location):
                    self._body(statement.then)
                    if statement.otherwise:
                        self.otherwise()
                        self._body(statement.otherwise)
            case _:
                self.command(statement)
