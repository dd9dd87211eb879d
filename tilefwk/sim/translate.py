"""Turns the statements of a tile program into Python generators.

    for i in range(0, n, 64):                          for v0 in range(0, v1, 64):
        TLOAD x[1, min(64, n - i)], window(i)              transfer(k0[min(64, v1 - v0)], v0, iteration)
        set_flag MTE2 V 0                                  emit(k1[()])

`k0` and `k1` map the values of a statement's expressions to its step. No name of the author's reaches the source.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any

from tilefwk.errors import BoundsError, Error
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
from tilefwk.symbolic import Expr, Symbol, to_python

_MAX_DEPTH = 16  # Python refuses more than 20 nested loops or 100 levels of indentation.


def _bad_step(loop: For, step: int) -> Error:
    return BoundsError(f"a loop's step must be positive, and this one is {step}", loop.location)


class _Translator:
    """Control flow and variables, which the host and the kernels share."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"bad_step": _bad_step}
        self.variables: dict[str, str] = {}
        self.outlined: list[tuple[str, list[str]]] = []

    def function(self, services: str, parameters: Sequence[Symbol | FloatArg], body: Body) -> Any:
        head = ", ".join([services, *(self.variable(parameter.name) for parameter in parameters)])
        given = len(self.variables)
        statements = self.block(body, 1)
        lines = [f"def run({head}):", " iteration = None", " yield from ()"]
        if self.outlined:
            lines += [f" {name}: int" for name in list(self.variables.values())[given:]]
        for name, inner in self.outlined:
            shared = ", ".join(["iteration", *self.variables.values()])
            lines += [f" def {name}():", f"  nonlocal {shared}", "  yield from ()", *inner]
        exec(compile("\n".join(lines + statements), "<tile program>", "exec"), self.namespace)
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

    def block(self, body: Body, depth: int) -> list[str]:
        indent = " " * depth
        if depth > _MAX_DEPTH:
            name = self.constant(None)
            self.outlined.append((name, self.block(body, 2)))
            return [f"{indent}yield from {name}()"]
        lines = []
        for statement in body:
            match statement:
                case For(index, start, stop, step):
                    if not isinstance(step, int) or step <= 0:
                        fail = f"raise bad_step({self.constant(statement)}, {self.text(step)})"
                        lines.append(f"{indent}if ({self.text(step)}) <= 0: {fail}")
                    lines.append(f"{indent}for {self.text(index)} in range{self.sequence((start, stop, step))}:")
                    lines += self.block(statement.body, depth + 1)
                case If(condition, then, otherwise):
                    lines += [f"{indent}if {self.text(condition)}:", *self.block(then, depth + 1)]
                    if otherwise:
                        lines += [f"{indent}else:", *self.block(otherwise, depth + 1)]
                case Assign(variable, value):
                    lines.append(f"{indent}{self.text(variable)} = {self.text(value)}")
                case Require(condition, values=values):
                    fail = f"raise {self.constant(statement)}.error(list(map(int, {self.sequence(values)})))"
                    lines.append(f"{indent}if not ({self.text(condition)}): {fail}")
                case _:
                    lines.append(indent + self.simple(statement))
        return lines or [f"{indent}pass"]

    def simple(self, statement: Statement) -> str:
        raise NotImplementedError


class _HostTranslator(_Translator):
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


class _CoreTranslator(_Translator):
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
