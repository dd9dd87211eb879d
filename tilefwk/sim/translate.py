"""Turns the statements of a tile program into Python generators.

    for i in range(0, n, 64):                          for v0 in range(0, v1, 64):
        TLOAD x[1, min(64, n - i)], window(i)              transfer(k0[min(64, v1 - v0)], v0, iteration)
        set_flag MTE2 V 0                                  emit(k1[()])

`k0` and `k1` map the values of a statement's expressions to its step. No name of the author's reaches the source.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from traceback import walk_tb
from types import CodeType
from typing import Any, TypeAlias

from tilefwk.errors import BoundsError, Error, HazardError, Location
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
    Launch,
    Print,
    Read,
    SetCrossFlag,
    Statement,
    WaitCrossFlag,
    Window,
)
from tilefwk.sim.steps import KernelShape, Memo, Processor, Queued, Step
from tilefwk.symbolic import MEANINGS, Expr, Symbol, to_python

_MAX_DEPTH = 16  # Python refuses more than 20 nested loops or 100 levels of indentation.
_FILENAME = "<tile program>"

Line: TypeAlias = tuple[str, Location | None]


def _unplaced(*texts: str) -> list[Line]:
    return [(text, None) for text in texts]


@lru_cache(256)
def _compiled(source: str) -> CodeType:
    """The two vector cores of a block have the same source, as do kernels that differ only in their operands."""
    return compile(source, _FILENAME, "exec")


def blame(error: ZeroDivisionError | NameError) -> Exception:
    """An error of the generated Python, as one at the statement that it came from."""
    frame, line = list(walk_tb(error.__traceback__))[-1]
    if frame.f_code.co_filename != _FILENAME:
        return error
    location = frame.f_globals["locations"][line - 1]
    if isinstance(error, ZeroDivisionError):
        return BoundsError("an integer is divided by zero; guard the division", location)
    return HazardError("a variable is read before any statement on this path has set it", location)


def _bad_step(loop: For, step: int) -> Error:
    return BoundsError(f"a loop's step must be positive, and this one is {step}", loop.location)


class Translator:
    """Control flow and variables, which the host and the kernels share."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"__name__": __name__, "bad_step": _bad_step, **MEANINGS}
        self.variables: dict[str, str] = {}
        self.outlined: list[tuple[str, list[Line]]] = []

    def function(self, services: str, parameters: Sequence[Symbol | FloatArg], body: Body) -> Any:
        head = ", ".join([services, *(self.variable(parameter.name) for parameter in parameters)])
        given = len(self.variables)
        statements = self.whole(body)
        lines = _unplaced(f"def run({head}):", " iteration = None", " yield from ()")
        if self.outlined:
            lines += _unplaced(*(f" {name}: int" for name in list(self.variables.values())[given:]))
        for name, inner in self.outlined:
            shared = ", ".join(["iteration", *self.variables.values()])
            lines += _unplaced(f" def {name}():", f"  nonlocal {shared}", "  yield from ()") + inner
        source, self.namespace["locations"] = zip(*lines, *statements, strict=True)
        exec(_compiled("\n".join(source)), self.namespace)
        return self.namespace["run"]

    def variable(self, name: str) -> str:
        return self.variables.setdefault(name, f"v{len(self.variables)}")

    def constant(self, value: object) -> str:
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def text(self, expr: Expr | FloatArg) -> str:
        return self.variable(expr.name) if isinstance(expr, FloatArg) else to_python(expr, self.variable)

    def sequence(self, exprs: Iterable[Expr | FloatArg]) -> str:
        return f"({''.join(f'{self.text(expr)}, ' for expr in exprs)})"

    def whole(self, body: Body) -> list[Line]:
        return self.block(body, 1)

    def block(self, body: Body, depth: int) -> list[Line]:
        if depth > _MAX_DEPTH:
            name = self.constant(None)
            self.outlined.append((name, self.block(body, 2)))
            return _unplaced(f"{' ' * depth}yield from {name}()")
        return list(self.statements(body, depth)) or _unplaced(" " * depth + "pass")

    def statements(self, body: Body, depth: int) -> Iterator[Line]:
        for statement in body:
            yield from self.lines(statement, depth)

    def loop(self, loop: For, trips: str, depth: int) -> Iterator[Line]:
        yield f"{' ' * depth}for {self.text(loop.index)} in {trips}:", loop.location
        if loop.condition != 1:
            yield f"{' ' * depth} if not ({self.text(loop.condition)}): break", loop.location
        yield from self.block(loop.body, depth + 1)

    def lines(self, statement: Statement, depth: int) -> Iterator[Line]:
        def line(text: str) -> Line:
            return " " * depth + text, statement.location

        match statement:
            case For(step=step):
                if not isinstance(step, int) or step <= 0:
                    fail = f"raise bad_step({self.constant(statement)}, {self.text(step)})"
                    yield line(f"if ({self.text(step)}) <= 0: {fail}")
                yield from self.loop(statement, f"range{self.sequence((statement.start, statement.stop, step))}", depth)
            case If(condition, then, otherwise):
                yield line(f"if {self.text(condition)}:")
                yield from self.block(then, depth + 1)
                if otherwise:
                    yield line("else:")
                    yield from self.block(otherwise, depth + 1)
            case Assign(variable, value):
                yield line(f"{self.text(variable)} = {self.text(value)}")
            case Require(condition, values=values):
                fail = f"raise {self.constant(statement)}.error(list(map(int, {self.sequence(values)})))"
                yield line(f"if not ({self.text(condition)}): {fail}")
            case _:
                yield line(self.simple(statement))

    def simple(self, statement: Statement) -> str:
        raise NotImplementedError


