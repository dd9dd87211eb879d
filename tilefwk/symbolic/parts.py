"""Taking an expression apart, for the passes that decide where each part is computed."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from tilefwk.symbolic import nodes
from tilefwk.symbolic.expr import Expr, Formula, Symbol, bounds, map_operands, operands, terms_of, unwrap, wrap
from tilefwk.symbolic.nodes import CACHE_SIZE


class Division(NamedTuple):
    dividend: Expr
    divisor: Expr
    is_remainder: bool


def is_atom(formula: Formula) -> bool:
    """Whether it is neither a sum nor a product."""
    return isinstance(formula.node, nodes.Variable | nodes.Inert)


def factors_of(term: Expr) -> list[Expr]:
    """The atoms of one of the products that `terms_of` gives."""
    return [wrap(atom) for atom in nodes.factors(unwrap(term))]


@lru_cache(CACHE_SIZE)
def parts_of(formula: Formula) -> tuple[Formula, ...]:
    """What `map_operands` rewrites, numbers aside: an atom's arguments, or the atoms of a sum of products."""
    if isinstance(formula, Symbol):
        return ()
    if is_atom(formula):
        parts = operands(formula)
    else:
        parts = [atom for _, term in terms_of(formula) for atom in factors_of(term)]
    return tuple(part for part in dict.fromkeys(parts) if isinstance(part, Formula))


def as_division(expr: Expr) -> Division | None:
    if not (isinstance(expr, Formula) and isinstance(expr.node, nodes.FloorDiv | nodes.Mod)):
        return None
    dividend, divisor = operands(expr)
    return Division(dividend, divisor, isinstance(expr.node, nodes.Mod))


@lru_cache(CACHE_SIZE)
def may_divide_by_zero(expr: Expr) -> bool:
    if isinstance(expr, int):
        return False
    if (division := as_division(expr)) and bounds(division.divisor)[0] <= 0 <= bounds(division.divisor)[1]:
        return True
    return any(map(may_divide_by_zero, parts_of(expr)))


@lru_cache(CACHE_SIZE)
def divides_by_a_variable(formula: Formula) -> bool:
    if (division := as_division(formula)) and isinstance(division.divisor, Formula):
        return True
    return any(map(divides_by_a_variable, parts_of(formula)))


@lru_cache(CACHE_SIZE)
def host_parts(expr: Expr) -> tuple[Formula, ...]:
    """The outermost parts of `expr` that only the host can work out."""
    if isinstance(expr, int):
        return ()
    if isinstance(expr.node, nodes.IntrinsicCall) and expr.node.function.startswith("double_"):
        return (expr,)
    return tuple(dict.fromkeys(part for operand in operands(expr) for part in host_parts(operand)))


def replace_parts(expr: Expr, values: Mapping[Formula, Expr]) -> Expr:
    """`substitute`, for atoms of any kind."""
    if isinstance(expr, int):
        return expr
    return values[expr] if expr in values else map_operands(expr, lambda part: replace_parts(part, values))
