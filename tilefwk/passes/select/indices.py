"""Comparisons of indices. Each is a half-plane, which the scalar unit can test against a whole tile.

    t0 = ramp[0; 0, 1]                       t0 = ramp[j; 0, 1]
    t1 = ramp[0; 1, 0]               =>      t1 = ramp[i; 1, 0]
    t2 = less(t0 + j, t1 + i)                t2 = half_plane(t0, t1)

A side that may wrap around is an int32 ramp, and one that is known not to is an int64 ramp.
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import DataType, bool_, int32, int64
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, FloatArg
from tilefwk.ir.graph import ops
from tilefwk.ir.schedule import Compute, Literal, Ramp, Term, args_of
from tilefwk.numerics import SIGN_BIT
from tilefwk.passes.select.lanes import Selection, Test
from tilefwk.passes.select.values import Selected
from tilefwk.symbolic import Expr, bounds

# Within these, a mask's bits can be worked out in int32, and its corners in the scalar unit's 64 bits.
_MOST_STRIDE = 1 << 12
_MOST_VALUE = 1 << 48


@frozen
class _Index:
    """`offset + sum(index * strides)`, which lies in [low, high]. If it `wraps`, the term has only its low 32 bits."""

    offset: Expr
    strides: tuple[int, ...]
    low: float
    high: float
    wraps: bool = False

    def __add__(self, other: _Index) -> _Index:
        strides = tuple(a + b for a, b in zip(self.strides, other.strides, strict=True))
        return _Index(self.offset + other.offset, strides, self.low + other.low, self.high + other.high)

    def __mul__(self, factor: int) -> _Index:
        low, high = sorted((self.low * factor, self.high * factor))
        return _Index(self.offset * factor, tuple(stride * factor for stride in self.strides), low, high)

    @property
    def constant(self) -> int | None:
        return self.offset if isinstance(self.offset, int) and not any(self.strides) else None

    @property
    def ramp(self) -> Ramp:
        return Ramp(self.offset, self.strides, int32 if self.wraps else int64)


class Indices:
    """Which of a stage's terms are linear in its indices."""

    def __init__(self, selection: Selection) -> None:
        self._selection, self._extents = selection, selection.extents
        self._indices: list[_Index | None] = []

    def follow(self, term: Term) -> Selected | None:
        """Take the stage's next term, and select it if it compares two indices or shifts a ramp."""
        args = [known for arg in args_of(term) if (known := self._indices[arg])]
        is_linear = len(args) == len(args_of(term))
        self._indices.append(linear := _held_in(term.dtype, self._as_index(term, args)) if is_linear else None)
        if is_linear and isinstance(term, Compute) and isinstance(term.op, ops.Map) and term.dtype is bool_:
            return Selected(bool_, self._compare(term.op.function, *args))
        if linear and term.dtype is int32 and not linear.wraps and [n for n in linear.strides if n] == [1]:
            return Selected(int32, self._selection.add(Ramp(linear.offset, linear.strides)))
        return None

    def _as_index(self, term: Term, args: list[_Index]) -> _Index | None:
        if term.dtype not in (int32, int64):
            return None
        match term, args:
            case Literal(value), _ if not isinstance(value, float | FloatArg):
                if term.dtype is int32 and not _fits(*bounds(value)):
                    value = (value - SIGN_BIT) % (1 << 32) + SIGN_BIT
                return _Index(value, (0,) * len(self._extents), *bounds(value))
            case Ramp(offset, strides), _:
                return self._positions(offset, strides)
            case Compute(ops.Cast()), [a] if term.dtype is int32 or not a.wraps:
                return a
            case Compute(ops.Map("add" | "subtract" as function)), [a, b]:
                return a + (b if function == "add" else b * -1)
            case Compute(ops.Map("multiply")), [a, b]:
                return a * b.constant if b.constant is not None else None if a.constant is None else b * a.constant
        return None

    def _positions(self, offset: Expr, strides: Dims) -> _Index | None:
        """A ramp is part of an iota, so it is a position that int32 can count."""
        steps = tuple(stride for stride in strides if isinstance(stride, int))
        if len(steps) < len(strides):
            return None
        low, high = bounds(offset)
        for step, extent in zip(steps, self._extents, strict=True):
            reach = step * min(max(0, bounds(extent)[1] - 1), -SIGN_BIT)
            low, high = low + min(0, reach), high + max(0, reach)
        return _Index(offset, steps, max(low, 0), min(high, ~SIGN_BIT))

    def _compare(self, function: str, a: _Index, b: _Index) -> Test:
        selection = self._selection
        if function in ("equal", "not_equal"):
            equal = self._compare("less_equal", a, b) & self._compare("less_equal", b, a)
            return equal if function == "equal" else ~equal
        if function == "less_equal":
            return ~self._compare("less", b, a)
        if not (a.wraps or b.wraps) and (a.high < b.low or b.high <= a.low):
            return Test.always(selection, a.high < b.low)
        return Test(selection.apply("half_plane", bool_, selection.add(a.ramp), selection.add(b.ramp)))


def _fits(low: float, high: float) -> bool:
    return low >= SIGN_BIT and high < -SIGN_BIT


def _held_in(dtype: DataType, linear: _Index | None) -> _Index | None:
    if (
        linear is None
        or max(-linear.low, linear.high) > _MOST_VALUE
        or any(abs(n) > _MOST_STRIDE for n in linear.strides)
    ):
        return None
    return replace(linear, wraps=dtype is int32 and not _fits(linear.low, linear.high))
