"""The matrices that instructions take: tiles on chip, and windows of GM."""

from __future__ import annotations

from tilefwk.dtypes import DataType
from tilefwk.frozen import frozen
from tilefwk.symbolic import Expr, align_up, ceil_div
from tilefwk.target.hardware import BLOCK_BYTES, Layout, Space


@frozen
class Tile:
    """An on-chip operand: a matrix of static `capacity`, `offset` bytes into a slot, `valid` at its top left.

    One slot may be seen through several tiles: a [1, R] ND row has the bytes of an [R, 1] DN column. Tiles in L0A, L0B
    and L0C are compact: their fractals are spaced by the valid extents, rounded up, and not by the capacity.
    """

    slot: str
    space: Space
    dtype: DataType
    capacity: tuple[int, int]
    valid: tuple[Expr, Expr]
    layout: Layout = Layout.ND
    offset: Expr = 0

    @property
    def nbytes(self) -> int:
        return self.capacity[0] * self.capacity[1] * self.dtype.itemsize


@frozen
class Window:
    """A GM operand: a matrix `offset` elements into a buffer, whose bytes are read as `dtype`.

    `stride` counts the elements between rows (ND), columns (DN) or strips of fractals (NZ, ZN). DMA has no inner
    stride.
    """

    buffer: str
    dtype: DataType
    offset: Expr
    extents: tuple[Expr, Expr]
    stride: Expr
    layout: Layout = Layout.ND


def mask_capacity(rows: int, cols: int) -> tuple[int, int]:
    """The capacity of the uint8 mask for comparing tiles of capacity [rows, cols]."""
    return rows, align_up(-(-cols // 8), BLOCK_BYTES)


def mask_valid(rows: Expr, cols: Expr) -> tuple[Expr, Expr]:
    return rows, ceil_div(cols, 8)
