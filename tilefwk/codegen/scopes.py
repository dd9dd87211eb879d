"""Where to declare variables. The tile IR's live to the end of a part, but most are needed in only one block."""

from __future__ import annotations

from collections.abc import Iterable

from tilefwk.ir.tile import Assign, Body, Read, Slot, bodies_of
from tilefwk.ir.tile.expressions import variable_reader


def local_variables(body: Body, slots: Iterable[Slot]) -> set[str]:
    """Those that can be declared where they are first set: nothing mentions them earlier, or outside that block."""
    variables_read = variable_reader(slots)
    in_scope: list[set[str]] = []
    local: dict[str, bool] = {}

    def mention(name: str) -> None:
        if not any(name in names for names in in_scope):
            local[name] = False

    def visit(block: Body) -> None:
        in_scope.append(set())
        for statement in block:
            for variable in variables_read(statement):
                mention(variable.name)
            if isinstance(statement, Assign) and (name := statement.variable.name) not in local:
                local[name] = True
                in_scope[-1].add(name)
            elif isinstance(statement, Assign | Read):
                mention(statement.variable.name)
            for inner in bodies_of(statement):
                visit(inner)
        in_scope.pop()

    visit(body)
    return {name for name, is_local in local.items() if is_local}
