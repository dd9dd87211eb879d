"""Shape: a tensor's sizes, as a kernel's author sees them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, SupportsIndex, overload

from tilefwk import symbolic
from tilefwk.errors import BoundsError
from tilefwk.frontend.trace.recorder import current
from tilefwk.frontend.values.scalar import Index, as_expr, from_condition, from_expr, scalar_kind
from tilefwk.ir.common import Dims, dense_strides
from tilefwk.symbolic import Expr


class Shape(tuple[Any, ...]):
    """A tuple of ints and SymbolicScalars."""

    __slots__ = ()

    def __new__(cls, sizes: Iterable[Index | Expr] = ()) -> Shape:
        return super().__new__(cls, (from_expr(as_expr(size)) for size in sizes))

    def _dims(self) -> Dims:
        return tuple(map(as_expr, self))

    def numel(self) -> Index:
        return from_expr(symbolic.product(self._dims()))

    def strides(self) -> Shape:
        """Row-major, in elements."""
        return Shape(dense_strides(self._dims()))

    @overload
    def __getitem__(self, key: SupportsIndex) -> Any: ...
    @overload
    def __getitem__(self, key: slice) -> Shape: ...
    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        if isinstance(key, int) and not -len(self) <= key < len(self):
            raise BoundsError(f"there is no axis {key} in the shape {list(self)}, which has rank {len(self)}")
        return Shape(super().__getitem__(key)) if isinstance(key, slice) else super().__getitem__(key)

    def __eq__(self, other: object) -> Any:
        """In a kernel, whether the sizes will be equal; elsewhere, whether they are the same expressions."""
        if not isinstance(other, tuple | list) or len(other) != len(self):
            return False
        if not all(map(scalar_kind, other)):
            return False
        # As in a tuple, 2.0 equals 2.
        pairs = [
            (as_expr(own == size), 1) if scalar_kind(size) is float else (as_expr(own), as_expr(size))
            for own, size in zip(self, other, strict=True)
        ]
        if current():
            return from_condition(symbolic.all_of(*(symbolic.equal(a, b) for a, b in pairs)))
        return all(a == b for a, b in pairs)

    def __ne__(self, other: object) -> Any:
        return from_condition(symbolic.negate(as_expr(self == other)))

    __hash__ = tuple.__hash__