class _HostTranslator(Translator):
    def simple(self, statement: Statement) -> str:
        name = self.constant(statement)
        match statement:
            case Launch():
                return f"yield {name}, {self.sequence((statement.blocks, *statement.scalars))}"
            case Print():
                return f"yield {name}, {self.sequence(statement.type.shape)}"
            case Read():
                return f"{self.text(statement.variable)} = read({name}, {self.text(statement.offset)})"
        return "pass"  # The host runs iterations in order, so it needs no promise about them.


class _CoreTranslator(Translator):
    def __init__(self, shape: KernelShape, processor: Processor, made: list[Step]) -> None:
        super().__init__()
        self.shape, self.processor, self.made = shape, processor, made

    def simple(self, statement: Statement) -> str:
        if isinstance(statement, Iteration):
            return f"iteration = {self.constant(statement)}, {self.sequence(statement.indices)}"
        assert isinstance(statement, Queued), f"a kernel cannot run {statement}"
        inputs = list(dict.fromkeys(expr for expr in self.shape.inputs(statement) if not isinstance(expr, int)))
        step = f"{self.constant(Memo(partial(self.step, statement, inputs)))}[{self.sequence(inputs)}]"
        if isinstance(statement, SetCrossFlag | WaitCrossFlag):
            return f"yield {step}"
        if isinstance(statement, Read):
            return f"{self.text(statement.variable)} = read({step}, {self.text(statement.offset)}, iteration)"
        for operand in statement.operands if isinstance(statement, Instruction) else ():
            if isinstance(operand, Window):
                return f"transfer({step}, {self.text(operand.offset)}, iteration)"
        return f"emit({step})"

    def step(self, statement: Queued, inputs: Sequence[Expr | FloatArg], values: tuple[int, ...]) -> Step:
        self.made.append(self.shape.step(statement, self.processor, dict(zip(inputs, values, strict=True))))
        return self.made[-1]


def translate_host(
    body: Body, scalars: Sequence[Symbol | FloatArg]
) -> Callable[..., Generator[tuple[Launch | Print, tuple[int, ...]]]]:
    """A generator of launches and prints with their values. It takes `read` and the scalars."""
    return _HostTranslator().function("read", scalars, body)  # type: ignore[no-any-return]


def translate_core(shape: KernelShape, processor: Processor, made: list[Step]) -> Callable[..., Generator[Step]]:
    """A generator that yields at each cross-core flag, and adds each step it makes to `made`.

    It takes `emit`, `transfer` and `read`, then BLOCK, BLOCKS, SUBBLOCK and the kernel's scalars.
    """
    parameters = (BLOCK, BLOCKS, SUBBLOCK, *shape.kernel.scalars)
    translator, body = _CoreTranslator(shape, processor, made), shape.kernel.parts[processor.core]
    return translator.function("emit, transfer, read", parameters, body)  # type: ignore[no-any-return]
