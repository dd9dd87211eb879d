"""Make one tile program a part of another: its kernels join the caller's, and its host part runs in place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from tilefwk.dtypes import DataType
from tilefwk.ir.common import FloatArg, Scalar
from tilefwk.ir.tile.nodes import Body, Kernel, Launch, Print, Read, TileProgram, map_bodies, variables_of, walk
from tilefwk.ir.traversal import find, renamed, rewrite, substitute_all
from tilefwk.names import Names
from tilefwk.symbolic import Expr, Symbol
from tilefwk.target.isa.operands import Window

_Use = TypeVar("_Use", Window, Read)
Address = tuple[str, Expr]  # A buffer of the caller's, and a count of bytes into it.


def takes_offset(program: TileProgram, buffer: str, dtype: DataType) -> bool:
    """Whether the buffer may begin at any element of another. It may not if it is printed, or read as a wider dtype."""
    kernels = {kernel.name: kernel for kernel in program.kernels}
    users: list[tuple[object, str]] = [(program.host, buffer)]
    for step in walk(program.host):
        if isinstance(step, Print) and step.buffer == buffer:
            return False
        if isinstance(step, Launch):
            kernel = kernels[step.kernel]
            users += [
                (kernel, name) for name, given in zip(kernel.buffers, step.buffers, strict=True) if given == buffer
            ]
    found = (each for user, name in users for each in _accesses(user) if each.buffer == name)
    return all(each.dtype.itemsize <= dtype.itemsize for each in found)


def _accesses(tree: object) -> list[Window | Read]:
    return list(find(tree, (Window, Read)))


class Linker:
    """Gathers the kernels of the programs that one program calls. Equal kernels are kept once."""

    def __init__(self, kernel_names: Names, variable_names: Names) -> None:
        self.kernels: dict[Kernel, Kernel] = {}
        self._kernel_names, self._variable_names = kernel_names, variable_names

    def call(self, program: TileProgram, buffers: Mapping[str, Address], scalars: tuple[Scalar, ...]) -> Body:
        """The program's host part, on the caller's buffers and scalars."""
        given = dict(zip(program.signature.scalars, scalars, strict=True))
        values = {name: value for name, value in given.items() if isinstance(name, Symbol) and isinstance(value, Expr)}
        for variable in dict.fromkeys(variables_of(program.host)):
            values[variable] = renamed(variable, self._variable_names.fresh(variable.name))
        kernels = {kernel.name: kernel for kernel in program.kernels}

        def convert(body: Body) -> Body:
            statements = []
            for step in body:
                if isinstance(step, Launch):
                    passed = [given[each] if isinstance(each, FloatArg) else each for each in step.scalars]
                    step = self._launch(step, kernels[step.kernel], [buffers[name] for name in step.buffers], passed)
                elif isinstance(step, Read):
                    step = _moved(step, *buffers[step.buffer])
                elif isinstance(step, Print):
                    step = replace(step, buffer=buffers[step.buffer][0])
                statements.append(map_bodies(step, convert))
            return tuple(statements)

        return convert(substitute_all(program.host, values))

    def _launch(self, launch: Launch, kernel: Kernel, buffers: list[Address], scalars: list[Scalar]) -> Launch:
        """A constant float goes into the kernel's code, and where a buffer begins becomes one more scalar."""
        pairs = list(zip(kernel.scalars, scalars, strict=True))
        passed = {name: value for name, value in pairs if not isinstance(value, float)}
        if constants := {name: value for name, value in pairs if isinstance(value, float)}:
            kernel = rewrite(kernel, FloatArg, lambda name: constants.get(name, name))
        starts = {}
        for name, (_, start) in zip(kernel.buffers, buffers, strict=True):
            if start != 0:
                starts[name] = Symbol(Names(kernel.names).fresh(f"{name}_start"), 0)
                passed[starts[name]] = start
        if starts:
            kernel = rewrite(kernel, (Window, Read), lambda each: _moved(each, each.buffer, starts.get(each.buffer, 0)))
        kernel = replace(kernel, scalars=tuple(passed))
        if kernel not in self.kernels:
            self.kernels[kernel] = replace(kernel, name=self._kernel_names.fresh(kernel.name))
        names = tuple(name for name, _ in buffers)
        return replace(launch, kernel=self.kernels[kernel].name, buffers=names, scalars=tuple(passed.values()))


def _moved(access: _Use, buffer: str, start: Expr) -> _Use:
    return replace(access, buffer=buffer, offset=access.offset + start // access.dtype.itemsize)
