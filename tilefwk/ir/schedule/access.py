"""Which elements of a buffer a stage touches, and whether two stages can touch the same one."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import field, replace

from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, FloatArg
from tilefwk.ir.graph.ops import Full
from tilefwk.symbolic import Expr, Facts, Symbol, bounds, divides, symbols_in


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

    def is_apart_from(self, other: Box, facts: Facts = Facts()) -> bool:
        return self.shape == other.shape and any(
            a != b and (facts.at_most(a + a_span, b) or facts.at_most(b + b_span, a))
            for a, a_span, b, b_span in zip(self.starts, self.spans, other.starts, other.spans, strict=True)
        )

    def for_any(self, variables: Collection[Symbol]) -> Box:
        """A box that holds this one whatever their values: it spans each axis that depends on them."""
        axes = zip(self.starts, self.spans, self.shape, strict=True)
        parts = [
            (start, span) if symbols_in(start, span).isdisjoint(variables) else (0, size) for start, span, size in axes
        ]
        return Box(self.shape, tuple(start for start, _ in parts), tuple(span for _, span in parts))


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
class IndexTensor:
    """Integers in memory that pick along an axis of `size`, whose elements are `stride` apart.

    A negative one counts from the end, and one out of range is an error.
    """

    source: Access
    size: Expr
    stride: Expr
    location: Location | None = field(default=None, compare=False)


@frozen
class Access:
    """The element `offset + sum(index * strides)` of a buffer, at each index of an iteration space.

    Distinct indices reach distinct elements except along a stride of 0, or along an axis of the batch that a matmul
    sums. Only a vector stage has accesses that are not plain. With `indices`, the offset and the strides are those
    that would hold if each integer were its own address, so they follow every index map as a plain access's do.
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
    indices: tuple[IndexTensor, ...] = ()
    is_index: bool = False  # The scalar unit reads it, as the source of an IndexTensor.
    is_flipped: bool = False  # Only then may a stride be negative.
    span: Expr = 0  # For a table that is looked up on chip: how many elements from the offset it has.
    adds: bool = False  # A store that adds to what is there, atomically.
    owns_gaps: bool = True  # Whether a transfer may move the elements between its own too: see `runs`.

    @property
    def is_plain(self) -> bool:
        """Whether it is a DMA that reaches just the elements that its offset and its rising strides say."""
        return not (self.indices or self.is_index or self.is_flipped or self.adds) and self.span == 0

    @property
    def nests(self) -> bool:
        """Whether there are accesses within it, for `rewrite` to find."""
        return bool(self.indices)

    @property
    def indexed_axes(self) -> frozenset[int]:
        moving = (enumerate(index.source.strides) for index in self.indices)
        return frozenset(axis for strides in moving for axis, stride in strides if stride != 0)

    @property
    def uneven_axes(self) -> frozenset[int]:
        """Those that no one transfer can step along."""
        falling = (axis for axis, stride in enumerate(self.strides) if self.is_flipped and bounds(stride)[0] < 0)
        return self.indexed_axes.union(falling)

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

    def shift_from(self, other: Access) -> int | None:
        """How far on from `other` it is, if that is a constant and all that differs."""
        shift = self.offset - other.offset
        return shift if isinstance(shift, int) and replace(self, offset=other.offset) == other else None

    def from_index(self, axis: int, start: Expr) -> Access:
        return replace(self, offset=self.offset + start * self.strides[axis])

    def __str__(self) -> str:
        copy = "" if self.copy == 0 else f"#({self.copy})"
        place = f" at {listed(self.coordinates)}" if self.coordinates else ""
        outside = f" else {listed([self.fill.value if self.fill else 'the edge'])}" if self.is_padded else ""
        picks = "".join(f" by {index.source} of {index.size}" for index in self.indices)
        picks += "" if self.span == 0 else f" and on, {self.span} in all"
        return f"{self.buffer}{copy}[{self.offset}; {listed(self.strides)}]{place}{outside}{picks}"


def disjoint(a: Access, b: Access, facts: Facts = Facts()) -> bool:
    """Whether `a` and `b` provably share no element."""
    if a.buffer != b.buffer:
        return True
    return a.box is not None and b.box is not None and a.box.is_apart_from(b.box, facts)


def interleaved(a: Access, b: Access) -> bool:
    """Whether `a` and `b` are different phases of one step, as `x[0::2]` and `x[1::2]` are, and so share no element."""
    if not a.is_plain or a.coordinates or not (shift := a.shift_from(b)):
        return False
    steps = (stride for stride in a.strides if isinstance(stride, int) and stride > 1)
    return any(shift % step != 0 and all(divides(step, stride) for stride in a.strides) for step in steps)
