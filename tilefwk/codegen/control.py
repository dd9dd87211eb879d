"""The scalar code that kernels and the host have in common: variables, loops, branches and guards."""

from __future__ import annotations

from abc import ABC, abstractmethod

from tilefwk.codegen.interface import Interface
from tilefwk.codegen.text import Identifiers, Writer, comment, place
from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.ir.common import Require
from tilefwk.ir.tile import Assign, Body, For, If, Iteration, Read, Statement, walk
from tilefwk.symbolic import Expr, symbols_in, to_cpp

_ELEMENT_TYPES = {
    DataType.bool_: "uint8_t",
    DataType.float16: "half",
    DataType.bfloat16: "bfloat16_t",
    DataType.float32: "float",
}


def element_type(dtype: DataType) -> str:
    return _ELEMENT_TYPES.get(dtype) or f"{dtype}_t"


def variables_set_in(body: Body) -> list[str]:
    return list(dict.fromkeys(s.variable.name for s in walk(body) if isinstance(s, Assign | Read)))


class ControlWriter(ABC):
    """Prints one function. Subclasses print the statements that only their side has."""

    def __init__(self, out: Writer, interface: Interface, names: Identifiers) -> None:
        self.out = out
        self.names = names
        self._guards = {id(guard): number for number, guard in enumerate(interface.guards)}
        self._variables: dict[str, str] = {}
        self._location: Location | None = None

    @abstractmethod
    def other(self, statement: Statement) -> None: ...

    @abstractmethod
    def failure(self, guard: int, values: list[str]) -> str:
        """The statement that reports a failed guard."""

    def variable(self, name: str) -> str:
        if name not in self._variables:
            self._variables[name] = self.names.fresh(name)
        return self._variables[name]

    def expr(self, expr: Expr) -> str:
        return to_cpp(expr, self.variable)

    def declare_variables(self, body: Body) -> None:
        if names := variables_set_in(body):
            self.out.line(f"int64_t {', '.join(f'{self.variable(name)} = 0' for name in names)};")

    def body(self, body: Body) -> None:
        for statement in body:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        if isinstance(statement, Iteration):
            return
        self._point_at(statement.location)
        match statement:
            case Assign(variable, value):
                self.out.line(f"{self.variable(variable.name)} = {self.expr(value)};")
            case Require(condition, _, _, values):
                report = self.failure(self._guards[id(statement)], [self.expr(value) for value in values])
                self.out.line(f"if (!({self.expr(condition)})) {report};")
            case For():
                self._loop(statement)
            case If(condition, then, otherwise):
                with self.out.block(f"if ({self.expr(condition)})", "} else {" if otherwise else "}"):
                    self.body(then)
                if otherwise:
                    with self.out.indented():
                        self.body(otherwise)
                    self.out.line("}")
            case _:
                self.other(statement)

    def _loop(self, loop: For) -> None:
        index, changing = self.variable(loop.index.name), variables_set_in(loop.body)
        starts = [f"{index} = {self.expr(loop.start)}"]

        def fixed(expr: Expr, role: str) -> str:
            """Python evaluates a range once."""
            if not any(symbol.name in changing for symbol in symbols_in(expr)):
                return self.expr(expr)
            starts.append(f"{(name := self.names.fresh(f'{index}_{role}'))} = {self.expr(expr)}")
            return name

        stop, step = fixed(loop.stop, "stop"), fixed(loop.step, "step")
        if any(operator in stop for operator in "?<>=&|"):
            stop = f"({stop})"
        if loop.unroll > 1:
            self.out.line(f"#pragma unroll {loop.unroll}")
        with self.out.block(f"for (int64_t {', '.join(starts)}; {index} < {stop}; {index} += {step})"):
            self.body(loop.body)

    def _point_at(self, location: Location | None) -> None:
        if location is not None and location != self._location:
            self._location = location
            self.out.line(f"// {comment(f'{place(location)}: {location.text}').removesuffix(':')}")
