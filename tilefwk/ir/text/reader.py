"""Lines as a program of either IR."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from tilefwk.dtypes import Array, bool_
from tilefwk.errors import Error, Location, ParseError
from tilefwk.ir import graph, tile
from tilefwk.ir.common import Buffer, Constant, FloatArg, Signature, TensorType
from tilefwk.ir.graph.ops import OPS
from tilefwk.ir.graph.verifier import result_type, verify_graph
from tilefwk.ir.returns import is_nesting, plain_returns
from tilefwk.ir.text.lines import Line, Syntax, excerpt, fail, parse_lines
from tilefwk.ir.text.syntax import COMMANDS
from tilefwk.ir.text.terms import TermReader, is_call, kind_of
from tilefwk.ir.tile.verifier import verify_tiles
from tilefwk.symbolic import Expr, Symbol, symbols_in
from tilefwk.target import ARCHITECTURES, TARGETS, Target

T = TypeVar("T")

_SIGNATURE_WORDS = ("file", "symbol", "program", "size", "param", "result", "constant")


def read_program(text: str, filename: str, constants: Mapping[str, Array]) -> graph.Graph | tile.TileProgram:
    kind, lines = parse_lines(text, filename)
    reader = _GraphReader if kind == "graph" else _TileReader
    try:
        return reader(filename, constants, keep_locations=True).verified(lines)
    except Error:
        pass
    # The fault is in the text, not on the line of Python that a statement came from, so find it again without those.
    try:
        return reader(filename, constants, keep_locations=False).verified(lines)
    except Error as error:
        raise ParseError(error.message, error.location or Location(filename, 1)) from None


class _Reader(TermReader):
    """What the two IRs share: the signature, declarations and simple statements."""

    def __init__(self, filename: str, constants: Mapping[str, Array], keep_locations: bool) -> None:
        super().__init__()
        self.start, self.supplied, self.keep_locations = Location(filename, 1), constants, keep_locations
        self.files: dict[str, str] = {}
        self.declared: dict[str, list[Any]] = {"size": [], "param": [], "result": [], "constant": []}

    def at(self, line: Line) -> list[Syntax]:
        """Turn to a line, and give its parts."""
        self.line = line
        return list(line.statement.children)

    def location(self, line: Line) -> Location:
        if line.location is None:
            return line.place
        self.at(line)
        file, number = self.name(line.location.children[0]), self.integer(line.location.children[1])
        return Location(self.files.get(file, file), number) if self.keep_locations else line.place

    def node(self, kind: type[T], line: Line, arguments: Sequence[Syntax] = (), /, **known: Any) -> T:
        """The statement on `line`, from `arguments`, the line's options and what is already `known`."""
        self.at(line)
        if any(entry.name == "location" for entry in fields(kind)):  # type: ignore[arg-type]
            known["location"] = self.location(line)
        return self.record(kind, [*arguments, *line.options], **known)

    def misplaced(self, line: Line, where: str) -> NoReturn:
        line.fail(f"{excerpt(line.word)} is not a statement of {where}")

    def plain(self, line: Line) -> list[Syntax]:
        """The parts of a line that takes no options."""
        if line.options:
            line.fail(f"{excerpt(line.word)} takes no options", line.options[0])
        return self.at(line)

    def inside(self, line: Line) -> list[Line]:
        """The lines of a block that has no outputs."""
        if line.closer is not None and line.closer.statement.children:
            line.closer.fail("only the loops, branches and calls of a graph have outputs")
        return line.body or []

    def only(self, lines: Iterable[Line], word: str, is_block: bool = False) -> Line:
        found = [line for line in lines if line.word == word]
        if not found:
            fail(f"the text has no '{word}' line", self.start)
        if len(found) > 1:
            found[1].fail(f"'{word}' is given twice")
        if (found[0].body is not None) != is_block:
            found[0].fail(f"'{word}' {'opens a block, so it needs a' if is_block else 'takes no'} '{{'")
        return found[0]

    def sole_argument(self, line: Line, hint: Any) -> Any:
        arguments = self.at(line)[-1].children
        if len(arguments) != 1:
            line.fail(f"'{line.word}' takes one value")
        return self.value(arguments[0], hint)

    def scalar(self, typed: Syntax, allow_float: bool = False) -> Any:
        """Declare `name: int[...]`, or `name: float`. From here on, that is what the name means."""
        token, type = typed.children
        if kind_of(token) == "TENSOR" or type.data not in ("int_type", "float_type" if allow_float else None):
            self.fail("expected an integer, as in n: int[0..]", typed)
        name = self.name(token)
        self.scalars[name] = FloatArg(name) if type.data == "float_type" else self.symbol(name, type)
        return self.scalars[name]

    def command(self, line: Line, allowed: Any, where: str) -> Any:
        if line.statement.data != "command" or not issubclass(COMMANDS.get(line.word, (object,))[0], allowed):
            self.misplaced(line, where)
        return self.node(COMMANDS[line.word][0], line, line.statement.children[-1].children)

    def declaration(self, line: Line) -> None:
        """A line whose word is one of _SIGNATURE_WORDS."""
        parts = self.at(line)
        if line.word == "file":
            self.plain(line)
            self.files[self.name(parts[0])] = self.name(parts[1])
        elif line.word == "symbol":
            self.scalar(self.plain(line)[1], allow_float=True)
        elif line.word == "constant":
            buffer = self._buffer(parts[0])
            self.declared["constant"].append(Constant(buffer, self._data(buffer, *parts[1:])))
        elif line.word == "size" or (line.word == "param" and kind_of(parts[1].children[1]) != "tensor_type"):
            self.declared[line.word].append(self.scalar(self.plain(line)[1], allow_float=line.word == "param"))
        elif line.word != "program":
            self.declared[line.word].append(self._buffer(parts[1]))

    def signature(self, lines: list[Line]) -> Signature:
        line = self.only(lines, "program")
        lists = {f"{word}s": tuple(items) for word, items in self.declared.items()}
        signature = self.node(Signature, line, name=self.sole_argument(line, str), **lists)
        if not any(option.children[0] == "returns" for option in line.options):
            signature = replace(signature, returns=plain_returns(len(signature.results)))
        in_shapes = symbols_in(*(size for buffer in signature.arguments for size in buffer.type.shape))
        floats = {param.name for param in signature.params if isinstance(param, FloatArg)}
        unsolved = [size.name for size in signature.sizes if size not in in_shapes]
        for name, bits in signature.doubles:
            if name not in floats or bits not in unsolved:
                line.fail(f"doubles needs a float param and a size of its own, not {excerpt(name)}, {excerpt(bits)}")
            floats.remove(name)
            unsolved.remove(bits)
        if unsolved:
            line.fail(f"the size {excerpt(unsolved[0])} is in no parameter's shape; make it a param instead")
        with suppress(ValueError, RecursionError):
            if is_nesting(json.loads(signature.returns), len(signature.results)):
                return signature
        line.fail(f'returns={excerpt(signature.returns)} is not JSON such as 0 or {{"tuple": [0, 1]}} over the results')

    def _buffer(self, typed: Syntax) -> Buffer:
        name, type = self.name(typed.children[0]), self.tensor_type(typed.children[1])
        if self.line.word != "result":
            self.tensors[name] = graph.Value(name, type)
        return self.node(Buffer, self.line, name=name, type=type)

    def _data(self, buffer: Buffer, term: Syntax | None = None) -> Array:
        type = buffer.type.packed
        dtype, shape = type.dtype, tuple(size for size in type.stored_shape if isinstance(size, int))
        if len(shape) != len(type.stored_shape) or min(shape, default=0) < 0:
            self.fail(f"a constant needs a static shape, not {list(buffer.type.shape)}")
        if term is None:
            if buffer.name not in self.supplied:
                self.fail(f"the text leaves out the data of constant {excerpt(buffer.name)}, and none was supplied")
            data = np.asarray(self.supplied[buffer.name], order="C")
            if data.dtype != dtype.numpy or data.shape != shape:
                self.fail(
                    f"the constant is stored as {dtype}{list(shape)}, but was given {data.dtype}{list(data.shape)}"
                )
            return data
        flat = self._listed(term, type) if kind_of(term) == "list" else self._decoded(term, type)
        try:
            return flat.reshape(shape)
        except ValueError:
            self.fail(f"{flat.size} elements do not make the stored shape {list(shape)}", term)

    def _listed(self, term: Syntax, type: TensorType) -> Array:
        dtype = type.dtype
        items = [
            self.value(item, bool if dtype is bool_ else float if dtype.is_float else int) for item in term.children
        ]
        try:
            with np.errstate(over="raise"):
                return np.array(items, dtype.numpy)
        except (OverflowError, FloatingPointError):
            self.fail(f"an element does not fit in {dtype}", term)

    def _decoded(self, term: Syntax, type: TensorType) -> Array:
        if not is_call(term, "base64") or len(arguments := term.children[1].children) != 1:
            self.fail('expected a list of elements, or base64("...")', term)
        encoded, size = self.value(arguments[0], str), type.dtype.itemsize
        try:
            bits = np.frombuffer(base64.b64decode(encoded, validate=True), f"<u{size}").astype(f"u{size}", copy=False)
        except ValueError as error:
            self.fail(f"this is not the base64 of {type.dtype} elements: {error}", term)
        return bits.astype(bool) if type.dtype is bool_ else bits.view(type.dtype.numpy)


