"""The shapes of a vector stage's tiles at one place in its loop nest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from enum import Flag, auto

from tilefwk.dtypes import DataType
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims
from tilefwk.ir.schedule import Access
from tilefwk.ir.schedule.plans import VectorPlan
from tilefwk.ir.tile import Layout, Tile
from tilefwk.passes.emit.builder import Builder, Span
from tilefwk.symbolic import Expr
from tilefwk.target import Space


class Varies(Flag):
    """The directions in which a value changes within a tile. One that varies only DOWN is still held as a row."""

    NOT = 0
    DOWN = auto()
    ACROSS = auto()
    BOTH = DOWN | ACROSS


@frozen
class Held:
    tile: Tile
    varies: Varies


def as_column(row: Tile) -> Tile:
    """The same bytes, as the instructions that take a number for each row want them."""
    return replace(row, capacity=row.capacity[::-1], valid=row.valid[::-1], layout=Layout.DN)


@frozen
class Position:
    """Where a tile is. `origin` is the index at which this core's part of each axis begins; `spans` count from it."""

    origin: Mapping[int, Expr]
    spans: Mapping[int, Span]

    def offset(self, strides: Dims) -> Expr:
        return sum((self.origin.get(axis, 0) + span.start) * strides[axis] for axis, span in self.spans.items())

    def along(self, axis: int | None) -> Span:
        return Span(0, 1) if axis is None else self.spans[axis]


class TileFrame:
    """Makes the tiles of one block of statements."""

    def __init__(self, builder: Builder, plan: VectorPlan, position: Position) -> None:
        self.builder, self.plan, self.position, self.on_chip = builder, plan, position, builder.on_chip
        self.stage, self.axes = plan.stage, plan.axes
        self.own: set[str] = set()  # The slots made here.
        self.full = self.varies_with(tuple(1 for _ in self.stage.extents))

    def varies_with(self, strides: Dims) -> Varies:
        down, across = self.axes.steps(strides)
        return (Varies.DOWN if down != 0 else Varies.NOT) | (Varies.ACROSS if across != 0 else Varies.NOT)

    def geometry(self, varies: Varies) -> tuple[tuple[int, int], tuple[Expr, Expr]]:
        rows = self.position.along(self.axes.row).length if Varies.DOWN in varies else 1
        if Varies.ACROSS not in varies:
            return (1, self.plan.column_capacity), (1, rows)
        capacity = self.plan.rows if Varies.DOWN in varies else 1, self.plan.cols
        return capacity, (rows, self.position.along(self.axes.col).length)

    def new(self, stem: str, dtype: DataType, capacity: tuple[int, int], valid: tuple[Expr, Expr]) -> Tile:
        tile = self.builder.tile(stem, Space.UB, dtype, capacity, valid)
        self.own.add(tile.slot)
        return tile

    def fresh(self, stem: str, dtype: DataType, varies: Varies) -> Held:
        return Held(self.new(stem, dtype, *self.geometry(varies)), varies)

    def resident(self, access: Access) -> Held:
        varies = self.varies_with(access.strides)
        row, col = (self.position.along(axis).start if way in varies else 0 for axis, way in self._ways())
        start = row * self.plan.cols if varies is Varies.BOTH else row + col
        slot, pitch = self.on_chip[access.buffer]
        offset = access.copy * pitch + start * access.dtype.itemsize
        return Held(Tile(slot, Space.UB, access.dtype, *self.geometry(varies), offset=offset), varies)

    def _ways(self) -> tuple[tuple[int | None, Varies], ...]:
        return (self.axes.row, Varies.DOWN), (self.axes.col, Varies.ACROSS)
