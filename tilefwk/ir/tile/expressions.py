"""The integer expressions that a statement evaluates, and the variables that it sets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import cache
from typing import Any, TypeVar

from tilefwk.ir.tile.nodes import Assign, Body, Instruction, Read, Slot, Statement, walk
from tilefwk.ir.traversal import find, rewrite
from tilefwk.symbolic import Expr, Formula, Symbol, symbols_in
from tilefwk.target.isa.operands import Tile, Window

Owner = TypeVar("Owner")

_NOT_EVALUATED = ("variable", "index", "body", "then", "otherwise", "location")


def _evaluated_fields(owner: Any) -> tuple[str, ...]:
    return _evaluated_fields_of(owner.__class__)


@cache
def _evaluated_fields_of(kind: Any) -> tuple[str, ...]:
    return tuple(entry.name for entry in fields(kind) if entry.name not in _NOT_EVALUATED)


def formulas_in(statement: Statement) -> list[Formula]:
    """Its own, those of nested statements aside."""
    if not isinstance(statement, Instruction):
        return list(find(tuple(getattr(statement, name) for name in _evaluated_fields(statement)), Formula))
    exprs: list[object] = []
    for operand in statement.operands:
        if isinstance(operand, Tile):
            exprs += (*operand.valid, operand.offset)
        else:
            exprs += (operand.offset, *operand.extents, operand.stride) if isinstance(operand, Window) else [operand]
    return [expr for expr in exprs if isinstance(expr, Formula)]


def map_formulas(owner: Owner, change: Callable[[Formula, str], Expr]) -> Owner:
    """A statement with each of its own formulas changed. `change` is also given a few words for the formula's role."""

    def visit(value: Any, role: str) -> Any:
        if isinstance(value, Formula):
            return change(value, role)
        if isinstance(value, Tile | Window):
            return map_formulas(value, change)
        if type(value) is tuple:
            items = tuple(visit(item, role) for item in value)
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        return rewrite(value, Formula, lambda formula: change(formula, role))

    prefix = f"{owner.buffer}_" if isinstance(owner, Window) else f"{owner.slot}_" if isinstance(owner, Tile) else ""
    old = {name: getattr(owner, name) for name in _evaluated_fields(owner)}
    new = {name: changed for name, value in old.items() if (changed := visit(value, prefix + name)) is not value}
    return replace(owner, **new) if new else owner  # type: ignore[type-var]


def variable_reader(slots: Iterable[Slot]) -> Callable[[Statement], frozenset[Symbol]]:
    """What gives the variables that a statement itself reads. An instruction reads the phases of its slots."""
    phases = {slot.name: slot.phase for slot in slots}

    def variables_read(statement: Statement) -> frozenset[Symbol]:
        operands = statement.operands if isinstance(statement, Instruction) else ()
        return symbols_in(*formulas_in(statement), *(phases[each.slot] for each in operands if isinstance(each, Tile)))

    return variables_read


def assignments_in(body: Body) -> Counter[str]:
    """How many statements set each variable, loop indices aside."""
    return Counter(statement.variable.name for statement in walk(body) if isinstance(statement, Assign | Read))
