"""The scalar code that kernels and the host have in common: variables, loops, branches and guards."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

from tilefwk.codegen.interface import Interface
from tilefwk.codegen.scopes import local_variables
from tilefwk.codegen.text import Identifiers, Writer, comment, place
from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.ir.common import Require
from tilefwk.ir.tile import Assign, Body, For, If, Iteration, Slot, Statement
from tilefwk.ir.tile.expressions import assignments_in
from tilefwk.symbolic import Expr, Symbol, split_linear, symbols_in, terms_of, to_cpp

_ELEMENT_TYPES = {
    DataType.bool_: "uint8_t",
    DataType.float16: "half",
    DataType.bfloat16: "bfloat16_t",
    DataType.float32: "float",
    DataType.float8_e4m3fn: "float8_e4m3_t",
    DataType.float8_e5m2: "float8_e5m2_t",
    DataType.float8_e8m0fnu: "float8_e8m0_t",
}


def element_type(dtype: DataType) -> str:
    return _ELEMENT_TYPES.get(dtype) or f"{dtype}_t"


class ControlWriter(ABC):
    """Prints one function. Subclasses print the statements that only their side has."""

    def __init__(self, out: Writer, interface: Interface, names: Identifiers) -> None:
        self.out = out
        self.names = names
        self._guards = {id(guard): number for number, guard in enumerate(interface.guards)}
        self._variables: dict[str, str] = {}
        self._undeclared: dict[str, str] = {}  # The type of each variable that its first assignment declares.
        self._location: Location | None = None

    @abstractmethod
    def other(self, statement: Statement) -> None: ...

    @abstractmethod
    def failure(self, guard: int, values: list[str]) -> str:
        """The statement that reports a failed guard."""

    def goes_on(self, loop: For) -> str:
        return f"({self.expr(loop.condition)})"

    def variable(self, name: str) -> str:
        if name not in self._variables:
            self._variables[name] = self.names.fresh(name)
        return self._variables[name]

    def expr(self, expr: Expr) -> str:
        return to_cpp(expr, self.variable)

    def declare_variables(self, body: Body, slots: Iterable[Slot] = ()) -> None:
        """Those that cannot wait until they are first set."""
        counts, local = assignments_in(body), local_variables(body, slots)
        self._undeclared = {name: "const int64_t" if counts[name] == 1 else "int64_t" for name in local}
        if names := [name for name in counts if name not in local]:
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
                self._assign(variable, value)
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

    def _assign(self, variable: Symbol, value: Expr) -> None:
        name, (scale, change) = self.variable(variable.name), split_linear(value, variable)
        if kind := self._undeclared.pop(variable.name, None):
            self.out.line(f"{kind} {name} = {self.expr(value)};")
        elif scale == 1:
            is_decrease = all(coefficient < 0 for coefficient, _ in terms_of(change))
            self.out.line(f"{name} -= {self.expr(-change)};" if is_decrease else f"{name} += {self.expr(change)};")
        else:
            self.out.line(f"{name} = {self.expr(value)};")

    def _loop(self, loop: For) -> None:
        index, changing = self.variable(loop.index.name), assignments_in(loop.body)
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
        if loop.condition != 1:
            stop += f" && {self.goes_on(loop)}"
        if loop.unroll > 1:
            self.out.line(f"#pragma unroll {loop.unroll}")
        with self.out.block(f"for (int64_t {', '.join(starts)}; {index} < {stop}; {index} += {step})"):
            self.body(loop.body)

    def _point_at(self, location: Location | None) -> None:
        if location is not None and location != self._location:
            self._location = location
            self.out.line(f"// {comment(f'{place(location)}: {location.text}').removesuffix(':')}")
