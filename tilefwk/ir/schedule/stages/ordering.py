"""Sorts and scans, on the vector cores. Each works on segments of its rows, and several in a row handle a long one."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import field

from tilefwk.dtypes import DataType, float32, int64
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims
from tilefwk.ir.graph import Tiling
from tilefwk.ir.graph.ops import Reduction
from tilefwk.ir.schedule.access import Access, listed
from tilefwk.ir.schedule.stages.base import Stage, wrong_ranks
from tilefwk.symbolic import Expr
from tilefwk.target import Core


class Direction(enum.Enum):
    RISING = "rising"
    FALLING = "falling"


@frozen
class SortColumn:
    """One field of the items that are sorted, of 16 or 32 bits."""

    source: Access | None  # With none, it is each item's position in its row.
    result: Access | None
    direction: Direction | None = None  # With none, it is no key, and is only carried along.
    bits: int | None = None  # If it is an int32 that is known to be from 0 to below 2 ** bits.

    def __str__(self) -> str:
        key = f", {self.direction.value}" if self.direction else ""
        return f"{self.result or '_'} = {self.source or 'position'}{key}"


@frozen
class SortStage(Stage):
    """Sorts each `segment` items of a row apart, and writes the first `count` of each, end to end, up to `kept` in all.

    The first key decides first, and ties keep their order. NaN is greatest, and -0.0 equals 0.0.
    """

    rows: Expr
    length: Expr
    segment: Expr
    count: Expr
    kept: Expr
    longest: int  # The most items that a segment can have.
    columns: tuple[SortColumn, ...]
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    kind = "sort"
    core = Core.VECTOR

    @property
    def reads(self) -> list[Access]:
        return [column.source for column in self.columns if column.source]

    @property
    def writes(self) -> list[Access]:
        return [column.result for column in self.columns if column.result]

    def listing(self) -> Iterator[str]:
        yield f"sort [{self.rows}, {self.length}], the first {self.count} of each {self.segment}:"
        yield from (f"  {column}" for column in self.columns)

    def problems(self) -> Iterator[str]:
        yield from wrong_ranks((*self.reads, *self.writes), 2)
        for access in (*self.reads, *self.writes):
            if access.strides[-1:] != (1,) or access.dtype.itemsize not in (2, 4):
                yield f"{access} is not rows of 16-bit or 32-bit elements with no gaps"
        if not any(column.direction and column.source for column in self.columns):
            yield "it has no key"


class Lanes(enum.Enum):
    """What a scan does side by side in one tile."""

    COLUMNS = "columns"  # Neighbours along the inner axis.
    ROWS = "rows"  # Neighbours along the outer axis. There is no inner one.
    PARTS = "parts"  # Consecutive parts of one row. There is no inner axis.


@frozen
class ScanStage(Stage):
    """Running totals along the middle of three axes, in segments that cores can share.

    With no `result`, it writes to `totals` that of each segment but the last. With one, it starts each segment from
    the totals before it, if there are any.
    """

    reduction: Reduction
    dtype: DataType  # What it computes in: float32, int32 or int64. It converts from the source and to the result.
    extents: Dims
    segment: Expr
    lanes: Lanes
    source: Access
    result: Access | None
    totals: tuple[Access, ...] = ()  # One for each of its words.
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    kind = "scan"
    core = Core.VECTOR

    @property
    def words(self) -> int:
        """How many a total takes. A product of floats keeps its exponent apart."""
        return 1 + (self.dtype is int64 or (self.dtype, self.reduction) == (float32, Reduction.PROD))

    @property
    def reads(self) -> list[Access]:
        return [self.source, *self.totals] if self.result else [self.source]

    @property
    def writes(self) -> list[Access]:
        return [self.result] if self.result else list(self.totals)

    def listing(self) -> Iterator[str]:
        yield f"scan [{listed(self.extents)}] by {self.lanes.value}, in segments of {self.segment}:"
        name = self.reduction.name.lower()
        yield f"  {listed(self.writes)} = {'running' if self.result else 'total'} {name}({listed(self.reads)})"

    def problems(self) -> Iterator[str]:
        yield from wrong_ranks((*self.reads, *self.writes), 3)
        axis = 2 if self.lanes is Lanes.COLUMNS else 1
        for access in (*self.reads, *self.writes):
            if access.strides[axis : axis + 1] != (1,):
                yield f"{access} has gaps along axis {axis}"
        if len(self.totals) not in ((0, self.words) if self.result else (self.words,)):
            yield f"its totals need {self.words} words"
