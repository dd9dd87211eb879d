"""Terms as values. What a term means depends on the type of the dataclass field that it fills."""

from __future__ import annotations

import enum
import json
import math
import operator
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

from lark import Token

from tilefwk import symbolic
from tilefwk.dtypes import DataType
from tilefwk.errors import CapacityError
from tilefwk.ir.common import Dims, FloatArg, TensorType
from tilefwk.ir.graph import Value
from tilefwk.ir.remarks import ANNOTATIONS
from tilefwk.ir.text.lines import Line, Syntax, excerpt
from tilefwk.ir.text.syntax import spell, spell_member, spell_tensor
from tilefwk.ir.tile import Tile, Window
from tilefwk.symbolic import Expr, Formula, Symbol
from tilefwk.target import Space

MAX_DIGITS = 60
MAX_TERM_DEPTH = 150  # Above the limit on expressions, whose signs take no level of their own.

T = TypeVar("T")

_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<": symbolic.less,
    "<=": symbolic.less_equal,
    ">": lambda a, b: symbolic.less(b, a),
    ">=": lambda a, b: symbolic.less_equal(b, a),
    "==": symbolic.equal,
    "!=": symbolic.not_equal,
}
_FORMS: dict[str, Callable[..., Expr]] = {
    "negative": operator.neg,
    "inversion_of": symbolic.negate,
    "all_of": symbolic.all_of,
    "any_of": symbolic.any_of,
    "choice": lambda then, condition, otherwise: symbolic.select(condition, then, otherwise),
}
_FUNCTIONS = {"min": symbolic.minimum, "max": symbolic.maximum}
_WORDS = {"none": None, "true": True, "false": False, "nan": math.nan, "inf": math.inf}
_DESCRIPTIONS = {
    type(None): "none",
    bool: "true or false",
    int: "an integer",
    float: "a float",
    str: "a name",
    Formula: "an integer expression",
    FloatArg: "a float parameter",
    Value: "a %tensor",
    TensorType: "a type such as float32[M, 64]",
    Tile: "a tile such as UB(slot, float32[8, 64])",
    Window: "a window such as GM(x, float32[8, 64], offset=0, stride=64)",
}


def kind_of(term: Syntax) -> str:
    return str(term.type if isinstance(term, Token) else term.data)


def is_call(term: Syntax, *names: str) -> bool:
    return kind_of(term) == "call" and term.children[0] in names