class _GraphReader(_Reader):
    def verified(self, lines: list[Line]) -> graph.Graph:
        body_line, body = self.only(lines, "body", is_block=True), graph.Region(())
        choices: list[graph.Choice] = []
        for line in lines:
            if line is body_line:
                body = self._region(self.inside(line), "return")
            elif line.word in _SIGNATURE_WORDS:
                self.declaration(line)
            else:
                choices.append(self.command(line, graph.Choice, "a graph's signature"))
        program = graph.Graph(self.signature(lines), body, tuple(choices))
        verify_graph(program)
        return program

    def _region(self, lines: list[Line], ending: str = "yield") -> graph.Region:
        nodes, results = [], ()
        for line in lines:
            if line.word == "symbol":
                self.declaration(line)
            elif line.word not in ("yield", "return") or line.body is not None:
                nodes.append(self._node(line))
            elif line.word != ending or line is not lines[-1]:
                line.fail(f"this block gives its results with one '{ending}', on its last line")
            else:
                results = tuple(self.value(term, graph.Operand) for term in self.plain(line)[-1].children)
        return graph.Region(tuple(nodes), results)

    def _node(self, line: Line) -> graph.Node:
        parts = self.at(line)
        match line.statement.data:
            case "apply":
                return self._apply(line)
            case "let" if is_call(parts[1], "read"):
                read = self.node(graph.ReadScalar, line, parts[1].children[1].children, symbol=None)
                return replace(read, symbol=self.scalar(parts[0]))
            case "let":
                value = self.expression(parts[1])
                return self.node(graph.Let, line, symbol=self.scalar(parts[0]), value=value)
            case "loop":
                return self._loop(line)
            case "composite" if [inner.word for inner in line.body or []] in (["graph"], ["tiles"]):
                return self._invoke(line)
            case "composite":
                return self._call(line)
            case "branch":
                condition = self.expression(parts[0])
                then, otherwise = self._region(line.body or []), self._region(line.otherwise or [])
                outputs = self._outputs(line)
                return self.node(
                    graph.Branch, line, condition=condition, then=then, otherwise=otherwise, outputs=outputs
                )
        node: graph.Node = self.command(line, graph.Node, "a graph")
        return node

    def _apply(self, line: Line) -> graph.Apply:
        target, *annotation, call = self.at(line)
        word, arguments = call.children
        if word not in OPS:
            line.fail(f"there is no op {excerpt(word)}; the ops are {', '.join(OPS)}", word)
        operands, attributes = self.split(arguments.children)
        inputs, op = tuple(self.value(term, graph.Value) for term in operands), self.record(OPS[word], attributes)
        if annotation:
            type = self.tensor_type(annotation[0])
        else:
            try:
                type = result_type(op, inputs)
            except Error as error:
                line.fail(error.message, word)
        output = self.tensors[self.name(target)] = graph.Value(self.name(target), type)
        return self.node(graph.Apply, line, op=op, inputs=inputs, output=output)

    def _loop(self, line: Line) -> graph.Loop:
        typed, *parts = self.at(line)
        start, stop, step = map(self.expression, parts[:3])
        initial = tuple(self.value(carry.children[1], graph.Operand) for carry in parts[3:])
        index, carries = self.scalar(typed), self._variables([carry.children[0] for carry in parts[3:]])
        body, outputs = self._region(line.body or []), self._outputs(line)
        steps = {"index": index, "start": start, "stop": stop, "step": step}
        return self.node(graph.Loop, line, **steps, carries=carries, initial=initial, body=body, outputs=outputs)

    def _call(self, line: Line) -> graph.Call:
        token, *given = self.at(line)
        name, inputs = self.name(token), tuple(self.value(pair.children[1], graph.Value) for pair in given)
        parameters, body = tuple(self._tensor(pair.children[0]) for pair in given), self._region(line.body or [])
        assert line.closer is not None
        outputs = tuple(map(self._tensor, self.at(line.closer)))
        return self.node(graph.Call, line, name=name, parameters=parameters, inputs=inputs, body=body, outputs=outputs)

    def _invoke(self, line: Line) -> graph.Invoke:
        assert line.body and line.closer is not None
        inputs = tuple(self.value(pair.children[1], graph.Value) for pair in self.at(line)[1:])
        kind = _GraphReader if line.body[0].word == "graph" else _TileReader
        reader = kind(self.start.file, {}, self.keep_locations)
        reader.start = line.place
        callee = graph.Callee(reader.verified(self.inside(line.body[0])))
        outputs = tuple(map(self._tensor, self.at(line.closer)))
        return self.node(graph.Invoke, line, callee=callee, inputs=inputs, outputs=outputs)

    def _outputs(self, line: Line) -> tuple[graph.Variable, ...]:
        assert line.closer is not None
        return self._variables(self.at(line.closer))

    def _variables(self, declarations: list[Syntax]) -> tuple[graph.Variable, ...]:
        # Scalars are declared first, since the size of a tensor may be one of them.
        scalars = [None if kind_of(typed.children[0]) == "TENSOR" else self.scalar(typed) for typed in declarations]
        return tuple(self._tensor(typed) if s is None else s for typed, s in zip(declarations, scalars, strict=True))

    def _tensor(self, typed: Syntax) -> graph.Value:
        name = self.name(typed.children[0])
        self.tensors[name] = graph.Value(name, self.tensor_type(typed.children[1]))
        return self.tensors[name]


