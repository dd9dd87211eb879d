"""Which bytes an operand covers, and how to see them as a matrix."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilefwk.dtypes import Array, DataType
from tilefwk.ir.tile import Layout
from tilefwk.symbolic import align_up
from tilefwk.target import FRACTAL_ROWS, Space, fractal_width
from tilefwk.target.isa.record import Reach

_COMPACT = (Space.L0A, Space.L0B, Space.L0C, Space.L0A_MX, Space.L0B_MX)
_REMEMBERED = 4096  # Most operands are some other step's too.
_TRANSPOSED = {Layout.DN: Layout.ND, Layout.ZN: Layout.NZ, Layout.NN: Layout.ZZ}


class Footprint(NamedTuple):
    """`runs` runs of `length` bytes, `pitch` apart."""

    start: int
    runs: int
    length: int
    pitch: int

    @staticmethod
    def of(start: int, runs: int, length: int, pitch: int) -> Footprint:
        if runs == 0 or length == 0:
            return Footprint(start, 0, 0, 1)
        if runs == 1 or pitch <= length:
            length += (runs - 1) * pitch
            return Footprint(start, 1, length, length)
        return Footprint(start, runs, length, pitch)

    @property
    def end(self) -> int:
        return self.start + (self.runs - 1) * self.pitch + self.length if self.runs else self.start

    def moved(self, distance: int) -> Footprint:
        return Footprint(self.start + distance, self.runs, self.length, self.pitch)

    def first_shared(self, other: Footprint) -> int | None:
        """The lowest byte in both."""
        if self.runs > other.runs:
            return other.first_shared(self)
        if self.start >= other.end or other.start >= self.end:
            return None
        for low in range(self.start, self.start + self.runs * self.pitch, self.pitch):
            run = max(0, (low - other.start - other.length) // other.pitch + 1)  # The first that ends after `low`.
            theirs = other.start + run * other.pitch
            if run < other.runs and theirs < low + self.length:
                return max(low, theirs)
        return None


class Placement(NamedTuple):
    """A `rows` x `cols` matrix in memory, laid out as ND, NZ or ZZ. DN, ZN and NN are those, `transposed`.

    `pitch` is the bytes between rows (ND), strips of fractals (NZ) or rows of fractals (ZZ), and `width` is a
    fractal's columns.
    """

    start: int
    dtype: DataType
    layout: Layout
    transposed: bool
    rows: int
    cols: int
    pitch: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        """The extents as the instruction sees them."""
        return (self.cols, self.rows) if self.transposed else (self.rows, self.cols)

    @property
    def nbytes(self) -> int:
        return self.rows * self.cols * self.dtype.itemsize

    @property
    def padded(self) -> tuple[int, int]:
        """The extents of the whole blocks that hold the matrix."""
        if self.layout is Layout.ND:
            return self.rows, self.cols
        rows = align_up(self.rows, FRACTAL_ROWS) if self.layout is Layout.ZZ else self.rows
        return rows, align_up(self.cols, self.width)

    @property
    def footprint(self) -> Footprint:
        return _footprint(self)

    def part(self, row: int, col: int, rows: int, cols: int) -> Placement:
        """A part of a matrix in fractals that starts on one."""
        if self.transposed:
            row, col, rows, cols = col, row, cols, rows
        if self.layout is Layout.ZZ:
            start = self.start + row // FRACTAL_ROWS * self.pitch + col * FRACTAL_ROWS * self.dtype.itemsize
        else:
            start = self.start + col // self.width * self.pitch + row * self.width * self.dtype.itemsize
        return self._replace(start=start, rows=rows, cols=cols)

    def blocks(self) -> tuple[tuple[int, ...], np.dtype[Any], tuple[int, ...]]:
        """The shape, dtype and strides under which the matrix's whole blocks are in row-major order."""
        (rows, cols), size = self.padded, self.width * self.dtype.itemsize
        block, across = np.dtype((np.void, size)), cols // self.width
        if self.layout is Layout.ND:
            return (rows, across), block, (self.pitch, size)
        if self.layout is Layout.NZ:
            return (rows, across), block, (size, self.pitch)
        return (rows // FRACTAL_ROWS, FRACTAL_ROWS, across), block, (self.pitch, size, FRACTAL_ROWS * size)

    def bytes_in(self, memory: Array, offset: int = 0) -> list[Array]:
        """Views that together are exactly the matrix's bytes, in a memory of one-byte elements."""
        start, size = self.start + offset, self.dtype.itemsize

        def view(at: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[Array]:
            return [np.ndarray(shape, memory.dtype, memory, start + at, (*strides, 1))] if all(shape) else []

        if self.layout is Layout.ND:
            return view(0, (self.rows, self.cols * size), (self.pitch,))
        block, (whole, ragged) = self.width * size, divmod(self.cols, self.width)
        if self.layout is Layout.NZ:
            last = view(whole * self.pitch, (self.rows, ragged * size), (block,))
            return view(0, (whole, self.rows * block), (self.pitch,)) + last
        fractal, (bands, left) = FRACTAL_ROWS * block, divmod(self.rows, FRACTAL_ROWS)
        views = []
        for at, count, rows in ((0, bands, FRACTAL_ROWS), (bands * self.pitch, 1, left)):
            views += view(at, (count, whole, rows * block), (self.pitch, fractal))
            views += view(at + whole * fractal, (count, rows, ragged * size), (self.pitch, block))
        return views


@lru_cache(_REMEMBERED)
def _footprint(matrix: Placement) -> Footprint:
    (rows, cols), size = matrix.padded, matrix.dtype.itemsize
    if matrix.layout is Layout.ND:
        return Footprint.of(matrix.start, rows, cols * size, matrix.pitch)
    if matrix.layout is Layout.NZ:
        return Footprint.of(matrix.start, cols // matrix.width, rows * matrix.width * size, matrix.pitch)
    return Footprint.of(matrix.start, rows // FRACTAL_ROWS, FRACTAL_ROWS * cols * size, matrix.pitch)


@lru_cache(_REMEMBERED)
def place_tile(
    start: int,
    space: Space,
    dtype: DataType,
    layout: Layout,
    capacity: tuple[int, int],
    valid: tuple[int, int],
    reach: Reach,
) -> Placement:
    transposed = layout in _TRANSPOSED
    if transposed:
        layout, capacity, valid = _TRANSPOSED[layout], (capacity[1], capacity[0]), (valid[1], valid[0])
    width = FRACTAL_ROWS if space is Space.L0C else fractal_width(dtype)
    whole = (
        align_up(valid[0], 1 if layout is Layout.ND or reach is Reach.PACKED else FRACTAL_ROWS),
        align_up(valid[1], width),
    )
    # K runs along the fractal's width in both cube operands, now that L0B's is transposed.
    reached = {Reach.VALID: valid, Reach.DEPTH: (valid[0], whole[1]), Reach.CAPACITY: capacity}.get(reach, whole)
    rows, cols = whole if reach is Reach.PACKED or (space in _COMPACT and reach is not Reach.CAPACITY) else capacity
    pitch = {Layout.ND: cols, Layout.NZ: rows * width, Layout.ZZ: FRACTAL_ROWS * cols}[layout]
    return Placement(start, dtype, layout, transposed, *reached, pitch * dtype.itemsize, width)


def place_window(dtype: DataType, layout: Layout, extents: tuple[int, int], stride: int, reach: Reach) -> Placement:
    """A window's placement, counted from its first element."""
    transposed = layout in _TRANSPOSED
    rows, cols = reversed(extents) if transposed else extents
    layout, width = _TRANSPOSED.get(layout, layout), fractal_width(dtype)
    if reach is Reach.FRACTALS and layout is not Layout.ND:
        rows, cols = align_up(rows, FRACTAL_ROWS), align_up(cols, width)
    return Placement(0, dtype, layout, transposed, rows, cols, stride * dtype.itemsize, width)
