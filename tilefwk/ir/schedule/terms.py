"""The terms of a vector stage. Each is a value at every index, and names its arguments by their positions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import TypeAlias

from tilefwk.dtypes import DataType, float32, int32
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, Scalar, exactly
from tilefwk.ir.graph.ops import Bitcast, Cast, Lookup, Map, Reduction, Where
from tilefwk.ir.schedule.access import Access, listed
from tilefwk.symbolic import Expr


@frozen
class Load:
    access: Access

    @property
    def dtype(self) -> DataType:
        return self.access.dtype


@frozen
class Literal:
    value: Scalar
    dtype: DataType

    def _key(self) -> tuple[object, DataType]:
        return exactly(self.value), self.dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@frozen
class Ramp:
    """`offset + sum(index * strides)` itself."""

    offset: Expr
    strides: Dims
    dtype: DataType = int32


@frozen
class Compute:
    """An elementwise op of the graph. Instruction selection replaces it with Primitives."""

    op: Map | Where | Cast | Bitcast | Lookup
    args: tuple[int, ...]
    dtype: DataType
    location: Location | None = field(default=None, compare=False)


@frozen
class Primitive:
    """An elementwise instruction of the table, by the name of its tile-by-tile form, on dtypes that it takes.

    Tiling picks the scalar or broadcasting form where one fits the arguments. `bitcast` is no instruction, and is
    free. `axpy(total, tile, scalar)` leaves its total as it was. A term of dtype bool is a mask: a `compare`, a
    `half_plane(a, b)` that holds where one ramp is below another, or an `and` or a `not` of masks.
    """

    name: str
    args: tuple[int, ...]
    dtype: DataType
    mode: str = ""
    location: Location | None = field(default=None, compare=False)


@frozen
class ReduceTerm:
    """Its one argument combined along the stage's inner axes."""

    kind: Reduction
    args: tuple[int, ...]
    dtype: DataType
    location: Location | None = field(default=None, compare=False)

    @property
    def summed_as(self) -> DataType:
        """The dtype for partial results. A float sum or product is rounded once, at its end."""
        return float32 if self.dtype.is_float and self.kind in (Reduction.SUM, Reduction.PROD) else self.dtype


Term: TypeAlias = Load | Literal | Ramp | Compute | Primitive | ReduceTerm


def args_of(term: Term) -> tuple[int, ...]:
    return term.args if isinstance(term, Compute | Primitive | ReduceTerm) else ()


def describe(term: Term) -> str:
    match term:
        case Load(access):
            return str(access)
        case Literal(value):
            return listed([value])
        case Ramp(offset, strides):
            return f"ramp[{offset}; {listed(strides)}]"
        case Compute(op):
            name = op.function if isinstance(op, Map) else type(op).__name__.lower()
        case ReduceTerm(kind):
            name = f"reduce {kind.name.lower()}"
        case Primitive():
            name = f"{term.name} {term.mode}".strip()
    return f"{name}({listed(f't{arg}' for arg in term.args)})"


class Terms:
    """Builds a stage's terms in order, sharing equal ones."""

    def __init__(self) -> None:
        self.items: list[Term] = []
        self._positions: dict[Term, int] = {}

    def add(self, term: Term) -> int:
        position = self._positions.setdefault(term, len(self.items))
        if position == len(self.items):
            self.items.append(term)
        return position

    def cast(self, position: int, dtype: DataType) -> int:
        return position if self.items[position].dtype is dtype else self.add(Compute(Cast(dtype), (position,), dtype))

    def copy(self, term: Term, moved: Sequence[int] | Mapping[int, int]) -> int:
        """Add a term of another stage, whose terms are here at the positions `moved`."""
        if isinstance(term, Compute | Primitive | ReduceTerm):
            term = replace(term, args=tuple(moved[arg] for arg in term.args))
        return self.add(term)
