"""What every generation of the chip has: cores, pipes, on-chip buffers, and the units that they work in."""

from __future__ import annotations

import enum

from tilefwk.dtypes import DataType, float8_e8m0fnu
from tilefwk.frozen import frozen

KIB = 1 << 10
MIB = 1 << 20

BLOCK_BYTES = 32  # The unit of every on-chip address and of a plain tile's pitch.
REPEAT_BYTES = 256  # What a vector instruction handles in one step.
L2_LINE_BYTES = 512  # DMA runs fastest from whole lines.
SECTOR_BYTES = 128  # A part of a line: the least that a transfer moves of a row.
FRACTAL_ROWS = 16  # A fractal is 16 rows of one block.
VECTORS_PER_CUBE = 2
SCALES_PER_FRACTAL = 2  # A fractal of block scales is 16 rows of two, so the cube takes blocks in pairs.
SCALE_ADDRESS_RATIO = 16  # The cube finds an operand's scales at that operand's address, divided by this.


def block_elements(dtype: DataType) -> int:
    """Elements in one 32-byte block, which is also a fractal's width (the vendor's C0)."""
    return BLOCK_BYTES // dtype.itemsize


def fractal_width(dtype: DataType) -> int:
    return SCALES_PER_FRACTAL if dtype is float8_e8m0fnu else block_elements(dtype)


def square_fractal(dtype: DataType) -> int:
    """The side of the square that the cube's transposing load moves at once."""
    return max(FRACTAL_ROWS, block_elements(dtype))


class _Named(enum.Enum):
    __hash__ = object.__hash__  # Enum's own hash runs Python code, and these key many hot tables.

    def __str__(self) -> str:
        return str(self.name)


class Core(_Named):
    CUBE = "cube"
    VECTOR = "vector"


class Pipe(_Named):
    """An instruction queue of a core. Pipes run side by side, ordered only by flags."""

    S = "S"
    V = "V"
    M = "M"
    MTE1 = "MTE1"
    MTE2 = "MTE2"
    MTE3 = "MTE3"
    FIX = "FIX"


class Space(_Named):
    """An on-chip buffer."""

    UB = "UB"
    L1 = "L1"
    L0A = "L0A"
    L0B = "L0B"
    L0C = "L0C"
    BIAS = "BIAS"
    L0A_MX = "L0A_MX"  # The block scales of what is in L0A,
    L0B_MX = "L0B_MX"  # and in L0B.

    @property
    def core(self) -> Core:
        return Core.VECTOR if self is Space.UB else Core.CUBE


class Layout(enum.Enum):
    """Where element (r, c) of an R x C matrix lies. C0 is a block's worth of elements, 16 in L0C, or 2 scales."""

    ND = "ND"  # r*C + c
    DN = "DN"  # c*R + r
    NZ = "NZ"  # (c/C0)*R*C0 + r*C0 + c%C0
    ZN = "ZN"  # (r/C0)*C*C0 + c*C0 + r%C0: the NZ of the transpose
    ZZ = "ZZ"  # ((r/16)*(C/C0) + c/C0)*16*C0 + (r%16)*C0 + c%C0
    NN = "NN"  # The ZZ of the transpose

    __hash__ = object.__hash__


def fractal_units(dtype: DataType, layout: Layout) -> tuple[int, int]:
    """The rows and the columns that a matrix in fractals is sized and cut in."""
    if dtype is not float8_e8m0fnu:
        return square_fractal(dtype), square_fractal(dtype)
    return (SCALES_PER_FRACTAL, FRACTAL_ROWS) if layout is Layout.NN else (FRACTAL_ROWS, SCALES_PER_FRACTAL)


@frozen
class Memory:
    space: Space
    size: int  # Bytes that a kernel may use.
    alignment: int
