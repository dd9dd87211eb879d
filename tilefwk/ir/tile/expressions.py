"""The integer expressions that a statement evaluates, and the variables that it sets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import cache
from operator import is_
from typing import Any, TypeVar

from tilefwk.ir.common import TensorType
from tilefwk.ir.remarks import ANNOTATIONS
from tilefwk.ir.tile.nodes import Assign, Body, Instruction, Read, Slot, Statement, walk
from tilefwk.symbolic import Expr, Formula, Symbol, symbols_in
from tilefwk.target.isa.operands import Tile, Window

Owner = TypeVar("Owner")

_NOT_EVALUATED = ("variable", "index", "body", "then", "otherwise", *ANNOTATIONS)
_WORDS = ("slot", "space", "dtype", "capacity", "layout", "buffer", "name", "mode")  # Never formulas.


def _evaluated_fields(owner: Any) -> tuple[str, ...]:
    return _evaluated_fields_of(owner.__class__)


@cache
def _evaluated_fields_of(kind: Any) -> tuple[str, ...]:
    return tuple(entry.name for entry in fields(kind) if entry.name not in _NOT_EVALUATED + _WORDS)


def formulas_in(statement: Statement) -> tuple[Formula, ...]:
    """Its own, those of nested statements aside. Several passes ask, so the answer is kept on the statement."""
    kept = vars(statement)
    if "_formulas" not in kept:
        kept["_formulas"] = tuple(expr for expr in _evaluated(statement) if isinstance(expr, Formula))
    formulas: tuple[Formula, ...] = kept["_formulas"]
    return formulas


def _evaluated(owner: object) -> list[object]:
    values: list[object] = []
    for name in _evaluated_fields(owner):
        for item in value if type(value := getattr(owner, name)) is tuple else (value,):
            values += _evaluated(item) if isinstance(item, Tile | Window | TensorType) else [item]
    return values


def map_formulas(owner: Owner, change: Callable[[Formula, str], Expr]) -> Owner:
    """A statement with each of its own formulas changed. `change` is also given a few words for the formula's role."""

    def visit(value: Any, role: str) -> Any:
        if isinstance(value, Formula):
            return change(value, role)
        if type(value) is tuple:
            items = tuple([visit(item, role) for item in value])
            return value if all(map(is_, items, value)) else items
        return map_formulas(value, change) if isinstance(value, Tile | Window | TensorType) else value

    prefix = f"{owner.buffer}_" if isinstance(owner, Window) else f"{owner.slot}_" if isinstance(owner, Tile) else ""
    old = {name: getattr(owner, name) for name in _evaluated_fields(owner)}
    new = {name: changed for name, value in old.items() if (changed := visit(value, prefix + name)) is not value}
    return replace(owner, **new) if new else owner  # type: ignore[type-var]


def variable_reader(slots: Iterable[Slot]) -> Callable[[Statement], frozenset[Symbol]]:
    """What gives the variables that a statement itself reads. An instruction reads the phases of its slots."""
    phases = {slot.name: symbols_in(slot.phase) for slot in slots}

    def variables_read(statement: Statement) -> frozenset[Symbol]:
        read = symbols_in(*formulas) if (formulas := formulas_in(statement)) else frozenset()
        if isinstance(statement, Instruction):
            return read.union(*[phases[each.slot] for each in statement.operands if isinstance(each, Tile)])
        return read

    return variables_read


def assignments_in(body: Body) -> Counter[str]:
    """How many statements set each variable, loop indices aside."""
    return Counter(statement.variable.name for statement in walk(body) if isinstance(statement, Assign | Read))