@cache
def _field_types(record: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(record)
    return {entry.name: hints[entry.name] for entry in fields(record)}


def _choices(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)


def _describe(hint: Any) -> str:
    if typing.get_origin(hint) is tuple:
        items = typing.get_args(hint)
        return "a list" if items[-1] is ... else f"a list of {len(items)}"
    if isinstance(hint, enum.EnumMeta):
        return f"one of {', '.join(map(spell_member, hint))}"
    return _DESCRIPTIONS.get(hint) or f"{hint.__name__}(...)"


class TermReader:
    """Reads the terms of `line`, given the names declared above it."""

    line: Line

    def __init__(self) -> None:
        self.scalars: dict[str, Symbol | FloatArg] = {}
        self.tensors: dict[str, Value] = {}

    def fail(self, message: str, at: Syntax | None = None) -> NoReturn:
        self.line.fail(message, at)

    def name(self, token: Syntax) -> str:
        text = str(token).removeprefix("%")
        try:
            return str(json.loads(text)) if text.startswith('"') else text
        except ValueError:
            self.fail(f"{excerpt(token)} is not a JSON string; write a backslash as \\\\ and a tab as \\t", token)

    def integer(self, token: Syntax) -> int:
        if len(token) > MAX_DIGITS:
            self.fail(f"the number has {len(token)} digits, and the limit is {MAX_DIGITS}", token)
        return int(token)

    def record(self, kind: Callable[..., T], arguments: Sequence[Syntax], /, **known: Any) -> T:
        """A dataclass. `arguments` fill the fields that are not `known`, in order or by name."""
        hints = {name: hint for name, hint in _field_types(kind).items() if name not in (*known, *ANNOTATIONS)}
        what = kind.__name__
        values, by_name = dict(known), False
        for position, argument in enumerate(arguments):
            if kind_of(argument) == "keyword":
                (key, term), by_name = argument.children, True
            elif by_name or position >= len(hints):
                self.fail(f"this value has no place in a {what}, which takes {', '.join(hints) or 'no more'}", argument)
            else:
                key, term = list(hints)[position], argument
            if key not in hints:
                self.fail(f"{what} has no {excerpt(key)}; it takes {', '.join(hints) or 'no options'}", argument)
            if key in values:
                self.fail(f"{key} is given twice", argument)
            values[str(key)] = self.value(term, hints[key])
        for entry in fields(kind):  # type: ignore[arg-type]
            if entry.name not in values and entry.default is MISSING and entry.default_factory is MISSING:
                self.fail(f"{what} needs {entry.name}=...", arguments[-1] if arguments else None)
        return kind(**values)

    def value(self, term: Syntax, hint: Any) -> Any:
        choices = _choices(hint)
        for choice in choices:
            if (value := self._literal(term, choice)) is not MISSING:
                return value
        if (int in choices or float in choices) and kind_of(term) not in ("list", "tensor_type", "TENSOR"):
            number = self.expression(term)
            if isinstance(number, int):
                return number if int in choices else float(number)
            if Formula in choices:
                return number
        self.fail(f"expected {' or '.join(map(_describe, choices))}", term)

    def _literal(self, term: Syntax, hint: Any) -> Any:
        """The term as a `hint`, or MISSING if it has another form. Integer expressions are not literals."""
        kind = kind_of(term)
        if kind == "NAME" and term in _WORDS and type(_WORDS[term]) is hint:
            return _WORDS[term]
        if hint is float and kind == "negative" and kind_of(term.children[0]) in ("FLOAT", "NAME"):
            inner = self._literal(term.children[0], float)
            return inner if inner is MISSING else -inner
        if hint is float and kind == "FLOAT":
            return float(term)
        if kind in ("NAME", "STRING"):
            return self._named(self.name(term), hint)
        if hint is Value and kind == "TENSOR":
            if (name := self.name(term)) not in self.tensors:
                self.fail(f"{excerpt(spell_tensor(name))} is used before it is defined", term)
            return self.tensors[name]
        if hint is TensorType and kind == "tensor_type":
            return self.tensor_type(term)
        if typing.get_origin(hint) is tuple and kind == "list":
            hints = typing.get_args(hint)
            hints = hints[:1] * len(term.children) if hints[-1] is ... else hints
            return tuple(map(self.value, term.children, hints)) if len(hints) == len(term.children) else MISSING
        if (hint is Window and is_call(term, "GM")) or (hint is Tile and is_call(term, *Space.__members__)):
            return self._operand(term)
        if isinstance(hint, type) and is_dataclass(hint) and is_call(term, hint.__name__):
            return self.record(hint, term.children[1].children)
        return MISSING

    def _named(self, name: str, hint: Any) -> Any:
        if hint is str:
            return name
        if hint is FloatArg and isinstance(self.scalars.get(name), FloatArg):
            return self.scalars[name]
        members: Any = hint if isinstance(hint, enum.EnumMeta) else ()
        return next((member for member in members if spell_member(member).lower() == name.lower()), MISSING)

    def split(self, arguments: Sequence[Syntax]) -> tuple[Sequence[Syntax], Sequence[Syntax]]:
        """The values given in order, and those given by name after them."""
        count = next((n for n, term in enumerate(arguments) if kind_of(term) == "keyword"), len(arguments))
        return arguments[:count], arguments[count:]

    def tensor_type(self, term: Syntax) -> TensorType:
        if kind_of(term) != "tensor_type":
            self.fail(f"expected {_describe(TensorType)}", term)
        dtype, arguments = term.children
        sizes, named = self.split(arguments.children)
        shape: Dims = tuple(map(self.expression, sizes))
        return self.record(TensorType, named, dtype=self.value(dtype, DataType), shape=shape)

    def _operand(self, call: Syntax) -> Tile | Window:
        space, arguments = call.children
        head, named = self.split(arguments.children)
        if len(head) != 2:
            self.fail(f"expected {_describe(Window if space == 'GM' else Tile)}", call)
        name, matrix = self.value(head[0], str), self.tensor_type(head[1])
        if len(matrix.shape) != 2 or matrix != TensorType(matrix.dtype, matrix.shape):
            self.fail("an operand is a matrix, dtype[rows, cols]; its layout=... goes after that", head[1])
        if space == "GM":
            return self.record(Window, named, buffer=name, dtype=matrix.dtype, extents=matrix.shape)
        if not all(isinstance(size, int) for size in matrix.shape):
            self.fail("the capacity of a tile is static; give sizes that vary as valid=[rows, cols]", head[1])
        implied: Mapping[str, Dims] = {"valid": matrix.shape}
        if any(kind_of(term) == "keyword" and term.children[0] == "valid" for term in named):
            implied = {}
        return self.record(
            Tile, named, slot=name, space=Space[space], dtype=matrix.dtype, capacity=matrix.shape, **implied
        )

    def symbol(self, name: str, int_type: Syntax) -> Symbol:
        if not int_type.children:
            return Symbol(name)
        low, high = (
            (-1 if bound.children[0] == "-" else 1) * self.integer(bound.children[-1]) if bound.children else unbounded
            for bound, unbounded in zip(int_type.children, (-math.inf, math.inf), strict=False)
        )
        multiple = self.integer(int_type.children[2]) if len(int_type.children) > 2 else 1
        if multiple < 1:
            self.fail("multiple_of must be positive", int_type)
        return Symbol(name, low, high, multiple)

    def expression(self, term: Syntax, depth: int = 0) -> Expr:
        kind = kind_of(term)
        if depth > MAX_TERM_DEPTH:
            self.fail(f"the expression is nested deeper than the limit of {MAX_TERM_DEPTH}", term)
        if kind == "INT":
            return self.integer(term)
        if kind in ("NAME", "STRING"):
            if not isinstance(symbol := self.scalars.get(name := self.name(term)), Symbol):
                self.fail(f"{excerpt(spell(name))} is not an integer that is declared above", term)
            return symbol
        if kind in ("sum", "product", "comparison"):
            total = self.expression(term.children[0], depth + 1)
            for sign, operand in zip(term.children[1::2], term.children[2::2], strict=True):
                total = self._built(sign, _OPERATORS[sign], total, self.expression(operand, depth + 1))
            return total
        if kind in _FORMS:
            build, parts = _FORMS[kind], term.children
        elif is_call(term, *_FUNCTIONS) and term.children[1].children:
            build, parts = _FUNCTIONS[term.children[0]], term.children[1].children
        elif is_call(term, *symbolic.INTRINSICS):
            name, parts = str(term.children[0]), term.children[1].children
            if len(parts) != (arity := symbolic.INTRINSICS[name].arity):
                self.fail(f"{name} takes {arity} integers, not {len(parts)}", term)
            build = partial(symbolic.intrinsic, name)
        else:
            self.fail(f"expected {_describe(Formula)}", term)
        return self._built(term, build, *(self.expression(part, depth + 1) for part in parts))

    def _built(self, at: Syntax, build: Callable[..., Expr], *operands: Expr) -> Expr:
        try:
            expr = build(*operands)
        except ZeroDivisionError:
            self.fail("this divides by zero", at)
        except CapacityError as error:
            self.fail(error.message, at)
        if any(abs(coefficient) >= 10**MAX_DIGITS for coefficient, _ in symbolic.terms_of(expr)):
            self.fail(f"this gives a number past the limit of {MAX_DIGITS} digits", at)
        return expr