class _TileReader(_Reader):
    def verified(self, lines: list[Line]) -> tile.TileProgram:
        target = self._target(self.only(lines, "target"))
        workspace_line, host_line = self.only(lines, "workspace"), self.only(lines, "host", is_block=True)
        workspace: Expr = 0
        host: tile.Body = ()
        temporaries, kernels, bypasses = [], [], []
        for line in lines:
            if line is workspace_line:
                self.plain(line)
                workspace = self.sole_argument(line, Expr)
            elif line is host_line:
                host = self._body(self.inside(line))
            elif line.word == "kernel":
                kernels.append(self._kernel(line))
            elif line.word in _SIGNATURE_WORDS:
                self.declaration(line)
            elif line.word == "bypass":
                bypasses.append(self.command(line, tile.Bypass, "a tile program"))
            elif line.word != "target":
                temporaries.append(self.command(line, tile.Temporary, "a tile program, outside its kernels and host"))
        signature = self.signature(lines)
        program = tile.TileProgram(
            target, signature, workspace, tuple(temporaries), tuple(kernels), host, tuple(bypasses)
        )
        verify_tiles(program)
        return program

    def _target(self, line: Line) -> Target:
        name = self.sole_argument(line, str)
        if name not in TARGETS and not line.options:
            line.fail(f"there is no target {excerpt(name)}; choose one of {', '.join(TARGETS)}")
        changed = {option.children[0] for option in line.options}
        inherited = fields(Target) if name in TARGETS else ()
        known = {entry.name: getattr(TARGETS[name], entry.name) for entry in inherited if entry.name not in changed}
        target = self.node(Target, line, **{**known, "name": name})
        if target.architecture not in ARCHITECTURES:
            line.fail(
                f"there is no architecture {excerpt(target.architecture)}; choose one of {', '.join(ARCHITECTURES)}"
            )
        return target

    def _kernel(self, line: Line) -> tile.Kernel:
        token, *parameters = self.at(line)
        outside = self.scalars
        self.scalars = {symbol.name: symbol for symbol in (tile.BLOCK, tile.BLOCKS, tile.SUBBLOCK)}
        name, terms = self.name(token), [parameter.children[0] for parameter in parameters]
        buffers = tuple(self.name(term) for term in terms if kind_of(term) != "typed")
        scalars = tuple(self.scalar(term, allow_float=True) for term in terms if kind_of(term) == "typed")
        slots, parts = [], dict[str, tile.Body | None](cube=None, vector=None)
        for inner in self.inside(line):
            if inner.word in parts:
                self.only(self.inside(line), inner.word, is_block=True)
                parts[inner.word] = self._body(self.inside(inner))
            elif inner.word == "symbol":
                self.declaration(inner)
            else:
                slots.append(self.command(inner, tile.Slot, "a kernel, outside its cube and vector parts"))
        self.scalars = outside
        return self.node(tile.Kernel, line, name=name, buffers=buffers, scalars=scalars, slots=tuple(slots), **parts)

    def _body(self, lines: list[Line]) -> tile.Body:
        statements = []
        for line in lines:
            if line.word == "symbol":
                self.declaration(line)
            else:
                statements.append(self._statement(line))
        return tuple(statements)

    def _statement(self, line: Line) -> tile.Statement:
        parts = self.at(line)
        match line.statement.data:
            case "let" if is_call(parts[1], "read"):
                read = self.node(tile.Read, line, parts[1].children[1].children, variable=None)
                return replace(read, variable=self.scalar(parts[0]))
            case "let":
                value = self.expression(parts[1])
                return self.node(tile.Assign, line, variable=self.scalar(parts[0]), value=value)
            case "loop":
                if len(parts) > 4:
                    line.fail("a loop of a tile program has no carries; set a variable with 'let'", parts[4])
                start, stop, step = map(self.expression, parts[1:])
                index: Symbol = self.scalar(parts[0])
                body = self._body(self.inside(line))
                return self.node(tile.For, line, index=index, start=start, stop=stop, step=step, body=body)
            case "branch":
                condition = self.expression(parts[0])
                then, otherwise = self._body(self.inside(line)), self._body(line.otherwise or [])
                return self.node(tile.If, line, condition=condition, then=then, otherwise=otherwise)
            case "command" if line.word not in COMMANDS:
                terms, named = self.split(parts[-1].children)
                operands = tuple(self.value(term, tile.Operand) for term in terms)
                return self.node(tile.Instruction, line, named, name=line.word, operands=operands)
        statement: tile.Statement = self.command(line, tile.Statement, "a kernel part or the host")
        return statement
