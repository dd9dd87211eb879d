"""Arithmetic on the terms of a selected stage, in the dtypes that the vector unit computes in."""

from __future__ import annotations

from typing import TypeAlias

from tilefwk.dtypes import DataType, float32, uint8
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Scalar
from tilefwk.ir.schedule import Literal, Primitive, Term, Terms
from tilefwk.numerics import Rounding
from tilefwk.target import Architecture

SIGN_BIT = -(1 << 31)
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq"}


class Selection:
    """The terms selected so far."""

    def __init__(self, arch: Architecture) -> None:
        self.instructions = arch.instructions
        self.native_floats = arch.native_floats
        self.terms = Terms()
        self.location: Location | None = None

    def add(self, term: Term) -> Lane:
        return Lane(self, self.terms.add(term))

    def number(self, value: Scalar, dtype: DataType) -> Lane:
        return self.add(Literal(value, dtype))

    def apply(self, name: str, dtype: DataType, *args: Lane, mode: str = "") -> Lane:
        return self.add(Primitive(name, tuple(arg.term for arg in args), dtype, mode, self.location))


@frozen
class Lane:
    """One term. Its operators are single instructions, and Python numbers become literals of its dtype."""

    selection: Selection
    term: int

    @property
    def dtype(self) -> DataType:
        return self.selection.terms.items[self.term].dtype

    @property
    def known(self) -> float | None:
        """Its value, if that is a number known now."""
        term = self.selection.terms.items[self.term]
        return term.value if isinstance(term, Literal) and isinstance(term.value, int | float) else None

    def like(self, value: Operand) -> Lane:
        if isinstance(value, Lane):
            return value
        return self.selection.number(float(value) if self.dtype.is_float else value, self.dtype)

    def op(self, name: str, *others: Operand) -> Lane:
        return self.selection.apply(name, self.dtype, self, *map(self.like, others))

    def to(self, dtype: DataType, rounding: Rounding = Rounding.RINT) -> Lane:
        return self.selection.apply("convert", dtype, self, mode=rounding.value)

    def bits_as(self, dtype: DataType) -> Lane:
        return self if dtype is self.dtype else self.selection.apply("bitcast", dtype, self)

    def __add__(self, other: Operand) -> Lane:
        return self.op("add", other)

    def __sub__(self, other: Operand) -> Lane:
        known = self.like(other).known
        return self.op("sub", other) if known is None or known == SIGN_BIT else self + -known

    def __mul__(self, other: Operand) -> Lane:
        return self.op("mul", other)

    def __and__(self, other: Operand) -> Lane:
        return self.op("and", other)

    def __or__(self, other: Operand) -> Lane:
        return self.op("or", other)

    def __xor__(self, other: Lane) -> Lane:
        return (self | other) - (self & other)

    def __invert__(self) -> Lane:
        return self.op("not")

    def __lshift__(self, count: Operand) -> Lane:
        return self.op("shl", count)

    def __rshift__(self, count: Operand) -> Lane:
        return self.op("shr", count)

    def shifted_in_zeros(self, count: int) -> Lane:
        """The logical right shift, by 1 to 31."""
        return (self >> count) & ((1 << (32 - count)) - 1)

    def signed_order(self) -> Lane:
        """An int32 that sorts as these bits do when read without a sign. It is its own inverse."""
        return self + SIGN_BIT

    def compare(self, mode: str, other: Operand) -> Test:
        a, b = self, self.like(other)
        if not a.selection.instructions.takes("compare", (uint8, a.dtype, b.dtype), mode):  # It has equality, at least.
            a, b = (a, b) if mode in ("lt", "le") else (b, a)
            if mode in ("le", "ge"):
                return a.op("min", b).compare("eq", a)
            return ~a.op("min", b).compare("eq", b)
        return Test(b, a, _MIRRORED[mode]) if a.known is not None else Test(a, b, mode)


Operand: TypeAlias = Lane | float


@frozen
class Test:
    """A bool, kept as the comparison that decides it: a mask is only good for selecting."""

    a: Lane
    b: Lane
    mode: str
    negated: bool = False
    flag: Lane | None = None  # The same as a float32 0 or 1, where that is at hand.

    @staticmethod
    def of_flag(flag: Lane) -> Test:
        return Test(flag, flag.like(0), "gt", flag=flag)

    def choose(self, then: Lane, otherwise: Lane) -> Lane:
        sides = (otherwise, then) if self.negated else (then, otherwise)
        return then.selection.apply("choose", then.dtype, self.a, self.b, *sides, mode=self.mode)

    def as_flag(self) -> Lane:
        selection = self.a.selection
        return self.flag or self.choose(selection.number(1.0, float32), selection.number(0.0, float32))

    def __invert__(self) -> Test:
        return Test(self.a, self.b, self.mode, not self.negated)

    def __and__(self, other: Test) -> Test:
        return Test.of_flag(self.as_flag().op("min", other.as_flag()))

    def __or__(self, other: Test) -> Test:
        return Test.of_flag(self.as_flag().op("max", other.as_flag()))
