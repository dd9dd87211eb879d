"""Looking through and rewriting whole trees of IR dataclasses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

from tilefwk.ir.common import FloatArg
from tilefwk.symbolic import Expr, Formula, Symbol, bounds, substitute, symbols_in

Tree = TypeVar("Tree")


@cache
def _parts_getter(kind: Any) -> Callable[[Any], tuple[Any, ...]] | None:
    """What gives the compared parts of a `kind`, last first. None if it has none."""
    if issubclass(kind, tuple):
        return itemgetter(slice(None, None, -1))
    names = [entry.name for entry in reversed(fields(kind)) if entry.compare] if is_dataclass(kind) else []
    if len(names) == 1:
        return lambda node: (getattr(node, names[0]),)
    return attrgetter(*names) if names else None


@cache
def _rewritten_fields(kind: Any) -> tuple[str, ...]:
    return tuple(entry.name for entry in fields(kind) if entry.name != "location") if is_dataclass(kind) else ()


def find(tree: object, kind: type[Tree] | tuple[type[Tree], ...]) -> Iterator[Tree]:
    """Everything of `kind` in a tree of dataclasses and tuples, in order, but for annotations that equality ignores."""
    stack: list[Any] = [tree]
    while stack:
        part = stack.pop()
        if isinstance(part, kind):
            yield part
        elif parts_of := _parts_getter(part.__class__):
            stack += parts_of(part)


def rewrite(tree: Tree, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Tree:
    """The tree with `change` applied to everything of `kind`, in annotations too, so that those stay true.

    One that `nests` others of its kind has those changed first.
    """

    def visit(part: Any) -> Any:
        if not isinstance(part, kind):
            return within(part)
        return change(within(part) if getattr(part, "nests", False) else part)

    def within(part: Any) -> Any:
        if type(part) is tuple:
            items = tuple(map(visit, part))
            return part if all(new is old for new, old in zip(items, part, strict=True)) else items
        changed = {}
        for name in _rewritten_fields(part.__class__):
            if (new := visit(old := getattr(part, name))) is not old:
                changed[name] = new
        return replace(part, **changed) if changed else part

    result: Tree = visit(tree)
    return result


def scalars_of(tree: object) -> list[Symbol | FloatArg]:
    """The symbols and float arguments in a tree, in order of first appearance."""
    found: dict[Symbol | FloatArg, None] = {}
    parts: Iterator[Formula | FloatArg] = find(tree, (Formula, FloatArg))
    for part in dict.fromkeys(parts):
        found.update(dict.fromkeys([part] if isinstance(part, FloatArg) else sorted(symbols_in(part), key=repr)))
    return list(found)


def substitute_all(tree: Tree, values: Mapping[Symbol, Expr]) -> Tree:
    return rewrite(tree, Formula, lambda formula: substitute(formula, values)) if values else tree


def renamed(symbol: Symbol, name: str) -> Symbol:
    return Symbol(name, *bounds(symbol), symbol.multiple_of)
