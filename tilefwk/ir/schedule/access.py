"""Which elements of a buffer a stage touches, and whether two stages can touch the same one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import field, replace

from tilefwk.dtypes import DataType
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, FloatArg
from tilefwk.ir.graph.ops import Full
from tilefwk.symbolic import Expr, Facts


def listed(items: Iterable[object]) -> str:
    return ", ".join(item.name if isinstance(item, FloatArg) else str(item) for item in items)


@frozen
class Box:
    """A part of a buffer seen as a dense tensor of `shape`: on each axis, `spans` elements from `starts`."""

    shape: Dims
    starts: Dims
    spans: Dims

    def is_in_bounds(self, facts: Facts) -> bool:
        axes = zip(self.shape, self.starts, self.spans, strict=True)
        return all(facts.at_most(0, start) and facts.at_most(start + span, size) for size, start, span in axes)


@frozen
class Coordinate:
    """The index `offset + sum(index * strides)`, along an axis of a tensor whose elements are `pitch` apart."""

    offset: Expr
    strides: Dims
    pitch: Expr
    size: Expr | None = None  # Of the axis, if the index may fall outside it.

    def __str__(self) -> str:
        return f"[{self.offset}; {listed(self.strides)}]" + ("" if self.size is None else f" of {self.size}")


@frozen
class Access:
    """The element `offset + sum(index * strides)` of a buffer, at each index of an iteration space.

    Strides are never negative, and distinct indices reach distinct elements except along a stride of 0, or along
    an axis of the batch that a matmul sums.
    """

    buffer: str
    dtype: DataType
    offset: Expr
    strides: Dims
    box: Box | None = field(default=None, compare=False)  # Holds every element reached; None is the whole buffer.
    copy: Expr = 0  # Which copy, of a temporary that has several.
    # A tap of a stencil says where it is along the axes that are padded, or that other taps are shifted along.
    coordinates: tuple[Coordinate, ...] = ()
    fill: Full | None = None  # What is read outside a padded axis. None is the nearest element inside.

    @property
    def is_padded(self) -> bool:
        return any(coordinate.size is not None for coordinate in self.coordinates)

    @property
    def constant_axes(self) -> frozenset[int]:
        return frozenset(axis for axis, stride in enumerate(self.strides) if stride == 0)

    def moving_axes(self, extents: Dims) -> list[tuple[Expr, Expr]]:
        """The extent and the stride of each axis that it moves along."""
        return [(n, stride) for n, stride in zip(extents, self.strides, strict=True) if n != 1 and stride != 0]

    def walk(self, extents: Dims) -> frozenset[tuple[Expr, Expr]]:
        """Equal for accesses that reach the same elements from their offsets, whatever the order of their axes."""
        return frozenset(self.moving_axes(extents))

    def from_index(self, axis: int, start: Expr) -> Access:
        return replace(self, offset=self.offset + start * self.strides[axis])

    def __str__(self) -> str:
        copy = "" if self.copy == 0 else f"#({self.copy})"
        place = f" at {listed(self.coordinates)}" if self.coordinates else ""
        outside = f" else {listed([self.fill.value if self.fill else 'the edge'])}" if self.is_padded else ""
        return f"{self.buffer}{copy}[{self.offset}; {listed(self.strides)}]{place}{outside}"


def disjoint(a: Access, b: Access, facts: Facts = Facts()) -> bool:
    """Whether `a` and `b` provably share no element."""
    if a.buffer != b.buffer:
        return True
    if a.box is None or b.box is None or a.box.shape != b.box.shape:
        return False
    return any(
        a_start != b_start and (facts.at_most(a_start + a_span, b_start) or facts.at_most(b_start + b_span, a_start))
        for a_start, a_span, b_start, b_span in zip(a.box.starts, a.box.spans, b.box.starts, b.box.spans, strict=True)
    )
