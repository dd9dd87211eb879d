"""Take work off the scalar unit, which issues every instruction and is slow to divide.

What depends only on a kernel's arguments is computed once by the host, and passed in as more arguments: the vendor's
kernels call that their tiling data. The rest is counted, hoisted out of loops and shared.
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir.tile import Assign, Body, Kernel, Launch, Statement, TileProgram, map_bodies, map_parts, variables_of
from tilefwk.ir.traversal import renamed
from tilefwk.names import Names
from tilefwk.passes.scalars.counters import count_divisions
from tilefwk.passes.scalars.hoisting import Hoister
from tilefwk.passes.scalars.liveness import without_dead_variables
from tilefwk.symbolic import Expr, Symbol, substitute


def optimise_scalars(program: TileProgram) -> TileProgram:
    signature = program.signature
    taken = (*signature.buffers, *signature.scalars, *program.temporaries, *variables_of(program.host))
    names = Names(each.name for each in taken)
    kernels = {kernel.name: _SplitKernel(kernel) for kernel in program.kernels}

    def with_tiling_data(body: Body) -> Body:
        statements: list[Statement] = []
        for statement in body:
            if isinstance(statement, Launch):
                statements += kernels[statement.kernel].launch(statement, names)
            else:
                statements.append(map_bodies(statement, with_tiling_data))
        return tuple(statements)

    host, _ = without_dead_variables(Hoister(names, signature.scalars).host(with_tiling_data(program.host)), ())
    return replace(program, kernels=tuple(each.kernel for each in kernels.values()), host=host)


class _SplitKernel:
    """A kernel, and the arithmetic that each launch of it does first."""

    def __init__(self, kernel: Kernel) -> None:
        self.given, self.tiling_data, self.kernel = kernel.scalars, list[Assign](), replace(kernel, finished=False)
        if kernel.finished:
            return
        names, used = Names(kernel.names), set[Symbol]()
        hoister = Hoister(names, kernel.scalars)

        def optimise(part: Body) -> Body:
            part, inputs = without_dead_variables(hoister.kernel_part(count_divisions(part, names)), kernel.slots)
            used.update(inputs)
            return part

        optimised = map_parts(kernel, optimise)
        self.tiling_data = hoister.tiling_data
        every = (*kernel.scalars, *(each.variable for each in self.tiling_data))
        self.kernel = replace(optimised, scalars=tuple(x for x in every if x in used or not isinstance(x, Symbol)))

    def launch(self, launch: Launch, names: Names) -> Body:
        values = dict(zip(self.given, launch.scalars, strict=True))
        integers = {a: b for a, b in values.items() if isinstance(a, Symbol) and isinstance(b, Expr) and a != b}
        lets = []
        for each in self.tiling_data:
            variable = renamed(each.variable, names.fresh(each.variable.name))
            lets.append(Assign(variable, substitute(each.value, integers), launch.location))
            values[each.variable] = integers[each.variable] = variable
        return (*lets, replace(launch, scalars=tuple(values[scalar] for scalar in self.kernel.scalars)))
