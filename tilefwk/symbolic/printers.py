"""Expressions as Python and as C++, with Python's meaning of `//` and `%` in both."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import lru_cache
from typing import TypeAlias

from tilefwk.errors import CapacityError
from tilefwk.frozen import frozen
from tilefwk.symbolic import nodes
from tilefwk.symbolic.expr import Expr, Formula, symbols_in, unwrap
from tilefwk.symbolic.intrinsics import MEANINGS
from tilefwk.symbolic.nodes import CACHE_SIZE, ONE, Node

Namer: TypeAlias = Callable[[str], str]


class _Binding(IntEnum):
    """How tightly a piece of text holds together."""

    CHOICE = 0
    LOGIC = 1
    COMPARISON = 2
    SUM = 3
    PRODUCT = 4
    ATOM = 5


_RELATIONS = {nodes.NonNegative: ">=", nodes.Zero: "==", nodes.NonZero: "!="}


@frozen
class _ExprPrinter:
    name: Namer
    cpp: bool

    def text(self, node: Node, context: _Binding = _Binding.CHOICE) -> str:
        text, binding = self._sum(nodes.terms(node))
        return text if binding >= context else f"({text})"

    def number(self, value: int) -> str:
        if self.cpp and not -(1 << 63) <= value < 1 << 63:
            raise CapacityError(f"{value} does not fit in the 64 bits that a device computes indices in")
        # C++ has no negative literals, and 2^63 is not an int64_t.
        return "(-9223372036854775807 - 1)" if self.cpp and value == -(1 << 63) else str(value)

    def _sum(self, terms: Mapping[Node, int]) -> tuple[str, _Binding]:
        if set(terms) <= {ONE}:
            constant = terms.get(ONE, 0)
            return self.number(constant), _Binding.SUM if constant < 0 else _Binding.ATOM
        if len(terms) == 1:
            ((monomial, coefficient),) = terms.items()
            if coefficient == 1 and len(nodes.factors(monomial)) == 1:
                return self._atom(monomial)
        # Positive terms come first and the constant last, unless it is the only positive one: a - b + 1, but 1 - a.
        ordered = sorted(terms.items(), key=lambda term: (term[0] is ONE, term[1] < 0))
        if ordered[0][1] < 0:
            ordered.sort(key=lambda term: term[1] < 0)
        text = "".join(f" {'-' if c < 0 else '+'} {self._product(monomial, abs(c))}" for monomial, c in ordered)
        text = text[3:] if ordered[0][1] > 0 else f"-{text[3:]}"
        if len(ordered) > 1 or ordered[0][1] < 0:
            return text, _Binding.SUM
        return text, _Binding.PRODUCT

    def _product(self, monomial: Node, coefficient: int) -> str:
        parts = [self.text(atom, _Binding.ATOM) for atom in nodes.factors(monomial)]
        if self.cpp and parts and isinstance(nodes.factors(monomial)[0], nodes.Condition):
            parts[0] = f"int64_t{parts[0]}"  # A C++ comparison is only an int.
        return " * ".join(parts if coefficient == 1 and parts else [*parts, self.number(coefficient)])

    def _atom(self, node: Node) -> tuple[str, _Binding]:
        if isinstance(node, nodes.Variable):
            return self.name(node.name), _Binding.ATOM
        if isinstance(node, nodes.IntrinsicCall):
            return f"{node.function}({', '.join(map(self.text, node.args[1:]))})", _Binding.ATOM
        if isinstance(node, nodes.FloorDiv | nodes.Mod):
            return self._division(node)
        if isinstance(node, nodes.Min | nodes.Max):
            function = "min" if isinstance(node, nodes.Min) else "max"
            *rest, text = map(self.text, node.args)
            if not self.cpp:
                return f"{function}({', '.join([*rest, text])})", _Binding.ATOM
            for argument in reversed(rest):
                text = f"{function}64({argument}, {text})"
            return text, _Binding.ATOM
        if isinstance(node, nodes.Select):
            condition, then, otherwise = (self.text(argument, _Binding.LOGIC) for argument in node.args)
            if self.cpp:
                return f"{condition} ? int64_t({then}) : {otherwise}", _Binding.CHOICE
            return f"{then} if {condition} else {otherwise}", _Binding.CHOICE
        if isinstance(node, nodes.All | nodes.Any_):
            both, either = ("&&", "||") if self.cpp else ("and", "or")
            word = both if isinstance(node, nodes.All) else either
            return f" {word} ".join(self.text(argument, _Binding.COMPARISON) for argument in node.args), _Binding.LOGIC
        return self._comparison(node), _Binding.COMPARISON

    def _division(self, node: Node) -> tuple[str, _Binding]:
        a, b = node.args
        is_mod = isinstance(node, nodes.Mod)
        if self.cpp and (nodes.interval(a)[0] < 0 or nodes.interval(b)[0] <= 0):
            return f"floor_{'mod' if is_mod else 'div'}({self.text(a)}, {self.text(b)})", _Binding.ATOM
        operator = "%" if is_mod else "/" if self.cpp else "//"
        return f"{self.text(a, _Binding.PRODUCT)} {operator} {self.text(b, _Binding.ATOM)}", _Binding.PRODUCT

    def _comparison(self, node: Node) -> str:
        terms = dict(nodes.terms(node.args[0]))
        relation = _RELATIONS[type(node)]
        if relation == ">=" and terms.get(ONE) == -1:
            relation = ">"
            del terms[ONE]
        # The constant goes on the right, where comparing a symbol with it cannot overflow.
        constant = terms.pop(ONE, 0)
        if all(c < 0 for c in terms.values()):
            terms, constant, relation = {m: -c for m, c in terms.items()}, -constant, relation.replace(">", "<")
        left = {monomial: c for monomial, c in terms.items() if c > 0}
        right = {monomial: -c for monomial, c in {**terms, ONE: constant}.items() if c < 0 or (c and monomial is ONE)}
        sides = [text if binding >= _Binding.SUM else f"({text})" for text, binding in map(self._sum, (left, right))]
        return f" {relation} ".join(sides)


@lru_cache(CACHE_SIZE, typed=True)
def _template(expr: Expr, cpp: bool) -> tuple[str, tuple[str, ...]]:
    """Text with a numbered gap for each symbol, and their names."""
    gaps: dict[str, str] = {}
    text = _ExprPrinter(lambda name: gaps.setdefault(name, f"{{{len(gaps)}}}"), cpp).text(unwrap(expr))
    return text, tuple(gaps)


def to_python(expr: Expr, name: Namer = str) -> str:
    """`expr` as Python. `name` turns a symbol's name, which may be any text, into an identifier."""
    text, names = _template(expr, False)
    return text.format(*map(name, names))


def to_cpp(expr: Expr, name: Namer = str) -> str:
    """`expr` as C++ over int64_t variables, and the helpers in codegen's `integers.inc`."""
    text, names = _template(expr, True)
    return text.format(*map(name, names))


@lru_cache(CACHE_SIZE)
def _compiled(formula: Formula) -> Callable[[Mapping[str, int]], int]:
    slots = {name: slot for slot, name in enumerate({symbol.name for symbol in symbols_in(formula)})}
    source = to_python(formula, lambda name: f"values[names[{slots[name]}]]")
    function: Callable[[Mapping[str, int]], int] = eval(f"lambda values: {source}", {"names": list(slots), **MEANINGS})
    return function


def evaluate(expr: Expr, values: Mapping[str, int]) -> int:
    """The value of `expr` given each symbol's by name. Runs compiled Python, never sympy."""
    return expr if isinstance(expr, int) else int(_compiled(expr)(values))
