"""Arithmetic on the terms of a selected stage, in the dtypes that the vector unit computes in."""

from __future__ import annotations

import math
from typing import TypeAlias

from tilefwk.dtypes import DataType, bool_, float16, float32, int64, uint8
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, Scalar
from tilefwk.ir.schedule import Literal, Primitive, Ramp, Term, Terms
from tilefwk.numerics import SIGN_BIT, Rounding
from tilefwk.symbolic import Formula
from tilefwk.target import Architecture

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq"}


class Selection:
    """The terms selected so far."""

    def __init__(self, arch: Architecture, extents: Dims, inner: frozenset[int]) -> None:
        self.extents, self.inner = extents, inner
        self.instructions = arch.instructions
        self.narrow_dtypes = arch.narrow_dtypes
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
    def definition(self) -> Term:
        return self.selection.terms.items[self.term]

    @property
    def dtype(self) -> DataType:
        return self.definition.dtype

    @property
    def narrowest(self) -> Lane:
        """The float16 that it was widened from, or else itself."""
        term = self.definition
        if isinstance(term, Primitive) and term.name == "convert" and term.dtype is float32:
            source = Lane(self.selection, term.args[0])
            return source if source.dtype is float16 else self
        return self

    @property
    def known(self) -> float | None:
        """Its value, if that is a number known now."""
        term = self.definition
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
        if a == b and mode == "eq" and a.dtype.is_float:  # Two sources in one bank would halve the rate.
            b, mode = a.like(-math.inf), "ge"
        if isinstance(a.definition, Literal):
            a, b, mode = b, a, _MIRRORED[mode]
        return Test(a.selection.apply("compare", bool_, a, b, mode=mode))


Operand: TypeAlias = Lane | float


@frozen
class Test:
    """A bool, kept as a mask: a term of dtype bool, which is only good for logic and for selecting."""

    mask: Lane
    flag: Lane | None = None  # The same as a float 0 or 1, where that is at hand.

    @staticmethod
    def always(selection: Selection, value: bool) -> Test:
        return Test(selection.number(int(value), bool_))

    @staticmethod
    def of_flag(flag: Lane) -> Test:
        selection, term = flag.selection, flag.definition
        if flag.known is not None:
            return Test.always(selection, flag.known > 0)
        if isinstance(term, Literal) and isinstance(term.value, Formula):  # The scalar unit can test it.
            zero, value = (selection.add(Ramp(each, (0,) * len(selection.extents), int64)) for each in (0, term.value))
            return Test(selection.apply("half_plane", bool_, zero, value))
        return Test(flag.narrowest.compare("gt", 0).mask, flag.narrowest)

    def choose(self, then: Lane, otherwise: Lane) -> Lane:
        if self.mask.known is not None or then == otherwise:
            return then if self.mask.known else otherwise
        return then.selection.apply("select", then.dtype, self.mask, then, otherwise)

    def as_flag(self, dtype: DataType = float32) -> Lane:
        if self.flag:
            return self.flag if self.flag.dtype is dtype else self.flag.to(dtype)
        return self.choose(*(self.mask.selection.number(float(n) if dtype.is_float else n, dtype) for n in (1, 0)))

    def __invert__(self) -> Test:
        mask, term = self.mask, self.mask.definition
        if mask.known is not None:
            return Test.always(mask.selection, not mask.known)
        return Test(Lane(mask.selection, term.args[0]) if isinstance(term, Primitive) and term.name == "not" else ~mask)

    def __and__(self, other: Test) -> Test:
        for a, b in ((self, other), (other, self)):
            if a.mask.known is not None:
                return b if a.mask.known else a
        return Test(self.mask & other.mask)

    def __or__(self, other: Test) -> Test:
        return ~(~self & ~other)

    def __xor__(self, other: Test) -> Test:
        return (self | other) & ~(self & other)
